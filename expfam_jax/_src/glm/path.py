"""Fits along a sequence of penalties, each started from the last, and their cross-validation."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base import progress
from expfam_jax._src.base.arrays import as_numbers, cast, concrete, epsilon, full_precision, unmasked
from expfam_jax._src.base.backend import jit_if_traced, xp
from expfam_jax._src.base.batching import choose, only_if
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts, Shown, Table
from expfam_jax._src.base.keys import permutation
from expfam_jax._src.base.labels import by_column, check_row_order
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import number
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.family.family import Family
from expfam_jax._src.glm.diagnosis import report_path
from expfam_jax._src.glm.estimation import Solved, estimate
from expfam_jax._src.glm.inference.diagnostics import held_out_loss
from expfam_jax._src.glm.inputs import read, read_labels
from expfam_jax._src.glm.model import ARRAYS, Data, Settings
from expfam_jax._src.glm.result import GLMFit

# A ridge never makes a slope 0, so its path starts at this multiple of the largest curvature.
_FIRST_RIDGE = 100


@pytree
class Path(Shown):
    """The result of `fit_path`. Each array has a leading axis over the penalties, the largest first.

    `path[i]` is the fit at the i-th penalty.

    >>> path = ef.glm.fit_path(ef.families.Poisson(), [0, 1], [3, 6], penalties=[2, 1], folds=None)
    >>> len(path), round(float(path[1].slopes[0]), 4)
    (2, 0.2231)
    """

    penalties: Array
    """The penalties λ. The share `l1_ratio` of each is the l1 penalty, and the rest is the l2 penalty."""
    fits: GLMFit
    """A batch, with the fit to all rows at each penalty."""
    cv_loss: Array | None
    """The mean held-out loss of an observation; NaN where a fold's fit failed."""
    cv_se: Array | None
    """Its standard error over the folds."""

    @property
    def coef(self) -> Array:
        """The coefficients at each penalty, along the first axis."""
        return self.fits.coef

    @eager("self")
    def index(self, one_se: bool = False) -> Array:
        """Return the position of the penalty that cross-validation chooses, as an integer scalar.

        >>> x, y = [0, 0, 1, 1], [1, 2, 8, 9]
        >>> path = ef.glm.fit_path(ef.families.Poisson(), x, y, penalties=[9, 0.1], folds=[0, 1, 0, 1])
        >>> int(path.index())
        1

        Args:
            one_se: False chooses the least `cv_loss`. True chooses the largest penalty whose loss is within
                one standard error of the least.
        """
        if self.cv_loss is None or self.cv_se is None:
            raise ValueError("The path was not cross-validated. Pass folds=5, or choose by path.fits.bic.")
        loss = xp.where(xp.isnan(self.cv_loss) | ~self.fits.converged, xp.inf, self.cv_loss)
        if (known := concrete(loss)) is not None and np.isinf(known).all():
            raise ValueError("At no penalty did every fold give a finite loss. Use fewer folds, or add data.")
        least = xp.argmin(loss)
        return xp.argmax(loss <= loss[least] + self.cv_se[least]) if one_se else least

    @property
    def best(self) -> GLMFit:
        """The fit at the penalty of least `cv_loss`."""
        return self.fits[self.index()]

    @property
    def best_penalty(self) -> Array:
        """The penalty λ with the least `cv_loss`."""
        return self.penalties[self.index()]

    def __len__(self) -> int:
        return len(self.penalties)

    def __getitem__(self, index: Any) -> GLMFit:
        return self.fits[index]

    def _view(self) -> Parts:
        if self.penalties.ndim != 1:
            return [f"Paths of shape {self.penalties.shape}"]
        slopes = np.asarray(self.fits.slopes).reshape(len(self), -1)
        columns = {
            "Penalty": self.penalties,
            "Nonzero": (slopes != 0).sum(axis=1),
            "Deviance": self.fits.deviance,
        }
        if self.cv_loss is not None:
            columns = columns | {"CV loss": self.cv_loss, "Std. Error": self.cv_se}
        rows = zip(*map(np.asarray, columns.values()), strict=True)
        return [Table(list(columns), [[number(v, 5) for v in row] for row in rows])]


