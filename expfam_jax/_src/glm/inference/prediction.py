"""Predictions of a fitted GLM, and their intervals."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.derivatives import derivatives
from expfam_jax._src.base.lookup import first_true
from expfam_jax._src.base.text import check_choice
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.inference.rows import Cases, over_rows
from expfam_jax._src.glm.inference.wald import critical_value, read_level, standard_errors
from expfam_jax._src.glm.model import Data
from expfam_jax._src.regression.response import Response
from expfam_jax._src.regression.sparse import SparseMatrix
from expfam_jax._src.solve.status import AliasingWarning, warn

PREDICTIONS = "mean", "link", "natural"
INTERVALS = "mean", "link", "observation"


def predict(fit: GLMFields, given: Data, kind: str) -> Any:
    check_choice("kind", kind, PREDICTIONS)
    dispersed = fit._model.response(fit.family).dispersed
    needs = ["offset"] + ["trials"] * (kind == "mean") + ["weights"] * (kind == "natural" and dispersed)
    return with_warning(fit, *over_rows(_predict, fit, given, needs, kind=kind))


def interval(fit: GLMFields, given: Data, level: Any, kind: str) -> Any:
    needs = ["offset"] + ["trials"] * (kind == "mean")
    return with_warning(fit, *over_rows(_interval, fit, given, needs, read_level(level), kind=kind))


def with_warning(fit: GLMFields, result: Any, faults: Array) -> Any:
    """Return `result`, after a warning for each kind of fault that `map_rows` reported."""
    causes = (
        f"the predictor leaves the domain of {fit.family.name}. Predict nearer to the data.",
        "the data do not determine them, since they depend on an aliased column, as for a combination of "
        "levels that never occurred. Drop that term, or pass l2=...",
    )
    for k, (cause, kind) in enumerate(zip(causes, (RuntimeWarning, AliasingWarning), strict=True)):
        for index in first_true(rows := faults[..., k]):
            count = int(rows.sum())
            warn(f"{count:,} predictions are NaN, the first at row {index[-1]}: {cause}", kind)
    return result


def map_rows(cases: Cases, function: Callable[[Any], Any], more: Any, limit: int) -> tuple[Any, Array]:
    """Apply `function` to blocks of (η, trials, `more`), each of at most `limit` rows.

    Also return an (n, 2) array of faults: whether a row's predictor is outside the family's domain, and
    whether the data leave it undetermined.
    """
    undetermined = cases.undetermined()
    eta = xp.where(undetermined[:, None], xp.nan, with_offset(cases))
    result, outside = map_blocks(function, (eta, cases.data.trials, more), limit)
    return result, xp.stack([outside & ~undetermined, undetermined], axis=1)


def with_offset(cases: Cases) -> Array:
    """Return the rows' linear predictors plus their offsets."""
    eta, offset = cases.predictors(), cases.data.offset
    if isinstance(X := cases.data.X[0], SparseMatrix):
        eta = xp.where(X.usable[:, None], eta, xp.nan)
    if offset is None:
        return eta
    return eta + xp.pad(offset.reshape(len(eta), -1), ((0, 0), (0, eta.shape[1] - cases.response.width)))


def _as_coefficients(cases: Cases, eta: Array) -> Any:
    """Give one row's predictors the structure of one row of `coef`."""
    model = cases.fit._model
    shapes = model.shapes(cases.response)
    parts = xp.split(eta, np.cumsum([math.prod(shape) for shape in shapes]))
    return model.as_given([part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)])


def _mean(response: Response, eta: Array) -> Array:
    z = response.through_link(eta)
    if response.link is None or response.coef_shape:
        return response.mean(z)
    return xp.where(xp.isnan(response.cumulant(z)), xp.nan, response.link_mean(eta)[0])


def expand_mean(response: Response, eta: Array, order: int) -> tuple[Array, ...]:
    """Return one row's mean, and its derivatives in η up to this order."""
    return derivatives(_mean, response, eta, order, vector=True)


def _predict(cases: Cases, kind: str) -> tuple[Any, Array]:
    response, data = cases.response, cases.data

    def one_row(eta: Array, trials: Array | None, dispersion: Array) -> tuple[Any, Array]:
        if kind == "link":
            return _as_coefficients(cases, eta), xp.array(False)
        row = response.with_trials(trials)
        z = row.through_link(eta)
        outside = xp.isnan(row.cumulant(z))
        value = _mean(row, eta) if kind == "mean" else row.form.layout.unravel(row.natural(z, dispersion))
        value = jax.tree.map(lambda part: xp.where(outside, xp.nan, part), value)
        return value, outside & xp.all(xp.isfinite(eta))

    dispersion = xp.broadcast_to(cases.fit.dispersion, cases.rows) / (
        1 if data.weights is None else data.weights
    )
    return map_rows(
        cases, lambda block: xp.vmap(one_row)(*block), dispersion, response.form.block or cases.rows
    )


def _interval(cases: Cases, level: Array, kind: str) -> tuple[Any, Array]:
    fit, response = cases.fit, cases.response
    critical = xp.where(fit._has_limit & ~fit._selected, critical_value(fit, level), xp.nan)

    def around(centre: Array, loadings: Array) -> Array:
        half = critical * standard_errors(fit, loadings)
        return xp.stack([centre - half, centre + half], axis=-1)

    def one_row(eta: Array, trials: Array | None, loadings: Array) -> tuple[Any, Array]:
        row = response.with_trials(trials)
        if kind == "link":
            ends = xp.vmap(lambda end: _as_coefficients(cases, end), -1, -1)(around(eta, loadings))
            return ends, xp.array(False)
        mean, slope = expand_mean(row, eta, 1)
        if len(eta) > 1:
            ends = around(mean, slope @ loadings)
        else:
            rising = slope.ravel()[0] >= 0
            ends = xp.vmap(lambda end: _mean(row, end), -1, -1)(around(eta, loadings))
            ends = xp.where(rising, ends, ends[..., ::-1])
            # If an end is outside the link's range or beyond a pole, the interval is unbounded on that side.
            sides = xp.array([-1, 1], ends.dtype).reshape((1,) * mean.ndim + (2,))
            unknown = xp.isnan(around(eta, loadings)[0, 0])
            ends = xp.where(((ends - mean[..., None]) * sides >= 0) | unknown, ends, sides * xp.inf)
        outside = xp.any(xp.isnan(mean))
        return xp.where(outside, xp.nan, ends), outside & xp.all(xp.isfinite(eta))

    def block(rows: tuple[Array, Array | None, Array]) -> Any:
        return xp.vmap(one_row)(rows[0], rows[1], cases.loadings(rows[2]))

    return map_rows(cases, block, xp.arange(cases.rows), cases.block_rows())
