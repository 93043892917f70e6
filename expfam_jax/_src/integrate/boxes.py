"""Product rules on the boxes of a chart, which give each box's mass, its error, and the axis to halve."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.integrate.adaptive import Values, beside, hidden_peaks, may_hold
from expfam_jax._src.integrate.charts import Chart, Frame, Grid
from expfam_jax._src.special.sums import error_limit
from expfam_jax._src.special.totals import log_total

Describe = Callable[[Array], Values]
"""Observations, along the first axis → the integrand there."""

_NODES_AT_A_TIME = 2**15
# After this many halvings, more would not move the last computable node further out.
_DEEP = 4
# Unless g varies by more than this in a box, no peak can hide between its nodes.
_LEAST_VARIATION = 30.0


class Boxes(NamedTuple):
    """Parts of a chart. `mass`, `error` and `noise` are logs, for exp(g) and each watched product."""

    start: Array
    stop: Array
    depth: Array
    """How often the box was halved along each axis."""
    axis: Array
    """The axis that causes most of the error."""
    mass: Array
    error: Array
    noise: Array
    """The error that halving would not lessen."""


def _along(values: Array, axis: int, size: int) -> Array:
    """Reshape (boxes, nodes) so that the nodes lie along one of `size` axes."""
    return values.reshape(len(values), *(-1 if k == axis else 1 for k in range(size)))


def _product(factors: list[Array]) -> Array:
    """Return each box's weights for a product of rules, flattened."""
    parts = (_along(factor, k, len(factors)) for k, factor in enumerate(factors))
    return functools.reduce(operator.mul, parts).reshape(len(factors[0]), -1)


