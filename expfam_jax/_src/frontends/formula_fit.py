"""The result of `from_formula`: a GLM's results with labels, and its methods on frames."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import numpy as np

from expfam_jax._src.base.arrays import to_numpy
from expfam_jax._src.base.display import Shown, Text
from expfam_jax._src.base.frames import pandas, read_argument, read_frame
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.base.text import check_choice
from expfam_jax._src.family.family import Family
from expfam_jax._src.frontends import tables
from expfam_jax._src.frontends.exposure import as_offset, check_link
from expfam_jax._src.frontends.frames import WEIGHTS, Rows, describe
from expfam_jax._src.frontends.outcome import Outcome
from expfam_jax._src.frontends.sample import Sample
from expfam_jax._src.glm.inference import margins
from expfam_jax._src.glm.inference.anova import anova
from expfam_jax._src.glm.inference.contrast import Contrast
from expfam_jax._src.glm.inference.diagnostics import RESIDUALS, Influence
from expfam_jax._src.glm.inference.prediction import INTERVALS, PREDICTIONS
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.status import Status

ENDS = ["lower", "upper"]
_ARGUMENTS = ("offset", "exposure", "trials", "weights", "freq_weights")
_COVARIANCES = ("HC0", "HC1", "HC2", "HC3", "observed")


def _scalar(name: str, doc: str, convert: Callable[[Any], Any] = np.float64) -> Any:
    return property(lambda self: convert(np.asarray(getattr(self._fit, name))[()]), doc=doc)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaFit(Shown):
    """A GLM fitted by `from_formula`: like a `GLMFit`, but in float64 and labelled with pandas.

    The fit stores no rows, so the methods that concern rows take them again. They share these arguments:

    - `frame` is a pandas data frame or a dict of columns, with the columns that the formula uses.
    - `y` is the response. By default it is read from the frame.
    - `**arguments` are any of `offset`, `exposure`, `trials`, `weights` and `freq_weights`, as in
      `from_formula`. One that the fit was given as a column's name or a scalar need not be given again.

    See `from_formula` for an example, and `GLMFit` for more on each method.
    """

    formula: str
    missing: str
    dropped: int
    """How many rows were left out for a missing value."""
    _fit: GLMFit
    _outcome: Outcome
    _design: Any
    """The right side: an `Encoding`, or `Terms` if some are penalised, or `Sides` for several formulas."""
    _sources: dict[str, Any]
    """For each row argument of the fit, its column or its scalar; None if it was an array."""
    _sample: Sample

    status = _scalar("status", "How the fit ended.", lambda code: Status(int(code)))
    converged = _scalar("converged", "Whether the fit reached an optimum.", bool)
    steps = _scalar("steps", "How many steps the solver took.", int)
    deviance = _scalar("deviance", "The residual deviance.")
    null_deviance = _scalar("null_deviance", "The deviance with no columns but the intercept, if any.")
    loglik = _scalar("loglik", "The log-likelihood, with all constants and no penalty.")
    log_evidence = _scalar("log_evidence", "Laplace's log marginal likelihood, with l2 read as a prior.")
    aic = _scalar("aic", "−2 loglik + 2k, for k free parameters.")
    bic = _scalar("bic", "−2 loglik + k log(nobs), for k free parameters.")
    dispersion = _scalar("dispersion", "The dispersion, given or estimated.")
    nobs = _scalar("nobs", "The number of rows fitted, each counted `freq_weights` times.")
    df_resid = _scalar("df_resid", "The residual degrees of freedom.")
    edf = _scalar("edf", "The effective number of coefficients.")

    @property
    def family(self) -> Family:
        """The family, with any hyperparameters that were estimated."""
        return self._fit.family

    @property
    def hyper_se(self) -> dict[str, Any]:
        """Standard errors of the estimated hyperparameters."""
        return {name: np.array(se)[()] for name, se in self._fit.hyper_se.items()}

    @property
    def link(self) -> str:
        """The name of the link."""
        return self._fit.link

    @property
    def columns(self) -> Any:
        """The labels of `coef`."""
        return self._map_parts(lambda _, side: tuple(side.spec.column_names), self._fit.coef)

    @property
    def levels(self) -> tuple | None:
        """The classes of a response that is a factor. The first is the reference."""
        return None if self._outcome.levels is None else tuple(self._outcome.levels.tolist())

    @property
    def coef(self) -> Any:
        """The coefficients, as a Series. For K classes, a frame with a column for each but the reference."""
        return self._like_coef(self._fit.coef, "coef")

    @property
    def se(self) -> Any:
        """Standard errors, labelled like `coef`."""
        return self._like_coef(self._for_tests.se, "se")

    @property
    def pvalues(self) -> Any:
        """Two-sided p-values: from Student's t if a dispersion or a shape was estimated, else normal."""
        return self._like_coef(self._for_tests.pvalues, "pvalue")

    @property
    def aliased(self) -> Any:
        """For each coefficient, whether its column depends on those before it."""
        fit = self._fit
        flags = jax.tree.map(
            lambda flag, coef: np.broadcast_to(flag, coef.shape[::-1]).T, fit.aliased, fit.coef
        )
        return self._like_coef(flags, "aliased")

    @property
    def slopes(self) -> Any:
        """The coefficients without the intercept."""
        return self._map_parts(lambda coef, side: coef.iloc[int(side.intercept) :], self.coef)

    @property
    def intercept(self) -> Any:
        """The intercept, or 0 if the model has none."""
        return self._map_parts(
            lambda coef, side: coef.iloc[: int(side.intercept)].sum(skipna=False), self.coef
        )

    @property
    def cov(self) -> Any:
        """The covariance of `coef`; for K classes, labelled by column and level."""
        return self._square(self._for_tests.cov)

    @in_float64
    def conf_int(self, level: float = 0.95, method: str = "wald", data: Any = None, **arguments: Any) -> Any:
        """Return confidence intervals for the coefficients, as in `GLMFit.conf_int`.

        >>> frame = {"x": [0, 1, 2, 3, 4], "y": [1, 0, 4, 6, 13]}
        >>> ef.glm.from_formula("y ~ x", frame, ef.families.Poisson()).conf_int().loc["x"].round(3).tolist()
        [0.382, 1.165]

        Args:
            level: the coverage, between 0 and 1.
            method: 'wald', or 'profile' for the profile likelihood.
            data: for 'profile', the frame that was fitted.

        Returns:
            A data frame with a row for each coefficient, and the columns 'lower' and 'upper'.
        """
        if not is_profile(method, data):
            ends = self._for_tests.conf_int(level, method, **arguments)
        else:
            rows, inputs = self._read_fitted(data, arguments)
            pair = inputs.pop("X"), inputs.pop("y")
            ends = _call(self._for_printing().conf_int, rows, inputs, level=level, method=method, data=pair)
        ends = np.vstack([np.reshape(part, (-1, 2)) for part in jax.tree.leaves(ends)])
        return pandas().DataFrame(ends, self._terms(), ENDS)

    @in_float64
    def anova(self, frame: Any, *, test: str | None = None, **arguments: Any) -> Any:
        """Test each term of the formula against the model that leaves it out.

        A term that is part of an interaction is tested in the model without that interaction. With smooths or
        random effects, only the other terms are tested, and by 'wald'.

        >>> frame = {"x": [0, 1, 2, 3, 4], "y": [1, 0, 4, 6, 13]}
        >>> fit = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson())
        >>> print(fit.anova(frame).loc["x", "statistic"].round(2))
        20.72

        Args:
            frame: the frame that was fitted.
            test: 'lr' or 'wald', as in `GLMFit.anova`.

        Returns:
            A data frame with a row for each term, and the columns `df`, `statistic` and `pvalue`.
        """
        rows, inputs = self._read_fitted(frame, arguments)
        terms = tables.terms_of(self._design)
        test = "wald" if test is None and tables.has_penalised_terms(self._design) else test
        with rows.labelling_errors():
            return anova(self._whole._for_tests, Data(**inputs), terms, test, None)

    @in_float64
    def margins(
        self,
        frame: Any,
        variables: Any = None,
        *,
        level: float = 0.95,
        adjust: str | None = "bh",
        **arguments: Any,
    ) -> Any:
        """Return the average marginal effect on `predict` of each variable that the formula uses.

        For a numeric variable, the effect is the derivative, through all transforms and interactions. For
        each level of a factor, it is the difference from the reference level.

        >>> frame = {"x": ["a", "a", "b", "b"], "y": [1, 3, 5, 7]}
        >>> fit = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson())
        >>> fit.margins(frame).iloc[:, 0].round(6).to_dict()
        {'x[T.b]': 4.0}

        Args:
            frame: the rows to average over. They need not be those that were fitted.
            variables: the names of the variables to report. The default is all of them.
            level: the coverage of the confidence intervals.
            adjust: as in `GLMFit.margins`.

        Returns:
            A data frame with a row for each effect, and the columns of `GLMFit.margins`.
        """
        rows, inputs = self._read(frame, arguments, margins.needed(self._fit))
        if not rows.count:
            raise ValueError("The frame has no complete row of positive weight to average over. Pass some.")
        X, names = inputs.pop("X"), margins.read_variables(variables, tables.variables_of(self._design))

        def effects(fit: Any) -> dict[str, Any]:
            def average(X: Any, direction: Any = None) -> Any:
                return margins.average(fit, Data(X, **inputs), direction)

            return dict(
                pair for name in names for pair in tables.effects_of(name, self._design, rows, X, average)
            )

        fit = self._whole._for_printing()
        return margins.margins(fit, effects, level, adjust, tables.eliminated_groups(self._design, fit))

    @in_float64
    def contrast(self, weights: Any, value: Any = 0.0) -> Contrast:
        """Test a linear combination of the coefficients, or several of them jointly.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> round(float(fit.contrast({"x": 1}).pvalue), 3)
        0.057

        Args:
            weights: a combination such as `{"a": 1, "b": -1}`, or a list of them, as in `GLMFit.contrast`.
                For K classes, a coefficient's label is the pair of its column and its class.
            value: the combination's value under the null hypothesis.

        Returns:
            An `ef.glm.Contrast`, with the estimate, its standard error and the test.
        """
        return self._for_printing().contrast(weights, value)

    @in_float64
    def sample_coef(self, key: jax.Array, shape: int | tuple[int, ...] = ()) -> Any:
        """Draw coefficients from the normal distribution with mean `coef` and covariance `cov`.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> fit.sample_coef(jax.random.key(0), 3).shape
        (3, 2)

        Args:
            key: a JAX random key.
            shape: the number or shape of the draws.

        Returns:
            For one draw, values labelled like `coef`. For draws along one axis, a data frame with a row for
            each. For several draws of K classes, or along more axes, a NumPy array.
        """

        def by_draw(part: np.ndarray, side: Any) -> Any:
            return pandas().DataFrame(part, columns=list(side.spec.column_names)) if part.ndim == 2 else part

        draws = jax.tree.map(np.array, self._for_tests.sample_coef(key, shape))
        if jax.tree.map(np.ndim, draws) == jax.tree.map(np.ndim, self._fit.coef):
            return self._like_coef(draws, "coef")
        return self._map_parts(by_draw, draws)

    @in_float64
    def predict(self, frame: Any, kind: str = "mean", **arguments: Any) -> Any:
        """Predict for each row of a frame.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 1], "y": [3, 6]}, ef.families.Poisson())
        >>> fit.predict({"x": [2, 3]}).round(6).tolist()
        [12.0, 24.0]

        Args:
            frame: the new rows. They need no response.
            kind: 'mean' for the mean, which is an expected count for `Binomial`; 'link' for the linear
                predictor; or 'natural' for θ.

        Returns:
            The values of `GLMFit.predict`, labelled by the rows of the frame.
        """
        check_choice("kind", kind, PREDICTIONS)
        rows, inputs = self._read_new(frame, kind, arguments)
        with rows.labelling_warnings():
            result = _call(self._fit.predict, rows, inputs, kind=kind)
        return jax.tree.map(lambda part: self._by_row(rows, part, kind, kind == "link"), result)

    @in_float64
    def interval(self, frame: Any, level: float = 0.95, kind: str = "mean", **arguments: Any) -> Any:
        """Return a confidence or prediction interval for each row of a frame, as in `GLMFit.interval`.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> fit.interval({"x": [1]}).round(2).to_dict("list")
        {'lower': [3.41], 'upper': [10.57]}

        Args:
            frame: the new rows. They need no response.
            level: the coverage, between 0 and 1.
            kind: 'mean', 'link' for the linear predictor, or 'observation' for a new y.

        Returns:
            A data frame with the columns 'lower' and 'upper'.
        """
        check_choice("kind", kind, INTERVALS)
        pd, (rows, inputs) = pandas(), self._read_new(frame, kind, arguments)
        with rows.labelling_warnings():
            ends = _call(self._for_tests.interval, rows, inputs, level=level, kind=kind)

        def labelled(ends: np.ndarray) -> Any:
            entries = self._entries(kind == "link")
            entries = entries if len(entries) == ends.shape[1] else range(ends.shape[1])
            columns = ENDS if ends.ndim == 2 else pd.MultiIndex.from_product([entries, ENDS])
            return pd.DataFrame(rows.spread(ends).reshape(-1, len(columns)), rows.whole.index, columns)

        return jax.tree.map(labelled, ends)

    @in_float64
    def log_prob(self, frame: Any, y: Any = None, **arguments: Any) -> Any:
        """Return the log-likelihood of each row of a frame, as a Series. See `GLMFit.log_prob`.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> fit.log_prob({"x": [0, 1], "y": [0, 0]}).round(6).tolist()
        [-2.0, -6.0]
        """
        needs = ["y", "trials"] + ["weights"] * self._response.dispersed
        rows, inputs = self._read(frame, arguments, needs, y)
        return self._by_row(rows, _call(self._fit.log_prob, rows, inputs), "log_prob")

    @in_float64
    def residuals(
        self, frame: Any, y: Any = None, kind: str | None = None, *, key: Any = None, **arguments: Any
    ) -> Any:
        """Return a residual for each row of a frame, labelled by its rows.

        >>> frame = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> fit = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson())
        >>> fit.residuals(frame, kind="response").round(6).tolist()
        [-1.0, 1.0, -1.0, 1.0]

        Args:
            kind: 'deviance' (the default), 'pearson', 'response', 'working' or 'quantile', as in
                `GLMFit.residuals`.
            key: the JAX random key for the quantile residuals of a discrete y.
        """
        y, kind = _read_kind(frame, y, kind, RESIDUALS)
        weighted = kind in ("deviance", "pearson") or (kind == "quantile" and self._response.dispersed)
        rows, inputs = self._read(frame, arguments, ["y", "trials"] + ["weights"] * weighted, y)
        residuals = _call(self._fit.residuals, rows, inputs, kind=kind, key=key)
        return self._by_row(rows, residuals, kind, kind == "working")

    @in_float64
    def influence(self, frame: Any, y: Any = None, **arguments: Any) -> Influence:
        """Return the leverage, Cook's distance and leave-one-out log-likelihood of the fitted rows.

        The result is an `ef.glm.Influence`, with the Series `hat`, `cooks_distance` and `loo_log_prob`.

        >>> frame = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> ef.glm.from_formula("y ~ x", frame, ef.families.Poisson()).influence(frame).hat.round(6).tolist()
        [0.5, 0.5, 0.5, 0.5]
        """
        rows, inputs = self._read(frame, arguments, ["y", "trials", "weights"], y)
        measures = _call(self._fit.influence, rows, inputs)
        return Influence(*(self._by_row(rows, part, name) for name, part in measures._asdict().items()))

    @in_float64
    def robust_cov(
        self,
        frame: Any,
        y: Any = None,
        kind: str | None = None,
        cluster: Any = None,
        *,
        bread: str = "expected",
        **arguments: Any,
    ) -> Any:
        """Return a sandwich estimate of the coefficients' covariance, labelled like `cov`.

        >>> frame = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> fit = ef.glm.from_formula("y ~ x", frame, ef.families.Poisson())
        >>> round(float(fit.robust_cov(frame).loc["x", "x"]), 4)
        0.1389

        Args:
            frame: the frame that was fitted, with all its rows.
            kind: 'HC0' (the default), 'HC1', 'HC2', 'HC3' or 'observed', as in `GLMFit.robust_cov`.
            cluster: a column's name or a label for each row, or two of those. The default is the fit's own.
            bread: 'expected' or 'observed', as in `GLMFit.robust_cov`.
        """
        return self._square(self._sandwich("robust_cov", frame, y, kind, cluster, arguments, bread=bread))

    @in_float64
    def robust(
        self,
        frame: Any,
        y: Any = None,
        kind: str | None = None,
        cluster: Any = None,
        *,
        bread: str = "expected",
        df: float | None = None,
        **arguments: Any,
    ) -> Self:
        """Return a copy of the fit whose standard errors, tests, intervals and tables use `robust_cov`.

        `df` is as in `GLMFit.robust`, and the other arguments are as in `robust_cov`.

        >>> frame = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> ef.glm.from_formula("y ~ x", frame, ef.families.Poisson()).robust(frame).se.round(3).to_dict()
        {'Intercept': 0.354, 'x': 0.373}
        """
        fit = self._sandwich("robust", frame, y, kind, cluster, arguments, bread=bread, df=df)
        return dataclasses.replace(self, _fit=fit)

    def _sandwich(
        self, method: str, frame: Any, y: Any, kind: Any, cluster: Any, arguments: dict, **options: Any
    ) -> Any:
        """Call the array fit's `robust` or `robust_cov` on the fitted rows and their clusters."""
        y, kind = _read_kind(frame, y, kind, _COVARIANCES)
        if isinstance(cluster, list | tuple) and len(cluster) == 2 and all(map(np.ndim, cluster)):
            whole = read_frame(frame)
            cluster = {k: read_argument(whole, "cluster", way, True).array for k, way in enumerate(cluster)}
            cluster = pandas().DataFrame(cluster, whole.index)
        fitted_cluster = self._sources.get("cluster") or (cluster if "cluster" in self._sources else None)
        if fitted_cluster is None and "cluster" in self._sources and kind != "observed":
            raise ValueError("The fit took cluster as an array. Pass cluster= for these rows.")
        cluster = fitted_cluster if cluster is None and kind != "observed" else cluster
        rows, inputs = self._read_fitted(frame, arguments, y, fitted_cluster)
        labels = None if cluster is None else read_argument(rows.whole, "cluster", cluster, True)[rows.used]
        for row in np.argwhere(np.asarray(labels.isna()))[:1, 0] if labels is not None else ():
            raise ValueError(
                f"{describe('cluster', cluster)} has a missing value (NaN) in {rows.row(row)}, which the fit "
                "used. Give the row a label, or refit without it."
            )
        return _call(getattr(self._fit, method), rows, inputs, kind=kind, cluster=labels, **options)

    def table(self, adjust: str | None = "bh") -> Any:
        """Return a data frame of the estimates and their tests, with a row for each coefficient.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> fit.table()["pvalue"].round(3).tolist()
        [0.166, 0.057]

        Args:
            adjust: the correction for multiple testing, as in `GLMFit.table`.
        """
        return self._for_printing().table(adjust)

    def summary(self) -> Text:
        """Return the formula, the coefficient table and the measures of fit as text.

        >>> fit = ef.glm.from_formula("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, ef.families.Poisson())
        >>> str(fit.summary()).splitlines()[0]
        'Formula: y ~ x'
        """
        return Text(*self._heading(), self._for_printing().summary())

    def _heading(self) -> list[str]:
        lines = [f"Formula: {self.formula}"]
        if self.levels and len(self.levels) > 2 and not self._response.coef_shape:
            lines.append(f"Levels of the response, numbered from 0: {' < '.join(map(str, self.levels))}")
        elif self.levels:
            modelled = f"; the mean is the chance of {self.levels[1]}" * (not self._response.coef_shape)
            lines.append(f"Reference level of the response: {self.levels[0]}{modelled}")
        lines += [f"{k.capitalize()}: {v}" for k, v in self._sources.items() if v is not None]
        return lines + self._dropped_note("row")

    def _dropped_note(self, noun: str) -> list[str]:
        """Return the summary's line about the rows that had missing values, if there were any."""
        count = self.dropped
        return [f"{count:,} {noun}{'s' * (count > 1)} dropped for missing values"] if count else []

    def _text(self) -> Text:
        return self.summary()

    @property
    def _response(self) -> Response:
        return self._fit._model.response(self.family)

    @property
    def _whole(self) -> Self:
        """The fit with every coefficient, where a subclass shows only some."""
        return self

    @property
    def _for_tests(self) -> GLMFit:
        """The array fit whose coefficients are shown and tested."""
        return self._fit

    def _for_printing(self) -> GLMFit:
        levels = tuple(map(str, self._entries())) if self._response.coef_shape else None
        return dataclasses.replace(self._for_tests, _levels=levels)

    def _entries(self, free: bool = False) -> Any:
        """Label the entries of a vector statistic: all, or the `free` ones, which have coefficients."""
        size, levels = self._response.base.layout.sizes[0], self._outcome.levels
        # A user's family may leave the reference class out of its statistic.
        labels = pandas().Index(self._outcome.encoding.names) if levels is None else levels[-size:]
        labels = labels if len(labels) == size else pandas().RangeIndex(size)
        return labels[self._response.entries] if free else labels

    def _terms(self) -> Any:
        pd, columns = pandas(), list(self.columns)
        several = self._fit.coef.ndim > 1
        return pd.MultiIndex.from_product([columns, self._entries(True)]) if several else pd.Index(columns)

    def _map_parts(self, function: Callable[[Any, Any], Any], values: Any) -> Any:
        """Call `function` on each formula's part of values that are like `coef`, and on its right side."""
        model = self._fit._model
        return model.as_given(list(map(function, model.as_parts(values), tables.sides_of(self._design))))

    def _like_coef(self, values: Any, name: str) -> Any:
        def labelled(part: Any, side: Any) -> Any:
            pd, part, columns = pandas(), np.array(part), list(side.spec.column_names)
            if part.ndim == 1:
                return pd.Series(part, columns, name=name)
            return pd.DataFrame(part, columns, None if self._fit._model.natural else self._entries(True))

        return self._map_parts(labelled, values)

    def _square(self, matrix: Any) -> Any:
        return pandas().DataFrame(np.array(matrix), self._terms(), self._terms())

    def _by_row(self, rows: Rows, values: np.ndarray, name: str, free: bool = False) -> Any:
        pd, values = pandas(), rows.spread(values)
        if values.ndim == 1:
            return pd.Series(values, rows.whole.index, name=name)
        if values.ndim > 2:
            return values
        labels = self._entries(free)
        return pd.DataFrame(values, rows.whole.index, labels if len(labels) == values.shape[1] else None)

    def _read_new(self, frame: Any, kind: str, arguments: dict[str, Any]) -> tuple[Rows, dict[str, Any]]:
        """Like `_read`, for the rows of a prediction or an interval of this kind."""
        weighted = kind in ("natural", "observation") and self._response.dispersed
        needs = ["trials"] * (kind in ("mean", "observation")) + ["weights"] * weighted
        return self._read(frame, arguments, needs)

    def _read_fitted(
        self, frame: Any, arguments: dict[str, Any], y: Any = None, cluster: Any = None
    ) -> tuple[Rows, dict[str, Any]]:
        """Like `_read`, but raise unless the frame has as many usable rows as the fit had.

        A row with no label in `cluster` counts as incomplete.
        """
        cluster = self._sources.get("cluster") or cluster
        rows, inputs = self._read(frame, arguments, ["y", "trials", *WEIGHTS], y, cluster)
        if rows.count != self._sample.count:
            raise ValueError(
                f"The fit used {self._sample.count:,} rows, but this frame has {rows.count:,} that can be "
                "used. Pass the frame that was fitted."
            )
        return rows, inputs

    def _read(
        self,
        frame: Any,
        arguments: dict[str, Any],
        needs: Collection[str],
        y: Any = None,
        cluster: Any = None,
    ) -> tuple[Rows, dict[str, Any]]:
        """Return the usable rows and their arrays: X, the offset and what `needs` names."""
        if unknown := set(arguments) - set(_ARGUMENTS):
            raise TypeError(f"{min(unknown)!r} is no argument. Those for rows are {', '.join(_ARGUMENTS)}.")
        frame, given = read_frame(frame), {"y": y, "cluster": cluster}
        for name in (name for name in _ARGUMENTS if name in ("offset", "exposure", *needs)):
            given[name] = self._sources.get(name) if arguments.get(name) is None else arguments[name]
            if given[name] is None and name in self._sources:
                raise ValueError(
                    f"The fit took {name} as an array, and it changes this result. Pass {name}= for these "
                    f"rows, or {name}={int(name != 'offset')} for none."
                )
        if given["exposure"] is not None and "exposure" not in self._sources:
            check_link(self._response, self.link)
        left, totals = self._outcome.encoding.columns, self._outcome.totals and "trials" in needs
        if "y" not in needs and totals and given["trials"] is None and not set(left) <= set(frame.columns):
            raise ValueError(
                f"The mean is a count, out of the total of the columns {', '.join(map(repr, left))}. "
                "Add them to the frame, or pass trials=1 for the probability."
            )
        reads_left = "y" in needs or (totals and given["trials"] is None)
        columns = self._design.columns + (left if reads_left and y is None else ())
        rows = Rows.select(frame, columns, given, self.missing)
        inputs = {"X": self._design.apply(rows)} | (self._outcome.read(rows) if reads_left else {})
        return rows, {k: v for k, v in (inputs | as_offset(rows)).items() if k != "y" or k in needs}


