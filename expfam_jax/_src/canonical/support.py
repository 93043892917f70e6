"""Supports, which are the sets of a family's possible observations."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast, epsilon
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.text import number, read_flag
from expfam_jax._src.special.matrices import factorise

Bound = float | str
"""A number, or the name of the hyperparameter that holds it."""

_HUGE = 64


class Support:
    """The base class of supports, which are the sets of possible observations.

    Outside a family's support, log p is −inf, and fitting such an observation is an error.

    >>> isinstance(ef.families.Poisson().support, ef.support.Support)
    True
    """

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    def contains(self, x: Any, **hyper: Any) -> Array:
        """Return whether each observation belongs to the set. NaN and ±inf never do.

        >>> ef.support.Counts().contains([2, 2.5, -1]).tolist()
        [True, False, False]

        Args:
            x: observations, of shape (..., *event_shape).
            **hyper: the values of any hyperparameters that the set's bounds name.

        Returns:
            Booleans, of shape (...).
        """
        x = as_numbers(x, "x")
        x, rank = jnp.asarray(cast(x, float_type(x))), len(self.event_shape)
        if x.shape[x.ndim - rank :] != self.event_shape:
            raise ValueError(f"x has shape {x.shape}, but must end in the shape {self.event_shape}.")
        return jnp.all(jnp.isfinite(x), axis=tuple(range(-rank, 0))) & self._holds(x, hyper)

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        """Return whether each finite observation belongs to the set."""
        raise NotImplementedError

    def _describe(self) -> str:
        """Finish the sentence 'Poisson takes ...'."""
        raise NotImplementedError

    def _hyper_names(self) -> list[str]:
        """Return the names of the hyperparameters that the bounds refer to."""
        return [value for value in vars(self).values() if isinstance(value, str)]

    def _count(self) -> float:
        """Return the number of members, which is infinite if it is huge or depends on a hyperparameter."""
        return math.inf

    def _members(self) -> np.ndarray:
        """Return all the members, along the first axis."""
        raise NotImplementedError


def value_of(bound: Bound, hyper: Mapping[str, Any]) -> Any:
    """Return an end of a support, which may be the name of a hyperparameter."""
    if isinstance(bound, str) and bound not in hyper:
        raise ValueError(f"This support ends at the hyperparameter {bound!r}. Pass {bound}=... as well.")
    return hyper[bound] if isinstance(bound, str) else bound


def _show(bound: Bound) -> str:
    return bound if isinstance(bound, str) else number(bound)


def _store_bounds(support: Support, lower: str, upper: str) -> None:
    """Store both ends as hashable values, and check their order."""
    low, high = (b if isinstance(b, str) else float(b) for b in (vars(support)[lower], vars(support)[upper]))
    if isinstance(low, float) and isinstance(high, float) and not low <= high:
        raise ValueError(f"{lower} is {low} and {upper} is {high}, so the support is empty. Swap them.")
    vars(support).update({lower: low, upper: high})


def check_size(name: str, value: Any, least: int) -> int:
    """Return a number of classes or dimensions, which must be a plain integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be an integer of at least {least}.")
    return int(value)


def _slack(x: Array) -> float:
    """Return the error allowed in an equality. It is wide enough for data that were rounded to float32."""
    return max(1e-5, 4 * math.sqrt(x.shape[-1]) * epsilon(x))


@dataclasses.dataclass(frozen=True)
class Reals(Support):
    """The real line. With an `event_shape`, each entry of an observation ranges over it.

    >>> ef.support.Reals().contains([-2.5, jnp.inf, jnp.nan]).tolist()
    [True, False, False]
    """

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return jnp.array(True)

    def _describe(self) -> str:
        return "finite numbers"


@dataclasses.dataclass(frozen=True)
class Circle(Reals):
    """Angles in radians. Any finite number is a valid angle.

    >>> ef.support.Circle().contains([-1.0, 7.0, jnp.inf]).tolist()
    [True, True, False]
    """

    def _describe(self) -> str:
        return "finite angles in radians"


@dataclasses.dataclass(frozen=True)
class Positive(Support):
    """The numbers above 0.

    >>> ef.support.Positive().contains([2.5, 0.0, -1.0]).tolist()
    [True, False, False]
    """

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return x > 0

    def _describe(self) -> str:
        return "numbers above 0"


@dataclasses.dataclass(frozen=True)
class ZeroOrPositive(Support):
    """The numbers above 0, and a point mass at 0, which an integral would miss."""

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return x >= 0

    def _describe(self) -> str:
        return "0 and numbers above it"


