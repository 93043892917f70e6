"""Poisson, binomial and gamma log densities in saddle-point form (Loader 2000), accurate at large counts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import digamma
from numpy.typing import ArrayLike

from expfam_jax._src.base.polynomial import polynomial
from expfam_jax._src.special.stirling import (
    LARGE,
    LOG_2PI,
    small_factorial_ratio,
    stirling_error,
    stirling_series,
    stirling_series_slope,
)

# (atanh v − v) / v³ in powers of v², enough for |v| < 1/3.
_ATANH = tuple(1 / (2 * n + 3) for n in range(16))


def log_poisson(count: ArrayLike, log_rate: ArrayLike) -> Array:
    """Return count · log_rate − exp(log_rate) − log Γ(count + 1) for a real count ≥ 0.

    A negative count gives NaN. At log_rate = −inf the result is 0 for count 0 and −inf otherwise, and the
    derivative in the count is taken as 0.
    """
    count, log_rate = jnp.asarray(count), jnp.asarray(log_rate)
    # Promoting first lets integer counts take the precision of the rate.
    dtype = jnp.result_type(count, log_rate, float)
    return _log_poisson(*jnp.broadcast_arrays(count.astype(dtype), log_rate.astype(dtype)))


def log_binomial(a: Array, b: Array, log_p: Array, log_q: Array) -> Array:
    """Return log((a + b)! / (a! b!) · pᵃ qᵇ) for real counts a, b > 0, where p + q = 1.

    Binomial, negative binomial and beta densities are each a simple multiple of this.
    """
    # Both counts are this far from their means, in opposite directions.
    gap = a * jnp.exp(log_q) - b * jnp.exp(log_p)
    log_a_share, log_b_share = -jnp.log1p(b / a), -jnp.log1p(a / b)
    deviation = half_deviance(a, gap, log_a_share - log_p) + half_deviance(b, -gap, log_b_share - log_q)
    errors = stirling_error(jnp.stack([a, b, a + b]))
    return errors[2] - errors[0] - errors[1] - deviation - (LOG_2PI + jnp.log(a) + log_b_share) / 2


def log_gamma_kernel(shape: Array, y: Array, log_y: Array) -> Array:
    """Return log(y^shape exp(−y) / Γ(shape)). It uses y near the peak, and `log_y` where y may underflow."""
    deviation = half_deviance(shape, shape - y, jnp.log(shape) - log_y)
    return (jnp.log(shape) - LOG_2PI) / 2 - stirling_error(shape) - deviation


@jax.custom_jvp
def _log_poisson(count: Array, log_rate: Array) -> Array:
    rate = jnp.exp(log_rate)
    # A negative count goes to the branch whose logarithm makes it NaN.
    is_small = (count >= 0) & (count < LARGE)
    # Inside a scan JAX may differentiate this body and not the rule, so both branches must stay finite.
    small = _direct(jnp.where(is_small, count, 0), log_rate, rate)
    large = _saddle_point(jnp.where(is_small, LARGE, count), log_rate, rate)
    return jnp.where(log_rate == jnp.inf, -jnp.inf, jnp.where(is_small, small, large))


def _direct(count: Array, log_rate: Array, rate: Array) -> Array:
    log_rate = jnp.where((count == 0) & (log_rate == -jnp.inf), 0, log_rate)
    return count * (log_rate - (count - 1) * small_factorial_ratio(count)) - rate


def _saddle_point(count: Array, log_rate: Array, rate: Array) -> Array:
    log_count = jnp.log(count)
    deviation = half_deviance(count, count - rate, log_count - log_rate)
    return -deviation - stirling_series(count) - (log_count + LOG_2PI) / 2


def half_deviance(count: Array, gap: Array, log_ratio: Array) -> Array:
    """Return k log(k / μ) − (k − μ), given k, k − μ and log(k / μ)."""
    # With v = (k − μ) / (k + μ), log(k / μ) = 2 atanh v, whose first term cancels k − μ analytically.
    v = gap / (count + (count - gap))
    series = polynomial(_ATANH if count.dtype == jnp.float64 else _ATANH[:7], v * v)
    return jnp.where(jnp.abs(v) < 1 / 3, v * (gap + 2 * v * v * count * series), count * log_ratio - gap)


def _count_slope(count: Array, log_rate: Array) -> Array:
    """Return log_rate − ψ(count + 1), with log(count) cancelled first when the count is large."""
    is_large = count >= LARGE
    large = jnp.where(is_large, count, LARGE)
    excess = 0.5 / large + stirling_series_slope(large)
    small = jnp.where(is_large, 0, count)
    slope = jnp.where(is_large, (log_rate - jnp.log(large)) - excess, log_rate - digamma(small + 1))
    # In forward mode an infinite slope times a zero tangent would spoil the derivative in log_rate.
    return jnp.where(jnp.isinf(log_rate), 0, slope)


def _log_poisson_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (count, log_rate), (count_tangent, log_rate_tangent) = primals, tangents
    tangent = jnp.zeros_like(count)
    if not isinstance(log_rate_tangent, SymbolicZero):
        tangent += (count - jnp.exp(log_rate)) * log_rate_tangent
    # Counts are usually data, and then digamma stays out of the program.
    if not isinstance(count_tangent, SymbolicZero):
        tangent += _count_slope(count, log_rate) * count_tangent
    return _log_poisson(count, log_rate), tangent


_log_poisson.defjvp(_log_poisson_jvp, symbolic_zeros=True)
