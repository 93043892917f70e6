"""A family as a regression sees it: a cumulant and a statistic, in the coordinates of the predictor."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.core.definition import Definition, Hooks, studied
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.geometry import Geometry, geometry
from expfam_jax._src.regression.links import link_scale


@pytree
class Response:
    """One row's loss is cumulant(η) − ⟨η, statistic(y)⟩, at dispersion 1.

    The predictor η is θ in minimal coordinates, over `scale`. Its first `width` entries vary by row,
    and the others are shared.
    """

    form: Form
    scale: float = static()
    held: Array | None = None
    """Values for the shared entries. If given, η has only the others."""

    @classmethod
    def of(cls, form: Form, link: Any) -> "Response":
        """Return the response of a family under a canonical link."""
        return cls(form, link_scale(_at_unit_dispersion(form.definition), link))

    @property
    def dispersed(self) -> bool:
        return self.form.definition.hooks.dispersed is not None

    @property
    def base(self) -> Form:
        """The family at dispersion 1."""
        return Form(self.form.hyper, _at_unit_dispersion(self.form.definition))

    @property
    def geometry(self) -> Geometry:
        return geometry(self.base.definition)

    @property
    def width(self) -> int:
        return self.geometry.regressed

    @property
    def size(self) -> int:
        """The number of entries in η."""
        return self.geometry.rank if self.held is None else self.width

    @property
    def coef_shape(self) -> tuple[int, ...]:
        """The shape of one column's coefficients, as users see it."""
        return (self.width,) if self.form.layout.shapes[0] else ()

    def with_trials(self, trials: Array | None) -> "Response":
        if trials is None:
            return self
        return dataclasses.replace(
            self, form=Form(self.form.hyper | {"trials": trials}, self.form.definition)
        )

    def _theta(self, eta: Array) -> Array:
        whole = eta if self.held is None else jnp.concatenate([eta, self.held])
        return self.geometry.embed(whole if self.scale == 1 else self.scale * whole)

    def cumulant(self, eta: Array) -> Array:
        return self.base.cumulant(self._theta(eta))

    def statistic(self, y: Array) -> Array:
        return self.scale * self.geometry.restrict(self.base.statistic(y))

    def start(self, dtype: np.dtype) -> Array:
        """Return a valid η."""
        return self.geometry.start(self.base, dtype) / self.scale

    def natural(self, eta: Array, dispersion: Array | float = 1.0) -> Array:
        """Return the family's own flat θ."""
        theta = self._theta(eta)
        if not self.dispersed:
            return theta
        return _disperse(self.form, self.base.layout.unravel(theta), dispersion)

    def mean(self, eta: Array) -> Array:
        """Return the mean of T's first statistic, or NaN where η is outside the domain."""
        value, mean = jax.value_and_grad(self.base.cumulant)(self._theta(eta))
        return jnp.where(jnp.isnan(value), jnp.nan, jax.tree.leaves(self.base.layout.unravel(mean))[0])

    def penalty_metric(self) -> np.ndarray:
        """Return G with ηᵀGη the squared length of the shortest equivalent θ: K classes are then alike."""
        shape, entries = self.geometry, self.base.layout.sizes[0]
        embedding = (shape.index[:entries, None] == np.arange(self.width)).astype(float)
        # The null directions that leave the shared entries alone.
        shares, mixes = np.linalg.eigh(shape.null[:entries].T @ shape.null[:entries])
        own = shape.null[:entries] @ mixes[:, shares > 1 - 1e-4]
        return embedding.T @ (embedding - own @ (own.T @ embedding))


def _disperse(form: Form, eta: Array, dispersion: Array | float) -> Array:
    hook: Any = form.definition.hooks.dispersed
    return form.layout.ravel(form.call(hook, eta, jnp.asarray(dispersion, eta.dtype))).astype(eta.dtype)


@studied
def _at_unit_dispersion(definition: Definition) -> Definition:
    """Return the family of T's first statistic alone that fixing the dispersion at 1 leaves."""
    if definition.hooks.dispersed is None:
        return definition

    def statistic(x: Array, **hyper: Array) -> Array:
        return jax.tree.leaves(Form(hyper, definition).call(definition.T, x))[0]

    def cumulant(eta: Array, **hyper: Array) -> Array:
        form = Form(hyper, definition)
        return form.cumulant(_disperse(form, eta, 1.0))

    return dataclasses.replace(definition, T=statistic, A=cumulant, domain=None, init=None, hooks=Hooks())
