"""The delta method, which gives standard errors for a function of a fit's estimates."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from expfam_jax._src.base.arrays import as_numbers, cast, full_precision, to_numpy
from expfam_jax._src.base.batching import map_lanes
from expfam_jax._src.base.display import Parts, Shown, Table
from expfam_jax._src.base.precision import eager, float_type, in_float64
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import number
from expfam_jax._src.family.fit import Fit, covariance_factors
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.influence import as_floats, ignores
from expfam_jax._src.glm.inference import wald
from expfam_jax._src.glm.result import GLMFit

_MOST_SHOWN = 40


@pytree
class Derived(Shown):
    """The result of `delta_method`. For a batch of fits, every array has a leading models axis."""

    value: Any
    se: Any
    """Shaped like `value`. It is NaN for a value that depends on an aliased coefficient, or a failed fit."""
    _factors: tuple[Any, Any]
    """Two matrices with a row for each value. The covariance is the first times the second's transpose."""
    _df: Any
    """The degrees of freedom of Student's t, or None for the normal."""
    _inflation: Any
    """The factor by which the fit's intervals multiply a standard error."""

    @property
    @full_precision
    def cov(self) -> Any:
        """The covariance of `value` flattened."""
        left, right = self._factors
        product = left @ right.swapaxes(-1, -2)
        return product / 2 + product.swapaxes(-1, -2) / 2

    @eager("self")
    def conf_int(self, level: float = 0.95) -> Any:
        """Return Wald intervals, from the same normal or t distribution as the fit's intervals.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
        >>> ratio = ef.delta_method(lambda coef: jnp.exp(coef[1]), fit)
        >>> [round(float(end), 2) for end in ratio.conf_int()]
        [-0.39, 6.39]

        Args:
            level: the coverage, between 0 and 1.

        Returns:
            The structure of `value`, in which each array has a further last axis for the lower and upper
            ends.
        """
        return wald.intervals(self.value, self.se, self._df, self._inflation, level)

    def _view(self) -> Parts:
        values, errors, intervals = to_numpy((self.value, self.se, self.conf_int()))
        parts = zip(
            jax.tree.leaves_with_path(values), *map(jax.tree.leaves, (errors, intervals)), strict=True
        )
        rows = (
            [_label(path, index), *map(number, (value[index], se[index], *ends[index]))]
            for (path, value), se, ends in parts
            for index in np.ndindex(value.shape)
        )
        shown = [*itertools.islice(rows, _MOST_SHOWN)]
        return [Table(["", "Estimate", "Std. Error", "2.5%", "97.5%"], shown, any(rows))]


def _label(path: tuple, index: tuple[int, ...]) -> str:
    return ", ".join([*(jax.tree_util.keystr((key,), simple=True) for key in path), *map(str, index)])


class _Covariance(NamedTuple):
    """The covariance of the estimates, as outer @ inner @ outerᵀ.

    It is kept in factors, because forming the product loses digits when the data are far from the origin.
    """

    outer: Array | None
    """None stands for the identity."""
    inner: Array
    """A matrix, or a scalar that stands for a multiple of the identity."""
    known: Array
    """Which estimates have a standard error."""


def delta_method(function: Callable[..., Any], fit: Any, cov: Any = None) -> Derived:
    """Estimate a function of a fit's parameters, with standard errors by the delta method.

    >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
    >>> ratio = ef.delta_method(lambda coef: jnp.exp(coef[1]), fit)
    >>> print(ratio.value.round(4), ratio.se.round(4))
    3.0 1.7321

    Args:
        function: a function written with `jax.numpy` that returns a number, an array or a pytree of them. For
            a GLM it receives `coef`, and for a formula fit a dict of the coefficients by label. For
            `family.fit` it receives θ, and also the family if hyperparameters were estimated.
        fit: one fit, or a batch.
        cov: a covariance matrix to use in place of `fit.cov`, such as `fit.robust_cov(...)`.

    Returns:
        An `ef.Derived`, with the function's `value`, its `se` and `cov`, and `conf_int()`.
    """
    if isinstance(fit, FormulaFit):
        return in_float64(_derive)(
            _of_labelled(function, fit.columns), fit._for_tests, _by_label(cov, fit._terms())
        )
    if (
        isinstance(fit, GLMFit)
        and not fit._model.natural
        and fit.coef.ndim == 1
        and all(fit._names or [None])
    ):
        cov = _by_label(cov, fit.columns)
    if not isinstance(fit, GLMFit | Fit):
        raise TypeError(
            f"fit is a {type(fit).__name__}, but must come from ef.glm or family.fit, so as to have a cov."
        )
    if isinstance(fit, Fit) and fit.hyper_se:
        _check_joint(function, tuple(fit.hyper_se), cov)
    return _derive(function, fit, cov)


def _of_labelled(function: Callable[[dict[str, Array]], Any], labels: tuple[str, ...]) -> Callable:
    """Adapt a function of a dict of labelled coefficients so that it takes the array `coef`."""

    def labelled(coef: Any, labels: Any) -> Any:
        return (
            tuple(map(labelled, coef, labels))
            if isinstance(coef, tuple)
            else dict(zip(labels, coef, strict=True))
        )

    def of_array(coef: Array) -> Any:
        try:
            return function(labelled(coef, labels))
        except KeyError as error:
            error.add_note(f"The fit's coefficients are labelled {list(labels)!r:.400}.")
            raise

    return of_array


