"""The quantities that follow from `A`, each written for one flat θ."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import program
from expfam_jax._src.canonical.definition import Natural
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.geometry import geometry
from expfam_jax._src.canonical.observations import obeys_constraints
from expfam_jax._src.family import distribution
from expfam_jax._src.matching.indicators import is_matrix_free
from expfam_jax._src.matching.solver import match
from expfam_jax._src.matching.target import Target
from expfam_jax._src.solve.implicit import mark_failure, stop_row_gradient_unless
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.special.products import inner


class WithA(NamedTuple):
    """A function's result, and any A(θ) that it computed on the way, which `Checked` then reuses."""

    result: Any
    A: Array | None


@dataclasses.dataclass(frozen=True)
class Checked:
    """Wrap a function of θ so that it gives NaN outside the domain, and also returns which θ are outside."""

    function: Callable[..., Any]
    num_thetas: int
    """How many of the arguments after the form are natural parameters."""

    def __call__(self, form: Form, *args: Array) -> tuple[Any, tuple[Array, ...]]:
        thetas = xp.stop_gradient(args[: self.num_thetas])
        # A NaN θ, such as that of a failed fit in a batch, gives NaN without being rejected.
        rejected = tuple(~form.in_domain(theta) & ~xp.any(xp.isnan(theta)) for theta in thetas)
        result = self.function(form, *args)
        result, A = result if isinstance(result, WithA) else (result, None)
        invalid = xp.any(xp.isnan(xp.stack([form.cumulant(theta) for theta in thetas]) if A is None else A))

        def mask(value: Array) -> Array:
            return xp.where(invalid, xp.nan if jnp.issubdtype(value.dtype, jnp.floating) else -1, value)

        return jax.tree.map(mask, result), rejected


def log_prob(form: Form, theta: Array, x: Array) -> WithA:
    inside, outside = form.in_support(x), xp.where(xp.any(xp.isnan(x)), xp.nan, -xp.inf)
    (form, theta), x = stop_row_gradient_unless(inside, (form, theta), x)
    A = form.cumulant(theta) if form.definition.hooks.log_prob is None else None
    return WithA(xp.where(inside, form.log_density(theta, x, A), outside), A)


def statistic(form: Form, x: Array) -> Natural:
    return form.layout.unravel(form.statistic(x))


def moments(form: Form, theta: Array) -> WithA:
    A, mean = form.derivatives(theta, 1)
    return WithA(form.layout.unravel(mean), A)


def cross_entropy(form: Form, theta: Array, mean: Array) -> WithA:
    A = form.cumulant(theta)
    return WithA(A - inner(theta, mean), A)


@dataclasses.dataclass(frozen=True)
class Cumulant:
    """The derivative ∇ᵏA with respect to θ flattened. Unlike a closure, equal orders share compiled code."""

    order: int

    def __call__(self, form: Form, theta: Array) -> WithA:
        cumulants = form.derivatives(theta, self.order)
        return WithA(cumulants[-1].reshape(()) if form.layout.is_scalar else cumulants[-1], cumulants[0])


def draw(form: Form, theta: Array, key: Array, index: Array) -> Array:
    """Return the draw with this index. With JAX's default generator, its key is `split(key, n)[index]`."""
    return distribution.sample(form, theta, jax.random.fold_in(key, index))


@program("count", "dtype", tiny=2)
def uniforms(key: Array, *, count: int, dtype: np.dtype) -> Array:
    """Return the uniform draws that `draw` inverts, for a family with no sampler."""
    indices = jnp.arange(count, dtype=np.uint32)
    return jax.vmap(lambda index: distribution.uniform(jax.random.fold_in(key, index), dtype))(indices)


def natural(form: Form, mean: Array) -> tuple[Natural, Array]:
    """Return the θ with these moments, and whether one was found.

    On the boundary of the moments' range, a `natural` hook may give an infinite θ, which is accepted.
    """
    valid = xp.all(xp.isfinite(mean))
    closed = form.definition.hooks.natural is not None
    if not (closed or is_matrix_free(form)) and geometry(form.definition).null.size:
        valid = valid & obeys_constraints(*xp.stop_gradient((form, mean)))
    theta, status, *_ = match(Target(form, mean), valid)
    solved = is_converged(status) | (closed & valid & ~xp.any(xp.isnan(theta)) & form.in_domain(theta))
    theta = mark_failure(is_converged(status), xp.where(solved, theta, xp.nan), (form, mean))
    return form.layout.unravel(theta), solved
