"""The Bregman divergence of A, which is both the KL divergence and half the deviance."""

from collections.abc import Callable

import jax
from jax import Array
from scipy.special import roots_sh_jacobi

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.special.products import inner

Cumulant = Callable[[Array], Array]

# The nodes and weights of a Gauss rule for ∫₀¹ (1 − t) f(t) dt.
_RULE = [part.tolist() for part in roots_sh_jacobi(3, 2, 1)]


def difference(cumulant: Cumulant, p: Array, q: Array, mean: Array) -> tuple[Array, Array]:
    """Return A(q) − A(p) − ⟨mean, q − p⟩ as it is written, and the size of its rounding error."""
    at_p, at_q, delta = cumulant(p), cumulant(q), _gap(p, q)
    magnitude = 1 + xp.abs(at_p) + xp.abs(at_q) + inner(xp.abs(mean), xp.abs(p) + xp.abs(delta))
    return at_q - at_p - inner(mean, delta), xp.stop_gradient(epsilon(p) * magnitude)


def divergence(cumulant: Cumulant, p: Array, q: Array, mean: Array, fisher: Cumulant | None = None) -> Array:
    """Return the same difference for `mean` = ∇A(p), with its relative accuracy. It is never negative.

    For q near p the terms cancel, but the same number is ∫₀¹ (1 − t) δᵀ∇²A(p + tδ) δ dt with δ = q − p.
    The integral is taken wherever it agrees with the difference to within the difference's rounding.
    It needs only JAX's derivatives along δ, unless `fisher` gives ∇²A.
    """
    plain, rounding = difference(cumulant, p, q, mean)
    delta = _gap(p, q)

    def slope(point: Array) -> Array:
        return jax.jvp(cumulant, (point,), (delta,))[1]

    def curvature(point: Array) -> Array:
        return jax.jvp(slope, (point,), (delta,))[1] if fisher is None else delta @ fisher(point) @ delta

    integral = sum(w * curvature(p + t * delta) for t, w in zip(*_RULE, strict=True))
    agrees = xp.isfinite(plain) & (xp.abs(integral - plain) <= 16 * rounding)
    return with_value(plain, xp.where(agrees, integral, xp.maximum(plain, 0)))


def _gap(p: Array, q: Array) -> Array:
    both_infinite = xp.isinf(p) & (p == q)
    return xp.where(both_infinite, 0, q) - xp.where(both_infinite, 0, p)


def with_value(rough: Array, precise: Array) -> Array:
    """Return `precise`, with the derivatives of `rough`."""
    if xp.on_host:
        return precise
    rough = xp.where(xp.isfinite(rough), rough, 0)
    return xp.stop_gradient(precise) + (rough - xp.stop_gradient(rough))
