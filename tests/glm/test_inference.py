"""Intervals, residuals, influence, sandwiches and evidence, against textbook formulas and refits."""

import jax
import numpy as np
import pandas as pd
import pytest
import users
from helpers import close, finite_differences, flat
from regressions import BINARY, CLASSES, COPIES, COUNTS, DESIGN, POSITIVES, REALS, ROWS, WEIGHTS, X
from scipy import linalg, special, stats

import expfam_jax as ef

F = ef.families
GROUPS = np.arange(ROWS) % 9


@pytest.fixture(scope="module")
def probit():
    """Return a probit fit, and each row's predictor, score and expected curvature."""
    fit = ef.glm.fit(F.Bernoulli(), X, BINARY, link="probit")
    eta = DESIGN @ np.asarray(fit.coef)
    return fit, eta, probit_score(eta), stats.norm.pdf(eta) ** 2 / (special.ndtr(eta) * special.ndtr(-eta))


def probit_score(eta):
    return stats.norm.pdf(eta) / np.where(BINARY, special.ndtr(eta), -special.ndtr(-eta))


def test_z_intervals(probit):
    fit, eta, *_ = probit
    close(fit.conf_int(0.9), np.transpose(stats.norm.interval(0.9, fit.coef, fit.se)))
    ends = np.transpose(stats.norm.interval(0.95, eta, np.sum(DESIGN @ fit.cov * DESIGN, axis=1) ** 0.5))
    close(fit.interval(X, kind="link"), ends)
    close(fit.interval(X), special.ndtr(ends))
    with pytest.raises(ValueError, match="level is 95"):
        fit.conf_int(95)


def test_t_intervals_through_a_falling_link():
    fit = ef.glm.fit(F.Gamma(), X, POSITIVES)
    close(fit.conf_int(), np.transpose(stats.t.interval(0.95, ROWS - 4, fit.coef, fit.se)))
    rows = np.r_[X[:2], [[0, 0, 0]]]
    offset = np.array([0, 0, 1e-3 - fit.intercept])
    ends = fit.interval(rows, offset=offset)
    close(ends[:2], 1 / fit.interval(rows, kind="link", offset=offset)[:2, ::-1])
    assert ends[2, 1] == np.inf


def test_residuals(probit):
    fit, eta, *_ = probit
    mean = special.ndtr(eta)
    close(fit.log_prob(X, BINARY), stats.bernoulli.logpmf(BINARY, mean))
    close(fit.residuals(X, BINARY), np.sign(BINARY - mean) * np.sqrt(-2 * fit.log_prob(X, BINARY)))
    close(fit.residuals(X, BINARY, "response"), BINARY - mean)
    close(fit.residuals(X, BINARY, "pearson"), (BINARY - mean) / np.sqrt(mean * (1 - mean)))
    close(fit.residuals(X, BINARY, "working"), (BINARY - mean) / stats.norm.pdf(eta))
    with pytest.raises(ValueError, match=r"y\[0\] is 2.0"):
        fit.residuals(X, np.r_[2, BINARY[1:]])
    with pytest.raises(ValueError, match="one entry for each of X's 80 rows"):
        fit.log_prob(X, BINARY[1:])
    with pytest.raises(ValueError, match="kind is 'raw'"):
        fit.residuals(X, BINARY, "raw")


@pytest.mark.core
def test_influence_is_exact_for_least_squares_far_from_the_origin():
    moved = np.round(X * 1024) / 1024 + [1e8, 0, 0]
    fit = ef.glm.fit(F.Normal(), moved, REALS, weights=WEIGHTS)
    found, design = fit.influence(moved, REALS, weights=WEIGHTS), np.c_[np.ones(ROWS), moved - [1e8, 0, 0]]
    root = np.sqrt(WEIGHTS)
    close(found.hat, np.sum(np.linalg.qr(design * root[:, None])[0] ** 2, axis=1), rtol=1e-6)
    fitted = design @ np.linalg.lstsq(design * root[:, None], REALS * root)[0]
    for i in range(5):
        kept = root * (np.arange(ROWS) != i)
        without = design @ np.linalg.lstsq(design * kept[:, None], REALS * kept)[0]
        close(found.cooks_distance[i], WEIGHTS @ (fitted - without) ** 2 / (4 * fit.dispersion), rtol=1e-5)
        spread = np.sqrt(fit.dispersion / WEIGHTS[i])
        close(found.loo_log_prob[i], stats.norm.logpdf(REALS[i], without[i], spread), rtol=1e-6)
    with pytest.raises(ValueError, match="The fit used weights"):
        fit.influence(moved, REALS)


