"""Work on the host's blocks in several threads. NumPy's own loops use one core, but release the GIL.

Handing the GIL over takes tens of microseconds, so this pays only for blocks of large arrays: those of a
batch of models, or of a sum over many rows.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from expfam_jax._src.base import lanes
from expfam_jax._src.base.backend import host

_Item = TypeVar("_Item")
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")

# Each thread holds a block in memory, and they all take turns at the Python between NumPy's loops.
_MOST_WORKERS = 8
# BLAS's thread count belongs to the process, so one caller at a time may change it.
_IN_USE = threading.Lock()


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.lru_cache(maxsize=1)
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """Keep the threads, since each new one gets memory of its own. A forked `process` inherits none."""
    return ThreadPoolExecutor(workers)


def map_in_threads(
    function: Callable[[_Item], _Part], items: Iterable[_Item], consume: Callable[[Iterator[_Part]], _Result]
) -> _Result:
    """Return `consume(map(function, items))` on the host, with as many threads as BLAS is allowed.

    BLAS gives up its threads meanwhile, or they would compete with these. Only `function` runs in other
    threads, and its results come in order. A call from inside another, or inside a `vmap`, uses none.
    """
    items = iter(items)
    first = collections.deque(itertools.islice(items, 2))
    # The first items are popped, so that their memory is freed like that of the others.
    several, items = len(first) > 1, itertools.chain((first.popleft() for _ in range(len(first))), items)
    if not several or lanes.active.scope.rank or not _IN_USE.acquire(blocking=False):
        return consume(map(function, items))
    try:
        cores = min((library.num_threads for library in _blas().lib_controllers), default=1)
        if (workers := min(cores, _MOST_WORKERS)) < 2:
            return consume(map(function, items))
        with _blas().limit(limits=cores // workers):
            results = _results(_pool(os.getpid(), workers), host()(function), items, 2 * workers)
            with contextlib.closing(results):
                return consume(results)
    finally:
        _IN_USE.release()


def _results(pool: ThreadPoolExecutor, function: Callable, items: Iterator, ahead: int) -> Generator:
    """Do as `pool.map` does, but take only a few items `ahead` of the result that is due."""
    pending = collections.deque[Future]()
    try:
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:  # An error or Ctrl-C does not wait for the blocks.
        for future in pending:
            future.cancel()
