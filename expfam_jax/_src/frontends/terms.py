"""The penalised terms `s`, `te` and `re`: how their calls are read, and the columns that they produce."""

import ast
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from expfam_jax._src.additive.splines import Margin, Spline
from expfam_jax._src.base.frames import pandas
from expfam_jax._src.base.labels import show
from expfam_jax._src.base.text import check_choice, read_flag
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.frontends.encoding import Encoding
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.syntax import as_factor, formula_column, formulaic, penalised_call, tree_of
from expfam_jax._src.glm.inputs import is_sparse
from expfam_jax._src.glm.options import MOST_FORMED

_KNOTS, _TENSOR_KNOTS = 10, 5
_SMOOTH_OPTIONS = ("k", "by", "cyclic", "bs")


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth:
    """A smooth function of one or two variables, optionally multiplied by a number or a level's indicator."""

    name: str
    variables: tuple[Encoding, ...]
    spline: Spline
    by: Encoding | None = None
    level: int = 0
    """The column of `by` that multiplies it."""

    @property
    def encodings(self) -> tuple[Encoding, ...]:
        return self.variables if self.by is None else (*self.variables, self.by)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for encoding in self.encodings for name in encoding.columns))

    @property
    def free(self) -> int:
        return self.spline.free

    @property
    def penalties(self) -> np.ndarray:
        return self.spline.penalties

    def points(self, rows: Rows) -> list[np.ndarray]:
        return [variable.apply(rows)[:, 0] for variable in self.variables]

    def multiplier(self, rows: Rows) -> np.ndarray:
        return np.ones((rows.count, 1)) if self.by is None else dense(self.by.apply(rows)[:, [self.level]])

    def apply(self, rows: Rows) -> tuple[Any, Any]:
        """Return the unpenalised and the penalised columns."""
        (free, penalised), by = self.spline(self.points(rows)), self.multiplier(rows)
        return by * free, by * penalised


@dataclasses.dataclass(frozen=True, eq=False)
class RandomEffect:
    """An intercept or a slope for each group. An extra last column, 0 in the fit, serves any new group."""

    name: str
    groups: tuple[str, ...]
    """The columns whose combinations are the groups."""
    levels: tuple[Any, ...]
    """For each of those columns, a pandas Index of its label in each group. It is empty before `learn`."""
    slope: Encoding | None = None

    free = 0

    @property
    def encodings(self) -> tuple[Encoding, ...]:
        return () if self.slope is None else (self.slope,)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.groups + (self.slope.columns if self.slope else ())

    @property
    def penalties(self) -> np.ndarray:
        return np.ones((1, len(self.levels[0]) + 1))

    @property
    def index(self) -> Any:
        return self.levels[0] if len(self.levels) == 1 else pandas().MultiIndex.from_arrays(self.levels)

    def learn(self, rows: Rows) -> Iterator["RandomEffect"]:
        """Yield the term with the groups that occur in these rows."""
        pd, distinct = pandas(), rows.take(self.groups).drop_duplicates()
        order = np.lexsort([pd.factorize(distinct[name], sort=True)[0] for name in reversed(self.groups)])
        if len(order) < 2:
            raise ValueError(f"{self.name} has only one group in the rows that are fitted. Leave it out.")
        levels = tuple(
            pd.Index(distinct[name].to_numpy(object)[order].tolist(), name=name, tupleize_cols=False)
            for name in self.groups
        )
        slope = self.slope and _learn_number(self.slope, rows, self.name)[0]
        yield RandomEffect(self.name, self.groups, levels, slope)

    def apply(self, rows: Rows) -> tuple[Any, Any]:
        """Return the unpenalised columns, of which there are none, and the sparse penalised columns."""
        pd, data, count = pandas(), rows.take(self.groups), len(self.levels[0])
        given = [pd.Index(data[name].to_numpy(object), object, tupleize_cols=False) for name in self.groups]
        for name, labels, known in zip(self.groups, given, self.levels, strict=True):
            if len(labels) and len({_kind(labels), _kind(known)} - {"mixed"}) > 1:
                raise ValueError(
                    f"Column {name!r} holds labels such as {show(labels[0])}, but held such as "
                    f"{show(known[0])} in the fit, so every group would be new. Convert it with astype."
                )
        known = [labels.astype(object) for labels in self.levels]
        known, given = (
            parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts) for parts in (known, given)
        )
        values = np.ones(rows.count) if self.slope is None else self.slope.apply(rows)[:, 0]
        entries = values, known.get_indexer(given) % (count + 1), np.arange(rows.count + 1)
        return np.zeros((rows.count, 0)), sparse.csr_array(entries, (rows.count, count + 1))


