"""Predictions of a fitted GLM."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast, concrete, float_type, full_precision
from expfam_jax._src.glm.inputs import check_takes_trials, column_names, read_rows
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import mark_failure, shield
from expfam_jax._src.solve.status import warn

if TYPE_CHECKING:
    from expfam_jax._src.glm.result import GLMFit

_NEUTRAL = {
    "offset": "offset=0 for none",
    "trials": "trials=1 for the mean per trial",
    "weights": "weights=1",
}


def predict(fit: "GLMFit", X: Any, kind: str, given: dict[str, Any]) -> Any:
    """Check the new rows, and predict for them."""
    if kind not in ("mean", "link", "natural"):
        raise ValueError(f"kind is {kind!r}, but must be 'mean', 'link' or 'natural'.")
    response, models = Response(fit.family._form, fit._model.scale), fit.status.shape
    matters = {"offset": True, "trials": kind == "mean", "weights": kind == "natural" and response.dispersed}
    for name in fit._model.used:
        if matters[name] and given[name] is None:
            raise ValueError(
                f"The fit used {name}, which changes this prediction. Pass it, or {_NEUTRAL[name]}."
            )
    if given["trials"] is not None:
        check_takes_trials(fit.family)

    X = _read_design(fit, X)
    shapes = {"offset": response.coef_shape, "trials": (), "weights": ()}
    read = [read_rows(given[name], name, (X.shape[-2], *shape), models) for name, shape in shapes.items()]
    arrays, batched = zip((X, X.ndim > 2), *read, strict=True)
    dtype = float_type(fit.coef, X)
    result, outside = _predict(dataclasses.replace(fit, _names=None), cast(arrays, dtype), kind, batched)
    if (outside := concrete(outside)) is not None and outside.any():
        warn(
            f"{outside.sum():,} predictions are NaN, the first at row {np.argwhere(outside)[0][-1]}: the "
            f"predictor leaves the domain of {response.form.definition.label}. Predict nearer to the data.",
            RuntimeWarning,
        )
    return result


def _read_design(fit: "GLMFit", X: Any) -> Any:
    names, columns = column_names(X), fit.aliased.shape[-1] - fit._model.intercept
    if None not in (names, fit._names) and names != fit._names:
        raise ValueError(
            f"X has the columns {names}, but the fit had {fit._names}. Select those, in that order."
        )
    X = as_numbers(X, "X")
    if np.ndim(X) == 1 and columns == 1:
        return X.reshape(-1, 1)
    if np.ndim(X) < 2 or X.shape[-1] != columns or X.shape[:-2] not in ((), fit.status.shape):
        raise ValueError(f"X has shape {np.shape(X)}, but must be (rows, {columns}), with the fit's columns.")
    return X


@functools.partial(jax.jit, static_argnames=("kind", "batched"))
@full_precision
def _predict(fits: "GLMFit", arrays: tuple, kind: str, batched: tuple[bool, ...]) -> tuple[Any, Array]:
    def one_model(fit: "GLMFit", arrays: tuple) -> tuple[Any, Array]:
        X, offset, trials, weights = arrays
        finite = jnp.all(jnp.isfinite(fit.coef))
        coef = cast(jnp.where(finite, fit.coef, 0), X.dtype).reshape(len(fit.coef), -1)
        eta = X @ coef[1:] + coef[:1] if fit._model.intercept else X @ coef
        eta += 0 if offset is None else offset.reshape(eta.shape)
        response = Response(cast(fit.family._form, X.dtype), fit._model.scale, fit._shared.astype(X.dtype))
        spread = jnp.broadcast_to(fit.dispersion.astype(X.dtype), len(X))
        response, eta, trials, weights, spread = shield(
            fit.converged, (response, eta, trials, weights, spread)
        )

        def one_row(eta: Array, trials: Array | None, spread: Array) -> tuple[Any, Array]:
            row = response.with_trials(trials)
            if kind == "link":
                return eta.reshape(row.coef_shape), jnp.array(False)
            outside = jnp.isnan(row.cumulant(eta))
            value = row.mean(eta) if kind == "mean" else row.form.layout.unravel(row.natural(eta, spread))
            value = jax.tree.map(lambda part: jnp.where(outside, jnp.nan, part), value)
            return value, outside & jnp.all(jnp.isfinite(eta))

        result, outside = jax.vmap(one_row)(eta, trials, spread if weights is None else spread / weights)
        result = jax.tree.map(lambda part: jnp.where(finite, part, jnp.nan), result)
        return mark_failure(fit.converged, result, (fit.coef, arrays)), outside & finite

    for _ in range(fits.status.ndim):
        one_model = jax.vmap(one_model, (0, tuple(0 if own else None for own in batched)))
    return one_model(fits, arrays)
