"""Fit a family's hyperparameters together with a GLM's coefficients.

The hyperparameters, and any dispersion that is estimated with them, are the nuisance parameters. At fixed
values of them the fit is an ordinary GLM, so `solve.nuisance` maximises their profile likelihood. This module
gives it the joint loss and that loss's derivatives.

Throughout, `point` holds the coefficients, and `values` holds the nuisance parameters as one vector: the
hyperparameters, flattened, and then any unknown dispersion.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.derivatives import derivatives
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.canonical.definition import Layout, accepts
from expfam_jax._src.canonical.observations import where_possible
from expfam_jax._src.glm import goodness
from expfam_jax._src.glm.model import Model
from expfam_jax._src.regression import firth
from expfam_jax._src.regression.likelihood import expand_loss
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve import nuisance
from expfam_jax._src.solve.implicit import on_demand, stop_gradient_unless
from expfam_jax._src.solve.newton import Solution, full_steps
from expfam_jax._src.solve.profile import Derivatives, Joint, eliminate
from expfam_jax._src.solve.status import Status, is_converged
from expfam_jax._src.special.matrices import sum_rows

# A refit may end with a Newton step whose decrement in the log-likelihood is below this. The step squares it,
# and the profile's gradient cancels what is left to first order.
_NEAR = 1e-2


class Estimates(NamedTuple):
    """The result of `estimate_jointly`."""

    solution: Solution
    objective: Objective
    """The objective at the estimated hyperparameters, over all the rows."""
    se: dict[str, Array]
    """The standard errors of the hyperparameters, by name."""
    smooth: Array
    """Whether the optimum is differentiable in the inputs."""


class Observed(NamedTuple):
    """An objective, and the responses y from which its sufficient statistics were computed."""

    objective: Objective
    y: Array


def _log_prob_and_score(row: tuple[Response, Array, Array, Array], values: Array, layout: Layout) -> Array:
    """Return one row's log p(y) followed by its gradient in η, as one vector.

    The last entry of `row` is its dispersion. An unknown dispersion in `values` multiplies that.
    """
    response, eta, y, dispersion = row
    response = response.with_hyper(**layout.unravel(values[: layout.size]))
    dispersion = dispersion * xp.prod(values[layout.size :])
    statistic = response.statistic(y)
    score = -expand_loss(response, eta, statistic, None).gradient / (dispersion if response.dispersed else 1)
    return xp.append(response.log_prob(response.through_link(eta, statistic), y, dispersion), score)


def _log_likelihood(
    rows: Observed, point: Array, hyper: dict, values: Array, dispersion: Array
) -> Derivatives:
    """Return the log-likelihood and its derivatives in the coefficients and the nuisance parameters.

    `hyper` gives the hyperparameters' names and shapes. `dispersion` is the known one, or else 1.
    """
    design, layout = rows.objective.design, Layout.of(hyper)

    def expand(response: Response, eta: Array, _: Array, y: Array, dispersion: Array) -> tuple[Array, ...]:
        row = response, eta, y, dispersion
        return derivatives(_log_prob_and_score, row, values, 2, vector=True, layout=layout)

    # The first axis of each term is the row. On the second, entry 0 is log p(y) and the rest are the score.
    value, first, second = goodness.weighted_terms(
        expand, rows.objective.likelihood, design.matvec(point), rows.y, dispersion
    )
    gradient, hessian = xp.sum(first[:, 0], axis=0), xp.sum(second[:, 0], axis=0)
    cross = xp.vmap(design.rmatvec, 2, 1)(first[:, 1:])
    return Derivatives(sum_rows(value[:, 0]), design.rmatvec(value[:, 1:]), gradient, hessian, cross)


@pytree
class JointLoss(Joint):
    """The loss (penalty / dispersion − log-likelihood) / `count`, in the coefficients and the nuisance.

    A streamed fit overrides the methods that read the rows.
    """

    model: Model = static()
    objective: Objective
    y: Array
    dispersion: Array
    """The dispersion, which is used only if it is not estimated."""

    @property
    def layout(self) -> Layout:
        """The layout of the estimated hyperparameters at the start of `values`."""
        chosen = {name: self.objective.likelihood.response.form.hyper[name] for name in self.model.estimate}
        return Layout.of(chosen)

    @property
    def count(self) -> Array:
        """The number of observations, by which the loss is divided."""
        likelihood = self.objective.likelihood
        total = xp.sum(likelihood.copies() if likelihood.response.dispersed else likelihood.weights())
        return xp.stop_gradient(xp.where(total > 0, total, 1))

    def spread(self, values: Array) -> Array | float:
        """Return the dispersion: estimated, given, or 1 for a family that has none."""
        if not self.objective.likelihood.response.dispersed:
            return 1.0
        return values[-1] if len(values) > self.layout.size else self.dispersion

    def named(self, values: Array) -> dict[str, Array]:
        """Return the hyperparameters in `values`, by name."""
        return self.layout.unravel(values[: self.layout.size])

    def response_at(self, values: Array) -> Response:
        return self.objective.likelihood.response.with_hyper(**self.named(values))

    def fitted(self, objective: Objective, point: Array) -> Any:
        """Return the rows with their predictors at `point`, for the sums in `goodness`."""
        eta = objective.design.matvec(point)
        return goodness.Fitted(objective.likelihood, eta, eta, self.y)

    def across(self, function: Callable[..., Any], objective: Any, *args: Any) -> Any:
        """Return `function(rows, *args)`, which is a sum over the `Observed` rows."""
        return function(Observed(objective, self.y), *args)

    def at(self, values: Array) -> Objective:
        """Return the coefficients' objective at these hyperparameters. `T` is recomputed if it uses them."""
        likelihood, response = self.objective.likelihood, self.response_at(values)

        def statistic(y: Array, trials: Array | None, live: Array | None) -> Array:
            keep = xp.array(True) if live is None else live
            return where_possible(keep, Response.statistic, response.with_trials(trials), y)

        rows = likelihood.rows
        if any(accepts(response.form.definition.T, name) for name in self.model.estimate):
            rows = rows._replace(statistic=xp.vmap(statistic)(self.y, rows.trials, rows.live))
        return self.objective.with_likelihood(dataclasses.replace(likelihood, response=response, rows=rows))

    def loss(self, point: Array, values: Array) -> Array:
        objective, dispersion = self.at(values), self.spread(values)
        penalty = objective.penalty.value(point) + (objective.jeffreys(point, 0)[0] if objective.firth else 0)
        loglik = self.fitted(objective, point).across(goodness.total_log_prob, dispersion)
        return (penalty / dispersion - loglik) / self.count

    def derivatives(self, point: Array, values: Array) -> Derivatives:
        """Differentiate `loss`. The entries for coefficients that an l1 penalty sets to 0 are meaningless."""
        objective, dispersion = self.at(values), self.spread(values)
        is_dispersion = (np.arange(len(values)) >= self.layout.size).astype(values.dtype)
        known = xp.ones_like(self.dispersion) if is_dispersion.any() else self.dispersion
        loglik = self.across(_log_likelihood, objective, point, self.named(values), values, known)

        # Apply the product rule to penalty × 1 / dispersion. Every term has the factor 1 / dispersion, which
        # is left to the last line. `rate` is the gradient of that factor's logarithm.
        value, by_point, by_nuisance, hessian, cross, _ = self._penalty(objective, point, values)
        rate = -is_dispersion / dispersion
        by_nuisance = by_nuisance + value * rate
        hessian = hessian + xp.outer(by_nuisance, rate) + xp.outer(rate, by_nuisance)
        penalty = Derivatives(value, by_point, by_nuisance, hessian, cross + xp.outer(by_point, rate))
        return jax.tree.map(lambda gain, cost: (cost / dispersion - gain) / self.count, loglik, penalty)

    def _penalty(self, objective: Objective, point: Array, values: Array) -> Derivatives:
        """Differentiate the penalties, before they are divided by the dispersion."""
        penalty, zero = objective.penalty, xp.zeros_like(values)
        gradient = penalty.gradient(point)
        # The l1 and l2 penalties do not depend on the nuisance parameters.
        elastic_net = Derivatives(
            penalty.value(point), gradient, zero, xp.outer(zero, zero), xp.outer(gradient, zero)
        )
        if objective.firth_weight is None:
            return elastic_net

        # Firth's penalty is −firth_weight / 2 × log det(information), which depends on the hyperparameters.
        by_hyper, hessian, cross = firth.log_determinant_by_hyper(
            objective.design, objective.likelihood, objective.information(point), point, self.named(values)
        )
        # This matrix applies that factor, and adds a column of zeros for an unknown dispersion.
        embed = -objective.firth_weight / 2 * np.eye(len(by_hyper), len(values), dtype=values.dtype)
        hessian = xp.pad(hessian @ embed, ((0, len(values) - len(by_hyper)), (0, 0)))
        value, gradient = objective.jeffreys(point, 1)
        jeffreys = Derivatives(value, gradient, by_hyper @ embed, hessian, cross @ embed)
        return jax.tree.map(xp.add, elastic_net, jeffreys)

    def divide(self, point: Array, values: Array, columns: Array) -> Array:
        """Return H⁻¹ · `columns`, where H is the Hessian of `loss` in the coefficients."""
        solver = self.at(values).curvature(point).solver(self.objective.penalty.free(point))
        return xp.vmap(solver, 1, 1)(columns) * self.count * self.spread(values)

    def divider(self, point: Array, values: Array, _: Derivatives) -> Callable[[Array], Array]:
        return functools.partial(self.divide, point, values)


