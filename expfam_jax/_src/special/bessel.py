"""The logarithm of the modified Bessel function of the first kind."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike

from expfam_jax._src.base.precision import keeps_float64
from expfam_jax._src.special.logspace import as_float, logsumexp

# Debye's expansion is in powers of 1 / √(ν² + x²), so it is accurate for any order once that radius is large.
_DEBYE_RADIUS = 30.0
_DEBYE_TERMS = 18
_SERIES_TERMS = 11
_QUADRATURE_NODES = 32


@keeps_float64
def log_bessel_i(order: float, x: ArrayLike) -> Array:
    """Return log I_ν(x), the logarithm of the modified Bessel function of the first kind.

    I_ν(x) = Σ (x/2)^(2k + ν) / (k! Γ(k + ν + 1)). It is computed by that series for small x, by Debye's
    uniform expansion for large x or ν (Abramowitz and Stegun 1964, 9.7.7), and by Gauss quadrature between.

    Measured against mpmath for orders 0 to 1,000 and x from 1e-8 to 1e8, the value and three derivatives have
    relative error below 3e-13 in float64 and 6e-5 in float32, and mostly far less. Next to a zero of one of
    them, and in the value when both x and a positive order are tiny, only the absolute error is small.

    >>> f"{jax.grad(jax.grad(lambda x: ef.special.log_bessel_i(0, x)))(5000.0):.6e}"
    '2.000200e-08'

    Args:
        order: ν ≥ 0. It must be a Python number, not a traced value.
        x: an array of any shape.

    Returns:
        An array shaped like `x`, which is NaN where x is negative.
    """
    if isinstance(order, jax.core.Tracer):
        raise TypeError("order is traced, but log_bessel_i needs a Python number. Make it a static argument.")
    if not 0 <= order < math.inf:
        raise ValueError(f"order is {order}, but log_bessel_i takes a finite order from 0.")
    return _log_bessel_i(float(order), as_float(x))


@partial(jax.jit, static_argnums=0)
def _log_bessel_i(order: float, x: Array) -> Array:
    if order >= _DEBYE_RADIUS:
        value = _debye(order, x)
    else:
        switch = max(math.sqrt(_DEBYE_RADIUS**2 - order**2), 1.0)
        is_small, is_large = x < 1, x >= switch
        # A branch that is not taken gets a harmless argument, or its NaN would reach the gradient.
        series = _series(order, jnp.where(is_small, x, 1) ** 2)
        quadrature = _quadrature(order, jnp.where(is_small | is_large, 1, x))
        debye = _debye(order, jnp.where(is_large, x, switch))
        value = jnp.where(is_large, debye, jnp.where(is_small, series, quadrature))
        if order > 0:
            value += order * jnp.log(jnp.where(is_large, 1, x / 2))
            value -= jnp.where(is_large, 0, math.lgamma(order + 1))
    return jnp.where(x < 0, jnp.nan, jnp.where(x == jnp.inf, jnp.inf, value))


@partial(jax.jit, static_argnums=0)
def log_bessel_of_length(order: float, vector: Array) -> tuple[Array, Array]:
    """Return two terms whose sum is log(I_ν(κ) / κ^ν) at κ = ‖vector‖, which is smooth even at 0.

    The first term is κ where κ is large, and 0 elsewhere. A caller can then cancel it analytically.
    """
    square, threshold = jnp.sum(vector**2), max(order, _DEBYE_RADIUS)
    is_small, is_far = square < 1, square >= threshold**2
    size = length(jnp.where(is_small, 1, vector))
    far = jnp.where(is_far, size, threshold)
    radius = _hypot(order, far)
    if order >= _DEBYE_RADIUS:
        radius = jnp.where(is_far, radius, jnp.sqrt(order**2 + jnp.where(is_far, 0, square)))
    rest = jnp.where(is_far, order**2 / (radius + far), radius) - order * jnp.log(order + radius)
    rest += _debye_amplitude(order, radius)
    if order < _DEBYE_RADIUS:
        series = _series(order, jnp.where(is_small, square, 1))
        quadrature = _quadrature(order, jnp.where(is_small | is_far, 1, size))
        at_zero = -order * math.log(2) - math.lgamma(order + 1)
        rest = jnp.where(is_far, rest, at_zero + jnp.where(is_small, series, quadrature))
    return jnp.where(is_far, size, 0), rest


def length(vector: Array) -> Array:
    """Return ‖vector‖ without overflow, and with accurate second derivatives even near a coordinate axis."""
    sizes = jnp.abs(jax.lax.stop_gradient(vector))
    scale, is_peak = jnp.max(sizes), jnp.arange(len(vector)) == jnp.argmax(sizes)
    scaled = vector / jnp.where(scale > 0, scale, 1)
    peak = jnp.where(scale > 0, jnp.abs(jnp.sum(jnp.where(is_peak, scaled, 0))), 1)
    others = jnp.sum(jnp.where(is_peak, 0, scaled) ** 2)
    return scale * (peak + others / (peak + jnp.sqrt(peak**2 + others)))


def _series(order: float, square: Array) -> Array:
    """Return log(I_ν(x) Γ(ν + 1) / (x/2)^ν) from x² ≤ 1."""
    k = np.arange(1, _SERIES_TERMS + 1)
    coefficients = np.cumprod(1 / (4 * k * (k + order)))[::-1].astype(square.dtype)
    return jnp.log1p(square * jnp.polyval(coefficients, square))


def _quadrature(order: float, x: Array) -> Array:
    """Return what `_series` does, as log E[exp(xt)] for t with density ∝ (1 − t²)^(ν − ½) on [−1, 1].

    Its derivatives are cumulants of t, which `logsumexp` computes without the power series' cancellation.
    """
    # The nodes and weights come from the Gegenbauer polynomials' Jacobi matrix (Golub and Welsch 1969).
    k = np.arange(2, _QUADRATURE_NODES)
    recurrence = np.append(0.5 / (1 + order), k * (k + 2 * order - 1) / (4 * (k + order) * (k + order - 1)))
    nodes, vectors = np.linalg.eigh(np.diag(np.sqrt(recurrence), -1))
    # Subtracting 1 from t keeps the dominant exponents small, and so their rounding errors too.
    exponents = x[..., None] * _row(nodes - 1, x) + _row(np.log(vectors[0] ** 2), x)
    return x + logsumexp(exponents, axis=-1)


def _debye(order: float, x: Array) -> Array:
    """Return log I_ν(x) from Debye's uniform expansion."""
    return _exponent(order, x) + _debye_amplitude(order, _hypot(order, x))


