"""One GLM, against closed forms, SciPy, and other ways to pose the same model."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import users
from helpers import D_COEF, D_SE, D_X, D_Y, close, flat, no_compilation
from scipy import optimize, special, stats

import expfam_jax as ef

F = ef.families
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
DESIGN = np.c_[np.ones(60), X]
ETA = DESIGN @ [0.3, 0.5, -0.4]
WEIGHTS = RNG.uniform(0.5, 3, 60)
REALS, COUNTS, CLASSES = RNG.normal(ETA), RNG.poisson(np.exp(ETA)), RNG.integers(3, size=60)
POSITIVES = RNG.gamma(4, 1 / (4 * (3 + ETA)))


@pytest.mark.core
@pytest.mark.parametrize("family", [users.poisson, F.Poisson()])
def test_poisson(family):
    fit = ef.glm.fit(family, D_X, D_Y)
    close(flat((fit.coef, fit.se)), D_COEF + D_SE)
    close(flat((fit.intercept, fit.slopes)), D_COEF)
    mean = np.exp(D_COEF[0] + D_COEF[1] * D_X)
    best, here, null = (stats.poisson.logpmf(D_Y, rate).sum() for rate in (D_Y, mean, D_Y.mean()))
    close([fit.loglik, fit.deviance, fit.null_deviance], [here, 2 * (best - here), 2 * (best - null)])
    close([fit.aic, fit.bic, fit.nobs, fit.df_resid], [4 - 2 * here, 2 * np.log(5) - 2 * here, 5, 3])
    close(fit.pvalues, 2 * stats.norm.sf(np.abs(D_COEF) / D_SE))
    close(fit.predict(D_X), mean)
    close(fit.predict(D_X, "link"), np.log(mean))
    close(fit.predict(D_X, "natural"), np.log(mean))


@pytest.mark.core
def test_weighted_least_squares():
    fit = ef.glm.fit(F.Normal(), X, REALS, weights=WEIGHTS)
    inverse = np.linalg.inv(DESIGN.T * WEIGHTS @ DESIGN)
    coef = inverse @ (DESIGN.T * WEIGHTS) @ REALS
    rss = WEIGHTS @ (REALS - DESIGN @ coef) ** 2
    close(
        flat((fit.coef, fit.deviance, fit.dispersion, fit.cov)),
        flat((coef, rss, rss / 57, inverse * rss / 57)),
    )
    close(fit.loglik, stats.norm.logpdf(REALS, DESIGN @ coef, np.sqrt(rss / 60 / WEIGHTS)).sum())
    close(fit.aic, 8 - 2 * fit.loglik)
    close(fit.pvalues, 2 * stats.t.sf(np.abs(fit.coef / fit.se), 57))
    params = F.Normal().to_params(fit.predict(X, "natural", weights=WEIGHTS))
    close(flat(params), flat((DESIGN @ coef, rss / 57 / WEIGHTS)))


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e9)])
def test_the_units_of_y_do_not_matter(scale, shift):
    y = np.round(REALS * 1024) / 1024
    plain, moved = (ef.glm.fit(F.Normal(), X, y, weights=WEIGHTS) for y in (y, scale * y + shift))
    close(
        flat((moved.slopes, moved.se, moved.deviance / scale)),
        scale * flat((plain.slopes, plain.se, plain.deviance)),
        1e-6,
    )
    plain, moved = (ef.glm.fit(F.Gamma(), X, y, weights=WEIGHTS) for y in (POSITIVES, scale * POSITIVES))
    close(
        flat((scale * moved.coef, scale * moved.se, moved.deviance)),
        flat((plain.coef, plain.se, plain.deviance)),
    )


def test_gamma_follows_r_and_reports_a_true_likelihood():
    fit = ef.glm.fit(F.Gamma(), X, POSITIVES, weights=WEIGHTS)
    mean = 1 / (DESIGN @ np.asarray(fit.coef))
    close(DESIGN.T @ (WEIGHTS * (POSITIVES - mean)), 0, atol=1e-12)
    close(fit.dispersion, WEIGHTS @ (POSITIVES / mean - 1) ** 2 / 57)
    close(fit.cov, fit.dispersion * np.linalg.inv(DESIGN.T * (WEIGHTS * mean**2) @ DESIGN))
    close(fit.deviance, 2 * WEIGHTS @ (POSITIVES / mean - 1 - np.log(POSITIVES / mean)))

    def loss(dispersion):
        return -stats.gamma.logpdf(POSITIVES, WEIGHTS / dispersion, scale=mean * dispersion / WEIGHTS).sum()

    best = optimize.minimize_scalar(loss, bounds=(0.01, 5), options={"xatol": 1e-10})
    close(fit.loglik, -best.fun)
    close(
        ef.glm.fit(F.Gamma(), X, POSITIVES, weights=WEIGHTS, dispersion="mle").dispersion, best.x, rtol=1e-6
    )
    close(ef.glm.fit(F.Gamma(), X, POSITIVES, weights=WEIGHTS, dispersion=0.5).loglik, -loss(0.5))


def test_a_users_dispersed_family():
    family = ef.Family(
        T=lambda x: (x, 1 / x),
        A=lambda t: -2 * jnp.sqrt(t[0] * t[1]) - 0.5 * jnp.log(-2 * t[1]),
        log_h=lambda x: -0.5 * jnp.log(2 * jnp.pi * x**3),
        dispersed=lambda eta, dispersion: (eta / dispersion, -0.5 / dispersion),
        default_link="inverse_squared",
    )
    fit = ef.glm.fit(family, X, POSITIVES)
    mean = (DESIGN @ fit.coef) ** -0.5
    close(DESIGN.T @ (POSITIVES - mean), 0, atol=1e-12)
    close(fit.deviance, np.sum((POSITIVES - mean) ** 2 / (POSITIVES * mean**2)))
    shape = 60 / fit.deviance
    close(fit.loglik, stats.invgauss.logpdf(POSITIVES, mean / shape, scale=shape).sum())


def test_trials_are_repeated_rows():
    trials = RNG.integers(0, 6, 60)
    y = RNG.binomial(trials, special.expit(ETA))
    fit = ef.glm.fit(F.Binomial(), X, y, trials=trials)
    rows = ef.glm.fit(F.Bernoulli(), np.r_[X, X], np.repeat([1, 0], 60), weights=np.r_[y, trials - y])
    close(flat((fit.coef, fit.se)), flat((rows.coef, rows.se)))
    p = fit.predict(X, trials=1)
    close(fit.predict(X, trials=trials), trials * p)
    best, here, null = (
        stats.binom.logpmf(y, trials, p).sum() for p in (y / trials.clip(1), p, y.sum() / trials.sum())
    )
    close([fit.loglik, fit.deviance, fit.null_deviance], [here, 2 * (best - here), 2 * (best - null)])
    assert fit.nobs == np.sum(trials > 0)
    close(ef.glm.fit(F.Binomial(trials), X, y).coef, fit.coef)
    with pytest.raises(ValueError, match="used trials"):
        fit.predict(X)


def test_a_penalty_treats_classes_alike():
    fit = ef.glm.fit(F.Categorical(3), X, CLASSES, l2=4.0)
    assert fit.coef.shape == fit.se.shape == (3, 2)
    probs = fit.predict(X)
    close(probs, special.softmax(DESIGN @ np.pad(fit.coef, ((0, 0), (1, 0))), axis=1))
    slopes = np.pad(fit.slopes, ((0, 0), (1, 0)))
    close(X.T @ (np.eye(3)[CLASSES] - probs), 4 * (slopes - slopes.mean(axis=1, keepdims=True)))
    close(ef.glm.fit(F.Categorical(3), X, (CLASSES + 1) % 3, l2=4.0).predict(X), np.roll(probs, 1, axis=1))
    close(fit.deviance, -2 * fit.loglik)


@pytest.mark.parametrize("l2", [3.0, [0, 5.0], [[2.0, -2], [-2, 2]]])
def test_ridge(l2):
    fit = ef.glm.fit(users.poisson, X, COUNTS, l2=l2)
    penalty = np.pad(np.array(l2) if np.ndim(l2) == 2 else np.eye(2) * l2, (1, 0))
    mean = np.exp(DESIGN @ fit.coef)
    close(DESIGN.T @ (COUNTS - mean), penalty @ fit.coef, atol=1e-10)
    close(fit.cov, np.linalg.inv(DESIGN.T * mean @ DESIGN + penalty))


def test_more_columns_than_rows_with_a_penalty():
    wide = RNG.normal(size=(10, 50))
    fit = ef.glm.fit(F.Normal(), wide, REALS[:10], l2=0.5, intercept=False, dispersion=1)
    close(fit.coef, wide.T @ np.linalg.solve(wide @ wide.T + 0.5 * np.eye(10), REALS[:10]))
    assert fit.intercept == 0


def test_shared_natural_parameters():
    fit = ef.glm.fit(users.normal, X, REALS)
    coef, (rss,), *_ = np.linalg.lstsq(DESIGN, REALS)
    close(fit.coef, coef / (rss / 60))
    close(fit.predict(X), DESIGN @ coef)
    close(
        [fit.aic, fit.deviance],
        [8 - 2 * stats.norm.logpdf(REALS, DESIGN @ coef, (rss / 60) ** 0.5).sum(), 60],
    )


@pytest.mark.parametrize(
    ("family", "y"),
    [
        (users.gamma, POSITIVES),
        (users.chi_square, RNG.chisquare(np.exp(2 * ETA))),
        (users.dirichlet, np.array([RNG.dirichlet([2 + eta, 0.3, 5 - eta]) for eta in ETA])),
        (F.MultivariateNormal(2), np.c_[REALS, POSITIVES]),
    ],
)
def test_any_family_meets_its_score_equations(family, y):
    fit = ef.glm.fit(family, X, y)
    theta = fit.predict(X, "natural")
    first, *rest = jax.tree.leaves(jax.tree.map(np.subtract, family.statistic(y), family.moments(theta)))
    close(flat((DESIGN.T @ first, [part.sum(axis=0) for part in rest])), 0, atol=1e-8)
    close(fit.loglik, family.log_prob(theta, y).sum())
    if family is users.dirichlet:  # One row's likelihood has no maximum.
        assert np.isnan(fit.deviance)
    else:
        assert 0 < fit.deviance < fit.null_deviance
    if family in (users.chi_square, users.dirichlet):
        assert np.all(theta > -1)


def test_rows_in_blocks_give_the_same_fit():
    copies = 1001
    fit = ef.glm.fit(users.poisson, np.tile(X, (copies, 1)), np.tile(COUNTS, copies))
    small = ef.glm.fit(users.poisson, X, COUNTS)
    close(
        flat((fit.coef, fit.cov * copies, fit.deviance / copies)),
        flat((small.coef, small.cov, small.deviance)),
    )


@pytest.mark.core
def test_a_second_fit_does_not_retrace():
    ef.glm.fit(F.Poisson(), D_X, D_Y)
    with no_compilation():
        ef.glm.fit(F.Poisson(), [4, 1, 2, 3, 3], D_Y[::-1].astype(int), l2=2, max_steps=50, dispersion=2.0)
    with pytest.raises(AssertionError), no_compilation():
        jax.jit(lambda x: x + 1)(1.0)


def test_a_fit_is_a_pytree_without_rows():
    fit = jax.jit(ef.glm.fit)(users.poisson, X, COUNTS)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(fit)) == 9
    close(jax.jit(lambda fit: fit.predict(X))(fit), np.exp(DESIGN @ fit.coef))


def test_init_and_max_steps():
    assert ef.glm.fit(users.poisson, D_X, D_Y, init=D_COEF).steps == 1
    close(ef.glm.fit(users.poisson, D_X, D_Y, init=[-20, 9]).coef, D_COEF)
    with pytest.warns(ef.ConvergenceWarning, match="in 1 steps. Raise max_steps"):
        assert ef.glm.fit(users.poisson, D_X, D_Y, max_steps=1).status == ef.Status.MAX_STEPS


def test_summary_and_column_names():
    fit = ef.glm.fit(F.Poisson(), pd.DataFrame({"dose": D_X}), pd.Series(D_Y))
    lines = [line.split() for line in fit.summary().splitlines()]
    assert ["dose", "0.773369", "0.199647", "3.874", "0.000107", "***"] in lines
    assert "on 4 degrees of freedom" in fit.summary()
    assert repr(fit) == fit.summary()
    with pytest.raises(ValueError, match="but the fit had"):
        fit.predict(pd.DataFrame({"age": D_X}))
    assert "x1[2]" in ef.glm.fit(F.Categorical(3), X, CLASSES).summary()
