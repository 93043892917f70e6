"""Minimise a function of a fit, such as minus its evidence, over the logarithms of some parameters.

The outer optimiser estimates the Hessian by BFGS, so a step takes one fit and one gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.derivatives import with_jacobian
from expfam_jax._src.canonical.definition import Layout
from expfam_jax._src.solve.implicit import implicit_root, on_demand, stop_gradient_unless
from expfam_jax._src.solve.outer import MAX_STEPS, Chart, Trial, limit_step, optimise
from expfam_jax._src.solve.status import Status, as_status
from expfam_jax._src.special.matrices import factorise

_PATIENCE = 8
# The tolerance of the last run on a small problem, if it is `polished`.
_POLISHED = 1e-17
# Up to this many rows, the search runs from every start. Beyond it, it runs only from the best one.
_FEW_ROWS = 500


class Evaluation(NamedTuple):
    """The loss at some parameters, on the scale of −log p."""

    value: Array
    mode: Array
    """The fit's optimum, from which the next fit starts."""
    gradient: Callable[[], Any]
    """Computes the gradient in the parameters. It uses a formula, since the host has no autodiff."""


Loss = Callable[[Any, Any, Array | None], Evaluation]
"""(inputs, parameters, an earlier mode or None) → the loss. Its value is differentiable if given None."""


class Tuned(NamedTuple):
    parameters: Any
    status: Array
    steps: Array


def tune(
    loss: Loss,
    inputs: Any,
    starts: list[Any],
    mode: Array,
    rows: int,
    valid: Array,
    curvature: Any = None,
    screened: bool = False,
    polished: bool = True,
) -> Tuned:
    """Return the parameters that minimise the loss, differentiable in `inputs`.

    Args:
        loss: the function to minimise.
        inputs: its first argument.
        starts: parameters to start from, as pytrees of one structure. A parameter keeps the shape and the
            sign that it has in the first, and stays 0 if it is 0 there.
        mode: where the first inner fit starts.
        rows: the number of rows of data, which sets the tolerance.
        valid: whether the inputs are valid. If not, no step is taken.
        curvature: a guess at the loss's curvature in the logarithms: one number, or a pytree like a start.
            The default is √rows.
        screened: whether to search only from the start with the least loss.
        polished: whether to solve a small problem to full precision.
    """
    fixed, starts = xp.stop_gradient((inputs, starts))
    layout = Layout.of(starts[0])
    starts = [jax.tree.map(lambda a, b: xp.broadcast_to(a, b.shape), start, starts[0]) for start in starts]
    first, sizes = layout.ravel(starts[0]), xp.abs(xp.stack(list(map(layout.ravel, starts))))
    sizes = xp.where((sizes > 0) & xp.isfinite(sizes), sizes, xp.abs(first)[None])
    chart, places = Chart(xp.sign(first), xp.array(True)), xp.log(xp.where(first[None] == 0, 1, sizes))
    is_float32 = epsilon(first) > 1e-10
    tol = (1e-4 if is_float32 else 1e-9) * min(max(1, rows / 100) ** 2, 100 if is_float32 else 1e4)

    def charted(inputs: Any, chart: Chart, place: Array, mode: Array | None) -> Evaluation:
        return loss(inputs, layout.unravel(chart.parameters(place)), mode)

    def evaluate(needs_gradient: Array, place: Array, mode: Array) -> Trial:
        value, mode, gradient = charted(fixed, chart, place, mode)
        by_parameter = only_if(
            needs_gradient & xp.isfinite(value), lambda: layout.ravel(gradient()), 0 * place
        )
        by_place = xp.where(first == 0, 0, chart.slope(place) * by_parameter)
        return Trial.unknown(place, mode)._replace(value=value, gradient=by_place)

    def guess(gradient: Array) -> Array:
        """Guess a curvature that grows with the data, and moves the steepest logarithm by at most 1."""
        if curvature is not None and not isinstance(curvature, float):
            return xp.maximum(xp.abs(gradient), layout.ravel(curvature))
        steepness = xp.sqrt(xp.abs(gradient)) * xp.sqrt(xp.max(xp.abs(gradient)))
        return xp.maximum(steepness, curvature or rows**0.5)

    def run(state: tuple[Trial, Array, Array], plan: tuple[Array, Array, Array]) -> tuple[tuple, None]:
        """Search from a start for at most `limit` steps, or if `resume`, from the best place so far."""
        (best, status, steps), (place, limit, resume) = state, plan
        # A start that was only screened has no gradient yet.
        start = choose(
            resume & (not screened), best, Trial.unknown(xp.where(resume, best.place, place), best.point)
        )
        # Where it is cheap, the best place is refined until finite differences of the result are accurate.
        goal = xp.where(resume & polished, _POLISHED, tol).astype(first.dtype)
        at = functools.partial(evaluate, limit > 0)
        solution, end = optimise(
            at, start, patience=_PATIENCE, max_steps=limit, tol=goal, valid=valid, guess=guess
        )
        # Of equal optima the first is kept, since the first start is the user's.
        better = resume | (end.value < best.value - 100 * tol)
        return (*choose(better, (end, solution.status), (best, status)), steps + solution.steps), None

    count, polished = len(places), polished and rows <= _FEW_ROWS and not is_float32
    screened = count > 1 and (screened or rows > _FEW_ROWS)
    # There is a run for each start, and one more if the best of them is to be resumed.
    last = xp.arange(count + (screened or polished)) == count
    plans = xp.vstack([places, places])[: len(last)], xp.where(screened & ~last, 0, MAX_STEPS), last
    initial = Trial.unknown(places[0], mode), as_status(Status.STALLED), xp.int32(0)
    (best, status, steps), _ = xp.scan(run, initial, plans)

    # If rounding in the loss stops the search, it has still converged if little is left to gain.
    converged = limit_step(best.gradient, best.hessian)[1] <= (0.2 if is_float32 else 1e-2)
    failure = xp.where(status == Status.MAX_STEPS.value, status, as_status(Status.STALLED))
    place = on_demand(
        functools.partial(_optimum, charted), inputs, (chart, best.place, converged), best.place
    )
    status = xp.where(converged, as_status(Status.CONVERGED), failure)
    return Tuned(layout.unravel(chart.parameters(place)), status, steps)


def _optimum(loss: Callable, inputs: Any, fixed: tuple[Chart, Array, Array]) -> Array:
    """Return the optimum with implicit derivatives. They need the true Hessian, not the BFGS estimate."""
    chart, place, converged = fixed

    @jax.jit  # The loss is traced once, and the Hessian is kept out of what is differentiated.
    @jax.grad
    def gradient(moved: Array, inputs: Any) -> Array:
        # A tiny ridge keeps the Hessian nonsingular in parameters that the loss does not determine.
        ridge = epsilon(place) ** 0.6 * 16 * xp.sum((moved - place) ** 2)
        return loss(inputs, chart, moved, None).value + ridge

    inputs = stop_gradient_unless(converged, inputs)
    _, hessian = with_jacobian(lambda moved: gradient(moved, xp.stop_gradient(inputs)))(place)
    inverse, _ = factorise(xp.where(converged, hessian, xp.eye(len(place), dtype=place.dtype)))
    return implicit_root(lambda moved: gradient(moved, inputs), lambda b: inverse @ b, place, converged)
