"""What all plots share: their axes, colours and text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from expfam_jax._src.base.extras import require

Axes = Any
"""Stands for Matplotlib's `Axes`, since Matplotlib is not imported until it is needed."""

GUIDE = {"color": "0.55", "linewidth": 0.9, "linestyle": "--", "zorder": 1}
"""The style of a line that is only there for comparison."""
SIZE = (6.0, 3.8)


def matplotlib(module: str = "") -> Any:
    return require(f"matplotlib.{module}".rstrip("."))


def read_axes(ax: Axes, size: tuple[float, float] = SIZE) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is None:
        return matplotlib("pyplot").subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(
            f"ax is a {type(ax).__name__}, but must be one matplotlib Axes, such as plt.subplots()[1]."
        )
    return ax


def read_panels(ax: Any, count: int, nouns: str) -> np.ndarray:
    """Return a flat array of `count` axes: the user's, or those of a new figure."""
    if ax is not None:
        if len(axes := [read_axes(one) for one in np.ravel(ax)]) != count:
            raise ValueError(
                f"ax has {len(axes)} axes for {count} {nouns}. Pass one for each, or use which=."
            )
        return np.array(axes)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = SIZE if count == 1 else (4.0 * columns, 3.0 * rows)
    figure = matplotlib("pyplot").figure(figsize=size, layout="constrained")
    return np.array([figure.add_subplot(rows, columns, k + 1) for k in range(count)])


def height_for(rows: int) -> tuple[float, float]:
    """Return the size of a figure with this many labelled rows."""
    return SIZE[0], max(2.0, 0.9 + 0.25 * rows)


def plain(name: Any) -> str:
    """Escape a user's label so that Matplotlib shows it literally."""
    text = str(name).replace("$", r"\$") if matplotlib().rcParams["text.parse_math"] else str(name)
    # A legend leaves out labels that start with an underscore.
    return f" {text}" if text.startswith("_") else text


def label_rows(ax: Axes, labels: Sequence[Any], places: Any = None) -> None:
    """Label rows from the top down."""
    places = np.arange(len(labels)) if places is None else places
    ax.set_yticks(places, [plain(label) for label in labels])
    ax.set_ylim(places[-1] + 0.6, places[0] - 0.6)
    ax.tick_params(axis="y", length=0)


def label_columns(ax: Axes, labels: Sequence[Any]) -> None:
    """Label the places 0, 1, ... along the bottom, rotated if they would collide."""
    texts = [plain(label) for label in labels]
    room = 11 * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    crowded = len(texts) * (max(map(len, texts)) + 1) > room
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(range(len(texts)), texts, **slant)


def integer_ticks(axis: Any) -> None:
    axis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def dots(count: int) -> dict[str, Any]:
    """Return the style of a scatter of this many points, which fade as they crowd."""
    size, alpha = np.clip(250 / np.sqrt(max(count, 1)), 4, 22), np.clip(10 / np.sqrt(max(count, 1)), 0.2, 0.7)
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 5000}


def legend(ax: Axes, **options: Any) -> None:
    """Add a legend, if anything has a label."""
    if ax.get_legend_handles_labels()[0]:
        # Left to its default, matplotlib warns when finding the place is slow.
        ax.legend(**{"loc": "best", "fontsize": "small", "framealpha": 0.8, "edgecolor": "none"} | options)


def percent(level: float) -> str:
    return f"{100 * level:.6g}%"
