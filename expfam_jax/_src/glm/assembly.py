"""From a GLM's solution to the fields of its fit: coefficients, their covariance, and the evidence."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm.columns import Columns
from expfam_jax._src.glm.goodness import Goodness
from expfam_jax._src.glm.model import Model, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.screening import screen_penalty
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, is_converged
from expfam_jax._src.special.matrices import identity_outside, inverse_and_logdet, whitener


def shared_parameters(model: Model, columns: Columns, point: Array) -> Array:
    """Return the natural parameters that no design has."""
    return columns.blocks[-1].to_user(point)[0] if len(columns.blocks) > len(model.intercepts) else point[:0]


def fields(
    columns: Columns,
    objective: Objective,
    solution: Solution,
    settings: Settings,
    nobs: Array,
    measure: Callable[[Array], Goodness],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of the fit that have derivatives, and the others. `measure` takes df_resid."""
    model = settings.model
    response, point, converged = objective.likelihood.response, solution.point, is_converged(solution.status)
    coefs, designs = [block.to_user(point) for block in columns.blocks], len(model.intercepts)
    aliased = xp.concatenate([xp.repeat(block.basis.aliased, block.predictors) for block in columns.blocks])
    selected = _is_set(settings.l1)
    counted = ~aliased & (~selected | (xp.concatenate([coef.ravel() for coef in coefs]) != 0))
    rank = xp.sum(counted, dtype=xp.int32)

    edf = rank.astype(point.dtype)
    if settings.covariance:
        information = measure_information(columns, objective, point, converged)
        edf = xp.where(converged & xp.isfinite(information.edf), information.edf, edf)
    measures = measure(nobs * response.width - edf)

    root, se, evidence = (
        None,
        xp.full(len(aliased), xp.nan, point.dtype),
        xp.full((), xp.nan, point.dtype),
    )
    if settings.covariance:
        root, logdet, _ = information
        se = standard_errors(root[: len(aliased)], measures.dispersion, ~aliased & converged & ~selected)
        if not (model.firth or model.is_quasi(response)) and columns.blocks[0].mix is None:
            found = log_evidence(model, response, columns, settings.l2, point, logdet, measures)
            evidence = xp.where(converged & ~selected, found, xp.nan)
        root = xp.where(converged, root, xp.nan)

    shapes = [(len(coef), *shape) for coef, shape in zip(coefs, model.shapes(response), strict=False)]
    ends = [sum(coef.size for coef in coefs[: k + 1]) for k in range(designs)]
    numbers = {
        "coef": model.as_given([coef.reshape(shape) for coef, shape in zip(coefs, shapes, strict=False)]),
        "se": model.as_given(
            [own.reshape(shape) for own, shape in zip(xp.split(se, ends), shapes, strict=False)]
        ),
        "deviance": measures.deviance,
        "null_deviance": measures.null_deviance,
        "loglik": measures.loglik,
        "dispersion": measures.dispersion,
        "log_evidence": evidence,
        "edf": edf,
        "_shared": shared_parameters(model, columns, point),
        "_root": root,
    }
    numbers["hyper"] = {name: response.form.hyper[name] for name in model.estimate}
    if response.dispersed and "dispersion" in response.form.hyper:
        numbers["hyper"]["dispersion"] = measures.dispersion
    counts = {
        "aliased": model.as_given(
            [
                block.basis.aliased & (solution.status != Status.INVALID_DATA.value)
                for block in columns.blocks[:designs]
            ]
        ),
        "nobs": nobs,
        "df_resid": nobs * response.width - rank,
        "_rank": rank,
        "_penalised": selected | _is_set(settings.l2) | model.firth,
        "_selected": selected,
    }
    return numbers, counts


def _is_set(penalties: tuple | None) -> Array:
    return xp.any(xp.array([xp.any(penalty != 0) for penalty in penalties or (0,)]))


def build(model: Model, family: Family, solution: Solution, numbers: dict, counts: dict) -> GLMFit:
    """Return the fit with these `fields`, to which `hyper_se` was added."""
    family, (_, status, steps, *_) = family._replace(numbers.pop("hyper"), unset=()), solution
    return GLMFit(family, **numbers, **counts, status=status, steps=steps, _model=model, _names=None)


def still_moving(model: Model, columns: Columns, solution: Solution) -> Array:
    """Return how fast each column's coefficients were moving when the fit ended."""
    moving = [
        xp.max(xp.abs(block.to_user(solution.direction)), axis=1)
        / xp.where(block.basis.aliased, 1, block.basis.transform.reach())
        for block in columns.blocks[: len(model.intercepts)]
    ]
    return xp.concatenate(moving)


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
