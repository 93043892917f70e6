"""The curvature at a GLM's optimum: its covariance, and Laplace's approximation to its evidence."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm.columns import Columns
from expfam_jax._src.glm.goodness import Goodness
from expfam_jax._src.glm.model import Model
from expfam_jax._src.glm.screening import screen_penalty
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.response import Response
from expfam_jax._src.special.matrices import identity_outside, inverse_and_logdet, whitener


class Information(NamedTuple):
    root: Array
    """R, with RRᵀ the inverse information of the user's coefficients; 0 for those aliased or held at 0.

    A root keeps the digits of xᵀRRᵀx that a covariance would lose when x is far from the origin.
    """
    logdet: Array
    """That of the observed Hessian, in the basis."""
    edf: Array
    """The trace of the hat matrix."""


def measure_information(
    columns: Columns, objective: Objective, point: Array, converged: Array
) -> Information:
    """Factorise the information at the optimum."""
    free = objective.penalty.free(point) & ~columns.aliased & converged
    information = identity_outside(free, objective.information(point))
    if columns.blocks[0].mix is not None:
        information = information + epsilon(point) ** 0.75 * xp.diag(xp.diag(information))
    root = whitener(information)
    logdet = -2 * xp.sum(xp.log(xp.diag(root)))
    if not objective.convex and not objective.firth:
        logdet = inverse_and_logdet(identity_outside(free, objective.expand(point).hessian))[1]
    root = xp.where(free[None, :], root, 0)
    shrinkage = xp.sum(root * xp.vmap(objective.penalty.times, 1, 1)(root))
    root = xp.vstack([block.to_user(root).reshape(-1, len(point)) for block in columns.blocks])
    return Information(root, logdet, xp.sum(free).astype(point.dtype) - shrinkage)


def standard_errors(root: Array, dispersion: Array, known: Array) -> Array:
    """Return the lengths of the rows of `root` × √dispersion, or NaN unless `known`."""
    # Rows of unit size keep a standard error finite where its square would overflow.
    size = xp.max(xp.abs(root), axis=1)
    positive = known & (size > 0) & (dispersion > 0)
    size = xp.where(positive, size, 1)
    square = xp.sum(xp.where(positive[:, None], root / size[:, None], 1) ** 2, axis=1)
    se = size * xp.sqrt(square * xp.where(dispersion > 0, dispersion, 1))
    return xp.where(positive, se, xp.where(known & (dispersion == 0), 0, xp.nan))


def log_evidence(
    model: Model,
    response: Response,
    columns: Columns,
    l2: tuple,
    point: Array,
    logdet: Array,
    goodness: Goodness,
) -> Array:
    """Integrate likelihood × prior. The prior has precision l2 / dispersion, or density 1 where that is 0."""
    spread = xp.where(goodness.loglik_dispersion > 0, goodness.loglik_dispersion, 1)
    flat = xp.sum(~columns.aliased)
    for block in columns.blocks:
        sizes = xp.where(block.basis.aliased, 1, xp.abs(block.basis.transform.diagonal()))
        logdet = logdet - 2 * block.width * xp.sum(xp.log(sizes))
    for k, (block, ridge) in enumerate(zip(columns.blocks, l2, strict=False)):
        count = len(block.basis.aliased) - model.intercepts[k]
        values = screen_penalty(ridge, count)[0]
        proper = values > 0
        if values.ndim == 2:
            values = xp.linalg.eigvalsh(values)
            proper = values > count * epsilon(values) * xp.max(values, initial=0)
        own = block.width * xp.log(xp.where(proper, values, 1)) + float(
            np.linalg.slogdet(response.penalty_metric(k))[1]
        )
        logdet, flat = logdet - xp.sum(xp.where(proper, own, 0)), flat - block.width * xp.sum(proper)
    volume = flat.astype(point.dtype) * xp.log(2 * math.pi * spread) - logdet
    return goodness.loglik - columns.penalty.value(point) / spread + volume / 2
