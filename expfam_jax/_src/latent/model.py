"""A latent model in the form that the EM loop takes: its components, its labels' law and its data."""

from typing import Any, NamedTuple

from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.family.weighted import Sample
from expfam_jax._src.glm.weighted import Regression
from expfam_jax._src.latent.laws import Independent, Markov, masked
from expfam_jax._src.special.totals import proportions


class Params(NamedTuple):
    probabilities: tuple[Array, ...]
    components: Any


@pytree
class Latent:
    """The E-step and M-step of a mixture or an HMM.

    The `weights` that pass between them are a pair: the law's expected counts, and each row's weight in each
    component.
    """

    component: Sample | Regression
    law: Independent | Markov
    seen: Array
    """Which rows hold an observation."""
    allowed: Array
    """(components, rows): the labels that each row may have."""
    pseudo_count: Array
    possible: tuple[Array, ...] | None = None
    """Masks of the law's probabilities that may be positive, or None if all may."""

    @property
    def observed(self) -> Array:
        """Each row's weight, or 0 if its observation is missing."""
        return xp.where(self.seen, self.law.weights, 0).astype(self.pseudo_count.dtype)

    def maximise(self, weights: tuple[Any, Array], previous: Params) -> tuple[Params, Array]:
        """Do the M-step. Return the parameters, and which components have no maximum-likelihood estimate.

        A component with no weight and no prior is fitted to all the rows.
        """
        counts, rows = weights[0], masked(weights[1], self.seen[None], 0)
        if getattr(self.component, "prior", None) is None:
            totals = xp.sum(rows, axis=1, keepdims=True)
            empty = totals <= epsilon(rows) ** 2 * xp.sum(totals)
            rows = only_if(xp.any(empty), lambda: xp.where(empty, self.observed[None], rows), rows)
        components, collapsed = xp.vmap(self.component.fit)(rows, previous.components)
        possible = self.possible or (True,) * len(counts)
        return Params(tuple(map(self._probabilities, counts, possible)), components), collapsed

    def _probabilities(self, counts: Array, possible: Array | bool) -> Array:
        """Normalise the smoothed counts. A row of zeros becomes uniform over its possible entries."""
        counts = xp.where(possible, counts + self.pseudo_count, 0)
        return proportions(xp.where(xp.sum(counts, axis=-1, keepdims=True) == 0, possible, counts))

    def expect(self, params: Params) -> tuple[Array, Any]:
        """Do the E-step. Return the log-likelihood and the `weights`."""
        table = masked(xp.vmap(self.component.log_prob)(params.components), self.seen[None], 0)
        return self.law.expect(params.probabilities, masked(table, self.allowed, -xp.inf))

    def penalty(self, params: Params) -> Array:
        """Return minus the log prior of the components and the probabilities, up to a constant."""
        logs = sum(xp.sum(xp.log(xp.where(part > 0, part, 1))) for part in params.probabilities)
        return xp.sum(xp.vmap(self.component.penalty)(params.components)) - self.pseudo_count * logs
