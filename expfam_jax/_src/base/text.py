"""Plain-text tables for printing fits."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np


class Text(str):
    """A string that shows itself as it prints, in a terminal or a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def number(value: Any, digits: int = 6) -> str:
    """Format a scalar, or a short view of an array on one line."""
    text = np.array2string(
        np.asarray(value), formatter={"all": lambda v: f"{v:.{digits}g}"}, threshold=16, separator=", "
    )
    return " ".join(text.split())


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align rows under a header: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        rest = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "  ".join([cells[0].ljust(widths[0]), *rest]).rstrip()

    return "\n".join(map(line, [header, *rows]))


def entry(name: str, index: Sequence[int]) -> str:
    """Return how a user would index `name`, as in `Y[3, 17]`."""
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Raise unless the argument `name` is one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(
            f"{name} is {value!r}, but must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}."
        )
