"""Apply a kernel fit to new rows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype

from expfam_jax._src.base.arrays import as_numbers, cast, concrete, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.base.labels import check_column_names, check_row_order
from expfam_jax._src.base.lookup import first_true
from expfam_jax._src.base.memory import check_memory
from expfam_jax._src.base.precision import data_epsilon
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.canonical.observations import read_observations
from expfam_jax._src.family.family import Family
from expfam_jax._src.glm.faults import explain
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.screening import screen
from expfam_jax._src.kernel import integrals
from expfam_jax._src.kernel.covariance import across
from expfam_jax._src.kernel.draws import draw_normal
from expfam_jax._src.kernel.dual import DualPosterior
from expfam_jax._src.kernel.features import BLOCK_ENTRIES
from expfam_jax._src.kernel.inputs import read_row_values
from expfam_jax._src.kernel.model import KernelModel
from expfam_jax._src.kernel.points import from_origin, read_points
from expfam_jax._src.kernel.primal import PrimalPosterior
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import mark_failure, stop_gradient_unless
from expfam_jax._src.solve.status import Result, warn

LARGE_GRAM = 2**24
"""From this many entries of a Gram matrix, an accelerator is worth compiling for."""
DESIGNS = ("X", "covariates")
_NEUTRAL = {"offset": "offset=0 for none", "trials": "trials=1"}


@pytree
class KernelFields(Result):
    """A `KernelFit` without its methods."""

    family: Family
    """The family, with any hyperparameters that were estimated."""
    kernel: Any
    """The kernel, as tuned. From `fit_natural` it is a tuple."""
    dispersion: Array
    log_evidence: Array
    """log p(y), with the latent function integrated out. It is exact for `Normal()`."""
    labels: Array | None
    """Under `unlabelled="impute"`, each row's label."""
    nobs: Array
    status: Array
    steps: Array
    _posterior: DualPosterior | PrimalPosterior
    _centre: Array
    _origin: Array
    _model: KernelModel = static()
    _columns: tuple[int, ...] = static()
    _names: tuple = static(default=(None, None))
    _shift: Array | None = None
    """What `fit_natural` subtracted from y."""


def check_joint(numbers: int, dtype: np.dtype, rows: int) -> None:
    check_memory(numbers, dtype, f"The joint covariance of {rows:,} rows", "Pass fewer rows.")


def _read_new(fit: KernelFields, given: Data, scaled: bool = False, joint: bool = False) -> Data:
    """Check new rows.

    Args:
        scaled: whether the result depends on any offset and trials that the fit used.
        joint: whether the covariance between the rows must fit in memory.
    """
    fit._check_one()
    for name in fit._model.used:
        if scaled and name in _NEUTRAL and getattr(given, name) is None:
            raise ValueError(f"The fit used {name}, which changes this result. Pass it, or {_NEUTRAL[name]}.")
    if canonicalize_dtype(fit.dispersion.dtype) != fit.dispersion.dtype:
        with jax.ensure_compile_time_eval():
            if concrete(needs_float64(*jax.tree.map(xp.asarray, (fit._posterior, fit.dispersion)))):
                raise ValueError(
                    "This fit's noise is too small beside its kernel's variance for float32, in which jit, "
                    "vmap and grad work. Set jax_enable_x64, or call the method outside them."
                )
    if (given.X[1] is None) != (fit._columns[1] == 0):
        raise ValueError(
            f"The fit has {fit._columns[1]} covariates. Pass covariates= for new rows exactly if it has any."
        )
    check_row_order(**given._replace(X=given.X[0])._asdict(), covariates=given.X[1])
    X = read_points(given.X[0], "X")
    designs = X, np.zeros((len(X), 0), bool) if given.X[1] is None else read_points(given.X[1], "covariates")
    for name, value, design, count, known in zip(
        DESIGNS, given.X, designs, fit._columns, fit._names, strict=True
    ):
        if design.shape != (len(X), count):
            wanted = f"({'n' if name == 'X' else len(X)}, {count})"
            raise ValueError(f"{name} has shape {np.shape(value)}, but must be {wanted}: the fit's columns.")
        check_column_names(value, known, name)
    response, y = fit._model.response(fit.family), given.y
    if y is not None and len(y := read_observations(response.form, y, "y")) != len(X):
        raise ValueError(f"y has shape {y.shape}, but must have one entry for each of X's {len(X)} rows.")
    rows = read_row_values(fit.family, response, given, len(X))
    if joint:
        size = len(X) * response.base.layout.size
        check_joint(4 * size**2 + 3 * size * fit._posterior.entries, fit.dispersion.dtype, len(X))
    data = Data((from_origin(X, fit._origin), designs[1]), y, **rows)
    return cast(data, canonicalize_dtype(fit.dispersion.dtype))


