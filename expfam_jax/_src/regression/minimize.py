"""Minimise a penalised likelihood over a design, by any solver, and differentiate through the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.regression import rays
from expfam_jax._src.regression.design import Dense
from expfam_jax._src.regression.edges import round_the_edge
from expfam_jax._src.regression.likelihood import Likelihood, expand_loss
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.descent import Slopes, descend
from expfam_jax._src.solve.implicit import implicit_root, shield
from expfam_jax._src.solve.newton import Solution, goal, newton
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Fence, Problem

NEWTON_STEPS = 100


class Limits(NamedTuple):
    """When to stop, and how to get there."""

    max_steps: Array | int = NEWTON_STEPS
    tol: Array | None = None
    valid: Array | bool = True
    first: Any = None
    """A method of `descend` that goes ahead of Newton's."""
    tick: Callable[[], None] | None = None
    refit: bool = False
    """Whether the start is the optimum of a similar objective, so that no ray or edge need be looked for."""


def minimize(objective: Objective, start: Array, limits: Limits) -> tuple[Solution, Objective]:
    """Return the minimiser, differentiable in the objective, and the objective to use at it.

    That objective is safe to differentiate even if the fit failed: then none of its rows count.
    """
    solution = search(objective, start, limits)
    objective, point, converged = settle(objective, solution), solution.point, is_converged(solution.status)
    l1, free = objective.penalty.l1, objective.penalty.free(point) & converged

    def gradient(coef: Array) -> Array:
        return objective.slopes(coef)[1] + (0 if l1 is None else l1 * jnp.sign(point))

    divide = lax.stop_gradient(objective).curvature(point).solver(free)
    return solution._replace(point=implicit_root(gradient, divide, point, free)), objective


def settle(objective: Objective, solution: Solution) -> Objective:
    """Return the objective without the rows, or after a failure the family, that would spoil a derivative."""
    converged, eta = is_converged(solution.status), lax.stop_gradient(objective.design.matvec(solution.point))
    likelihood = without_overflow(objective.likelihood, eta).keeping(converged)
    objective = objective.with_likelihood(
        dataclasses.replace(likelihood, response=shield(converged, likelihood.response))
    )
    return shield(converged, objective) if objective.firth else objective


def without_overflow(likelihood: Likelihood, eta: Array) -> Likelihood:
    """Drop the rows of weight 0 whose loss overflows. The others stay, so their weights have gradients."""
    if likelihood.rows.weights is None:
        return likelihood
    expected = functools.partial(expand_loss, observed=False)
    loss, _, curvature = lax.stop_gradient(likelihood).each(expected, eta)
    tame = jnp.abs(loss) + jnp.sum(jnp.abs(curvature), axis=(1, 2)) < jnp.finfo(eta.dtype).max ** 0.5
    return likelihood.keeping((likelihood.rows.weights > 0) | tame)


def search(objective: Objective, start: Array, limits: Limits) -> Solution:
    """Find the minimiser, with no derivatives."""
    objective, start, tol = lax.stop_gradient((objective, start, limits.tol))
    objective = objective.with_likelihood(objective.likelihood.without_idle_rows())
    problem, limits = _problem(objective, start, limits), limits._replace(tol=tol)
    if limits.first is None:
        return _finish(objective, problem, start, limits)

    diagonal = objective.operator(
        objective.likelihood.expand(objective.design.matvec(start), False).hessian
    ).scale
    rows = len(objective.likelihood.rows.statistic)
    point, steps, unfinished = descend(
        Slopes(objective.slopes, objective.sample_gradient, rows, diagonal, objective.penalty.l1),
        limits.first,
        start,
        max_steps=jnp.asarray(limits.max_steps),
        goal=goal(problem, tol) + jnp.sum((4 * problem.noise) ** 2 / diagonal),
        valid=jnp.asarray(limits.valid),
        tick=limits.tick,
    )
    end = _finish(
        objective, problem, point, limits._replace(max_steps=jnp.where(unfinished, 0, NEWTON_STEPS))
    )
    return end._replace(steps=end.steps + steps)


def _finish(objective: Objective, problem: Problem, start: Array, limits: Limits) -> Solution:
    run = functools.partial(newton, max_steps=limits.max_steps, tol=limits.tol, valid=limits.valid)
    if objective.likelihood.response.link is None or limits.refit:
        return run(problem, start)
    return round_the_edge(objective, problem, start, run)


def _problem(objective: Objective, start: Array, limits: Limits) -> Problem:
    design, likelihood = objective.design, objective.likelihood
    weights = likelihood.weights()
    unit = jnp.sum(weights) / jnp.maximum(jnp.sum(weights > 0), 1).astype(weights.dtype)

    def magnitude(response: Response, eta: Array, statistic: Array) -> Array:
        slope = jax.jacfwd(response.through_link)(eta, statistic)
        return jnp.abs(statistic) @ jnp.abs(slope)

    if likelihood.response.link is None:
        sizes = weights[:, None] * jnp.abs(likelihood.rows.statistic)
    else:
        sizes = likelihood.each(magnitude, design.matvec(start), weighted=True)
    if objective.factorised and isinstance(design, Dense):
        noise = jax.tree.map(jnp.abs, design).rmatvec(sizes)
    else:
        # Errors of either sign add up as a random walk does.
        largest = jnp.max(sizes) + jnp.finfo(sizes.dtype).tiny
        noise = 4 * largest * jnp.sqrt(design.diagonal(jax.vmap(jnp.diag)(sizes / largest) ** 2))

    fence = None
    if likelihood.response.geometry.folded:
        expected = functools.partial(expand_loss, observed=False)
        fence = Fence(lambda coef: likelihood.each(expected, design.matvec(coef)).hessian, design.matvec)
    return Problem(
        lambda coef: objective.local_model(coef, unit),
        epsilon(start) * noise,
        None if limits.refit else functools.partial(rays.resistance, objective),
        unit,
        fence,
        hills=not objective.convex,
        rows=None if objective.factorised else len(weights) * design.width,
        l1=objective.penalty.l1,
        tick=limits.tick,
    )
