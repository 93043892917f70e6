"""Draws, estimates of A and fits by MCMC, against closed forms, enumeration and R's ergm."""

import itertools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHARED, close, flat, needs_shared, no_compilation
from jax.scipy.special import gammaln
from scipy import optimize, special, stats

import expfam_jax as ef

F, S, KEY = ef.families, ef.support, jax.random.key(0)
SPINS = ef.Family(T=lambda s: (s.sum() ** 2 - 30) / 2, support=S.Finite([-1, 1]), event_shape=(30,))
GRAPHS = ef.Family(T=lambda a: jnp.stack([a.sum() / 2, jnp.sum(a @ a * a) / 6]), support=S.Graphs(16))
POWERS = ef.Family(T=lambda x: (x, x**2, x**4), support=S.Reals(), event_shape=(4,))
PAIRS = ((2 * np.arange(31) - 30) ** 2 - 30) / 2


def spin_law(theta):
    """Return A, and the probability of each number of spins that are up."""
    logs = np.log(special.comb(30, np.arange(31))) + theta * PAIRS
    return special.logsumexp(logs), special.softmax(logs)


def pairs_of(x):
    return (np.sum(np.asarray(x), axis=-1) ** 2 - 30) / 2


def agrees(estimate, exact, largest=0.03):
    value, se = map(np.asarray, estimate)
    assert np.all((se > 0) & (se < largest) & (abs(value - exact) < 4 * se)), (value, se, exact)


def test_thirty_spins():
    x = np.asarray(SPINS.sample(KEY, 0.02, (2, 4000)))
    assert x.shape == (2, 4000, 30)
    assert x.dtype.kind == "i"
    pairs = pairs_of(x).ravel()
    close(pairs.mean(), 18.803703, rtol=0, atol=4 * stats.sem(pairs))
    assert all(abs(np.corrcoef(pairs[:-lag], pairs[lag:])[0, 1]) < 0.08 for lag in (1, 64))
    agrees(SPINS.estimate_log_partition(KEY, 0.02), 20.936243, 0.01)


@pytest.mark.slow
def test_the_error_of_an_estimate_is_honest_across_a_batch():
    theta = np.linspace(-0.02, 0.02, 12).reshape(3, 4)
    value, se = SPINS.estimate_log_partition(KEY, theta)
    errors = (value - np.vectorize(lambda own: spin_law(own)[0])(theta)) / se
    assert errors.shape == (3, 4)
    assert 0.3 < np.mean(errors**2) < 2.8
    assert SPINS.sample(KEY, theta[0], 3).shape == (3, 4, 30)
    assert SPINS.sample(KEY, 0.0, 0).shape == (0, 30)


def test_a_key_fixes_the_draws_and_more_of_them_compile_nothing():
    first, other = SPINS.sample(KEY, 0.01, 5), jax.random.key(1)
    with no_compilation():
        again, more = SPINS.sample(KEY, 0.01, 5), SPINS.sample(other, 0.0, 300)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, np.asarray(more)[:5])


@pytest.mark.parametrize("x64", [True, False])
def test_a_weighted_fit_is_the_mle(x64, tmp_path):
    rng = np.random.default_rng(0)
    x = np.where(np.arange(30) < rng.choice(31, (60, 1), p=spin_law(0.02)[1]), 1, -1)
    weights = rng.integers(4, size=60)
    n, mean = weights.sum(), np.average(pairs_of(x), weights=weights)
    theta = optimize.brentq(lambda own: spin_law(own)[1] @ PAIRS - mean, -0.1, 0.1)
    A, law = spin_law(theta)
    se = (n * law @ (PAIRS - mean) ** 2) ** -0.5
    with jax.enable_x64(x64):
        fit = SPINS.fit(x.tolist(), weights, method="mcmc", key=KEY)
        assert fit.status == ef.Status.CONVERGED
        close(fit.theta, theta, rtol=0, atol=0.5 * se)
        close(np.sqrt(fit.cov), se, rtol=0.1)
        agrees((fit.loglik, fit.loglik_se), n * (theta * mean - A), 1.0)
        close(fit.aic, 2 - 2 * fit.loglik)
        assert "Monte Carlo" in repr(fit)
        ef.save(tmp_path / "fit", fit)
        loaded = ef.load(tmp_path / "fit", family=SPINS)
        close([loaded.theta, loaded.cov, loaded.loglik_se], [fit.theta, fit.cov, fit.loglik_se])


def test_a_cold_model_gives_no_confident_number():
    with pytest.warns(ef.ConvergenceWarning, match="did not mix"):
        SPINS.sample(KEY, 0.2, 10)
    with pytest.warns(ef.ConvergenceWarning, match="At 1 of 2 values of θ the Markov chains did not mix"):
        assert np.isinf(SPINS.estimate_log_partition(KEY, [0.0, 0.2])[1]).tolist() == [False, True]


