"""What ∇A tends to as θ goes to infinity: the edge of the means that a family can have."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.batching import choose

# A formula as users write it may overflow long before the last of these, so the nearer ones stand in.
_DISTANCES = (15.0, 40.0, 80.0, 1e4, 1e9, 1e12, 1e18)


def _far_means(cumulant: Callable[[Array], Array], origin: Array, direction: Array) -> tuple[Array, Array]:
    """Return ∇A at the two furthest distances along a ray where it is finite, or NaN; the further is last."""

    def advance(means: tuple[Array, Array], distance: Array) -> tuple[tuple[Array, Array], None]:
        value, mean = jax.value_and_grad(cumulant)(origin + distance * direction)
        return choose(jnp.isfinite(value) & jnp.all(jnp.isfinite(mean)), (means[1], mean), means), None

    unknown = jnp.full_like(origin, jnp.nan)
    return lax.scan(advance, (unknown, unknown), jnp.array(_DISTANCES, origin.dtype))[0]


def resistance(cumulant: Callable[[Array], Array], origin: Array, statistic: Array, move: Array) -> Array:
    """Return how much A(θ) − ⟨θ, statistic⟩ rises far along `move`: from 0 up to about the size of `move`."""
    size = jnp.max(jnp.abs(move))
    _, mean = _far_means(cumulant, origin, move / jnp.where(size > 0, size, 1))
    slope, magnitude = jnp.sum((mean - statistic) * move), jnp.max(jnp.abs(mean) + jnp.abs(statistic))
    return jnp.where(slope <= 0, 0, jnp.fmin(size, slope / magnitude))


def mean_limit(cumulant: Callable[[Array], Array], origin: Array, sign: float) -> Array:
    """Return the limit of a scalar mean as θ goes to `sign` × ∞, or `sign` × ∞ if it does not settle."""
    near, far = (mean[0] for mean in _far_means(cumulant, origin, jnp.full_like(origin, sign)))
    settled = (jnp.abs(far - near) <= 1e-5 * jnp.abs(near)) | (jnp.abs(far) <= 1e-5 * jnp.abs(near))
    return jnp.where(settled, far, sign * jnp.inf)