def _standard_errors(inputs: tuple[JointLoss, Array, Array], has_se: Array) -> Array:
    """Return the standard errors of the nuisance parameters, from the curvature of their profile."""
    return xp.sqrt(xp.diag(eliminate(*inputs).inverse(has_se)) / inputs[0].count)


def search_jointly(
    loss: JointLoss, first: Solution, limits: Limits
) -> tuple[Solution, nuisance.NuisanceFit, Array]:
    """Maximise the profile likelihood of the nuisance parameters. The result is not differentiable.

    `first` is the fit at the family's starting hyperparameters. Return the coefficients' solution, the result
    of the search over the nuisance parameters, and their standard errors, which are NaN at a limit.
    """
    model, response = loss.model, loss.objective.likelihood.response

    # Coefficients that diverge do so at any hyperparameters. The search can go on if the fit has reached the
    # limit of its likelihood, since the finite coefficients determine the hyperparameters. But if the limit
    # of the loss is 0, every row is fitted perfectly and the data say nothing of them.
    diverges = (first.status == Status.NO_MLE.value) & xp.any(first.direction != 0)
    negligible = epsilon(first.point) ** 0.5 * loss.count
    has_limit = diverges & (first.decrement <= negligible) & (xp.abs(first.value) > negligible)
    ready = is_converged(first.status) | has_limit
    values = loss.layout.ravel([response.form.hyper[name] for name in model.estimate])
    if response.dispersed and model.dispersion != "fixed":
        pearson = loss.fitted(loss.objective, first.point).across(goodness.pearson)
        values = xp.append(values, pearson / loss.count)

    def solve(nearby: Array, values: Array) -> Array:
        """Return the best coefficients at these nuisance parameters, or NaN if the fit fails."""
        objective, near = loss.at(values), _NEAR * loss.spread(values) * xp.minimum(loss.count, 1)

        def refit() -> Array:
            fit = search(objective, nearby, Limits(tol=limits.tol, valid=ready, tick=limits.tick, refit=True))
            at_limit = xp.where(diverges & (fit.decrement <= near), fit.point + fit.direction, xp.nan)
            return xp.where(is_converged(fit.status), fit.point, at_limit)

        # Most refits start so near their optimum that they need no safeguards. A traced program would gain
        # little, since under `vmap` it refits every lane if any needs that.
        if not (xp.on_host and objective.factorised) or response.geometry.finite_outside:
            return refit()
        if limits.tick is not None:
            limits.tick()
        point, arrived = full_steps(objective.expand, nearby, near, diverges)
        return only_if(~(arrived & ready), refit, point)

    optimum = nuisance.search(loss, solve, first.point, values, ready, limits.scan)
    failed = ~xp.all(xp.isfinite(optimum.point))
    point, values = choose(failed | ~ready, (first.point, values), (optimum.point, optimum.nuisance))
    status = xp.where(is_converged(first.status), optimum.status, first.status)
    decrement = xp.where(ready & ~is_converged(optimum.status), xp.inf, first.decrement)
    solution = first._replace(
        point=point, status=status, steps=first.steps + optimum.steps, decrement=decrement
    )
    optimum = optimum._replace(point=point, nuisance=values, status=xp.where(ready, optimum.status, status))
    known = is_converged(optimum.status) & ~optimum.fixed
    return solution, optimum, xp.where(known, optimum.spread / xp.sqrt(loss.count), xp.nan)


def estimate_jointly(
    model: Model, objective: Objective, y: Array, dispersion: Array, start: Array, limits: Limits
) -> Estimates:
    """Maximise the likelihood over the coefficients and the hyperparameters in `model.estimate`.

    The search runs without gradients, and the implicit function theorem then attaches them to its result.
    """
    fixed = JointLoss(model, *xp.stop_gradient((objective.for_search(), y, dispersion)))
    solution, optimum, se = search_jointly(fixed, search(objective, start, limits), limits)
    converged, optimum = is_converged(solution.status), optimum._replace(status=solution.status)
    masked = JointLoss(
        model, objective.mask_failed(solution), *stop_gradient_unless(converged, (y, dispersion))
    )
    point, values = nuisance.differentiable(masked, optimum, objective.penalty.free(solution.point))

    # The search gives the standard errors' values. They are computed again only if they are differentiated.
    has_se = converged & ~optimum.fixed
    se = xp.where(has_se, on_demand(_standard_errors, (masked, point, values), has_se, se), se)

    final = JointLoss(model, objective, stop_gradient_unless(converged, y), dispersion).at(values)
    return Estimates(solution._replace(point=point), final, fixed.named(se), optimum.smooth | ~converged)
