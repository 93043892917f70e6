"""A family of numbers, given that they lie between two bounds."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.base.lookup import namespace
from expfam_jax._src.base.text import number
from expfam_jax._src.canonical.definition import Definition
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.support import (
    Bound,
    Circle,
    Counts,
    Finite,
    Interval,
    Support,
    ends_of,
    value_of,
)
from expfam_jax._src.combinators.parts import CACHE_SIZE, Part, unused_name
from expfam_jax._src.combinators.supports import narrowed
from expfam_jax._src.family.construction import read_hyper
from expfam_jax._src.family.distribution import refuse_atom
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.solve.implicit import stop_gradient_unless

_SIDES = ("low", "high")


def truncate(family: Family, low: Any = None, high: Any = None) -> Family:
    """Build the family of x given that low ≤ x ≤ high.

    >>> positive = ef.truncate(ef.families.Poisson(), low=1)
    >>> round(float(positive.moments(positive.from_params(rate=1.0))), 6)
    1.581977

    Args:
        family: an `ef.Family` of scalar numbers or counts.
        low: the lower bound, or None for none.
        high: the upper bound, or None for none.

    Returns:
        An `ef.Family` with the same `T`, θ and usual parameters, whose `A` is computed numerically. The
        bounds are its hyperparameters `low` and `high`, so they may be traced, and new values do not
        recompile.
    """
    form = form_of(family)
    definition = form.definition
    if definition.event_shape:
        raise ValueError(
            f"An observation of {definition.label} has shape {definition.event_shape}, but truncate takes a "
            "family of single numbers. Truncate the parts of a product before joining them."
        )
    refuse_atom(definition, "truncated form")
    if not definition.is_integrable:
        raise ValueError(
            f"truncate needs to know the range of {definition.label}, and whether it is one of counts. "
            "Give it a support, as in support=ef.support.Positive()."
        )
    bounds = read_hyper({side: b for side, b in zip(_SIDES, (low, high), strict=True) if b is not None})
    if not bounds:
        return family
    ends = dict(zip(_SIDES, _range(definition), strict=True))
    values = {side: value_of(end, form.hyper) for side, end in ends.items()}
    _check_overlap(definition, bounds, values)
    truncated, names = _truncated(definition, tuple(bounds))
    for side, bound in bounds.items():
        # A bound is clipped to the support. The exception is an end of counts such as `trials`, which must
        # stay free to change. A sum skips the impossible counts, so it needs no clipping.
        if not (isinstance(definition.support, Counts) and isinstance(ends[side], str)):
            xp = namespace(bound, values[side])
            beyond = bound < values[side] if side == "low" else bound > values[side]
            bounds[side] = xp.where(beyond, values[side], bound)
    truncated = truncated.with_hyper(**family.hyper, **{names[side]: bound for side, bound in bounds.items()})
    return truncated._replace({}, family._unset)


def _range(definition: Definition) -> tuple[Bound, Bound]:
    """Return the least and greatest values of a scalar support."""
    support: Any = definition.support
    return ends_of(support) or (min(support.values), max(support.values))


def _check_overlap(definition: Definition, bounds: dict[str, Any], ends: dict[str, Any]) -> None:
    """Raise if the bounds are known to leave nothing, or to wrap round a circle."""
    known = [concrete(value) for value in (*(ends | bounds).values(), *ends.values())]
    if any(value is None for value in known):
        return
    low, high, first, last = np.broadcast_arrays(*(np.asarray(value) for value in known))
    support: Any = definition.support
    if isinstance(support, Circle) and np.any(np.abs([low, high]) > np.pi * (1 + 1e-6)):
        raise ValueError("Angles are truncated within −π to π. Rotate the data so that the arc lies there.")
    low, high = np.maximum(low, first), np.minimum(high, last)
    if isinstance(support, Counts):
        low, high = np.ceil(low), np.floor(high)
    if not np.all(low <= high if isinstance(support, Counts | Finite) else low < high):
        given = " and ".join(f"{side}={number(concrete(bound))}" for side, bound in bounds.items())
        raise ValueError(
            f"Nothing is left of {definition.label} with {given}: it takes {support._describe()}. "
            "Pass a low that is below high, or None for no bound."
        )


@functools.lru_cache(CACHE_SIZE)
def _truncated(definition: Definition, sides: tuple[str, ...]) -> tuple[Family, dict[str, str]]:
    """Return the family with bounds on these sides, and the bounds' names as hyperparameters.

    The bounds start at the ends of the support.
    """
    part, names = Part(definition), {side: unused_name(side, definition) for side in sides}
    ends = dict(zip(_SIDES, _range(definition), strict=True))
    low, high = (ends | names).values()

    def between(x: Array, hyper: Mapping[str, Any], low: Bound, high: Bound) -> Array:
        return (x >= value_of(low, hyper)) & (x <= value_of(high, hyper))

    def log_h(x: Array, /, **hyper: Array) -> Array:
        inside = between(x, hyper, *ends.values()) & between(x, hyper, low, high)
        return jnp.where(
            inside, Form.log_base(*stop_gradient_unless(inside, (part.form(hyper), x))), -jnp.inf
        )

    def contains(x: Array, hyper: Mapping[str, Any]) -> Array:
        return part.form(hyper).in_support(x) & between(x, hyper, low, high)

    original: Any = definition.support
    base: Support
    if isinstance(original, Finite):
        base, description = original, f"within {' and '.join(names.values())}"
    else:
        base = (Counts if isinstance(original, Counts) else Interval)(low, high)
        description = f"among {original._describe()}"
    hyper = part.example()
    family = Family(
        T=lambda x, /, **hyper: part.statistic(x, hyper),
        log_h=log_h,
        support=narrowed(base, contains, 0, description, [*names.values(), *part.ends()]),
        init=part.start(),
        hyper=hyper | {name: value_of(ends[side], hyper) for side, name in names.items()},
        name=f"truncated {definition.name or 'Family'}",
        **part.parameter_hooks(),
    )
    family._form.definition.remember(bounded, definition, sides)
    return family, names


def bounded(definition: Definition, sides: tuple[str, ...]) -> Family:
    """Return this definition with bounds on these sides. A saved truncation is rebuilt by this call."""
    return _truncated(definition, sides)[0]
