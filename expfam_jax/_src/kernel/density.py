"""Estimate a density whose logarithm is a Gaussian process: log p(x) = f(x) − A(f) + log h(x)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base import progress
from expfam_jax._src.base.arrays import cast, concrete, epsilon, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import add_trees, choose
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.keys import read_key_or_none
from expfam_jax._src.base.labels import check_row_order
from expfam_jax._src.base.memory import check_memory
from expfam_jax._src.base.precision import eager, float_type
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import number, read_flag
from expfam_jax._src.canonical.observations import is_weight, raise_for_weights
from expfam_jax._src.canonical.support import Support, check_size
from expfam_jax._src.glm.inputs import read_rows
from expfam_jax._src.kernel.cholesky import Cholesky
from expfam_jax._src.kernel.covariance import unexplained
from expfam_jax._src.kernel.density_fit import DensityFit, deviations, read_sample
from expfam_jax._src.kernel.diagnosis import failure_advice, raise_for_kernels, tuning_advice
from expfam_jax._src.kernel.features import FeatureMap, choose_landmarks
from expfam_jax._src.kernel.grid import Base, as_points, contains, count_nodes, read_support
from expfam_jax._src.kernel.kernels import Kernel, read_kernel
from expfam_jax._src.kernel.laplace import MAX_STEPS, better_start
from expfam_jax._src.kernel.model import count_features
from expfam_jax._src.kernel.pairs import rows_gradient
from expfam_jax._src.kernel.points import check_rounding, column_spreads, screen_points
from expfam_jax._src.regression import tuning
from expfam_jax._src.regression.coupled import Coupled
from expfam_jax._src.regression.minimize import Limits, minimize, search
from expfam_jax._src.regression.penalty import Penalty, Ridge
from expfam_jax._src.solve.curvature import Curvature
from expfam_jax._src.solve.implicit import mark_failure, stop_gradient_unless
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, as_status, is_converged, warn
from expfam_jax._src.special.totals import log_total, softmax

_RANK = 128
# Besides the user's kernel, tuning starts from these multiples of the data's lengthscales.
_LENGTHS = (1.0, 0.3)
# The nodes are accepted if a finer and wider quadrature rule changes `A` by less than this.
_TOLERANCE = 1e-4


@pytree
class _Loss:
    """The negative log-likelihood, total · A(v) − ⟨statistic, v⟩, of the features' coefficients v.

    `A` is a quadrature. `features` has a row for each node, and `log_weights` includes log `h`.
    """

    statistic: Array
    total: Array
    features: Array
    log_weights: Array

    def masses(self, coef: Array) -> Array:
        """Return the probability that the density puts on each node."""
        return softmax(self.features @ coef + self.log_weights)

    def value_and_grad(self, coef: Array) -> tuple[Array, Array]:
        value = self.total * log_total(self.features @ coef + self.log_weights, 0) - self.statistic @ coef
        return value, self.total * self.masses(coef) @ self.features - self.statistic

    def precision(self, coef: Array) -> Array:
        """Return the posterior precision: the Hessian of the loss, plus the prior's identity matrix."""
        masses = self.masses(coef)
        centred = self.features - (masses @ self.features)[None]
        return self.total * (masses[:, None] * centred).T @ centred + xp.eye(len(coef), dtype=coef.dtype)

    def recession_slope(self, step: Array) -> Array:
        return xp.ones((), step.dtype)


@pytree
class _DenseCriterion(Coupled):
    """A criterion that forms its whole Hessian, which is affordable because the coefficients are few."""

    loss: _Loss

    def curvature(self, coef: Array) -> Curvature:
        return Curvature.of(self.loss.precision(coef))


@pytree
class _Task:
    """The parts of the problem that stay the same while the kernel is tuned."""

    points: Array
    weights: Array
    base: Base
    rule: tuple[Array, Array]
    landmarks: Array
    valid: Array
    show_progress: bool = static()


class _Laplace(NamedTuple):
    """The mode for one kernel, Laplace's approximation there, and the gradient of the log evidence."""

    solution: Solution
    features: FeatureMap
    root: Array
    """The Cholesky factor of the coefficients' posterior precision."""
    log_evidence: Array
    gradient: Callable[[], Kernel]


