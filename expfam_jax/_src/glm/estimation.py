"""Fit one GLM: find a basis, solve, and summarise. A batch is this under `vmap`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base import progress
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.canonical.running import centre_of
from expfam_jax._src.family import fingerprint
from expfam_jax._src.family.family import Family
from expfam_jax._src.family.hyperparameters import safe_unit
from expfam_jax._src.glm import assembly, goodness
from expfam_jax._src.glm.columns import Columns, prepare
from expfam_jax._src.glm.hyperparameters import estimate_jointly
from expfam_jax._src.glm.model import Data, Model, Settings
from expfam_jax._src.glm.outliers import are_fitted, far_rows
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.sampling import Subsample
from expfam_jax._src.glm.screening import effective_weights, screen
from expfam_jax._src.glm.start import choose_start, null_fit, pooled_fit
from expfam_jax._src.regression.design import Shared
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.minimize import Limits, minimize, search
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.sketched import head_start
from expfam_jax._src.regression.tall import Tall
from expfam_jax._src.solve.implicit import mark_failure, stop_gradient_unless
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, as_status, is_converged

# A row with this weight still counts as present when the basis is found, but has no influence on it.
_TINY = 1e-250


class Solved(NamedTuple):
    """The intermediate results of a fit, which `GLMFit` does not store."""

    columns: Columns
    objective: Objective
    """The objective that is safe to differentiate, in which a failed fit's rows are masked."""
    solution: Solution


class _Task(NamedTuple):
    """One model's inputs, ready to be solved."""

    family: Family
    data: Data
    settings: Settings
    columns: Columns
    likelihood: Likelihood
    valid: Array
    outliers: Array | None
    centre: Array | None
    """What was subtracted from y. In float32, a large intercept would round away what the columns add."""
    totals: Array
    """The sums that identify the sample."""

    @property
    def searched(self) -> Likelihood:
        return self.likelihood.keeping(None if self.outliers is None else ~self.outliers)


class _Optimum(NamedTuple):
    """The solution, and the model at any hyperparameters that were estimated with it."""

    solution: Solution
    objective: Objective
    masked: Objective
    likelihood: Likelihood
    """The likelihood of all the rows, outliers included."""
    pooled: Solution
    hyper_se: dict[str, Array]
    smooth: Array | bool


def estimate(
    family: Family,
    data: Data,
    settings: Settings,
    columns: Columns | None = None,
    warm: Array | None = None,
    sample: Subsample | None = None,
    outliers: Array | None = None,
) -> tuple[GLMFit, Solved]:
    """Fit one GLM. `warm` holds coefficients that replace the start if they are finite.

    `outliers` are rows that the search leaves out, since they are expected to be fitted perfectly.
    """
    task = _set_up(family, data, settings, columns, sample, outliers)
    optimum, far = _check_far_rows(task, _solve(task, warm, sample))
    if settings.progress:
        progress.finish("steps", optimum.solution.steps)
    fit = _summarise(task, optimum)

    def again() -> GLMFit:
        other = estimate(family, data, settings, outliers=far if outliers is None else far | outliers)[0]
        return choose(other.status <= Status.NO_MLE.value, other, fit)

    fit = only_if(xp.any(far), again, fit) if xp.on_host else fit
    return fit, Solved(task.columns, optimum.masked, optimum.solution)


def _set_up(
    family: Family,
    data: Data,
    settings: Settings,
    columns: Columns | None,
    sample: Subsample | None,
    outliers: Array | None,
) -> _Task:
    """Find the basis for X, unless it is given, and turn y into sufficient statistics."""
    model, weights = settings.model, effective_weights(data)
    if data.hyper:
        family = family._replace({name: value for name, value in data.hyper.items() if name in family.hyper})
        settings = settings.replace(dispersion=data.hyper.get("dispersion", settings.dispersion))
    if "unit" in family.hyper:
        family = family._replace({"unit": safe_unit(family._form, data.y, weights, bool(model.estimate))})
    response = model.response(family)
    totals = fingerprint.totals(
        data.y, weights, family.hyper.get("trials") if data.trials is None else data.trials
    )
    if outliers is not None:
        weights = xp.where(outliers, _TINY, 1.0) * (1 if weights is None else weights)

    centre = None
    is_free = model.intercepts == (True,) and (settings.prior is None or settings.prior.whole is None)
    if data.y.dtype == np.float32 and is_free and response.is_least_squares:
        centre = centre_of(*xp.stop_gradient((data.y, weights)))
        data = data._replace(y=data.y - centre, init=_add_to_intercept(data.init, -centre))

    if sample is not None:
        columns = sample.all_columns(*data.X)
    elif columns is None:
        columns = prepare(response, data.X, weights, settings)
    likelihood, valid = screen(response, data, columns.usable, model.is_quasi(response))
    valid = valid & (columns.valid & (settings.dispersion > 0))
    for init in data.init or ():
        valid = valid & xp.all(xp.isfinite(init))
    return _Task(family, data, settings, columns, likelihood, valid, outliers, centre, totals)


