"""Keep the digits of points far from 0, such as timestamps, that a cast to float32 would lose."""

from typing import Any

import numpy as np

from expfam_jax._src.base.arrays import cast, concrete
from expfam_jax._src.solve.status import warn

_MOST_ROUNDING = 1e-3
"""As a share of a column's range."""


def choose_origin(X: Any, weights: Any, dtype: np.dtype, movable: bool, name: str = "X") -> np.ndarray:
    """Return what to subtract from X, which is 0 unless it is `movable`. Warn if rounding still matters."""
    origin = np.zeros(X.shape[1], dtype)
    if not isinstance(X, np.ndarray) or np.can_cast(X.dtype, dtype):
        return origin
    live = np.all(np.isfinite(cast(X, dtype)), axis=1)
    if weights is not None and (known := concrete(weights)) is not None:
        live &= known > 0
    if not live.any():
        return origin
    X = X[live].astype(float)
    if movable:
        origin = np.clip(0, X.min(axis=0), X.max(axis=0)).astype(dtype)
    errors, ranges = np.abs(X - origin - (X - origin).astype(dtype)).max(axis=0), np.ptp(X, axis=0)
    for column in np.flatnonzero((errors > _MOST_ROUNDING * ranges) & (ranges > 0))[:1]:
        warn(
            f"{dtype} rounds column {column} of {name} by up to {errors[column]:.2g}, and its range is only "
            f"{ranges[column]:.2g}. Centre it, or use float64: jax.config.update('jax_enable_x64', True).",
            RuntimeWarning,
        )
    return origin


def from_origin(X: Any, origin: Any) -> Any:
    """Return X − origin, in double precision if both are on the host."""
    known = concrete(origin)
    if known is None or not isinstance(X, np.ndarray):
        return cast(X, origin.dtype) - origin[None]
    return X - known.astype(float) if known.any() else X
