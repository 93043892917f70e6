"""`vmap` for NumPy: arrays with hidden batch axes, so that code written for one item runs on many.

A lane is one item of a batch. Unlike JAX's `vmap`, this one has real control flow: a branch runs on the lanes
that take it, and a loop drops each lane as it finishes.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Scope:
    """The lanes that are being computed. They are those of `parent`, with one more axis or some left out."""

    def __init__(self, parent: Any, shape: tuple[int, ...], index: tuple | slice | None = None) -> None:
        self.parent, self.shape, self.rank, self.index = parent, shape, len(shape), index
        self._inherited: dict[int, tuple[Lanes, np.ndarray]] = {}

    def data(self, value: Any) -> np.ndarray:
        """Return `value` with this scope's axes in front. Where it does not vary, they have length 1."""
        if not isinstance(value, Lanes):
            return np.asarray(value)[(None,) * self.rank + (...,)]
        if value.scope is self:
            return value.data
        if id(value) not in self._inherited:
            self._inherited[id(value)] = value, self._inherit(self.parent.data(value))
        return self._inherited[id(value)][1]

    def _inherit(self, data: np.ndarray) -> np.ndarray:
        if self.index is None:
            return data[(slice(None),) * self.parent.rank + (None,)]
        if isinstance(self.index, slice):
            return data if len(data) == 1 else data[self.index]
        return data[
            tuple(places if n > 1 else [0] for places, n in zip(self.index, data.shape, strict=False))
        ]

    def wrap(self, data: np.ndarray) -> Any:
        """Undo `data`. A value that is the same in every lane becomes a plain array."""
        return data[(0,) * self.rank] if math.prod(data.shape[: self.rank]) == 1 else Lanes(data, self)

    def where(self, index: tuple[np.ndarray, ...]) -> "Scope":
        """Return the scope of the lanes at these indices."""
        return Scope(self, index[0].shape, index)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before, active.scope = active.scope, self
        try:
            yield
        finally:
            active.scope = before


class _Active(threading.local):
    scope = Scope(None, ())


active = _Active()


class Lanes(NDArrayOperatorsMixin):
    """An array that differs between lanes. Its `shape` is the shape in one lane."""

    __slots__ = ("data", "ndim", "scope", "shape")

    def __init__(self, data: np.ndarray, scope: Scope) -> None:
        self.data, self.scope, self.shape = data, scope, data.shape[scope.rank :]
        self.ndim = data.ndim - scope.rank

    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.data.dtype)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: Lanes(self.data.mT, self.scope))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("This value differs between lanes. Branch on it with xp.cond.")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("This value differs between lanes. Index by it with xp.take.")

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if Lanes in (kinds := set(map(type, parts))):
            return take(self, index)
        if len(parts) > 1 and np.ndarray in kinds:
            return _rearranged(lambda array: array[index], self)
        return Lanes(self.data[(slice(None),) * self.scope.rank + parts], self.scope)

    def astype(self, dtype: Any) -> "Lanes":
        return Lanes(self.data.astype(dtype, copy=False), self.scope)

    def reshape(self, *shape: Any) -> "Lanes":
        shape = tuple(shape[0]) if len(shape) == 1 and np.ndim(shape[0]) else shape
        shape = shape if self.data.size else _stand_in(self).reshape(shape).shape
        return Lanes(self.data.reshape(self.data.shape[: self.scope.rank] + shape), self.scope)

    def ravel(self) -> "Lanes":
        return self.reshape(self.size)

    def transpose(self, *axes: int) -> "Lanes":
        rank, order = self.scope.rank, axes or range(self.ndim)[::-1]
        return Lanes(self.data.transpose(*range(rank), *(rank + axis for axis in order)), self.scope)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "reduce":
            return _reduce(ufunc, *args, **kwargs)
        if method == "accumulate":
            return _along(ufunc.accumulate, *args, **kwargs)
        if ufunc is np.bitwise_and and (args[0] is np.True_ or args[1] is np.True_) and self.dtype == bool:
            return self  # NumPy is slow to combine flags with a scalar.
        return _matmul(*args) if ufunc is np.matmul else _elementwise(ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: tuple, kwargs: dict) -> Any:
        return _RULES[function](function, *args, **kwargs)


