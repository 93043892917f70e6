"""`fit` and `fit_many`."""

import dataclasses
from typing import Any

import jax

from expfam_jax._src.base.arrays import full_precision
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.support import check_size
from expfam_jax._src.glm.batch import default_batch_size, estimate_many
from expfam_jax._src.glm.diagnosis import report, report_batch
from expfam_jax._src.glm.estimation import estimate
from expfam_jax._src.glm.inputs import read
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.result import GLMFit

_estimate = jax.jit(full_precision(estimate), static_argnums=0)


def fit(
    family: Family,
    X: Any,
    y: Any,
    *,
    link: str | None = None,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    l2: Any = 0.0,
    dispersion: Any = None,
    solver: str = "auto",
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> GLMFit:
    """Fit a generalised linear model: minimise Σ weight · (−log p(y)) + l2/2 ‖w‖², at dispersion 1.

    The natural parameter of T's first statistic is Xw + offset. Any others are shared by all rows.

    >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1, 2, 3, 4], [1, 0, 4, 6, 13])
    >>> print(fit.coef.round(4), fit.se.round(4))
    [-0.5132  0.7734] [0.6802 0.1996]

    Args:
        family: any `ef.Family`.
        X: (n, p), or (n,) for one column. A data frame's column names label the results.
        y: (n, *event_shape).
        link: 'natural', or the usual name of the family's canonical link. None is the family's default.
        intercept: whether to add an unpenalised intercept, which comes first in `coef`.
        weights: (n,) prior weights. A row of weight 0 has no effect, whatever it holds.
        offset: (n,), or (n, K − 1) for K classes; it is added to the predictor.
        trials: (n,), for a family with the hyperparameter `trials`, whose y then counts successes.
        l2: a scalar, one value for each column of X, or a matrix.
        dispersion: a number, 'pearson' or 'mle'. None is 'pearson' for a dispersed family and else 1.
        solver: 'auto' or 'irls', which are the same.
        init: coefficients to start from, shaped like `coef`.
        tol: the Newton decrement to reach before the last step; 1.5e-8 by default, or 1e-5 in float32.
        max_steps: the most Newton steps to take; 100 by default.

    Raises:
        ValueError: for a wrong shape, and outside `jit` for invalid data. Any other failure
            sets `status`, and outside `jit` gives an `ef.ConvergenceWarning`.
    """
    options = {"l2": l2, "dispersion": dispersion, "tol": tol, "max_steps": max_steps}
    data = Data(X, y, weights, offset, trials, init)
    inputs = read(family, data, False, link=link, intercept=intercept, solver=solver, **options)
    result, moving = _estimate(inputs.model, inputs.family, inputs.shared, inputs.settings)
    result = dataclasses.replace(result, _names=inputs.names)
    report(inputs, result, moving)
    return result


def fit_many(
    family: Family,
    X: Any,
    Y: Any,
    *,
    link: str | None = None,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    l2: Any = 0.0,
    dispersion: Any = None,
    solver: str = "auto",
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
) -> GLMFit:
    """Fit one GLM to each row of Y. Every result has a leading models axis, and `fits[i]` is one fit.

    A model that fails changes no other. Outside `jit`, one warning counts the failures.

    >>> fits = ef.glm.fit_many(ef.families.Poisson(), [0, 0, 1, 1], [[1, 1, 2, 2], [4, 4, 1, 3]])
    >>> print(jnp.exp(fits.slopes[:, 0]).round(6))
    [2.  0.5]

    Args:
        X: (n, p) for all models, which is the fast case, or (models, n, p).
        Y: (models, n, *event_shape).
        batch_size: how many models to fit at a time. It bounds memory, and changes no result beyond rounding.

    The others are as in `fit`; `weights`, `offset`, `trials` and `init` may have a leading models axis.
    """
    options = {"l2": l2, "dispersion": dispersion, "tol": tol, "max_steps": max_steps}
    data = Data(X, Y, weights, offset, trials, init)
    inputs = read(family, data, True, link=link, intercept=intercept, solver=solver, **options)
    size = default_batch_size(inputs) if batch_size is None else check_size("batch_size", batch_size, 1)
    result = estimate_many(inputs.model, inputs.family, inputs.own, inputs.shared, inputs.settings, size)
    result = dataclasses.replace(result, _names=inputs.names)
    report_batch(inputs, result)
    return result
