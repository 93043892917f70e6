"""The damped Newton loop that every fit uses.

Each iteration evaluates the objective and its derivatives at one trial point, and then either accepts that
point or shortens the step. With no inner line search, the problems of a batch advance together and the
objective is traced once. Progress is measured by the Newton decrement λ² = gᵀH⁻¹g, as in Boyd and
Vandenberghe (2004, section 9.5). docs/numerics.md explains the stopping rules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.solve.curvature import invert
from expfam_jax._src.solve.status import Status, as_status
from expfam_jax._src.solve.steps import Iterate, Problem, TrustRegion, before_start, examine, measure_steps
from expfam_jax._src.special.matrices import add_up

_RUNNING = -1
_ARMIJO = 1e-4
_MOST_STALLED_STEPS = 30
# Most fits have converged by this step, and so never pay for computing the recession slope.
_FIRST_RECESSION_TEST = 8
_LONG_RUN = 5
_MOST_FULL_STEPS = 3
# A step this long in one observation's Fisher metric cannot cross a pole of log Γ or a log barrier.
_SAFE_LENGTH = 0.5


class Solution(NamedTuple):
    """The point at which the loop ended, and the reason that it did."""

    point: Array
    status: Array
    steps: Array
    direction: Array
    """The last Newton step. Under NO_MLE it leads to infinity."""
    decrement: Array
    """That step's decrement λ², which is about twice the amount by which the objective could still fall."""
    value: Array


class _History(NamedTuple):
    """Counts over the steps so far, from which the stopping rules decide."""

    refusals: Array
    """The number of consecutive trial points that were rejected."""
    stalled_steps: Array
    """Steps that gained little under a singular Hessian, or whose gradient was within its rounding error."""
    slow_steps: Array
    """Consecutive steps that converged only linearly, which shows that the Hessian of `A` is inaccurate."""
    fading_steps: Array
    """Consecutive steps on which the curvature fell while the decrement was negligible."""
    recession_slope: Array
    """The smallest recession slope of any step that was tested."""


class _Outcome(NamedTuple):
    """The results of the tests at one trial point. Each of the others implies `accepted`."""

    accepted: Array
    arrived: Array
    """A full step met the tolerance, and hardly changed the curvature."""
    flattening: Array
    """The curvature fell."""
    gaining: Array
    """The decrement fell by half."""
    slow: Array
    """The curvature was constant over a full step, yet the decrement shrank only by a modest factor."""


class _State(NamedTuple):
    here: Iterate
    fraction: Array
    """The fraction of the Newton step to try next."""
    steps: Array
    history: _History
    status: Array


def goal(problem: Problem, tol: Array | float | None) -> Array | float:
    """Return the decrement below which the loop takes its last step."""
    return (min(epsilon(problem.noise) ** 0.5, 1e-5) if tol is None else tol) * problem.unit


def newton(
    problem: Problem,
    start: Array,
    *,
    max_steps: Array | int,
    tol: Array | float | None = None,
    valid: Array | bool = True,
) -> Solution:
    """Minimise `problem` from `start`. If `valid` is false, return at once with `INVALID_DATA`.

    The loop is not differentiable. Apply `stop_gradient` to its inputs, and `implicit` to its solution.
    """
    memoryless = problem._replace(expand=lambda point, _: (problem.expand(point), None))
    return newton_with_memory(memoryless, start, None, max_steps=max_steps, tol=tol, valid=valid)[0]


def newton_with_memory(
    problem: Problem,
    start: Array,
    memory: Any,
    *,
    max_steps: Array | int,
    tol: Array | float | None = None,
    valid: Array | bool = True,
) -> tuple[Solution, Any]:
    """Run `newton` on a problem whose `expand` maps (point, memory) to (expansion, memory).

    Each trial receives the memory of the last accepted point, such as a start for an inner fit.
    That memory is also returned.
    """
    eps = epsilon(start)
    tolerance = goal(problem, tol)

    def iterate(state: _State) -> _State:
        here, fraction, first = state.here, state.fraction, state.steps < 0
        if problem.tick is not None:
            problem.tick()
        trial, slope, curvature_change = examine(problem, here, fraction)
        steady = ~first & (xp.max(xp.abs(curvature_change)) <= eps ** (3 / 16))
        small = trial.decrement <= tolerance + trial.floor

        # Near the optimum, rounding hides the change in the value, but the slope still shows descent.
        downhill = slope <= 0
        if problem.nonconvex:
            downhill = downhill & (trial.value <= here.value + eps**0.5 * (xp.abs(here.value) + problem.unit))
        descends = (
            (trial.value < here.value - _ARMIJO * fraction * here.decrement)
            | downhill
            | (steady & (small | (slope <= here.decrement / 2)))
        )
        trusted, next_fraction = _limit_step(problem.trust_region, here, trial, fraction)
        accepted = trial.is_finite() & (
            first | (descends & trusted & xp.any(trial.point != here.point)) | (small & steady)
        )

        full_step = accepted & steady & (fraction == 1)
        shrinkage = trial.decrement / here.decrement
        slow = full_step & (shrinkage > 0.02) & (shrinkage < 1) & (trial.decrement > trial.floor)
        slow = slow & (problem.exact_hessian and problem.rows is None)
        flattening = accepted & ~first & (add_up(curvature_change) < -0.1) & problem.exact_hessian
        outcome = _Outcome(
            accepted, full_step & small & ~slow, flattening, accepted & (shrinkage < 0.5), slow
        )

        # Under `vmap`, XLA would repeat these tests for each part of the state that depends on them.
        outcome = xp.optimization_barrier(outcome)
        accepted = outcome.accepted
        here, steps = choose(accepted, trial, here), state.steps + accepted
        history, status = _termination(problem, here, steps, max_steps, state.history, outcome)
        fraction = xp.where(accepted, next_fraction, fraction * xp.where(history.refusals > 3, 0.1, 0.5))
        return _State(here, fraction.astype(start.dtype), steps, history, status)

    zero, count = xp.zeros((), start.dtype), xp.zeros((), xp.int32)
    state = _State(
        before_start(problem, start, memory),
        fraction=zero,
        steps=count - 1,
        history=_History(count, count, count, count, zero + 1),
        status=xp.where(valid, _RUNNING, as_status(Status.INVALID_DATA)),
    )
    if (expand_start := problem.expand_start) is not None and problem.trust_region is None:
        first, *_ = examine(
            problem._replace(expand=lambda at, carried: (expand_start(at), carried)), state.here, zero
        )
        known = first.is_finite() & (max_steps > 0)
        state = choose(known, state._replace(here=first, fraction=zero + 1, steps=count), state)
    end = xp.while_loop(lambda state: state.status == _RUNNING, iterate, state)
    # At convergence the curvature is steady, so the step already computed is safe. It squares the error.
    point = end.here.point + xp.where(end.status == Status.CONVERGED.value, end.here.step, 0)
    steps = xp.maximum(end.steps, 0)
    return Solution(
        point, end.status, steps, end.here.step, end.here.decrement, end.here.value
    ), end.here.memory


