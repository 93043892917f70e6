"""Wald tests and intervals. They use Student's t if a dispersion or a shape was estimated, or else z."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, concrete, epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.special.student import f_tail, t_quantile


def read_level(level: Any) -> Any:
    level = as_numbers(level, "level")
    if np.ndim(level) or ((known := concrete(level)) is not None and not 0 < known < 1):
        raise ValueError(f"level is {level}, but must be one number between 0 and 1, such as 0.95.")
    return level


def pvalues(fit: GLMFields) -> Any:
    return jax.tree.map(functools.partial(_pvalue, fit), fit.coef, fit.se)


def _pvalue(fit: GLMFields, coef: Array, se: Array) -> Array:
    """Return the two-sided p-value for the hypothesis that the coefficient is 0."""
    # A NaN is replaced before the division, since it would reach the gradient even through a `where`.
    known, models = ~xp.isnan(se), range(fit.status.ndim, se.ndim)
    size = xp.abs(xp.where(known, coef, 1) / xp.where(known, se, 1))
    if (df := degrees_of_freedom(fit)) is None:
        return xp.where(known, 2 * xp.ndtr(-size), se)
    df, factor = (xp.expand_dims(value, models) for value in (df, inflation(fit)))
    return xp.where(known, f_tail(1, df, (size / factor) ** 2), se)


def critical_value(fit: GLMFields, level: Any) -> Array:
    """Return, for each model, how many standard errors an interval extends to each side."""
    return _critical(degrees_of_freedom(fit), inflation(fit), level)


def _critical(df: Array | None, factor: Array, level: Any) -> Array:
    tail = xp.full(factor.shape, (1 - level) / 2, factor.dtype)
    return -(xp.ndtri(tail) if df is None else t_quantile(df, tail)) * factor


def intervals(values: Any, errors: Any, df: Array | None, factor: Array, level: Any) -> Any:
    """Return Wald intervals for a pytree of values, with the lower and upper ends on a new last axis.

    `df` and `factor` are the `degrees_of_freedom` and the `inflation` of each model.
    """
    critical = _critical(df, factor, read_level(level))

    def ends(value: Array, se: Array) -> Array:
        half = se * xp.expand_dims(critical, range(critical.ndim, se.ndim))
        return xp.stack([value - half, value + half], axis=-1)

    return jax.tree.map(ends, values, errors)


def degrees_of_freedom(fit: GLMFields) -> Array | None:
    """Return the degrees of freedom of Student's t, or None if the tests use the standard normal."""
    if fit._robust is not None and fit._robust.df is not None:
        return fit._robust.df
    if fit._moderated_df is not None:
        return fit._moderated_df
    return xp.where(fit._effective_df > 0, fit._effective_df, 1) if fit._estimates_spread else None


def inflation(fit: GLMFields) -> Array:
    """Return the factor by which tests and intervals multiply a standard error.

    The MLE of a dispersion or shape is biased by the factor df / n, as that of a normal variance is, and this
    corrects for it. Pearson's estimate needs no correction, and a sandwich covariance uses neither estimate.
    """
    sandwich = fit._robust is not None and fit._robust.kind != "observed"
    if sandwich or not fit._estimates_spread or fit._model.dispersion == "pearson":
        return xp.ones_like(fit.dispersion)
    df = xp.where(fit._effective_df > 0, fit._effective_df, 1)
    return xp.sqrt(xp.where(fit._effective_df > 0, (fit.df_resid + fit._rank) / df, xp.nan)).astype(df.dtype)


def tail(count: Any, df: Array | None, ratio: Any) -> Array:
    """Return P(F(count, df) > `ratio`). If `df` is None, F is χ²(count) / count."""
    if df is not None:
        return f_tail(count, df, ratio)
    # The derivative of the tail probability can be infinite at 0, so 0 is kept out of the function.
    return xp.where(ratio == 0, 1, xp.gammaincc(count / 2, xp.where(ratio == 0, 1, count * ratio / 2)))


def propagate(fit: GLMFields, jacobian: Array) -> tuple[Array, Array, Array]:
    """Apply the delta method to values with this Jacobian, of shape (*models, values, parameters).

    The parameters are the coefficients, and may go on to the shared parameters. Return the loadings, which
    are the Jacobian times the root of the covariance; which values have a variance; and which values the data
    do not determine, because they depend on an aliased column.
    """
    size, has_limit = jacobian.shape[-1], fit._has_limit & ~fit._selected
    root = fit._checked_root()[..., :size, :]
    finite = xp.isfinite(fit._ravel(fit.se)) | fit._is_aliased
    finite = xp.concatenate([finite, xp.isfinite(fit._shared)], axis=-1)[..., :size]
    finite = finite & has_limit[..., None] & xp.all(xp.isfinite(root), axis=-1)
    undetermined = _undetermined(fit, jacobian) & has_limit[..., None]
    known = ~undetermined & xp.all(finite[..., None, :] | (jacobian == 0), axis=-1)
    loadings = jacobian @ xp.where(finite[..., None], root, 0)
    return xp.where(known[..., None], loadings, 0), known & has_limit[..., None], undetermined


def standard_errors(fit: GLMFields, loadings: Array, known: Array | bool = True) -> Array:
    """Return the standard errors of values that have these `loadings`. A negative variance gives NaN."""
    variance = xp.sum(fit._times_middle(loadings) * loadings, axis=-1)
    positive = known & (variance > 0)
    return xp.where(
        positive, xp.sqrt(xp.where(positive, variance, 1)), xp.where(known & (variance == 0), 0, xp.nan)
    )


def _undetermined(fit: GLMFields, jacobian: Array) -> Array:
    """Return which values change along the fit's null vector by more than its rounding explains."""
    fit, jacobian = xp.stop_gradient((fit, jacobian))
    aliased, start = fit._is_aliased, 0
    if fit._null is None:
        return xp.any((jacobian[..., : aliased.shape[-1]] != 0) & aliased[..., None, :], axis=-1)
    # The columns have different units, so the allowance for rounding is scaled by their standard errors.
    units = xp.linalg.norm(fit._checked_root(), axis=-1)
    units, null = xp.where(xp.isfinite(units), units, 0), xp.where(xp.isfinite(fit._null), fit._null, 0)
    largest = xp.max(xp.abs(null) / xp.where(units > 0, units, xp.inf), axis=-1, keepdims=True)
    rounding, by_design = epsilon(null) ** (1 / 3) * (xp.abs(null) + largest * units), []
    for coef in fit._model.as_parts(fit.coef):
        # The test is made separately for each linear predictor, such as that of each class.
        shape = coef.shape[fit.status.ndim], math.prod(coef.shape[fit.status.ndim + 1 :])
        block = slice(start, start := start + math.prod(shape))
        by_column = *fit.status.shape, jacobian.shape[-2], *shape
        change, allowed = (
            xp.sum((matrix[..., block] * vector[..., None, block]).reshape(by_column), axis=-2)
            for matrix, vector in ((jacobian, null), (xp.abs(jacobian), rounding))
        )
        by_design.append(xp.any(xp.abs(change) > allowed, axis=-1))
    return functools.reduce(xp.logical_or, by_design)
