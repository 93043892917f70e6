"""Check the observations, labels and starting values of a latent model."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast, concrete
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.labels import (
    check_column_names,
    check_row_order,
    column_names,
    has_labels,
    is_pandas,
)
from expfam_jax._src.base.lookup import fetch, filled, first_true, in_place, namespace, row_at
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.observations import (
    explain_observation,
    is_weight,
    raise_for_weights,
    read_observations,
    read_weights,
)
from expfam_jax._src.canonical.summary import block_rows, is_usable
from expfam_jax._src.chain.inputs import Labels, read_lengths
from expfam_jax._src.latent.model import Params


def columns_of(form: Form, x: Any, fit: Any) -> tuple[str, ...] | None:
    """Return the column names of vector observations. Raise if they differ from those stored in `fit`."""
    if not form.definition.event_shape:
        return None
    if is_pandas(x) and x.ndim == 1 and has_labels(x.index):
        x = x.to_frame().T
    check_column_names(x, known := getattr(fit, "_names", None), "x")
    return column_names(x) or known


def read_sequences(form: Form, x: Any, lengths: Any) -> tuple[Any, Any]:
    """Return x, which is one sequence unless there are `lengths`, and the lengths."""
    check_row_order(x=x, lengths=lengths)
    try:
        x = read_observations(form, x, "x", ("T",) if lengths is None else ("sequences", "T"))
    except ValueError as error:
        raise ValueError(
            f"{error} For several sequences, pad them to one length and pass lengths, or one for all."
        ) from None
    x = cast(x, float_type(x))
    if lengths is None:
        return x, np.int32(len(x))
    if np.shape(lengths) not in ((), x.shape[:1]):
        raise ValueError(
            f"lengths has shape {np.shape(lengths)}, but must be ({len(x)},): one for each sequence of x. "
            "Pad the sequences to one length and stack them; do not put them end to end."
        )
    lengths = read_lengths(lengths, x.shape[1])
    return x, lengths + filled(x, (len(x),), 0, lengths.dtype)


def is_missing(form: Form, x: Array) -> Array:
    """Return which observations are wholly NaN."""
    return xp.all(xp.isnan(x), axis=tuple(range(x.ndim - len(form.definition.event_shape), x.ndim)))


def screen(form: Form, x: Array, live: Any) -> tuple[Array, Array, Array]:
    """Return x with its unusable observations replaced, which ones are observed, and whether x is valid.

    An observation that is wholly NaN is missing, which is valid. Outside `jit`, an invalid one raises.
    """
    clean, seen, wrong = _screen(form, x, live)
    for index in first_true(wrong):
        reason = explain_observation(jax.tree.map(concrete, form), fetch(x, index), entry("x", index))
        reason = reason.replace("Drop the row or give it weight 0.", "To leave it out, make it wholly NaN.")
        raise ValueError(reason)
    if (known := in_place(seen)) is not None and not known.any():
        raise ValueError("Every observation is missing or has no weight, so there is nothing to fit.")
    return clean, seen, ~xp.any(wrong)


@program()
def _screen(form: Form, x: Array, live: Array) -> tuple[Array, Array, Array]:
    rows = x.reshape(live.size, *form.definition.event_shape)
    usable = map_blocks(xp.vmap(lambda row: is_usable(form, row)), rows, block_rows(form))
    seen = usable & live.ravel()
    wrong = live & ~usable.reshape(live.shape) & ~is_missing(form, x)
    return with_stand_ins(rows, seen).reshape(x.shape), seen.reshape(live.shape), wrong


def with_stand_ins(rows: Array, usable: Array) -> Array:
    """Replace each unusable row by a usable one, so that it cannot cause a NaN in a value or a gradient."""
    stand_in = xp.stop_gradient(row_at(rows, xp.argmax(usable)))
    return xp.where(xp.expand_dims(usable, range(1, rows.ndim)), rows, stand_in[None])


def screen_weights(weights: Any, x: Any) -> tuple[Any, Any]:
    """Return a weight for each row of x, and whether all the weights are valid."""
    weights = filled(x, (len(x),), 1, x.dtype) if weights is None else read_weights(weights, len(x))
    raise_for_weights(weights := cast(weights, x.dtype))
    return weights, is_weight(weights).all()


def read_labels(labels: Any, live: Any, count: int) -> tuple[Any, Any, bool]:
    """Return the mask of allowed labels, whether all labels are valid, and whether all are known."""
    if labels is None:
        return filled(live, (*live.shape, count), True, bool), True, count == 1
    values: Any = as_numbers(labels, "labels")
    if np.shape(values) not in (live.shape, (*live.shape, count)):
        raise ValueError(
            f"labels has shape {np.shape(values)}, but must be {live.shape}, with −1 for unknown, "
            f"or a mask of shape {(*live.shape, count)}."
        )
    known = in_place(values), in_place(live)
    if not (traced := known[0] is None or known[1] is None):
        values, live = known
    allowed, valid = Labels(values, values.ndim > live.ndim, True).read(count, namespace(values, live))
    allowed, valid = allowed | ~live[..., None], (valid & allowed.any(axis=-1)) | ~live
    for index in first_true(~valid):
        raise ValueError(
            f"{entry('labels', index)} is {number(fetch(values, index))}, but must be from 0 to {count - 1}, "
            "or −1 for unknown, or a mask of 0 and 1 that allows some label."
        )
    return allowed, valid.all(), not traced and bool(((allowed.sum(axis=-1) == 1) | ~live).all())


def read_init(init: Any, form: Form, shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype) -> Params | None:
    """Read starting parameters from an earlier fit or a dict. Omitted probabilities are uniform."""
    if init is None:
        return None
    names, count = ["theta", *shapes], next(iter(shapes.values()))[0]
    if not isinstance(init, Mapping):
        init = {name: getattr(init, name) for name in names if hasattr(init, name)}
    if "theta" not in init or set(init) - set(names):
        raise ValueError(f"init must be an earlier fit, or a dict with 'theta' and any of {names[1:]}.")
    parts = jax.tree.leaves(form.layout.read(init["theta"], "init['theta']"))
    if [np.shape(part) for part in parts] != [(count, *shape) for shape in form.layout.shapes]:
        raise ValueError(f"init['theta'] must have a leading axis of {count}: one θ for each component.")
    probabilities: list[Any] = []
    for name, shape in shapes.items():
        value = as_numbers(init.get(name, np.full(shape, 1 / count)), f"init[{name!r}]")
        known = concrete(value)
        if np.shape(value) != shape or not (
            known is None or (np.all(known >= 0) and np.allclose(known.sum(axis=-1), 1, atol=1e-4))
        ):
            raise ValueError(f"init[{name!r}] must hold probabilities of shape {shape}, which sum to 1.")
        probabilities.append(value)
    theta = xp.concatenate(
        [xp.reshape(part, (count, math.prod(np.shape(part)[1:]))) for part in parts], axis=1
    )
    return cast(Params(tuple(probabilities), theta), dtype)
