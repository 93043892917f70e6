"""The two backends against which every algorithm is written once.

`xp` is an array module with control flow. It is `jax.numpy` and `lax`, unless the thread is inside `host()`,
where it is NumPy and Python's own loops, and nothing has derivatives. Code that uses `xp` must not update an
array in place, as `+=` does in NumPy, and calls a family's functions only through `base.compiling`.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
from jax import lax
from jax.custom_batching import custom_vmap

from expfam_jax._src.base import lanes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SCALAR = np.generic, int, float


@custom_vmap
def _in_any_lane(flag: jax.Array) -> jax.Array:
    """Return `flag`; under `vmap`, whether it holds in any lane, so that a `cond` on it stays a branch."""
    return flag


@_in_any_lane.def_vmap
def _over_lanes(_: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(jnp.any(flags, axis=0)), False


def _round_to_power_of_two(x: jax.Array) -> jax.Array:
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, mantissa_bits=0)


def _diag(array: jax.Array, k: int = 0) -> jax.Array:
    """Do as `jnp.diag` does. That reads a diagonal by a gather, which XLA compiles as a kernel of its own."""
    if k or array.ndim == 1 or array.shape[0] != array.shape[1]:
        return jnp.diag(array, k)
    return lax.slice(jnp.ravel(array), (0,), (array.size,), (len(array) + 1,))


_TRACED: dict[str, Any] = {
    "on_host": False,
    "while_loop": lax.while_loop,
    "fori_loop": lax.fori_loop,
    "cond": lax.cond,
    "scan": lax.scan,
    "map": lax.map,
    "vmap": jax.vmap,
    "in_any_lane": _in_any_lane,
    "stop_gradient": lax.stop_gradient,
    "optimization_barrier": lax.optimization_barrier,
    "take": lambda array, index: jnp.asarray(array)[index],
    "row": functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False),
    "diag": _diag,
    "set_at": lambda array, index, value: jnp.asarray(array).at[index].set(value),
    "add_at": lambda array, index, value: jnp.asarray(array).at[index].add(value),
    "segment_sum": jax.ops.segment_sum,
    "top_k": lax.top_k,
    "cummax": lax.cummax,
    "rsqrt": lax.rsqrt,
    "power_of_two": _round_to_power_of_two,
    "solve": jnp.linalg.solve,
    "eigh": jnp.linalg.eigh,
    "cholesky": jnp.linalg.cholesky,
    "solve_triangular": jax.scipy.linalg.solve_triangular,
    "ndtr": jax.scipy.special.ndtr,
    "ndtri": jax.scipy.special.ndtri,
    "gammaincc": jax.scipy.special.gammaincc,
}


def _scan(step: Callable[[Any, Any], Any], state: Any, items: Any, reverse: bool = False) -> tuple[Any, Any]:
    (leaves, structure), outputs, order = jax.tree.flatten(items), [], -1 if reverse else 1
    for k in range(len(leaves[0]))[::order]:
        state, output = step(state, jax.tree.unflatten(structure, [leaf[k] for leaf in leaves]))
        outputs.append(output)
    return state, jax.tree.map(lambda *parts: np.stack(parts), *outputs[::order])


def _fori_loop(start: int, stop: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    return lanes.while_loop(lambda s: s[0] < stop, lambda s: (s[0] + 1, step(*s)), (start, state))[1]


def _map(function: Callable[[Any], Any], items: Any, batch_size: int | None = None) -> Any:
    """Do as `lax.map` does, except that with no `batch_size` all the items are taken at once."""
    if batch_size is None:
        return lanes.vmap(function)(items)
    starts = range(0, len(items), batch_size)
    parts = [lanes.vmap(function)(items[start : start + batch_size]) for start in starts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _segment_sum(values: Any, segments: Any, count: int) -> Any:
    if isinstance(segments, lanes.Lanes):
        return lanes.lane_by_lane(functools.partial(_segment_sum, count=count), values, segments)
    if isinstance(values, lanes.Lanes):
        return lanes.over_columns(lambda columns: _segment_sum(columns, segments, count), values)
    # `np.add.at` is fast only on a vector.
    sums, width = np.zeros((count, *values.shape[1:]), values.dtype), math.prod(values.shape[1:])
    places = segments if width == 1 else np.add.outer(width * segments.astype(int), np.arange(width)).ravel()
    np.add.at(sums.reshape(-1), places, values.ravel())
    return sums


def _add_at(array: Any, index: Any, value: Any) -> Any:
    """Return `array` with `value` added at `index`. As in JAX, a repeated index receives every value."""
    if not isinstance(index, np.ndarray):
        return lanes.set_at(array, index, array[index] + value)
    values = np.broadcast_to(value, index.shape + array.shape[1:]).reshape(index.size, *array.shape[1:])
    return array + _segment_sum(values, index.ravel(), len(array))


def _solve(matrix: Any, vector: Any) -> Any:
    """Solve a linear system. As in JAX, a singular matrix gives NaN."""
    regular = np.abs(np.linalg.det(matrix)) > 0
    return np.where(regular, np.linalg.inv(np.where(regular, matrix, np.eye(len(matrix)))) @ vector, np.nan)


def _eigh(matrix: Any) -> tuple[Any, ...]:
    """Return the eigenvalues and eigenvectors. As in JAX, they are NaN if the matrix is not finite."""
    finite = np.logical_and.reduce(np.isfinite(matrix), None)
    return tuple(np.where(finite, part, np.nan) for part in np.linalg.eigh(np.where(finite, matrix, 0)))


def _cholesky(matrix: Any) -> Any:
    """Return the lower Cholesky factor. As in JAX, it is NaN if the matrix is not positive definite."""
    if isinstance(matrix, lanes.Lanes):
        return lanes.lane_by_lane(_cholesky, matrix)
    root, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    return np.full_like(root, np.nan) if failed else root


def _solve_triangular(triangle: Any, targets: Any, lower: bool = False) -> Any:
    def solve(triangle: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return scipy.linalg.solve_triangular(triangle, targets, lower=lower, check_finite=False)

    if isinstance(triangle, lanes.Lanes):
        return lanes.lane_by_lane(solve, triangle, targets)
    return lanes.over_columns(lambda columns: solve(triangle, columns), targets)


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    """Return a ufunc's reduction. On a short vector, wrappers such as `np.sum` cost more than the work."""
    return lambda array, axis=None, **kwargs: ufunc.reduce(array, axis, **kwargs)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition) is np.bool_ and isinstance(yes, _SCALAR) and isinstance(no, _SCALAR):
        return np.result_type(yes, no).type(yes if condition else no)
    of_rows = type(condition) is type(yes) is np.ndarray and type(no) is int and yes.ndim == 2
    if of_rows and condition.shape == (len(yes), 1) and yes.dtype == float and condition.all():
        return yes  # Every row of a matrix is kept, so it need not be copied.
    return np.where(condition, yes, no)


