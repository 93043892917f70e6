"""Newton's method where the objective stays finite up to an edge of its domain, so that nothing repels it.

Newton's steps move the gradient along a straight line to 0. At such an edge the gradients that can occur do
not form a convex set, so the line may leave them though the optimum is inside. Holding the coordinate that
meets the edge until the others are optimal, and then releasing it, goes round.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import choose
from expfam_jax._src.solve.newton import Expansion, Solution, newton_with_memory
from expfam_jax._src.solve.status import Status, is_converged
from expfam_jax._src.solve.steps import Problem

_State = tuple[Array, Array, Solution, Array]
"""The legs so far, where the next starts, the best end, and its value."""


def newton_with_detours(
    problem: Problem, start: Array, *, max_steps: int, tol: float, valid: Array
) -> Solution:
    """Run `newton`. If it ends far from an optimum, start again with each coordinate held in turn."""
    size, highest = len(start), jnp.array(jnp.inf, start.dtype)

    def run(held: Array, point: Array) -> tuple[Solution, Array]:
        def expand(point: Array, _: Array) -> tuple[Expansion, Array]:
            value, gradient, hessian = problem.expand(point)
            coupled = (held[:, None] | held[None, :]) & ~jnp.eye(size, dtype=bool)
            return Expansion(value, jnp.where(held, 0, gradient), jnp.where(coupled, 0, hessian)), value

        return newton_with_memory(
            problem._replace(expand=expand), point, highest, max_steps=max_steps, tol=tol, valid=valid
        )

    def leg(state: _State) -> _State:
        # Leg 0 is the direct way. An odd leg holds a coordinate, the last first, and the next releases it.
        count, point, best, lowest = state
        holding = count % 2 == 1
        found, value = run(holding & (jnp.arange(size) == size - 1 - count // 2), point)
        better = (count == 0) | (~holding & (is_converged(found.status) | (value < lowest)))
        best = choose(better, found, best)._replace(steps=best.steps + found.steps)
        return count + 1, jnp.where(holding, found.point, start), best, jnp.where(better, value, lowest)

    def blocked(state: _State) -> Array:
        count, _, best, _ = state
        failed = (best.status == Status.STALLED.value) | (best.status == Status.MAX_STEPS.value)
        return (count == 0) | (failed & (best.decrement > epsilon(start) ** 0.5) & (count <= 2 * size))

    nothing = jax.tree.map(jnp.zeros_like, Solution(start, jnp.int32(0), jnp.int32(0), start, start[0]))
    return lax.while_loop(blocked, leg, (jnp.int32(0), start, nothing, highest))[2]
