"""The profile of a loss: its minimum over the parameters in which it is convex, as a function of the others.

Those others are the nuisance parameters. `solve/nuisance.py` minimises the profile.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.derivatives import with_jacobian
from expfam_jax._src.special.matrices import factorise, smallest_relative_pivot

# In units of eps: three to each side, at distances that share no pattern of rounding.
_NUDGES = np.array([-61.0, -29, -13, 11, 37, 53])
# Slopes are differenced at these multiples of a step, with these weights, to fourth order.
_STENCIL = np.array([[-2.0, -1, 1, 2], [1 / 12, -2 / 3, 2 / 3, -1 / 12]])


class Joint(NamedTuple):
    """A loss, for one observation on average, that is convex in a point but perhaps not in the nuisance."""

    loss: Callable[[Array, Array], Array]
    """(point, nuisance) → the loss."""
    solve: Callable[[Array, Array], Array]
    """(a nearby point or NaN, nuisance) → the point of least loss, or NaN if none is found."""
    slope: Callable[[Array, Array], Array] | None = None
    """(point, nuisance) → the gradient in the point. It comes with `divide`."""
    divide: Callable[[Array, Array, Array], Array] | None = None
    """(point, nuisance, columns) → the inverse of the Hessian in the point, times the columns.

    Without it that Hessian is formed, with care for a point of any size, which suits only a short one.
    """


class Profile(NamedTuple):
    """The profile's expansion at one value of the nuisance parameters."""

    point: Array
    value: Array
    gradient: Array
    hessian: Array
    nearby: Array
    """The gradient a few roundings away, three times below and three times above, less its linear change."""

    @classmethod
    def unknown(cls, point: Array, nuisance: Array) -> "Profile":
        """Return a profile that holds nothing but a start for `Joint.solve`."""
        size = len(nuisance)
        shapes = (), (size,), (size, size), (len(_NUDGES), size)
        return cls(point, *(jnp.full(shape, jnp.nan, point.dtype) for shape in shapes))

    @property
    def noise(self) -> Array:
        """The rounding error in the gradient. It is measured, because the loss may be a small difference."""
        return jnp.max(jnp.abs(self.nearby - self.gradient[None]), axis=0) / 2

    @property
    def at_corner(self) -> Array:
        """Whether a lone nuisance parameter is at a kink where the slope changes sign, as at a median."""
        below, above = jnp.split(self.nearby[:, 0], 2)
        jump = jnp.min(above) - jnp.max(below)
        slack = jump / 100
        clean = (jnp.ptp(below) + jnp.ptp(above) < slack) & (self.hessian[0, 0] <= 2 * jump)
        return clean & (below[0] <= slack) & (above[0] >= -slack) & (len(self.gradient) == 1)


def profile(joint: Joint, nearby_point: Array, nuisance: Array) -> Profile:
    """Expand the profile. It is NaN where the point cannot be found, or rounding hides its curvature."""
    point = joint.solve(nearby_point, nuisance)
    if joint.divide is not None:
        return _with_solver(joint, point, nuisance)
    size, eps = len(point), epsilon(point)
    unit = jnp.where(point == 0, 1, jnp.abs(point))

    @jax.jit  # Traced once for its four uses.
    def slopes(move: Array, nuisance: Array) -> tuple[Array, Array]:
        value, (by_point, by_nuisance) = jax.value_and_grad(joint.loss, (0, 1))(point + unit * move, nuisance)
        return value, jnp.concatenate([unit * by_point, by_nuisance])

    # Taken apart, so that an overflow in the point's own block stays there.
    still = jnp.zeros_like(point)
    value, gradient = slopes(still, nuisance)
    columns = jax.jacfwd(lambda at: slopes(still, at)[1])(nuisance)
    own = jax.jacfwd(lambda move: slopes(move, nuisance)[1][:size])(still)

    step, (multiples, weights) = eps**0.2 / 4, _STENCIL.astype(point.dtype)
    stencil = jnp.kron(step * multiples[:, None], jnp.eye(size, size + len(nuisance), dtype=point.dtype))
    reach = jnp.concatenate([jnp.ones_like(point), 1 + jnp.abs(nuisance)])
    nudges = jnp.outer(eps * _NUDGES.astype(point.dtype), reach)
    probed = lax.map(
        lambda move: slopes(move[:size], nuisance + move[size:])[1], jnp.concatenate([nudges, stencil])
    )
    # Autodiff forms 1 / point², which leaves the range of floats long before the point does.
    differenced = jnp.tensordot(weights, probed[len(nudges) :, :size].reshape(-1, size, size), 1) / step
    own = jnp.where(jnp.all(jnp.isfinite(own)) & jnp.all(jnp.diag(own) > 0), own, differenced)

    # How the point follows the nuisance. Moving along with it also cancels the error of `solve`.
    follow = jnp.vstack([-factorise(own)[0] @ columns[:size], jnp.eye(len(nuisance), dtype=point.dtype)])
    hessian = columns.T @ follow
    nearby = probed[: len(nudges)] @ follow - nudges[:, size:] @ hessian
    value = jnp.where(smallest_relative_pivot(own) > eps**0.75, value, jnp.nan)
    return Profile(point, value, gradient @ follow, (hessian + hessian.T) / 2, nearby)


def eliminate(joint: Joint, point: Array, nuisance: Array) -> tuple[Array, ...]:
    """Return the loss, its two gradients, the profile's Hessian, and how the point follows the nuisance."""
    assert joint.slope is not None
    assert joint.divide is not None
    (value, by_nuisance), (_, own) = with_jacobian(with_jacobian(partial(joint.loss, point)))(nuisance)
    by_point, cross = with_jacobian(partial(joint.slope, point))(nuisance)
    follow = -joint.divide(point, nuisance, cross)
    hessian = own + cross.T @ follow
    return value, by_point, by_nuisance, (hessian + hessian.T) / 2, follow


def _with_solver(joint: Joint, point: Array, nuisance: Array) -> Profile:
    """Each slope is a pass over all the data here, so one nudge measures the noise, and finds no corner."""
    value, by_point, by_nuisance, hessian, follow = eliminate(joint, point, nuisance)
    nudge = epsilon(point) * float(_NUDGES[0]) * (1 + jnp.abs(nuisance))
    jump = with_jacobian(partial(joint.loss, point))(nuisance + nudge)[1] - by_nuisance - nudge @ hessian
    gradient = by_nuisance + by_point @ follow
    return Profile(point, value, gradient, hessian, jnp.tile(gradient + 3 * jump, (len(_NUDGES), 1)))
