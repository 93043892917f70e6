"""Fit hyperparameters together with θ, by maximising their profile likelihood."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete, epsilon
from expfam_jax._src.base.backend import jit_if_traced, xp
from expfam_jax._src.base.batching import map_in_turn, only_if
from expfam_jax._src.base.compiling import compiled, padded_blocks
from expfam_jax._src.base.derivatives import derivatives, with_jacobian
from expfam_jax._src.base.progress import Tick
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import number
from expfam_jax._src.canonical.definition import Layout
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.geometry import geometry
from expfam_jax._src.canonical.running import weights_of
from expfam_jax._src.canonical.summary import block_rows, log_likelihood, summarize
from expfam_jax._src.family.construction import as_list
from expfam_jax._src.matching.solver import match
from expfam_jax._src.matching.target import Target
from expfam_jax._src.solve import nuisance
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.solve.newton import newton
from expfam_jax._src.solve.profile import Derivatives, Joint, eliminate
from expfam_jax._src.solve.status import Status, as_status, is_converged
from expfam_jax._src.solve.steps import Problem, TrustRegion
from expfam_jax._src.special.matrices import inverse_and_logdet, smallest_relative_pivot

_MOST_PARAMETERS = 256
# Steps in θ do not read the data, so they are cheap. Many may be needed, since a change in a power of x can
# move θ by hundreds of orders of magnitude.
_INNER_STEPS = 1000
# Gradients are differenced at these multiples of a step, with these weights, to fourth order.
_STENCIL = np.array([[-2.0, -1, 1, 2], [1 / 12, -2 / 3, 2 / 3, -1 / 12]])


class JointOptimum(NamedTuple):
    """The maximum over θ and the hyperparameters. θ is flat, and is that of the centred data."""

    hyper: dict[str, Array]
    theta: Array
    status: Array
    steps: Array
    smooth: Array | bool = True
    """Whether the optimum is a differentiable function of the inputs."""
    cov: Array | None = None
    """The joint covariance of θ and then the hyperparameters."""
    se: dict[str, Array] | None = None


def read_names(form: Form, estimate: Any) -> tuple[str, ...]:
    """Return the hyperparameters that `estimate=` names, sorted. Raise for one that cannot be estimated."""
    definition, shapes = form.definition, dict(form.definition.hyper_shapes)
    names = as_list(estimate)
    for name in names:
        if not isinstance(name, str) or name not in shapes:
            raise ValueError(
                f"estimate names {name!r}, but the hyperparameters of {definition.label} are {list(shapes)}. "
                "θ and the usual parameters are always estimated."
            )
        if name in dict(definition.hyper_layouts):
            raise ValueError(
                f"estimate takes arrays, but {name!r} is a tree of them. Name each in hyper, or take "
                f"jax.grad of family.with_hyper({name}=...).fit(x).loglik and use an optimiser."
            )
        if definition.support is not None and name in definition.support._hyper_names():
            raise ValueError(
                f"{name!r} is an end of the support of {definition.label}, so a gradient cannot find it. "
                f"Set it from the data, as in family.with_hyper({name}=x.min()) for a lower end, "
                "or fit at several values and compare their loglik."
            )
    names = sorted(set(names))
    if names and (size := form.layout.size + count(form, names)) > _MOST_PARAMETERS:
        raise ValueError(
            f"θ and {', '.join(names)} have {size:,} entries; estimate= takes at most {_MOST_PARAMETERS}. "
            "Take jax.grad of fit.loglik in the hyperparameters, and use an optimiser."
        )
    return tuple(names)


def count(form: Form, names: Iterable[str]) -> int:
    """Return the number of entries in these hyperparameters."""
    shapes = dict(form.definition.hyper_shapes)
    return sum(math.prod(shapes[name]) for name in names)


@pytree
class _Likelihood(Joint):
    """The likelihood of a sample, as a function of θ's coordinates and the flattened hyperparameters."""

    is_cheap = True

    names: tuple[str, ...] = static()
    target: Target
    x: Any
    weights: Any
    prior_share: Array | float = 1.0
    """The fraction of the prior's penalty that these rows carry, when the rows are split into blocks."""

    @property
    def layout(self) -> Layout:
        chosen = {name: self.target.form.hyper[name] for name in self.names}
        return Layout.of(chosen)

    @property
    def normaliser(self) -> Array:
        """The divisor of the loss, about n, which lets one tolerance serve any amount of data."""
        nobs = xp.stop_gradient(xp.asarray(self.target.nobs))
        return nobs if self.target.prior is None else xp.maximum(nobs, 1)

    def at(self, hyper: Array) -> Target:
        """Return the moment-matching problem at these flattened hyperparameters."""
        form = self.target.form
        return self.target._replace(form=Form(form.hyper | self.layout.unravel(hyper), form.definition))

    def loss(self, point: Array, hyper: Array) -> Array:
        """Return the negative log-likelihood plus the prior's penalty, per observation."""
        target = self.at(hyper)
        theta = target.theta(point)
        loglik = log_likelihood(target.form, theta, target.centre, self.x, self.weights)
        return (self.prior_share * target.penalty(theta) - loglik) / self.normaliser

    def units(self, point: Array) -> Array:
        """Return the size of each entry, or 1 where it is 0, so that the scale of θ does not matter."""
        return xp.stop_gradient(xp.where(point == 0, 1, xp.abs(point)))

    @compiled
    @jit_if_traced
    def _differentiate(self, point: Array, hyper: Array) -> Derivatives:
        units, zero = self.units(point), xp.zeros_like(point)

        @jax.jit  # Traced once for both its uses.
        def gradients(move: Array, hyper: Array) -> tuple[Array, Array, Array]:
            value, (by_point, by_hyper) = jax.value_and_grad(self.loss, (0, 1))(point + units * move, hyper)
            return value, units * by_point, by_hyper

        # The blocks are computed separately, so that an overflow in the point's block spoils no other.
        in_hyper = with_jacobian(functools.partial(gradients, zero))
        (value, by_point, by_hyper), (_, cross, hyper_hessian) = in_hyper(hyper)
        point_hessian = jax.jacfwd(lambda move: gradients(move, hyper)[1])(zero)
        return Derivatives(value, by_point, by_hyper, hyper_hessian, cross, point_hessian)

    def derivatives(self, point: Array, hyper: Array) -> Derivatives:
        """Return the derivatives of `loss`. The host sums them over blocks of rows."""
        if not xp.on_host:
            return self._differentiate(point, hyper)
        blocks = padded_blocks(self.x, weights_of(self.x, self.weights), block_rows(self.target.form))
        parts = (_Likelihood(self.names, self.target, *block, 1 / len(blocks)) for block in blocks)
        return jax.tree.map(lambda *terms: sum(terms), *(part._differentiate(point, hyper) for part in parts))

    def divider(self, point: Array, hyper: Array, here: Derivatives) -> Callable[[Array], Array]:
        """Return the product with the inverse Hessian in the point, which is NaN if rounding hides that."""
        size, eps, hessian = len(point), epsilon(point), here.point_hessian
        fixed, point, hyper = xp.stop_gradient((self, point, hyper))

        def slope(move: Array) -> Array:
            moved = point + self.units(point) * move
            return fixed.derivatives(moved, hyper).by_point * (self.units(point) / self.units(moved))

        def differenced() -> Array:
            step, (multiples, weights) = eps**0.2 / 4, _STENCIL.astype(point.dtype)
            slopes = map_in_turn(slope, xp.kron(step * multiples[:, None], xp.eye(size, dtype=point.dtype)))
            return (weights @ slopes.reshape(len(weights), -1)).reshape(size, size) / step

        # Autodiff forms 1 / point², which leaves the range of floats long before the point does.
        hessian = only_if(
            ~(xp.all(xp.isfinite(hessian)) & xp.all(xp.diag(hessian) > 0)), differenced, hessian
        )
        inverse = xp.where(
            smallest_relative_pivot(hessian) > eps**0.75, inverse_and_logdet(hessian)[0], xp.nan
        )
        return lambda columns: inverse @ columns

    def reported(self, joint_point: Array) -> Array:
        """Map a joint point to the θ of the uncentred data, followed by the hyperparameters."""
        point, hyper = xp.split(joint_point, [self.target.size()])
        return xp.concatenate(
            [self.at(hyper).form.translate(self.target.theta(point), self.target.centre), hyper]
        )

    def solve(self, nearby: Array, hyper: Array, tick: Tick) -> Array:
        """Return the best point for these hyperparameters, starting from `nearby`, or NaN on failure."""
        if tick is not None:
            tick()
        target = self.at(hyper)
        form, minimal = target.form, geometry(target.form.definition)
        running = summarize(form, self.x, self.weights)._statistics
        target = target._replace(mean=running.mean)
        if (
            form.definition.hooks.natural is not None
            and target.prior is None
            and minimal.rank == len(running.mean)
        ):
            point, status, *_ = match(target, running.valid)
        else:
            padding = (0, target.size() - minimal.rank)
            usable = xp.isfinite(form.cumulant(target.theta(nearby))) & xp.all(xp.isfinite(nearby))
            start = xp.where(usable, nearby, xp.pad(minimal.start(form, nearby.dtype), padding))
            noise = xp.pad(epsilon(start) * xp.abs(minimal.restrict(running.mean)), padding)
            problem, tol = Problem(target.expand, noise, trust_region=TrustRegion()), epsilon(start) ** 0.75
            point, status, *_ = newton(problem, start, max_steps=_INNER_STEPS, tol=tol, valid=running.valid)
        return xp.where(is_converged(status), point, xp.nan)


