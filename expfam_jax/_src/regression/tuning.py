"""Minimise a function of a fit, such as minus its evidence, over the logarithms of parameters' sizes.

The Newton loop runs with BFGS's estimate of the Hessian, which needs one gradient through the fit a step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.derivatives import Expansion, expand
from expfam_jax._src.solve.implicit import implicit, on_demand, stop_gradient_unless
from expfam_jax._src.solve.newton import newton_with_memory
from expfam_jax._src.solve.status import Status, as_status
from expfam_jax._src.solve.steps import Problem
from expfam_jax._src.special.matrices import factorise

Loss = Callable[[Any, Any, Array | None], tuple[Array, Array]]
"""(inputs, parameters, an earlier mode or None) → the loss, on the scale of −log p, and the fit's mode."""

MAX_STEPS = 200
_LONGEST_STEP = 2.0
_PATIENCE = 8
_POLISHED = 1e-17
# Up to this many rows every start is followed to its end. Beyond it, only the best is.
_FEW_ROWS = 500


class Tuned(NamedTuple):
    parameters: Any
    status: Array
    steps: Array


class _Memory(NamedTuple):
    point: Array
    value: Array
    gradient: Array
    estimate: Array
    """BFGS's Hessian."""
    reported: Array
    """That Hessian, stiffened to keep the step short."""
    decrement: Array
    mode: Array


def tune(
    loss: Loss,
    inputs: Any,
    starts: Any,
    mode: Array,
    rows: int,
    valid: Array,
    stiffness: float | None = None,
    screened: bool = False,
) -> Tuned:
    """Return the best parameters, differentiable in `inputs`. `starts` has a leading axis of candidates.

    A parameter keeps the sign that it has in the first, and stays 0 if it is 0 there. `stiffness` is a guess
    at the loss's curvature, by default √rows. If `screened`, only the best start is followed.
    """
    fixed, starts = lax.stop_gradient((inputs, starts))
    first, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], starts))
    sizes = jnp.abs(jax.vmap(lambda start: ravel_pytree(start)[0])(starts))
    sizes = jnp.where((sizes > 0) & jnp.isfinite(sizes), sizes, jnp.abs(first)[None])
    signs, points = jnp.sign(first), jnp.log(jnp.where(first[None] == 0, 1, sizes))
    single = epsilon(first) > 1e-10
    tol = (1e-4 if single else 1e-9) * min(max(1, rows / 100) ** 2, 100 if single else 1e4)

    def of_logs(inputs: Any, signs: Array, point: Array, mode: Array | None) -> tuple[Array, Array]:
        return loss(inputs, unravel(signs * jnp.exp(point)), mode)

    def visit(tol: Array, point: Array, last: _Memory) -> tuple[Expansion, _Memory]:
        (value, mode), gradient = only_if(
            jnp.any(point != last.point) | (last.value == jnp.inf),
            lambda: jax.value_and_grad(of_logs, 2, has_aux=True)(fixed, signs, point, last.mode),
            ((last.value, last.mode), last.gradient),
        )
        gradient = jnp.where(signs == 0, 0, gradient)
        # The first guess at the Hessian grows with the data, and moves the steepest logarithm by at most 1.
        steepness = jnp.sqrt(jnp.abs(gradient)) * jnp.sqrt(jnp.max(jnp.abs(gradient)))
        guess = jnp.diag(jnp.maximum(steepness, stiffness or rows**0.5))
        last = last._replace(estimate=jnp.where(last.value == jnp.inf, guess, last.estimate))
        here = _learn(last, point, value, gradient, mode)
        # An estimate never settles as a true Hessian does, so the loop is told when there is no more to gain.
        done = (here.decrement <= tol) & (value <= last.value + tol + 64 * epsilon(value) * jnp.abs(value))
        here = here._replace(reported=jnp.where(done, last.reported, here.reported))
        return Expansion(value, jnp.where(done, 0, here.gradient), here.reported), here

    identity, highest = jnp.eye(len(first), dtype=first.dtype), jnp.array(jnp.inf, first.dtype)
    blank = _Memory(points[0], highest, jnp.zeros_like(first), identity, identity, highest, mode)

    def run(state: tuple[_Memory, Array, Array], plan: tuple[Array, Array, Array]) -> tuple[tuple, None]:
        (best, status, steps), (point, limit, resume) = state, plan
        # Where it is cheap, the winner gets the digits that a finite difference of the result needs.
        goal = jnp.where(resume & polished, _POLISHED, tol).astype(first.dtype)
        still = jnp.zeros_like(first)
        problem = Problem(
            functools.partial(visit, goal), still, exact_hessian=False, nonconvex=True, patience=_PATIENCE
        )
        memory = choose(resume, best, blank._replace(point=point, mode=best.mode))
        solution, end = newton_with_memory(
            problem, memory.point, memory, max_steps=limit, tol=goal, valid=valid
        )
        # Of equal optima the first is kept, which is the one nearest the user's kernel.
        better = resume | (end.value < best.value - 100 * tol)
        return (*choose(better, (end, solution.status), (best, status)), steps + solution.steps), None

    count, polished = len(points), rows <= _FEW_ROWS and not single
    screened = count > 1 and (screened or rows > _FEW_ROWS)
    last = jnp.arange(count + (screened or polished)) == count
    plans = jnp.vstack([points, points])[: len(last)], jnp.where(screened & ~last, 0, MAX_STEPS), last
    (best, status, steps), _ = lax.scan(run, (blank, as_status(Status.STALLED), jnp.int32(0)), plans)

    # Where rounding in the loss stops the search, what is left to gain may still be of no account.
    arrived = best.decrement <= (0.2 if single else 1e-2)
    failure = jnp.where(status == Status.MAX_STEPS.value, status, as_status(Status.STALLED))
    point = on_demand(functools.partial(_optimum, of_logs), inputs, (signs, best.point, arrived), best.point)
    status = jnp.where(arrived, as_status(Status.CONVERGED), failure)
    return Tuned(unravel(signs * jnp.exp(point)), status, steps)