def needs_float64(posterior: DualPosterior | PrimalPosterior, dispersion: Array) -> Array:
    """Return whether rounding the kernel to float32 would move the mean by more than the noise."""
    imprecise = xp.array(False)
    for kernel, points, weights in posterior.expansions():
        variance = xp.max(kernel._diagonal(points))
        rounding = np.finfo(np.float32).eps * xp.linalg.norm(variance * weights)
        imprecise = imprecise | (rounding > xp.sqrt(dispersion) + 1e-3 * xp.sqrt(variance))
    return imprecise


def _guarded(function: Callable[..., tuple[Any, Any]], *static_names: str) -> Callable[..., tuple[Any, Any]]:
    """Compile a function of a fit and its rows.

    Its derivatives are NaN if the fit failed, and its values are NaN if float32 is too imprecise for the fit.
    """

    @program(*static_names)
    @full_precision
    def run(fit: KernelFields, data: Data, *more: Any, **options: Any) -> tuple[Any, Any]:
        result, flags = function(*stop_gradient_unless(fit.converged, (fit, data)), *more, **options)
        if fit.dispersion.dtype == np.float32 or data_epsilon():  # It may have been fitted in float64.
            imprecise = needs_float64(*xp.stop_gradient((fit._posterior, fit.dispersion)))
            result = jax.tree.map(lambda part: xp.where(imprecise, xp.nan, part), result)
        return mark_failure(fit.converged, result, (fit._posterior, data)), flags

    return run


