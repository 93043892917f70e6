"""Estimate nuisance parameters, in which a loss may be neither convex nor defined everywhere.

The outer optimiser runs on the profile loss. It is not known which parameters must be positive, so each moves
on a log scale. One changes sign only after the loss has been seen to flatten towards 0, which shows that it
has no pole there.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, map_in_turn, only_if
from expfam_jax._src.solve.implicit import implicit_root
from expfam_jax._src.solve.outer import Chart, Trial, optimise
from expfam_jax._src.solve.profile import Joint, eliminate, profile
from expfam_jax._src.solve.status import Status, as_status, is_converged
from expfam_jax._src.special.matrices import factorise

_MOST_ATTEMPTS = 4
_NOISE_PROBES = 4
# How many trial points in a row may be rejected. The larger number lets short steps approach a kink.
_PATIENCE, _PATIENCE_IF_CHEAP = 6, 40
# Up to this many nuisance parameters are each scanned, at these log distances from the best value so far.
_MOST_SCANNED = 3
_GRID = np.array([-10, -7, -4.4, -2.2, -1.1, 0, 1.1, 2.2, 4.4, 7, 10, 14, 18])
# Distances in a `Chart`: the least that counts as having left the start, and how far `_conclude` looks.
_TRAVELLED = 0.5
_PROBE_DISTANCE = 3.0
# Rounding may move an estimate by this fraction of itself, or of its standard error from one observation.
_RESOLUTION = 5e-3

Solve = Callable[[Array, Array], Array]
"""(a nearby point or NaN, nuisance) → the point of least loss, or NaN if none is found."""


class NuisanceFit(NamedTuple):
    """Where the search ended, and why."""

    point: Array
    nuisance: Array
    status: Array
    steps: Array
    fixed: Array
    """Which nuisance parameters are at a limit, a kink or a plateau, and so have no useful curvature."""
    smooth: Array
    """Whether the optimum is differentiable, which it is not at a kink or on a plateau."""
    spread: Array
    """The square root of the diagonal of the profile's inverse Hessian, one step before the end."""


class _Attempt(NamedTuple):
    """The result of one descent."""

    chart: Chart
    place: Array
    profile: Trial
    status: Array
    steps: Array
    scanned: Array
    """Whether it began at a local minimum of the grid scan."""


def search(
    joint: Joint, solve: Solve, point: Array, start: Array, valid: Array, scan: Array | bool = True
) -> NuisanceFit:
    """Minimise over a point, which may begin as NaN, and the nuisance parameters, which begin at `start`.

    If `scan` is true, a grid is then searched for a better local minimum. Nothing here is differentiable:
    stop the inputs' gradients, and pass the result to `differentiable`.
    """

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, chart, nearby, scanned, _, best = state
        new = _attempt(joint, solve, chart, nearby, scanned)
        no_worse = new.profile.value <= best.profile.value + epsilon(start) ** 0.25
        better = ~xp.isfinite(best.profile.value) | (no_worse & (new.steps > 0))
        lower = new.profile.value < best.profile.value + xp.where(is_converged(best.status), 0, _slack(best))
        better = xp.where(scanned, is_converged(new.status) & lower, better)
        best = choose(better, new, best)._replace(steps=best.steps + new.steps)
        chart, again = _next_chart(new)
        again = again & better & ~scanned
        try_scan = ~(again & (count + 1 < _MOST_ATTEMPTS)) & ~scanned & xp.isfinite(best.profile.value)
        restart = (chart.origin, best.profile.point, xp.array(False))
        if len(start) <= _MOST_SCANNED:
            restart = only_if(try_scan & scan, lambda: _other_minimum(joint, solve, start, best), restart)
        origin, nearby, elsewhere = restart
        chart = choose(elsewhere, Chart(origin, origin != 0), chart)
        return count + 1, chart, nearby, elsewhere, (again & ~try_scan) | elsewhere, best

    chart, place, zero, no = Chart(start, start != 0), xp.zeros_like(start), xp.int32(0), xp.array(False)
    initial = _Attempt(chart, place, Trial.unknown(place, point), as_status(Status.INVALID_DATA), zero, no)
    state = xp.while_loop(
        lambda s: s[4] & (s[0] <= _MOST_ATTEMPTS), attempt, (zero, chart, point, no, valid, initial)
    )
    return _conclude(joint, solve, state[-1])


