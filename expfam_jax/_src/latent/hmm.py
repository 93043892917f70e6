"""A fitted hidden Markov model."""

from typing import Any

import jax
from jax import Array

from expfam_jax._src.base.arrays import cast, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.precision import eager, keeps_float64
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.chain import functions
from expfam_jax._src.chain.inputs import is_length, live_positions
from expfam_jax._src.latent.inputs import columns_of, read_sequences
from expfam_jax._src.latent.laws import Markov, pack, unpack
from expfam_jax._src.latent.result import FamilyFit, over_data, report_unexplained
from expfam_jax._src.special.totals import safe_log


@pytree
class HMMFit(FamilyFit):
    """A hidden Markov model with K states, fitted by `fit_hmm`.

    Its methods take `x` and `lengths` as `fit_hmm` does: one sequence of shape (T, *event_shape), or padded
    sequences of shape (sequences, T, *event_shape) and their lengths. `loglik`, `objective`, `collapsed` and
    `restarts` are as in `MixtureFit`.

    >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), [1, 3, 28, 32], 2, labels=[0, 0, 1, 1])
    >>> fit.transition.round(3).tolist()
    [[0.5, 0.5], [0.0, 1.0]]

    Attributes:
        start: (K,), the probabilities of the first state.
        transition: (K, K), where entry (i, j) is the probability of moving from state i to state j.
        theta: the natural parameters of the emissions, with a leading axis over the states.
    """

    start: Array
    transition: Array

    def _parameter_count(self) -> int:
        return self._free_components() + self.start.shape[-1] ** 2 - 1

    def _describe(self) -> tuple[str, dict[str, Any]]:
        title = f"Hidden Markov model of {len(self.start)} {self.family.name} states"
        return title, {"start": self.start.round(4), "transition": self.transition.round(4), **self.params}

    def _read(self, x: Any, lengths: Any) -> tuple[Array, Any, Any]:
        """Return the packed positions' log densities, which positions are not padding, and the lengths."""
        self._check_one()
        columns_of(self.family._form, x, self)
        x, lengths = read_sequences(self.family._form, x, lengths)
        live = live_positions(lengths, x.shape[lengths.ndim])
        x, live = (x, live) if lengths.ndim else (x[None], live[None])
        table = xp.where(pack(live, live)[None], self._table(pack(x, live)), 0)
        return table, live, lengths

    def _smooth(self, x: Any, lengths: Any) -> tuple[Array, Array]:
        """Return each sequence's log probability and posterior. Both are NaN if its length is invalid."""
        table, live, lengths = self._read(x, lengths)
        terms, posterior = _smooth((self.start, self.transition), table, live)
        nan_if_invalid = xp.where(is_length(lengths, live.shape[1]), 0, xp.nan).astype(table.dtype)
        posterior = posterior.reshape(lengths.shape + posterior.shape[1:])
        log_prob = xp.sum(terms, axis=1).reshape(lengths.shape)
        return log_prob + nan_if_invalid, posterior + nan_if_invalid[..., None, None]

    @over_data
    def log_prob(self, x: Any, lengths: Any = None) -> Array:
        """Return the log-likelihood of each sequence: a scalar for one sequence, or else (sequences,).

        >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), [1, 3, 28, 32], 2, labels=[0, 0, 1, 1])
        >>> round(float(fit.log_prob([0, 0])), 3)  # log(e⁻² · ½ · e⁻²)
        -4.693
        """
        return self._smooth(x, lengths)[0]

    @over_data
    def posterior(self, x: Any, lengths: Any = None) -> Array:
        """Return the probability of each state at each position, given the whole sequence.

        The shape is (T, K), or (sequences, T, K) with 0 past each length.

        >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), [1, 3, 28, 32], 2, labels=[0, 0, 1, 1])
        >>> fit.posterior([2, 30]).round(3).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        _, posterior = self._smooth(x, lengths)
        report_unexplained(posterior, (-2, -1), "NaN")
        return posterior

    @over_data
    def predict(self, x: Any, lengths: Any = None) -> Array:
        """Return the most probable sequence of states, by the Viterbi algorithm.

        The shape is (T,), or (sequences, T) with −1 past each length.

        >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), [1, 3, 28, 32], 2, labels=[0, 0, 1, 1])
        >>> fit.predict([2, 0, 25]).tolist()
        [0, 0, 1]
        """
        table, live, lengths = self._read(x, lengths)
        unary = unpack(table.T, live).reshape(*lengths.shape, live.shape[1], -1)
        path, score = functions.viterbi(unary, safe_log(self.transition), lengths, start=safe_log(self.start))
        report_unexplained(score, (), "−1")
        return path

    @eager("self")
    def _draw_path(self, key: Array, length: int) -> Array:
        unary = xp.zeros((length, len(self.start)), self.start.dtype)
        return functions.sample(key, unary, safe_log(self.transition), start=safe_log(self.start))

    @keeps_float64
    def sample(self, key: Array, n: int, *, with_labels: bool = False) -> Any:
        """Draw one sequence from the model.

        >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), [1, 3, 28, 32], 2, labels=[0, 0, 1, 1])
        >>> fit.sample(jax.random.key(0), 5).shape
        (5,)

        Args:
            key: a JAX random key.
            n: the length of the sequence.
            with_labels: whether to also return the hidden states.

        Returns:
            An array of shape (n, *event_shape), or with `with_labels` the pair (observations, states).
        """
        self._check_one()
        path_key, emission_key = jax.random.split(read_request(key, ())[0])
        path = self._draw_path(path_key, check_size("n", n, 0))
        draws = self._emit(emission_key, path)
        return (draws, path) if with_labels else draws


@program()
@full_precision
def _smooth(probabilities: tuple[Array, Array], table: Array, live: Array) -> tuple[Array, Array]:
    terms, posterior, _ = Markov.of(live).smooth(cast(probabilities, table.dtype), table)
    return unpack(terms.ravel(), live), unpack(posterior.reshape(table.shape).T, live)
