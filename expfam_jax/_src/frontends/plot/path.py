"""A regularisation path, and its cross-validation."""

from typing import Any

import numpy as np

from expfam_jax._src.base.text import check_choice
from expfam_jax._src.frontends.plot import canvas
from expfam_jax._src.frontends.plot.canvas import GUIDE, Axes, plain
from expfam_jax._src.frontends.plot.coefficients import flattened
from expfam_jax._src.frontends.plot.fits import check_kind
from expfam_jax._src.glm.inference import printing
from expfam_jax._src.glm.path import Path

_MOST_NAMED = 8


def path(path: Any, *, kind: str = "coefficients", ax: Axes = None) -> Axes:
    """Plot the slopes, or the cross-validated loss, along a path of penalties.

    The penalty falls from left to right. Vertical lines mark the least held-out loss, and the largest penalty
    within a standard error of it. The eight largest slopes are named.

    >>> X = jax.random.normal(jax.random.key(0), (200, 6))
    >>> y = X[:, 0] - X[:, 1] + jax.random.normal(jax.random.key(1), (200,))
    >>> ef.plot.path(ef.glm.fit_path(ef.families.Normal(), X, y), kind="loss").get_ylabel()
    'held-out loss'

    Args:
        path: the result of `ef.glm.fit_path`.
        kind: 'coefficients' or 'loss'.
        ax: the Matplotlib axes to draw on.

    Returns:
        The axes.
    """
    check_kind(path, Path, "path", "the result of ef.glm.fit_path")
    check_choice("kind", kind, ("coefficients", "loss"))
    if (penalties := np.asarray(path.penalties, float)).ndim > 1:
        raise ValueError("This is a batch of paths. Pass jax.tree.map(lambda a: a[i], paths).")
    converged = np.asarray(path.fits.converged)
    if not converged.any():
        raise ValueError("No fit along the path converged. Follow the warning that fit_path gave.")
    validated = path.cv_loss is not None and np.isfinite(np.asarray(path.cv_loss))[converged].any()
    # For the loss, `index` explains why there is none.
    chosen = [int(path.index(one_se)) for one_se in (False, True) if validated or kind == "loss"]

    ax = canvas.read_axes(ax)
    if kind == "loss":
        loss, se = np.asarray(path.cv_loss, float), np.asarray(path.cv_se, float)
        (line,) = ax.plot(penalties, loss, "o-", markersize=3)
        style = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
        ax.fill_between(penalties, loss - se, loss + se, label="± standard error", **style)
    else:
        _slopes(ax, path, penalties, converged)
    for index, label, dashes in zip(chosen, ("least loss", "within one s.e."), ("--", ":"), strict=False):
        ax.axvline(penalties[index], **GUIDE | {"color": "0.3", "linestyle": dashes}, label=label)
    if penalties.min() > 0:
        ax.set_xscale("log")
    elif penalties.max() > 0:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min())
    ax.xaxis.set_inverted(True)
    ax.set(xlabel="penalty", ylabel="held-out loss" if kind == "loss" else "coefficient")
    canvas.legend(ax, **{} if kind == "loss" else {"loc": "center left", "bbox_to_anchor": (1, 0.5)})
    return ax


def _slopes(ax: Axes, path: Path, penalties: np.ndarray, converged: np.ndarray) -> None:
    is_slope = ~path.fits._is_intercept
    slopes = np.where(converged[:, None], flattened(path.coef, len(penalties), -1)[:, is_slope], np.nan)
    labels, sizes = np.array(printing.terms(path.fits))[is_slope], np.nanmax(np.abs(slopes), axis=0)
    order = np.argsort(-sizes, kind="stable")
    for column in order[:_MOST_NAMED]:
        ax.plot(penalties, slopes[:, column], "-" if len(penalties) > 1 else "o", label=plain(labels[column]))
    if len(others := [column for column in order[_MOST_NAMED:] if sizes[column] > 0]):
        ax.plot(penalties, slopes[:, others], color="0.75", linewidth=0.8, zorder=1.5)
    ax.axhline(0, **GUIDE | {"linestyle": "-"})
