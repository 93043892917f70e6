"""The fit as a ridge GLM in a kernel's features. It works for every family, link and rank."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import add_trees, map_blocks
from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.kernel.cholesky import Cholesky, whiten
from expfam_jax._src.kernel.covariance import across, from_loadings, unexplained
from expfam_jax._src.kernel.features import BLOCK_ENTRIES, FeatureMap, features_at
from expfam_jax._src.kernel.kernels import Kernel
from expfam_jax._src.kernel.labels import Clamped
from expfam_jax._src.kernel.model import Adjoint, Flat, Part
from expfam_jax._src.kernel.pairs import rows_gradient
from expfam_jax._src.regression.design import Dense, Joined
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.objective import Objective
from expfam_jax._src.regression.penalty import Penalty, Ridge
from expfam_jax._src.solve.implicit import stop_gradient_unless
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import is_converged

# With more coefficients than this and over two predictors, the solver uses only Hessian products.
_MOST_FACTORISED = 512


@pytree
class Block:
    """The design of one `Part` of η: its unpenalised columns, and then its kernel's features, if any."""

    flat: Flat
    features: FeatureMap | None
    metric: tuple[tuple[float, ...], ...] = static()
    start: int = static()
    """The index of the block's first coefficient."""
    columns: int = static()

    @property
    def width(self) -> int:
        return len(self.metric)

    @property
    def stop(self) -> int:
        return self.start + self.columns * self.width

    def coef(self, point: Array) -> Array:
        return point[self.start : self.stop].reshape(self.columns, self.width)

    def times(self, columns: Array, matrix: Array) -> Array:
        """Return these rows' design times a matrix with a row for each coefficient: (rows, width, ...)."""
        product = columns @ matrix[self.start : self.stop].reshape(self.columns, self.width * matrix.shape[1])
        return product.reshape(len(columns), self.width, matrix.shape[1])

    def __call__(self, X: Array, covariates: Array) -> Array:
        return xp.hstack([self.flat(covariates), *([] if self.features is None else [self.features(X)])])


