"""Points, and sums over their columns' differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import as_numbers

_COLUMNS_AT_ONCE = 8


def read_points(X: Any, name: str) -> Any:
    """Return X as a matrix with a row for each point."""
    X = as_numbers(X, name)
    if np.ndim(X) not in (1, 2) or np.shape(X)[1:] == (0,):
        raise ValueError(f"{name} has shape {np.shape(X)}, but must be (n,) or (n, d): a row for each point.")
    return X.reshape(-1, 1) if np.ndim(X) == 1 else X  # type: ignore[union-attr]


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
