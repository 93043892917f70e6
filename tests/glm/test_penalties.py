"""l1, the elastic net, Firth's penalty and paths."""

import jax
import numpy as np
import pytest
import scipy.sparse
import users
from helpers import close, flat, no_compilation
from regressions import BINARY, CLASSES, COUNTS, DESIGN, REALS, ROWS, X
from scipy import special, stats

import expfam_jax as ef

F = ef.families


def check_kkt(fit, X, residuals, l1, l2=0.0, atol=1e-8):
    slopes = np.asarray(fit.slopes)
    pull, l1 = X.T @ residuals - l2 * slopes, np.broadcast_to(l1, len(slopes))
    assert fit.status == ef.Status.CONVERGED
    close(np.sum(residuals), 0, atol=atol)
    close(pull[slopes != 0], (l1 * np.sign(slopes))[slopes != 0], atol=atol)
    assert np.all(np.abs(pull[slopes == 0]) <= l1[slopes == 0] + atol)


@pytest.mark.core
def test_the_elastic_net_meets_the_kkt_conditions_with_exact_zeros():
    counts = []
    for l1, l2 in [(1e-3, 0), (30, 0), (30, 20), (90, 1), (1e9, 0)]:
        fit = ef.glm.fit(users.poisson, X, COUNTS, l1=l1, l2=l2)
        check_kkt(fit, X, COUNTS - np.exp(DESIGN @ np.asarray(fit.coef)), l1, l2)
        counts.append(np.count_nonzero(fit.slopes))
        assert fit.df_resid == ROWS - 1 - counts[-1]
    assert counts[0] == 3
    assert counts[-1] == 0
    assert 0 < counts[3] < 3
    assert np.isnan(flat((fit.se, fit.cov, fit.log_evidence))).all()
    assert "holds 3 coefficients at 0" in fit.summary()
    with no_compilation():
        ef.glm.fit(users.poisson, X, COUNTS, l1=7)
    with pytest.raises(ValueError, match="l1 must be finite and at least 0"):
        ef.glm.fit(users.poisson, X, COUNTS, l1=-1)


def test_unpenalised_columns_can_still_be_aliased_or_separate():
    repeated = np.c_[X[:, :2], 2 * X[:, 0]]
    with pytest.warns(ef.AliasingWarning, match="'x2'"):
        fit = ef.glm.fit(users.poisson, repeated, COUNTS, l1=[0, 5, 0])
    check_kkt(fit, repeated, COUNTS - fit.predict(repeated), [0, 5, 0])
    with pytest.warns(ef.ConvergenceWarning, match="'x1'"):
        ef.glm.fit(users.poisson, np.c_[X[:, 0], COUNTS == 0, X[:, 1]], COUNTS, l1=[1, 0, 1])


def test_a_traced_l1_of_zero_is_no_penalty():
    fit, plain = (
        jax.jit(lambda l1: ef.glm.fit(users.poisson, X, COUNTS, l1=l1))(0.0),
        ef.glm.fit(users.poisson, X, COUNTS),
    )
    close(flat((fit.coef, fit.se, fit.log_evidence)), flat((plain.coef, plain.se, plain.log_evidence)))


@pytest.mark.parametrize("columns", [150, 600])
def test_more_columns_than_rows(columns):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(40, columns)) + rng.normal(size=(40, 1))
    y = wide[:, :4].sum(axis=1) + rng.normal(size=40)
    for l1 in (20, 0.3):
        fit = ef.glm.fit(F.Normal(), wide, y, l1=l1, dispersion=1)
        check_kkt(fit, wide, y - fit.predict(wide), l1, atol=1e-6)
        assert np.count_nonzero(fit.slopes) < 40


def test_l1_under_a_link_with_a_sparse_design():
    fit = ef.glm.fit(F.Bernoulli(), scipy.sparse.csc_array(X), BINARY, link="cauchit", l1=3.0)
    eta = DESIGN @ np.asarray(fit.coef)
    mean = stats.cauchy.cdf(eta)
    check_kkt(fit, X, (BINARY - mean) * stats.cauchy.pdf(eta) / (mean * (1 - mean)), 3.0)


def test_l1_treats_classes_alike():
    fit, turned = (ef.glm.fit(F.Categorical(3), X, (CLASSES + k) % 3, l1=2.0) for k in (0, 1))
    close(turned.predict(X), np.roll(fit.predict(X), 1, axis=1))
    logits = np.pad(fit.slopes, ((0, 0), (1, 0)))
    logits -= np.median(logits, axis=1, keepdims=True)
    pull = X.T @ (np.eye(3)[CLASSES] - fit.predict(X))
    assert 0 < np.count_nonzero(logits) < 6
    close(pull[logits != 0], 2 * np.sign(logits[logits != 0]))
    assert np.all(np.abs(pull) <= 2 + 1e-8)


