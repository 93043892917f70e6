"""Dispersions, estimated hyperparameters, and designs for the other natural parameters."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import users
from helpers import SHARED, close, finite_differences, flat, needs_shared
from jax.scipy.special import gammaln
from regressions import (
    COUNTS,
    DESIGN,
    ETA,
    OVERDISPERSED,
    POSITIVES,
    REALS,
    ROWS,
    WEIGHTS,
    X,
    assert_backends_agree,
)
from scipy import optimize, special, stats

import expfam_jax as ef

F = ef.families
negative_binomial = ef.Family(
    T=lambda x: x,
    A=lambda t, r: -r * jnp.log(-jnp.expm1(t)),
    log_h=lambda x, r: gammaln(x + r) - gammaln(r) - gammaln(x + 1),
    hyper={"r": 1.0},
)
UNDERDISPERSED = np.round(np.exp(ETA + 1))


def negative_binomial_loglik(point):
    mean, shape = np.exp(DESIGN @ point[:4]), point[4]
    return stats.nbinom.logpmf(OVERDISPERSED, shape, shape / (shape + mean)).sum()


def test_quasi_poisson_takes_rates():
    plain = ef.glm.fit(F.Poisson(), X, COUNTS)
    mean = np.asarray(plain.predict(X))
    dispersion = np.sum((COUNTS - mean) ** 2 / mean) / (ROWS - 4)
    fit, rates = (ef.glm.fit(F.Poisson(), X, y, dispersion="pearson") for y in (COUNTS, COUNTS / 7))
    close(flat((fit.coef, fit.se)), flat((plain.coef, plain.se * dispersion**0.5)))
    close(fit.pvalues, 2 * stats.t.sf(np.abs(fit.coef / fit.se), ROWS - 4))
    close(flat((rates.slopes, rates.se, 7 * rates.deviance)), flat((fit.slopes, fit.se, fit.deviance)))
    assert np.isnan(rates.loglik)
    with pytest.raises(ValueError, match=r"y\[0\] is -1.0"):
        ef.glm.fit(F.Poisson(), X, np.r_[-1, COUNTS[1:]], dispersion="pearson")


def test_quasi_binomial_takes_proportions():
    y = special.expit(REALS)
    fit = ef.glm.fit(F.Binomial(), X, y, weights=WEIGHTS, dispersion="pearson")
    mean = special.expit(DESIGN @ np.asarray(fit.coef))
    close(DESIGN.T @ (WEIGHTS * (y - mean)), 0, atol=1e-10)
    close(fit.dispersion, WEIGHTS @ ((y - mean) ** 2 / (mean * (1 - mean))) / (ROWS - 4))
    close(fit.deviance, 2 * WEIGHTS @ (special.rel_entr(y, mean) + special.rel_entr(1 - y, 1 - mean)))


def test_tweedie():
    y = POSITIVES * (COUNTS > 1)
    fit = ef.glm.fit(F.Tweedie(1.4), X, y, weights=WEIGHTS)
    mean = np.exp(DESIGN @ np.asarray(fit.coef))
    close(DESIGN.T @ (WEIGHTS * (y - mean) * mean**-0.4), 0, atol=1e-10)
    close(fit.dispersion, WEIGHTS @ ((y - mean) ** 2 / mean**1.4) / (ROWS - 4))
    close(fit.deviance, 2 * WEIGHTS @ (y**0.6 / (-0.4 * 0.6) + y * mean**-0.4 / 0.4 + mean**0.6 / 0.6))
    close(fit.family.hyper["dispersion"], fit.dispersion)

    def log_prob(dispersion):
        # A Poisson number of gamma variables.
        rate, scale = mean**0.6 * WEIGHTS / (0.6 * dispersion), 0.4 * dispersion / WEIGHTS * mean**0.4
        counts = np.arange(1, 300)[:, None]
        terms = stats.poisson.logpmf(counts, rate) + stats.gamma.logpdf(
            y + (y == 0), 1.5 * counts, scale=scale
        )
        return np.where(y == 0, -rate, special.logsumexp(terms, axis=0))

    close(fit.log_prob(X, y, weights=WEIGHTS), log_prob(float(fit.dispersion)))
    close(fit.loglik, -optimize.minimize_scalar(lambda d: -log_prob(d).sum(), bounds=(0.1, 5)).fun)


@pytest.mark.slow
def test_a_tweedie_power_is_estimated_with_the_dispersion():
    y = POSITIVES * (COUNTS > 1)
    fit = ef.glm.fit(F.Tweedie(1.5), X, y, estimate="power")
    power = float(fit.family.hyper["power"])
    below, at, above = (ef.glm.fit(F.Tweedie(power + step), X, y) for step in (-1e-3, 0, 1e-3))
    close(flat((fit.coef, fit.loglik, fit.aic)), flat((at.coef, at.loglik, at.aic + 2)))
    assert below.loglik < at.loglik > above.loglik


def test_the_negative_binomial_shape_is_estimated_unless_given():
    fit = ef.glm.fit(F.NegativeBinomial(), X, OVERDISPERSED)
    point = np.r_[fit.coef, fit.family.hyper["shape"]]
    close(finite_differences(negative_binomial_loglik, point), 0, atol=1e-6)
    close([fit.loglik, fit.aic], [negative_binomial_loglik(point), 10 - 2 * fit.loglik])
    hessian = finite_differences(lambda p: finite_differences(negative_binomial_loglik, p, 1e-4), point, 1e-4)
    close(fit.hyper_se["shape"], np.linalg.inv(-hessian)[4, 4] ** 0.5, rtol=1e-3)
    assert "Estimated shape" in fit.summary()

    fixed = ef.glm.fit(fit.family, X, OVERDISPERSED)
    assert not fixed.hyper_se
    close(flat((fit.coef, fit.se, fit.null_deviance)), flat((fixed.coef, fixed.se, fixed.null_deviance)))
    assert ef.lr_test(ef.glm.fit(F.Poisson(), X, OVERDISPERSED), fit).df == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [(F.NegativeBinomial(), "shape"), (negative_binomial, "r")],
    ids=["catalogue", "users"],
)
def test_without_overdispersion_the_fit_is_the_poisson(family, name):
    fit, poisson = (
        ef.glm.fit(family, X, UNDERDISPERSED, link="log", estimate=name),
        ef.glm.fit(F.Poisson(), X, UNDERDISPERSED),
    )
    assert fit.status == ef.Status.BOUNDARY
    close(flat((fit.coef, fit.se, fit.loglik)), flat((poisson.coef, poisson.se, poisson.loglik)), rtol=1e-5)
    assert "at its limit" in fit.summary()
    with pytest.warns(ef.ConvergenceWarning, match="No maximum"):
        ef.glm.fit(family, X, 0 * COUNTS, link="log", estimate=name)
    with pytest.raises(ValueError, match=r"y\[0\] is -1.0"):
        ef.glm.fit(family, X, np.r_[-1, COUNTS[1:]], link="log", estimate=name)


@pytest.mark.slow
@needs_shared
def test_every_pasilla_gene_gets_a_truthful_status():
    Y = pd.read_csv(SHARED / "data/pasilla_counts.tsv.gz", sep="\t", index_col=0).to_numpy()
    treated = (pd.read_csv(SHARED / "data/pasilla_samples.csv")["condition"] == "treated").to_numpy()
    depth = Y.sum(axis=0)
    with pytest.warns(ef.ConvergenceWarning, match=r"\(3,342 NO_MLE\)"):
        fits = ef.glm.fit_many(F.NegativeBinomial(), treated, Y, offset=np.log(depth))
    same = treated[:, None] == treated
    mean = Y @ same / (depth @ same) * depth
    # This is twice the slope of the log-likelihood in 1 / shape, at the Poisson.
    spread = np.sum((Y - mean) ** 2 - Y, axis=1)
    expected = np.where(spread > 0, ef.Status.CONVERGED, ef.Status.BOUNDARY)
    assert np.array_equal(fits.status, np.where(mean.all(axis=1), expected, ef.Status.NO_MLE))
    assert np.isfinite(flat((fits.coef[fits.converged], fits.se[fits.converged]))).all()
    # A gene whose coefficients diverge takes 28 steps to show it, and its shape must not then creep.
    assert np.max(fits.steps) < 40


@pytest.mark.core
def test_a_design_for_each_statistic():
    designs = X, X[:, :1]
    fit = ef.glm.fit_natural(F.Normal(), designs, REALS)
    assert [part.shape for part in fit.coef] == [part.shape for part in fit.se] == [(4,), (2,)]

    def loglik(coef):
        variance = -0.5 / (DESIGN[:, :2] @ coef[4:])
        return stats.norm.logpdf(REALS, DESIGN @ coef[:4] * variance, variance**0.5).sum()

    point = flat(fit.coef)
    close(finite_differences(loglik, point), 0, atol=1e-6)
    close([fit.loglik, fit.log_prob(designs, REALS).sum(), 6 - fit.aic / 2], loglik(point))
    hessian = finite_differences(lambda p: finite_differences(loglik, p, 1e-4), point, 1e-4)
    close(fit.cov, np.linalg.inv(-hessian), rtol=1e-4, atol=1e-7)
    close(fit.predict(designs), DESIGN @ point[:4] / (-2 * DESIGN[:, :2] @ point[4:]))
    assert "θ1: x0" in fit.summary()
    with pytest.raises(ValueError, match="a tuple of 2"):
        ef.glm.fit_natural(F.Normal(), X, REALS)


def test_no_design_means_a_shared_parameter():
    fit = ef.glm.fit_natural(users.gamma, (X, None), POSITIVES, l2=(2.0, 0))
    shared = ef.glm.fit(users.gamma, X, POSITIVES, l2=2.0)
    close(flat((fit.coef[0], fit.se[0], fit.loglik)), flat((shared.coef, shared.se, shared.loglik)))
    close(flat(fit.predict((X, None), "natural")), flat(shared.predict(X, "natural")))


def test_firth_with_a_shape_that_is_estimated_by_default():
    x, y = np.arange(8), np.array([1, 0, 9, 2, 23, 5, 20, 51])
    fit = ef.glm.fit(F.NegativeBinomial(), x, y, firth=True)
    assert fit.status == ef.Status.CONVERGED
    close(fit.coef, ef.glm.fit(fit.family, x, y, firth=True).coef, rtol=1e-6)

    def profile(log_shape):
        fixed = ef.glm.fit(F.NegativeBinomial(shape=np.exp(log_shape)), x, y, firth=True)
        return fixed.loglik - np.linalg.slogdet(fixed.cov)[1] / 2

    shape, step = fit.family.hyper["shape"], 1e-3
    below, at, above = (profile(np.log(shape) + k * step) for k in (-1, 0, 1))
    assert abs(above - below) < 1e-6 * step
    close(fit.hyper_se["shape"], shape * step / np.sqrt(2 * at - above - below), rtol=1e-4)


@pytest.mark.slow
def test_firth_with_a_shape_is_the_same_under_jit():
    assert_backends_agree(F.NegativeBinomial(), X, OVERDISPERSED, firth=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_formula_that_is_all_rounding_near_its_limit_stops_there(seed):
    y = np.random.default_rng(seed).binomial(2 * UNDERDISPERSED.astype(int), 0.5)
    fit = ef.glm.fit(negative_binomial, X, y, link="log", estimate="r")
    assert fit.status == ef.Status.BOUNDARY
    close(fit.coef, ef.glm.fit(F.Poisson(), X, y).coef, atol=1e-5)
