"""Fit a family's hyperparameters together with a GLM's coefficients."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.batching import choose
from expfam_jax._src.core.definition import Layout
from expfam_jax._src.core.observations import where_possible
from expfam_jax._src.glm import goodness
from expfam_jax._src.glm.model import Model
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve import nuisance
from expfam_jax._src.solve.implicit import on_demand, shield
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.profile import Joint, eliminate
from expfam_jax._src.solve.proximal import subgradient
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.special.matrices import identity_outside, inverse_and_logdet


class Estimates(NamedTuple):
    solution: Solution
    objective: Objective
    """At the estimates, with every row counting."""
    se: dict[str, Array]
    smooth: Array
    """Whether the optimum has derivatives."""


@dataclasses.dataclass(frozen=True)
class JointLoss:
    """The loss in the coefficients and the nuisance: the hyperparameters, then any unknown dispersion."""

    model: Model
    objective: Objective
    y: Array
    dispersion: Array

    @property
    def layout(self) -> Layout:
        chosen = {name: self.objective.likelihood.response.form.hyper[name] for name in self.model.estimate}
        return Layout.of(chosen)

    @property
    def count(self) -> Array:
        likelihood = self.objective.likelihood
        total = jnp.sum(likelihood.copies() if likelihood.response.dispersed else likelihood.weights())
        return lax.stop_gradient(jnp.where(total > 0, total, 1))

    def spread(self, values: Array) -> Array | float:
        if not self.objective.likelihood.response.dispersed:
            return 1.0
        return values[-1] if len(values) > self.layout.size else self.dispersion

    def named(self, values: Array) -> dict[str, Array]:
        return self.layout.unravel(values[: self.layout.size])

    def response_at(self, values: Array) -> Response:
        return self.objective.likelihood.response.with_hyper(**self.named(values))

    def fitted(self, objective: Objective, point: Array) -> Any:
        eta = objective.design.matvec(point)
        return goodness.Fitted(objective.likelihood, eta, eta, self.y)

    def at(self, values: Array) -> Objective:
        likelihood, response = self.objective.likelihood, self.response_at(values)

        def statistic(y: Array, trials: Array | None, live: Array | None) -> Array:
            return where_possible(
                jnp.array(True) if live is None else live, Response.statistic, response.with_trials(trials), y
            )

        rows = likelihood.rows
        rows = rows._replace(statistic=jax.vmap(statistic)(self.y, rows.trials, rows.live))
        return self.objective.with_likelihood(dataclasses.replace(likelihood, response=response, rows=rows))

    def loss(self, point: Array, values: Array) -> Array:
        objective, spread = self.at(values), self.spread(values)
        penalty = objective.penalty.value(point) + (objective.jeffreys(point) if objective.firth else 0)
        loglik = self.fitted(objective, point).across(goodness.total_log_prob, spread)
        return (penalty / spread - loglik) / self.count

    def slope(self, point: Array, values: Array) -> Array:
        objective = self.at(values)
        slope = subgradient(point, objective.slopes(point)[1], objective.penalty.l1)
        return slope / (self.count * self.spread(values))

    def divide(self, point: Array, values: Array, columns: Array) -> Array:
        solver = self.at(values).curvature(point).solver(self.objective.penalty.free(point))
        return jax.vmap(solver, 1, 1)(columns) * self.count * self.spread(values)


def _standard_errors(model: Model, parts: tuple, known: Array) -> Array:
    """Return those of the nuisance parameters, from the curvature of their profile."""
    own, (point, values) = JointLoss(model, *parts[:3]), jnp.split(parts[3], [len(parts[3]) - len(known)])
    hessian = eliminate(Joint(own.loss, None, own.slope, own.divide), point, values)[3]  # type: ignore[arg-type]
    return jnp.sqrt(jnp.diag(inverse_and_logdet(identity_outside(known, hessian))[0]) / own.count)


def search_jointly(
    loss: JointLoss, first: Solution, limits: Limits
) -> tuple[Solution, nuisance.Found, Joint]:
    """Go on from the `first` fit, at the family's own hyperparameters, with no derivatives."""
    ready, model, response = is_converged(first.status), loss.model, loss.objective.likelihood.response
    values = loss.layout.ravel([response.form.hyper[name] for name in model.estimate])
    if response.dispersed and model.dispersion != "fixed":
        values = jnp.append(
            values, loss.fitted(loss.objective, first.point).across(goodness.pearson) / loss.count
        )

    def solve(nearby: Array, values: Array) -> Array:
        found = search(
            loss.at(values), nearby, Limits(tol=limits.tol, valid=ready, tick=limits.tick, refit=True)
        )
        return jnp.where(is_converged(found.status), found.point, jnp.nan)

    joint = Joint(loss.loss, solve, loss.slope, loss.divide)
    found = nuisance.search(joint, first.point, values, ready)
    lost = ~jnp.all(jnp.isfinite(found.point))
    point, values = choose(lost | ~ready, (first.point, values), (found.point, found.nuisance))
    found = found._replace(point=point, nuisance=values, status=jnp.where(ready, found.status, first.status))
    return first._replace(point=point, status=found.status, steps=first.steps + found.steps), found, joint


def estimate_jointly(
    model: Model, objective: Objective, y: Array, dispersion: Array, start: Array, limits: Limits
) -> Estimates:
    """Maximise over the coefficients and the hyperparameters that the model names, differentiably."""
    fixed = JointLoss(model, *lax.stop_gradient((objective.for_search(), y, dispersion)))
    solution, found, joint = search_jointly(fixed, search(objective, start, limits), limits)
    point = solution.point

    converged = is_converged(found.status)
    safe = JointLoss(model, objective.settle(solution), *shield(converged, (y, dispersion)))
    both = nuisance.differentiable_by_blocks(safe.loss, joint, found, objective.penalty.free(point))
    known, parts = converged & ~found.held, (safe.objective, safe.y, safe.dispersion, both)
    se = on_demand(
        functools.partial(_standard_errors, model), parts, known, found.spread / jnp.sqrt(fixed.count)
    )
    se = jnp.where(known, se, jnp.nan)
    final = JointLoss(model, objective, shield(converged, y), dispersion).at(both[len(point) :])
    se = fixed.named(se)
    return Estimates(solution._replace(point=both[: len(point)]), final, se, found.smooth | ~converged)
