"""Find the entries of a GLM's data that cannot be fitted: as masks under `jit`, and in words outside it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import cast, epsilon
from expfam_jax._src.base.batching import map_blocks, only_if
from expfam_jax._src.base.text import entry
from expfam_jax._src.core.observations import (
    explain_observation,
    explain_weight,
    has_mass,
    is_possible,
    is_weight,
    where_possible,
)
from expfam_jax._src.core.summary import block_rows, is_usable
from expfam_jax._src.glm.model import Data
from expfam_jax._src.regression.likelihood import Likelihood, Rows
from expfam_jax._src.regression.response import Response
from expfam_jax._src.special.matrices import factorise

_SMALL_COUNTS = 512


class Screened(NamedTuple):
    likelihood: Likelihood
    valid: Array


def _is_trials(trials: Array) -> Array:
    return is_weight(trials) & (trials % 1 == 0)


def effective_weights(weights: Array | None, trials: Array | None) -> Array | None:
    """Return the weights with 0 for invalid ones, and for rows of no trials, which say nothing."""
    if weights is not None:
        weights = jnp.where(is_weight(weights), weights, 0)
    if trials is None:
        return weights
    return jnp.where(trials > 0, jnp.ones_like(trials) if weights is None else weights, 0)


def penalty_matrix(l2: Array, columns: int) -> tuple[Array, Array]:
    """Return `l2` as a symmetric matrix, and whether it is positive semidefinite; if not, the matrix is 0."""
    if l2.ndim < 2:
        valid, matrix = jnp.all(is_weight(l2)), jnp.diag(jnp.broadcast_to(l2, columns))
    else:
        matrix = (l2 + l2.T) / 2
        fixed = lax.stop_gradient(matrix)
        ridge = epsilon(l2) ** 0.5 * jnp.diag(fixed) + epsilon(l2) * jnp.max(jnp.abs(fixed), initial=0)
        valid = jnp.all(fixed == 0) | jnp.all(factorise(fixed + jnp.diag(ridge))[1] > 0)
    return jnp.where(valid, matrix, 0), valid


def screen(response: Response, data: Data, usable: Array) -> Screened:
    """Return the likelihood, with every bad entry made finite, and whether all rows that count are good.

    `usable` marks the good rows of X.
    """
    y, offset, trials = data.y, data.offset, data.trials
    if offset is not None:
        offset = offset.reshape(len(y), response.width)
        usable &= jnp.all(jnp.isfinite(offset), axis=1)
        offset = jnp.pad(
            jnp.where(jnp.isfinite(offset), offset, 0), ((0, 0), (0, response.size - response.width))
        )
    if trials is not None:
        usable &= _is_trials(trials)

    def read(y: Array, trials: Array | None) -> tuple[Array, Array]:
        row = response.with_trials(trials)
        possible = is_possible(row.form, y)
        return possible, where_possible(possible, Response.statistic, row, y)

    possible, statistic = map_blocks(
        lambda rows: jax.vmap(read)(*rows), (y, trials), block_rows(response.form)
    )
    usable &= possible & _have_mass(response, y, trials)
    valid = usable if data.weights is None else is_weight(data.weights) & (usable | (data.weights == 0))
    weights = effective_weights(data.weights, trials)
    if trials is not None:
        usable &= trials > 0
        trials = jnp.where(usable, trials, 1)
    rows = Rows(statistic, weights, offset, trials, None if weights is None else usable)
    anchor = response.with_trials(None if trials is None else jnp.ones((), y.dtype)).start(y.dtype)
    return Screened(
        Likelihood(response, rows, anchor), jnp.all(valid) & (weights is None or jnp.any(weights > 0))
    )


def _have_mass(response: Response, y: Array, trials: Array | None) -> Array:
    """Return for each row whether h(y) > 0. log h can cost as much as a fit, so counts use a table."""
    definition = response.form.definition
    if definition.support is not None or (definition.h is None and definition.log_h is None):
        return jnp.array(True)
    response, y, trials = lax.stop_gradient((response, y, trials))

    def check(y: Array, trials: Array | None) -> Array:
        return jax.vmap(lambda y, trials: has_mass(response.with_trials(trials).form, y))(y, trials)

    if y.ndim > 1 or trials is not None:
        return check(y, trials)
    tabled = jnp.all(check(jnp.arange(_SMALL_COUNTS, dtype=y.dtype), None))
    tabled &= jnp.all((y >= 0) & (y < _SMALL_COUNTS) & (y == jnp.floor(y)))
    return only_if(~tabled, lambda: check(y, None), jnp.ones(len(y), bool))


def explain(response: Response, data: Data, lane: dict[str, tuple[int, ...]]) -> str:
    """Name the first bad entry of one model's data. `lane` has the model's index in each batched argument."""
    X, y, weights, offset, trials, _ = data = cast(data, data.X.dtype)

    def name(argument: str, *index: int) -> str:
        batched = argument in lane
        return entry("Y" if argument == "y" and batched else argument, lane.get(argument, ()) + index)

    weights = np.ones(len(y)) if weights is None else weights
    for row in np.flatnonzero(~is_weight(weights))[:1]:
        return explain_weight(weights[row], name("weights", row))
    remedy = "Drop the row or give it weight 0."
    for argument, values in [("X", X), ("offset", offset), ("trials", trials)]:
        if values is not None:
            with np.errstate(invalid="ignore"):
                good = _is_trials(values) if argument == "trials" else np.isfinite(values)
            for index in np.argwhere((~good.T & (weights > 0)).T)[:1]:
                wanted = "a whole number from 0" if argument == "trials" else f"finite in {values.dtype}"
                return f"{name(argument, *index)} is {values[tuple(index)]}, but must be {wanted}. {remedy}"

    usable = jax.vmap(lambda y, trials: is_usable(response.with_trials(trials).form, y))
    good = map_blocks(lambda rows: usable(*rows), (jnp.asarray(y), trials), block_rows(response.form))
    for row in np.flatnonzero(~np.asarray(good) & (weights > 0))[:1]:
        form = response.with_trials(None if trials is None else trials[row]).form
        return explain_observation(form, y[row], name("y", row))
    if data.init is not None and not np.isfinite(data.init).all():
        return "init holds a value that is not finite. Leave it out, or take it from a converged fit."
    return "No row has a positive weight, so there is nothing to fit."
