"""Maximise over missing labels under given class proportions, by the concave-convex procedure.

Labelling and fitting take turns. That finds only a local optimum, so the best of several starts is kept:
soft labels that are slowly cooled, and hard ones that were spread from the known labels or from seeds.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from expfam_jax._src.base.batching import choose, map_blocks
from expfam_jax._src.kernel.features import choose_landmarks
from expfam_jax._src.kernel.kernels import Kernel
from expfam_jax._src.kernel.laplace import MAX_STEPS, Setup
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.solve.status import is_converged

# At 1, soft labels are the model's own probabilities, and say nothing.
_COLDNESS = 1 + np.geomspace(0.02, 8, 60)
_MOST_HARD_ROUNDS = 50
_SWEEPS = 30
_RESTARTS = 4
_SEEDINGS = 6
_ANCHORS = 1000
_NEIGHBOURS = 6
_HOPS = 1000


class _State(NamedTuple):
    rounds: Array
    shares: Array
    point: Array
    prices: Array
    value: Array
    settled: Array


def impute(
    setup: Setup, kernel: Kernel, X: Array, allowed: Array, balance: Array, key: Array, tick: Any
) -> tuple[Array, Array]:
    """Return a label for each row, and whether they settled."""
    (criterion, likelihood, start, _, status), kernel, X, balance = lax.stop_gradient(
        (setup, kernel, X, balance)
    )
    live, valid, classes = likelihood.weights() > 0, is_converged(status), allowed.shape[1]
    weights = jnp.where(jnp.sum(allowed, axis=1) > 1, likelihood.weights(), 0)
    quotas, coldness = balance * jnp.sum(weights), jnp.asarray(_COLDNESS, X.dtype)
    unguided = jnp.all(allowed | ~live[:, None])

    def turn(state: _State) -> _State:
        rows = criterion.likelihood.rows._replace(statistic=state.shares[:, 1:])
        own = criterion.with_likelihood(dataclasses.replace(criterion.likelihood, rows=rows))
        point = search(own, state.point, Limits(MAX_STEPS, valid=valid, tick=tick, refit=True)).point
        logits = jnp.pad(likelihood.through_link(own.predictor(point)), ((0, 0), (1, 0)))
        scores, soft = jnp.where(allowed, logits, -jnp.inf), state.rounds < len(coldness)
        cold = coldness[jnp.minimum(state.rounds, len(coldness) - 1)]
        prices = lax.cond(
            soft,
            lambda: _soft_prices(cold * scores, cold * state.prices, weights, quotas) / cold,
            lambda: _hard_prices(scores, state.prices, weights, quotas),
        )
        scores += prices[None]
        hard = jax.nn.one_hot(jnp.argmax(scores, axis=1), classes, dtype=X.dtype)
        shares = jnp.where(soft, jax.nn.softmax(cold * scores, axis=1), hard)
        value = own.value_and_grad(point)[0]
        # The last state must hold labels that were fitted, and hard.
        stuck = jnp.all((shares == state.shares) | ~live[:, None]) | (value >= state.value)
        settled = (state.rounds > len(coldness)) & stuck
        value = jnp.where(state.rounds > len(coldness), value, jnp.inf)
        return _State(
            state.rounds + 1, jnp.where(settled, state.shares, shares), point, prices, value, settled
        )

    def unfinished(state: _State) -> Array:
        return valid & ~state.settled & (state.rounds < len(coldness) + _MOST_HARD_ROUNDS)

    spread = jnp.where(allowed, balance[None] + jnp.finfo(X.dtype).eps, 0)
    spread /= jnp.sum(spread, axis=1, keepdims=True)
    none = _State(jnp.int32(0), spread, start, 0 * balance, jnp.array(jnp.inf, X.dtype), jnp.array(False))

    reached = jnp.where(allowed, _propagate(kernel, X, allowed, live, key), -jnp.inf)
    reached += _hard_prices(reached, 0 * balance, weights, quotas)[None]
    nearest = jax.nn.one_hot(jnp.argmax(reached, axis=1), classes, dtype=X.dtype)

    def restart(carried: tuple[Array, _State]) -> tuple[Array, _State]:
        count, best = carried
        seeded = _clusters(kernel, X, weights, balance, jax.random.fold_in(key, count))
        # The first start skips the soft rounds, which can wash out a good labelling.
        shares = jnp.where(unguided, seeded, jnp.where(count == 0, nearest, spread))
        first = none._replace(rounds=jnp.int32(len(coldness)) * (count == 0), shares=shares)
        end = lax.while_loop(unfinished, turn, first)
        return count + 1, choose((count == 0) | (end.value < best.value), end, best)

    restarts = jnp.where(unguided, _RESTARTS, 2)
    _, best = lax.while_loop(lambda carried: carried[0] < restarts, restart, (jnp.int32(0), none))
    return jnp.argmax(best.shares, axis=1).astype(jnp.int32), best.settled


def _propagate(kernel: Kernel, X: Array, allowed: Array, live: Array, key: Array) -> Array:
    """Return how much of each known label reaches each row, by a random walk over its nearest anchors."""
    rows = jnp.arange(len(X)) if len(X) <= _ANCHORS else choose_landmarks(X, live, _ANCHORS, key)
    anchors, count = X[rows], min(_NEIGHBOURS, len(rows))
    sizes = jnp.where(live[rows], kernel._diagonal(anchors), jnp.inf)
    near = map_blocks(lambda X: lax.top_k(2 * kernel._gram(X, anchors) - sizes[None], count)[1], X, _ANCHORS)

    def collect(values: Array) -> Array:
        sent = jnp.repeat(jnp.where(live[:, None], values, 0), count, axis=0)
        return jax.ops.segment_sum(sent, near.ravel(), len(rows))

    degrees, options = jnp.maximum(collect(jnp.ones_like(X[:, :1])), 1), jnp.sum(allowed, 1, keepdims=True)
    known = (allowed & (options == 1)).astype(X.dtype)

    def hop(_: Array, shares: Array) -> Array:
        return jnp.where(options == 1, known, allowed * jnp.mean((collect(shares) / degrees)[near], axis=1))

    return lax.fori_loop(0, _HOPS, hop, known)


def _clusters(kernel: Kernel, X: Array, weights: Array, balance: Array, key: Array) -> Array:
    """Label each row by the nearest of some scattered rows. Larger groups get the larger classes."""

    def scatter(key: Array) -> tuple[Array, Array]:
        seeds = X[choose_landmarks(X, weights > 0, len(balance), key)]
        return seeds, jax.vmap(lambda seed: jnp.sum((X - seed[None]) ** 2, axis=1), out_axes=1)(seeds)

    seeds, gaps = lax.map(scatter, jax.random.split(key, _SEEDINGS))
    tightest = jnp.argmin(jnp.min(gaps, axis=2) @ weights)
    seeds, gaps = seeds[tightest], gaps[tightest]
    # Far from every seed the kernel vanishes, and plain distance decides.
    likeness = 2 * kernel._gram(X, seeds) - kernel._diagonal(seeds)[None]
    tied = likeness >= jnp.max(likeness, axis=1, keepdims=True)
    groups = jax.nn.one_hot(jnp.argmin(jnp.where(tied, gaps, jnp.inf), axis=1), len(balance), dtype=X.dtype)
    return groups[:, jnp.argsort(weights @ groups)[jnp.argsort(jnp.argsort(balance))]]


def _soft_prices(scores: Array, prices: Array, weights: Array, quotas: Array) -> Array:
    """Return what to add to each class's scores for their softmax to fill the quotas (Sinkhorn)."""
    tiny = jnp.finfo(scores.dtype).tiny

    def sweep(_: Array, prices: Array) -> Array:
        shares = jax.nn.log_softmax(scores + prices[None], axis=1)
        filled = logsumexp(shares + jnp.log(weights + tiny)[:, None], axis=0)
        return prices + jnp.where(jnp.isfinite(filled), jnp.clip(jnp.log(quotas + tiny) - filled, -1, 1), 0)

    return lax.fori_loop(0, _SWEEPS, sweep, prices)


def _hard_prices(scores: Array, prices: Array, weights: Array, quotas: Array) -> Array:
    """The same for their argmax. Each class in turn gets the price at which just its quota chooses it."""
    classes = len(quotas)

    def set_price(turn: Array, prices: Array) -> Array:
        k = turn % classes
        rival = jnp.max(jnp.where((jnp.arange(classes) == k)[None], -jnp.inf, scores + prices[None]), axis=1)
        needed = jnp.where(weights > 0, rival - scores[:, k], jnp.inf)
        finite = jnp.where(jnp.isfinite(needed), needed, prices[k])
        order = jnp.argsort(needed)
        marks = jnp.concatenate(
            [jnp.min(finite)[None] - 1, needed[order], jnp.full(1, jnp.inf, needed.dtype)]
        )
        marks = jnp.minimum(marks, jnp.max(finite) + 1)
        taken = jnp.sum((jnp.cumsum(weights[order]) - weights[order] / 2 < quotas[k]) & (weights[order] > 0))
        return prices.at[k].set((marks[taken] + marks[taken + 1]) / 2)

    return lax.fori_loop(0, _SWEEPS * classes, set_price, prices)
