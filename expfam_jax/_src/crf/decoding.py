"""Label sentences from their scores, in blocks whose shapes do not follow the sentences' lengths."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.chain import paths, sums
from expfam_jax._src.chain.constraints import Constraints
from expfam_jax._src.chain.functions import check_rank
from expfam_jax._src.crf.corpus import Block
from expfam_jax._src.crf.packing import pack

_STEPS = 128


class Decoder:
    """The chains of some sentences. Each method returns a row for each token."""

    def __init__(self, unary: np.ndarray, lengths: np.ndarray, scores: Constraints) -> None:
        self.packing, self.scores = pack(lengths, _STEPS, "fixed"), scores
        self.unary = self.packing.spread(unary)

    def best(self) -> np.ndarray:
        """Return the best states, of which a sentence with no path has a −1."""
        return self._run(_best)

    def marginals(self) -> np.ndarray:
        return self._run(_marginals)

    def top(self, n: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the n best paths' states, and each token's part of their log probabilities."""
        _, steps, lanes, states = self.unary.shape
        return self._run(functools.partial(_top, k=check_rank(n, "n", lanes, steps, states)))

    def _run(self, function: Callable[..., Any]) -> Any:
        blocks = self.packing.blocks()
        results = [
            function(Block(live, linked), unary, self.scores)
            for live, linked, unary in zip(blocks.live, blocks.linked, self.unary, strict=True)
        ]
        return jax.tree.map(lambda *parts: self.packing.collect(np.stack(parts)), *results)


def _chains(block: Block, unary: Array, scores: Constraints) -> Any:
    return block.chains(unary, jnp.zeros_like(scores.transition), scores)


@jax.jit
def _best(block: Block, unary: Array, scores: Constraints) -> Array:
    return paths.best(_chains(block, unary, scores))


@jax.jit
def _marginals(block: Block, unary: Array, scores: Constraints) -> Array:
    return sums.marginals(_chains(block, unary, scores))


@functools.partial(jax.jit, static_argnames="k")
def _top(block: Block, unary: Array, scores: Constraints, k: int) -> tuple[Array, Array]:
    chains = _chains(block, unary, scores)
    found = paths.top(chains, k)
    terms = jax.vmap(chains.along)(found) - sums.in_log_space(chains)[None]
    return jnp.moveaxis(found, 0, -1), jnp.moveaxis(terms, 0, -1)
