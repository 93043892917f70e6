"""The averaged perceptron. It updates wherever the true path fails to beat every other."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.chain import margins, paths
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.crf.corpus import Corpus, Weights, flatten
from expfam_jax._src.crf.options import Options
from expfam_jax._src.solve.status import Status, as_status

# By default it takes as many passes as make this many tokens, within these limits.
_TOKENS, _FEWEST_PASSES, _MOST_PASSES = 1_000_000, 25, 5_000
_HALVINGS = 20


class _State(NamedTuple):
    weights: Weights
    lag: Weights
    """Σ time · update. The mean of the weights so far is `weights` − `lag` / time."""
    passes: Array
    mistakes: Array
    """In the last pass."""


def train(
    corpus: Corpus, options: Options, valid: Array, tick: Callable[[], None] | None
) -> tuple[Array, Array, Array, Array]:
    """Return the coefficients, their loss, the status and the number of passes."""
    count = len(corpus.allowed)
    dtype, most = corpus.rules.transition.dtype, options.max_steps
    if most is None:
        most = jnp.clip(_TOKENS // jnp.maximum(jnp.sum(corpus.blocks.live), 1), _FEWEST_PASSES, _MOST_PASSES)

    def update(state: _State, turn: tuple[Array, Array]) -> tuple[_State, None]:
        (number, time), (transition, own) = turn, state.weights
        block, allowed = jax.tree.map(lambda a: a[number], (corpus.blocks, corpus.allowed))
        part = corpus.design.part(number, corpus.block_size)
        chains = corpus.chains(block, scores := part.matvec(own), transition)
        guess, mistakes = _contest(allowed, chains)

        # A score is linear, so its gradient counts the features along the path.
        def lead(unary: Array, transition: Array) -> Array:
            free = corpus.chains(block, unary, transition)
            return jnp.sum(free.along(margins.truth(chains, allowed, corpus.partial)) - free.along(guess))

        unary, between = jax.grad(lead, (0, 1))(jnp.zeros_like(scores), transition)

        def add(weights: Weights, times: Array | int) -> Weights:
            return weights[0] + times * between, part.add(weights[1], times * unary)

        return _State(
            add(state.weights, 1), add(state.lag, time), state.passes, state.mistakes + mistakes
        ), None

    def one_pass(state: _State) -> _State:
        if tick is not None:
            tick()
        order = jax.random.permutation(jax.random.key(state.passes), jnp.arange(count, dtype=jnp.int32))
        times = state.passes.astype(dtype) * count + jnp.arange(count, dtype=dtype)
        fresh = state._replace(passes=state.passes + 1, mistakes=jnp.int32(0))
        return lax.scan(update, fresh, (order, times))[0]

    first = _State(corpus.zeros(), corpus.zeros(), jnp.int32(0), jnp.int32(1))
    end = lax.while_loop(lambda state: valid & (state.mistakes > 0) & (state.passes < most), one_pass, first)
    lag = flatten(end.lag) / jnp.maximum(end.passes.astype(dtype) * count, 1)
    coef, loss = _settle(corpus, flatten(end.weights), lag, end.mistakes == 0)
    status = jnp.where(end.mistakes == 0, as_status(Status.CONVERGED), as_status(Status.MAX_STEPS))
    status = jnp.where(jnp.isfinite(loss), status, as_status(Status.STALLED))
    return coef, loss, jnp.where(valid, status, as_status(Status.INVALID_DATA)), end.passes


def _contest(allowed: Array, chains: Chains) -> tuple[Array, Array]:
    """Return the best path, with ties going against the labels, and how many of its states they exclude."""
    guess = paths.best(chains, allowed)
    return guess, jnp.sum(~jnp.take_along_axis(allowed, guess[..., None], -1), dtype=jnp.int32)


def _settle(corpus: Corpus, last: Array, lag: Array, separated: Array) -> tuple[Array, Array]:
    """Return the mean weights and their loss. If the last ones make no mistake, nor do these.

    Further passes would only draw the mean towards the last, and doubling their number halves the `lag`.
    """

    def terms(allowed: Array, chains: Chains) -> tuple[Array, Array]:
        guess, mistakes = _contest(allowed, chains)
        return chains.along(guess) - chains.along(margins.truth(chains, allowed, corpus.partial)), mistakes

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tries = state[0]
        coef = last - jnp.where(tries < _HALVINGS, 0.5 ** tries.astype(last.dtype), 0) * lag
        loss, mistakes = corpus.total(terms, coef)
        return tries + 1, separated & (mistakes > 0) & (tries < _HALVINGS), coef, loss

    first = jnp.int32(0), jnp.array(True), last, jnp.zeros((), last.dtype)
    return lax.while_loop(lambda state: state[1], attempt, first)[2:]  # type: ignore[arg-type]
