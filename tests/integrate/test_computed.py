"""Families that give a support in place of A."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import D_COEF, D_SE, D_X, D_Y, close, flat, no_compilation
from jax.flatten_util import ravel_pytree
from scipy import special, stats
from users import computed

import expfam_jax as ef
from expfam_jax._src.base.derivatives import expand
from expfam_jax._src.integrate import measure
from expfam_jax._src.integrate.continuum import Continuum

rng = np.random.default_rng(0)


def normal(mean, sd):
    theta, variance = (mean / sd**2, -0.5 / sd**2), sd**2
    value = mean**2 / (2 * variance) + np.log(2 * np.pi * variance) / 2
    return theta, value, [mean, mean**2 + variance], [variance, 4 * mean**2 * variance + 2 * variance**2]


def gamma(shape, rate):
    mean = [shape / rate, special.digamma(shape) - np.log(rate)]
    value = special.gammaln(shape) - shape * np.log(rate)
    return (-rate, shape - 1), value, mean, [shape / rate**2, special.polygamma(1, shape)]


def beta(a, b):
    mean, variance = (special.polygamma(k, [a, b]) - special.polygamma(k, a + b) for k in (0, 1))
    return (a - 1, b - 1), special.betaln(a, b), mean, variance


def von_mises(angle, size):
    c, s, ratio = np.cos(angle), np.sin(angle), special.i1e(size) / special.i0e(size)
    along, across = 1 - ratio / size - ratio**2, ratio / size
    variance = [c**2 * along + s**2 * across, s**2 * along + c**2 * across]
    return (
        (size * c, size * s),
        np.log(2 * np.pi * special.i0e(size)) + size,
        [ratio * c, ratio * s],
        variance,
    )


def poisson(rate):
    return np.log(rate), rate, [rate], [rate]


RANGES = {
    "normal": [normal(1e3, 1e-2), normal(0, 1e3), normal(-3, 2)],
    "gamma": [gamma(0.05, 1), gamma(1e4, 3), gamma(2.5, 1e-5)],
    "beta": [beta(0.1, 0.1), beta(500, 3), beta(2, 5)],
    "von_mises": [von_mises(3.1, 5000), von_mises(1, 5000), von_mises(-2, 0.01)],
    "poisson": [poisson(1e-3), poisson(6.5), poisson(1e5)],
}


def derive(family, theta):
    return family.log_partition(theta), family.moments(theta), np.diag(np.atleast_2d(family.fisher(theta)))


@jax.jit
def derive_traced(family, theta):
    point, unravel = ravel_pytree(theta)
    value, mean, fisher = expand(lambda point: family.log_partition(unravel(point)), point)
    return value, mean, jnp.diag(fisher)


both_backends = pytest.mark.parametrize("derive", [derive, derive_traced], ids=["host", "traced"])


def as_type(theta, dtype):
    return jax.tree.map(lambda part: np.asarray(part, dtype), theta)


@pytest.mark.parametrize(
    "name", [pytest.param("gamma", marks=pytest.mark.core), *sorted({*RANGES} - {"gamma"})]
)
@both_backends
def test_against_closed_forms(name, derive):
    for theta, value, mean, variance in RANGES[name]:
        found = derive(getattr(computed, name), as_type(theta, float))
        close(found[0], value)
        assert np.all(np.abs(flat(found[1]) - mean) <= 1e-6 * np.maximum(np.abs(mean), np.sqrt(variance)))
        close(found[2], variance, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "poisson"])
def test_float32_is_right_or_nan(name):
    values = [
        derive_traced(getattr(computed, name), as_type(case[0], np.float32))[0] for case in RANGES[name]
    ]
    known = np.isfinite(values)
    assert known.sum() >= 2
    close(np.array(values)[known], np.array([case[1] for case in RANGES[name]])[known], 1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "thetas"),
    [
        ("normal", [(0, 0), (1, 0), (0, 1e-9), (0, np.nan)]),
        ("gamma", [(0, 1), (1e-9, -0.5), (-1, -1), (-1, -1.5), (0, -1.5)]),
        ("beta", [(-1, 0), (0, -1), (-1.001, 3)]),
    ],
)
@both_backends
def test_a_divergent_integral_is_nan(name, thetas, derive):
    for theta in thetas:
        assert np.isnan(derive(getattr(computed, name), as_type(theta, float))[0])


@both_backends
def test_an_h_that_underflows(derive):
    family = ef.Family(
        T=lambda x: x, h=lambda x: 1 / jax.scipy.special.factorial(x), support=ef.support.Counts()
    )
    for rate in 2.0, 40.0:
        close(flat(derive(family, np.log(rate))), rate)
    value = derive(family, np.log(150))[0]
    assert np.isnan(value) or np.isclose(value, 150, rtol=1e-8)


def test_a_kink_and_two_far_peaks():
    close(computed.laplace.log_partition([-0.5, -40]), np.log([4, 0.05]))
    # The peaks of exp(−(x² − 900)²) have width 1/60.
    close(computed.quartic.log_partition([0, 1800, 0, -1]) - 810_000, np.log(np.sqrt(np.pi) / 30), rtol=1e-6)


def test_a_finite_support_of_vectors():
    spins = np.array([*itertools.product([-1.0, 1.0], repeat=3)])
    ising = ef.Family(T=lambda x: (x, x[:-1] * x[1:]), support=ef.support.Finite(spins))
    theta = np.array([0.3, -0.2, 0.1]), np.array([0.8, -0.5])
    scores = spins @ theta[0] + (spins[:, :-1] * spins[:, 1:]) @ theta[1]
    probs = special.softmax(scores)
    close(ising.log_partition(theta), special.logsumexp(scores))
    close(ising.entropy(theta), stats.entropy(probs))
    close(flat(ising.fit(spins, weights=probs).theta), flat(theta))
    draws = np.asarray(ising.sample(jax.random.key(0), theta, 20_000))
    assert stats.chisquare((draws[:, None] == spins).all(axis=2).sum(axis=0), 20_000 * probs).pvalue > 1e-3


def test_an_end_that_is_a_hyperparameter():
    family = ef.Family(T=lambda x: x, support=ef.support.Interval(0, "top"), hyper={"top": 2.0})
    value = jax.jit(jax.value_and_grad(lambda top: family.with_hyper(top=top).log_partition(-0.5)))
    close(flat(value(2.0)), [np.log(2 - 2 / np.e), 0.5 / (np.e - 1)])
    close(flat(value(np.inf)), [np.log(2), 0])


def test_both_ends_may_turn_out_to_be_infinite():
    ends = {"low": -np.inf, "high": np.inf}
    family = ef.Family(T=lambda x: x**2, support=ef.support.Interval(*ends), hyper=ends)
    close(family.log_partition(-0.5), np.log(2 * np.pi) / 2)


COUNTS = {
    "underdispersed": rng.binomial(12, 0.6, 400),
    "overdispersed": rng.negative_binomial(3, 0.1, 400),
    "large": rng.poisson(3000, 400),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_fit_where_newtons_path_leaves_the_domain(name):
    x, fit = COUNTS[name], computed.com_poisson.fit(COUNTS[name])
    counts = np.arange(6000)
    statistics = np.array([counts, -special.gammaln(counts + 1)])
    close(statistics @ special.softmax(flat(fit.theta) @ statistics), statistics[:, x].mean(axis=1))


@pytest.mark.slow
def test_an_optimum_on_the_edge_of_the_domain_is_reported():
    with pytest.warns(ef.ConvergenceWarning, match="edge of the domain"):
        assert not computed.com_poisson.fit(rng.negative_binomial(0.3, 0.05, 400)).converged


def test_a_fit_with_two_modes():
    x = np.concatenate([rng.normal(-2, 0.5, 300), rng.normal(3, 0.8, 100)])
    fit, grid = computed.quartic.fit(x), np.linspace(-8, 8, 4001)
    powers = grid ** np.arange(1, 5)[:, None]
    close(powers @ special.softmax(fit.theta @ powers), [np.mean(x**k) for k in range(1, 5)])


def test_a_glm():
    fit = ef.glm.fit(computed.poisson, D_X, D_Y)
    close(fit.coef, D_COEF)
    close(fit.se, D_SE)
    fitted = np.exp(D_COEF[0] + D_COEF[1] * D_X)
    close(fit.deviance, 2 * special.kl_div(D_Y, fitted).sum())
    close(fit.loglik, stats.poisson.logpmf(D_Y, fitted).sum())


def test_many_theta_share_their_nodes_or_find_their_own():
    """The first are alike, and the rest too narrow and far apart for one set of panels."""
    mean = np.append(rng.normal(size=300), rng.uniform(-1e3, 1e3, 40))
    theta, value, moments, _ = normal(mean, np.append(np.ones(300), np.full(40, 0.1)))
    close(computed.normal.log_partition(theta), value)
    close(computed.normal.moments(theta), moments, atol=1e-12)


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("log_partition", ()),
        ("moments", ()),
        ("fisher", ()),
        ("log_prob", (1.0,)),
        ("cross_entropy", (-2.0,)),
    ],
)
def test_one_integral_gives_the_result_and_checks_theta(method, args, monkeypatch):
    family, calls, integrate = ef.Family(T=lambda x: x, support=ef.support.Positive()), [], measure.integrate
    monkeypatch.setattr(measure, "integrate", lambda *args: calls.append(args) or integrate(*args))
    assert np.isfinite(getattr(family, method)(-1.0, *args))
    assert len(calls) == 1
    assert np.isnan(getattr(family, method)(1.0, *[abs(arg) for arg in args]))


def test_an_infinite_end_leaves_the_gradient_finite_far_out():
    def place(u, ends):
        return Continuum(*ends, u.dtype, straight=True).place(u)

    ends = np.array([[-np.inf, np.inf], [0, np.inf], [-np.inf, 0], [0, 1]])
    close(jax.vmap(jax.grad(place))(np.array([1e4, -1e4, 1e4, -1e4]), ends), [1, 0, 0, 0])


def test_higher_cumulants():
    for order in 3, 4:
        close(computed.poisson.cumulant(np.log([0.3, 40]), order), [0.3, 40])


@pytest.mark.slow
@pytest.mark.parametrize("family", [computed.poisson, computed.com_poisson], ids=["one", "two"])
def test_a_link_that_takes_newtons_method(family):
    """The score of a square-root link is 0 at the fit, and the information is the textbook's."""
    x = np.linspace(0, 2, 40)
    y = np.random.default_rng(1).binomial(30, (1 + x) ** 2 / 30)
    fit = ef.glm.fit(family, x, y, link="sqrt")
    assert fit.converged
    mean, theta = fit.predict(x), fit.predict(x, kind="natural")
    close(jax.tree.leaves(family.moments(theta))[0], mean)
    variance = np.reshape(family.fisher(theta), (len(x), -1))[:, 0]
    design = 2 * np.sqrt(mean)[:, None] * np.column_stack([np.ones_like(x), x])
    close(design.T @ ((y - mean) / variance), 0, atol=1e-6)
    close(fit.se, np.sqrt(np.diag(np.linalg.inv(design.T @ (design / variance[:, None])))), 1e-6)