def _debye_amplitude(order: float, radius: Array) -> Array:
    """Return the log of the factor before the exponential, which depends on x only through √(ν² + x²)."""
    coefficients = _debye_coefficients(order)
    powers = np.flatnonzero(np.abs(coefficients) > 1e-6 * jnp.finfo(radius.dtype).eps)
    log_radius = jnp.log(radius)
    log_ratio = math.log(max(order, _DEBYE_RADIUS)) - log_radius
    terms = _row(coefficients[powers], radius) * jnp.exp(_row(powers, radius) * log_ratio[..., None])
    return jnp.log1p(jnp.sum(terms, -1)) - (log_radius + math.log(2 * math.pi)) / 2


@cache
def _debye_coefficients(order: float) -> np.ndarray:
    """Return the coefficients of Σₖ uₖ(ν/r) / νᵏ over k ≥ 1 in powers of R/r, for the smallest radius R."""
    least = max(order, _DEBYE_RADIUS)
    p, u = Polynomial([0, 1]), Polynomial([1])
    coefficients = np.zeros(3 * _DEBYE_TERMS + 1)
    for k in range(1, _DEBYE_TERMS + 1):
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
        # uₖ has no power below k, so νᵏ divides out and order 0 is no special case.
        scales = (order / least) ** np.arange(2 * k + 1) * least**-k
        coefficients[k : 3 * k + 1] += np.asarray(u.coef[k:], float) * scales
    return coefficients


def _row(values: np.ndarray, x: Array) -> np.ndarray:
    """Return constants with the dtype of x, along a new last axis that broadcasts against x."""
    return values.astype(x.dtype).reshape((1,) * x.ndim + (-1,))


def _hypot(a: float, b: Array) -> Array:
    # jnp.hypot differentiates through max and min, which have a kink at a = b.
    scale = jax.lax.stop_gradient(jnp.maximum(a, b))
    return scale * jnp.sqrt(jnp.square(a / scale) + jnp.square(b / scale))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exponent(order: float, x: Array) -> Array:
    """Return the exponent in Debye's expansion."""
    return _hypot(order, x) - order * jnp.arcsinh(order / x)


@_exponent.defjvp
def _exponent_jvp(order: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope tends to 1, and in this form its derivatives do not cancel.
    return _exponent(order, primals[0]), tangents[0] * _hypot(1, order / primals[0])
