"""A density as weights on nodes, over which integrals, means and the cdf are differentiable sums."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.integrate import cubature
from expfam_jax._src.integrate.adaptive import (
    Cover,
    Values,
    cover,
    may_hold,
    weighted_sums,
    without_negligible_panels,
)
from expfam_jax._src.integrate.boxes import nodes_of, observations
from expfam_jax._src.integrate.charts import Chart
from expfam_jax._src.integrate.continuum import Continuum, Terms
from expfam_jax._src.integrate.lattice import Lattice
from expfam_jax._src.special.products import inner

_SMALL_SHARE = 1e-3


class Listed(NamedTuple):
    """A support that is short enough to write out, in increasing order if its values are numbers."""

    values: Array


Space = Continuum | Lattice | Listed | Chart


class Integrand(NamedTuple):
    """exp ⟨slopes, terms(x)⟩, where `slopes` begins with 1 and may leave out some last terms.

    The host calls `terms` on lanes, so whatever needs JAX there must be a row function.
    """

    terms: Terms
    slopes: Array
    watched: slice = slice(0)
    """The terms whose means must be accurate."""
    power: int = 1

    def exponent(self, columns: Array) -> Array:
        """Return the log of the integrand, given a column of terms for each node."""
        columns = columns[: len(self.slopes)]
        if may_hold((self.slopes == 0) | xp.isinf(self.slopes)):
            return inner(self.slopes[:, None], columns)
        return self.slopes @ columns

    def values(self, columns: Array) -> Values:
        """Describe the integrand at the nodes that gave these terms."""
        exponent, sizes, limits = self.exponent(columns), xp.abs(columns), xp.finfo(columns.dtype)
        # Terms are divided by the largest, whose reciprocal must not underflow.
        known = (exponent == -np.inf) | (xp.isfinite(exponent) & xp.all(sizes < limits.max / 16, axis=0))
        magnitude = self._replace(slopes=xp.abs(self.slopes)).exponent(sizes)
        fading = columns[0] < 0.75 * math.log(limits.tiny)
        return Values(xp.where(known, exponent, np.nan), magnitude, columns[self.watched], fading)

    def columns(self, x: Array) -> Array:
        """Return a column of terms for each observation."""
        columns = xp.vmap(self.terms, 0, 1)(x)
        # NumPy is far faster along rows that are contiguous.
        return columns.ravel().reshape(columns.shape)

    def describe(self, x: Array) -> Values:
        """Describe the integrand at some observations, without derivatives."""
        fixed = self._replace(slopes=xp.stop_gradient(self.slopes))
        return fixed.values(xp.stop_gradient(self.columns(x)))


def search(line: Continuum | Lattice, integrand: Integrand, edges: Array, evaluate: Terms) -> Cover:
    """Find the panels that hold the integral over `edges`, given the line's evaluator of its terms."""
    fixed = integrand._replace(slopes=xp.stop_gradient(integrand.slopes))
    return cover(line, lambda points: fixed.values(xp.stop_gradient(evaluate(points))), edges, fixed.power)


class Integral(NamedTuple):
    """An integral, and the nodes that it is the sum over."""

    log_total: Array
    shares: Array
    """Each node's part of the total. Those of a long sum can be negative."""
    terms: Array
    """(nodes, terms). A node with no share has the terms of the heaviest."""
    accurate: Array
    ceiling: Array
    """On a line, the log of a generous bound on the integral, even if that is not accurate."""
    ends: tuple[Array, Array] | None
    """On a line, where each panel of nodes starts and stops."""


