"""An objective over very many rows, of which a sample leads the way, so that one full Hessian is enough.

The sample's optimum is the start, and its Hessian serves for steps with the exact gradient. Where those end,
the objective is expanded in full. That expansion stands in for the objective for as long as no sampled row's
curvature has moved. Past that, or if it shows that the sample missed rows that matter, Newton's method goes
on as it would without a sample.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.regression.minimize import Limits
from expfam_jax._src.regression.objective import Objective, problem_of, total_weight
from expfam_jax._src.solve.curvature import Curvature
from expfam_jax._src.solve.implicit import with_derivatives_of
from expfam_jax._src.solve.newton import newton, newton_with_memory
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Problem
from expfam_jax._src.special.matrices import factorise, whitener

_SAMPLE_STEPS = 25
# Each cuts the decrement about a thousandfold, and together they cost as much as a Hessian or two.
_CHORD_STEPS = 6
# The share by which a row's curvature may move, if it stands for itself alone and so is corrected exactly.
_DRIFT = 1e-3
# The same, for a row that stands for others and yet has much of the say in a step.
_HEAVY_DRIFT = 1e-7


@pytree
class Sketched(Objective):
    """An `Objective` that knows its expansion at `anchor`. Only a convex one makes use of that."""

    sample: Objective = dataclasses.field(kw_only=True)
    counts: Array = dataclasses.field(kw_only=True)
    """How many rows each of the sample's stands for."""
    faithful: Array = dataclasses.field(kw_only=True)
    """Whether the sample may vouch for all the rows."""
    anchor: Array = dataclasses.field(kw_only=True)
    known: Expansion = dataclasses.field(kw_only=True)

    def _recall(self, coef: Array, hessian: bool) -> Expansion:
        """Expand from what is known, if the sample's curvatures have hardly moved, and else from all rows.

        The sample corrects the gradient for that little, and the Hessian if `hessian`.
        """
        self, coef = xp.stop_gradient((self, coef))
        design, move, known = self.sample.design, coef - self.anchor, self.known
        eta, moves = xp.vmap(design.matvec)(xp.stack([self.anchor, move]))
        before, now = (self.sample.likelihood.expand(at) for at in (eta, eta + moves))
        change, counts = now.hessian - before.hessian, xp.maximum(self.counts, 1)
        say = xp.sum(moves[:, :, None] * before.hessian * moves[:, None], axis=(1, 2))
        heavy = say * (1 - 1 / counts) > min(500 / len(say), 0.05) * xp.sum(say)
        slack = self.faithful * xp.where(heavy, _HEAVY_DRIFT, _DRIFT * xp.rsqrt(counts))
        largest = functools.partial(xp.max, axis=(1, 2))
        near = xp.all(largest(xp.abs(change)) <= slack * largest(xp.abs(before.hessian)))

        def recalled() -> Expansion:
            pull, correction = (
                known.hessian @ move,
                design.rmatvec(xp.sum(change * moves[:, None], axis=2) / 2),
            )
            return Expansion(
                known.value + move @ (known.gradient + pull / 2 + correction / 3),
                known.gradient + pull + correction,
                known.hessian + design.gram(change) if hessian else known.hessian,
            )

        def any_move() -> Expansion:
            return xp.cond(xp.in_any_lane(~near), lambda: self.expand(coef), recalled)

        return only_if(xp.any(move != 0), any_move, known)

    def local_model(self, coef: Array, unit: Array | float) -> tuple[Array, Array, Any]:
        return self._recall(coef, False) if self.convex else Objective.local_model(self, coef, unit)

    def information(self, coef: Array) -> Array:
        if not self.convex:
            return Objective.information(self, coef)
        recalled = self._recall(coef, True).hessian
        return recalled if xp.on_host else with_derivatives_of(Objective.information(self, coef), recalled)

    def curvature(self, coef: Array) -> Curvature:
        return (
            Curvature.of(self._recall(coef, True).hessian) if self.convex else Objective.curvature(self, coef)
        )

    def problem(self, start: Array) -> Problem:
        return _led_by(self, self.sample.problem(start))


def _led_by(objective: Objective, sample: Problem) -> Problem:
    """Return the problem of all the rows, with the rounding that the sample's shows."""
    return problem_of(objective, sample.noise, *total_weight(objective))


def head_start(
    objective: Objective,
    sample: Objective,
    counts: Array,
    start: Array,
    limits: Limits,
    otherwise: Callable[[], Array] | None,
) -> Sketched:
    """Return the objective, anchored as near its optimum as the sample leads.

    `start` suits the sample, and `otherwise()` all the rows. Without that, `start` is a user's, and is kept.
    """
    fixed, sample, start = xp.stop_gradient((objective.for_search(), sample.for_search(), start))
    guide = sample.problem(start)._replace(recession_slope=None)

    def remembering(coef: Array, last: Expansion) -> tuple[Expansion, Expansion]:
        """A step that is small beside the sample's own error is the last, and needs no checking."""
        decrement = last.gradient @ factorise(last.hessian)[0] @ last.gradient
        at_rest = last._replace(gradient=0 * last.gradient)
        found = only_if(
            ~(decrement <= guide.unit * len(coef) / 20), lambda: Expansion(*guide.expand(coef)), at_rest
        )
        return found, found

    rough, (_, _, hessian) = newton_with_memory(
        guide._replace(expand=remembering),
        start,
        Expansion(start[0], start + xp.nan, xp.eye(len(start), dtype=start.dtype)),
        max_steps=0 if otherwise is None else _SAMPLE_STEPS,
        tol=1.0,
        valid=limits.valid,
    )
    point = rough.point
    usable = xp.asarray(limits.valid) if otherwise is None else is_converged(rough.status)

    if not objective.likelihood.response.has_constant_information:
        # Where every point is valid and the objective convex, slopes alone show descent.
        plain = objective.convex and not objective.likelihood.response.geometry.bounded

        def chord(coef: Array) -> Expansion:
            value, gradient = fixed.value_and_grad(coef)
            return Expansion(xp.zeros_like(value) if plain else value, gradient, hessian)

        problem = _led_by(fixed, guide)._replace(
            expand=chord,
            recession_slope=None,
            exact_hessian=False,
            patience=2,
            tick=limits.tick,
        )
        # What the last decrement leaves of error falls with the rows, and a pass over few costs little.
        millions = len(objective.likelihood.rows.statistic) / 1e6
        goal = 1e-2 * millions * min(millions, 1)
        most = xp.minimum(limits.max_steps, _CHORD_STEPS)
        point, _, steps, _, decrement, _ = newton(problem, point, max_steps=most, tol=goal, valid=usable)
        # A point at which some row is outside the domain is never accepted, and leaves no decrement.
        usable = usable & ((steps > 0) | (decrement > 0))
    if otherwise is not None:
        point = only_if(limits.valid & ~usable, lambda: xp.stop_gradient(otherwise()), point)

    known = fixed.expand(point) if objective.convex else jax.tree.map(xp.zeros_like, sample.expand(point))
    fields = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    faithful = (_disagreement(hessian, known.hessian) <= min(6 * (len(point) / len(counts)) ** 0.5, 0.5)) & (
        limits.tol is None
    )
    return Sketched(**fields, sample=sample, counts=counts, faithful=faithful, anchor=point, known=known)


def _disagreement(estimate: Array, truth: Array) -> Array:
    """Bound a Hessian's relative error in any direction. A fair sample's is about 2√(p / rows)."""
    root = whitener(truth)
    error = root.T @ (estimate - truth) @ root
    return xp.linalg.norm(xp.linalg.matrix_power(error, 8)) ** (1 / 8)
