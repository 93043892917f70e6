"""The Tweedie families, against their series summed in 40-digit arithmetic."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from helpers import close
from scipy import stats

import expfam_jax as ef

F = ef.families


def compound(x, mean, power, dispersion):
    """Return log p as a Poisson mixture of gamma densities."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    if x == 0:
        return -rate
    shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    peak = x ** (2 - power) / (dispersion * (2 - power))
    spread, slope = mp.sqrt(peak * (power - 1)), mp.log(rate) + shape * mp.log(x / scale)
    stride = max(1, int(spread / 3))
    jumps = range(max(1, int(peak - 12 * spread - 3)), int(peak + 12 * spread + 40 * power - 37), stride)
    total = mp.fsum(mp.exp(j * slope - mp.loggamma(j + 1) - mp.loggamma(j * shape)) for j in jumps)
    return mp.log(stride * total / x) - rate - x / scale


def stable(x, mean, power, dispersion):
    """Return log p from the alternating series of a stable density, which needs x not to be small."""
    index = (power - 2) / (power - 1)
    z = (power - 1) ** index * dispersion ** (index - 1) / ((power - 2) * x**index)
    total = mp.fsum(
        -((-z) ** k) * mp.gamma(1 + index * k) / mp.factorial(k) * mp.sinpi(index * k) for k in range(1, 400)
    )
    exponent = x * mean ** (1 - power) / (1 - power) - mean ** (2 - power) / (2 - power)
    return mp.log(total / (mp.pi * x)) + exponent / dispersion


def exactly(function, *args):
    with mp.workdps(40):
        return float(function(*map(mp.mpf, map(float, args))))


def log_prob(family, x, mean, power, dispersion):
    family = family.with_hyper(power=power, dispersion=dispersion)
    return family.log_prob(family.from_params(mean=mean), x)


def compare(family, reference, cases):
    cases = np.array(cases, np.float32)
    expected = [exactly(reference, *case) for case in cases]
    for dtype, tolerance in (np.float64, 1e-10), (np.float32, 1e-3):
        found = jax.jit(log_prob)(family, *cases.T.astype(dtype))
        assert found.dtype == dtype
        close(found, expected, rtol=tolerance, atol=tolerance)


def test_compound_density():
    points = [(0, 2), (1e-12, 0.5), (0.3, 1), (1, 1), (7, 6), (1e5, 2)]
    grid = itertools.product(points, (1.01, 1.2, 1.5, 1.9, 1.99), (1e-5, 0.01, 0.15, 0.8, 1e3))
    compare(F.Tweedie(1.5), compound, [(*point, *rest) for point, *rest in grid])


def test_stable_density():
    grid = itertools.product([(0.9, 1.1), (1.5, 1), (1e3, 30)], (2.01, 2.5, 4, 10), (6, 1e3))
    compare(F.Tweedie(2.5), stable, [(*point, *rest) for point, *rest in grid])


def test_stable_density_is_the_inverse_gaussian_at_power_three():
    x = np.append(np.geomspace(1e-9, 1e9, 23), 1e-305)
    found = jax.jit(log_prob)(F.Tweedie(2.5), x, np.full(24, 2.0), np.full(24, 3.0), np.full(24, 0.7))
    close(found, [*stats.invgauss(2 * 0.7, scale=1 / 0.7).logpdf(x[:-1]), -np.inf], rtol=1e-12)


def test_derivatives_in_power_and_dispersion():
    def at(hyper, x):
        return log_prob(F.Tweedie(1.5), x, 2.0, *hyper)

    def both(hyper, x):
        return jax.jacfwd(lambda hyper: (jax.grad(at)(hyper, x),) * 2, has_aux=True)(hyper)

    # No jumps, few, so many that some are skipped, and so many that they are integrated over.
    x, hyper = np.array([0, 0.4, 2.5, 2.1]), np.array([[1.5, 1], [1.1, 0.7], [1.7, 0.1], [1.4, 1e-3]])
    for one, point, hessian, gradient in zip(x, hyper, *jax.jit(jax.vmap(both))(hyper, x), strict=True):
        with mp.workdps(20):
            expected = [
                float(mp.diff(lambda *moved, x=one: compound(mp.mpf(x), mp.mpf(2), *moved), point, orders))
                for orders in [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]
            ]
        close([*gradient, *hessian[0], hessian[1, 1]], expected, rtol=1e-8)


def test_moments_draws_and_base_measure():
    family, count = F.Tweedie(1.3, 2.0), 40_000

    @jax.jit
    def measure(family, x):
        theta = family.from_params(mean=3.0)
        formula = jax.vmap(family._form.log_base)(x) + theta * x - family.log_partition(theta)
        draws = family.sample(jax.random.key(0), theta, count)
        return theta, family.moments(theta), family.fisher(theta), formula, draws

    theta, mean, variance, formula, draws = map(np.asarray, measure(family, x := np.array([0, 0.1, 9])))
    close([theta, mean, variance], [3**-0.3 / -0.6, 3, 2 * 3**1.3])
    close(formula, [exactly(compound, one, 3, 1.3, 2) for one in x])
    jumps, ends = np.arange(1, 40)[:, None], np.array([[0, 1, 3, 8]])
    counts = stats.poisson(3**0.7 / 1.4)
    cdf = counts.pmf(0) + np.sum(counts.pmf(jumps) * stats.gamma(jumps * 7 / 3).cdf(-theta * ends), axis=0)
    close(np.mean(draws[:, None] <= ends, axis=0), cdf, atol=2 / np.sqrt(count))


def test_classical_powers():
    for power, family in enumerate([F.Normal(), F.Poisson(), F.Gamma(), F.InverseGaussian()]):
        definition = F.Tweedie(power)._form.definition
        assert definition.A is family._form.definition.A
        assert definition.hooks.default_link == ("natural" if power == 1 else "log")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: F.Tweedie(0.5), "must be 0, or from 1 to 10"),
        (lambda: F.Tweedie(-1), "must be 0, or from 1 to 10"),
        (lambda: F.Tweedie(11), "must be 0, or from 1 to 10"),
        (lambda: F.Tweedie([1.5, 2.5]), "several must all be"),
        (lambda: F.Tweedie(1.5, 0), "dispersion is 0"),
        (lambda: F.Tweedie(2, 0.5), "pass dispersion= to the GLM"),
        (lambda: F.Tweedie(4).from_params(mean=-1), "outside the range"),
        (lambda: F.Tweedie(1.5).with_hyper(power=2.5).moments(-1.0), "outside the domain"),
        (lambda: F.Tweedie(1.5).cdf(-1.0, 1.0), "probability at 0"),
        (lambda: F.Tweedie(1.5).quantile(-1.0, 0.5), "probability at 0"),
        (lambda: F.Tweedie(1.5).entropy(-1.0), "probability at 0"),
        (lambda: F.Tweedie(1.5).expect(-1.0, jnp.sqrt), "probability at 0"),
        (lambda: ef.truncate(F.Tweedie(1.5), high=3), "probability at 0"),
        (lambda: ef.transform(F.Tweedie(1.5), jnp.log1p, jnp.expm1), "probability at 0"),
    ],
)
def test_misuse_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
