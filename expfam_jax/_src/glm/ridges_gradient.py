"""The gradient of a GLM's held-out loss in its ridge penalties, by one adjoint solve.

A variable named `by_x` is the loss's gradient in x.
"""

import functools
from typing import Any

from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks, map_in_turn
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.glm.estimation import Solved
from expfam_jax._src.glm.hyperparameters import JointLoss
from expfam_jax._src.glm.inference.diagnostics import has_dispersion
from expfam_jax._src.glm.inference.rows import Cases
from expfam_jax._src.glm.model import Data, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.saturation import saturate
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.sparse import SparseMatrix
from expfam_jax._src.regression.tuning_derivatives import log_prob_gradient, pull_back
from expfam_jax._src.solve.newton import newton
from expfam_jax._src.solve.profile import eliminate
from expfam_jax._src.solve.steps import Problem
from expfam_jax._src.special.matrices import identity_outside, whitener

_MAX_STEPS = 50


def held_out_gradient(
    fit: GLMFit, solved: Solved, settings: Settings, data: Data, validation: Data | None
) -> Array:
    """Return the gradient of `held_out_loss` in each column's `l2`."""
    (columns, objective, solution), names = solved, settings.model.estimate
    cases, likelihood, _ = Cases(fit, data if validation is None else validation).screened()
    point, block, likelihood = solution.point, columns.blocks[0], likelihood.without_idle_rows()
    free, eta = objective.penalty.free(point) & ~columns.aliased, cases.predictors()

    def by_penalty(left: Array, right: Array) -> Array:
        """Return the gradient of the trace of leftᵀ·ridge·right, for matrices in the basis."""
        left, right = (
            block.basis.transform.apply(a[block.place].reshape(len(block.basis.aliased), -1))
            for a in (left, right)
        )
        left, right = (a.reshape(len(a), block.width, -1) for a in (left, right))
        products = xp.einsum("jar,ab,jbr->j", left, objective.penalty.ridges[-1].metric, right)
        return products[int(settings.model.intercepts[0]) :]

    if validation is None or objective.firth:
        information = identity_outside(free, objective.information(point))
        if block.mix is not None:
            information = information + epsilon(point) ** 0.75 * xp.diag(xp.diag(information))
        root = xp.where(free[None, :], whitener(information), 0)
    if validation is None:
        held_out_eta, by_eta, by_hyper, by_information = _leave_one_out(
            cases, likelihood, columns.to_user(root), names
        )
        direct = by_penalty(root @ by_information, root)
    else:
        held_out_eta, by_eta, direct = eta, 2 * likelihood.expand(eta, None).gradient, xp.zeros((), eta.dtype)
        by_hyper = dict.fromkeys(names, 0)

    (X,), width = cases.data.X, likelihood.response.width
    by_columns = (
        X.transposed_times(by_eta[:, :width]) if isinstance(X, SparseMatrix) else X.T @ by_eta[:, :width]
    )
    totals = xp.sum(by_eta, axis=0)
    by_coef = xp.concatenate(
        [totals[: width * settings.model.intercepts[0]], by_columns.ravel(), totals[width:]]
    )
    by_point = by_coef @ columns.to_user(xp.eye(len(point), dtype=point.dtype))
    adjoint = objective.curvature(point).solver(free)(by_point)
    hyper_adjoint, dispersion_adjoint = {}, xp.zeros((), point.dtype)
    if names:
        by_row = _hyper_gradient(fit, likelihood, held_out_eta, cases.data.y, names)
        by_hyper = {name: xp.sum(by_hyper[name] + by_row[name], axis=0) for name in names}
        joint = JointLoss(settings.model, objective.for_search(), data.y, settings.dispersion)
        extra, hyper_adjoint, dispersion_adjoint = _through_hyper(fit, joint, point, by_point, by_hyper)
        adjoint = adjoint + extra
    if objective.firth_weight is not None:  # The ridge is part of the information in Jeffreys's penalty.
        change = _information_change(objective, data.y, point, adjoint, hyper_adjoint)
        direct = direct - objective.firth_weight / 2 * by_penalty(root @ (root.T @ change @ root), root)
    return direct - by_penalty(adjoint - dispersion_adjoint * point / 2, point)


def _information_change(objective: Objective, y: Array, point: Array, move: Array, hyper_move: dict) -> Array:
    """Return the derivative of the information along a move of the point and the hyperparameters."""
    (eta, moves), width = map(objective.design.matvec, (point, move)), objective.design.width

    def entry(unit: Array) -> Array:
        by_hessian = xp.broadcast_to(unit, (len(y), width, width))
        gradients = pull_back(
            objective.likelihood, eta, 0 * eta, by_hessian, y, tuple(hyper_move), observed=False
        )
        by_hyper = (
            gradients[1][name].reshape(len(y), -1) @ xp.ravel(step) for name, step in hyper_move.items()
        )
        return sum(by_hyper, xp.sum(gradients[0] * moves, axis=1))

    entries = map_in_turn(entry, xp.eye(width**2, dtype=eta.dtype).reshape(-1, width, width))
    return objective.design.gram(entries.T.reshape(len(y), width, width))