@dataclasses.dataclass(frozen=True)
class Interval(Support):
    """The real numbers from `low` to `high`, both included.

    >>> ef.support.Interval(0, "limit").contains([0.0, 2.0, 2.5], limit=2.0).tolist()
    [True, True, False]

    Args:
        low: a number, which may be −inf, or the name of one of the family's hyperparameters.
        high: a number, which may be inf, or the name of a hyperparameter.
    """

    low: Bound
    high: Bound

    def __post_init__(self) -> None:
        _store_bounds(self, "low", "high")

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return (x >= value_of(self.low, hyper)) & (x <= value_of(self.high, hyper))

    def _describe(self) -> str:
        return f"numbers from {_show(self.low)} to {_show(self.high)}"


@dataclasses.dataclass(frozen=True)
class Counts(Support):
    """The whole numbers from `start` to `last`, both included.

    >>> ef.support.Counts(1, 6).contains([0, 6, 2.5]).tolist()
    [False, True, False]

    Args:
        start: a number, or the name of one of the family's hyperparameters.
        last: a number, or the name of a hyperparameter. By default the counts have no upper bound.
    """

    start: Bound = 0
    last: Bound = math.inf

    def __post_init__(self) -> None:
        _store_bounds(self, "start", "last")

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return (x == jnp.floor(x)) & (x >= value_of(self.start, hyper)) & (x <= value_of(self.last, hyper))

    def _describe(self) -> str:
        end = "" if self.last == math.inf else f" to {_show(self.last)}"
        return f"whole numbers from {_show(self.start)}{end}"

    def _count(self) -> float:
        return math.inf if self._hyper_names() else float(np.floor(self.last) - np.ceil(self.start) + 1)

    def _members(self) -> np.ndarray:
        return np.ceil(self.start) + np.arange(self._count())


