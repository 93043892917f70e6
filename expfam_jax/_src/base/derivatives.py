"""Forward derivatives that keep the values they pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def with_jacobian(function: Callable[[Array], Any]) -> Callable[[Array], tuple[Any, Any]]:
    """Return point → (value, Jacobian) for a function of a vector, whose axis comes last in the Jacobian."""

    def both(point: Array) -> tuple[Any, Any]:
        if len(point) == 1:
            value, slope = jax.jvp(function, (point,), (jnp.ones_like(point),))
            return value, jax.tree.map(lambda part: part[..., None], slope)
        along = jax.vmap(lambda move: jax.jvp(function, (point,), (move,)), out_axes=(None, -1))
        return along(jnp.eye(len(point), dtype=point.dtype))

    return both
