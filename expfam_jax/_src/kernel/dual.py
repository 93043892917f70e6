"""The exact fit, whose unknowns are the latent function's values f = Kα at the data.

K is the Gram matrix. It is never inverted, so it may be singular. Z holds the unpenalised columns, β their
coefficients, W the likelihood's curvature, and R = (K + W⁻¹)⁻¹ is the `Gain`.

The optimum is the stationary point of loss(f + Zβ) + ⟨α, f⟩ − ½⟨α, Kα⟩. Newton's steps preserve f = Kα, and
on that subspace this function is the convex negative log posterior. Its Hessian in (α, f, β) is symmetric and
invertible, which implicit differentiation needs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import jit_if_traced, xp
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.kernel.cholesky import Cholesky, whiten
from expfam_jax._src.kernel.covariance import from_loadings
from expfam_jax._src.kernel.gain import Gain, GainRoots, contrasts
from expfam_jax._src.kernel.kernels import Kernel
from expfam_jax._src.kernel.model import Adjoint, Flat, is_softmax
from expfam_jax._src.kernel.pairs import gram_gradient
from expfam_jax._src.regression.design import Dense
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.penalty import Penalty
from expfam_jax._src.solve.curvature import Curvature
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.restarts import Solver
from expfam_jax._src.solve.status import is_converged
from expfam_jax._src.solve.steps import Problem

_Factors = tuple[Gain, Array, Cholesky]
"""R, RZ of shape (n, k, coefficients), and ZᵀRZ."""


@pytree
class Dual:
    """A `Criterion` whose point is α, f and β stacked and flattened. Each has a column for each predictor."""

    kernel: Kernel
    X: Array
    gram: Array
    flat: Flat
    columns: Array
    """Z, of shape (n, unpenalised columns)."""
    likelihood: Likelihood
    constant: Gain | None
    """The gain, if the likelihood's curvature does not depend on η, as for a normal."""

    @classmethod
    def of(cls, kernel: Kernel, X: Array, flat: Flat, columns: Array, likelihood: Likelihood) -> "Dual":
        gram, constant = kernel._gram(X, X), None
        if likelihood.response.has_constant_information:
            constant = Gain.of(gram, likelihood, xp.zeros_like(X[:, :1]))
        return cls(kernel, X, gram, flat, columns, likelihood, constant)

    @property
    def penalty(self) -> Penalty:
        return Penalty()

    @property
    def coupling(self) -> np.ndarray:
        """The prior's covariance across the predictors."""
        response = self.likelihood.response
        mix = contrasts(response.size + is_softmax(response))
        return (mix @ mix.T).astype(self.gram.dtype)

    def with_likelihood(self, likelihood: Likelihood) -> "Dual":
        return dataclasses.replace(self, likelihood=likelihood)

    def _split(self, point: Array) -> list[Array]:
        return xp.split(point.reshape(-1, self.likelihood.response.size), [len(self.X), 2 * len(self.X)])

    def _gram_times(self, alpha: Array) -> Array:
        """Return Kα, where K includes the `coupling` between the predictors."""
        product = (self.gram @ alpha[:, 0])[:, None] if alpha.shape[1] == 1 else self.gram @ alpha
        return product @ self.coupling

    def _aliased(self, beta: Array) -> Array:
        return xp.where(self.flat.aliased[:, None], beta, 0)

    def predictor(self, point: Array) -> Array:
        _, f, beta = self._split(point)
        return f + self.columns @ beta

    def prior_loss(self, point: Array) -> Array:
        """Return minus the log prior, up to a constant."""
        alpha, f, beta = self._split(point)
        return xp.sum(alpha * (f - self._gram_times(alpha) / 2)) + xp.sum(self._aliased(beta) ** 2) / 2

    def rounding_error(self, point: Array) -> Array:
        """Estimate the rounding error in the objective.

        At an exact optimum, f equals Kα and α equals minus the loss's gradient. The estimate adds the effects
        of the errors in these two equations.
        """
        (alpha, f, _), rows = self._split(point), self.likelihood.expand(self.predictor(point))
        curvatures = xp.diagonal(rows.hessian, axis1=1, axis2=2) + 1 / xp.max(xp.diag(self.gram))
        mismatch = xp.abs(xp.sum(alpha * (f - self._gram_times(alpha))))
        return (mismatch + xp.sum((rows.gradient + alpha) ** 2 / curvatures)) / 2

    def start(self, level: Array) -> Array:
        """Return the point at which f is 0, and any intercept is `level`."""
        beta = xp.zeros((self.flat.size, len(level)), level.dtype)
        beta = xp.set_at(beta, 0, level / self.flat.transform[0, 0]) if self.flat.intercept else beta
        return xp.pad(beta, ((2 * len(self.X), 0), (0, 0))).ravel()

    def resume(self, point: Array) -> Array:
        """Return a starting point from the optimum under another kernel, by keeping α and recomputing f."""
        alpha, _, beta = self._split(point)
        return _join(alpha, self._gram_times(alpha), beta)

    def _gradient(self, point: Array, residuals: Array, feasible: bool = False) -> Array:
        """Return the gradient in (α, f, β), given the loss's gradient in η.

        A `feasible` point is known to have f = Kα, which saves a product with K.
        """
        alpha, f, beta = self._split(point)
        gap = 0 * f if feasible else f - self._gram_times(alpha)
        return _join(gap, residuals + alpha, self.columns.T @ residuals + self._aliased(beta))

    def value_and_grad(self, point: Array) -> tuple[Array, Array]:
        rows = self.likelihood.expand(self.predictor(point))
        return xp.sum(rows.value) + self.prior_loss(point), self._gradient(point, rows.gradient)

    def _factorise(self, eta: Array) -> _Factors:
        gain, width = self.constant or Gain.of(self.gram, self.likelihood, eta), eta.shape[1]
        design = xp.einsum("np,ab->napb", self.columns, xp.eye(width, dtype=eta.dtype))
        design = design.reshape(*eta.shape, self.flat.size * width)
        reduced = gain.times(design) if self.flat.size else design
        ridge = xp.diag(xp.repeat(self.flat.aliased, width).astype(eta.dtype))
        return gain, reduced, Cholesky.of(xp.einsum("nap,naq->pq", design, reduced) + ridge)

    def curvature(self, point: Array) -> Curvature:
        eta = self.predictor(point)
        return self._curvature(self.likelihood.expand(eta).hessian, self._factorise(eta))

    def _curvature(self, curvatures: Array, factors: _Factors, feasible: bool = False) -> Curvature:
        """Return the Hessian. If `feasible`, it will multiply only steps that preserve f = Kα."""
        gain, reduced, schur = factors

        # Apart from the residuals the gradient is linear, so its formula also gives Hessian products.
        def times(move: Array) -> Array:
            return self._gradient(move, xp.einsum("nab,nb->na", curvatures, self.predictor(move)), feasible)

        @jit_if_traced  # Traced once, however many solutions are asked for.
        def inverse(target: Array) -> Array:
            gap, residual, beta = self._split(target)
            alpha = gain.damp(residual, gap, self._gram_times)
            if self.flat.size:
                beta = schur.solve((beta + self.columns.T @ (alpha - residual)).ravel()).reshape(beta.shape)
                alpha = alpha - reduced @ beta.ravel()
            return _join(alpha, gap + self._gram_times(alpha), beta)

        rows = xp.diagonal(curvatures, axis1=1, axis2=2)
        variance = xp.mean(xp.diag(self.gram)) + epsilon(self.gram)
        diagonal = _join(xp.full_like(rows, variance), rows + 1 / variance, self.columns.T**2 @ rows)
        return Curvature(times, diagonal, inverse=inverse)

    def for_search(self) -> "Dual":
        return self.with_likelihood(self.likelihood.without_idle_rows())

    def problem(self, start: Array) -> Problem:
        likelihood, weights = self.likelihood, self.likelihood.weights()

        def expand(point: Array) -> tuple[Array, Array, Curvature]:
            # Here f − Kα is only rounding error, and a step that corrected it would add more.
            (alpha, f, _), rows = self._split(point), likelihood.expand(eta := self.predictor(point))
            gradient = self._gradient(point, rows.gradient, feasible=True)
            hessian = self._curvature(rows.hessian, self._factorise(eta), feasible=True)
            return xp.sum(rows.value) + xp.sum(alpha * f) / 2, gradient, hessian

        def recession_slope(step: Array) -> Array:
            if not self.flat.size:
                return xp.ones((), step.dtype)
            _, f, beta = self._split(step)
            unpenalised = Objective(Dense(self.columns, beta.shape[1]), likelihood, Penalty())
            penalised = xp.max(xp.abs(f)) / xp.max(xp.abs(step))
            return xp.maximum(unpenalised.recession_slope(beta.ravel()), penalised)

        sizes = weights[:, None] * xp.abs(likelihood.rows.statistic)
        noise = epsilon(start) * _join(0 * sizes, sizes, xp.abs(self.columns).T @ sizes)
        unit = xp.minimum(xp.max(weights), 1)
        return Problem(expand, noise, recession_slope, unit, rows=len(start))

    def first_order(self, start: Array) -> Any:
        raise TypeError("A saddle point needs Newton's method.")

    def solve_with_restarts(self, problem: Problem, start: Array, run: Solver) -> Solution:
        return run(problem, start)

    def mask_failed(self, solution: Solution) -> "Dual":
        finite = self.likelihood.without_overflow(xp.stop_gradient(self.predictor(solution.point)))
        return stop_gradient_unless(is_converged(solution.status), self.with_likelihood(finite))

    def laplace(self, point: Array) -> tuple["DualPosterior", Array, Callable[..., Adjoint]]:
        """Return Laplace's approximation, the log ratio of its normaliser to the prior's, and `adjoint`."""
        alpha, _, beta = self._split(point)
        gain, reduced, schur = factors = self._factorise(self.predictor(point))
        log_volume = beta.shape[1] * self.flat.log_volume() - gain.logdet() / 2
        log_volume = log_volume - (schur.logdet() / 2 if self.flat.size else 0)
        mixed, weights = xp.einsum("nap,ab->pnb", reduced, self.coupling), alpha @ self.coupling
        posterior = DualPosterior(
            self.kernel, self.X, weights, self.flat, beta, gain.roots(), mixed, schur.root
        )
        return posterior, log_volume, functools.partial(self.adjoint, point, posterior, factors)

    def adjoint(
        self, point: Array, posterior: "DualPosterior", factors: _Factors, volume_gradient: Callable
    ) -> Adjoint:
        """Differentiate the log evidence, as in section 5.5 of Rasmussen and Williams (2006).

        `volume_gradient` maps the posterior covariances of the rows' predictors to the gradient in η of −½
        log det(I + KW).
        """
        (alpha, _, _), (gain, reduced, schur) = self._split(point), factors
        curvatures, summed = self.likelihood.expand(self.predictor(point)).hessian, gain.summed()
        # Integrating β out subtracts loadingsᵀ·loadings from R.
        loadings = whiten(schur.root, xp.moveaxis(reduced, 2, 0))
        if gain.tie is None:
            # The variance is the leverage divided by the curvature, which saves a solve for each column of K.
            weights = gain.scales[0] ** 2
            leverage = 1 - (xp.diag(summed) - xp.sum(loadings[:, :, 0] ** 2, axis=0)) / weights
            covariances = xp.where(leverage > 8 * epsilon(point), leverage / weights, 0)[:, None, None]
        else:
            covariances = posterior.covariance_from(self.X, self.gram, self.columns, False)
        eta_grad = volume_gradient(covariances)
        solve: Any = self._curvature(curvatures, factors).inverse
        mode_shift = solve(_join(0 * eta_grad, eta_grad, self.columns.T @ eta_grad))
        left = xp.concatenate([(alpha + 2 * self._split(mode_shift)[0])[None], loadings]) @ self.coupling
        right = xp.concatenate([alpha[None], loadings])
        left, right = (xp.moveaxis(a, 1, 0).reshape(len(alpha), -1) for a in (left, right))
        doubled = gram_gradient(self.kernel, self.X, self.X, left @ right.T - summed)
        return Adjoint(
            (jax.tree.map(lambda leaf: leaf / 2, doubled),), covariances, self.predictor(mode_shift)
        )


