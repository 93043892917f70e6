"""The reference distribution of Wald's tests and intervals: Student's t if the dispersion was estimated."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from scipy.special import stdtr, stdtrit

from expfam_jax._src.base.arrays import as_numbers, concrete

if TYPE_CHECKING:
    from expfam_jax._src.glm.result import GLMFit


def read_level(level: Any) -> Any:
    level = as_numbers(level, "level")
    if np.ndim(level) or ((known := concrete(level)) is not None and not 0 < known < 1):
        raise ValueError(f"level is {level}, but must be one number between 0 and 1, such as 0.95.")
    return level


def pvalue(fit: "GLMFit", statistic: Array) -> Array:
    """Return the chance of a statistic as far from 0. Its leading axes are those of the fit."""
    lower = -jnp.abs(statistic)
    return 2 * (ndtr(lower) if fit._model.dispersion == "fixed" else _student(stdtr, fit, lower))


def critical_value(fit: "GLMFit", level: Any) -> Array:
    """Return, for each model, how many standard errors an interval extends to each side."""
    tail = jnp.full(fit.status.shape, (1 - level) / 2, fit.dispersion.dtype)
    return -(ndtri(tail) if fit._model.dispersion == "fixed" else _student(stdtrit, fit, tail))


def _student(function: Callable[..., Any], fit: "GLMFit", values: Array) -> Array:
    # JAX's incomplete beta function loses its digits at the degrees of freedom of a large data set.
    df = jnp.broadcast_to(jnp.expand_dims(fit.df_resid, range(fit.status.ndim, values.ndim)), values.shape)
    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return jax.pure_callback(
        _on_host(function), result, jax.lax.stop_gradient(df), values, vmap_method="broadcast_all"
    )


@functools.cache
def _on_host(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda df, values: function(np.asarray(df, float), np.asarray(values, float)).astype(values.dtype)
