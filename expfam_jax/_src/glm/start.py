"""Where a GLM's iterations begin: as near as the design allows to the fit that ignores X."""

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.core.form import expand
from expfam_jax._src.regression.design import Dense, Design
from expfam_jax._src.regression.likelihood import Likelihood, Rows
from expfam_jax._src.regression.minimize import minimize
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.special.matrices import factorise

_POOLED_STEPS = 300
_MOST_ROUNDS = 60


def pooled_fit(likelihood: Likelihood, valid: Array) -> Solution:
    """Fit one predictor to all rows, ignoring the offset. The mean row is sufficient for that."""
    weights, rows = likelihood.weights(), likelihood.rows
    total = jnp.where(valid, jnp.sum(weights), 1)
    trials = None if rows.trials is None else jnp.sum(weights * rows.trials)[None] / total
    one = Rows(jnp.sum(weights[:, None] * rows.statistic, axis=0)[None] / total, trials=trials)
    design = Dense(jnp.ones((1, 1), weights.dtype), likelihood.response.size)
    pooled = Likelihood(likelihood.response, one, likelihood.anchor)
    return minimize(design, pooled, None, likelihood.anchor, max_steps=_POOLED_STEPS, valid=valid)[0]


def nearest_coefficients(
    design: Design, likelihood: Likelihood, penalty: Array | None, target: Array
) -> Array:
    """Return coefficients whose predictors, offset included, are near `target` in every row, and valid.

    This is least squares. While some rows fall outside the domain, their weights are raised.
    """
    design, likelihood, penalty, target = lax.stop_gradient((design, likelihood, penalty, target))
    weights, offset, size = likelihood.weights(), likelihood.rows.offset, len(target)
    wanted = jnp.broadcast_to(target, (len(weights), size)) - (0 if offset is None else offset)

    def solve(weights: Array) -> Array:
        gram = design.gram(weights[:, None, None] * jnp.eye(size, dtype=target.dtype)[None])
        return factorise(gram if penalty is None else gram + penalty)[0] @ design.rmatvec(
            weights[:, None] * wanted
        )

    if not likelihood.response.geometry.bounded:
        coef = solve(weights)
        return jnp.where(jnp.isfinite(coef), coef, 0)

    def outside(response: Response, eta: Array, _: Array) -> Array:
        value, _, curvature = expand(response.cumulant, eta)
        inside = jnp.isfinite(value) & jnp.all(jnp.diag(curvature) >= 0)
        if response.geometry.folded:
            # No value shows a fold, so stay within the distance that cannot reach one.
            gap = eta - target
            inside &= gap @ expand(response.cumulant, target).hessian @ gap <= 0.8
        return ~inside

    def reweigh(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rounds, weights, _, _ = state
        coef = solve(weights)
        bad = likelihood.each(outside, design.matvec(coef)) & (weights > 0)
        return rounds + 1, jnp.where(bad, 2 * weights, weights), coef, jnp.any(bad)

    first = jnp.int32(0), weights, jnp.zeros(design.size, target.dtype), jnp.array(True)
    coef = lax.while_loop(lambda state: state[3] & (state[0] < _MOST_ROUNDS), reweigh, first)[2]
    return jnp.where(jnp.isfinite(coef), coef, 0)
