"""Fit many GLMs in blocks, which bounds memory, stays in cache and lets each block stop when it is done."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import cast, epsilon, full_precision
from expfam_jax._src.base.batching import FACTORISATION_BLOCK, map_blocks
from expfam_jax._src.core.family import Family
from expfam_jax._src.glm.estimation import Columns, estimate, prepare
from expfam_jax._src.glm.inputs import Inputs
from expfam_jax._src.glm.model import Data, Model, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.screening import effective_weights
from expfam_jax._src.regression.design import Shared
from expfam_jax._src.regression.response import Response
from expfam_jax._src.special.matrices import LARGEST_SWEEP, factorise

# Entries in one of a block's arrays.
_CPU_BLOCK = 2**17
_ACCELERATOR_BLOCK = 2**25
_LARGEST_PAIRS = 2**23
# Below this many entries in all the models' designs, a shared design saves less than it takes to compile.
_WORTH_SHARING = 2**22


def _can_pair(rows: int, columns: int) -> bool:
    return rows * columns**2 // 2 <= _LARGEST_PAIRS


def default_batch_size(inputs: Inputs) -> int:
    """Return how many models to fit at a time."""
    response, X = inputs.response, inputs.shared.X if inputs.own.X is None else inputs.own.X
    rows, columns = X.shape[-2], X.shape[-1] + inputs.model.intercept
    coefficients = columns * response.width + response.size - response.width
    paired = X.ndim == 2 and _can_pair(rows, columns)
    entries = rows * response.size**2 * (1 if paired else columns) + 2 * coefficients**2
    if jax.default_backend() != "cpu":
        return max(1, _ACCELERATOR_BLOCK // entries)
    # A matrix product needs a few models to be efficient, even if they overflow the cache.
    size = max(1, _CPU_BLOCK // entries, min(32, 32 * _CPU_BLOCK // entries))
    return min(size, FACTORISATION_BLOCK if coefficients > LARGEST_SWEEP or response.form.block else 2048)


@functools.partial(jax.jit, static_argnames=("model", "batch_size"))
@full_precision
def estimate_many(
    model: Model, family: Family, own: Data, shared: Data, settings: Settings, batch_size: int
) -> GLMFit:
    """Fit a model for each leading index of `own`. What is None there is taken from `shared`."""
    dtype, width = settings.l2.dtype, Response(family._form, model.scale).width

    def join(lane: Data) -> Data:
        return Data(*(b if a is None else a for a, b in zip(cast(lane, dtype), shared, strict=True)))

    def fit_block(block: Data, columns: Columns | None = None) -> GLMFit:
        return jax.vmap(lambda lane: estimate(model, family, join(lane), settings, columns)[0])(block)

    own_weights = own.weights is not None or own.trials is not None
    if own.X is not None or (own_weights and len(own.y) * shared.X.size < _WORTH_SHARING):
        return map_blocks(fit_block, own, batch_size)

    weights = None if own_weights else effective_weights(shared.weights, shared.trials)
    columns = prepare(model, width, shared.X, weights, settings.l2)
    if _can_pair(*columns.design.matrix.shape):
        columns = columns._replace(design=Shared.of(columns.design))
    if not own_weights:
        return map_blocks(lambda block: fit_block(block, columns), own, batch_size)

    def fit_weighted_block(block: Data) -> Any:
        suits = jax.vmap(lambda lane: _basis_suits(columns, join(lane)))(lax.stop_gradient(block))
        return lax.cond(jnp.all(suits), lambda: fit_block(block, columns), lambda: fit_block(block))

    return map_blocks(fit_weighted_block, own, batch_size)


def _basis_suits(columns: Columns, data: Data) -> Array:
    """Return whether a model's own weights leave the shared columns far from aliased."""
    weights: Any = effective_weights(data.weights, data.trials)
    design, penalty = lax.stop_gradient((dataclasses.replace(columns.design, width=1), columns.basis.penalty))
    gram = design.gram((weights / jnp.mean(weights))[:, None, None]) + penalty
    return ~jnp.any(weights > 0) | jnp.all(factorise(gram)[1] >= len(weights) * epsilon(gram) ** 0.25)
