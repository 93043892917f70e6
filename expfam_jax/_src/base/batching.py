"""Apply a function of one item to many: by broadcasting, in blocks, or only where needed.

Callers give the size of block that suits a CPU. On an accelerator a block grows until its largest array has
`hardware.ACCELERATOR_BLOCK` entries, since blocks run in sequence and a small one leaves the device idle.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from expfam_jax._src.base import hardware
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import equations
from expfam_jax._src.base.lanes import in_groups
from expfam_jax._src.base.meshes import pieces_of
from expfam_jax._src.base.threads import map_in_threads

_Tree = TypeVar("_Tree")

# The length of the block that is traced to measure a function. Few other sizes are multiples of a prime.
_TRIAL_ROWS = 101
# A block of models may be this much larger, since its largest array is usually far above its typical one.
_BLOCKS_FOR_MODELS = 4


def broadcast_map(function: Callable[..., Any], args: tuple, ranks: tuple, block: int | None = None) -> Any:
    """Map `function` over the leading axes of `args`, which broadcast against each other.

    `ranks` has the structure of `args`, and counts the trailing axes that belong to one item. With a
    `block`, the items are taken as in `map_blocks`.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(xp.asarray, args))
    batches = _leading_axes(args, ranks)
    batch = _broadcast(batches)

    def one(*items: Array) -> Any:
        call = functools.partial(function, *jax.tree.unflatten(structure, items))
        return in_groups(call, block) if block and xp.on_host else call()

    if block is not None and math.prod(batch) > block and not xp.on_host:
        return _map_flattened(one, leaves, batches, batch, block)
    padded = [(1,) * (len(batch) - len(leading)) + leading for leading in batches]
    for axis in reversed(range(len(batch))):
        axes = [0 if leading[axis] == batch[axis] else None for leading in padded]
        one = xp.vmap(one, in_axes=tuple(axes))
    mapped = [tuple(n for n, full in zip(leading, batch, strict=True) if n == full) for leading in padded]
    return one(
        *(
            a.reshape(m + a.shape[len(leading) :])
            for a, m, leading in zip(leaves, mapped, batches, strict=True)
        )
    )


def _leading_axes(args: Any, ranks: Any) -> list[tuple[int, ...]]:
    pairs = zip(jax.tree.leaves(args), jax.tree.leaves(ranks), strict=True)
    return [np.shape(leaf)[: np.ndim(leaf) - rank] for leaf, rank in pairs]


def _broadcast(batches: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*batches)
    except ValueError:
        shapes = " and ".join(str(shape) for shape in dict.fromkeys(batches) if shape)
        raise ValueError(f"The leading axes {shapes} do not broadcast. Give them equal lengths.") from None


def broadcast_shape(args: tuple, ranks: tuple) -> tuple[int, ...]:
    """Return the leading axes of what `broadcast_map` returns."""
    return _broadcast(_leading_axes(args, ranks))