@pytest.mark.parametrize(
    ("kind", "power", "factor"), [("HC0", 0, 1), ("HC1", 0, 80 / 76), ("HC2", 1, 1), ("HC3", 2, 1)]
)
def test_sandwiches(probit, kind, power, factor):
    fit, _, score, curvature = probit
    hat = curvature * np.sum(DESIGN @ np.asarray(fit.cov) * DESIGN, axis=1)
    meat = factor * DESIGN.T * (score**2 / (1 - hat) ** power) @ DESIGN
    close(fit.robust_cov(X, BINARY, kind), fit.cov @ meat @ fit.cov)


@pytest.mark.parametrize(("kind", "power", "factor"), [("HC1", 0, 9 / 8 * 79 / 76), ("HC2", 0.5, 1)])
def test_cluster_sandwiches(probit, kind, power, factor):
    fit, _, score, curvature = probit
    cov, whitened, sums = np.asarray(fit.cov), DESIGN * np.sqrt(curvature)[:, None], []
    for rows in np.eye(9, dtype=bool)[:, GROUPS]:
        inflation = linalg.fractional_matrix_power(
            np.eye(rows.sum()) - whitened[rows] @ cov @ whitened[rows].T, -power
        )
        sums.append(whitened[rows].T @ inflation.real @ (score / np.sqrt(curvature))[rows])
    expected = factor * cov @ np.transpose(sums) @ sums @ cov
    close(fit.robust_cov(X, BINARY, kind, pd.Series([f"school {g}" for g in GROUPS])), expected)
    close(jax.jit(lambda cluster: fit.robust_cov(X, BINARY, kind, cluster))(10 * GROUPS), expected)
    with pytest.raises(ValueError, match=r"cluster\[0\] is missing"):
        fit.robust_cov(X, BINARY, kind, np.where(GROUPS, GROUPS, np.nan))


def test_observed_information_and_laplaces_evidence(probit):
    fit, _, score, _ = probit

    def hessian(fit):
        return -finite_differences(lambda coef: DESIGN.T @ probit_score(DESIGN @ coef), np.asarray(fit.coef))

    inverse = np.linalg.inv(hessian(fit))
    close(fit.robust_cov(X, BINARY, "observed"), inverse, rtol=1e-6)
    close(
        fit.robust_cov(X, BINARY, bread="observed"), inverse @ (DESIGN.T * score**2 @ DESIGN) @ inverse, 1e-6
    )
    ridge = ef.glm.fit(F.Bernoulli(), X, BINARY, link="probit", l2=4)
    volume = -np.linalg.slogdet((hessian(ridge) + np.diag([0, 4, 4, 4])) / (2 * np.pi))[1] / 2
    close(ridge.log_evidence, ridge.loglik + stats.norm.logpdf(ridge.slopes, 0, 0.5).sum() + volume)


def test_the_evidence_is_exact_for_a_normal():
    l2 = np.array([[2.0, 1, 0], [1, 3, 0], [0, 0, 0.5]])
    fit = ef.glm.fit(F.Normal(), X, REALS, l2=l2, intercept=False, dispersion=1.7)
    marginal = 1.7 * (np.eye(ROWS) + X @ np.linalg.solve(l2, X.T))
    close(fit.log_evidence, stats.multivariate_normal.logpdf(REALS, cov=marginal))


def test_a_sandwich_needs_every_row(probit):
    with pytest.raises(ValueError, match="hold 79 observations, but the fit had 80"):
        probit[0].robust_cov(X, BINARY, weights=np.arange(ROWS) > 0)


