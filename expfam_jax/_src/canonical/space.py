"""The supports that can be summed or integrated over."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.hardware import FACTORISATION_BLOCK
from expfam_jax._src.canonical.definition import Definition
from expfam_jax._src.canonical.support import (
    Circle,
    Counts,
    Simplex,
    Sphere,
    Support,
    ends_of,
    every_choice,
    value_of,
)
from expfam_jax._src.integrate.charts import Box, Directions, Grid, Proportions, Torus
from expfam_jax._src.integrate.continuum import Continuum
from expfam_jax._src.integrate.lattice import Lattice
from expfam_jax._src.integrate.measure import Listed, Space

_LONGEST_LIST = 4096
_TRACED_ENTRIES = 2**22
INTEGRABLE = "a support of up to three dimensions, such as ef.support.Positive(), or a small finite one"


def most_lanes(definition: Definition) -> int | None:
    """Return how many quadratures over vectors a CPU's program takes at a time, or None for scalars."""
    if not (definition.event_shape and definition.is_integrable):
        return None
    nodes = definition.states if definition.is_enumerable else 2 ** (6 + 5 * definition.dimension)
    return int(np.clip(_TRACED_ENTRIES // (nodes * (1 + definition.layout.size)), 1, FACTORISATION_BLOCK))


def space_of(definition: Definition, hyper: Mapping[str, Any], dtype: Any) -> Space:
    """Return the support of an integrable family."""
    support, shape = definition.support, definition.event_shape
    # A long range of counts takes a quadrature, even if it could be listed.
    is_count = isinstance(support, Counts) and not shape
    if definition.states <= _LONGEST_LIST if is_count else definition.is_enumerable:
        return Listed(xp.asarray(_members(support, shape).view(), dtype))
    if isinstance(support, Simplex | Sphere):
        return (Proportions if isinstance(support, Simplex) else Directions)(
            Continuum(0.0, 1.0, dtype), shape
        )
    line = line_of(support, hyper, dtype)
    if isinstance(line, Lattice):
        return Grid(line, shape) if shape else line
    return (
        (Torus if isinstance(support, Circle) else Box)(line._replace(straight=True), shape)
        if shape
        else line
    )


def line_of(support: Any, hyper: Mapping[str, Any], dtype: Any) -> Continuum | Lattice:
    """Return the range of each entry of an observation."""
    low, high = (value_of(end, hyper) for end in ends_of(support) or (-math.inf, math.inf))
    return (Lattice if isinstance(support, Counts) else Continuum)(low, high, dtype)


@functools.lru_cache(maxsize=8)
def _members(support: Support, shape: tuple[int, ...]) -> np.ndarray:
    """Return every observation of this shape."""
    members = support._members()
    if support.event_shape == shape:
        return members
    return members[every_choice(len(members), math.prod(shape))].reshape(-1, *shape)