def integrate(space: Space, integrand: Integrand, up_to: Array | None = None) -> Integral:
    """Integrate over the space, or over a line's part below the edge `up_to`."""
    columns = None
    if isinstance(space, Listed | Chart):
        points, weights, evaluate, accurate = _nodes(space, integrand)
        exponent = xp.stop_gradient(integrand.exponent(columns := evaluate(points)))
        exponent = xp.where(exponent < np.inf, exponent, -np.inf if isinstance(space, Chart) else np.nan)
        ceiling, ends = xp.max(exponent), None
        accurate = accurate & xp.isfinite(ceiling)
    else:
        edges, evaluate = space.edges(), space.evaluator(integrand.terms)
        edges = edges if up_to is None else xp.clip(up_to, edges[0], edges)
        panels, accurate, ceiling = search(space, integrand, edges, evaluate)
        panels = without_negligible_panels(panels)
        ends = start, stop = panels.start, panels.stop
        if up_to is not None:  # The last panel moves with the edge.
            stop = xp.where((stop == edges[-1]) & (stop > start), edges[-1], stop)
        points, rules = space.nodes(start, stop)
        points, weights, exponent = points.ravel(), rules[0].ravel(), panels.exponent.ravel()

    # Everything is measured from the heaviest node, so no large terms cancel in `A` or in its derivatives.
    heights = xp.where(weights != 0, exponent, -np.inf)
    best = xp.argmax(xp.where(weights > 0, heights + xp.log(xp.abs(weights)), -np.inf))
    heights, unit = heights - xp.take(heights, best), xp.take(weights, best)
    live = heights > math.log(xp.finfo(weights.dtype).tiny)
    # A negligible node is moved onto the heaviest, since an overflow at it would reach the gradient.
    if not xp.on_host:
        points = xp.where(live.reshape(-1, *[1] * (points.ndim - 1)), points, points[best][None])
    columns = evaluate(points) if columns is None or not xp.on_host else columns
    # XLA may have simplified an underflow away in the search and not here, as in log(1 / exp(y)).
    kept = live & xp.all(xp.isfinite(columns[: len(integrand.slopes)]), axis=0)
    scaled = xp.where(live, weights, 0) / unit
    missing = xp.sum(xp.where(live & ~kept, xp.abs(scaled) * xp.exp(heights), 0))
    accurate = accurate & (missing <= epsilon(weights) ** 0.7)
    heaviest = xp.take(columns.T, best)[:, None]
    columns = xp.where(kept[None], columns, heaviest)
    ratios = xp.where(kept, scaled, 0) * xp.exp(integrand.exponent(columns - heaviest))
    rest = xp.sum(xp.where(xp.arange(len(ratios)) == best, 0, ratios))
    log_total = integrand.exponent(heaviest)[0] + xp.log(unit) + xp.log1p(rest)
    return Integral(log_total, ratios / (1 + rest), columns.T, accurate, ceiling, ends)


def _nodes(space: Listed | Chart, integrand: Integrand) -> tuple[Array, Array, Terms, Array]:
    """Return a list's or a chart's nodes, their weights, its evaluator, and whether they are accurate."""
    evaluate = integrand.columns
    if isinstance(space, Listed):
        return space.values, xp.ones(len(space.values), space.values.dtype), evaluate, xp.asarray(True)
    partition = xp.stop_gradient(cubature.search(space, integrand.describe, integrand.power))

    def in_chart(points: Array) -> Array:
        x, log_jacobian = observations(space, partition.frame, list(points.T))
        columns = evaluate(x)
        return xp.concatenate([columns[:1] + log_jacobian[None], columns[1:]])

    return *nodes_of(space, partition.boxes), in_chart, partition.accurate


def or_nan(accurate: Array, value: Array) -> Array:
    """Return `value`. Unless `accurate` it is NaN, and so are its derivatives."""
    return value * xp.where(accurate, 1, np.nan).astype(value.dtype)


def cumulants(space: Space, integrand: Integrand, order: int) -> tuple[Array, ...]:
    """Return the log of the integral, or NaN unless it is accurate, and its derivatives in `slopes[1:]`.

    Up to the third order, those are the mean of the terms and their central moments.
    """
    nodes = integrate(space, integrand)
    results = [nodes.log_total + xp.where(nodes.accurate, 0, np.nan)]
    if order:
        origin = xp.take(nodes.terms, xp.argmax(nodes.shares))[1:]
        offsets = nodes.terms.T[1:] - origin[:, None]
        shift = weighted_sums(offsets, nodes.shares)
        results.append(origin + shift)
    if order > 1:
        centred = offsets - shift[:, None]
        products = centred * nodes.shares[None]
        results.append(products @ centred.T)
    if order > 2:
        products = (products[:, None] * centred[None]).reshape(-1, len(nodes.shares))
        results.append((products @ centred.T).reshape((len(centred),) * 3))
    return tuple(results)


