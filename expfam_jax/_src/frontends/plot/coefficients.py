"""Estimates and their intervals, a row for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._src.base.text import entry
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.family.fit import Fit
from expfam_jax._src.frontends.delta import delta_method
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.many_labels import LabelledBatch
from expfam_jax._src.frontends.plot import canvas
from expfam_jax._src.frontends.plot.canvas import Axes
from expfam_jax._src.frontends.plot.fits import check_drawable, check_kind, check_single, find_column
from expfam_jax._src.glm.inference import printing
from expfam_jax._src.glm.inference.wald import read_level
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.latent.mixtures import GLMMixtureFit
from expfam_jax._src.solve.status import tally

_MOST_DOTS = 500


class Estimates(NamedTuple):
    """A row for each coefficient."""

    labels: list[str]
    values: np.ndarray
    """(coefficients, series). Only a mixture has several series."""
    ends: np.ndarray
    """(coefficients, 2), with NaN where there is no interval."""
    is_intercept: np.ndarray
    title: str
    cloud: np.ndarray | None = None
    """For a batch, the estimates of some of its models: (coefficients, models)."""


def coefficients(
    fit: Any,
    *,
    level: float = 0.95,
    intercept: bool = True,
    terms: Sequence[Any] | None = None,
    top: int = 40,
    ax: Axes = None,
) -> Axes:
    """Plot each coefficient with its confidence interval, or for a batch its spread over the models.

    >>> ax = ef.plot.coefficients(ef.glm.fit(ef.families.Poisson(), [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]))
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['Intercept', 'x0']

    Args:
        fit: a GLM, a batch of them, a mixture of GLMs, or the result of `family.fit`. For the last, the usual
            parameters are shown, with intervals by the delta method.
        level: the coverage of the intervals. In a batch, each interval holds this share of the converged
            models' estimates.
        intercept: whether to show the intercept.
        terms: the names or positions of the coefficients to show, in order.
        top: the most coefficients to show. If there are more, those largest in absolute value are kept.
        ax: the Matplotlib axes to draw on.

    Returns:
        The axes.
    """
    fit = fit._batch._for_printing() if isinstance(fit, LabelledBatch) else fit
    kinds = GLMFit | FormulaFit | GLMMixtureFit | Fit
    check_kind(fit, kinds, "coefficients", "a GLM, a batch or a mixture of them, or a family's fit")
    estimates, top = _read(fit, float(read_level(level))), check_size("top", top, 1)
    if terms is None:
        shown = np.flatnonzero(~estimates.is_intercept | bool(intercept))
    else:
        terms = [terms] if isinstance(terms, str | int) else terms
        shown = np.array([find_column(estimates.labels, term, "terms") for term in terms], int)
    if not (total := len(shown)):
        raise ValueError("No coefficient is left to draw. Pass intercept=True, or name some terms.")
    sizes = np.nan_to_num(np.abs(estimates.values[shown])).max(axis=1)
    shown = shown[np.sort(np.argsort(-sizes, kind="stable")[:top])]

    ax, rows = canvas.read_axes(ax, canvas.height_for(len(shown))), np.arange(len(shown))
    series = estimates.values.shape[1]
    for k, values in enumerate(estimates.values[shown].T):
        shift, label = 0.5 * (k - (series - 1) / 2) / series, f"component {k}" if series > 1 else None
        (marks,) = ax.plot(values, rows + shift, "o", markersize=5, zorder=3, label=label)
    ax.hlines(rows, *estimates.ends[shown].T, color=marks.get_color(), linewidth=2, zorder=2.5)
    if estimates.cloud is not None:
        cloud = estimates.cloud[shown]
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, cloud.shape)
        ax.scatter(cloud, rows[:, None] + jitter, color="0.6", zorder=2, **canvas.dots(cloud.size))
    if not isinstance(fit, Fit):
        ax.axvline(0, **canvas.GUIDE)
    canvas.label_rows(ax, [estimates.labels[row] for row in shown])
    ax.set_xlabel(estimates.title)
    if total > top:
        ax.set_title(f"the {top:,} largest of {total:,}", loc="right", size="small")
    canvas.legend(ax)
    return ax


def flattened(tree: Any, *shape: int) -> np.ndarray:
    """Reshape each array of a pytree to `shape`, and concatenate them along the axis whose size is −1."""
    parts = [np.asarray(part, float).reshape(shape) for part in jax.tree.leaves(tree)]
    return np.concatenate(parts, axis=shape.index(-1))


def _title(ends: np.ndarray, level: float) -> str:
    return f"estimate and {canvas.percent(level)} interval" if np.isfinite(ends).any() else "estimate"


def _read(fit: Any, level: float) -> Estimates:
    if isinstance(fit, GLMFit) and fit.status.ndim:
        return _of_batch(fit, level)
    check_single(fit)
    if isinstance(fit, Fit):
        return _of_family(fit, level)
    if isinstance(fit, GLMMixtureFit):
        values = flattened(fit.coef, len(fit.weights), -1).T
        check_drawable(fit, values, "coefficients")
        ends = np.full((len(values), 2), np.nan)
        return Estimates(printing.terms(fit._fits), values, ends, fit._fits._is_intercept, "estimate")
    ends = fit.conf_int(level)
    ends, fit = (ends.to_numpy(), fit._for_printing()) if isinstance(fit, FormulaFit) else (ends, fit)
    aliased, ends = np.asarray(fit._is_aliased), flattened(ends, -1, 2)
    values = np.where(aliased[:, None], np.nan, flattened(fit.coef, -1, 1))
    check_drawable(fit, values, "coefficients")
    labels = [
        term + " (aliased)" * int(is_aliased)
        for term, is_aliased in zip(printing.terms(fit), aliased, strict=True)
    ]
    return Estimates(labels, values, ends, fit._is_intercept, _title(ends, level))


def _of_batch(fits: GLMFit, level: float) -> Estimates:
    coef = flattened(fits.coef, fits.status.size, -1)[np.ravel(fits.converged)]
    if not len(coef):
        raise ValueError(f"No model converged: {tally(np.asarray(fits.status))}. Follow the fit's warning.")
    low, middle, high = np.quantile(coef, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
    title = f"median and central {canvas.percent(level)} of {len(coef):,} converged models"
    cloud = coef[np.random.default_rng(0).permutation(len(coef))[:_MOST_DOTS]].T
    return Estimates(
        printing.terms(fits), middle[:, None], np.c_[low, high], fits._is_intercept, title, cloud
    )


def _of_family(fit: Fit, level: float) -> Estimates:
    def params(theta: Any, family: Any = fit.family) -> dict[str, Any]:
        return family.to_params(theta) | {name: family.hyper[name] for name in fit.hyper_se}

    # The delta method moves the hyperparameters too if the function asks for the family.
    moving = (lambda theta, family: params(theta, family)) if fit.hyper_se else (lambda theta: params(theta))
    derived, labels = delta_method(moving, fit), []
    for path, value in jax.tree.leaves_with_path(derived.value):
        name = str(path[0].key) + jax.tree_util.keystr(path[1:])
        labels += [entry(name, index) for index in np.ndindex(np.shape(value))]
    values, ends = flattened(derived.value, -1, 1), flattened(derived.conf_int(level), -1, 2)
    check_drawable(fit, values, "parameters")
    return Estimates(labels, values, ends, np.zeros(len(labels), bool), _title(ends, level))
