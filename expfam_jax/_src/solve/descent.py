"""Methods that use gradients alone: L-BFGS, stochastic gradients and Optax's optimisers.

They run until the gradient is as small as the Newton loop would ask. That loop then gives the verdict,
since a small gradient alone cannot tell an optimum from a ray to infinity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import choose
from expfam_jax._src.solve.proximal import stop_at_zero, subgradient

_PAIRS = 10
_MOST_REFUSALS = 40
_BATCHES = 16
_LARGEST_BATCH = 256


class Slopes(NamedTuple):
    """A sum over rows, as these methods see it."""

    evaluate: Callable[[Array], tuple[Array, Array]]
    """point → the value and the gradient."""
    sample: Callable[[Array, Array], Array]
    """(point, some rows) → an unbiased estimate of the gradient."""
    rows: int
    diagonal: Array
    """The Hessian's diagonal at the start."""
    l1: Array | None


class _Place(NamedTuple):
    point: Array
    value: Array
    gradient: Array
    slope: Array
    """The gradient with the l1 penalty's part."""


class _Method(NamedTuple):
    memory: Any
    propose: Callable[[_Place, Any, Array], tuple[Array, Any]]
    """(here, memory, the share of a full step to take) → a trial point, and the memory if it is accepted."""
    learn: Callable[[Any, _Place, _Place], Any] = lambda memory, *_: memory
    monotone: bool = True
    recovery: float = jnp.inf
    """The factor by which the share grows back to 1 after an accepted step."""


class _State(NamedTuple):
    here: _Place
    memory: Any
    fraction: Array
    steps: Array
    refusals: Array