def _leave_one_out(cases: Cases, likelihood: Likelihood, root: Array, names: tuple) -> tuple[Any, ...]:
    """Return the leave-one-out η, and the loss's gradient in η, the hyperparameters and the information.

    The last is in the coordinates that `root` whitens.
    """
    eta, rows, copies = cases.predictors(), xp.arange(cases.rows), likelihood.copies()
    share = 1 / xp.where(copies > 0, copies, 1)
    _, residuals, informations = likelihood.expand(eta, observed=False)
    residuals, informations = share[:, None] * residuals, share[:, None, None] * informations

    def over_loadings(function: Any, *values: Array) -> Any:
        def block(parts: tuple) -> Any:
            return xp.vmap(function)(cases.times(root, parts[0]), *parts[1:])

        return map_blocks(block, (rows, *values), cases.factorisation_rows())

    def step(loadings: Array, information: Array, vector: Array) -> tuple[Array, Array]:
        """Return the scoring step for the gradient `vector` with this row left out, in η and whitened."""
        complement = xp.eye(len(vector), dtype=vector.dtype) - information @ (loadings @ loadings.T)
        whitened = (vector / complement[0] if len(vector) == 1 else xp.solve(complement, vector)) @ loadings
        return loadings @ whitened, whitened

    shifts, forward = over_loadings(step, informations, residuals)
    gradients = 2 * likelihood.expand(eta + shifts, None).gradient
    adjoints, backward = over_loadings(step, informations, gradients)
    by_information = -(backward.T @ forward + forward.T @ backward) / 2
    by_row = over_loadings(lambda loadings: loadings @ by_information @ loadings.T)
    adjoints = share[:, None] * adjoints
    by_row = by_row + adjoints[:, :, None] * shifts[:, None, :]
    by_eta, by_hyper = pull_back(likelihood, eta, adjoints, by_row, cases.data.y, names, observed=False)
    return eta + shifts, gradients + by_eta, by_hyper, by_information


def _hyper_gradient(
    fit: GLMFit, likelihood: Likelihood, eta: Array, y: Array, names: tuple
) -> dict[str, Array]:
    """Return each row's gradient of −2 log p, or of the deviance, at fixed predictors."""

    def at(rows: Likelihood, eta: Array) -> dict[str, Array]:
        row = functools.partial(log_prob_gradient, names=names)
        terms = rows.each(row, eta, y, xp.ones(len(y), eta.dtype), weighted=True)
        return {name: -2 * terms[name] for name in names}

    gradient = at(likelihood, eta)
    if not has_dispersion(fit):
        return gradient
    plain = likelihood.without_link()
    best = plain.each(functools.partial(saturate, anchor=plain.anchor), likelihood.through_link(eta))
    return {name: gradient[name] - saturated for name, saturated in at(plain, best).items()}


def _through_hyper(fit: GLMFit, loss: JointLoss, point: Array, by_point: Array, by_hyper: dict) -> tuple:
    """Return what estimated hyperparameters add to the point's adjoint, and their adjoint.

    The third result is the relative adjoint of an estimated dispersion, which divides the penalty.
    """
    layout, names = loss.layout, loss.model.estimate
    values = layout.ravel({name: fit.family.hyper[name] for name in names})
    # A hyperparameter at its limit has no standard error, and stays there.
    free, gradient = xp.isfinite(layout.ravel(fit.hyper_se)), layout.ravel(by_hyper)
    if loss.objective.likelihood.response.dispersed and loss.model.dispersion != "fixed":
        values = xp.append(values, _joint_dispersion(loss, point, values, fit.dispersion))
        free, gradient = xp.append(free, True), xp.pad(gradient, (0, 1))
    eliminated = eliminate(loss, point, values)
    point_jacobian = eliminated.tangent[: len(point)]
    adjoint = eliminated.inverse(free) @ xp.where(free, gradient + by_point @ point_jacobian, 0)
    adjoint = adjoint / (loss.spread(values) * loss.count)
    return point_jacobian @ adjoint, loss.named(adjoint), xp.sum(adjoint[layout.size :]) / loss.spread(values)


def _joint_dispersion(loss: JointLoss, point: Array, hyper: Array, guess: Array) -> Array:
    """Return the dispersion that was estimated with the hyperparameters. The fit reports another."""

    def expand(log: Array) -> Expansion:
        dispersion = xp.exp(log)
        expansion = loss.derivatives(point, xp.append(hyper, dispersion))
        gradient = dispersion * expansion.by_nuisance[-1:]
        return Expansion(
            expansion.value, gradient, (dispersion**2 * expansion.nuisance_hessian[-1, -1] + gradient)[None]
        )

    start = xp.log(guess)[None]
    return xp.exp(newton(Problem(expand, 0 * start), start, max_steps=_MAX_STEPS).point)
