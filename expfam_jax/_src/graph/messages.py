"""The messages between a field's cliques and its variables, and what follows from them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.special.totals import fold_max, log_total

Messages = list[list[Array]]
"""For each shape and each of its axes, (states, cliques)."""


@pytree
class Network:
    """The tables of two or more variables. All others are in `unary`, (states, variables), or `constant`."""

    tables: list[Array]
    scopes: list[Array]
    unary: Array
    constant: Array
    reduce: Callable[..., Array] = static()

    def beliefs(self, messages: Messages) -> tuple[Array, Array]:
        """Return the sum of the finite terms of each log belief, and the number that are −inf."""
        finite, zeros = jnp.where(self.unary > -jnp.inf, self.unary, 0), (self.unary == -jnp.inf).astype(int)
        for scopes, group in zip(self.scopes, messages, strict=True):
            for variables, message in zip(scopes, group, strict=True):
                place = slice(len(message)), variables
                finite = finite.at[place].add(jnp.where(message == -jnp.inf, 0, message))
                zeros = zeros.at[place].add(message == -jnp.inf)
        return finite, zeros

    def log_beliefs(self, messages: Messages) -> Array:
        finite, zeros = self.beliefs(messages)
        return jnp.where(zeros > 0, -jnp.inf, finite)

    def cavities(self, messages: Messages) -> Messages:
        """Return what each variable tells each of its cliques, shaped to broadcast against the table."""
        finite, zeros = self.beliefs(messages)

        def cavity(variables: Array, message: Array, axis: int, rank: int) -> Array:
            place, own = (slice(len(message)), variables), message == -jnp.inf
            rest = jnp.where(zeros[place] > own, -jnp.inf, finite[place] - jnp.where(own, 0, message))
            return jnp.expand_dims(rest, [other for other in range(rank) if other != axis])

        return [
            [cavity(scopes[axis], message, axis, len(group)) for axis, message in enumerate(group)]
            for scopes, group in zip(self.scopes, messages, strict=True)
        ]

    def sweep(self, messages: Messages, damping: Array) -> Messages:
        """Update every message at once. A zero is a deduction, so it is never damped."""

        def send(table: Array, incoming: list[Array], axis: int, old: Array) -> Array:
            others = tuple(other for other in range(len(incoming)) if other != axis)
            new = self.reduce(sum((incoming[other] for other in others), table), others)
            new = jnp.where(new == -jnp.inf, new, _blend(old, new, damping))
            largest = fold_max(new)[None]
            return new - jnp.where(largest > -jnp.inf, largest, 0)

        return [
            [send(table, incoming, axis, old) for axis, old in enumerate(group)]
            for table, incoming, group in zip(self.tables, self.cavities(messages), messages, strict=True)
        ]

    def bethe(self, messages: Messages) -> Array:
        """Return Σ log Z(clique) + Σ (1 − degree) log Z(variable), as terms of moderate size."""
        own, total = log_total(self.log_beliefs(messages), 0), self.constant
        for table, scopes, incoming in zip(self.tables, self.scopes, self.cavities(messages), strict=True):
            joint = log_total(sum(incoming, table), tuple(range(len(incoming))))
            total += jnp.sum(joint - jnp.sum(jnp.where(own > -jnp.inf, own, 0)[scopes], axis=0))
        return total + jnp.sum(own)

    def score(self, x: Array) -> Array:
        own = jnp.sum(jnp.take_along_axis(self.unary, x[None], axis=0)) + self.constant
        for table, scopes in zip(self.tables, self.scopes, strict=True):
            for states in x[scopes]:
                table = jnp.take_along_axis(table, jnp.expand_dims(states, range(table.ndim - 1)), axis=0)[0]
            own += jnp.sum(table)
        return own


def _blend(old: Array, new: Array, damping: Array) -> Array:
    return damping * jnp.where(old > -jnp.inf, old, 0) + (1 - damping) * jnp.where(new == -jnp.inf, 0, new)
