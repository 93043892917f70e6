"""The supports of families that are made from others."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.summary import is_usable
from expfam_jax._src.canonical.support import (
    Counts,
    Finite,
    PositiveDefinite,
    Simplex,
    Support,
    ends_of,
)

Test = Callable[[Array, Mapping[str, Any]], Array]
"""A function from one observation and the hyperparameters to whether the observation is in the support."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Region(Support):
    """The observations that pass a test. It has no quadrature rule, so nothing can be integrated over it."""

    test: Test
    shape: tuple[int, ...]
    description: str
    ends: Sequence[str]
    directions: np.ndarray | None
    _pieces: Callable[[Mapping[str, Any]], list[tuple]] | None = None
    """For a product, it maps the hyperparameters to each part's support, shape and hyperparameters."""

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.shape

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return _each(self.test, x, hyper, len(self.shape))

    def _describe(self) -> str:
        return self.description

    def _hyper_names(self) -> list[str]:
        return list(self.ends)

    def __repr__(self) -> str:
        return f"<{self.description}>"


def _each(test: Test, x: Array, hyper: Mapping[str, Any], rank: int) -> Array:
    """Map a test of one observation, which has `rank` axes, over the leading axes of x."""
    axes = ",".join(f"axis{axis}" for axis in range(rank))
    return jnp.vectorize(lambda one: test(one, hyper), signature=f"({axes})->()")(x)


def narrowed(support: Support, test: Test, rank: int, description: str, ends: Sequence[str]) -> Support:
    """Return the subset of `support` that passes `test`.

    The result subclasses the support's type, so it is integrated in the same way.
    """
    kind: Any = type(support)

    class Narrowed(kind):
        def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
            return support._holds(x, hyper) & _each(test, x, hyper, rank)

        def _describe(self) -> str:
            return f"{support._describe()}, {description}"

        def _hyper_names(self) -> list[str]:
            return list(dict.fromkeys([*support._hyper_names(), *ends]))

        def __repr__(self) -> str:
            return repr(support)

    return Narrowed(**vars(support))


def admits(form: Form, x: Array) -> Array:
    """Return whether x is possible: by the family's support, or if it declares none, by its `T` and `h`."""
    return is_usable(form, x) if form.definition.support is None else form.in_support(x)


def describe(label: str, support: Support | None) -> str:
    """Describe a support, in words that complete the sentence 'It takes ...'."""
    return f"what {label} does" if support is None else support._describe()


def directions(support: Support | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the directions in which a flat observation varies continuously, or None if they are unknown.

    There is a column for each coordinate that the density is with respect to, and that coordinate is the
    column's first nonzero entry. A discrete support has no columns.
    """
    identity = np.eye(math.prod(shape))
    if isinstance(support, Region):
        return support.directions
    if isinstance(support, Counts | Finite):
        return identity[:, :0]
    if isinstance(support, Simplex) and shape == support.event_shape:
        return identity[:, :-1] - identity[:, -1:]
    if isinstance(support, PositiveDefinite) and shape == support.event_shape:
        rows, columns = np.triu_indices(support.d)
        return np.maximum(identity[:, rows * support.d + columns], identity[:, columns * support.d + rows])
    return None if ends_of(support) is None else identity
