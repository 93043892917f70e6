"""Entropy, KL, expectations, the cdf and draws. Each uses the family's hook, or else a quadrature."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import traced, xp
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.base.lookup import namespace
from expfam_jax._src.canonical.definition import Definition, Layout, Unavailable, per_definition
from expfam_jax._src.canonical.divergence import checked_divergence
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.reparameterisation import at_fixed_level, is_continuous
from expfam_jax._src.canonical.space import INTEGRABLE
from expfam_jax._src.canonical.support import Counts, Finite, Graphs, Permutations, ZeroOrPositive
from expfam_jax._src.integrate import inversion, measure
from expfam_jax._src.integrate.grouping import group_size, map_distinct
from expfam_jax._src.solve.implicit import refuse_derivatives
from expfam_jax._src.special.products import inner
from expfam_jax._src.special.sums import error_limit

LANES = 512
"""How many quadratures a CPU takes at a time."""
EXPECTATION_LANES = 16
_DRAWS_AT_A_TIME = 4096
_NO_PATHWISE_DERIVATIVE = (
    "A vector is drawn by rejection, so it has no derivative. Differentiate expect instead, or stop the "
    "gradient of the draws and weight them by log_prob."
)


def refuse_atom(definition: Definition, lacks: str) -> None:
    """Raise if the family mixes a probability with a density."""
    if isinstance(definition.support, ZeroOrPositive):
        raise Unavailable(
            f"{definition.label} has no {lacks}. It has a probability at 0 as well as a density, and this "
            "takes only one or the other. Use draws from sample; log_prob at 0 gives that probability."
        )


def _require_support(definition: Definition, lacks: str, hook: str | None) -> None:
    refuse_atom(definition, lacks)
    definition.require_A()
    if not definition.is_integrable:
        choice = f"the hook {hook}, or " if hook else ""
        raise Unavailable(f"{definition.label} has no {lacks}. It needs {choice}{INTEGRABLE}.")


@per_definition
def _has_constant_base(definition: Definition) -> bool:
    """Return whether `h` ignores its argument, which `vmap` can tell."""
    hyper = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in definition.hyper_shapes}
    two = jax.ShapeDtypeStruct((2, *definition.event_shape), np.float32)
    try:
        with traced():
            jax.eval_shape(jax.vmap(Form.log_base, (None, 0), None), Form(hyper, definition), two)
    except ValueError:
        return False
    return True


def _space(form: Form, dtype: Any, smooth: bool) -> measure.Space:
    space = form.space(dtype)
    return space if smooth or isinstance(space, measure.Listed) else space._replace(scans=True)


def expectation(
    form: Form, theta: Array, function: Callable[..., Array], *args: Any, smooth: bool = True
) -> Array:
    """Return the mean of the vector `function(form, *args, x)`, which is written against `xp`.

    Unless it is `smooth`, the support is scanned finely for jumps and spikes.
    """

    def mean(form: Form, theta: Array, *args: Any) -> Array:
        space, density = _space(form, theta.dtype, smooth), form.measure(theta)[1]
        return measure.expectation(space, density, lambda x: function(form, *args, x))

    size = group_size(_space(form, theta.dtype, smooth), len(theta) + 1)
    return map_distinct(mean, (form, theta, *args), size)


def entropy(form: Form, theta: Array) -> Array:
    definition = form.definition
    if definition.hooks.entropy is not None:
        return form.hook("entropy", theta)
    if definition.hooks.log_prob is not None and definition.is_integrable and not definition.event_shape:
        return -expectation(form, theta, lambda form, theta, x: form.log_density(theta, x), theta)[0]
    value, mean = form.derivatives(theta, 1)
    if _has_constant_base(definition):
        base = form.log_base(xp.zeros(definition.event_shape, theta.dtype))
    else:
        _require_support(definition, "entropy, since E[log h] is unknown", "entropy=lambda theta: ...")
        (base,) = expectation(form, theta, lambda form, x: form.terms(x)[0])
    result = value - inner(theta, mean) - base
    rounding = epsilon(theta) * (xp.abs(value) + inner(xp.abs(theta), xp.abs(mean)) + xp.abs(base))
    return measure.or_nan(rounding <= error_limit(theta) * xp.maximum(1, xp.abs(result)), result)


def kl(form: Form, p: Array, q: Array) -> Array:
    if form.definition.hooks.kl is not None:
        return form.hook("kl", p, q)
    if form.sums_on_host(2):
        return checked_divergence(form.cumulant, p, q, form.derivatives)
    return _divergence(form, p, q)


@row_function
def _divergence(form: Form, p: Array, q: Array) -> Array:
    dtype = p.dtype if form.definition.rounding(p) == epsilon(p) else jnp.float32

    def cumulant(theta: Array) -> Array:
        return form.cumulant(theta.astype(p.dtype)).astype(dtype)

    return checked_divergence(cumulant, p.astype(dtype), q.astype(dtype)).astype(p.dtype)


def mean_log_ratio(form: Form, p: Array, q: Array) -> Array:
    """Return KL by quadrature. With a `log_prob` hook, that can keep digits that `A` loses."""
    means = expectation(form, p, lambda form, p, q, x: form.log_density(p, x) - form.log_density(q, x), p, q)
    return means[0]


@dataclasses.dataclass(frozen=True)
class Expectation:
    """E[f(x)], for an f that returns a pytree."""

    function: Callable[[Array], Any]

    def __call__(self, form: Form, theta: Array) -> Any:
        _require_support(form.definition, "expect; average f over draws from sample instead", None)
        with traced():
            shapes = jax.eval_shape(
                self.function, jax.ShapeDtypeStruct(form.definition.event_shape, theta.dtype)
            )
        if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(shapes)):
            raise TypeError("f returned complex numbers. Return their real and imaginary parts as a pair.")
        means = expectation(form, theta, lambda _, x: _flattened(x, function=self.function), smooth=False)
        return Layout.of(shapes).unravel(means)


@row_function
def _flattened(x: Array, *, function: Callable[[Array], Any]) -> Array:
    return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, x.dtype), function(x)))[0].astype(x.dtype)


def _for_each(function: Callable[..., Array], form: Form, theta: Array, value: Array, run: int = 0) -> Array:
    """Return `function(form, theta, value)`. On the host, the values that have one θ share its quadrature."""
    size = group_size(form.space(theta.dtype), len(theta))
    return map_distinct(function, (form, theta, value), size, run or 16 * size)


def cdf(form: Form, theta: Array, x: Array) -> Array:
    if form.definition.hooks.cdf is not None:
        return form.hook("cdf", theta, x=x)
    _require_support(form.definition, "cdf", "cdf=lambda theta, x: ...")

    def integrate(form: Form, theta: Array, x: Array) -> Array:
        return measure.cumulative(*form.measure(theta), x)

    return _for_each(integrate, form, theta, x)


def quantile(form: Form, theta: Array, q: Array) -> Array:
    if form.definition.hooks.quantile is not None:
        return xp.where((q >= 0) & (q <= 1), form.hook("quantile", theta, x=q), np.nan)
    _require_support(form.definition, "quantile", "quantile=lambda theta, q: ...")

    def invert(form: Form, theta: Array, q: Array) -> Array:
        return inversion.quantile(form.measure(theta), Form.measure(*xp.stop_gradient((form, theta))), q)

    return _for_each(invert, form, theta, q)


def uniform(key: Array, dtype: np.dtype) -> Array:
    """Draw from the open interval (0, 1)."""
    return jax.random.uniform(key, (), dtype) + float(jnp.finfo(dtype).eps) / 2


def draw_at(form: Form, theta: Array, level: Array) -> Array:
    """Turn a uniform draw `level` into a draw from the family, without derivatives."""

    def invert(form: Form, theta: Array, level: Array) -> Array:
        return inversion.invert(*form.measure(theta), level)

    form, theta = xp.stop_gradient((form, theta))
    return _for_each(invert, form, theta, level, _DRAWS_AT_A_TIME * (8 if form.definition.event_shape else 1))


def as_observation(form: Form, x: Any) -> Array:
    """Return a draw as an integer if the support has only those; then −1 stands for a failure or overflow."""
    support, integer = form.definition.support, jnp.result_type(int)
    largest = math.ldexp(1, jnp.iinfo(integer).bits - 1)
    values = np.array(support.values if isinstance(support, Finite) else np.nan)
    if not (
        isinstance(support, Counts | Graphs | Permutations)
        or np.all((values % 1 == 0) & (abs(values) < largest))
    ):
        return x
    return namespace(x).where(abs(x) < largest, x, -1).astype(integer)


def sample(form: Form, theta: Array, key: Array) -> Array:
    hooks = form.definition.hooks
    if hooks.sample is None and hooks.quantile is not None:
        return as_observation(form, quantile(form, theta, uniform(key, theta.dtype)))
    by_cdf = is_continuous(form.definition) and not (hooks.sample and hooks.pathwise)
    if hooks.sample is not None:
        source, at = xp.stop_gradient((form, theta)) if by_cdf else (form, theta)
        x = jnp.asarray(source.call(hooks.sample, key, form.layout.unravel(at)))
    else:
        _require_support(form.definition, "sampler", "sample=lambda key, theta: ...")
        x = as_observation(form, draw_at(form, theta, uniform(key, theta.dtype)))
        if form.definition.event_shape and not form.definition.is_discrete:
            return refuse_derivatives(_NO_PATHWISE_DERIVATIVE, x, (form, theta))
    return at_fixed_level(form, theta, x) if by_cdf and jnp.issubdtype(x.dtype, jnp.floating) else x
