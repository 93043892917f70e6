"""Give log Γ in a user's function derivatives that are quick to compile and to run.

JAX takes the second from Hurwitz's zeta function, which costs more than all the rest of a typical `A`.
Here both come from the recurrence, the asymptotic series and, for x < 0, the reflection formula
(Abramowitz and Stegun, sections 6.3 and 6.4).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from expfam_jax._src.base.polynomial import polynomial

_SHIFT = 10
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""The Bernoulli numbers B₂ to B₁₆."""


def _reflected(x: Array) -> tuple[Array, Array]:
    """Return x, or 1 − x if x is negative; and then an angle equal to πx modulo π, or else a harmless one."""
    return jnp.where(x < 0, 1 - x, x), jnp.pi * jnp.where(x < 0, x - jnp.round(x), 0.5)


def trigamma(x: Array) -> Array:
    """Return ψ′(x)."""
    z, angle = _reflected(x)
    inverse = 1 / (z + _SHIFT)
    value = inverse * (1 + inverse / 2 + polynomial((0, *BERNOULLI), inverse**2))
    value = value + sum((1 / (z + k)) ** 2 for k in range(_SHIFT))
    return jnp.where(x < 0, (jnp.pi / jnp.sin(angle)) ** 2 - value, value)


@jax.custom_jvp
def digamma(x: Array) -> Array:
    """Return ψ(x)."""
    z, angle = _reflected(x)
    inverse = 1 / (z + _SHIFT)
    series = polynomial((0, *(b / (2 * k) for k, b in enumerate(BERNOULLI, 1))), inverse**2)
    value = jnp.log(z + _SHIFT) - inverse / 2 - series - sum(1 / (z + k) for k in reversed(range(_SHIFT)))
    return jnp.where(x < 0, value - jnp.pi * jnp.cos(angle) / jnp.sin(angle), value)


log_gamma = jax.custom_jvp(lax.lgamma)
log_gamma.defjvp(lambda x, dx: (log_gamma(*x), dx[0] * digamma(*x)))
digamma.defjvp(lambda x, dx: (digamma(*x), dx[0] * trigamma(*x)))


def with_cheap_polygamma(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return the same function, in which each log Γ outside a nested program has these derivatives."""

    def replaced(equation: Any) -> Any:
        if equation.primitive is not lax.lgamma_p:
            return equation
        (call,) = jax.make_jaxpr(log_gamma)(equation.invars[0].aval).jaxpr.eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return ClosedJaxpr(closed.jaxpr.replace(eqns=list(map(replaced, closed.jaxpr.eqns))), closed.consts)
