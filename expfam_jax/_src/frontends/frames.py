"""Read a data frame and the arguments that go with its rows, and choose the rows to use."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from expfam_jax._src.base.extras import require
from expfam_jax._src.solve.status import warn

WEIGHTS = ("weights", "freq_weights")
_MOST_LISTED = 12
_ENTRY = re.compile(r"(X|y|weights|freq_weights|offset|trials)\[(\d+)(?:, \d+)?\]")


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
    elif isinstance(frame, np.ndarray) and frame.dtype.names:
        frame = pd.DataFrame(frame)
    elif not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "to_pandas"):
            raise TypeError(
                f"frame is a {type(frame).__name__}, but must be a data frame or a dict of columns. "
                "For arrays, use ef.glm.fit."
            )
        frame = frame.to_pandas()
    return frame.rename(columns=str)


def column(frame: Any, name: str, use: str = "the formula", remedy: str = "") -> Any:
    if (count := np.count_nonzero(frame.columns == name)) != 1:
        found = f"{count} columns named" if count else "no column"
        raise ValueError(
            f"The frame has {found} {name!r}, which is needed for {use}. "
            f"Its columns are {listed(frame.columns) or 'none'}.{remedy}"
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


def describe(name: str, value: Any) -> str:
    """Say how the user knows a row argument."""
    return f"Column {value!r} ({name})" if isinstance(value, str) else name


def as_floats(values: Any, name: str) -> np.ndarray:
    for dtype in values.dtypes if values.ndim > 1 else [values.dtype]:
        if dtype.kind in "mMc":
            raise ValueError(f"{name} has type {dtype}, but must hold real numbers. Convert it first.")
    try:
        return values.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers ({error}). Convert it first.") from error


@dataclasses.dataclass
class Rows:
    """The rows of a frame that can be used, and the arguments that go with them."""

    whole: Any
    """The frame as it was given."""
    used: np.ndarray
    idle: np.ndarray
    """Which rows have weight 0. Those that are neither used nor idle have a missing value."""
    arguments: dict[str, Any]
    titles: dict[str, str]
    """For each array that the GLM is given, how errors should refer to it."""

    @classmethod
    def select(cls, frame: Any, columns: Sequence[str], given: Mapping[str, Any], missing: str) -> "Rows":
        """Leave out rows of weight 0, and deal with values missing from `columns` or from the arguments."""
        titles = {name: describe(name, value) for name, value in given.items() if value is not None}
        values = {name: read_argument(frame, name, given[name], name == "y") for name in titles}
        values = {name: v if name == "y" else as_floats(v, titles[name]) for name, v in values.items()}
        for name, value in values.items():
            if value.ndim > 1 and name not in ("y", "offset"):
                raise ValueError(f"{name} has shape {value.shape}, but must have one value for each row.")
        idle = np.any([np.zeros(len(frame), bool)] + [values[w] == 0 for w in WEIGHTS if w in values], axis=0)
        parts = [(f"Column {name!r}", column(frame, name)) for name in columns]
        used = ~idle
        for title, part in parts + [(titles[name], value) for name, value in values.items()]:
            absent = np.asarray(pandas().isna(part))
            absent = used & (absent.any(axis=1) if absent.ndim > 1 else absent)
            if missing == "raise" and absent.any():
                more = f", and in {absent.sum() - 1:,} more" if absent.sum() > 1 else ""
                raise ValueError(
                    f"{title} has a missing value (NaN) in row {show(frame.index[absent.argmax()])}{more}. "
                    "Fill it in, or fit with missing='drop'."
                )
            used &= ~absent
        return cls(frame, used, idle, {name: value[used] for name, value in values.items()}, titles)

    @property
    def count(self) -> int:
        return int(self.used.sum())

    @property
    def incomplete(self) -> np.ndarray:
        return ~(self.used | self.idle)

    def take(self, columns: Sequence[str]) -> Any:
        """Return the used rows of these columns, numbered from 0, since formulaic needs unique labels."""
        return self.whole.loc[self.used, list(columns)].reset_index(drop=True)

    def row(self, position: Any) -> str:
        """Name one of the used rows by its label."""
        return f"row {show(self.whole.index[np.flatnonzero(self.used)[int(position)]])}"

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Return a result for every row: NaN where a value was missing and, as for arrays, 0 at weight 0."""
        result = np.full((len(self.used), *values.shape[1:]), np.nan)
        result[self.idle], result[self.used] = 0, values
        return result

    @contextlib.contextmanager
    def labelling_errors(self) -> Iterator[None]:
        """Turn the `y[17]` of a GLM's error into a column and a row label."""
        try:
            yield
        except ValueError as error:
            if (match := _ENTRY.match(str(error))) is None:
                raise
            where = f"{self.titles.get(match[1], match[1])} in {self.row(match[2])}"
            raise ValueError(where + str(error)[match.end() :]) from None

    @contextlib.contextmanager
    def labelling_warnings(self) -> Iterator[None]:
        """Turn the position in a prediction's warning into a row label."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        for one in caught:
            warn(re.sub(r"\brow (\d+)", lambda match: self.row(match[1]), str(one.message)), one.category)
