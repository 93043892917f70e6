"""Linear algebra for small positive definite matrices, which stays fast and safe over any batch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular

from expfam_jax._src.base.arrays import full_precision

# Up to this size an elementwise sweep is as fast as LAPACK, and is safe over any batch.
LARGEST_SWEEP = 32
_SHORT = 4096


def add_up(terms: Array) -> Array:
    """Sum over the first axis. Under `vmap`, XLA is slow to reduce an axis of length 1."""
    return terms[0] if len(terms) == 1 else jnp.sum(terms, axis=0)


def sum_rows(terms: Array) -> Array:
    """Sum a vector. For a batch of short ones, XLA's product is several times as fast as its sum."""
    if terms.ndim > 1 or len(terms) > _SHORT or not jnp.issubdtype(terms.dtype, jnp.floating):
        return jnp.sum(terms)
    return jnp.matmul(terms, jnp.ones_like(terms), precision="highest")


def factorise(matrix: Array) -> tuple[Array, Array]:
    """Return the inverse of a symmetric matrix, and the pivots of its LDLᵀ factorisation.

    Every pivot is positive exactly when the matrix is positive definite.
    """
    size = len(matrix)
    if size <= 1:
        return 1 / matrix, matrix.reshape(size)
    if size > LARGEST_SWEEP:
        root = jnp.linalg.cholesky(matrix)
        return cho_solve((root, True), jnp.eye(size, dtype=matrix.dtype)), jnp.diag(root) ** 2
    inverse, pivots, _ = _sweep(matrix)
    return inverse, pivots


def factorise_fixed(matrix: Array) -> tuple[Array, Array]:
    """Return `factorise` of a matrix that is not differentiated, which is faster under `vmap`."""
    return _sweep_lanes(matrix) if 1 < len(matrix) <= LARGEST_SWEEP else factorise(matrix)


@custom_vmap
def _sweep_lanes(matrix: Array) -> tuple[Array, Array]:
    return _sweep(matrix)[:2]


@_sweep_lanes.def_vmap
def _lanes_last(_: int, batched: list[bool], matrices: Array) -> tuple[tuple[Array, ...], tuple[bool, bool]]:
    """XLA vectorises along the last axis, and a matrix's own is too short."""
    found = _sweep_lanes(jnp.moveaxis(matrices, 0, -1))
    return tuple(jnp.moveaxis(part, -1, 0) for part in found), (True, True)


@functools.partial(jax.jit, inline=True)  # An eager call would compile the scan each time.
def _sweep(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the inverse, the pivots, and each row as it stood at its turn, with −1 for its pivot.

    Any axes after the first two are a batch.
    """
    size = len(matrix)
    places = jnp.expand_dims(jnp.arange(size), range(1, matrix.ndim - 1))

    def pivot_row(swept: Array, k: Array | int) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(swept, k, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, k, keepdims=False)
        row = jnp.where(places == k, -1, row)
        return row, row / pivot[None], pivot

    # The pivot row is carried from the turn before, or XLA would divide once for each entry of the matrix.
    def sweep(state: tuple[Array, tuple], k: Array) -> tuple[tuple[Array, tuple], tuple[Array, Array]]:
        swept, (row, divided, pivot) = state
        others = (places != k).astype(matrix.dtype)
        swept = swept * (others[:, None] * others[None]) - row[:, None] * divided[None]
        return (swept, pivot_row(swept, jnp.minimum(k + 1, size - 1))), (pivot, row)

    (swept, _), (pivots, rows) = lax.scan(sweep, (matrix, pivot_row(matrix, 0)), jnp.arange(size))
    return -swept, pivots, rows


def roots(matrix: Array) -> tuple[Array, Array]:
    """Return the lower triangular L with LLᵀ = `matrix`, and L⁻¹. No size calls LAPACK."""
    _, pivots, rows = _sweep(matrix)
    # After its pivot, a row holds what earlier rows leave unexplained; before it, their coefficients.
    diagonal = jnp.sqrt(pivots)
    rows /= diagonal[:, None]
    return jnp.triu(rows, 1).T + jnp.diag(diagonal), -jnp.tril(rows)


def solve_lower(triangle: Array, targets: Array) -> Array:
    """Return triangle⁻¹ · targets for a lower triangular matrix, by substitution."""

    def substitute(k: Array, found: Array) -> Array:
        return found.at[k].set((targets[k] - triangle[k] @ found) / triangle[k, k])

    return lax.fori_loop(0, len(triangle), substitute, jnp.zeros_like(targets))


def identity_outside(free: Array, matrix: Array) -> Array:
    """Return `matrix` over the `free` entries and the identity elsewhere, which factorises as that part."""
    return jnp.where(free[:, None] & free[None, :], matrix, jnp.eye(len(free), dtype=matrix.dtype))


def symmetric(matrix: Array) -> Array:
    """Return the symmetric part of a matrix."""
    return matrix / 2 + matrix.T / 2


@jax.custom_jvp
def inverse_and_logdet(matrix: Array) -> tuple[Array, Array]:
    """Return M⁻¹ and log det M of a symmetric matrix; both are NaN unless M is positive definite."""
    inverse, pivots = factorise(matrix)
    definite = jnp.all(pivots > 0)
    inverse = symmetric(inverse)
    return jnp.where(definite, inverse, jnp.nan), jnp.where(definite, jnp.sum(jnp.log(pivots)), jnp.nan)


@inverse_and_logdet.defjvp
@full_precision
def _inverse_and_logdet_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    inverse, logdet = inverse_and_logdet(*primals)
    return (inverse, logdet), (-inverse @ tangents[0] @ inverse, jnp.sum(inverse * tangents[0]))


def smallest_relative_pivot(matrix: Array) -> Array:
    """Return the least share of a diagonal entry that earlier rows leave: 1 if diagonal, 0 if singular."""
    relative = factorise(matrix)[1] / jnp.abs(jnp.diag(matrix))
    return jnp.min(jnp.where(relative > 0, relative, 0), initial=1)


@jax.jit
def whitener(matrix: Array) -> Array:
    """Return the upper triangular M with Mᵀ·matrix·M = I; it is not finite if there is none."""
    size = len(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)
    if size > LARGEST_SWEEP:
        return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).T

    def add_column(k: Array, found: Array) -> Array:
        column = identity[k] - found @ (matrix[k] @ found)
        return found + jnp.outer(column / jnp.sqrt(matrix[k] @ column), identity[k])

    return lax.fori_loop(0, size, add_column, jnp.zeros_like(matrix))
