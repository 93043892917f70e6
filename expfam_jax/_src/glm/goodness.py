"""How well a GLM fits: deviance, dispersion and log-likelihood."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.core.divergence import difference, divergence, with_value
from expfam_jax._src.core.form import expand
from expfam_jax._src.regression.likelihood import Likelihood, expand_loss
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, Problem, newton
from expfam_jax._src.solve.status import is_converged

_MAX_STEPS = 50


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
    weights = likelihood.weights()
    counted = weights > 0

    def log_prob(response: Response, eta: Array, _: Array, y: Array, weight: Array, live: Any) -> Array:
        response, eta, y, spread = shield(live, (response, eta, y, dispersion / weight))
        return response.form.log_density(response.natural(eta, spread), y)

    if likelihood.response.dispersed:
        terms = likelihood.keeping(counted).each(log_prob, eta, y, jnp.where(counted, weights, 1), counted)
        return jnp.sum(terms)
    live = counted if likelihood.rows.live is None else likelihood.rows.live
    return likelihood.total(log_prob, eta, y, jnp.ones_like(weights), live)


def most_likely_dispersion(likelihood: Likelihood, eta: Array, y: Array, guess: Array) -> Array:
    """Return the dispersion that maximises the log-likelihood at `eta`. A perfect fit keeps `guess`."""
    count = jnp.maximum(jnp.sum(likelihood.weights() > 0), 1).astype(eta.dtype)

    def loss(data: tuple[Likelihood, Array, Array], point: Array) -> Expansion:
        return expand(lambda log: -log_likelihood(*data, jnp.exp(log[0])) / count, point)

    fixed, start = lax.stop_gradient(((likelihood, eta, y), jnp.log(guess)[None]))
    problem = Problem(lambda point: loss(fixed, point), jnp.zeros_like(start))
    point, status, *_ = newton(problem, start, max_steps=_MAX_STEPS)
    converged = is_converged(status)
    data = shield(converged, (likelihood, eta, y))
    return jnp.where(converged, jnp.exp(implicit(lambda log: loss(data, log), point, converged)[0]), guess)