def _attempt(joint: Joint, solve: Solve, chart: Chart, point: Array, scanned: Array) -> _Attempt:
    """Descend from the origin of a chart, and judge whether that found a minimum."""
    solution, end = optimise(
        lambda place, nearby: profile(joint, chart, place, solve(nearby, chart.parameters(place))),
        Trial.unknown(xp.zeros_like(chart.origin), point),
        patience=_PATIENCE_IF_CHEAP if joint.is_cheap else _PATIENCE,
    )
    _, gradient, hessian = end.free_expansion()
    inverse, pivots = factorise(hessian)
    noise = xp.where(end.fixed | xp.isnan(end.noise), 0, end.noise)
    displacement = xp.abs(inverse) @ noise
    resolved = (displacement @ noise <= _RESOLUTION**2) | xp.all(displacement <= _RESOLUTION)
    stationary = is_converged(solution.status) | xp.all(xp.abs(gradient) <= 4 * noise)
    minimum = stationary & resolved & xp.all(pivots > epsilon(point) ** 0.75 * xp.abs(xp.diag(hessian)))
    status = xp.where(is_converged(solution.status), as_status(Status.STALLED), solution.status)
    status = xp.where(minimum, as_status(Status.CONVERGED), status)
    return _Attempt(chart, solution.point, end, status, solution.steps, scanned)


def _slack(best: _Attempt) -> Array:
    """Return the least difference in the loss that counts as real."""
    return epsilon(best.place) ** 0.5 * (1 + xp.abs(best.profile.value))


