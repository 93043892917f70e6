"""A family's support as a NumPyro constraint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.core.combinators.supports import directions, ends_of
from expfam_jax._src.core.derived import over_batch
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.support import (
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
)
from expfam_jax._src.families.simplex import _CountsWithTotal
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


class Membership(constraints.Constraint):
    """A support for which NumPyro has no constraint, and so no map from the reals."""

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
    found = next((own for kind, own in _FIXED.items() if isinstance(support, kind)), None)
    if isinstance(support, Interval | Counts):
        found = _range(support, family)
    if isinstance(support, _CountsWithTotal):
        found = constraints.multinomial(family.hyper["trials"])
    if found is None:
        return Membership(family)
    rest = len(family.event_shape) - found.event_dim
    return constraints.independent(found, rest) if rest else found


def _range(support: Support, family: Family) -> Any:
    ends: Any = ends_of(support)
    low, high = (family.hyper[end] if isinstance(end, str) else end for end in ends)
    has_low, has_high = (_is_bound(end, family) for end in ends)
    if isinstance(support, Counts):
        if ends == (0, 1):
            return constraints.boolean
        return constraints.integer_interval(low, high) if has_high else constraints.integer_greater_than(low)
    if has_low and has_high:
        return constraints.interval(low, high)
    if has_high:
        return constraints.less_than(high)
    return constraints.greater_than_eq(low) if has_low else constraints.real


def _is_bound(end: Bound, family: Family) -> bool:
    """Return whether an end is finite. One that is traced is taken to be."""
    known = concrete(family.hyper[end]) if isinstance(end, str) else end
    return known is None or bool(np.isfinite(known).any())
