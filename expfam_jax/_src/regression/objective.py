"""A penalised likelihood over a design, as a function of the coefficients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import only_if, reduce_blocks
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.regression import firth, separation, shared, tall
from expfam_jax._src.regression.design import Dense, Design, Shared, is_dense, take_rows
from expfam_jax._src.regression.likelihood import Likelihood, Rows, expand_loss
from expfam_jax._src.regression.penalty import Penalty
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.curvature import Curvature
from expfam_jax._src.solve.descent import FirstOrder
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.proximal import subgradient
from expfam_jax._src.solve.restarts import Solver, restart_with_barriers, restart_with_fixed
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Problem, TrustRegion
from expfam_jax._src.special.matrices import (
    identity_outside,
    smallest_relative_pivot,
    sum_rows,
)


@pytree
class Objective:
    """The likelihood's loss at design·coef, plus the penalty. Its expansions leave out the l1 part."""

    design: Design
    likelihood: Likelihood
    penalty: Penalty
    matrix_free: bool = static(default=False)
    """Whether the Hessian is never to be formed."""
    firth_weight: Array | None = None
    """The weight of Jeffreys's penalty, −½ log det(information): the dispersion, or None to omit it."""

    @property
    def firth(self) -> bool:
        return self.firth_weight is not None

    @property
    def convex(self) -> bool:
        return self.likelihood.response.link is None and not self.firth

    @property
    def factorised(self) -> bool:
        """Whether a step comes from one factorisation of the whole Hessian."""
        return not self.matrix_free and self.penalty.l1 is None

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        return dataclasses.replace(self, likelihood=likelihood)

    def across(self, function: Callable[..., Any], *args: Any, largest: bool = False) -> Any:
        """Return `function(self, *args)`, which is a sum over the rows, or a maximum if `largest`.

        An objective whose rows are not in memory overrides this, and combines the results for its blocks.
        """
        return function(self, *args)

    def _sum(self, function: Callable[[Design, Expansion], Any], coef: Array, observed: bool | None) -> Any:
        """Add up `function(design, the rows' expansions)` over blocks of rows."""

        def part(block: tuple[Any, Rows], fresh: Array | None) -> Any:
            design, rows = tall.of_raw_rows(self.design, block[0]), block[1]
            likelihood = dataclasses.replace(self.likelihood, rows=rows).keeping(fresh)
            return function(design, likelihood.expand(design.matvec(coef), observed))

        whole = tall.raw_rows(self.design), self.likelihood.rows
        if not is_dense(self.design):
            return part(whole, None)
        # A gradient with nothing to copy takes longer blocks, since only its vectors need stay in cache.
        if observed is None and isinstance(self.design, tall.Tall) and self.design.needs_no_copy:
            return reduce_blocks(part, whole, self.likelihood.block_rows(8))
        limit = self.likelihood.block_rows(max(1, self.design.size // self.design.width))
        return reduce_blocks(part, whole, min([limit, *tall.most_rows(self.design)]))

    def _with_ridge(self, coef: Array, value: Array, gradient: Array) -> tuple[Array, Array]:
        ridge, ridge_gradient = self.penalty.quadratic(coef)
        return value + ridge, gradient + ridge_gradient

    def information(self, coef: Array) -> Array:
        """Return the expected Hessian of the loss and the ridge."""
        return self.across(_information, coef) + self.penalty.matrix(len(coef))

    def jeffreys(self, coef: Array, order: int) -> tuple[Array, ...]:
        """Return Firth's part of the objective, and its derivatives up to this order."""
        terms = firth.log_determinant(self.design, self.likelihood, self.information(coef), coef, order)
        return tuple(-self.firth_weight / 2 * term for term in terms)  # type: ignore[operator]

    def value_and_grad(self, coef: Array) -> tuple[Array, Array]:
        """Return the value and the gradient."""
        sums = self._with_ridge(coef, *self.across(_value_and_grad, coef))
        return jax.tree.map(xp.add, sums, self.jeffreys(coef, 1)) if self.firth else sums

    def sample_gradient(self, coef: Array, rows: Array) -> Array:
        """Return an unbiased estimate of the gradient from these rows, without Firth's part."""
        design, few = take_rows((self.design, self.likelihood.rows), rows)
        residuals = dataclasses.replace(self.likelihood, rows=few).expand(design.matvec(coef), None).gradient
        copies = len(self.likelihood.rows.statistic) / len(rows)
        return design.rmatvec(residuals) * copies + self.penalty.quadratic(coef)[1]

    def expand(self, coef: Array) -> Expansion:
        """Return the value, the gradient and the observed Hessian."""
        value, gradient, hessian = self.across(expansion, coef)
        penalised = Expansion(
            *self._with_ridge(coef, value, gradient), hessian + self.penalty.matrix(len(coef))
        )
        return (
            jax.tree.map(xp.add, penalised, Expansion(*self.jeffreys(coef, 2))) if self.firth else penalised
        )

    def operator(self, curvatures: Array) -> Curvature:
        """Return the Hessian for these curvatures of the rows. Each product reads the design twice."""

        def times(move: Array) -> Array:
            moves = self.design.matvec(move)
            weighted = (
                curvatures[:, 0] * moves
                if moves.shape[1] == 1
                else xp.einsum("nab,nb->na", curvatures, moves)
            )
            return self.design.rmatvec(weighted) + self.penalty.times(move)

        return Curvature(times, self.design.diagonal(curvatures) + self.penalty.diagonal(self.design.size))

    def curvature(self, coef: Array) -> Curvature:
        """Return the observed Hessian."""
        if not self.matrix_free:
            return Curvature.of(self.expand(coef).hessian)
        return self.operator(self.likelihood.expand(self.design.matvec(coef)).hessian)

    def local_model(self, coef: Array, unit: Array | float) -> tuple[Array, Array, Any]:
        """Return the value, the gradient and the Hessian for Newton's method.

        The Hessian is the observed one where that is positive definite. Elsewhere it is the expected one, as
        in Fisher scoring.
        """
        if self.matrix_free:
            return self._matrix_free_model(coef, unit)
        value, gradient, hessian = self.expand(coef)
        if not self.convex:
            moving = subgradient(coef, gradient, self.penalty.l1) != 0
            free = self.penalty.free(coef) | moving
            free_part = identity_outside(free, hessian)
            unsafe = xp.isfinite(value) & (smallest_relative_pivot(free_part) <= epsilon(coef) ** 0.75)
            hessian = only_if(unsafe, lambda: self.information(coef), hessian)
        return value, gradient, hessian if self.factorised else Curvature.of(hessian)

    def _matrix_free_model(self, coef: Array, unit: Array | float) -> tuple[Array, Array, Curvature]:
        eta = self.design.matvec(coef)
        losses, residuals, curvatures = self.likelihood.expand(eta, False)
        value, gradient = self._with_ridge(coef, xp.sum(losses), self.design.rmatvec(residuals))
        expected = self.operator(curvatures)
        if self.convex:
            return value, gradient, expected
        # With no factorisation to test it, the observed Hessian is trusted only near the optimum.
        near = xp.sum(subgradient(coef, gradient, self.penalty.l1) ** 2 / expected.scale) <= 0.01 * unit
        times = self.operator(only_if(near, lambda: self.likelihood.expand(eta).hessian, curvatures)).times
        return value, gradient, expected._replace(times=times)

    def for_search(self) -> Self:
        return self.with_likelihood(self.likelihood.without_idle_rows())

    def problem(self, start: Array) -> Problem:
        problem = problem_of(self, *self.across(rounding_and_weight, start))
        if isinstance(self.design, Shared) and self.convex and self.factorised:
            return shared.with_shortcuts(problem, self.design, self.likelihood, self.penalty)
        return problem

    def recession_slope(self, step: Array) -> Array:
        """Return how far `step` is from a ray along which no row's loss, and no penalty, ever rises."""
        if self.firth:
            return xp.ones((), step.dtype)
        worst = xp.divide(*self.across(_worst_and_longest, step, largest=True))
        response = self.likelihood.response
        if response.size > 1 and response.geometry.bounded:
            # A small variance is hard to tell from 0 here, so the slope must be 0 to within rounding.
            worst = worst / (16 * epsilon(step) ** 0.5)
        return xp.maximum(worst, self.penalty.recession_slope(step)) if self.penalty.ridges else worst

    def trust_region(self) -> TrustRegion:
        expected = functools.partial(expand_loss, observed=False)
        return TrustRegion(
            lambda coef: self.likelihood.each(expected, self.design.matvec(coef)).hessian, self.design.matvec
        )

    def with_barrier(self, start: Array, share: Array) -> "Objective":
        """Return the objective with each statistic moved this share of the way to its mean at `start`."""
        if xp.on_host and not xp.in_any_lane(share > 0):
            return self

        def shortfall(response: Response, eta: Array, statistic: Array) -> Array:
            return response.link_mean(eta) - statistic[: response.width]

        rows, gap = self.likelihood.rows, self.likelihood.each(shortfall, self.design.matvec(start))
        gap = xp.pad(gap, ((0, 0), (0, self.design.width - gap.shape[1])))
        rows = rows._replace(statistic=rows.statistic + share * gap)
        return self.with_likelihood(dataclasses.replace(self.likelihood, rows=rows))

    def first_order(self, start: Array) -> FirstOrder:
        diagonal = self.operator(self.likelihood.expand(self.design.matvec(start), False).hessian).scale
        rows = len(self.likelihood.rows.statistic)
        return FirstOrder(self.value_and_grad, self.sample_gradient, rows, diagonal, self.penalty.l1)

    def solve_with_restarts(self, problem: Problem, start: Array, run: Solver) -> Solution:
        response = self.likelihood.response
        if (shared := response.size - response.width) and response.geometry.bounded and problem.rows is None:
            masks = xp.arange(len(start))[None] >= len(start) - shared
            run = functools.partial(restart_with_fixed, run, masks, impatient=True)
        if response.link is None:
            return run(problem, start)

        # A link can give a mean outside its range, such as a negative Poisson mean, and the loss of a count
        # of 0 does not repel its mean from that edge. Moving every statistic a little towards its starting
        # mean adds a barrier there.
        def barrier(strength: Array) -> Problem:
            return problem._replace(
                expand=functools.partial(self.with_barrier(start, strength).local_model, unit=problem.unit)
            )

        return restart_with_barriers(run, barrier, start, may_end_on_edge=not self.firth)

    def mask_failed(self, solution: Solution) -> Self:
        """Mask the rows that overflow, and the family if the fit failed, to keep derivatives finite."""
        if xp.on_host:
            return self.for_search()
        converged, eta = is_converged(solution.status), xp.stop_gradient(self.design.matvec(solution.point))
        likelihood = self.likelihood.without_overflow(eta).keeping(converged)
        masked = self.with_likelihood(
            dataclasses.replace(likelihood, response=stop_gradient_unless(converged, likelihood.response))
        )
        return stop_gradient_unless(converged, masked) if self.firth else masked


def expansion(objective: Objective, coef: Array) -> Expansion:
    """Return the value, the gradient and the observed Hessian of the loss, without the penalty."""

    def totals(design: Design, rows: Expansion) -> Expansion:
        return Expansion(sum_rows(rows.value), design.rmatvec(rows.gradient), design.gram(rows.hessian))

    return objective._sum(totals, coef, True)


def _value_and_grad(objective: Objective, coef: Array) -> tuple[Array, Array]:
    return objective._sum(
        lambda design, rows: (xp.sum(rows.value), design.rmatvec(rows.gradient)), coef, None
    )


def _worst_and_longest(objective: Objective, step: Array) -> tuple[Array, Array]:
    return separation.worst_and_longest(objective.likelihood, objective.design.matvec(step))


def _information(objective: Objective, coef: Array) -> Array:
    return objective._sum(lambda design, rows: design.gram(rows.hessian), coef, False)


def rounding_and_weight(objective: Objective, start: Array) -> tuple[Array, Array, Array]:
    """Return the rounding error in the gradient, and the `total_weight`."""
    design, likelihood = objective.design, objective.likelihood

    def magnitude(response: Response, eta: Array, statistic: Array) -> Array:
        size = xp.abs(response.reflected(statistic)[1])
        return (
            size if response.link is None else size @ xp.abs(response.link_derivatives(eta, statistic, 1)[1])
        )

    eta = likelihood.rows.statistic if likelihood.response.link is None else design.matvec(start)
    terms = likelihood.each(magnitude, eta, weighted=True)
    if objective.factorised and isinstance(design, tall.Tall):
        noise = design.magnitudes(terms)
    elif objective.factorised and isinstance(design, Dense):
        noise = jax.tree.map(xp.abs, design).rmatvec(terms)
    else:
        # Errors of either sign add up as a random walk does.
        largest = xp.max(terms) + xp.finfo(terms.dtype).tiny
        noise = 4 * largest * xp.sqrt(design.diagonal(xp.vmap(xp.diag)(terms / largest) ** 2))
    return likelihood.response.form.definition.rounding(start) * noise, *total_weight(objective)


def total_weight(objective: Objective) -> tuple[Array, Array]:
    """Return the sum of the weights, and how many rows have any."""
    weights = objective.likelihood.weights()
    return xp.sum(weights), xp.sum(weights > 0).astype(weights.dtype)


def problem_of(objective: Objective, noise: Array, total: Array, count: Array) -> Problem:
    """Return the Newton loop's problem, given the results of `rounding_and_weight`."""
    unit, rows = total / xp.maximum(count, 1), len(objective.likelihood.rows.statistic)
    return Problem(
        lambda coef: objective.local_model(coef, unit),
        noise,
        objective.recession_slope,
        unit,
        objective.trust_region() if objective.likelihood.response.geometry.finite_outside else None,
        nonconvex=not objective.convex,
        rows=None if objective.factorised else rows * objective.design.width,
        l1=objective.penalty.l1,
    )
