"""The result of fitting one GLM or many."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtr

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import Text
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.fit import Estimate
from expfam_jax._src.glm.model import Model
from expfam_jax._src.glm.prediction import predict
from expfam_jax._src.glm.printing import describe, describe_batch


@pytree
class GLMFit(Estimate):
    """A fitted GLM. In a batch every array has a leading models axis, and `fits[i]` is one fit."""

    family: Family
    coef: Array
    """The intercept, then X's columns: (p,), or (p, K − 1) for K classes with class 0 the reference."""
    se: Array
    """Standard errors, shaped like `coef`. They are NaN for an aliased column or a failed fit."""
    cov: Array
    """The covariance of `coef.ravel()`: dispersion × (information + l2)⁻¹."""
    deviance: Array
    null_deviance: Array
    """The deviance with no columns, but the same intercept, offset, weights and shared parameters."""
    loglik: Array
    """The log-likelihood with all constants and no penalty; a dispersion that was not given is at its MLE."""
    dispersion: Array
    _shared: Array
    aliased: Array
    """For each entry of `columns`, whether it depends on those before it."""
    nobs: Array
    """The number of rows with positive weight."""
    df_resid: Array
    status: Array
    steps: Array
    _penalised: Array
    _model: Model = static()
    _names: tuple[str, ...] | None = static()

    def _parameter_count(self) -> Array:
        dispersed = self.family._form.definition.hooks.dispersed is not None
        return self.nobs - self.df_resid + (dispersed and self._model.dispersion != "fixed")

    def _is_penalised(self) -> Array | bool:
        return self._penalised

    def _overdispersion(self) -> Array | float:
        return self.dispersion if self.family._form.definition.hooks.dispersed is None else 1.0

    @property
    def link(self) -> str:
        """The name of the link."""
        return self._model.link

    @property
    def columns(self) -> tuple[str, ...]:
        """A label for each row of `coef`: a data frame's column names, or x0, x1, ..."""
        first = ("Intercept",) * self._model.intercept
        return first + (self._names or tuple(f"x{i}" for i in range(self.aliased.shape[-1] - len(first))))

    @property
    def intercept(self) -> Array:
        """The intercept, or 0 if the model has none."""
        first = jnp.take(self.coef, 0, axis=self.status.ndim)
        return first if self._model.intercept else jnp.zeros_like(first)

    @property
    def slopes(self) -> Array:
        """The coefficients of X's columns."""
        return jax.lax.slice_in_dim(self.coef, int(self._model.intercept), None, axis=self.status.ndim)

    @property
    def pvalues(self) -> Array:
        """Two-sided p-values of coef / se: from Student's t if the dispersion was estimated, else normal."""
        lower = -jnp.abs(self.coef / self.se)
        if self._model.dispersion == "fixed":
            return 2 * jax.scipy.special.ndtr(lower)
        df = jnp.broadcast_to(
            jnp.expand_dims(self.df_resid, range(self.status.ndim, lower.ndim)), lower.shape
        )
        result = jax.ShapeDtypeStruct(lower.shape, lower.dtype)
        return 2 * jax.pure_callback(_student_cdf, result, df, lower, vmap_method="broadcast_all")

    def predict(
        self, X: Any, kind: str = "mean", *, offset: Any = None, trials: Any = None, weights: Any = None
    ) -> Any:
        """Predict for new rows.

        `kind` is 'mean' for the mean of T's first statistic (a count for `Binomial`, K probabilities for
        K classes), 'link' for Xw + offset, or 'natural' for the family's whole θ. Leaving out an `offset`,
        `trials` or `weights` that the fit used raises, where it changes the answer; a scalar serves all rows.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
        >>> print(fit.predict([2, 3]).round(6))
        [12. 24.]
        """
        return predict(self, X, kind, {"offset": offset, "trials": trials, "weights": weights})

    def summary(self) -> str:
        """Return the coefficient table and the measures of fit as text; for a batch, an overview."""
        return Text(describe_batch(self) if self.status.ndim else describe(self))

    def __repr__(self) -> str:
        known = all(
            isinstance(v, jax.Array | np.ndarray) and concrete(v) is not None for v in jax.tree.leaves(self)
        )
        return self.summary() if known else "GLMFit(...)"

    def __len__(self) -> int:
        if not self.status.ndim:
            raise TypeError("This is one fit, so it has no length and no items. fit_many gives a batch.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "GLMFit":
        """Select models by position, slice, list or mask."""
        count = len(self)
        if not isinstance(index, slice) and (known := concrete(index)) is not None:
            # NumPy raises for an index out of range, where JAX would return the last model.
            index = np.arange(count)[known if known.size else known.astype(int)]
        return jax.tree.map(operator.itemgetter(index), self)

    def __iter__(self) -> Iterator["GLMFit"]:
        return (self[i] for i in range(len(self)))


def _student_cdf(df: Array, t: Array) -> np.ndarray:
    # JAX's incomplete beta function loses its digits at the degrees of freedom of a large data set.
    return stdtr(np.asarray(df, float), np.asarray(t, float)).astype(t.dtype)
