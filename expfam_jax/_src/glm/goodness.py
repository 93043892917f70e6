"""How well a GLM fits: deviance, dispersion and log-likelihood."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.core.divergence import divergence
from expfam_jax._src.core.form import expand
from expfam_jax._src.regression.likelihood import Likelihood, expand_loss
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, Fence, Problem, newton
from expfam_jax._src.solve.status import is_converged

_MAX_STEPS = 400


def saturated(likelihood: Likelihood, eta: Array) -> Array:
    """Return for each row the predictor, offset included, whose mean is that row's own statistic."""
    return likelihood.each(_saturate, eta)


def _saturate(response: Response, eta: Array, statistic: Array) -> Array:
    fixed, start, target = lax.stop_gradient((response, eta, statistic))
    eps, mean = epsilon(eta), jax.grad(fixed.cumulant)

    def misses(point: Array, tolerance: float) -> Array:
        return ~jnp.all(jnp.abs(mean(point) - target) <= tolerance * jnp.maximum(1, jnp.abs(target)))

    # A count of 0 or a class label is matched only at infinity, which this distance equals to rounding.
    far = (8 - math.log(eps)) * jnp.sign(target - mean(start))
    interior = misses(far, 4 * eps) | ~jnp.isfinite(fixed.cumulant(far))

    def loss(point: Array) -> Expansion:
        return expand_loss(fixed, point, target)

    fence = (
        Fence(lambda point: loss(point).hessian[None], lambda step: step[None])
        if fixed.geometry.folded
        else None
    )
    problem = Problem(loss, eps * jnp.abs(target), fence=fence)
    point, status, _, _ = newton(problem, start, max_steps=_MAX_STEPS, valid=interior)
    converged = is_converged(status)
    response, statistic = shield(converged, (response, statistic))
    found = implicit(lambda point: expand_loss(response, point, statistic), point, converged)
    return jnp.where(interior, jnp.where(converged | ~misses(point, eps**0.5), found, jnp.nan), far)


def deviance(likelihood: Likelihood, eta: Array, best: Array) -> Array:
    """Return twice the loss at `eta` in excess of that at the saturated predictors `best`."""

    def excess(response: Response, eta: Array, statistic: Array, best: Array) -> Array:
        return divergence(response.cumulant, best, eta, statistic)

    live = likelihood.rows.live
    best = best if live is None else jnp.where(live[:, None], best, likelihood.anchor[None])
    return 2 * likelihood.total(excess, eta, best)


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
    point, status, _, _ = newton(problem, start, max_steps=_MAX_STEPS)
    converged = is_converged(status)
    data = shield(converged, (likelihood, eta, y))
    return jnp.where(converged, jnp.exp(implicit(lambda log: loss(data, log), point, converged)[0]), guess)
