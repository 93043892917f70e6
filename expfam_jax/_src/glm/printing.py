"""A fitted GLM as text."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.base.text import number, table
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.status import Status, tally

if TYPE_CHECKING:
    from expfam_jax._src.glm.result import GLMFit


def _on_host(fit: "GLMFit") -> "GLMFit":
    if any(concrete(leaf) is None for leaf in jax.tree.leaves(fit)):
        raise TypeError(
            "summary needs the fit's numbers. Return the fit from jit or vmap, and call it outside."
        )
    return jax.tree.map(concrete, fit)


def _title(fit: "GLMFit") -> str:
    name = fit.family._form.definition.name
    return f"{f'of {name} ' if name else ''}with the {fit.link} link"


def _labels(fit: "GLMFit") -> list[str]:
    """Label each entry of `coef.ravel()`; a vector statistic adds the index of its entry, such as a class."""
    response = Response(fit.family._form, fit._model.scale)
    if not response.coef_shape:
        return list(fit.columns)
    entries = [np.argmax(response.geometry.index == k) for k in range(response.width)]
    return [f"{column}[{entry}]" for column in fit.columns for entry in entries]


def describe(fit: "GLMFit") -> str:
    """Return the coefficient table of one fit, and its measures of fit."""
    fit = _on_host(fit)
    test = "z" if fit._model.dispersion == "fixed" else "t"
    with np.errstate(divide="ignore", invalid="ignore"):
        values = [np.ravel(part) for part in (fit.coef, fit.se, fit.coef / fit.se, fit.pvalues)]
    width = fit.coef.size // len(fit.aliased)
    rows = [
        [label, "aliased", "", "", ""]
        if aliased
        else [label, number(coef), number(se), number(z, 4), number(p, 3)]
        for label, aliased, coef, se, z, p in zip(
            _labels(fit), np.repeat(fit.aliased, width), *values, strict=True
        )
    ]
    df_null = fit.df_resid + width * (np.sum(~fit.aliased) - fit._model.intercept)
    lines = [
        f"GLM {_title(fit)}, on {fit.nobs:,} rows: {Status(int(fit.status)).name} after {fit.steps} steps",
        "",
        table(["", "Estimate", "Std. Error", f"{test} value", f"Pr(>|{test}|)"], rows),
        "",
        *([f"Shared natural parameters: {number(fit._shared)}"] if fit._shared.size else []),
        f"Dispersion: {number(fit.dispersion)} ({fit._model.dispersion})",
        f"Null deviance: {number(fit.null_deviance)} on {df_null:,} degrees of freedom",
        f"Residual deviance: {number(fit.deviance)} on {fit.df_resid:,} degrees of freedom",
        f"Log-likelihood: {number(fit.loglik)}, AIC: {number(fit.aic)}",
    ]
    return "\n".join(lines)


def describe_batch(fits: "GLMFit") -> str:
    """Return the statuses of a batch, and the spread of each coefficient over the converged fits."""
    fits = _on_host(fits)
    heading = f"{fits.status.size:,} GLMs {_title(fits)}: {tally(np.asarray(fits.status))}"
    if not np.any(fits.converged):
        return heading
    coef = fits.coef[fits.converged]
    quantiles = np.quantile(coef.reshape(len(coef), -1), [0.05, 0.5, 0.95], axis=0).T
    rows = [
        [label, *(number(q, 4) for q in row)] for label, row in zip(_labels(fits), quantiles, strict=True)
    ]
    return f"{heading}\n\n{table(['Converged estimates', '5%', 'Median', '95%'], rows)}"