def fit_hyperparameters(
    names: tuple[str, ...],
    target: Target,
    x: Array,
    weights: Array | None,
    valid: Array,
    constant: Array,
    tick: Tick,
) -> JointOptimum:
    """Maximise the likelihood over θ and the named hyperparameters, with implicit derivatives.

    `constant` flags the statistics that are the same in every row, as for `match`.
    """
    size, fixed = target.size(), _Likelihood(names, *xp.stop_gradient((target, x, weights)))
    start = fixed.layout.ravel([fixed.target.form.hyper[name] for name in names])
    solve = functools.partial(fixed.solve, tick=tick)
    solution = nuisance.search(fixed, solve, xp.full(size, xp.nan, start.dtype), start, valid)
    on_edge = xp.all(constant) | (xp.any(constant) & (solution.steps == 0))
    no_mle = valid & on_edge & ~is_converged(solution.status) & (target.prior is None)
    status = xp.where(no_mle, as_status(Status.NO_MLE), solution.status)

    converged = is_converged(status)
    likelihood = _Likelihood(names, *stop_gradient_unless(converged, (target, x, weights)))
    point, hyper = nuisance.differentiable(likelihood, solution, xp.ones(size, bool))
    identity = xp.eye(size + len(hyper), dtype=start.dtype)
    inverse = eliminate(likelihood, point, hyper).solve(~solution.fixed, identity) / likelihood.normaliser
    without_rows = _Likelihood(names, likelihood.target, None, None)
    _, jacobian = derivatives(_Likelihood.reported, without_rows, xp.append(point, hyper), 1, vector=True)
    jacobian = jacobian * xp.append(likelihood.units(point), xp.ones_like(hyper))[None]
    cov = xp.where(converged, jacobian @ inverse @ jacobian.T, xp.nan)
    known = converged & ~solution.fixed
    se = xp.where(known, xp.sqrt(xp.where(known, xp.diag(inverse)[size:], 1)), xp.nan)
    hyper, se = likelihood.layout.unravel(hyper), likelihood.layout.unravel(se)
    return JointOptimum(hyper, target.theta(point), status, solution.steps, solution.smooth, cov, se)


