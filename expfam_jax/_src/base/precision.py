"""Choose the backend and the precision of a public call from its inputs, and convert its results."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._src.base import hardware, progress
from expfam_jax._src.base.arrays import gathered, unmasked
from expfam_jax._src.base.backend import host, traced, xp
from expfam_jax._src.base.compiling import is_eager
from expfam_jax._src.base.meshes import is_on_mesh, on_any_mesh

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_Decorator = Callable[[Callable[_Args, _Result]], Callable[_Args, _Result]]

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_PYTHON_FLOAT = np.zeros(0)
# With fewer entries of data than this, an accelerator would not save as much time as compiling takes.
_WORTH_ACCELERATING = 2**24
# On a CPU, JAX shares the memory of a NumPy array that starts at a multiple of this many bytes.
_ALIGNMENT, _WORTH_ALIGNING = 64, 2**16


_DATA_TYPE: ContextVar[np.dtype | None] = ContextVar("data_type", default=None)
"""Inside a call that computes in float64, the precision of the data that it was given."""


def float_type(*trees: Any) -> np.dtype:
    """Return the precision to work in: float64 in an eager fit, and otherwise that of the floating inputs."""
    if _DATA_TYPE.get() is not None or xp.on_host:
        return _DOUBLE
    return np.dtype(jnp.promote_types(jnp.result_type(float, *jax.tree.leaves(trees)), jnp.float32))


def widens(array: Any) -> bool:
    """Return whether this float32 array is about to be computed on in float64."""
    return getattr(array, "dtype", None) == _SINGLE and _DATA_TYPE.get() is not None and is_eager()


def data_epsilon() -> float:
    """Return the relative rounding error of an eager fit's data if they came as float32, and otherwise 0."""
    return float(np.finfo(_SINGLE).eps) if _DATA_TYPE.get() == _SINGLE else 0.0


@contextlib.contextmanager
def _data_in(dtype: np.dtype | None) -> Iterator[None]:
    token = _DATA_TYPE.set(dtype)
    try:
        yield
    finally:
        _DATA_TYPE.reset(token)


@contextlib.contextmanager
def _float64(dtype: np.dtype, on_host: bool) -> Iterator[None]:
    with _data_in(dtype), progress.closed_on_interrupt(), contextlib.ExitStack() as stack:
        if not on_host:
            stack.enter_context(jax.enable_x64(True))
        if on_host or hardware.platform() == "tpu":  # A TPU has no float64.
            stack.enter_context(hardware.on_cpu())
        stack.enter_context(host() if on_host else traced())
        yield


def callers_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a scope that restores the present settings, for running a user's code in the midst of a fit."""
    x64, errors, device = jax.enable_x64.value, np.geterr(), jax.default_device.value

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with traced(), _data_in(None), jax.enable_x64(x64), np.errstate(**errors), jax.default_device(device):
            yield

    return restored


def _arrays_in(value: Any) -> Iterator[Any]:
    """Yield the arrays and data frames in a user's argument."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return
    if hasattr(value, "dtype") or hasattr(value, "dtypes"):
        yield value
    elif dataclasses.is_dataclass(value) or isinstance(value, dict):
        yield from (leaf for leaf in jax.tree.leaves(value) if hasattr(leaf, "dtype"))
    elif isinstance(value, list | tuple) and value:
        if type(value[0]) in (bool, int, float):
            yield from [_PYTHON_FLOAT] * (float in map(type, value))
        else:
            yield from (array for item in value[:64] for array in _arrays_in(item))


def _types(arrays: list[Any]) -> Iterator[tuple[str, int]]:
    """Yield each dtype's kind and size.

    A type that is not NumPy's has 8 bytes, unless its name contains 32.
    """
    for array in arrays:
        for dtype in [array.dtype] if hasattr(array, "dtype") else set(array.dtypes):
            if not hasattr(dtype, "kind"):
                yield "f" if "float" in str(dtype).lower() else "i", 4 if "32" in str(dtype) else 8
            else:
                yield "f" if dtype.name == "bfloat16" else dtype.kind, getattr(dtype, "itemsize", 8)


def _widened(value: Any) -> Any:
    """Convert the arrays of an earlier result to NumPy's float64. Any other argument is returned as it is."""

    def widen(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        return np.asarray(leaf := gathered(unmasked(leaf)), _DOUBLE if leaf.dtype.kind == "f" else None)[()]

    return jax.tree.map(widen, value) if dataclasses.is_dataclass(value) else value


def _copied(array: Any, dtype: Any) -> np.ndarray:
    """Return a copy in this type. A large one is aligned, so that `jax.device_put` does not copy it again."""
    if array.size < _WORTH_ALIGNING:
        return np.array(array, dtype, order="C")
    memory = np.empty(array.size * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def _exported(result: Any, dtype: np.dtype, to_jax: bool) -> Any:
    """Return the result with its arrays copied in this precision, so that it shares no input's memory."""
    leaves, structure = jax.tree.flatten(result)
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | np.generic)]
    types: dict[str, Any] = {"f": dtype, "i": np.int32}
    with np.errstate(over="ignore"):
        arrays = [_copied(leaves[k], types.get(leaves[k].dtype.kind, leaves[k].dtype)) for k in places]
    for k, array in zip(places, jax.device_put(arrays) if to_jax else arrays, strict=True):
        leaves[k] = array if to_jax else array[()]
    return jax.tree.unflatten(structure, leaves)