@pytest.mark.slow
def test_a_fit_to_cold_spins_stalls():
    x = np.outer([1, -1] * 5, np.ones(30))
    x[0, 0] = -1
    with pytest.warns(ef.ConvergenceWarning, match="did not mix"):
        fit = SPINS.fit(x, method="mcmc", key=KEY)
    assert fit.status == ef.Status.STALLED
    assert np.isnan([fit.cov, fit.loglik, fit.loglik_se]).all()


@needs_shared
def test_florentine_marriages():
    path = SHARED / "reference/graphs/florentine_marriage"
    expected = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    x = np.loadtxt(path.with_suffix(".csv"), delimiter=",", skiprows=1)
    fit = GRAPHS.fit(x[None], method="mcmc", key=KEY)
    close(fit.theta, expected["mle"], rtol=0, atol=0.04)
    close(np.sqrt(np.diag(fit.cov)), expected["se"], rtol=0, atol=0.04)
    close(fit.loglik, expected["loglik"], rtol=0, atol=0.02)


@pytest.mark.slow
def test_a_degenerate_graph_model_is_noticed():
    """Annealing finds only the sparse graphs, though the complete one alone has e²⁶ times their mass."""
    with pytest.warns(ef.ConvergenceWarning, match="degenerate"):
        assert GRAPHS.estimate_log_partition(KEY, [-3.0, 0.7])[1] == np.inf
    ring = np.roll(np.eye(16), 1, 0) + np.roll(np.eye(16), -1, 0)
    with pytest.warns(ef.ConvergenceWarning, match="no triangle"):
        assert GRAPHS.fit(ring[None], method="mcmc", key=KEY).status == ef.Status.NO_MLE


@pytest.mark.slow
def test_a_boundary_that_no_single_statistic_shows():
    x = np.array([*itertools.product([-1, 1], repeat=3)])
    with pytest.warns(ef.ConvergenceWarning, match="edge of its range"):
        fit = F.Ising(3).fit(x[(x[:, 0] < 0) | (x[:, 1] < 0)], method="mcmc", key=KEY)
    assert fit.status == ef.Status.NO_MLE


def test_normals_of_any_scale_and_place():
    mean, variance = np.array([0, 1e3, -5, 2]), np.array([1, 1e-2, 1e4, 1e-6])
    theta = mean / variance, -0.5 / variance, np.zeros(4)
    x = (np.asarray(POWERS.sample(KEY, theta, 2000)) - mean[None]) / np.sqrt(variance)[None]
    assert min(stats.kstest(column, "norm").pvalue for column in x.T) > 1e-3
    exact = np.sum(mean**2 / variance + np.log(2 * np.pi * variance)) / 2
    agrees(POWERS.estimate_log_partition(KEY, theta), exact)


@pytest.mark.parametrize("powers", [(0, 1, 0), (0, 0, 0), (0, -1, 1e-4), (np.nan, -1, 0)])
def test_a_density_with_no_integral_gives_nan(powers):
    theta = tuple(np.full(4, float(power)) for power in powers)
    with pytest.warns(ef.ConvergenceWarning, match="cannot be normalised"):
        assert np.isnan(POWERS.sample(KEY, theta, 3)).all()
    with pytest.warns(ef.ConvergenceWarning, match="cannot be normalised"):
        assert np.isnan(POWERS.estimate_log_partition(KEY, theta)).all()


@pytest.mark.slow
def test_modes_far_apart_warn():
    with pytest.warns(ef.ConvergenceWarning, match="did not mix"):
        POWERS.sample(KEY, (np.full(4, -0.1), np.full(4, 50.0), -np.ones(4)), 10)


