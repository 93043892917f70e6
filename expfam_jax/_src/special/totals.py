"""Sums in log space for dynamic programs, in which −inf stands for a state that cannot occur."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_MOST_UNROLLED = 8


def peak(scores: Array, axis: int | tuple[int, ...]) -> Array:
    """Return a constant to subtract: the largest score, or 0 if that is not finite."""
    largest = jnp.max(lax.stop_gradient(scores), axis=axis, keepdims=True)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def log_total(scores: Array, axis: int | tuple[int, ...]) -> Array:
    """Return log Σ exp. Where every score is −inf it is −inf, and all its derivatives are 0."""
    shift = peak(scores, axis)
    return safe_log(jnp.sum(jnp.exp(scores - shift), axis=axis)) + jnp.squeeze(shift, axis)


def fold_max(scores: Array, axes: tuple[int, ...] = (0,)) -> Array:
    """Return the maximum over leading axes, which may be short."""
    return _fold(jnp.maximum, jnp.max, scores, axes)


def fold_log_total(scores: Array, axes: tuple[int, ...] = (0,)) -> Array:
    """Return `log_total` over leading axes, which may be short."""
    shift = fold_max(lax.stop_gradient(scores), axes)
    shift = jnp.where(jnp.isfinite(shift), shift, 0)
    return safe_log(_fold(jnp.add, jnp.sum, jnp.exp(scores - jnp.expand_dims(shift, axes)), axes)) + shift


def _fold(
    pair: Callable[..., Array], whole: Callable[..., Array], values: Array, axes: tuple[int, ...]
) -> Array:
    """Reduce short axes slice by slice, which XLA fuses and vectorises as it does not a reduction."""
    for axis in sorted(axes, reverse=True):
        short = values.shape[axis] <= _MOST_UNROLLED
        values = functools.reduce(pair, jnp.unstack(values, axis=axis)) if short else whole(values, axis=axis)
    return values


def safe_log(weights: Array) -> Array:
    """Return the logarithm. At 0 it is −inf, and all its derivatives are 0."""
    empty = weights == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, weights)))


def shares(weights: Array, axis: int | tuple[int, ...]) -> Array:
    """Return the weights over their total, or NaN where there is nothing to share."""
    total = jnp.sum(weights, axis=axis, keepdims=True)
    return jnp.where(total > 0, weights / jnp.where(total > 0, total, 1), jnp.nan)


def proportions(counts: Array) -> Array:
    """Return the counts over their total along the last axis. Where that is 0, they are equal."""
    counts = jnp.where(jnp.sum(counts, axis=-1, keepdims=True) == 0, 1, counts)
    return counts / jnp.sum(counts, axis=-1, keepdims=True)
