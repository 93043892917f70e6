"""Everything that is computed for one GLM. A batch is this under `vmap`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base import progress
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm import goodness, uncertainty
from expfam_jax._src.glm.columns import Columns, prepare
from expfam_jax._src.glm.hyperparameters import estimate_jointly
from expfam_jax._src.glm.model import Data, Model, Plan, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.sampling import Sample
from expfam_jax._src.glm.screening import effective_weights, screen
from expfam_jax._src.glm.start import choose_start, null_fit, pooled_fit
from expfam_jax._src.regression.design import Shared
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.minimize import Limits, minimize, search
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.sketched import head_start
from expfam_jax._src.regression.tall import Tall
from expfam_jax._src.solve.implicit import mark_failure, shield
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import is_converged


class Aside(NamedTuple):
    """What a fit does not keep."""

    moving: Array
    """How fast each column's coefficients were still moving when the fit ended."""
    pulls: Array
    """For each column of a centred and scaled design, the least l1 penalty that balances its slope."""
    stiffness: Array
    """For each such column, the curvature of the loss, with which an l2 penalty competes."""


def estimate(
    model: Model,
    plan: Plan,
    family: Family,
    data: Data,
    settings: Settings,
    columns: Columns | None = None,
    warm: Array | None = None,
    sample: Sample | None = None,
) -> tuple[GLMFit, Aside]:
    """Fit one GLM. `warm` holds coefficients that replace the start if they are finite."""
    response = model.response(family)
    if sample is not None:
        columns = sample.all_columns(*data.X)
    elif columns is None:
        columns = prepare(model, plan, response, data.X, effective_weights(data), settings)
    likelihood, valid = screen(response, data, columns.usable, model.is_quasi(response))
    valid &= columns.valid & (settings.dispersion > 0)
    for init in data.init or ():
        valid &= jnp.all(jnp.isfinite(init))

    jeffreys = (
        (settings.dispersion if response.dispersed else jnp.ones_like(settings.dispersion))
        if model.firth
        else None
    )
    objective = Objective(columns.design, likelihood, columns.penalty, plan.matrix_free, jeffreys)
    pooled = pooled_fit(likelihood, valid)
    limits = Limits(settings.max_steps, settings.tol, valid, plan.first, progress.ticker(plan.progress))
    start_for = functools.partial(choose_start, model, columns, pooled=pooled, init=data.init)
    if sample is None:
        start = start_for(objective)
    else:
        few, otherwise = sample.objective(likelihood), functools.partial(start_for, objective)
        objective = head_start(
            objective, few, sample.counts, start_for(few), limits, None if data.init else otherwise
        )
        start = objective.anchor
    if warm is not None and len(columns.blocks) == 1:
        start = jnp.where(jnp.all(jnp.isfinite(warm)), columns.blocks[0].from_user(warm), start)
    hyper_se: dict[str, Array] = {}
    smooth = jnp.array(True)
    if model.estimate:
        solution, objective, hyper_se, smooth = estimate_jointly(
            model, objective, data.y, settings.dispersion, start, limits
        )
        likelihood, objective = objective.likelihood, objective.settle(solution)
        pooled = pooled_fit(likelihood, valid)
    elif plan.differentiable:
        solution, objective = minimize(objective, start, limits)
    else:
        solution = search(objective, start, limits)
        objective = objective.settle(solution)
    if plan.progress:
        progress.finish("steps", solution.steps)

    numbers, counts = _results(
        model, plan, columns, likelihood, objective, solution, pooled, data, settings, valid
    )
    numbers["hyper"] = {name: likelihood.response.form.hyper[name] for name in model.estimate}
    if response.dispersed and "dispersion" in family.hyper:
        numbers["hyper"]["dispersion"] = numbers["dispersion"]
    numbers = jax.tree.map(lambda value: jnp.where(valid, value, jnp.nan), numbers | {"hyper_se": hyper_se})
    if plan.differentiable:
        numbers = mark_failure(is_converged(solution.status) & smooth, numbers, (family, data, settings))
    fit = GLMFit(
        family=family._replace(numbers.pop("hyper"), unset=()),
        status=solution.status,
        steps=solution.steps,
        _model=model,
        _names=None,
        **numbers,
        **counts,
    )
    return fit, _aside(model, columns, objective, solution)


