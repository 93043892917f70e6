"""Kernel fits against scikit-learn, the GLM, quadrature and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import users
from helpers import SHARED, close, finite_differences, needs_shared, no_compilation
from scipy import integrate, stats
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as reference

import expfam_jax as ef
from expfam_jax._src.kernel.dual import Dual

K, NORMAL, POISSON = ef.kernel, ef.families.Normal(), ef.families.Poisson()
rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(40, 2)), rng.normal(size=(5, 2))
X[1] = X[0]
Y, COUNTS = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=40), rng.poisson(np.exp(1 + np.sin(X[:, 0])))


def regress(X=X, y=Y, lengthscale=0.8, dispersion=0.1, **options):
    return K.fit(NORMAL, K.RBF(lengthscale, 2.0), X, y, dispersion=dispersion, **options)


@pytest.mark.core
def test_regression_matches_scikit_learn():
    fit, theirs = regress(), GaussianProcessRegressor(2 * reference.RBF(0.8), alpha=0.1, optimizer=None)
    mean, deviation = theirs.fit(X, Y).predict(NEW, return_std=True)
    close(fit.latent(NEW), (mean, deviation**2), 1e-9)
    close(fit.log_evidence, theirs.log_marginal_likelihood_value_, 1e-10)
    close(fit.log_predictive(NEW, Y[:5]), stats.norm.logpdf(Y[:5], mean, np.sqrt(deviation**2 + 0.1)))
    assert "CONVERGED" in repr(fit)
    with no_compilation():
        moved = regress(pd.DataFrame(X + 1e6), Y.tolist())
    close(moved.latent(NEW + 1e6), (mean, deviation**2), 1e-7)


def test_regression_multiplies_by_the_gram_matrix_only_four_times(monkeypatch):
    calls, multiply = [], Dual._gram_times
    monkeypatch.setattr(Dual, "_gram_times", lambda *args: calls.append(1) or multiply(*args))
    assert regress().converged
    assert len(calls) <= 4


def test_nearly_noiseless_data_are_interpolated():
    close(regress(y=np.sin(X[:, 0]), dispersion=1e-10).latent(X[:5])[0], np.sin(X[:5, 0]), 0, 1e-6)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"X\[3, 0\] is nan"):
        regress(np.where(np.arange(40)[:, None] == 3, np.nan, X))
    with pytest.raises(ValueError, match=r"y\[2\] is inf"):
        regress(y=np.where(np.arange(40) == 2, np.inf, Y))
    with pytest.raises(ValueError, match="a row for each of y's 40"):
        regress(X[1:])
    with pytest.raises(ValueError, match="Poisson has none"):
        K.fit(POISSON, K.RBF(), X, COUNTS, dispersion=2.0)
    with pytest.raises(ValueError, match="rank"):
        regress(np.zeros(1_000_000), np.zeros(1_000_000))


def test_gradient_at_zero_distance():
    def evidence(lengthscale):
        points, y = [[0, 0], [1, 0.5], [1, 0.5], [2, -1]], [0.3, 1, 1.2, -0.4]
        return K.fit(NORMAL, K.Matern(1.5, lengthscale), points, y, dispersion=0.1).log_evidence

    close(jax.jit(jax.value_and_grad(evidence))(1.5), (-3.796511332, -0.1836888010))


def test_binary_evidence_matches_scikit_learn():
    theirs = GaussianProcessClassifier(2 * reference.RBF(0.8), optimizer=None).fit(X, Y > 0)
    fit = K.fit(users.bernoulli, K.RBF(0.8, 2.0), X, Y > 0)
    close(fit.log_evidence, theirs.log_marginal_likelihood_value_)
    close(fit.predict(NEW), theirs.predict_proba(NEW)[:, 1], 0, 1e-3)


def test_tuning_matches_scikit_learn():
    theirs = GaussianProcessRegressor(1.0 * reference.RBF() + reference.WhiteKernel()).fit(X, Y)
    fit = regress(tune=True)
    close([fit.kernel.variance, fit.kernel.lengthscale, fit.dispersion], np.exp(theirs.kernel_.theta), 1e-3)
    # The same optimum is found in any units.
    scaled = regress(1e3 * X, 1e4 * Y, tune=True)
    close(scaled.log_evidence + 40 * np.log(1e4), theirs.log_marginal_likelihood_value_, 1e-7)


def test_low_rank_ignores_rows_of_weight_zero():
    points, y = np.append(X[:, 0], [np.nan, 1e300]), np.append(Y, [0, np.nan])
    fit = regress(points, y, weights=np.arange(42) < 40, rank=30)
    theirs = GaussianProcessRegressor(2 * reference.RBF(0.8), alpha=0.1, optimizer=None).fit(X[:, :1], Y)
    close(fit.log_evidence, theirs.log_marginal_likelihood_value_, 1e-7)


def test_joint_covariance_samples_and_intervals():
    fit = regress()
    theirs = GaussianProcessRegressor(2 * reference.RBF(0.8), alpha=0.1, optimizer=None).fit(X, Y)
    mean, cov = theirs.predict(NEW, return_cov=True)
    close(fit.latent(NEW, full_cov=True)[1], cov, 0, 1e-10)
    close(np.cov(fit.sample_latent(jax.random.key(0), NEW, 40_000).T), cov, 0, 0.03 * cov.max())
    for kind, noise in (("mean", 0), ("observation", 0.1)):
        close(fit.interval(NEW, 0.9, kind).T, stats.norm.interval(0.9, mean, np.sqrt(np.diag(cov) + noise)))


@pytest.mark.parametrize(
    ("family", "y", "link"), [(POISSON, COUNTS, None), (users.bernoulli, Y > 0, "probit")]
)
def test_linear_kernel_is_the_ridge_glm(family, y, link):
    fit = K.fit(family, K.Linear(0.5), X, y, intercept=True, link=link)
    glm = ef.glm.fit(family, X, y, l2=2.0, link=link)
    close(fit.latent(NEW)[0], glm.predict(NEW, "link"))
    close([fit.log_evidence, fit.intercept], [glm.log_evidence, glm.intercept])


def test_counts_with_exposure_and_covariates():
    offset, z = np.linspace(-1, 1, 40), X[:, 1] + 50
    fit = K.fit(POISSON, K.RBF(), X, COUNTS, offset=offset, intercept=True, covariates=z)
    values, vectors = np.linalg.eigh(K.RBF()(X))
    design = np.column_stack([z, vectors * np.sqrt(values.clip(0))])
    glm = ef.glm.fit(POISSON, design, COUNTS, offset=offset, l2=np.arange(41) > 0)
    close(fit.coef, glm.coef[:2], 1e-6)
    close(fit.log_evidence, glm.log_evidence)

    (mean,), (variance,) = fit.latent([[4, 4]], covariates=[50])
    close(fit.predict([[4, 4]], 3.0, covariates=[50]), np.exp(3 + mean + variance / 2))
    f = np.log(900) + np.linspace(-0.5, 0.5, 2001)
    wanted = integrate.trapezoid(
        stats.poisson.pmf(900, np.exp(f)) * stats.norm.pdf(f, 3 + mean, variance**0.5), f
    )
    close(fit.log_predictive([[4, 4]], [900], 3.0, covariates=[50]), np.log(wanted))
    with pytest.raises(ValueError, match="used offset"):
        fit.predict(X, covariates=z)
    with pytest.warns(ef.ConvergenceWarning, match="No optimum"):
        none = K.fit(POISSON, K.RBF(), X, 0 * COUNTS, offset=offset, intercept=True, covariates=z)
    assert none.status == ef.Status.NO_MLE


def test_progress(capsys):
    for fit in (
        lambda: regress(tune=True, progress=True),
        lambda: K.fit_density(K.RBF(), Y, ef.support.Reals(), progress=True),
    ):
        assert fit().converged
        jax.effects_barrier()
        assert " steps" in capsys.readouterr().err


def test_float32():
    fit, exact = regress(X.astype(np.float32), Y.astype(np.float32), tune=True), regress(tune=True)
    assert fit.log_evidence.dtype == fit.predict(NEW).dtype == np.float32
    close(fit.log_evidence, exact.log_evidence, 1e-4)
    close(fit.latent(NEW), exact.latent(NEW), 0, 1e-2)


def test_a_fit_to_float32_data_must_survive_rounding():
    single = X.astype(np.float32), Y.astype(np.float32)
    close(regress(*single, rank=30).latent(NEW), regress(rank=30).latent(NEW), 0, 1e-2)
    with pytest.warns(ef.ConvergenceWarning, match="too large for float32"):
        assert regress(*single, dispersion=1e-8).status == ef.Status.STALLED


def test_float32_keeps_timestamps_and_a_high_level():
    exact, stamps = regress(intercept=True, dispersion=1e-3), 1.7e9 + 60 * X
    with jax.enable_x64(False):
        fit = jax.jit(lambda y: regress(stamps, y, 48.0, 1e-3, intercept=True))(Y + 200)
        actual = np.asarray(fit.latent(1.7e9 + 60 * NEW)[0])
        with pytest.raises(ValueError, match="rounds column 0 of X"):
            jax.jit(lambda y: K.fit(NORMAL, K.Linear(), stamps, y))(Y)
    assert fit.log_evidence.dtype == np.float32
    close(fit.log_evidence, exact.log_evidence, 1e-3)
    close(actual - 200, exact.latent(NEW)[0], 0, 5e-3)


def test_an_estimated_shape_at_its_limit():
    family, even = ef.families.NegativeBinomial(), np.arange(40) % 2 + 3
    assert K.fit(family, K.RBF(), X, even).status == ef.Status.BOUNDARY
    assert K.fit(family, K.RBF(), X, 20 * (np.arange(40) % 3) ** 2).status == ef.Status.CONVERGED


@pytest.mark.slow
def test_gradients_through_a_batch_with_a_failed_lane():
    def total(p):
        def one(y):
            fit = K.fit(POISSON, K.RBF(p[0], p[1]), X, y, intercept=True, weights=1 + p[2] * X[:, 0] ** 2)
            return jnp.where(
                fit.converged, fit.log_evidence + sum(map(jnp.sum, fit.latent(NEW))), 0
            ), fit.status

        values, status = jax.vmap(one)(jnp.array([COUNTS, -COUNTS]))
        return jnp.sum(values), status

    point, both = np.array([0.8, 1.5, 0.2]), jax.jit(jax.value_and_grad(total, has_aux=True))
    (_, status), gradient = both(point)
    assert status.tolist() == [ef.Status.CONVERGED, ef.Status.INVALID_DATA]
    close(gradient, finite_differences(lambda p: both(p)[0][0], point)[0], 1e-6)


@pytest.mark.slow
def test_gradient_through_tuning():
    # The tuned noise variance is in proportion to y².
    value, slope = jax.jit(jax.value_and_grad(lambda scale: regress(y=scale * Y, tune=True).dispersion))(1.0)
    close(slope, 2 * value, 1e-3)


def test_a_domain_that_excludes_the_prior_mean():
    fit = K.fit(users.exponential, K.RBF(1.0, 0.1), X, np.exp(Y), intercept=True)
    theta = fit.latent(X)[0]
    close(theta - fit.intercept, K.RBF(1.0, 0.1)(X) @ (np.exp(Y) + 1 / theta), 0, 1e-7)


def test_a_latent_mean_at_the_edge_of_the_domain():
    fit = K.fit(users.exponential, K.RBF(), X[:10], np.exp(Y[:10]))
    with pytest.warns(RuntimeWarning, match="leaves the domain"):
        assert np.isnan(fit.predict([[1e3, 1e3]]))


def test_natural_parameters_of_a_vector_are_stationary():
    family, y = ef.families.MultivariateNormal(2), np.column_stack([Y, X[:, 1] + Y])[:20]
    fit = K.fit_natural(family, (K.RBF(), K.RBF(2.0, 0.5)), X[:20, 0], y)
    theta = fit.latent(X[:20, 0])[0]
    parts = zip(
        fit.kernel, theta, family.fit(y).theta, family.statistic(y), family.moments(theta), strict=True
    )
    for kernel, latent, centre, seen, expected in parts:
        close(latent - centre[None], np.tensordot(kernel(X[:20, 0]), seen - expected, 1), 0, 1e-6)
    assert np.isfinite(fit.log_predictive([0.0, 50.0], y[:2])).all()


@pytest.mark.slow
@needs_shared
def test_motorcycle_is_heteroscedastic():
    frame = pd.read_csv(SHARED / "data" / "mcycle.csv")
    (x, y), held_out = ((frame - frame.mean()) / frame.std()).to_numpy().T, np.arange(133) % 4 == 0
    plain = K.fit(NORMAL, K.RBF(), x[~held_out], y[~held_out], tune=True)
    fit = K.fit_natural(NORMAL, (K.RBF(), K.RBF()), x[~held_out], y[~held_out], tune=True)
    assert (
        fit.log_predictive(x[held_out], y[held_out]).sum()
        > plain.log_predictive(x[held_out], y[held_out]).sum() + 2
    )
    before, after = np.diff(fit.interval([-1.4, 0.5], kind="observation"))
    assert before < after / 3
    assert min(kernel.variance for kernel in fit.kernel) > 10


@needs_shared
def test_infant_deaths_vary_in_space():
    frame = pd.read_csv(SHARED / "data" / "nc_sids.csv")
    places = frame[["x_km", "y_km"]]
    fit = K.fit(
        POISSON, K.RBF(), places, frame.sids74, offset=np.log(frame.expected74), intercept=True, tune=True
    )
    constant = stats.poisson.logpmf(frame.sids79, frame.expected79).sum()
    close(constant, -250.1, 0, 0.05)
    assert fit.log_predictive(places, frame.sids79, np.log(frame.expected79)).sum() > constant + 3


def test_float64_data_keep_their_digits_with_x64_off():
    exact, stamps, new = regress(), 1.7e9 + 60 * X, 1.7e9 + 60 * NEW
    with jax.enable_x64(False):
        fit = regress(stamps, lengthscale=48.0)
        close(fit.log_evidence, exact.log_evidence, 1e-7)
        actual = fit.latent(new)
        traced = jax.jit(lambda: fit.latent(new))()
    assert type(actual[0]) is np.ndarray
    close(actual, exact.latent(NEW), 1e-6)
    close(traced, actual, 0, 1e-4)


def test_a_fit_that_float32_cannot_hold_is_not_rounded():
    with jax.enable_x64(False):
        fit = regress(dispersion=1e-9)
        assert np.isfinite(fit.latent(NEW)).all()
        assert np.isnan(jax.jit(lambda fit: fit.latent(NEW))(fit)).all()
        with pytest.raises(ValueError, match="jax_enable_x64"):
            jax.grad(lambda x: fit.latent(x)[0].sum())(jnp.asarray(NEW))


@pytest.mark.slow
def test_a_tuned_fit_depends_on_neither_units_nor_the_order_of_rows():
    fit, rng = regress(tune=True), np.random.default_rng(1)
    for across, up in 10.0 ** rng.uniform(-9, 9, (3, 2)):
        order = rng.permutation(40)
        other = regress(across * (X[order] + 1e4), up * Y[order], tune=True)
        close(other.log_evidence + 40 * np.log(up), fit.log_evidence, 1e-7)
        close(other.latent(across * (NEW + 1e4))[0] / up, fit.latent(NEW)[0], 1e-5)


def test_a_level_that_swamps_the_noise_is_refused():
    with pytest.raises(ValueError, match="Pass intercept=True"):
        regress(y=Y + 1e8, tune=True)


def test_an_intercept_takes_any_level():
    near = regress(intercept=True, tune=True)
    with jax.enable_x64(False):
        far = regress(y=Y + 1.7e9, intercept=True, tune=True)
        actual = far.predict(NEW) - 1.7e9, far.intercept - 1.7e9
    close(np.hstack(actual), np.append(near.predict(NEW), near.intercept), 0, 1e-4)


def test_a_fit_keeps_the_globals_of_its_kernel():
    setting = {"length": 0.8}

    def bell(x, z):
        return 2 * jnp.exp(-jnp.sum((x - z) ** 2) / (2 * setting["length"] ** 2))

    first = K.fit(NORMAL, K.Custom(bell), X, Y, dispersion=0.1)
    setting["length"] = 2.0
    second = K.fit(NORMAL, K.Custom(bell), X, Y, dispersion=0.1)
    close(first.latent(NEW), regress().latent(NEW))
    close(second.latent(NEW), regress(lengthscale=2.0).latent(NEW))


@pytest.mark.parametrize("columns", [0, [0, 1]])
def test_natural_parameters_take_any_level(columns):
    y = np.column_stack([Y, X[:, 1] + Y])[:20, columns]
    family, y = ef.families.MultivariateNormal(2) if y.ndim > 1 else NORMAL, y - y.mean(axis=0)

    def results(level):
        fit = K.fit_natural(family, (K.RBF(), K.RBF(2.0, 0.1)), X[:20, 0], y + level)
        mean = family.to_params(fit.latent(NEW[:, 0])[0])["mean"]
        moved = mean, fit.predict(NEW[:, 0]), fit.interval(NEW[:, 0])
        fixed = fit.log_evidence, fit.log_predictive(NEW[:, 0], y[:5] + level)
        return np.hstack([*(np.ravel(part) - level for part in moved), *fixed])

    close(results(1e7), results(0), 0, 1e-5)
