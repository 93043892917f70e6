"""Minimise a penalised likelihood over a design: IRLS, as the Newton loop sees it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import reduce_blocks
from expfam_jax._src.core.horizon import resistance
from expfam_jax._src.regression.design import Design
from expfam_jax._src.regression.likelihood import Likelihood, Rows, expand_loss
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, Fence, Problem, Solution, newton
from expfam_jax._src.solve.status import is_converged


class Objective(NamedTuple):
    """The likelihood's loss at design·coef, plus ½ coefᵀ·penalty·coef."""

    design: Design
    likelihood: Likelihood
    penalty: Array | None = None

    def expand(self, coef: Array) -> Expansion:
        def part(block: tuple[Design, Rows], fresh: Array | None) -> Expansion:
            design, rows = block
            loss, residual, curvature = (
                dataclasses.replace(self.likelihood, rows=rows).keeping(fresh).expand(design.matvec(coef))
            )
            return Expansion(jnp.sum(loss), design.rmatvec(residual), design.gram(curvature))

        columns = max(1, self.design.size // self.likelihood.response.size)
        value, gradient, hessian = reduce_blocks(
            part, (self.design, self.likelihood.rows), self.likelihood.block_rows(columns)
        )
        if self.penalty is None:
            return Expansion(value, gradient, hessian)
        pull = coef @ self.penalty
        return Expansion(value + jnp.sum(pull * coef) / 2, gradient + pull, hessian + self.penalty)

    def resistance(self, step: Array) -> Array:
        """Return how far `step` is from a ray along which no row's loss, and no penalty, ever rises."""
        likelihood, moves = self.likelihood, self.design.matvec(step)
        counted = (likelihood.weights() > 0)[:, None]
        longest = jnp.max(jnp.where(counted, jnp.abs(moves), 0))

        def of_row(response: Response, _: Array, statistic: Array, move: Array) -> Array:
            return resistance(response.cumulant, likelihood.anchor, statistic, move)

        worst = jnp.max(likelihood.each(of_row, moves, moves / longest))
        if likelihood.response.size > 1 and likelihood.response.geometry.bounded:
            # A small variance looks like none here, so only rounding is forgiven.
            worst /= 16 * epsilon(step) ** 0.5
        if self.penalty is not None:
            strength = jnp.sum(jnp.abs(self.penalty), axis=0)
            pull = jnp.abs(step @ self.penalty) / jnp.where(strength > 0, strength, 1)
            worst = jnp.maximum(worst, jnp.max(pull) / jnp.max(jnp.abs(step)))
        return worst

    def problem(self) -> Problem:
        design, likelihood = self.design, self.likelihood
        weights, statistic = likelihood.weights(), likelihood.rows.statistic
        noise = epsilon(statistic) * jax.tree.map(jnp.abs, design).rmatvec(
            weights[:, None] * jnp.abs(statistic)
        )
        unit = jnp.sum(weights) / jnp.maximum(jnp.sum(weights > 0), 1).astype(weights.dtype)
        fence = None
        if likelihood.response.geometry.folded:
            fence = Fence(
                lambda coef: likelihood.each(expand_loss, design.matvec(coef)).hessian, design.matvec
            )
        return Problem(self.expand, noise, self.resistance, unit, fence)


def minimize(
    design: Design,
    likelihood: Likelihood,
    penalty: Array | None,
    start: Array,
    *,
    max_steps: Array | int,
    tol: Array | None = None,
    valid: Array | bool = True,
) -> tuple[Solution, Objective]:
    """Return the minimiser, differentiable in the first three arguments, and the objective to use at it.

    That objective is safe to differentiate even if the fit failed: then none of its rows count.
    """
    weights = likelihood.rows.weights
    fixed = lax.stop_gradient(
        Objective(design, likelihood.keeping(None if weights is None else weights > 0), penalty)
    )
    start, tol = lax.stop_gradient((start, tol))
    solution = newton(fixed.problem(), start, max_steps=max_steps, tol=tol, valid=valid)

    converged = is_converged(solution.status)
    likelihood = without_overflow(likelihood, lax.stop_gradient(design.matvec(solution.point))).keeping(
        converged
    )
    likelihood = dataclasses.replace(likelihood, response=shield(converged, likelihood.response))
    objective = Objective(design, likelihood, penalty)
    return solution._replace(point=implicit(objective.expand, solution.point, converged)), objective


def without_overflow(likelihood: Likelihood, eta: Array) -> Likelihood:
    """Drop the rows of weight 0 whose loss overflows. The others stay, so their weights have gradients."""
    if likelihood.rows.weights is None:
        return likelihood
    loss, _, curvature = lax.stop_gradient(likelihood).each(expand_loss, eta)
    tame = jnp.abs(loss) + jnp.sum(jnp.abs(curvature), axis=(1, 2)) < jnp.finfo(eta.dtype).max ** 0.5
    return likelihood.keeping((likelihood.rows.weights > 0) | tame)
