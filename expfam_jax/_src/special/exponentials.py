"""Integrals of the exponential function, whose usual formulas are 0 / 0 or 0 × ∞ somewhere."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from expfam_jax._src.base.polynomial import polynomial
from expfam_jax._src.base.precision import keeps_float64
from expfam_jax._src.special.logspace import as_float, log1mexp

SERIES_REACH = 4.0
"""The largest |x| at which `log_sinh_ratio` is accurate."""

# sinh(x/2) / (x/2) = 1 + x² Σ cₙ x²ⁿ, with enough terms for the fourth derivative.
_SINH = tuple(1 / (4**n * math.factorial(2 * n + 1)) for n in range(1, 14))
# The trapezoid rule in log t for the mean over an exponential t. Its error is about exp(−π² / step).
_STEP = 0.25
_TIMES = np.exp(np.arange(-38, 4, _STEP))


@keeps_float64
def log_exprel(x: ArrayLike) -> Array:
    """Return log((exp(x) − 1) / x), which is log ∫₀¹ exp(xt) dt. It is smooth at 0, where it is 0.

    >>> f"{jax.grad(jax.grad(ef.special.log_exprel))(1e-8):.10f}"
    '0.0833333333'

    Args:
        x: an array of any shape.

    Returns:
        An array shaped like `x`.
    """
    array = as_float(x)
    is_near = jnp.abs(array) < SERIES_REACH
    near, far = jnp.where(is_near, array, 0), jnp.where(is_near, SERIES_REACH, array)
    size = jnp.abs(far)
    tail = jnp.where(far > 0, far, 0) + log1mexp(-size) - jnp.log(jnp.where(far == jnp.inf, 1, size))
    return jnp.where(is_near, near / 2 + log_sinh_ratio(near), tail)


def log_sinh_ratio(x: Array) -> Array:
    """Return log(sinh(x/2) / (x/2)), the even part of `log_exprel`, for |x| up to `SERIES_REACH`."""
    return jnp.log1p(x * x * polynomial(_SINH, x * x))


def scaled_exp1(z: Array) -> Array:
    """Return exp(z) E₁(z) for one z > 0, as the mean of log(1 + t / z) over an exponential t."""
    weights = _STEP * _TIMES * np.exp(-_TIMES)
    return jnp.sum(weights.astype(z.dtype) * jnp.log1p(_TIMES.astype(z.dtype) / z))
