"""Laws that every catalogue family obeys. A family is tested by being listed here."""

import jax
import numpy as np
import pytest
from helpers import close, flat
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import expfam_jax as ef

F = ef.families
COV = np.array([[2.0, -0.6], [-0.6, 0.5]])
PROBS = np.array([0.2, 0.5, 0.3])

# name → (the family, its parameters as a function of u in (0, 1), and SciPy's log density)
CATALOGUE = {
    "Bernoulli": (F.Bernoulli(), lambda u: {"p": u}, stats.bernoulli.logpmf),
    "Binomial": (F.Binomial(12), lambda u: {"p": u}, lambda x, p: stats.binom.logpmf(x, 12, p)),
    "Categorical": (
        F.Categorical(3),
        lambda u: {"probs": PROBS**u / np.sum(PROBS**u)},
        lambda x, probs: np.log(probs[x]),
    ),
    "Poisson": (F.Poisson(), lambda u: {"rate": 40 * u**2}, lambda x, rate: stats.poisson.logpmf(x, rate)),
    "Normal": (
        F.Normal(),
        lambda u: {"mean": 1 - 5 * u, "variance": 9 * u},
        lambda x, mean, variance: stats.norm.logpdf(x, mean, variance**0.5),
    ),
    "MultivariateNormal": (
        F.MultivariateNormal(2),
        lambda u: {"mean": np.array([u, -2]), "cov": u * COV},
        stats.multivariate_normal.logpdf,
    ),
    "Gamma": (
        F.Gamma(),
        lambda u: {"shape": 0.3 + 8 * u, "rate": 1 / u},
        lambda x, shape, rate: stats.gamma.logpdf(x, shape, scale=1 / rate),
    ),
    "Dirichlet": (
        F.Dirichlet(3),
        lambda u: {"concentration": 0.5 + 20 * u * PROBS},
        lambda x, concentration: stats.dirichlet.logpdf(x.T, concentration),
    ),
}
each_family = pytest.mark.parametrize("name", CATALOGUE)
seeded = settings(max_examples=10, deadline=None, derandomize=True, database=None)
DRAWS = 20_000


def draw(name, u):
    family, params, _ = CATALOGUE[name]
    theta = family.from_params(**params(u))
    return family, theta, np.asarray(family.sample(jax.random.key(0), theta, DRAWS))


def test_the_whole_catalogue_is_listed():
    assert sorted(CATALOGUE) == sorted(F.__all__)


@pytest.mark.core
@each_family
@seeded
@given(u=st.floats(0.05, 0.95))
def test_density_and_parameters(name, u):
    (family, theta, x), (_, params, log_density) = draw(name, u), CATALOGUE[name]
    expected = log_density(x[:20], **params(u))
    close(family.log_prob(theta, x[:20]), expected, atol=1e-12)
    close(flat(family.to_params(theta)), flat(params(u)), atol=1e-12)
    single = family.log_prob(jax.tree.map(np.float32, theta), x[:20].astype(np.float32))
    assert single.dtype == np.float32
    close(single, expected, rtol=1e-4, atol=1e-4)


@each_family
@seeded
@given(u=st.floats(0.05, 0.95))
def test_derivatives_of_a_are_the_moments_of_draws(name, u):
    family, theta, x = draw(name, u)
    statistics = np.hstack([np.reshape(t, (DRAWS, -1)) for t in jax.tree.leaves(family.statistic(x))])
    fisher = np.atleast_2d(family.fisher(theta))
    spread = np.sqrt(np.diag(fisher))
    close(statistics.mean(axis=0) / spread, flat(family.moments(theta)) / spread, rtol=0, atol=5 / DRAWS**0.5)
    scale = np.outer(spread, spread)
    close(np.atleast_2d(np.cov(statistics.T)) / scale, fisher / scale, rtol=0, atol=0.15)


@each_family
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fit_recovers_theta(name, dtype):
    family, theta, x = draw(name, 0.4)
    fit = family.fit(x.astype(dtype))
    assert fit.converged
    assert fit.loglik.dtype == dtype
    free = (fit.aic + 2 * fit.loglik) / 2
    assert 2 * DRAWS * family.kl(theta, fit.theta) < stats.chi2.ppf(0.9999, round(float(free)))
    close(fit.loglik, CATALOGUE[name][2](x, **jax.tree.map(np.asarray, fit.params)).sum(), rtol=1e-5)


@each_family
def test_overrides_agree_with_what_a_gives(name):
    family, theta, x = draw(name, 0.3)
    plain = ef.Family(
        **{
            key: getattr(family._form.definition, key)
            for key in ("T", "A", "log_h", "support", "event_shape")
        },
        hyper=family.hyper,
    )
    close(family.log_prob(theta, x[:20]), plain.log_prob(theta, x[:20]), atol=1e-12)
    ours, derived = family.fit(x[:200]), plain.fit(x[:200])
    close(flat(ours.params), flat(family.to_params(derived.theta)))
    close(
        flat((ours.loglik, ours.aic, ours.cov)), flat((derived.loglik, derived.aic, derived.cov)), atol=1e-12
    )
    assert family.kl(theta, family.natural(family.moments(theta))) < 1e-20


def test_poisson_draws_at_large_rates():
    rates = np.array([1e5, 1e8, 1e14])
    draws = np.asarray(F.Poisson().sample(jax.random.key(0), np.log(rates), DRAWS))
    standard = (draws - rates) / rates**0.5
    close([standard.mean(axis=0), standard.var(axis=0) - 1], 0, atol=0.04)