@dataclasses.dataclass(frozen=True)
class Finite(Support):
    """A finite set, given by listing its members.

    >>> ef.support.Finite([-1, 1]).contains([-1, 0, 1]).tolist()
    [True, False, True]

    Args:
        values: the members, which are finite numbers, or arrays that all have one shape.
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        values = np.asarray(as_numbers(list(self.values), "values"), float)
        if not len(values) or not np.isfinite(values).all():
            raise ValueError("values must list at least one value, and all must be finite.")
        vars(self)["values"] = _nested_tuples(values.tolist())

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return np.shape(self.values[0])

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        rank = len(self.event_shape)
        x = jnp.expand_dims(x, -rank - 1)
        values = jnp.array(self.values, x.dtype, ndmin=x.ndim)
        return jnp.any(jnp.all(x == values, axis=tuple(range(-rank, 0))), axis=-1)

    def _describe(self) -> str:
        return f"the values {number(self.values)}"

    def _count(self) -> float:
        return len(set(self.values))

    def _members(self) -> np.ndarray:
        return np.unique(np.array(self.values), axis=0)


def _nested_tuples(value: Any) -> Any:
    return tuple(map(_nested_tuples, value)) if isinstance(value, list) else value


class _Sized(Support):
    """A set of vectors or square matrices, whose one field is their size."""

    _axes: ClassVar[int] = 1

    def __post_init__(self) -> None:
        vars(self).update({name: check_size(name, size, 1) for name, size in vars(self).items()})

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return tuple(vars(self).values()) * self._axes


@dataclasses.dataclass(frozen=True)
class Simplex(_Sized):
    """Vectors of proportions, whose sum is within 1e-5 of 1.

    >>> ef.support.Simplex(2).contains([[0.25, 0.75], [0.5, 0.6]]).tolist()
    [True, False]

    Args:
        k: the number of proportions. An observation has shape (k,).
    """

    k: int

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return jnp.all(x >= 0, axis=-1) & (jnp.abs(jnp.sum(x, axis=-1) - 1) <= _slack(x))

    def _describe(self) -> str:
        return f"{self.k} proportions that sum to 1"


@dataclasses.dataclass(frozen=True)
class Sphere(_Sized):
    """Unit vectors, whose length is within 1e-5 of 1.

    >>> ef.support.Sphere(2).contains([[0.6, 0.8], [1.0, 1.0]]).tolist()
    [True, False]

    Args:
        d: the number of entries. An observation has shape (d,).
    """

    d: int

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return jnp.abs(jnp.sqrt(jnp.sum(x**2, axis=-1)) - 1) <= _slack(x)

    def _describe(self) -> str:
        return f"unit vectors of {self.d} entries"


@dataclasses.dataclass(frozen=True)
class PositiveDefinite(_Sized):
    """Symmetric positive definite matrices.

    >>> bool(ef.support.PositiveDefinite(2).contains([[2.0, 1.0], [1.0, 2.0]]))
    True

    Args:
        d: the number of rows. An observation has shape (d, d).
    """

    d: int
    _axes = 2

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return jnp.vectorize(is_positive_definite, signature="(d,d)->()")(x)

    def _describe(self) -> str:
        return f"symmetric positive definite {self.d} × {self.d} matrices"


@dataclasses.dataclass(frozen=True)
class Permutations(_Sized):
    """Vectors that hold each of 0, ..., `n` − 1 once.

    >>> ef.support.Permutations(3).contains([[2, 0, 1], [1, 2, 3]]).tolist()
    [True, False]

    Args:
        n: the number of items. An observation has shape (n,).
    """

    n: int

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        return jnp.all(jnp.sort(x, axis=-1) == jnp.array(np.arange(self.n), x.dtype, ndmin=x.ndim), axis=-1)

    def _describe(self) -> str:
        return f"vectors that hold each of 0 to {self.n - 1} once"

    def _count(self) -> float:
        return math.factorial(self.n) if self.n < _HUGE else math.inf

    def _members(self) -> np.ndarray:
        return np.fromiter(itertools.permutations(range(self.n)), np.dtype((np.int8, (self.n,))))


@dataclasses.dataclass(frozen=True)
class Graphs(Support):
    """Adjacency matrices of 0s and 1s on `n` nodes, with 0 on the diagonal, and symmetric unless `directed`.

    >>> ef.support.Graphs(2).contains([[[0, 1], [1, 0]], [[0, 1], [0, 0]]]).tolist()
    [True, False]

    Args:
        n: the number of nodes. An observation has shape (n, n).
        directed: whether an edge from i to j differs from one from j to i.
    """

    n: int
    directed: bool = False

    def __post_init__(self) -> None:
        vars(self).update(n=check_size("n", self.n, 2), directed=read_flag(self.directed, "directed"))

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self.n, self.n

    def _holds(self, x: Array, hyper: Mapping[str, Any]) -> Array:
        allowed = (x == 0) | ((x == 1) & jnp.array(~jnp.eye(self.n, dtype=bool), ndmin=x.ndim))
        return jnp.all(allowed if self.directed else allowed & (x == x.mT), axis=(-2, -1))

    def _describe(self) -> str:
        kind = "" if self.directed else "symmetric "
        return f"{kind}{self.n} × {self.n} matrices of 0s and 1s, with 0 on the diagonal"

    def _dyads(self) -> tuple[np.ndarray, ...]:
        """Return the row and the column of each possible edge."""
        return np.nonzero(~np.eye(self.n, dtype=bool)) if self.directed else np.triu_indices(self.n, 1)

    def _count(self) -> float:
        dyads = self.n * (self.n - 1) // (1 if self.directed else 2)
        return 2**dyads if dyads < _HUGE else math.inf

    def _members(self) -> np.ndarray:
        rows, columns = self._dyads()
        graphs = np.zeros((2 ** len(rows), self.n, self.n), np.int8)
        graphs[:, rows, columns] = every_choice(2, len(rows))
        return graphs if self.directed else graphs + graphs.swapaxes(1, 2)


def ends_of(support: Support | None) -> tuple[Bound, Bound] | None:
    """Return the ends of a range of numbers, or None for any other support."""
    if isinstance(support, Counts):
        return support.start, support.last
    if isinstance(support, Interval):
        return support.low, support.high
    if isinstance(support, Reals | Positive):
        high = math.pi if isinstance(support, Circle) else math.inf
        return 0.0 if isinstance(support, Positive) else -high, high
    return None


def every_choice(options: int, entries: int) -> np.ndarray:
    """Return every row of `entries` numbers below `options`, in dictionary order."""
    rows = np.arange(options**entries, dtype=np.int32)[:, None]
    return rows // options ** np.arange(entries, dtype=np.int32)[::-1] % options


def is_positive_definite(matrix: Array) -> Array:
    """Return whether one matrix is symmetric, to rounding, and positive definite."""
    scale = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
    symmetric = jnp.all(jnp.abs(matrix - matrix.T) <= _slack(matrix) * jnp.outer(scale, scale))
    return symmetric & jnp.all(factorise(matrix)[1] > 0)
