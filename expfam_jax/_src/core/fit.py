"""Fit one distribution to a sample."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, concrete, full_precision
from expfam_jax._src.base.batching import map_blocks, map_lanes
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import number, table
from expfam_jax._src.core.definition import Natural
from expfam_jax._src.core.form import Form, expand, inner
from expfam_jax._src.core.geometry import geometry
from expfam_jax._src.core.matching import Target, match
from expfam_jax._src.core.observations import where_possible
from expfam_jax._src.core.prior import NormalPrior, flatten_prior, read_prior
from expfam_jax._src.core.summary import (
    Summary,
    block_rows,
    check_same_family,
    is_usable,
    raise_for_sample,
    read_sample,
    summarize,
)
from expfam_jax._src.solve.implicit import mark_failure, shield
from expfam_jax._src.solve.status import Status, is_converged, stalled_advice, tally, warn
from expfam_jax._src.special.matrices import inverse_and_logdet

if TYPE_CHECKING:
    from expfam_jax._src.core.family import Family


class Estimate:
    """What every fit derives from its status and its log-likelihood."""

    status: Array
    loglik: Array
    nobs: Array

    def _parameter_count(self) -> Array | int:
        raise NotImplementedError

    @property
    def converged(self) -> Array:
        """Whether the fit reached an optimum."""
        return is_converged(self.status)

    @property
    def aic(self) -> Array:
        """−2 loglik + 2k, for k free parameters."""
        return -2 * self.loglik + 2 * self._parameter_count()

    @property
    def bic(self) -> Array:
        """−2 loglik + k log(nobs), for k free parameters."""
        nobs = jnp.where(self.nobs > 0, self.nobs, 1).astype(self.loglik.dtype)
        return -2 * self.loglik + jnp.log(nobs) * self._parameter_count()


@pytree
class Fit(Estimate):
    """The result of `family.fit`. Under `vmap` every attribute gains a leading axis."""

    family: "Family"
    theta: Natural
    params: dict[str, Array]
    """θ in the family's usual parameters."""
    loglik: Array
    """Σ weight · log p(x; θ), with no term for a prior."""
    nobs: Array
    """The sum of the weights."""
    status: Array
    steps: Array
    _target: Target
    _centred: Array
    """The flat θ that matches `_target`."""

    def _parameter_count(self) -> int:
        return geometry(self._target.form.definition).rank

    @property
    def cov(self) -> Array:
        """The covariance of θ flattened: the inverse of the information, a prior's included.

        It is a scalar for a scalar θ, and a pseudo-inverse where the Fisher matrix is singular.
        """
        return _covariance(self)

    def __repr__(self) -> str:
        status = concrete(self.status) if isinstance(self.status, jax.Array | np.ndarray) else None
        if status is None:
            return "Fit(...)"
        name = self._target.form.definition.label
        if status.ndim:
            return f"{status.size:,} fits of {name}: {tally(status)}"
        rows = [[key, number(concrete(value))] for key, value in self.params.items()]
        rows.append(["log-likelihood", number(concrete(self.loglik))])
        heading = (
            f"Fit of {name} to {number(concrete(self.nobs), 12)} observations: {Status(int(status)).name}"
        )
        return heading + table(["", ""], rows)


def fit(family: "Family", x: Any, weights: Any, prior: Any, estimate: Any = ()) -> Fit:
    """Check the input, fit, and report any failure."""
    form = family._form
    if isinstance(x, Summary):
        if weights is not None:
            raise ValueError("A Summary already holds its weights. Pass them to summarize, not to fit.")
        if jnp.ndim(x.nobs):
            raise ValueError(
                f"This Summary is a batch of shape {x.nobs.shape}. Use jax.vmap(family.fit)(summary)."
            )
        check_same_family(form, x._form)
        dtype = x.nobs.dtype
    else:
        form, x, weights = read_sample(form, x, weights)
        dtype = x.dtype
    prior = read_prior(prior, dtype)
    result = _fit(cast(family, dtype), x, weights, prior)

    status = concrete(result.status)
    if status is None or status == Status.CONVERGED:
        return result
    if status != Status.INVALID_DATA:
        warn(_explain(Status(int(status)), dtype))
        return result
    if prior is not None and not flatten_prior(prior, form.layout).is_valid():
        raise ValueError(
            "The prior needs a finite mean and a positive variance, or a positive definite covariance."
        )
    if not isinstance(x, Summary):
        raise_for_sample(form, x, weights)
    if isinstance(x, Summary) and not x._tally.valid:
        raise ValueError("This Summary holds invalid data. Call summarize outside jit to see which row.")
    raise ValueError("Every weight is 0, so there is nothing to fit. Give some row a positive weight.")


