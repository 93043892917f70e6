"""The result of `from_formula` for a model with smooths or random effects."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from expfam_jax._src.additive.fitting import Additive
from expfam_jax._src.base.display import Table, Text
from expfam_jax._src.base.frames import pandas, read_frame
from expfam_jax._src.base.labels import listed
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.base.text import number
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.natural_fit import NaturalFit
from expfam_jax._src.frontends.tables import sides_of
from expfam_jax._src.frontends.terms import RandomEffect
from expfam_jax._src.glm.inference import printing
from expfam_jax._src.glm.result import GLMFit

_GRID, _SURFACE_GRID = 200, 40


class FittedTerm(NamedTuple):
    """A smooth or a random effect, with its estimates."""

    term: Any
    statistic: int
    coef: np.ndarray
    """The coefficients, of shape (columns, predictors)."""
    root: np.ndarray
    """A square root of their covariance, (columns, predictors, r). It is correct for one row at a time."""
    edf: float
    sd: float
    at_limit: bool

    def at(self, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the term's value in rows with these columns, and its standard error."""
        errors = [np.linalg.norm(columns @ self.root[:, k], axis=1) for k in range(self.coef.shape[1])]
        return columns @ self.coef, np.column_stack(errors)

    def along(self, points: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return a smooth's value and standard error at these values of its variables."""
        return self.at(np.hstack(self.term.spline(points)))

    def overview(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return an index of the groups or of a grid over the knots, and the values and errors there."""
        if isinstance(self.term, RandomEffect):
            return self.term.index, self.coef[:-1], np.linalg.norm(self.root[:-1], axis=2)
        margins, names = self.term.spline.margins, [variable.names[0] for variable in self.term.variables]
        count = _GRID if len(margins) == 1 else _SURFACE_GRID
        index = pandas().MultiIndex.from_product(
            [np.linspace(margin.knots[0], margin.knots[-1], count) for margin in margins], names=names
        )
        points = [index.get_level_values(k) for k in range(len(margins))]
        return index if points[1:] else points[0], *self.along([axis.to_numpy() for axis in points])


def _with_all_terms(name: str) -> Any:
    """Wrap a method of `FormulaFit` so that it uses every coefficient, and not only those in `coef`."""

    @functools.wraps(getattr(FormulaFit, name))
    def method(self: "AdditiveFit", *args: Any, **kwargs: Any) -> Any:
        return getattr(super(AdditiveFit, self._whole), name)(*args, **kwargs)

    return method


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AdditiveFit(FormulaFit):
    """A `FormulaFit` with smooths or random effects.

    Their penalties maximise the evidence, which is Laplace's approximation to the marginal likelihood.
    `dispersion` and `log_evidence` are the values at that maximum.

    `coef`, `se`, `cov` and the tests cover only the ordinary terms; use `effects` for the smooths and random
    effects. `edf` and the methods that take rows, such as `predict`, cover the whole model.

    >>> frame = {"y": [1.0, 2, 3, 5, 6, 7, 9, 10, 11], "g": list("aaabbbccc")}
    >>> fit = ef.glm.from_formula("y ~ re(g)", frame, ef.families.Normal())
    >>> round(fit.sd["re(g)"], 2)
    3.96
    """

    _additive: Additive = dataclasses.field(kw_only=True)

    predict = _with_all_terms("predict")
    interval = _with_all_terms("interval")
    log_prob = _with_all_terms("log_prob")
    residuals = _with_all_terms("residuals")
    influence = _with_all_terms("influence")

    @property
    def sd(self) -> Any:
        """A dict of each random effect's standard deviation, on the scale of the predictor."""
        return self._by_statistic("sd", RandomEffect)

    @property
    def term_edf(self) -> Any:
        """A dict of each smooth's and random effect's effective degrees of freedom."""
        return self._by_statistic("edf", object)

    @in_float64
    def effects(self, term: str, frame: Any = None, *, se: bool = False, statistic: int | None = None) -> Any:
        """Return the contribution of one smooth or random effect to the linear predictor.

        >>> frame = {"y": [1.0, 2, 3, 5, 6, 7, 9, 10, 11], "g": list("aaabbbccc")}
        >>> fit = ef.glm.from_formula("y ~ re(g)", frame, ef.families.Normal())
        >>> fit.effects("re(g)").round(2).abs().to_dict()
        {'a': 3.92, 'b': 0.0, 'c': 3.92}

        Args:
            term: the term's name in `summary`, such as 're(clinic)' or 's(age)'.
            frame: the rows at which to evaluate it. By default a random effect is given for each group, and a
                smooth on a grid over the range that was fitted.
            se: whether to return a frame with the columns 'effect' and 'se', in place of a Series.
            statistic: which formula's term is meant, if the fit has a tuple of formulas and several of them
                have this term.

        Returns:
            A Series. For K classes, a frame with a column for each class but the reference.
        """
        pd, (fitted, *others) = pandas(), self._named(term, statistic)
        if others:
            raise ValueError(
                f"Several formulas have {term!r}. Choose one, as by statistic={fitted.statistic}."
            )
        if frame is None:
            index, values, errors = fitted.overview()
        else:
            rows = Rows.select(read_frame(frame), fitted.term.columns, {}, self.missing)
            free, penalised = fitted.term.apply(rows)
            estimates = fitted.at(np.hstack([free, penalised]) if fitted.term.free else penalised)
            index, (values, errors) = rows.whole.index, map(rows.spread, estimates)

        def labelled(part: np.ndarray) -> Any:
            if not self._fit._model.shapes(self._response)[fitted.statistic]:
                return pd.Series(part[:, 0], index, name=fitted.term.name)
            return pd.DataFrame(part, index, None if fitted.statistic else self._entries(True))

        return (
            pd.concat({"effect": labelled(values), "se": labelled(errors)}, axis=1)
            if se
            else labelled(values)
        )

    def _sandwich(self, *args: Any, **options: Any) -> NoReturn:
        """Raise, since a sandwich would leave out the variance that the penalties' prior adds."""
        raise ValueError(
            "A fit with smooths or random effects has no sandwich covariance. For rows that are correlated "
            "within groups, add re(group) to the formula."
        )

    def summary(self) -> Text:
        """Return the formula, the ordinary coefficients, each term's edf or sd, and the measures of fit.

        >>> frame = {"y": [1.0, 2, 3, 5, 6, 7, 9, 10, 11], "g": list("aaabbbccc")}
        >>> fit = ef.glm.from_formula("y ~ re(g)", frame, ef.families.Normal())
        >>> str(fit.summary()).splitlines()[0]
        'Formula: y ~ re(g)'
        """
        return Text(*self._heading(), *printing.on_host(self._describe, self._for_printing()))

    def _describe(self, fit: GLMFit) -> list[Any]:
        def row(fitted: FittedTerm) -> list[str]:
            label = f"θ{fitted.statistic}: " * fit._model.natural + fitted.term.name
            random = isinstance(fitted.term, RandomEffect)
            size = len(fitted.coef) - random
            return [
                label,
                f"{size:,}",
                f"{fitted.edf:.2f}",
                number(fitted.sd, 5) if random else "",
                "at its limit" * fitted.at_limit,
            ]

        outcome, scale = f"{self.status.name} after {self.steps} steps", self._additive.scale
        lines = [
            f"Additive model {printing._title(fit)}, on {self.nobs:,.10g} rows: {outcome}",
            "",
            *printing._coefficient_table(fit),
            "",
            Table(["", "Columns", "edf", "Std. Dev.", ""], list(map(row, self._fitted_terms))),
            "",
        ]
        if fit._shared.size:
            lines.append(f"Shared natural parameters: {number(fit._shared)}")
        for name, se in self.hyper_se.items():
            note = "at its limit" if self.converged and np.isnan(se).all() else f"std. error {number(se, 4)}"
            lines.append(f"Estimated {name}: {number(self.family.hyper[name])} ({note})")
        if not fit._model.natural:
            pearson = f" (standard errors use Pearson's, {number(scale)})" * bool(
                abs(scale / self.dispersion - 1) > 1e-3
            )
            lines.append(f"Dispersion: {number(self.dispersion)}{pearson}")
            lines.append(f"Deviance: {number(self.deviance)} on {self.df_resid:,.2f} degrees of freedom")
        return [
            *lines,
            f"Total edf: {self.edf:.2f}, log evidence: {number(self.log_evidence)}, AIC: {number(self.aic)}",
        ]

    @functools.cached_property
    def _whole(self) -> Self:
        return dataclasses.replace(self, _fit=self._additive.fit)

    @functools.cached_property
    def _for_tests(self) -> GLMFit:
        """The fit to base tests on, which is not marked as having maximum-likelihood hyperparameters.

        The evidence integrates out the coefficients, so the estimated dispersion and shapes do not have the
        bias that the tests would otherwise correct for.
        """
        model = self._fit._model
        model = dataclasses.replace(model, estimate=(), dispersion=model.dispersion.replace("mle", "pearson"))
        return dataclasses.replace(self._fit, dispersion=self._additive.scale, _model=model)

    @functools.cached_property
    def _fitted_terms(self) -> list[FittedTerm]:
        fit, scale, *columns = self._additive
        terms, start, numbers = [], 0, zip(*columns, strict=True)
        sides = sides_of(self._design)
        coefs, flags = fit._model.as_parts(fit.coef), fit._model.as_parts(fit.aliased)
        for k, (side, coef, aliased) in enumerate(zip(sides, coefs, flags, strict=True)):
            coef = np.asarray(coef).reshape(len(coef), -1)
            root = np.asarray(fit._root)[start : start + coef.size].reshape(*coef.shape, -1)
            start += coef.size
            for term, place in zip(side.terms, side.places(), strict=True):
                edf, sd, at_limit = next(numbers)
                # Each unpenalised column that is not aliased adds one degree of freedom per predictor.
                edf = edf + coef.shape[1] * np.sum(~np.asarray(aliased)[place[: term.free]])
                estimates = coef[place], np.sqrt(scale) * root[place]
                terms.append(FittedTerm(term, k, *estimates, float(edf), float(sd), bool(at_limit)))
        return terms

    def _by_statistic(self, name: str, kind: Any) -> Any:
        parts: list[dict[str, float]] = [{} for _ in sides_of(self._design)]
        for fitted in self._fitted_terms:
            if isinstance(fitted.term, kind):
                parts[fitted.statistic][fitted.term.name] = getattr(fitted, name)
        return self._fit._model.as_given(parts)

    def _named(self, name: str, statistic: int | None) -> list[FittedTerm]:
        """Return the terms of this name. Spaces and options, as in 's(x, k=5)', make no difference."""
        wanted = re.sub(r",(k|bs|cyclic)=(\(.*?\)|[^,)]*)", "", str(name).replace(" ", ""))
        terms = [fitted for fitted in self._fitted_terms if statistic in (None, fitted.statistic)]
        matches = [fitted for fitted in terms if fitted.term.name == name]
        if not (
            matches := matches or [fitted for fitted in terms if fitted.term.name.replace(" ", "") == wanted]
        ):
            names = listed([fitted.term.name for fitted in terms])
            raise ValueError(f"The fit has no term {name!r}. Pass one of {names}.")
        return matches


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NaturalAdditiveFit(AdditiveFit, NaturalFit):
    """An `AdditiveFit` with a formula for each statistic. `sd` and `term_edf` are tuples, as `coef` is."""
