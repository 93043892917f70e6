"""The Tweedie log density, written as its value when the mean is x, minus half the deviance.

No large terms cancel in either part, and every x takes the same work.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from expfam_jax._src.base.polynomial import polynomial
from expfam_jax._src.special.stirling import LOG_2PI, stirling_error

HIGHEST_POWER = 10
"""Beyond this power, the peak of Zolotarev's integrand is too sharp for the quadrature nodes."""

# The Taylor coefficients of (exp u − 1 − u) / u² for |u| < 1/2, and of (sin z / z − 1) / z² in powers of z²
# for z < 3/2.
_EXP = tuple(1 / math.factorial(n + 2) for n in range(14))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11))


def log_mean(theta: Array, power: Array, dispersion: Array) -> Array:
    """Return the logarithm of the mean."""
    return jnp.log((1 - power) * dispersion * theta) / (1 - power)


def _divergence(count: Array, rate: Array, log_ratio: Array) -> Array:
    """Return rate − count − count · log_ratio, where `log_ratio` is log(rate / count)."""
    is_near = jnp.abs(log_ratio) < 0.5
    near = jnp.where(is_near, log_ratio, 0)
    series = polynomial(_EXP if near.dtype == jnp.float64 else _EXP[:8], near)
    return jnp.where(is_near, count * near * near * series, rate - count * (1 + log_ratio))


def half_deviance(theta: Array, x: Array, power: Array, dispersion: Array) -> Array:
    """Return log p(x; mean x) − log p(x; θ), for x > 0."""
    log_x, log_mu = jnp.log(x), log_mean(theta, power, dispersion)
    at_x, at_mu = (jnp.exp((2 - power) * value) / dispersion for value in (log_x, log_mu))
    in_a = _divergence(at_x, at_mu, (2 - power) * (log_mu - log_x)) / (2 - power)
    return in_a + _divergence(at_x / (power - 1), -theta * x, (1 - power) * (log_mu - log_x))


