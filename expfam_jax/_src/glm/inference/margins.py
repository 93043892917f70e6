"""Average marginal effects: the derivative of the mean in a variable, averaged over rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.frames import pandas
from expfam_jax._src.base.labels import listed
from expfam_jax._src.glm.inference import wald
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.inference.prediction import expand_mean, with_offset
from expfam_jax._src.glm.inference.printing import by_term, on_host
from expfam_jax._src.glm.inference.rows import Cases, over_rows, read_designs
from expfam_jax._src.glm.inputs import convert
from expfam_jax._src.glm.model import Data
from expfam_jax._src.regression.sparse import SparseMatrix
from expfam_jax._src.solve.status import AliasingWarning, warn


def needed(fit: GLMFields) -> list[str]:
    """Name the row arguments that affect an average. In a dispersed family, `weights` do not."""
    dispersed = fit._model.response(fit.family).dispersed
    return ["offset", "trials", "freq_weights"] + ["weights"] * (not dispersed)


def average(fit: GLMFields, given: Data, direction: Any = None) -> Array:
    """Average the rows' means, or their derivatives as X moves in `direction`, which is shaped like X.

    The result has shape (*models, entries of the mean, 1 + parameters). The last axis holds the average, and
    then its gradient in the parameters.
    """
    if direction is not None:
        direction = convert(Data(fit._model.as_parts(direction)), np.dtype(float)).X
    return over_rows(_average, fit, given, needed(fit), direction)[0]


def _average(cases: Cases, direction: tuple | None) -> tuple[Array, Array]:
    fit, data, response = cases.fit, cases.data, cases.response
    shares = xp.ones(cases.rows) * (1 if data.freq_weights is None else data.freq_weights)
    shares = shares * (1 if data.weights is None or response.dispersed else data.weights)
    live, shares = shares != 0, xp.where(shares >= 0, shares, xp.nan) / xp.sum(shares)

    def one_row(eta: Array, trials: Array | None, live: Array, share: Array) -> tuple[Array, ...]:
        terms = expand_mean(response.with_trials(trials), eta, 1 if direction is None else 2)
        terms = tuple(term.reshape(-1, *(len(eta),) * order) for order, term in enumerate(terms))
        return tuple(xp.where(live, share * term + 0 * xp.sum(terms[0]), 0) for term in terms)

    rows = with_offset(cases), data.trials, live, shares
    means, jacobians, *hessians = map_blocks(lambda block: xp.vmap(one_row)(*block), rows, cases.block_rows())
    X = tuple(X if isinstance(X, SparseMatrix) else xp.where(live[:, None], X, 0) for X in data.X)
    pull_back = xp.vmap(cases._replace(data=data._replace(X=X)).transposed_times, 1)
    if direction is None:
        return xp.concatenate([xp.sum(means, axis=0)[:, None], pull_back(jacobians)], axis=1), xp.array(True)
    # The intercepts and the shared parameters multiply no variable, so `direction` does not act on them.
    along = cases._replace(data=data._replace(X=direction))
    is_slope = np.pad(1.0 - fit._is_intercept, (0, len(fit._shared)))
    eta_tangents = along.times((is_slope * fit._point)[:, None])[..., 0]
    gradient = pull_back(xp.einsum("nmab,nb->nma", hessians[0], eta_tangents))
    gradient = gradient + is_slope * xp.vmap(along.transposed_times, 1)(jacobians)
    return xp.concatenate(
        [xp.einsum("nma,na->m", jacobians, eta_tangents)[:, None], gradient], axis=1
    ), xp.array(True)


def of_columns(fit: GLMFields, given: Data, chosen: Any) -> dict[str, Array]:
    """Return the `average` derivative in each chosen column of X, with the other columns held fixed."""
    if fit._model.natural:
        raise ValueError(
            "fit_natural does not know which columns of its designs are one variable. Write the effect as a "
            "function of the coefficients, and use ef.delta_method."
        )
    rows, count = read_designs(fit, given)[0].shape[-2:]
    labels = fit.columns[fit._model.intercepts[0] :]

    def direction(column: int) -> Any:
        return scipy.sparse.csr_array(
            (np.ones(rows), np.full(rows, column), np.arange(rows + 1)), (rows, count)
        )

    return {
        name: average(fit, given, direction(labels.index(name))) for name in read_variables(chosen, labels)
    }


def read_variables(chosen: Any, known: Any) -> list[str]:
    """Return the labels in `chosen`, or by default all that are `known`. Each must name just one variable."""
    chosen = list(known) if chosen is None else list(map(str, np.ravel(chosen)))
    if unknown := [name for name in chosen if list(known).count(name) != 1]:
        raise ValueError(f"Each variable must be just one of {listed(known)}, which {unknown[0]!r} is not.")
    return chosen


def margins(
    fit: GLMFields,
    effects: Callable[[GLMFields], Mapping[str, Array]],
    level: Any,
    adjust: str | None,
    groups: np.ndarray | None = None,
) -> Any:
    """Return a data frame of the effects and their tests. `effects` computes them by calling `average`.

    Pass `groups` if independent groups share the last columns of the fit's root, as random effects do. It
    holds each parameter's group, or −1 if it has none.
    """
    fit._check_tests()
    level, response = wald.read_level(level), fit._model.response(fit.family)

    def compute(fit: GLMFields) -> tuple[list[str], list]:
        averages = effects(fit)
        return list(averages), list(_tests(fit, averages, level, groups).items())

    names, columns = on_host(compute, fit)
    index = pandas().Index(names, name="term")
    if response.coef_shape:
        entries = fit._levels or range(response.base.layout.sizes[0])
        index = pandas().MultiIndex.from_product([names, entries], names=["term", "outcome"])
    return by_term(fit, index, dict(columns), adjust)


def _tests(fit: GLMFields, effects: Mapping[str, Array], level: Any, groups: Any) -> dict[str, Any]:
    """Return a table's columns by the delta method, with the effects and outcomes on the last axis."""
    empty = np.zeros((*fit.status.shape, 0, 1 + fit._point.shape[-1]))
    joined = np.concatenate([empty, *effects.values()], axis=-2)
    undefined = np.isnan(joined).any(axis=-1)
    loadings, known, undetermined = wald.propagate(fit, np.nan_to_num(joined[..., 1:]))
    if groups is not None:
        # The groups are independent, so their loadings on the columns that they share add in quadrature.
        size, grouped = np.sum(groups == 0), np.flatnonzero(groups >= 0)
        by_group = joined[:, 1 + grouped].T[..., None] * fit._checked_root()[grouped, None, -size:]
        by_group = np.linalg.norm(xp.segment_sum(by_group, groups[grouped], groups.max() + 1), axis=0)
        loadings = xp.hstack([loadings[:, :-size], by_group])
    faults = (
        (
            undefined & fit._has_limit[..., None],
            "some row has no mean, or the formula has no derivative",
            RuntimeWarning,
        ),
        (
            undetermined,
            "they depend on an aliased column, as for levels that never occurred together",
            AliasingWarning,
        ),
    )
    for affected, cause, category in faults:
        if affected.any():
            name = list(effects)[np.nonzero(affected)[-1][0] * len(effects) // affected.shape[-1]]
            remedy = "Leave out such rows, or choose other variables=."
            warn(f"{affected.sum():,} effects are NaN, the first of {name!r}: {cause}. {remedy}", category)
    estimate = np.where(undetermined | undefined, np.nan, joined[..., 0])
    se, df = wald.standard_errors(fit, loadings, known & ~undefined), wald.degrees_of_freedom(fit)
    statistic = estimate / se / (factor := wald.inflation(fit))[..., None]
    ends = wald.intervals(estimate, se, df, factor, level)
    pvalue = wald.tail(1, None if df is None else df[..., None], statistic**2)
    columns = {"estimate": estimate, "se": se, "statistic": statistic, "pvalue": pvalue}
    return columns | {"lower": ends[..., 0], "upper": ends[..., 1]}
