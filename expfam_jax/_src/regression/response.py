"""A family as a regression sees it: a cumulant and a statistic, and a link from the predictor to θ."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import host, xp
from expfam_jax._src.base.batching import choose
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.base.derivatives import derivatives
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.canonical.definition import Definition, Hooks, per_definition
from expfam_jax._src.canonical.divergence import divergence
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.geometry import Geometry, geometry
from expfam_jax._src.canonical.observations import observe, statistic_of
from expfam_jax._src.canonical.support import Reals
from expfam_jax._src.regression import inversion
from expfam_jax._src.regression.links import LINKS, Link
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.special.logspace import softplus
from expfam_jax._src.special.matrices import factorise


@pytree
class Response:
    """A family and a link. One row's loss is cumulant(z) − ⟨z, statistic(y)⟩, at dispersion 1.

    z is θ in minimal coordinates, divided by `scale`. With no `link`, the predictor η is z itself. With one,
    the first `width` entries of η give the mean of `T`'s first statistic. Any further entries are shared by
    all rows.
    """

    form: Form
    scale: float = static()
    link: Link | None = static()
    fixed_shared: Array | None = None
    """Fixed values for the shared entries. If they are given, η has only the first `width` entries."""

    @classmethod
    def of(cls, form: Form, link: str | Link) -> "Response":
        """Return the response of a family under a link, which costs nothing if it is canonical."""
        natural = cls(form, 1.0, None)
        if link == "natural":
            return natural
        if isinstance(link, Link):
            return cls(form, 1.0, link)
        if link == inversion.canonical_link(natural.base.definition):
            return cls(form, inversion.CANONICAL[link].scale, None)
        if natural.width > 1 and natural.redundant.size:
            raise ValueError(
                f"link is {link!r}, which acts on each mean alone, but those of {form.definition.label} "
                "are tied to one another. Pass link='natural', which for classes is the logit."
            )
        return cls(form, 1.0, LINKS[link])

    @property
    def dispersed(self) -> bool:
        return self.form.definition.hooks.dispersed is not None

    @property
    def base(self) -> Form:
        """The family at dispersion 1."""
        if not self.dispersed:
            return self.form
        return Form(at_dispersion(self.form, 1.0).hyper, _at_unit_dispersion(self.form.definition))

    @property
    def _trials(self) -> Array | int:
        return self.form.hyper.get("trials", 1)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return geometry(self.base.definition)

    @property
    def width(self) -> int:
        """The number of entries of η that are regressed on X."""
        return self.geometry.regressed

    @property
    def size(self) -> int:
        """The number of entries in η."""
        return self.geometry.rank if self.fixed_shared is None else self.width

    @property
    def coef_shape(self) -> tuple[int, ...]:
        """The shape of one column's coefficients, as users see it."""
        return (self.width,) if self.form.layout.shapes[0] else ()

    @property
    def has_constant_information(self) -> bool:
        return self.link is None and inversion.canonical_link(self.base.definition) == "identity"

    @property
    def is_least_squares(self) -> bool:
        """Whether y itself is normal about η, so that moving both alike changes nothing."""
        return self.link is None and _is_normal(self.base.definition)

    @property
    def redundant(self) -> np.ndarray:
        """Columns that span the null directions of the first statistic's θ. For classes, that is all ones."""
        return _redundant(self.base.definition)

    def coordinates(self, statistic: int) -> np.ndarray:
        """Return the entries of η that belong to one of `T`'s statistics."""
        return _coordinates(self.base.definition)[statistic]

    def with_hyper(self, **values: Array) -> "Response":
        return dataclasses.replace(self, form=Form(self.form.hyper | values, self.form.definition))

    def with_trials(self, trials: Any) -> "Response":
        return self if trials is None else self.with_hyper(trials=trials)

    def without_link(self) -> "Response":
        """Return the response whose predictor is z."""
        return dataclasses.replace(self, link=None)

    def through_link(self, eta: Array, statistic: Array | None = None) -> Array:
        """Return z. Where the mean has rounded to a `statistic` of 0 or 1, z is finite and has no slope."""
        return eta if self.link is None else self.link_derivatives(eta, statistic, 0)[0]

    def link_derivatives(self, eta: Array, statistic: Array | None, order: int) -> tuple[Array, ...]:
        """Return `through_link`, and its derivatives in η up to this order."""
        if xp.on_host and order <= 2 and not inversion.has_closed_form(self.base, self.width):
            return self._link_by_newton(eta, statistic, order)
        if xp.on_host:
            return tuple(part[: len(eta)] for part in self._link_on_host(eta, statistic, order))
        return derivatives(Response._through_link, (self, statistic), eta, order, vector=True)

    def _link_by_newton(self, eta: Array, statistic: Array | None, order: int) -> tuple[Array, ...]:
        """Solve ∇A(z) = mean on the host. Differentiating that equation gives z's derivatives from `A`'s."""
        assert self.link is not None
        base, width, padding = self.base, self.width, (0, len(eta) - self.width)
        shared = eta[width:] if self.fixed_shared is None else self.fixed_shared
        terms = [
            xp.concatenate([inversion.natural_parameter(base, self.link, eta[:width], shared), eta[width:]])
        ]
        means, copies = self.link_mean_derivatives(eta, 2), inversion.copies(base)
        if order:
            _, _, fisher, third = self.without_link().derivatives(terms[0], 3)
            inverse, _ = factorise(fisher[:width, :width])
            slope = inverse @ xp.concatenate([copies[:, None] * means[1], -fisher[:width, width:]], 1)
            slope = xp.concatenate([slope, xp.eye(len(eta))[width:]])
            second = xp.pad(copies[:, None, None] * means[2], ((0, 0), padding, padding))
            second = second - xp.einsum("iak,aj->ijk", third[:width] @ slope, slope)
            terms.extend(
                [slope, xp.pad(xp.einsum("ia,ajk->ijk", inverse, second), (padding, (0, 0), (0, 0)))]
            )
        if statistic is not None and self.geometry.rank == 1:
            saturated = self._is_saturated(means[0], means[1][0], statistic)[0]
            terms = choose(saturated, [_clipped(terms[0]), *map(xp.zeros_like, terms[1:])], terms)
        return tuple(terms[: order + 1])

    def _is_saturated(self, mean: Array, slope: Array, statistic: Array) -> Array:
        """Return whether the mean has rounded to a statistic of 0 or of all the trials."""
        trials, eps = self._trials, epsilon(mean)
        saturated = ((statistic == 0) | (statistic == trials)) & (xp.abs(mean - statistic) <= eps**2)
        return saturated & ~(xp.abs(slope) > 1e3 * eps * trials)

    def _link_on_host(self, eta: Array, statistic: Array | None, order: int) -> tuple[Array, ...]:
        """Return z and then the mean, so that one program serves a fit and its predictions."""
        statistic = xp.full(len(eta), np.nan) if statistic is None else statistic  # NaN equals no mean.
        return derivatives(Response._with_link_mean, (self, statistic), eta, order, vector=True)

    @staticmethod
    def _with_link_mean(row: tuple["Response", Array], eta: Array) -> Array:
        return xp.concatenate([Response._through_link(row, eta), row[0].link_mean(eta)])

    @staticmethod
    def _through_link(row: tuple["Response", Array | None], eta: Array) -> Array:
        self, statistic = row
        regressed, shared = eta[: self.width], eta[self.width :]

        def natural(regressed: Array) -> Array:
            assert self.link is not None
            return inversion.natural_parameter(
                self.base, self.link, regressed, shared if self.fixed_shared is None else self.fixed_shared
            )

        if statistic is None or self.geometry.rank > 1:
            return xp.concatenate([natural(regressed), shared])
        mean, slope = xp.stop_gradient(jax.jvp(self.link_mean, (regressed,), (xp.ones_like(regressed),)))
        saturated = self._is_saturated(mean, slope, statistic)
        z = natural(xp.where(saturated, xp.stop_gradient(regressed), regressed))
        return xp.where(saturated, xp.stop_gradient(_clipped(z)), z)

    def link_mean(self, eta: Array) -> Array:
        """Return the mean that the link gives the regressed entries of η, whether or not it is possible."""
        return self.link_mean_derivatives(eta, 0)[0]

    def link_mean_derivatives(self, eta: Array, order: int) -> tuple[Array, ...]:
        assert self.link is not None
        if (
            xp.on_host
            and len(eta) == self.size == self.width
            and inversion.has_closed_form(self.base, len(eta))
        ):
            return tuple(part[len(eta) :] for part in self._link_on_host(eta, None, order))
        return inversion.mean_of(self.base, self.link, eta[: self.width], order)

    def predictor_near(self, z: Array, otherwise: Array | float) -> Array:
        """Return roughly the η for this z, or `otherwise` where the link never gives its mean."""
        if self.link is None:
            return z
        mean = self.base.derivatives(self.theta(z), 1)[1][self.entries]
        regressed = inversion.predictor_near(self.base, self.link, mean)
        eta = xp.concatenate([regressed, z[self.width :]])
        return xp.where(xp.isnan(eta), otherwise, eta)

    @property
    def entries(self) -> np.ndarray:
        """For each regressed entry of η, its place in the first statistic."""
        return np.array([np.argmax(self.geometry.index == k) for k in range(self.width)])

    def theta(self, z: Array) -> Array:
        """Return the flat θ of `base`."""
        whole = z if self.fixed_shared is None else xp.concatenate([z, self.fixed_shared])
        return self.geometry.embed(whole if self.scale == 1 else self.scale * whole)

    def translation(self, by: Array) -> Array:
        """Return the matrix that takes the z of y to that of y + `by`, for a family with that hook."""
        first = np.array([np.argmax(self.geometry.index == k) for k in range(self.size)])
        identity = xp.eye(self.size, dtype=by.dtype)
        return xp.vmap(lambda z: self.base.translate(self.theta(z), by)[first], 0, 1)(identity)

    def derivatives(self, z: Array, order: int) -> tuple[Array, ...]:
        """Return the cumulant, and its derivatives in z up to this order."""
        base = self.base
        known = inversion.exact_inverse(base.definition)
        if xp.on_host and known is not None and order <= 2:
            terms = known.expand(z[0] if self.scale == 1 else self.scale * z[0])[: order + 1]
            if self.scale != 1 or "trials" in base.hyper:
                terms = tuple(self._trials * self.scale**k * term for k, term in enumerate(terms))
            return tuple(term[(None,) * k] for k, term in enumerate(terms))
        # For a short θ, the program for the whole `A` is reused, to save compiling another.
        shared = base.sums_on_host(order) or (xp.on_host and base.layout.size <= 4)
        if (self.fixed_shared is not None or self.scale != 1) and shared:
            whole = self.scale * (z if self.fixed_shared is None else xp.concatenate([z, self.fixed_shared]))
            terms = geometry(base.definition).derivatives(base, whole, order)
            return tuple(self.scale**k * term[(slice(len(z)),) * k] for k, term in enumerate(terms))
        if self.fixed_shared is not None or self.scale != 1 or known is inversion.CANONICAL["logit"]:
            return derivatives(Response._cumulant, self.without_link(), z, order)
        return geometry(base.definition).derivatives(base, z, order)

    def cumulant(self, z: Array) -> Array:
        return self.derivatives(z, 0)[0]

    def _cumulant(self, z: Array) -> Array:
        base, theta = self.base, self.theta(z)
        if not inversion.is_logistic(base.definition):
            return base.cumulant(theta)
        # However the family writes a logistic `A`, this form of it is the fastest.
        rise = self._trials * softplus(theta[0])
        return rise + (base.cumulant(xp.zeros_like(theta)) - self._trials * math.log(2))

    def divergence(self, best: Array, z: Array, statistic: Array) -> Array:
        """Return the loss at z in excess of that at `best`, whose mean is `statistic`: half the deviance."""
        fisher = (lambda point: self.derivatives(point, 2)[2]) if xp.on_host else None
        return divergence(self.cumulant, best, z, statistic, fisher)

    def observe(self, y: Array, judge: "Response | None" = None) -> tuple[Array, Array]:
        """Return whether y is possible, and its statistic, which is 0 if it is not.

        If a `judge` is given, its support decides. It must have the same `T`.
        """
        possible, statistic = observe((judge or self).form, y)
        return possible, self._restrict(statistic)

    def statistic(self, y: Array) -> Array:
        """Return the statistic of a y that is possible."""
        return self._restrict(statistic_of(self.form, y))

    def _restrict(self, whole: Array) -> Array:
        statistic = self.geometry.restrict(whole[: self.base.layout.size])
        return statistic if self.scale == 1 else self.scale * statistic

    def start(self, dtype: np.dtype) -> Array:
        """Return a valid z."""
        return self.geometry.start(self.base, dtype) / self.scale

    def closed_form(self, statistic: Array) -> Array | None:
        """Return the z whose mean is `statistic`, if the family's `natural` hook gives it."""
        if (base := self.base).definition.hooks.natural is None or not base.layout.is_scalar:
            return None
        return base.natural(statistic / self.scale) / self.scale

    def shortfall(self, statistic: Array) -> Array:
        """Return how far a statistic is below the number of trials: for successes, the failures."""
        return self._trials - (statistic if self.scale == 1 else statistic / self.scale)

    def reflected(self, statistic: Array) -> tuple[Array | None, Array]:
        """Return a sign for z, or None, and a statistic that give the same loss with less cancellation.

        Where most of a row's trials succeed, its failures are counted.
        """
        if "trials" not in self.form.hyper or not inversion.is_logistic(self.base.definition):
            return None, statistic
        reflects = statistic > (failures := self.shortfall(statistic))
        return xp.where(reflects, -1, xp.ones_like(statistic)), xp.where(reflects, failures, statistic)

    def exact_match(self, statistic: Array, shortfall: Array, far: float) -> tuple[Array, Array] | None:
        """Return the z whose mean is `statistic` and whether it is finite, if ∇A has a known inverse.

        On the edge of the range of the means z is ±`far`, and beyond that edge it is NaN.
        """
        if (known := inversion.exact_inverse(self.base.definition)) is None:
            return None
        mean, rest = statistic if self.scale == 1 else statistic / self.scale, shortfall
        if "trials" in self.form.hyper:
            mean, rest = mean / self._trials, rest / self._trials
        z = rough = xp.stop_gradient(known.predictor(mean, rest))
        inside = xp.isfinite(rough) if known.scale > 0 else xp.isfinite(rough) & (mean > 0)
        if not xp.on_host:
            z = known.predictor(*stop_gradient_unless(inside[0], (mean, rest)))
        z = z if known.scale == self.scale else z * (known.scale / self.scale)
        return xp.where(inside, z, xp.clip(rough, -far, far) if known.scale > 0 else xp.nan), inside[0]

    def natural(self, z: Array, dispersion: Array | float = 1.0) -> Array:
        """Return the flat θ of the family itself, at this dispersion."""
        theta = self.theta(z)
        if not self.dispersed:
            return theta
        return _disperse(self.form, self.base.layout.unravel(theta), dispersion)

    def log_prob(self, z: Array, y: Array, dispersion: Array | float = 1.0) -> Array:
        if not self.dispersed:
            return self.form.log_density(self.theta(z), y)
        return self.by_log_dispersion(z, y, dispersion, 0)[0]

    def by_log_dispersion(self, z: Array, y: Array, dispersion: Any, order: int) -> tuple[Array, ...]:
        """Return `log_prob`, and its derivatives in the log of the dispersion up to this order."""
        row = self.without_link(), z, y, dispersion
        return derivatives(Response._log_prob, row, np.zeros(1, z.dtype), order)

    @staticmethod
    def _log_prob(row: tuple["Response", Array, Array, Array], shift: Array) -> Array:
        self, z, y, dispersion = row
        dispersion = dispersion * xp.exp(shift[0])
        return at_dispersion(self.form, dispersion).log_density(self.natural(z, dispersion), y)

    def mean(self, z: Array) -> Array:
        """Return the mean of `T`'s first statistic, or NaN where z is outside the domain."""
        if self.base.layout.is_scalar:
            value, slope = self.derivatives(z, 1)
            return xp.where(xp.isnan(value), xp.nan, slope[0] / self.scale)
        value, mean = self.base.derivatives(self.theta(z), 1)
        return xp.where(xp.isnan(value), xp.nan, jax.tree.leaves(self.base.layout.unravel(mean))[0])

    def penalty_metric(self, statistic: int = 0) -> np.ndarray:
        """Return G such that ηᵀGη is the squared length of the shortest equivalent θ.

        A ridge in this metric treats all K classes alike.
        """
        embedding = (self.geometry.index[:, None] == self.coordinates(statistic)).astype(float)
        null_part = self.redundant.T @ embedding[: len(self.redundant)]
        return embedding.T @ embedding - null_part.T @ null_part


