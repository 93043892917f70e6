"""The result of fitting one GLM or many."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import Array

from expfam_jax._src.base.arrays import full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_lanes
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts, Text
from expfam_jax._src.base.keys import padded_draws, read_request
from expfam_jax._src.base.precision import data_epsilon, eager
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import check_choice
from expfam_jax._src.glm.inference import (
    anova,
    diagnostics,
    margins,
    prediction,
    predictive,
    printing,
    profile,
    sandwich,
    wald,
)
from expfam_jax._src.glm.inference.contrast import Contrast, contrast
from expfam_jax._src.glm.inference.diagnostics import Influence
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.model import Data
from expfam_jax._src.solve.implicit import mark_failure, stop_gradient_unless


@pytree
class GLMFit(GLMFields):
    """A fitted GLM, or a batch of them.

    >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
    >>> print(fit.coef.round(4), fit.se.round(4))
    [1.0986 0.6931] [0.5774 0.7071]

    In a batch, every array has a leading axis over the models, and `fits[i]` is one fit. The shapes given for
    the methods are those of one fit.

    A fit stores no data, so the methods that concern rows take them again. `X`, `y`, `offset`, `trials`,
    `weights` and `freq_weights` are as in `ef.glm.fit`, and a scalar for one of the last four applies to all
    rows. If the fit used one of those four and the answer depends on it, leaving it out is an error.
    """

    @property
    @eager("self")
    def cov(self) -> Array:
        """The covariance matrix of `coef.ravel()`.

        It is dispersion × (expected information + l2)⁻¹, unless the fit came from `robust`.
        """
        self._checked_root()
        return _covariance(self._unnamed())

    @property
    @eager("self")
    def pvalues(self) -> Any:
        """Two-sided p-values for the hypothesis that each coefficient is 0, shaped like `coef`.

        They compare coef / se with Student's t if a dispersion or a shape was estimated, and otherwise with
        the standard normal.
        """
        return wald.pvalues(self)

    @eager("self")
    def conf_int(
        self,
        level: float = 0.95,
        method: str = "wald",
        data: tuple[Any, Any] | None = None,
        *,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Any:
        """Return confidence intervals for the coefficients.

        >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
        >>> fit = ef.glm.fit(ef.families.Poisson(), x, y)
        >>> print(fit.conf_int()[1].round(3), fit.conf_int(method="profile", data=(x, y))[1].round(3))
        [0.382 1.165] [0.413 1.206]

        Args:
            level: the coverage, between 0 and 1.
            method: 'wald' uses the standard errors, with the same z or t as `pvalues`. 'profile' gives the
                values that a likelihood-ratio test does not reject; an end that the likelihood does not limit
                is ±inf.
            data: for 'profile', the pair `(X, y)` that was fitted.

        Returns:
            An array of shape (*coef.shape, 2), with the lower and upper ends on the last axis.
        """
        check_choice("method", method, ("wald", "profile"))
        if method == "profile":
            if not isinstance(data, tuple | list) or len(data) != 2:
                raise ValueError(
                    "A fit stores no rows, so method='profile' needs data=(X, y), as was fitted."
                )
            given = Data(*data, weights, freq_weights, offset, trials)
            return printing.on_host(lambda fit: profile.profile_intervals(fit, given, level), self)
        return wald.intervals(self.coef, self.se, wald.degrees_of_freedom(self), wald.inflation(self), level)

    @eager("self")
    def contrast(self, weights: Any, value: Any = 0.0) -> Contrast:
        """Estimate a linear combination of the coefficients, and test whether it equals `value`.

        >>> X = [[0, 0], [0, 0], [1, 0], [1, 0], [0, 1], [0, 1]]
        >>> ef.glm.fit(ef.families.Poisson(), X, [3, 5, 9, 11, 4, 6]).contrast({"x0": 1, "x1": -1})
                 Estimate  Std. Error  z value  Pr(>|z|)
        x0 - x1  0.693147    0.387298     1.79    0.0735

        Args:
            weights: the combination. Give a dict from the labels in `table` to weights, one label, or a
                weight for each entry of `coef.ravel()`. A list of those, or a matrix, tests them all jointly.
            value: the value under the null hypothesis: a number, or one for each combination of a joint test.

        Returns:
            An `ef.glm.Contrast`, with `estimate`, `se`, `statistic`, `pvalue`, `conf_int()` and `table()`. A
            combination that the data do not determine is NaN, with an `ef.AliasingWarning`.
        """
        return contrast(self, weights, value)

    def anova(
        self,
        X: Any,
        y: Any,
        *,
        terms: Mapping[str, Any] | None = None,
        test: str | None = None,
        adjust: str | None = "bh",
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Any:
        """Test each column, or group of columns, against the model that leaves it out.

        >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
        >>> print(ef.glm.fit(ef.families.Poisson(), x, y).anova(x, y).loc["x0", "statistic"].round(2))
        20.72

        Args:
            X: the design that was fitted.
            y: the responses that were fitted.
            terms: a dict from a term's name to the labels of its columns, which are left out together. By
                default each column is a term.
            test: 'lr' refits without the term, and compares the likelihood ratio with χ², or with F if a
                dispersion or a shape was estimated. 'wald' uses `cov`. The default is 'wald' if `cov` is
                robust, and otherwise 'lr'.
            adjust: for a batch, the correction for multiple testing, as in `table`.

        Returns:
            A data frame with `df`, `statistic` and `pvalue`. It has a row for each term, or in a batch for
            each model and term.
        """
        data = Data(X, y, weights, freq_weights, offset, trials)
        return anova.anova(self, data, anova.read_terms(self, terms), test, adjust)

    def margins(
        self,
        X: Any,
        variables: Any = None,
        *,
        level: float = 0.95,
        adjust: str | None = "bh",
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Any:
        """Return average marginal effects: the derivative of `predict` in each column, averaged over rows.

        >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
        >>> print(ef.glm.fit(ef.families.Poisson(), x, y).margins(x).loc["x0", "estimate"].round(4))
        3.7122

        Args:
            X: the (n, p) rows to average over. They need not be those that were fitted.
            variables: the labels of the columns to report. The default is all of them.
            level: the coverage of the confidence intervals.
            adjust: for a batch, the correction for multiple testing, as in `table`.

        Returns:
            A data frame with `estimate`, `se`, `statistic`, `pvalue`, `lower` and `upper`, by the delta
            method. It has a row for each column of X, or in a batch for each model and column.
        """
        data = Data(X, None, weights, freq_weights, offset, trials)
        return margins.margins(self, lambda fit: margins.of_columns(fit, data, variables), level, adjust)

    @eager("self")
    @full_precision
    def sample_coef(self, key: Array, shape: int | tuple[int, ...] = ()) -> Any:
        """Draw coefficients from the normal distribution with mean `coef` and covariance `cov`.

        >>> ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).sample_coef(jax.random.key(0), 5).shape
        (5, 2)

        Args:
            key: a JAX random key.
            shape: the number or shape of the draws.

        Returns:
            An array of shape (*shape, *coef.shape).
        """
        key, shape = read_request(key, shape)
        root = self._checked_root()
        dtype = xp.float32 if data_epsilon() else root.dtype  # An eager call draws the same numbers as `jit`.
        noise = padded_draws(jax.random.normal, key, (*shape, *self.status.shape, root.shape[-1]), dtype)
        known = self.converged & ~self._selected & (self.dispersion >= 0)
        scale = xp.sqrt(xp.where(known, self.dispersion, 1))[..., None, None]
        root = xp.expand_dims(scale * xp.where(known[..., None, None], root, 0), range(len(shape)))
        if self._robust is not None:
            # A negative eigenvalue, which two ways of clustering may give, counts as 0.
            middle = xp.where(known[..., None, None], self._robust.middle / scale**2, 0)
            values, vectors = map_lanes(xp.eigh, middle, self.status.ndim)
            root = root @ xp.expand_dims(vectors * xp.sqrt(values.clip(0))[..., None, :], range(len(shape)))
        deviations, draws = xp.einsum("...ij,...j->...i", root, noise), []
        for coef, se in zip(self._model.as_parts(self.coef), self._model.as_parts(self.se), strict=True):
            deviation, deviations = xp.split(deviations, [coef.size // self.status.size], axis=-1)
            centre = xp.where(xp.expand_dims(known, range(known.ndim, coef.ndim)), coef, se)
            draws.append(deviation.reshape(shape + coef.shape) + xp.expand_dims(centre, range(len(shape))))
        return self._model.as_given(draws)

    @eager("self", "X")
    def predict(
        self, X: Any, kind: str = "mean", *, offset: Any = None, trials: Any = None, weights: Any = None
    ) -> Any:
        """Predict the mean, the linear predictor or the natural parameters for new rows.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
        >>> print(fit.predict([2, 3]).round(6))
        [12. 24.]

        Args:
            X: (n, p), with the columns that were fitted.
            kind: 'mean' for the mean of the first statistic in `T`, which is usually y; 'link' for Xw +
                offset; or 'natural' for the family's whole θ.

        Returns:
            A prediction for each row, along the first axis. The mean is an expected count for `Binomial`, and
            has shape (n, K) for the probabilities of K classes.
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
        """Return confidence intervals for predictions, or prediction intervals for new observations.

        The interval for a mean is that of the linear predictor, mapped through the link. If a row has several
        predictors, as for K classes, it comes from the delta method.

        >>> ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).interval([0, 1, 2]).shape
        (3, 2)

        Args:
            X: (n, p), with the columns that were fitted.
            level: the coverage, between 0 and 1.
            kind: 'mean' or 'link', as in `predict`, or 'observation' for a new y. That interval allows for
                both the noise in y and the uncertainty of the fit.

        Returns:
            An array shaped like the prediction, with a last axis for the lower and upper ends.
        """
        check_choice("kind", kind, prediction.INTERVALS)
        self._checked_root()
        data = Data(X, None, weights, None, offset, trials)
        if kind == "observation":
            return predictive.observation_interval(self, data, level)
        return prediction.interval(self, data, level, kind)

    @eager("self", "X")
    def log_prob(
        self, X: Any, y: Any, *, offset: Any = None, trials: Any = None, weights: Any = None
    ) -> Array:
        """Return the log-likelihood of each row under the fitted model.

        >>> print(ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).log_prob([0, 1], [0, 0]).round(6))
        [-3. -6.]

        Args:
            X: (n, p), with the columns that were fitted.
            y: the responses, of shape (n, *event_shape).
            weights: (n,) divisors of the dispersion, in a family that has one. They do not multiply the
                result.

        Returns:
            An array of shape (n,).
        """
        return diagnostics.log_prob(self, Data(X, y, weights, None, offset, trials))

    @eager("self", "X")
    def residuals(
        self,
        X: Any,
        y: Any,
        kind: str = "deviance",
        *,
        key: Array | None = None,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
    ) -> Array:
        """Return a residual for each row.

        >>> x, y = [0, 0, 1, 1], [1, 3, 4, 8]
        >>> print(ef.glm.fit(ef.families.Poisson(), x, y).residuals(x, y, "response").round(6))
        [-1.  1. -2.  2.]

        Args:
            X: the (n, p) design.
            y: the responses, of shape (n, *event_shape).
            kind: 'deviance', 'pearson', 'response' (y − mean), 'working' or 'quantile'. Quantile residuals
                (Dunn and Smyth, 1996) are standard normal if the model is right.
            key: the JAX random key that randomises the quantile residuals of a discrete y. It has a default.

        Returns:
            An array of shape (n,). If the statistic is a vector, deviance residuals have no sign, and the
            others have an entry for each of its means.
        """
        check_choice("kind", kind, diagnostics.RESIDUALS)
        data = Data(X, y, weights, None, offset, trials)
        if kind == "quantile":
            return predictive.quantile_residuals(self, data, key)
        return diagnostics.residuals(self, data, kind)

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
        """Measure how much each of the fitted rows (X, y) affects the fit.

        >>> x, y = [0, 0, 1, 1], [1, 3, 4, 8]
        >>> print(ef.glm.fit(ef.families.Poisson(), x, y).influence(x, y).hat.round(6))
        [0.5 0.5 0.5 0.5]

        Args:
            X: the (n, p) design that was fitted.
            y: the responses that were fitted.

        Returns:
            An `ef.glm.Influence` of (n,) arrays: the leverage `hat`, `cooks_distance`, and the leave-one-out
            log-likelihood `loo_log_prob`.
        """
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
        """Return a sandwich estimate of the coefficients' covariance (White, 1980).

        >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
        >>> print((ef.glm.fit(ef.families.Poisson(), x, y).robust_cov(x, y).diagonal() ** 0.5).round(3))
        [0.529 0.141]

        Args:
            X: the design that was fitted, with all its rows.
            y: the responses that were fitted.
            kind: 'HC0', 'HC1', 'HC2' or 'HC3' (MacKinnon and White, 1985). 'observed' gives dispersion ×
                (observed information + l2)⁻¹ instead of a sandwich.
            cluster: (n,) cluster labels, or two such columns for two-way clustering. With G clusters, 'HC0'
                and 'HC1' include the factor G / (G − 1).
            bread: the information matrix on the outside of the sandwich: 'expected' as in R, or 'observed' as
                in statsmodels.

        Returns:
            The covariance matrix of `coef.ravel()`.
        """
        data = Data(X, y, weights, freq_weights, offset, trials)
        return sandwich.robust_cov(self, data, kind, cluster, bread)

    @eager("self", "X")
    def robust(
        self,
        X: Any,
        y: Any,
        kind: str = "HC0",
        cluster: Any = None,
        *,
        bread: str = "expected",
        df: float | None = None,
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
    ) -> Self:
        """Return a copy of the fit whose standard errors, tests, intervals and tables use `robust_cov`.

        >>> x, y = [0, 1, 2, 3, 4], [1, 0, 4, 6, 13]
        >>> print(ef.glm.fit(ef.families.Poisson(), x, y).robust(x, y).se.round(3))
        [0.529 0.141]

        The arguments not listed here are as in `robust_cov`.

        Args:
            df: the degrees of freedom of Student's t; giving it turns z tests into t tests. By default the
                tests keep the fit's z or t, but with G clusters t has G − 1 degrees of freedom.
        """
        data = Data(X, y, weights, freq_weights, offset, trials)
        return sandwich.robust(self, data, kind, cluster, bread, df)

    def table(self, adjust: str | None = "bh") -> Any:
        """Return the estimates and their tests as a data frame, with a row for each model and coefficient.

        >>> ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).table()["term"].tolist()
        ['Intercept', 'x0']

        Args:
            adjust: how a batch's column `adjusted_pvalue` corrects for multiple testing: 'bh'
                (Benjamini-Hochberg), 'by' (Benjamini-Yekutieli), 'bonferroni', or None to leave it out. Each
                coefficient is corrected separately, over the models that have a p-value for it.
        """
        return printing.on_host(printing.frame, self, adjust)

    def summary(self) -> Text:
        """Return the coefficient table and the measures of fit as text. For a batch, return an overview.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
        >>> fit.summary().splitlines()[-1]
        'Log-likelihood: -3.32462, AIC: 10.6492'
        """
        describe = printing.describe_batch if self.status.ndim else printing.describe
        return Text(*printing.on_host(describe, self))

    def _view(self) -> Parts:
        return [self.summary()]


@program()
@full_precision
def _covariance(fit: GLMFit) -> Array:
    def one(fit: GLMFit) -> Array:
        safe = stop_gradient_unless(fit.converged, fit)
        root = safe._checked_root()
        return mark_failure(
            fit.converged, fit._over_coefficients(safe._times_middle(root) @ root.T), fit.coef
        )

    return map_lanes(one, fit, fit.status.ndim)