def _moments(fit: KernelFields, designs: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the mean and the covariance of each row's η, without the offset."""

    def block(rows: tuple[Array, Array]) -> tuple[Array, Array]:
        return fit._posterior.mean(*rows) + fit._centre[None], fit._posterior.covariance(*rows, False)

    return map_blocks(block, designs, max(256, block_size(2 * BLOCK_ENTRIES) // fit._posterior.entries))


def _to_theta(fit: KernelFields, response: Response) -> tuple[Any, np.ndarray]:
    """Return the map from η to the latent functions, and their directions that no data can inform.

    For example, K classes have K latent functions, and the posterior of their mean is its prior.
    """
    count = sum(response.base.layout.sizes[: len(fit._model.intercepts)])
    embedding = response.geometry.index[:count, None] == np.arange(response.size)
    unidentified = np.pad(response.redundant, ((0, count - len(response.redundant)), (0, 0)))
    unidentified = unidentified[:, : 0 if fit._model.as_parts(fit.kernel)[0] is None else None]
    dtype = fit.dispersion.dtype
    mix = (embedding - unidentified @ (unidentified.T @ embedding)).astype(dtype)
    if fit._shift is not None:
        mix = xp.vmap(response.base.translate, (1, None), 1)(xp.asarray(mix), fit._shift)
    return mix, unidentified.astype(dtype)


def _by_statistic(fit: KernelFields, response: Response, take: Callable[[slice, tuple], Array]) -> Any:
    layout, count = response.base.layout, len(fit._model.intercepts)
    ends = np.cumsum([0, *layout.sizes])
    return fit._model.as_given([take(slice(*ends[k : k + 2]), layout.shapes[k]) for k in range(count)])


def _latent(fit: KernelFields, data: Data, full: bool) -> tuple[Any, None]:
    response, X = fit._model.response(fit.family), data.X[0]
    (mean, covariance), (mix, unidentified) = _moments(fit, data.X), _to_theta(fit, response)
    if full:
        covariance = xp.einsum("ia,namb,jb->nimj", mix, fit._posterior.covariance(X, data.X[1], True), mix)
    else:
        covariance = xp.einsum("ia,nab,jb->nij", mix, covariance, mix)
    if unidentified.size:
        kernel = fit._model.as_parts(fit.kernel)[0]
        covariance = covariance + across(
            kernel._gram(X, X) if full else kernel._diagonal(X), unidentified @ unidentified.T
        )
    mean, covariance = mean @ mix.T, covariance + 0 * fit._centre[0]

    def covariance_of(entries: slice, shape: tuple) -> Array:
        if full:
            return covariance[:, entries, :, entries].reshape(len(X), *shape, len(X), *shape)
        return xp.maximum(xp.diagonal(covariance, axis1=1, axis2=2)[:, entries], 0).reshape(len(X), *shape)

    means = _by_statistic(fit, response, lambda entries, shape: mean[:, entries].reshape(len(X), *shape))
    return (means, _by_statistic(fit, response, covariance_of)), None


def _sample(fit: KernelFields, data: Data, key: Array, shape: tuple[int, ...]) -> tuple[Any, None]:
    response, X, keys = fit._model.response(fit.family), data.X[0], jax.random.split(key)
    mean, (mix, unidentified) = _moments(fit, data.X)[0], _to_theta(fit, response)

    count, covariance = math.prod(shape), fit._posterior.covariance(X, data.X[1], True)
    draws = draw_normal(keys[0], covariance.reshape(mean.size, mean.size), (count,))
    draws = (mean[None] + draws.reshape(count, *mean.shape)) @ mix.T
    if unidentified.size:
        prior = fit._model.as_parts(fit.kernel)[0]._gram(X, X)
        draws = draws + xp.einsum(
            "skn,ik->sni", draw_normal(keys[1], prior, (count, unidentified.shape[1])), unidentified
        )

    def take(entries: slice, event: tuple) -> Array:
        return draws[..., entries].reshape(*shape, len(X), *event)

    return _by_statistic(fit, response, take), None


def _integrate(
    fit: KernelFields, data: Data, *more: Any, integral: Callable[..., Array]
) -> tuple[Array, Any]:
    """Return `integral` for each row, which rows' means leave the domain, and whether the data are valid."""
    response, (mean, covariance) = fit._model.response(fit.family), _moments(fit, data.X)
    usable = xp.all(xp.isfinite(xp.hstack(data.X)), axis=1)
    valid = xp.array(True)
    if data.y is not None:
        valid = screen(response, data._replace(weights=None), usable, False).valid
    if data.offset is not None:
        offset = data.offset.reshape(len(mean), response.width)
        mean = mean + xp.pad(offset, ((0, 0), (0, response.size - response.width)))
    dispersion = xp.broadcast_to(fit.dispersion, len(mean)) / (1 if data.weights is None else data.weights)

    def one(mean: Array, covariance: Array, dispersion: Array, trials: Any, y: Any) -> tuple[Array, Array]:
        row = integrals.Row.of(response.with_trials(trials), mean, covariance, dispersion)
        inside = row.is_inside(mean)
        observed = () if y is None else (y if fit._shift is None else y - fit._shift,)
        value = integral(stop_gradient_unless(inside, row), *more, *observed)
        if y is None and fit._shift is not None:  # The value is a mean of y, or has the ends of an interval.
            value = value + fit._shift.reshape(fit._shift.shape + (1,) * (value.ndim - fit._shift.ndim))
        return xp.where(inside & valid, value, xp.nan), ~inside & xp.all(xp.isfinite(mean))

    rows = mean, covariance, dispersion, data.trials, data.y
    block = max(1, block_size(BLOCK_ENTRIES) // (4 * integrals.count_nodes(response.size) * response.size))
    # If `A` has a quadrature, each row repeats it at every node, so a CPU takes one row at a time.
    values, outside = map_blocks(lambda rows: xp.vmap(one)(*rows), rows, 1 if response.form.block else block)
    return values, (xp.stop_gradient(outside), valid)


_LATENT, _SAMPLE = _guarded(_latent, "full"), _guarded(_sample, "shape")
_INTEGRATE = _guarded(_integrate, "integral")


def latent(fit: KernelFields, given: Data, full: bool) -> Any:
    return _LATENT(fit, _read_new(fit, given, joint=full), full=full)[0]


def sample_latent(fit: KernelFields, given: Data, key: Array, shape: tuple[int, ...]) -> Any:
    return _SAMPLE(fit, _read_new(fit, given, joint=True), key, shape=shape)[0]


def integrate(
    integral: Callable[..., Array], fit: KernelFields, given: Data, *more: Any, scaled: bool = True
) -> Array:
    """Return `integral(row, *more, y)` for each row. Outside `jit`, raise for a bad y and warn of NaN."""
    data, dtype = _read_new(fit, given, scaled), canonicalize_dtype(fit.dispersion.dtype)
    values, (outside, valid) = _INTEGRATE(fit, data, *cast(more, dtype), integral=integral)
    if concrete(valid) is not None and not valid:
        raise ValueError(
            explain(fit._model, fit._model.response(fit.family), Data(None), data, 0, dtype, DESIGNS)
        )
    for (row,) in first_true(outside):
        warn(
            f"{int(outside.sum()):,} predictions are NaN, the first at row {row}: the latent mean leaves "
            f"the domain of {fit.family._form.definition.label}. "
            "Predict nearer to the data, or shorten the lengthscale.",
            RuntimeWarning,
        )
    return values


def log_share(probabilities: Array, mask: Any) -> Array:
    """Return the log of each row's total probability over the labels that the mask allows."""
    mask = as_numbers(mask, "y")
    known = concrete(mask)
    if mask.shape != probabilities.shape or (known is not None and not np.isin(known, (0, 1)).all()):
        raise ValueError(
            f"y has shape {mask.shape}, but must be ({len(probabilities)},), "
            f"or a mask of 0 and 1 with shape {probabilities.shape}."
        )
    return xp.log(xp.sum(probabilities * cast(mask, probabilities.dtype), axis=1))
