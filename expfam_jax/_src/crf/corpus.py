"""Labelled sequences in blocks that fit in cache, and the losses that are sums over them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.chain import margins
from expfam_jax._src.chain.constraints import Constraints
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.crf.designs import Design

Weights = tuple[Array, Any]
"""The transitions' weights, and the design's."""


@pytree
class Block:
    """Which positions hold a token, and which continue a sequence: (T, lanes), or with blocks first."""

    live: Array
    linked: Array

    def chains(self, unary: Array, transition: Array, rules: Constraints) -> Chains:
        """Return the chains with these scores, less the paths that the rules forbid."""
        chains = Chains(unary.reshape(*self.live.shape, -1), transition + rules.transition, self.linked)
        unary = chains.unary + jnp.where(self.linked[..., None], 0, rules.start[None, None])
        unary += jnp.where(chains.last[..., None], rules.end[None, None], 0)
        return Chains.padded(unary, chains.transition, self.linked, self.live)


@pytree
class Corpus:
    """What a CRF is fitted to."""

    design: Design
    blocks: Block
    allowed: Array
    """(blocks, T, lanes, K): the states that the labels allow. Padding allows state 0."""
    rules: Constraints
    weighted: Array
    """(K, K): the transitions that have a weight."""
    partial: bool = static()

    @property
    def block_size(self) -> int:
        return math.prod(self.allowed.shape[1:3])

    def zeros(self) -> Weights:
        return jnp.zeros_like(self.rules.transition), self.design.zeros()

    def split(self, coef: Array) -> Weights:
        return ravel_pytree(self.zeros())[1](coef)

    def totals(self, power: int) -> Array:
        """Return Σ|x|^power over the positions, for each coefficient."""
        moves = jnp.where(self.weighted, self._move_counts(), 0)
        return flatten((moves.astype(self.rules.transition.dtype), self.design.totals(power)))

    def level(self, coef: Array) -> Array:
        """Return the part of the coefficients that adds the same to every path's score."""
        transition, weights = self.split(coef)
        return flatten((jnp.where(self.weighted, self._mean_move(transition), 0), self.design.level(weights)))

    def _move_counts(self) -> Array:
        return jnp.sum(self.blocks.linked) / len(self.weighted)

    def _mean_move(self, transition: Array) -> Array:
        return jnp.sum(jnp.where(self.weighted, transition, 0)) / jnp.maximum(jnp.sum(self.weighted), 1)

    def chains(self, block: Block, unary: Array, transition: Array) -> Chains:
        return block.chains(unary, jnp.where(self.weighted, transition, 0), self.rules)

    def total(self, terms: Callable[..., Any], *coefs: Array) -> Any:
        """Add up `terms(allowed, *chains)` over the blocks, with chains for each vector of coefficients."""
        transitions, unaries = zip(*map(self._scores, coefs), strict=True)

        def one(block: Block, allowed: Array, unaries: tuple[Array, ...]) -> Any:
            chains = map(functools.partial(self.chains, block), unaries, transitions)
            return jax.tree.map(jnp.sum, terms(allowed, *chains))

        return jax.tree.map(jnp.sum, lax.map(lambda args: one(*args), (self.blocks, self.allowed, unaries)))

    def value_and_grad(self, terms: Callable[[Array, Chains], Array], coef: Array) -> tuple[Array, Array]:
        """Return that total and its gradient, which is taken while each block is still in cache."""
        transition, unaries = self._scores(coef)

        def one(block: Block, allowed: Array, unary: Array) -> Any:
            def value(unary: Array, transition: Array) -> Array:
                return jnp.sum(terms(allowed, self.chains(block, unary, transition)))

            return jax.value_and_grad(value, (0, 1))(unary, transition)

        values, (own, between) = lax.map(lambda args: one(*args), (self.blocks, self.allowed, unaries))
        gradient = jnp.sum(between, axis=0), self.design.rmatvec(own)
        return jnp.sum(values), flatten(gradient)

    def recession_slope(self, step: Array) -> Array:
        """Return every loss's slope far along `step`, the perceptron's, over the step's largest score."""

        def terms(allowed: Array, chains: Chains) -> Array:
            return margins.margin_loss(chains, allowed, self.partial, "hamming", 0)

        return self.total(terms, step) / jnp.maximum(*(jnp.max(jnp.abs(a)) for a in self._scores(step)))

    def _scores(self, coef: Array) -> tuple[Array, Array]:
        transition, weights = self.split(coef)
        return transition, self.design.matvec(weights).reshape(self.allowed.shape)


def flatten(weights: Weights) -> Array:
    return ravel_pytree(weights)[0]
