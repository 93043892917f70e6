"""Adaptive sums and integrals of exp(g) over a chart of up to three dimensions, and draws from them.

The chart is cut into boxes, each with a product rule. A box whose error is large is halved along the axis
that causes most of it (van Dooren and de Ridder 1976). If the limit on boxes is reached, as happens along a
slanted ridge, a frame is fitted to the mass found so far, and the search starts again.

Traced arrays cannot grow, so there each step halves one box and overwrites the least important. On the host
each step is costly, so all the lanes share their boxes and halve many at once.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.base.lanes import Lanes, flattened
from expfam_jax._src.integrate.adaptive import (
    for_any_lane,
    grow,
    importance_of,
    largest_share,
    overwrite,
    worst_and_least,
)
from expfam_jax._src.integrate.boxes import Boxes, Describe, assess, nodes_of, observations
from expfam_jax._src.integrate.charts import Chart, Frame, Grid
from expfam_jax._src.special.sums import error_limit
from expfam_jax._src.special.totals import log_total

Rules = Callable[..., Boxes]

_MOST_FRAMES = 4
_MOST_NODES = 2**22
_PROPOSALS = 8
_MOST_ROUNDS = 2**13


class TooManyBoxes(Exception):
    """The host's lanes need more boxes than they can share, and must be taken in smaller groups."""


class Search(NamedTuple):
    """The boxes that cover an integral's mass, and their frame."""

    frame: Frame
    boxes: Boxes
    error: Array
    """The log of the largest relative error."""
    unrecoverable: Array
    """Whether the integral diverges or is lost in rounding, which no other frame would change."""

    @property
    def accurate(self) -> Array:
        return self.error <= math.log(error_limit(self.error))

    @property
    def may_improve(self) -> Array:
        return ~self.accurate & ~self.unrecoverable


def search(chart: Chart, describe: Describe, power: int) -> Search:
    """Find the boxes that hold an integral. Watched factors are raised to `power`."""
    ends = {name: end for name in ("low", "high") if not isinstance(end := getattr(chart.line, name), float)}
    chart = chart._replace(line=chart.line._replace(**xp.stop_gradient(ends)))
    rules = functools.partial(assess, chart, describe, power)
    frames = 1 if isinstance(chart, Grid) else _MOST_FRAMES
    first, blank = len(_first_boxes(chart)[0]), None if xp.on_host else _blank_boxes(chart, describe)

    def attempt(state: tuple) -> tuple:
        """Search in the next frame. `best` is the frame with the least error so far, and that error."""
        last, best, count = state
        frame = last.frame
        if frames > 1:
            frame = only_if((count > 0) & ~last.unrecoverable, lambda: _refit(chart, last, describe), frame)
        # Where arrays can grow, each new frame may use more boxes.
        slots = chart.slots * (_MOST_FRAMES - frames + count + 1 if xp.on_host else 1)
        result = _refine(chart, rules, frame, blank, first + slots)
        return result, choose(result.error < best[1], (frame, result.error), best), count + 1

    def unfinished(state: tuple) -> Array:
        may_improve = state[0].may_improve  # The host's lanes share their boxes, so they stop together.
        return (xp.in_any_lane(may_improve) if xp.on_host else may_improve) & (state[2] < frames)

    frame, error = chart.frame(), xp.asarray(np.inf, chart.line.dtype)
    start = Search._make([frame, blank, error, xp.asarray(False)]), (frame, error), xp.int32(0)
    result, (best_frame, _), _ = xp.while_loop(unfinished, attempt, start)
    return _resized(chart, rules, best_frame, result) if xp.on_host else result


def _refine(chart: Chart, rules: Rules, frame: Frame, blank: Any, capacity: int) -> Search:
    """Halve the boxes that miss the tolerance in one frame, until none does or they fill the `capacity`.

    The host assesses the first boxes at once. A traced loop starts from `blank`, and its first steps assess
    them in pairs, so that `rules` is compiled only once.
    """
    first = _first_boxes(chart)

    def planned(boxes: Boxes, dropped: Array, assessed: Array) -> tuple:
        useful, *choice = _choose_cuts(chart, boxes, capacity)
        going = (assessed < len(first[0])) | (useful & (assessed < 4 * capacity))
        return going, boxes, dropped, assessed, *choice

    def step(state: tuple) -> tuple:
        _, boxes, dropped, assessed, cut, axis, slots = state
        pair = assessed + xp.arange(2, dtype=np.int32)
        waiting = [xp.take(part, pair % len(part)) for part in boxes[:3]], pair
        parts, slots = choose(assessed < len(first[0]), waiting, (_halves(chart, boxes, cut, axis), slots))
        new = rules(frame, _means(boxes), *parts)
        if xp.on_host:
            boxes = grow(boxes, cut, new)
        else:
            boxes, dropped = overwrite(boxes, slots, new, dropped)
        return planned(boxes, dropped, assessed + len(new.axis))

    if xp.on_host:
        boxes = rules(frame, np.full(1, np.nan), *first)
        start = planned(boxes, xp.full_like(boxes.mass[0], -np.inf), xp.int32(len(first[0])))
    else:
        zeros = xp.zeros(2, np.int32)
        start = xp.asarray(True), blank, blank.mass[0], xp.int32(0), zeros[:1], zeros[:1], zeros
    return _concluded(frame, *xp.while_loop(lambda state: state[0], step, start)[1:3])