def _pad(array: Any, widths: Any, constant_values: float = 0) -> Any:
    widths = [widths] * array.ndim if isinstance(widths[0], int) else widths
    for axis, (before, after) in enumerate(widths):
        if before or after:
            shapes = ((*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in (before, after))
            first, last = (np.full(shape, constant_values, array.dtype) for shape in shapes)
            array = np.concatenate([first, array, last], axis)
    return array


def _asarray(value: Any, dtype: Any = None) -> Any:
    if isinstance(value, lanes.Lanes):
        return value if dtype is None else value.astype(dtype)
    return np.asarray(value, dtype)[()]


def _kron(a: Any, b: Any) -> Any:
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(len(a) * len(b), a.shape[1] * b.shape[1])


_HOST: dict[str, Any] = {name: getattr(np, name) for name in vars(jnp).keys() & vars(np).keys()} | {
    "on_host": True,
    "while_loop": lanes.while_loop,
    "fori_loop": _fori_loop,
    "cond": lanes.cond,
    "scan": _scan,
    "map": _map,
    "vmap": lanes.vmap,
    "in_any_lane": lanes.in_any_lane,
    "stop_gradient": lambda tree: tree,
    "optimization_barrier": lambda tree: tree,
    "take": lanes.take,
    "row": lanes.take,
    "set_at": lanes.set_at,
    "add_at": _add_at,
    "segment_sum": _segment_sum,
    "top_k": lambda values, k: (lanes.take(values, order := np.argsort(-values, kind="stable")[:k]), order),
    "cummax": np.maximum.accumulate,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "power_of_two": lambda x: np.exp2(np.rint(np.log2(x))),
    "solve": _solve,
    "eigh": _eigh,
    "cholesky": _cholesky,
    "solve_triangular": _solve_triangular,
    "ndtr": scipy.special.ndtr,
    "ndtri": scipy.special.ndtri,
    "gammaincc": scipy.special.gammaincc,
    "sum": _reduction(np.add),
    "max": _reduction(np.maximum),
    "min": _reduction(np.minimum),
    "any": _reduction(np.logical_or),
    "all": _reduction(np.logical_and),
    "where": _where,
    "pad": _pad,
    "asarray": _asarray,
    "array": _asarray,
    "kron": _kron,
    "expand_dims": lambda array, axes: np.expand_dims(array, tuple(np.atleast_1d(axes).astype(int))),
    "full_like": lambda like, value: np.full(np.shape(like), value, like.dtype)[()],
    "einsum": lambda subscripts, *arrays: np.einsum(subscripts, *arrays, optimize=len(arrays) > 2),
}


class _Namespace(threading.local):
    def __getattr__(self, name: str) -> Any:
        return _TRACED[name] if name in _TRACED else getattr(jnp, name)


xp: Any = _Namespace()


@contextlib.contextmanager
def _using(names: dict[str, Any]) -> Iterator[None]:
    before = _HOST if xp.on_host else {}
    vars(xp).clear()
    vars(xp).update(names)
    try:
        with lanes.Scope(None, ()).entered():
            yield
    finally:
        vars(xp).clear()
        vars(xp).update(before)


@functools.cache
def _keep_freed_memory() -> None:
    """Allocate and free one large array, which raises glibc's threshold for using `mmap`.

    Until then, glibc returns each large temporary to the system, which is slow.
    """
    np.empty(30 * 2**20, np.uint8)


@contextlib.contextmanager
def host() -> Iterator[None]:
    """Compute with NumPy in float64. Overflow and NaN are silent, and row functions are always compiled."""
    _keep_freed_memory()
    with (
        _using(_HOST),
        np.errstate(all="ignore"),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def traced() -> contextlib.AbstractContextManager[None]:
    """Compute with JAX, as a thread does by default."""
    return _using({})


def jit_if_traced(function: _Function, **options: Any) -> _Function:
    """Apply `jax.jit` on the traced backend, so that a function is traced once.

    The host calls it directly.
    """
    jitted = functools.cache(lambda: jax.jit(function, **options))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if xp.on_host else jitted())(*args, **kwargs)

    return cast(_Function, call)
