"""Many small Poisson GLMs of a user's family, beside a statsmodels loop and plain vmapped Newton steps."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import POISSON, simulate, statsmodels_loop, timed

import expfam_jax as ef

MODELS = 20_000


@jax.jit
def essentials(X, Y):
    fits = ef.glm.fit_many(POISSON, X, Y)
    return fits.coef, fits.se, fits.status


@jax.jit
def plain_newton(X, Y):
    """Six steps for each model, with no line search, status or standard errors."""
    design = jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)

    def one(y):
        def step(_, coef):
            mean = jnp.exp(design @ coef)
            return coef + jnp.linalg.solve(design.T * mean @ design, (y - mean) @ design)

        return jax.lax.fori_loop(0, 6, step, jnp.zeros(design.shape[1]).at[0].set(jnp.log(y.mean())))

    return jax.vmap(one)(Y)


def main():
    X, Y = simulate(MODELS)
    (coef, se, status), cold, warm = timed(essentials, *jax.device_put((X, Y)))
    _, eager_cold, eager = timed(ef.glm.fit_many, POISSON, X, Y)
    _, plain_cold, plain = timed(plain_newton, *jax.device_put((X, Y)))
    _, single_cold, single = timed(ef.glm.fit, POISSON, X, Y[0], repeats=200)
    peer_coef, peer_se, peer = statsmodels_loop(X, Y)

    assert np.all(status == ef.Status.CONVERGED)
    np.testing.assert_allclose(coef, peer_coef, rtol=0, atol=1e-6)
    np.testing.assert_allclose(se, peer_se, rtol=1e-4)  # statsmodels takes them from its last step but one.
    print(f"{MODELS:,} GLMs, n = 500, p = 8, float64, JAX {jax.__version__} on {jax.default_backend()}")
    print(f"{'statsmodels loop':42}{peer:8.2f} s")
    for name, first, seconds in [
        ("fit_many under jit: coef, se and status", cold, warm),
        ("fit_many, eager: every result", eager_cold, eager),
        ("six plain vmapped Newton steps", plain_cold, plain),
    ]:
        print(f"{name:42}{seconds:8.2f} s {peer / seconds:6.0f}x   first call {first:.1f} s")
    print(
        f"one fit {single * 1e3:.2f} ms, first {single_cold:.1f} s; statsmodels {peer / MODELS * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    main()
