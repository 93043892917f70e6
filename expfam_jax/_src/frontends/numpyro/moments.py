"""The mean and the variance of x itself, which need not be one of the statistics in `T`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.canonical.definition import Definition, call, per_definition
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.support import Circle
from expfam_jax._src.family.distribution import Expectation


@per_definition
def _entries_of_x(definition: Definition) -> slice | None:
    """Return the slice of the flattened `T(x)` that is x, or None if `T` does not return x unchanged."""
    x = np.zeros(definition.event_shape, np.float32)
    program = jax.make_jaxpr(lambda x, hyper: call(definition.T, hyper, x))(x, dict(definition.example_hyper))
    ends = np.cumsum([0, *definition.layout.sizes])
    parts = (k for k, part in enumerate(program.jaxpr.outvars) if part is program.jaxpr.invars[0])
    return next((slice(ends[k], ends[k + 1]) for k in parts), None)


def has_moments(definition: Definition) -> bool:
    return _entries_of_x(definition) is not None or definition.is_integrable


def needs_quadrature(definition: Definition) -> bool:
    return definition.A is None or _entries_of_x(definition) is None


def _resultant(form: Form, theta: Array) -> Array:
    return Expectation(lambda x: jnp.stack([jnp.sin(x), jnp.cos(x)]))(form, theta)


def mean(form: Form, theta: Array) -> Array:
    """Return E[x]; for angles, the mean direction."""
    if isinstance(form.definition.support, Circle):
        return jnp.arctan2(*_resultant(form, theta))
    if (entries := _entries_of_x(form.definition)) is None:
        return Expectation(lambda x: x)(form, theta)
    return jax.grad(form.cumulant)(theta)[entries].reshape(form.definition.event_shape)


def variance(form: Form, theta: Array) -> Array:
    """Return each entry's variance; for angles, 1 minus the length of the mean resultant."""
    if isinstance(form.definition.support, Circle):
        return 1 - jnp.linalg.norm(_resultant(form, theta), axis=0)
    if (entries := _entries_of_x(form.definition)) is None:
        centre = mean(form, theta)
        return Expectation(lambda x: (x - centre) ** 2)(form, theta)
    curvature = jax.hessian(lambda part: form.cumulant(theta.at[entries].set(part)))(theta[entries])
    return jnp.diag(curvature).reshape(form.definition.event_shape)
