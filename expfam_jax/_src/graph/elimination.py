"""Sum the variables out along a junction tree. Marginals are the gradient of that sum.

Every array has lanes last: θ is (entries, lanes or 1), and `unary`, which holds the evidence or any other
score of single states, is (variables, states, lanes).
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.graph.structure import strides
from expfam_jax._src.graph.tree import Loop, Tree
from expfam_jax._src.special.totals import fold_log_total, fold_max, peak, shares

Reduce = Callable[[Array], Array]

_BLOCK_ENTRIES, _WIDEST_BLOCK = 2**21, 128


class _Sweep(NamedTuple):
    """The total over all assignments, and each cluster's table: (states, separator's states, lanes)."""

    total: Array
    looped: Array | None
    large: list[Array]


def block_lanes(tree: Tree) -> int:
    """Return how many lanes to take at a time. A power of two vectorises best."""
    return min(
        1 << (block_size(_BLOCK_ENTRIES) // tree.entries // 2).bit_length(), block_size(_WIDEST_BLOCK, 2**12)
    )


def clamp(evidence: Array, states: int, dtype: Any) -> Array:
    """Return the `unary` for evidence of shape (variables, lanes). Only −1 allows every state."""
    seen, state = evidence[:, None], jnp.arange(states)[None, :, None]
    return jnp.where((seen == state) | (seen == -1), 0, -jnp.inf).astype(dtype)


@jax.jit
def log_partition(tree: Tree, theta: Array, unary: Array) -> Array:
    """Return A for each lane."""
    return _sweep(tree, theta, unary, fold_log_total).total


def marginals(tree: Tree, theta: Array, unary: Array) -> tuple[Array, Array]:
    """Return A, and its gradient in `unary`, which is NaN unless A is finite."""
    total, back = jax.vjp(functools.partial(log_partition, tree, theta), unary)
    return total, jnp.where(
        jnp.isfinite(total)[None, None], shares(back(jnp.ones_like(total))[0], 1), jnp.nan
    )


@jax.jit
def mode(tree: Tree, theta: Array, unary: Array) -> tuple[Array, Array]:
    """Return the best score and its assignment, (variables, lanes), which is −1 if there is none."""
    sweep = _sweep(tree, *lax.stop_gradient((theta, unary)), fold_max)
    return sweep.total, _trace_back(tree, sweep, lambda scores, _: jnp.argmax(scores, axis=0))


@jax.jit
def sample(tree: Tree, theta: Array, unary: Array, key: Array) -> tuple[Array, Array]:
    """Return A, and a random assignment for each lane."""

    def choose(scores: Array, variable: Array | int) -> Array:
        return jax.random.categorical(jax.random.fold_in(key, variable), scores, axis=0, mode="high")

    sweep = _sweep(tree, *lax.stop_gradient((theta, unary)), fold_log_total)
    return sweep.total, _trace_back(tree, sweep, choose)


def _sweep(tree: Tree, theta: Array, unary: Array, reduce: Reduce) -> _Sweep:
    unary = jnp.where(tree.padding[..., None], -jnp.inf, unary)
    total, looped, sent = jnp.sum(theta[tree.constants], axis=0), None, unary[0, :0]
    if tree.loop is not None:
        looped, sent, taken = _run_loop(tree.loop, tree.depth, theta, unary, reduce)
        total = total + jnp.sum(taken, axis=0)

    tables = _draw(theta, tree.table_pool, [shape for cluster in tree.large for shape in cluster.tables])
    below = _draw(sent, tree.message_pool, [shape for cluster in tree.large for shape in cluster.looped])
    owns = (
        jnp.unstack(unary[np.array([cluster.scope[0] for cluster in tree.large], int)]) if tree.large else ()
    )
    large: list[Array] = []
    messages: list[Array] = []
    for cluster, own in zip(tree.large, owns, strict=True):
        states = cluster.shape[0]
        operands = [
            own[:states].reshape(states, *(1,) * (len(cluster.shape) - 1), -1),
            *itertools.islice(tables, len(cluster.tables)),
            *itertools.islice(below, len(cluster.looped)),
            *(messages[child].reshape(*shape, -1) for child, shape in cluster.children),
        ]
        # With the small ones first, their derivatives are sums over small tables.
        table = functools.reduce(jnp.add, sorted(operands, key=lambda operand: operand.size))
        large.append(table.reshape(states, -1, table.shape[-1]))
        message, taken = _send(large[-1], reduce, root=len(cluster.scope) == 1)
        messages.append(message)
        total = total + taken
    return _Sweep(total, looped, large)


def _send(table: Array, reduce: Reduce, root: Array | bool) -> tuple[Array, Array]:
    """Return a cluster's message at unit size, and what was taken out of it: from a root, all of it."""
    message = reduce(table)
    scale = peak(message, 0)
    return message - scale, jnp.where(root, message[0], scale[0])


