"""One side of a formula as a matrix, made the same way for every frame.

formulaic does the encoding. It lets an unseen level, or a column of another type, pass as wrong numbers, so
this module checks what goes in and what comes out.
"""

import ast
import builtins
import dataclasses
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from expfam_jax._src.base.extras import require
from expfam_jax._src.frontends.frames import Rows, column, listed, pandas, show
from expfam_jax._src.glm.inputs import is_sparse

# Levels are named after their values, and subscripts and bit operations need integers.
_NEEDS_INTEGERS = re.compile(r"\b(C|hashed|astype|Categorical)\(|[\[&|^~]")
_FEW_COLUMNS = 128
_FEW_ENTRIES = 2**22
_LOW_DENSITY = 0.1


def _formulaic(module: str = "") -> Any:
    return require(f"formulaic.{module}".rstrip("."), "formula")


def parse(formula: Any, available: Collection[str], intercept: bool) -> tuple[Any, Any]:
    """Return the two sides of a formula, in which `.` stands for the `available` columns."""
    formulaic = _formulaic()
    if not isinstance(formula, str | formulaic.Formula):
        raise TypeError(f"formula is a {type(formula).__name__}, but must be a string such as 'y ~ a + b'.")
    try:
        context = {"__formulaic_variables_available__": list(available)}
        parsed = formulaic.Formula.from_spec(formula, context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula {formula!r} cannot be read: {error}") from error
    sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides) or not sides[0]:
        raise ValueError(f"The formula {formula!r} must have a response and one set of terms: 'y ~ a + b'.")
    left, right = sides
    return left, right if intercept else formulaic.SimpleFormula([term for term in right if term.degree])


def _names(factor: Any) -> tuple[list[str], set[str]]:
    """Return the names that a factor reads, and those among them that it only calls."""
    if factor.eval_method.value != "python":
        return [factor.expr] * (factor.eval_method.value == "lookup"), set()
    aliases: dict[str, str] = {}
    code = _formulaic("utils.code").sanitize_variable_names(factor.expr, {}, aliases)
    nodes = list(ast.walk(ast.parse(code, mode="eval")))
    calls = [(n.func, n.args) for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
    quoted = [str(ast.literal_eval(args[0])) for function, args in calls if function.id == "Q"]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    values = {node.id for node in names if all(node is not function for function, _ in calls)}
    found = [aliases.get(node.id, node.id) for node in names if node.id not in bound]
    return found + quoted, {function.id for function, _ in calls} - values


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
        transforms, columns, integers, context = _formulaic("transforms").TRANSFORMS, [], set(), {}
        for factor in (factor for term in side for factor in term.factors):
            names, called = _names(factor)
            for name in names:
                if factor.eval_method.value == "lookup" or (name in frame.columns and name not in called):
                    columns.append(column(frame, name).name)
                elif name in scope and (name not in called or callable(scope[name])):
                    if getattr(scope[name], "ndim", None) in (1, 2) and len(scope[name]) == len(frame):
                        column(frame, name, remedy=" Rows must come from the frame, not from a variable.")
                    if scope[name] is not transforms.get(name):
                        context[name] = scope[name]
                elif name not in transforms and not hasattr(builtins, name):
                    if name in called:
                        remedy = "Pass offset= instead" if name == "offset" else "Pass it in context="
                        raise ValueError(f"The formula calls {name!r}, which is not defined. {remedy}.")
                    column(frame, name)
            integers |= set(names) if _NEEDS_INTEGERS.search(factor.expr) else set()
        spec = _formulaic().ModelSpec(formula=side, na_action="ignore")
        return cls(spec, tuple(dict.fromkeys(columns)), frozenset(integers), context)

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
        matrix, factors = self._evaluate(spec, data)
        if matrix.model_spec.transform_state:
            _check_distinct(self.columns)
        levels = {}
        for name, (_, state) in matrix.model_spec.encoder_state.items():
            if "categories" in state:
                known = pandas().Index(state["categories"], tupleize_cols=False)
                levels[name] = known[known.isin(pandas().Series(factors[name]).unique())]
        learnt = dataclasses.replace(self, spec=matrix.model_spec, dtypes=dict(data.dtypes), levels=levels)
        return learnt, learnt._checked(matrix, factors, rows)

    def apply(self, rows: Rows) -> Any:
        """Return the matrix of these rows, without the intercept: sparse only if it is large and mostly 0."""
        if not rows.count:
            return np.zeros((0, len(self.names)))
        data = self._read(rows)
        for name, dtype in self.dtypes.items():
            data[name] = _as_in_training(data[name], dtype)
        return self._checked(*self._evaluate(self.spec, data), rows)

    def _width(self, data: Any) -> int:
        """Return about how many columns the matrix has, if every column that may be a factor is one."""
        counts = {k: v.nunique() for k, v in data.items() if k in self.integers or v.dtype.kind == "O"}
        return sum(
            math.prod(counts.get(name, 1) for factor in term.factors for name in set(_names(factor)[0]))
            for term in self.spec.formula
        )

    def _read(self, rows: Rows) -> Any:
        data = rows.take(self.columns)
        for name in self.columns:
            data[name] = _plain(data[name], name in self.integers)
        return data

    def _evaluate(self, spec: Any, data: Any) -> tuple[Any, dict[str, Any]]:
        """Return formulaic's matrix, and each factor's values."""
        errors, materializer = _formulaic("errors"), spec.get_materializer(data, context=self.context)
        # `_checked` raises for whatever these would warn of, and names the row.
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", errors.DataMismatchWarning)
            warnings.filterwarnings("ignore", "Constructing a Categorical with a dtype and values")
            try:
                matrix = materializer.get_model_matrix(spec)
            except errors.FormulaicError as error:
                raise ValueError(f"The formula cannot be applied to this frame. {error}") from error
            except (AttributeError, IndexError, TypeError, ValueError) as error:
                _check_numbers(materializer.factor_cache, len(data))
                raise ValueError(f"The formula cannot be applied to this frame: {error}") from error
        _check_numbers(materializer.factor_cache, len(data))
        return matrix, {name: found.values.__wrapped__ for name, found in materializer.factor_cache.items()}

    def _checked(self, matrix: Any, factors: dict[str, Any], rows: Rows) -> Any:
        for name, known in self.levels.items():
            values = pandas().Series(factors[name])
            for row in np.flatnonzero(~values.isin(known))[:1]:
                raise ValueError(
                    f"{name!r} has the level {show(values.iloc[row])} in {rows.row(row)}, but the model "
                    f"knows only {listed(known)}. Drop the row, recode it, or refit with this level."
                )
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
    return numbers.astype(bool) if dtype.kind == "b" and numbers.isin([0, 1]).all() else numbers
