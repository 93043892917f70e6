"""Moment matching: find the θ at which ∇A(θ) is a given mean."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.batching import vmapped_in_blocks
from expfam_jax._src.core.form import Form, expand
from expfam_jax._src.core.geometry import geometry
from expfam_jax._src.core.horizon import resistance
from expfam_jax._src.core.prior import FlatPrior
from expfam_jax._src.solve.implicit import implicit, shield
from expfam_jax._src.solve.newton import Expansion, Fence, Problem, newton
from expfam_jax._src.solve.status import Status, as_status, is_converged
from expfam_jax._src.special.matrices import factorise

_MAX_STEPS = 300
# Rounding in the mean may move θ by this share of itself, or of one observation's information.
_RESOLUTION = 5e-3


class Match(NamedTuple):
    """A flat θ, and how the search for it ended."""

    theta: Array
    status: Array
    steps: Array


class Target(NamedTuple):
    """The objective nobs · (A(θ) − ⟨θ, mean⟩), plus the prior's penalty on θ translated by `centre`."""

    form: Form
    mean: Array
    nobs: Array | float = 1.0
    prior: FlatPrior | None = None
    centre: Array | None = None

    def theta(self, point: Array) -> Array:
        """Return the flat θ at a point in the coordinates that are solved for.

        Those are the minimal ones and, under a prior, the null directions too, which it alone decides.
        """
        shape = geometry(self.form.definition)
        theta = shape.balance(shape.embed(point[: shape.rank]))
        return theta if self.prior is None else theta + shape.null.astype(point.dtype) @ point[shape.rank :]

    def size(self) -> int:
        """Return the number of coordinates that are solved for."""
        shape = geometry(self.form.definition)
        return shape.rank + (0 if self.prior is None else shape.null.shape[1])

    def penalty(self, theta: Array) -> Array | float:
        return 0.0 if self.prior is None else self.prior.penalty(self.form.translate(theta, self.centre))

    def expand(self, point: Array) -> Expansion:
        """Expand the objective, divided by the count so that one tolerance serves any amount of data."""
        shape = geometry(self.form.definition)
        whole = jnp.maximum(self.nobs, 1) if self.prior is not None else 1
        share = self.nobs / whole if self.prior is not None else 1

        def objective(point: Array) -> Array:
            z = point[: shape.rank]
            loss = shape.cumulant(self.form)(z) - jnp.sum(z * shape.restrict(self.mean))
            return share * loss + self.penalty(self.theta(point)) / whole

        return expand(objective, point)


def match(target: Target, valid: Array, constant: Array | None = None) -> Match:
    """Minimise `target`, differentiably.

    `constant` marks the statistics that never varied, if the mean came from data.
    """
    hook = target.form.definition.hooks.natural
    if hook is not None and target.prior is None:
        return _closed_form(hook, target, valid)

    search = _search if target.form.block is None else vmapped_in_blocks(_search, target.form.block)
    point, status, steps = search(lax.stop_gradient(target), valid, constant)
    converged = is_converged(status)
    live = shield(converged, target)
    return Match(live.theta(implicit(live.expand, point, converged)), status, steps)


def _search(target: Target, valid: Array, constant: Array | None) -> tuple[Array, Array, Array]:
    """Run Newton's method, and return the point, the status and the number of steps."""
    shape, dtype = geometry(target.form.definition), target.mean.dtype
    cumulant, mean = shape.cumulant(target.form), shape.restrict(target.mean)
    origin = shape.start(target.form, dtype)
    spare = (0, target.size() - shape.rank)
    noise = jnp.pad(epsilon(mean) * jnp.abs(mean), spare)

    # Data on the edge of the possible means have a constant statistic; data that merely lack digits do not.
    flat = target.prior is None
    on_edge = jnp.array(flat)
    if constant is not None:
        varies = jnp.diag(expand(target.form.cumulant, shape.embed(origin)).hessian) > 100 * epsilon(mean)
        on_edge &= jnp.any(constant & varies) | jnp.all(constant)

    def resist(step: Array) -> Array:
        move = step[: shape.rank] / jnp.max(jnp.abs(step))
        return jnp.where(on_edge, resistance(cumulant, origin, mean, move), 1)

    fence = Fence(
        lambda p: expand(cumulant, p[: shape.rank]).hessian[None], lambda step: step[None, : shape.rank]
    )
    problem = Problem(target.expand, noise, resist, fence=fence)
    point, status, steps, last, _ = newton(
        problem, jnp.pad(origin, spare), max_steps=_MAX_STEPS, tol=epsilon(mean) ** 0.75, valid=valid
    )

    short_of_digits = valid & (status != Status.NO_MLE.value) & ~_is_resolved(problem, point - last)
    status = jnp.where(short_of_digits, as_status(Status.STALLED), status)
    if constant is not None:
        status = jnp.where(valid & on_edge & ~is_converged(status), as_status(Status.NO_MLE), status)
    return point, status, steps


def _is_resolved(problem: Problem, point: Array) -> Array:
    """Return whether the mean and ∇A have enough digits to determine θ.

    ∇A may be a difference of larger terms, so its rounding is measured: by how it jumps between close points.
    """
    nudges = epsilon(point) * jnp.array([0, -61, 37, 103], point.dtype)
    points = point[None, :] * (1 + nudges[:, None])
    _, gradients, hessians = lax.map(problem.expand, points)
    jumps = gradients - gradients[:1] - (points - points[:1]) @ hessians[0]
    noise = jnp.maximum(problem.noise, jnp.max(jnp.abs(jumps), axis=0) / 2)
    spread = jnp.abs(factorise(hessians[0])[0]) @ noise
    return (spread @ noise <= _RESOLUTION**2) | jnp.all(spread <= _RESOLUTION * jnp.abs(point))


def _closed_form(hook: Callable[..., Array], target: Target, valid: Array) -> Match:
    def solve(form: Form, mean: Array) -> Array:
        return form.layout.ravel(form.call(hook, form.layout.unravel(mean))).astype(mean.dtype)

    fixed = lax.stop_gradient(target)
    found = solve(fixed.form, fixed.mean)
    exists = jnp.all(jnp.isfinite(found)) & fixed.form.in_domain(found)
    status = jnp.where(exists, as_status(Status.CONVERGED), as_status(Status.NO_MLE))
    status = jnp.where(valid, status, as_status(Status.INVALID_DATA))
    return Match(solve(*shield(exists & valid, (target.form, target.mean))), status, jnp.zeros((), jnp.int32))
