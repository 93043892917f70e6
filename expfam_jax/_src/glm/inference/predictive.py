"""The fitted distribution of each row's y: intervals for a new observation, and quantile residuals."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete, epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.keys import as_uniform, key_words, scrambled
from expfam_jax._src.canonical.definition import Definition, per_definition
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.reparameterisation import is_continuous
from expfam_jax._src.canonical.support import Positive, ZeroOrPositive
from expfam_jax._src.family import distribution
from expfam_jax._src.glm.inference import wald
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.inference.prediction import expand_mean, map_rows, with_warning
from expfam_jax._src.glm.inference.rows import Cases, over_rows
from expfam_jax._src.glm.model import Data
from expfam_jax._src.regression.response import Response, at_dispersion

# The points at which `_interval` evaluates y. Each is the ratio of the fit's normal score to the
# observation's, as a multiple of the ratio that gives the extreme for a normal y.
_RATIOS = np.array([0, 0.4, 1, 2.5, -0.4, -1, -2.5])


def _needs(fit: GLMFields, what: str, remedy: str) -> list[str]:
    """Raise unless the fit gives each row a univariate distribution. Name the row arguments it needs."""
    response = fit._model.response(fit.family)
    if fit.family.event_shape or response.coef_shape:
        raise ValueError(
            f"{what} need a y that is one number, which {fit.family.name} does not have. {remedy}"
        )
    known = None if response.dispersed else concrete(fit.dispersion)
    if fit._is_quasi or (known is not None and (np.abs(known - 1) > 0).any()):
        raise ValueError(
            f"{what} need a distribution for y, but a dispersion gives {fit.family.name} only a variance. "
            f"Fit a family with a spread of its own, such as NegativeBinomial(). {remedy}"
        )
    return ["offset", "trials"] + ["weights"] * response.dispersed


def _row_distribution(row: Response, eta: Array, dispersion: Array) -> tuple[Form, Array]:
    return at_dispersion(row.form, dispersion), row.natural(row.through_link(eta), dispersion)


@per_definition
def _above_zero(definition: Definition) -> Definition:
    return dataclasses.replace(definition, support=Positive())


def _cdf(form: Form, theta: Array, y: Array) -> Array:
    """Return the cdf. A quadrature cannot include a point mass at 0, so that mass is added separately."""
    if not isinstance(form.definition.support, ZeroOrPositive) or form.definition.hooks.cdf:
        return distribution.cdf(form, theta, y)
    zero, positive = form.log_density(theta, xp.zeros_like(y)), Form(form.hyper, _above_zero(form.definition))
    return xp.where(y < 0, 0, xp.exp(zero) - xp.expm1(zero) * distribution.cdf(positive, theta, y))


def _quantile(form: Form, theta: Array, q: Array) -> Array:
    if not isinstance(form.definition.support, ZeroOrPositive) or form.definition.hooks.quantile:
        return distribution.quantile(form, theta, q)
    zero, positive = form.log_density(theta, xp.zeros_like(q)), Form(form.hyper, _above_zero(form.definition))
    return distribution.quantile(positive, theta, xp.maximum(1 + (1 - q) / xp.expm1(zero), 0))


def _dispersions(cases: Cases) -> Array:
    """Return each row's dispersion, which in a dispersed family is the fit's divided by the row's weight."""
    weights = cases.data.weights if cases.response.dispersed else None
    return xp.broadcast_to(cases.fit.dispersion, cases.rows) / (
        1 if weights is None else xp.where(weights == 0, 1, weights)
    )


def observation_interval(fit: GLMFields, given: Data, level: Any) -> Array:
    fit._check_tests()
    needs = _needs(fit, "Intervals for an observation", "Or pass kind='mean'.")
    return with_warning(fit, *over_rows(_interval, fit, given, needs, wald.read_level(level)))


