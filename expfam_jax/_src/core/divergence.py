"""The Bregman divergence of A, which is both the KL divergence and half the deviance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from scipy.special import roots_sh_jacobi

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.special.products import inner

Cumulant = Callable[[Array], Array]

# The nodes and weights of a Gauss rule for ∫₀¹ (1 − t) f(t) dt.
_RULE = [part.tolist() for part in roots_sh_jacobi(3, 2, 1)]


def difference(cumulant: Cumulant, p: Array, q: Array, mean: Array) -> tuple[Array, Array]:
    """Return A(q) − A(p) − ⟨mean, q − p⟩ as it is written, and the size of its rounding error."""
    at_p, at_q, delta = cumulant(p), cumulant(q), _gap(p, q)
    magnitude = 1 + jnp.abs(at_p) + jnp.abs(at_q) + inner(jnp.abs(mean), jnp.abs(p) + jnp.abs(delta))
    return at_q - at_p - inner(mean, delta), lax.stop_gradient(epsilon(p) * magnitude)


def divergence(cumulant: Cumulant, p: Array, q: Array, mean: Array) -> Array:
    """Return the same difference for `mean` = ∇A(p), with its relative accuracy. It is never negative.

    For q near p the terms cancel, but the same number is ∫₀¹ (1 − t) δᵀ∇²A(p + tδ) δ dt with δ = q − p.
    The integral is taken wherever it agrees with the difference to within the difference's rounding.
    """
    plain, rounding = difference(cumulant, p, q, mean)
    delta = _gap(p, q)

    def slope(point: Array) -> Array:
        return jax.jvp(cumulant, (point,), (delta,))[1]

    integral = sum(w * jax.jvp(slope, (p + t * delta,), (delta,))[1] for t, w in zip(*_RULE, strict=True))
    agrees = jnp.isfinite(plain) & (jnp.abs(integral - plain) <= 16 * rounding)
    return with_value(plain, jnp.where(agrees, integral, jnp.maximum(plain, 0)))


def _gap(p: Array, q: Array) -> Array:
    both_infinite = jnp.isinf(p) & (p == q)
    return jnp.where(both_infinite, 0, q) - jnp.where(both_infinite, 0, p)


def with_value(rough: Array, precise: Array) -> Array:
    """Return `precise`, with the derivatives of `rough`."""
    rough = jnp.where(jnp.isfinite(rough), rough, 0)
    return lax.stop_gradient(precise) + (rough - lax.stop_gradient(rough))
