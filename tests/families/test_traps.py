"""Inputs on which the textbook formula fails. tests/core has those that concern `Family` itself."""

import jax
import numpy as np
import pytest
from helpers import close, flat
from users import computed

import expfam_jax as ef

F = ef.families
SPREAD = np.array([-1.5, -0.5, 0.25, 1.75])


@pytest.mark.parametrize("kind", ["full", "diagonal", "isotropic"])
def test_a_mean_far_larger_than_the_spread(kind):
    family = F.MultivariateNormal(1, kind)
    x = 1e9 + SPREAD[:, None]
    theta = family.fit(x).theta
    close([family.log_prob(theta, x[0]), family.entropy(theta)], [-1.889401827, 1.589401827], rtol=1e-6)


def test_the_entropy_of_such_a_normal():
    close(F.Normal().entropy(F.Normal().from_params(mean=1e9, variance=1.40625)), 1.589401827, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "pack"), [(F.VonMises(), tuple), (computed.von_mises, tuple), (F.VonMisesFisher(2), np.array)]
)
def test_overflow_inside_a_and_a_norm_at_zero(family, pack):
    @jax.jit
    def derive(theta):
        return family.log_partition(theta), family.moments(theta), family.entropy(theta), family.fisher(theta)

    value, mean, entropy, fisher = derive(pack([3000.0, 4000.0]))
    close([value, *mean, entropy], [4996.660367, 0.5999399970, 0.7999199960, -2.839608055])
    close(np.linalg.eigvalsh(fisher), [2.000200e-8, 1.999800e-4], rtol=1e-6)
    _, mean, _, fisher = derive(pack([0.0, 0.0]))
    close(flat(mean), 0, atol=1e-12)
    close(fisher, np.eye(2) / 2, atol=1e-12)


@pytest.mark.parametrize(
    "family", [F.ContinuousBernoulli(), ef.Family(T=lambda x: x, support=ef.support.Interval(0, 1))]
)
def test_a_formula_with_zero_over_zero(family):
    theta = np.array([0, 1e-8])
    close(family.log_partition(theta), [0, 5e-9], atol=1e-12)
    close(family.moments(theta), [0.5, 0.5000000008], rtol=1e-10)
    close(family.fisher(theta), 1 / 12)


def test_a_seam_at_zero():
    close(F.Bernoulli().moments(0.0), 0.5)


def test_entropy_includes_the_base_measure():
    close(F.Poisson().entropy(np.log(6.5)), 2.340684596)
    close(F.Binomial(12).entropy(np.log(1 / 3)), 1.810045979)


def test_zero_times_infinity():
    logits = np.array([0, -np.inf, 1])
    close([F.Categorical(3).entropy(logits), F.Multinomial(3, 1).entropy(logits)], 0.5822031089)
    close(F.Multinomial(3, 1).log_prob(logits, [[1, 0, 0], [0, 1, 0]]), [-np.log1p(np.e), -np.inf])
    close(F.Bernoulli().entropy([-np.inf, np.inf]), 0)
    close(F.Poisson().log_prob(-np.inf, [0, 1]), [0, -np.inf])


@pytest.mark.parametrize(
    ("family", "params", "edge", "limit"),
    [
        (F.Gamma(), {"shape": 1, "rate": 2.5}, 0, np.log(2.5)),
        (F.Weibull(1), {"scale": 0.4}, 0, np.log(2.5)),
        (F.ChiSquare(), {"df": 2}, 0, np.log(0.5)),
        (F.Beta(), {"a": 1, "b": 2}, 0, np.log(2)),
        (F.Beta(), {"a": 2, "b": 1}, 1, np.log(2)),
        (F.Dirichlet(2), {"concentration": [1, 2]}, [0, 1], np.log(2)),
    ],
)
def test_an_end_of_the_support_is_never_nan(family, params, edge, limit):
    value = family.log_prob(family.from_params(**params), edge)
    assert value == -np.inf or np.isclose(value, limit, rtol=1e-8)
