"""Compile a family's functions for the host backend, and whole programs for the traced one.

A row function is compiled for a block of fixed length, so one program serves any number of rows and models.
Every cache here is bounded, since each compiled program holds memory maps, whose number is limited.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state, jaxpr_as_fun, jaxprs_in_params

from expfam_jax._src.base import lanes
from expfam_jax._src.base.backend import traced, xp
from expfam_jax._src.base.hardware import FACTORISATION_BLOCK, on_cpu

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# JAX 0.10 has two CPU code generators. The older compiles in half the time, and its code is a tenth slower.
QUICK: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_SMALL_INPUT = 2**18
# Splitting a small program among threads costs more than it saves.
_ONE_PART: dict[str, Any] = QUICK | {"xla_cpu_parallel_codegen_split_count": 1}
# A small program takes longer to compile than to run. These cut that to a third, and halve the code's speed.
_UNOPTIMISED: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}

SHORT_BLOCK, LONG_BLOCK = 2**10, 2**14
# No array in a short block has more entries than this, unless one row's has.
_BLOCK_ENTRIES = 2**15
# A row function of more operations than this takes longer to run on a short block than to call.
_CHEAP = 250
# A row function with an array of more entries than this is worth optimising, however few the rows.
_WIDE = 2**9
# Compiling and running both take time in proportion to the operations. Over the dozen calls that a fit
# makes, optimising a long row function starts to pay at about this many rows.
_MANY_ROWS = 2**17
# An argument up to this size is repeated for each row, so that one program serves whether it varies or not.
_MOST_REPEATED = 64
_LAPACK = {"cholesky", "lu", "eigh", "qr", "svd", "triangular_solve"}

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class ClosesOverTracer(ValueError):
    """A function depends on a value that is not known yet, so it cannot be compiled alone."""


def is_eager() -> bool:
    """Return whether no `jit`, `vmap` or derivative is being traced."""
    return get_opaque_trace_state() == _EAGER


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of a jaxpr, and of those inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@contextlib.contextmanager
def _compiling_for_host() -> Iterator[None]:
    with (
        traced(),
        on_cpu(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.default_matmul_precision("highest"),
    ):
        yield


def _cached_once(function: Callable[..., _Result], size: int) -> Callable[..., _Result]:
    """Like `functools.lru_cache`, but a thread waits for a value that another is already computing."""
    slot_for: Any = functools.lru_cache(size)(lambda *_: (threading.Lock(), []))

    def call(*key: Any) -> _Result:
        lock, slot = slot_for(*key)
        with lock:
            if not slot:
                slot.append(function(*key))
        return slot[0]

    return call


class _HostProgram:
    """A function traced once, and compiled for each length of block that is used."""

    def __init__(self, function: Callable[..., Any], options: tuple, structure: Any, inputs: tuple) -> None:
        def flat(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves), **dict(options))

        self._inputs, self._compiled = inputs, dict[tuple[int | None, bool], Any]()
        self._compiling = threading.Lock()
        with _compiling_for_host():
            self._jaxpr, outputs = jax.make_jaxpr(flat, return_shape=True)(*self._shapes(None))
        if any(isinstance(constant, jax.core.Tracer) for constant in self._jaxpr.consts):
            raise ClosesOverTracer(
                "A function of the family or the link closes over a value that is being traced. "
                "Pass numbers that vary as hyper={'name': value}, and take them as keyword arguments."
            )
        self.outputs, steps = jax.tree.structure(outputs), list(equations(self._jaxpr.jaxpr))
        self.results = jax.tree.leaves(outputs)
        arrays = [*self._jaxpr.jaxpr.invars, *(var for step in steps for var in step.outvars)]
        self.widest = max((getattr(var.aval, "size", 1) for var in arrays), default=1)
        self.short = int(np.clip(_BLOCK_ENTRIES // max(self.widest, 1), 1, SHORT_BLOCK))
        self.long = self.short * (LONG_BLOCK // SHORT_BLOCK if len(steps) <= _CHEAP else 1)
        if any(step.primitive.name in _LAPACK for step in steps):
            self.short = self.long = min(self.short, FACTORISATION_BLOCK)

    def _shapes(self, block: int | None) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((block, *shape) if block and mapped else shape, dtype)
            for shape, dtype, mapped in self._inputs
        ]

    def compiled(self, block: int | None, optimised: bool) -> Callable[..., Any]:
        with self._compiling:
            if (block, optimised) not in self._compiled:
                self._compiled[block, optimised] = self._compile(block, optimised)
        return self._compiled[block, optimised]

    def _compile(self, block: int | None, optimised: bool) -> Callable[..., Any]:
        function = jaxpr_as_fun(self._jaxpr)
        if block:
            axes = [0 if mapped else None for *_, mapped in self._inputs]
            function = jax.vmap(function, axes, axis_size=block)
        with _compiling_for_host():
            lowered = jax.jit(function).lower(*self._shapes(block))
            return lowered.compile(_ONE_PART | ({} if optimised else _UNOPTIMISED))


_host_program = _cached_once(_HostProgram, 256)


def round_up(size: int | np.integer, least: int = 1) -> int:
    """Return the length to pad an axis to: a power of two if `size` is small, and else under an eighth more.

    This is the rule for a step that must be one program, and so cannot be cut into blocks of a fixed length.
    """
    size = max(int(size), least)
    power = 1 << (size - 1).bit_length()
    step = power if power <= 2**12 else power // 16
    return -(-size // step) * step


def filled_block(array: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return `length` rows from `start`, padded with copies of the first, which are safe to compute on."""
    if len(rows := array[start : start + length] if len(array) > 1 else array) == length:
        return rows
    block = np.empty((length, *array.shape[1:]), array.dtype)
    block[: len(rows)], block[len(rows) :] = rows, rows[0]
    return block


