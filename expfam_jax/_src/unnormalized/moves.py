"""The sites of a discrete support, and the settings that one site can take while the rest is held fixed.

Pseudo-likelihood conditions on the rest, and a Gibbs sampler draws from the same conditionals.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.canonical.definition import Definition, per_definition
from expfam_jax._src.canonical.support import Counts, Finite, Graphs, Permutations, value_of

# A longer range of counts is not listed, since most of it has no mass.
_MOST_LISTED = 64
_MOST_PAIRED = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Moves:
    """A site is an entry of x, a dyad of a graph, or two entries that swap or share a total.

    The methods that take x are written with `jax.numpy`, for use inside a row function. A setting may lead
    outside the support, as where variables have different numbers of states: `Form.in_support` tells.
    """

    shape: tuple[int, ...]
    """The shape of one observation."""
    places: np.ndarray
    """(sites, m): the entries of the flattened x that each site rewrites."""

    @property
    def sites(self) -> int:
        return len(self.places)

    @property
    def width(self) -> int | None:
        """How many settings a site has, or None for counts whose range is long or not fixed."""
        raise NotImplementedError

    def current(self, x: Array, site: Array) -> Array:
        """Return the setting that a site has: (m,)."""
        return x.ravel()[jnp.asarray(self.places)[site]]

    def setting(self, x: Array, site: Array, number: Array) -> Array:
        """Return a site's setting of this number: (m,). Exactly one number gives the current setting.

        Numbers run from 0 to below `width`. With no width, the number is the count in the site's first entry.
        """
        raise NotImplementedError

    def moved(self, x: Array, site: Array, number: Array) -> Array:
        """Return x with one site at the setting of this number."""
        setting = self.setting(x, site, number).astype(x.dtype)
        return x.ravel().at[jnp.asarray(self.places)[site]].set(setting).reshape(self.shape)

    def scatter(self, rng: np.random.Generator, count: int, hyper: Mapping[str, Any]) -> np.ndarray:
        """Return observations from all over the support, at known hyperparameters: (count, *shape)."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Listed(Moves):
    """Each site takes the same few settings."""

    values: np.ndarray
    """The settings, of shape (width, m)."""
    states: np.ndarray | None = None
    """For each site, how many of those it can take, if not all."""

    @property
    def width(self) -> int:
        return len(self.values)

    def setting(self, x: Array, site: Array, number: Array) -> Array:
        return jnp.asarray(self.values, x.dtype)[number]

    def scatter(self, rng: np.random.Generator, count: int, hyper: Mapping[str, Any]) -> np.ndarray:
        # Each observation has its own bias, so that there are sparse graphs as well as dense ones.
        levels = rng.random((count, self.sites)) ** np.exp(rng.normal(size=(count, 1)))
        states = self.width if self.states is None else self.states
        x = np.zeros((count, math.prod(self.shape)))
        x[:, self.places] = self.values[np.minimum(levels * states, states - 1).astype(int)]
        return x.reshape(count, *self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Swaps(Moves):
    """A site is two entries of a permutation. Setting 0 leaves them, and setting 1 swaps them."""

    @property
    def width(self) -> int:
        return 2

    def setting(self, x: Array, site: Array, number: Array) -> Array:
        pair = self.current(x, site)
        return jnp.where(number == 0, pair, pair[::-1])

    def scatter(self, rng: np.random.Generator, count: int, hyper: Mapping[str, Any]) -> np.ndarray:
        return rng.random((count, *self.shape)).argsort().astype(float)


@dataclasses.dataclass(frozen=True, eq=False)
class Counted(Moves):
    """Each entry is a count."""

    support: Any

    @property
    def width(self) -> None:
        return None

    def ends(self, hyper: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the least and the greatest count, for all entries or for each. Either may be infinite."""
        return _ends(self.support, hyper)

    def setting(self, x: Array, site: Array, number: Array) -> Array:
        return jnp.asarray(number, x.dtype)[None]

    def scatter(self, rng: np.random.Generator, count: int, hyper: Mapping[str, Any]) -> np.ndarray:
        low, high = (np.broadcast_to(end, (count, *self.shape)) for end in self.ends(hyper))
        low = np.where(np.isfinite(low), np.ceil(low), np.minimum(np.floor(high), 4) - 8)
        return np.minimum(low + rng.geometric(0.2, (count, *self.shape)) - 1, np.floor(high))


@dataclasses.dataclass(frozen=True, eq=False)
class Shared(Counted):
    """The counts have a fixed total. A site is a pair of them, and its settings keep the pair's sum."""

    def setting(self, x: Array, site: Array, number: Array) -> Array:
        return jnp.stack([jnp.asarray(number, x.dtype), jnp.sum(self.current(x, site)) - number])

    def scatter(self, rng: np.random.Generator, count: int, hyper: Mapping[str, Any]) -> np.ndarray:
        shares = rng.dirichlet(np.ones(self.shape), count)
        return rng.multinomial(int(self.ends(hyper)[1]), shares).astype(float)


@per_definition
def moves_of(definition: Definition) -> Moves | None:
    """Return the moves on a family's support, or None if it is not discrete or not declared.

    A support that is defined elsewhere in the library describes itself by one of three attributes:

    - `_states` is the number of states of each entry, which are numbered from 0.
    - `_total` names the hyperparameter to which its counts add up.
    - `_pieces` lists the factors of a product, as for `fields_of`.
    """
    support: Any = definition.support
    shape = definition.event_shape
    entries = np.arange(math.prod(shape), dtype=np.int32)
    if isinstance(support, Graphs):
        rows, columns = support._dyads()
        places = np.stack([rows * support.n + columns, columns * support.n + rows], 1, dtype=np.int32)
        places = places[:, :1] if support.directed else places
        return Listed(shape, places, np.outer([0.0, 1.0], np.ones(places.shape[1])))
    if isinstance(support, Permutations):
        return Swaps(shape, _pairs(support.n))
    if isinstance(support, Finite) or (isinstance(support, Counts) and support._count() <= _MOST_LISTED):
        values = support._members().reshape(-1, math.prod(support.event_shape))
        return Listed(shape, entries.reshape(-1, values.shape[1]), values)
    if _holds_counts(support, definition.example_hyper):
        return Counted(shape, entries[:, None], support)
    if hasattr(support, "_states"):
        states = np.array(support._states)
        return Listed(shape, entries[:, None], np.arange(float(states.max()))[:, None], states)
    if hasattr(support, "_total"):
        return Shared(shape, _pairs(len(entries)), Counts(0, support._total))
    return None


def _holds_counts(support: Any, hyper: Mapping[str, Any]) -> bool:
    if getattr(support, "_pieces", None) is None:
        return isinstance(support, Counts)
    return all(_holds_counts(part, part_hyper) for part, _, part_hyper in support._pieces(hyper))


def _ends(support: Any, hyper: Mapping[str, Any]) -> Any:
    if isinstance(support, Counts):
        return tuple(value_of(end, hyper) for end in (support.start, support.last))
    ends = [
        [xp.broadcast_to(end, shape).ravel() for end in _ends(part, part_hyper)]
        for part, shape, part_hyper in support._pieces(hyper)
    ]
    return tuple(map(xp.concatenate, zip(*ends, strict=True)))


def _pairs(size: int) -> np.ndarray:
    if size > _MOST_PAIRED:
        raise ValueError(
            f"Moves on pairs take at most {_MOST_PAIRED:,} entries, but x has {size:,}. Use fewer."
        )
    return np.stack(np.triu_indices(size, 1), 1, dtype=np.int32)
