"""R = (K + W⁻¹)⁻¹, for a prior covariance K and the rows' curvatures W. Neither is ever inverted.

For one predictor, R = S B⁻¹ S with S = √W and B = I + SKS. The curvature of a softmax is diagonal but for
rank one, so there R needs one such B for each class, and one matrix more that ties them together.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.kernel.cholesky import Cholesky, whiten
from expfam_jax._src.kernel.covariance import across, from_loadings, unexplained
from expfam_jax._src.kernel.kernels import Kernel
from expfam_jax._src.kernel.model import is_softmax
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.special.logspace import softmax


def contrasts(classes: int) -> np.ndarray:
    """Return the map from a logit for each class to η. One latent function is η itself."""
    return np.eye(1) if classes == 1 else np.eye(classes)[1:] - np.eye(classes)[:1]


def _root(values: Array) -> Array:
    """Return the square root, whose slope stays finite at a row of weight 0."""
    return jnp.sqrt(jnp.where(values < 0, 0, values) + jnp.finfo(values.dtype).tiny ** 0.5)


def _each(function: Any, *classes: Any) -> Any:
    """Map over the classes. One at a time bounds the scratch memory, and keeps LAPACK from a batch."""
    if len(jax.tree.leaves(classes)[0]) > 1:
        return lax.map(lambda own: function(*own), classes)
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], classes)))


@pytree
class Gain:
    """The factors of R. Each has a leading axis of classes, of length 1 for one predictor."""

    scales: Array
    factors: Cholesky
    shares: Array | None
    """The roots of the classes' probabilities."""
    tie: Cholesky | None
    """Σ shares · B⁻¹ · shares, over the classes."""

    @classmethod
    def of(cls, gram: Array, likelihood: Likelihood, eta: Array) -> "Gain":
        def factor(scale: Array) -> Cholesky:
            return Cholesky.of(jnp.eye(len(gram), dtype=gram.dtype) + scale[:, None] * gram * scale[None])

        if not is_softmax(likelihood.response):
            scales = _root(likelihood.expand(eta).hessian[:, 0].T)
            return cls(scales, _each(factor, scales), None, None)
        totals = likelihood.each(
            lambda row, eta, _: row.form.hyper.get("trials", 1) * jnp.ones((), eta.dtype), eta, weighted=True
        )
        logits = jnp.pad(likelihood.through_link(eta), ((0, 0), (1, 0)))
        shares = _root(jax.vmap(softmax)(logits).T)
        scales = shares * _root(totals)[None]
        factors = _each(factor, scales)
        tie = _each(lambda own, share: share[:, None] * own.inverse() * share[None], factors, shares)
        return cls(scales, factors, shares, Cholesky.of(jnp.sum(tie, axis=0)))

    def times(self, values: Array) -> Array:
        """Return R·values, for values of shape (n, k, columns)."""
        scales, values = self.scales[:, :, None], jnp.moveaxis(values, 1, 0)
        if self.tie is None or self.shares is None:
            return jnp.moveaxis(scales * _each(Cholesky.solve, self.factors, scales * values), 0, 1)
        shares, logits = self.shares[:, :, None], jnp.pad(values, ((1, 0), (0, 0), (0, 0)))
        apart = _each(Cholesky.solve, self.factors, scales * logits)
        common = self.tie.solve(jnp.sum(shares * apart, axis=0))
        together = _each(Cholesky.solve, self.factors, shares * common[None])
        return jnp.moveaxis(scales * (apart - together), 0, 1)[:, 1:]

    def damp(self, pull: Array, gap: Array, prior: Callable[[Array], Array]) -> Array:
        """Return (I + WK)⁻¹·pull − R·gap, for arrays of shape (n, k). `prior` multiplies by K."""
        if self.tie is not None:
            return pull - self.times((prior(pull) + gap)[:, :, None])[:, :, 0]
        # The form above would cancel where the curvature is large, which a softmax's seldom is.
        return self.times((pull / self.scales.T**2 - gap)[:, :, None])[:, :, 0]

    def logdet(self) -> Array:
        """Return log det(I + KW)."""
        return jnp.sum(_each(Cholesky.logdet, self.factors)) + (0 if self.tie is None else self.tie.logdet())

    def roots(self) -> "GainRoots":
        tie = None if self.tie is None else self.tie.root
        return GainRoots(self.scales, self.factors.root, self.shares, tie)


@pytree
class GainRoots:
    """What predictions need of a `Gain`."""

    scales: Array
    roots: Array
    shares: Array | None
    tie: Array | None

    def covariance(self, kernel: Kernel, X: Array, cross: Array, full: bool) -> Array:
        """Return the prior covariance of η at X, less crossᵀ·R·cross."""
        mix = contrasts(len(self.scales)).astype(cross.dtype)
        white = _each(lambda root, scale: whiten(root, scale[:, None] * cross), self.roots, self.scales)
        apart = jax.vmap(lambda own: unexplained(kernel, X, own, full))(white)
        if self.tie is None or self.shares is None:
            return across(apart[0], mix)

        def tied(root: Array, share: Array, own: Array) -> Array:
            solved = lax.linalg.triangular_solve(root, own, left_side=True, lower=True, transpose_a=True)
            return share[:, None] * solved

        common = jnp.einsum("crn,ac->rna", _each(tied, self.roots, self.shares, white), mix)
        formula = "cnm,ac,bc->namb" if full else "cn,ac,bc->nab"
        return jnp.einsum(formula, apart, mix, mix) + from_loadings(whiten(self.tie, common), full)
