"""Test whether a step leads to infinity with no row's loss ever rising, so that there is no optimum."""

from typing import TYPE_CHECKING

from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.core import horizon
from expfam_jax._src.regression.response import Response

if TYPE_CHECKING:
    from expfam_jax._src.regression.objective import Objective


def resistance(objective: "Objective", step: Array) -> Array:
    """Return how far `step` is from a ray along which no row's loss, and no penalty, ever rises."""
    if objective.firth:
        return xp.ones((), step.dtype)
    likelihood, penalty = objective.likelihood, objective.penalty
    worst = xp.divide(*objective.across(_worst_and_longest, step, largest=True))
    if likelihood.response.size > 1 and likelihood.response.geometry.bounded:
        # A small variance looks like none here, so only rounding is forgiven.
        worst = worst / (16 * epsilon(step) ** 0.5)
    return xp.maximum(worst, penalty.resistance(step)) if penalty.ridges else worst


def _worst_and_longest(objective: "Objective", step: Array) -> tuple[Array, Array]:
    """Return the most that any row resists, which is in proportion to the step, and the longest move."""
    likelihood, moves = objective.likelihood, objective.design.matvec(step)
    longest = xp.max(xp.where((likelihood.weights() > 0)[:, None], xp.abs(moves), 0))

    def of_row(response: Response, _: Array, statistic: Array, move: Array) -> Array:
        if response.link is None:
            return horizon.resistance(response.derivatives, likelihood.anchor, statistic, move)
        return _through_link(response, likelihood.anchor, statistic, move)

    worst = xp.max(likelihood.each(of_row, moves, moves / longest))
    return xp.where(longest == 0, 0, worst * longest), longest


def _through_link(response: Response, anchor: Array, statistic: Array, move: Array) -> Array:
    """A row's loss falls for as long as its mean nears its statistic. Shared parameters always resist."""
    width, size = response.width, xp.abs(move)
    here, slope = response.link_mean_derivatives(anchor, 1)
    heading = slope @ xp.sign(move[:width])
    far, statistic = response.link_mean(xp.sign(move) * 1e18), statistic[:width]
    overshoot = (far - statistic) * xp.sign(heading)
    # Beyond a pole, the mean comes back from the other side.
    free = (overshoot <= epsilon(move) * xp.abs(here)) & ((far - here) * heading >= 0)
    return xp.max(xp.where(xp.pad(free, (0, len(move) - width)), 0, size))
