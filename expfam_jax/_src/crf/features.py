"""Check the dense features of padded sequences, and use them as a design."""

from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.lookup import fetch, filled, first_true, in_place, namespace
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import entry
from expfam_jax._src.chain.inputs import live_positions, read_lengths


@pytree
class Features:
    """A dense design. Its rows keep the axes of their positions, so that sharded lanes need not move."""

    rows: Array
    """(blocks, T, lanes, p), with 0 in the padding."""
    width: int = static()

    @property
    def size(self) -> int:
        return self.rows.shape[-1] * self.width

    def matvec(self, coef: Array) -> Array:
        return xp.tensordot(self.rows, coef.reshape(-1, self.width), 1)

    def rmatvec(self, values: Array) -> Array:
        positions = tuple(range(self.rows.ndim - 1))
        return xp.tensordot(values, self.rows, (positions, positions)).T.ravel()

    def totals(self, power: int) -> Array:
        """Return Σ|x|^power over the positions, for each coefficient."""
        return xp.repeat(xp.sum(xp.abs(self.rows) ** power, axis=(0, 1, 2)), self.width)

    def null_component(self, coef: Array) -> Array:
        """Return the part of the coefficients that adds the same to every state's score."""
        return xp.repeat(xp.mean(coef.reshape(-1, self.width), axis=1), self.width)

    def block(self, number: Array) -> "Features":
        """Return the design of one block's positions."""
        return Features(self.rows[number], self.width)

    def update(self, coef: Array, lag: Array, values: Array, time: Array) -> tuple[Array, Array]:
        """Add `rmatvec(values)` to `coef`, and `time` times that to `lag`."""
        change = self.rmatvec(values)
        return coef + change, lag + time * change


def read_features(X: Any, lengths: Any, columns: int | None = None) -> tuple[Any, Any]:
    """Return X in floating point and a length for each sequence. `columns` is given when predicting."""
    try:
        X = as_numbers(X, "X")
    except ValueError as error:
        raise ValueError(f"{error} Pad ragged sequences to one length, and pass lengths.") from None
    shape = np.shape(X)
    if columns is None and (len(shape) != 3 or 0 in shape):
        raise ValueError(
            f"X has shape {shape}, but must be (sequences, T, p), none 0. For one sequence, pass X[None]."
        )
    if columns is not None and (len(shape) < 2 or shape[-1] != columns):
        raise ValueError(
            f"X has shape {shape}, but must be (sequences, T, {columns}), like the X of the fit."
        )
    X, lengths = cast(X, float_type(X)), read_lengths(lengths, shape[-2])
    if lengths.shape not in ((), shape[:-2]):
        raise ValueError(
            f"lengths has shape {lengths.shape}, but must be {shape[:-2]}: one for each sequence."
        )
    lengths = lengths + filled(X, shape[:-2], 0, lengths.dtype)
    known, values = in_place(lengths), in_place(X)
    if known is not None and values is not None:
        for index in first_true(
            ~namespace(values).isfinite(values) & live_positions(known, shape[-2])[..., None]
        ):
            raise ValueError(
                f"{entry('X', index)} is {fetch(values, index)}, but must be finite. "
                "If it is padding, pass lengths."
            )
    return X, lengths
