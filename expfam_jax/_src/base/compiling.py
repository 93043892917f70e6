"""Compile the library's main programs, sooner where they are small and called outside any transformation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# JAX 0.10 has two generators of CPU code. The older one takes half the time, for code a tenth slower.
QUICK: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_SMALL = 2**18

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Return whether no `jit`, `vmap` or derivative is being traced."""
    return get_opaque_trace_state() == _EAGER


def program(*static: str) -> Callable[[Callable[_Args, _Result]], Callable[_Args, _Result]]:
    """Like `jax.jit` with these static arguments. JAX allows the compiler's options only at the top level."""

    def decorate(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
        usual = jax.jit(function, static_argnames=static)
        quick = jax.jit(function, static_argnames=static, compiler_options=QUICK)

        @functools.wraps(function)
        def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
            small = is_eager() and sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(args)) <= _SMALL
            return (quick if small else usual)(*args, **kwargs)

        return call

    return decorate
