"""The fields of a fitted GLM. The other modules of this package compute its methods from them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete, select
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.meshes import on_any_mesh
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.family.family import Family
from expfam_jax._src.family.fit import Estimate
from expfam_jax._src.family.hyperparameters import count
from expfam_jax._src.glm.model import Model


@pytree
class Robust:
    """A covariance R · `middle` · Rᵀ that replaces the model's, where R is the fit's `_root`."""

    middle: Array
    """With two-way clustering, this matrix may have negative eigenvalues."""
    clusters: Array
    """The number of clusters in each way of clustering."""
    df: Array | None
    """The degrees of freedom of Student's t, or None to keep the fit's."""
    kind: str = static()


@pytree
class GLMFields(Estimate):
    """The fields and simple properties of a `GLMFit`, without its methods for inference."""

    family: Family
    """The family, with any hyperparameters that were estimated."""
    coef: Any
    """The intercept, then X's columns: (p,), or (p, K − 1) for K classes with class 0 the reference."""
    se: Any
    """Standard errors, shaped like `coef`. NaN for one that is aliased or infinite, or a failed or l1 fit."""
    hyper_se: dict[str, Array]
    """Standard errors of the estimated hyperparameters; NaN for one at its limit."""
    deviance: Array
    """Twice the log-likelihood ratio of the saturated model to this one, at dispersion 1."""
    null_deviance: Array
    """The deviance with no columns, but the same intercept, offset, weights and shared parameters."""
    loglik: Array
    """The log-likelihood with all constants and no penalty; a dispersion that was not given is at its MLE."""
    log_evidence: Array
    """Laplace's approximation, under a normal prior of precision l2 / dispersion, flat where l2 is 0."""
    dispersion: Array
    """The dispersion, as given or estimated. It multiplies the variance of y and the covariance of `coef`."""
    aliased: Any
    """For each entry of `columns`, whether it is a linear combination of those before it."""
    nobs: Array
    """The number of rows with positive weight, each counted `freq_weights` times."""
    df_resid: Array
    """The number of observed means, K − 1 in a row of K classes, less the rank."""
    edf: Array
    """The effective number of coefficients: the trace of the hat matrix, which `l2` takes below the rank."""
    status: Array
    """How the fit ended, as the integer code of an `ef.Status`."""
    steps: Array
    """The number of steps that the solver took."""
    _shared: Array
    """The natural parameters that are the same in all rows."""
    _root: Array | None
    """A matrix R such that RRᵀ is the inverse information of `_point`, or None if it was not formed."""
    _rank: Array
    _penalised: Array
    _selected: Array
    """Whether an l1 penalty chose the columns. The information matrix then gives no valid standard errors."""
    _model: Model = static()
    _names: tuple[tuple[str, ...] | None, ...] | None = static()
    _levels: tuple[str, ...] | None = static(default=None)
    _null: Array | None = None
    """A random null vector of X, shaped like `_point`. The data determine only rows orthogonal to it."""
    _totals: Array | None = None
    """A few sums of y, which tell whether two fits saw the same sample."""
    _robust: Robust | None = None
    _moderated_df: Array | None = None
    """The degrees of freedom of a dispersion or a shape that was moderated, and then held fixed."""

    def _unnamed(self) -> Self:
        """Return the fit without its labels. They are static, so each new set would cause a compilation."""
        return dataclasses.replace(self, _names=None)

    def _parameter_count(self) -> Array:
        dispersed = self._model.response(self.family).dispersed and self._model.dispersion != "fixed"
        return self.edf + dispersed + count(self.family._form, self._model.estimate)

    @property
    def _effective_df(self) -> Array:
        """The effective residual degrees of freedom: the number of observed means minus `edf`."""
        return self.df_resid + xp.where(self.converged, self._rank - self.edf, 0)

    @property
    def _estimates_spread(self) -> bool:
        """Whether a dispersion or a shape was estimated, so that tests use t or F."""
        return self._model.dispersion != "fixed" or bool(self._model.estimate)

    @property
    def _has_limit(self) -> Array:
        """Whether the fit converged, or has no MLE but reached the limit of its likelihood."""
        return self.converged if self._root is None else self.converged | xp.isfinite(self._root[..., 0, 0])

    def _is_penalised(self) -> Array | bool:
        return self._penalised

    @property
    def _is_quasi(self) -> bool:
        return self._model.is_quasi(self._model.response(self.family))

    def _residual_df(self) -> tuple[Array, Array] | None:
        return (self._effective_df, self.df_resid + self._rank) if self._estimates_spread else None

    def _ravel(self, tree: Any) -> Array:
        """Flatten something that is structured like `coef` to one vector for each model."""
        models = self.status.shape
        parts = [xp.reshape(a, (*models, math.prod(a.shape[len(models) :]))) for a in jax.tree.leaves(tree)]
        return xp.concatenate(parts, axis=-1)

    def _unravel(self, flat: Array) -> Any:
        """Give the last axis the structure of one model's `coef`."""
        shapes = [coef.shape[self.status.ndim :] for coef in self._model.as_parts(self.coef)]
        parts = xp.split(flat, np.cumsum([math.prod(shape) for shape in shapes]), axis=-1)
        return self._model.as_given(
            [part.reshape(*flat.shape[:-1], *shape) for part, shape in zip(parts, shapes, strict=False)]
        )

    @property
    def _point(self) -> Array:
        """The coefficients, then the shared parameters."""
        return xp.concatenate([self._ravel(self.coef), self._shared], axis=-1)

    @property
    def _is_aliased(self) -> Array:
        """For each coefficient, whether its column is aliased."""

        def broadcast(aliased: Array, coef: Array) -> Array:
            return xp.broadcast_to(xp.expand_dims(aliased, range(aliased.ndim, coef.ndim)), coef.shape)

        return self._ravel(jax.tree.map(broadcast, self.aliased, self.coef))

    @property
    def _is_intercept(self) -> np.ndarray:
        """For each coefficient of one model, whether it is an intercept."""
        shapes = [coef.shape[self.status.ndim :] for coef in self._model.as_parts(self.coef)]
        parts = zip(shapes, self._model.intercepts, strict=True)
        return np.concatenate([np.indices(shape)[0].ravel() < intercept for shape, intercept in parts])

    def _over_coefficients(self, cov: Array) -> Array:
        """Return the coefficients' block of a covariance of `_point`, with NaN for those that have none."""
        known = ~self._is_aliased & (self.converged & ~self._selected)[..., None]
        known = known | xp.isfinite(self._ravel(self.se))
        cov = cov[..., : known.shape[-1], : known.shape[-1]]
        return xp.where(known[..., :, None] & known[..., None, :], cov / 2 + cov.mT / 2, xp.nan)

    def _checked_root(self) -> Array:
        if self._root is None:
            raise ValueError(
                f"This fit has {self._point.shape[-1]:,} coefficients, so their information matrix was not "
                "formed. Refit with solver='irls', which forms it for up to 8,192, or use fewer columns."
            )
        return self._root

    def _times_middle(self, loadings: Array) -> Array:
        """Return LM for the loadings L, where M is the dispersion or the middle of a robust covariance.

        The loadings of some values are their Jacobian in `_point` times `_root`. Their covariance is LMLᵀ.
        """
        if self._robust is None:
            return loadings * xp.expand_dims(self.dispersion, range(self.status.ndim, loadings.ndim))
        return loadings @ self._robust.middle

    def _check_tests(self) -> None:
        """Raise if the fit has no valid covariance for tests and intervals."""
        self._checked_root()
        if (selected := concrete(self._selected)) is not None and selected.size and selected.all():
            raise ValueError(
                "An l1 penalty chose this fit's columns, which rules out tests and intervals. Refit without "
                "l1, on rows that did not choose them."
            )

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
                ("Intercept",) * intercept
                + (names or tuple(f"x{i}" for i in range(aliased.shape[-1] - intercept)))
                for intercept, names, aliased in parts
            ]
        )

    def _of_columns(self, select: Callable[[int], slice]) -> list[Array]:
        """Return some rows of each design's `coef`. `select` maps its number of intercepts to a slice."""
        models, parts = (slice(None),) * self.status.ndim, self._model.as_parts(self.coef)
        return [
            coef[*models, select(int(intercept))]
            for coef, intercept in zip(parts, self._model.intercepts, strict=True)
        ]

    @property
    @eager("self")
    def intercept(self) -> Any:
        """The intercept, or 0 if the model has none."""
        return self._model.as_given([xp.sum(rows, self.status.ndim) for rows in self._of_columns(slice)])

    @property
    @eager("self")
    def slopes(self) -> Any:
        """The coefficients of the columns of X, that is, `coef` without the intercept."""
        return self._model.as_given(self._of_columns(lambda intercepts: slice(intercepts, None)))

    def __len__(self) -> int:
        if not self.status.ndim:
            raise TypeError("This is one fit, so it has no length and no items. fit_many gives a batch.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    @on_any_mesh
    def __getitem__(self, index: Any) -> Self:
        """Select models from a batch by position, slice, list or mask."""
        count = len(self)
        if not isinstance(index, slice) and (known := concrete(index)) is not None:
            # NumPy raises for an index out of range, where JAX would return the last model.
            index = np.arange(count)[known if known.size else known.astype(int)]
        return select(self, index)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))
