"""One side of a formula as a matrix, made the same way for every frame.

formulaic does the encoding. It lets an unseen level, or a column of another type, pass as wrong numbers, so
this module checks what goes in and what comes out.
"""

import builtins
import dataclasses
import functools
import importlib
import math
import re
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from expfam_jax._src.base.frames import column, listed, pandas, show
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.syntax import formula_column, formulaic, is_sum, names_in, names_under_powers
from expfam_jax._src.glm.inputs import is_sparse

# Levels are named after their values, and subscripts and bit operations need integers.
_NEEDS_INTEGERS = re.compile(r"\b(C|hashed|astype|Categorical)\(|[\[&|~]")
_FEW_COLUMNS = 128
_FEW_ENTRIES = 2**22
_LOW_DENSITY = 0.1
_R_FUNCTIONS = {
    "offset": "Pass offset= instead",
    "cbind": "Write successes + failures ~ x",
    "factor": "Write C(x)",
    "relevel": "Write C(x, Treatment('level'))",
    "ns": "For a natural spline, write cr(x, df=4, constraints='center')",
    "ifelse": "Write np.where(condition, a, b)",
}


def _plain(values: Any, keep_integers: bool) -> Any:
    """Give a column with no missing values one of the few types that formulaic treats rightly."""
    pd = pandas()
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.remove_unused_categories()
    kind = pd.api.types.infer_dtype(values)
    if kind == "boolean":
        return values.astype(bool)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        # Products and powers of integers would overflow in silence.
        return values.astype(np.int64 if kind == "integer" and keep_integers else np.float64)
    return values if values.dtype.kind in "mMc" else values.astype(object)


@dataclasses.dataclass(frozen=True)
class Module:
    """Stands for a module that a formula uses, since the module itself cannot be pickled."""

    name: str


