"""Derivatives where a fit has failed, has no data, or has none at all."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, close, finite_differences, needs_shared

import expfam_jax as ef

F, X = ef.families, np.array([2.0, 5.0, 3.0])


@pytest.mark.parametrize(
    "function",
    [
        lambda w: F.Normal().prior(mean=0.0, count=1.0, shape=2.0, rate=1.0).update(X, w).tau,
        lambda w: F.Poisson().prior(shape=2.0, rate=1.0).log_evidence(X, w),
        lambda w: F.Poisson().fit(X, w, ef.NormalPrior(0.0, 1.0)).theta,
        lambda w: F.Normal().fit(F.Normal().summarize(X, w) + F.Normal().summarize([1.0, 4.0])).theta,
    ],
    ids=["update", "evidence", "prior", "summaries"],
)
def test_rows_that_all_weigh_nothing_have_their_influence(function):
    function = jax.jit(function)
    near = finite_differences(function, np.full(3, 1e-6), 1e-6)
    close(np.reshape(jax.jacrev(function)(np.zeros(3)), near.shape), near, rtol=1e-4)


@pytest.mark.slow
def test_a_tuned_kernel_does_not_follow_its_start():
    x = np.linspace(0, 6, 30)

    def tuned(start):
        y = np.sin(x) + 0.1 * np.cos(20 * x)
        return ef.kernel.fit(F.Normal(), ef.kernel.RBF(start), x, y, tune=True).kernel.lengthscale

    value, slope = jax.value_and_grad(tuned)(1.0)
    assert slope == 0
    close(tuned(1.2), value, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_fields_shortest_theta_has_no_slope_along_its_null_space(dtype):
    field, rng = ef.graph.MarkovField([3] * 31, [(i, i + 1) for i in range(30)]), np.random.default_rng(0)
    x = rng.integers(0, 3, (150, 31)).astype(dtype)
    total = jax.jit(jax.value_and_grad(lambda w: sum(map(jnp.sum, field.fit(x, w).theta))))
    for weights in rng.uniform(0.5, 2, (20, 150)).astype(dtype):
        value, slopes = total(weights)
        assert max(abs(value), np.abs(slopes).max()) < 1e3 * np.finfo(dtype).eps


def test_a_spoiled_stream_has_nan_gradients_unless_masked():
    def total(shared, streams, keep):
        def follow(stream):
            prior = F.Poisson().prior(shape=shared[0], rate=1.0)
            last, _ = jax.lax.scan(lambda now, x: (now.update(x, decay=shared[1]), None), prior, stream)
            return last.mode + last.params["shape"] + last.log_predictive(2.0)

        return jnp.sum(jnp.where(keep, jax.vmap(follow)(streams), 0))

    gradient, shared, good = jax.jit(jax.grad(total)), np.array([2.0, 0.9]), np.array([True, False])
    spoiled = np.stack([X, [1, -1, 2]])
    close(gradient(shared, spoiled, good), gradient(shared, np.stack([X, X]), good))
    assert np.isnan(gradient(shared, spoiled, ~good)).all()


FRAME = pd.DataFrame({"x": X, "y": [1, 0, 1]})
STEPS = np.arange(12.0).reshape(2, 3, 2) % 5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda v: ef.crf.fit(v * STEPS, [[0, 1, 0]] * 2, 2, loss="perceptron").coef.sum(),
            "Only a fit with",
        ),
        (lambda v: ef.crf.fit(STEPS, [[0, 1, 0]] * 2, 2, l2=v, loss="margin").objective, "Only a fit with"),
        (lambda v: ef.glm.from_formula("y ~ x", FRAME, F.Normal(), weights=v * X).loglik, "on the host"),
        (lambda v: ef.bayesnet.BayesNet({"y": ef.bayesnet.Node()}).fit(FRAME, v).loglik, "on the host"),
        pytest.param(
            lambda v: ef.crf.Tagger(l2=v).fit([[["a"], ["b"]]], [["x", "y"]]).objective_,
            "on the host",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["perceptron", "margin", "formula", "net", "tagger"],
)
def test_what_has_no_gradient_raises(function, message):
    with pytest.raises(TypeError, match=message):
        jax.grad(function)(1.0)


@pytest.fixture
def pasilla():
    Y = pd.read_csv(SHARED / "data/pasilla_counts.tsv.gz", sep="\t", index_col=0).to_numpy()
    treated = (pd.read_csv(SHARED / "data/pasilla_samples.csv")["condition"] == "treated").to_numpy()
    return Y, treated, np.log(Y.sum(axis=0))


@needs_shared
@pytest.mark.slow
def test_a_gradient_shared_by_pasillas_genes_is_the_closed_forms(pasilla):
    Y, treated, offset = pasilla

    def total(offset):
        fits = ef.glm.fit_many(F.Poisson(), treated, Y, offset=offset)
        terms = fits.coef[:, 1] ** 2 + fits.se[:, 1] + fits.loglik
        return jnp.sum(jnp.where(fits.converged, terms, 0)), jnp.sum(~fits.converged)

    groups = np.stack([~treated, treated], axis=1).astype(float)
    counts = Y[(Y @ groups).all(axis=1)]

    def closed(offset):
        rates = jnp.log(counts @ groups) - jnp.log(jnp.exp(offset) @ groups)[None]
        eta = rates @ groups.T + offset[None]
        return jnp.sum(jnp.diff(rates) ** 2) + jnp.sum(counts * eta - jnp.exp(eta))

    gradient, failed = jax.jit(jax.grad(total, has_aux=True))(offset)
    assert failed == 3342
    close(gradient, jax.grad(closed)(offset), rtol=1e-7)


@needs_shared
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_gradient_shared_by_pasillas_genes_with_their_shapes(pasilla):
    Y, treated, offset = pasilla

    @jax.jit
    @jax.value_and_grad
    def total(offset):
        fits = ef.glm.fit_many(F.NegativeBinomial(), treated, Y, offset=offset)
        return jnp.sum(jnp.where(fits.converged, fits.coef[:, 1] ** 2 + fits.loglik, 0))

    move = 1e-5 * np.random.default_rng(0).normal(size=len(offset))
    close(total(offset)[1] @ move, (total(offset + move)[0] - total(offset - move)[0]) / 2, rtol=1e-5)
