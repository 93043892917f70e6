"""The residual plots of a GLM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from expfam_jax._src.base.labels import check_row_order, is_pandas
from expfam_jax._src.base.text import check_choice
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import WEIGHTS
from expfam_jax._src.frontends.plot import canvas
from expfam_jax._src.frontends.plot.canvas import GUIDE, Axes, plain
from expfam_jax._src.frontends.plot.fits import check_drawable, check_kind, check_single, on_host
from expfam_jax._src.frontends.plot.slices import entry_names, weighted_rows
from expfam_jax._src.glm.result import GLMFit

_NAMED = 3
_ROWS_A_BIN, _MOST_BINS = 10, 12


class Residuals(NamedTuple):
    """The values to plot for each row. `fitted` and `values` have a column for each entry of the mean."""

    fitted: np.ndarray
    values: np.ndarray
    hat: np.ndarray
    cooks: np.ndarray
    rows: np.ndarray
    """Their labels."""
    entries: list[str]
    title: str

    def styles(self) -> list[dict[str, Any]]:
        """Return how to draw the points of each entry."""
        names: list[Any] = [plain(name) for name in self.entries] or [None]
        return [{"color": f"C{k}", "label": n} | canvas.dots(self.values.size) for k, n in enumerate(names)]


def _trend(ax: Axes, x: np.ndarray, y: np.ndarray, color: str) -> None:
    """Join the means of bins that hold equally many rows. Rows of equal x stay together."""
    cuts = np.quantile(x, np.linspace(0, 1, np.clip(len(x) // _ROWS_A_BIN, 1, _MOST_BINS) + 1)[1:-1])
    codes = np.unique(np.searchsorted(cuts, x), return_inverse=True)[1]
    if len(counts := np.bincount(codes)) > 1:
        ax.plot(np.bincount(codes, x) / counts, np.bincount(codes, y) / counts, color=color, linewidth=1.6)


def _against_fitted(ax: Axes, residuals: Residuals, values: np.ndarray) -> None:
    for x, y, style in zip(residuals.fitted.T, values.T, residuals.styles(), strict=True):
        ax.scatter(x, y, **style)
        _trend(ax, x, y, style["color"] if residuals.entries else "C3")
    if residuals.fitted.min() > 0 and residuals.fitted.max() > 8 * np.median(residuals.fitted):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        if residuals.fitted.max() < 100 * residuals.fitted.min():
            ax.xaxis.set_major_locator(canvas.matplotlib("ticker").LogLocator(subs=(1, 2, 5)))
            ax.tick_params(axis="x", which="minor", labelbottom=False)


def _residuals(ax: Axes, residuals: Residuals) -> None:
    _against_fitted(ax, residuals, residuals.values)
    ax.axhline(0, **GUIDE)
    ax.set(title="Residuals", xlabel="fitted mean", ylabel=residuals.title)


def _quantiles(ax: Axes, residuals: Residuals) -> None:
    normal = ndtri((np.arange(len(residuals.values)) + 0.5) / len(residuals.values))
    for values, style in zip(residuals.values.T, residuals.styles(), strict=True):
        ax.scatter(normal, np.sort(values), **style)
    ax.axline((0, 0), slope=1, **GUIDE)
    ax.set(title="Normal Q-Q", xlabel="normal quantile", ylabel=residuals.title)


def _scale(ax: Axes, residuals: Residuals) -> None:
    _against_fitted(ax, residuals, np.sqrt(np.abs(residuals.values)))
    ax.set(title="Scale", xlabel="fitted mean", ylabel="√|residual|")


def _influence(ax: Axes, residuals: Residuals) -> None:
    ax.scatter(residuals.hat, residuals.cooks, color="C0", **canvas.dots(len(residuals.hat)))
    named = [row for row in np.argsort(-residuals.cooks)[:_NAMED] if np.isfinite(residuals.cooks[row])]
    ax.plot(residuals.hat[named], residuals.cooks[named], "o", color="C3", markersize=4)
    ax.margins(0.1)
    (left, right), (bottom, top), height = ax.get_xlim(), ax.get_ylim(), np.inf
    line = 0.08 * (top - bottom)
    for rank, row in enumerate(named):
        # Each label points inwards, sits at least a line below the last, and leaves room for the rest.
        x, y = residuals.hat[row], residuals.cooks[row]
        inward = 1 if x < (left + right) / 2 else -1
        height = max(min(y, height - line), bottom + (len(named) - rank) * line)
        ax.annotate(
            plain(residuals.rows[row]),
            (x, y),
            (x + 0.06 * inward * (right - left), height),
            ha="left" if inward > 0 else "right",
            va="center",
            size="small",
            arrowprops={"arrowstyle": "-", "color": "0.55", "linewidth": 0.6},
        )
    ax.set(title="Influence", xlabel="leverage", ylabel="Cook's distance")


_PANELS: dict[str, Callable[[Axes, Residuals], None]] = {
    "residuals": _residuals,
    "qq": _quantiles,
    "scale": _scale,
    "influence": _influence,
}


def diagnostics(
    fit: Any,
    X: Any,
    y: Any = None,
    *,
    which: str | Sequence[str] | None = None,
    kind: str | None = None,
    ax: Any = None,
    **rows: Any,
) -> Any:
    """Draw the diagnostic plots of a GLM.

    They show the standardised residuals against the fitted means and against normal quantiles, the scale of
    the residuals, and the influence of each row.

    >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
    >>> axes = ef.plot.diagnostics(ef.glm.fit(ef.families.Poisson(), x, y), x, y)
    >>> [ax.get_title() for ax in axes]
    ['Residuals', 'Normal Q-Q', 'Scale', 'Influence']

    Args:
        fit: one GLM, fitted to arrays or by a formula.
        X: the design that was fitted. For a formula fit, the data frame.
        y: the response. A formula fit reads it from the frame.
        which: the panels to draw: any of 'residuals', 'qq', 'scale' and 'influence'. The default is all four
            in that order, or as many as there are axes in `ax`.
        kind: the residuals to use, 'deviance' or 'pearson'. The default is 'deviance', unless those have no
            sign or do not exist.
        ax: the Matplotlib axes for each panel.
        **rows: `offset`, `trials`, `weights` and the like, as the fit's methods take them.

    Returns:
        The axes of one panel, or a flat array of those of several.
    """
    check_kind(fit, GLMFit | FormulaFit, "diagnostics", "a GLM")
    check_single(fit)
    default = list(_PANELS)[: None if ax is None else np.size(ax)]
    panels: list[Any] = default if which is None else np.ravel(which).tolist()
    for panel in panels or [None]:
        check_choice("which", panel, list(_PANELS))
    residuals = _read(fit, X, y, kind, rows)
    if "influence" in panels and not np.isfinite(residuals.cooks).any():
        raise ValueError(
            "This fit has no leverages, since it failed or is too large. Pass which='residuals'."
        )

    axes = canvas.read_panels(ax, len(panels), "panels")
    for panel, one in zip(panels, axes, strict=True):
        _PANELS[panel](one, residuals)
    canvas.legend(axes[0])
    return axes[0] if len(axes) == 1 else axes


def _read(fit: Any, X: Any, y: Any, kind: str | None, rows: dict[str, Any]) -> Residuals:
    formula = isinstance(fit, FormulaFit)
    if y is None and not formula:
        raise ValueError("A fit stores no rows, so residuals need y. Call ef.plot.diagnostics(fit, X, y).")
    inner = fit._fit if formula else fit
    response = inner._model.response(fit.family)
    signed = not (response.coef_shape or inner._model.natural)
    kind = kind or ("deviance" if signed else "pearson")
    check_choice("kind", kind, ("deviance", "pearson"))
    if kind == "deviance" and not signed:
        raise ValueError("This fit has no signed deviance residuals. Pass kind='pearson'.")

    if not formula:
        check_row_order(X=X, y=y, **rows)
    arguments = {name: value for name, value in rows.items() if name != "freq_weights"}
    fitted, values = fit.predict(X, **arguments), fit.residuals(X, y, kind=kind, **arguments)
    count, labelled = len(values), [v.index for v in (values, X, y) if is_pandas(v)]
    labels = np.asarray(labelled[0], object) if labelled else np.arange(count)
    fitted, values = (np.asarray(v, float).reshape(count, -1) for v in (fitted, values))
    hat = cooks = np.full(count, np.nan)
    if inner._root is not None:
        hat, cooks = (np.asarray(v, float) for v in fit.influence(X, y, **arguments)[:2])
    # With several predictors in a row, its leverage is their total, and says little of any one residual.
    left = 1 - np.nan_to_num(hat) * (response.size == 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = values / np.sqrt(float(fit.dispersion) * np.where(left > 1e-6, left, np.nan))[:, None]

    used = np.isfinite(values + fitted).all(axis=1) & _counted(fit, X, y, rows)
    check_drawable(fit, values[used], "residuals")
    title = f"standardised {'Pearson' if kind == 'pearson' else kind} residual"
    return Residuals(
        fitted[used], values[used], hat[used], cooks[used], labels[used], entry_names(fit), title
    )


def _counted(fit: Any, X: Any, y: Any, rows: dict[str, Any]) -> Any:
    """Return which rows have a positive weight."""
    if isinstance(fit, FormulaFit):
        return weighted_rows(fit, X, y, rows)[0].used
    positive = (on_host(rows[name], name) > 0 for name in WEIGHTS if rows.get(name) is not None)
    return np.all(np.broadcast_arrays(True, *positive), axis=0)