def _explain(status: Status, dtype: np.dtype) -> str:
    if status == Status.NO_MLE:
        return (
            "No maximum-likelihood estimate exists: the mean of T(x) is on the edge of its range, "
            "as when all values are equal, a class never occurs or columns are collinear. "
            "Add data, or pass prior=ef.NormalPrior(...)."
        )
    if status == Status.MAX_STEPS:
        return "The fit ran out of steps. Rescale the data, or give the family an init= nearer to the answer."
    return stalled_advice(dtype)


@jax.jit
@full_precision
def _fit(family: "Family", x: Array | Summary, weights: Array | None, given: NormalPrior | None) -> Fit:
    form = family._form
    prior = None if given is None else flatten_prior(given, form.layout)
    summary = x if isinstance(x, Summary) else summarize(form, x, weights)
    count, mean, log_base, low, high, valid = summary._tally
    valid &= count > 0 if prior is None else prior.is_valid()
    if summary._centre is None:
        # Rounding must not move the mean of equal values off the edge that they are on.
        mean += jax.lax.stop_gradient(jnp.where(low == high, low - mean, 0))
    target = Target(form, mean, count, prior, summary._centre)
    centred, status, steps = match(target, valid, constant=low == high)

    converged = is_converged(status)
    form, mean, count = shield(converged, (form, mean, count))
    theta = form.translate(centred, summary._centre)
    if isinstance(x, Summary) or form.definition.hooks.log_prob is None:
        loglik = count * (inner(centred, mean) - form.cumulant(centred)) + log_base
    else:
        loglik = _log_likelihood(form, centred, summary._centre, *shield(converged, (x, weights)))
    estimates = form.layout.unravel(theta), params_of(form, theta), loglik, centred
    estimates = jax.tree.map(lambda value: jnp.where(valid, value, jnp.nan), estimates)
    theta, params, loglik, centred = mark_failure(converged, estimates, (family, x, weights, prior))
    return Fit(family, theta, params, loglik, summary.nobs, status, steps, target, centred)


def params_of(form: Form, theta: Array) -> dict[str, Array]:
    """Return one flat θ in the usual parameters, or as {'theta': θ} if the family names none."""
    hook, shaped = form.definition.hooks.to_params, form.layout.unravel(theta)
    return {"theta": shaped} if hook is None else form.call(hook, shaped)


def _log_likelihood(form: Form, theta: Array, centre: Array | None, x: Array, weights: Array | None) -> Array:
    """Sum over rows, since a family's own `log_prob` keeps digits that the sufficient statistics lose."""

    def log_prob(row: Array) -> Array:
        return where_possible(
            is_usable(form, row), Form.log_density, form, theta, row if centre is None else row - centre
        )

    terms = map_blocks(jax.vmap(log_prob), x, block_rows(form))
    return jnp.sum(terms) if weights is None else inner(weights, terms)


@jax.jit
@full_precision
def _covariance(fits: Fit) -> Array:
    def covariance(fit: Fit) -> Array:
        target, centred = shield(fit.converged, (fit._target, fit._centred))
        form = target.form
        basis = jax.jacfwd(target.theta)(jnp.zeros(target.size(), centred.dtype))

        def objective(move: Array) -> Array:
            theta = centred + basis @ move
            return target.nobs * form.cumulant(theta) + target.penalty(theta)

        inverse, _ = inverse_and_logdet(expand(objective, jnp.zeros(target.size(), centred.dtype)).hessian)
        moved = jax.vmap(form.translate, (1, None), 1)(basis, target.centre)
        cov = jnp.where(fit.converged, moved @ inverse @ moved.T, jnp.nan)
        return mark_failure(fit.converged, cov[0, 0] if form.layout.is_scalar else cov, fit._centred)

    return map_lanes(covariance, fits, fits.status.ndim, fits._target.form.block)
