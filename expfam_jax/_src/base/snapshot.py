"""Record what a user's function computes, so that compiled code is keyed by that and not by its identity.

Running a notebook cell again then compiles nothing, and a new family sees the current value of a global.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from expfam_jax._src.base.backend import traced
from expfam_jax._src.base.compiling import equations
from expfam_jax._src.base.log_gamma import with_cheap_polygamma

KEY = "key"
"""Stands for a random key among the examples of a `snapshot`."""


class Snapshot:
    """A function's jaxprs in float32 and float64. Two snapshots are equal if they compute the same.

    A call with other shapes than those of the examples runs the original function.
    """

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._examples, self._traces = function, (args, kwargs), dict[Any, Any]()
        try:
            wide = self._record(np.float64)
        except TypeError:  # As when a float32 constant meets a float64 in a `scan`.
            wide = None
        self.only_float32 = wide is None
        self._key = self._record(np.float32), wide

    def _record(self, dtype: type) -> tuple[Any, ...]:
        """Trace the function in this precision, and return what identifies its program."""
        leaves, structure = jax.tree.flatten(self._examples)

        def flat(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return self._function(*args, **kwargs)

        with jax.core.eval_context(), traced(), jax.enable_x64(dtype is np.float64), jax.disable_jit(False):
            inputs = [_abstract(leaf, dtype) for leaf in leaves]
            jaxpr, self.result = jax.make_jaxpr(flat, return_shape=True)(*inputs)
            # Copy the constants, since the user may overwrite them later. A tracer raises here.
            jaxpr = ClosedJaxpr(jaxpr.jaxpr, [a if is_key(a) else np.array(a) for a in jaxpr.consts])
            parts, program = (jaxpr, *_derivative_rules(jaxpr, inputs)), with_cheap_polygamma(jaxpr)
        digest = hashlib.blake2b(b"".join(piece for part in parts for piece in _contents(part))).digest()
        self._traces[_types(structure, inputs)] = program, (outputs := jax.tree.structure(self.result))
        # A jaxpr does not show what a callback computes, so a function with one equals no other.
        opaque = any("callback" in step.params for step in equations(jaxpr.jaxpr))
        return digest, structure, outputs, object() if opaque else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = all(isinstance(leaf, jax.Array) for leaf in leaves)
        if arrays and self.only_float32 and any(leaf.dtype == np.float64 for leaf in leaves):
            args, kwargs = _converted((args, kwargs), np.float64, np.float32)
            return _converted(self(*args, **kwargs), np.float32, np.float64)
        if not arrays or (trace := self._traces.get(_types(structure, leaves))) is None:
            return self._function(*args, **kwargs)
        return trace[1].unflatten(jaxpr_as_fun(trace[0])(*leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[0][0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._function, *self._examples), (jax.__version__, self._key[0][0])

    def __setstate__(self, pickled: tuple[str, bytes]) -> None:
        """Pickle saves only a function's name, so check what it computes. A jaxpr's text varies with JAX."""
        if pickled[0] == jax.__version__ and pickled[1] != self._key[0][0]:
            warnings.warn(
                f"{self!r} has changed since it was pickled, or a global variable that it reads has. Results "
                "will follow the function as it is now. Restore it, or pass the values that vary in hyper.",
                stacklevel=2,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return self

    def __repr__(self) -> str:
        return repr(self._function)


def is_users(function: Any) -> bool:
    """Return whether this is a function from outside both this library and JAX."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return callable(function) and not module.startswith(("expfam_jax._src.", "jax."))


def snapshot(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return a `Snapshot` for floating arguments with the shapes of these examples.

    Only a user's function needs one. One that closes over a tracer, or cannot be traced, is returned as it
    is. Its error is then raised where it is used, with the context that explains it.
    """
    if isinstance(function, Snapshot) or not is_users(function):
        return function
    try:
        return Snapshot(function, args, kwargs)
    except Exception:
        return function


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(tree: Any) -> Any:
    """Replace random keys, which NumPy cannot hold, by their integers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def _abstract(example: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    if isinstance(example, str):
        return jax.eval_shape(jax.random.key, 0)
    if isinstance(example, jax.ShapeDtypeStruct) and not jnp.issubdtype(example.dtype, jnp.floating):
        return example
    return jax.ShapeDtypeStruct(np.shape(example), dtype)


def _converted(tree: Any, old: type, new: type) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(new) if leaf.dtype == old else leaf, tree)


def _types(structure: Any, leaves: list[Any]) -> tuple:
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def _contents(closed: ClosedJaxpr) -> Iterator[bytes]:
    """Yield a jaxpr's text, and the constants and literals that the text abbreviates or leaves out."""
    steps = list(equations(closed.jaxpr))
    inner = [part for step in steps for part in jax.tree.leaves(list(step.params.values()))]
    constants = [a for part in (closed, *inner) if isinstance(part, ClosedJaxpr) for a in part.consts]
    literals = [var.val for step in steps for var in step.invars if isinstance(var, Literal)]
    yield str(closed.jaxpr).encode()
    yield from (np.asarray(value).tobytes() for value in without_keys([*constants, *literals]))


def _derivative_rules(closed: ClosedJaxpr, inputs: list[Any]) -> list[ClosedJaxpr]:
    """Return the second derivative of a program that has custom rules, since its own text omits them."""
    custom = any(step.primitive.name.startswith("custom_") for step in equations(closed.jaxpr))
    if not custom or not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in inputs):
        return []

    def derivative(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *point: jax.jvp(function, point, point)[1]

    def total(*point: Any) -> Any:
        return sum(jnp.sum(part).astype(float) for part in jaxpr_as_fun(closed)(*point))

    return [jax.make_jaxpr(derivative(jax.grad(total, tuple(range(len(inputs))))))(*inputs)]
