"""What an eager fit compiles, and what its compiled code is keyed by."""

import copy
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import users
from helpers import close, no_compilation
from jax.scipy.special import gammaln, ndtr
from regressions import BINARY, CLASSES, COUNTS, ETA, OVERDISPERSED, POSITIVES, REALS, WEIGHTS, X

import expfam_jax as ef
from expfam_jax._src.base.backend import host
from expfam_jax._src.base.keys import permutation
from expfam_jax._src.canonical import geometry
from expfam_jax._src.regression import inversion

F = ef.families
MODELS = {
    "poisson": (F.Poisson(), COUNTS, None),
    "own poisson": (users.poisson, COUNTS, None),
    "own geometric": (users.geometric, COUNTS, "log"),
    "normal": (F.Normal(), REALS, None),
    "logit": (F.Bernoulli(), BINARY, None),
    "probit": (F.Bernoulli(), BINARY, "probit"),
    "gamma": (F.Gamma(), POSITIVES, None),
    "gamma, log": (F.Gamma(), POSITIVES, "log"),
    "negative binomial": (F.NegativeBinomial(), OVERDISPERSED, None),
    "classes": (F.Categorical(3), CLASSES, None),
}


@pytest.fixture(autouse=True, scope="module")
def _as_in_a_fresh_process():
    """Earlier tests may have left a family's study behind, but pushed out the programs that it compiled."""
    for module in geometry, inversion:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_after_a_first_glm_nothing_compiles(name, x64):
    family, y, link = MODELS[name]
    offset = np.outer(ETA, [0.01, 0.02]) if name == "classes" else 0.01 * ETA
    with jax.enable_x64(x64):
        ef.glm.fit(family, X / 9, y, link=link)
        with no_compilation():
            for options in {}, {"weights": WEIGHTS}, {"offset": offset}, {"l2": 2.0}, {"l1": 0.5}:
                fit = ef.glm.fit(family, X[:, :2] / 9, y, link=link, **options)
                assert np.isfinite(np.asarray(fit.predict(X[:7, :2] / 9, offset=0.0))).all()
                assert "CONVERGED" in fit.summary()
            assert ef.glm.fit(family, X[:61, 0] / 9, y[:61], link=link).conf_int().shape[0] == 2
            assert "CONVERGED" in ef.glm.fit(family, scipy.sparse.csr_array(X / 9), y, link=link).summary()
            assert "2 CONVERGED" in ef.glm.fit_many(family, X / 9, np.stack([y, y]), link=link).summary()


def test_a_larger_block_compiles_once():
    ef.glm.fit(F.Poisson(), np.tile(X, (300, 1)), np.tile(COUNTS, 300))
    expected = ef.glm.fit(F.Poisson(), X, COUNTS).coef
    with no_compilation():
        for copies in 13, 129, 700:
            close(ef.glm.fit(F.Poisson(), np.tile(X, (copies, 1)), np.tile(COUNTS, copies)).coef, expected)


@pytest.mark.parametrize(
    ("family", "x", "estimate"),
    [(users.gamma, POSITIVES, ()), (F.Normal(), REALS, ()), (F.NegativeBinomial(), OVERDISPERSED, "shape")],
)
def test_after_a_first_mle_nothing_compiles(family, x, estimate):
    family.fit(x, estimate=estimate)
    with no_compilation():
        assert "CONVERGED" in repr(family.fit(x[:50], WEIGHTS[:50], estimate=estimate))


def test_other_formulas_and_folds_compile_nothing():
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=COUNTS, kind=CLASSES)
    ef.glm.from_formula("y ~ a", frame, F.Poisson())
    with no_compilation():
        fit = ef.glm.from_formula("y ~ a * b + C(kind)", frame[:70], F.Poisson())
        assert len(fit.predict(frame)) == len(frame)
        assert "a:b" in fit.summary()
        assert ef.sklearn.GLMRegressor("poisson").fit(X[:33], COUNTS[:33]).predict(X).shape == (len(X),)


