"""A tour of the library on simulated data, with a family that is not in the catalogue."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax._src.core.family import Family
from expfam_jax._src.glm.fitting import fit, fit_many
from expfam_jax._src.special.logspace import log_expm1

_MODELS, _ROWS = 5000, 200

_DEFINITION = """\
1. A family from three functions: the zero-truncated Poisson, for counts that start at 1.

     T(x) = x      A(theta) = log(exp(exp(theta)) - 1)      log h(x) = -log x!
"""


def _draw(rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
    """Draw zero-truncated Poisson counts."""
    rate = np.exp(theta)
    # The first event of a Poisson process that has one is a truncated exponential; the rest are free.
    first = -np.log1p(rng.random(rate.shape) * np.expm1(-rate))
    return 1.0 + rng.poisson(rate - first)


def main() -> None:
    """Define a family, derive its moments, fit it, regress with it, and differentiate a fit."""
    began, rng, device = time.perf_counter(), np.random.default_rng(0), jax.devices()[0]
    print(f"expfam_jax on {device.platform} ({device.device_kind}), in {jnp.result_type(float)}\n")
    print(_DEFINITION)
    family = Family(T=lambda x: x, A=lambda theta: log_expm1(jnp.exp(theta)), log_h=lambda x: -gammaln(x + 1))

    x = _draw(rng, np.full(10_000, 0.5))
    print("2. Its moments at theta = 0.5 are derivatives of A.")
    print(f"     mean {family.moments(0.5):.4f}, variance {family.fisher(0.5):.4f}")
    print(f"     {len(x):,} draws have {x.mean():.4f} and {x.var():.4f}\n")

    estimate = family.fit(x)
    print("3. Matching those moments to the draws is the maximum-likelihood fit.")
    print(
        f"     theta = {estimate.theta:.4f} +/- {estimate.cov**0.5:.4f}, in {estimate.steps} Newton steps\n"
    )

    X, truth = rng.normal(size=(_ROWS, 3)), rng.normal(0.2, 0.2, (_MODELS, 4))
    Y = _draw(rng, truth[:, :1] + truth[:, 1:] @ X.T)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        fits = jax.block_until_ready(fit_many(family, X, Y))
        seconds.append(time.perf_counter() - start)
    covered = np.mean(np.abs(fits.coef - truth) < 1.96 * fits.se)
    print(f"4. One call fits {_MODELS:,} GLMs of {_ROWS} rows and 4 coefficients.")
    print(f"     {fits.converged.sum():,} of {_MODELS:,} converged in {seconds[1]:.2f} s", end=" ")
    print(f"({seconds[0]:.1f} s the first time, with compilation)")
    print(f"     their 95% intervals hold {covered:.1%} of the true coefficients\n")

    @jax.jit
    @jax.value_and_grad
    def squared_slopes(l2: float) -> Array:
        return jnp.sum(fit(family, X, Y[0], l2=l2).slopes ** 2)

    refitted = squared_slopes(51.0)[0] - squared_slopes(49.0)[0]
    print("5. A fit is differentiable. How fast does a ridge penalty of 50 shrink the squared slopes?")
    print(f"     by jax.grad: {squared_slopes(50.0)[1]:.4e}, by refitting: {refitted / 2:.4e}\n")
    print(f"Done in {time.perf_counter() - began:.0f} s.")
