"""A family of positive numbers or counts, with a free probability of 0."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.base.backend import xp
from expfam_jax._src.canonical.definition import Definition, Natural
from expfam_jax._src.canonical.form import Form, portable
from expfam_jax._src.canonical.support import Counts, ZeroOrPositive, ends_of, value_of
from expfam_jax._src.combinators.parts import CACHE_SIZE, Part, unused_name, with_signature
from expfam_jax._src.combinators.supports import narrowed
from expfam_jax._src.combinators.truncate import bounded
from expfam_jax._src.family import distribution, free
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.family.fit import params_of
from expfam_jax._src.special.logspace import logsumexp, sigmoid


def hurdle(family: Family) -> Family:
    """Build a hurdle family, which models the zeros separately from the positive values (Mullahy, 1986).

    An observation is 0 with probability `p_zero`, and otherwise follows `family` given that x > 0.

    >>> fit = ef.hurdle(ef.families.Exponential()).fit([0, 0, 0, 1.0, 3.0])
    >>> round(float(fit.params["p_zero"]), 10), round(float(fit.params["rate"]), 10)
    (0.6, 0.5)

    Args:
        family: an `ef.Family` of counts or of positive numbers.

    Returns:
        An `ef.Family` whose statistic is a pair: the original T(x), set to 0 at x = 0, and whether x is 0.
        Its θ is the pair (θ₊, φ). Its `A` is log(exp A₊(θ₊) + exp φ), where A₊ is that of the positive part.
    """
    form = form_of(family)
    definition = form.definition
    end, _ = ends_of(definition.support) or (-1, None)
    low = concrete(form.hyper[end]) if isinstance(end, str) else end
    if definition.event_shape or (low is not None and np.any(np.less(low, 0))):
        raise ValueError(
            f"hurdle takes a family of single counts or positive numbers, which {definition.label} is not. "
            "Declare its support, as in support=ef.support.Counts(), or use ef.truncate(family, low=0)."
        )
    return with_zero(definition).with_hyper(**family.hyper)._replace({}, family._unset)


@functools.lru_cache(CACHE_SIZE)
def with_zero(definition: Definition) -> Family:
    """Return the hurdle of this definition, at its example hyperparameters."""
    part, zero, support = Part(definition), unused_name("p_zero", definition), definition.support
    # A family of counts is truncated below at 1. A continuous one already gives 0 no probability.
    positive_part, bound = part, {}
    if isinstance(support, Counts):
        positive_part = Part(bounded(definition, ("low",))._form.definition)
        bound = {unused_name("low", definition): np.float32(1)}

    def positive(hyper: Mapping[str, Any]) -> Form:
        return positive_part.form({**hyper, **bound})

    def split(theta: Natural, hyper: Mapping[str, Any]) -> tuple[Form, Array, Array]:
        """Return the positive part, its flat θ, and the log odds of 0."""
        form, flat = positive(hyper), definition.layout.ravel(theta[0])
        return form, flat, theta[1] - form.cumulant(flat)

    def off_zero(x: Array, hyper: Mapping[str, Any]) -> Array:
        """Replace 0, where the positive part's `T` and `h` may be infinite, by a value in its support."""
        low, high = (value_of(end, hyper) for end in ends_of(support) or ())
        inside = jnp.maximum(low, 1) if bound else jnp.minimum(low + 1, (low + high) / 2)
        return jnp.where(x == 0, jax.lax.stop_gradient(inside), x).astype(x.dtype)

    def statistic(x: Array, /, **hyper: Array) -> Natural:
        terms = part.statistic(off_zero(x, hyper), hyper)
        return jax.tree.map(lambda term: jnp.where(x == 0, 0, term), terms), x == 0

    def cumulant(theta: Natural, /, **hyper: Array) -> Array:
        return logsumexp(jnp.stack([positive(hyper).cumulant(definition.layout.ravel(theta[0])), theta[1]]))

    def sample(key: Array, theta: Natural, /, **hyper: Array) -> Array:
        (form, flat, log_odds), keys = split(theta, hyper), jax.random.split(key)
        is_zero = jax.random.bernoulli(keys[0], sigmoid(log_odds))
        return jnp.where(is_zero, 0, distribution.sample(form, flat, keys[1]))

    def to_params(theta: Natural, /, **hyper: Array) -> dict[str, Array]:
        return part.apply(params_of, hyper, theta[0]) | {zero: sigmoid(split(theta, hyper)[2])}

    def from_params(**given: Array) -> Natural:
        theta, p = part.from_params(given), given[zero]
        return theta, jnp.log(p) - jnp.log1p(-p) - split((theta, 0), given)[2]

    def from_free(z: Array, /, **hyper: Array) -> Natural:
        theta = free.from_free(part.form(hyper), z[:-1])
        return theta, z[-1] + positive(hyper).cumulant(theta)

    def to_free(theta: Natural, /, **hyper: Array) -> tuple[Array, Array]:
        return part.apply(free.to_free, hyper, theta[0]), split(theta, hyper)[2]

    hooks: dict[str, Any] = {"to_params": to_params, "from_free": from_free, "to_free": to_free}
    if positive_part.definition.is_computed or not free.is_closed(definition):
        hooks |= {"from_free": portable(from_free), "to_free": portable(to_free)}
    if definition.hooks.from_params:
        signature = inspect.signature(with_signature(from_params, [part]))
        extra = inspect.Parameter(zero, inspect.Parameter.KEYWORD_ONLY)
        vars(from_params)["__signature__"] = inspect.Signature([*signature.parameters.values(), extra])
        hooks["from_params"] = from_params
    if not bound:
        hooks["sample"] = sample
    if definition.domain:
        hooks["domain"] = lambda theta, /, **hyper: part.apply(Form.in_domain, hyper, theta[0])
    if positive_part.definition.is_computed:
        vars(cumulant)["derivatives"] = lambda hyper, theta, order: _mixture_cumulants(
            positive(hyper).derivatives(theta[:-1], order), theta[-1]
        )

    def contains(x: Array, hyper: Mapping[str, Any]) -> Array:
        return (x == 0) | part.form(hyper).in_support(x)

    base_support = Counts(0, support.last) if isinstance(support, Counts) else ZeroOrPositive()
    family = Family(
        T=statistic,
        A=cumulant,
        log_h=lambda x, /, **hyper: jnp.where(x == 0, 0, part.form(hyper).log_base(off_zero(x, hyper))),
        support=narrowed(base_support, contains, 0, f"as far as {definition.label} does", part.ends()),
        init=(part.start(), 0.0),
        hyper=part.example(),
        name=f"hurdle {definition.name or 'Family'}",
        **hooks,
    )
    family._form.definition.remember(with_zero, definition)
    return family


def _mixture_cumulants(positive: tuple[Array, ...], phi: Array) -> tuple[Array, ...]:
    """Return the hurdle's `A` and up to three derivatives, from those of A₊ by the chain rule."""
    value, *rest = positive
    terms = [xp.logaddexp(value, phi)]
    p, q = xp.exp(value - terms[0]), xp.exp(phi - terms[0])
    if len(rest) >= 1:
        terms.append(xp.append(p * rest[0], q))
        slope = xp.append(rest[0], -1.0)
    if len(rest) >= 2:
        fisher, square = xp.pad(rest[1], (0, 1)), xp.outer(slope, slope)
        terms.append(p * fisher + p * q * square)
    if len(rest) >= 3:
        mixed = fisher[:, :, None] * slope + fisher[:, None] * slope[:, None] + slope[:, None, None] * fisher
        terms.append(p * xp.pad(rest[2], (0, 1)) + p * q * (mixed + (q - p) * square[:, :, None] * slope))
    return tuple(terms)
