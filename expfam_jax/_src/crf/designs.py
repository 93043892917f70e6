"""Linear maps from weights to the states' scores, at positions that are numbered block by block."""

from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.pytree import pytree, static


class Part(Protocol):
    """The map to one block's positions, for training that takes a block at a time."""

    def matvec(self, weights: Any) -> Array:
        """Return the scores, (positions, K)."""

    def add(self, weights: Any, slopes: Array) -> Any:
        """Return the weights plus the transposed map of `slopes`, touching as few as can be."""


class Design(Protocol):
    """The map to all positions. The weights are a pytree."""

    def zeros(self) -> Any:
        """Return weights that are all 0."""

    def matvec(self, weights: Any) -> Array:
        """Return the scores, (positions, K)."""

    def rmatvec(self, slopes: Array) -> Any:
        """Return the transposed map of `slopes`, which may have several axes for the positions."""

    def totals(self, power: int) -> Any:
        """Return Σ|x|^power over the positions, for each weight."""

    def level(self, weights: Any) -> Any:
        """Return the part of the weights that adds the same to every state's score."""

    def part(self, block: Array, size: int) -> Part:
        """Return the map to a block, where each has `size` positions."""


@pytree
class Dense:
    """Rows of features, with a weight for each column and state."""

    rows: Array
    source: Array
    """The row at each position. Padding has one that is out of range."""
    states: int = static()

    def zeros(self) -> Array:
        return jnp.zeros((self.rows.shape[1], self.states), self.rows.dtype)

    def matvec(self, weights: Array) -> Array:
        return self._at_positions(self.rows @ weights)

    def rmatvec(self, slopes: Array) -> Array:
        by_row = jnp.zeros((len(self.rows), self.states), slopes.dtype)
        return (by_row.at[self.source].add(slopes.reshape(-1, self.states), mode="drop").T @ self.rows).T

    def add(self, weights: Array, slopes: Array) -> Array:
        return weights + self.rmatvec(slopes)

    def totals(self, power: int) -> Array:
        return self.zeros() + jnp.sum(jnp.abs(self.rows) ** power, axis=0)[:, None]

    def level(self, weights: Array) -> Array:
        return self.zeros() + jnp.mean(weights, axis=1, keepdims=True)

    def part(self, block: Array, size: int) -> "Dense":
        own = Dense(self.rows, self.source.reshape(-1, size)[block], self.states)
        return Dense(own._at_positions(self.rows), jnp.arange(size), self.states)

    def _at_positions(self, by_row: Array) -> Array:
        return by_row.at[self.source].get(mode="fill", fill_value=0)


@pytree
class InPlace:
    """Dense features that lie at their positions, (..., T, lanes, p), so that sharded lanes stay put."""

    rows: Array
    states: int = static()

    def zeros(self) -> Array:
        return jnp.zeros((self.rows.shape[-1], self.states), self.rows.dtype)

    def matvec(self, weights: Array) -> Array:
        return self.rows @ weights

    def rmatvec(self, slopes: Array) -> Array:
        return jnp.einsum("...p,...k->pk", self.rows, slopes)

    def add(self, weights: Array, slopes: Array) -> Array:
        return weights + self.rmatvec(slopes)

    def totals(self, power: int) -> Array:
        return self.zeros() + jnp.sum(jnp.abs(self.rows) ** power, axis=(0, 1, 2))[:, None]

    level = Dense.level

    def part(self, block: Array, size: int) -> "InPlace":
        return InPlace(self.rows[block], self.states)
