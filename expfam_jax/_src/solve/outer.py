"""The outer optimiser, which minimises a function of a fit over the fit's hyperparameters.

It is the Newton loop in logarithmic coordinates, with a limit on the step. If the loss has no Hessian to
give, BFGS estimates one. `solve.nuisance` runs it on a profile likelihood, and `regression.tuning` on an
evidence or a held-out loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import only_if
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.solve.newton import Solution, newton_with_memory
from expfam_jax._src.solve.steps import Problem, TrustRegion
from expfam_jax._src.special.matrices import factorise, identity_outside

MAX_STEPS = 200
# No coordinate of a `Chart` moves further than this in one step.
_LONGEST_STEP = 2.0
# A slope below this may mean that the loss is approaching an asymptote.
_TAIL = 0.02
_RIDGES = np.append(0, 2 * 4.0 ** np.arange(-14, 1))


class Chart(NamedTuple):
    """Coordinates in which a step of 1 is moderate, whatever the units. A vector of them is a `place`.

    A parameter that is `signed` keeps its sign and moves on a log scale. The others move on a sinh scale.
    """

    origin: Array
    signed: Array

    def parameters(self, place: Array) -> Array:
        return xp.where(self.signed, self.origin * xp.exp(place), self.origin + xp.sinh(place))

    def slope(self, place: Array) -> Array:
        """Return the derivative of `parameters`."""
        return xp.where(self.signed, self.origin * xp.exp(place), xp.cosh(place))


class Trial(NamedTuple):
    """The loss and its derivatives at one place of a chart."""

    place: Array
    point: Array
    """The inner fit's optimum, from which the next inner fit starts."""
    value: Array
    gradient: Array
    hessian: Any
    noise: Array
    """The rounding error in the gradient, or NaN where it was not measured."""
    at_kink: Array
    """Whether a single parameter is at a kink where the slope changes sign, as at a median."""

    @classmethod
    def unknown(cls, place: Array, point: Array) -> "Trial":
        """Return a start for `optimise`, at which the loss has not been evaluated."""
        unknown, identity = xp.full_like(place, xp.nan), xp.eye(len(place), dtype=place.dtype)
        return cls(
            place, point, xp.full((), xp.inf, place.dtype), unknown, identity, unknown, xp.array(False)
        )

    @property
    def flat(self) -> Array:
        """The parameters in which the loss is flat, or changes by less than its rounding error."""
        eps, slope, curvature = epsilon(self.value), xp.abs(self.gradient), xp.diag(self.hessian)
        # Rare events give true slopes far below eps, so a larger one counts as 0 only within measured noise.
        negligible = xp.minimum(10 * self.noise + _least_slope(slope), eps**0.25)
        # A small slope that is about to grow marks the start of a long descent, not its end.
        decaying = curvature >= slope / 4 - 3 * self.noise - eps
        return (
            (xp.maximum(slope, self.noise) <= negligible) & (xp.abs(curvature) <= 4 * negligible) & decaying
        )

    @property
    def fixed(self) -> Array:
        """The parameters that have no useful curvature, and so do not move."""
        return self.flat | self.at_kink

    def free_expansion(self) -> Expansion:
        """Return the expansion in the free parameters, with gradient 0 and unit curvature in the others."""
        fixed = self.fixed
        return Expansion(
            self.value, xp.where(fixed, 0, self.gradient), identity_outside(~fixed, self.hessian)
        )