A, B, RATES = np.array([0.3, 1, 5, 50]), np.array([1, 0.4, 2, 7]), np.array([0.01, 2, 50, 1e5])
EXACT = {
    "interval": (
        {"T": lambda x: (jnp.log(x / 2), jnp.log1p(-x / 2)), "support": S.Interval(0, 2), "event_shape": 4},
        (A - 1, B - 1),
        np.sum(special.betaln(A, B) + np.log(2)),
    ),
    "an end that is a hyperparameter": (
        {"T": lambda x: x, "support": S.Interval(-np.inf, "top"), "hyper": {"top": 2.0}, "event_shape": 4},
        B,
        np.sum(2 * B - np.log(B)),
    ),
    "torus": (
        {"T": lambda x: jnp.cos(x - 3), "support": S.Circle(), "event_shape": 2},
        B[1:3],
        np.sum(np.log(2 * np.pi * special.i0(B[1:3]))),
    ),
    "simplex": (
        {"T": jnp.log, "support": S.Simplex(4)},
        B - 1,
        special.gammaln(B).sum() - special.gammaln(B.sum()),
    ),
    "matrices": (
        {"T": jnp.trace, "support": S.PositiveDefinite(2)},
        -0.5,
        3 * np.log(2) + special.multigammaln(1.5, 2),
    ),
    "counts": (
        {"T": lambda x: x, "log_h": lambda x: -gammaln(x + 1).sum(), "support": S.Counts(), "event_shape": 4},
        np.log(RATES),
        RATES.sum(),
    ),
    "three values": (
        {"T": jnp.sum, "support": S.Finite([0, 0.5, 2]), "event_shape": 150},
        -1.0,
        150 * special.logsumexp([0, -0.5, -2]),
    ),
    "directed graphs": ({"T": jnp.sum, "support": S.Graphs(6, directed=True)}, -1.0, 30 * np.log1p(1 / np.e)),
    "permutations": (
        {"T": lambda x: jnp.sum(jnp.triu(x[:, None] > x[None])), "support": S.Permutations(11)},
        -0.3,
        np.sum(np.log(np.expm1(-0.3 * np.arange(1, 12)) / np.expm1(-0.3))),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_each_support_has_its_own_measure(name):
    arguments, theta, exact = EXACT[name]
    agrees(ef.Family(**arguments).estimate_log_partition(KEY, theta), exact)


@pytest.mark.slow
def test_a_fit_on_a_sphere():
    law = stats.vonmises_fisher(np.ones(4) / 2, 20, seed=0)
    x = law.rvs(100).astype(np.float32).astype(float)
    fit, exact = (
        ef.Family(T=lambda x: x, support=S.Sphere(4)).fit(x, method="mcmc", key=KEY),
        F.VonMisesFisher(4).fit(x),
    )
    se = np.sqrt(np.diag(exact.cov))
    close((flat(fit.theta) - flat(exact.theta)) / se, 0, atol=0.5)
    close(np.sqrt(np.diag(fit.cov)), se, rtol=0.1)
    agrees((fit.loglik, fit.loglik_se), exact.loglik, 1.0)


@pytest.mark.slow
def test_under_jit_in_float32():
    def run(theta):
        slope, se = jax.grad(SPINS.estimate_log_partition, 1, has_aux=True)(KEY, theta)
        return slope, se, SPINS.fit(SPINS.sample(KEY, theta, 200), method="mcmc", key=KEY)

    with jax.enable_x64(False):
        slope, se, fit = jax.jit(run)(0.02)
        assert slope.dtype == fit.theta.dtype == np.float32
        close(slope, 18.8, rtol=0.25)
        assert se < 0.01
        assert fit.converged
        close(fit.theta, 0.02, rtol=0, atol=4 * np.sqrt(fit.cov))


def test_bad_input_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"x\[1"):
        SPINS.fit([np.ones(30), np.zeros(30)], method="mcmc", key=KEY)
    with pytest.raises(ValueError, match="Every weight is 0"):
        SPINS.fit(np.ones((2, 30)), [0, 0], method="mcmc", key=KEY)
    with pytest.raises(TypeError, match="random key"):
        SPINS.estimate_log_partition(0.02, KEY)
    with pytest.raises(ValueError, match="no moves"):
        ef.Family(T=lambda x: x, A=jnp.exp).estimate_log_partition(KEY, 0.0)
    with pytest.raises(ValueError, match="at most 2,048"):
        ef.Family(T=jnp.sum, support=S.Positive(), event_shape=3000).sample(KEY, -1.0)
    with pytest.raises(ValueError, match="GB"):
        SPINS.sample(KEY, 0.0, 10**12)
    with pytest.raises(ValueError, match=r"theta\[1\] is outside the domain"):
        ef.Family(T=jnp.sum, support=S.Positive(), event_shape=5, domain=lambda t: t < 0).sample(KEY, [-1, 1])
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ImportError, match="blackjax"):
        POWERS.sample(KEY, (np.zeros(4), -np.ones(4), np.zeros(4)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.Ising(3, [(0, 3)]), r"edges\[0\]"),
        (lambda: F.Ising(3, [(0, 1), (1, 0)]), "twice"),
        (lambda: F.Ising(3, [0, 1]), "pairs of spins"),
        (lambda: F.Ising(10**5), "limit"),
        (lambda: F.Mallows(3, [1, 2, 3]), "0 to 2 once each"),
    ],
)
def test_the_catalogue_checks_its_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_long_chain_of_spins():
    chain = F.Ising(30, [(i, i + 1) for i in range(29)])
    theta = chain.from_params(field=np.zeros(30), coupling=np.full(29, 0.3))
    agrees(chain.estimate_log_partition(KEY, theta), np.log(2) + 29 * np.log(2 * np.cosh(0.3)))
