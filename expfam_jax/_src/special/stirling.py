"""Functions of log Γ, with the large terms of Stirling's formula cancelled analytically."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.log_gamma import BERNOULLI
from expfam_jax._src.base.polynomial import polynomial

LOG_2PI = math.log(2 * math.pi)
LARGE = 8
"""For arguments at least this large, the first term omitted from Stirling's series is below 1e-16."""

# B₂ₙ / (2n (2n − 1)): log k! = k log k − k + ½ log 2πk + Σ cₙ / k²ⁿ⁻¹.
_STIRLING = tuple(b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI, 1))
_STIRLING_SLOPE = tuple(-(2 * n + 1) * coefficient for n, coefficient in enumerate(_STIRLING))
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


def small_factorial_ratio(k: Array) -> Array:
    """Return log k! / (k (k − 1)) for k from 0 to `LARGE`."""
    return polynomial(_NUMERATOR, k) / polynomial(_DENOMINATOR, k)


def stirling_series(z: Array) -> Array:
    """Return `stirling_error(z)` for z ≥ `LARGE`."""
    inverse = 1 / z
    return inverse * polynomial(_STIRLING if z.dtype == jnp.float64 else _STIRLING[:3], inverse * inverse)


def stirling_series_slope(z: Array) -> Array:
    """Return the derivative of `stirling_series`."""
    inverse_square = jnp.square(1 / z)
    return inverse_square * polynomial(_STIRLING_SLOPE, inverse_square)


def _either_side(z: Array) -> tuple[Array, Array, Array]:
    """Return whether z is large, and arguments at which the branches for small and large z stay finite."""
    is_large = z >= LARGE
    return is_large, jnp.where(is_large, 1, z), jnp.where(is_large, z, LARGE)


@jax.custom_jvp
def stirling_error(z: Array) -> Array:
    """Return δ(z) = log Γ(z) − (z − ½) log z + z − ½ log 2π for z > 0, which tends to 1 / 12z."""
    is_large, small, large = _either_side(z)
    direct = small * (small - 1) * small_factorial_ratio(small) - (small + 0.5) * jnp.log(small)
    return jnp.where(is_large, stirling_series(large), direct + small - LOG_2PI / 2)


def log_factorial(k: Array) -> Array:
    """Return log k! for a real k ≥ 0. It is exactly 0 at 0 and 1, which `gammaln` is not."""
    is_large, small, large = _either_side(k)
    series = large * (jnp.log(large) - 1) + (jnp.log(large) + LOG_2PI) / 2 + stirling_series(large)
    return jnp.where(is_large, series, small * (small - 1) * small_factorial_ratio(small))


def _stirling_error_slope(z: Array) -> Array:
    is_large, small, large = _either_side(z)
    # Shift z up to the series by ψ(z) = ψ(z + 1) − 1/z. This is far cheaper to differentiate than digamma.
    far = jnp.where(is_large, large, small + LARGE)
    steps = sum(1 / (small + k) for k in range(1, LARGE)) + 0.5 / small + 0.5 / (small + LARGE)
    return stirling_series_slope(far) + jnp.where(is_large, 0, jnp.log1p(LARGE / small) - steps)


stirling_error.defjvps(lambda tangent, _, z: tangent * _stirling_error_slope(z))


def digamma_gap(z: Array) -> Array:
    """Return ψ(z) − log z for z > 0, which tends to −1 / 2z."""
    return _stirling_error_slope(z) - 0.5 / z


def gamma_entropy(shape: Array) -> Array:
    """Return shape + log Γ(shape) + (1 − shape) ψ(shape), the entropy of a gamma distribution of rate 1."""
    return (LOG_2PI + jnp.log(shape)) / 2 + stirling_error(shape) + (1 - shape) * digamma_gap(shape)


def log_beta(a: Array, b: Array) -> Array:
    """Return log(Γ(a) Γ(b) / Γ(a + b)) for a, b > 0. It is smooth at a = b, and accurate at a ≪ b."""
    errors = stirling_error(jnp.stack([a, b, a + b]))
    shares = (a - 0.5) * jnp.log1p(b / a) + (b - 0.5) * jnp.log1p(a / b)
    return errors[0] + errors[1] - errors[2] + (LOG_2PI - jnp.log(a + b)) / 2 - shares
