"""Newton's method where the objective stays finite up to an edge of its domain, so that nothing repels it.

Newton's steps move the gradient along a straight line to 0. At such an edge the gradients that can occur do
not form a convex set, so the line may leave them though the optimum is inside. Holding the coordinate that
meets the edge until the others are optimal, and then releasing it, goes round.
"""

from collections.abc import Callable

import jax
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.solve.newton import Solution, newton_with_memory
from expfam_jax._src.solve.status import Status, is_converged
from expfam_jax._src.solve.steps import Problem

_State = tuple[Array, Array, Solution, Array]
"""The legs so far, where the next starts, the best end, and its value."""


BLOCKED = 6
"""After this many refusals a step has shrunk by 10⁵, and is taken to be held up by an edge."""


def holding(problem: Problem, held: Array) -> Problem:
    """Return the problem in which Newton's steps leave these coordinates alone."""

    def expand(point: Array) -> Expansion:
        value, gradient, hessian = problem.expand(point)
        coupled = (held[:, None] | held[None, :]) & ~xp.eye(len(held), dtype=bool)
        return Expansion(value, xp.where(held, 0, gradient), xp.where(coupled, 0, hessian))

    return problem._replace(expand=expand)


def with_one_detour(
    run: Callable[[Problem, Array], Solution], last: int, problem: Problem, start: Array
) -> Solution:
    """Return `run(problem, start)`. If that is blocked, go by way of holding the `last` coordinates."""

    def leg(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        count, point, before = state
        own = holding(problem, (count == 1) & (xp.arange(len(start)) >= len(start) - last))
        found = run(own._replace(patience=xp.where(count == 0, BLOCKED, problem.patience)), point)
        onward = xp.where(count == 0, found.status == Status.STALLED.value, count == 1)
        found = found._replace(steps=before.steps + found.steps)
        return xp.where(onward, count + 1, -1), xp.where(count == 0, start, found.point), found

    return xp.while_loop(lambda state: state[0] >= 0, leg, (xp.int32(0), start, unsolved(start)))[2]


def unsolved(start: Array) -> Solution:
    """Return zeros in the shape of a solution, with which a loop over legs begins."""
    return jax.tree.map(xp.zeros_like, Solution(start, xp.int32(0), xp.int32(0), start, start[0]))


def newton_with_detours(
    problem: Problem, start: Array, *, max_steps: int, tol: float, valid: Array
) -> Solution:
    """Run `newton`. If it ends far from an optimum, start again with each coordinate held in turn."""
    size, highest = len(start), xp.array(xp.inf, start.dtype)

    def run(held: Array, point: Array) -> tuple[Solution, Array]:
        def expand(point: Array, _: Array) -> tuple[Expansion, Array]:
            found = holding(problem, held).expand(point)
            return found, found[0]

        return newton_with_memory(
            problem._replace(expand=expand), point, highest, max_steps=max_steps, tol=tol, valid=valid
        )

    def leg(state: _State) -> _State:
        # Leg 0 is the direct way. An odd leg holds a coordinate, the last first, and the next releases it.
        count, point, best, lowest = state
        odd = count % 2 == 1
        found, value = run(odd & (xp.arange(size) == size - 1 - count // 2), point)
        better = (count == 0) | (~odd & (is_converged(found.status) | (value < lowest)))
        best = choose(better, found, best)._replace(steps=best.steps + found.steps)
        return count + 1, xp.where(odd, found.point, start), best, xp.where(better, value, lowest)

    def blocked(state: _State) -> Array:
        count, _, best, _ = state
        failed = (best.status == Status.STALLED.value) | (best.status == Status.MAX_STEPS.value)
        return (count == 0) | (failed & (best.decrement > epsilon(start) ** 0.5) & (count <= 2 * size))

    return xp.while_loop(blocked, leg, (xp.int32(0), start, unsolved(start), highest))[2]