def _elementwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply `function` to the underlying arrays, with axes inserted so that they broadcast as in one lane."""
    scope, ndim, aligned = active.scope, max([getattr(arg, "ndim", 0) for arg in args]), []
    for arg in args:
        if isinstance(arg, Lanes):
            data, lacking = scope.data(arg), ndim - arg.ndim
            arg = data[(slice(None),) * scope.rank + (None,) * lacking] if lacking else data
        aligned.append(arg)
    return scope.wrap(function(*aligned, **kwargs))


def _axes(array: Lanes, axis: Any) -> tuple[int, ...]:
    axes = range(array.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return tuple(active.scope.rank + one % array.ndim for one in axes)


def _reduce(ufunc: Any, array: Lanes, axis: Any = 0, keepdims: bool = False, **kwargs: Any) -> Any:
    scope, axes = active.scope, _axes(array, axis)
    data = scope.data(array)
    if keepdims or kwargs or len(axes) != 1 or not 1 <= data.shape[axes[0]] <= 8:
        return scope.wrap(ufunc.reduce(data, axes, keepdims=keepdims, **kwargs))
    # NumPy is slow to reduce a short last axis.
    parts = np.moveaxis(data, axes[0], 0)
    counts = ufunc is np.add and data.dtype == bool
    return scope.wrap(functools.reduce(ufunc, parts.astype(int) if counts else parts))


def _along(function: Any, array: Lanes, axis: int | None = None, **kwargs: Any) -> Any:
    array, axis = (array.ravel(), 0) if axis is None else (array, axis)
    return active.scope.wrap(function(active.scope.data(array), axis=_axes(array, axis)[0], **kwargs))


def _matmul(a: Any, b: Any) -> Any:
    scope = active.scope
    if not isinstance(b, Lanes) and b.ndim <= 2:
        left = scope.data(a)  # One product serves all the lanes.
        product = left.reshape(math.prod(left.shape[:-1]), len(b)) @ b
        return scope.wrap(product.reshape(left.shape[:-1] + b.shape[1:]))
    if not isinstance(a, Lanes) and a.ndim <= 2 and b.ndim <= 2:
        return _matmul(b.T, a.T).T
    if b.ndim == 1:
        return _elementwise(np.vecdot, a, b)
    return _elementwise(np.matmul, a[None], b)[..., 0, :] if a.ndim == 1 else _elementwise(np.matmul, a, b)


def _einsum(_: Any, subscripts: str, *arrays: Any, **kwargs: Any) -> Any:
    scope, (inputs, output) = active.scope, subscripts.split("->")
    lanes = "ZYXWVU"[: scope.rank]
    terms = [
        lanes * isinstance(a, Lanes) + labels for a, labels in zip(arrays, inputs.split(","), strict=True)
    ]
    arrays = tuple(scope.data(a) if isinstance(a, Lanes) else a for a in arrays)
    return scope.wrap(np.einsum(f"{','.join(terms)}->{lanes}{output}", *arrays, **kwargs))


def _concatenate(_: Any, arrays: Any, axis: int = 0) -> Any:
    scope = active.scope
    parts = [scope.data(array) for array in arrays]
    if len(shapes := {part.shape[: scope.rank] for part in parts}) > 1:
        lanes = np.broadcast_shapes(*shapes)
        parts = [np.broadcast_to(part, lanes + part.shape[scope.rank :]) for part in parts]
    return scope.wrap(np.concatenate(parts, axis + scope.rank * (axis >= 0)))


def _stack(_: Any, arrays: Any, axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(array, axis) for array in arrays], axis)


def _broadcast_to(_: Any, array: Lanes, shape: Any) -> Lanes:
    shape, lanes = np.broadcast_shapes(shape), array.data.shape[: array.scope.rank]
    data = array.reshape((1,) * (len(shape) - array.ndim) + array.shape).data
    return Lanes(np.broadcast_to(data, lanes + shape), array.scope)


def _diag(_: Any, array: Lanes, k: int = 0) -> Any:
    if array.ndim == 2:
        return Lanes(array.data.diagonal(k, -2, -1).copy(), array.scope)
    size, places = len(array) + abs(k), np.arange(len(array))
    data = np.zeros((*array.data.shape[:-1], size, size), array.dtype)
    data[..., places + max(-k, 0), places + max(k, 0)] = array.data
    return Lanes(data, array.scope)


def _rearranged(function: Any, arrays: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a function that only moves entries and adds zeros, by applying it to their positions."""
    leaves, structure = jax.tree.flatten(arrays)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])
    places = [
        np.arange(end - np.size(leaf) + 1, end + 1).reshape(np.shape(leaf))
        for leaf, end in zip(leaves, ends, strict=True)
    ]
    entries = np.concatenate([np.zeros(1, bool), *map(np.ravel, leaves)])
    return jax.tree.map(entries.__getitem__, function(jax.tree.unflatten(structure, places), *args, **kwargs))


