"""A regression as a function of named columns, whether it was fitted to arrays or by a formula."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from expfam_jax._src.base.labels import check_column_names, check_row_order, column_names
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import WEIGHTS, Rows
from expfam_jax._src.frontends.plot.fits import name_of, on_host
from expfam_jax._src.frontends.tables import factors_of
from expfam_jax._src.glm.inputs import check_design_count
from expfam_jax._src.glm.model import class_count
from expfam_jax._src.kernel.result import KernelFit

Columns = dict[str, np.ndarray]
_ARGUMENTS = ("offset", "trials", *WEIGHTS)


def entry_names(fit: Any) -> list[str]:
    """Label the entries of a fit's mean. A single number needs no label."""
    if not (shape := fit.family._form.layout.shapes[0]):
        return []
    if isinstance(fit, FormulaFit):
        return list(map(str, fit._entries()))
    size, classes = int(np.prod(shape)), class_count(fit.family)
    return [f"class {k}" for k in range(classes)[-size:]] if classes else [f"entry {k}" for k in range(size)]


@dataclasses.dataclass(frozen=True)
class Table:
    """The usable rows, and a way to call a fit's methods on new rows with the same columns."""

    columns: Columns
    levels: dict[str, list]
    """For each column that is a factor, its values in order."""
    rows: Columns
    """y, `offset` and `trials`, if there are any."""
    response: str
    inputs: Callable[[Columns], tuple[Any, dict[str, Any]]]
    """Takes new columns, and returns the first argument of the fit's methods and any keywords they need."""

    def typical(self, name: str) -> Any:
        """Return a column's median, or a factor's commonest level. It is a value that occurs."""
        values = self.columns[name]
        if name in self.levels:
            return max(self.levels[name], key=lambda level: np.sum(values == level))
        return np.quantile(values, 0.5, method="lower")

    def at(self, fixed: Mapping[str, Any], varying: Columns) -> Columns:
        """Return new rows that have the `varying` columns, and a `fixed` value in each of the others."""
        count = len(next(iter(varying.values())))
        kinds = {name: values.dtype if name in self.levels else None for name, values in self.columns.items()}
        return {name: np.full(count, value, kinds[name]) for name, value in fixed.items()} | varying


def read_table(fit: Any, X: Any, y: Any, rows: Mapping[str, Any]) -> Table:
    table = (_from_frame if isinstance(fit, FormulaFit) else _from_arrays)(fit, X, y, dict(rows))
    if not table.columns:
        raise ValueError("The fit has no column to draw its mean against. Use ef.plot.coefficients.")
    if not len(next(iter(table.columns.values()))):
        raise ValueError("X has no finite row of positive weight. Pass the rows that were fitted.")
    return table


def weighted_rows(fit: FormulaFit, frame: Any, y: Any, given: dict[str, Any]) -> tuple[Rows, dict[str, Any]]:
    """Read a frame and its response, without the rows that are known to have weight 0."""
    weights = [n for n in WEIGHTS if given.get(n) is not None or fit._sources.get(n) is not None]
    return fit._read(frame, given, ["y", "trials", *weights], y)


@in_float64
def _from_frame(fit: FormulaFit, frame: Any, y: Any, given: dict[str, Any]) -> Table:
    rows, inputs = weighted_rows(fit, frame, y, given)
    data, levels = rows.take(fit._design.columns), {}
    for name, values in data.items():
        # A number that the formula treats as a factor has no prediction between its values.
        if values.dtype.kind not in "iuf" or name in factors_of(fit._design):
            levels[name] = values.drop_duplicates().sort_values().tolist()
    columns = {name: v.to_numpy(object if name in levels else float) for name, v in data.items()}
    neutral = {"exposure": 1} if "exposure" in fit._sources else {}

    def as_frame(new: Columns) -> tuple[Any, dict[str, Any]]:
        return {name: v.tolist() if name in levels else v for name, v in new.items()}, neutral

    arrays: Columns = {name: inputs[name] for name in ("y", "offset", "trials") if name in inputs}
    return Table(columns, levels, arrays, fit._outcome.encoding.names[0] if _is_plain(fit) else "y", as_frame)


