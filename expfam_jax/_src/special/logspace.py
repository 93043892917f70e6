"""Sums and differences of exponentials, with derivatives that keep relative accuracy in the tails.

JAX inlines custom_jvp functions when it linearises a scan, and a further derivative then sees the body and
not the rule. So each body here also differentiates correctly as written, at ties and at 0.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from expfam_jax._src.base.precision import keeps_float64

Axis = int | tuple[int, ...] | None


def as_float(x: ArrayLike) -> Array:
    """Return x as an array of floats. An array that already holds floats keeps its precision."""
    array = jnp.asarray(x)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


@keeps_float64
def softplus(x: ArrayLike) -> Array:
    """Return log(1 + exp(x)) elementwise, with derivatives that stay accurate in the tails.

    >>> f"{jax.grad(jax.grad(ef.special.softplus))(45.0):.9e}"
    '2.862518581e-20'

    Args:
        x: an array of any shape.

    Returns:
        An array shaped like `x`.
    """
    return _softplus(as_float(x))


@keeps_float64
def sigmoid(x: ArrayLike) -> Array:
    """Return the logistic function 1 / (1 + exp(−x)), elementwise.

    >>> float(ef.special.sigmoid(0))
    0.5

    Args:
        x: an array of any shape.

    Returns:
        Probabilities, shaped like `x`.
    """
    return _sigmoid(as_float(x))


@keeps_float64
def logsumexp(x: ArrayLike, axis: Axis = None) -> Array:
    """Return log Σ exp(xᵢ) over `axis`, or by default over all entries.

    If every entry is −inf, the result is −inf and its gradient is 0.

    >>> f"{ef.special.logsumexp([0, -45]):.9e}"
    '2.862518581e-20'

    Args:
        x: an array of any shape.
        axis: the axis or axes to sum over, or None for all.

    Returns:
        An array shaped like `x` without those axes.
    """
    array = as_float(x)
    return _logsumexp(array, _axes(array, axis))


@keeps_float64
def softmax(x: ArrayLike, axis: Axis = -1) -> Array:
    """Return exp(xᵢ) / Σ exp(xⱼ) over `axis`. If every entry is −inf it is 0.

    >>> ef.special.softmax([3.0, 3.0, -jnp.inf]).tolist()
    [0.5, 0.5, 0.0]

    Args:
        x: logits, of any shape.
        axis: the axis or axes to normalise over, or None for all.

    Returns:
        Probabilities, shaped like `x`.
    """
    array = as_float(x)
    return _softmax(array, _axes(array, axis))


@keeps_float64
def log_softmax(x: ArrayLike, axis: Axis = -1) -> Array:
    """Return xᵢ − log Σ exp(xⱼ) over `axis`. If every entry is −inf it is −inf.

    >>> f"{ef.special.log_softmax([0, -45])[0]:.9e}"
    '-2.862518581e-20'

    Args:
        x: logits, of any shape.
        axis: the axis or axes to normalise over, or None for all.

    Returns:
        Log probabilities, shaped like `x`.
    """
    array = as_float(x)
    return _log_softmax(array, _axes(array, axis))


@keeps_float64
def log1mexp(x: ArrayLike) -> Array:
    """Return log(1 − exp(x)) for x < 0. It is −inf at 0 and NaN above.

    >>> f"{ef.special.log1mexp(-1e-20):.6f}"
    '-46.051702'

    Args:
        x: log probabilities, of any shape.

    Returns:
        The log probabilities of the complements, shaped like `x`.
    """
    return _log1mexp(as_float(x))


@keeps_float64
def log_expm1(x: ArrayLike) -> Array:
    """Return log(exp(x) − 1) for x > 0, the inverse of softplus. It is −inf at 0 and NaN below.

    >>> float(ef.special.log_expm1(1000))
    1000.0

    Args:
        x: an array of any shape.

    Returns:
        An array shaped like `x`.
    """
    array = as_float(x)
    return array + _log1mexp(-array)


def _decay(x: Array) -> Array:
    """Return exp(−|x|)."""
    # Softplus and its first two derivatives all start here, so XLA computes one exponential for the three.
    return jnp.exp(jnp.where(x < 0, x, -x))


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jnp.where(x < 0, 0, x) + jnp.log1p(_decay(x))


@jax.custom_jvp
def _sigmoid(x: Array) -> Array:
    decay = _decay(x)
    return jnp.where(x < 0, decay, 1) / (1 + decay)


@jax.custom_jvp
def _logistic_density(x: Array) -> Array:
    decay = _decay(x)
    return decay / jnp.square(1 + decay)


_softplus.defjvps(lambda tangent, _, x: tangent * _sigmoid(x))
_sigmoid.defjvps(lambda tangent, _, x: tangent * _logistic_density(x))
# −tanh(x/2) is 1 − 2·sigmoid(x) without the cancellation at 0.
_logistic_density.defjvps(lambda tangent, density, x: tangent * (-density * jnp.tanh(x / 2)))


@jax.custom_jvp
def _log1mexp(x: Array) -> Array:
    # The usual switch is at −log 2, but log1p in JAX 0.10 loses two digits near −0.41.
    is_near = x > -1.25
    return jnp.where(is_near, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.where(is_near, 0, jnp.exp(x))))


@jax.custom_jvp
def _odds(x: Array) -> Array:
    """Return p / (1 − p) for p = exp(x)."""
    # With abs, both 0.0 and −0.0 give +inf, which is the limit from inside the domain.
    return jnp.exp(x) / jnp.abs(jnp.expm1(x))


_log1mexp.defjvps(lambda tangent, _, x: tangent * -_odds(x))
_odds.defjvps(lambda tangent, odds, _: tangent * (odds * (1 + odds)))


def _axes(x: Array, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _peak(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the maximum over the axes, and a mask of the first entry that attains it.

    The mask comes from `argmax`, not from `==`. XLA may compute x twice with different rounding, and then no
    entry would equal the maximum.
    """
    x = jax.lax.stop_gradient(x)
    peak = jnp.max(x, axes, keepdims=True, initial=-np.inf)
    if not x.size:
        return peak, jnp.zeros(x.shape, bool)
    shape, axes = [length if axis in axes else 1 for axis, length in enumerate(x.shape)], tuple(sorted(axes))
    if len(axes) != 1:
        x, axes = jnp.moveaxis(x, axes, range(len(axes))).reshape(math.prod(shape), -1), (0,)
    first = jax.lax.argmax(x, axes[0], np.int32).reshape(peak.shape)
    return peak, jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape) == first


