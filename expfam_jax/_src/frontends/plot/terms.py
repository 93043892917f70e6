"""Plot each smooth and each random effect."""

from typing import Any

import numpy as np
from scipy import special

from expfam_jax._src.base.frames import read_frame
from expfam_jax._src.base.precision import in_float64, run_on_host
from expfam_jax._src.frontends.additive_fit import AdditiveFit, FittedTerm
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.plot import canvas
from expfam_jax._src.frontends.plot.canvas import Axes
from expfam_jax._src.frontends.plot.fits import check_drawable, check_kind
from expfam_jax._src.frontends.terms import RandomEffect
from expfam_jax._src.glm.inference.wald import critical_value, read_level

_MOST_LABELLED = 30
_MOST_MARKS = 2000


@in_float64
def terms(fit: Any, frame: Any = None, *, which: Any = None, level: float = 0.95, ax: Any = None) -> Any:
    """Plot each smooth and random effect with its uncertainty, on the scale of the linear predictor.

    A smooth of two variables is drawn as a map. A random effect with more than 30 groups is drawn against
    normal quantiles.

    >>> x = np.linspace(0, 6, 40)
    >>> frame = {"x": x, "y": np.sin(x) + np.cos(99 * x) / 5}
    >>> fit = ef.glm.from_formula("y ~ s(x)", frame, ef.families.Normal())
    >>> ef.plot.terms(fit, frame)[0].get_xlabel()
    'x'

    Args:
        fit: a fit by `from_formula` that has smooths or random effects.
        frame: rows to mark along each smooth, to show where it has data.
        which: the name of a term, or a list of names. The default is all of them.
        level: the coverage of the bands and the intervals.
        ax: the Matplotlib axes for each term.

    Returns:
        A flat array of the axes.
    """
    check_kind(fit, AdditiveFit, "terms", "a formula's fit with s(x) or re(g)")
    chosen = fit._fitted_terms
    if which is not None:
        chosen = [term for name in np.ravel(which).tolist() for term in fit._named(name, None)]
    check_drawable(fit, [term.edf for term in chosen], "terms")
    critical = float(run_on_host(critical_value, fit._for_tests, float(read_level(level))))
    frame = None if frame is None else read_frame(frame)
    marks = [None if frame is None else _marks(term.term, frame) for term in chosen]
    axes = canvas.read_panels(ax, len(chosen), "terms")
    for one, fitted, points in zip(axes, chosen, marks, strict=True):
        index, values, errors = fitted.overview()
        entries = range(values.shape[1]) if fitted.statistic or len(values.T) == 1 else fit._entries(True)
        labels = [canvas.plain(entry) if len(entries) > 1 else None for entry in entries]
        if isinstance(fitted.term, RandomEffect):
            _draw_groups(one, index, values, critical * errors, labels)
        elif index.nlevels == 1:
            _draw_curve(one, index, values, critical * errors, labels, points)
        else:
            _draw_map(one, index, values[:, 0], labels[0], points)
        one.set_title(canvas.plain(_title(fitted, fit._fit._model.natural)), size="medium")
        canvas.legend(one)
    return axes


def _title(fitted: FittedTerm, natural: bool) -> str:
    size = f"sd {fitted.sd:.3g}" if isinstance(fitted.term, RandomEffect) else f"edf {fitted.edf:.1f}"
    return f"θ{fitted.statistic}: " * natural + f"{fitted.term.name}, {size}"


def _marks(term: Any, frame: Any) -> np.ndarray | None:
    """Return some of the points at which a smooth has data, as (variables, points)."""
    if isinstance(term, RandomEffect):
        return None
    rows = Rows.select(frame, term.columns, {}, "drop")
    points = np.unique(np.array(term.points(rows))[:, term.multiplier(rows)[:, 0] != 0], axis=1)
    return points[:, :: points.shape[1] // _MOST_MARKS + 1]


def _draw_curve(
    ax: Axes, x: Any, values: np.ndarray, half_widths: np.ndarray, labels: list, marks: Any
) -> None:
    for effect, half, label in zip(values.T, half_widths.T, labels, strict=True):
        (line,) = ax.plot(x.to_numpy(), effect, label=label)
        ax.fill_between(
            x.to_numpy(), effect - half, effect + half, color=line.get_color(), alpha=0.2, linewidth=0
        )
    if marks is not None:
        ax.vlines(marks[0], 0, 0.03, color="0.3", linewidth=0.5, transform=ax.get_xaxis_transform())
    ax.axhline(0, **canvas.GUIDE)
    ax.set(xlabel=canvas.plain(x.name), ylabel="effect")


def _draw_map(ax: Axes, grid: Any, values: np.ndarray, label: str | None, marks: Any) -> None:
    limit, surface = np.abs(values).max(), values.reshape(grid.levshape).T
    filled = ax.contourf(*grid.levels, surface, levels=14, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(filled, ax=ax, label="effect" if label is None else f"effect on {label}")
    if marks is not None:
        ax.scatter(*marks, color="0.2", **canvas.dots(marks.shape[1]) | {"s": 4})
    ax.set(xlabel=canvas.plain(grid.names[0]), ylabel=canvas.plain(grid.names[1]))


def _draw_groups(ax: Axes, groups: Any, values: np.ndarray, half_widths: np.ndarray, labels: list) -> None:
    count, few = len(groups), len(groups) <= _MOST_LABELLED
    places = np.arange(count) if few else special.ndtri((np.arange(count) + 0.5) / count)
    for k, label in enumerate(labels):
        order = np.argsort(values[:, 0 if few else k], kind="stable")
        effect, half, at = values[order, k], half_widths[order, k], places + few * 0.5 * k / len(labels)
        (dots,) = ax.plot(effect, at, "o", markersize=4 if few else 2, zorder=3, label=label)
        ax.hlines(
            at, effect - half, effect + half, color=dots.get_color(), alpha=0.6 if few else 0.2, linewidth=1
        )
    if few:
        names = [":".join(map(str, group)) if groups.nlevels > 1 else group for group in groups[order]]
        canvas.label_rows(ax, names)
        ax.tick_params(axis="y", labelsize="x-small")
    ax.axvline(0, **canvas.GUIDE)
    ax.set(
        xlabel="effect", ylabel=canvas.plain(":".join(map(str, groups.names))) if few else "normal quantile"
    )
