"""Fit many GLMs in blocks, which bounds memory, stays in cache and lets each block stop when it is done."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from expfam_jax._src.base import hardware, progress
from expfam_jax._src.base.arrays import epsilon, full_precision, gathered
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import even_blocks, map_models
from expfam_jax._src.base.compiling import is_eager, program
from expfam_jax._src.base.hardware import FACTORISATION_BLOCK
from expfam_jax._src.base.memory import capacity
from expfam_jax._src.base.meshes import splitting_axes
from expfam_jax._src.family.family import Family
from expfam_jax._src.glm.columns import Columns, prepare
from expfam_jax._src.glm.estimation import estimate
from expfam_jax._src.glm.inputs import Inputs, merge
from expfam_jax._src.glm.model import Data, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.screening import effective_weights
from expfam_jax._src.regression.basis import whiten
from expfam_jax._src.regression.design import Dense, Shared
from expfam_jax._src.regression.sparse import SparseMatrix
from expfam_jax._src.special.matrices import LARGEST_SWEEP

# The entries in one of a block's arrays.
_CPU_BLOCK = 2**17
_HOST_BLOCK = 2**20  # A block costs about 20 ms of Python, during which other threads wait.
_ACCELERATOR_BLOCK = 2**25
# Models with at most this many responses are sorted before they are cut into blocks.
_MOST_SORTED = 64
# A fit with no covariance keeps about this many vectors of coefficients.
_KEPT_VECTORS = 16
# The most entries in the table of the columns' pairwise products.
_LARGEST_PAIRS = 2**23
# Below this many entries in all the models' designs, a shared design saves less than it takes to compile.
_WORTH_SHARING = 2**22


def _leading(per_model: Data) -> Any:
    """Return an array that has the models axis: y, unless the models share it."""
    return jax.tree.leaves((per_model.y, per_model))[0]


def _can_pair(rows: int, columns: int) -> bool:
    return rows * columns**2 // 2 <= _LARGEST_PAIRS


def default_batch_size(inputs: Inputs) -> int:
    """Return the most models to fit at a time."""
    response, (X,) = inputs.response, inputs.batched.X or inputs.shared.X
    rows, columns = X.shape[-2], X.shape[-1] + inputs.model.intercepts[0]
    coefficients = columns * response.width + response.size - response.width
    paired = X.ndim == 2 and (
        isinstance(X, SparseMatrix) or (inputs.settings.orthonormal and _can_pair(rows, columns))
    )
    entries = rows * response.size**2 * (1 if paired else columns)
    entries = entries + 2 * coefficients * (coefficients if inputs.settings.covariance else _KEPT_VECTORS)
    if xp.on_host or hardware.accelerated():
        return max(1, (_HOST_BLOCK if xp.on_host else _ACCELERATOR_BLOCK) // entries)
    # A matrix product needs a few models to be efficient, even if they overflow the cache.
    size = max(1, _CPU_BLOCK // entries, min(32, 32 * _CPU_BLOCK // entries))
    return min(size, FACTORISATION_BLOCK if coefficients > LARGEST_SWEEP or response.form.block else 2048)


def estimate_in_parts(inputs: Inputs, batch_size: int) -> GLMFit:
    """Fit a batch. Arrays that are still on the host go to the device a part at a time."""
    family, per_model, shared, settings, _ = inputs
    dtype, count = settings.dispersion.dtype, len(_leading(per_model))
    entries = sum(leaf.size for leaf in jax.tree.leaves(per_model) if isinstance(leaf, np.ndarray))
    parts = (
        min(math.ceil(entries * dtype.itemsize / (capacity() / 8)), count)
        if is_eager() and not xp.on_host
        else 1
    )

    if axes := splitting_axes(_leading(per_model)):
        fits = _estimate_split(family, per_model, shared, settings, batch_size, axes)
        return jax.tree.map(gathered, fits) if is_eager() else fits
    fit = functools.partial(estimate_many, family, shared=shared, settings=settings, batch_size=batch_size)
    if parts <= 1:
        return fit(per_model)
    size, starts = even_blocks(count, -(-count // parts))
    results = []
    for number, start in enumerate(starts.tolist()):
        fits = fit(jax.tree.map(operator.itemgetter(slice(start, start + size)), per_model))
        # Fetching each part before starting the next keeps only one on the device at a time.
        results.append(
            jax.tree.map(operator.itemgetter(slice(number * size - start, None)), jax.device_get(fits))
        )
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves), *results))


@program("batch_size", "axes")
def _estimate_split(
    family: Family, per_model: Data, shared: Data, settings: Settings, batch_size: int, axes: tuple
) -> GLMFit:
    """Have each device fit the models that it holds, without communication."""
    fit = functools.partial(estimate_many, batch_size=batch_size, total=len(_leading(per_model)))
    split, whole = PartitionSpec(axes), PartitionSpec()
    on_each = jax.shard_map(fit, in_specs=(whole, split, whole, whole), out_specs=split, check_vma=False)
    return on_each(family, per_model, shared, settings)


@program("batch_size", "total")
@full_precision
def estimate_many(
    family: Family,
    per_model: Data,
    shared: Data,
    settings: Settings,
    batch_size: int,
    total: int | None = None,
) -> GLMFit:
    """Fit a model for each leading index of `per_model`, with `shared` for the arguments that it lacks.

    `total` is the number of models in the whole batch, for the progress bar.
    """
    dtype, quiet = settings.dispersion.dtype, settings.replace(progress=False)

    def fit_block(block: Data, columns: Columns | None = None) -> GLMFit:
        return xp.vmap(lambda lane: estimate(family, merge(lane, shared, dtype), quiet, columns)[0])(block)

    def fit_weighted_block(block: Data, columns: Columns) -> Any:
        suits = xp.vmap(lambda lane: _basis_suits(columns, merge(lane, shared, dtype)))(
            xp.stop_gradient(block)
        )
        return xp.cond(xp.all(suits), lambda: fit_block(block, columns), lambda: fit_block(block))

    def run(function: Callable[..., GLMFit], *columns: Columns) -> GLMFit:
        def one_block(block: Data) -> GLMFit:
            if settings.progress:
                progress.tick("models", total or len(_leading(per_model)), len(_leading(block)))
            return function(jax.tree.map(np.ascontiguousarray, block) if xp.on_host else block, *columns)

        fits = _in_sorted_blocks(one_block, per_model, batch_size)
        if settings.progress:
            progress.finish("models", fits.steps)
        return fits

    weights_vary = any(
        value is not None for value in (per_model.weights, per_model.freq_weights, per_model.trials)
    )
    if per_model.X is not None or (
        weights_vary
        and not (settings.orthonormal and len(_leading(per_model)) * shared.X[0].size >= _WORTH_SHARING)
    ):
        return run(fit_block)
    weights = None if weights_vary else effective_weights(shared)
    columns = prepare(settings.model.response(family), shared.X, weights, settings)
    return run(
        fit_weighted_block if weights_vary else fit_block,
        columns if settings.matrix_free else with_pairs(columns),
    )


def _in_sorted_blocks(function: Callable[[Data], GLMFit], per_model: Data, size: int) -> GLMFit:
    """Map over blocks of models. A block takes as many steps as its slowest model.

    Small models differ most in that, and mainly by how large their responses are, so they are sorted first.
    """
    if (
        xp.on_host
        or per_model.y is None
        or len(per_model.y) <= size
        or per_model.y[0].size > _MOST_SORTED
        or per_model.X is not None
    ):
        return map_models(function, per_model, size)
    totals = xp.sum(
        xp.stop_gradient(per_model.y).reshape(len(_leading(per_model)), -1), axis=1, dtype=xp.float32
    )
    order = xp.argsort(totals)
    fits = map_models(function, jax.tree.map(lambda leaf: leaf[order], per_model), size)
    places = xp.set_at(xp.zeros_like(order), order, xp.arange(len(order), dtype=order.dtype))
    return jax.tree.map(lambda leaf: leaf[places], fits)


def with_pairs(columns: Columns) -> Columns:
    """Return the columns with a design that many models can share, if their pairwise products fit."""
    first, *rest = columns.blocks
    if not isinstance(design := first.basis.design, Dense) or not _can_pair(*design.matrix.shape):
        return columns
    first = dataclasses.replace(first, basis=first.basis._replace(design=Shared.of(design)))
    return columns._replace(blocks=(first, *rest))


def _basis_suits(columns: Columns, data: Data) -> Array:
    """Return whether one model's weights leave the shared columns far from aliased."""
    weights: Any = effective_weights(data)
    basis: Any = xp.stop_gradient(columns.blocks[0].basis)
    gram = (
        dataclasses.replace(basis.design, width=1).gram((weights / xp.mean(weights))[:, None, None])
        + basis.l2
    )
    return ~xp.any(weights > 0) | (
        whiten(gram / len(weights), xp.zeros_like(gram[0]), epsilon(gram) ** -0.25)[1]
        & xp.all(xp.diag(gram) >= len(weights) * epsilon(gram) ** 0.25)
    )
