"""The result of `from_formula(..., by=)`: a fit for each group, and their results side by side."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from expfam_jax._src.base.display import Table, Text
from expfam_jax._src.base.frames import names_columns, pandas, read_argument, read_frame
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.labels import listed, show
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.base.text import check_choice, number
from expfam_jax._src.frontends.formula_fit import ENDS, FormulaFit, is_profile
from expfam_jax._src.frontends.frames import Rows, describe
from expfam_jax._src.frontends.many_labels import LabelledBatch
from expfam_jax._src.frontends.sample import Sample
from expfam_jax._src.glm.inference.contrast import Contrast
from expfam_jax._src.glm.inference.prediction import PREDICTIONS
from expfam_jax._src.glm.inference.printing import by_term, terms
from expfam_jax._src.glm.named import NamedGLMFit
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.solve.status import Status, rewording, warn

_MOST_GROUPS, _MOST_TERMS = 12, 6
_BY_ROW = ("y", "offset", "exposure", "trials", "weights", "freq_weights", "cluster")

_Results = dict[int, tuple[np.ndarray, Any]]
"""Maps a group's number to the positions of its rows and a method's result for them."""


def read_groups(frame: Any, by: Any) -> tuple[Any, np.ndarray]:
    """Return an index of each row's group label, and a mask of the rows whose label is not missing."""
    pd, labels = pandas(), read_argument(frame, "by", by, True)
    labels = labels.iloc[:, 0] if labels.ndim > 1 and labels.shape[1] == 1 else labels
    index = pd.MultiIndex.from_frame(labels) if labels.ndim > 1 else pd.Index(labels)
    return index, pd.DataFrame(labels).notna().all(axis=1).to_numpy()