@eager(*ARRAYS)
def fit_path(
    family: Family,
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 1.0,
    penalties: Any = 50,
    min_ratio: float | None = None,
    penalty_factors: Any = 1.0,
    folds: Any = 5,
    key: Array | None = None,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    **options: Any,
) -> Path:
    """Fit a lasso, ridge or elastic-net GLM over a sequence of penalties, and cross-validate it.

    At each penalty λ, the fit has l1 = λ · l1_ratio and l2 = λ · (1 − l1_ratio).

    >>> X = jax.random.normal(jax.random.key(0), (200, 6))
    >>> y = X[:, 0] - X[:, 1] + jax.random.normal(jax.random.key(1), (200,))
    >>> path = ef.glm.fit_path(ef.families.Normal(), X, y, penalties=8, min_ratio=0.02)
    >>> (path[path.index(one_se=True)].slopes != 0).tolist()
    [True, True, False, False, False, False]

    The arguments not listed here are as in `ef.glm.fit`.

    Args:
        l1_ratio: 1 for the lasso, 0 for ridge, and between them the elastic net (Zou and Hastie, 2005).
        penalties: the values of λ, or how many to use. Given a number, the path descends from the least λ
            that makes every slope 0.
        min_ratio: the last λ of that path divided by the first. The default is 1e-4, or 0.01 with more
            columns than rows. The path goes further if its l2 would still exceed this share of the loss's
            curvature in some column.
        penalty_factors: (p,) multipliers of λ, one for each column. 0 leaves a column unpenalised.
        folds: the number of folds, (n,) fold labels, or None for no cross-validation. In each fold's fit, λ
            is scaled by that fit's share of the total weight. The held-out loss is the deviance if the family
            has a dispersion, and otherwise −2 log p.
        key: the JAX random key that assigns rows to folds. The default is a fixed one.
        **options: those of `fit`, except `l1`, `l2` and `init`.

    Returns:
        An `ef.glm.Path`. `path[i]` is the fit at the i-th penalty, and `path.best` is the one with the least
        cross-validated loss.
    """
    for name in {"l1", "l2", "init", "many", "natural"} & set(options):
        raise TypeError(f"fit_path takes no {name}. Pass penalties=..., with l1_ratio=1 for l1 or 0 for l2.")
    if not _holds(as_numbers(l1_ratio, "l1_ratio"), lambda ratio: ratio.ndim == 0 and 0 <= ratio <= 1):
        raise ValueError(f"l1_ratio is {l1_ratio}, but must be one number from 0 to 1.")
    data = Data(X, y, weights, freq_weights, offset, trials)
    check_row_order(**data._asdict(), folds=folds)
    inputs = read(family, data, l1=1.0, **options)
    (rows, columns), dtype = inputs.shared.X[0].shape, inputs.settings.dispersion.dtype
    penalty_factors = by_column(penalty_factors, "penalty_factors", inputs.names[0], columns, fill=None)
    factors: Any = cast(as_numbers(penalty_factors, "penalty_factors"), dtype)
    if factors.shape not in [(), (columns,)] or not _holds(
        factors, lambda v: np.all((v >= 0) & (v < np.inf)) and v.any()
    ):
        raise ValueError(
            f"penalty_factors must be {columns} finite numbers from 0, one for each column, not all 0."
        )

    if np.ndim(penalties) == 0:
        min_ratio = (0.01 if columns > rows else 1e-4) if min_ratio is None else min_ratio
        if not 0 < min_ratio < 1:
            raise ValueError(f"min_ratio is {min_ratio}, but must be between 0 and 1.")
        penalties = np.ones(check_size("penalties", penalties, 1))
    elif min_ratio is not None:
        raise ValueError("min_ratio serves only to choose the penalties, but they were given. Leave it out.")
    penalties = cast(as_numbers(penalties, "penalties"), dtype)
    if (
        penalties.ndim != 1
        or not len(penalties)
        or not _holds(penalties, lambda v: np.all((v >= 0) & (v < np.inf)))
    ):
        raise ValueError("penalties must be their number, or a list of finite numbers from 0.")

    codes, count = _read_folds(folds, rows, key)
    numbers = penalties, min_ratio, as_numbers(l1_ratio, "l1_ratio"), xp.broadcast_to(factors, columns)
    schedule = Schedule(*cast(numbers, dtype), codes)
    fields, status = _fit_all(inputs.family, inputs.shared, inputs.settings, schedule, count)
    path = Path(fields[0], dataclasses.replace(fields[1], _names=inputs.names), *fields[2:])
    report_path(inputs, path.fits, status)
    return path


