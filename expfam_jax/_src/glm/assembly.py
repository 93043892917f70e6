"""From a GLM's solution to the fields of its fit, wherever the rows are."""

from collections.abc import Callable
from typing import Any

from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm import uncertainty
from expfam_jax._src.glm.columns import Columns
from expfam_jax._src.glm.goodness import Goodness
from expfam_jax._src.glm.model import Model, Plan, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, is_converged


def shared_parameters(model: Model, columns: Columns, point: Array) -> Array:
    """Return the natural parameters that no design has."""
    return columns.blocks[-1].to_user(point)[0] if len(columns.blocks) > len(model.intercepts) else point[:0]


def fields(
    model: Model,
    plan: Plan,
    columns: Columns,
    objective: Objective,
    solution: Solution,
    settings: Settings,
    nobs: Array,
    measure: Callable[[Array], Goodness],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of the fit that have derivatives, and the others. `measure` takes df_resid."""
    response, point, converged = objective.likelihood.response, solution.point, is_converged(solution.status)
    coefs, designs = [block.to_user(point) for block in columns.blocks], len(model.intercepts)
    aliased = xp.concatenate([xp.repeat(block.basis.aliased, block.predictors) for block in columns.blocks])
    selected = _is_set(settings.l1)
    counted = ~aliased & (~selected | (xp.concatenate([coef.ravel() for coef in coefs]) != 0))
    rank = xp.sum(counted, dtype=xp.int32)

    edf = rank.astype(point.dtype)
    if plan.covariance:
        information = uncertainty.measure_information(columns, objective, point, converged)
        edf = xp.where(converged & xp.isfinite(information.edf), information.edf, edf)
    measures = measure(nobs * response.width - edf)

    root, se, evidence = (
        None,
        xp.full(len(aliased), xp.nan, point.dtype),
        xp.full((), xp.nan, point.dtype),
    )
    if plan.covariance:
        root, logdet, _ = information
        se = uncertainty.standard_errors(
            root[: len(aliased)], measures.dispersion, ~aliased & converged & ~selected
        )
        if not (model.firth or model.is_quasi(response)) and columns.blocks[0].mix is None:
            found = uncertainty.log_evidence(model, response, columns, settings.l2, point, logdet, measures)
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