def _other_minimum(joint: Joint, solve: Solve, start: Array, best: _Attempt) -> tuple[Array, Array, Array]:
    """Scan the profile over many orders of magnitude of each parameter, with the others at their estimates.

    Return the nuisance parameters and the point at the lowest local minimum other than that of `best`, and
    whether there is one. For example, two groups of counts can each favour a different shape.
    """
    reached, count, offsets = best.chart.parameters(best.place), len(start), _GRID.astype(start.dtype)
    usual = (xp.abs(start) > 1e-3) & (xp.abs(start) < 1e3)
    unit, top = xp.where(usual, start, xp.where(start < 0, -1, 1)), -math.log(epsilon(start)) / 2
    here = xp.log(xp.maximum(reached / unit, epsilon(start)))
    # If the estimate is at a limit, the grid is centred a little above the start instead.
    inside = is_converged(best.status) & (here > -5) & (here < top / 2)
    logs = xp.where(inside, here, 2)[:, None] + offsets[None]
    grid, wanted = unit[:, None] * xp.exp(logs), (logs > -5) & (logs < top + 2)
    is_scanned = np.eye(count, dtype=bool)[:, None]
    places = xp.where(is_scanned, grid[:, :, None], reached[None, None]).reshape(-1, count)
    infinity = xp.full((), xp.inf, start.dtype)

    def visit(nearby: Array, item: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        def solved() -> tuple[Array, Array]:
            point = nearby if joint.precompute_losses else solve(nearby, item[0])
            value = only_if(xp.all(xp.isfinite(point)), lambda: joint.loss(point, item[0]), infinity)
            return choose(xp.isfinite(value), (point, value), (nearby, infinity))

        outcome = only_if(item[1], solved, (nearby, infinity))
        return outcome[0], outcome

    known = inside[:, None] & (offsets[None] == 0)
    visited = (wanted & ~known).ravel()
    if joint.precompute_losses:
        joint.precompute_losses(best.profile.point, places[visited])
    points, values = xp.scan(visit, best.profile.point, (places, visited))[1]
    values = xp.where(known, best.profile.value, values.reshape(count, -1))
    sides = xp.pad(values, ((0, 0), (1, 1)), constant_values=xp.inf)
    is_minimum = (values < sides[:, :-2]) & (values <= sides[:, 2:]) & ~known
    # If the estimate is off the grid's centre, the nearest grid points belong to its own basin.
    gap = xp.where(wanted, xp.abs(logs - here[:, None]), xp.inf)
    same_basin = (gap == xp.min(gap, axis=1, keepdims=True)) | (gap < 2)
    gain = best.profile.value - values
    other = (gain > _slack(best)) | (~same_basin & (gain < -_slack(best))) | ~is_converged(best.status)
    values = xp.where(is_minimum & other, values, xp.inf).ravel()
    lowest = xp.argmin(values)
    return xp.take(places, lowest), xp.take(points, lowest), xp.isfinite(xp.min(values))


def _next_chart(last: _Attempt) -> tuple[Chart, Array]:
    """Return where to search next, and whether there is a reason to."""
    (origin, signed), flat = last.chart, last.profile.flat
    reached = last.chart.parameters(last.place)
    # On a log scale every loss looks flat near 0, so try the other sign.
    crosses = signed & flat & ((last.place < -_TRAVELLED) | (xp.abs(reached) <= 1))
    # A start far out, such as the result of a fit that ended at a limit, shows no slope.
    returns = flat & ~crosses & (xp.abs(last.place) <= _TRAVELLED) & (xp.abs(reached) > 2)
    # A smaller value helps where a power of the data overflows or loses its digits.
    noisy = ~is_converged(last.status) & ~(xp.max(last.profile.noise) <= _RESOLUTION)

    origin = xp.where(noisy, xp.where(origin == 0, 1, origin) / 8, reached)
    origin = xp.where(crosses, -xp.sign(reached) / 64, xp.where(returns, xp.sign(reached), origin))
    return Chart(origin, signed & ~crosses), xp.any(crosses | returns) | noisy


def _conclude(joint: Joint, solve: Solve, best: _Attempt) -> NuisanceFit:
    """Decide the status.

    A flat parameter is on a plateau if the loss rises on both sides of it, and otherwise it is at a limit.
    """
    at, flat, fixed = best.chart.parameters, best.profile.flat, best.profile.fixed
    outward = xp.diag(xp.where(flat, xp.where(best.place < 0, -_PROBE_DISTANCE, _PROBE_DISTANCE), 0))
    moves = xp.vstack([xp.zeros_like(best.place), outward, -outward]).astype(best.place.dtype)
    # Far out the loss may be mostly rounding error, which a few nearby evaluations reveal.
    shifts = epsilon(moves) ** 0.5 * xp.arange(_NOISE_PROBES, dtype=moves.dtype)
    unknown = xp.full_like(shifts, xp.nan)

    def first_or_all(function: Callable[[Array], Any], items: Array, otherwise: Any) -> Any:
        """Map over the items, but skip those after the first unless some parameter is flat."""
        needed = (xp.arange(len(items)) == 0) | xp.any(flat)
        return map_in_turn(lambda item, k: only_if(k, lambda: function(item), otherwise), items, needed)

    def visit(place: Array) -> tuple[Array, Array]:
        point = solve(best.profile.point, at(place))
        return point, first_or_all(lambda shift: joint.loss(point, at(place + shift)), shifts, unknown[0])

    points, values = first_or_all(visit, best.place[None] + moves, (best.profile.point, unknown))
    values = values.T
    least, values = xp.min(values, axis=0) - 3 * xp.ptp(values, axis=0), values[0]
    rises = (least[1:] - values[0]).reshape(2, -1) > epsilon(values) ** 0.25
    plateau = flat & rises[0] & rises[1]
    limit = flat & ~plateau
    # A parameter that never left its start, and is no worse elsewhere, is not determined by the data.
    undetermined = xp.any(limit & (xp.abs(best.place) <= _TRAVELLED) & ~best.scanned) | ~xp.isfinite(
        values[0]
    )
    status = xp.where(xp.any(limit), as_status(Status.BOUNDARY), best.status)
    status = xp.where(undetermined, as_status(Status.STALLED), status)
    status = xp.where(is_converged(best.status), status, best.status)

    spread = xp.sqrt(xp.diag(factorise(best.profile.free_expansion().hessian)[0]))
    spread = xp.abs(spread * best.chart.slope(best.place))
    return NuisanceFit(points[0], at(best.place), status, best.steps, fixed, ~xp.any(fixed & ~limit), spread)


def differentiable(joint: Joint, estimate: NuisanceFit, free: Array) -> tuple[Array, Array]:
    """Return the point and the nuisance parameters, with their derivatives in the loss's inputs.

    Only the `free` entries of the point have derivatives.
    """
    point, nuisance, moving = estimate.point, estimate.nuisance, ~estimate.fixed
    if xp.on_host:
        return point, nuisance
    size, units = len(point), joint.units(point)
    eliminated = eliminate(xp.stop_gradient(joint), point, nuisance)
    both = implicit_root(
        jax.grad(lambda both: joint.loss(units * both[:size], both[size:])),
        lambda target: eliminated.solve(moving, target[:, None])[:, 0],
        xp.concatenate([point / units, nuisance]),
        xp.concatenate([free, moving]) & is_converged(estimate.status),
    )
    return units * both[:size], both[size:]
