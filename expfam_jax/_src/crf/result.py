"""A fitted CRF on dense features."""

from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import full_precision
from expfam_jax._src.base.backend import jit_if_traced, xp
from expfam_jax._src.base.display import Parts, Table
from expfam_jax._src.base.labels import check_column_names
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import number
from expfam_jax._src.chain import functions
from expfam_jax._src.chain.inputs import check_sequences, live_positions
from expfam_jax._src.crf.features import read_features
from expfam_jax._src.kernel.features import FeatureMap
from expfam_jax._src.solve.status import Result, Status, tally

_SHOWN = 12
over_features = eager("self", "X")


@pytree
class CRFFit(Result):
    """A linear-chain conditional random field with K states, fitted by `ef.crf.fit`.

    Its methods take features `X` of shape (sequences, T, p), or (T, p) for one sequence, and the `lengths` of
    padded sequences.

    Attributes:
        coef: (p, K) weights, so that the states' scores are `X @ coef`. With a kernel, they are the weights
            of the kernel's features.
        transition: (K, K), where entry (i, j) is the score of moving from state i to state j. It is −inf
            where forbidden.
        start: (K,), −inf at the states in which a sequence may not start, and otherwise 0.
        end: (K,), the same for the states in which it may not end.
        objective: the loss summed over the sequences, plus the penalty.
    """

    coef: Array
    transition: Array
    start: Array
    end: Array
    objective: Array
    status: Array
    steps: Array
    _features: FeatureMap | None
    _columns: int = static()
    loss: str = static()
    _names: tuple[str, ...] | None = static(default=None)

    @over_features
    def unary(self, X: Any, lengths: Any = None) -> Array:
        """Return the score of each state at each position, to pass to the functions of `ef.chain`.

        The shape is (..., T, K), with 0 in the padding.

        >>> X = jnp.array([[[1.0], [0.5], [-1.0]], [[-1.0], [-0.5], [1.0]]])
        >>> ef.crf.fit(X, [[1, 1, 0], [0, 0, 1]], 2).unary(X).shape
        (2, 3, 2)
        """
        self._check_one()
        check_column_names(X, self._names)
        X, lengths = read_features(X, lengths, self._columns)
        return _unary(self, X, lengths)

    @over_features
    def predict(self, X: Any, lengths: Any = None) -> Array:
        """Return the most probable states of each sequence, with shape (..., T) and −1 past each length.

        >>> X = jnp.array([[[1.0], [0.5], [-1.0]], [[-1.0], [-0.5], [1.0]]])
        >>> ef.crf.fit(X, [[1, 1, 0], [0, 0, 1]], 2).predict(X, lengths=[3, 2]).tolist()
        [[1, 1, 0], [0, 0, -1]]
        """
        return functions.viterbi(self.unary(X, lengths), self.transition, lengths, **self._ends)[0]

    @over_features
    def marginals(self, X: Any, lengths: Any = None) -> Array:
        """Return the probability of each state at each position: (..., T, K), with 0 past each length.

        >>> X = jnp.array([[[1.0], [0.5], [-1.0]], [[-1.0], [-0.5], [1.0]]])
        >>> print(ef.crf.fit(X, [[1, 1, 0], [0, 0, 1]], 2).marginals(X)[0, 0].round(1))
        [0.2 0.8]
        """
        return functions.marginals(self.unary(X, lengths), self.transition, lengths, **self._ends)

    @over_features
    def log_prob(self, X: Any, labels: Any, lengths: Any = None) -> Array:
        """Return the log probability of each sequence's labels given its features, with shape (...).

        `labels` are as in `ef.crf.fit`, so they may be partial.

        >>> X = jnp.array([[[1.0], [0.5], [-1.0]], [[-1.0], [-0.5], [1.0]]])
        >>> fit = ef.crf.fit(X, [[1, 1, 0], [0, 0, 1]], 2)
        >>> print(jnp.exp(fit.log_prob(X, [[1, -1, -1], [1, -1, -1]])).round(1))
        [0.8 0.2]
        """
        check_sequences(labels, lengths, X=X)
        return functions.log_prob(self.unary(X, lengths), self.transition, labels, lengths, **self._ends)

    @property
    def _ends(self) -> dict[str, Array]:
        return {"start": self.start, "end": self.end}

    def _view(self) -> Parts:
        states, kind = self.coef.shape[-1], "kernel " * (self._features is not None) + self._kind()
        title = f"{kind[0].upper()}{kind[1:]} of {states} states on {self._columns} features, by {self.loss}"
        if self.status.ndim:
            return [f"{title}: {tally(np.asarray(self.status))}"]
        ending = (
            f"{Status(int(self.status)).name} in {self.steps} steps, objective {number(self.objective, 8)}"
        )
        if self.transition is None:
            return [title, ending]
        shown = np.asarray(self.transition)[:_SHOWN, :_SHOWN]
        rows = [[str(state), *(number(score, 3) for score in row)] for state, row in enumerate(shown)]
        return [title, ending, Table(["from \\ to", *map(str, range(len(shown)))], rows, states > _SHOWN)]

    def _kind(self) -> str:
        return "chain CRF"


@jit_if_traced
@full_precision
def _unary(fit: CRFFit, X: Array, lengths: Array) -> Array:
    live = live_positions(lengths, X.shape[-2])
    rows = xp.where(live[..., None], X, 0).reshape(-1, X.shape[-1]).astype(fit.coef.dtype)
    scores = (rows if fit._features is None else fit._features(rows)) @ fit.coef
    scores = xp.where(xp.all(xp.isfinite(rows), axis=1, keepdims=True), scores, xp.nan)
    return xp.where(live[..., None], scores.reshape(*live.shape, scores.shape[1]), 0)
