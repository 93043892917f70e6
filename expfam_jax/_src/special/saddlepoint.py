"""The Poisson log-probability in saddle-point form, which stays accurate at large counts."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import digamma
from numpy.typing import ArrayLike

# From here the first term left out of Stirling's series is below 1e-16.
_LARGE_COUNT = 8
# B₂ₙ / (2n (2n − 1)): log k! = k log k − k + ½ log 2πk + Σ cₙ / k²ⁿ⁻¹.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)
_STIRLING_SLOPE = tuple(-(2 * n + 1) * coefficient for n, coefficient in enumerate(_STIRLING))
# (atanh v − v) / v³ in powers of v², enough for |v| < 1/3.
_ATANH = tuple(1 / (2 * n + 3) for n in range(16))
# The rational function that equals log k! / (k (k − 1)) at the 19 Chebyshev nodes of log(1 + k) for k in
# [0, 8]. Its relative error is 2e-16, and it costs far less than gammaln.
_NUMERATOR = (
    0.5772156649015329,
    1.7548927878636227,
    2.093797075898617,
    1.251553202827848,
    0.3982254671823204,
    0.06659942303041815,
    0.005457850586641899,
    0.0001885637761401943,
    1.9523302769022447e-06,
    1.1573755043648081e-09,
)
_DENOMINATOR = (
    1.0,
    3.4651591736121623,
    4.83042649230233,
    3.4870224481083447,
    1.4021982391869858,
    0.3159822713365703,
    0.03838452053200227,
    0.002301273305800597,
    5.7306175359022974e-05,
    3.9753983601149253e-07,
)


def log_poisson(count: ArrayLike, log_rate: ArrayLike) -> Array:
    """Return count · log_rate − exp(log_rate) − log Γ(count + 1) for a real count ≥ 0.

    A negative count gives NaN. At log_rate = −inf the result is 0 for count 0 and −inf otherwise, and the
    derivative in the count is taken as 0.
    """
    count, log_rate = jnp.asarray(count), jnp.asarray(log_rate)
    # Promoting first lets integer counts take the precision of the rate.
    dtype = jnp.result_type(count, log_rate, float)
    return _log_poisson(*jnp.broadcast_arrays(count.astype(dtype), log_rate.astype(dtype)))


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Return Σ coefficients[n] · xⁿ, unrolled so that it fuses with its neighbours."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@jax.custom_jvp
def _log_poisson(count: Array, log_rate: Array) -> Array:
    rate = jnp.exp(log_rate)
    # A negative count goes to the branch whose logarithm makes it NaN.
    is_small = (count >= 0) & (count < _LARGE_COUNT)
    # Inside a scan JAX may differentiate this body and not the rule, so the idle branch must stay finite.
    small = _direct(jnp.where(is_small, count, 0), log_rate, rate)
    large = _saddle_point(jnp.where(is_small, _LARGE_COUNT, count), log_rate, rate)
    return jnp.where(log_rate == jnp.inf, -jnp.inf, jnp.where(is_small, small, large))


def _direct(count: Array, log_rate: Array, rate: Array) -> Array:
    ratio = _polynomial(_NUMERATOR, count) / _polynomial(_DENOMINATOR, count)
    log_rate = jnp.where((count == 0) & (log_rate == -jnp.inf), 0, log_rate)
    return count * (log_rate - (count - 1) * ratio) - rate


def _saddle_point(count: Array, log_rate: Array, rate: Array) -> Array:
    atanh, stirling = (_ATANH, _STIRLING) if count.dtype == jnp.float64 else (_ATANH[:7], _STIRLING[:3])
    log_count, gap, inverse = jnp.log(count), count - rate, 1 / count
    # With v = (k − μ) / (k + μ), log(k / μ) = 2 atanh v, whose first term cancels against k − μ on paper.
    v = gap / (count + rate)
    half_deviance = jnp.where(
        jnp.abs(v) < 1 / 3,
        v * (gap + 2 * v * v * count * _polynomial(atanh, v * v)),
        count * (log_count - log_rate) - gap,
    )
    stirling_error = inverse * _polynomial(stirling, inverse * inverse)
    return -half_deviance - stirling_error - (log_count + math.log(2 * math.pi)) / 2


def _count_slope(count: Array, log_rate: Array) -> Array:
    """Return log_rate − ψ(count + 1), with log(count) cancelled first when the count is large."""
    is_large = count >= _LARGE_COUNT
    large = jnp.where(is_large, count, _LARGE_COUNT)
    inverse = 1 / large
    excess = inverse * (0.5 + inverse * _polynomial(_STIRLING_SLOPE, inverse * inverse))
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