@pytest.mark.parametrize("x64", [True, False])
def test_random_numbers_for_other_counts_compile_nothing(x64):
    def draw(rows, columns):
        x, y = X[:rows, :columns], COUNTS[:rows]
        fit = ef.glm.fit(F.Poisson(), x, y)
        assert fit.robust(x, y).sample_coef(key, rows).shape == (rows, columns + 1)
        assert np.isfinite(np.asarray(fit.residuals(x, y, "quantile", key=key))).all()
        assert np.isfinite(np.asarray(ef.glm.fit_path(F.Poisson(), x, y, penalties=2, folds=2).cv_loss)).all()

    key = jax.random.key(1)
    with jax.enable_x64(x64):
        draw(60, 2)
        with no_compilation():
            draw(67, 3)


@pytest.mark.parametrize("count", [2, 1625, 1626, 5000])
def test_the_hosts_permutation_is_that_of_jax(count):
    with host():
        found = permutation(jax.random.key(3), count)
    assert np.array_equal(found, jax.random.permutation(jax.random.key(3), count))


@pytest.mark.core
def test_the_same_cell_again_compiles_nothing():
    def cell():
        gamma = ef.Family(
            T=lambda x: (x, jnp.log(x)),
            A=lambda t: gammaln(t[1] + 1) - (t[1] + 1) * jnp.log(-t[0]),
            to_params=lambda t: {"rate": -t[0]},
        )
        coin = ef.Family(T=lambda x: x, A=lambda t: jax.nn.softplus(t), support=ef.support.Finite([0, 1]))
        probit = ef.glm.fit(coin, X, BINARY, link=ef.glm.Link(lambda eta: ndtr(eta)))
        return gamma.fit(POSITIVES).params["rate"], probit.coef, coin.expect(0.0, lambda x: x > 0.5)

    first = cell()
    with no_compilation(may_trace=True):
        again = cell()
    assert all(map(np.array_equal, first, again))


SIGMA, SCALES = 1.0, np.ones(1)


def scaled(theta):
    return (SIGMA * SCALES[0] * theta) ** 2 / 2


def scaled_inside(theta):
    return jnp.sum(jax.lax.cond(theta > 0, lambda: SCALES * theta, lambda: -SCALES * theta) ** 2) / 2


def identity(x):
    return x


@pytest.mark.core
@pytest.mark.parametrize("run", [lambda fit: fit, jax.jit], ids=["eager", "jit"])
def test_a_new_family_sees_the_present_globals_and_an_old_one_does_not(run, monkeypatch):
    def theta(family):
        return run(family.fit)(np.array([1.0, 2, 3, 6])).theta

    old = ef.Family(identity, scaled)
    monkeypatch.setitem(globals(), "SIGMA", 2.0)
    close([theta(old), theta(ef.Family(identity, scaled))], [3, 0.75])
    monkeypatch.setitem(globals(), "SCALES", np.ones(1))
    close(theta(old := ef.Family(identity, scaled_inside)), 3)
    SCALES[0] = 2
    close([theta(old), theta(ef.Family(identity, scaled_inside))], [3, 0.75])


def test_links_and_expectations_see_the_present_globals(monkeypatch):
    def beyond(x):
        return x > SIGMA

    def inverse(eta):
        return jnp.exp(SIGMA * eta)

    found = []
    for sigma in 1.0, 2.0:
        monkeypatch.setitem(globals(), "SIGMA", sigma)
        slope = ef.glm.fit(F.Poisson(), [0, 1], [1, 3], link=ef.glm.Link(inverse)).coef[1]
        found += [F.Poisson().expect(0.0, beyond), slope]
    close(found, [1 - 2 / np.e, np.log(3), 1 - 2.5 / np.e, np.log(3) / 2])


def test_a_changed_derivative_rule_is_another_family():
    def with_slope(factor):
        cumulant = jax.custom_jvp(lambda theta: jnp.exp(theta))
        cumulant.defjvp(lambda at, move: (jnp.exp(at[0]), factor * jnp.exp(at[0]) * move[0]))
        return ef.Family(identity, cumulant)

    close([with_slope(2.0).moments(0.0), with_slope(1.0).moments(0.0)], [2, 1])