def safe_unit(form: Form, x: Array, weights: Array | None, estimating: bool) -> Array:
    """Return the hyperparameter `unit`, or the data's geometric mean if a power of x / `unit` could overflow.

    The power is taken to be at most a few times 1 / sd(log x) when it is being estimated.
    """
    form, x, weights = xp.stop_gradient((form, x, weights_of(x, weights)))
    unit, counts = form.hyper["unit"], xp.expand_dims(weights, range(1, x.ndim)) * ((x > 0) & xp.isfinite(x))
    logs, share = xp.log(xp.where(counts > 0, x, unit) / unit), counts / xp.sum(counts)
    centre, limit = xp.sum(share * logs), math.log(xp.finfo(x.dtype).max) / 3
    typical = xp.full(form.definition.event_shape, unit * xp.exp(centre), x.dtype)
    risky = xp.max(xp.abs(xp.log(xp.abs(form.statistic(typical))))) > limit
    if estimating:
        spread = xp.sqrt(xp.sum(share * (logs - centre) ** 2))
        risky = risky | (
            (3 * xp.abs(centre) > limit * spread) & (spread > epsilon(x) ** 0.75 * (1 + xp.abs(centre)))
        )
    return xp.where(risky, xp.exp(centre), 1) * unit


def explain(form: Form, names: tuple[str, ...], status: Status) -> str:
    """Say why the search for these hyperparameters failed. `form` holds their last values."""
    last = ", ".join(f"{name}={number(concrete(form.hyper[name]))}" for name in names)
    how = "ran out of steps" if status == Status.MAX_STEPS else "stalled"
    dtype = form.hyper[names[0]].dtype
    widen = " or use float64" if dtype == xp.float32 else ""
    return (
        f"The estimate {how} at {last}. The likelihood may rise without end there, have a kink or an edge, "
        "or be flat because θ or another hyperparameter can compensate: then fix the value with "
        f"with_hyper, or estimate fewer. If T(x) overflows or loses digits in {dtype}, divide the data by "
        f"their median{widen}. Starting nearer the answer, with with_hyper, can also help."
    )
