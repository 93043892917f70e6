"""Continue A as a straight line where its formula overflows, but its slope has long since settled.

log(1 + exp θ) is the usual case: it is inf beyond θ = 709, and autodiff gives it curvature 1 beyond 355.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.core.definition import Definition, closes_over_tracer, compile_on_host, studied

_SETTLED = [20.0, 30.0]
_FAR = [60.0, 400.0, 1000.0]


def with_straight_tails(definition: Definition, cumulant: Callable[[Array], Array], theta: Array) -> Array:
    """Return `cumulant(theta)`, from its tangent where a broken tail is straight to rounding."""
    low, high = _broken_tails(definition)
    if not (low or high):
        return cumulant(theta)
    reach = 4 - math.log(epsilon(theta))
    beyond = (low & (theta < -reach)) | (high & (theta > reach))
    edge = jnp.where(beyond, jnp.where(theta < 0, -reach, reach), theta)
    value, rise = jax.jvp(cumulant, (edge,), (jnp.where(beyond, theta - edge, 0),))
    return value + rise


@studied
def _broken_tails(definition: Definition) -> tuple[bool, bool]:
    """Return whether a scalar A needs this as θ → −∞, and as θ → +∞."""
    # A number of trials only scales A. Any other hyperparameter might move its tails.
    if not definition.layout.is_scalar or any(name != "trials" for name, _ in definition.hyper_shapes):
        return False, False

    def derivatives(thetas: Array, hyper: dict[str, Array]) -> Array:
        def at(theta: Array) -> Array:
            cumulant = jax.value_and_grad(lambda t: definition.evaluate_A(t[None], hyper))
            (value, mean), (_, variance) = jax.jvp(cumulant, (theta,), (jnp.ones_like(theta),))
            return jnp.stack([value, mean, variance])

        return jax.vmap(at, out_axes=1)(thetas)

    thetas = np.array(_SETTLED + _FAR)
    if definition.domain is not None or closes_over_tracer(definition, derivatives, thetas.shape):
        return False, False
    evaluate = compile_on_host(definition, derivatives, thetas.shape)

    def broken(sign: int) -> bool:
        values, means, variances = evaluate(sign * thetas)
        with np.errstate(invalid="ignore"):
            slack, finite = 1e-5 * abs(means[0]), np.isfinite(values + means + variances)
            level = finite & (np.abs(means - means[0]) < slack)
        straight = level & (np.abs(variances) < slack)
        return bool(straight[: len(_SETTLED)].all() and (level | ~finite).all() and not straight.all())

    return broken(-1), broken(1)
