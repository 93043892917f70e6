"""Components, a law of their labels and the data, as the EM loop takes them; and its restarts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base import progress
from expfam_jax._src.base.arrays import epsilon, full_precision
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.core.weighted import Sample
from expfam_jax._src.glm.weighted import Regression
from expfam_jax._src.latent.laws import Independent, Markov
from expfam_jax._src.latent.start import partition
from expfam_jax._src.solve.em import Run, attach_gradients, best_run, em, is_sound
from expfam_jax._src.special.totals import proportions, safe_log

_BLOCK_ENTRIES = 2**17


class Params(NamedTuple):
    probabilities: tuple[Array, ...]
    components: Any


class Restarts(NamedTuple):
    """How each restart ended. One that collapsed has the status NO_MLE and the objective NaN."""

    objective: Array
    status: Array
    steps: Array


class Outcome(NamedTuple):
    """The best restart."""

    params: Params
    loglik: Array
    objective: Array
    nobs: Array
    collapsed: Array
    status: Array
    steps: Array
    restarts: Restarts


@pytree
class Latent:
    """Its weights are the law's expected counts, and each row's weight in each component."""

    component: Sample | Regression
    law: Independent | Markov
    seen: Array
    """Which rows hold an observation."""
    allowed: Array
    """(components, rows): the labels that each row may have."""
    pseudo_count: Array

    @property
    def observed(self) -> Array:
        """Each row's weight, if it holds an observation."""
        return jnp.where(self.seen, self.law.weights, 0).astype(self.pseudo_count.dtype)

    def maximise(self, weights: tuple[Any, Array], previous: Params) -> tuple[Params, Array]:
        """Fit each component to its rows. One that has none, and no prior, is fitted to all of them."""
        counts, rows = weights[0], jnp.where(self.seen[None], weights[1], 0)
        if getattr(self.component, "prior", None) is None:
            empty = jnp.sum(rows, axis=1, keepdims=True) <= epsilon(rows) ** 2 * jnp.sum(self.observed)
            rows = jnp.where(empty, self.observed[None], rows)
        components, collapsed = jax.vmap(self.component.fit)(rows, previous.components)
        return Params(tuple(proportions(part + self.pseudo_count) for part in counts), components), collapsed

    def expect(self, params: Params) -> tuple[Array, Any]:
        table = jnp.where(self.seen[None], jax.vmap(self.component.log_prob)(params.components), 0)
        logs = tuple(map(safe_log, params.probabilities))
        return jax.value_and_grad(self.law.log_partition, (0, 1))(
            logs, jnp.where(self.allowed, table, -jnp.inf)
        )

    def penalty(self, params: Params) -> Array:
        logs = sum(jnp.sum(jnp.log(jnp.where(part > 0, part, 1))) for part in params.probabilities)
        return jnp.sum(jax.vmap(self.component.penalty)(params.components)) - self.pseudo_count * logs


@program("restarts", "shown")
@full_precision
def estimate(
    model: Latent,
    features: Array,
    key: Array,
    init: Params | None,
    limits: tuple[Array, Array],
    valid: Array,
    restarts: int,
    shown: bool,
) -> Outcome:
    """Run EM from `init`, or from random partitions of the rows by their `features`, and keep the best."""
    fixed, features, init = lax.stop_gradient((model, features.reshape(len(features), -1).T, init))
    count, tick = len(model.allowed), progress.ticker(shown)
    unknown = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), fixed.component.blank())
    valid &= (fixed.pseudo_count >= 0) & (jnp.sum(fixed.observed) > 0)

    def restart(number: Array) -> Run:
        if init is None:
            keys = jax.random.split(jax.random.fold_in(key, number))
            shares = partition(keys[0], number, features, fixed.observed, fixed.allowed)
            weights = fixed.law.guess(shares, keys[1])
        else:
            weights = fixed.expect(init)[1]
        blank = Params(tuple(part + jnp.nan for part in weights[0]), unknown)
        return em(fixed, weights, blank, tol=limits[0], max_steps=limits[1], valid=valid, tick=tick)

    numbers, block = jnp.arange(restarts), block_size(_BLOCK_ENTRIES) // model.allowed.size
    runs = (
        map_blocks(jax.vmap(restart), numbers, block)
        if min(block, restarts) > 1
        else lax.map(restart, numbers)
    )
    best = best_run(runs.objective, runs.status)
    run = jax.tree.map(lambda leaf: leaf[best], runs)
    if shown:
        progress.finish("steps", run.steps)
    history = Restarts(jnp.where(is_sound(runs.status), runs.objective, jnp.nan), runs.status, runs.steps)
    return Outcome(
        *attach_gradients(model, run), jnp.sum(model.observed), run.collapsed, run.status, run.steps, history
    )