def members_of(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the positions of each code from 0 up to `count`. Those of −1 are left out."""
    ends = np.cumsum(np.bincount(codes + 1, minlength=count + 1))
    return np.split(np.argsort(codes, kind="stable"), ends)[1:-1]


def with_sandwiches(fits: GLMFit, robust_fits: Mapping[int, GLMFit]) -> GLMFit:
    """Give a batch the robust covariances of some of its models. Those of the others are NaN."""
    parts = {k: (fit.se, fit._robust) for k, fit in robust_fits.items()}
    unknown = jax.tree.map(lambda leaf: np.nan * leaf, next(iter(parts.values())))
    se, robust = jax.tree.map(
        lambda *leaves: np.stack(leaves), *(parts.get(k, unknown) for k in range(len(fits)))
    )
    return dataclasses.replace(fits, se=se, _robust=robust)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(LabelledBatch, Mapping):
    """GLMs fitted by `from_formula(..., by=)`: a mapping from each group's label to its `FormulaFit`.

    Each attribute is a Series or a data frame with a row for each group. The methods work like those of
    `FormulaFit`, and pass each row of a frame to the fit of its group. The frame must identify the groups as
    it did in the fit, unless you pass them as `by`.

    >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
    >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
    >>> np.exp(fits.coef["Intercept"]).round(6).to_dict()
    {'a': 2.0, 'b': 6.0}
    """

    _batch: FormulaFit
    by: Any
    """The name of the column that holds the groups, or a list of them; None if labels were given."""
    _labels: Any
    _samples: list[Sample]
    _dropped: np.ndarray

    __eq__, __hash__ = object.__eq__, object.__hash__

    @functools.cached_property
    def groups(self) -> Any:
        """The groups' labels, as a pandas index. It has a level for each of several columns."""
        if np.size(self.by) > 1:
            return pandas().MultiIndex.from_tuples(self._labels, names=self.by)
        return self._labels

    def __iter__(self) -> Iterator[Any]:
        return iter(self._places)

    def __getitem__(self, label: Any) -> FormulaFit:
        if (k := self._places.get(label)) is None:
            raise KeyError(f"No group is labelled {show(label)}. They are {listed(self)}.")
        fit, dropped = self._fit[k], int(self._dropped[k])
        return dataclasses.replace(self._batch, _fit=fit, _sample=self._samples[k], dropped=dropped)

    @in_float64
    def conf_int(self, level: float = 0.95, method: str = "wald", data: Any = None, **arguments: Any) -> Any:
        """Return confidence intervals for the coefficients.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> np.exp(fits.conf_int().loc[("b", "Intercept"), :]).round(2).tolist()
        [3.41, 10.57]

        Args:
            level: the coverage, between 0 and 1.
            method: 'wald', or 'profile' for the profile likelihood.
            data: for 'profile', the frame that was fitted.

        Returns:
            A data frame with a row for each group and coefficient, and the columns 'lower' and 'upper'.
        """
        if not is_profile(method, data):
            ends = np.asarray(self._fit.conf_int(level, method, **arguments))
        else:
            results = self._each(
                lambda fit, rows, **options: fit.conf_int(level, method, rows, **options), data, arguments
            )
            ends = self._stacked(results, self._terms)
        parts = (pandas().DataFrame(part.reshape(-1, 2), self._terms, ENDS) for part in ends)
        return pandas().concat(parts, keys=list(self), names=self.groups.names)

    def anova(self, frame: Any, *, adjust: str | None = "bh", **options: Any) -> Any:
        """Test each term in each group against the model that leaves it out.

        >>> frame = {"y": [1, 9, 5, 6], "x": [0, 1, 0, 1], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson(), by="town")
        >>> fits.anova(frame)["statistic"].round(2).tolist()
        [7.36, 0.09]

        Args:
            frame: the frame that was fitted.
            adjust: the correction for testing a term in all the groups, as in `GLMFit.table`.
            **options: as in `FormulaFit.anova`.

        Returns:
            A data frame with a row for each group and term.
        """
        return self._by_group_and_term(self._each(FormulaFit.anova, frame, options), adjust)

    def margins(self, frame: Any, variables: Any = None, *, adjust: str | None = "bh", **options: Any) -> Any:
        """Return marginal effects, each averaged over the rows of one group.

        >>> frame = {"y": [1, 9, 5, 6], "x": ["u", "v", "u", "v"], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson(), by="town")
        >>> fits.margins(frame)["estimate"].round(6).tolist()
        [8.0, 1.0]

        The arguments are as in `FormulaFit.margins`, and the result has a row for each group and effect.
        """
        results = self._each(FormulaFit.margins, frame, options | {"variables": variables}, fitted=False)
        return self._by_group_and_term(results, adjust)

    def robust(self, frame: Any, kind: str = "HC0", cluster: Any = None, **options: Any) -> Self:
        """Return a copy of the fits whose standard errors and tests use sandwich covariances.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> fits.robust(frame).se["Intercept"].round(3).to_dict()
        {'a': 0.354, 'b': 0.118}

        The arguments are as in `FormulaFit.robust`.
        """
        results = self._each(FormulaFit.robust, frame, options | {"kind": kind, "cluster": cluster})
        fits = with_sandwiches(self._fit, {k: fit._fit for k, (_, fit) in results.items()})
        return dataclasses.replace(self, _batch=dataclasses.replace(self._batch, _fit=fits))

    def interval(self, frame: Any, level: float = 0.95, kind: str = "mean", **options: Any) -> Any:
        """Return each row's interval from the fit of its group.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> fits.interval({"town": ["b"]}).round(2).to_dict("list")
        {'lower': [3.41], 'upper': [10.57]}

        The arguments and the result are as in `FormulaFit.interval`.
        """
        return self._by_row(FormulaFit.interval, frame, options | {"level": level, "kind": kind})

    def residuals(self, frame: Any, kind: str = "deviance", *, key: Any = None, **options: Any) -> Any:
        """Return each row's residual from the fit of its group.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> fits.residuals(frame, "response").round(6).tolist()
        [-1.0, 1.0, -1.0, 1.0]

        The arguments and the result are as in `FormulaFit.residuals`.
        """
        keys: Any = itertools.repeat(None)
        if kind == "quantile":
            first = jax.random.key(0) if key is None else read_request(key, ())[0]
            keys = (jax.random.fold_in(first, k) for k in itertools.count())

        def of_group(fit: FormulaFit, rows: Any, **arguments: Any) -> Any:
            return fit.residuals(rows, kind=kind, key=next(keys), **arguments)

        return self._by_row(of_group, frame, options)

    @in_float64
    def contrast(self, weights: Any, value: Any = 0.0) -> Contrast:
        """Test a coefficient or a combination, such as `{"a": 1, "b": -1}`, in each group.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> np.exp(fits.contrast({"Intercept": 1}).estimate).round(6).tolist()
        [2.0, 6.0]

        The arguments are as in `FormulaFit.contrast`. The result's arrays have a first axis for the groups.
        """
        return self._named().contrast(weights, value)

    @in_float64
    def predict(self, frame: Any, kind: str = "mean", *, by: Any = None, **arguments: Any) -> Any:
        """Predict each row from the fit of its group.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> fits.predict({"town": ["b", "a"]}).round(6).tolist()
        [6.0, 2.0]

        `by` gives each row's group, if the frame does not have the fit's columns for that. The other
        arguments and the result are as in `FormulaFit.predict`.
        """
        check_choice("kind", kind, PREDICTIONS)
        rows, inputs = self._batch._read_new(frame, kind, arguments)
        parts = []
        for k, members, part in self._split(rows, by):
            arrays = {name: values[members] for name, values in inputs.items()}
            with part.labelling_errors(), part.labelling_warnings():
                parts.append((members, self._fit[k].predict(**arrays, kind=kind)))
        if not parts:
            return self[next(iter(self))].predict(rows.whole[:0], kind).reindex(rows.whole.index)
        places = np.concatenate([members for members, _ in parts])

        def join(*pieces: np.ndarray) -> Any:
            values = np.full((rows.count, *pieces[0].shape[1:]), np.nan)
            values[places] = np.concatenate(pieces)
            return self[next(iter(self))]._by_row(rows, values, kind, kind == "link")

        return jax.tree.map(join, *(predicted for _, predicted in parts))

    def table(self, adjust: str | None = "bh") -> Any:
        """Return the estimates and their tests, with a row for each group and coefficient.

        The first columns of the data frame are those of `by`.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> fits.table().set_index("town")["coef"].round(3).to_dict()
        {'a': 0.693, 'b': 1.792}

        Args:
            adjust: the correction for testing a coefficient in all the groups, as in `GLMFit.table`.
        """
        return self._with_groups(self._batch.table(adjust))

    def summary(self) -> Text:
        """Return the formula, the count of each status, and the first groups' estimates as text.

        >>> frame = {"y": [1, 3, 5, 7], "town": ["a", "a", "b", "b"]}
        >>> fits = ef.glm.from_formula("y ~ 1", frame, ef.families.Poisson(), by="town")
        >>> str(fits.summary()).splitlines()[0]
        'Formula: y ~ 1, by town'
        """
        batch, by = self._batch, " and ".join(str(name or "group") for name in self.groups.names)
        lines = [f"Formula: {batch.formula}, by {by}", *batch._dropped_note("row")]
        fits = batch._for_printing()
        names, coef = terms(fits)[:_MOST_TERMS], np.reshape(fits.coef, (len(self), -1))
        heading, *ranges = fits.summary()._parts
        rows = [
            [
                str(label),
                number(fits.nobs[k], 10),
                *(number(c, 4) for c in coef[k, : len(names)]),
                Status(int(fits.status[k])).name,
            ]
            for k, label in enumerate(self._labels[:_MOST_GROUPS])
        ]
        table = Table([by, "rows", *names, "status"], rows, cut=len(self) > len(rows))
        return Text(*lines, heading, "", table, *ranges * (table.cut or len(names) < coef.shape[1]))

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {label: k for k, label in enumerate(self._labels)}

    @property
    def _index(self) -> Any:
        return self.groups

    def _named(self) -> NamedGLMFit:
        """Return the batch, with the groups' labels as its names."""
        fits, labels = self._batch._for_printing(), tuple(map(str, self._labels))
        return NamedGLMFit(**vars(fits), _places=np.arange(len(self), dtype=np.int32), _labels=labels)

    def _with_groups(self, table: Any) -> Any:
        """Replace the column `model` of a batch's table by those of `by`."""
        keys = self.groups.to_frame(index=False).iloc[table.pop("model")]
        for k, name in enumerate(self.groups.names):
            table.insert(k, f"group_{name}" if name in table else name or "group", keys.iloc[:, k].array)
        return table

    def _each(self, method: Callable[..., Any], frame: Any, options: dict, fitted: bool = True) -> _Results:
        """Call `method(fit, rows, **options)` for each group in the frame, or for all if it was `fitted`.

        A group for which that fails is left out with a warning, unless it fails for all.
        """
        frame, options = read_frame(frame), dict(options)
        groups = self._split(Rows.select(frame, (), {}, "drop"), options.pop("by", None))
        members = {k: np.zeros(0, int) for k in range(len(self)) if fitted} | {
            k: positions for k, positions, _ in groups
        }
        arrays = {
            name: read_argument(frame, name, value, True).to_numpy()
            for name, value in options.items()
            if name in _BY_ROW and np.ndim(value) and not (names_columns(value) and len(value) != len(frame))
        }
        results, errors = {}, {}
        for k, positions in members.items():
            if self._fit.status[k] == Status.INVALID_DATA:
                continue
            where, part = f"In group {show(self._labels[k])}: ", {n: v[positions] for n, v in arrays.items()}
            try:
                with rewording(where.__add__):
                    results[k] = (
                        positions,
                        method(self[self._labels[k]], frame.iloc[positions], **options | part),
                    )
            except ValueError as error:
                errors[k] = f"{where}{error}"
        if not results:
            raise ValueError(next(iter(errors.values()), "The frame has no row of a group that was fitted."))
        if errors:
            warn(
                f"The results of {len(errors):,} of {len(self):,} groups are NaN. {errors[min(errors)]}",
                RuntimeWarning,
            )
        return results

    def _stacked(self, results: _Results, index: Any) -> np.ndarray:
        """Return these rows of the groups' tables along a first axis, with NaN where there are none."""
        tables = {k: table.reindex(index) for k, (_, table) in results.items()}
        blank = np.full(next(iter(tables.values())).shape, np.nan)
        return np.array([tables.get(k, blank) for k in range(len(self))], float)

    def _by_group_and_term(self, results: _Results, adjust: str | None) -> Any:
        first, *others = (table for _, table in results.values())
        index = first.index.append([table.index for table in others]).unique()
        columns = dict(zip(first, np.moveaxis(self._stacked(results, index), -1, 0), strict=True))
        if "df" in columns:
            columns["df"] = np.nan_to_num(columns["df"]).astype(np.int32)
        index = index if index.nlevels > 1 else index.rename("term")
        table = self._with_groups(by_term(self._fit, index, columns, adjust))
        return table.rename_axis(columns=first.columns.name)

    def _by_row(self, method: Callable[..., Any], frame: Any, options: dict) -> Any:
        """Call a method for each group, and put the results back in the order of the frame's rows."""
        frame = read_frame(frame)
        parts = [
            part.set_axis(positions) for positions, part in self._each(method, frame, options, False).values()
        ]
        return pandas().concat(parts).reindex(range(len(frame))).set_axis(frame.index)

    def _split(self, rows: Rows, by: Any) -> Iterator[tuple[int, np.ndarray, Rows]]:
        """For each group with used rows, yield its number, their positions among those, and their `Rows`."""
        if (by := self.by if by is None else by) is None:
            raise ValueError("The fit took by as an array. Pass by= with a group for each of these rows.")
        labels, known = read_groups(rows.whole, by)
        codes, distinct = labels.to_flat_index().factorize(use_na_sentinel=False)
        codes = np.array([self._places.get(label, -1) for label in distinct], int)[codes][rows.used]
        for row in np.flatnonzero((codes < 0) & (known[rows.used] | (self._batch.missing == "raise")))[:1]:
            raise ValueError(
                f"{describe('by', by)} is {show(labels[rows.used][row])} in {rows.row(row)}, but the groups "
                f"are {listed(self)}. Drop the row, or refit with this group."
            )
        positions = np.flatnonzero(rows.used)
        for k, members in enumerate(members_of(codes, len(self))):
            if len(members):
                yield k, members, rows.subset(positions[members])
