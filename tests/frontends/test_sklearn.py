"""The scikit-learn estimators, with x64 off, against scikit-learn's own."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import close, no_compilation
from scipy import sparse, stats
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import expfam_jax as ef
from expfam_jax.sklearn import GLMClassifier, GLMRegressor

N = 90
_rng = np.random.default_rng(0)
X, WEIGHTS = _rng.normal(size=(N, 4)), _rng.uniform(0.5, 2, N)
COUNTS = _rng.poisson(np.exp(1 + X[:, 0] / 2))
ANSWERS = np.where(X[:, 0] + _rng.logistic(size=N) > 0, "yes", "no")
CLASSES = np.argmax(X[:, :3] + _rng.gumbel(size=(N, 3)), axis=1) + 5
TIGHT = {"tol": 1e-12, "max_iter": 100_000}


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.enable_x64(False):
        yield


def agree(ours, theirs, y, methods=("predict",), X=X):
    ours, theirs = (model.fit(X, y, sample_weight=WEIGHTS) for model in (ours, theirs))
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, strict=True)
    for name in methods:
        np.testing.assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-5, strict=True)
    return ours, theirs


def test_poisson_regression():
    theirs = linear_model.PoissonRegressor(alpha=3 / WEIGHTS.sum(), solver="newton-cholesky", **TIGHT)
    ours, _ = agree(GLMRegressor("poisson", l2=3.0), theirs, COUNTS)
    assert ours.fit_.nobs == N
    assert ours.n_iter_ > 0


@pytest.mark.parametrize("y", [ANSWERS, pytest.param(CLASSES, marks=pytest.mark.slow)])
def test_logistic_regression(y):
    methods = "predict_proba", "predict_log_proba", "decision_function"
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10)
    ours, theirs = agree(GLMClassifier(), theirs, y, methods)
    assert np.array_equal(ours.predict(X), theirs.predict(X))
    assert np.array_equal(ours.classes_, theirs.classes_)


@pytest.mark.slow
@pytest.mark.parametrize("design", [X, sparse.coo_array(X * (X > 0))])
def test_ridge_and_lasso(design):
    agree(GLMRegressor(l2=5.0), linear_model.Ridge(5.0, **TIGHT), COUNTS * 1.0, X=design)
    lasso = linear_model.Lasso(40 / WEIGHTS.sum(), **TIGHT)
    ours, theirs = agree(GLMRegressor(l1=40.0), lasso, COUNTS * 1.0, X=design)
    assert (ours.coef_ == 0).any()
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.slow
def test_an_elastic_net_on_classes_keeps_its_zeros():
    theirs = linear_model.LogisticRegression(C=0.1, l1_ratio=0.5, solver="saga", random_state=0, **TIGHT)
    ours, theirs = agree(GLMClassifier(l1=5.0, l2=5.0), theirs, CLASSES, ["predict_proba"])
    assert (ours.coef_ == 0).any()
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.slow
def test_another_link():
    model = GLMClassifier(link="probit", l2=0.0, fit_intercept=False).fit(X, ANSWERS)
    eta = 10 * X @ model.coef_[0]
    close(model.predict_log_proba(10 * X), stats.norm.logcdf(np.stack([-eta, eta], 1)), atol=1e-15)


def test_folds_and_penalties_share_compiled_code():
    pipeline = make_pipeline(StandardScaler(), ef.sklearn.GLMRegressor(ef.families.Poisson()))
    pipeline.fit(X, COUNTS).predict(X)
    with no_compilation():
        search = GridSearchCV(pipeline, {"glmregressor__l2": [1e6, 1.0]}, cv=4, error_score="raise")
        assert search.fit(X, COUNTS).best_params_ == {"glmregressor__l2": 1.0}


def test_names_pickle_and_clone():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = GLMRegressor(ef.families.Poisson()).fit(frame, COUNTS)
    assert model.fit_.columns == ("Intercept", *model.feature_names_in_)
    close(X.T @ (COUNTS - model.predict(frame)), 0, atol=1e-10)
    close(pickle.loads(pickle.dumps(model)).predict(frame), model.predict(frame))
    close(clone(model).fit(frame, COUNTS).coef_, model.coef_)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "y"), [(GLMRegressor, COUNTS), (GLMClassifier, ANSWERS)])
def test_progress(make, y, capsys):
    shown = make(progress=True).fit(X, y)
    jax.effects_barrier()
    assert "steps" in capsys.readouterr().err
    close(shown.coef_, make().fit(X, y).coef_)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_penalties_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    expected = GLMRegressor("poisson", l2=[0, 0, 0, 50.0]).fit(frame, COUNTS).coef_
    for l2 in ({"d": 50}, pd.Series([50, 0, 0, 0], list("dcba"))):
        close(GLMRegressor("poisson", l2=l2).fit(frame, COUNTS).coef_, expected)


@pytest.mark.parametrize(
    ("model", "y", "weights", "message"),
    [
        (GLMRegressor("poison"), COUNTS, None, "family is 'poison'"),
        (GLMRegressor(link="logg"), COUNTS, None, "link is 'logg'"),
        (GLMRegressor("poisson"), np.where(np.arange(N) == 17, -2, COUNTS), None, r"y\[17\] is -2.0"),
        (GLMRegressor(), COUNTS, np.where(np.arange(N) == 17, -1, 1), r"sample_weight\[17\] is -1.0"),
        (GLMRegressor(), COUNTS, np.ones(3), r"sample_weight has shape \(3,\)"),
        (GLMRegressor(l2={"age": 1}), COUNTS, None, "l2 names 'age'"),
        (GLMRegressor(ef.families.Binomial(COUNTS + 1)), COUNTS, None, "trials for each row"),
        (GLMClassifier(), ANSWERS, ANSWERS == "no", "only one class"),
        (GLMClassifier("bernoulli"), CLASSES, None, "y has 3 classes"),
    ],
)
def test_errors_name_the_cause(model, y, weights, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, sample_weight=weights)


# The checks fit exact data and more columns than rows, of which the estimators rightly warn.
@pytest.mark.filterwarnings("ignore::expfam_jax.ConvergenceWarning", "ignore::expfam_jax.AliasingWarning")
@pytest.mark.slow
@pytest.mark.timeout(580)
@pytest.mark.parametrize("model", [GLMRegressor(), GLMClassifier()], ids=repr)
def test_scikit_learns_checks(model):
    results = check_estimator(model, on_skip=None, on_fail=None)
    assert len(results) > 50
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