def _kind(labels: Any) -> str:
    """Return the type of some labels, judged by the first 100. All numeric types count as 'number'."""
    kind = labels[:100].astype(object).inferred_type
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        return "number"
    return "mixed" if kind.startswith("mixed") else kind


@dataclasses.dataclass(frozen=True)
class _SmoothCall:
    """A call of `s` or `te` that has been parsed, but has not yet seen the data."""

    name: str
    variables: tuple[Encoding, ...]
    by: Encoding | None
    knots: tuple[Any, ...]
    cyclic: tuple[Any, ...]
    """For each variable False, True or the ends of its period."""

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for encoding in (*self.variables, self.by) if encoding for name in encoding.columns)

    def learn(self, rows: Rows) -> Iterator[Smooth]:
        variables, points = zip(
            *(_learn_number(variable, rows, self.name) for variable in self.variables), strict=True
        )
        spline = Spline(tuple(map(self._margin, variables, points, self.knots, self.cyclic)))
        by = self.by and self.by.learn(rows)[0]
        # A smooth that multiplies a number keeps its constant, since no intercept stands for that.
        if by is None or by.levels or len(by.names) > 1:
            spline = spline.centred(points, rows.arguments.get("freq_weights"))
        for level, label in enumerate(by.names if by else [None]):
            yield Smooth(self.name + f":{label}" * bool(by), variables, spline, by, level)

    def _margin(self, variable: Encoding, x: np.ndarray, knots: int | None, cyclic: Any) -> Margin:
        label, ends = variable.names[0], [] if isinstance(cyclic, bool) else cyclic
        if len(ends) and not ends[0] <= x.min() <= x.max() <= ends[1]:
            raise ValueError(
                f"In {self.name}, {label!r} runs from {x.min():g} to {x.max():g}, beyond the period "
                f"{tuple(ends)}. Widen the period, or reduce it with %."
            )
        distinct = np.unique(np.append(x, ends))
        usual = _KNOTS if len(self.variables) == 1 else _TENSOR_KNOTS
        if (knots := knots or max(3, min(usual, len(distinct)))) > len(distinct):
            raise ValueError(
                f"In {self.name}, {label!r} has {len(distinct):,} distinct values, too few for {knots:,} "
                f"knots. {'Lower k' if len(distinct) >= 3 else 'Make it a plain term'}."
            )
        return Margin.of(distinct, knots, cyclic is not False)


def _learn_number(encoding: Encoding, rows: Rows, term: str) -> tuple[Encoding, np.ndarray]:
    encoding, values = encoding.learn(rows, response=True)
    if encoding.levels or values.shape[1] != 1:
        raise ValueError(
            f"In {term}, {str(encoding.spec.formula)!r} must be one column of numbers. For a factor f, write "
            f"{'re(g:f)' if term.startswith('re') else 's(x, by=f)'}."
        )
    return encoding, values[:, 0]


