"""A family's support as a NumPyro constraint."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to, constraints

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.support import (
    Bound,
    Circle,
    Counts,
    Finite,
    Interval,
    Positive,
    PositiveDefinite,
    Reals,
    Simplex,
    Sphere,
    Support,
    ZeroOrPositive,
    ends_of,
)
from expfam_jax._src.combinators.supports import directions
from expfam_jax._src.families.simplex import _CountsWithTotal
from expfam_jax._src.family.broadcasting import over_batch
from expfam_jax._src.family.family import Family
from expfam_jax._src.graph.field import _Assignments

# A circle is also an instance of the reals, so it comes first.
_FIXED = {
    Circle: constraints.circular,
    Reals: constraints.real,
    Positive: constraints.positive,
    ZeroOrPositive: constraints.nonnegative,
    Simplex: constraints.simplex,
    Sphere: constraints.sphere,
    PositiveDefinite: constraints.positive_definite,
}
# The keys are (whether the support is of counts, its lower end, its upper end).
_USUAL_RANGES: dict[tuple, Any] = {
    (True, 0, 1): constraints.boolean,
    (True, 0, math.inf): constraints.nonnegative_integer,
    (True, 1, math.inf): constraints.positive_integer,
    (False, 0, 1): constraints.unit_interval,
    (False, 0, math.inf): constraints.nonnegative,
    (False, -math.inf, math.inf): constraints.real,
}


class Membership(constraints.Constraint):
    """A constraint that only tests membership, for a support that NumPyro lacks. It has no `biject_to`."""

    def __init__(self, family: Family) -> None:
        self.family = family

    @property
    def event_dim(self) -> int:
        return len(self.family.event_shape)

    @property
    def is_discrete(self) -> bool:
        support = self.family.support
        moves = directions(support, self.family.event_shape)
        return isinstance(support, _Assignments) or (moves is not None and not moves.size)

    def __call__(self, x: Any) -> Array:
        return _contains(self.family._form, jnp.asarray(x, float))

    def feasible_like(self, prototype: Any) -> Array:
        """Return what NumPyro puts in the place of masked observations, whose density it then ignores."""
        support = self.family.support
        member = support.values[0] if isinstance(support, Finite) else 0.0
        return jnp.broadcast_to(jnp.asarray(member, jnp.result_type(prototype)), jnp.shape(prototype))

    def tree_flatten(self) -> tuple[tuple[Family], tuple[tuple[str], dict]]:
        return (self.family,), (("family",), {})

    def __repr__(self) -> str:
        return f"Membership({self.family.support!r})"


@jax.jit
def _contains(form: Form, x: Array) -> Array:
    return over_batch(Form.in_support, form, (), (x,), (len(form.definition.event_shape),), False)


def constraint_of(family: Family) -> Any:
    """Return the constraint on one observation. With no declared support, it allows any number."""
    support = family.support or Reals()
    constraint = next((fixed for kind, fixed in _FIXED.items() if isinstance(support, kind)), None)
    if isinstance(support, Interval | Counts):
        constraint = _USUAL_RANGES.get((isinstance(support, Counts), *(ends_of(support) or ())))
    if constraint is None:
        kind, *arguments = _with_parameters(support, family)
        shapes = dict(family._form.definition.hyper_shapes)
        shared = all(np.shape(family.hyper[name]) == shapes[name] for name in support._hyper_names())
        if shared and not issubclass(kind, constraints.ParameterFreeConstraint):
            kind = _shared(kind)
        constraint = kind(*arguments)
    rest = len(family.event_shape) - constraint.event_dim
    return constraints.independent(constraint, rest) if rest else constraint


@functools.cache
def _shared(kind: type) -> type:
    """Return a subclass marked as the same across a batch, which `MixtureSameFamily` requires."""
    marked = type(kind.__name__, (kind, constraints.ParameterFreeConstraint), {})
    biject_to.register(marked, lambda constraint: biject_to(kind(*constraint.tree_flatten()[0])))
    return marked


def _with_parameters(support: Support, family: Family) -> tuple:
    """Return a class of constraints, and its arguments."""
    if isinstance(support, _CountsWithTotal):
        return constraints.multinomial, family.hyper["trials"]
    if not isinstance(support, Interval | Counts):
        return Membership, family
    ends: Any = ends_of(support)
    low, high = (family.hyper[end] if isinstance(end, str) else end for end in ends)
    has_low, has_high = (_is_bound(end, family) for end in ends)
    if isinstance(support, Counts):
        return (
            (constraints.integer_interval, low, high) if has_high else (constraints.integer_greater_than, low)
        )
    if has_low and has_high:
        return constraints.interval, low, high
    if has_high:
        return constraints.less_than, high
    return (constraints.greater_than_eq, low) if has_low else (type(constraints.real),)


def _is_bound(end: Bound, family: Family) -> bool:
    """Return whether an end of the support is finite. A traced end is assumed to be."""
    known = concrete(family.hyper[end]) if isinstance(end, str) else end
    return known is None or bool(np.isfinite(known).any())