def _results(
    model: Model,
    plan: Plan,
    columns: Columns,
    likelihood: Likelihood,
    objective: Objective,
    solution: Solution,
    pooled: Solution,
    data: Data,
    settings: Settings,
    valid: Array,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of the fit that have derivatives, and the others."""
    response, point, converged = likelihood.response, solution.point, is_converged(solution.status)
    coefs, designs = [block.to_user(point) for block in columns.blocks], len(model.intercepts)
    shared = coefs[-1][0] if len(coefs) > designs else point[:0]
    aliased = jnp.concatenate([jnp.repeat(block.basis.aliased, block.predictors) for block in columns.blocks])
    selected = _is_set(settings.l1)
    counted = ~aliased & (~selected | (jnp.concatenate([coef.ravel() for coef in coefs]) != 0))
    nobs = (
        jnp.sum(likelihood.copies())
        if data.freq_weights is not None
        else jnp.sum(likelihood.weights() > 0, dtype=jnp.int32)
    )
    rank = jnp.sum(counted, dtype=jnp.int32)

    eta = columns.design.matvec(point)
    held = likelihood
    if not model.natural:
        held, eta = likelihood.holding(shared), eta[:, : response.width]
    held = held.without_overflow(lax.stop_gradient(eta))
    held, eta = shield(converged, (held, eta))
    null = eta if model.natural else null_fit(model, held, pooled, valid)
    safe = shield(converged, (held.without_link(), held.through_link(eta), null, data.y, settings.dispersion))
    edf = rank.astype(point.dtype)
    if plan.covariance:
        information = uncertainty.measure_information(columns, objective, point, converged)
        edf = jnp.where(converged & jnp.isfinite(information.edf), information.edf, edf)
    tabled = isinstance(columns.design, Shared | Tall) and not plan.differentiable
    measures = goodness.measure(model, tabled, *safe, nobs * response.width - edf)

    root, se, evidence = (
        None,
        jnp.full(len(aliased), jnp.nan, point.dtype),
        jnp.full((), jnp.nan, point.dtype),
    )
    if plan.covariance:
        root, logdet, _ = information
        se = uncertainty.standard_errors(
            root[: len(aliased)], measures.dispersion, ~aliased & converged & ~selected
        )
        if not (model.firth or model.is_quasi(response)) and columns.blocks[0].mix is None:
            found = uncertainty.log_evidence(model, response, columns, settings.l2, point, logdet, measures)
            evidence = jnp.where(converged & ~selected, found, jnp.nan)
        root = jnp.where(converged, root, jnp.nan)

    shapes = [(len(coef), *shape) for coef, shape in zip(coefs, model.shapes(response), strict=False)]
    ends = [sum(coef.size for coef in coefs[: k + 1]) for k in range(designs)]
    numbers = {
        "coef": model.as_given([coef.reshape(shape) for coef, shape in zip(coefs, shapes, strict=False)]),
        "se": model.as_given(
            [own.reshape(shape) for own, shape in zip(jnp.split(se, ends), shapes, strict=False)]
        ),
        "deviance": measures.deviance,
        "null_deviance": measures.null_deviance,
        "loglik": measures.loglik,
        "dispersion": measures.dispersion,
        "log_evidence": evidence,
        "edf": edf,
        "_shared": shared,
        "_root": root,
    }
    counts = {
        "aliased": model.as_given([block.basis.aliased & valid for block in columns.blocks[:designs]]),
        "nobs": nobs,
        "df_resid": nobs * response.width - rank,
        "_rank": rank,
        "_penalised": selected | _is_set(settings.l2) | model.firth,
        "_selected": selected,
    }
    return numbers, counts


def _is_set(penalties: tuple | None) -> Array:
    return jnp.any(jnp.array([jnp.any(penalty != 0) for penalty in penalties or (0,)]))


def _aside(model: Model, columns: Columns, objective: Objective, solution: Solution) -> Aside:
    blocks, first = columns.blocks[: len(model.intercepts)], columns.blocks[0]
    moving = [
        jnp.max(jnp.abs(block.to_user(solution.direction)), axis=1)
        / jnp.where(block.basis.aliased, 1, block.basis.transform.reach())
        for block in blocks
    ]
    objective, point = lax.stop_gradient((objective, solution.point))
    scale = first.basis.transform.diagonal()
    curvatures = objective.likelihood.expand(objective.design.matvec(point), observed=False).hessian

    def by_column(values: Array) -> Array:
        return jnp.max(jnp.abs(values[first.place].reshape(-1, first.width)), axis=1)

    scale = jnp.where(scale == 0, jnp.inf, scale)
    stiffness = by_column(objective.design.diagonal(curvatures)) / scale**2
    return Aside(jnp.concatenate(moving), by_column(objective.slopes(point)[1]) / scale, stiffness)
