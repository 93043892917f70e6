"""What depends on the device: how much to work on at a time, and how large arrays get there."""

import itertools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from expfam_jax._src.base.backend import xp

# XLA uses the host's memory in place if it is aligned to this many bytes.
_ALIGNMENT = 64
_LARGE = 2**21
_MOST_THREADS = 8
# On the host each block costs a few hundred calls from Python.
_HOST_BLOCK = 2**19


def accelerated() -> bool:
    """Return whether programs run on a GPU or a TPU."""
    device = jax.default_device.value
    return not xp.on_host and getattr(device, "platform", device or jax.default_backend()) != "cpu"


def entries(arrays: list[Any]) -> int:
    """Return how many numbers these arrays, frames and sparse matrices hold."""
    return sum(getattr(array, "nnz", None) or math.prod(array.shape) for array in arrays)


def block_size(in_cache: int, accelerator: int = 2**24) -> int:
    """Return how many entries to work on at a time: a CPU's should stay in cache, and a GPU needs many."""
    return max(in_cache, _HOST_BLOCK if xp.on_host else accelerator if accelerated() else 0)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that the CPU can take without a copy."""
    raw = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def on_device(array: Any, dtype: np.dtype) -> Any:
    """Return a large NumPy array as the CPU's own, in this precision, and anything else as it is.

    JAX's own copy takes four times as long as NumPy's on two threads, and a cast would be a second one.
    """
    if not isinstance(array, np.ndarray) or array.size < _LARGE or accelerated() or xp.on_host:
        return array
    copy = aligned_zeros(array.shape, dtype)

    def fill(rows: slice) -> None:
        with np.errstate(over="ignore"):  # What overflows is inf, and is reported with its row.
            copy[rows] = array[rows]

    # Short pieces also keep the transposition of a data frame's columns in cache.
    ends = np.linspace(0, len(array), 16 * array.size // _LARGE + 1, dtype=int)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(fill, itertools.starmap(slice, itertools.pairwise(ends))))
    return jax.device_put(copy, may_alias=True)
