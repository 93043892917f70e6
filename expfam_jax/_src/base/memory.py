"""Refuse work that cannot fit in memory, before anything is allocated."""

import contextlib
import functools
import os
from pathlib import Path

import jax
import numpy as np

from expfam_jax._src.base.hardware import accelerated
from expfam_jax._src.base.meshes import pieces_of

_ASSUMED_BYTES = 16e9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The rest is left for the data, the compiler and other programs.
_SHARE = 0.6


@functools.cache
def capacity() -> float:
    """Return the bytes that the default device has: an accelerator's, a container's or the machine's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits, default=_ASSUMED_BYTES)


def shares_of(rows: int) -> int:
    """Return over how many separate memories these rows are spread. A host's CPU devices have only one."""
    return min(pieces_of(rows), jax.device_count() if accelerated() else jax.process_count())


def check_memory(numbers: float, dtype: np.dtype, work: str, remedy: str) -> None:
    """Raise if `work`, which holds this many numbers at once, needs too much memory."""
    needed, allowed = numbers * np.dtype(dtype).itemsize, _SHARE * capacity()
    if needed > allowed:
        raise ValueError(
            f"{work} needs about {needed / 1e9:,.0f} GB, but may use only {allowed / 1e9:,.0f} GB, "
            f"{_SHARE:.0%} of this device's memory. {remedy}"
        )
