"""Evaluate polynomials, for the series that replace a formula where it cancels."""

from collections.abc import Sequence

from jax import Array


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Return Σ coefficients[n] · xⁿ by Horner's rule, unrolled so that XLA can fuse it."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
