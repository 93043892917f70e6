"""The scalar families at the edges of their ranges, written from the textbook for many-digit arithmetic."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
from mpmath import exp, expm1, log, log1p, loggamma, sqrt

import expfam_jax as ef

F = ef.families
DIGITS = 250


class Textbook(NamedTuple):
    family: ef.Family
    T: Callable
    """x → a tuple."""
    A: Callable
    """(*θ) → a number."""
    points: list
    """Each is (*θ, x)."""
    log_h: Callable = lambda x: 0
    mean_log_h: Callable | None = lambda *theta: 0
    """None for counts, whose entropy is summed."""


def itself(x):
    return (x,)


def log_factorial(x):
    return loggamma(x + 1)


def softplus(t):
    return log1p(exp(t))


def log_failure(t):
    return log1p(-exp(t))


def waiting(t):
    return -log(-t)


def weibull(family, k):
    return Textbook(
        family,
        lambda x: (x**k,),
        waiting,
        [(-1e-15, 1e15 ** (1 / k)), (-1e15, 1e-15 ** (1 / k)), (-1, 1e-30), (-1, 1e4)],
        lambda x: log(k) + (k - 1) * log(x),
        lambda t: log(k) - (k - 1) * (mp.euler + log(-t)) / k,
    )


def negative_binomial(shape, points):
    return Textbook(
        F.NegativeBinomial(shape),
        itself,
        lambda t: -shape * log_failure(t),
        points,
        lambda x: loggamma(x + shape) - loggamma(shape) - log_factorial(x),
        None,
    )


def truncated_normal(low, high, points):
    def cumulant(a, b):
        # The side is chosen on which erfc is small. A complex root serves a density that curves upwards.
        root, vertex = sqrt(-b), -a / (2 * b)
        side = 1 if vertex < low or b > 0 else -1
        tails = [mp.erfc(side * root * (end - vertex)) for end in (low, high)]
        return a * vertex / 2 + log(abs(sqrt(mp.pi) / (2 * root) * (tails[0] - tails[1])))

    return Textbook(F.TruncatedNormal(low, high), lambda x: (x, x * x), cumulant, points)


def inverse_gaussian_mean_log_h(a, b):
    z = 4 * sqrt(a * b)
    return -(log(2 * mp.pi) + 3 * (log(b / a) / 2 - exp(z) * mp.e1(z))) / 2


EXTREMES = {
    "Bernoulli": Textbook(F.Bernoulli(), itself, softplus, [(45, 1), (-45, 0), (0, 1), (80, 0), (1e-8, 0)]),
    "Binomial": Textbook(
        F.Binomial(2**40),
        itself,
        lambda t: 2**40 * softplus(t),
        [(0, 2**39), (-26, 7), (45, 2**40), (-45, 0), (-45, 1), (26, 2**39)],
        lambda x: log_factorial(2**40) - log_factorial(x) - log_factorial(2**40 - x),
        None,
    ),
    "Poisson": Textbook(
        F.Poisson(),
        itself,
        exp,
        [(-45, 0), (-45, 1), (32, 78962960182680), (16, 8888888), (0, 1e30)],
        lambda x: -log_factorial(x),
        None,
    ),
    "ZeroTruncatedPoisson": Textbook(
        F.ZeroTruncatedPoisson(),
        itself,
        lambda t: log(expm1(exp(t))),
        [(-45, 1), (-45, 2), (-9, 1), (1.375, 4), (7, 1100), (32, 78962960182680), (60, 1)],
        lambda x: -log_factorial(x),
        None,
    ),
    "Geometric": Textbook(
        F.Geometric(), itself, lambda t: -log_failure(t), [(-45, 0), (-45, 3), (-1e-15, 1e15), (-1e-15, 0)]
    ),
    "NegativeBinomial": negative_binomial(1e8, [(-17, 4), (-17, 0), (-60, 0), (-60, 1), (-1e-4, 1e12)]),
    "NegativeBinomial small": negative_binomial(
        2**-20, [(-45, 0), (-1e-9, 0), (-1e-9, 1e9), (-1, 2), (-1, 1)]
    ),
    "Logarithmic": Textbook(
        F.Logarithmic(),
        itself,
        lambda t: log(-log_failure(t)),
        [(-45, 1), (-45, 2), (-9, 1), (-1e-15, 1), (-1e-15, 1e15)],
        lambda x: -log(x),
        None,
    ),
    "Exponential": Textbook(F.Exponential(), itself, waiting, [(-1e-15, 1e15), (-1e15, 0), (-1, 1e30)]),
    "Rayleigh": weibull(F.Rayleigh(), 2),
    "Weibull": weibull(F.Weibull(7.5), 7.5),
    "Pareto": Textbook(
        F.Pareto(1e9),
        lambda x: (log(x / 1e9),),
        waiting,
        [(-1e7, 1e9 + 128), (-1e-6, 1e38), (-2, 1e9)],
        lambda x: -log(x),
        lambda t: 1 / t - log(1e9),
    ),
    "Laplace": Textbook(
        F.Laplace(1e9),
        lambda x: (abs(x - 1e9),),
        lambda t: log(-2 / t),
        [(-1e15, 1e9), (-1e-15, 0), (-1, 1e9 - 64)],
    ),
    "Gamma": Textbook(
        F.Gamma(),
        lambda x: (x, log(x)),
        lambda a, b: loggamma(b + 1) - (b + 1) * log(-a),
        [
            (-7.7e6, 7.7e9, 1000.01),
            (-0.04, -0.98, 1e-30),
            (-1e14, 1e14, 1),
            (-1e-12, 1e4, 1.01e16),
            (-1, 0, 1e-30),
        ],
    ),
    "InverseGamma": Textbook(
        F.InverseGamma(),
        lambda x: (1 / x, log(x)),
        lambda a, b: loggamma(-b - 1) + (b + 1) * log(-a),
        [(-7.7e6, -7.7e9, 0.001), (-0.04, -1.02, 1e30), (-1e14, -1e14, 1), (-1, -2, 1e-30)],
    ),
    "ChiSquare": Textbook(
        F.ChiSquare(),
        lambda x: (log(x),),
        lambda t: loggamma(t + 1) + (t + 1) * log(2),
        [(1e14, 2e14), (-0.999, 1e-30), (0, 1e30), (1e4, 2.02e4)],
        lambda x: -x / 2,
        lambda t: -(t + 1),
    ),
    "Chi": Textbook(
        F.Chi(),
        lambda x: (log(x),),
        lambda t: loggamma((t + 1) / 2) + (t - 1) / 2 * log(2),
        [(1e14, 1e7), (-0.999, 1e-30), (0, 1e15), (1e4, 101)],
        lambda x: -x * x / 2,
        lambda t: -(t + 1) / 2,
    ),
    "LogNormal": Textbook(
        F.LogNormal(),
        lambda x: (log(x), log(x) ** 2),
        lambda a, b: -a * a / (4 * b) - log(-2 * b) / 2,
        [(2e9, -5e7, 485165195), (0, -1e14, 1), (1e-6, -1e-6, 1e-30), (-70, -0.5, 1e-30)],
        lambda x: -log(x) - log(2 * mp.pi) / 2,
        lambda a, b: a / (2 * b) - log(2 * mp.pi) / 2,
    ),
    "InverseGaussian": Textbook(
        F.InverseGaussian(),
        lambda x: (x, 1 / x),
        lambda a, b: -2 * sqrt(a * b) - log(-2 * b) / 2,
        [(-1e6, -1e12, 1000.01), (-1e-9, -1e-9, 1e-9), (-1e-9, -1e9, 1e9), (-1, -1, 1e-30), (-1, -1, 1e30)],
        lambda x: -(log(2 * mp.pi) + 3 * log(x)) / 2,
        inverse_gaussian_mean_log_h,
    ),
    "Beta": Textbook(
        F.Beta(),
        lambda x: (log(x), log1p(-x)),
        lambda a, b: loggamma(a + 1) + loggamma(b + 1) - loggamma(a + b + 2),
        [
            (1e14, 1e14, 0.5),
            (1, 1e12, 1e-12),
            (-0.999, -0.999, 1e-30),
            (1e6, -0.99, 1 - 2**-23),
            (3, 3, 0.25),
        ],
    ),
    "ContinuousBernoulli": Textbook(
        F.ContinuousBernoulli(),
        itself,
        lambda t: log(expm1(t) / t),
        [(1e-8, 1), (-1e-3, 0), (3.999, 0.25), (-4, 1), (1e3, 0.999), (1e15, 1), (-1e15, 0)],
    ),
    "TruncatedNormal": truncated_normal(
        0,
        math.inf,
        [(0, -0.5, 0), (-45, -0.5, 0.01), (-1e6, -0.5, 1e-6), (1e6, -0.5, 1e6 + 1), (3, -0.5, 100)],
    ),
    "TruncatedNormal narrow": truncated_normal(
        2, 2.125, [(0, -1e-9, 2), (-4.125, 1, 2.1), (1e4, -0.5, 2.125), (-41250, 1e4, 2), (2.1e6, -5e5, 2.1)]
    ),
}
