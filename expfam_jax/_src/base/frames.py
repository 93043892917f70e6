"""Read a data frame, and the arguments that go with its rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from expfam_jax._src.base.extras import require

_MOST_LISTED = 12


def pandas() -> Any:
    return require("pandas", "formula")


def show(value: Any) -> str:
    """Quote a label or a level as the user would type it."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    return repr(value.item() if isinstance(value, np.generic) else value)


def listed(values: Iterable[Any]) -> str:
    values = list(values)
    more = f" and {len(values) - _MOST_LISTED:,} more" if len(values) > _MOST_LISTED else ""
    return ", ".join(map(show, values[:_MOST_LISTED])) + more


def read_frame(frame: Any) -> Any:
    """Return a pandas frame, from one or from a dict of columns, one row, or another library's frame."""
    pd = pandas()
    if isinstance(frame, pd.Series):
        frame = frame.to_frame().T
    elif isinstance(frame, Mapping):
        lengths = {name: len(values) for name, values in frame.items() if np.ndim(values)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns must have one length, but have {lengths}.")
        frame = pd.DataFrame(dict(frame), index=None if lengths else [0])
    elif _is_records(frame):
        frame = pd.DataFrame(frame)
    elif not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "to_pandas"):
            raise TypeError(
                f"frame is a {type(frame).__name__}, but must be a data frame or a dict of columns. "
                "Name an array's columns with pandas.DataFrame, or for a GLM, use ef.glm.fit."
            )
        frame = frame.to_pandas()
    return frame.set_axis(list(map(str, frame.columns)), axis=1)


def _is_records(frame: Any) -> bool:
    if isinstance(frame, list):
        return bool(frame) and all(isinstance(row, Mapping) for row in frame)
    return isinstance(frame, np.ndarray) and bool(frame.dtype.names)


def column(frame: Any, name: str, use: str = "the formula", remedy: str = "") -> Any:
    if (count := np.count_nonzero(frame.columns == name)) != 1:
        found = f"{count} columns named" if count else "no column"
        raise ValueError(
            f"The frame has {found} {name!r}, which is needed for {use}. "
            f"Its columns are {listed(frame.columns) or 'none'}.{remedy * (not count)}"
        )
    return frame[name]


def names_columns(value: Any) -> bool:
    """Return whether a row argument is a column's name, or a list of them."""
    several = isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(v, str) for v in value)
    return isinstance(value, str) or several


def read_argument(frame: Any, name: str, value: Any, labels: bool = False) -> Any:
    """Return a row argument as a Series or a frame, in the frame's order. Only `labels` may be text."""
    pd = pandas()
    if isinstance(value, str):
        return column(frame, value, name, f" Add it, or pass {name}= with the values.")
    if names_columns(value) and (not labels or len(value) != len(frame)) and set(value) <= set(frame.columns):
        return pd.concat([column(frame, part, name) for part in value], axis=1)
    if not np.ndim(value):
        return pd.Series(np.full(len(frame), value))
    if len(value) != len(frame) or np.ndim(value) > 2:
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but the frame has {len(frame):,} rows. "
            "Pass one value for each row, or a column's name."
        )
    if isinstance(value, pd.Series | pd.DataFrame):
        if value.index.equals(frame.index) or not value.index.isin(frame.index).all():
            return value
        if not (value.index.is_unique and frame.index.is_unique):
            raise ValueError(
                f"{name} has the frame's row labels in another order, and some repeat. "
                f"Pass {name}.to_numpy() to go by position."
            )
        return value.reindex(frame.index)
    value = value if isinstance(value, list | np.ndarray | pd.Categorical) else np.asarray(value)
    return pd.Series(value) if np.ndim(value) == 1 else pd.DataFrame(value)


def as_floats(values: Any, name: str) -> np.ndarray:
    for dtype in values.dtypes if values.ndim > 1 else [values.dtype]:
        if dtype.kind in "mMc":
            raise ValueError(f"{name} has type {dtype}, but must hold real numbers. Convert it first.")
    try:
        return values.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers ({error}). Convert it first.") from error
