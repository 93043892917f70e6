"""Max-margin training, as a sequence of smooth fits: the exponential method of multipliers.

The largest score + cost over paths is the largest mean of it over distributions on paths. Each round takes
that largest mean less KL(new ‖ last) / β, which is a log-partition function, and calls `minimize`.
The distributions are chains whose weights add up round by round, so a vector of coefficients stores them.
The KL vanishes at the solution, which is that of the margin loss itself, however smooth each round was.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.chain import margins, paths, sums
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.crf.corpus import Corpus, flatten
from expfam_jax._src.crf.criteria import criterion
from expfam_jax._src.crf.options import Options
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.solve.status import Status, as_status

_STEPS = 20_000
_ROUNDS = 200
_SHARPEST = 1000
_RUNNING = -1


@pytree
class _Round:
    """The smooth loss of one round."""

    corpus: Corpus
    history: Array
    """Σ β · coefficients over the rounds before."""
    paid: Array
    """Σ β · margin, this round included."""
    beta: Array
    cost: str = static()

    def slopes(self, coef: Array) -> tuple[Array, Array]:
        def terms(allowed: Array, chains: Chains) -> Array:
            rivals = margins.with_cost(chains, allowed, self.cost, self.paid)
            return -sums.log_prob(chains, allowed, self.corpus.partial, rivals)

        value, gradient = self.corpus.slopes(terms, self.history + self.beta * coef)
        return value / self.beta, gradient

    def horizon(self, step: Array) -> Array:
        return self.corpus.horizon(step)

    def assess(self, coef: Array, margin: Array) -> tuple[Array, Array]:
        """Return the margin loss, and the duality gap: how far the mean score falls short of the best."""

        def shortfall(hard: Chains, soft: Chains) -> tuple[Array, Array]:
            def partition(unary: Array, transition: Array) -> Array:
                return sums.in_log_space(Chains(unary, transition, soft.linked))

            scores = tuple(jnp.where(a > -jnp.inf, a, 0) for a in (hard.unary, hard.transition))
            best = hard.along(paths.best(hard))
            return best, best - jax.jvp(partition, (soft.unary, soft.transition), scores)[1]

        def terms(allowed: Array, hard: Chains, soft: Chains) -> tuple[Array, Array]:
            rivals = (
                margins.with_cost(c, allowed, self.cost, m) for c, m in ((hard, margin), (soft, self.paid))
            )
            best, gap = shortfall(*rivals)
            if not self.corpus.partial:
                return best - hard.along(jnp.argmax(allowed, -1)), gap
            truth, doubt = shortfall(hard.clamped(allowed), soft.clamped(allowed))
            return best - truth, gap + doubt

        return self.corpus.total(terms, coef, self.history + self.beta * coef)


class _State(NamedTuple):
    coef: Array
    history: Array
    total: Array
    """Σ β over the rounds so far."""
    objective: Array
    gap: Array
    steps: Array
    rounds: Array
    status: Array


def train(
    corpus: Corpus, options: Options, valid: Array, tol: Array | float, tick: Callable[[], None] | None
) -> tuple[Array, Array, Array, Array]:
    """Return the coefficients, the objective, the status and the steps. `tol` bounds the relative gap."""
    zeros, unit = flatten(corpus.zeros()), jnp.where(options.margin > 0, options.margin, 1)
    max_steps = _STEPS if options.max_steps is None else options.max_steps
    base = criterion(_Round(corpus, zeros, unit, unit, options.cost), corpus, options)

    def turn(state: _State) -> _State:
        # A larger β gains more in a round, and makes the round harder. Each need only be as exact as the gap.
        beta = jnp.clip(state.total / 2, 1 / unit, _SHARPEST / unit)
        loss = _Round(corpus, state.history, (state.total + beta) * options.margin, beta, options.cost)
        aim = jnp.maximum(tol * state.objective, state.gap / 3) / 4
        limits = Limits(max_steps - state.steps, aim, first="lbfgs", tick=tick, bounded=True)
        found = search(dataclasses.replace(base, loss=loss), state.coef, limits)
        objective, gap = loss.assess(found.point, options.margin)
        objective += base.penalty.value(found.point)
        steps, rounds, goal = state.steps + found.steps, state.rounds + 1, tol * objective + 1e-6 * unit
        status = jnp.where((rounds < _ROUNDS) & jnp.isfinite(gap), _RUNNING, as_status(Status.STALLED))
        status = jnp.where(steps >= max_steps, as_status(Status.MAX_STEPS), status)
        arrived = (found.status == Status.CONVERGED.value) & (gap + aim / 2 <= goal)
        status = jnp.where(arrived, as_status(Status.CONVERGED), status)
        history = state.history + beta * found.point
        return _State(found.point, history, state.total + beta, objective, gap, steps, rounds, status)

    rough, count = 0.1 * unit * jnp.sum(corpus.blocks.live & ~corpus.blocks.linked), jnp.int32(0)
    status = jnp.where(valid, _RUNNING, as_status(Status.INVALID_DATA))
    first = _State(zeros, zeros, 0 * unit, rough, rough, count, count, status)
    end = lax.while_loop(lambda state: state.status == _RUNNING, turn, first)
    return end.coef, end.objective, end.status, end.steps
