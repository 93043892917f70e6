"""Cheaper expansions for a batch that shares its design, where each pass over the rows is what takes time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.batching import in_any_lane
from expfam_jax._src.core.form import expand
from expfam_jax._src.regression.design import Shared

if TYPE_CHECKING:
    from expfam_jax._src.regression.objective import Objective


def shortened(objective: "Objective", model: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Return `model`, which expands the objective, with less work if the design is shared.

    Under the canonical link the statistics enter the value through one sum, which is taken once. And while
    only the intercept is set, as at the start, all rows have one mean and one variance.
    """
    design, likelihood, penalty = objective.design, objective.likelihood, objective.penalty
    if not (isinstance(design, Shared) and objective.convex and objective.factorised):
        return model
    weights, rows = likelihood.weights()[:, None], likelihood.rows
    seen = design.rmatvec(weights * rows.statistic)

    def at_any_point(coef: Array) -> tuple[Array, Array, Array]:
        total = likelihood.total(lambda response, eta, _: response.cumulant(eta), design.matvec(coef))
        return total + coef @ (penalty.times(coef) / 2 - seen), *model(coef)[1:]

    if design.width > 1 or rows.offset is not None or rows.trials is not None:
        return at_any_point
    sums, gram, first = design.rmatvec(weights), design.gram(weights[:, None]), design.matrix[:, 0]

    def at_level(coef: Array) -> tuple[Array, Array, Array]:
        value, mean, variance = expand(likelihood.response.cumulant, coef[:1] * first[0])
        pull = penalty.times(coef)
        value = jnp.sum(weights) * value + coef @ (pull / 2 - seen)
        return value, mean * sums - seen + pull, variance * gram + penalty.matrix(len(coef))

    constant = jnp.all(first == first[0])
    return lambda coef: lax.cond(
        in_any_lane(jnp.any(coef[1:] != 0) | ~constant), at_any_point, at_level, coef
    )
