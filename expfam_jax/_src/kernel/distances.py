"""Points, and sums over their columns' differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import as_numbers
from expfam_jax._src.base.lookup import row_at

_COLUMNS_AT_ONCE = 8
_WILDEST = 1e3


def read_points(X: Any, name: str) -> Any:
    """Return X as a matrix with a row for each point."""
    X = as_numbers(X, name)
    if np.ndim(X) not in (1, 2) or np.shape(X)[1:] == (0,):
        raise ValueError(f"{name} has shape {np.shape(X)}, but must be (n,) or (n, d): a row for each point.")
    return X.reshape(-1, 1) if np.ndim(X) == 1 else X


def sum_over_columns(term: Callable[..., Array], X1: Array, X2: Array, *parameters: Array) -> Array:
    """Return Σ term(x − x′, *parameters) for every pair of rows. Each parameter may vary by column.

    Expanding a square into a matrix product would be faster, but would lose the distances between close
    points, and all of them far from the origin.
    """
    count = X1.shape[1]
    columns = (X1.T, X2.T, *(jnp.broadcast_to(value, (count,)) for value in parameters))

    def add_up(chunk: tuple[Array, ...]) -> Any:
        return sum(term(x[:, None] - z[None, :], *values) for x, z, *values in zip(*chunk, strict=True))

    if count <= _COLUMNS_AT_ONCE:
        return add_up(columns)
    # A gradient recomputes each chunk's differences, so its memory does not grow with the columns.
    part, first = jax.checkpoint(add_up), (count - 1) % _COLUMNS_AT_ONCE + 1
    chunks = tuple(
        a[first:].reshape((count - first) // _COLUMNS_AT_ONCE, _COLUMNS_AT_ONCE, *a.shape[1:])
        for a in columns
    )
    start = part(tuple(a[:first] for a in columns))
    return lax.scan(lambda total, chunk: (total + part(chunk), None), start, chunks)[0]


def tame_points(X: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return X with a good row in place of each bad one, which rows are good, and which of those count.

    A row of weight 0 that is far beyond the others holds a placeholder, at which a kernel might overflow.
    """
    usable = jnp.all(jnp.isfinite(X), axis=1)
    live, sizes = usable if weights is None else usable & (weights > 0), jnp.max(jnp.abs(X), axis=1)
    usable &= sizes <= _WILDEST * (1 + jnp.max(jnp.where(live, sizes, 0)))
    stand_in = lax.stop_gradient(jnp.where(jnp.any(live), row_at(X, jnp.argmax(live)), 0))
    return jnp.where(usable[:, None], X, stand_in[None]), usable, live


def column_spreads(X: Array, share: Array) -> Array:
    """Return lengthscales at which two rows are typically about one apart."""
    variances = share @ (X - (share @ X)[None]) ** 2
    return jnp.sqrt(X.shape[1] * jnp.where(variances > 0, variances, jnp.max(variances)))