def _choose_cuts(chart: Chart, boxes: Boxes, capacity: int) -> tuple[Array, Array, Array, Any]:
    """Return whether to halve any box, which boxes, along which axes, and any slots to overwrite."""
    priority, tolerance = _priority(chart, boxes), _tolerance(chart)
    if not xp.on_host:
        useful, slots = worst_and_least(boxes, priority, tolerance)
        return useful, slots[:1], boxes.axis[slots[:1]], slots
    # Each lane votes for an axis of each box whose error is large, or is nearly the lane's worst.
    wanted = priority > xp.maximum(tolerance, xp.minimum(xp.max(priority), 0) - 9)
    votes = flattened([wanted[:, None] & (boxes.axis[:, None] == np.arange(chart.dimension))])[0][0]
    votes = votes.reshape(-1, *boxes.start.shape).sum(axis=0)
    cut = votes.any(axis=1)
    has_room = len(cut) < capacity and len(cut) + cut.sum() <= 1.25 * capacity
    return cut.any() & has_room, cut, np.argmax(votes[cut], axis=1), None


def _resized(chart: Chart, rules: Rules, frame: Frame, result: Search) -> Search:
    """Give a search that failed on the host many more boxes in this frame. Then drop the negligible boxes."""
    if xp.in_any_lane(result.may_improve):
        if isinstance(result.error, Lanes):
            raise TooManyBoxes
        if _relative(result.boxes.noise, result.boxes) < math.log(error_limit(result.error) / 10):
            result = _refine(chart, rules, frame, None, _MOST_NODES // chart.nodes_per_box)
    kept = for_any_lane((importance_of(result.boxes) > math.log(epsilon(result.error)) - 4) & result.accurate)
    kept[0] = kept[0] or not kept.any()
    return result._replace(boxes=Boxes(*(part[kept] for part in result.boxes)))


def _blank_boxes(chart: Chart, describe: Describe) -> Boxes:
    """Return the first boxes, not yet assessed, followed by the chart's empty slots."""
    parts = [xp.pad(part, ((0, chart.slots), (0, 0))) for part in _first_boxes(chart)]
    watched = jax.eval_shape(describe, jax.ShapeDtypeStruct((1, *chart.shape), chart.line.dtype)).watched
    empty = xp.full((len(parts[0]), 1 + len(watched)), -np.inf, chart.line.dtype)
    return Boxes._make([*parts, xp.zeros(len(empty), np.int32), empty, empty, empty])


def _first_boxes(chart: Chart) -> tuple[Array, Array, Array]:
    """Return the starts, the stops and the depths of the first boxes."""
    edges = chart.edges()
    corners = np.array(list(itertools.product(range(len(edges) - 1), repeat=chart.dimension)))
    return edges[corners], edges[corners + 1], xp.zeros(corners.shape, np.int32)


def _halves(chart: Chart, boxes: Boxes, chosen: Array, axis: Array) -> list[Array]:
    """Return the starts, the stops and the depths of the halves of some boxes."""
    start, stop, depth = (part[chosen] for part in boxes[:3])
    cut, middle = axis[:, None] == np.arange(chart.dimension)[None], chart.line.middle(start, stop)
    pairs = [start, xp.where(cut, middle, start)], [xp.where(cut, middle, stop), stop], [depth + cut] * 2
    return list(map(xp.concatenate, pairs))


def _means(boxes: Boxes) -> Array:
    """Return rough logs of the watched factors' means, from the heaviest boxes."""
    mass = xp.max(boxes.mass, axis=0)
    return mass[1:] - mass[0]


def _tolerance(chart: Chart) -> float:
    """Return the log of the relative error that is sought in each box."""
    return (0.75 if chart.dimension < 3 else 0.6) * math.log(np.finfo(chart.line.dtype).eps)


def _priority(chart: Chart, boxes: Boxes) -> Array:
    """Return the log of each box's likely relative error, where halving it would help."""
    # The error estimate is the size of the interpolant's last coefficients. Where those are small, the true
    # error of Lobatto's rule is about their square.
    least = (
        -2 if isinstance(chart, Grid) else min(_tolerance(chart) - math.log(error_limit(boxes.mass) / 200), 0)
    )
    likely = boxes.error + xp.fmin(xp.fmax(boxes.error - boxes.mass, least), 0)
    priority = largest_share(xp.where(boxes.error > boxes.noise + 0.5, likely, -np.inf), boxes)
    return xp.where(_is_stuck(boxes), -np.inf, priority)


def _relative(errors: Array, boxes: Boxes) -> Array:
    """Return the log of the largest relative error of any integral, given rows that add up to the errors."""
    error = log_total(errors, 0)
    return xp.max(xp.where(error == -np.inf, error, error - log_total(boxes.mass, 0)))


def _is_stuck(boxes: Boxes) -> Array:
    """Return whether halving cannot help: there is no mass, or rounding or a singularity dominates."""
    peak, limit = xp.max(boxes.mass[:, 0]), error_limit(boxes.mass)
    noise, error = _relative(boxes.noise, boxes), _relative(boxes.error, boxes)
    irreducible = xp.any(boxes.noise == np.inf) | ((noise > math.log(limit)) & (error <= noise + 2))
    return irreducible | ~xp.isfinite(peak) | (epsilon(peak) * peak > 2 * limit)


def _concluded(frame: Frame, boxes: Boxes, dropped: Array) -> Search:
    """Return the result of a search. `dropped` is the log of the mass in the boxes that were overwritten."""
    error = _relative(xp.concatenate([xp.maximum(boxes.error, boxes.noise), dropped[None]]), boxes)
    stuck, singular = _is_stuck(boxes), xp.any(boxes.noise == np.inf)
    return Search(frame, boxes, xp.where(stuck | xp.isnan(error), np.inf, error), stuck & ~singular)


def _exponent(chart: Chart, frame: Frame, describe: Describe, t: list[Array]) -> Array:
    x, log_jacobian = observations(chart, frame, t)
    exponent = describe(x).exponent + log_jacobian
    return xp.where(exponent < np.inf, exponent, -np.inf)


def _refit(chart: Chart, previous: Search, describe: Describe) -> Frame:
    """Fit a frame to the mass, after tempering the density until enough nodes have weight."""
    points, weights = nodes_of(chart, previous.boxes, 2)
    heights = _exponent(chart, previous.frame, describe, t := list(points.T))
    heights = xp.where(weights > 0, heights, -np.inf)

    def tempered(power: Array) -> Array:
        return weights * xp.exp(power * (heights - xp.max(heights)))

    def is_too_sharp(power: Array) -> Array:
        shares = tempered(power)
        return (xp.sum(shares) < 3**chart.dimension * xp.max(shares)) & (power > 1e-30)

    power = xp.while_loop(is_too_sharp, lambda power: power / 4, xp.ones((), weights.dtype))
    return chart.refit(previous.frame, t, tempered(power))


def draw(chart: Chart, describe: Describe, level: Array) -> Array:
    """Return one draw, by rejection sampling under a constant envelope on each box.

    `level` is a uniform number, which seeds the proposals.
    """
    result = search(chart, describe, 1)
    frame, boxes, size = result.frame, result.boxes, chart.dimension

    def heights(t: list[Array], start: Array, stop: Array) -> Array:
        spacing = sum(
            chart.log_spacing(start[:, k], stop[:, k], coordinate) for k, coordinate in enumerate(t)
        )
        return _exponent(chart, frame, describe, list(map(chart.nearest, t))) + spacing

    points, weights = nodes_of(chart, boxes)
    owners = np.arange(len(weights)) // (len(weights) // len(boxes.start))
    at_nodes = xp.where(
        weights != 0, heights(list(points.T), boxes.start[owners], boxes.stop[owners]), -np.inf
    )
    # Between the nodes of an accurate box, g rises by far less than this margin.
    ceilings = xp.max(at_nodes.reshape(len(boxes.start), -1), axis=1) + 0.7
    running = xp.cumsum(xp.exp(ceilings - xp.max(ceilings)))

    def propose(state: tuple) -> tuple:
        levels = _uniforms(level, state[2], count=size + 2)
        box = xp.vmap(lambda uniform: xp.searchsorted(running, (1 - uniform) * running[-1]))(levels[size])
        start, stop, ceiling = (xp.take(part, xp.minimum(box, len(running) - 1)) for part in parts)
        t = [chart.spread(start[:, k], stop[:, k], levels[k]) for k in range(size)]
        accepted = xp.log1p(-levels[-1]) < heights(t, start, stop) - ceiling
        return xp.take(xp.stack(t, axis=1), xp.argmax(accepted)), xp.any(accepted), state[2] + 1

    def unfinished(state: tuple) -> Array:
        return result.accurate & ~state[1] & (state[2] < _MOST_ROUNDS)

    parts, first = (boxes.start, boxes.stop, ceilings), (boxes.start[0], np.False_, xp.int32(0))
    t, accepted, _ = xp.while_loop(unfinished, propose, first)
    x = observations(chart, frame, [chart.nearest(coordinate[None]) for coordinate in t])[0][0]
    return xp.where(accepted, chart.within(x), np.nan)


@row_function
def _uniforms(level: Array, iteration: Array, *, count: int) -> Array:
    """Return the random numbers for one round of proposals, which are the same on both backends."""
    seed = (level * 2.0**32).astype(np.uint32)
    key = jax.random.wrap_key_data(jax.numpy.stack([seed, iteration.astype(np.uint32)]), impl="threefry2x32")
    return jax.random.uniform(key, (count, _PROPOSALS), np.float32).astype(level.dtype) + 2.0**-24
