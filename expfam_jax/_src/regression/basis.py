"""Orthonormal columns for X, so that its units, shifts and near-collinearity cost no digits."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.regression.design import Dense, Design
from expfam_jax._src.special.matrices import whitener

# A row of weight 0 whose entries are beyond this, once whitened, holds a placeholder and not data.
_WILDEST_ROW = 1e8


class Transform(Protocol):
    """An upper triangular map from a basis's coefficients to those of [1, X]. It is constant to autodiff."""

    def apply(self, coef: Array) -> Array:
        """Map coefficients, which have a row for each column."""

    def undo(self, coef: Array) -> Array:
        """Map them back, ignoring aliased columns."""

    def diagonal(self) -> Array:
        """Return the diagonal, which is 0 for an aliased column."""

    def reach(self) -> Array:
        """Return the length of each row."""


class Basis(NamedTuple):
    """Columns that span what [1, X] does, and are better to fit in. Aliased columns are 0."""

    design: Design
    transform: Transform
    aliased: Array
    l2: Array
    """The ridge on these columns, as a matrix or its diagonal. It also holds the aliased ones at 0."""
    l1: Array | None
    usable: Array
    """Which rows of X hold numbers."""


@pytree
class Triangle:
    """A transform that is stored whole."""

    matrix: Array

    def apply(self, coef: Array) -> Array:
        return self.matrix @ coef

    def undo(self, coef: Array) -> Array:
        aliased = self.diagonal() == 0
        triangle = self.matrix + jnp.diag(aliased.astype(coef.dtype))
        return solve_triangular(triangle, jnp.where(aliased[:, None], 0, coef))

    def diagonal(self) -> Array:
        return jnp.diag(self.matrix)

    def reach(self) -> Array:
        return jnp.sqrt(jnp.sum(self.matrix**2, axis=1))


def row_shares(usable: Array, weights: Array | None, dtype: Any) -> tuple[Array, Array]:
    """Return each usable row's share of the weights, and their total."""
    weights = lax.stop_gradient(jnp.where(usable, 1 if weights is None else weights, 0).astype(dtype))
    total = jnp.where(jnp.any(weights > 0), jnp.sum(weights), 1)
    return weights / total, total


def orthonormalise(X: Array, weights: Array | None, l2: Array, intercept: bool, width: int) -> Basis:
    """Return columns that are orthonormal in the weights and the ridge together."""
    usable, l2 = jnp.all(jnp.isfinite(X), axis=1), jnp.diag(l2) if l2.ndim == 1 else l2
    share, total = row_shares(usable, weights, X.dtype)
    live = (share > 0)[:, None]
    X = jnp.where(usable[:, None], X, 0)
    if intercept:
        X, l2 = jnp.pad(X, ((0, 0), (1, 0)), constant_values=1), jnp.pad(l2, (1, 0))

    # Scaling by powers of two is exact, and keeps squares from overflowing.
    seen, fixed_l2 = jnp.where(live, lax.stop_gradient(X), 0), lax.stop_gradient(l2) / total
    largest = jnp.maximum(jnp.max(jnp.abs(seen), axis=0), jnp.sqrt(jnp.diag(fixed_l2)))
    largest = jnp.where(largest > 0, jnp.minimum(largest, jnp.finfo(X.dtype).max / 4), 1)
    scale = 1 / lax.reduce_precision(largest, jnp.finfo(X.dtype).nexp, mantissa_bits=0)
    seen = seen * scale[None, :]
    centre = (share @ seen).at[0].set(0) if intercept else jnp.zeros_like(scale)
    centred = X * scale[None, :] - centre[None, :]

    columns = jnp.where(live, seen - centre[None, :], 0)
    scaled_l2 = fixed_l2 * scale[:, None] * scale[None, :]
    mix, exact, clear = _orthonormal_columns(columns, share, scaled_l2, jnp.sqrt(share @ seen**2))
    matrix = centred @ mix
    matrix += lax.stop_gradient(jnp.where(live & ~clear, exact - matrix, 0))
    usable &= live[:, 0] | jnp.all(jnp.abs(matrix) < _WILDEST_ROW, axis=1)

    transform = (mix.at[0].add(-centre @ mix) if intercept else mix) * scale[:, None]
    aliased = jnp.diag(mix) == 0
    penalty = transform.T @ l2 @ transform + jnp.diag(jnp.where(aliased, total, 0))
    return Basis(
        Dense(jnp.where(usable[:, None], matrix, 0), width),
        Triangle(transform),
        aliased,
        penalty,
        None,
        usable,
    )


def _orthonormal_columns(columns: Array, share: Array, l2: Array, norms: Array) -> tuple[Array, Array, Array]:
    """Return the triangular mix of `columns`, Gram-Schmidt's own result, and whether that was skipped.

    `norms` are those of the columns before centring, which set how much of each is rounding.
    """
    eps, count = epsilon(columns), columns.shape[1]
    gram = (columns * share[:, None]).T @ columns + l2
    quick = whitener(gram)
    well_conditioned = eps * (jnp.sqrt(jnp.diag(gram)) @ jnp.abs(quick)) ** 2 <= 1e-3
    clear = jnp.all(well_conditioned & (100 * eps * (norms @ jnp.abs(quick)) <= 1))

    # With each column goes its recipe. A column takes three turns: two to remove what the others explain,
    # the second for what rounding left in the first, and one to measure what remains.
    def turn(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turns, *found = state
        k, last = turns // 3, turns % 3 == 2
        column, recipe = (lax.dynamic_index_in_dim(part, k, keepdims=False) for part in found)
        overlap = found[0] @ (share * column) + found[1] @ jnp.sum(l2 * recipe[None], axis=1)
        size, square = jnp.abs(recipe), overlap[k]
        rounding = (10 * eps * jnp.sum(size * norms)) ** 2 + 10 * eps * jnp.sum(
            jnp.outer(size, size) * jnp.abs(l2)
        )
        factor = jnp.where(last, jnp.where(square > rounding, lax.rsqrt(square), 0), 1)
        overlap = jnp.where((jnp.arange(count) < k) & ~last, overlap, 0)

        def update(part: Array, own: Array) -> Array:
            return lax.dynamic_update_index_in_dim(part, factor * own - overlap @ part, k, 0)

        return turns + 1, update(found[0], column), update(found[1], recipe)

    first = jnp.where(clear, 3 * count, 0), columns.T, jnp.eye(count, dtype=columns.dtype)
    _, found, recipes = lax.while_loop(lambda state: state[0] < 3 * count, turn, first)
    return jnp.where(clear, quick, recipes.T), found.T, clear
