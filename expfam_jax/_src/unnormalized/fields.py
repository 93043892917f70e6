"""The vector fields along which score matching differentiates on each continuous support.

They span the directions in which x can move, and none crosses the boundary, so integration by parts leaves no
boundary term. Near the boundary they shrink in proportion to the distance, which is the generalised score
matching of Yu, Drton and Shojaie (2019). On a sphere they give the Riemannian form of Mardia, Kent and Laha
(2016).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.canonical.support import (
    Circle,
    Interval,
    Positive,
    PositiveDefinite,
    Reals,
    Simplex,
    Sphere,
    ends_of,
    value_of,
)
from expfam_jax._src.integrate.continuum import Continuum
from expfam_jax._src.special.matrices import symmetric

_ROUNDING = 32


class Fields(NamedTuple):
    """A field for each site. The functions take flat observations, and are written with `jax.numpy`."""

    sites: int
    along: Callable[[Array, Array, Array], Array]
    """(x, the sample's mean, a coefficient for each site) → that combination of the fields."""
    divergence: Callable[[Array, Array], Array]
    """(x, the sample's mean) → each field's divergence."""
    chart: Callable[[Array], Array]
    """Real numbers, one for each entry → an observation. It makes test points, so needs no Jacobian."""
    between: Callable[[Array, Array, Array], Array] = lambda a, b, t: a + t * (b - a)
    """(a, b, t) → a point on a path that is within the support, even if rounding left a and b off it."""
    rounding: float = 0
    """The error of a derivative, in ulps of `T`, on a support where a constraint can make `T` constant."""


def fields_of(support: Any, shape: tuple[int, ...], hyper: Mapping[str, Any]) -> Fields | None:
    """Return the fields on a support, or None if it is not continuous or its boundary is unknown.

    A support of None stands for the reals. A product of supports has a method `_pieces(hyper)`, which returns
    this function's arguments for each factor.
    """
    size = math.prod(shape)
    if support is None or isinstance(support, Reals):
        line = Fields(size, lambda x, _, a: a, lambda x, _: jnp.zeros_like(x), lambda z: z)
        return (
            line._replace(between=_once_around, rounding=_ROUNDING) if isinstance(support, Circle) else line
        )
    if isinstance(support, Positive | Interval):
        return _box(shape, *(value_of(end, hyper) for end in ends_of(support) or ()))
    if isinstance(support, Sphere) and size > 1:
        return Fields(
            size,
            lambda x, _, a: a - x * (a @ x),
            lambda x, _: (1 - size) * x,
            _unit,
            _arc,
            _ROUNDING,
        )
    if isinstance(support, Simplex) and size > 1:
        return Fields(
            size,
            lambda x, _, a: x * (a - a @ x),
            lambda x, _: 1 - size * x,
            jax.nn.softmax,
            lambda a, b, t: (1 - t) * a / jnp.sum(a) + t * b / jnp.sum(b),
            _ROUNDING,
        )
    if isinstance(support, PositiveDefinite):
        return _cone(support.d)
    if getattr(support, "_pieces", None) is None:
        return None
    pieces = support._pieces(hyper)
    declared = [piece for piece in pieces if piece[0] is not None]
    parts = [fields for piece in declared if (fields := fields_of(*piece)) is not None]
    return (
        _joined(parts, [math.prod(piece_shape) for _, piece_shape, _ in pieces])
        if len(parts) == len(pieces)
        else None
    )


def _unit(x: Array) -> Array:
    return x / jnp.sqrt(x @ x)


def _arc(a: Array, b: Array, t: Array) -> Array:
    """Return a point on a path over the sphere. The chord is bent, so that it misses 0 even if b is −a."""
    side = _unit(jnp.sqrt(jnp.arange(2, len(a) + 2, dtype=a.dtype)))
    return _unit(a + t * (b - a) + t * (1 - t) * jnp.sum((b - a) ** 2) / 2 * side)


def _once_around(a: Array, b: Array, t: Array) -> Array:
    """Return a point on a path from a to b with an extra full turn, so that it crosses any seam."""
    return jnp.mod(a + t * (b + 2 * np.pi - a) + np.pi, 2 * np.pi) - np.pi


def _box(shape: tuple[int, ...], low: Any, high: Any) -> Fields:
    """Return the fields on a product of intervals.

    Each finite end scales them by d / (d + mean of d), where d is the distance to it, so units do not matter.
    """

    def ends(like: Array) -> list[Array]:
        return [jnp.broadcast_to(jnp.asarray(end, like.dtype), shape).ravel() for end in (low, high)]

    def speed(x: Array, mean: Array) -> Array:
        def factor(end: Array) -> Array:
            near, usual = (at - jnp.where(jnp.isfinite(end), end, 0) for at in (x, mean))
            total = jnp.where(jnp.isfinite(end) & (near + usual != 0), near + usual, 1)
            return jnp.where(jnp.isfinite(end), near / total, 1)

        return math.prod(map(factor, ends(x)))  # type: ignore[return-value]

    def divergence(x: Array, mean: Array) -> Array:
        return jax.jvp(lambda at: speed(at, mean), (x,), (jnp.ones_like(x),))[1]

    def chart(z: Array) -> Array:
        first, last = ends(z)
        return Continuum(first, last, z.dtype, straight=True).place(z)

    return Fields(math.prod(shape), lambda x, mean, a: a * speed(x, mean), divergence, chart)


def _cone(d: int) -> Fields:
    """Return the fields on positive definite matrices.

    They are the derivatives of GXGᵀ in G at the identity, with each variable scaled by its typical size.
    """

    def along(x: Array, mean: Array, a: Array) -> Array:
        units = jnp.sqrt(mean[:: d + 1])
        return symmetric((a.reshape(d, d) * jnp.outer(units, 1 / units)) @ x.reshape(d, d)).ravel()

    def chart(z: Array) -> Array:
        return (z.reshape(d, d) @ z.reshape(d, d).T / d + jnp.eye(d, dtype=z.dtype) / 8).ravel()

    def between(a: Array, b: Array, t: Array) -> Array:
        return symmetric((a + t * (b - a)).reshape(d, d)).ravel()

    return Fields(d * d, along, lambda x, _: (d + 1) / 2 * jnp.eye(d, dtype=x.dtype).ravel(), chart, between)


def _joined(parts: list[Fields], sizes: list[int]) -> Fields:
    """Return the fields on a product of supports."""

    def cut(vector: Array, lengths: list[int] = sizes) -> list[Array]:
        return jnp.split(vector, np.cumsum(lengths)[:-1])

    def each(name: str, *arguments: list[Array]) -> Array:
        return jnp.concatenate(
            [getattr(part, name)(*values) for part, *values in zip(parts, *arguments, strict=True)]
        )

    sites = [part.sites for part in parts]
    return Fields(
        sum(sites),
        lambda x, mean, a: each("along", cut(x), cut(mean), cut(a, sites)),
        lambda x, mean: each("divergence", cut(x), cut(mean)),
        lambda z: each("chart", cut(z)),
        lambda a, b, t: each("between", cut(a), cut(b), [t] * len(parts)),
    )
