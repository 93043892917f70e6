"""With x64 off, eager calls still compute in float64, and change no setting."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import users
from helpers import D_COEF, D_SE, D_X, D_Y, close, flat
from scipy import stats

import expfam_jax as ef

pytestmark = pytest.mark.core
F, RNG = ef.families, np.random.default_rng(0)
X = RNG.normal(size=(2000, 3))
TIMES = 1.7e9 + 10 * X[:, 0] + RNG.normal(0, 60, 2000)
FAILURES = np.array([3, 5, 4, 9, 12, 10, 21, 25])


@pytest.fixture(autouse=True)
def _without_x64():
    with jax.enable_x64(False):
        yield
        assert not jax.enable_x64.value


def least_squares(X, y):
    return np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]


def test_large_values_keep_their_digits():
    close(F.Normal().fit(np.array([20240101, 20240102, 20240103])).params["variance"], 2 / 3)
    close(ef.glm.fit(F.Normal(), X, TIMES).slopes, least_squares(X, TIMES), rtol=1e-6)
    clock = 1.7e9 + 10 * np.arange(2000)[:, None]
    close(ef.glm.fit(F.Normal(), clock, X[:, 0]).slopes, least_squares(clock, X[:, 0]))
    years = np.arange(2015, 2025)
    curved = ef.glm.fit(F.Normal(), np.c_[years, years**2], X[:10, 0])
    close(curved.coef[2], np.polyfit(years - 2020, X[:10, 0], 2)[0])


def test_small_differences_keep_their_digits():
    fit = ef.glm.fit(F.Binomial(), np.arange(8), 30_000 - FAILURES, trials=30_000)
    close([fit.coef[1], fit.deviance], [-0.2983, 2.664601], rtol=1e-4)
    narrow = RNG.normal(100, 1, 500)
    close(F.Gamma().fit(narrow).params["shape"], stats.gamma.fit(narrow, floc=0)[0], rtol=1e-6)
    shares = [0.2, 0.5, 1 - 1e-9]
    close(flat(F.Beta().fit(shares).params), stats.beta.fit(shares, floc=0, fscale=1)[:2], rtol=1e-5)
    strong = ef.glm.fit(F.Poisson(), D_X, 20 * D_Y)
    close(strong.pvalues[1], 2 * stats.norm.sf(D_COEF[1] / D_SE[1] * 20**0.5), rtol=1e-6)


@pytest.mark.slow
def test_float32_under_jit_is_right_too():
    rounded = X.astype(np.float32), TIMES.astype(np.float32)
    fit = jax.jit(ef.glm.fit)(F.Normal(), *rounded)
    exact = least_squares(*(part.astype(float) for part in rounded))
    assert fit.converged
    close(fit.slopes, exact, rtol=1e-4)
    fit = jax.jit(lambda y: ef.glm.fit(F.Binomial(), np.arange(8), y, trials=30_000))(30_000 - FAILURES)
    assert fit.converged
    close([fit.coef[1], fit.deviance], [-0.2983, 2.664601], rtol=1e-3)
    own = ef.Family(lambda x: x, lambda theta: 30_000 * jax.nn.softplus(theta))
    assert jax.jit(ef.glm.fit)(own, np.arange(8), 30_000 - FAILURES).status != ef.Status.NO_MLE


@pytest.mark.parametrize(
    ("X", "y", "kind", "dtype"),
    [
        (D_X, D_Y, np.ndarray, np.float64),
        (D_X.tolist(), D_Y.astype(int), np.ndarray, np.float64),
        (pd.DataFrame({"x": D_X}), D_Y.astype(np.float32), np.ndarray, np.float64),
        (D_X.astype(int), D_Y.astype(int), np.ndarray, np.float64),
        (D_X.astype(np.float32), D_Y.astype(int), jax.Array, np.float32),
    ],
)
def test_the_type_of_the_results(X, y, kind, dtype):
    fit = ef.glm.fit(F.Poisson(), X, y)
    for value in fit.coef, fit.cov, fit.pvalues, fit.conf_int(), fit.predict(X), fit.residuals(X, y):
        assert isinstance(value, kind)
        assert value.dtype == dtype
    close(fit.coef, D_COEF, rtol=1e-7)
    close(jax.jit(lambda fit: fit.predict(jnp.zeros(1)))(fit), np.exp(D_COEF[0]), rtol=1e-5)


def test_fits_that_need_jax_are_in_float64_too():
    close(ef.glm.fit(F.Poisson(), D_X + 1.7e9, D_Y, solver=optax.adam(0.1)).coef[1], D_COEF[1])
    mode = F.Poisson().fit([2**24 + 1], prior=F.Poisson().prior(shape=1.0, rate=1.0))
    close(mode.params["rate"], (2**24 + 2) / 2, rtol=1e-12)


def test_a_saved_fit_comes_back_whole(tmp_path):
    fit = ef.glm.fit(F.Normal(), X, TIMES)
    ef.save(tmp_path / "fit", fit)
    close(ef.load(tmp_path / "fit").predict(X), fit.predict(X), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", [F.Categorical(3), users.categorical, F.Binomial(2)])
def test_traced_and_eager_fits_take_turns_on_the_same_arrays(family):
    x, y = X[:60, 0].copy(), RNG.integers(3, size=60)
    kept = jax.jit(lambda l2: ef.glm.fit(family, x, y, l2=l2).coef)
    rough = kept(1.0)
    for solver in "auto", optax.adam(0.1):
        close(ef.glm.fit(family, x, y, l2=1.0, solver=solver).coef, rough, atol=1e-5)
    close(jax.jit(lambda: ef.glm.fit(family, x, y, l2=1.0).coef)(), rough, atol=1e-5)


def test_a_streams_own_code_keeps_the_callers_settings():
    def batches():
        assert jnp.zeros(1).dtype == np.float32
        yield {"X": D_X + 1.7e9, "y": D_Y}

    close(ef.glm.fit_stream(F.Poisson(), batches).coef[1], D_COEF[1])


def test_special_functions_keep_float64():
    close(ef.special.softmax(np.array([1e9 + 1, 1e9]))[0], 1 / (1 + np.exp(-1)))
    close(ef.special.log1mexp(np.array([-1e-50])), np.log(1e-50))
    for name in set(ef.special.__all__) - {"log_bessel_i"}:
        function = getattr(ef.special, name)
        assert function(np.ones(2)).dtype == np.float64
        assert function(jnp.ones(2)).dtype == jax.jit(function)(np.ones(2)).dtype == np.float32
    close(
        ef.special.log_bessel_i(0.5, np.float64(1e9 + 1)) - 1e9,
        1 - np.log(2 * np.pi * (1e9 + 1)) / 2,
        atol=1e-6,
    )


def test_a_key_is_no_64_bit_data():
    key, theta = jax.random.key(0), (jnp.float32(0), jnp.float32(-0.5))
    draws = F.Normal().sample(key, theta, 2)
    assert draws.dtype == np.float32
    close(draws, jax.jit(lambda key: F.Normal().sample(key, theta, 2))(key), rtol=1e-6)


def test_float32_data_stay_on_the_ends_of_the_support():
    family, x = ef.Family(lambda x: x, support=ef.support.Finite([0.3, 0.1, 0.2])), [0.1, 0.2, 0.2, 0.3, 0.3]
    theta = family.fit(x).theta
    close(family.fit(jnp.array(x)).theta, theta, rtol=1e-6)
    close(family.log_prob(theta, jnp.array(x)), family.log_prob(theta, x))
    tail = np.array([0.7, 0.9, 2])
    close(F.Pareto(0.7).fit(jnp.array(tail)).params["shape"], 1 / np.log(tail / 0.7).mean(), rtol=1e-6)
    with pytest.raises(ValueError, match="takes numbers from"):
        F.Pareto(0.7).fit(tail.astype(np.float32).astype(float))


@pytest.mark.parametrize("size", [1, 1000])
def test_a_function_that_only_runs_in_float32(size):
    zero, shares = jnp.zeros(()), jnp.full(4, 0.25)
    family = ef.Family(
        lambda x: x, lambda t: jax.lax.scan(lambda a, k: (a + k * jnp.exp(t), None), zero, shares)[0]
    )
    close(family.fit(size * D_Y).theta, np.log(size * D_Y.mean()), rtol=1e-6)
    close(ef.glm.fit(family, D_X, size * D_Y).coef[1], D_COEF[1], rtol=1e-5)