def _clipped(z: Array) -> Array:
    return xp.clip(z, -1 / epsilon(z) ** 2, -2 * math.log(epsilon(z)))


def at_dispersion(form: Form, dispersion: Array | float) -> Form:
    """Set the hyperparameter `dispersion` of a dispersed family that has one, as its h may need."""
    if form.definition.hooks.dispersed is None or "dispersion" not in form.hyper:
        return form
    value = xp.asarray(dispersion, xp.result_type(form.hyper["dispersion"]))
    return Form(form.hyper | {"dispersion": value}, form.definition)


@row_function
def _disperse(form: Form, eta: Array, dispersion: Array | float) -> Array:
    hook: Any = form.definition.hooks.dispersed
    return form.layout.ravel(form.call(hook, eta, xp.asarray(dispersion, eta.dtype))).astype(eta.dtype)


@per_definition
def _at_unit_dispersion(definition: Definition) -> Definition:
    """Return the family of `T`'s first statistic alone that fixing the dispersion at 1 leaves."""
    if definition.hooks.dispersed is None or len(definition.layout.shapes) == 1:
        return definition

    def statistic(x: Array, **hyper: Array) -> Array:
        return jax.tree.leaves(Form(hyper, definition).call(definition.T, x))[0]

    def cumulant(eta: Array, **hyper: Array) -> Array:
        form = Form(hyper, definition)
        return form.cumulant(_disperse(form, eta, 1.0))

    return dataclasses.replace(definition, T=statistic, A=cumulant, domain=None, init=None, hooks=Hooks())


@per_definition
@host()
def _is_normal(definition: Definition) -> bool:
    if definition.event_shape or inversion.exact_inverse(definition) is not inversion.CANONICAL["identity"]:
        return False
    if definition.support not in (None, Reals()):
        return False
    form, y = Form(dict(definition.example_hyper), definition), np.linspace(-3.3, 5, 7)
    return np.array_equal(xp.vmap(form.statistic)(y)[:, 0], y)


@per_definition
def _redundant(definition: Definition) -> np.ndarray:
    null = geometry(definition).null[: definition.layout.sizes[0]]
    shares, mixes = np.linalg.eigh(null.T @ null)
    return null @ mixes[:, shares > 1 - 1e-4]


@per_definition
def _coordinates(definition: Definition) -> list[np.ndarray]:
    index, ends = geometry(definition).index, np.cumsum([0, *definition.layout.sizes])
    return [np.setdiff1d(index[first:last], [-1, *index[:first]]) for first, last in itertools.pairwise(ends)]