def _stand_in(array: Lanes) -> np.ndarray:
    """Return an array with one lane's shape and dtype, which takes no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _of_shape(function: Any, array: Lanes, *args: Any, **kwargs: Any) -> Any:
    return function(_stand_in(array), *args, **kwargs)


def _of_matrices(function: Any, *arrays: Any) -> Any:
    return jax.tree.map(active.scope.wrap, function(*map(active.scope.data, arrays)))


_RULES: dict[Any, Callable[..., Any]] = {
    np.einsum: _einsum,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.diag: _diag,
    np.broadcast_to: _broadcast_to,
    np.ravel: lambda _, a: a.ravel(),
    np.reshape: lambda _, a, shape: a.reshape(shape),
    np.expand_dims: lambda function, a, axis: a.reshape(function(_stand_in(a), axis).shape),
    np.outer: lambda _, a, b: a[:, None] * b[None],
    np.append: lambda _, a, b: np.concatenate([np.ravel(a), np.ravel(b)]),
    np.searchsorted: lambda function, a, v: (
        np.add.reduce(a < v) if isinstance(a, Lanes) else _elementwise(functools.partial(function, a), v)
    ),
    np.trace: lambda _, a: np.add.reduce(np.diag(a)),
    np.diagonal: lambda function, a, axis1=0, axis2=1: active.scope.wrap(
        function(active.scope.data(a), 0, *_axes(a, (axis1, axis2)))
    ),
    **dict.fromkeys([np.where, np.clip, np.nan_to_num], _elementwise),
    **dict.fromkeys([np.argmax, np.argmin, np.argsort, np.sort], _along),
    **dict.fromkeys([np.cumsum, np.ptp, np.mean, np.linalg.norm], _along),
    **dict.fromkeys([np.zeros_like, np.ones_like, np.shape, np.ndim, np.size, np.result_type], _of_shape),
    **dict.fromkeys(
        [np.linalg.det, np.linalg.inv, np.linalg.eigh, np.linalg.eigvalsh, np.linalg.qr], _of_matrices
    ),
    **dict.fromkeys([np.pad, np.repeat, np.tile, np.split, np.moveaxis], _rearranged),
    **dict.fromkeys([np.vstack, np.hstack, np.block, np.triu, np.tril], _rearranged),
}


def take(array: Any, index: Any) -> Any:
    """Return `array[index]`, for an index into the first axis that may differ between lanes."""
    if not isinstance(index, Lanes):
        return array[index]
    scope = active.scope
    if not isinstance(array, Lanes):
        return scope.wrap(np.take(array, scope.data(index), axis=0))
    data, places = scope.data(array), scope.data(index)
    lanes = np.indices(data.shape[: scope.rank] + (1,) * index.ndim, sparse=True)[: scope.rank]
    return scope.wrap(data[(*lanes, places)])


def set_at(array: Any, index: Any, value: Any) -> Any:
    """Return a copy of `array` with `value` at `index`."""
    if isinstance(index, Lanes):
        return np.where((np.arange(len(array)) == index).reshape(-1, *[1] * (array.ndim - 1)), value, array)
    scope, parts = active.scope, index if isinstance(index, tuple) else (index,)
    data, new = scope.data(array), scope.data(np.broadcast_to(value, array[index].shape))
    lanes = np.broadcast_shapes(data.shape[: scope.rank], new.shape[: scope.rank])
    data = np.broadcast_to(data, lanes + array.shape).copy()
    data[(slice(None),) * scope.rank + parts] = new
    return scope.wrap(data)


def flattened(values: list[Any]) -> tuple[list[Any], Callable[[np.ndarray], Any], int]:
    """Flatten the lanes of each value that varies into one leading axis.

    Return the arrays, a function that turns such an array back into lanes, and the number of lanes.
    """
    scope = active.scope
    data = [scope.data(value) if isinstance(value, Lanes) else None for value in values]
    shapes = {part.shape[: scope.rank] for part in data if part is not None} or {(1,) * scope.rank}
    lanes = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    count = math.prod(lanes)

    def flatten(value: Any, part: Any) -> Any:
        if part is not None and part.shape[: scope.rank] != lanes:
            part = np.broadcast_to(part, lanes + value.shape)
        return value if part is None else part.reshape(count, *value.shape)

    return list(map(flatten, values, data)), lambda a: scope.wrap(a.reshape(lanes + a.shape[1:])), count


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Any]:
    """Do as `jax.vmap` does. `in_axes` is one axis, or has an axis or None for each argument."""

    def mapped(*args: Any) -> Any:
        outer, axes = active.scope, in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        trees = [None if axis is None else jax.tree.flatten(a) for a, axis in zip(args, axes, strict=True)]
        size = next(
            tree[0][0].shape[axis] for tree, axis in zip(trees, axes, strict=True) if tree and tree[0]
        )
        inner, rank = Scope(outer, (*outer.shape, size)), outer.rank

        def enter(leaf: Any, axis: int) -> Any:
            data = outer.data(leaf)
            data = np.moveaxis(data, axis + rank * (axis > 0), rank) if axis else data
            return inner.wrap(data if data.strides[rank] else data[(slice(None),) * rank + (slice(1),)])

        def leave(leaf: Any) -> Any:
            if (data := inner.data(leaf)).shape[rank] != size:
                data = np.broadcast_to(data, (*data.shape[:rank], size, *data.shape[rank + 1 :]))
            return outer.wrap(np.moveaxis(data, rank, out_axes + rank * (out_axes > 0)) if out_axes else data)

        items = [
            arg if tree is None else jax.tree.unflatten(tree[1], [enter(leaf, axis) for leaf in tree[0]])
            for arg, tree, axis in zip(args, trees, axes, strict=True)
        ]
        active.scope = inner
        try:
            return jax.tree.map(leave, function(*items))
        finally:
            active.scope = outer

    return mapped


def _run_in(scope: Scope, function: Callable[[], Any]) -> tuple[Any, Any]:
    with scope.entered():
        return scope.index, jax.tree.map(scope.data, function())


def _merged(parts: list[tuple[Any, Any]]) -> Any:
    """Join the results of `_run_in` for scopes that partition the active scope."""
    scope = active.scope

    def merge(*leaves: np.ndarray) -> Any:
        item = leaves[0].shape[scope.rank if isinstance(parts[0][0], slice) else 1 :]
        whole = np.empty(scope.shape + item, np.result_type(*leaves))
        for (index, _), leaf in zip(parts, leaves, strict=True):
            whole[index] = leaf
        return scope.wrap(whole)

    return jax.tree.map(merge, *(tree for _, tree in parts))


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Do as `lax.cond` does. Each branch runs only on the lanes that take it."""
    if not isinstance(condition, Lanes):
        return if_true() if condition else if_false()
    scope = active.scope
    if (mask := scope.data(condition)).all() or not mask.any():
        return if_true() if mask.any() else if_false()
    mask = np.broadcast_to(mask, scope.shape)
    branches = (mask, if_true), (~mask, if_false)
    return _merged([_run_in(scope.where(taken.nonzero()), branch) for taken, branch in branches])


