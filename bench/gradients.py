"""What a gradient through a fit costs beside the fit, in time and in memory."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from programs import simulate
from timing import POISSON, timed

import expfam_jax as ef

F, RNG = ef.families, np.random.default_rng(0)


def glm(rows=100_000, **options):
    X = RNG.normal(size=(rows, 30))
    y = X @ RNG.normal(0, 0.2, 30) + RNG.normal(size=len(X)) > 0

    def loss(moving, X, y, max_steps):
        fit = ef.glm.fit(F.Bernoulli(), X, y, max_steps=max_steps, **moving, **options)
        return -jnp.mean(fit.log_prob(X[:1000], y[:1000]))

    return loss, {"l2": np.ones(30), "weights": np.ones(len(X))}, (X, y)


def many():
    def loss(moving, X, Y, max_steps):
        fits = ef.glm.fit_many(POISSON, X, Y, max_steps=max_steps, **moving)
        return jnp.sum(jnp.where(fits.converged, fits.coef[:, 1] ** 2, 0))

    return loss, {"l2": np.ones(7), "offset": np.zeros(500)}, simulate(20_000)


def kernel(rows, **options):
    X = RNG.normal(size=(rows, 3))

    def loss(moving, X, y, _):
        return ef.kernel.fit(POISSON, ef.kernel.RBF(**moving), X, y, **options).log_evidence

    return (
        loss,
        {"lengthscale": np.ones(3), "variance": np.ones(())},
        (X, RNG.poisson(np.exp(np.sin(X[:, 0])))),
    )


def crf():
    X = RNG.normal(size=(500, 20, 30))
    labels = ef.chain.sample(jax.random.key(0), X @ RNG.normal(0, 0.3, (30, 8)), RNG.normal(size=(8, 8)))

    def loss(moving, labels, max_steps):
        fit = ef.crf.fit(labels=labels, num_states=8, max_steps=20 * max_steps, **moving)
        return -jnp.mean(fit.log_prob(X[:50], labels[:50]))

    return loss, {"X": X, "l2": np.ones(())}, (labels,)


WORKLOADS = {
    "logistic, 100,000 × 30": (glm, 2),
    "probit, 100,000 × 30": (lambda: glm(link="probit"), 2),
    "tall logistic, 1,000,000 × 30": (lambda: glm(1_000_000), 2),
    "fit_many, 20,000 × 500 × 7": (many, 2),
    "exact kernel, 2,000": (lambda: kernel(2000), 5),
    "kernel of rank 200, 20,000": (lambda: kernel(20_000, rank=200), 5),
    "CRF, 500 × 20 × 30, 8 states": (crf, 5),
}


def main(chosen):
    print(f"{'':30}{'fit':>9}{'with grad':>11}{'ratio':>7}{'target':>8}{'fit MB':>8}{'grad MB':>9}")
    for name, (make, target) in WORKLOADS.items():
        if chosen not in name:
            continue
        loss, moving, data = make()
        arguments = jax.device_put((moving, *data, np.int32(100)))
        # The limit on the steps is an argument, so the memory that XLA sets aside cannot depend on them.
        programs = [jax.jit(f).lower(*arguments).compile() for f in (loss, jax.value_and_grad(loss))]
        (value, _, alone), ((again, slopes), _, both) = (timed(program, *arguments) for program in programs)
        assert np.isclose(value, again, rtol=1e-9)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
        sizes = [program.memory_analysis().temp_size_in_bytes / 1e6 for program in programs]
        print(
            f"{name:30}{alone:8.3f}s{both:10.3f}s{both / alone:7.2f}{target:8}{sizes[0]:8.0f}{sizes[1]:9.0f}"
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "")
