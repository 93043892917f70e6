"""A start at which every row is valid, and the null model, for data that is read in passes."""

import dataclasses
import functools

from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm import start
from expfam_jax._src.glm.streaming.objective import Streamed
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.regression.objective import Objective, expansion
from expfam_jax._src.regression.penalty import Penalty
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status
from expfam_jax._src.special.matrices import factorise

_MOST_ROUNDS = 30


def nearest_coefficients(objective: Streamed, target: Array) -> Array:
    """Like `start.nearest_coefficients`. With no weight kept for each row, those outside count again."""
    total = xp.sum(weights := objective.likelihood.weights())
    gram, pull = start.normal_equations(dataclasses.replace(objective, penalty=Penalty()), target, weights)
    gram = gram + objective.penalty.matrix(len(pull))
    for turn in range(_MOST_ROUNDS):
        coef = xp.nan_to_num(factorise(gram)[0] @ pull, posinf=0, neginf=0)
        if start.is_valid_anywhere(objective.likelihood.response):
            break
        objective.passes.plan(objective.request(expansion, coef))
        weight, more = objective.across(_outside, target, coef)
        if not weight:
            break
        share = 2.0**turn * xp.maximum(1, total / (16 * weight))
        gram, pull = gram + share * more[0], pull + share * more[1]
    return coef


def _outside(block: Objective, target: Array, coef: Array) -> tuple[Array, tuple[Array, Array]]:
    outside = block.likelihood.each(functools.partial(start.is_outside, target), block.design.matvec(coef))
    weights = xp.where(outside, block.likelihood.weights(), 0)
    return xp.sum(weights), start.normal_equations(block, target, weights)


def null_point(objective: Streamed, pooled: Solution, shared: Array) -> Array:
    """Return the null model's predictor, which `start.null_fit` finds for rows in memory."""
    model, held = objective.view.model, objective.likelihood.holding(shared)
    if not model.intercepts[0]:
        return xp.zeros(held.response.width, shared.dtype)
    if start.is_null_pooled(held):
        return pooled.point
    held, view = start.for_null(model, held), dataclasses.replace(objective.view, columns=None, shared=shared)
    null = Streamed.of(start.without_columns(held), view, objective.passes)
    first = nearest_coefficients(null, start.pooled_predictor(held, pooled))
    found = search(null, first, Limits(start.POOLED_STEPS))
    return xp.where(found.status <= Status.NO_MLE.value, found.point, xp.nan)
