"""Features Φ of a kernel with ΦΦᵀ ≈ K, by the Nyström method (Williams and Seeger, 2001)."""

from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import add_trees, map_blocks_with
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.hardware import block_size
from expfam_jax._src.base.keys import padded_draws
from expfam_jax._src.base.lookup import locate, row_at
from expfam_jax._src.base.memory import check_memory, shares_of
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.kernel.cholesky import Cholesky, whiten
from expfam_jax._src.kernel.kernels import Kernel, read_kernel
from expfam_jax._src.kernel.pairs import gram_gradient, rows_gradient
from expfam_jax._src.kernel.points import stored_epsilon

BLOCK_ENTRIES = 2**20
"""How many entries of a Gram matrix to work on at a time."""
_DAMPING = 1e-9


def _jitter(gram: Array) -> float:
    """Return the fraction of its diagonal to add to a Gram matrix, so that rounding leaves it definite."""
    return (16 + len(gram)) * stored_epsilon(gram)


@pytree
class FeatureMap:
    """The features φ(x) = L⁻¹ k(landmarks, x), where LLᵀ is the landmarks' Gram matrix.

    If the kernel has few explicit features, as a linear kernel does, those are used and `root` is None.
    """

    kernel: Kernel
    landmarks: Array
    root: Array | None

    @classmethod
    def of(cls, kernel: Kernel, landmarks: Array) -> "FeatureMap":
        if (explicit := kernel._features(landmarks)) is not None and explicit.shape[1] <= len(landmarks):
            return cls(kernel, landmarks[:0], None)
        gram = kernel._gram(landmarks, landmarks)
        variances = xp.diag(gram) + stored_epsilon(gram) * xp.mean(xp.diag(gram))
        ridge = _jitter(gram) * variances + xp.finfo(gram.dtype).tiny ** 0.75
        return cls(kernel, landmarks, Cholesky.of(gram + xp.diag(ridge)).root)

    def dual(self, coef: Array) -> Array:
        """Convert the features' coefficients to the weights α in f(x) = Σ αᵢ k(landmarkᵢ, x)."""
        return coef[:0] if self.root is None else whiten(self.root, coef, transposed=True)

    def damped(self, coef: Array) -> Array:
        """Shrink the coefficients in the directions that hardly change their function.

        Those directions would magnify the rounding error of float32.
        """
        if self.root is None:
            return coef
        gram = self.root.T @ self.root
        ridge = max(_DAMPING, len(gram) * stored_epsilon(gram)) * xp.mean(xp.diag(gram))
        return coef - ridge * Cholesky.of(gram + ridge * xp.eye(len(gram), dtype=gram.dtype)).solve(coef)

    @full_precision
    def __call__(self, X: Array) -> Array:
        """Return the features of each row of X, which is (rows, d)."""
        if (root := self.root) is None:
            return self.kernel._features(X)  # type: ignore[return-value]

        def block(root: Array, rows: Array) -> Array:
            return whiten(root, self.kernel._gram(rows, self.landmarks).T).T

        limit = max(len(root), block_size(BLOCK_ENTRIES) // len(root))
        return map_blocks_with(block if xp.on_host else jax.checkpoint(block), root, X, limit)

    def gradient(self, X: Array | None, features: Array, cotangent: Array) -> Kernel:
        """Return the gradient in the kernel of a function of ΦΦᵀ, given its gradient in Φ = `features`.

        X is None if the features are the `root` itself, so that ΦΦᵀ = K.
        """
        if self.root is None:
            return rows_gradient(self.kernel, "_features", X, cotangent)  # type: ignore[arg-type]
        cross_grad = self.dual(cotangent.T).T
        gram_grad = cross_grad / 2 if X is None else self.dual(features.T @ cross_grad) / -2
        gram_grad = gram_grad + xp.diag(_jitter(gram_grad) * xp.diag(gram_grad))
        gradient = gram_gradient(self.kernel, self.landmarks, self.landmarks, gram_grad)
        return (
            gradient
            if X is None
            else add_trees(gradient, gram_gradient(self.kernel, X, self.landmarks, cross_grad))
        )


def read_rank(rank: Any, rows: int) -> int | None:
    """Return the number of landmarks, or None for an exact fit."""
    return None if rank is None else min(check_size("rank", rank, 1), rows)


def check_fit(numbers: float, dtype: np.dtype, rows: int, rank: int | None) -> None:
    """Raise if a fit to these rows, exact unless it has a `rank`, needs too much memory."""
    if rank is None:
        remedy = "Pass rank=500 or so, for an approximation whose memory grows as rows × rank."
        check_memory(numbers, dtype, f"An exact fit to {rows:,} rows", remedy)
    else:
        work = f"A fit to {rows:,} rows at rank {rank:,}"
        check_memory(numbers / shares_of(rows), dtype, work, "Pass a smaller rank.")


def choose_landmarks(X: Any, live: Array, count: int, key: Array | None) -> Array:
    """Return the indices of `count` of the `live` rows, chosen by k-means++ seeding.

    Each row is drawn with probability proportional to its squared distance from the nearest earlier one, in
    standardised columns. The landmarks do not depend on the kernel, so a fit is smooth in its parameters.
    """
    X, proportions = xp.stop_gradient(xp.where(live[:, None], X, 0)), live.astype(X.dtype) / xp.sum(live)
    X, tiny = xp.where(live[:, None], X - (proportions @ X)[None], 0), xp.finfo(X.dtype).tiny
    X = X / (xp.max(xp.abs(X), axis=0, keepdims=True) + tiny)
    X = X / (xp.sqrt(proportions @ X**2)[None] + tiny)
    X = np.asfortranarray(X) if xp.on_host else X  # NumPy is slow to sum along a short last axis.

    def pick(distances: Array, fraction: Array) -> tuple[Array, Array]:
        row = locate(distances, fraction, "right")
        row = xp.where(row_at(distances, row) > 0, row, xp.argmax(xp.where(live, distances, -1)))
        return xp.minimum(distances, xp.sum((X - row_at(X, row)[None]) ** 2, axis=1)), row

    # Single precision draws give the same landmarks in either precision.
    fractions = padded_draws(jax.random.uniform, key, (count,), np.float32).astype(X.dtype)
    return xp.scan(pick, xp.where(live, 1e12, 0).astype(X.dtype), fractions)[1]


def features_at(kernel: Kernel, X: Array, landmarks: Array | None) -> tuple[FeatureMap, Array]:
    """Return the feature map whose landmarks are the rows at these indices, and the features of X.

    With no indices every row is a landmark, and ΦΦᵀ equals K up to rounding.
    """
    features = FeatureMap.of(kernel, X if landmarks is None else X[landmarks])
    return features, features.root if landmarks is None and features.root is not None else features(X)


def feature_map(kernel: Kernel, X: Array, rank: Any, live: Array | None = None) -> tuple[FeatureMap, Array]:
    """Check the kernel and the rank, and return `features_at` that many of the `live` rows, or at all rows.

    X is (rows, d), finite and floating-point.
    """
    kernel, rank = cast(read_kernel(kernel, X.shape[1]), X.dtype), read_rank(rank, len(X))
    check_fit(4 * len(X) * (rank or len(X)), X.dtype, len(X), rank)
    return _feature_map(kernel, X, rank, live)


@program("rank")
@full_precision
def _feature_map(kernel: Kernel, X: Array, rank: int | None, live: Array | None) -> tuple[FeatureMap, Array]:
    live = xp.ones(len(X), bool) if live is None else live
    return features_at(kernel, X, None if rank is None else choose_landmarks(X, live, rank, None))
