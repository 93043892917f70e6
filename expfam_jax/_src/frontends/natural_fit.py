"""The result of `from_formula` with a formula for each statistic."""

import dataclasses
from typing import Any

from expfam_jax._src.base.frames import pandas
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.glm.inference import printing
from expfam_jax._src.glm.result import GLMFit


def check_formulas(formulas: Any, form: Form, **options: Any) -> None:
    """Raise unless there is a formula for each statistic, and none of these options is given."""
    if len(formulas) != (count := len(form.layout.shapes)):
        raise ValueError(
            f"formula must be one string, or a tuple of {count}: one for each statistic of "
            f"{form.definition.label}. Write '~ 1' for a parameter that all rows share."
        )
    for name in (name for name, value in options.items() if value not in (None, "natural")):
        raise TypeError(
            f"A formula for each statistic takes no {name}, since the predictors are the natural parameters. "
            "Leave it out, or pass one formula."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Sides:
    """The right side of each statistic's formula."""

    parts: tuple[Any, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.parts for name in part.columns))

    def apply(self, rows: Rows) -> tuple:
        return tuple(part.apply(rows) for part in self.parts)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NaturalFit(FormulaFit):
    """A `FormulaFit` in which each natural parameter has a formula of its own.

    As in `fit_natural`, `coef` and everything shaped like it are tuples, with an entry for each statistic in
    `T`. So are `columns`, `intercept` and the result of `sample_coef`. `cov`, `conf_int`, `table` and
    `contrast` label a coefficient as `summary` does, such as 'θ1: x'.

    >>> frame = {"y": [1.0, 3, 4, 8], "x": [0, 0, 1, 1]}
    >>> fit = ef.glm.from_formula(("y ~ x", "~ x"), frame, ef.families.Normal())
    >>> fit.coef[1].round(3).to_dict()  # The second natural parameter is −1 / (2 variance).
    {'Intercept': -0.5, 'x': 0.375}
    """

    def _for_printing(self) -> GLMFit:
        return self._for_tests

    def _terms(self) -> Any:
        return pandas().Index(printing.terms(self._fit))
