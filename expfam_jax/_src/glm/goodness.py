"""How well a GLM fits: deviance, dispersion and log-likelihood."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.core.divergence import difference, divergence, with_value
from expfam_jax._src.core.form import expand
from expfam_jax._src.glm.model import Model
from expfam_jax._src.glm.saturation import saturate
from expfam_jax._src.glm.screening import SMALL_COUNTS, are_small_counts
from expfam_jax._src.regression.inversion import exact_inverse
from expfam_jax._src.regression.likelihood import Likelihood, expand_loss
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, newton
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Problem
from expfam_jax._src.special.matrices import sum_rows

_MAX_STEPS = 50


class Goodness(NamedTuple):
    deviance: Array
    null_deviance: Array
    loglik: Array
    dispersion: Array
    loglik_dispersion: Array
    """The dispersion at which `loglik` was taken."""


def measure(
    model: Model,
    tabled: bool,
    held: Likelihood,
    z: Array,
    null: Array,
    y: Array,
    given: Array,
    df_resid: Array,
) -> Goodness:
    """Measure the fit `z` and the null model. `held` has no link, and `given` is a fixed dispersion.

    If `tabled`, the log-likelihood of small counts is found sooner, but with no derivative in y.
    """
    response, nobs = held.response, jnp.sum(held.copies())
    if model.natural:
        # With every parameter free, one row's likelihood has no maximum.
        unknown = jnp.full_like(given, jnp.nan)
        return Goodness(unknown, unknown, log_likelihood(held, z, y), given, jnp.ones_like(given))

    best, null = (
        held.each(functools.partial(saturate, anchor=held.anchor), z),
        jnp.broadcast_to(null, z.shape),
    )
    residual = deviance(held, z, best)
    null_deviance = deviance(held.without_overflow(lax.stop_gradient(null)), null, best)
    dispersion = likeliest = given
    if response.dispersed and model.dispersion != "fixed":
        dispersion = likeliest = most_likely_dispersion(held, z, y, residual / nobs)
    if model.dispersion == "pearson":
        dispersion = jnp.where(df_resid > 0, pearson(held, z) / jnp.where(df_resid > 0, df_resid, 1), jnp.nan)
    direct = functools.partial(log_likelihood, held, z, y, jnp.where(likeliest == 0, 1, likeliest))
    loglik = _from_table(held, y, residual, direct) if tabled and model.dispersion == "fixed" else direct()
    loglik = jnp.where(likeliest == 0, jnp.inf, loglik)
    if model.dispersion == "pearson" and not response.dispersed:
        outside = held.each(lambda row, _, __, y: ~row.form.in_support(y), z, y) & (held.weights() > 0)
        loglik = jnp.where(jnp.any(outside), jnp.nan, loglik)
    return Goodness(
        residual, null_deviance, loglik, dispersion, likeliest if response.dispersed else 1 + 0 * given
    )


def deviance(likelihood: Likelihood, eta: Array, best: Array) -> Array:
    """Return twice the loss at `eta` in excess of that at the saturated predictors `best`."""
    live = likelihood.rows.live
    best = best if live is None else jnp.where(live[:, None], best, likelihood.anchor[None])

    def total(excess: Callable[..., Any], likelihood: Likelihood, eta: Array, best: Array) -> Any:
        return likelihood.total(lambda row, eta, t, best: excess(row.cumulant, best, eta, t), eta, best)

    plain, rounding = total(difference, likelihood, eta, best)
    fixed, value = lax.stop_gradient(((likelihood, eta, best), plain))
    cancelled = rounding > epsilon(eta) ** 0.7 * value
    return 2 * with_value(plain, only_if(cancelled, lambda: total(divergence, *fixed), value))


def pearson(likelihood: Likelihood, eta: Array) -> Array:
    """Return Pearson's X² for a scalar statistic."""

    def squared(response: Response, eta: Array, statistic: Array) -> Array:
        _, residual, variance = expand_loss(response, eta, statistic)
        return residual[0] ** 2 / jnp.where(residual[0] == 0, 1, variance[0, 0])

    return likelihood.total(squared, eta)


def log_likelihood(likelihood: Likelihood, eta: Array, y: Array, dispersion: Array | float = 1.0) -> Array:
    """Return Σ weight · log p(y); for a dispersed family Σ log p(y), each row at dispersion / weight."""
    weights, copies = likelihood.weights(), likelihood.copies()
    counted = weights > 0

    def log_prob(
        response: Response, eta: Array, statistic: Array, y: Array, weight: Array, live: Any
    ) -> Array:
        response, eta, y, spread = shield(live, (response, eta, y, dispersion / weight))
        return response.log_prob(response.through_link(eta, statistic), y, spread)

    if likelihood.response.dispersed:
        precision = jnp.where(counted, weights, 1) / jnp.where(counted, copies, 1)
        return jnp.sum(copies * likelihood.keeping(counted).each(log_prob, eta, y, precision, counted))
    live = counted if likelihood.rows.live is None else likelihood.rows.live
    return likelihood.total(log_prob, eta, y, jnp.ones_like(weights), live)


def _from_table(held: Likelihood, y: Array, residual: Array, direct: Callable[[], Array]) -> Array:
    """Return the saturated log-likelihood less half the deviance. log h can cost as much as a fit."""
    response, counts = held.response, jnp.arange(SMALL_COUNTS, dtype=y.dtype)
    plain = y.ndim == 1 and held.rows.trials is None and not response.dispersed
    # Under the inverse links, whose scale is negative, a count of 0 has no saturated model.
    if not plain or (known := exact_inverse(response.base.definition)) is None or known.scale < 0:
        return direct()

    def saturated(count: Array) -> Array:
        return response.log_prob(
            saturate(response, held.anchor, response.statistic(count), held.anchor), count
        )

    # Inside the branch, XLA would work out each entry again wherever it is looked up.
    table = jax.vmap(saturated)(counts)

    def look_up() -> Array:
        weights = held.weights()
        terms = table.at[y.astype(jnp.int32)].get(mode="clip", wrap_negative_indices=False)
        return sum_rows(jnp.where(weights > 0, weights * terms, 0)) - residual / 2

    small = are_small_counts(y)
    return only_if(~small, direct, only_if(small, look_up, residual))


def most_likely_dispersion(likelihood: Likelihood, eta: Array, y: Array, guess: Array) -> Array:
    """Return the dispersion that maximises the log-likelihood at `eta`. A perfect fit keeps `guess`."""
    count = lax.stop_gradient(jnp.sum(likelihood.copies()))

    def loss(data: tuple[Likelihood, Array, Array], point: Array) -> Expansion:
        return expand(lambda log: -log_likelihood(*data, jnp.exp(log[0])) / count, point)

    fixed, start = lax.stop_gradient(((likelihood, eta, y), jnp.log(guess)[None]))
    problem = Problem(lambda point: loss(fixed, point), jnp.zeros_like(start))
    point, status, *_ = newton(problem, start, max_steps=_MAX_STEPS)
    converged = is_converged(status)
    data = shield(converged, (likelihood, eta, y))
    return jnp.where(converged, jnp.exp(implicit(lambda log: loss(data, log), point, converged)[0]), guess)
