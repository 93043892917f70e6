"""`lr_test` for fits of every kind. Those from formulas are compared in float64."""

import functools
from typing import Any

import numpy as np

from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.core import comparison
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.glm.named import check_same_models


@functools.wraps(comparison.lr_test)
def lr_test(smaller_fit: Any, larger_fit: Any) -> comparison.LRTest:
    fits = smaller_fit, larger_fit
    labelled = [fit for fit in fits if isinstance(fit, FormulaFit)]
    if not labelled:
        check_same_models(*fits)
        return comparison.lr_test(*fits)
    first, last = labelled[0], labelled[-1]
    if first.dropped == last.dropped and first._sample.dropped != last._sample.dropped:
        raise ValueError(
            "The fits dropped different rows for missing values. Fit both to the rows that are complete in "
            "the columns of both formulas, as from frame.dropna(subset=...)."
        )
    if np.isclose(first.nobs, last.nobs, 1e-12) and not first._sample.has_response_of(last._sample):
        raise ValueError(
            f"The fits of {first.formula!r} and {last.formula!r} saw different responses or weights, so "
            "their likelihoods cannot be compared. Fit both to the same response, rows and weights."
        )
    return in_float64(comparison.lr_test)(*(f._fit if isinstance(f, FormulaFit) else f for f in fits))
