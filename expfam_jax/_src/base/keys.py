"""Read random keys, and draw numbers from them without compiling a program for each count.

`Seed` and `padded_draws` use JAX's generator, `generator` uses NumPy's, and `Draws` uses a hash function that
runs on both backends. The three give different numbers for the same key.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import SHORT_BLOCK, round_up, row_function
from expfam_jax._src.base.pytree import pytree, static


def read_request(key: Any, shape: Any) -> tuple[Array, tuple[int, ...]]:
    """Check the arguments of a sampling method. Return one typed key, and the draws' shape as a tuple."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and np.ndim(key):
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"key is {key!r}, but must be a random key, such as jax.random.key(0). It comes first."
        )
    if key.ndim:
        raise ValueError(f"key has shape {key.shape}, but must be one key. Pass shape= for many draws.")
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ValueError(f"shape is {shape}, but must hold whole numbers from 0, such as (1000,).")
    return key, tuple(map(int, sizes))


def key_words(key: Any) -> Any:
    """Return the 32-bit integers of a key. None stands for `jax.random.key(0)`, and compiles nothing."""
    return (
        np.zeros(2, np.uint32) if key is None else xp.asarray(jax.random.key_data(read_request(key, ())[0]))
    )


def generator(key: Any) -> np.random.Generator:
    """Return a NumPy generator seeded by a key, or by the default key for None."""
    return np.random.default_rng(np.asarray(key_words(key)))


def read_key_or_none(key: Any) -> Array | None:
    """Return one typed key, or None. Use it to put off making the default key until something is drawn."""
    return None if key is None else read_request(key, ())[0]


def read_optional_key(key: Any) -> Array:
    """Return one typed key. None stands for `jax.random.key(0)`."""
    return read_request(jax.random.key(0) if key is None else key, ())[0]


@pytree
class Seed:
    """A random key stored as plain integers, so that the host can pass it to a row function.

    The row function makes the draw with a given index, so one program serves any number of draws.
    """

    data: Array
    impl: Any = static()

    def key(self, index: Array) -> Array:
        """Return the key of the draw with this index."""
        return jax.random.fold_in(jax.random.wrap_key_data(self.data, impl=self.impl), index)

    @row_function
    def uniforms(self, index: Array, attempt: Any, *, size: int, dtype: Any) -> Array:
        """Return numbers strictly between 0 and 1, for one attempt at one draw."""
        uniform = jax.random.uniform(jax.random.fold_in(self.key(index), attempt), (size,), dtype)
        return uniform + jnp.finfo(dtype).eps / 2


def seed_of(key: Array) -> Seed:
    return Seed(jax.random.key_data(key), jax.random.key_impl(key))


def padded_draws(
    sampler: Callable[..., Array], key: Array | None, shape: tuple[int, ...], dtype: Any
) -> Array:
    """Return random numbers of this shape from one of JAX's samplers, such as `jax.random.normal`.

    Their count is rounded up and the extra ones are dropped, so that nearby counts share one program.
    """
    count = math.prod(shape)
    draws = sampler(read_optional_key(key), (round_up(count, SHORT_BLOCK),), dtype)
    return xp.asarray(draws)[:count].reshape(shape)


def permutation(key: Array | None, count: int) -> Array:
    """Return `jax.random.permutation(key, count)`. Each round sorts by random integers, which may tie."""
    key, order = read_optional_key(key), xp.arange(count)
    for _ in range(math.ceil(3 * math.log(count) / math.log(2**32))):
        key, fresh = jax.random.split(key)
        order = order[xp.argsort(padded_draws(jax.random.bits, fresh, (count,), np.uint32), stable=True)]
    return order


def scrambled(seed: Array, count: int) -> Array:
    """Return `count` distinct pseudo-random 32-bit integers, which are the same on both backends.

    They are a counter hashed by MurmurHash3's finaliser. That is plain integer arithmetic, so the host need
    not compile it for each count.
    """
    bits = xp.arange(count, dtype=np.uint32)
    for offset in np.uint32(0x9E3779B9), seed.astype(np.uint32):
        bits = bits + offset
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits


def as_uniform(bits: Array, dtype: Any, digits: int = 23) -> Array:
    """Return numbers strictly between 0 and 1, from the leading binary `digits` of `scrambled` integers."""
    return ((bits >> (32 - digits)).astype(dtype) + 0.5) / 2.0**digits


class Draws:
    """A stream of pseudo-random numbers that is the same on both backends and compiles nothing.

    `words` come from `key_words`, and `number` selects one of the key's streams, such as that of one restart
    of EM. Each call advances the stream.
    """

    def __init__(self, words: Array, number: Array, dtype: np.dtype) -> None:
        self._seed, self._dtype = xp.asarray(number).astype(np.uint32), dtype
        for word in words:
            self._seed = scrambled(self._seed, 1)[0] ^ word

    def uniform(self, *shape: int) -> Array:
        bits = scrambled(self._seed, 1 + math.prod(shape))
        self._seed = bits[0]
        return as_uniform(bits[1:], self._dtype).reshape(shape)

    def normal(self, *shape: int) -> Array:
        return xp.ndtri(self.uniform(*shape))