def _approximate(task: _Task, kernel: Kernel, warm: Array | None) -> _Laplace:
    """Fit with this kernel. Tuning passes an earlier optimum as `warm`, and that fit has no derivatives."""
    features, (nodes, log_weights) = FeatureMap.of(kernel, task.landmarks), task.rule
    at_points = features(task.points)
    loss = _Loss(task.weights @ at_points, xp.sum(task.weights), features(nodes), log_weights)
    ones = xp.ones_like(loss.statistic)
    prior, sizes = Penalty((Ridge(ones, ones[:1, None], 0),)), xp.max(xp.abs(loss.features), axis=0)
    criterion, start = _DenseCriterion(loss, prior, ones, loss.total * sizes, len(nodes)), 0 * ones
    limits = Limits(MAX_STEPS, valid=task.valid, tick=progress.ticker(task.show_progress))
    if warm is None:
        solution, criterion = minimize(criterion, start, limits)
    else:
        solution = search(criterion, better_start(criterion, warm, start), limits)
    converged, loss = is_converged(solution.status), criterion.loss
    point, kernel = stop_gradient_unless(converged, (solution.point, kernel))
    hessian, residual = Cholesky.of(loss.precision(point)), unexplained(kernel, nodes, loss.features.T, False)
    log_volume = -(hessian.logdet() + loss.total * loss.masses(point) @ xp.maximum(residual, 0)) / 2
    evidence = (
        task.weights @ task.base.log_density(task.points) - criterion.value_and_grad(point)[0] + log_volume
    )

    def gradient() -> Kernel:
        """Return the log evidence's gradient in the kernel, by the chain rule through the features."""
        masses = loss.masses(point)
        centred, counts = loss.features - (masses @ loss.features)[None], loss.total * masses
        solved, corrected = centred @ hessian.inverse(), xp.where(residual > 0, counts, 0)
        variances = xp.sum(solved * centred, axis=1) + xp.maximum(residual, 0)
        logits_grad = counts * (masses @ variances - variances) / 2
        mode_shift = logits_grad @ solved
        nodes_grad = xp.outer(logits_grad - counts * (1 + centred @ mode_shift), point) - xp.outer(
            counts, mode_shift
        )
        nodes_grad = nodes_grad - counts[:, None] * solved + corrected[:, None] * loss.features
        through_features = features.gradient(
            xp.vstack([task.points, nodes]),
            xp.vstack([at_points, loss.features]),
            xp.vstack([xp.outer(task.weights, point + mode_shift), nodes_grad]),
        )
        return add_trees(through_features, rows_gradient(kernel, "_diagonal", nodes, -corrected / 2))

    return _Laplace(solution, features, hessian.root, xp.where(converged, evidence, xp.nan), gradient)


def _tuning_loss(task: _Task, kernel: Kernel, warm: Array | None) -> tuning.Evaluation:
    solution, *_, evidence, gradient = _approximate(task, kernel, warm)
    return tuning.Evaluation(-evidence, solution.point, lambda: jax.tree.map(xp.negative, gradient()))


def _tune(task: _Task, kernel: Kernel) -> tuning.Tuned:
    spreads = column_spreads(task.points, task.weights / xp.sum(task.weights))
    unit = xp.ones_like(spreads[0])
    starts = [kernel, *(kernel._scaled_to(task.points, length * spreads, unit) for length in _LENGTHS)]
    mode = xp.zeros(count_features(kernel, task.landmarks, None), task.points.dtype)
    return tuning.tune(_tuning_loss, task, starts, mode, len(task.points), task.valid)


@program("support", "rank", "nodes", "tune", "show_progress")
@full_precision
def _estimate(
    given: Kernel,
    x: Array,
    weights: Array,
    key: Array | None,
    support: Support,
    rank: int,
    nodes: int,
    tune: bool,
    show_progress: bool,
) -> tuple[DensityFit, Array]:
    """Return the fit, and whether the nodes are enough to normalise it."""
    inputs, usable = (given, x, weights), contains(support, x)
    valid = given._is_valid() & xp.all(is_weight(weights) & (usable | (weights == 0))) & xp.any(weights > 0)
    kernel, live = choose(valid, given, jax.tree.map(xp.ones_like, given)), valid & (weights > 0)
    points = xp.where((valid & usable)[:, None], as_points(support, x), xp.nan)
    points, usable, _ = screen_points(points, weights)
    weights = xp.where(valid, xp.where(usable, weights, 0), 1)
    base = Base.of(support, points, weights / xp.sum(weights))
    rule = base.rule(nodes)
    has_spread = xp.all(xp.isfinite(rule[1]))
    # The nodes are candidates for landmarks too, since f must be able to fall where there are no data.
    candidates = xp.vstack([points, rule[0]])
    chosen = choose_landmarks(candidates, xp.append(live, xp.ones(len(rule[0]), bool)), rank, key)
    task = _Task(points, weights, base, rule, candidates[chosen], valid & has_spread, show_progress)

    tuning_status, steps = as_status(Status.CONVERGED), xp.int32(0)
    if tune and jax.tree.leaves(kernel):
        kernel, tuning_status, steps = _tune(task, kernel)
    solution, features, root, evidence, _ = _approximate(task, kernel, None)
    if show_progress:
        progress.finish("steps", solution.steps)
    coefs = solution.point[:, None] + xp.pad(features.damped(deviations(root)), ((0, 0), (1, 0)))

    def log_partitions(rule: tuple[Array, Array]) -> Array:
        return log_total(features(rule[0]) @ coefs + rule[1][:, None], axis=0)

    finer = log_partitions(base.rule(3 * nodes, 1.5))
    tolerance = _TOLERANCE + 100 * epsilon(finer) * xp.abs(finer[0])
    resolved = ~(xp.abs(finer[0] - log_partitions(rule)[0]) > tolerance)
    status = xp.where(is_converged(solution.status), tuning_status, solution.status)
    status = xp.where(resolved, status, as_status(Status.STALLED))
    status = xp.where(has_spread, status, as_status(Status.NO_MLE))
    status = xp.where(valid, status, as_status(Status.INVALID_DATA))
    coefs, evidence = xp.where(task.valid, coefs, xp.nan), xp.where(resolved, evidence, xp.nan)
    numbers = kernel, evidence, base, features, coefs, finer, root
    numbers = mark_failure(is_converged(status), numbers, inputs)
    return DensityFit(*numbers, xp.sum(live, dtype=xp.int32), status, steps + solution.steps), resolved


