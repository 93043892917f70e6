"""What the benchmarks share: the family as a user writes it, a timer and the statsmodels loop."""

import statistics
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import expfam_jax as ef

jax.config.update("jax_enable_x64", True)

POISSON = ef.Family(T=lambda x: x, A=jnp.exp, log_h=lambda x: -gammaln(x + 1))


def timed(function, *args, repeats=5):
    """Return the result, the seconds of the first call, and the median seconds of the later ones."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], statistics.median(seconds[1:])


def statsmodels_loop(X, Y, offset=None):
    """Fit every row of Y; return the coefficients, the standard errors and the seconds taken."""
    import statsmodels.api as sm

    design = sm.add_constant(X)
    coef, se = np.full((2, len(Y), design.shape[1]), np.nan)
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for i in np.flatnonzero(Y.any(axis=1)):  # statsmodels raises for a model with no counts.
            fit = sm.GLM(Y[i], design, family=sm.families.Poisson(), offset=offset).fit()
            coef[i], se[i] = fit.params, fit.bse
    return coef, se, time.perf_counter() - start