def _is_plain(fit: FormulaFit) -> bool:
    return fit.levels is None and not fit.family.event_shape


def _from_arrays(fit: Any, X: Any, y: Any, given: dict[str, Any]) -> Table:
    kernel, model = isinstance(fit, KernelFit), getattr(fit, "_fits", fit)._model
    if unknown := set(given) - {*_ARGUMENTS, *["covariates"] * kernel}:
        raise TypeError(f"{min(unknown)!r} is no argument. Those for rows are {', '.join(_ARGUMENTS)}.")
    given = {name: value for name, value in given.items() if value is not None}
    for name in {"offset", "trials"}.intersection(model.used) - set(given):
        raise ValueError(f"The fit used {name}, which changes this picture. Pass {name}= for these rows.")
    several = model.natural and not kernel
    if several:
        check_design_count(X, len(model.intercepts))
    designs = list(X) if several else [X, given.pop("covariates", None)] if kernel else [X]
    titles = [f"X[{k}]" for k in range(len(designs))] if several else ["X", "covariates"]
    check_row_order(**dict(zip(titles, designs, strict=False)), y=y, **given)
    for design, names in zip(designs, getattr(fit, "_fits", fit)._names or (), strict=False):
        check_column_names(design, names)
    columns, uses = _distinct_columns(designs)

    count = len(next(iter(columns.values()), []))
    rows = {name: on_host(value, name) for name, value in ({} if y is None else {"y": y}).items()}
    rows |= {name: on_host(value, name) for name, value in given.items()}
    for name, value in rows.items():
        if columns and value.shape[:1] != (count,) and (value.ndim or name == "y"):
            raise ValueError(
                f"{name} has shape {value.shape}, but must have an entry for each of X's {count} rows."
            )
    rows = {name: value if value.ndim else np.full(count, value) for name, value in rows.items()}
    checks = [np.isfinite(v) for v in columns.values()] + [rows.pop(w) > 0 for w in WEIGHTS if w in rows]
    used = np.all(checks, axis=0)

    def as_designs(new: Columns) -> tuple[Any, dict[str, Any]]:
        parts = [None if names is None else np.column_stack([new[name] for name in names]) for names in uses]
        return tuple(parts) if several else parts[0], {"covariates": parts[1]} if kernel else {}

    columns, rows = ({name: v[used] for name, v in part.items() if columns} for part in (columns, rows))
    return Table(columns, {}, rows, name_of(y, "y"), as_designs)


def _distinct_columns(designs: list[Any]) -> tuple[Columns, list[list[str] | None]]:
    """Return the designs' distinct columns, and each design's names for its columns.

    A column that is in several designs gets one name, so that it varies in all of them together.
    """
    columns: Columns = {}
    uses: list[list[str] | None] = []
    for design in designs:
        matrix = np.empty((0, 0)) if design is None else on_host(design, "X")
        if matrix.ndim not in (1, 2):
            raise ValueError(f"X has shape {matrix.shape}, but must be (rows,) or (rows, columns).")
        earlier, names, matrix = dict(columns), [], np.atleast_2d(matrix.T)
        for place, values in enumerate(matrix):
            same = (name for name, old in earlier.items() if np.array_equal(old, values, equal_nan=True))
            if (name := next(same, None)) is None:
                unnamed = f"x{len(columns)}" if len(matrix) > 1 or columns else name_of(design, "x")
                name = (column_names(design) or [unnamed] * len(matrix))[place]
                while name in columns:
                    name += "′"
                columns[name] = values
            names.append(name)
        uses.append(names or None)
    if len({len(values) for values in columns.values()}) > 1:
        raise ValueError("The designs have different numbers of rows. Pass the rows that were fitted.")
    return columns, uses