def _axes(chart: Chart, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return the nodes of some boxes as (axes, boxes, nodes), and three sets of weights of that shape."""
    points, rules = chart.nodes(start.T.ravel(), stop.T.ravel())
    return points.reshape(*start.T.shape, -1), rules.reshape(3, *start.T.shape, -1)


def nodes_of(chart: Chart, boxes: Boxes, step: int = 1) -> tuple[Array, Array]:
    """Return the t of the boxes' nodes, as (nodes, axes), and their weights. `step` thins out each axis."""
    (points, rules), used, size = _axes(chart, *boxes[:2]), chart.weighted_nodes, chart.dimension
    points, weights = (
        xp.concatenate([a[..., span] for span in used], 2)[..., ::step] for a in (points, rules[0])
    )
    shape = len(boxes.start), *[points.shape[2]] * size
    t = [xp.broadcast_to(_along(coordinate, k, size), shape).ravel() for k, coordinate in enumerate(points)]
    return xp.stack(t).T, _product(list(weights)).ravel()


def observations(chart: Chart, frame: Frame, t: list[Array]) -> tuple[Array, Array]:
    """Return the x at every point that t broadcasts to, along one axis, and the logs of the Jacobians."""
    shape = np.broadcast_shapes(*(part.shape for part in t))
    entries, log_jacobian = chart.place(frame, t)
    *entries, log_jacobian = (xp.broadcast_to(part, shape).ravel() for part in (*entries, log_jacobian))
    return xp.stack(entries, axis=1).reshape(-1, *chart.shape), log_jacobian


def assess(chart: Chart, describe: Describe, power: int, frame: Frame, means: Array, *boxes: Array) -> Boxes:
    """Apply the rules to some boxes, given their starts, stops and depths.

    Watched factors are raised to `power`, and `means` holds the logs of their means so far.
    """
    count = max(1, _NODES_AT_A_TIME // chart.nodes_per_box) if xp.on_host else len(boxes[0])
    blocks = ([part[k : k + count] for part in boxes] for k in range(0, len(boxes[0]), count))
    results = (_apply_rules(chart, describe, power, frame, means, *block) for block in blocks)
    return Boxes(*boxes, *map(xp.concatenate, zip(*results, strict=True)))


def _apply_rules(
    chart: Chart, describe: Describe, power: int, frame: Frame, means: Array, *boxes: Array
) -> tuple[Array, ...]:
    """Return the last four fields of `Boxes`."""
    start, stop, depth = boxes
    (count, size), (points, rules) = start.shape, _axes(chart, start, stop)
    x, log_jacobian = observations(
        chart, frame, [_along(coordinate, k, size) for k, coordinate in enumerate(points)]
    )
    values = Values(*(part.reshape(*part.shape[:-1], count, len(x) // count) for part in describe(x)))
    log_jacobian, filled = log_jacobian.reshape(count, -1), xp.all(stop > start, axis=1)
    exponent, finite = values.exponent + log_jacobian, xp.isfinite(values.watched)
    unknown, infinite = ~(exponent < np.inf), ~xp.all(finite, axis=(0, 2))
    exponent = xp.where(unknown | ~filled[:, None], -np.inf, exponent)
    peak = xp.max(exponent, axis=1)
    density = xp.exp(exponent - xp.where(peak > -np.inf, peak, 0)[:, None])
    shares = density * _product(list(rules[0]))
    watched = xp.where(finite, values.watched, 0) if may_hold(infinite) else values.watched
    total = xp.log(xp.abs(xp.sum(shares, axis=1)))
    combined, totals, divisors = _combine_factors(watched, shares, total, power, means)

    # From here on, an array's first index says along which of the box's axes the lines of nodes run.
    products, weights = _lines(density * combined, size), [xp.ones_like(start[:, :1]), *xp.abs(rules[0])]
    across = xp.stack([_product(weights[: k + 1] + weights[k + 2 :]) for k in range(size)])
    each = xp.abs(products @ rules[1:].transpose(1, 2, 3, 0))
    errors = xp.log(xp.sum((each[..., 0] + each[..., 1]) * across, axis=2)) + peak[None]
    inexact, middle = xp.any(rules[1] != 0, axis=2) & filled[None], chart.line.middle(start, stop)
    indivisible = ~((start < middle) & (middle < stop)).T
    if isinstance(chart, Grid) and chart.scans:
        errors = xp.where(inexact, xp.maximum(errors, (total + peak)[None]), errors)
    if may_hold(~(xp.ptp(values.exponent, axis=1) < _LEAST_VARIATION)):
        bounds = _hidden_heights(points, values, log_jacobian) + xp.sum(xp.log(stop - start), axis=1)[None]
        errors = xp.where(inexact, xp.fmax(errors, bounds), errors)
    noises, vanished = xp.where(indivisible, errors, -np.inf), values.exponent == -np.inf
    if may_hold(unknown | (values.fading & vanished)):
        # The mass beyond the last computable node is estimated from that node, which detects divergence.
        last = beside(_lines(unknown, size)) | (beside(_lines(vanished, size)) & _lines(values.fading, size))
        beyond = (xp.where(last, xp.abs(products), 0) @ (1 + xp.abs(points[..., None])))[..., 0]
        beyond = xp.log(xp.sum(beyond * across, axis=2) / 64) + peak[None]
        errors, noises = xp.fmax(errors, beyond), xp.fmax(noises, xp.where(depth.T < _DEEP, -np.inf, beyond))

    rounding = epsilon(start) * xp.sum(xp.where(density > 0, xp.abs(shares) * values.magnitude, 0), axis=1)
    noise = xp.maximum(xp.minimum(xp.log(rounding), total - 3) + peak, xp.max(noises, axis=0))
    singular, scales = frame.plain & (infinite | xp.any(unknown, axis=1)), xp.pad(divisors, ((0, 0), (1, 0)))
    return (
        xp.argmax(errors, axis=0).astype(np.int32),
        xp.concatenate([total[:, None], totals], axis=1) + peak[:, None],
        log_total(errors, 0)[:, None] + scales,
        xp.where(singular[:, None], np.inf, noise[:, None] + scales),
    )


def _lines(values: Array, size: int) -> Array:
    """Arrange (boxes, nodes) as (axes, boxes, lines along that axis, nodes)."""
    length = round(values.shape[1] ** (1 / size))
    # NumPy is quickest if the short axis is the outermost in memory.
    parts = (values.reshape(len(values) * length**k, length, -1).transpose(1, 0, 2) for k in range(size))
    stacked = xp.concatenate([part.reshape(length, -1) for part in parts], axis=1)
    return stacked.reshape(length, size, len(values), -1).transpose(1, 2, 3, 0)


def _hidden_heights(points: Array, values: Values, log_jacobian: Array) -> Array:
    """Return how high a peak could stand between the nodes along each axis, as (axes, boxes)."""
    # Where rounding would hide a peak anyway, none is looked for.
    resolvable = values.magnitude < 1e3 * error_limit(points) / epsilon(points)
    # Terms that cancel by less than half do not indicate a peak.
    magnitude = xp.maximum(values.magnitude, -2 * values.exponent)
    parts = xp.where(resolvable, values.exponent, np.nan), magnitude, log_jacobian
    exponent, magnitude, log_jacobian = (_lines(part, len(points)) for part in parts)
    heights = hidden_peaks(points[:, :, None], exponent, magnitude) + log_jacobian[..., 1:-1]
    return xp.max(xp.fmax(heights, -np.inf), axis=(2, 3))


def _combine_factors(
    watched: Array, shares: Array, total: Array, power: int, means: Array
) -> tuple[Array, ...]:
    """Combine the watched factors into one that is as rough as any, so that one error estimate serves all.

    Each factor is divided by its mean over the box, or by its overall mean if that is larger. The logs of
    each factor's integral and of its divisor are also returned, as (boxes, factors).
    """
    factors = watched.transpose(1, 0, 2)
    largest = xp.maximum(xp.max(factors, axis=2), -xp.min(factors, axis=2))
    scaled, units = (factors / xp.where(largest > 0, largest, 1)[..., None]) ** power, power * xp.log(largest)
    totals = xp.log(xp.abs(((xp.abs(scaled) if power % 2 else scaled) @ shares[..., None])[..., 0])) + units
    divisors = xp.fmax(xp.fmax(totals - total[:, None], means[None]), -np.inf)
    # Uneven multiples keep the jumps of two factors from cancelling.
    uneven = (1 + np.cos(np.arange(len(watched))) / 2).astype(shares.dtype) / max(len(watched), 1) ** 0.5
    logs = xp.minimum(units - divisors, 0.75 * math.log(xp.finfo(shares.dtype).max))
    mix = xp.where(divisors > -np.inf, uneven[None] * xp.exp(logs), 0)
    return 1 + (mix[:, None] @ scaled)[:, 0], totals, divisors