@eager("x", "weights")
def fit_density(
    k: Kernel,
    x: Any,
    support: Support,
    *,
    weights: Any = None,
    rank: int | None = None,
    nodes: int = 1024,
    tune: bool = False,
    key: Any = None,
    progress: bool = False,
) -> DensityFit:
    """Estimate a density as p(x) = h(x) exp(f(x) − A(f)), where f is a Gaussian process with covariance `k`.

    `A` normalises the density. The base measure `h` is 1 on a bounded support. On the real line it is a
    normal density, and on a half-line a hyperbolic secant, with the sample's centre and scale. The
    posterior of f is found by Laplace's approximation, as in Riihimäki and Vehtari (2014).

    >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
    >>> print(jnp.exp(fit.log_prob([0, 1])).round(4))
    [0.25 0.75]

    Args:
        k: the covariance function, an `ef.kernel.Kernel`.
        x: the sample, of shape (n,), or (n, *event_shape) on a finite support.
        support: `Reals`, `Positive`, `Interval`, `Circle`, `Counts` or `Finite`, from `ef.support`.
        weights: (n,) how many times each x was observed.
        rank: how many features represent f. The default is 128.
        nodes: how many quadrature points compute `A`. If they are too few for the kernel, the status is
            `STALLED`.
        tune: whether to choose the kernel's parameters by maximising the marginal likelihood.
        key: a JAX random key, for the landmark points of the features. There is a default.
        progress: whether to show a progress bar.

    Returns:
        A `DensityFit`.
    """
    check_row_order(x=x, weights=weights)
    support, nodes = read_support(support), check_size("nodes", nodes, 1)
    x = read_sample(support, x)
    if not len(x):
        raise ValueError(f"x has shape {x.shape}, so there is nothing to fit.")
    dtype, count = float_type(x), count_nodes(support, nodes)
    weights = np.ones(len(x)) if weights is None else read_rows(weights, "weights", (len(x),), None)[0]
    k = read_kernel(k, int(np.prod(support.event_shape)))
    rank = min(_RANK if rank is None else check_size("rank", rank, 1), count)
    work = f"A density of {len(x):,} points on {count:,} nodes at rank {rank:,}"
    numbers = 4 * rank * (len(x) + 3 * count + 2 * rank) + 2000 * count
    check_memory(numbers, dtype, work, "Pass a smaller rank, fewer nodes or a smaller support.")
    check_rounding(x, "x", weights, dtype)
    k, x, weights = cast((k, x, weights), dtype)
    flags = read_flag(tune, "tune"), read_flag(progress, "progress")
    result, resolved = _estimate(k, x, weights, read_key_or_none(key), support, rank, nodes, *flags)
    if (status := concrete(result.status)) is not None and not is_converged(status):
        _report(result, k, concrete(x), concrete(weights), bool(resolved), nodes)
    return result


def _report(fit: DensityFit, kernel: Kernel, x: Any, weights: Any, resolved: bool, nodes: int) -> None:
    """Raise for invalid data, and warn of any other failure with its cause and a remedy."""
    status, support = Status(int(fit.status)), fit.support
    if status == Status.INVALID_DATA:
        raise_for_kernels([kernel])
        raise_for_weights(weights)
        for row in np.flatnonzero(~np.asarray(contains(support, x)) & (weights > 0))[:1]:
            raise ValueError(
                f"x[{row}] is {number(x[row])}, but the support holds {support._describe()}. "
                "Drop the row or give it weight 0."
            )
        raise ValueError("No row has a positive weight, so there is nothing to fit.")
    if status == Status.NO_MLE:
        warn("x has no spread, so nothing sets the density's scale. Add data, or pass a bounded support.")
    elif not resolved:
        warn(
            f"{nodes:,} nodes are too few to normalise this density, or it has mass far beyond the data. "
            "Raise nodes or the lengthscale, or narrow the support. Tuning on rounded x can end in spikes "
            "at its values."
        )
    elif np.isfinite(concrete(fit.log_evidence)):  # type: ignore[arg-type]
        warn(tuning_advice("Tuning", status, x.dtype))
    else:
        warn(failure_advice(status, x.dtype))