def _precision_of(arrays: list[Any]) -> np.dtype:
    floats = {size for kind, size in _types(arrays) if kind == "f"}
    return _SINGLE if floats and max(floats) <= 4 else _DOUBLE


def _run(function: Callable[..., Any], args: tuple, kwargs: dict, dtype: np.dtype, on_host: bool) -> Any:
    nested, x64 = _DATA_TYPE.get() is not None, jax.enable_x64.value
    with _float64(dtype, on_host):
        result = function(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})
    return _exported(result, _DOUBLE if nested else dtype, not nested and (x64 or dtype == _SINGLE))


def run_on_host(function: Callable[..., _Result], *args: Any, like: Any = ()) -> _Result:
    """Return `function(*args)` as `eager` would for the data `like`, but from the host in every case."""
    if xp.on_host:
        return function(*args)
    return _run(function, args, {}, _precision_of(list(_arrays_in(like))), on_host=True)


def eager(*data: str, needs_jax: Callable[[dict[str, Any]], bool] = lambda _: False) -> _Decorator:
    """Make a fit, or a method of one, run on the host in float64 where its inputs allow.

    Tracers, sharded arrays and large work for an accelerator stay with JAX. Results are float32 JAX arrays if
    all floating `data` are float32. Otherwise they are float64: JAX's with x64 on, and NumPy's with it off.

    Args:
        *data: the names of the arguments that hold data.
        needs_jax: given the arguments by name, whether the work can only be traced.
    """

    def decorate(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
        on_devices, names = on_any_mesh(function), list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if xp.on_host:
                return function(*args, **kwargs)
            given = dict(zip(names, args, strict=False)) | kwargs
            arrays = [array for name in data for array in _arrays_in(given.get(name))]
            if not is_eager() or is_on_mesh(arrays):
                return on_devices(*args, **kwargs)
            dtype, has_float64 = _precision_of(arrays), hardware.platform() != "tpu"
            large = hardware.accelerated() and hardware.entries(arrays) >= _WORTH_ACCELERATING
            if large and (dtype == _SINGLE or (jax.enable_x64.value and has_float64)):
                return function(*args, **kwargs)
            return _run(function, args, kwargs, dtype, not (needs_jax(given) or (large and has_float64)))

        return call

    return decorate


def keeps_float64(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """With x64 off, make an eager call on 64-bit data compute in float64 and return NumPy arrays."""

    @functools.wraps(function)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        if jax.enable_x64.value or not is_eager():
            return function(*args, **kwargs)
        # Python's own numbers have no precision to keep.
        arrays = [
            a for value in (*args, *kwargs.values()) for a in _arrays_in(value) if a is not _PYTHON_FLOAT
        ]
        if is_on_mesh(arrays) or not any(size == 8 and kind in "fiu" for kind, size in _types(arrays)):
            return function(*args, **kwargs)
        with _float64(_DOUBLE, on_host=False):
            return _exported(function(*args, **kwargs), _DOUBLE, to_jax=False)

    return call


def untraced(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Make a `function` that needs NumPy arrays raise a helpful error if it is traced."""

    @functools.wraps(function)
    def wrapped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        try:
            with progress.closed_on_interrupt():
                return function(*args, **kwargs)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "Formulas, Bayes nets, taggers and scikit-learn estimators work on the host, so jax.grad, "
                "jit and vmap cannot pass through. Give arrays to ef.glm.fit, ef.crf.fit or a MarkovField."
            ) from error

    return wrapped


def in_float64(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Run a front end's `function` with 64-bit types. The fits inside it return NumPy's arrays."""

    @untraced
    @functools.wraps(function)
    def wrapped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with _float64(_DOUBLE, on_host=False):
            return function(*args, **kwargs)

    return wrapped
