"""Designs: linear maps from one flat vector of coefficients to a predictor for each row."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.pytree import pytree, static


class Design(Protocol):
    """The map D: a pytree whose leaves all have one entry a row, so that it can be cut into blocks."""

    @property
    def size(self) -> int:
        """The number of coefficients."""

    def matvec(self, coef: Array) -> Array:
        """Return D·coef, of shape (rows, k)."""

    def rmatvec(self, values: Array) -> Array:
        """Return Dᵀ·values for values of shape (rows, k)."""

    def gram(self, curvature: Array) -> Array:
        """Return DᵀSD for an S of shape (rows, k, k)."""


@pytree
class Dense:
    """η = XW, with W of shape (columns, width) flattened by rows."""

    matrix: Array
    width: int = static()

    @property
    def size(self) -> int:
        return self.matrix.shape[1] * self.width

    def matvec(self, coef: Array) -> Array:
        # With the coefficients on the left, a batch of models comes out with each model's rows together.
        if self.width == 1:
            return (coef @ self.matrix.T)[:, None]
        return self.matrix @ coef.reshape(-1, self.width)

    def rmatvec(self, values: Array) -> Array:
        return values[:, 0] @ self.matrix if self.width == 1 else (self.matrix.T @ values).ravel()

    def gram(self, curvature: Array) -> Array:
        if self.width == 1:
            return (self.matrix * curvature[:, 0]).T @ self.matrix
        return jnp.einsum("ni,nab,nj->iajb", self.matrix, curvature, self.matrix).reshape(
            self.size, self.size
        )


@pytree
class Shared(Dense):
    """A dense design for many models, whose Hessians are then one matrix product: curvatures × `pairs`."""

    pairs: Array
    """The product of each pair of columns."""

    @classmethod
    def of(cls, design: Dense) -> "Shared":
        first, second = np.triu_indices(design.matrix.shape[1])
        return cls(design.matrix, design.width, design.matrix[:, first] * design.matrix[:, second])

    def gram(self, curvature: Array) -> Array:
        columns = self.matrix.shape[1]
        upper, place = np.triu_indices(columns), np.zeros((columns, columns), np.int32)
        place[upper] = place[upper[::-1]] = np.arange(len(upper[0]))
        if self.width == 1:
            return (curvature[:, 0, 0] @ self.pairs)[place]
        blocks = jnp.einsum("nab,nm->mab", curvature, self.pairs)[place]
        return blocks.transpose(0, 2, 1, 3).reshape(self.size, self.size)


@pytree
class WithConstants:
    """A dense design, then `count` predictors that are coefficients themselves, the same in all rows."""

    inner: Dense
    count: int = static()

    @property
    def size(self) -> int:
        return self.inner.size + self.count

    def matvec(self, coef: Array) -> Array:
        varying = self.inner.matvec(coef[: self.inner.size])
        return jnp.hstack([varying, jnp.broadcast_to(coef[self.inner.size :], (len(varying), self.count))])

    def rmatvec(self, values: Array) -> Array:
        width = self.inner.width
        return jnp.concatenate([self.inner.rmatvec(values[:, :width]), jnp.sum(values[:, width:], axis=0)])

    def gram(self, curvature: Array) -> Array:
        width = self.inner.width
        varying = self.inner.gram(curvature[:, :width, :width])
        constant = jax.vmap(self.rmatvec, 2, 1)(curvature[:, :, width:])
        return jnp.hstack([jnp.vstack([varying, constant[: self.inner.size].T]), constant])
