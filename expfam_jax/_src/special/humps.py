"""How far a log-concave density reaches, so that a fixed number of nodes can cover it."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

DEPTH = 55.0
"""Beyond a fall of this many nats lies nothing that a fourth cumulant would show."""

_LADDER = 1.2 ** np.arange(180)


def reach(height: Callable[[Array], Array], unit: Array) -> Array:
    """Return how far below and above 0 a concave `height` has fallen to −`DEPTH`, or NaN if it never does.

    Each distance is at least `unit`, and otherwise at most a fifth too long.
    """
    distances = unit * _LADDER.astype(unit.dtype)
    fallen = height(jnp.stack([-distances, distances])) < -DEPTH
    nearest = jnp.min(jnp.where(fallen, distances[None], jnp.inf), axis=1)
    return jnp.where(nearest < jnp.inf, nearest, jnp.nan)
