"""The Bregman divergence of A, which is both the KL divergence and half the deviance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import roots_sh_jacobi

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.core.form import inner

# A Gauss rule for ∫₀¹ (1 − t) f(t) dt.
_NODES, _WEIGHTS = roots_sh_jacobi(3, 2, 1)


def divergence(cumulant: Callable[[Array], Array], p: Array, q: Array, mean: Array) -> Array:
    """Return A(q) − A(p) − ⟨mean, q − p⟩, where `mean` is ∇A(p). It is never negative.

    For q near p those terms cancel, but the same number is ∫₀¹ (1 − t) δᵀ∇²A(p + tδ) δ dt with δ = q − p.
    The integral is taken wherever it agrees with the difference to within the difference's rounding.
    """
    both_infinite = jnp.isinf(p) & (p == q)
    delta = jnp.where(both_infinite, 0, q) - jnp.where(both_infinite, 0, p)
    at_p, at_q, rise = cumulant(p), cumulant(q), inner(mean, delta)
    difference = at_q - at_p - rise

    def curvature(t: float) -> Array:
        def slope(point: Array) -> Array:
            return jax.jvp(cumulant, (point,), (delta,))[1]

        return jax.jvp(slope, (p + t * delta,), (delta,))[1]

    integral = jnp.sum(jax.vmap(curvature)(np.asarray(_NODES, p.dtype)) * np.asarray(_WEIGHTS, p.dtype))
    magnitude = 1 + jnp.abs(at_p) + jnp.abs(at_q) + inner(jnp.abs(mean), jnp.abs(p) + jnp.abs(delta))
    agrees = jnp.abs(integral - difference) <= 16 * epsilon(p) * magnitude
    value = jnp.where(agrees & jnp.isfinite(difference), integral, jnp.maximum(difference, 0))
    finite = jnp.where(jnp.isfinite(difference), difference, 0)
    return lax.stop_gradient(value) + (finite - lax.stop_gradient(finite))