def padded_blocks(rows: np.ndarray, weights: Any, longest: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Cut weighted rows into blocks of a fixed length, for a `compiled` sum. The padding has weight 0."""
    length = min(longest, SHORT_BLOCK if len(rows) <= LONG_BLOCK // 2 else LONG_BLOCK)
    weights = np.pad(weights, (0, -len(rows) % length))
    return [(filled_block(rows, k, length), weights[k : k + length]) for k in range(0, len(rows), length)]


def _as_input(array: np.ndarray, widen: bool) -> np.ndarray:
    """Return a new view, since JAX 0.10 caches its conversion of an array even if the x64 setting changes."""
    return array.astype(np.float64 if widen and array.dtype.kind == "f" else array.dtype, copy=False).view()


def _on_host(
    function: Callable[..., Any], args: tuple, options: dict[str, Any], blocked: bool, widen: bool, hot: bool
) -> Any:
    leaves, structure = jax.tree.flatten(args)
    leaves = [
        leaf if isinstance(leaf, lanes.Lanes) else _as_input(np.asarray(leaf), widen) for leaf in leaves
    ]
    varies = [isinstance(leaf, lanes.Lanes) for leaf in leaves]
    blocked = blocked or any(varies)
    mapped = [isinstance(leaf, lanes.Lanes) or (blocked and leaf.size <= _MOST_REPEATED) for leaf in leaves]
    inputs = tuple((leaf.shape, leaf.dtype, flag) for leaf, flag in zip(leaves, mapped, strict=True))
    program = _host_program(function, tuple(options.items()), structure, inputs)
    # One wide row gets an unbatched program. Padding it to a block at every step of a search would cost more.
    if not any(mapped) or (not any(varies) and program.widest >= _WIDE):
        results = program.compiled(None, hot or program.widest > _BLOCK_ENTRIES)(*leaves)
        return jax.tree.unflatten(program.outputs, [np.asarray(a)[()] for a in results])

    data, restore, count = lanes.flattened(leaves)
    if not count:
        return jax.tree.unflatten(
            program.outputs, [restore(np.empty((0, *a.shape), a.dtype)) for a in program.results]
        )
    length = program.short if count <= program.long // 2 else program.long
    data = [
        filled_block(a[None], 0, length) if repeated and not by_lane else a
        for a, by_lane, repeated in zip(data, varies, mapped, strict=True)
    ]
    run = program.compiled(length, length > program.short or count > _MANY_ROWS or program.widest > _WIDE)
    blocks = [
        run(
            *(
                filled_block(a, start, length) if by_lane else a
                for a, by_lane in zip(data, varies, strict=True)
            )
        )
        for start in range(0, count, length)
    ]
    joined = (np.concatenate(a) if len(a) > 1 else np.asarray(a[0]) for a in zip(*blocks, strict=True))
    return jax.tree.unflatten(program.outputs, [restore(a[:count]) for a in joined])


def _for_host(
    function: Callable[_Args, _Result], blocked: bool, widen: bool = True, hot: bool = False
) -> Callable[_Args, _Result]:
    @functools.wraps(function)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        return (
            _on_host(function, args, kwargs, blocked, widen, hot) if xp.on_host else function(*args, **kwargs)
        )

    return call


def row_function(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Mark a function of one row that needs JAX. The host runs it compiled, on blocks of `xp.vmap`'s lanes.

    Its positional arguments are pytrees of arrays, and its keywords are static. It must close over no array.
    """
    return _for_host(function, blocked=True)


def compiled(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Like `row_function`, for a function that is usually called once, and so is not worth padding."""
    return _for_host(function, blocked=False)


def compiled_in_given_precision(
    function: Callable[_Args, _Result], hot: bool = False
) -> Callable[_Args, _Result]:
    """Like `compiled`, but float32 arguments stay float32. A `hot` function is optimised however small."""
    return _for_host(function, blocked=False, widen=False, hot=hot)


def awaited(result: _Result, arguments: list[Any]) -> _Result:
    """Wait for the result if an argument is NumPy's, since JAX reads the caller's memory until it is done."""
    shared = any(
        hasattr(value, "__array__") and not isinstance(value, jax.Array | np.generic) for value in arguments
    )
    return jax.block_until_ready(result) if shared and is_eager() else result


def program(
    *static: str, kept: int = 32, tiny: int = 0
) -> Callable[[Callable[_Args, _Result]], Callable[_Args, _Result]]:
    """Like `jax.jit` with these static arguments, but cache only `kept` programs. The host does not compile.

    For inputs of fewer than `tiny` entries the code is not optimised.
    """

    def decorate(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
        @functools.lru_cache(maxsize=kept)
        def jitted(_: Any, options: tuple) -> Any:
            # JAX caches programs by function. Each has a separate copy, so evicting the copy frees it.
            copy = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
            return jax.jit(copy, static_argnames=static, compiler_options=dict(options) or None)

        @functools.wraps(function)
        def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
            if xp.on_host:
                return function(*args, **kwargs)
            leaves, structure = jax.tree.flatten((args, kwargs))
            key = tuple(np.shape(a) if hasattr(a, "shape") or type(a) in (int, float) else a for a in leaves)
            # JAX allows the compiler's options only at the top level.
            size = sum(getattr(leaf, "size", 0) for leaf in leaves) if is_eager() else np.inf
            options = QUICK | _UNOPTIMISED if size < tiny else QUICK if size <= _SMALL_INPUT else {}
            return awaited(jitted((structure, key), (*options.items(),))(*args, **kwargs), leaves)

        return call

    return decorate
