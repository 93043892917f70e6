"""Check the scores, lengths and labels that users pass, and lay them out as `Chains`."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import as_numbers, cast
from expfam_jax._src.base.labels import check_labels, check_row_order, is_pandas, labels_of
from expfam_jax._src.base.lookup import fetch, first_true, in_place, namespace
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.chain.recursion import Chains


@pytree
class Labels:
    """States, with −1 for unknown, or a mask of those still possible."""

    values: Any
    masked: bool = static()
    partial: bool = static()
    """False only if each position is known to allow one state."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.values.shape[: -1 - self.masked]

    def read(self, states: int, xp: Any = jnp) -> tuple[Any, Any]:
        """Return the allowed states, (..., T, K), and which positions have a valid label."""
        values = xp.asarray(self.values)
        if self.masked:
            return values == 1, xp.all((values == 0) | (values == 1), axis=-1)
        allowed = values[..., None] == xp.arange(states).reshape((1,) * values.ndim + (states,))
        allowed |= (values == -1)[..., None]
        return allowed, xp.any(allowed, axis=-1)


@pytree
class Scores:
    """A batch of chains in the shapes that a user gave. Each will have a lane of its own."""

    unary: Any
    transition: Any
    lengths: Any
    start: Any
    end: Any
    batch: tuple[int, ...] = static()
    labels: Labels | None = None

    def _lanes(self, values: Array, item: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(values, self.batch + item).reshape(math.prod(self.batch), *item)

    def _lengths(self) -> tuple[Array, Array]:
        """Return each lane's length, and whether it is valid. An invalid one becomes the padded length."""
        lengths, most = self._lanes(self.lengths, ()), self.unary.shape[-2]
        valid = is_length(lengths, most)
        return jnp.where(valid, lengths, most).astype(jnp.int32), valid

    def live(self) -> Array:
        """Return which positions are not padding, (T, lanes). There is always at least one position."""
        return jnp.arange(max(self.unary.shape[-2], 1))[:, None] < self._lengths()[0][None]

    def _by_time(self, values: Array, item: tuple[int, ...]) -> Array:
        steps = self.unary.shape[-2]
        values = jnp.moveaxis(self._lanes(values, (steps, *item)), 1, 0)
        return values if steps else jnp.zeros((1, *values.shape[1:]), values.dtype)

    def allowed(self) -> Array:
        """Return the states that the labels allow, (T, lanes, K)."""
        assert self.labels is not None
        states = self.unary.shape[-1]
        return self._by_time(self.labels.read(states)[0], (states,)) | ~self.live()[..., None]

    def chains(self) -> Chains:
        """Return the chains. An invalid length makes its chain's scores NaN."""
        (steps, states), (lengths, valid), live = self.unary.shape[-2:], self._lengths(), self.live()
        unary, time = self._by_time(self.unary, (states,)), jnp.arange(len(live))[:, None]
        for scores, where in (self.start, time == 0), (self.end, time == lengths[None] - 1):
            if scores is not None:
                unary += jnp.where(where[..., None], self._lanes(scores, (states,))[None], 0)
        unary += jnp.where(valid, 0, jnp.nan).astype(unary.dtype)[None, :, None]

        transition, moves = self.transition, (max(steps - 1, 0), states, states)
        if transition.ndim > 2:
            by_lane = math.prod(transition.shape[:-3]) != 1
            whole = (
                self._lanes(transition, moves) if by_lane else transition.reshape(1, *transition.shape[-3:])
            )
            whole = jnp.broadcast_to(whole, (len(whole), *moves))
            transition = jnp.pad(jnp.moveaxis(whole, 1, 0), ((1, 0), (0, 0), (0, 0), (0, 0)))
        return Chains.padded(unary, transition, live & (time > 0), live)

    def total(self, terms: Array) -> Array:
        """Add up each chain's terms."""
        return jnp.sum(terms, axis=0).reshape(self.batch)

    def labelled_total(self, terms: Array) -> Array:
        """Add up each chain's terms. Invalid labels give NaN, and only a finite sum has a gradient."""
        assert self.labels is not None
        valid = self._by_time(self.labels.read(self.unary.shape[-1])[1], ()) | ~self.live()
        total = self.total(jnp.where(valid, terms, jnp.nan))
        return jnp.where(jnp.isfinite(total), total, lax.stop_gradient(total))

    def restore(self, values: Array, fill: int, first: int = 0) -> Array:
        """Return values of shape (T, lanes, ...) from position `first` on, in the user's batch shape."""
        values = jnp.where(jnp.expand_dims(self.live(), range(2, values.ndim)), values, fill)
        values = jnp.moveaxis(values[first : self.unary.shape[-2]], 0, 1)
        return values.reshape(self.batch + values.shape[1:])


def is_length(lengths: Any, most: int) -> Any:
    return (lengths >= 0) & (lengths <= most) & (lengths % 1 == 0)


def live_positions(lengths: Any, steps: int) -> Any:
    """Return which of `steps` positions are not padding, on a new last axis."""
    return np.arange(steps, dtype=np.int32).reshape((1,) * lengths.ndim + (steps,)) < lengths[..., None]


def read_lengths(lengths: Any, most: int) -> Any:
    """Return the lengths as an array, and raise for any that is known to be wrong."""
    lengths = as_numbers(np.int32(most) if lengths is None else lengths, "lengths")
    if jnp.result_type(lengths).kind == "b":
        raise ValueError("lengths holds booleans, but must count the positions. Pass mask.sum(axis=-1).")
    if (known := in_place(lengths)) is None:
        return lengths
    with np.errstate(invalid="ignore"):
        wrong = ~is_length(known, most)
    for index in first_true(wrong):
        raise ValueError(
            f"{entry('lengths', index)} is {number(fetch(known, index))}, but must be a whole number from 0 "
            f"to {most}, the padded length."
        )
    return known.astype(np.int32)


def read_scores(unary: Any, transition: Any, lengths: Any, start: Any, end: Any) -> Scores:
    """Check the shapes, and cast the scores to one precision."""
    states_of = {"unary": unary, "transition": transition, "start": start, "end": end}
    columns = {name: labels_of(value, -1) for name, value in states_of.items()}
    check_labels("state", columns | {"transition.T": labels_of(transition, -2)})
    check_labels(
        "row", {"lengths": labels_of(lengths), "start": labels_of(start, -2), "end": labels_of(end, -2)}
    )
    unary, transition = as_numbers(unary, "unary"), as_numbers(transition, "transition")
    if np.ndim(unary) < 2 or not np.shape(unary)[-1]:
        raise ValueError(f"unary has shape {np.shape(unary)}, but must be (..., T, K): K scores a position.")
    *batch, steps, states = np.shape(unary)
    shape, moves = np.shape(transition), max(steps - 1, 0)
    if shape[-2:] != (states, states) or shape[-3:-2] not in ((), (1,), (moves,)):
        raise ValueError(
            f"transition has shape {shape}, but for unary's {np.shape(unary)} must be ({states}, {states}) "
            f"or (..., {moves}, {states}, {states}). For one a chain, pass (..., 1, {states}, {states})."
        )
    lengths = read_lengths(lengths, steps)
    ends = {name: as_numbers(v, name) for name, v in (("start", start), ("end", end)) if v is not None}
    for name, value in ends.items():
        if np.shape(value)[-1:] != (states,):
            raise ValueError(
                f"{name} has shape {np.shape(value)}, but must be ({states},): one score a state."
            )
    batches = {"unary": tuple(batch), "transition": shape[:-3], "lengths": np.shape(lengths)}
    batches |= {name: np.shape(value)[:-1] for name, value in ends.items()}
    if (whole := _broadcast(*batches.values())) is None:
        listed = ", ".join(f"{name} {axes}" for name, axes in batches.items() if axes)
        raise ValueError(f"The batch axes do not broadcast: {listed}. Give each argument one entry a chain.")
    # Unlike a fit, a chain keeps to float32 on the host too.
    dtype = jnp.promote_types(jnp.result_type(float, unary, transition, *ends.values()), jnp.float32)
    unary, transition, ends = cast((unary, transition, ends), dtype)
    return Scores(unary, transition, lengths, ends.get("start"), ends.get("end"), whole)


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def check_sequences(labels: Any, lengths: Any, **sequences: Any) -> None:
    """Raise if pandas `labels` are in another order than the `lengths`, or than a sequence's positions."""
    check_row_order(labels=labels if is_pandas(labels) else None, lengths=lengths)
    for name, value in sequences.items():
        # A frame of labels for a list of sequences has their rows, and not their positions.
        if is_pandas(value) == is_pandas(labels):
            check_row_order(**{name: value}, labels=labels)


def with_labels(scores: Scores, labels: Any) -> Scores:
    """Return the scores with their labels, whose batch axes may add to theirs."""
    steps, states = scores.unary.shape[-2:]
    labels = read_labels(labels, scores.batch, steps, states, scores.lengths)
    return dataclasses.replace(scores, labels=labels, batch=np.broadcast_shapes(scores.batch, labels.batch))


def read_labels(values: Any, batch: tuple[int, ...], steps: int, states: int, lengths: Any) -> Labels:
    """Tell states from a mask, and raise for any label within its length that is known to be wrong."""
    values = as_numbers(values, "labels")
    labels = Labels(values, _is_mask(values, batch, steps, states), True)
    known, lengths = in_place(values), in_place(lengths)
    if known is None or lengths is None:
        return labels
    allowed, valid = dataclasses.replace(labels, values=known).read(states, namespace(known))
    live = live_positions(lengths, steps)
    live = live.reshape((1,) * (valid.ndim - live.ndim) + live.shape)
    for index in first_true(live & ~valid):
        place = tuple(np.minimum(index[-valid.ndim :], np.array(valid.shape) - 1))
        wanted = (
            "hold only 0 and 1, as a mask"
            if labels.masked
            else f"be from 0 to {states - 1}, or −1 for unknown"
        )
        raise ValueError(f"{entry('labels', place)} is {number(fetch(known, place))}, but must {wanted}.")
    return dataclasses.replace(labels, partial=bool((live & (allowed.sum(axis=-1) != 1)).any()))


def _is_mask(values: Any, batch: tuple[int, ...], steps: int, states: int) -> bool:
    shape = np.shape(values)
    as_states = shape[-1:] == (steps,) and _broadcast(shape[:-1], batch) is not None
    as_mask = shape[-2:] == (steps, states) and _broadcast(shape[:-2], batch) is not None
    if as_states != as_mask:
        return as_mask
    if as_states and len(shape) == len(batch) + 1:
        return False
    if as_mask and (values.dtype == bool or (batch and shape[:-2] == batch)):
        return True
    ambiguity = (
        " Here it could be either, so pass a mask as booleans, and map over paths with vmap." * as_mask
    )
    raise ValueError(
        f"labels has shape {shape}, but must be states of shape {(*batch, steps)} "
        f"or a mask of shape {(*batch, steps, states)}.{ambiguity}"
    )
