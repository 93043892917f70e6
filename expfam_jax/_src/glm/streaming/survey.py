"""The first pass. It checks every row, and finds a few rows that have the moments of them all.

The basis, the aliased columns and the start depend on the data only through those moments.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm.faults import NO_WEIGHT, explain
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.screening import effective_weights, screen
from expfam_jax._src.glm.streaming.passes import Passes
from expfam_jax._src.regression.likelihood import Likelihood, Rows
from expfam_jax._src.regression.response import Response


class StandIns(NamedTuple):
    """Rows with the weighted mean and covariance of X and the offset, and with the mean statistic."""

    X: Array
    likelihood: Likelihood
    nobs: Array


def survey(passes: Passes) -> StandIns:
    model, response, dtype = passes.batches.inputs.model, passes.batches.inputs.response, np.dtype(float)
    quasi, shift = model.is_quasi(response), None
    # Merging in pairs, as a binary counter carries, keeps rounding from hiding an aliased column.
    roots: list[Any] = []
    sums: Any = 0
    for number, chunk in enumerate(passes.chunks(), 1):
        shift = _typical(chunk.data) if shift is None else shift
        valid, root, own, ends = _moments(response, chunk.data, shift, quasi)
        if not valid:
            raise ValueError(explain(model, response, Data(None), chunk.data, 0, dtype, label=chunk.name))
        sums = sums + own
        roots.append(root)
        for _ in range((number & -number).bit_length() - 1):
            roots.append(_merged([roots.pop(), roots.pop()]))
    (total, nobs, trials, *statistic), root = sums, _merged(roots)
    if not total > 0:
        raise ValueError(NO_WEIGHT)

    spread = root[1:, 1:] * np.sqrt((len(root) - 1) / total)
    mean = shift + root[0, 1:] / root[0, 0]
    points = mean + np.vstack([spread, -spread]) if len(spread) else mean[None]
    columns, count = chunk.data.X[0].shape[1], len(points)
    offset = np.pad(points[:, columns:], ((0, 0), (0, response.size - response.width)))
    rows = Rows(
        np.tile(np.array(statistic) / total, (count, 1)),  # type: ignore[arg-type]
        np.full(count, total / count),  # type: ignore[arg-type]
        offset if "offset" in model.used else None,  # type: ignore[arg-type]
        np.full(count, trials / total) if "trials" in model.used else None,  # type: ignore[arg-type]
    )
    whole = "freq_weights" not in model.used and nobs < 2**31
    return StandIns(
        points[:, :columns], Likelihood(response, rows, *ends), xp.asarray(nobs, xp.int32 if whole else dtype)
    )


def _merged(roots: list[np.ndarray]) -> Any:
    return np.linalg.qr(np.vstack(roots), mode="r")


def _columns(data: Data) -> Array:
    (X,), offset = data.X, data.offset
    return X if offset is None else xp.hstack([X, offset.reshape(len(X), -1)])


def _typical(data: Data) -> Array:
    """Return a point among the rows. Moments about it lose no digits to the columns' means."""
    columns, weights = _columns(data), effective_weights(data)
    live = xp.all(xp.isfinite(columns), axis=1) & (weights is None or weights > 0)
    return xp.sum(columns[live] / max(live.sum(), 1), axis=0)


def _moments(response: Response, data: Data, shift: Array, quasi: bool) -> tuple[Array, ...]:
    """Return whether a block is valid, the R of its weighted [1, X, offset], its sums, and its anchors."""
    usable = xp.all(xp.isfinite(data.X[0]), axis=1)
    likelihood, valid = screen(response, data, usable, quasi, may_be_empty=True)
    weights, rows = likelihood.weights()[:, None], likelihood.rows
    centred = xp.pad(_columns(data) - shift[None], ((0, 0), (1, 0)), constant_values=1)
    centred = xp.where(weights > 0, xp.sqrt(weights) * centred, 0)
    # Cholesky's factor is several times as quick, and as good unless columns are nearly collinear.
    quick = xp.cholesky(gram := centred.T @ centred).T
    clear = xp.all(xp.diag(quick) ** 2 > epsilon(gram) ** 0.25 * xp.diag(gram))
    root = quick if clear else _merged([centred, np.zeros_like(gram)[len(centred) :]])
    trials = 0 * weights if rows.trials is None else weights * rows.trials[:, None]
    terms = xp.hstack([weights, likelihood.copies()[:, None], trials, weights * rows.statistic])
    return valid, root, xp.sum(terms, axis=0), (likelihood.anchor, likelihood.origin)  # type: ignore[return-value]
