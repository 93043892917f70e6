"""What depends on the device: how much to work on at a time."""

import math
from typing import Any

import jax

from expfam_jax._src.base.backend import xp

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
