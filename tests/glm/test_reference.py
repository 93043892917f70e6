"""Agreement with R on classic data sets, and with the closed form on the pasilla counts."""

import json

import numpy as np
import pandas as pd
import pytest
import users
from formulaic import model_matrix
from helpers import SHARED, close, needs_shared

import expfam_jax as ef

pytestmark = needs_shared
F = ef.families
FAMILIES = {
    "gaussian": F.Normal(),
    "bernoulli": F.Bernoulli(),
    "poisson": F.Poisson(),
    "gamma": F.Gamma(),
    "categorical": F.Categorical(3),
    "zero_truncated_poisson": users.zero_truncated,
}


def fit_case(name, family=None):
    """Return the fit, its design and row arguments, and the case's description."""
    case = json.loads((SHARED / "reference/glm" / f"{name}.json").read_text())
    frame = pd.read_csv(SHARED / "reference/glm" / case["data"])
    response, formula = map(str.strip, case["formula"].split("~"))
    X, y = pd.DataFrame(model_matrix(formula, frame)).drop(columns="Intercept"), frame[response]
    if case["family"] == "categorical":
        y = pd.Categorical(y).codes
    rows = {key: frame[case[key]] for key in ("weights", "offset") if key in case}
    link = None if case["family"] == "zero_truncated_poisson" else case["link"]
    l2 = case.get("penalty", {}).get("l2", 0)
    return ef.glm.fit(family or FAMILIES[case["family"]], X, y, link=link, l2=l2, **rows), X, rows, case


def by_column(values, fit):
    if "Intercept" not in values:
        return np.stack([by_column(level, fit) for level in values.values()], axis=1)
    return np.array([values[column] for column in fit.columns], float)


def check(fit, X, rows, case):
    expect = case["expect"]
    assert fit.status == ef.Status.CONVERGED
    close(fit.coef, np.nan_to_num(by_column(expect["coef"], fit)), rtol=1e-6)
    if "se" in expect:
        close(fit.se, by_column(expect["se"], fit), rtol=1e-6)
    close(fit.predict(X, **rows)[:5], expect["fitted"], rtol=1e-6)
    # R evaluates the gamma likelihood at a dispersion that does not maximise it.
    keys = ["deviance", "null_deviance", "dispersion", "df_resid"] + ["loglik", "aic"] * (
        case["family"] != "gamma"
    )
    for key in set(keys) & set(expect):
        close(getattr(fit, key), expect[key], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("biochemists_zero_truncated", None),
        ("biopsy_bernoulli_ridge", None),
        ("birthwt_bernoulli_logit", None),
        ("clotting_gamma_inverse", None),
        ("insurance_poisson_offset", None),
        ("insurance_poisson_offset", users.poisson),
        ("iris_near_separation", None),
        ("iris_near_separation", users.naive_bernoulli),
        ("teaching_gaussian_weights", None),
        ("womenlf_categorical", None),
        ("womenlf_categorical", users.categorical),
    ],
)
def test_agrees_with_r(name, family):
    check(*fit_case(name, family))


def test_longley_keeps_its_digits():
    fit, *rest, case = fit_case("longley_gaussian_illconditioned")
    check(fit, *rest, case)
    close(fit.coef, by_column(case["certified"]["coef"], fit), rtol=1e-9)


def test_the_column_that_r_drops_is_aliased():
    with pytest.warns(ef.AliasingWarning):
        fit, *rest, case = fit_case("npk_gaussian_aliased")
    check(fit, *rest, case)
    assert fit.aliased.tolist() == np.isnan(by_column(case["expect"]["coef"], fit)).tolist()


@pytest.mark.parametrize(
    ("name", "cause"), [("endometrial_separation", "column 'NV' "), ("iris_separation", "Sepal")]
)
def test_separation(name, cause):
    with pytest.warns(ef.ConvergenceWarning, match=cause):
        fit, *_ = fit_case(name)
    assert fit.status == ef.Status.NO_MLE


def test_pasilla():
    Y = pd.read_csv(SHARED / "data/pasilla_counts.tsv.gz", sep="\t", index_col=0)
    treated = (pd.read_csv(SHARED / "data/pasilla_samples.csv")["condition"] == "treated").to_numpy()
    depth = Y.sum().to_numpy()
    with pytest.warns(ef.ConvergenceWarning, match="3,342 of 14,599") as caught:
        fits = ef.glm.fit_many(users.poisson, treated, Y, offset=np.log(depth))
    assert len(caught) == 1
    totals = np.stack([Y.to_numpy()[:, group].sum(axis=1) for group in (~treated, treated)], axis=1)
    exists = totals.all(axis=1)
    assert np.array_equal(fits.status, np.where(exists, ef.Status.CONVERGED, ef.Status.NO_MLE))
    rates = np.log(totals[exists] / [depth[~treated].sum(), depth[treated].sum()])
    close(fits.coef[exists], np.diff(rates, prepend=0), rtol=1e-6)
    close(fits.se[exists], np.sqrt(np.cumsum(1 / totals[exists], axis=1)), rtol=1e-6)
