"""What the fits of all latent models share."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast
from expfam_jax._src.base.display import Parts, Table
from expfam_jax._src.base.lookup import first_true
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.core.definition import Natural, check_trailing_shape
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.fit import Estimate
from expfam_jax._src.core.geometry import dimension
from expfam_jax._src.latent.inputs import is_missing
from expfam_jax._src.latent.model import Outcome, Restarts
from expfam_jax._src.solve.status import Status, tally, warn

_SHOWN = 12


@pytree
class LatentFit(Estimate):
    """The best of EM's restarts.

    Attributes:
        loglik: the log-likelihood of the observations, and of any labels that were given.
        objective: that plus the log prior, up to a constant. EM raises it.
        collapsed: which components had no optimum, if the status is NO_MLE.
        restarts: the `objective`, `status` and `steps` of each restart.
    """

    loglik: Array
    objective: Array
    nobs: Array
    collapsed: Array
    status: Array
    steps: Array
    restarts: Restarts

    def _describe(self) -> tuple[str, dict[str, Any]]:
        """Return a title, and the values to show for each component."""
        raise NotImplementedError

    def _check_one(self) -> None:
        if self.status.ndim:
            raise ValueError(
                "This is a batch of fits. Map over it: jax.vmap(lambda fit: fit.predict(x))(fits)."
            )

    def _view(self) -> Parts:
        if self.status.ndim:
            return [f"{self.status.size:,} of {type(self).__name__}: {tally(np.asarray(self.status))}"]
        (title, columns), count = self._describe(), len(self.collapsed)
        cells = [np.asarray(value) for value in jax.tree.leaves(list(columns.values()))]
        header = [name for name, value in columns.items() for _ in jax.tree.leaves(value)]
        rows = [[str(k), *(number(cell[k], 4) for cell in cells)] for k in range(min(count, _SHOWN))]
        lost = int(np.sum(np.asarray(self.restarts.status) == Status.NO_MLE))
        return [
            f"{title}, fitted to {number(self.nobs, 12)} observations",
            f"{Status(int(self.status)).name} in {self.steps} steps, log-likelihood {number(self.loglik, 8)}",
            Table(["", *header], rows, count > _SHOWN),
            *[f"{lost} of {len(self.restarts.status)} restarts collapsed."] * (lost > 0),
        ]


@pytree
class FamilyFit(LatentFit):
    """A fit whose components are members of one family. `theta` and `params` have a leading axis for them."""

    family: Family
    theta: Natural

    @classmethod
    def of(cls, family: Family, outcome: Outcome) -> Self:
        probabilities, theta = outcome.params
        return cls(*outcome[1:], family, family._form.layout.unravel(theta), *probabilities)

    @property
    def params(self) -> dict[str, Array]:
        """θ in the family's usual parameters."""
        return functools.reduce(lambda f, _: jax.vmap(f), self.status.shape, Family.to_params)(
            self.family, self.theta
        )

    def _free_components(self) -> int:
        return self.collapsed.shape[-1] * dimension(self.family._form)

    def _table(self, x: Any) -> Array:
        """Return each observation's log density under each component, which is 0 if it is missing."""
        self._check_one()
        x, rank = as_numbers(x, "x"), len(self.family.event_shape)
        check_trailing_shape(x, self.family.event_shape, "x", "the shape of one observation")
        x = cast(x, float_type(x, self.theta))
        table = self.family.log_prob(self.theta, jnp.expand_dims(x, x.ndim - rank))
        return jnp.where(is_missing(self.family._form, x)[..., None], 0, table)

    def _emit(self, key: Array, labels: Array) -> Array:
        return self.family.sample(key, jax.tree.map(lambda part: part[labels], self.theta))


def report_unexplained(total: Array, fill: str) -> None:
    """Warn of observations or sequences whose log probability is not finite."""
    for index in first_true(lost := ~(total > -np.inf)):
        warn(
            f"{entry('The input', index)} has no probability under any component "
            f"({int(lost.sum()):,} of {lost.size:,} have none), so its result is {fill}. It is outside the "
            "support, partly NaN, or unlike all training data: then fit with a prior= and a pseudo_count=.",
            RuntimeWarning,
        )
