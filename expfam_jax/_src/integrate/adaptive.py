"""Adaptive sums and integrals of exp(g) along a line, in log space.

The line is cut into panels. Each iteration halves the panel with the largest error and overwrites the least
important one, so a peak of any width is found and resolved while the arrays keep their size. If the integrand
may have a spike or a jump, each panel is also scanned on a fine, even grid.

On the host arrays may grow, so the search first subdivides every panel that any lane needs subdivided. The
lanes then share their nodes, and the iterations above are seldom needed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.lanes import flattened
from expfam_jax._src.special.sums import error_limit
from expfam_jax._src.special.totals import log_total

_MOST_SPLITS = 400
# A peak counts as unresolved if it could rise this many nats above the nodes beside it.
_HIDDEN = 3.0
# The slopes bound how far a concave function can rise. This factor allows for g not being concave.
_MARGIN = 8


class Line(Protocol):
    """A one-dimensional domain of integration."""

    @property
    def slots(self) -> int:
        """How many panels to keep."""

    @property
    def scans(self) -> bool:
        """Whether each panel's rule is checked against a fine grid."""

    def nodes(self, start: Array, stop: Array, fine: bool = False) -> tuple[Array, Array]:
        """Return the nodes of some panels, or their fine grids, and three sets of weights on them.

        The nodes are (panels, nodes). The first weights give the integral, and the others its error.
        """

    def middle(self, start: Array, stop: Array) -> Array:
        """Return where to cut a panel."""


class Values(NamedTuple):
    """The integrand at some nodes, whose axis comes last."""

    exponent: Array
    """g, which is NaN where it cannot be evaluated."""
    magnitude: Array
    """The size of the terms that g is the sum of."""
    watched: Array
    """(k, nodes): factors m for which ∫ m exp(g) must be accurate as well."""
    fading: Array
    """Whether g may be about to underflow to −inf."""


class Panels(NamedTuple):
    """Intervals of the line.

    `mass`, `error` and `noise` are the logs of the integral, its truncation error and its rounding error.
    Each has a column for exp(g), and one for its product with each watched factor.
    """

    start: Array
    stop: Array
    exponent: Array
    mass: Array
    error: Array
    noise: Array


class Cover(NamedTuple):
    """The panels that cover an integral's mass."""

    panels: Panels
    accurate: Array
    ceiling: Array
    """The log of a generous bound on ∫ exp(g), even if that is not accurate."""


def most_panels(line: Line) -> int:
    """Return how many panels a `Cover` can have."""
    return line.slots * (4 if xp.on_host else 1)


def cover(line: Line, integrand: Callable[[Array], Values], edges: Array, power: int) -> Cover:
    """Refine the panels between `edges`. Watched factors are raised to `power`. Nothing is differentiable."""
    edges = xp.stop_gradient(edges)
    tolerance = 0.7 * math.log(epsilon(edges)) - 2

    def assess_together(start: Array, stop: Array) -> Panels:
        points, rules = line.nodes(start, stop)
        count = points.shape[1]
        if line.scans:
            # The grid is reversed, so that neighbours in the joined array are neighbours on the line.
            grid, weights = (part[..., ::-1] for part in line.nodes(start, stop, fine=True))
            points, gap = xp.concatenate([points, grid], 1), xp.concatenate([rules[0], -weights[0]], 1)
            rules = xp.concatenate([xp.pad(rules, ((0, 0), (0, 0), (0, grid.shape[1]))), gap[None]])
        values = Values(*(part.reshape(part.shape[:-1] + points.shape) for part in integrand(points.ravel())))
        panels = xp.stop_gradient(_assess(start, stop, points, rules, values, power))
        return panels._replace(exponent=panels.exponent[:, :count])

    def assess(start: Array, stop: Array) -> Panels:
        if xp.on_host or not line.scans:
            return assess_together(start, stop)
        panels = xp.map(lambda ends: assess_together(*ends), (start[:, None], stop[:, None]))
        return Panels(*(part[:, 0] for part in panels))

    def plan(panels: Panels, splits: Array) -> tuple[Array, Array, Array]:
        """Return whether to continue, the slots for the halves of a panel, and the halves' edges."""
        useful, slots = worst_and_least(panels, _priority(panels), tolerance)
        start, stop = xp.take(panels.start, slots[0]), xp.take(panels.stop, slots[0])
        cuts = xp.stack([start, line.middle(start, stop), stop])
        divisible = xp.all(cuts[1:] > cuts[:-1]) & _has_digits(panels)
        return useful & divisible & (splits < _MOST_SPLITS), slots, cuts

    def split(state: tuple) -> tuple:
        panels, dropped, splits, (_, slots, cuts) = state
        panels, dropped = overwrite(panels, slots, assess(cuts[:-1], cuts[1:]), dropped)
        return panels, dropped, splits + 1, plan(panels, splits + 1)

    panels, unfinished = assess(edges[:-1], edges[1:]), True
    dropped = xp.full_like(panels.mass[0], -np.inf)
    if xp.on_host:
        panels, unfinished = _cut_together(line, assess, panels, tolerance)
    if unfinished:
        panels = with_empty_panels(panels, edges[0], most_panels(line))
        state = panels, dropped, xp.int32(0), plan(panels, xp.int32(0))
        panels, dropped, _, _ = xp.while_loop(lambda state: state[3][0], split, state)

    mass = log_total(panels.mass, 0)
    error = log_total(xp.concatenate([xp.maximum(panels.error, panels.noise), dropped[None]]), 0)
    # The logs are subtracted first, since a huge one would absorb the limit.
    small = (error - mass <= math.log(error_limit(edges))) | (error == -np.inf)
    return Cover(panels, xp.all(small) & xp.isfinite(mass[0]), xp.maximum(mass[0], error[0]))