def is_profile(method: str, data: Any) -> bool:
    """Return whether `conf_int` is asked for profile intervals, and raise if it then has no data."""
    if method == "profile" and data is None:
        raise ValueError("A fit stores no rows, so method='profile' needs data=, the frame that was fitted.")
    return method == "profile"


def _call(method: Callable[..., Any], rows: Rows, inputs: dict[str, Any], /, **options: Any) -> Any:
    """Call a method of the array fit. If there are no rows, return empty arrays of the right shapes."""
    if rows.count:
        with rows.labelling_errors():
            return to_numpy(method(**inputs, **options))
    one_row = jax.tree.map(lambda value: np.ones((1, *value.shape[1:])), inputs)
    shapes = jax.eval_shape(lambda inputs: method(**inputs, **options), one_row)
    return jax.tree.map(lambda part: np.empty((0, *part.shape[1:])), shapes)


def _read_kind(frame: Any, y: Any, kind: str | None, kinds: tuple[str, ...]) -> tuple[Any, str]:
    """Return `y` and `kind`, accepting a kind in y's position. The default kind is the first of `kinds`."""
    if isinstance(y, str) and kind is None and (y in kinds or y not in read_frame(frame).columns):
        y, kind = None, y
    kind = kinds[0] if kind is None else kind
    check_choice("kind", kind, kinds)
    return y, kind
