"""A fitted GLM as text, or as a data frame."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from expfam_jax._src.base.arrays import is_traced, untracked
from expfam_jax._src.base.display import Parts, Table
from expfam_jax._src.base.frames import pandas
from expfam_jax._src.base.precision import run_on_host
from expfam_jax._src.base.text import number
from expfam_jax._src.family.multiplicity import adjusted, check_adjustment
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.inference.wald import degrees_of_freedom, inflation, pvalues
from expfam_jax._src.solve.status import Status, status_names, tally

_SOFT = (
    "y holds soft targets, so the log-likelihood is minus the cross-entropy.",
    "Standard errors, tests and AIC count a row as one trial, or as many as its weight.",
)
_MOST_LINES, _MOST_RANKED = 200, 10
_STARS = ((0.001, "***"), (0.01, "** "), (0.05, "*  "), (0.1, ".  "))


def on_host(function: Callable[..., Any], fit: Any, *args: Any) -> Any:
    """Return `function(fit, *args)`, computed in float64 so that small p-values do not round to 0."""
    if is_traced(fit := jax.tree.map(untracked, fit)):
        raise TypeError(
            "A table needs the fit's numbers. Return the fit from jit or vmap, and call this outside."
        )
    return run_on_host(function, fit, *args)


def _title(fit: GLMFields) -> str:
    """Name the family and the link, as in 'of Poisson with the log link'."""
    name = fit.family._form.definition.name
    return f"{f'of {name} ' if name else ''}with the {fit.link} link"


def terms(fit: GLMFields) -> list[str]:
    """Label each coefficient. A vector statistic adds the index of its entry, such as a class."""
    model, labels = fit._model, []
    response = model.response(fit.family)
    for k, (columns, shape) in enumerate(
        zip(model.as_parts(fit.columns), model.shapes(response), strict=True)
    ):
        first = sum(response.base.layout.sizes[:k])
        entries = [int(np.argmax(response.geometry.index == z)) - first for z in response.coordinates(k)]
        suffixes = (
            [f"[{fit._levels[entry] if fit._levels else entry}]" for entry in entries] if shape else [""]
        )
        labels += [
            f"{f'θ{k}: ' * model.natural}{column}{suffix}" for column in columns for suffix in suffixes
        ]
    return labels


def _flat(fit: GLMFields, values: Any) -> np.ndarray:
    """Flatten values that are shaped like `coef` to a matrix with a row for each model."""
    return (flat := np.asarray(fit._ravel(values))).reshape(-1, flat.shape[-1])


def _tests(fit: GLMFields) -> dict[str, np.ndarray]:
    coef, se = _flat(fit, fit.coef), _flat(fit, fit.se)
    statistic = coef / se / np.reshape(inflation(fit), (-1, 1))
    return {"coef": coef, "se": se, "statistic": statistic, "pvalue": _flat(fit, pvalues(fit))}


def _covariance_note(fit: GLMFields) -> list[str]:
    if (robust := fit._robust) is None:
        return []
    note = "from the observed information" if robust.kind == "observed" else f"robust ({robust.kind})"
    if robust.clusters.size and not fit.status.ndim:
        note = f"{note}, over {' and '.join(f'{count:,.0f}' for count in robust.clusters)} clusters"
    if robust.df is not None and not fit.status.ndim:
        note = f"{note}; t has {number(robust.df)} degrees of freedom"
    return [f"Standard errors are {note}."]


def _coefficient_table(fit: GLMFields) -> Parts:
    test, tests = "z" if degrees_of_freedom(fit) is None else "t", _tests(fit)
    lines = list(zip(terms(fit), np.asarray(fit._is_aliased), *(v[0] for v in tests.values()), strict=True))
    notes = []
    if fit._selected:
        lines = [line for line in lines if line[2] != 0]
        zeros = tests["coef"].size - len(lines)
        notes.append(f"The l1 penalty holds {zeros:,} coefficients at 0, and rules out tests.")
    elif fit._root is None:
        notes.append("The model is too large for standard errors.")
    elif inflation(fit) > 1:
        notes.append(
            f"Tests allow for the estimated spread, with standard errors times {inflation(fit):.4g}."
        )
    notes.extend(_covariance_note(fit))
    if len(lines) > _MOST_LINES:
        notes.append(f"{len(lines) - _MOST_LINES:,} more coefficients are in table().")
    if fit._selected or fit._root is None:
        return [Table(["", "Estimate"], [[line[0], number(line[2])] for line in lines[:_MOST_LINES]]), *notes]

    def row(label: str, aliased: bool, coef: float, se: float, z: float, p: float) -> list[str]:
        if aliased:
            return [label, "aliased", "", "", "", ""]
        if np.isnan(se) and fit.status == Status.NO_MLE and fit._has_limit:
            return [label, "diverges", "", "", "", ""]
        stars = next((stars for level, stars in _STARS if p < level), "")
        shown = "<2e-308" if p == 0 else number(p, 3)
        return [label, number(coef), number(se), number(z, 4), shown, stars]

    header = ["", "Estimate", "Std. Error", f"{test} value", f"Pr(>|{test}|)", ""]
    legend = "Significance: " + ", ".join(f"{stars.strip()} {level}" for level, stars in _STARS)
    return [Table(header, [row(*line) for line in lines[:_MOST_LINES]]), legend, *notes]


def describe(fit: GLMFields) -> Parts:
    """Return the coefficient table of one fit, and its measures of fit."""
    model, status = fit._model, Status(int(fit.status))
    heading = f"GLM {_title(fit)}, on {fit.nobs:,.10g} rows: {status.name} after {fit.steps} step"
    heading += "s" * bool(fit.steps != 1)
    lines = [heading, "", *_coefficient_table(fit), ""]
    if fit._penalised:
        lines.append(
            "The estimates are penalised" + ", by Firth's method." * model.firth + "." * (not model.firth)
        )
    if fit._shared.size:
        lines.append(f"Shared natural parameters: {number(fit._shared)}")
        if fit._root is not None and not fit._selected:
            se = np.sqrt(fit.dispersion) * np.linalg.norm(fit._root[-fit._shared.size :], axis=1)
            lines[-1] = f"{lines[-1]} (std. errors {number(se, 4)})"
    for name, se in fit.hyper_se.items():
        note = (
            "at its limit"
            if status == Status.BOUNDARY and np.isnan(se).all()
            else f"std. error {number(se, 4)}"
        )
        lines.append(f"Estimated {name}: {number(fit.family.hyper[name])} ({note})")
    if fit._moderated_df is not None:
        lines.append(
            f"Moderated: {fit.family!r}, with tests on {number(fit._moderated_df, 4)} degrees of freedom"
        )
    if not model.natural:
        df = round(float(fit._effective_df), 2)
        df_null = (fit.nobs - model.intercepts[0]) * model.response(fit.family).width - fit._shared.size
        moderated = fit._moderated_df is not None and (fit._is_quasi or model.response(fit.family).dispersed)
        method = "moderated" if moderated else model.dispersion
        lines += [
            f"Dispersion: {number(fit.dispersion)} ({method})",
            f"Null deviance: {number(fit.null_deviance)} on {df_null:,.10g} degrees of freedom",
            f"Residual deviance: {number(fit.deviance)} on {df:,.10g} degrees of freedom",
        ]
    lines.append(f"Log-likelihood: {number(fit.loglik)}, AIC: {number(fit.aic)}")
    return [*lines, *_SOFT] if model.soft else lines


def describe_batch(fits: GLMFields) -> Parts:
    """Return the statuses of a batch, and the spread of each coefficient over the converged fits."""
    heading = f"{fits.status.size:,} GLMs {_title(fits)}: {tally(np.asarray(fits.status))}"
    if not np.any(fits.converged):
        return [heading]
    coef = _flat(fits, fits.coef)[np.ravel(fits.converged), :_MOST_LINES]
    quantiles = np.quantile(coef, [0.05, 0.5, 0.95], axis=0).T
    rows = [[label, *(number(q, 4) for q in row)] for label, row in zip(terms(fits), quantiles, strict=False)]
    return [heading, "", Table(["Converged estimates", "5%", "Median", "95%"], rows), *_covariance_note(fits)]


def by_term(fit: GLMFields, index: Any, columns: Mapping[str, Any], adjust: str | None) -> Any:
    """Return a data frame of columns that have the shape (*models, len(index)).

    In a batch, there is a row for each model and term, and `adjusted_pvalue` corrects each term's p-values
    for the number of models.
    """
    if fit.status.ndim:
        return _by_model_and_term(fit, index, columns, adjust)
    check_adjustment(adjust)
    table = {name: np.asarray(values).reshape(len(index)) for name, values in columns.items()}
    return pandas().DataFrame(table, index if index.nlevels > 1 else index.rename(None))


def _by_model_and_term(fit: GLMFields, index: Any, columns: Mapping[str, Any], adjust: str | None) -> Any:
    check_adjustment(adjust)
    table: Any = {name: np.asarray(v).reshape(fit.status.size, len(index)) for name, v in columns.items()}
    if adjust is not None and fit.status.ndim and len(index):
        table["adjusted_pvalue"] = np.apply_along_axis(adjusted, 0, table["pvalue"], adjust)
    model, term = np.indices((fit.status.size, len(index))).reshape(2, -1)
    names = {"name": np.ravel(fit.names)[model]} if hasattr(type(fit), "names") else {}  # type: ignore[attr-defined]
    labels = {name: np.asarray(index.get_level_values(name))[term] for name in index.names}
    status = status_names(fit.status)[model]
    table = {name: values.ravel() for name, values in table.items()}
    return pandas().DataFrame({"model": model} | names | labels | table | {"status": status})


def frame(fits: GLMFields, adjust: str | None) -> Any:
    """Return a data frame with a row for each model and coefficient."""
    return _by_model_and_term(fits, pandas().Index(terms(fits), name="term"), _tests(fits), adjust)


def frame_of_tests(
    unit: str, names: Any, tests: Mapping[str, np.ndarray], status: Any, adjust: str | None, **more: Any
) -> Any:
    """Return a data frame with a row for each test, indexed by `names` unless that is None.

    The column called `unit` numbers the rows, and those in `more` follow the p-values. A scalar `status`
    is that of a single test, whose p-value needs no adjustment.
    """
    check_adjustment(adjust)
    columns = {unit: np.arange(status.size)} | ({} if names is None else {"name": names}) | dict(tests)
    if adjust is not None and status.ndim:
        columns["adjusted_pvalue"] = adjusted(tests["pvalue"], adjust)
    return pandas().DataFrame(columns | more | {"status": status_names(status)}, names)


def most_significant(
    header: Sequence[str], names: Any, tests: Mapping[str, np.ndarray], digits: Sequence[int]
) -> Table:
    """Return a printed table of the tests with the smallest p-values, with `digits` for each column."""
    # Where p-values round to 0, the statistics still order them.
    order = np.lexsort((-np.abs(tests["statistic"]), tests["pvalue"]))
    rows = [
        [
            str(k if names is None else names[k]),
            *map(number, (column[k] for column in tests.values()), digits),
        ]
        for k in order[:_MOST_RANKED]
    ]
    return Table(["", *header], rows, cut=len(order) > len(rows))
