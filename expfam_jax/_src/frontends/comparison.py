"""`lr_test` for fits of every kind. Those from formulas are compared in float64."""

import functools
from typing import Any

from expfam_jax._src.core import comparison
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.host import in_float64, to_numpy


@functools.wraps(comparison.lr_test)
def lr_test(smaller_fit: Any, larger_fit: Any) -> comparison.LRTest:
    fits = smaller_fit, larger_fit
    labelled = [fit for fit in fits if isinstance(fit, FormulaFit)]
    if not labelled:
        return comparison.lr_test(*fits)
    first, last = labelled[0], labelled[-1]
    if first.dropped == last.dropped and first._dropped_digest != last._dropped_digest:
        raise ValueError(
            "The fits dropped different rows for missing values. Fit both to the rows that are complete in "
            "the columns of both formulas, as from frame.dropna(subset=...)."
        )
    result = in_float64(comparison.lr_test)(*(f._fit if isinstance(f, FormulaFit) else f for f in fits))
    return to_numpy(result)