def _join(alpha: Array, f: Array, beta: Array) -> Array:
    return xp.vstack([alpha, f, beta]).ravel()


@pytree
class DualPosterior:
    """The approximate posterior of the predictor η at new points, from an exact fit."""

    kernel: Kernel
    X: Array
    alpha: Array
    flat: Flat
    beta: Array
    gain: GainRoots
    reduced: Array
    """ZᵀR, times the prior's covariance across the predictors."""
    schur: Array
    """The Cholesky factor of ZᵀRZ, which is the posterior precision of β."""

    @property
    def entries(self) -> int:
        """The size of the intermediate array for one new point's covariance, which sets the block size."""
        return self.gain.scales.size

    def coefficients(self) -> list[tuple[Flat, Array]]:
        return [(self.flat, self.beta)]

    def expansions(self) -> list[tuple[Kernel, Array, Array]]:
        """Return the mean's kernel expansions, each as a kernel, its points and their weights."""
        return [(self.kernel, self.X, self.alpha)]

    def mean(self, X: Array, covariates: Array) -> Array:
        return self.kernel._gram(X, self.X) @ self.alpha + self.flat(covariates) @ self.beta

    def covariance(self, X: Array, covariates: Array, full: bool) -> Array:
        return self.covariance_from(X, self.kernel._gram(X, self.X).T, self.flat(covariates), full)

    def covariance_from(self, X: Array, cross: Array, columns: Array, full: bool) -> Array:
        """Return `covariance`, given k(the fitted points, X) and the unpenalised columns at X."""
        covariance, width = self.gain.covariance(self.kernel, X, cross, full), self.beta.shape[1]
        if not self.flat.size:
            return covariance
        design = xp.einsum("np,ab->panb", columns, xp.eye(width, dtype=X.dtype))
        left = design.reshape(self.beta.size, len(X), width) - (self.reduced.mT @ cross).mT
        return covariance + from_loadings(whiten(self.schur, left), full)