def read_calls(side: Any, frame: Any, scope: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """Split a side into its plain terms and its calls of `s`, `te` and `re`.

    If the user's scope has a function with one of those names, a call of it is a plain term.
    """
    plain, calls = [], list[Any]()
    for term in side:
        special = [f for f in term.factors if (name := penalised_call(f)) and not callable(scope.get(name))]
        if special and len(term.factors) > 1:
            raise ValueError(
                f"{str(term)!r} is an interaction with a smooth or a random effect. Write s(x, by=g) for a "
                "smooth in each group, te(x, z) for a surface, or re(g, x) for a slope in each group."
            )
        if special:
            calls.extend(_read_call(special[0], frame, scope))
        else:
            plain.append(term)
    return formulaic().SimpleFormula(plain, _ordering="none") if calls else side, calls


def _read_call(factor: Any, frame: Any, scope: Mapping[str, Any]) -> list[Any]:
    call: Any
    call, aliases = tree_of(factor)
    function, options = call.func.id, {keyword.arg: keyword.value for keyword in call.keywords}
    texts = [as_factor(node, aliases).expr for node in call.args]

    def encoding(node: ast.expr) -> Encoding:
        side = formulaic().SimpleFormula([formulaic("parser.types").Term([as_factor(node, aliases)])])
        return Encoding.of(side, frame, scope)

    if not 1 <= len(call.args) <= 2 or set(options) - set(_SMOOTH_OPTIONS * (function != "re")):
        usage = (
            "re(g) or re(g, x)" if function == "re" else "s(x) or te(x, z), with any of k=, by= and cyclic="
        )
        raise ValueError(f"{factor.expr!r} cannot be read. Write {usage}.")
    if function == "re":
        slope = encoding(call.args[1]) if texts[1:] else None
        return [
            RandomEffect(
                f"re({', '.join([':'.join(groups), *texts[1:]])})", tuple(dict.fromkeys(groups)), (), slope
            )
            for groups in _groupings(call.args[0], aliases, frame)
        ]
    by, count = encoding(options.pop("by")) if "by" in options else None, len(call.args)
    try:
        values = {
            name: eval(compile(ast.Expression(node), "<formula>", "eval"), {"np": np}, dict(scope))
            for name, node in options.items()
        }
        settings = _read_options(count, **values)
    except (NameError, TypeError, ValueError) as error:
        raise ValueError(f"In {factor.expr!r}, {error}") from error
    return [_SmoothCall(f"{function}({', '.join(texts)})", tuple(map(encoding, call.args)), by, *settings)]


def _read_options(count: int, k: Any = None, cyclic: Any = False, bs: Any = "cr") -> tuple[tuple, tuple]:
    """Return each variable's number of knots and period. As in mgcv, `bs='cc'` makes a spline cyclic."""

    def each(value: Any, name: str) -> list[Any]:
        values = list(value) if count > 1 and isinstance(value, tuple | list) else [value] * count
        if len(values) != count:
            raise ValueError(f"{name} is {value!r}, but must be one value, or one for each variable.")
        return values

    def period(value: Any, basis: Any) -> Any:
        if basis == "re":
            raise ValueError("bs='re' is written re(g) here.")
        check_choice("bs", basis, ("cr", "cc"))
        if isinstance(value, bool | np.bool_):
            return read_flag(value, "cyclic") or basis == "cc"
        if np.shape(value) != (2,) or not -np.inf < value[0] < value[1] < np.inf:
            raise ValueError(
                f"cyclic has {value!r}, but must be True, False or a period's ends, such as (0, 24)."
            )
        return tuple(value)

    knots = tuple(None if size is None else check_size("k", size, 3) for size in each(k, "k"))
    if math.prod(size or 1 for size in knots) > MOST_FORMED:
        raise ValueError(f"k is {k!r}, but a model may have only {MOST_FORMED:,} coefficients. Lower it.")
    return knots, tuple(map(period, each(cyclic, "cyclic"), each(bs, "bs")))


def _groupings(node: Any, aliases: dict[str, str], frame: Any) -> list[tuple[str, ...]]:
    """Return the groupings that `a`, `a:b` or `a/b` stands for. The parser has turned `:` into `@`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.MatMult):
        *outer, last = _groupings(node.left, aliases, frame)
        inner = [last + groups for groups in _groupings(node.right, aliases, frame)]
        return [*outer, *[last] * isinstance(node.op, ast.Div), *inner]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "C" and len(node.args) == 1:
        return _groupings(node.args[0], aliases, frame)
    if (factor := as_factor(node, aliases)).eval_method.value != "lookup":
        raise ValueError(
            f"The groups of re are {factor.expr!r}, but must be a column g, the combinations a:b of columns, "
            "or a/b for b nested in a. Add the groups to the frame as a column."
        )
    return [(formula_column(frame, factor.expr).name,)]


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """A side with penalised terms. Its columns are the plain ones, the terms' unpenalised, then the rest."""

    plain: Encoding
    terms: tuple[Smooth | RandomEffect, ...]

    @classmethod
    def learn(cls, plain: Encoding, calls: list[Any], rows: Rows) -> "Terms":
        terms = tuple(term for call in calls for term in call.learn(rows))
        names = [term.name for term in terms]
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"The formula has {name} twice. Leave one out.")
        return cls(plain, terms)

    @property
    def spec(self) -> Any:
        return self.plain.spec

    @property
    def intercept(self) -> bool:
        return self.plain.intercept

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of a frame that it reads."""
        return tuple(dict.fromkeys(name for part in (self.plain, *self.terms) for name in part.columns))

    def places(self) -> list[np.ndarray]:
        """Return each term's positions in `coef`."""
        sizes = [term.free for term in self.terms] + [term.penalties.shape[1] for term in self.terms]
        pieces = np.split(len(self.spec.column_names) + np.arange(sum(sizes)), np.cumsum(sizes))
        return [np.append(pieces[k], pieces[len(self.terms) + k]) for k in range(len(self.terms))]

    def apply(self, rows: Rows) -> Any:
        pairs = [term.apply(rows) for term in self.terms]
        parts = [self.plain.apply(rows), *(free for free, _ in pairs), *(penalised for _, penalised in pairs)]
        if any(map(is_sparse, parts)):
            return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
        return np.hstack(parts)