def _log_sum(term: Callable[[Array], Array], count: int, dtype: Any) -> Array:
    """Return log Σ exp(term(k)) over k below `count`, a term at a time, so that many rows fit in memory."""

    def add(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (top, total), new = state, term(k.astype(dtype))
        highest = lax.stop_gradient(jnp.maximum(top, new))
        return highest, total * jnp.exp(top - highest) + jnp.exp(new - highest)

    top, total = lax.fori_loop(0, count, add, (jnp.array(jnp.finfo(dtype).min), jnp.zeros((), dtype)))
    return top + jnp.log(total)


def _with_forward_derivatives(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Differentiate a function of two scalars in forward mode, since reverse mode would store every term."""

    def rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        along = jax.vmap(lambda *move: jax.jvp(function, primals, move), out_axes=(None, 0))
        value, slopes = along(*jnp.eye(2, dtype=primals[0].dtype))
        return value, slopes[0] * tangents[0] + slopes[1] * tangents[1]

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule)
    return wrapped


@_with_forward_derivatives
def _jump_sum(log_rate: Array, power: Array) -> Array:
    """Return the log of the series of Dunn and Smyth (2005), with Stirling's formula factored out of it.

    The series runs over the number j of gamma jumps. Its terms form one peak, with mean `rate` and variance
    (power − 1) · rate.
    """
    count, depth = (48, 30) if power.dtype == jnp.float64 else (32, 17)
    rate, excess = jnp.exp(log_rate), power - 1
    is_wide = (rate * excess > 2) & (rate > 100 * excess)

    # The window holds the terms within exp(−depth) of the largest. It skips some only if the peak is smooth.
    centre, margin = lax.stop_gradient((jnp.where(is_wide, 1, rate), depth * excess))
    reach = jnp.sqrt(2 * margin * centre)
    first = jnp.maximum(jnp.floor(centre - reach), 1)
    stride = jnp.maximum(jnp.ceil((centre + reach + margin / 3 - first) / (count - 1)), 1)
    # A difference of logarithms would lose digits near the peak, and a ratio to a tiny rate would overflow.
    is_many = (rate > 1) & ~is_wide
    unit, log_rest = jnp.where(is_many, rate, 1), jnp.where(is_many, 0, log_rate)

    # The sum of a wide peak equals its integral. The nodes are in log j and move with the peak, which keeps
    # the derivatives from cancelling.
    log_spread = jnp.where(is_wide, jnp.log(excess) - log_rate, 0) / 2
    spread, step, shape = jnp.exp(log_spread), 20 / (count - 1), (2 - power) / excess

    def term(k: Array) -> Array:
        whole, move = first + stride * k, spread * (step * k - 11.5)
        jumps = jnp.where(is_wide, rate * jnp.exp(move), whole)
        log_ratio = jnp.where(is_wide, -move, log_rest - jnp.log1p((whole - unit) / unit))
        errors = stirling_error(jumps) + stirling_error(shape * jumps)
        return jnp.where(is_wide, move, 0) - _divergence(jumps, rate, log_ratio) / excess - errors

    log_weight = jnp.where(is_wide, log_rate + log_spread + math.log(step), jnp.log(stride))
    return _log_sum(term, count, power.dtype) + log_weight + jnp.log(shape) / 2


def compound_log_density(x: Array, power: Array, dispersion: Array) -> Array:
    """Return log p(x; mean x) for x > 0 and a power between 1 and 2."""
    log_rate = (2 - power) * jnp.log(x) - jnp.log(dispersion * (2 - power))
    return _jump_sum(log_rate, jnp.asarray(power, log_rate.dtype)) - LOG_2PI - jnp.log(x)


def _log_zolotarev(w: Array, power: Array) -> Array:
    """Return log(K(u) / K(0)) for Zolotarev's function K, at u = π tanh w."""
    shares = jnp.stack([power - 2, jnp.ones_like(power), power - 1]) / (power - 1)
    angle = shares * jnp.pi * jnp.tanh(w)
    # The supplement keeps the sine's digits as the angle nears π.
    supplement = jnp.pi * (1 - shares + shares * 2 / (1 + jnp.exp(2 * w)))
    is_small = angle < 1.5
    small, large = jnp.where(is_small, angle, 0) ** 2, jnp.where(is_small, 1, angle)
    sine = jnp.sin(jnp.where(is_small, 1, supplement))
    log_sinc = jnp.where(is_small, jnp.log1p(small * polynomial(_SINE, small)), jnp.log(sine / large))
    return (power - 2) * log_sinc[0] + log_sinc[1] - (power - 1) * log_sinc[2]


@_with_forward_derivatives
def _zolotarev_integral(log_size: Array, power: Array) -> Array:
    """Return log ∫ s k exp(−s (k − 1)) du / π from 0 to π, where s is the size and k = K(u) / K(0)."""
    count = 128 if power.dtype == jnp.float64 else 64
    fixed_size, fixed_power = lax.stop_gradient((log_size, power))
    cutoff = jnp.log1p(40 * jnp.exp(-fixed_size))

    def halve(turn: Array, log_end: Array) -> Array:
        trial = log_end - 8 * 0.5 ** (turn + 1).astype(log_end.dtype)
        return jnp.where(_log_zolotarev(jnp.exp(trial), fixed_power) > cutoff, trial, log_end)

    # log k is at least α u² / 2, which gives a bound beyond which the integrand is negligible.
    bound = jnp.minimum(jnp.log(2 * cutoff * (fixed_power - 1) / (fixed_power - 2)) / 2, 3)
    step = jnp.exp(lax.fori_loop(0, 9, halve, bound)) / count

    def term(node: Array) -> Array:
        # The integrand is even in w, so the midpoint rule converges geometrically.
        log_k = _log_zolotarev(w := step * (node + 0.5), power)
        return log_k - jnp.exp(log_size) * jnp.expm1(log_k) - 2 * jnp.log(jnp.cosh(w))

    return _log_sum(term, count, power.dtype) + jnp.log(step) + log_size


def stable_log_density(x: Array, power: Array, dispersion: Array) -> Array:
    """Return log p(x; mean x) for a power above 2, where `h` is a stable density of index α."""
    power = jnp.asarray(power, x.dtype)
    index = (power - 2) / (power - 1)
    log_size = (2 - power) * jnp.log(x) - jnp.log(dispersion * (power - 1) * (power - 2))
    log_z = (log_size + jnp.log(power - 1)) / (power - 1) - index * jnp.log(index)

    # In the long tail of `h`, the integrand's peak is too narrow, but the alternating series in z converges
    # fast.
    is_tail = log_z < math.log(0.25)
    k, tail_z = jnp.arange(1, 27, dtype=x.dtype), jnp.where(is_tail, log_z, -2)
    factors = jnp.exp(gammaln(1 + index * k) - gammaln(1 + k)) * jnp.sin(jnp.pi * index * k) / jnp.pi
    series = jnp.sum(jnp.where(k % 2 == 1, factors, -factors) * jnp.exp((k - 1) * tail_z))
    tail = jnp.log(series) + tail_z + jnp.exp(jnp.where(is_tail, log_size, 0))
    bulk = _zolotarev_integral(jnp.where(is_tail, 0, log_size), power) + jnp.log(power - 2)
    return jnp.where(is_tail, tail, bulk) - jnp.log(x)
