"""How a function of a fit depends on its rows, and how uncertain it is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import special

from expfam_jax._src.base.arrays import (
    as_numbers,
    cast,
    concrete,
    float_type,
    full_precision,
    in_float64,
    to_numpy,
)
from expfam_jax._src.base.batching import map_lanes
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import Text, number, table
from expfam_jax._src.core.fit import Fit
from expfam_jax._src.core.support import check_size
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.glm import wald
from expfam_jax._src.glm.result import GLMFit

_MOST_SHOWN = 40


def row_influence(function: Callable[[Array], Any], weights: Any) -> Any:
    """Return, to first order, how much a result of a fit would fall if each row were left out.

    It takes one fit and one gradient for all the rows. They are on the last axis.

    >>> x = jnp.array([1.0, 2.0, 6.0])
    >>> rate = lambda weights: ef.families.Poisson().fit(x, weights).params["rate"]
    >>> print(ef.row_influence(rate, 3).round(4))
    [-0.6667 -0.3333  1.    ]

    Args:
        function: fits with the weights that it is given, and returns a number, an array or a pytree of them.
        weights: the number of rows, or their weights.
    """
    if np.ndim(weights) == 0:
        weights = np.ones(check_size("weights", weights, 1))
    weights = as_numbers(weights, "weights")
    if np.ndim(weights) != 1:
        raise ValueError(
            f"weights has shape {np.shape(weights)}, but must be a count or one weight for each row."
        )
    weights = jnp.asarray(cast(weights, float_type(weights)))
    slopes = jax.jacrev(lambda scale: _as_floats(function(scale * weights)))(jnp.ones_like(weights))
    known = [concrete(leaf) for leaf in jax.tree.leaves(slopes)]
    if all(leaf is not None and not leaf.any() for leaf in known) and not _uses(function, weights):
        raise ValueError("function ignores its argument. Pass that to the fit, as weights= or freq_weights=.")
    return slopes


def _uses(function: Callable[[Array], Any], weights: Array) -> bool:
    program = jax.make_jaxpr(function)(weights).jaxpr
    return any(
        var is program.invars[0]
        for used in (program.outvars, *(e.invars for e in program.eqns))
        for var in used
    )


def _as_floats(result: Any) -> Any:
    result = jnp.asarray(result) if isinstance(result, list) else result
    for leaf in jax.tree.leaves(result):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise TypeError(
                f"function returned {type(result).__name__} with values of type {jnp.result_type(leaf)}, "
                "but must return real numbers that vary smoothly, such as a coefficient or a prediction."
            )
    return result


@pytree
class Derived:
    """The result of `delta_method`. For a batch of fits, every array has a leading models axis."""

    value: Any
    se: Any
    """Shaped like `value`. It is NaN for a value that depends on an aliased coefficient, or a failed fit."""
    cov: Any
    """The covariance of `value.ravel()`."""
    _df: Any
    """The degrees of freedom of Student's t, or None for the normal."""

    def conf_int(self, level: float = 0.95) -> Any:
        """Return Wald intervals by the fit's own z or t: `value`'s shape, then the two ends."""
        tail = (1 - wald.read_level(level)) / 2
        on_host = isinstance(self.cov, np.ndarray)
        if on_host:
            reach = -(special.ndtri(tail) if self._df is None else special.stdtrit(self._df, tail))
        else:
            reach = -wald.quantile(self._df, jnp.full(self.cov.shape[:-2], tail, self.cov.dtype))
        half = self.se * reach.reshape(reach.shape + (1,) * (np.ndim(self.se) - reach.ndim))
        return (np if on_host else jnp).stack([self.value - half, self.value + half], axis=-1)

    def __repr__(self) -> str:
        if not isinstance(self.cov, jax.Array | np.ndarray) or concrete(self.cov) is None:
            return "Derived(...)"
        ends, shape = np.asarray(self.conf_int()).reshape(-1, 2), np.shape(self.value)
        columns = np.column_stack([np.ravel(self.value), np.ravel(self.se), ends])
        rows = [
            [", ".join(map(str, index)), *map(number, row)]
            for index, row in zip(np.ndindex(shape), columns[:_MOST_SHOWN], strict=False)
        ]
        return table(["", "Estimate", "Std. Error", "2.5%", "97.5%"], rows) + "\n..." * (
            len(columns) > _MOST_SHOWN
        )

    def _repr_html_(self) -> str:
        return Text(repr(self))._repr_html_()