def _holds(values: Any, test: Any) -> bool:
    """Return whether the values pass the test. Traced values cannot be checked, and pass."""
    return (known := concrete(values)) is None or bool(test(known))


def _read_folds(folds: Any, rows: int, key: Array | None) -> tuple[Any, int]:
    """Return each row's fold, and the number of folds."""
    if folds is None:
        return None, 0
    if np.ndim(folds := unmasked(folds)) == 0:
        if check_size("folds", folds, 2) > rows:
            raise ValueError(f"folds is {folds}, but there are only {rows} rows.")
        return permutation(key, rows) % folds, int(folds)
    if isinstance(folds, jax.core.Tracer) or len(folds) != rows:
        raise ValueError(
            f"folds must be their number, or a label for each of the {rows} rows that is not traced."
        )
    return read_labels(folds, "folds")


class Schedule(NamedTuple):
    """The penalties and the folds of a path."""

    penalties: Any
    """The values of λ. If `min_ratio` is given they are still to be chosen, and only the length matters."""
    min_ratio: Any
    l1_ratio: Any
    factors: Any
    folds: Any
    """Each row's fold, or None."""


def _choose_penalties(schedule: Schedule, solved: Solved) -> Array:
    """Return a geometric sequence of penalties, given the fit in which every slope is 0.

    An l1 penalty is measured against that fit's score, and an l2 penalty against its curvature.
    """
    factors, ratio = schedule.factors, schedule.l1_ratio
    (block, *_), objective, point = xp.stop_gradient(
        (solved.columns.blocks, solved.objective, solved.solution.point)
    )
    scale = block.basis.transform.diagonal()[-len(factors) :]
    curvatures = objective.likelihood.expand(objective.design.matvec(point), observed=False).hessian

    def per_column(values: Array, unit: Array) -> Array:
        largest = xp.max(xp.abs(values[block.place].reshape(-1, block.width)), axis=1)[-len(factors) :]
        return xp.where((factors > 0) & (unit != 0), largest / unit / factors, 0)

    scores = per_column(objective.value_and_grad(point)[1], scale)
    information = per_column(objective.design.diagonal(curvatures), scale**2)
    # The first penalty is slightly above the largest score, so that rounding cannot make a slope nonzero.
    first = xp.where(
        ratio > 0, xp.max(scores) * (1 + epsilon(scores) ** 0.5) / ratio, _FIRST_RIDGE * xp.max(information)
    )
    first = xp.where(first > 0, first, 1)
    last = schedule.min_ratio * xp.minimum(
        first, xp.min(information, where=information > 0, initial=xp.inf) / (1 - ratio)
    )
    return first * (last / first) ** xp.linspace(0, 1, len(schedule.penalties), dtype=first.dtype)


