"""Compile the library's main programs, sooner where they are called outside any transformation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# JAX 0.10 has two generators of CPU code. The older one takes half the time.
QUICK: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Return whether no `jit`, `vmap` or derivative is being traced."""
    return get_opaque_trace_state() == _EAGER


def program(*static: str) -> Callable[[Callable[_Args, _Result]], Callable[_Args, _Result]]:
    """Like `jax.jit` with these static arguments. JAX allows the compiler's options only at the top level."""

    def decorate(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
        nested = jax.jit(function, static_argnames=static)
        alone = jax.jit(function, static_argnames=static, compiler_options=QUICK)

        @functools.wraps(function)
        def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
            return (alone if is_eager() else nested)(*args, **kwargs)

        return call

    return decorate
