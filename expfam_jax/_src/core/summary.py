"""Sufficient statistics: all that a fit needs from the data, in memory that does not grow with it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import (
    as_numbers,
    cast,
    check_row_order,
    concrete,
    float_type,
    full_precision,
)
from expfam_jax._src.base.batching import map_blocks, map_lanes, reduce_blocks
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import number
from expfam_jax._src.core import observations
from expfam_jax._src.core.definition import Natural
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.observations import (
    has_mass,
    is_possible,
    is_weight,
    kept_log_density,
    where_possible,
)
from expfam_jax._src.solve.implicit import shield
from expfam_jax._src.special.products import inner

_BLOCK_ENTRIES = 2**18


class Tally(NamedTuple):
    """Running statistics of T over weighted rows."""

    nobs: Array
    mean: Array
    log_base: Array
    """Σ weight · log h(x)."""
    low: Array
    high: Array
    """Bounds on each statistic, which are equal exactly if it is constant."""
    valid: Array


@pytree
class Summary:
    """What `family.summarize` keeps of the data. `a + b` summarises both, and `family.fit` takes the result.

    >>> poisson = ef.families.Poisson()
    >>> both = poisson.summarize([1, 2]) + poisson.summarize([6])
    >>> float(both.nobs), float(both.mean)
    (3.0, 3.0)
    """

    _form: Form
    _tally: Tally
    _centre: Array | None
    """Where the family can translate, the tally's mean is that of T(x − centre), so no digits cancel."""

    @property
    def nobs(self) -> Array:
        """The sum of the weights."""
        return self._tally.nobs

    @property
    def mean(self) -> Natural:
        """The weighted mean of T(x), shaped like θ."""
        return self._form.layout.unravel(map_lanes(_uncentred_mean, self, jnp.ndim(self.nobs)))

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        check_same_family(self._form, other._form)
        return _add(self, other)

    def __radd__(self, other: Any) -> "Summary":
        """Let `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        nobs = concrete(self.nobs)
        return (
            f"Summary({self._form.definition.label}, nobs={self.nobs if nobs is None else number(nobs, 12)})"
        )


def check_same_family(form: Form, other: Form) -> None:
    """Raise unless statistics gathered for `other` mean the same for `form`."""
    same = form.definition == other.definition
    for name in form.hyper if same else ():
        ours, theirs = concrete(form.hyper[name]), concrete(other.hyper[name])
        same &= ours is None or theirs is None or np.allclose(ours, theirs, rtol=1e-6, atol=0)
    if not same:
        raise ValueError(
            f"This Summary was made by another family than {form.definition.label}, "
            "or at other hyperparameters. Use one family object throughout."
        )


def read_sample(form: Form, x: Any, weights: Any, dtype: np.dtype | None = None) -> tuple[Form, Any, Any]:
    """Check the shapes of a weighted sample, and bring everything to one precision: `dtype`, or its own."""
    observations.check_one_distribution(
        form, "For a value a row, use ef.glm.fit; for a value a fit, jax.vmap."
    )
    check_row_order(x=x, weights=weights)
    x = observations.read_observations(form, x, "x")
    if weights is not None and np.shape(weights := as_numbers(weights, "weights")) != (len(x),):
        raise ValueError(
            f"weights has shape {np.shape(weights)}, but must be ({len(x)},): one for each row of x."
        )
    return cast((form, x, weights), float_type(x, weights) if dtype is None else dtype)


def block_rows(form: Form) -> int:
    """Return how many observations to take at a time."""
    return form.block or max(1, _BLOCK_ENTRIES // form.layout.size)


def is_usable(form: Form, x: Array) -> Array:
    """Return whether one observation can be fitted."""
    return is_possible(form, x) & has_mass(form, x)


@jax.jit
@full_precision
def summarize(form: Form, x: Array, weights: Array | None) -> Summary:
    """Gather the sufficient statistics of `x`."""
    centre = None if form.definition.hooks.translate is None else _centre(*lax.stop_gradient((x, weights)))

    def terms(row: Array) -> tuple[Array, Array, Array, Array]:
        usable, centred = is_usable(form, row), row if centre is None else row - centre
        statistic = Form.statistic(*shield(usable, (form, centred)))
        return usable, statistic, where_possible(usable, Form.log_base, form, centred), form.statistic(row)

    def tally(block: tuple[Array, Array | None], fresh: Array | None) -> Tally:
        rows, given = block[0], _weights_of(*block)
        usable, statistics, log_bases, raw = jax.vmap(terms)(rows)
        valid = jnp.all(is_weight(given) & (usable | (given == 0)))
        # With no weights an unusable row spoils the whole, so no time is spent on leaving it out.
        kept = weights is None or usable & is_weight(given)
        weight = jnp.where(kept & (True if fresh is None else fresh), given, 0)
        low, high = _by_column(functools.partial(_bounds, weight > 0), lax.stop_gradient(raw)).T
        log_base = jnp.sum(weight * jnp.where(jnp.isinf(log_bases) & (weight == 0), 0, log_bases))
        return Tally(jnp.sum(weight), _mean(statistics, weight, kept), log_base, low, high, valid)

    return Summary(form, reduce_blocks(tally, (x, weights), block_rows(form), _merge), centre)


def _bounds(live: Array, column: Array) -> Array:
    """Return bounds on the live entries that meet if those are equal. They cost less than the range."""
    # A gather would keep XLA from compiling a scan over single points as one loop.
    first = column[0] if len(column) == 1 else column[jnp.argmax(live)]
    width = jnp.where(jnp.all((column == first) | ~live), 0, jnp.inf)
    first, width = jnp.where(jnp.any(live), first, 0), jnp.where(jnp.any(live), width, -jnp.inf)
    return jnp.stack([first - width, first + width])


def _weights_of(rows: Array, weights: Array | None) -> Array:
    return jnp.ones(len(rows), rows.dtype) if weights is None else weights


def _centre(x: Array, weights: Array | None) -> Array:
    """Return the weighted mean of x, which stays finite whatever invalid rows there are."""

    def part(block: tuple[Array, Array | None], fresh: Array | None) -> tuple[Array, Array]:
        rows, given = block[0].reshape(len(block[0]), -1), _weights_of(*block)
        weight = jnp.where(is_weight(given) & (True if fresh is None else fresh), given, 0)
        return _mean(jnp.where(jnp.isfinite(rows), rows, 0), weight), jnp.sum(weight)

    limit = max(1, _BLOCK_ENTRIES // math.prod(x.shape[1:]))
    mean, _ = reduce_blocks(part, (x, weights), limit, lambda a, b: (blend(*a, *b), a[1] + b[1]))
    return mean.reshape(x.shape[1:])


def _mean(values: Array, weights: Array, usable: Array | bool = True) -> Array:
    """Return the weighted mean of each column. A second pass removes the rounding of the first."""
    share = _share(weights, jnp.sum(weights))

    def mean(column: Array) -> Array:
        column = jnp.where(usable, column, 0)
        rough = lax.stop_gradient(jnp.sum(share * column))
        return rough + jnp.sum(share * (column - rough))

    return _by_column(mean, values)


def _by_column(reduce: Callable[[Array], Array], table: Array) -> Array:
    """Reduce each column, and stack the results."""
    if table.shape[1] > observations.FEW_STATISTICS:
        return jax.vmap(reduce, 1)(table)
    return jnp.stack([reduce(table[:, index]) for index in range(table.shape[1])])


def _share(part: Array, whole: Array) -> Array:
    return part / jnp.where(whole > 0, whole, 1)


def blend(a: Array, a_count: Array, b: Array, b_count: Array) -> Array:
    """Return the weighted mean of two means. Starting from the heavier keeps its digits."""
    count = a_count + b_count
    return jnp.where(
        a_count >= b_count, a + _share(b_count, count) * (b - a), b + _share(a_count, count) * (a - b)
    )


def _merge(a: Tally, b: Tally) -> Tally:
    return Tally(
        a.nobs + b.nobs,
        blend(a.mean, a.nobs, b.mean, b.nobs),
        a.log_base + b.log_base,
        jnp.minimum(a.low, b.low),
        jnp.maximum(a.high, b.high),
        a.valid & b.valid,
    )


def displacement(form: Form, total: Array, count: Array | float, by: Array) -> Array:
    """Return how ΣT(x) over `count` rows changes when every x moves by `by`.

    T(x + by) is an affine map of T(x): `translate`, transposed. Each part of T goes through it alone,
    so that a small change is not rounded away against a large total.
    """
    sizes, origin = form.layout.sizes, form.statistic(jnp.zeros_like(by))
    _, transposed = jax.vjp(lambda theta: form.translate(theta, -by), total)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    parts = [jnp.where(owner == index, total - count * origin, 0) for index in range(len(sizes))]
    return sum((transposed(part)[0] - part for part in parts), count * (form.statistic(by) - origin))


def _recentre(summary: Summary, by: Array) -> Tally:
    """Return the tally of x + `by`."""
    tally = summary._tally
    return tally._replace(mean=tally.mean + displacement(summary._form, tally.mean, 1, by))


def mean_about(summary: Summary, centre: Array | None) -> Array:
    """Return the mean of T(x − centre), or of T(x) where the family cannot translate."""
    if summary._centre is not None and centre is not None:
        return _recentre(summary, summary._centre - centre).mean
    # Rounding must not move the mean of equal values off the edge that they are on.
    _, mean, _, low, high, _ = summary._tally
    return mean + lax.stop_gradient(jnp.where(low == high, low - mean, 0))


@full_precision
def _uncentred_mean(summary: Summary) -> Array:
    tally = summary._tally if summary._centre is None else _recentre(summary, summary._centre)
    return jnp.where(tally.valid & (tally.nobs > 0), tally.mean, jnp.nan)


@jax.jit
@full_precision
def _add(first: Summary, second: Summary) -> Summary:
    def add(pair: tuple[Summary, Summary]) -> Summary:
        a, b = pair
        if a._centre is None or b._centre is None:
            return dataclasses.replace(a, _tally=_merge(a._tally, b._tally))
        centre = lax.stop_gradient(blend(a._centre, a.nobs, b._centre, b.nobs))
        return Summary(
            a._form, _merge(_recentre(a, a._centre - centre), _recentre(b, b._centre - centre)), centre
        )

    return map_lanes(add, (first, second), first.nobs.ndim)


def raise_for_sample(form: Form, x: Any, weights: Any) -> None:
    """Raise an error that names the first row that cannot be fitted, if there is one."""
    form, x, weights = jax.tree.map(concrete, (form, x, np.ones(len(x)) if weights is None else weights))
    for row in np.flatnonzero(~is_weight(weights))[:1]:
        raise ValueError(observations.explain_weight(weights[row], f"weights[{row}]"))
    usable = map_blocks(jax.vmap(lambda one: is_usable(form, one)), jnp.asarray(x), block_rows(form))
    for row in np.flatnonzero(~np.asarray(usable) & (weights > 0))[:1]:
        raise ValueError(observations.explain_observation(form, x[row], f"x[{row}]"))


def log_likelihood(form: Form, theta: Array, centre: Array | None, x: Array, weights: Array | None) -> Array:
    """Sum over rows, since a family's own `log_prob` keeps digits that the sufficient statistics lose."""

    def log_prob(row: tuple[Array, Array | None]) -> Array:
        one, weight = row
        centred = one if centre is None else one - centre
        if weight is None:
            return form.log_density(theta, centred)
        # A row of weight 0 still decides the slope in its weight, unless its derivatives could overflow.
        tame = jnp.max(jnp.abs(form.statistic(centred))) < jnp.finfo(x.dtype).max ** 0.5
        keep = (weight > 0) | (is_usable(form, one) & tame)
        return kept_log_density(keep, form, theta, centred)

    terms = map_blocks(jax.vmap(log_prob), (x, weights), block_rows(form))
    return jnp.sum(terms) if weights is None else inner(weights, terms)