def _look_up(name: str, called: bool, frame: Any, scope: Mapping[str, Any]) -> dict[str, Any]:
    """Return what formulaic must be told of a name that is no column, or raise if nothing has that name."""
    transforms = formulaic("transforms").TRANSFORMS
    if name in scope and (not called or callable(scope[name])):
        value = scope[name]
        if getattr(value, "ndim", None) in (1, 2) and len(value) == len(frame):
            column(frame, name, remedy=" Rows must come from the frame, not from a variable.")
        if value is transforms.get(name):
            return {}
        imported = isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value
        return {name: Module(value.__name__) if imported else value}
    if name in transforms or hasattr(builtins, name):
        return {}
    if not called:
        formula_column(frame, name)
    if isinstance(function := vars(np).get(name), np.ufunc):
        return {name: function}
    remedy = _R_FUNCTIONS.get(name, "Pass it in context=")
    raise ValueError(f"The formula calls {name!r}, which is not defined. {remedy}.")


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How one side of a formula turns rows into numbers. It holds levels and knots, but no rows."""

    spec: Any
    """formulaic's `ModelSpec`."""
    columns: tuple[str, ...]
    """The columns of a frame that it reads."""
    integers: frozenset[str]
    """Those in which integers stay integers."""
    context: dict[str, Any]
    """The functions and constants that it takes from the caller's scope."""
    dtypes: dict[str, Any] = dataclasses.field(default_factory=dict)
    levels: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For each factor, the levels that training saw."""

    @classmethod
    def of(cls, side: Any, frame: Any, scope: Mapping[str, Any]) -> "Encoding":
        """Find where each name comes from: the frame, the scope or formulaic."""
        columns, functions, integers, powers = [], set[str](), set[str](), set[str]()
        context: dict[str, Any] = {}
        for factor in (factor for term in side for factor in term.factors):
            names, called = names_in(factor)
            for name in names:
                if factor.eval_method.value == "lookup" or (name in frame.columns and name not in called):
                    columns.append(formula_column(frame, name).name)
                else:
                    context |= _look_up(name, name in called, frame, scope)
            integers |= set(names) if _NEEDS_INTEGERS.search(factor.expr) else set()
            functions, powers = functions | called, powers | names_under_powers(factor)
        for name in functions.intersection(columns):
            raise ValueError(f"The formula uses {name!r} as a column and as a function. Rename the column.")
        spec = formulaic().ModelSpec(formula=side, na_action="ignore")
        return cls(spec, tuple(dict.fromkeys(columns)), frozenset(integers - powers), context)

    @property
    def intercept(self) -> bool:
        return any(not term.degree for term in self.spec.formula)

    @property
    def names(self) -> list[str]:
        """The names of the matrix's columns, which leave out the intercept."""
        return list(self.spec.column_names[self.intercept :])

    def learn(self, rows: Rows) -> tuple["Encoding", Any]:
        """Return the encoding with the levels and the transforms' state of these rows, and their matrix."""
        data = self._read(rows)
        # formulaic's sparse output is slow for ordinary columns, and its dense one too large for many levels.
        spec = self.spec.update(output="sparse" if self._width(data) > _FEW_COLUMNS else "numpy")
        matrix, factors = self._evaluate(spec, data, rows)
        if matrix.model_spec.transform_state:
            _check_distinct(self.columns)
        levels = {}
        for name, (_, state) in matrix.model_spec.encoder_state.items():
            if "categories" in state:
                known = pandas().Index(state["categories"], tupleize_cols=False)
                # pandas finds no date or period in a categorical, but does among objects.
                seen = pandas().Series(factors[name]).drop_duplicates().to_numpy(object)
                levels[name] = known[known.isin(seen)]
        learnt = dataclasses.replace(self, spec=matrix.model_spec, dtypes=dict(data.dtypes), levels=levels)
        for name, known in levels.items():
            _check_known(name, factors[name], known, rows)
        return learnt, learnt._checked(matrix, rows)

    def apply(self, rows: Rows) -> Any:
        """Return the matrix of these rows, without the intercept: sparse only if it is large and mostly 0."""
        if not rows.count:
            return np.zeros((0, len(self.names)))
        data = self._read(rows)
        for name, dtype in self.dtypes.items():
            data[name] = _as_in_training(data[name], dtype)
        return self._checked(self._evaluate(self.spec, data, rows)[0], rows)

    def _width(self, data: Any) -> int:
        """Return about how many columns the matrix has, if every column that may be a factor is one."""
        counts = {k: v.nunique() for k, v in data.items() if k in self.integers or v.dtype.kind == "O"}
        return sum(
            math.prod(counts.get(name, 1) for factor in term.factors for name in set(names_in(factor)[0]))
            for term in self.spec.formula
        )

    def _read(self, rows: Rows) -> Any:
        data = rows.take(self.columns)
        for name in self.columns:
            data[name] = _plain(data[name], name in self.integers)
        return data

    def _evaluate(self, spec: Any, data: Any, rows: Rows) -> tuple[Any, dict[str, Any]]:
        """Return formulaic's matrix, and each factor's values."""
        # formulaic's own Q fails inside a transform that keeps state.
        context = {"Q": data.__getitem__, "C": functools.partial(_factor, rows)} | {
            name: importlib.import_module(value.name) if isinstance(value, Module) else value
            for name, value in self.context.items()
        }
        errors, materializer = formulaic("errors"), spec.get_materializer(data, context=context)
        with np.errstate(all="ignore"):  # `_checked` names the row.
            try:
                self._check_levels(materializer, spec, rows)
                matrix = materializer.get_model_matrix(spec)
            except _UnknownLevel as error:
                raise ValueError(error) from None
            except errors.FormulaicError as error:
                if isinstance(error.__cause__, _UnknownLevel):
                    raise ValueError(error.__cause__) from None
                raise ValueError(f"The formula cannot be applied to this frame. {error}") from error
            except (AttributeError, IndexError, TypeError, ValueError) as error:
                _check_numbers(materializer.factor_cache, len(data))
                raise ValueError(f"The formula cannot be applied to this frame: {error}") from error
        _check_numbers(materializer.factor_cache, len(data))
        return matrix, {name: found.values.__wrapped__ for name, found in materializer.factor_cache.items()}

    def _check_levels(self, materializer: Any, spec: Any, rows: Rows) -> None:
        """Raise for an unknown level before formulaic, which would only warn, encodes it."""
        for factor in (factor for term in spec.formula for factor in term.factors):
            if factor.expr in self.levels:
                values = materializer._evaluate_factor(factor, spec, set()).values.__wrapped__
                _check_known(factor.expr, values, self.levels[factor.expr], rows)

    def _checked(self, matrix: Any, rows: Rows) -> Any:
        X = matrix.__wrapped__[:, int(self.intercept) :].astype(np.float64, copy=False)
        if is_sparse(X):
            entries = X.shape[0] * X.shape[1]
            wide = X.shape[1] > _FEW_COLUMNS and entries > _FEW_ENTRIES
            X = X.tocsr() if wide and X.nnz < _LOW_DENSITY * entries else X.toarray()
        if not np.isfinite(X.data if is_sparse(X) else X).all():
            broken = sparse.coo_array(X)
            at = np.argmin(np.isfinite(broken.data))
            raise ValueError(
                f"{self.names[broken.col[at]]!r} is {broken.data[at]} in {rows.row(broken.row[at])}, but "
                "must be finite. Drop the row, or change the formula."
            )
        return X


