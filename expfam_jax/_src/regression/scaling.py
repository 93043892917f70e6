"""Centred columns of unit size. Unlike orthonormal ones, they keep X sparse and an l1 penalty separable."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.regression.basis import Basis, row_shares
from expfam_jax._src.regression.design import Dense, Design
from expfam_jax._src.regression.sparse import Sparse, SparseMatrix
from expfam_jax._src.special.matrices import factorise


@pytree
class Scaling:
    """The transform of a basis whose columns are those of [1, X]·scale − centre."""

    scale: Array
    centre: Array

    def apply(self, coef: Array) -> Array:
        return (coef * self.scale[:, None]).at[0].add(-self.centre @ coef)

    def undo(self, coef: Array) -> Array:
        coef = jnp.where(self.scale[:, None] == 0, 0, coef / self.scale[:, None])
        return coef.at[0].add(self.centre @ coef)

    def diagonal(self) -> Array:
        return self.scale

    def reach(self) -> Array:
        return jnp.hypot(self.scale, jnp.zeros_like(self.scale).at[0].set(jnp.linalg.norm(self.centre)))


def standardise(
    X: Any, weights: Array | None, l2: Array, l1: Array | None, intercept: bool, width: int, compare: bool
) -> Basis:
    """Return the basis for a dense or sparse X. `l2` is a matrix or its diagonal.

    An unpenalised column is aliased if it is constant or, with `compare`, if it depends on those before it.
    """
    sparse = isinstance(X, SparseMatrix)
    usable = X.usable if sparse else jnp.all(jnp.isfinite(X), axis=1)
    share, total = row_shares(usable, weights, l2.dtype)
    if sparse:
        mean, square = (X.transposed_times(share[:, None], squared)[:, 0] for squared in (False, True))
        mean *= intercept
        variance, rounding = square - mean**2, 64 * epsilon(l2) * square
    else:
        X = jnp.where(usable[:, None], X, 0)
        seen = jnp.where(share[:, None] > 0, lax.stop_gradient(X), 0)
        mean = share @ seen * intercept
        variance = share @ (seen - mean[None]) ** 2
        variance, rounding = (
            variance - (intercept * share @ (seen - mean[None])) ** 2,
            (10 * epsilon(l2) * mean) ** 2,
        )

    ones = (int(intercept), 0)
    mean, l2, lasso = jnp.pad(mean, ones), jnp.pad(l2, ones), None if l1 is None else jnp.pad(l1, ones)
    variance = jnp.pad(jnp.where(variance > rounding, variance, 0), ones, constant_values=1)
    size = variance + lax.stop_gradient(l2 if l2.ndim == 1 else jnp.diag(l2)) / total
    selected = False if lasso is None else lasso > 0

    def columns(scale: Array, width: int) -> Design:
        if sparse:
            return Sparse(X, scale, mean * scale, width)
        return Dense((jnp.pad(X, ((0, 0), ones), constant_values=1) - mean[None]) * scale[None], width)

    def scaled_l2(scale: Array) -> Array:
        return l2 * (scale**2 if l2.ndim == 1 else jnp.outer(scale, scale))

    scale = jnp.where(size > 0, lax.rsqrt(size), 0)
    if compare:
        ridge = scaled_l2(scale) / total
        gram = columns(scale, 1).gram(share[:, None, None]) + (jnp.diag(ridge) if l2.ndim == 1 else ridge)
        gram += jnp.diag(((scale == 0) | selected).astype(gram.dtype))
        scale = jnp.where(_dependent(lax.stop_gradient(gram), 1 + (mean * scale) ** 2 * sparse), 0, scale)

    hold, held = jnp.where(scale == 0, total, 0), scale == 0
    return Basis(
        columns(scale, width),
        Scaling(scale, mean * scale),
        held & ~jnp.asarray(selected),
        scaled_l2(scale) + (hold if l2.ndim == 1 else jnp.diag(hold)),
        None if lasso is None else jnp.where(held, lasso, lasso * scale),
        usable,
    )


def _dependent(gram: Array, squares: Array) -> Array:
    """Return which columns those before them explain, to within the rounding of sums of this size."""
    least = epsilon(gram) ** 0.75 * squares

    def eliminate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, root = state
        column = gram[k] - root @ root[k]
        kept = (column[k] > least[k]) & (jnp.arange(len(gram)) >= k)
        return k + 1, root.at[:, k].set(jnp.where(kept, column * lax.rsqrt(column[k]), 0))

    clear = jnp.all(factorise(gram)[1] > least)
    first = jnp.where(clear, len(gram), 0), jnp.zeros_like(gram)
    return ~clear & (jnp.diag(lax.while_loop(lambda state: state[0] < len(gram), eliminate, first)[1]) == 0)
