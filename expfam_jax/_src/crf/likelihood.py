"""Training by likelihood."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.chain import sums
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.crf.corpus import Corpus, flatten
from expfam_jax._src.crf.criteria import criterion
from expfam_jax._src.crf.options import Options
from expfam_jax._src.regression.minimize import Limits, minimize, search
from expfam_jax._src.solve.implicit import mark_failure
from expfam_jax._src.solve.status import is_converged

_STEPS = 2000


class Effort(NamedTuple):
    """How exact a fit is to be, and what is known of it beforehand."""

    exact: bool
    """Whether to go on to the limit of the precision, as derivatives need."""
    penalised: bool = False


@pytree
class _Surprise:
    """The labels' negative log-likelihood."""

    corpus: Corpus
    stiffness: Array | None = None
    """A ridge on the `level`, which is 0 at the optimum under l2 anyway. It keeps the Hessian definite."""

    def _terms(self, allowed: Array, chains: Chains) -> Array:
        return -sums.log_prob(chains, allowed, self.corpus.partial)

    def value(self, coef: Array) -> Array:
        return self.corpus.total(self._terms, coef)

    @jax.jit  # Traced once, for all the loops that use it.
    def value_and_grad(self, coef: Array) -> tuple[Array, Array]:
        value, gradient = self.corpus.value_and_grad(self._terms, coef)
        if self.stiffness is None:
            return value, gradient
        level = self.corpus.level(coef)
        return value + jnp.sum(self.stiffness * level**2) / 2, gradient + self.stiffness * level

    def recession_slope(self, step: Array) -> Array:
        return self.corpus.recession_slope(step)


def train(
    corpus: Corpus, options: Options, valid: Array, effort: Effort, tick: Callable[[], None] | None
) -> tuple[Array, Array, Array, Array]:
    """Return the coefficients, the objective, the status and the steps."""
    objective, start, tol = (
        criterion(_Surprise(corpus), corpus, options),
        flatten(corpus.zeros()),
        options.tol,
    )
    bounded = effort.penalised and not effort.exact
    if not bounded:
        stiffness = jax.lax.stop_gradient(objective.diagonal) * (options.l1 is None or options.l1 == 0)
        objective = dataclasses.replace(objective, loss=_Surprise(corpus, stiffness))
    if tol is None and bounded:
        # A small corpus can afford many digits.
        millions = jnp.sum(corpus.blocks.live).astype(start.dtype) / 1e6
        tol = millions * jnp.minimum(millions, 1)
    max_steps = _STEPS if options.max_steps is None else options.max_steps
    # With no penalty there is often no optimum. Newton's steps show that long before L-BFGS would end.
    limits = Limits(max_steps, tol, valid, "lbfgs", tick, bounded=bounded, skip_first=options.unpenalised)
    if effort.exact:
        solution, objective = minimize(objective, start, limits)
    else:
        solution = search(objective, start, limits)
    coef = solution.point
    value = cast(_Surprise, objective.loss).value(coef) + objective.penalty.value(coef)
    coef, value = mark_failure(is_converged(solution.status), (coef, value), (corpus.design, options))
    return coef, value, solution.status, solution.steps