def test_combinations_of_a_computed_family():
    x, pair = rng.gamma(3, size=(60, 2)), ef.product(computed.gamma, ef.families.Gamma())
    alone = [ef.families.Gamma().fit(column) for column in x.T]
    close(flat((fit := pair.fit(x)).theta), flat([part.theta for part in alone]))
    close(fit.loglik, sum(part.loglik for part in alone))
    logged = ef.transform(computed.gamma, jnp.log, jnp.exp)
    close(flat(logged.fit(np.log(x[:, 0])).theta), flat(alone[0].theta))
    close(logged.log_prob((-1.0, 2.0), np.log(x)), stats.loggamma.logpdf(np.log(x), 3))
    close(logged.entropy((-1.0, 2.0)), stats.loggamma.entropy(3))
    close(logged.kl((-1.0, 2.0), (-1.0, 2.001)), ef.families.Gamma().kl((-1.0, 2.0), (-1.0, 2.001)), 1e-6)


def test_the_same_cell_on_other_rows_compiles_nothing():
    def cell(rows):
        family = ef.Family(T=lambda x: x, log_h=lambda x: -(x**4), support=ef.support.Reals())
        x, y = rng.normal(size=(2, rows))
        return family.fit(y).cov, ef.glm.fit(family, x, y).summary()

    cell(30)
    with no_compilation(may_trace=True):
        cell(37)


def test_float64_with_x64_off():
    with jax.enable_x64(False):
        value, fit = computed.gamma.log_partition((np.float64(-2), 1.5)), computed.poisson.fit(D_Y)
        assert computed.gamma.log_partition((-2.0, 1.5)).dtype == np.float32
    close([value, fit.theta], [gamma(2.5, 2)[1], np.log(D_Y.mean())], 1e-12)
