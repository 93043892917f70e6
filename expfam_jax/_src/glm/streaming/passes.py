"""Add up functions of the rows over a pass, reading the data as few times as can be."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import full_precision, is_traced
from expfam_jax._src.base.extras import require
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.streaming.batches import Batches, Chunk


class View(Protocol):
    """A way to see a block of rows, as a pytree."""

    def open(self, data: Data) -> Any: ...


class Request(NamedTuple):
    """The sum over blocks, or the `largest`, of `function(view.open(block), *args)`."""

    function: Callable[..., Any]
    view: View
    args: tuple = ()
    largest: bool = False

    def key(self) -> Any:
        leaves, structure = jax.tree.flatten((self.view, self.args))
        if is_traced(leaves):
            return None
        digest = hashlib.blake2b(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
        return self.function, structure, digest


class _Wanted(Exception):
    """Ends a rider's run at the first request that no pass has answered yet."""


class Passes:
    """Answers requests. Each pass also answers those that were planned, and the next of each rider."""

    def __init__(self, batches: Batches, progress: bool) -> None:
        self.batches, self.count = batches, 0
        self._bar = require("tqdm.auto", "progress").tqdm(unit=" rows", unit_scale=True) if progress else None
        self._planned: list[Request] = []
        self._riders: list[Callable[[], Any]] = []
        self._answers: dict[Any, Any] = {}
        self._guessed: Any = None
        self._listening = False
        self._seen: tuple[int, int] | None = None
        self._precision = jax.config.values["jax_default_matmul_precision"]

    @contextlib.contextmanager
    def as_called(self) -> Iterator[None]:
        """Run the user's own code under their settings, and not those of the loops that ask for passes."""
        with jax.disable_jit(False), jax.default_matmul_precision(self._precision):
            yield

    def _chunks(self) -> Iterator[Chunk]:
        chunks = self.batches.chunks()
        while True:
            with self.as_called():
                if (chunk := next(chunks, None)) is None:
                    return
            yield chunk

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def plan(self, *requests: Request) -> None:
        """Have the next pass answer these too."""
        self._planned += [request for request in requests if request.key() not in self._answers]

    def guess(self, request: Request) -> None:
        """Like `plan`, for a request that may never be made. Only the latest guess's answer is kept.

        A rider's are all kept, since it starts again on each pass.
        """
        if not self._listening and (key := request.key()) not in (self._guessed, *self._answers):
            self._answers.pop(self._guessed, None)
            self._planned = [own for own in self._planned if own.key() != self._guessed]
            self._guessed = key
        self.plan(request)

    @contextlib.contextmanager
    def carrying(self, rider: Callable[[], Any]) -> Iterator[None]:
        """Let `rider` get one request further with each pass, so that calling it afterwards needs few."""
        self._riders.append(rider)
        yield
        self._riders.remove(rider)

    def total(self, request: Request) -> Any:
        if (key := request.key()) in self._answers:
            return self._answers[key]
        if self._listening:
            raise _Wanted(request)
        others, self._planned = [*self._of_riders(), *self._planned], []
        extra = {own: other for other in others if (own := other.key()) not in (key, *self._answers)}
        found, *rest = self._answer([request, *extra.values()])
        self._answers.update(zip(extra, rest, strict=True))
        return found

    def _of_riders(self) -> list[Request]:
        wanted, self._listening = [], True
        for rider in self._riders:
            try:
                rider()
            except _Wanted as stop:
                wanted.append(stop.args[0])
        self._listening = False
        return wanted

    def _answer(self, requests: list[Request]) -> list[Any]:
        def start(chunk: Chunk) -> list[Any]:
            return [_evaluate(own.function, own.view, chunk.data, own.args) for own in requests]

        totals: list[Any] = []
        for _, parts in self.over_chunks(start):
            totals = [
                jax.tree.map(functools.partial(_combine, request.largest), part, *totals[k : k + 1])
                for k, (request, part) in enumerate(zip(requests, parts, strict=True))
            ]
        return jax.tree.map(lambda total, part: jnp.asarray(total, part.dtype), totals, parts)

    def over_chunks(self, start: Callable[[Chunk], Any]) -> Iterator[tuple[Chunk, Any]]:
        """Make a pass. Each result is yielded a block late, so the device works while the next is read."""
        self.count += 1
        if self._bar is not None:
            self._bar.set_description(f"pass {self.count}", refresh=False)
            self._bar.reset(total=self._seen and self._seen[0])
        rows, digest, waiting = 0, 0, []
        for chunk in self._chunks():
            with jax.disable_jit(False):
                waiting.append((chunk, start(chunk), _digest(chunk.data, np.int32(chunk.rows))))
            rows += chunk.rows
            if self._seen is not None and rows > self._seen[0]:
                break
            if self._bar is not None:
                self._bar.update(chunk.rows)
            if len(waiting) > 1:
                digest += int(waiting[0][2])
                yield waiting.pop(0)[:2]
        self._check(rows, (digest + sum(int(last[2]) for last in waiting)) % 2**32)
        yield from (last[:2] for last in waiting)

    def _check(self, rows: int, digest: int) -> None:
        first, known = self._seen = self._seen or (rows, digest)
        if not rows:
            raise ValueError(
                f"batches() yielded nothing on pass {self.count}, so its iterator is exhausted. It must "
                "start anew on each call: open the file, or make the generator, inside it."
            )
        if (rows, digest) != (first, known):
            how = "other values" if rows == first else "more rows" if rows > first else f"only {rows:,} rows"
            raise ValueError(
                f"The data changed between passes: the first had {first:,} rows, and pass {self.count} has "
                f"{how}. batches() must yield the same rows each time, in any order. Seed anything random "
                "inside it, and read a copy of any file that is being written."
            )


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _evaluate(function: Callable[..., Any], view: View, data: Data, args: tuple) -> Any:
    return function(view.open(data), *args)


def _combine(largest: bool, part: Array, total: Any = None) -> Any:
    """Add in double precision, where a sum over a million blocks keeps a single one's digits."""
    traced = isinstance(part, jax.core.Tracer)
    own = part if traced else np.asarray(part, np.float64)
    with np.errstate(all="ignore"):
        return own if total is None else np.maximum(total, own) if largest else total + own


@jax.jit
def _digest(data: Data, count: Array) -> Array:
    """Return a sum of the rows' hashes, which their order does not change."""

    def mix(words: Array) -> Array:
        words = (words ^ (words >> 16)) * np.uint32(0x9E3779B1)
        return words ^ (words >> 15)

    rows: Any = 0
    for salt, leaf in enumerate(jax.tree.leaves(data)):
        words = lax.bitcast_convert_type(leaf, jnp.uint32).reshape(len(leaf), -1)
        places = mix(np.arange(1, words.shape[1] + 1, dtype=np.uint32) + np.uint32(salt << 24))  # type: ignore[arg-type]
        rows = mix(rows + jnp.sum(mix(words + places[None]), axis=1, dtype=jnp.uint32))
    return jnp.sum(jnp.where(jnp.arange(len(rows)) < count, rows, 0), dtype=jnp.uint32)
