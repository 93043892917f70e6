"""The base class of batches from formulas, which labels each result with a row for each model."""

import abc
from typing import Any

import numpy as np

from expfam_jax._src.base.display import Shown, Text
from expfam_jax._src.base.frames import pandas
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.glm.result import GLMFit


def _by_model(name: str, doc: str) -> Any:
    return property(lambda self: self._labelled(getattr(self._fit, name), name=name), doc=doc)


def _by_term(name: str, doc: str) -> Any:
    return property(lambda self: self._labelled(getattr(self._fit, name), self._terms), doc=doc)


class LabelledBatch(Shown, abc.ABC):
    _batch: FormulaFit
    """The formula's encoding, which all the models share. Its GLM is the whole batch."""

    coef = _by_term("coef", "A frame with a column for each coefficient.")
    se = _by_term("se", "Standard errors, labelled like `coef`.")
    pvalues = _by_term("pvalues", "Two-sided p-values, labelled like `coef`. `table` also adjusts them.")
    status = _by_model("status", "How each fit ended, as integers that compare with `ef.Status`.")
    converged = _by_model("converged", "Whether each fit reached an optimum.")
    steps = _by_model("steps", "How many steps the solver took.")
    deviance = _by_model("deviance", "The residual deviance.")
    null_deviance = _by_model("null_deviance", "The deviance with no columns but the intercept, if any.")
    loglik = _by_model("loglik", "The log-likelihood, with all constants and no penalty.")
    aic = _by_model("aic", "−2 loglik + 2k, for k free parameters. Moderated parameters do not count.")
    bic = _by_model("bic", "−2 loglik + k log(nobs), for k free parameters.")
    dispersion = _by_model("dispersion", "The dispersion: given, estimated or moderated.")
    nobs = _by_model("nobs", "The number of rows fitted, each counted `freq_weights` times.")
    df_resid = _by_model("df_resid", "The residual degrees of freedom.")

    @property
    def link(self) -> str:
        """The name of the link."""
        return self._fit.link

    @property
    def columns(self) -> tuple[str, ...]:
        """The labels of `coef`'s columns."""
        return self._batch.columns

    @property
    def cov(self) -> np.ndarray:
        """The covariance of each row of `coef`: (models, coefficients, coefficients)."""
        return np.array(self._fit.cov)

    @abc.abstractmethod
    def summary(self) -> Text: ...

    def _text(self) -> Text:
        return self.summary()

    def __len__(self) -> int:
        return len(self._fit)

    @property
    @abc.abstractmethod
    def _index(self) -> Any:
        """The models' labels."""

    @property
    def _fit(self) -> GLMFit:
        return self._batch._fit

    @property
    def _terms(self) -> Any:
        entries = [self._batch._entries(True)] if self._batch._response.coef_shape else []
        return product(pandas().Index(self.columns), *entries)

    def _labelled(self, values: Any, columns: Any = None, name: str | None = None) -> Any:
        pd, values = pandas(), np.array(values)
        if columns is None:
            return pd.Series(values, self._index, name=name)
        return pd.DataFrame(values.reshape(len(values), len(columns)), self._index, columns)


def product(first: Any, *others: Any) -> Any:
    """Return an index of all combinations, or `first` if there are no others."""
    return pandas().MultiIndex.from_product([first.to_flat_index(), *others]) if others else first