def test_draws_from_the_posterior(probit):
    fit, *_ = probit
    draws = np.asarray(fit.sample_coef(jax.random.key(0), 40_000))
    close((draws.mean(axis=0) - fit.coef) / fit.se, 0, atol=0.02)
    close((np.cov(draws.T) - fit.cov) / np.outer(fit.se, fit.se), 0, atol=0.03)


def test_frequency_weights_are_repeated_rows():
    def results(X, y, weights, **copies):
        fit = ef.glm.fit(F.Gamma(), X, y, link="log", weights=weights, **copies)
        numbers = fit.coef, fit.se, fit.pvalues, fit.deviance, fit.null_deviance, fit.loglik, fit.bic
        return flat((numbers, fit.df_resid, fit.robust_cov(X, y, "HC3", weights=weights, **copies)))

    repeated = (np.repeat(values, COPIES, axis=0) for values in (X, POSITIVES, WEIGHTS))
    close(results(X, POSITIVES, WEIGHTS, freq_weights=COPIES), results(*repeated))


def test_classes():
    fit = ef.glm.fit(F.Categorical(3), X, CLASSES)
    probs, cov = np.asarray(fit.predict(X)), np.asarray(fit.cov)
    errors = np.eye(3)[CLASSES] - probs
    scores = (DESIGN[:, :, None] * errors[:, None, 1:]).reshape(ROWS, -1)
    close(fit.robust_cov(X, CLASSES), cov @ scores.T @ scores @ cov)
    close(fit.residuals(X, CLASSES, "pearson"), errors / np.sqrt(probs * (1 - probs)))
    close(np.sum(fit.residuals(X, CLASSES) ** 2), fit.deviance)
    close(fit.influence(X, CLASSES).hat.sum(), 8)
    close(fit.robust_cov(X, CLASSES, "HC3"), fit.robust_cov(X, CLASSES, "HC3", np.arange(ROWS)))
    slopes = finite_differences(
        lambda c: special.softmax(np.r_[0, DESIGN[0] @ c.reshape(4, 2)]), np.ravel(fit.coef)
    )
    spread = np.sqrt(np.diag(slopes @ cov @ slopes.T))
    close(fit.interval(X)[0], np.transpose(stats.norm.interval(0.95, probs[0], spread)), rtol=1e-6)
    assert fit.df_resid == 2 * ROWS - 8
    assert fit.conf_int().shape == (4, 2, 2)
    assert fit.sample_coef(jax.random.key(0), (5,)).shape == (5, 4, 2)


def test_a_batch_has_every_method_and_a_table():
    Y = np.stack([COUNTS, COUNTS[::-1], 0 * COUNTS, np.roll(COUNTS, 9)])
    with pytest.warns(ef.ConvergenceWarning):
        fits = ef.glm.fit_many(users.poisson, pd.DataFrame(X, columns=["a", "<b>", "c"]), Y)

    def results(fit, y):
        return fit.conf_int(), fit.residuals(X, y), fit.influence(X, y), fit.robust_cov(X, y, cluster=GROUPS)

    close(flat(jax.tree.map(lambda part: part[1], results(fits, Y))), flat(results(fits[1], Y[1])))
    assert fits.sample_coef(jax.random.key(0), 6).shape == (6, 4, 4)
    assert "&lt;b&gt;" in fits[0]._repr_html_()

    table = fits.table().query("term == 'c'")
    assert table["status"].tolist() == ["CONVERGED", "CONVERGED", "NO_MLE", "CONVERGED"]
    close(table["pvalue"], fits.pvalues[:, 3])
    p = table["pvalue"].dropna().sort_values()
    close(table["adjusted_pvalue"][p.index], np.minimum.accumulate((3 * p / [1, 2, 3])[::-1])[::-1])
    assert np.isnan(table["adjusted_pvalue"].iloc[2])
    close(fits.table("bonferroni")["adjusted_pvalue"][p.index], np.minimum(3 * p, 1))
