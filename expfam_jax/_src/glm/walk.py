"""The loop of `fit_path` over its folds and penalties."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base import progress
from expfam_jax._src.base.arrays import epsilon, full_precision
from expfam_jax._src.base.backend import jit_if_traced, xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.compiling import program
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm.estimation import Solved, estimate
from expfam_jax._src.glm.held_out import held_out_loss
from expfam_jax._src.glm.model import Data, Model, Plan, Settings
from expfam_jax._src.glm.result import GLMFit

# A ridge never reaches 0, so its path starts at this multiple of the largest curvature.
_STIFFEST_RIDGE = 100


class Schedule(NamedTuple):
    penalties: Any
    """λ or, if `min_ratio` is given, only a stand-in for their number."""
    min_ratio: Any
    l1_ratio: Any
    factors: Any
    folds: Any
    """Each row's fold, or None."""


def _choose_penalties(schedule: Schedule, solved: Solved) -> Array:
    """Choose from the fit with no slopes: l1 competes with its score, and l2 with its curvature."""
    factors, ratio = schedule.factors, schedule.l1_ratio
    (block, *_), objective, point = xp.stop_gradient(
        (solved.columns.blocks, solved.objective, solved.solution.point)
    )
    scale = block.basis.transform.diagonal()[-len(factors) :]
    curvatures = objective.likelihood.expand(objective.design.matvec(point), observed=False).hessian

    def by_column(values: Array, unit: Array) -> Array:
        largest = xp.max(xp.abs(values[block.place].reshape(-1, block.width)), axis=1)[-len(factors) :]
        return xp.where((factors > 0) & (unit != 0), largest / unit / factors, 0)

    pulls = by_column(objective.slopes(point)[1], scale)
    stiffness = by_column(objective.design.diagonal(curvatures), scale**2)
    # Rounding in the pull must not let a slope in at the first penalty.
    first = xp.where(
        ratio > 0, xp.max(pulls) * (1 + epsilon(pulls) ** 0.5) / ratio, _STIFFEST_RIDGE * xp.max(stiffness)
    )
    first = xp.where(first > 0, first, 1)
    last = schedule.min_ratio * xp.minimum(
        first, xp.min(stiffness, where=stiffness > 0, initial=xp.inf) / (1 - ratio)
    )
    return first * (last / first) ** xp.linspace(0, 1, len(schedule.penalties), dtype=first.dtype)


@program("model", "plan", "folds")
@full_precision
def walk(
    model: Model, plan: Plan, family: Family, data: Data, settings: Settings, schedule: Schedule, folds: int
) -> tuple[tuple[Array, GLMFit, Array | None, Array | None], Array]:
    """Return the fields of a `Path`, and every fit's status: first those to all rows, then each fold's."""
    dtype, quiet, automatic = (
        settings.dispersion.dtype,
        dataclasses.replace(plan, progress=False),
        schedule.min_ratio is not None,
    )
    weights = xp.ones(len(data.y), dtype) if data.weights is None else data.weights
    sizes = weights * (1 if data.freq_weights is None else data.freq_weights)
    # Place −1 stands for a penalty that makes every slope 0.
    places = xp.arange(-int(automatic), len(schedule.penalties))

    def fit_at(fold: Array, state: tuple[Array, Array], place: Array) -> tuple[Any, tuple[GLMFit, Array]]:
        penalties, warm = state
        kept = True if schedule.folds is None else schedule.folds != fold
        share = xp.sum(sizes, where=kept) / xp.sum(sizes)
        penalty = xp.where(place < 0, 0, penalties[place]) * share * schedule.factors
        l1 = xp.where(
            (place < 0) & (schedule.factors > 0), xp.finfo(dtype).max ** 0.5, penalty * schedule.l1_ratio
        )
        own = settings._replace(l1=(l1,), l2=(penalty * (1 - schedule.l1_ratio),))
        fit, solved = estimate(
            model, quiet, family, data._replace(weights=xp.where(kept, weights, 0)), own, warm=warm
        )
        if automatic:
            choose_all = functools.partial(_choose_penalties, xp.stop_gradient(schedule), solved)
            penalties = only_if((place < 0) & (fold < 0), choose_all, penalties)
        if plan.progress:
            progress.tick("fits", (folds + 1) * len(places))
        loss = held_out_loss(fit, data._replace(weights=xp.where(kept, 0, weights))) if folds else share
        return (penalties, xp.stop_gradient(xp.where(fit.converged, fit.coef, warm))), (fit, loss)

    @jit_if_traced  # Traced once, for both the fits' shapes and the loop.
    def along(penalties: Array, fold: Array) -> Any:
        shape = (data.X[0].shape[1] + model.intercepts[0], *model.response(family).coef_shape)
        first = penalties, xp.full(shape, xp.nan, dtype)
        (penalties, _), found = xp.scan(functools.partial(fit_at, fold), first, places)
        return penalties, *jax.tree.map(lambda leaf: leaf[int(automatic) :], found)

    def next_fold(state: tuple[Array, GLMFit], fold: Array) -> tuple[Any, tuple[Array, Array]]:
        penalties, fits, losses = along(state[0], fold)
        return (penalties, choose(fold < 0, fits, state[1])), (
            xp.where(fits.converged, losses, xp.nan),
            fits.status,
        )

    penalties = xp.sort(schedule.penalties)[::-1]
    empty = (
        None if xp.on_host else jax.tree.map(xp.zeros_like, jax.eval_shape(along, penalties, np.int32(0))[1])
    )
    (penalties, fits), (losses, status) = xp.scan(
        next_fold, (penalties, empty), xp.arange(-1, folds, dtype=xp.int32)
    )
    if plan.progress:
        progress.finish("fits", status)
    if not folds:
        return (penalties, fits, None, None), status
    return (penalties, fits, *_pool(losses[1:], xp.segment_sum(sizes, schedule.folds, folds))), status


def _pool(losses: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the mean loss and its standard error, from each fold's total loss and weight."""
    mean, shares = xp.sum(losses, axis=0) / xp.sum(sizes), sizes / xp.sum(sizes)
    gaps = losses / xp.where(sizes > 0, sizes, 1)[:, None] - mean[None]
    return mean, xp.sqrt(shares @ gaps**2 / (len(sizes) - 1))
