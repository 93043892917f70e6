"""Decide whether data can have come from a family, and say why not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.arrays import Numbers, as_numbers
from expfam_jax._src.base.lookup import fetch, first_true
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.geometry import geometry
from expfam_jax._src.core.horizon import mean_limit
from expfam_jax._src.solve.implicit import shield, shield_row

FEW_STATISTICS = 4
"""Up to this many are taken one by one, since XLA does not vectorise along so short an axis."""

_COUNT_SUCCESSES = "Pass counts of successes, and their totals as trials."


def read_observations(form: Form, x: Any, name: str, leading: tuple[str, ...] = ("n",)) -> Any:
    """Return `x` as an array of observations under these leading axes."""
    x, event = as_numbers(x, name), form.definition.event_shape
    shape = np.shape(x)
    if len(shape) != len(leading) + len(event) or shape[len(leading) :] != event:
        wanted = ", ".join(map(str, leading + event)) + ("," if len(leading + event) == 1 else "")
        declare = (
            "" if event or form.definition.support is not None else ", or declare the family's event_shape"
        )
        remedy = "Drop the axis of length 1." if 1 in shape else f"Reshape it{declare}."
        if "trials" in form.hyper and shape[-1:] == (2,):
            remedy = _COUNT_SUCCESSES
        raise ValueError(
            f"{name} has shape {shape}, but for {form.definition.label} must be ({wanted}). {remedy}"
        )
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}, so there is nothing to fit.")
    return x


def check_one_distribution(form: Form, remedy: str) -> None:
    """Raise if the hyperparameters have leading axes, and so describe several families."""
    for name, shape in form.definition.hyper_shapes:
        if np.shape(form.hyper[name]) != shape:
            raise ValueError(
                f"The hyperparameter {name!r} has shape {np.shape(form.hyper[name])}, "
                f"but a fit needs one value, of shape {shape}. {remedy}"
            )


def is_weight(weights: Numbers) -> Any:
    """Return which entries can serve as weights."""
    return (weights >= 0) & (weights < np.inf)


def is_possible(form: Form, x: Array) -> Array:
    """Return whether one observation can be fitted, short of evaluating h."""
    form, x = lax.stop_gradient((form, x))
    statistic = form.statistic(x)
    possible = form.in_support(x) & _is_finite(statistic)
    return possible & _is_attainable(form, statistic) if form.definition.support is None else possible


def _is_finite(statistic: Array) -> Array:
    if len(statistic) > FEW_STATISTICS:
        return jnp.all(jnp.isfinite(statistic))
    return functools.reduce(jnp.logical_and, (jnp.isfinite(statistic[i]) for i in range(len(statistic))))


def has_mass(form: Form, x: Array) -> Array:
    """Return whether h(x) is positive and finite. A declared support is taken at its word."""
    if form.definition.support is not None:
        return jnp.array(True)
    return jnp.isfinite(lax.stop_gradient(form.log_base(x)))


def obeys_constraints(form: Form, statistic: Array) -> Array:
    """Return whether T(x) meets the equalities that a singular Fisher matrix implies: one-hots sum to 1."""
    shape = geometry(form.definition)
    if not shape.null.size:
        return jnp.array(True)
    null = shape.null.astype(statistic.dtype)
    mean = jax.grad(form.cumulant)(shape.embed(shape.start(form, statistic.dtype)))
    magnitude = (jnp.abs(statistic) + jnp.abs(mean)) @ jnp.abs(null) + 1e-3 * jnp.max(jnp.abs(statistic))
    return jnp.all(jnp.abs((statistic - mean) @ null) <= 1e-3 * magnitude)


def _is_attainable(form: Form, statistic: Array) -> Array:
    """Return whether T(x) is within the limits that A implies, which are all there is without a support."""
    shape, attainable = geometry(form.definition), obeys_constraints(form, statistic)
    if shape.rank == 1 and not shape.folded:
        for sign in (-1.0, 1.0):
            limit = mean_limit(shape.cumulant(form), shape.start(form, statistic.dtype), sign)
            excess = sign * (shape.restrict(statistic)[0] - limit)
            attainable &= ~(excess > 1e-5 * jnp.maximum(1, jnp.abs(limit)))
    return attainable


def where_possible(keep: Array, function: Callable[..., Array], *args: Any) -> Array:
    """Return `function(*args)` for one row, or 0 unless `keep`; a dropped row cannot spoil a gradient."""
    return jnp.where(keep, function(*shield(keep, args)), 0)


def kept_log_density(keep: Array, form: Form, theta: Array, x: Array) -> Array:
    """Return log p for one row, or 0 unless `keep`. Rows that share θ share the work on A."""
    (form, theta), x = shield_row(keep, (form, theta), x)
    return jnp.where(keep, form.log_density(theta, x), 0)


def explain_observation(form: Form, x: np.ndarray, where: str) -> str:
    """Say what is wrong with the observation `x`, which the user knows as `where`."""
    definition, remedy = form.definition, "Drop the row or give it weight 0."
    if "trials" in form.hyper:
        remedy = f"{_COUNT_SUCCESSES} Or drop the row, or give it weight 0."
    shown = number(x) if x.ndim else str(x)
    if not np.isfinite(x).all():
        return f"{where} is {shown}, but data must be finite in {x.dtype}. {remedy}"
    if definition.support is not None and not form.in_support(jnp.asarray(x)):
        known = "".join(
            f", and {name} is {number(form.hyper[name])}" for name in definition.support._hyper_names()
        )
        takes = definition.support._describe() + known
        if "trials" not in form.hyper and _is_one_past_the_classes(form, x):
            remedy = f"If the classes are numbered from 1, subtract 1. {remedy}"
        return f"{where} is {shown}, but {definition.label} takes {takes}. {remedy}"
    if not jnp.isfinite(form.statistic(jnp.asarray(x))).all():
        remedy += " If T merely overflows, rescale the data."
        return f"{where} is {shown}, where T of {definition.label} is not finite in {x.dtype}. {remedy}"
    reason = (
        "h is 0 or not finite there"
        if is_possible(form, jnp.asarray(x))
        else "no θ gives that T(x) as a mean"
    )
    return f"{where} is {shown}, which is outside the support of {definition.label}: {reason}. {remedy}"


def _is_one_past_the_classes(form: Form, x: np.ndarray) -> bool:
    inside = [bool(form.in_support(jnp.asarray(value))) for value in (0 * x, x - 1, x - 0.5)]
    return not x.ndim and inside == [True, True, False]


def raise_for_weights(weights: Numbers) -> None:
    """Raise for the first weight that is known to be none."""
    for index in first_true(~is_weight(weights)):
        raise ValueError(explain_weight(fetch(weights, index), entry("weights", index)))


def explain_weight(weight: np.ndarray, where: str) -> str:
    """Say what is wrong with a weight."""
    return f"{where} is {weight}, but weights must be finite and at least 0. Use 0 to leave a row out."
