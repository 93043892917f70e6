"""The result of fitting one GLM or many."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete, full_precision, select
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_lanes
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts, Text
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.meshes import on_any_mesh
from expfam_jax._src.base.precision import eager, keeps_float64
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.fit import Estimate
from expfam_jax._src.core.hyperparameters import count
from expfam_jax._src.glm import diagnostics, prediction, printing, sandwich, wald
from expfam_jax._src.glm.diagnostics import Influence
from expfam_jax._src.glm.model import Data, Model
from expfam_jax._src.solve.implicit import mark_failure, shield


@pytree
class GLMFit(Estimate):
    """A fitted GLM. In a batch every array has a leading models axis, and `fits[i]` is one fit.

    It stores no data, so the methods that concern rows take them again. Leaving out an `offset`, `trials` or
    weights that the fit used raises, where it changes the answer; a scalar serves all rows.
    """

    family: Family
    """The family, with any hyperparameters that were estimated."""
    coef: Any
    """The intercept, then X's columns: (p,), or (p, K − 1) for K classes with class 0 the reference."""
    se: Any
    """Standard errors, shaped like `coef`. They are NaN for an aliased column, a failed fit or an l1 fit."""
    hyper_se: dict[str, Array]
    """Standard errors of the estimated hyperparameters; NaN for one at its limit."""
    deviance: Array
    null_deviance: Array
    """The deviance with no columns, but the same intercept, offset, weights and shared parameters."""
    loglik: Array
    """The log-likelihood with all constants and no penalty; a dispersion that was not given is at its MLE."""
    log_evidence: Array
    """Laplace's approximation, under a normal prior of precision l2 / dispersion, flat where l2 is 0."""
    dispersion: Array
    aliased: Any
    """For each entry of `columns`, whether it depends on those before it."""
    nobs: Array
    """The number of rows with positive weight, each counted `freq_weights` times."""
    df_resid: Array
    """The number of observed means, K − 1 in a row of K classes, less the rank."""
    edf: Array
    """The effective number of coefficients: the trace of the hat matrix, which `l2` takes below the rank."""
    status: Array
    steps: Array
    _shared: Array
    _root: Array | None
    """R, with RRᵀ the inverse information of `_point`."""
    _rank: Array
    _penalised: Array
    _selected: Array
    """Whether an l1 penalty chose the columns, after which the information describes no uncertainty."""
    _model: Model = static()
    _names: tuple[tuple[str, ...] | None, ...] | None = static()
    _levels: tuple[str, ...] | None = static(default=None)

    def _unnamed(self) -> "GLMFit":
        """Return the fit without its labels, of which a new set would compile anew."""
        return dataclasses.replace(self, _names=None)

    def _parameter_count(self) -> Array:
        dispersed = self._model.response(self.family).dispersed and self._model.dispersion != "fixed"
        return self.edf + dispersed + count(self.family._form, self._model.estimate)

    @property
    def _spare(self) -> Array:
        """The degrees of freedom that `edf` leaves."""
        return self.df_resid + (self._rank - self.edf)

    def _is_penalised(self) -> Array | bool:
        return self._penalised

    def _overdispersion(self) -> Array | float:
        return 1.0 if self._model.response(self.family).dispersed else self.dispersion

    def _ravel(self, tree: Any) -> Array:
        return xp.concatenate(
            [xp.reshape(a, (*self.status.shape, -1)) for a in jax.tree.leaves(tree)], axis=-1
        )

    @property
    def _point(self) -> Array:
        """The coefficients, then the shared parameters."""
        return xp.concatenate([self._ravel(self.coef), self._shared], axis=-1)

    @property
    def _is_aliased(self) -> Array:
        """For each coefficient, whether its column is aliased."""

        def spread(aliased: Array, coef: Array) -> Array:
            return xp.broadcast_to(xp.expand_dims(aliased, range(aliased.ndim, coef.ndim)), coef.shape)

        return self._ravel(jax.tree.map(spread, self.aliased, self.coef))

    def _over_coefficients(self, cov: Array) -> Array:
        """Cut a covariance of `_point` down to the coefficients, with NaN where it has no meaning."""
        known = ~self._is_aliased & (self.converged & ~self._selected)[..., None]
        cov = cov[..., : known.shape[-1], : known.shape[-1]]
        return xp.where(known[..., :, None] & known[..., None, :], cov / 2 + cov.mT / 2, xp.nan)

    def _checked_root(self) -> Array:
        if self._root is None:
            raise ValueError(
                f"This fit has {self._point.shape[-1]:,} coefficients, so their information matrix was not "
                "formed. Refit with solver='irls', which forms it for up to 8,192, or use fewer columns."
            )
        return self._root

    @property
    def link(self) -> str:
        """The name of the link."""
        return getattr(self._model.link, "name", str(self._model.link))

    @property
    def columns(self) -> Any:
        """A label for each row of `coef`: a data frame's column names, or x0, x1, ..."""
        model = self._model
        parts = zip(
            model.intercepts,
            self._names or [None] * len(model.intercepts),
            model.as_parts(self.aliased),
            strict=True,
        )
        return model.as_given(
            [
                ("Intercept",) * one + (names or tuple(f"x{i}" for i in range(a.shape[-1] - one)))
                for one, names, a in parts
            ]
        )

    def _of_columns(self, select: Callable[[int], slice]) -> list[Array]:
        """Return some rows of each design's coefficients, given its number of intercepts."""
        models, parts = (slice(None),) * self.status.ndim, self._model.as_parts(self.coef)
        return [
            coef[*models, select(int(one))] for coef, one in zip(parts, self._model.intercepts, strict=True)
        ]

    @property
    @eager("self")
    def intercept(self) -> Any:
        """The intercept, or 0 if the model has none."""
        return self._model.as_given([xp.sum(own, self.status.ndim) for own in self._of_columns(slice)])

    @property
    @eager("self")
    def slopes(self) -> Any:
        """The coefficients of X's columns."""
        return self._model.as_given(self._of_columns(lambda intercepts: slice(intercepts, None)))

    @property
    @eager("self")
    def cov(self) -> Array:
        """The covariance of `coef.ravel()`: dispersion × (expected information + l2)⁻¹."""
        self._checked_root()
        return _covariance(self._unnamed())

    @property
    @eager("self")
    def pvalues(self) -> Any:
        """Two-sided p-values of coef / se: from Student's t if the dispersion was estimated, else normal."""
        return jax.tree.map(functools.partial(wald.pvalue, self), self.coef, self.se)

    @eager("self")
    def conf_int(self, level: float = 0.95) -> Any:
        """Return Wald intervals, by the same z or t as `pvalues`: `coef`'s shape, then the two ends.

        >>> print(ef.glm.fit(ef.families.Poisson(), [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]).conf_int()[1].round(4))
        [0.3821 1.1647]
        """
        reach = wald.critical_value(self, wald.read_level(level))

        def ends(coef: Array, se: Array) -> Array:
            half = se * xp.expand_dims(reach, range(reach.ndim, se.ndim))
            return xp.stack([coef - half, coef + half], axis=-1)

        return jax.tree.map(ends, self.coef, self.se)

    @keeps_float64
    def sample_coef(self, key: Array, shape: int | tuple[int, ...] = ()) -> Any:
        """Draw from the normal with mean `coef` and covariance `cov`: `shape`, then the shape of `coef`."""
        key, shape = read_request(key, shape)
        root = self._checked_root()
        noise = jax.random.normal(key, (*shape, *self.status.shape, root.shape[-1]), root.dtype)
        known = self.converged & ~self._selected & (self.dispersion >= 0)
        scale = xp.sqrt(xp.where(known, self.dispersion, 1))[..., None, None]
        root = xp.expand_dims(scale * xp.where(known[..., None, None], root, 0), range(len(shape)))
        moves, draws = xp.einsum("...ij,...j->...i", root, noise, precision="highest"), []
        for coef, se in zip(self._model.as_parts(self.coef), self._model.as_parts(self.se), strict=True):
            own, moves = xp.split(moves, [coef.size // self.status.size], axis=-1)
            centre = xp.where(xp.expand_dims(known, range(known.ndim, coef.ndim)), coef, se)
            draws.append(own.reshape(shape + coef.shape) + xp.expand_dims(centre, range(len(shape))))
        return self._model.as_given(draws)

    @eager("self", "X")
    def predict(
        self, X: Any, kind: str = "mean", *, offset: Any = None, trials: Any = None, weights: Any = None
    ) -> Any:
        """Predict for new rows.

        `kind` is 'mean' for the mean of T's first statistic (a count for `Binomial`, K probabilities for
        K classes), 'link' for Xw + offset, or 'natural' for the family's whole θ.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
        >>> print(fit.predict([2, 3]).round(6))
        [12. 24.]
        """
        return prediction.predict(self, Data(X, None, weights, None, offset, trials), kind)

    @eager("self", "X")
    def interval(
        self,
        X: Any,
        level: float = 0.95,
        kind: str = "mean",
        *,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
    ) -> Any:
        """Return confidence intervals for `predict`, of kind 'mean' or 'link'. The last axis has the ends.

        A mean's interval is the predictor's, taken through the link. With several predictors in a row, as for
        K classes, it comes from the delta method.
        """
        self._checked_root()
        return prediction.interval(self, Data(X, None, weights, None, offset, trials), level, kind)

    @eager("self", "X")
    def log_prob(
        self, X: Any, y: Any, *, offset: Any = None, trials: Any = None, weights: Any = None
    ) -> Array:
        """Return log p(y) for each row. Weights only divide the `dispersion` of a dispersed family."""
        return diagnostics.log_prob(self, Data(X, y, weights, None, offset, trials))

    @eager("self", "X")
    def residuals(
        self,
        X: Any,
        y: Any,
        kind: str = "deviance",
        *,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
    ) -> Array:
        """Return residuals of kind 'deviance', 'pearson', 'response' (y − mean) or 'working', as in R.

        For a vector statistic, deviance residuals have no sign, and the others have an entry for each mean.
        """
        return diagnostics.residuals(self, Data(X, y, weights, None, offset, trials), kind)

    @eager("self", "X")
    def influence(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Influence:
        """Return `.hat`, `.cooks_distance` and `.loo_log_prob` for rows that the fit was given."""
        self._checked_root()
        return diagnostics.influence(self, Data(X, y, weights, freq_weights, offset, trials))

    @eager("self", "X")
    def robust_cov(
        self,
        X: Any,
        y: Any,
        kind: str = "HC0",
        cluster: Any = None,
        *,
        bread: str = "expected",
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Array:
        """Return a covariance of `coef.ravel()` from all the rows that the fit was given.

        Args:
            kind: 'HC0' to 'HC3' for a sandwich, or 'observed' for dispersion × (observed information + l2)⁻¹.
            cluster: a label for each row. Over G clusters, 'HC0' and 'HC1' include the factor G / (G − 1).
            bread: the sandwich's information: 'expected' as in R, or 'observed' as in statsmodels.
        """
        self._checked_root()
        return sandwich.robust_cov(
            self, Data(X, y, weights, freq_weights, offset, trials), kind, cluster, bread
        )

    def table(self, adjust: str | None = "bh") -> Any:
        """Return a data frame with a row for each model and coefficient.

        In a batch, `adjusted_pvalue` allows for testing a coefficient in all models that have its p-value:
        by 'bh' (Benjamini-Hochberg), 'by' (Benjamini-Yekutieli) or 'bonferroni'.
        """
        return printing.on_host(printing.frame, self, adjust)

    def summary(self) -> Text:
        """Return the coefficient table and the measures of fit as text; for a batch, an overview."""
        return Text(
            *printing.on_host(printing.describe_batch if self.status.ndim else printing.describe, self)
        )

    def _view(self) -> Parts:
        return [self.summary()]

    def __len__(self) -> int:
        if not self.status.ndim:
            raise TypeError("This is one fit, so it has no length and no items. fit_many gives a batch.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    @on_any_mesh
    def __getitem__(self, index: Any) -> "GLMFit":
        """Select models by position, slice, list or mask."""
        count = len(self)
        if not isinstance(index, slice) and (known := concrete(index)) is not None:
            # NumPy raises for an index out of range, where JAX would return the last model.
            index = np.arange(count)[known if known.size else known.astype(int)]
        return select(self, index)

    def __iter__(self) -> Iterator["GLMFit"]:
        return (self[i] for i in range(len(self)))


@program()
@full_precision
def _covariance(fit: GLMFit) -> Array:
    def one(fit: GLMFit) -> Array:
        root, dispersion = shield(fit.converged, (fit._checked_root(), fit.dispersion))
        return mark_failure(fit.converged, fit._over_coefficients(dispersion * root @ root.T), fit.coef)

    return map_lanes(one, fit, fit.status.ndim)
