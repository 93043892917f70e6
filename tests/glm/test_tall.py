"""A fit that goes by a sample of its rows is the same as one that does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import users
from helpers import close, no_compilation
from scipy.special import expit

import expfam_jax as ef
from expfam_jax._src.glm import sampling

F, slow, N = ef.families, pytest.mark.slow, 30_011
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 4)) + 0.7 * RNG.normal(size=(N, 1))
ETA = X @ [0.5, -0.3, 0.2, 0.1]
FLAGS, COUNTS = RNG.random(N) < expit(ETA), RNG.poisson(np.exp(ETA))
WEIGHTS = RNG.exponential(size=N) * (RNG.random(N) < 0.9)
FIELDS = "coef", "se", "deviance", "null_deviance", "loglik", "dispersion", "log_evidence", "edf"


@pytest.fixture
def both(monkeypatch):
    """Return a function that calls another with and without a sample, and says if the sample was used."""
    verdicts, draw = [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda *given: verdicts.append(draw(*given)) or verdicts[-1])

    def call(function):
        found = []
        for fewest in 0, 2**40:
            monkeypatch.setattr(sampling, "FEWEST_ENTRIES", fewest)
            found.append(function())
        return *found, verdicts[-1][1]

    return call


def assert_same(sampled, plain, rtol=1e-9):
    assert sampled.status == plain.status
    assert np.array_equal(sampled.aliased, plain.aliased)
    for name in FIELDS:
        # The sample corrects the information for the last, small step.
        close(getattr(sampled, name), getattr(plain, name), max(rtol, 1e-6 * (name == "se")), atol=rtol / 100)


def with_column(values):
    return np.c_[X[:, :3], values]


ORDER = np.argsort(FLAGS, kind="stable")
LAYOUTS = {
    "shuffled": (X, FLAGS),
    "sorted by class": (X[ORDER], FLAGS[ORDER]),
    "rare dummy": (with_column(np.isin(np.arange(N), ORDER[::2500])), FLAGS),
    "rare class": (X, RNG.random(N) < expit(ETA - 6)),
    "periodic": (np.eye(5)[np.arange(N) % 5, 1:], FLAGS),
    "far from the origin": (X * [1, 1e-6, 1e6, 1] + [2020, 0, 0, 1e5], FLAGS),
    "nearly a copy": (with_column(np.where(np.arange(N) < 10, X[:, 3], X[:, 0] + 0.01 * X[:, 3])), FLAGS),
    "rare reference": (
        np.c_[X[:, 0], np.eye(4)[np.where(np.arange(N) < 40, 0, 1 + np.arange(N) % 3), 1:]],
        FLAGS,
    ),
    "heavy tails": (with_column(RNG.standard_cauchy(N)), FLAGS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_order_of_rows_and_any_columns(name, both):
    sampled, plain, used = both(lambda: ef.glm.fit(F.Bernoulli(), *LAYOUTS[name]))
    assert used
    assert sampled.converged
    assert_same(sampled, plain)


MODELS = {
    "weights": (
        F.Poisson(),
        np.where(WEIGHTS > 0, COUNTS, np.nan),
        {"weights": WEIGHTS, "offset": 0.1 * ETA},
    ),
    "no intercept": (users.poisson, COUNTS, {"intercept": False, "l2": 30.0}),
    "init": (F.Poisson(), COUNTS, {"init": np.ones(5) / 2}),
    "probit": (F.Bernoulli(), FLAGS, {"link": "probit"}),
    "trials": (F.Binomial(), RNG.binomial(COUNTS, expit(ETA)), {"trials": COUNTS}),
    "normal": (F.Normal(), ETA + RNG.normal(size=N), {"l2": np.eye(4) + 1}),
    "bounded": (F.Gamma(), RNG.gamma(3, 1 / (3 * (4 + ETA))), {}),
    "classes": (F.Categorical(3), np.minimum(COUNTS, 2), {}),
    "shared parameter": (users.normal, ETA + RNG.normal(size=N), {}),
}


@slow
@pytest.mark.parametrize("name", MODELS)
def test_any_model(name, both):
    family, y, options = MODELS[name]
    sampled, plain, used = both(lambda: ef.glm.fit(family, X, y, **options))
    assert used
    assert sampled.converged
    assert_same(sampled, plain)


def test_columns_that_scaling_cannot_serve_take_the_plain_way(both):
    with pytest.warns(ef.AliasingWarning):
        sampled, plain, used = both(lambda: ef.glm.fit(F.Bernoulli(), with_column(X[:, 0] + 1), FLAGS))
    assert not used
    assert_same(sampled, plain)
    for column in X[:, 0] + 1e-5 * X[:, 3], 1e200 * X[:, 3], 1e-200 * X[:, 3]:
        assert not both(lambda column=column: ef.glm.fit(F.Bernoulli(), with_column(column), FLAGS))[2]


def test_failures_are_still_found(both):
    group = np.isin(np.arange(N), np.flatnonzero(FLAGS)[:5])
    with pytest.warns(ef.ConvergenceWarning, match="column 'x3'"):
        sampled, plain, used = both(lambda: ef.glm.fit(F.Bernoulli(), with_column(group), FLAGS))
    assert used
    assert sampled.status == plain.status == ef.Status.NO_MLE
    with pytest.raises(ValueError, match=r"X\[12345, 3\] is nan"):
        both(
            lambda: ef.glm.fit(
                F.Bernoulli(), with_column(np.where(np.arange(N) == 12345, np.nan, ETA)), FLAGS
            )
        )


@slow
def test_float32(both):
    sampled, _, used = both(lambda: ef.glm.fit(F.Bernoulli(), X.astype(np.float32), FLAGS))
    assert used
    assert sampled.coef.dtype == np.float32
    assert_same(sampled, ef.glm.fit(F.Bernoulli(), X, FLAGS), rtol=1e-4)


@slow
def test_derivatives_under_jit(both):
    def total(X, weights, l2):
        fit = ef.glm.fit(F.Bernoulli(), X, FLAGS, weights=weights, l2=l2)
        return jnp.sum(fit.coef + 100 * fit.se)

    sampled, plain, _ = both(lambda: jax.jit(jax.grad(total, (0, 1, 2)))(X, WEIGHTS, 3.0))
    for found, expected in zip(sampled, plain, strict=True):
        close(found, expected, atol=1e-6 * np.abs(expected).max())


@slow
def test_a_large_frame_of_integers_at_the_real_threshold():
    design = RNG.integers(0, 5, (220_000, 20))
    y = RNG.poisson(np.exp(design @ RNG.normal(0, 0.05, 20)))
    fit = ef.glm.fit(F.Poisson(), pd.DataFrame(design), y)
    with no_compilation():
        close(ef.glm.fit(F.Poisson(), design * 1.0, y).coef, fit.coef, rtol=0)
    design = np.c_[np.ones(len(y)), design]
    mean = np.exp(design @ np.asarray(fit.coef))
    cov = np.linalg.inv(design.T * mean @ design)
    close(cov @ ((y - mean) @ design), 0, atol=1e-11)
    close(fit.se, np.sqrt(np.diag(cov)), rtol=1e-6)