def _cut_together(
    line: Line, assess: Callable[[Array, Array], Panels], panels: Panels, tolerance: float
) -> tuple[Panels, bool]:
    """Quarter the panels that any lane needs cut, until none does. Also return whether space ran out."""
    while True:
        start, middle, stop = panels.start, line.middle(panels.start, panels.stop), panels.stop
        priority, divisible = _priority(panels), (start < middle) & (middle < stop)
        # A lane whose worst panel cannot be halved has nothing to gain.
        improvable = xp.take(divisible, xp.argmax(priority)) & _has_digits(panels)
        to_cut = for_any_lane((priority > tolerance) & divisible & improvable)
        if not to_cut.any() or len(to_cut) + 3 * to_cut.sum() > most_panels(line):
            return panels, bool(to_cut.any())
        start, middle, stop = start[to_cut], middle[to_cut], stop[to_cut]
        cuts = start, line.middle(start, middle), middle, line.middle(middle, stop), stop
        panels = grow(panels, to_cut, assess(xp.concatenate(cuts[:-1]), xp.concatenate(cuts[1:])))


def worst_and_least(panels: Any, priority: Array, tolerance: float) -> tuple[Array, Array]:
    """Return whether to halve the worst panel or box at the cost of the least important, and their slots."""
    importance = importance_of(panels)
    useful = xp.max(priority) > xp.maximum(tolerance, xp.min(importance) + 2)
    return useful, xp.stack([xp.argmax(priority), xp.argmin(importance)]).astype(np.int32)


def overwrite(panels: Any, slots: Array, halves: Any, dropped: Array) -> tuple[Any, Array]:
    """Store two halves in these slots. What the second slot held is added to `dropped`, which is a log."""

    def place(kept: Array, new: Array) -> Array:
        slot = xp.arange(len(kept), dtype=np.int32).reshape(-1, *[1] * (kept.ndim - 1))
        return xp.where(slot == slots[0], new[:1], xp.where(slot == slots[1], new[1:], kept))

    dropped = xp.logaddexp(dropped, xp.take(xp.maximum(panels.mass, panels.error), slots[1]))
    return jax.tree.map(place, panels, halves), dropped


def grow(panels: Any, cut: np.ndarray, pieces: Any) -> Any:
    """On the host, remove the panels or boxes that `cut` marks, and append their pieces."""
    return jax.tree.map(lambda old, new: xp.concatenate([old[~cut], new]), panels, pieces)


def may_hold(flags: Array) -> bool:
    """Return False only if no flag is set and that is known, so that the host can skip a rare case."""
    return not xp.on_host or xp.in_any_lane(xp.any(flags))


def for_any_lane(flags: Any) -> np.ndarray:
    """Return which entries of a boolean vector are true in at least one of the host's lanes."""
    return flattened([flags])[0][0].reshape(-1, len(flags)).any(axis=0)


def without_negligible_panels(panels: Panels) -> Panels:
    """On the host, drop the panels whose mass underflows in every lane."""
    if not xp.on_host:
        return panels
    heights = xp.max(panels.exponent, axis=1)
    kept = for_any_lane(~(heights < xp.max(heights) + math.log(np.finfo(float).tiny)))
    return Panels(*(part[kept] for part in panels))


def with_empty_panels(panels: Panels, edge: Array, count: int) -> Panels:
    """Append panels that start and stop at `edge`, to make `count` in all."""

    def fill(part: Array, value: Any) -> Array:
        shape = count - len(part), *part.shape[1:]
        return xp.concatenate([part, xp.broadcast_to(xp.asarray(value, part.dtype), shape)])

    return Panels(*map(fill, panels, [edge, edge, *[-np.inf] * 4]))


def _has_digits(panels: Panels) -> Array:
    """Return whether g is small enough that its rounding error alone does not exceed the error limit."""
    return epsilon(panels.start) * xp.max(panels.mass[:, 0]) < 2 * error_limit(panels.start)


