"""Lay sequences out in blocks of shape (T, lanes). The host uses few shapes, so that it compiles little."""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import LONG_BLOCK, SHORT_BLOCK, round_up
from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.base.meshes import pieces_of
from expfam_jax._src.chain.inputs import live_positions
from expfam_jax._src.crf.blocks import Block

# The number of positions in a block on an accelerator. A CPU uses fewer, to keep the recursion in cache.
_MOST_POSITIONS = 2**19
_UPDATES_A_PASS = 256
_LEAST_STEPS, _LEAST_ONLINE_STEPS = 64, 16


def _split_lanes(lanes: int, most: int) -> tuple[int, int]:
    """Return a number of blocks, and of lanes in each."""
    blocks = -(-lanes // max(most, 1))
    return blocks, -(-lanes // blocks)


def _online_lanes(lanes: int, steps: int, widest: int = LONG_BLOCK) -> tuple[int, int]:
    """Split the lanes for training that makes an update for each block."""
    return _split_lanes(lanes, min(LONG_BLOCK // steps, lanes // _UPDATES_A_PASS, widest))


def _fixed_lanes(lanes: int, steps: int, widest: int = LONG_BLOCK) -> tuple[int, int]:
    """Split the lanes into blocks of one of two sizes."""
    positions = SHORT_BLOCK if lanes * steps <= LONG_BLOCK // 2 else LONG_BLOCK
    width = max(min(positions // steps, widest), 1)
    return -(-lanes // width), width


class Grid(NamedTuple):
    """A layout with one lane for each padded sequence.

    The sequences are divided into `pieces`, one for each device, and each piece fills `width` lanes of every
    block.
    """

    sequences: int
    pieces: int
    blocks: int
    width: int

    def spread(self, values: Array) -> Array:
        """Turn (sequences, T, ...) into (blocks, T, lanes, ...).

        Neighbouring sequences are often alike, so they go to different blocks.
        """
        each, item = self.sequences // self.pieces, values.shape[1:]
        extra = [(0, 0), (0, self.blocks * self.width - each)] + [(0, 0)] * len(item)
        values = xp.pad(values.reshape(self.pieces, each, *item), extra)
        return xp.moveaxis(values.reshape(self.pieces * self.width, self.blocks, *item), 0, 2).copy()

    def collect(self, laid: Array) -> Array:
        """Undo `spread`, for an array with one number at each position."""
        values = xp.moveaxis(laid, 2, 0).reshape(self.pieces, -1, laid.shape[1])
        return values[:, : self.sequences // self.pieces].reshape(self.sequences, -1)


def grid(count: int, steps: int, online: bool, widest: int = _MOST_POSITIONS) -> Grid:
    """Return a `Grid`, which is the layout that does not need the lengths to be known."""
    pieces = pieces_of(count)
    if online:
        # The perceptron's result depends on the blocks' contents, so backend and devices must not change
        # them.
        blocks, width = _online_lanes(count, steps, widest)
        return Grid(count, 1, blocks, -(-width // pieces) * pieces)
    if xp.on_host:
        return Grid(count, 1, *_fixed_lanes(count, steps, widest))
    most = min(block_size(LONG_BLOCK, _MOST_POSITIONS) // steps, widest)
    return Grid(count, pieces, *_split_lanes(count // pieces, most))


class Packing(NamedTuple):
    """A layout that puts several sequences end to end in each lane of an array (blocks, T, lanes)."""

    shape: tuple[int, int, int]
    places: np.ndarray
    """Each token's index in that array, flattened."""
    lengths: np.ndarray

    def spread(self, values: Any) -> Any:
        """Return the tokens' values at their positions, and 0 in the others."""
        item = values.shape[self.places.ndim :]
        laid = np.zeros((math.prod(self.shape) + 1, *item), values.dtype)
        laid[self.places] = values
        return laid[:-1].reshape(self.shape + item)

    def collect(self, laid: Any) -> Any:
        """Undo `spread`."""
        return np.pad(laid.reshape(-1, *laid.shape[3:]), [(0, 1)] + [(0, 0)] * (laid.ndim - 3))[self.places]

    def of_padded(self, steps: int) -> "Packing":
        """Return the same layout for values of shape (sequences, `steps`, ...), whose padding is dropped."""
        places = np.full((len(self.lengths), steps), -1)
        places[live_positions(self.lengths, steps)] = self.places
        return self._replace(places=places)

    def blocks(self) -> Block:
        times = times_of(self.lengths)
        return Block(self.spread(times >= 0), self.spread(times > 0))


def times_of(lengths: np.ndarray) -> np.ndarray:
    """Return each token's place in its sequence."""
    return np.arange(np.sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def pack(lengths: np.ndarray, online: bool = False, least_steps: int = _LEAST_STEPS) -> Packing:
    """Return the layout for sequences of known lengths."""
    steps = round_up(np.max(lengths, initial=0), _LEAST_ONLINE_STEPS if online else least_steps)
    lane, offset = _fill(lengths, steps)
    blocks, width = (_online_lanes if online else _fixed_lanes)(int(np.max(lane, initial=0)) + 1, steps)
    # Neighbouring lanes hold sequences of like length, and go to different blocks.
    first = (lane % blocks * steps + offset) * width + lane // blocks
    return Packing((blocks, steps, width), np.repeat(first, lengths) + times_of(lengths) * width, lengths)


def _fill(lengths: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each sequence's lane and offset.

    The sequences are placed longest first. Each goes to the emptiest lane if it fits, and else to a new one.
    """
    order, slots, loads = np.argsort(-lengths, kind="stable"), [], [(0, 0)]
    for length in lengths[order].tolist():
        load, lane = heapq.heappop(loads) if loads[0][0] + length <= steps else (0, len(loads))
        slots.append(lane * (steps + 1) + load)
        heapq.heappush(loads, (load + length, lane))
    return np.divmod(np.array(slots, int)[np.argsort(order)], steps + 1)
