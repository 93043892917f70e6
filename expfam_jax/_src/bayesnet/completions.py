"""Each row's missing discrete cells, as a Markov field whose tables are that row's log probabilities.

A node has one log probability for each of its cases. Those of all nodes, end to end, are the potentials.
A row's table for a node is a selection from them, so the gradient of A in them is the cases' expected counts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.bayesnet.variables import Cells, Variable, sizes
from expfam_jax._src.graph import elimination
from expfam_jax._src.graph.structure import Graph, strides
from expfam_jax._src.graph.tree import Tree, junction_tree


class Spread(NamedTuple):
    """The cases of one node, and which of them each row may be."""

    cases: Cells
    """Empty for a table, whose cases are its cells."""
    size: int
    first: np.ndarray
    """Each row's first case, or −1 if the node is irrelevant to it."""
    open: np.ndarray
    """Whether a row misses a cell in `scope`, and so has a case for each of the `offsets` from its first."""
    scope: tuple[Variable, ...]
    offsets: np.ndarray

    def counts(self, weights: np.ndarray) -> np.ndarray:
        """Return the total weight of each case, over rows that are not open."""
        return np.bincount(self.first + 1, weights, self.size + 1)[1:]


def spread(variable: Variable, cells: Cells, relevant: np.ndarray, free: Any = ()) -> Spread:
    """Lay out a node's cases, with the states of the `free` variables to be summed over."""
    scope = tuple(member for member in variable.members if member in free)
    is_open, shape = np.zeros_like(relevant), sizes(scope)
    for member in scope:
        is_open |= relevant & np.isnan(cells[member.name])
    size = math.prod(shape)
    count = math.prod(variable.shape) if variable.is_gridded else size * int(is_open.sum()) + len(relevant)
    variable.check_cases(count)
    if variable.is_gridded:
        first, offsets = np.zeros(len(relevant)), np.zeros(1, int)
        for member, move, states in zip(
            variable.members, strides(variable.shape), variable.shape, strict=True
        ):
            own = cells[member.name] * move
            if member in scope:
                own, offsets = (
                    np.where(is_open, 0, own),
                    np.add.outer(offsets, move * np.arange(states)).ravel(),
                )
            first += own
        cases = {} if variable.is_table else variable.grid()
    else:
        lengths, offsets = np.where(is_open, size, relevant), np.arange(size)
        rows, first = np.repeat(np.arange(len(lengths)), lengths), np.cumsum(lengths) - lengths
        cases, count = {member.name: cells[member.name][rows] for member in variable.members}, len(rows)
        for member, move, states in zip(scope, strides(shape), shape, strict=True):
            guess = (np.arange(count) - first[rows]) // move % states
            cases[member.name] = np.where(is_open[rows], guess, cases[member.name])
    return Spread(cases, count, np.where(relevant, first, -1).astype(int), is_open, scope, offsets)


def field_of(free: Sequence[Variable], scopes: Sequence[Sequence[Variable]]) -> Graph:
    numbers = {variable.name: number for number, variable in enumerate(free)}
    return Graph(sizes(free), tuple(tuple(numbers[member.name] for member in scope) for scope in scopes))


class _Rows(NamedTuple):
    """Arrays of shape (blocks, cliques or variables, lanes)."""

    first: Any
    open: Any
    evidence: Any


@pytree
class Completions:
    """The field, and its rows in blocks. If they all have the same tables, those are in `shared`."""

    tree: Tree
    clique: Array
    """The clique of each entry of θ."""
    offset: Array
    shared: _Rows | None
    rows: _Rows

    @classmethod
    def of(
        cls, free: Sequence[Variable], spreads: Sequence[Spread], evidence: np.ndarray, remedy: str
    ) -> "Completions":
        """`evidence` is (variables, rows), with −1 for a state to be summed over."""
        tree = junction_tree(field_of(free, [own.scope for own in spreads]), float, 1, remedy)
        starts = np.cumsum([0, *(own.size for own in spreads)])
        first = [
            np.where(own.first < 0, -1, own.first + at) for own, at in zip(spreads, starts, strict=False)
        ]
        tables = np.array(first, np.int32), np.array([own.open for own in spreads])
        count = evidence.shape[1]
        width = min(elimination.block_lanes(tree), 1 << (count - 1).bit_length())

        def in_blocks(values: np.ndarray) -> np.ndarray:
            padded = np.pad(values, ((0, 0), (0, -count % width)), "edge")
            return padded.reshape(len(values), -1, width).swapaxes(0, 1)

        shared = _Rows(*tables, None) if len(spreads[0].first) == 1 else None
        own_tables = (None, None) if shared else tuple(map(in_blocks, tables))
        return cls(
            tree,
            np.repeat(np.arange(len(spreads), dtype=np.int32), [len(own.offsets) for own in spreads]),  # type: ignore[arg-type]
            np.concatenate([own.offsets for own in spreads], dtype=np.int32),  # type: ignore[arg-type]
            shared,
            _Rows(own_tables[0], own_tables[1], in_blocks(evidence.astype(np.int32))),
        )

    def _block(self, rows: _Rows) -> tuple[Array, Array]:
        """Return the potential that each entry of θ takes, where −1 is none, and the unary scores."""
        first, is_open, _ = self.shared or rows
        index = first[self.clique] + jnp.where(is_open[self.clique], self.offset[:, None], 0)
        return index, elimination.clamp(rows.evidence, self.tree.padding.shape[1], float)

    def infer(self, function: Callable[..., Any], potentials: np.ndarray, count: int) -> Any:
        """Return what a function of `elimination` gives for the `count` rows, which come last."""
        found = jax.device_get(self._infer(function, np.append(potentials, 0)))
        return jax.tree.map(lambda a: np.concatenate(a, axis=-1)[..., :count], found)

    @functools.partial(jax.jit, static_argnums=1)
    def _infer(self, function: Callable[..., Any], potentials: Array) -> Any:
        def block(rows: _Rows) -> Any:
            index, unary = self._block(rows)
            return function(self.tree, potentials[index], unary)

        return lax.map(block, self.rows)

    def expect(self, potentials: Array, weights: Array) -> tuple[Array, Array]:
        """Return the weighted sum of the rows' A, and its gradient."""
        blocks, _, width = self.rows.evidence.shape
        potentials = jnp.append(potentials, 0)

        def block(counts: Array, turn: tuple[_Rows, Array]) -> tuple[Array, Array]:
            (index, unary), weights = self._block(turn[0]), turn[1]

            def total(theta: Array) -> Array:
                each = elimination.log_partition(self.tree, theta, unary)
                return jnp.sum(weights * jnp.where(weights > 0, each, 0))

            value, slope = jax.value_and_grad(total)(potentials[index])
            return counts.at[index].add(slope), value

        weights = jnp.pad(weights, (0, blocks * width - len(weights))).reshape(blocks, width)
        counts, values = lax.scan(block, jnp.zeros_like(potentials), (self.rows, weights))
        return jnp.sum(values), counts[:-1]


def evidence_of(free: Sequence[Variable], cells: Cells, relevant: Cells) -> np.ndarray:
    """Return the states that were seen. An irrelevant variable has no table, and is held at state 0."""
    return np.array([np.where(relevant[v.name], np.nan_to_num(cells[v.name], nan=-1), 0) for v in free])
