"""A process's memory. This imports no JAX, so that a peer's process can use it."""

import resource
import sys


def peak_bytes():
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
