"""Polynomials, for series that stand in where a formula cancels."""

from collections.abc import Sequence

from jax import Array


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Return Σ coefficients[n] · xⁿ, unrolled so that it fuses with its neighbours."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