@pytree
class Primal(Objective):
    """A ridge `Objective` that keeps the kernels behind its columns, for predictions and for tuning."""

    blocks: tuple[Block, ...] = ()
    X: Any = None
    residual_variance: Array | None = None
    """The prior variance that a low rank leaves out of each row's η, as (n, k, k)."""

    @classmethod
    def of(
        cls, parts: list[Part], flats: list, X: Array, landmarks: Array | None, likelihood: Likelihood
    ) -> "Primal":
        """Build the objective. `flats` holds each part's `Flat` and columns. No `landmarks` means exact."""
        blocks: list[Block] = []
        designs, ridges, residual_variance = [], [], []
        for (kernel, metric, _), (flat, columns) in zip(parts, flats, strict=True):
            start, width, features = blocks[-1].stop if blocks else 0, len(metric), None
            if flat.size:
                ridges.append(Ridge(flat.aliased.astype(X.dtype), xp.eye(width, dtype=X.dtype), start))
            if kernel is not None:
                features, phi = features_at(kernel, X, landmarks)
                columns = xp.hstack([columns, phi]) if flat.size else phi
                ones = xp.ones(phi.shape[1], X.dtype)
                ridges.append(Ridge(ones, xp.asarray(metric, X.dtype), start + flat.size * width))
            blocks.append(Block(flat, features, tuple(map(tuple, metric.tolist())), start, columns.shape[1]))
            designs.append(Dense(columns, width))
            if landmarks is not None and kernel is not None:
                residual_variance.append(
                    _residual_variance(blocks, likelihood.response.size, X, columns, False)
                )
        design: Any = functools.reduce(Joined, designs)  # type: ignore[arg-type]
        # The cost of a Hessian is quadratic in the number of predictors, and that of a product is linear.
        wide = design.width > 2 and design.size > _MOST_FACTORISED
        matrix_free = wide and not likelihood.response.geometry.bounded
        penalty, total = Penalty(tuple(ridges)), add_trees(*residual_variance) if residual_variance else None
        return cls(
            design, likelihood, penalty, matrix_free, blocks=tuple(blocks), X=X, residual_variance=total
        )

    @property
    def convex(self) -> bool:
        return self.likelihood.response.link is None and not isinstance(self.likelihood, Clamped)

    def predictor(self, point: Array) -> Array:
        return self.design.matvec(point)

    def prior_loss(self, point: Array) -> Array:
        return self.penalty.value(point)

    def rounding_error(self, point: Array) -> Array:
        return xp.zeros((), point.dtype)

    def start(self, level: Array) -> Array:
        """Return the point at which f is 0, and the first intercept, if there is one, is `level`."""
        first, point = self.blocks[0], xp.zeros(self.design.size, level.dtype)
        if not first.flat.intercept:
            return point
        return xp.set_at(point, slice(first.width), level[: first.width] / first.flat.transform[0, 0])

    def resume(self, point: Array) -> Array:
        return point

    def value_and_grad(self, coef: Array) -> tuple[Array, Array]:
        # The parent class works by blocks of rows. A gradient in the features would then add up an array the
        # size of the whole design for each block.
        rows = self.likelihood.expand(self.predictor(coef), False)
        return self._with_ridge(coef, xp.sum(rows.value), self.design.rmatvec(rows.gradient))

    def mask_failed(self, solution: Solution) -> "Primal":
        finite = self.likelihood.without_overflow(xp.stop_gradient(self.predictor(solution.point)))
        return stop_gradient_unless(is_converged(solution.status), self.with_likelihood(finite))

    def laplace(self, point: Array) -> tuple["PrimalPosterior", Array, Callable[..., Adjoint]]:
        """Return Laplace's approximation, the log ratio of its normaliser to the prior's, and `adjoint`."""
        curvatures = self.likelihood.expand(self.predictor(point)).hessian
        hessian = Cholesky.of(self.design.gram(curvatures) + self.penalty.matrix(len(point)))
        log_volume = -hessian.logdet() / 2
        for block in self.blocks:
            prior = (block.columns - block.flat.size) * float(np.linalg.slogdet(block.metric)[1]) / 2
            log_volume = log_volume + block.width * block.flat.log_volume() + prior
        if self.residual_variance is not None:
            # Without this trace term (Titsias, 2009), tuning would favour kernels that the features
            # approximate badly.
            traces = xp.sum(curvatures * self.residual_variance, axis=(1, 2))
            log_volume = log_volume - xp.sum(xp.maximum(traces, 0)) / 2
        loadings = whiten(hessian.root, xp.eye(len(point), dtype=point.dtype))
        posterior = PrimalPosterior(self.blocks, point, loadings)
        return posterior, log_volume, functools.partial(self.adjoint, posterior)

    def adjoint(self, posterior: "PrimalPosterior", volume_gradient: Callable[[Array], Array]) -> Adjoint:
        """Differentiate the log evidence in the kernels through the features. See `Dual.adjoint`."""
        point, covariance = posterior.point, posterior.loadings.T @ posterior.loadings
        _, residuals, curvatures = self.likelihood.expand(self.predictor(point))
        designs, design = list[Any](), self.design
        while isinstance(design, Joined):
            designs, design = [design.second.matrix, *designs], design.first
        designs = [design.matrix, *designs]  # type: ignore[attr-defined]
        limit = max(1, block_size(BLOCK_ENTRIES) // posterior.entries)
        covariances, volume_grads = map_blocks(
            functools.partial(self._of_rows, covariance), (designs, curvatures), limit
        )
        corrected: Any = False
        if self.residual_variance is not None:
            corrected = xp.sum(curvatures * self.residual_variance, axis=(1, 2)) > 0
            covariances = covariances + xp.where(corrected[:, None, None], self.residual_variance, 0)
        eta_grad = volume_gradient(covariances)
        move = covariance @ self.design.rmatvec(eta_grad)
        moves = self.predictor(move)
        eta_grad = eta_grad - residuals - xp.einsum("nab,nb->na", curvatures, moves)

        gradients = list[Kernel | None]()
        for block, entries, columns, direct in zip(
            self.blocks, self._entries(), designs, volume_grads, strict=True
        ):
            if (features := block.features) is None:
                gradients.append(None)
                continue
            cotangent = direct + eta_grad[:, entries] @ block.coef(point).T
            cotangent = cotangent - residuals[:, entries] @ block.coef(move).T
            cotangent, phi = cotangent[:, block.flat.size :], columns[:, block.flat.size :]
            if self.residual_variance is None or features.root is None:
                gradients.append(features.gradient(self.X if features.root is None else None, phi, cotangent))
                continue
            inverse = np.linalg.inv(block.metric).astype(phi.dtype)
            weights = xp.where(corrected, xp.einsum("nab,ab->n", curvatures[:, entries, entries], inverse), 0)
            gradient = features.gradient(self.X, phi, cotangent + weights[:, None] * phi)
            gradients.append(
                add_trees(gradient, rows_gradient(features.kernel, "_diagonal", self.X, -weights / 2))
            )
        return Adjoint(tuple(gradients), covariances, moves)

    def _entries(self) -> list[slice]:
        """Return each block's entries of η."""
        ends = itertools.accumulate((block.width for block in self.blocks), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def _of_rows(self, covariance: Array, rows: tuple[list[Array], Array]) -> tuple[Array, list[Array]]:
        """Return the covariance of each row's η, and the log volume's gradient in each block's columns."""
        (designs, curvatures), covariances, gradients = rows, [], []
        with_coefs = xp.hstack([b.times(X, covariance) for b, X in zip(self.blocks, designs, strict=True)])
        for block, entries, X in zip(self.blocks, self._entries(), designs, strict=True):
            shape = *curvatures.shape[:2], block.columns, block.width
            part = with_coefs[:, :, block.start : block.stop].reshape(shape)
            covariances.append(xp.einsum("napb,np->nab", part, X))
            gradients.append(-xp.einsum("nab,napb->np", curvatures[:, :, entries], part))
        return xp.concatenate(covariances, axis=2), gradients


def _residual_variance(blocks: Any, size: int, X: Array, columns: Array, full: bool) -> Array:
    """Return the part of η's prior covariance that the features of the last of `blocks` leave out."""
    block, before = blocks[-1], sum(block.width for block in blocks[:-1])
    entries = np.pad(np.linalg.inv(block.metric), (before, size - before - block.width))
    points = unexplained(block.features.kernel, X, columns[:, block.flat.size :].T, full)
    return across(xp.zeros_like(points) if block.features.root is None else points, entries)


@pytree
class PrimalPosterior:
    """The approximate posterior of the predictor η at new points, from a fit in features."""

    blocks: tuple[Block, ...]
    point: Array
    loadings: Array
    """The coefficients' covariance is loadingsᵀ·loadings."""

    @property
    def entries(self) -> int:
        """The size of the intermediate array for one new point's covariance, which sets the block size."""
        return self.point.size * sum(block.width for block in self.blocks)

    def coefficients(self) -> list[tuple[Flat, Array]]:
        return [(block.flat, block.coef(self.point)[: block.flat.size]) for block in self.blocks]

    def expansions(self) -> list[tuple[Kernel, Array, Array]]:
        """Return the mean's kernel expansions, each as a kernel, its points and their weights."""
        return [
            (features.kernel, features.landmarks, features.dual(block.coef(self.point)[block.flat.size :]))
            for block in self.blocks
            if (features := block.features) is not None and features.root is not None
        ]

    def mean(self, X: Array, covariates: Array) -> Array:
        return xp.hstack([block(X, covariates) @ block.coef(self.point) for block in self.blocks])

    def covariance(self, X: Array, covariates: Array, full: bool) -> Array:
        size, rows, residual_variance = sum(block.width for block in self.blocks), [], []
        for k, block in enumerate(self.blocks):
            columns = block(X, covariates)
            rows.append(xp.moveaxis(block.times(columns, self.loadings.T), 2, 0))
            if block.features is not None:
                residual_variance.append(_residual_variance(self.blocks[: k + 1], size, X, columns, full))
        return sum(residual_variance, from_loadings(xp.concatenate(rows, axis=2), full))