def while_loop(keep_going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """Do as `lax.while_loop` does. Lanes that have finished are dropped, and cost nothing further."""
    while not isinstance(going := keep_going(state), Lanes):
        if not going:
            return state
        state = step(state)
    outer = scope = active.scope
    finished: list[tuple[Any, Any]] = []

    def select(mask: np.ndarray) -> tuple[tuple, Any]:
        index, data = _run_in(scope.where(mask.nonzero()), lambda: state)
        return index if scope is outer else tuple(axis[index] for axis in scope.index), data  # type: ignore[union-attr]

    while (mask := np.broadcast_to(scope.data(going), scope.shape)).any():
        if not mask.all():
            finished.append(select(~mask))
            index, data = select(mask)
            scope = outer.where(index)
            state = jax.tree.map(scope.wrap, data)
        with scope.entered():
            going = keep_going(state := step(state))
    return _merged([*finished, select(~mask)]) if finished else state


def in_any_lane(flag: Any) -> Any:
    """Return whether `flag` holds in some lane."""
    return active.scope.data(flag).any() if isinstance(flag, Lanes) else flag


def in_groups(function: Callable[[], Any], most: int) -> Any:
    """Return `function()`, computed for at most this many of the outermost lanes at a time."""
    scope = active.scope
    if not scope.rank or scope.shape[0] <= most:
        return function()
    count, *rest = scope.shape
    groups = [slice(start, min(start + most, count)) for start in range(0, count, most)]
    return _merged(
        [_run_in(Scope(scope, (part.stop - part.start, *rest), part), function) for part in groups]
    )


def lane_by_lane(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, for a function that takes only plain arrays, such as one of LAPACK's."""
    data, restore, count = flattened(list(args))
    pairs = list(zip(args, data, strict=True))
    results = [
        function(*(stacked[k] if isinstance(arg, Lanes) else arg for arg, stacked in pairs))
        for k in range(count)
    ]
    return jax.tree.map(lambda *parts: restore(np.stack(parts)), *results)


def over_columns(function: Callable[[np.ndarray], np.ndarray], matrix: Any) -> Any:
    """Return `function(matrix)` for a function that acts on each column, by passing lanes as more columns."""
    if not isinstance(matrix, Lanes):
        return function(matrix)
    (data,), restore, count = flattened([matrix])
    result = function(np.moveaxis(data, 0, -1).reshape(len(matrix), -1))
    return restore(np.moveaxis(result.reshape(*result.shape[:-1], *matrix.shape[1:], count), -1, 0))