@program("folds")
@full_precision
def _fit_all(
    family: Family, data: Data, settings: Settings, schedule: Schedule, folds: int
) -> tuple[tuple[Array, GLMFit, Array | None, Array | None], Array]:
    """Fit every penalty to all the rows, which is fold −1, and then to the training rows of each fold.

    Return the fields of a `Path`, and the status of every fit, of shape (1 + folds, penalties).
    """
    model, dtype, quiet = settings.model, settings.dispersion.dtype, settings.replace(progress=False)
    automatic = schedule.min_ratio is not None
    weights = xp.ones(len(data.y), dtype) if data.weights is None else data.weights
    sizes = weights * (1 if data.freq_weights is None else data.freq_weights)
    # Index −1 stands for a penalty that makes every slope 0. Its fit is used to choose the penalties.
    indices = xp.arange(-int(automatic), len(schedule.penalties))

    def fit_at(fold: Array, state: tuple[Array, Array], index: Array) -> tuple[Any, tuple[GLMFit, Array]]:
        penalties, warm = state
        kept = True if schedule.folds is None else schedule.folds != fold
        share = xp.sum(sizes, where=kept) / xp.sum(sizes)
        penalty = xp.where(index < 0, 0, penalties[index]) * share * schedule.factors
        l1 = xp.where(
            (index < 0) & (schedule.factors > 0), xp.finfo(dtype).max ** 0.5, penalty * schedule.l1_ratio
        )
        penalised = quiet.replace(l1=(l1,), l2=(penalty * (1 - schedule.l1_ratio),))
        fit, solved = estimate(
            family, data._replace(weights=xp.where(kept, weights, 0)), penalised, warm=warm
        )
        if automatic:
            choose_all = functools.partial(_choose_penalties, xp.stop_gradient(schedule), solved)
            penalties = only_if((index < 0) & (fold < 0), choose_all, penalties)
        if settings.progress:
            progress.tick("fits", (folds + 1) * len(indices))
        loss = held_out_loss(fit, data._replace(weights=xp.where(kept, 0, weights))) if folds else share
        return (penalties, xp.stop_gradient(xp.where(fit.converged, fit.coef, warm))), (fit, loss)

    @jit_if_traced  # Traced once, for both the fits' shapes and the loop.
    def fit_fold(penalties: Array, fold: Array) -> Any:
        shape = (data.X[0].shape[1] + model.intercepts[0], *model.response(family).coef_shape)
        first = penalties, xp.full(shape, xp.nan, dtype)
        (penalties, _), results = xp.scan(functools.partial(fit_at, fold), first, indices)
        return penalties, *jax.tree.map(lambda leaf: leaf[int(automatic) :], results)

    def next_fold(state: tuple[Array, GLMFit], fold: Array) -> tuple[Any, tuple[Array, Array]]:
        penalties, fits, losses = fit_fold(state[0], fold)
        losses = xp.where(fits.converged, losses, xp.nan)
        return (penalties, choose(fold < 0, fits, state[1])), (losses, fits.status)

    penalties = xp.sort(schedule.penalties)[::-1]
    empty = (
        None
        if xp.on_host
        else jax.tree.map(xp.zeros_like, jax.eval_shape(fit_fold, penalties, np.int32(0))[1])
    )
    (penalties, fits), (losses, status) = xp.scan(
        next_fold, (penalties, empty), xp.arange(-1, folds, dtype=xp.int32)
    )
    if settings.progress:
        progress.finish("fits", status)
    if not folds:
        return (penalties, fits, None, None), status
    return (penalties, fits, *_mean_and_se(losses[1:], xp.segment_sum(sizes, schedule.folds, folds))), status


def _mean_and_se(losses: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the mean loss and its standard error, from each fold's total loss and weight."""
    mean, shares = xp.sum(losses, axis=0) / xp.sum(sizes), sizes / xp.sum(sizes)
    deviations = losses / xp.where(sizes > 0, sizes, 1)[:, None] - mean[None]
    return mean, xp.sqrt(shares @ deviations**2 / (len(sizes) - 1))
