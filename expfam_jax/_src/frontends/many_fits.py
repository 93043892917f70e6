"""The result of `many_from_formula`: a batch of GLMs, labelled by model and by coefficient."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Self

import jax
import numpy as np

from expfam_jax._src.base.arrays import to_numpy
from expfam_jax._src.base.display import Text
from expfam_jax._src.base.frames import pandas, read_argument, read_frame
from expfam_jax._src.base.labels import check_labels, labels_of
from expfam_jax._src.base.precision import in_float64, run_on_host
from expfam_jax._src.base.text import check_choice, number
from expfam_jax._src.family.family import Family
from expfam_jax._src.frontends.formula_fit import ENDS, FormulaFit
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.many_inputs import join_by_model, split_by_model
from expfam_jax._src.frontends.many_labels import LabelledBatch, product
from expfam_jax._src.frontends.sample import totals_of
from expfam_jax._src.frontends.tables import terms_of
from expfam_jax._src.frontends.terms import dense
from expfam_jax._src.glm.inference.anova import anova
from expfam_jax._src.glm.inference.contrast import Contrast
from expfam_jax._src.glm.inputs import read
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.moderated import fit_at
from expfam_jax._src.glm.named import positions
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.solve.status import Status


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaFits(LabelledBatch):
    """A batch of GLMs fitted by `many_from_formula`.

    Each result is a Series or a data frame with a row for each model. `fits["name"]` or `fits[i]` is one
    `FormulaFit`, whose response is called `y`. A list, a slice or a mask selects a smaller batch. The methods
    work like those of `FormulaFit`, for all the models at once.

    Unlike other fits, a batch keeps its responses and its design. A likelihood-ratio test needs them, to
    refit the smaller model at the larger model's moderated dispersions or shapes.

    >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
    >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
    >>> len(fits), np.exp(fits[0].coef).round(6).to_dict()
    (2, {'Intercept': 2.0, 'x': 3.0})
    """

    _batch: FormulaFit
    _data: dict[str, np.ndarray]
    """The arrays that were fitted, by the names of `Data`."""
    _samples: Any
    """The labels of the samples that were used."""
    _moderation: dict[str, tuple[np.ndarray, np.ndarray]] | None = None
    """Maps the moderated parameter's name to each model's mean response and the trend at that mean."""

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return "~" + self._batch.formula.partition("~")[2]

    @property
    def family(self) -> Family:
        """The family, with each model's hyperparameters."""
        return self._fit.family

    @property
    def names(self) -> Any:
        """Each model's name as text, or its position if `counts` had no names."""
        return np.array(getattr(self._fit, "names", range(len(self))))

    @property
    def moderation(self) -> Any:
        """A data frame that describes the moderation of each model, or None if nothing was moderated.

        Its columns are the model's `mean`, the `trend` at that mean, the moderated estimate under its own
        name, such as `shape` or `dispersion`, and the `df` of the model's tests.
        """
        if self._moderation is None:
            return None
        ((name, (mean, trend)),) = self._moderation.items()
        invalid = self._fit.status == Status.INVALID_DATA
        columns: dict[str, Any] = {
            "mean": mean,
            "trend": trend,
            name: self._moderated_values(name),
            "df": self._fit._moderated_df,
        }
        return self._labelled(np.where(invalid, np.nan, [*columns.values()]).T, list(columns))

    @in_float64
    def conf_int(self, level: float = 0.95, method: str = "wald", data: Any = None) -> Any:
        """Return confidence intervals for the coefficients, with a row for each model.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.conf_int()["x", "lower"].round(2).tolist()
        [-0.03, -1.89]

        Args:
            level: the coverage, between 0 and 1.
            method: 'wald', or 'profile' for the profile likelihood.
            data: the frame of samples. It is optional, since the batch keeps its data.

        Returns:
            A data frame with the columns (coefficient, 'lower') and (coefficient, 'upper').
        """
        rows = self._fitted(data)
        pair = rows.pop("X"), rows.pop("y")
        options = rows | {"data": pair} if method == "profile" else {}
        return self._labelled(self._fit.conf_int(level, method, **options), product(self._terms, ENDS))

    @in_float64
    def anova(self, frame: Any = None, *, test: str | None = None, adjust: str | None = "bh") -> Any:
        """Test each term by leaving it out, with the moderated dispersions or shapes held fixed.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.anova()["statistic"].round(2).tolist()
        [4.19, 1.36]

        Args:
            frame: the frame of samples. It is optional, since the batch keeps its data.
            test: 'lr' or 'wald', as in `GLMFit.anova`.
            adjust: the correction for multiple testing, as in `GLMFit.table`.

        Returns:
            A data frame with a row for each model and term.
        """
        return anova(self._fit, Data(**self._fitted(frame)), terms_of(self._batch._design), test, adjust)

    def margins(self, frame: Any, variables: Any = None, **options: Any) -> Any:
        """Return average marginal effects, as a data frame with a row for each model and effect.

        >>> samples, counts = {"x": ["a", "a", "b", "b"]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.margins(samples)["estimate"].round(6).tolist()
        [4.0, -2.0]

        The arguments are as in `FormulaFit.margins`.
        """
        return self._batch.margins(frame, variables, **options)

    def contrast(self, weights: Any, value: Any = 0.0) -> Contrast:
        """Test a combination of the coefficients, or several of them jointly, in each model.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> np.exp(fits.contrast({"x": 1}).estimate).round(6).tolist()
        [3.0, 0.5]

        The arguments are as in `FormulaFit.contrast`. The result's arrays have a first axis for the models.
        """
        return self._batch.contrast(weights, value)

    @in_float64
    def predict(self, frame: Any, kind: str = "mean", **arguments: Any) -> Any:
        """Predict for each row of a frame, by every model.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.predict({"x": [0, 1]}).round(6).to_numpy().tolist()
        [[2.0, 6.0], [4.0, 2.0]]

        Args:
            frame: the new samples.
            kind: 'mean', or 'link' for the linear predictor.
            **arguments: `exposure`, `offset` and `trials`, in any form that `many_from_formula` takes.

        Returns:
            A data frame with a row for each model and a column for each row of `frame`.
        """
        check_choice("kind", kind, ("mean", "link"))
        rows, inputs = self._read(frame, kind, arguments)
        return self._by_sample(rows, self._fit.predict(**inputs, kind=kind), kind)

    @in_float64
    def interval(self, frame: Any, level: float = 0.95, kind: str = "mean", **arguments: Any) -> Any:
        """Return an interval for each model and each row of a frame. See `FormulaFit.interval`.

        The result has a row for each model, and the columns (row, 'lower') and (row, 'upper').

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.interval({"x": [1]}).round(2).to_numpy().tolist()
        [[3.41, 10.57], [0.75, 5.33]]
        """
        rows, inputs = self._read(frame, kind, arguments)
        return self._by_sample(rows, self._fit.interval(**inputs, level=level, kind=kind), kind, ENDS)

    @in_float64
    def residuals(self, frame: Any = None, kind: str = "deviance", **options: Any) -> Any:
        """Return the residuals of the fitted samples, labelled like `counts`. See `GLMFit.residuals`.

        The frame of samples is optional, so `fits.residuals("pearson")` also works.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.residuals("response").loc[0].round(6).tolist()
        [-1.0, 1.0, -1.0, 1.0]
        """
        frame, kind = (None, frame) if isinstance(frame, str) else (frame, kind)
        data = {name: value for name, value in self._fitted(frame).items() if name != "freq_weights"}
        residuals = self._fit.residuals(**data, kind=kind, **options)
        entries = [self._batch._entries(kind == "working")] * (residuals.ndim > 2)
        return self._labelled(residuals, product(self._samples, *entries))

    @in_float64
    def robust(self, frame: Any = None, kind: str = "HC0", cluster: Any = None, **options: Any) -> Self:
        """Return a copy of the batch whose tests use sandwich covariances. See `FormulaFit.robust`.

        The frame of samples is needed only if `cluster` names its columns.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.robust().se["x"].round(3).tolist()
        [0.373, 0.354]
        """
        frame, kind = (None, frame) if isinstance(frame, str) else (frame, kind)
        cluster = None if cluster is None else self._clusters(frame, cluster)
        fits = self._fit.robust(**self._fitted(frame), kind=kind, cluster=cluster, **options)
        return dataclasses.replace(self, _batch=dataclasses.replace(self._batch, _fit=fits))

    def table(self, adjust: str | None = "bh") -> Any:
        """Return a data frame of the estimates and their tests, with a row for each model and coefficient.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> fits.table().query("term == 'x'")["pvalue"].round(3).tolist()
        [0.057, 0.258]

        Args:
            adjust: the correction for testing a coefficient in all the models, as in `GLMFit.table`.
        """
        return self._batch.table(adjust)

    def summary(self) -> Text:
        """Return the formula, the count of each status and the range of each estimate as text.

        >>> samples, counts = {"x": [0, 0, 1, 1]}, [[1, 3, 5, 7], [4, 4, 1, 3]]
        >>> fits = ef.glm.many_from_formula("~ x", samples, counts, ef.families.Poisson())
        >>> str(fits.summary()).splitlines()[0]
        'Formula: ~ x, on 4 samples'
        """
        lines = [
            f"Formula: {self.formula}, on {len(self._samples):,} samples",
            *self._batch._dropped_note("sample"),
        ]
        notes: list[str] = []
        if self._moderation and np.any(self._fit.converged):
            (name,), median = self._moderation, self.moderation[self._fit.converged].median()
            estimate, df = number(median[name], 3), number(median["df"], 3)
            notes = ["", f"Moderated {name}: median {estimate}, with tests on a median of {df} df"]
        return Text(*lines, self._batch._for_printing().summary(), *notes)

    def __contains__(self, name: Any) -> bool:
        return name in self.names.tolist()

    def __iter__(self) -> Iterator[FormulaFit]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Select models by name, position, slice, list or mask."""
        if np.asarray(index).dtype == bool:
            check_labels("model", {"the batch": pandas().Index(self.names), "the mask": labels_of(index)})
        places = np.arange(len(self))[positions(self._fit, index)]
        batch = dataclasses.replace(self._batch, _fit=self._fit[places])
        data = {
            name: value[places] if self._is_per_model(name) else value for name, value in self._data.items()
        }
        if np.ndim(places):
            moderation = jax.tree.map(lambda values: values[places], self._moderation)
            return FormulaFits(batch, data, self._samples, moderation)
        with np.errstate(invalid="ignore"):
            totals = totals_of(data, classes=False)
        return dataclasses.replace(batch, _sample=dataclasses.replace(batch._sample, totals=totals))

    @property
    def _index(self) -> Any:
        return self.names

    def _fitted(self, frame: Any) -> dict[str, Any]:
        """Return the arrays that were fitted, having checked that any `frame` is the one that gave them."""
        if frame is not None:
            design = self._batch._design
            X = design.apply(Rows.select(read_frame(frame), design.columns, {}, "drop"))
            # Samples of weight 0 were left out of the fit.
            extra = X.shape[0] - len(self._samples)
            if extra < 0 or (not extra and not np.allclose(dense(X), self._data["X"], 1e-8, 0)):
                raise ValueError(
                    "The frame is not the one that was fitted. Leave it out: the batch has that."
                )
        return dict(self._data)

    def _clusters(self, frame: Any, cluster: Any) -> Any:
        """Return the cluster labels of the samples that were used."""
        used = self._samples
        frame = pandas().DataFrame(index=used) if frame is None else read_frame(frame)
        if len(frame) == len(used):
            check_labels("sample", {"the batch": used, "frame": frame.index})
            return read_argument(frame.set_axis(used), "cluster", cluster, True)
        if not (frame.index.is_unique and used.isin(frame.index).all()):
            raise ValueError(
                "The fit left some samples out, and the frame's index does not tell which. Index it by the "
                "columns of counts, or leave it out and pass a label for each sample that was fitted."
            )
        return read_argument(frame, "cluster", cluster, True).set_axis(frame.index).loc[used]

    def _is_per_model(self, name: str) -> bool:
        """Return whether one of the fitted arrays has a models axis."""
        rank = 1 + len(self._batch._response.coef_shape) * (name == "offset")
        return name != "X" and self._data[name].ndim > rank

    def _moderated_values(self, name: str) -> Any:
        return self._fit.dispersion if name == "dispersion" else self.family.hyper[name]

    def _refitted(self, other: "FormulaFits") -> GLMFit:
        """Return the fits of this design at the hyperparameters of the `other` batch, which is moderated."""
        (name,), model, larger = other._moderation or {}, self._fit._model, other._fit
        family = larger.family._replace({k: v[0] for k, v in larger.family.hyper.items() if k == "trials"})
        dispersion = "pearson" if larger._is_quasi else np.nan_to_num(larger.dispersion, nan=1)
        options: dict[str, Any] = {
            "link": model.link,
            "intercept": model.intercepts[0],
            "dispersion": dispersion,
        }

        def refit() -> GLMFit:
            inputs = read(family, Data(**self._data), many=True, **options)
            return fit_at(
                inputs, name, np.nan_to_num(other._moderated_values(name), nan=1), larger._moderated_df
            )

        return dataclasses.replace(run_on_host(refit), _penalised=self._fit._penalised)

    def _read(self, frame: Any, kind: str, arguments: dict[str, Any]) -> tuple[Rows, dict[str, Any]]:
        """Return the usable rows of a new frame, and the arrays from which to predict `kind`."""
        frame = read_frame(frame)
        shared, per_model = split_by_model(arguments, frame, len(self), pandas().Index(self.names))
        neutral = {name: int(name != "offset") for name in per_model}
        rows, inputs = self._batch._read_new(frame, kind, shared | neutral)
        return rows, join_by_model(inputs, per_model, rows)

    def _by_sample(self, rows: Rows, values: Any, kind: str, *last: Collection[str]) -> Any:
        values = np.moveaxis(rows.spread(np.moveaxis(to_numpy(values), 0, 1)), 1, 0)
        entries = [self._batch._entries(kind == "link")] * (values.ndim > 2 + len(last))
        return self._labelled(values, product(rows.whole.index, *entries, *last))