def test_firth_meets_the_adjusted_score_equations_under_separation():
    for y in (X[:, 0] > 0.1, np.zeros(ROWS, bool), BINARY):
        fit = ef.glm.fit(F.Bernoulli(), X, y, firth=True)
        p = special.expit(DESIGN @ np.asarray(fit.coef))
        cov = np.linalg.inv(DESIGN.T * (p * (1 - p)) @ DESIGN)
        hat = p * (1 - p) * np.sum(DESIGN @ cov * DESIGN, axis=1)
        close(DESIGN.T @ (y - p + hat * (0.5 - p)), 0, atol=1e-9)
        close(fit.cov, cov)
        close(fit.loglik, stats.bernoulli.logpmf(y, p).sum())


def test_firth_in_a_batch_adds_half_a_count_to_each_group():
    Y = np.array([[0, 0, 0, 3], [2, 1, 0, 0], [0, 0, 0, 0]])
    fits = ef.glm.fit_many(users.poisson, [0, 0, 1, 1], Y, firth=True)
    close(fits.predict([0, 1]), (Y.reshape(3, 2, 2).sum(axis=2) + 0.5) / 2)


def test_a_path_is_its_single_fits_and_their_held_out_loss():
    folds = np.array(list("abcd"))[np.arange(ROWS) % 4]
    path = ef.glm.fit_path(users.poisson, X, COUNTS, l1_ratio=0.75, penalties=6, min_ratio=0.01, folds=folds)
    top = np.max(np.abs(X.T @ (COUNTS - COUNTS.mean()))) / 0.75
    close(path.penalties, top * np.geomspace(1, 0.01, 6), rtol=1e-7)
    assert not path[0].slopes.any()

    losses = np.empty((4, 6))
    for k, penalty in enumerate(np.asarray(path.penalties)):
        close(path.coef[k], ef.glm.fit(users.poisson, X, COUNTS, l1=0.75 * penalty, l2=0.25 * penalty).coef)
        for i, out in enumerate(folds == name for name in "abcd"):
            fit = ef.glm.fit(
                users.poisson, X[~out], COUNTS[~out], l1=0.75**2 * penalty, l2=0.75 * 0.25 * penalty
            )
            losses[i, k] = -2 * np.mean(stats.poisson.logpmf(COUNTS[out], fit.predict(X[out])))
    close(flat((path.cv_loss, path.cv_se)), flat((losses.mean(axis=0), stats.sem(losses))))
    close(path.best.coef, path.coef[np.argmin(losses.mean(axis=0))])
    assert path.index(one_se=True) < path.index()
    assert len(repr(path).splitlines()) == 7


def test_a_ridge_path_does_not_depend_on_the_units_of_y():
    plain, moved = (ef.glm.fit_path(F.Normal(), X, y, l1_ratio=0, penalties=9) for y in (REALS, 1e6 * REALS))
    close(moved.coef, 1e6 * plain.coef)
    close(plain.coef[-1], np.linalg.lstsq(DESIGN, REALS)[0], atol=1e-3)
    assert plain.fits.edf[0] < 1.05


def test_a_ridge_spends_the_trace_of_its_hat_matrix():
    wide = np.random.default_rng(0).normal(size=(ROWS, 100))
    fit, design = ef.glm.fit(F.Normal(), wide, REALS, l2=300), np.c_[np.ones(ROWS), wide]
    edf = np.trace(design @ np.linalg.solve(design.T @ design + np.diag([0] + [300] * 100), design.T))
    close([fit.edf, fit.dispersion, fit.aic], [edf, fit.deviance / (ROWS - edf), 2 * (edf + 1 - fit.loglik)])
    close(fit.pvalues, 2 * stats.t.sf(np.abs(fit.coef / fit.se), ROWS - edf))


def test_firth_needs_the_dispersion():
    with pytest.raises(ValueError, match="Pass dispersion"):
        ef.glm.fit(F.Gamma(), X, COUNTS + 1, firth=True)
    fit = ef.glm.fit(F.Gamma(), X[:, :0], COUNTS + 1, firth=True, dispersion=0.1)
    close(fit.coef, (ROWS - 0.1) / np.sum(COUNTS + 1))


def test_a_ridge_path_at_given_penalties():
    path = ef.glm.fit_path(F.Normal(), X, REALS, l1_ratio=0, penalties=[0, 30, 3], folds=None)
    assert path.penalties.tolist() == [30, 3, 0]
    for penalty, coef in zip(path.penalties, path.coef, strict=True):
        close(coef, np.linalg.solve(DESIGN.T @ DESIGN + np.diag([0, *[penalty] * 3]), DESIGN.T @ REALS))
    with pytest.raises(ValueError, match="not cross-validated"):
        path.index()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": 1}, "takes no l1"),
        ({"l1_ratio": 2}, "l1_ratio is 2"),
        ({"penalties": [1, -1]}, "finite numbers from 0"),
        ({"penalty_factors": 0}, "not all 0"),
        ({"folds": 81}, "only 80 rows"),
        ({"folds": np.ones(ROWS)}, "one group"),
    ],
)
def test_bad_paths_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.glm.fit_path(users.poisson, X, COUNTS, **options)
