"""The saturated model, from A alone: for one row, the predictor whose mean is that row's own statistic."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.regression.likelihood import expand_loss
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, newton
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Fence, Problem

_MAX_STEPS = 400


def saturate(response: Response, eta: Array, statistic: Array, anchor: Array) -> Array:
    """Return the saturated predictor, searching from the fitted one; NaN if there is none.

    `anchor` is a moderate predictor. The fitted one may be so far out that its mean shows no direction.
    """
    # A count of 0 or a class label is matched only at infinity, which this distance equals to rounding.
    distance = 8 - math.log(eps := epsilon(eta))
    if (exact := response.exact_match(statistic, response.shortfall(statistic), distance)) is not None:
        return exact[0]
    fixed, start, target, anchor = lax.stop_gradient((response, eta, statistic, anchor))
    mean, folded = jax.grad(fixed.cumulant), fixed.geometry.folded

    def matches(point: Array, tolerance: Array | float) -> Array:
        value, found = jax.value_and_grad(fixed.cumulant)(point)
        return jnp.isfinite(value) & jnp.all(jnp.isfinite(point) & (jnp.abs(found - target) <= tolerance))

    far = distance * jnp.sign(target - mean(anchor))
    on_edge = matches(far, 4 * eps * jnp.maximum(1, jnp.abs(target))) & (not folded)
    guess = fixed.closed_form(target)
    if guess is None:
        guess = _power_law_guess(mean, start, target) if len(eta) == 1 and not folded else start
    needed = ~(on_edge | matches(guess, 64 * eps * jnp.abs(target)))
    # XLA may round two copies of one test differently, so this choice has room to spare.
    guessed = matches(guess, eps**0.5 * jnp.abs(target))

    def loss(point: Array) -> Expansion:
        return expand_loss(fixed, point, target)

    def search() -> tuple[Array, Array]:
        fence = Fence(lambda point: loss(point).hessian[None], lambda step: step[None]) if folded else None
        problem = Problem(loss, eps * jnp.abs(target), fence=fence)
        # Far out in a tail there is no curvature to lead the way back.
        _, slope, curvature = loss(start)
        guided = jnp.all(jnp.abs(slope) <= 1e3 * jnp.diag(curvature) * jnp.maximum(1, jnp.abs(start)))
        origin = jnp.where(guided | folded, start, anchor)
        found = newton(problem, jnp.where(guessed, guess, origin), max_steps=_MAX_STEPS, valid=needed)
        # The search may end at infinity, where the loss either has a limit or falls without end.
        at_limit = (found.steps > 0) & (found.decrement <= eps**0.25)
        converged = is_converged(found.status)
        return jnp.where(converged | at_limit | guessed, found.point, jnp.nan), converged

    point, converged = only_if(needed, search, (jnp.where(guessed, guess, far), guessed & ~on_edge))
    response, statistic = shield(converged, (response, statistic))
    return implicit(lambda point: expand_loss(response, point, statistic), point, converged)


def _power_law_guess(mean: Callable[[Array], Array], start: Array, target: Array) -> Array:
    """Solve as if the variance were a power of the mean, which is exact for the commonest families."""

    def with_variance(point: Array) -> tuple[Array, Array]:
        return jax.jvp(mean, (point,), (jnp.ones_like(point),))

    (level, variance), (_, skew) = jax.jvp(with_variance, (start,), (jnp.ones_like(start),))
    rise, bend = jnp.log(target / level), 1 - skew / variance * level / variance
    straight = jnp.abs(bend) < 16 * epsilon(start)
    return start + level / variance * jnp.where(straight, rise, jnp.expm1(bend * rise) / bend)