def _scatter(source: Array, pairs: Array, size: int) -> Array:
    return jnp.zeros((size, source.shape[1]), source.dtype).at[pairs[1]].add(source[pairs[0]])


def _draw(source: Array, pairs: Array, shapes: list[tuple[int, ...]]) -> Iterator[Array]:
    """Fill a pool from `source`, and yield its operands."""
    sizes = list(map(math.prod, shapes))
    for part, shape in zip(lax.split(_scatter(source, pairs, sum(sizes)), sizes), shapes, strict=True):
        yield part.reshape(*shape, -1)


def _run_loop(loop: Loop, depth: int, theta: Array, unary: Array, reduce: Reduce) -> tuple[Array, ...]:
    """Return the small clusters' tables, their messages end to end, and what was taken out of those."""
    (_, states, columns), lanes = loop.padding.shape, unary.shape[-1]
    own = _scatter(theta, loop.sources, loop.padding.size).reshape(*loop.padding.shape, -1)

    def step(stack: Array, cluster: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array, Array]]:
        own, padding, unary, (slot, target), (leaf, first), spread, root = cluster
        table = own + unary[:, None] + jnp.where(leaf, 0, stack[slot]).reshape(states, columns, lanes)
        message, taken = _send(table := jnp.where(padding[..., None], -jnp.inf, table), reduce, root)
        stack = stack.at[target].set(jnp.where(first, 0, stack[target]) + message[spread])
        return stack, (table, message, taken)

    roots = jnp.all(loop.strides == 0, axis=1)
    clusters = own, loop.padding, unary[loop.variables, :states], loop.slots, loop.fresh, loop.spread, roots
    tables, messages, taken = lax.scan(
        step, jnp.zeros((depth, states * columns, lanes), own.dtype), clusters
    )[1]
    return tables, messages.reshape(-1, lanes), taken


def _trace_back(tree: Tree, sweep: _Sweep, choose: Callable[[Array, Any], Array]) -> Array:
    """Choose each variable's state given those of its separator, from the roots down."""

    def step(x: Array, cluster: tuple[Any, ...]) -> tuple[Array, None]:
        table, variable, separator, moves = cluster
        column = jnp.sum(x[separator] * moves[:, None], axis=0)
        scores = jnp.take_along_axis(table, column[None, None], axis=1)[:, 0]
        return x.at[variable].set(choose(scores, variable).astype(x.dtype)), None

    x = jnp.zeros((len(tree.padding), len(sweep.total)), jnp.int32)
    for table, (scope, shape, *_) in zip(sweep.large[::-1], tree.large[::-1], strict=True):
        x, _ = step(x, (table, scope[0], np.array(scope[1:], int), np.array(strides(shape[1:]), np.int32)))
    if (loop := tree.loop) is not None:
        x, _ = lax.scan(step, x, (sweep.looped, loop.variables, loop.separators, loop.strides), reverse=True)
    return jnp.where(jnp.isfinite(sweep.total)[None], x, -1)