def _learn(last: _Memory, point: Array, value: Array, gradient: Array, mode: Array) -> _Memory:
    """Update the Hessian by BFGS, with Powell's damping to keep it positive definite."""
    move, change = point - last.point, gradient - last.gradient
    expected = last.estimate @ move
    curvature, seen = move @ expected, move @ change
    share = jnp.where(seen < 0.2 * curvature, 0.8 * curvature / (curvature - seen), 1)
    change = share * change + (1 - share) * expected
    estimate = (
        last.estimate
        + jnp.outer(change, change) / (move @ change)
        - jnp.outer(expected, expected) / curvature
    )
    pivots = factorise(estimate)[1]
    sound = (curvature > 0) & jnp.all(pivots > 100 * epsilon(point) * jnp.abs(jnp.diag(estimate)))
    estimate = jnp.where(sound, estimate, last.estimate)
    step = factorise(estimate)[0] @ gradient
    excess = jnp.maximum(1, jnp.max(jnp.abs(step)) / _LONGEST_STEP)
    return _Memory(point, value, gradient, estimate, excess * estimate, gradient @ step / excess, mode)


def _optimum(loss: Callable, inputs: Any, fixed: tuple[Array, Array, Array]) -> Array:
    """Return the point that was found, with derivatives. They need the true Hessian."""
    signs, point, converged = fixed

    # A faint ridge holds the parameters that the loss does not decide.
    def held(moved: Array) -> Array:
        ridge = epsilon(point) ** 0.6 * 16 * jnp.sum((moved - point) ** 2)
        return loss(stop_gradient_unless(converged, inputs), signs, moved, None)[0] + ridge

    return implicit(jax.jit(functools.partial(expand, held)), point, converged)
