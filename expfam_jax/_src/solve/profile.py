"""The profile of a loss: its minimum over the parameters in which it is convex, as a function of the others.

Those others are the nuisance parameters. `solve/nuisance.py` minimises the profile.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_in_turn, only_if
from expfam_jax._src.solve.outer import Chart, Trial
from expfam_jax._src.special.matrices import identity_outside, inverse_and_logdet

# Perturbations that measure rounding error, in units of eps. They are irregular, so their errors differ.
_NUDGES = np.array([-61.0, -29, -13, 11, 37, 53])


class Derivatives(NamedTuple):
    """A loss, and the blocks of its gradient and Hessian in a point and the nuisance parameters."""

    value: Array
    by_point: Array
    by_nuisance: Array
    nuisance_hessian: Array
    cross: Array
    """The mixed second derivatives, of shape (the point's entries, nuisance parameters)."""
    point_hessian: Any = None


class Joint(abc.ABC):
    """A mean loss, which is convex in a point but perhaps not in the nuisance parameters."""

    is_cheap = False
    """Whether the search can afford the many evaluations that it takes to find a kink."""
    precompute_losses: Any = None
    """(point, several nuisance values) → None. It precomputes `loss` at each, so a scan skips its fits."""

    @abc.abstractmethod
    def loss(self, point: Array, nuisance: Array, /) -> Array: ...

    @abc.abstractmethod
    def derivatives(self, point: Array, nuisance: Array, /) -> Derivatives:
        """Differentiate `loss`, with the point measured in `units`."""

    @abc.abstractmethod
    def divider(self, point: Array, nuisance: Array, here: Derivatives, /) -> Callable[[Array], Array]:
        """Return columns → H⁻¹ · columns, for the Hessian H in the point, which is measured in `units`."""

    def units(self, point: Array) -> Array:
        """Return the unit of each entry of the point."""
        return xp.ones_like(point)


class Elimination(NamedTuple):
    """The Hessian of a `Joint` loss, with the point eliminated by a Schur complement."""

    derivatives: Derivatives
    hessian: Array
    """The profile's Hessian."""
    tangent: Array
    """The derivative in the nuisance parameters of the best point, followed by those parameters."""
    divide: Callable[[Array], Array]

    def inverse(self, free: Array) -> Array:
        """Return the inverse of the profile's Hessian in the `free` parameters, and 1 for the others."""
        return inverse_and_logdet(identity_outside(free, self.hessian))[0]

    def solve(self, free: Array, columns: Array) -> Array:
        """Multiply by the inverse of the whole Hessian, in the point and the `free` nuisance parameters."""
        tangent = xp.where(free[None], self.tangent, 0)
        direct = xp.pad(self.divide(columns[: -len(free)]), ((0, len(free)), (0, 0)))
        return direct + tangent @ (self.inverse(free) @ (tangent.T @ columns))


def eliminate(joint: Joint, point: Array, nuisance: Array) -> Elimination:
    """Expand the loss at the best point for these nuisance parameters, and eliminate the point."""
    here = joint.derivatives(point, nuisance)
    divide = joint.divider(point, nuisance, here)
    sensitivity = -divide(here.cross)
    hessian = here.nuisance_hessian + here.cross.T @ sensitivity
    tangent = xp.vstack([sensitivity, xp.eye(len(nuisance), dtype=point.dtype)])
    return Elimination(here, (hessian + hessian.T) / 2, tangent, divide)


def profile(joint: Joint, chart: Chart, place: Array, point: Array) -> Trial:
    """Expand the profile at a place of a chart, given the best `point` there."""
    nuisance, slope, eps = chart.parameters(place), chart.slope(place), epsilon(place)
    here, hessian, tangent, _ = eliminate(joint, point, nuisance)

    def total(derivatives: Derivatives) -> Array:
        """Return the profile's gradient. The term for the point cancels the error of the inner fit."""
        return xp.concatenate([derivatives.by_point, derivatives.by_nuisance]) @ tangent

    def error(nearby: Array, move: Array) -> Array:
        """Return the change in the gradient that the Hessian does not explain, which shows the rounding."""
        return slope * (total(joint.derivatives(nearby, nuisance + move)) - move @ hessian - total(here))

    gradient, second = slope * total(here), xp.where(chart.signed, slope, xp.sinh(place))
    charted = slope[:, None] * hessian * slope[None] + xp.diag(second * total(here))
    if joint.is_cheap:
        nudges = eps * _NUDGES.astype(point.dtype)
        errors = map_in_turn(
            error, xp.outer(1 + nudges, point), xp.outer(nudges, slope * (1 + xp.abs(place)))
        )
        noise, at_kink = xp.max(xp.abs(errors), axis=0) / 2, _is_kink(gradient, charted, errors)
    else:
        # A nudge of a few eps would move the terms of a log-gamma by whole ulps, and show no noise. Nor is
        # the noise worth a pass over the data while every slope is large.
        noise = only_if(
            xp.min(xp.abs(gradient)) <= eps**0.2,
            lambda: 1.5 * xp.abs(error(point, -(eps**0.375) * slope)),
            xp.full_like(place, xp.nan),
        )
        at_kink = xp.array(False)
    return Trial(place, point, here.value, gradient, charted, noise, at_kink)


def _is_kink(gradient: Array, hessian: Array, errors: Array) -> Array:
    """Return whether the slope in a single parameter jumps across 0 between the `_NUDGES`."""
    below, above = xp.split(gradient[0] + errors[:, 0], 2)
    jump = xp.min(above) - xp.max(below)
    slack = jump / 100
    clean = (xp.ptp(below) + xp.ptp(above) < slack) & (hessian[0, 0] <= 2 * jump)
    return clean & (below[0] <= slack) & (above[0] >= -slack) & (len(gradient) == 1)