def test_a_rule_a_transform_and_a_copy_keep_their_globals(monkeypatch):
    def double(x):
        return SIGMA * x

    def halve(y):
        return y / SIGMA

    cumulant = jax.custom_jvp(lambda theta: SIGMA * theta**2 / 2)
    cumulant.defjvp(lambda at, move: (SIGMA * at[0] ** 2 / 2, SIGMA * at[0] * move[0]))
    family, old = ef.Family(identity, cumulant), ef.transform(F.Exponential(), double, halve)
    fit = ef.glm.fit(F.Poisson(), [0, 1], [1, 3], link=ef.glm.Link(double))
    monkeypatch.setitem(globals(), "SIGMA", 2.0)
    close([family.fisher(1.0), family.fisher(np.float32(1))], 1)
    close(
        [own.fit([3.0]).params["rate"] for own in (old, ef.transform(F.Exponential(), double, halve))],
        [1 / 3, 2 / 3],
    )
    close(copy.deepcopy(fit).predict([2]), 5)


def test_callbacks_are_told_apart():
    def times(factor):
        def statistic(x):
            return jax.pure_callback(
                lambda x: factor * x, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims"
            )

        return ef.Family(statistic, lambda theta: theta**2 / 2)

    close([times(factor).fit([1.0, 5.0]).theta for factor in (1, 2)], [3, 6])


@pytest.mark.parametrize("setting", [jax.disable_jit, jax.debug_nans])
def test_debugging_settings_do_not_stop_a_fit(setting):
    with setting(True):
        close(ef.Family(identity, lambda theta: -2 * jnp.log(-theta)).fit([1.0, 3.0]).theta, -1)


def test_a_pickled_family_is_the_same_family():
    family = ef.Family(identity, scaled)
    summary = pickle.loads(pickle.dumps(family.summarize([1.0, 2.0])))
    close(family.fit(summary + family.summarize([6.0])).theta, 3)


def test_a_pickle_warns_if_a_global_has_changed(monkeypatch):
    pickled = pickle.dumps(ef.Family(identity, scaled))
    monkeypatch.setitem(globals(), "SIGMA", 2.0)
    with pytest.warns(UserWarning, match="scaled.* has changed since it was pickled"):
        pickle.loads(pickled)


def test_a_buffer_may_be_refilled_after_the_call():
    buffer, expected = np.empty(2_000_000, np.float32), -1.0
    for _ in range(10):
        buffer[:] = 0
        found = F.Poisson().log_prob(np.float32(0), buffer)
        buffer[:] = 5
        assert np.all(np.asarray(found) == expected)


def test_predictions_on_threads_leave_the_warning_filters_alone():
    frame = pd.DataFrame({"x": X[:, 0], "y": COUNTS, "kind": CLASSES.astype(str)})
    fit, before = ef.glm.from_formula("y ~ x + kind", frame, F.Poisson()), warnings.showwarning
    expected, found = fit.predict(frame), []
    threads = [
        threading.Thread(target=lambda: found.extend(fit.predict(frame) for _ in range(20))) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close(found, [expected] * 60)
    assert warnings.showwarning is before
    with pytest.raises(UserWarning):
        warnings.warn("This must still be an error.", stacklevel=1)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists its memory maps")
def test_memory_stays_bounded_over_many_shapes_and_families():
    program = """
import numpy as np, jax.numpy as jnp, expfam_jax as ef

def report():
    print(len(open("/proc/self/maps").readlines()), int(open("/proc/self/statm").read().split()[1]) * 4096)

rng = np.random.default_rng(0)
X, y = rng.normal(size=(2100, 5)), rng.poisson(3, 2100)
for rows in range(100, 2100):
    ef.glm.fit(ef.families.Poisson(), X[:rows, : 1 + rows % 5], y[:rows]).predict(X[:rows, : 1 + rows % 5])
    if rows in (200, 2099):
        report()
for k in range(300):
    ef.Family(lambda x: x, lambda t: (1 + k / 300) * jnp.exp(t)).fit(y[:100])
    if k in (149, 299):
        report()
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    early, late, half, whole = np.array(output.split(), int).reshape(4, 2)
    assert np.all(late - early < [50, 30e6])
    assert np.all(whole - half < [500, 100e6])
