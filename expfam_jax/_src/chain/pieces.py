"""A for a few long chains, from the transfer matrices of pieces that are worked on side by side.

That is K times the arithmetic of the plain recursion, but in about 2√T turns of a loop in place of T.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.backend import xp
from expfam_jax._src.chain import doubling, sums
from expfam_jax._src.chain.recursion import Chains
from expfam_jax._src.special.totals import peak, safe_log

_SHORTEST, _MOST_STATES, _MOST_ENTRIES = 512, 12, 256


def total_log_partition(chains: Chains) -> Array:
    """Return the sum of A over chains with one transition matrix, of which each lane holds one."""
    steps, lanes, states = chains.unary.shape
    wide = states > _MOST_STATES or lanes * states**2 > _MOST_ENTRIES
    if steps < _SHORTEST or wide or doubling.pays(steps, lanes, states):
        return jnp.sum(sums.log_partition(chains))
    # If no move is very unlikely, a state that underflows at one position cannot matter at a later one.
    spread = jnp.ptp(lax.stop_gradient(chains.transition))
    safe = spread < -0.35 * math.log(jnp.finfo(chains.unary.dtype).tiny)
    whole = jax.checkpoint(lambda chains: jnp.sum(sums.log_partition(chains)))
    return lax.cond(xp.in_any_lane(~safe), whole, _in_pieces, chains)


def _in_pieces(chains: Chains) -> Array:
    steps, lanes, states = chains.unary.shape
    pieces = math.isqrt(steps)
    length = -(-steps // pieces)

    def side_by_side(values: Array, fill: int) -> Array:
        """Turn (T, lanes, ...) into (length, ..., lanes · pieces)."""
        extra = [(0, pieces * length - steps)] + [(0, 0)] * (values.ndim - 1)
        values = jnp.pad(values, extra, constant_values=fill).reshape(pieces, length, lanes, -1)
        return values.transpose(1, 3, 2, 0).reshape(length, -1, pieces * lanes)

    live = chains.linked.at[0].set(True)[..., None]
    own, between = jnp.where(live, peak(chains.unary, -1), 0), peak(chains.transition, (0, 1))
    moves, tiny = jnp.exp(chains.transition - between), jnp.finfo(own.dtype).tiny

    def step(matrix: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
        """The matrix is (state now, state at the piece's start, lanes · pieces)."""
        matrix = matrix * position[0][:, None]
        scale = jnp.maximum(sum(jnp.unstack(lax.stop_gradient(matrix))), tiny**0.6)
        matrix = matrix / scale[None]
        moved = jnp.tensordot(moves, matrix, (0, 0), precision="highest")
        return jnp.where(position[1][None], moved, matrix), scale

    positions = (
        side_by_side(jnp.exp(jnp.where(live, chains.unary - own, 0)), 1),
        side_by_side(~chains.last, 0),
    )
    first = jnp.broadcast_to(jnp.eye(states, dtype=own.dtype)[..., None], (states, states, pieces * lanes))
    matrices, scales = lax.scan(step, first, positions)
    logs = (safe_log(matrices) + jnp.sum(jnp.log(scales), axis=0)[None]).T.reshape(lanes, pieces, states, -1)
    logs = logs.swapaxes(0, 1)
    linked = jnp.broadcast_to(jnp.arange(pieces + 1)[:, None] > 0, (pieces + 1, lanes))
    joined = Chains(jnp.zeros((*linked.shape, states), own.dtype), jnp.vstack([logs[:1], logs]), linked)
    return jnp.sum(sums.in_log_space(joined)) + jnp.sum(own) + jnp.sum(chains.linked) * between[0, 0]
