"""How the hidden labels are distributed: independently, or along a chain.

A law's `log_partition` takes its log probabilities and a table, (labels, rows), of the rows' log densities.
Its gradient in those two is the expected counts and the rows' weights, so that is the whole E-step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.chain.pieces import total_log_partition
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.special.totals import fold_log_total


@pytree
class Independent:
    """Its probabilities are the components' shares."""

    weights: Array

    def log_partition(self, logs: tuple[Array], table: Array) -> Array:
        return jnp.sum(
            self.weights * jnp.where(self.weights > 0, fold_log_total(logs[0][:, None] + table), 0)
        )

    def guess(self, shares: Array, _: Array) -> tuple[tuple[Array], Array]:
        """Return counts and weights to start from, given each row's share in each component."""
        return (shares @ self.weights,), shares * self.weights[None]


@pytree
class Markov:
    """Its probabilities are the start's and the transitions'. The rows are the sequences, end to end."""

    live: Array
    """(sequences, T)."""

    @property
    def weights(self) -> Array:
        return self.live.ravel()

    def log_partition(self, logs: tuple[Array, Array], table: Array) -> Array:
        start, transition = logs
        unary, live = table.reshape(-1, *self.live.shape).T, self.live.T
        later = jnp.arange(len(live))[:, None] > 0
        chains = Chains.padded(unary.at[0].add(start[None]), transition, live & later, live)
        return total_log_partition(chains)

    def guess(self, shares: Array, key: Array) -> tuple[Any, Array]:
        """Return counts and weights to start from. Moves are those of the shares, made stickier at random."""
        weights = shares * self.weights[None]
        by_sequence = weights.reshape(-1, *self.live.shape)
        stay = jnp.exp(
            3 * jax.random.uniform(key, (), shares.dtype) ** 2 * jnp.eye(len(shares), dtype=shares.dtype)
        )
        moves = jnp.einsum("ist,jst->ij", by_sequence[..., :-1], by_sequence[..., 1:]) * stay
        return (jnp.sum(weights, axis=1), moves), weights
