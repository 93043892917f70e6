"""Pad rows up to a few sizes, so that folds and batches of similar size share compiled code."""

from typing import Any

import numpy as np

from expfam_jax._src.glm.inputs import is_sparse

_NARROW = 64
_LEAST_NARROW, _LEAST_WIDE = 256, 32
# Up to this many entries, twice the work costs less than one compilation.
_SMALL = 2**20
# Beyond this many, a padded copy costs too much memory.
_LARGE = 2**26


def padded_size(X: Any) -> int:
    """Return the number of rows to use: a power of two for a small X, and else under an eighth more."""
    rows, columns = X.shape
    entries = max(X.nnz, rows) if is_sparse(X) else X.size
    if entries > _LARGE:
        return rows
    power = 1 << (rows - 1).bit_length()
    if entries <= _SMALL:
        return max(power, _LEAST_NARROW if columns <= _NARROW else _LEAST_WIDE)
    step = max(power // 16, 1)
    return -(-rows // step) * step


def pad_rows(values: np.ndarray, size: int, fill: float) -> np.ndarray:
    """Add rows at the end, where they leave the row numbers in errors as they are."""
    widths = [(0, size - len(values))] + [(0, 0)] * (values.ndim - 1)
    return values if size == len(values) else np.pad(values, widths, constant_values=fill)


def pad_design(X: Any, size: int, fill: float) -> Any:
    """Pad an array with `fill`. A CSR matrix gets empty rows for 0, and else copies of its last row."""
    if not is_sparse(X):
        return pad_rows(X, size, fill)
    if fill != 0:
        return X[np.minimum(np.arange(size), X.shape[0] - 1)]
    starts = np.pad(X.indptr, (0, size - X.shape[0]), mode="edge")
    return type(X)((X.data, X.indices, starts), shape=(size, X.shape[1]))
