"""The distribution, or law, of the hidden labels: independent for a mixture, and Markov for an HMM.

A law's `expect` is the E-step. It takes the law's probabilities and a (labels, rows) table of log densities.
It returns the log-likelihood, the expected counts of the labels, and the responsibilities, which are each
row's weight in each component.
"""

from typing import Any

from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.latent.smoothing import Smoothed, smooth
from expfam_jax._src.special.totals import fold_sum, log_total_and_terms, safe_log


@pytree
class Independent:
    """Independent labels. The law's probabilities are the mixing proportions, and `weights` are the rows'."""

    weights: Array

    def expect(self, probabilities: tuple[Array, ...], table: Array) -> tuple[Array, Any]:
        totals, terms = log_total_and_terms(safe_log(probabilities[0])[:, None] + table)
        responsibilities = terms * (self.weights / fold_sum(terms))[None]
        return xp.sum(self.weights * totals), ((xp.sum(responsibilities, axis=1),), responsibilities)

    def guess(self, partition: Array, _: Array) -> tuple[tuple[Array], Array]:
        """Return initial counts and responsibilities from a soft partition, (components, rows)."""
        return (partition @ self.weights,), partition * self.weights[None]


@pytree
class Markov:
    """Labels that form a Markov chain. The law's probabilities are the first state's and the transitions'.

    Its rows are the positions of all the lanes, end to end.
    """

    live: Array
    """(lanes, T): which positions are not padding."""
    linked: Array
    """(lanes, T): which positions continue the sequence of the one before them."""

    @classmethod
    def of(cls, live: Array) -> "Markov":
        """Return the law of padded sequences, (sequences, T). Its rows are those that `pack` gives."""
        shape = (1, -1) if xp.on_host else live.shape
        linked = live & (xp.arange(live.shape[1]) > 0)[None]
        return cls(pack(live, live).reshape(shape), pack(linked, live).reshape(shape))

    @property
    def weights(self) -> Array:
        return self.live.ravel()

    def smooth(self, probabilities: tuple[Array, ...], table: Array) -> Smoothed:
        start, transition = probabilities
        return smooth(start, transition, table.reshape(len(table), *self.live.shape), self.linked)

    def expect(self, probabilities: tuple[Array, ...], table: Array) -> tuple[Array, Any]:
        terms, posterior, transitions = self.smooth(probabilities, table)
        rows, first = posterior.reshape(table.shape), (self.live & ~self.linked).ravel()
        terms, rows = masked(terms, self.live, 0), masked(rows, self.weights[None], 0)
        return xp.sum(terms), ((xp.einsum("kn,n->k", rows, first.astype(rows.dtype)), transitions), rows)

    def guess(self, partition: Array, stickiness: Array) -> tuple[Any, Array]:
        """Return initial counts and responsibilities from a soft partition, (states, rows).

        The transitions are counted between neighbouring rows. `stickiness`, from 0 to 1, inflates the counts
        of staying in the same state.
        """
        rows = partition * self.weights[None]
        lanes = rows.reshape(-1, *self.live.shape)
        transitions = xp.einsum("ist,jst->ij", lanes[..., :-1], lanes[..., 1:] * self.linked[None, :, 1:])
        stay = xp.exp(3 * stickiness**2 * xp.eye(len(rows), dtype=rows.dtype))
        return (xp.sum(rows, axis=1), transitions * stay), rows


def masked(values: Array, keep: Array, fill: float) -> Array:
    """Return `values` with `fill` outside `keep`. If all are kept, the host makes no copy."""
    return values if xp.on_host and keep.all() else xp.where(keep, values, fill)


def pack(values: Array, live: Array) -> Array:
    """Put padded sequences end to end. The host also drops the padding, and uses a single lane."""
    return values[live] if xp.on_host else values.reshape(-1, *values.shape[2:])


def unpack(rows: Array, live: Array) -> Array:
    """Undo `pack`, with zeros for padding."""
    shape = live.shape + rows.shape[1:]
    if xp.on_host:
        return xp.set_at(xp.zeros(shape, rows.dtype), live, rows)
    return xp.where(xp.expand_dims(live, range(2, len(shape))), rows.reshape(shape), 0)
