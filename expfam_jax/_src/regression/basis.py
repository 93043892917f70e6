"""An orthonormal basis for X, so that its units, offsets and near-collinearity cost no accuracy."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.precision import data_epsilon
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.regression.design import Dense, Design
from expfam_jax._src.special.matrices import whitener

# A row of weight 0 whose entries are beyond this, once whitened, holds a placeholder and not data.
_LARGEST_ENTRY = 1e8
_HEAD = 1024


class Transform(Protocol):
    """An upper triangular map from a basis's coefficients to those of [1, X]. Autodiff treats it as fixed."""

    def apply(self, coef: Array) -> Array:
        """Map coefficients, which have a row for each column."""

    def undo(self, coef: Array) -> Array:
        """Map them back, ignoring aliased columns."""

    def diagonal(self) -> Array:
        """Return the diagonal, which is 0 for an aliased column."""

    def row_norms(self) -> Array:
        """Return the length of each row."""


class Basis(NamedTuple):
    """Well-conditioned columns with the same span as [1, X]. Aliased columns are 0."""

    design: Design
    transform: Transform
    aliased: Array
    null: Array
    """A random vector from the null space of [1, X], or 0 if there is none.

    The data determine a row's predictor if its product with this vector is only rounding error. The vector is
    scaled so that such an error is below 1.
    """
    l2: Array
    """The ridge on these columns, as a matrix or its diagonal. It also holds the aliased ones at 0."""
    l1: Array | None
    usable: Array
    """Which rows of X are finite."""


@pytree
class Triangle:
    """A transform that is stored whole."""

    matrix: Array

    def apply(self, coef: Array) -> Array:
        return self.matrix @ coef

    def undo(self, coef: Array) -> Array:
        aliased = self.diagonal() == 0
        triangle = self.matrix + xp.diag(aliased.astype(coef.dtype))
        return xp.solve_triangular(triangle, xp.where(aliased[:, None], 0, coef))

    def diagonal(self) -> Array:
        return xp.diag(self.matrix)

    def row_norms(self) -> Array:
        return xp.sqrt(xp.sum(self.matrix**2, axis=1))


def row_shares(usable: Array, weights: Array | None, dtype: Any) -> tuple[Array, Array]:
    """Return each usable row's share of the weights, and their total."""
    weights = xp.stop_gradient(xp.where(usable, 1 if weights is None else weights, 0).astype(dtype))
    total = xp.where((total := xp.sum(weights)) > 0, total, 1)
    return weights / total, total


def random_mix(count: int, dtype: Any) -> np.ndarray:
    """Return fixed random weights, with which a sum of null vectors is almost surely not 0."""
    return np.random.default_rng(0).uniform(1, 2, count).astype(dtype)


def _rounding(X: Array) -> Array:
    """Return each column's relative rounding error.

    A column of fractions that are all exact in float32 is assumed to have been stored in float32.
    """
    least = max(10 * epsilon(X), data_epsilon())
    if not xp.on_host:
        return xp.full(X.shape[1], least, X.dtype)
    head = X[:_HEAD]
    single = xp.all(head.astype(np.float32) == head, axis=0) & xp.any(
        xp.floor(16 * head) != 16 * head, axis=0
    )
    return xp.where(single, float(np.finfo(np.float32).eps), least)


def whiten(gram: Array, errors: Array, limit: float) -> tuple[Array, Array]:
    """Return the triangular matrix that makes columns orthonormal, and whether they are far from aliased.

    They are if that matrix inflates no variance by more than `limit`, and keeps their rounding `errors`
    small.
    """
    mix = whitener(gram)
    growth, noise = xp.sqrt(xp.diag(gram)) @ xp.abs(mix), errors @ xp.abs(mix)
    return mix, xp.all((growth**2 <= limit) & (10 * noise <= 1))