class _UnknownLevel(ValueError):
    """A factor has a value that is none of its levels."""


def _check_known(name: str, values: Any, known: Any, rows: Rows) -> None:
    values = pandas().Series(values)
    for row in np.flatnonzero(~values.isin(known))[:1]:
        raise _UnknownLevel(
            f"{name!r} has the level {show(values.iloc[row])} in {rows.row(row)}, but the model "
            f"knows only {listed(known)}. Drop the row, recode it, or refit with this level."
        )


def _factor(rows: Rows, values: Any, *args: Any, levels: Any = None, **kwargs: Any) -> Any:
    """Call formulaic's `C`, if the levels that it is given cover the values."""
    if levels is not None:
        _check_known(getattr(values, "name", "C(...)"), values, levels, rows)
    if hasattr(values, "iloc") and values.dtype.kind in "mM":
        values = values.astype(object)  # formulaic takes NumPy's times for other levels than pandas's.
    return formulaic("transforms").C(values, *args, levels=levels, **kwargs)


def _check_distinct(columns: Collection[str]) -> None:
    """Raise if formulaic, which files a transform's state under an identifier, could confuse two columns."""
    seen: dict[str, str] = {}
    for name in columns:
        if (other := seen.setdefault(re.sub(r"\W", "_", name), name)) != name:
            raise ValueError(
                f"The columns {other!r} and {name!r} differ only in punctuation, so a transform could "
                "mistake one for the other. Rename one."
            )


def _check_numbers(evaluated: Mapping[str, Any], count: int) -> None:
    """Raise if what formulaic takes for a column of numbers is none."""
    for name, factor in evaluated.items():
        values = factor.values.__wrapped__
        if factor.metadata.kind.value != "numerical" or isinstance(values, dict) or values is None:
            continue
        if np.shape(values)[:1] != (count,):
            raise ValueError(f"{name!r} has shape {np.shape(values)}, but must have a value for each row.")
        if (dtype := getattr(values, "dtype", np.dtype(float))).kind not in "biuf":
            raise ValueError(
                f"{name!r} has type {dtype}, but must hold numbers. Convert it, or wrap it in C(...)."
            )
        if dtype.kind == "b" and is_sum(factor.factor):
            raise ValueError(
                f"{name!r} adds booleans, which in Python gives their 'or'. "
                "Write I(1 * a + b) to count them, or I(a | b)."
            )


def _as_in_training(values: Any, dtype: Any) -> Any:
    """Make a column a factor if it was one, and numbers if it held numbers."""
    pd = pandas()
    if isinstance(dtype, pd.CategoricalDtype):
        values = values.astype(object)
        new = values[~values.isin(dtype.categories)].unique()
        return pd.Categorical(values, [*dtype.categories, *new], dtype.ordered)
    if dtype.kind not in "biuf":
        return values.astype(object) if dtype.kind == "O" else values
    numbers = values if values.dtype.kind in "biuf" else _plain(values.astype(object), dtype.kind == "i")
    if numbers.dtype.kind not in "biuf":
        raise ValueError(
            f"Column {values.name!r} holds values such as {show(values.iloc[0])}, but held numbers in the "
            "fit. Convert it with pandas.to_numeric."
        )
    if numbers.dtype.kind == "b":
        return numbers.astype(dtype)
    return numbers.astype(bool) if dtype.kind == "b" and numbers.isin([0, 1]).all() else numbers
