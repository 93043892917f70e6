"""A node's cases: the values that it and its parents may have in some row.

Each has a log probability. Those of all nodes, end to end, are the potentials. A row's probability is a sum
over selections from them, so the gradient of its log in them is the cases' expected counts.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from expfam_jax._src.bayesnet.variables import Cells, Variable
from expfam_jax._src.graph.structure import strides


class Spread(NamedTuple):
    """The cases of one node, and which of them each row may be."""

    cases: Cells
    """Empty for a table, whose cases are its cells."""
    size: int
    first: np.ndarray
    """Each row's first case, or −1 if the node is irrelevant to it."""
    scope: tuple[Variable, ...]
    """The members that may be missing."""
    moves: np.ndarray
    """(scope, rows): how many cases on each further state of a member is. It is 0 where that was seen."""

    def take(self, rows: np.ndarray) -> "Spread":
        return self._replace(first=self.first[rows], moves=self.moves[:, rows])

    def counts(self, weights: np.ndarray) -> np.ndarray:
        """Return the total weight of each case, if no row has several."""
        return np.bincount(self.first + 1, weights, self.size + 1)[1:]


def spread(variable: Variable, cells: Cells, relevant: np.ndarray, free: Collection[Variable] = ()) -> Spread:
    """Lay out a node's cases, with one for each state of a `free` variable that is missing."""
    scope = tuple(member for member in variable.members if member in free)
    missing = {member: relevant & np.isnan(cells[member.name]) for member in scope}
    moves = np.zeros((len(scope), len(relevant)), np.int32)
    if variable.is_gridded:
        variable.check_cases(size := math.prod(variable.shape))
        first, cases = np.zeros(len(relevant)), {} if variable.is_table else variable.grid()
        for member, move in zip(variable.members, strides(variable.shape), strict=True):
            if member in scope:
                moves[scope.index(member)] = move * missing[member]
            first += move * (np.nan_to_num(cells[member.name]) if member in scope else cells[member.name])
    else:
        lengths = np.cumprod(
            [relevant, *(np.where(missing[m], m.count, 1) for m in scope)], axis=0, dtype=float
        )
        variable.check_cases(size := int(lengths[-1].sum()))
        rows, first = np.repeat(np.arange(len(relevant)), lengths[-1].astype(int)), starts(lengths[-1])
        cases, within = {m.name: cells[m.name][rows] for m in variable.members}, np.arange(size) - first[rows]
        for place, member in enumerate(scope):
            moves[place], states = (
                lengths[place] * missing[member],
                within // lengths[place, rows] % member.count,
            )
            cases[member.name] = np.where(missing[member][rows], states, cases[member.name])
    return Spread(cases, size, np.where(relevant, first, -1).astype(np.int32), scope, moves)


def starts(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each run of these lengths begins, if they are laid end to end."""
    return np.cumsum(lengths) - lengths
