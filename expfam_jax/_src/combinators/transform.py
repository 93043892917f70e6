"""A change of variable."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, run_now
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.snapshot import Snapshot, snapshot
from expfam_jax._src.canonical.definition import Function, Natural, accepts, wanted
from expfam_jax._src.canonical.form import Form, portable
from expfam_jax._src.canonical.support import Counts, Interval, Support, ends_of
from expfam_jax._src.canonical.trees import Layouts, layouts_of, taking_trees, unpacked
from expfam_jax._src.combinators.bijection import Bijection, check_on_probes, make_bijection
from expfam_jax._src.combinators.parts import (
    CACHE_SIZE,
    Part,
    has_safe_natural,
    kl,
    natural,
    unused_name,
)
from expfam_jax._src.combinators.supports import Region, describe, narrowed
from expfam_jax._src.family import distribution
from expfam_jax._src.family.construction import read_hyper
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.solve.implicit import stop_row_gradient_unless


def transform(
    family: Family,
    forward: Function,
    inverse: Function,
    support: Support | None = None,
    *,
    hyper: Mapping[str, Any] | None = None,
) -> Family:
    """Build the family of y = forward(x), where x follows `family` and `forward` is one-to-one.

    >>> log_normal = ef.transform(ef.families.Normal(), jnp.exp, jnp.log, ef.support.Positive())
    >>> round(float(log_normal.fit(jnp.exp(jnp.array([1.0, 2.0, 6.0]))).params["mean"]), 10)
    3.0

    Args:
        family: any `ef.Family`.
        forward: a function from one x to y, written with `jax.numpy`.
        inverse: a function from one y to x. Calls that pass the same two function objects share compiled
            code, but new lambdas compile again.
        support: the set of all y. It is needed if `family` declares none, or if y lies on a simplex or is a
            positive-definite matrix. `cdf`, `quantile`, `expect` and `truncate` need it too, unless x is
            continuous between fixed ends.
        hyper: further hyperparameters, passed by keyword to whichever of the two functions names them.

    Returns:
        An `ef.Family` with the same θ, `A` and usual parameters. Its statistic is T(inverse(y)). Its base
        measure gains the Jacobian of `inverse`, unless x is a count.
    """
    form, layouts = form_of(family), layouts_of(hyper or {})
    added = read_hyper(hyper or {}, layouts)
    for name, function in {"forward": forward, "inverse": inverse}.items():
        if not callable(function):
            raise TypeError(f"{name} is {function!r}, but must be a function, as in {name}=jnp.exp.")
    if support is not None and not isinstance(support, Support):
        raise TypeError(f"support is {support!r}, but must be an instance such as ef.support.Positive().")
    for name in added:
        if unused_name(name, form.definition) != name:
            raise ValueError(f"{form.definition.label} already uses the name {name!r}. Choose another.")
        if not (accepts(forward, name) or accepts(inverse, name)):
            raise TypeError(f"Neither function takes {name!r}. Name it, as in forward=lambda x, {name}: ...")

    forward, inverse = taking_trees(forward, layouts), taking_trees(inverse, layouts)
    examples = {name: np.zeros(value.shape) for name, value in added.items()}
    forward = snapshot(forward, np.zeros(form.definition.event_shape), **wanted(forward, examples))
    y = forward.result if isinstance(forward, Snapshot) else np.zeros(form.definition.event_shape)
    inverse = snapshot(inverse, y, **wanted(inverse, examples))
    shapes = tuple((name, value.shape) for name, value in sorted(added.items()))
    bijection = make_bijection(form.definition, forward, inverse, support, shapes)
    check_on_probes(bijection, form.hyper | added)
    transformed = mapped(form.definition, forward, inverse, support, shapes, layouts=layouts)
    return transformed._replace(form.hyper | added, family._unset)


def mapped(*relation: Any, layouts: Layouts = ()) -> Family:
    """Return the family for these arguments of `make_bijection`. A saved one is rebuilt by this call."""
    family = _transformed(make_bijection(*relation), layouts)
    family._form.definition.remember(mapped, *relation, layouts=layouts)
    return family


@functools.lru_cache(CACHE_SIZE)
def _transformed(bijection: Bijection, layouts: Layouts) -> Family:
    definition, part = bijection.definition, Part(bijection.definition)
    support = _support(bijection)

    def change_variable(function: Function, y: Array, hyper: Mapping[str, Any], *theta: Array) -> Array:
        """Evaluate a log density of x at inverse(y), and add the log Jacobian."""
        inside = _reaches(hyper, y, bijection=bijection, counts=isinstance(support, Counts))
        (hyper, theta), y = stop_row_gradient_unless(inside, (hyper, theta), y)
        x, log_jacobian = _x_and_log_jacobian(hyper, y, bijection=bijection)
        return xp.where(inside, function(part.form(hyper), *theta, x) + log_jacobian, -np.inf)

    def log_prob(theta: Natural, y: Array, /, **hyper: Array) -> Array:
        return change_variable(Form.log_density, y, hyper, definition.layout.ravel(theta))

    def sample(key: Array, theta: Natural, /, **hyper: Array) -> Array:
        x = part.apply(distribution.sample, hyper, theta, key)
        return bijection.to_y(x.astype(jax.tree.leaves(theta)[0].dtype), hyper)

    def dispersed(eta: Array, dispersion: Array, /, **hyper: Array) -> Natural:
        hook: Any = definition.hooks.dispersed
        return part.form(hyper).call(hook, eta, dispersion)

    optional = {
        "domain": definition.domain and part.lift(Form.in_domain),
        "init": definition.init and definition.layout.unravel(np.array(definition.init)),
        "natural": part.lift(natural) if has_safe_natural(definition) else None,
        "dispersed": definition.hooks.dispersed and dispersed,
        "entropy": _entropy(bijection, support),
    }
    arguments: dict[str, Any] = optional | part.parameter_hooks()
    mark = portable if definition.is_computed else lambda hook: hook
    return Family(
        T=lambda y, /, **hyper: part.statistic(bijection.to_x(y, hyper), hyper),
        A=part.cumulant(),
        log_h=lambda y, /, **hyper: change_variable(Form.log_base, y, hyper),
        support=support,
        event_shape=bijection.shape,
        hyper=unpacked(bijection.example_hyper, definition.hyper_layouts + layouts),
        name=f"transformed {definition.name or 'Family'}",
        log_prob=mark(log_prob),
        kl=mark(part.lift(kl)),
        sample=sample,
        pathwise=True,
        default_link=definition.hooks.default_link,
        **arguments,
    )


@row_function
def _reaches(hyper: Mapping[str, Any], y: Array, *, bijection: Bijection, counts: bool) -> Array:
    # A long sum over counts is approximated by an integral, which evaluates the density between them.
    return bijection.reaches(jnp.round(y) if counts else y, hyper)


@row_function
def _x_and_log_jacobian(hyper: Mapping[str, Any], y: Array, *, bijection: Bijection) -> tuple[Array, Array]:
    return bijection.to_x(y, hyper), bijection.log_jacobian(y, hyper)


@row_function
def _log_jacobian_at(hyper: Mapping[str, Any], x: Array, *, bijection: Bijection) -> Array:
    return bijection.log_jacobian(bijection.to_y(x, hyper), hyper)


def _support(bijection: Bijection) -> Support:
    """Return the support of y, which is the image of x's support under `forward`."""
    definition, ends = bijection.definition, Part(bijection.definition).ends()
    description = f"what forward makes of {describe(definition.label, definition.support)}"
    if (support := bijection.support or _between_ends(bijection)) is None:
        return Region(bijection.reaches, bijection.shape, description, ends, bijection.moves)
    return narrowed(support, bijection.reaches, len(bijection.shape), f"among {description}", ends)