def _interval(cases: Cases, level: Array) -> tuple[Array, Array]:
    """Return a prediction interval for each row, by the first-order reliability method.

    A new y is a function of two independent normal scores: the error of the fit, and the noise of y given the
    fit. The interval's ends are the extremes of y over a circle in those scores, whose radius is the critical
    value. This is exact for least squares.
    """
    fit, response = cases.fit, cases.response
    usable, critical = fit._has_limit & ~fit._selected, wald.critical_value(fit, level)
    score, widening = wald.critical_value(dataclasses.replace(fit, _robust=None), level), 1
    if response.dispersed:
        # Allow for Student's wider tails by inflating the dispersion. Inflating the score instead would soon
        # give a normal probability that rounds to 1.
        score, widening = (normal := -xp.ndtri((1 - level) / 2)), (score / normal) ** 2
    ratios, sides = _RATIOS.astype(critical.dtype), np.array([-1, 1], critical.dtype)

    def one_row(eta: Array, trials: Array | None, dispersion: Array, loadings: Array) -> tuple[Array, Array]:
        row = response.with_trials(trials)
        mean, slope = expand_mean(row, eta, 1)
        error = wald.standard_errors(fit, (slope @ loadings)[None])[0]
        covariance = loadings @ fit._times_middle((slope @ loadings)[None])[0]  # Of η with the mean.
        move = critical * covariance / xp.where(error == 0, 1, error)
        variance = row.base.derivatives(row.theta(row.through_link(eta)), 2)[2][0, 0] * dispersion

        def ends(ratio: Array) -> Array:
            angle = xp.arctan2(ratio * critical * error, score * xp.sqrt(variance))
            moved = eta + xp.sin(angle) * move
            # Beyond the domain, or beyond a pole of the link, the mean is at the end of its range.
            change = (expand_mean(row, moved, 0)[0] - mean) * ratio
            beyond = ~(change >= -(epsilon(mean) ** 0.5) * xp.abs(mean * ratio))
            tail = xp.maximum(xp.ndtr(-xp.cos(angle) * score), epsilon(mean))
            levels = xp.where(beyond & (sides * ratio > 0), (1 + sides) / 2, (1 + sides) / 2 - sides * tail)
            form, theta = _row_distribution(row, xp.where(beyond, eta, moved), dispersion)
            return xp.vmap(lambda q: _quantile(form, theta, q))(levels)

        candidates, outside = xp.vmap(ends)(ratios), xp.isnan(mean)
        interval = xp.stack([xp.min(candidates[:, 0]), xp.max(candidates[:, 1])])
        interval = xp.where(outside | ~usable | xp.isnan(error), xp.nan, interval)
        return interval, outside & xp.all(xp.isfinite(eta))

    def block(rows: tuple[Array, Array | None, tuple[Array, Array]]) -> Any:
        eta, trials, (dispersion, indices) = rows
        return xp.vmap(one_row)(eta, trials, dispersion, cases.loadings(indices))

    limit = cases.block_rows() if xp.on_host else min(cases.block_rows(), distribution.LANES // 16)
    return map_rows(cases, block, (_dispersions(cases) * widening, xp.arange(cases.rows)), limit)


def quantile_residuals(fit: GLMFields, given: Data, key: Any) -> Array:
    """Return Φ⁻¹(cdf(y)). For a discrete y, the level is uniform within the jump (Dunn and Smyth, 1996)."""
    needs = _needs(fit, "Quantile residuals", "Or pass kind='pearson'.")
    (cdf, jump, log_density, mills_ratio, live), _ = over_rows(_cdfs, fit, given, needs)
    words = key_words(key)
    bits = scrambled(words[:1] * np.uint32(0x85EBCA6B) + words[-1:], cdf.size).reshape(cdf.shape)
    uniform = as_uniform(bits, cdf.dtype)
    level = xp.where(live == 0, 0.5, xp.clip(cdf - (1 - uniform) * xp.maximum(jump, 0), 0, 1))

    # Far in a tail the cdf rounds to 0 or 1. There the tail probability is approximated by the density over
    # its rate of decay, and the normal's tail φ(z) / z is inverted by fixed-point iteration on z².
    upper = level > 0.5
    log_tail = log_density + xp.log(
        mills_ratio + xp.where(jump < 0, 0, xp.where(upper, 1 - uniform, uniform))
    )
    far = xp.where(upper, 1 - level < epsilon(level) ** 0.7, level < xp.finfo(level.dtype).tiny ** 0.9)
    far = far & (log_tail < -5) & xp.isfinite(log_tail)
    square = first = -2 * xp.where(far, log_tail, -5) - math.log(2 * math.pi)
    for _ in range(8):
        square = first - xp.log(square)
    return xp.where(far, xp.where(upper, 1, -1) * xp.sqrt(square), xp.ndtri(xp.where(far, 0.5, level)))


def _cdfs(cases: Cases) -> tuple[tuple[Array, ...], Array]:
    """Return five arrays over the rows, and whether the data are valid.

    They are the cdf at y; its jump there, or −1 where it is continuous; log p(y); an estimate of the Mills
    ratio, which is the probability further out in the tail divided by p(y); and 1 for a row that counts.
    """
    cases, likelihood, valid = cases.screened()
    definition = cases.response.form.definition

    def one(row: Response, eta: Array, _: Array, y: Array, dispersion: Array) -> tuple[Array, ...]:
        (form, theta), step = (
            _row_distribution(row, eta, dispersion),
            epsilon(y) ** 0.4 * xp.where(y == 0, 1, xp.abs(y)),
        )
        cdf, log_density = _cdf(form, theta, y), form.log_density(theta, y)
        if definition.support is None or isinstance(definition.support, ZeroOrPositive):
            atom = cdf - _cdf(form, theta, y - step) > xp.exp(log_density) / 2
        else:
            atom = xp.array(not is_continuous(definition))
        step = xp.where(cdf > 0.5, 1, -1) * xp.where(atom, 1, step)
        outer, inner = (
            xp.where(form.in_support(x), form.log_density(theta, x), -xp.inf) for x in (y + step, y - step)
        )
        mills_ratio = xp.where(atom, 1 / xp.expm1(log_density - outer), 2 * xp.abs(step) / (inner - outer))
        return cdf, xp.where(atom, xp.exp(log_density), -1), log_density, mills_ratio, xp.ones_like(cdf)

    results = likelihood.without_idle_rows().each(one, cases.predictors(), cases.data.y, _dispersions(cases))
    return tuple(xp.where(cases.undetermined(), xp.nan, part) for part in results), valid