def orthonormalise(X: Array, weights: Array | None, l2: Array, intercept: bool, width: int) -> Basis:
    """Return a basis that is orthonormal in the inner product given by the weights plus the ridge."""
    usable, l2 = xp.all(xp.isfinite(X), axis=1), xp.diag(l2) if l2.ndim == 1 else l2
    share, total = row_shares(usable, weights, X.dtype)
    live = (share > 0)[:, None]
    X = xp.where(usable[:, None], X, 0)
    if intercept:
        X, l2 = xp.pad(X, ((0, 0), (1, 0)), constant_values=1), xp.pad(l2, (1, 0))

    # Scaling by powers of two is exact, and keeps squares from overflowing.
    seen, fixed_l2 = xp.where(live, xp.stop_gradient(X), 0), xp.stop_gradient(l2) / total
    largest = xp.maximum(xp.max(xp.abs(seen), axis=0), xp.sqrt(xp.diag(fixed_l2)))
    largest = xp.where(largest > 0, xp.minimum(largest, xp.finfo(X.dtype).max / 4), 1)
    scale = 1 / xp.power_of_two(largest)
    rounding, seen = _rounding(seen), seen * scale[None, :]
    is_intercept = np.arange(len(scale)) < intercept
    centre = xp.where(is_intercept, 0, share @ seen) if intercept else xp.zeros_like(scale)
    centred = X * scale[None, :] - centre[None, :]

    columns = xp.where(live, seen - centre[None, :], 0)
    scaled_l2 = fixed_l2 * scale[:, None] * scale[None, :]
    mix, exact, null, well_conditioned = _orthonormal_columns(
        columns, share, scaled_l2, rounding * xp.sqrt(share @ seen**2)
    )
    matrix = centred @ mix
    matrix = matrix + xp.stop_gradient(xp.where(live & ~well_conditioned, exact - matrix, 0))
    usable = usable & (live[:, 0] | xp.all(xp.abs(matrix) < _LARGEST_ENTRY, axis=1))

    transform, null = (
        (mix - xp.outer(is_intercept, centre @ mix)) * scale[:, None],
        null - is_intercept * (centre @ null),
    )
    aliased = xp.diag(mix) == 0
    penalty = transform.T @ l2 @ transform + xp.diag(xp.where(aliased, total, 0))
    return Basis(
        Dense(xp.where(usable[:, None], matrix, 0), width),
        Triangle(transform),
        aliased,
        null * scale,
        penalty,
        None,
        usable,
    )


def _orthonormal_columns(columns: Array, share: Array, l2: Array, errors: Array) -> tuple[Array, ...]:
    """Orthonormalise by a Cholesky factor, or by Gram-Schmidt if the columns are nearly aliased.

    Return the triangular transform, Gram-Schmidt's columns and null vector, and whether Gram-Schmidt was
    skipped. `errors` are the columns' rounding errors, which are proportional to their size before centring.
    """
    eps, count = epsilon(columns), columns.shape[1]
    gram = (columns * share[:, None]).T @ columns + l2
    by_cholesky, well_conditioned = whiten(gram, errors, 1e-3 / eps)

    # The state holds each column and its coefficients in the original columns. A column takes three
    # iterations. Two project out the earlier columns, the second to remove the rounding error of the first,
    # and the third normalises what remains.
    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        iteration, null, *vectors = state
        k, last = iteration // 3, iteration % 3 == 2
        column, combination = (xp.row(part, k) for part in vectors)
        overlap = vectors[0] @ (share * column) + vectors[1] @ xp.sum(l2 * combination[None], axis=1)
        size, square = xp.abs(combination), xp.row(overlap, k)
        noise = xp.sum(size * errors)
        rounding = noise**2 + 10 * eps * xp.sum(xp.outer(size, size) * xp.abs(l2))
        factor = xp.where(last, xp.where(square > rounding, xp.rsqrt(square), 0), 1)
        overlap = xp.where((xp.arange(count) < k) & ~last, overlap, 0)

        def update(part: Array, vector: Array) -> Array:
            return xp.where((xp.arange(count) == k)[:, None], (factor * vector - overlap @ part)[None], part)

        # A new row may violate the dependence by the geometric mean of its rounding and the data's spread.
        allowed = xp.maximum(xp.sqrt(noise * xp.sum(size * xp.sqrt(xp.diag(gram)))), 100 * noise)
        weight = xp.row(random_mix(count, columns.dtype), k) / xp.where(allowed > 0, allowed, eps**0.5)
        null = null + xp.where(factor == 0, weight, 0) * combination
        return iteration + 1, null, update(vectors[0], column), update(vectors[1], combination)

    first = (
        xp.where(well_conditioned, 3 * count, 0).astype(np.uint32),
        xp.zeros_like(errors),
        columns.T,
        xp.eye(count, dtype=columns.dtype),
    )
    _, null, orthonormal, combinations = xp.while_loop(lambda state: state[0] < 3 * count, iterate, first)
    return xp.where(well_conditioned, by_cholesky, combinations.T), orthonormal.T, null, well_conditioned
