"""The compiled part of `fit_path`. One traced fit serves every penalty and every fold."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base import progress
from expfam_jax._src.base.arrays import epsilon, full_precision
from expfam_jax._src.base.batching import choose
from expfam_jax._src.base.compiling import program
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm.estimation import Aside, estimate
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


def _choose_penalties(schedule: Schedule, aside: Aside) -> Array:
    """Choose from the fit with no slopes: l1 competes with its score, and l2 with its curvature."""
    factors, ratio = schedule.factors, schedule.l1_ratio
    pulls, stiffness = (jnp.where(factors > 0, v[len(v) - len(factors) :] / factors, 0) for v in aside[1:])
    # Rounding in the pull must not let a slope in at the first penalty.
    first = jnp.where(
        ratio > 0, jnp.max(pulls) * (1 + epsilon(pulls) ** 0.5) / ratio, _STIFFEST_RIDGE * jnp.max(stiffness)
    )
    first = jnp.where(first > 0, first, 1)
    last = schedule.min_ratio * jnp.minimum(
        first, jnp.min(stiffness, where=stiffness > 0, initial=jnp.inf) / (1 - ratio)
    )
    return first * (last / first) ** jnp.linspace(0, 1, len(schedule.penalties), dtype=first.dtype)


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
    weights = jnp.ones(len(data.y), dtype) if data.weights is None else data.weights
    sizes = weights * (1 if data.freq_weights is None else data.freq_weights)
    # Place −1 stands for a penalty that makes every slope 0.
    places = jnp.arange(-int(automatic), len(schedule.penalties))

    def fit_at(fold: Array, state: tuple[Array, Array], place: Array) -> tuple[Any, tuple[GLMFit, Array]]:
        penalties, warm = state
        kept = True if schedule.folds is None else schedule.folds != fold
        share = jnp.sum(sizes, where=kept) / jnp.sum(sizes)
        penalty = jnp.where(place < 0, 0, penalties[place]) * share * schedule.factors
        l1 = jnp.where(
            (place < 0) & (schedule.factors > 0), jnp.finfo(dtype).max ** 0.5, penalty * schedule.l1_ratio
        )
        own = settings._replace(l1=(l1,), l2=(penalty * (1 - schedule.l1_ratio),))
        fit, aside = estimate(
            model, quiet, family, data._replace(weights=jnp.where(kept, weights, 0)), own, warm=warm
        )
        if automatic:
            chosen = lax.stop_gradient(_choose_penalties(schedule, aside))
            penalties = jnp.where((place < 0) & (fold < 0), chosen, penalties)
        if plan.progress:
            progress.tick("fits", (folds + 1) * len(places))
        loss = held_out_loss(fit, data._replace(weights=jnp.where(kept, 0, weights))) if folds else share
        return (penalties, lax.stop_gradient(jnp.where(fit.converged, fit.coef, warm))), (fit, loss)

    @jax.jit  # Traced once, for both the fits' shapes and the loop.
    def along(penalties: Array, fold: Array) -> Any:
        shape = (data.X[0].shape[1] + model.intercepts[0], *model.response(family).coef_shape)
        first = penalties, jnp.full(shape, jnp.nan, dtype)
        (penalties, _), found = lax.scan(functools.partial(fit_at, fold), first, places)
        return penalties, *jax.tree.map(lambda leaf: leaf[int(automatic) :], found)

    def next_fold(state: tuple[Array, GLMFit], fold: Array) -> tuple[Any, tuple[Array, Array]]:
        penalties, fits, losses = along(state[0], fold)
        return (penalties, choose(fold < 0, fits, state[1])), (
            jnp.where(fits.converged, losses, jnp.nan),
            fits.status,
        )

    penalties = jnp.sort(schedule.penalties, descending=True)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(along, penalties, jnp.int32(0))[1])
    (penalties, fits), (losses, status) = lax.scan(
        next_fold, (penalties, empty), jnp.arange(-1, folds, dtype=jnp.int32)
    )
    if plan.progress:
        progress.finish("fits", status)
    if not folds:
        return (penalties, fits, None, None), status
    return (penalties, fits, *_pool(losses[1:], jax.ops.segment_sum(sizes, schedule.folds, folds))), status


def _pool(losses: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the mean loss and its standard error, from each fold's total loss and weight."""
    mean, shares = jnp.sum(losses, axis=0) / jnp.sum(sizes), sizes / jnp.sum(sizes)
    gaps = losses / jnp.where(sizes > 0, sizes, 1)[:, None] - mean[None]
    return mean, jnp.sqrt(shares @ gaps**2 / (len(sizes) - 1))