def delta_method(function: Callable[[Any], Any], fit: Any, cov: Any = None) -> Derived:
    """Return a function of a fit's coefficients, with its standard errors and covariance to first order.

    >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
    >>> ratio = ef.delta_method(lambda coef: jnp.exp(coef[1]), fit)
    >>> print(ratio.value.round(4), ratio.se.round(4))
    3.0 1.7321

    Args:
        function: returns a number or an array, by `jax.numpy`. It takes a GLM's `coef`, or the θ of
            `family.fit`. For a formula fit it takes a dict from each label to its coefficient.
        fit: one fit, or a batch.
        cov: replaces `fit.cov`, as `fit.robust_cov(...)` may.
    """
    if isinstance(fit, FormulaFit):
        labelled = in_float64(_derive)(
            lambda coef: function(dict(zip(fit.columns, coef, strict=True))), fit._fit, cov
        )
        return jax.tree.map(lambda leaf: leaf[()] if leaf.ndim == 0 else leaf, to_numpy(labelled))
    if not isinstance(fit, GLMFit | Fit):
        raise TypeError(
            f"fit is a {type(fit).__name__}, but must come from ef.glm or family.fit, so as to have a cov."
        )
    return _derive(function, fit, cov)


@full_precision
def _derive(function: Callable[[Any], Any], fit: GLMFit | Fit, cov: Any) -> Derived:
    batch = fit.status.shape
    estimate = fit.coef if isinstance(fit, GLMFit) else fit.theta
    size = sum(np.size(part) for part in jax.tree.leaves(estimate)) // max(fit.status.size, 1)
    if cov is not None:
        cov = cast(as_numbers(cov, "cov"), float_type(estimate))
        if cov.shape != (*batch, size, size) and not (size == 1 and cov.shape == batch):
            raise ValueError(
                f"cov has shape {cov.shape}, but must be shaped like fit.cov: {(*batch, size, size)}."
            )
    if rooted := cov is None and isinstance(fit, GLMFit):
        # A root keeps the digits that the covariance loses when X is far from the origin.
        matrix = fit._checked_root()[..., :size, :]
        known, scale = jnp.isfinite(fit._ravel(fit.se)), fit.dispersion
    else:
        matrix = jnp.reshape(fit.cov if cov is None else cov, (*batch, size, size))
        known, scale = jnp.isfinite(jnp.diagonal(matrix, 0, -2, -1)), jnp.ones(batch, matrix.dtype)

    def one(parts: tuple) -> tuple[Array, Array, Array]:
        (point, unravel), (matrix, known, scale) = ravel_pytree(parts[0]), parts[1:]

        def values(point: Array) -> Array:
            return jnp.asarray(_as_floats(function(unravel(point))))

        value, differentiate = values(point), jax.jacrev
        if value.size > size:
            differentiate = jax.jacfwd  # type: ignore[assignment]
        slopes = differentiate(values)(point).reshape(value.size, size)
        defined = jnp.any(known) & ~jnp.any((slopes != 0) & ~known[None], axis=1)
        slopes = jnp.where(defined[:, None], slopes, 0)
        left = slopes @ jnp.where(known[:, None] & (rooted or known[None]), matrix, 0)
        found = jnp.where(jnp.any(known), scale, 1) * left @ (left if rooted else slopes).T
        variance = jnp.diag(found)
        se = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
        found = jnp.where(defined[:, None] & defined[None], found / 2 + found.T / 2, jnp.nan)
        return value, jnp.where(defined, se, jnp.nan).reshape(value.shape), found

    df = wald.degrees_of_freedom(fit) if isinstance(fit, GLMFit) else None
    value, se, cov = map_lanes(one, jax.tree.map(jnp.asarray, (estimate, matrix, known, scale)), len(batch))
    return Derived(value, se, cov, df)