def grouped_map(function: Callable[..., Any], args: tuple, ranks: tuple, groups: int, lanes: int) -> Any:
    """Like `broadcast_map`, but calls that differ only in the last argument share their work on the others.

    A CPU takes at most `groups` values of the other arguments at a time, and at most `lanes` calls.
    """
    *shared, items = args
    batch = broadcast_shape(args, ranks)
    shared_batch = _broadcast([(1,) * len(batch), *_leading_axes(shared, ranks[:-1])])
    order = sorted(range(len(batch)), key=lambda axis: shared_batch[axis] == 1)
    count = math.prod(full for full, n in zip(batch, shared_batch, strict=True) if n == 1)
    item = jnp.shape(items)[jnp.ndim(items) - ranks[-1] :]
    items = jnp.moveaxis(jnp.broadcast_to(items, batch + item), order, range(len(batch)))

    def group(*args: Any) -> Any:
        return map_blocks(jax.vmap(lambda one: function(*args[:-1], one)), args[-1], lanes)

    def restore(result: Array) -> Array:
        result = result.reshape(*(batch[axis] for axis in order), *result.shape[len(batch) + 1 :])
        return jnp.moveaxis(result, range(len(batch)), order)

    grouped = (*shared, items.reshape(*shared_batch, count, *item))
    block = max(1, min(groups, lanes // max(count, 1)))
    return jax.tree.map(restore, broadcast_map(group, grouped, (*ranks[:-1], ranks[-1] + 1), block))


def _map_flattened(
    function: Callable[..., Any], leaves: list[Array], batches: list[tuple], batch: tuple, block: int
) -> Any:
    def flatten(leaf: Array, leading: tuple) -> Array | None:
        item = leaf.shape[len(leading) :]
        return jnp.broadcast_to(leaf, batch + item).reshape(math.prod(batch), *item) if leading else None

    varying = [flatten(leaf, axes) for leaf, axes in zip(leaves, batches, strict=True)]
    return jax.tree.map(
        lambda a: a.reshape(batch + a.shape[1:]), _map_varying(function, leaves, varying, block)
    )


def _map_varying(
    function: Callable[..., Any], shared: list[Array], varying: list[Array | None], limit: int
) -> Any:
    """Map `function` in blocks over the `varying` arguments. Where one is None, the `shared` one is used."""

    def one(items: list[Array | None]) -> Any:
        return function(*(leaf if item is None else item for leaf, item in zip(shared, items, strict=True)))

    return map_blocks(jax.vmap(one), varying, limit)


def map_lanes(function: Callable[[_Tree], Any], tree: _Tree, axes: int, block: int | None = None) -> Any:
    """Map `function` over the first `axes` axes, which every leaf of `tree` has."""
    return broadcast_map(function, (tree,), (jax.tree.map(lambda leaf: np.ndim(leaf) - axes, tree),), block)


def map_in_turn(function: Callable[..., Any], *stacks: Any) -> Any:
    """Apply `function` to one item of each stack at a time, and stack its results."""
    return xp.scan(lambda _, items: (None, function(*items)), None, stacks)[1]


def _length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def even_blocks(length: int, limit: int) -> tuple[int, np.ndarray]:
    """Return a block size and the first row of each block. The last block overlaps, as padding would copy."""
    count = -(-length // limit)
    size = -(-length // count)
    return size, np.minimum(np.arange(count, dtype=np.int32) * size, length - size)


def _block(rows: _Tree, start: Array, size: int) -> _Tree:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)


def _slices(rows: _Tree, size: int) -> Iterator[_Tree]:
    for start in range(0, _length(rows), size):
        yield jax.tree.map(operator.itemgetter(slice(start, start + size)), rows)


def _entries_per_row(function: Callable[[_Tree], Any], rows: _Tree) -> int:
    """Return how many entries each row adds to the largest array that `function` makes, by tracing it."""

    def trial() -> None:
        function(jax.tree.map(lambda a: jnp.broadcast_to(a[:1], (_TRIAL_ROWS, *a.shape[1:])), rows))

    steps = equations(jax.make_jaxpr(trial)().jaxpr)
    sizes = (getattr(var.aval, "size", 0) for step in steps for var in step.outvars)
    return max(1, max((size for size in sizes if size % _TRIAL_ROWS == 0), default=0) // _TRIAL_ROWS)


def _for_device(function: Callable[[_Tree], Any], rows: _Tree, limit: int) -> int:
    """Return the rows in a block: `limit`, or on an accelerator as many more as fill it."""
    if not hardware.accelerated() or _length(rows) <= limit:
        return limit
    return max(limit, hardware.ACCELERATOR_BLOCK // _entries_per_row(function, rows))


def map_blocks(function: Callable[[_Tree], Any], rows: _Tree, limit: int) -> Any:
    """Return `function(rows)`, which has one result a row. A CPU takes at most `limit` rows at a time."""
    return _map_blocks(function, rows, _for_device(function, rows, limit))


def map_models(function: Callable[[_Tree], Any], models: _Tree, limit: int) -> Any:
    """Like `map_blocks`, for a function that takes blocks of rows within each model.

    Those may fill an accelerator already, so there it takes fewer than `limit` models if need be, never more.
    The host works on several blocks at once, in threads.
    """
    if hardware.accelerated() and min(limit, _length(models)) > 1:
        room = _BLOCKS_FOR_MODELS * hardware.ACCELERATOR_BLOCK
        limit = min(limit, max(1, room // _entries_per_row(function, models)))
    if xp.on_host and _length(models) > limit:
        return map_in_threads(function, _slices(models, limit), _concatenated)
    return _map_blocks(function, models, limit)


def _concatenated(blocks: Iterator[_Tree]) -> _Tree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


def _map_blocks(function: Callable[[_Tree], Any], rows: _Tree, limit: int) -> Any:
    length = _length(rows)
    if length <= limit * (pieces := pieces_of(length)):
        return function(rows)
    if xp.on_host:
        return _concatenated(map(function, _slices(rows, limit)))
    if pieces == 1:
        return _map_piece(function, rows, limit)
    results = _over_pieces(lambda piece: _map_piece(function, piece, limit), rows, pieces)
    return jax.tree.map(lambda a: a.reshape(length, *a.shape[2:]), results)


def map_blocks_with(
    function: Callable[[Array, Array], Array], matrix: Array, rows: Array, limit: int
) -> Array:
    """Like `map_blocks`, for `function(matrix, block)`.

    Each device gets a copy of the matrix, since XLA partitions a LAPACK call only along a batch of matrices.
    """
    if (pieces := pieces_of(len(rows))) == 1:
        return map_blocks(functools.partial(function, matrix), rows, limit)

    def over_piece(matrix: Array, piece: Array) -> Array:
        return _map_piece(functools.partial(function, matrix), piece, limit)

    results = jax.vmap(over_piece)(jnp.broadcast_to(matrix, (pieces, *matrix.shape)), in_pieces(rows, pieces))
    return results.reshape(len(rows), *results.shape[2:])


def in_pieces(rows: _Tree, pieces: int) -> _Tree:
    """Split the rows along a new leading axis, a piece for each device, so that no block spans two."""
    return jax.tree.map(lambda a: a.reshape(pieces, len(a) // pieces, *a.shape[1:]), rows)


def _over_pieces(function: Callable[[_Tree], Any], rows: _Tree, pieces: int) -> Any:
    """Map over the devices' pieces, each with a copy of the numbers that `function` closes over.

    Otherwise a gradient in one of those may be summed over the devices before it is summed over the rows.
    """
    split = in_pieces(rows, pieces)
    opened, shared = jax.closure_convert(function, jax.tree.map(operator.itemgetter(0), split))
    return jax.vmap(opened)(split, *(jnp.broadcast_to(a, (pieces, *a.shape)) for a in shared))


def _map_piece(function: Callable[[_Tree], Any], rows: _Tree, limit: int) -> Any:
    length = _length(rows)
    size, starts = even_blocks(length, limit)
    overlap = len(starts) * size - length

    def join(blocks: Array) -> Array:
        flat = blocks.reshape(len(starts) * size, *blocks.shape[2:])
        return jnp.concatenate([flat[:-size], blocks[-1, overlap:]]) if overlap else flat

    return jax.tree.map(join, lax.map(lambda start: function(_block(rows, start, size)), starts))


def vmapped_in_blocks(function: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """Return `function`, which a caller's `vmap` will run on at most `limit` lanes at a time."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def in_blocks(_: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        varying = [
            leaf if mapped else None for leaf, mapped in zip(leaves, jax.tree.leaves(batched), strict=True)
        ]
        results = _map_varying(
            lambda *items: function(*jax.tree.unflatten(structure, items)), leaves, varying, limit
        )
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def add_trees(*trees: _Tree) -> _Tree:
    """Add up pytrees of one structure."""
    return jax.tree.map(lambda *leaves: functools.reduce(xp.add, leaves), *trees)


def reduce_blocks(
    function: Callable[[_Tree, Array | None], Any],
    rows: _Tree,
    limit: int,
    combine: Callable[[Any, Any], Any] = add_trees,
) -> Any:
    """Combine `function(block, fresh)` over blocks of rows, which on a CPU have at most `limit` rows.

    The last block may overlap the one before, so `fresh` marks the rows that were in no earlier block. It is
    None if no blocks overlap. The host works on several blocks at once, in threads.
    """
    length, limit = _length(rows), _for_device(lambda block: function(block, None), rows, limit)
    if length <= limit * (pieces := pieces_of(length)):
        return function(rows, None)
    if xp.on_host:
        add = functools.partial(functools.reduce, combine)
        return map_in_threads(lambda block: function(block, None), _slices(rows, limit), add)
    if pieces == 1:
        return _reduce_piece(function, rows, limit, combine)
    parts = _over_pieces(lambda piece: _reduce_piece(function, piece, limit, combine), rows, pieces)
    if combine is add_trees:
        return jax.tree.map(lambda a: jnp.sum(a, axis=0), parts)
    first, rest = (jax.tree.map(operator.itemgetter(index), parts) for index in (0, slice(1, None)))
    return lax.scan(lambda total, part: (combine(total, part), None), first, rest)[0]


def _reduce_piece(
    function: Callable[[_Tree, Array | None], Any],
    rows: _Tree,
    limit: int,
    combine: Callable[[Any, Any], Any],
) -> Any:
    length = _length(rows)
    size, starts = even_blocks(length, limit)

    @jax.jit  # Traced once, for both the result's shape and the loop.
    def part(index: Array) -> Any:
        start = jnp.asarray(starts)[index]
        fresh = start + jnp.arange(size) >= index * size if length % size else None
        return function(_block(rows, start, size), fresh)

    def add(total: Any, index: Array) -> tuple[Any, None]:
        new = part(index)
        return choose(index == 0, new, combine(total, new)), None

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, np.int32(0)))
    return lax.scan(add, zero, jnp.arange(len(starts), dtype=jnp.int32))[0]


def choose(condition: Array, yes: _Tree, no: _Tree) -> _Tree:
    """Select between two pytrees on a scalar condition."""
    if isinstance(condition, bool | np.bool_) and xp.on_host:
        return yes if condition else no
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), yes, no)


def only_if(needed: Array, compute: Callable[[], _Tree], otherwise: _Tree) -> _Tree:
    """Return `compute()` if `needed`. Under `vmap` it is skipped when no lane needs it."""
    if xp.on_host:
        return xp.cond(needed, compute, lambda: otherwise)
    return lax.cond(xp.in_any_lane(needed), lambda: choose(needed, compute(), otherwise), lambda: otherwise)
