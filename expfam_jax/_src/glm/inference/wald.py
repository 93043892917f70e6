"""The reference distribution of Wald's tests and intervals: Student's t if the dispersion was estimated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import stdtr, stdtrit

from expfam_jax._src.base.arrays import as_numbers, concrete
from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm.inference.fields import GLMFields


def read_level(level: Any) -> Any:
    level = as_numbers(level, "level")
    if np.ndim(level) or ((known := concrete(level)) is not None and not 0 < known < 1):
        raise ValueError(f"level is {level}, but must be one number between 0 and 1, such as 0.95.")
    return level


def pvalues(fit: GLMFields) -> Any:
    return jax.tree.map(functools.partial(_pvalue, fit), fit.coef, fit.se)


def _pvalue(fit: GLMFields, coef: Array, se: Array) -> Array:
    """Return the chance of an estimate as far from 0."""
    # Where the standard error is NaN, no NaN may enter the arithmetic that a masked gradient passes through.
    known = ~xp.isnan(se)
    lower = -xp.abs(xp.where(known, coef, 1) / xp.where(known, se, 1))
    tail = xp.ndtr(lower) if (df := degrees_of_freedom(fit)) is None else _student(stdtr, df, lower)
    return xp.where(known, 2 * tail, se)


def critical_value(fit: GLMFields, level: Any) -> Array:
    """Return, for each model, how many standard errors an interval extends to each side."""
    tail = xp.full(fit.status.shape, (1 - level) / 2, fit.dispersion.dtype)
    return -quantile(degrees_of_freedom(fit), tail)


def degrees_of_freedom(fit: GLMFields) -> Array | None:
    """Return those of Student's t, or None for the normal."""
    return None if fit._model.dispersion == "fixed" else xp.where(fit._spare > 0, fit._spare, 1)


def quantile(df: Array | None, tail: Array) -> Array:
    return xp.ndtri(tail) if df is None else _student(stdtrit, df, tail)


def _student(function: Callable[..., Any], df: Array, values: Array) -> Array:
    df = xp.broadcast_to(xp.expand_dims(df.astype(values.dtype), range(df.ndim, values.ndim)), values.shape)
    return function(df, values) if xp.on_host else _from_scipy(function, df, values)


# JAX's incomplete beta function loses its digits at the degrees of freedom of a large data set.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _from_scipy(function: Callable[..., Any], df: Array, values: Array) -> Array:
    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return jax.pure_callback(_on_host(function), result, df, values, vmap_method="broadcast_all")


@_from_scipy.defjvp
def _from_scipy_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    by_df, by_value = (_from_scipy(_partial(function, k), *primals) for k in (0, 1))
    return _from_scipy(function, *primals), by_df * tangents[0] + by_value * tangents[1]


@functools.cache
def _partial(function: Callable[..., Any], argument: int) -> Callable[..., np.ndarray]:
    """Return a slope of `function` by central differences, since SciPy has none in the degrees of freedom."""

    def slope(*arguments: np.ndarray) -> np.ndarray:
        at = arguments[argument]
        step = 1e-5 * np.maximum(np.abs(at), 1e-3)
        with np.errstate(invalid="ignore"):
            high, low = (
                function(*arguments[:argument], at + s, *arguments[argument + 1 :]) for s in (step, -step)
            )
            return np.nan_to_num((high - low) / (2 * step))

    return slope


@functools.cache
def _on_host(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda df, values: function(np.asarray(df, float), np.asarray(values, float)).astype(values.dtype)
