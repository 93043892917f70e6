"""Newton's method under a link whose means can leave their range, as a negative Poisson mean does.

Nothing keeps the mean of a count of 0 from that edge, so steps can jam there though the optimum is inside.
Moving every statistic a little towards its starting mean makes a barrier. If the direct way is blocked, the
fit follows ever weaker barriers, and then tries again. If only that last leg fails, the optimum is on the
edge, where θ is infinite.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose
from expfam_jax._src.solve.detours import BLOCKED, unsolved
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, as_status, is_converged
from expfam_jax._src.solve.steps import Problem

if TYPE_CHECKING:
    from expfam_jax._src.regression.objective import Objective

# The powers of eps that give the barrier's strength in each leg; the ends have none.
_BARRIERS = (xp.inf, 1 / 8, 1 / 4, 3 / 8, 1 / 2, xp.inf)


def round_the_edge(
    objective: "Objective", problem: Problem, start: Array, run: Callable[[Problem, Array], Solution]
) -> Solution:
    """Return `run(problem, start)`, by way of the barriers if that is blocked."""
    last = len(_BARRIERS) - 1
    strengths = epsilon(start) ** xp.array(_BARRIERS, start.dtype)

    def leg(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        count, point, best = state
        moved, direct = objective.inward(start, xp.take(strengths, count)), (count == 0) | (count == last)
        own = problem._replace(
            expand=lambda coef: moved.local_model(coef, problem.unit),
            patience=xp.where(direct, BLOCKED, problem.patience),
        )
        found = run(own, point)
        blocked = found.status == Status.STALLED.value
        on_edge = found._replace(point=point, status=as_status(Status.NO_MLE), direction=xp.zeros_like(point))
        found = choose((count == last) & blocked & (not objective.firth), on_edge, found)
        onward = xp.where(direct, blocked & (count == 0), is_converged(found.status))
        found = found._replace(steps=best.steps + found.steps)
        return xp.where(onward, count + 1, -1), xp.where(count == 0, start, found.point), found

    return xp.while_loop(lambda state: state[0] >= 0, leg, (xp.int32(0), start, unsolved(start)))[2]