def full_steps(
    expand: Callable[[Array], Expansion], start: Array, near: Array, may_be_singular: Array
) -> tuple[Array, Array]:
    """Take a few full steps from a start that is probably close, which saves `newton`'s last evaluation.

    Also return whether the last step had a decrement below `near`. If it did not, use `newton` instead.
    """

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        point, _, count = state
        _, gradient, hessian = expand(point)
        inverse, pivots, singular = invert(hessian)
        move = -inverse @ gradient
        definite = xp.all(pivots > 0) & (may_be_singular | ~singular)
        return point + move, definite & (-gradient @ move <= near), count + 1

    return xp.while_loop(lambda s: ~s[1] & (s[2] < _MOST_FULL_STEPS), step, (start, xp.array(False), 0))[:2]


def _termination(
    problem: Problem,
    here: Iterate,
    steps: Array,
    max_steps: Array | int,
    before: _History,
    outcome: _Outcome,
) -> tuple[_History, Array]:
    """Update the history after a trial point, and return it with the status that it implies."""
    eps, (accepted, arrived, flattening, gaining, slow) = epsilon(here.point), outcome
    refusals = xp.where(accepted, 0, before.refusals + 1)
    stalled = accepted & ((here.singular & ~gaining) | (here.decrement <= here.floor))
    stalled_steps, slow_steps = before.stalled_steps + stalled, xp.where(slow, before.slow_steps + 1, 0)
    stuck = (
        (steps < 0)
        | (refusals > problem.patience)
        | (stalled_steps > _MOST_STALLED_STEPS)
        | (slow_steps >= _LONG_RUN)
    )
    status = xp.where(steps >= max_steps, as_status(Status.MAX_STEPS), _RUNNING)
    status = xp.where(stuck | arrived, as_status(Status.STALLED), status)
    status = xp.where(arrived & ~here.singular, as_status(Status.CONVERGED), status)

    fading = flattening & (here.decrement <= eps**0.75 * problem.unit + 100 * here.floor)
    fading_steps = xp.where(accepted & ~fading, 0, before.fading_steps + fading)
    recession_slope, diverges = before.recession_slope, fading | (flattening & here.singular)
    if (slope_along := problem.recession_slope) is not None:
        suspect = diverges | ((status > Status.CONVERGED.value) & (steps >= 0))
        # Far into a tail the gradient rounds to 0 and the step is uninformative, so test the direction from
        # the origin to the point instead.
        ill_conditioned = arrived & here.ill_conditioned
        needs_test = suspect | ill_conditioned | (flattening & (steps >= _FIRST_RECESSION_TEST))
        direction = xp.where(ill_conditioned, here.point, here.step)
        recession_slope = xp.fmin(
            recession_slope, only_if(needs_test, lambda: slope_along(direction), recession_slope)
        )
        diverges = (
            ((suspect | ill_conditioned) & (recession_slope <= eps**0.5))
            # Some rows far into a tail can drift back while others diverge, so the slope is never quite 0.
            | ((fading_steps >= _LONG_RUN) & (recession_slope <= 0.01))
            # After a step with a recession slope of 0, apparent convergence is an effect of rounding.
            | (arrived & (recession_slope <= 4 * eps))
        )
    status = xp.where(diverges, as_status(Status.NO_MLE), status)
    return _History(refusals, stalled_steps, slow_steps, fading_steps, recession_slope), status


def _limit_step(
    trust_region: TrustRegion | None, here: Iterate, trial: Iterate, fraction: Array
) -> tuple[Array, Array]:
    """Return whether the step to `trial` stayed in the trust region, and the fraction of the next to try.

    A step may exceed the safe length only while the rows' curvature changes slowly.
    """
    if trust_region is None or here.fisher is None or trial.fisher is None:
        return xp.array(True), xp.ones_like(fraction)
    if trust_region.measure is None:
        length, change, next_length = measure_steps(
            trust_region.moves, here.step, here.fisher, trial.step, trial.fisher
        )
    else:
        length, change, next_length = trust_region.measure(here, trial)
    taken = fraction * length
    trusted = (taken <= 1.01 * _SAFE_LENGTH) | (change <= 2)
    radius = xp.maximum(_SAFE_LENGTH, taken * xp.minimum(4, 0.7 / change))
    return trusted, xp.fmin(1, radius / next_length)