def _between_ends(bijection: Bijection) -> Interval | None:
    """Return the image of a continuous scalar x's range, if its ends are fixed, or else None."""
    ends = ends_of(bijection.definition.support)
    single = bijection.shape == bijection.definition.event_shape == () and bijection.moves.size
    if ends is None or not single or bijection.hyper_shapes or any(isinstance(end, str) for end in ends):
        return None
    low, high = np.array(ends, float)
    inner = np.clip(np.linspace(-3, 3, 16), low, high)
    x = cast(np.concatenate([[low, high], inner]), float_type())
    y = run_now(jax.vmap(lambda one: bijection.to_y(one, {})), x)(x)
    low, high = np.sort(y[:2])
    return Interval(low, high) if low < high and np.all((y >= low) & (y <= high)) else None


def _entropy(bijection: Bijection, support: Support) -> Function | None:
    """Return an entropy hook that computes H(y) = H(x) − E[log |dx/dy|].

    It is None if the Jacobian varies, and either y can be integrated over directly or x cannot.
    """
    definition, part = bijection.definition, Part(bijection.definition)
    constant = bijection.has_constant_jacobian()
    if not constant and not (isinstance(support, Region) and definition.is_integrable):
        return None

    def log_jacobian(_: Form, hyper: Mapping[str, Any], x: Array) -> Array:
        return _log_jacobian_at(hyper, x, bijection=bijection)

    def entropy(theta: Natural, /, **hyper: Array) -> Array:
        if constant:
            x = xp.zeros(definition.event_shape, jax.tree.leaves(theta)[0].dtype)
            mean = _log_jacobian_at(hyper, x, bijection=bijection)
        else:
            (mean,) = part.apply(distribution.expectation, hyper, theta, log_jacobian, hyper)
        return part.apply(distribution.entropy, hyper, theta) - mean

    return portable(entropy)