def _by_label(cov: Any, labels: Any) -> Any:
    """Put a labelled covariance in the order of the coefficients. Leave one without labels as it is."""
    if not hasattr(cov, "columns") or list(cov.index) == list(cov.columns) == list(range(len(cov))):
        return cov
    for label in labels:
        if label not in cov.index or label not in cov.columns:
            raise ValueError(f"cov has no row and column for {label!r}. Label it as fit.cov is labelled.")
    return cov.loc[list(labels), list(labels)]


def _check_joint(function: Callable[..., Any], names: tuple[str, ...], cov: Any) -> None:
    """Raise unless the call can account for the uncertainty of the estimated hyperparameters `names`."""
    if cov is not None:
        raise ValueError(f"cov would leave out the uncertainty of the estimated {names[0]}. Pass no cov.")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise TypeError(
            f"The fit estimated {', '.join(names)}, which moves with θ. So function must take the family "
            "too, as in: lambda theta, family: family.to_params(theta)."
        ) from None


def _covariance_of(fit: GLMFit | Fit, cov: Any, size: int, dtype: np.dtype) -> _Covariance:
    batch = fit.status.shape
    if cov is not None:
        cov = jnp.asarray(cast(as_numbers(cov, "cov"), dtype))
        if cov.shape != (*batch, size, size) and not (size == 1 and cov.shape == batch):
            raise ValueError(
                f"cov has shape {cov.shape}, but must be shaped like fit.cov: {(*batch, size, size)}."
            )
        cov = cov.reshape(*batch, size, size)
        return _Covariance(None, cov, jnp.isfinite(jnp.diagonal(cov, 0, -2, -1)))
    if isinstance(fit, GLMFit):
        middle = fit.dispersion if fit._robust is None else fit._robust.middle
        return _Covariance(fit._checked_root()[..., :size, :], middle, jnp.isfinite(fit._ravel(fit.se)))
    known = jnp.broadcast_to(jnp.asarray(fit.converged)[..., None], (*batch, fit._target.form.layout.size))
    if fit._joint_cov is None:
        outer, inner = covariance_factors(fit)
        return _Covariance(outer, inner, known)
    errors = [se.reshape(*batch, -1) for se in jax.tree.leaves(fit.hyper_se)]
    return _Covariance(None, fit._joint_cov, jnp.concatenate([known, *map(jnp.isfinite, errors)], axis=-1))


@eager("fit", needs_jax=lambda _: True)
@full_precision
def _derive(function: Callable[..., Any], fit: GLMFit | Fit, cov: Any) -> Derived:
    names = () if isinstance(fit, GLMFit) else tuple(fit.hyper_se)
    estimates = fit.coef if isinstance(fit, GLMFit) else fit.theta, {k: fit.family.hyper[k] for k in names}
    size = sum(np.size(part) for part in jax.tree.leaves(estimates)) // max(fit.status.size, 1)

    def call(estimates: tuple, family: Any) -> Any:
        first, hyper = estimates
        try:
            return as_floats(function(first, family._replace(hyper)) if names else function(first))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "function is differentiated, so it cannot use NumPy or math. Write it with jax.numpy."
            ) from error

    def of_one_fit(parts: tuple) -> tuple[Any, Any, tuple[Array, Array]]:
        (point, unravel), family, covariance = ravel_pytree(parts[0]), *parts[1:]
        value = jax.tree.map(jnp.asarray, call(parts[0], family))
        # Forward mode is used, since in reverse mode one infinite output makes every derivative NaN.
        jacobian = jax.jacfwd(lambda point: ravel_pytree(call(unravel(point), family))[0])(point)
        if not names and ignores(function, parts[0][0], jacobian):
            raise ValueError("function ignores its argument. Compute from that, and not from the fit itself.")
        se, factors = _propagate(jacobian, covariance)
        return value, ravel_pytree(value)[1](se), factors

    parts = estimates, fit.family if names else None, _covariance_of(fit, cov, size, float_type(estimates))
    reference = (
        (wald.degrees_of_freedom(fit), wald.inflation(fit))
        if isinstance(fit, GLMFit)
        else (None, np.ones(fit.status.shape, float_type(estimates)))
    )
    value, se, factors = map_lanes(of_one_fit, jax.tree.map(jnp.asarray, parts), fit.status.ndim)
    return Derived(value, se, factors, *reference)


def _propagate(jacobian: Array, covariance: _Covariance) -> tuple[Array, tuple[Array, Array]]:
    """Return the standard errors of values with this Jacobian, and two factors of their covariance."""
    outer, inner, known = covariance
    defined = jnp.any(known) & jnp.all(jnp.where(known[None], jnp.isfinite(jacobian), jacobian == 0), axis=1)
    left = jnp.where(defined[:, None], jacobian, 0)
    if outer is not None:
        left = left @ jnp.where(known[:, None], outer, 0)
    inner = jnp.where(known[:, None] & known[None] if outer is None else jnp.any(known), inner, 0)
    right = left @ inner if inner.ndim else left * inner
    variance = jnp.sum(left * right, axis=1)
    se = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return jnp.where(defined, se, jnp.nan), (jnp.where(defined[:, None], left, jnp.nan), right)
