"""The likelihood-ratio test of two nested fits."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import special

from expfam_jax._src.base.arrays import concrete, epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts, Shown
from expfam_jax._src.base.extras import require
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import number
from expfam_jax._src.core.fit import Estimate
from expfam_jax._src.core.multiplicity import adjusted, check_adjustment
from expfam_jax._src.solve.status import Status, is_converged, warn

# In the order in which `_compare` looks for them.
_FAULTS = (
    "A fit has a penalty or a prior, so it does not maximise the likelihood and the statistic is not χ². "
    "Refit without l1, l2, firth or prior.",
    "The fits saw different numbers of observations, {0.nobs} and {1.nobs}. "
    "Fit both to the same rows, with the same weights.",
    "smaller_fit has {0.free} free parameters and larger_fit has {1.free}, but must have more. "
    "Swap them, or compare fits that are not nested by their aic.",
    "larger_fit has a lower log-likelihood than smaller_fit, {1.loglik} against {0.loglik}, so it does not "
    "contain it. Check that both saw the same data, or compare them by their aic.",
    "The log-likelihoods, {0.loglik} and {1.loglik}, are so large that rounding hides their difference. "
    "Fit in float64: jax.config.update('jax_enable_x64', True).",
)


@pytree
class LRTest(Shown):
    """The result of `ef.lr_test`. For batches of fits, every attribute has their leading axes."""

    statistic: Array
    """Twice the gain in log-likelihood."""
    df: Array
    """How many more free parameters the larger fit has."""
    pvalue: Array
    """The chance that a χ² variable with `df` degrees of freedom exceeds the statistic."""

    def table(self, adjust: str | None = "bh") -> Any:
        """Return a data frame with a row for each test. Its p-values are in float64.

        In a batch, `adjusted_pvalue` allows for all the tests that have a p-value: by 'bh'
        (Benjamini-Hochberg), 'by' (Benjamini-Yekutieli) or 'bonferroni'.
        """
        check_adjustment(adjust)
        columns = {
            "model": np.arange(self.df.size),
            "statistic": np.ravel(self.statistic),
            "df": np.ravel(self.df),
            "pvalue": np.ravel(self._pvalue_on_host()),
        }
        if adjust is not None and self.df.ndim:
            columns["adjusted_pvalue"] = adjusted(columns["pvalue"], adjust)
        return require("pandas", "formula").DataFrame(columns)

    def _pvalue_on_host(self) -> np.ndarray:
        """Return `pvalue` in float64, since in float32 one below 1e-38 is 0."""
        return special.chdtrc(np.asarray(self.df), np.asarray(self.statistic, np.float64))

    def _view(self) -> Parts:
        heading = f"{self.df.size:,} likelihood-ratio tests" if self.df.ndim else "Likelihood-ratio test"
        statistic, df, pvalue = (number(v, 4) for v in (self.statistic, self.df, self._pvalue_on_host()))
        return [f"{heading}: statistic {statistic}, df {df}, p-value {pvalue}"]


class _Side(NamedTuple):
    """What the test needs from one fit."""

    loglik: Array
    free: Array | int
    nobs: Array
    status: Array
    penalised: Array | bool
    overdispersion: Array | float


def lr_test(smaller_fit: Estimate, larger_fit: Estimate) -> LRTest:
    """Test a fit against a larger one that contains it: 2 (loglik − loglik of the smaller), against χ².

    Both come from `family.fit`, `glm.fit` or `glm.fit_many`, on the same data and weights; batches broadcast.
    The result is NaN where either fit failed. A dispersion that `loglik` leaves out, as in a Poisson GLM with
    `dispersion="pearson"`, divides the statistic. If the smaller model lies on the edge of the larger, as the
    Poisson does in the negative binomial, the p-value is too large: for one parameter, twice too large.

    >>> x = [1.0, 1.5, 2.0, 2.5]
    >>> ef.lr_test(ef.families.Exponential().fit(x), ef.families.Gamma().fit(x))
    Likelihood-ratio test: statistic 5.787, df 1, p-value 0.01615

    Raises:
        ValueError: if a fit is penalised, the numbers of observations differ, the larger fit has no more
            parameters or a lower likelihood, or rounding hides the gain.
            Under `jit`, or in only some lanes of a batch, these give NaN.
    """
    for name, fit in {"smaller_fit": smaller_fit, "larger_fit": larger_fit}.items():
        if not isinstance(fit, Estimate):
            raise TypeError(
                f"{name} is a {type(fit).__name__}, but must be the result of family.fit or of ef.glm.fit."
            )
    return _test(smaller_fit, larger_fit, max(epsilon(smaller_fit.loglik), epsilon(larger_fit.loglik)))


@eager("smaller_fit", "larger_fit")
def _test(smaller_fit: Estimate, larger_fit: Estimate, eps: float) -> LRTest:
    """`eps` is the rounding of the coarser fit, before it was widened."""
    smaller, larger = _read(smaller_fit), _read(larger_fit)
    try:
        np.broadcast_shapes(smaller.status.shape, larger.status.shape)
    except ValueError:
        raise ValueError(
            f"The fits are batches of shapes {smaller.status.shape} and {larger.status.shape}, "
            "which do not broadcast. Fit both models to the same responses."
        ) from None
    result, faults, compared = _compare(smaller, larger, eps)
    if (known := concrete(faults)) is not None and known.any():
        _report(smaller, larger, known, np.asarray(compared))
    return result


def _read(fit: Estimate) -> _Side:
    return _Side(
        fit.loglik, fit._parameter_count(), fit.nobs, fit.status, fit._is_penalised(), fit._overdispersion()
    )


@program()
def _compare(smaller: _Side, larger: _Side, eps: float) -> tuple[LRTest, Array, Array]:
    """Return the test, which of `_FAULTS` each lane has, and in which lanes both fits converged."""
    shape = xp.broadcast_shapes(smaller.status.shape, larger.status.shape)
    smaller, larger = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, shape), (smaller, larger))
    gain, df = larger.loglik - smaller.loglik, xp.round(larger.free - smaller.free).astype(xp.int32)
    nobs = larger.nobs.astype(gain.dtype)
    # A fit at a limit stops a little short of it.
    shortfall = xp.where(larger.status == Status.BOUNDARY.value, eps**0.25 * nobs, 0)
    compared = is_converged(smaller.status) & is_converged(larger.status)
    faults = compared[None] & xp.stack(
        [
            smaller.penalised | larger.penalised,
            xp.abs(smaller.nobs - nobs) > xp.minimum(64 * eps * nobs, 0.5 + 2 * eps * nobs),
            df <= 0,
            gain < -(eps**0.5) * (xp.abs(larger.loglik) + nobs) - shortfall,
            eps * xp.abs(larger.loglik) > xp.maximum(0.25, 0.05 * xp.abs(gain)),
        ]
    )
    usable = compared & ~xp.any(faults, axis=0)
    scale = xp.where(usable, larger.overdispersion, 1).astype(gain.dtype)
    half = xp.where(usable & ~(gain <= 0), gain, 0) / scale
    # The tail's slope is infinite at 0.
    tail = xp.gammaincc(xp.maximum(df, 1).astype(gain.dtype) / 2, xp.where(half == 0, 1, half))
    statistic, pvalue = (xp.where(usable, v, xp.nan) for v in (2 * half, xp.where(half == 0, 1, tail)))
    return LRTest(statistic, df, pvalue), faults, compared


def _report(smaller: _Side, larger: _Side, faults: np.ndarray, compared: np.ndarray) -> None:
    """Explain the first fault: as an error if no lane could be tested, and else as a warning."""
    fault, *lane = np.argwhere(faults)[0]

    def show(value: Array) -> str:
        known = concrete(value)
        return "..." if known is None else number(np.broadcast_to(known, compared.shape)[tuple(lane)], 10)

    message, refused = _FAULTS[fault].format(*jax.tree.map(show, (smaller, larger))), faults.any(axis=0)
    if np.array_equal(refused, compared):
        raise ValueError(message)
    where = ", ".join(map(str, lane))
    warn(f"{refused.sum():,} of {refused.size:,} tests are NaN. In test {where}: {message}", UserWarning)
