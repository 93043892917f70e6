"""What the fits of all latent models share."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, full_precision, select
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_lanes
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts, Table
from expfam_jax._src.base.lookup import first_true
from expfam_jax._src.base.precision import eager, float_type
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.canonical.definition import Natural
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.geometry import dimension
from expfam_jax._src.family.family import Family
from expfam_jax._src.family.fit import Estimate, params_of
from expfam_jax._src.family.weighted import log_densities
from expfam_jax._src.latent.inputs import is_missing, with_stand_ins
from expfam_jax._src.latent.search import Outcome, Restarts
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.solve.status import Status, tally, warn

_SHOWN = 12

over_data = eager("self", "x", "X", "y")
"""The decorator that chooses a method's backend and precision as an eager fit does."""


@pytree
class LatentFit(Estimate):
    """The best of EM's restarts.

    Attributes:
        loglik: the log-likelihood of the observations, and of any labels that were given.
        objective: what EM maximises, which is `loglik` plus the log prior, up to a constant.
        collapsed: which components had no optimum, if the status is `NO_MLE`.
        restarts: the `objective`, `status` and `steps` of each restart.
    """

    loglik: Array
    objective: Array
    nobs: Array
    collapsed: Array
    status: Array
    steps: Array
    restarts: Restarts

    @property
    def _components(self) -> int:
        return self.collapsed.shape[-1]

    def _describe(self) -> tuple[str, dict[str, Any]]:
        """Return a title, and the values to show for each component."""
        raise NotImplementedError

    def _view(self) -> Parts:
        if self.status.ndim:
            return [f"{self.status.size:,} of {type(self).__name__}: {tally(np.asarray(self.status))}"]
        (title, columns), count = self._describe(), len(self.collapsed)
        cells = [np.asarray(value) for value in jax.tree.leaves(list(columns.values()))]
        header = [name for name, value in columns.items() for _ in jax.tree.leaves(value)]
        rows = [[str(k), *(number(cell[k], 4) for cell in cells)] for k in range(min(count, _SHOWN))]
        collapsed = int(np.sum(np.asarray(self.restarts.status) == Status.NO_MLE))
        return [
            f"{title}, fitted to {number(self.nobs, 12)} observations",
            f"{Status(int(self.status)).name} in {self.steps} steps, log-likelihood {number(self.loglik, 8)}",
            Table(["", *header], rows, count > _SHOWN),
            *[f"{collapsed} of {len(self.restarts.status)} restarts collapsed."] * (collapsed > 0),
        ]


@pytree
class FamilyFit(LatentFit):
    """A fit whose components are members of one family. `theta` and `params` have a leading axis for them."""

    family: Family
    theta: Natural
    _: dataclasses.KW_ONLY
    _names: tuple[str, ...] | None = static(default=None)
    """The column names of the data frame that was fitted, if any."""

    @property
    @eager("self")
    def params(self) -> dict[str, Array]:
        """Each component's θ in the family's usual parameters, as a dict of arrays."""

        def of_one(fit: tuple[Form, Natural]) -> dict[str, Array]:
            return xp.vmap(lambda theta: params_of(fit[0], fit[0].layout.ravel(theta)))(fit[1])

        return map_lanes(of_one, (self.family._form, self.theta), self.status.ndim)

    def _free_components(self) -> int:
        """Return the number of free parameters in all the components."""
        return self._components * dimension(self.family._form)

    def _table(self, rows: Array) -> Array:
        """Return each row's log density under each component, (components, rows). A missing row has 0."""
        form, theta, rows = cast((self.family._form, self.theta, rows), float_type(rows, self.theta))
        return _log_densities(form, theta, rows) if len(rows) else xp.zeros((self._components, 0), rows.dtype)

    def _emit(self, key: Array, labels: Array) -> Array:
        """Draw an observation from the component of each label."""
        return self.family.sample(key, select(self.theta, labels))


def family_fields(family: Family, outcome: Outcome) -> tuple:
    """Return the fields of a `FamilyFit`, and then its law's probabilities."""
    probabilities, theta = outcome.params
    return *outcome[1:], family, family._form.layout.unravel(theta), *probabilities


@program()
@full_precision
def _log_densities(form: Form, theta: Natural, rows: Array) -> Array:
    inside = xp.vmap(form.in_support)(rows)
    form, theta, usable = stop_gradient_unless(xp.any(inside), (form, theta, with_stand_ins(rows, inside)))
    table = xp.vmap(lambda one: log_densities(form, form.layout.ravel(one), usable))(theta)
    outside = xp.where(xp.any(xp.isnan(rows).reshape(len(rows), -1), axis=1), xp.nan, -xp.inf)
    return xp.where(inside[None], table, xp.where(is_missing(form, rows), 0, outside)[None])


@program("axes")
def _unexplained(values: Array, axes: tuple[int, ...]) -> Array:
    return xp.any(xp.isnan(values), axis=axes) | xp.all(values == -xp.inf, axis=axes)


def report_unexplained(values: Array, axes: tuple[int, ...], fill: str) -> None:
    """Warn of inputs that no component explains: their values along `axes` hold a NaN or are all −inf."""
    for index in first_true(unexplained := _unexplained(values, axes)):
        warn(
            f"{entry('The input', index)} has no probability under any component "
            f"({int(unexplained.sum()):,} of {unexplained.size:,} have none), so its result is {fill}. "
            "It is outside the support, partly NaN, or unlike all training data. In the last case, fit with "
            "a prior= and a pseudo_count=.",
            RuntimeWarning,
        )