def expectation(space: Space, density: Integrand, function: Terms) -> Array:
    """Return the mean of a vector `function`, or NaN unless it is accurate."""
    watched = slice(len(density.slopes), None)
    extended = Integrand(lambda x: xp.append(density.terms(x), function(x)), density.slopes, watched)
    nodes = integrate(space, extended)
    return or_nan(nodes.accurate, weighted_sums(nodes.terms.T[watched], nodes.shares))


def cumulative(space: Space, density: Integrand, x: Array) -> Array:
    """Return P(X ≤ x). A small probability is a separate integral, which keeps its relative accuracy."""
    whole = integrate(space, density)
    if isinstance(space, Listed):
        share = xp.where(x >= space.values[-1], 1, xp.sum(xp.where(space.values <= x, whole.shares, 0)))
        return or_nan(whole.accurate & ~xp.isnan(x), xp.where(share > 1, 1, share))
    assert not isinstance(space, Chart)
    edge, edges = space.up_to(x), space.edges()
    inside = (edge > edges[0]) & (edge < edges[-1])

    def by_quadrature() -> Array:
        part = integrate(space, density, xp.where(inside, edge, edges[-1]))
        negligible = (edge <= edges[0]) | (part.ceiling < whole.log_total + math.log(xp.finfo(x.dtype).tiny))
        log_share = xp.where(inside & ~negligible, part.log_total - whole.log_total, 0)
        share = xp.exp(log_share - xp.stop_gradient(xp.maximum(log_share, 0)))
        return or_nan(
            whole.accurate & (part.accurate | negligible) & ~xp.isnan(x), xp.where(negligible, 0, share)
        )

    if not xp.on_host:
        return by_quadrature()
    start, _, below, _ = _panel_around(whole, edge)
    share = below + _share_between(space, density, whole, start, edge)
    suffices = whole.accurate & inside & (share > _SMALL_SHARE)
    return xp.cond(suffices, lambda: xp.minimum(share, 1), by_quadrature)


def nearer_tail(line: Continuum, density: Integrand, x: Array) -> Array:
    """Return the cdf at a draw, minus 1 if the draw is above the median.

    Each x adds one panel to those that all x share. That is accurate only where draws are likely to fall.
    """
    whole, inside = integrate(line, density), (x > line.low) & (x < line.high)
    start, stop, below, above = _panel_around(whole, u := xp.where(inside, line.up_to(x), 0))
    part = _share_between(line, density, whole, xp.where(below < above, start, stop), u)
    tail = part + xp.where(below < above, below, -above)
    # A draw that has rounded to an end moves with that end.
    return or_nan(whole.accurate, xp.where(inside, tail, x - xp.where(x > line.low, line.high, line.low)))


def _panel_around(whole: Integral, edge: Array) -> tuple[Array, Array, Array, Array]:
    """Return the ends of the panel that holds `edge`, or else `edge`, and the shares below and above."""
    assert whole.ends is not None
    starts, stops = whole.ends
    masses, holds = xp.sum(whole.shares.reshape(len(starts), -1), axis=1), (starts <= edge) & (edge < stops)
    fixed = xp.stop_gradient(edge)
    start, stop = (xp.where(xp.any(holds), xp.take(ends, xp.argmax(holds)), fixed) for ends in whole.ends)
    below, above = (xp.sum(xp.where(side, masses, 0)) for side in (stops <= edge, starts > edge))
    return start, stop, below, above


def _share_between(
    line: Continuum | Lattice, density: Integrand, whole: Integral, start: Array, stop: Array
) -> Array:
    """Return the share of the whole that lies between two places in one of its panels."""
    points, rules = (part[..., 0, :] for part in line.nodes(start[None], stop[None]))
    evaluate = line.evaluator(density.terms)
    log_shares = density.exponent(evaluate(points)) - whole.log_total
    live = log_shares > math.log(xp.finfo(points.dtype).tiny)
    if not xp.on_host:  # Overflow at a negligible node would reach the gradient.
        log_shares = density.exponent(evaluate(xp.where(live, points, stop))) - whole.log_total
    return xp.sum(xp.where(live, rules[0], 0) * xp.exp(xp.where(live, log_shares, 0)))