def optimise(
    evaluate: Callable[[Array, Array], Trial],
    start: Trial,
    *,
    patience: int,
    max_steps: Array | int = MAX_STEPS,
    tol: Any = None,
    valid: Array | bool = True,
    guess: Callable[[Array], Array] | None = None,
) -> tuple[Solution, Trial]:
    """Minimise the loss from `start`. Return the loop's solution, and the last trial that it accepted.

    Args:
        evaluate: (a place, a nearby inner optimum) → the loss there.
        start: a `Trial.unknown`, or the result of an earlier descent that is to be resumed.
        patience: how many trial points in a row may be rejected.
        max_steps: as for `newton`.
        tol: as for `newton`. It is required with `guess`.
        valid: as for `newton`.
        guess: the first gradient → the diagonal of a first Hessian. Pass it if `evaluate` gives no Hessian.
    """

    def model(place: Array, memory: tuple[Trial, Array]) -> tuple[Expansion, tuple[Trial, Array]]:
        last, last_hessian = memory

        def advance() -> Trial:
            here = evaluate(place, last.point)
            return here if guess is None else here._replace(hessian=_bfgs(last, here, guess))

        here = only_if(xp.any(place != last.place) | (last.value == xp.inf), advance, last)
        value, gradient, hessian = here.free_expansion()
        if guess is not None:
            hessian, decrement = limit_step(gradient, hessian)
            # An estimated Hessian does not converge as the true one does, so the loop's test may never pass.
            # A zero gradient and an unchanged Hessian tell the loop that there is no more to gain.
            done = (decrement <= tol) & (value <= last.value + tol + 64 * epsilon(value) * xp.abs(value))
            gradient, hessian = xp.where(done, 0, gradient), xp.where(done, last_hessian, hessian)
        elif len(place) == 1:
            hessian = _scalar_curvature(xp.abs(gradient[0]), hessian[0, 0])[None, None]
        else:
            hessian, _ = limit_step(gradient, _positive_definite(gradient, hessian))
        return Expansion(value, gradient, hessian), (here, hessian)

    problem = Problem(model, xp.zeros_like(start.place), exact_hessian=False, patience=patience)
    # A trust region watches the curvature, which an estimate cannot show. The values must then be checked.
    problem = problem._replace(nonconvex=True) if guess else problem._replace(trust_region=TrustRegion())
    solution, (end, _) = newton_with_memory(
        problem, start.place, (start, start.hessian), max_steps=max_steps, tol=tol, valid=valid
    )
    return solution, end


def limit_step(gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """Scale a positive definite Hessian up until its Newton step is short. Also return the decrement."""
    step = factorise(hessian)[0] @ gradient
    excess = xp.maximum(1, xp.max(xp.abs(step)) / _LONGEST_STEP)
    return excess * hessian, gradient @ step / excess


def _bfgs(last: Trial, here: Trial, guess: Callable[[Array], Array]) -> Array:
    """Update the last Hessian by BFGS, with Powell's damping to keep it positive definite."""
    displacement, change = here.place - last.place, here.gradient - last.gradient
    expected = last.hessian @ displacement
    curvature, observed = displacement @ expected, displacement @ change
    share = xp.where(observed < 0.2 * curvature, 0.8 * curvature / (curvature - observed), 1)
    change = share * change + (1 - share) * expected
    hessian = last.hessian + xp.outer(change, change) / (displacement @ change)
    hessian = hessian - xp.outer(expected, expected) / curvature
    definite = (curvature > 0) & xp.all(
        factorise(hessian)[1] > 100 * epsilon(change) * xp.abs(xp.diag(hessian))
    )
    hessian = xp.where(definite, hessian, last.hessian)
    return xp.where(last.value == xp.inf, xp.diag(guess(here.gradient)), hessian)


def _positive_definite(gradient: Array, hessian: Array) -> Array:
    """Add a ridge that makes the Hessian positive definite, if it is not. The largest of `_RIDGES` does."""
    diagonal = xp.diag(xp.sum(xp.abs(hessian), axis=1) + xp.abs(gradient))
    ridges = xp.asarray(_RIDGES, hessian.dtype)
    enough = xp.map(lambda ridge: xp.all(factorise(hessian + ridge * diagonal)[1] > 0), ridges)
    # The least ridge may leave the Hessian nearly singular, so twice that is taken.
    return hessian + 2 * xp.take(ridges, xp.argmax(enough)) * diagonal


def _scalar_curvature(slope: Array, curvature: Array) -> Array:
    """Return the curvature for which Newton's method takes a suitable step in a single parameter.

    Near a limit the loss is a·u + b·u² in u = exp(−distance), and no Newton step on that is longer than 1. So
    where the slope is small, step to the minimum in u, or take a long step if the linear term alone describes
    the loss.
    """
    ratio, tail = curvature / slope, (slope < _TAIL) & (slope > 0)
    length = xp.minimum(-xp.log1p(-1 / (ratio - 1)), _LONGEST_STEP)
    length = xp.where(ratio > 2, length, _LONGEST_STEP)
    # A long step stops while the slope is still large enough to reveal a minimum that it has passed.
    long_step = xp.clip(xp.log(slope / (_least_slope(slope) / 2)), 1, -xp.log(epsilon(slope)) / 5)
    length = xp.where(xp.abs(ratio - 1) < 0.1, long_step, length)
    return xp.where(tail & (ratio < 100), slope / length, xp.maximum(curvature, slope / _LONGEST_STEP))


def _least_slope(like: Array) -> float:
    return max(epsilon(like) / 16, 2e-12)