def _priority(panels: Panels) -> Array:
    """Return the log of each panel's largest relative error, ignoring errors that are only rounding."""
    return largest_share(xp.where(panels.error > panels.noise + 0.5, panels.error, -np.inf), panels)


def importance_of(panels: Any) -> Array:
    """Return the log of the relative error that dropping each panel, or each box, would cause."""
    return largest_share(xp.maximum(panels.mass, panels.error), panels)


def largest_share(logs: Array, panels: Any) -> Array:
    """Return each panel's largest entry of `logs`, relative to the heaviest panel of the same integral."""
    return xp.max(xp.where(logs == -np.inf, logs, logs - xp.max(panels.mass, axis=0)[None]), axis=1)


def weighted_sums(terms: Array, weights: Array) -> Array:
    """Return the weighted sums of the terms over their last axis. XLA is slower at a small `matmul`."""
    return np.vecdot(terms, weights) if xp.on_host else xp.sum(terms * weights[None], axis=-1)


def _assess(start: Array, stop: Array, points: Array, rules: Array, values: Values, power: int) -> Panels:
    """Apply the rules to some panels. The first gives the mass, and the others add up to the error."""
    unknown, vanished = xp.isnan(values.exponent), values.exponent == -np.inf
    exponent = xp.where(unknown | (stop <= start)[:, None], -np.inf, values.exponent)
    peak = xp.max(exponent, axis=1)
    density = xp.exp(exponent - xp.where(peak > -np.inf, peak, 0)[:, None])[None]
    watched = xp.where(density > 0, values.watched, 0)
    size = xp.max(xp.abs(watched), axis=2)
    products = xp.concatenate(
        [density, density * (watched / xp.where(size > 0, size, 1)[..., None]) ** power]
    )
    scale, sizes = xp.concatenate([peak[None], peak[None] + power * xp.log(size)]), xp.abs(products)

    # The mass beyond the last computable node is estimated from that node. This detects a divergent integral.
    last = beside(unknown) | (beside(vanished) & values.fading)
    error = sum(xp.abs(weighted_sums(products, rule)) for rule in rules[1:])
    error = xp.log(error + weighted_sums(sizes, xp.where(last, 1 + xp.abs(points), 0))) + scale
    hidden = hidden_peaks(points, exponent, values.magnitude)
    highest = xp.max(hidden, axis=1)
    unresolved = xp.any(rules[1] != 0, axis=1) & (highest > -np.inf)
    if may_hold(unresolved):
        # A peak of negligible mass can still hold much of a moment.
        factors = xp.where((hidden == highest[:, None])[None], xp.abs(values.watched[..., 1:-1]), 0)
        bound = (highest + xp.log(stop - start))[None]
        bound = xp.concatenate([bound, bound + power * xp.log(xp.max(factors, axis=2))])
        error = xp.maximum(error, xp.where(unresolved[None], bound, -np.inf))
    rounding = xp.where(density[0] > 0, xp.abs(rules[0]) * epsilon(points) * values.magnitude, 0)
    mass, noise = (xp.log(xp.abs(weighted_sums(sizes, rule))) + scale for rule in (rules[0], rounding))
    return Panels(start, stop, exponent, mass.T, error.T, noise.T)


def beside(marked: Array) -> Array:
    """Return which nodes have a marked neighbour."""
    return xp.concatenate([marked[..., 1:2], marked[..., 2:] | marked[..., :-2], marked[..., -2:-1]], axis=-1)


def hidden_peaks(points: Array, exponent: Array, magnitude: Array) -> Array:
    """Return how high g could rise beside each inner node, or −inf if that is not far above the node.

    A distant peak may leave no local maximum of g among the nodes. It does leave one in g divided by the
    magnitude of its terms, since those must cancel at the peak.
    """
    gaps = xp.abs(points[..., 1:] - points[..., :-1])
    before, after, inner = gaps[..., :-1], gaps[..., 1:], exponent[..., 1:-1]
    distinct = (before > 0) & (after > 0)

    def concave_rise(heights: Array) -> Array:
        slopes = (heights[..., 1:] - heights[..., :-1]) / gaps
        is_maximum = distinct & (slopes[..., :-1] >= 0) & (slopes[..., 1:] <= 0)
        rise = xp.maximum(slopes[..., :-1] * after, slopes[..., 1:] * -before)
        return xp.where(is_maximum & (rise < np.inf), rise, 0)

    cancelling = xp.where(inner < 0, magnitude[..., 1:-1], 0) * concave_rise(exponent / magnitude)
    rise = xp.fmax(concave_rise(exponent), cancelling)
    return xp.where((rise > _HIDDEN) & (rise < np.inf), inner + _MARGIN * rise, -np.inf)