def descend(
    slopes: Slopes, solver: Any, start: Array, *, max_steps: Array, goal: Array, valid: Array, tick: Any
) -> tuple[Array, Array, Array]:
    """Return the last point, the number of steps, and whether they ran out with a decrement above `goal`."""
    eps, l1 = epsilon(start), slopes.l1
    build = {"lbfgs": _lbfgs, "sgd": _stochastic}.get(solver) if isinstance(solver, str) else None
    method = _optax(slopes, start, solver) if build is None else build(slopes, start)

    def visit(point: Array) -> _Place:
        value, gradient = slopes.evaluate(point)
        value += 0 if l1 is None else l1 @ jnp.abs(point)
        return _Place(point, value, gradient, subgradient(point, gradient, l1))

    def decrement(place: _Place) -> Array:
        return jnp.sum(place.slope**2 / slopes.diagonal)

    def turn(state: _State) -> _State:
        if tick is not None:
            tick()
        here = state.here
        point, memory = method.propose(here, state.memory, state.fraction)
        trial = visit(point)
        accepted = jnp.isfinite(trial.value + decrement(trial))
        if method.monotone:
            move, rise = point - here.point, trial.value - here.value
            # Where the values are lost in rounding, the mean of the two slopes measures the fall.
            level = (rise <= eps**0.75 * jnp.abs(here.value)) & ((here.slope + trial.slope) @ move < 0)
            accepted &= (rise < 1e-4 * jnp.minimum(here.slope @ move, 0)) | level
        here, memory = choose(accepted, (trial, method.learn(memory, here, trial)), (here, state.memory))
        shrink = jnp.where(state.refusals > 3, 0.1, 0.5).astype(start.dtype)
        fraction = jnp.minimum(1, state.fraction * jnp.where(accepted, method.recovery, shrink))
        return _State(
            here, memory, fraction, state.steps + accepted, jnp.where(accepted, 0, state.refusals + 1)
        )

    def unfinished(state: _State) -> Array:
        return valid & (decrement(state.here) > goal) & (state.refusals <= _MOST_REFUSALS)

    first = _State(visit(start), method.memory, jnp.ones((), start.dtype), jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(lambda state: unfinished(state) & (state.steps < max_steps), turn, first)
    return end.here.point, end.steps, unfinished(end)


def _lbfgs(slopes: Slopes, start: Array) -> _Method:
    """L-BFGS from the diagonal. Under an l1 penalty it works on the entries that can move."""
    l1, eps = slopes.l1, epsilon(start)

    def propose(here: _Place, pairs: tuple[Array, Array], fraction: Array) -> tuple[Array, Any]:
        moves, changes = pairs
        if l1 is not None:
            moves, changes = (jnp.where((here.point != 0) | (here.slope != 0), 1, 0)[None] * p for p in pairs)
        bends, sizes = jnp.sum(moves * changes, axis=1), changes**2 @ (1 / slopes.diagonal)
        sound = bends > eps**0.5 * jnp.sqrt(sizes * (moves**2 @ slopes.diagonal))
        history = moves, changes, jnp.where(sound, 1 / bends, 0)

        def back(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
            share = pair[2] * (pair[0] @ vector)
            return vector - share * pair[1], share

        def forth(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            return vector + (pair[3] - pair[2] * (pair[1] @ vector)) * pair[0], None

        vector, shares = lax.scan(back, -here.slope, history, reverse=True)
        vector *= jnp.where(sound[-1], bends[-1] / sizes[-1], 1) / slopes.diagonal
        direction, _ = lax.scan(forth, vector, (*history, shares))
        return stop_at_zero(here.point + fraction * direction, here.point, here.slope, l1), pairs

    def learn(pairs: tuple[Array, Array], old: _Place, new: _Place) -> tuple[Array, ...]:
        latest = new.point - old.point, new.gradient - old.gradient
        return tuple(jnp.vstack([kept[1:], pair]) for kept, pair in zip(pairs, latest, strict=True))

    empty = jnp.zeros((_PAIRS, len(start)), start.dtype)
    return _Method((empty, empty), propose, learn)


def _stochastic(slopes: Slopes, _: Array) -> _Method:
    """One step is a pass of minibatches. Each is corrected by its error at the pass's start (SVRG).

    The noise then vanishes at the optimum, so the rate need not.
    """
    size = min(max(slopes.rows // _BATCHES, 1), _LARGEST_BATCH)

    def propose(here: _Place, passes: Array, fraction: Array) -> tuple[Array, Array]:
        rate = fraction / slopes.diagonal

        def update(point: Array, key: Array) -> tuple[Array, None]:
            rows = jax.random.randint(key, (size,), 0, slopes.rows)
            now, then = jax.vmap(slopes.sample, (0, None))(jnp.stack([point, here.point]), rows)
            point -= rate * (now - then + here.gradient)
            if slopes.l1 is not None:
                point = jnp.sign(point) * jnp.maximum(jnp.abs(point) - rate * slopes.l1, 0)
            return point, None

        keys = jax.random.split(jax.random.key(passes), max(slopes.rows // size, _BATCHES))
        return lax.scan(update, here.point, keys)[0], passes + 1

    return _Method(jnp.int32(0), propose, recovery=1.2)


def _optax(slopes: Slopes, start: Array, optimiser: Any) -> _Method:
    """Full gradients of the mean loss, in coordinates of unit curvature, so usual rates suit any data."""
    import optax

    optimiser, unit = optax.with_extra_args_support(optimiser), jnp.sqrt(slopes.rows / slopes.diagonal)

    def mean_loss(scaled: Array) -> Array:
        point = scaled * unit
        return (
            slopes.evaluate(point)[0] + (0 if slopes.l1 is None else slopes.l1 @ jnp.abs(point))
        ) / slopes.rows

    def propose(here: _Place, state: Any, fraction: Array) -> tuple[Array, Any]:
        gradient, value = here.slope * unit / slopes.rows, here.value / slopes.rows
        move, new = optimiser.update(
            gradient, state, here.point / unit, value=value, grad=gradient, value_fn=mean_loss
        )
        new = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new, state)
        moved = here.point + fraction * unit * move.astype(start.dtype)
        return stop_at_zero(moved, here.point, here.slope, slopes.l1), new

    return _Method(optimiser.init(start / unit), propose, monotone=False)
