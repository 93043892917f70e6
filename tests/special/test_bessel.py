"""log I_ν and its first three derivatives against mpmath."""

from functools import cache

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax._src.special.bessel import log_bessel_i


@cache
def program(order, mode):
    functions = [lambda x: log_bessel_i(order, x)]
    for _ in range(3):
        functions.append(mode(functions[-1]))
    return jax.jit(jax.vmap(lambda x: [f(x) for f in functions]))


def derivatives(order, mode, points):
    return np.stack(program(order, mode)(points))


@cache
def exact(order, x):
    """Return log I_ν(x) and four derivatives, from the Riccati equation of I_{ν+1} / I_ν."""
    with mp.workdps(80):
        nu, x = mp.mpf(order), mp.mpf(x)
        bessel, following = (mp.besseli(n, x, maxterms=10**6, maxprec=10**5) for n in (nu, nu + 1))
        c, r = 2 * nu + 1, following / bessel
        r1 = 1 - r**2 - c * r / x
        r2 = -2 * r * r1 - c * (r1 / x - r / x**2)
        r3 = -2 * (r1**2 + r * r2) - c * (r2 / x - 2 * r1 / x**2 + 2 * r / x**3)
        return mp.log(bessel), r + nu / x, r1 - nu / x**2, r2 + 2 * nu / x**3, r3 - 6 * nu / x**4


@pytest.mark.parametrize(
    ("order", "mode", "dtype"),
    [
        (0, jax.grad, np.float64),
        (0.5, jax.jacfwd, np.float64),
        (14, jax.jacfwd, np.float32),
        (30, jax.grad, np.float64),
        (1000, jax.jacfwd, np.float64),
        (1000, jax.grad, np.float32),
    ],
)
def test_value_and_three_derivatives(order, mode, dtype):
    joins = [0.999, 1, 2, 15, 26.5, 26.6, 29.99, 30, 5000, order or 3]
    points = np.float32([*np.logspace(-8, 8, 17), *joins])
    expected = np.array([exact(order, float(x)) for x in points], float).T
    actual = derivatives(order, mode, points.astype(dtype))
    assert actual.dtype == dtype
    # The second term is what rounding x does. It matters only where a derivative crosses zero.
    scale = abs(expected[:4]) + points * abs(expected[1:])
    assert np.max(abs(actual - expected[:4]) / scale) < 50 * np.finfo(dtype).eps


def test_order_zero_at_zero():
    # The shape is that of the test above, whose compiled program is then reused.
    assert_allclose(derivatives(0, jax.grad, np.zeros(27))[:, 0], [0, 0, 0.5, 0])


@pytest.mark.parametrize(("order", "at_zero"), [(0, 0), (2, -np.inf), (50, -np.inf)])
def test_edges(order, at_zero):
    actual = log_bessel_i(order, [[0, np.inf], [-1, np.nan]])
    assert_array_equal(actual, [[at_zero, np.inf], [np.nan, np.nan]])


def test_bad_orders():
    with pytest.raises(ValueError, match="order is -1"):
        log_bessel_i(-1, 1.0)
    with pytest.raises(TypeError, match="static"):
        jax.jit(log_bessel_i)(1.0, 1.0)