def _split(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return the maximum, x minus the maximum, and Σ exp of that over all entries but the largest.

    The largest entry's term is 1. Leaving it out keeps the rest accurate even when it is far below eps.
    """
    peak, is_peak = _peak(x, axes)
    is_finite = jnp.isfinite(peak)
    # This keeps the value, and gives it the derivative of the one entry that the sum leaves out.
    peak = jnp.where(is_finite, jnp.sum(jnp.where(is_peak, x, 0), axes, keepdims=True), peak)
    # An infinite peak would give inf − inf.
    is_maximal = jnp.where(is_finite, is_peak, x == peak)
    shifted = jnp.where(is_maximal, jnp.where(peak == -np.inf, peak, 0), x - peak)
    rest = jnp.sum(jnp.where(is_peak, 0, jnp.exp(shifted)), axes, keepdims=True)
    return peak, shifted, rest


def _centre(tangent: Array, x: Array, probabilities: Array, axes: tuple[int, ...]) -> Array:
    """Return the tangent minus its mean under the probabilities.

    Subtracting the largest entry's tangent first replaces that entry's 1 − p, which cancels, by the sum of
    the other probabilities. The outer `where` looks redundant, but its transpose does the same for reverse
    mode.
    """
    _, is_peak = _peak(x, axes)
    origin = jnp.sum(jnp.where(is_peak, tangent, 0), axes, keepdims=True)
    offset = jnp.where(is_peak, 0, tangent - origin)
    return offset - jnp.sum(probabilities * offset, axes, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _logsumexp(x: Array, axes: tuple[int, ...]) -> Array:
    peak, _, rest = _split(x, axes)
    return jnp.squeeze(peak + jnp.log1p(rest), axes)


@_logsumexp.defjvp
def _logsumexp_jvp(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    return _logsumexp(x, axes), jnp.sum(_softmax(x, axes) * tangent, axes)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    _, shifted, rest = _split(x, axes)
    return jnp.exp(shifted) / (1 + rest)


@_softmax.defjvp
def _softmax_jvp(axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    probabilities = _softmax(x, axes)
    return probabilities, probabilities * _centre(tangent, x, probabilities, axes)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_softmax(x: Array, axes: tuple[int, ...]) -> Array:
    _, shifted, rest = _split(x, axes)
    return shifted - jnp.log1p(rest)


@_log_softmax.defjvp
def _log_softmax_jvp(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    return _log_softmax(x, axes), _centre(tangent, x, _softmax(x, axes), axes)
