"""The Poisson log-probability and its derivatives against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax._src.special.saddlepoint import log_poisson

pytestmark = pytest.mark.core

COUNTS = [0, 1e-10, 0.01, 0.5, 1, 2, 3.3, 5, 7.99, 8, 8.5, 15, 100, 1e4, 1e7, 1e14]
RATIOS = [1e-12, 0.01, 0.49, 0.51, 0.9, 0.999, 1, 1.001, 1.3, 1.99, 2.01, 100]


def derivatives(mode, points):
    def function(point):
        return log_poisson(point[0], point[1])

    return jax.jit(jax.vmap(lambda p: (function(p), mode(function)(p), mode(mode(function))(p))))(points)


def exact(count, log_rate):
    with mp.workdps(50):
        k, eta = mp.mpf(float(count)), mp.mpf(float(log_rate))
        rate = mp.exp(eta)
        return k * eta - rate - mp.loggamma(k + 1), eta - mp.digamma(k + 1), k - rate, mp.psi(1, k + 1), rate


@pytest.mark.parametrize(("mode", "dtype"), [(jax.jacrev, np.float64), (jax.jacfwd, np.float32)])
def test_value_and_two_derivatives(mode, dtype):
    points = np.array([(k, np.log((k or 1) * ratio)) for k in COUNTS for ratio in RATIOS], dtype)
    value, by_count, by_rate, trigamma, rate = np.array([exact(*point) for point in points], float).T
    actual, gradient, hessian = map(np.asarray, derivatives(mode, points))
    assert actual.dtype == gradient.dtype == hessian.dtype == dtype
    eps = np.finfo(dtype).eps
    # Beyond the relative error, each bound allows what rounding the rate or its logarithm does.
    shift = eps * np.maximum(1, abs(points[:, 1]))
    assert np.all(abs(actual - value) <= 20 * eps * abs(value) + 2 * shift * abs(by_rate))
    assert np.all(abs(gradient[:, 0] - by_count) <= 10 * (eps * abs(by_count) + shift))
    assert np.all(abs(gradient[:, 1] - by_rate) <= 2 * eps * (abs(by_rate) + rate))
    ones = np.ones_like(rate)
    assert_allclose(hessian.reshape(-1, 4).T, [-trigamma, ones, ones, -rate], rtol=20 * eps)


def test_huge_count_at_its_own_rate():
    value, by_count = jax.jit(jax.value_and_grad(log_poisson))(1e14, np.log(1e14))
    assert_allclose(value, -17.03703418, rtol=1e-9)
    assert_allclose(by_count, -0.5e-14, rtol=1e-12)


def test_rate_zero():
    value, gradient, hessian = derivatives(jax.jacfwd, np.array([[0, -np.inf], [2, -np.inf], [50, -np.inf]]))
    assert_array_equal(value, [0, -np.inf, -np.inf])
    assert_array_equal(gradient, [[0, 0], [0, 2], [0, 50]])
    assert np.isfinite(hessian).all()


def test_outside_the_finite_range():
    counts = np.array([0, 3, 50, 3, 50, -1, np.nan, 3])
    log_rates = np.array([np.inf, np.inf, np.inf, 1000, 1000, 0, 0, np.nan])
    assert_array_equal(jax.jit(log_poisson)(counts, log_rates), [-np.inf] * 5 + [np.nan] * 3)


def test_integer_counts_broadcast_and_take_the_precision_of_the_rate():
    counts = np.arange(6).reshape(2, 3)
    total = jax.jit(jax.value_and_grad(lambda log_rate: log_poisson(counts, log_rate).sum()))
    value, gradient = total(np.zeros(3, np.float32))
    assert value.dtype == np.float32
    assert_array_equal(gradient, counts.sum(0) - 2)
    assert jax.eval_shape(lambda: log_poisson([1, 2], 0)).dtype == np.float64
