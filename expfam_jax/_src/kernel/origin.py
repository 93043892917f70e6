"""Keep the digits of points far from 0, such as timestamps, that a cast to float32 would lose."""

from typing import Any

import numpy as np

from expfam_jax._src.base.arrays import cast, concrete
from expfam_jax._src.solve.status import warn

_MOST_ROUNDING = 1e-3
"""As a share of a column's range."""


def _rows_at_risk(X: Any, weights: Any, dtype: np.dtype) -> np.ndarray:
    """Return the rows that count, in double precision, or none if a cast to `dtype` cannot harm X."""
    if not isinstance(X, np.ndarray) or np.can_cast(X.dtype, dtype):
        return np.zeros((0, X.shape[1]))
    live = np.all(np.isfinite(cast(X, dtype)), axis=1)
    if weights is not None and (known := concrete(weights)) is not None:
        live &= known > 0
    return X[live].astype(float)


def choose_origin(X: Any, weights: Any, dtype: np.dtype) -> np.ndarray:
    """Return what to subtract from X: the point of each column's range that is nearest 0."""
    if not len(X := _rows_at_risk(X, weights, dtype)):
        return np.zeros(X.shape[1], dtype)
    return np.clip(0, X.min(axis=0), X.max(axis=0)).astype(dtype)


def warn_of_rounding(X: Any, name: str, weights: Any, dtype: np.dtype) -> None:
    """Warn if a cast to `dtype` would blur a column of X."""
    if not len(X := _rows_at_risk(X, weights, dtype)):
        return
    errors, ranges = np.abs(X - X.astype(dtype)).max(axis=0), np.ptp(X, axis=0)
    for column in np.flatnonzero((errors > _MOST_ROUNDING * ranges) & (ranges > 0))[:1]:
        warn(
            f"{dtype} rounds column {column} of {name} by up to {errors[column]:.2g}, and its range is only "
            f"{ranges[column]:.2g}. Centre it, or use float64: jax.config.update('jax_enable_x64', True).",
            RuntimeWarning,
        )


def from_origin(X: Any, origin: Any) -> Any:
    """Return X − origin, in double precision if both are on the host."""
    known = concrete(origin)
    if known is None or not isinstance(X, np.ndarray):
        return cast(X, origin.dtype) - origin[None]
    return X - known.astype(float) if known.any() else X