def _solve(task: _Task, warm: Array | None, sample: Subsample | None) -> _Optimum:
    """Minimise the objective, starting near the fit that ignores X."""
    _, data, settings, columns, likelihood, valid, *_ = task
    model, firth_weight = settings.model, None
    if model.firth:
        firth_weight = (
            settings.dispersion if likelihood.response.dispersed else xp.ones_like(settings.dispersion)
        )
    objective = Objective(columns.design, task.searched, columns.penalty, settings.matrix_free, firth_weight)
    tick, scan = progress.ticker(settings.progress), True if settings.scan is None else settings.scan
    limits = Limits(settings.max_steps, settings.tol, valid, settings.first, tick, scan=scan)

    pooled = pooled_fit(likelihood, valid)
    start_for = functools.partial(choose_start, model, columns, pooled=pooled, init=data.init)
    if sample is None:
        start = start_for(objective)
    else:
        sampled, otherwise = sample.objective(likelihood), functools.partial(start_for, objective)
        objective = head_start(
            objective, sampled, sample.counts, start_for(sampled), limits, None if data.init else otherwise
        )
        start = objective.anchor
    if warm is not None and len(columns.blocks) == 1:
        warm = warm if task.centre is None else _add_to_intercept(warm, -task.centre)
        start = xp.where(xp.all(xp.isfinite(warm)), columns.blocks[0].from_user(warm), start)

    if model.estimate:
        solution, objective, hyper_se, smooth = estimate_jointly(
            model, objective, data.y, settings.dispersion, start, limits
        )
        likelihood = objective.likelihood.with_rows(live=likelihood.rows.live)
        masked, pooled = objective.mask_failed(solution), pooled_fit(likelihood, valid)
        return _Optimum(solution, objective, masked, likelihood, pooled, hyper_se, smooth)
    if settings.differentiable:
        solution, masked = minimize(objective, start, limits)
    else:
        solution = search(objective, start, limits)
        masked = objective.mask_failed(solution)
    return _Optimum(solution, objective, masked, likelihood, pooled, {}, True)


def _check_far_rows(task: _Task, optimum: _Optimum) -> tuple[_Optimum, Array]:
    """Find the rows that may have made the fit fail by lying far out in X, and correct its status."""
    solution, far = optimum.solution, xp.zeros(len(task.data.y), bool)
    predictors = functools.partial(task.columns.design.matvec, solution.point)
    if task.settings.orthonormal or xp.on_host:
        failed = task.valid & ~is_converged(solution.status)
        far = only_if(failed, lambda: far_rows(task.data.X, task.searched, predictors()), far)
    # A second fit would double the size of a traced program, so there far rows only set the status.
    doubtful = False if xp.on_host else xp.any(far)
    if task.outliers is not None:
        doubtful = ~are_fitted(optimum.likelihood.keeping(task.outliers), predictors())
    status = xp.where(doubtful, as_status(Status.STALLED), solution.status)
    return optimum._replace(solution=solution._replace(status=status)), far


def _summarise(task: _Task, optimum: _Optimum) -> GLMFit:
    """Derive the coefficients, their covariance, the deviance and the likelihood."""
    family, data, settings, columns, *_ = task
    solution, objective, masked, likelihood, pooled, hyper_se, smooth = optimum
    model, converged = settings.model, is_converged(solution.status)
    if data.freq_weights is None:
        nobs = xp.sum(likelihood.weights() > 0, dtype=xp.int32)
    else:
        nobs = xp.sum(likelihood.copies())
    fitted = _fitted(model, columns, likelihood, solution, pooled, data.y)
    tabled = isinstance(columns.design, Shared | Tall) and not settings.differentiable
    measured = stop_gradient_unless(
        converged, (dataclasses.replace(fitted, tabled=tabled), nobs, settings.dispersion)
    )
    measure = functools.partial(goodness.measure, model, *measured, brief=not settings.goodness)

    numbers, counts = assembly.fields(columns, objective, masked, solution, settings, nobs, measure)
    if task.centre is not None:
        numbers["coef"] = _add_to_intercept(numbers["coef"], task.centre)
    numbers = jax.tree.map(
        lambda value: xp.where(task.valid, value, xp.nan), numbers | {"hyper_se": hyper_se}
    )
    if settings.differentiable:
        numbers = mark_failure(converged & smooth, numbers, (family, data, settings))
    return assembly.build(model, family, solution, numbers, counts | {"_totals": task.totals})


def _add_to_intercept(coefs: Any, shift: Array) -> Any:
    return jax.tree.map(lambda coef: xp.add_at(coef, 0, shift), coefs)


def _fitted(
    model: Model, columns: Columns, likelihood: Likelihood, solution: Solution, pooled: Solution, y: Array
) -> goodness.Fitted:
    point, valid = solution.point, solution.status != Status.INVALID_DATA.value
    eta = columns.design.matvec(point)
    if not model.natural:
        likelihood, eta = (
            likelihood.with_shared(assembly.shared_parameters(model, columns, point)),
            eta[:, : likelihood.response.width],
        )
    likelihood, eta = stop_gradient_unless(
        is_converged(solution.status), (likelihood.without_overflow(xp.stop_gradient(eta)), eta)
    )
    null = eta if model.natural else null_fit(model, likelihood, pooled, valid)
    return goodness.Fitted(likelihood.without_link(), likelihood.through_link(eta), null, y)
