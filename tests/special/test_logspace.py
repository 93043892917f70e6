"""The log-space functions and their first three derivatives against mpmath."""

import itertools
from functools import cache

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax._src.special import logspace

pytestmark = pytest.mark.core

# Compiling dominates the run time, so each mode is paired with one precision.
modes_and_dtypes = pytest.mark.parametrize(
    ("mode", "dtype"), [(jax.jacrev, np.float64), (jax.jacfwd, np.float32)]
)

POSITIVE = np.float32([1e-10, 1e-4, 0.1, 0.5, 0.88, 1, 1.24, 1.26, 3, 10, 20, 45, 80])
REAL = np.concatenate([-POSITIVE, [0], POSITIVE])
ELEMENTWISE = {
    "softplus": (lambda x: mp.log1p(mp.exp(x)), REAL),
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), REAL),
    "log1mexp": (lambda x: mp.log(-mp.expm1(x)), -POSITIVE),
    "log_expm1": (lambda x: mp.log(mp.expm1(x)), POSITIVE),
}
LOGITS = [(0, -45, -50), (-30, 2, -20), (0.5, -1, 2.5), (1000, 990, 1020), (1, 1, 3)]


def derivatives(function, mode, points):
    functions = [function]
    for _ in range(3):
        functions.append(mode(functions[-1]))
    return jax.jit(jax.vmap(lambda x: [f(x) for f in functions]))(points)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    # XLA flushes subnormal numbers to 0, and mpmath's differences leave a trace where the answer is 0.
    floor = max(float(np.finfo(dtype).tiny), 1e-70)
    assert_allclose(actual, expected, rtol=50 * np.finfo(dtype).eps, atol=floor)


@cache
def exact_elementwise(name):
    function, points = ELEMENTWISE[name]
    with mp.workdps(90):
        return np.array([list(mp.diffs(function, float(x), 3)) for x in points], float).T


@cache
def exact_logsumexp(order):
    @cache
    def entry(row, counts):
        with mp.workdps(60):
            return float(mp.diff(lambda *x: mp.log(sum(map(mp.exp, x))), row, counts))

    indices = list(itertools.product(range(3), repeat=order))
    entries = [[entry(row, tuple(map(index.count, range(3)))) for index in indices] for row in LOGITS]
    return np.reshape(entries, (-1,) + (3,) * order)


@modes_and_dtypes
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_derivatives(name, mode, dtype):
    actual = derivatives(getattr(logspace, name), mode, ELEMENTWISE[name][1].astype(dtype))
    assert_close(np.stack(actual), exact_elementwise(name), dtype)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("softplus", [-np.inf, np.inf], [[0, np.inf], [0, 1], [0, 0], [0, 0]]),
        ("log1mexp", [-np.inf], [[0], [0], [0], [0]]),
        ("log_expm1", [np.inf], [[np.inf], [1], [0], [0]]),
    ],
)
def test_limits(name, x, expected):
    assert_array_equal(derivatives(getattr(logspace, name), jax.grad, np.array(x)), expected)


def test_edge_of_the_domain():
    x = np.array([0.0, -0.0, 1.0])
    assert_array_equal(logspace.log1mexp(x), [-np.inf, -np.inf, np.nan])
    assert_array_equal(logspace.log_expm1(-x), [-np.inf, -np.inf, np.nan])


def test_softplus_and_two_derivatives_share_one_exponential():
    slope = jax.grad(logspace.softplus)
    program = jax.jit(lambda x: (logspace.softplus(x), slope(x), jax.grad(slope)(x)))
    assert program.lower(1.0).compile().as_text().count(" exponential(") == 1


@modes_and_dtypes
def test_logsumexp_derivatives(mode, dtype):
    for order, actual in enumerate(derivatives(logspace.logsumexp, mode, np.array(LOGITS, dtype))):
        assert_close(actual, exact_logsumexp(order), dtype)


@modes_and_dtypes
def test_log_softmax_derivatives(mode, dtype):
    value, first, *higher = derivatives(logspace.log_softmax, mode, np.array(LOGITS, dtype))
    with mp.workdps(60):
        exact = np.array([[x - mp.log(sum(map(mp.exp, row))) for x in row] for row in LOGITS])
        assert_close(value, exact.astype(float), dtype)
        assert_close(first, (np.eye(3) - np.vectorize(mp.exp)(exact)[:, None]).astype(float), dtype)
    for order, actual in enumerate(higher, 2):
        assert_close(actual, np.broadcast_to(-exact_logsumexp(order)[:, None], actual.shape), dtype)


def test_entries_of_minus_infinity_drop_out():
    points = np.array([[0, -np.inf, 0], [-np.inf, 2, -np.inf], [-np.inf] * 3])
    value, first, second, third = derivatives(logspace.logsumexp, jax.jacrev, points)
    assert_allclose(value, [np.log(2), 2, -np.inf])
    assert_array_equal(first, [[0.5, 0, 0.5], [0, 1, 0], [0, 0, 0]])
    assert_array_equal(second[0], [[0.25, 0, -0.25], [0, 0, 0], [-0.25, 0, 0.25]])
    assert_array_equal(second[1:], 0)
    assert_array_equal(third, 0)
    assert all(np.isfinite(d).all() for d in derivatives(logspace.log_softmax, jax.jacfwd, points)[1:])


@pytest.mark.parametrize(
    "function", [logspace.softplus, lambda x: logspace.logsumexp(jnp.stack([0 * x, x]))], ids=["one", "two"]
)
def test_derivatives_inside_a_scan(function):
    def squared(x):
        return jax.lax.map(lambda x: function(x) ** 2, x[None])[0]

    f, first, second, _ = exact_elementwise("softplus")
    actual = jax.jit(jax.vmap(jax.grad(jax.grad(squared))))(REAL.astype(float))
    assert_close(actual, 2 * (first**2 + f * second), np.float64)


@pytest.mark.parametrize(
    ("name", "axis"), [("logsumexp", None), ("logsumexp", (0, 2)), ("softmax", 0), ("log_softmax", -2)]
)
def test_axes(name, axis):
    x, tangent = np.random.default_rng(0).normal(size=(2, 2, 3, 4))

    def run(module):
        return jax.jvp(lambda x: getattr(module, name)(x, axis=axis), (x,), (tangent,))

    assert_allclose(*jax.jit(lambda: (run(logspace), run(jax.nn)))(), atol=1e-14)


def test_logsumexp_of_unusual_input():
    logsumexp = jax.jit(logspace.logsumexp)
    assert logsumexp([]) == -np.inf
    assert logsumexp(3) == 3
    assert logsumexp([np.inf, 0.0]) == np.inf
    assert np.isnan(logsumexp([np.nan, 0.0]))


@pytest.mark.parametrize("name", [*ELEMENTWISE, "logsumexp", "softmax", "log_softmax"])
def test_lists_of_integers_become_floats(name):
    assert jax.eval_shape(lambda: getattr(logspace, name)([1, 2])).dtype == jnp.float64
