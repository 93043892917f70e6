"""Differentiate through the fixed point of an iteration, such as EM's or belief propagation's."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import bicgstab

from expfam_jax._src.base.arrays import epsilon

_Tree = TypeVar("_Tree")

_KRYLOV_STEPS, _PLAIN_STEPS = 200, 100_000


def implicit_fixed_point(step: Callable[[_Tree], _Tree], point: _Tree, free: Any) -> _Tree:
    """Return `point`, with the derivatives that step(point) = point gives it in what `step` closes over.

    `free` is shaped like `point`, and marks the entries that have derivatives.
    """
    (flat, restore), (mask, _) = ravel_pytree(lax.stop_gradient(point)), ravel_pytree(free)
    origin = jnp.where(mask, flat, 0)

    @jax.jit  # Traced once for all its uses.
    def condition(candidate: Array) -> Array:
        image, _ = ravel_pytree(step(restore(jnp.where(mask, candidate, flat))))
        return candidate - jnp.where(mask, image, 0)

    def solve(times: Callable[[Array], Array], target: Array) -> Array:
        return lax.custom_linear_solve(times, target, _divide, _divide)

    return restore(jnp.where(mask, lax.custom_root(condition, origin, lambda _, known: known, solve), flat))


def _divide(times: Callable[[Array], Array], target: Array) -> Array:
    """Solve with I − J, or give NaN. BiCGSTAB is quick; the iteration itself is sure, as J contracts."""
    size, accuracy = jnp.max(jnp.abs(target), initial=0), epsilon(target) ** 0.7
    target = target / jnp.where(size > 0, size, 1)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        solution, error, steps = state
        return (error > accuracy * (1 + jnp.max(jnp.abs(solution), initial=0))) & (steps < _PLAIN_STEPS)

    def turn(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution, _, steps = state
        residual = target - times(solution)
        error = jnp.max(jnp.abs(residual), initial=0)
        worse = (steps == 0) & ~(error <= 1)
        return jnp.where(worse, target, solution + residual), jnp.where(worse, jnp.inf, error), steps + 1

    guess, _ = bicgstab(times, target, tol=accuracy / 10, maxiter=_KRYLOV_STEPS)
    first = jnp.where(jnp.all(jnp.isfinite(guess)), guess, target), jnp.full_like(size, jnp.inf), jnp.int32(0)
    solution, error, steps = lax.while_loop(unfinished, turn, first)
    return jnp.where(size == 0, 0, jnp.where((steps < _PLAIN_STEPS) & (error >= 0), size * solution, jnp.nan))
