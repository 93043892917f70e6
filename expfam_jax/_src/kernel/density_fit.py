"""A fitted density."""

from typing import Any

import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype

from expfam_jax._src.base.arrays import as_numbers, cast, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import map_blocks
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.display import Parts
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.base.text import read_flag
from expfam_jax._src.canonical.support import Support
from expfam_jax._src.glm.inference.wald import read_level
from expfam_jax._src.kernel.cholesky import whiten
from expfam_jax._src.kernel.covariance import unexplained
from expfam_jax._src.kernel.draws import draw_normal, sobol_normals
from expfam_jax._src.kernel.features import BLOCK_ENTRIES, FeatureMap
from expfam_jax._src.kernel.grid import Base, as_points, contains
from expfam_jax._src.kernel.integrals import quantiles
from expfam_jax._src.kernel.kernels import Kernel
from expfam_jax._src.kernel.prediction import check_joint
from expfam_jax._src.kernel.result import describe, method
from expfam_jax._src.solve.status import Result, tally
from expfam_jax._src.special.totals import log_total

_DRAWS = 512


def read_sample(support: Support, x: Any) -> Any:
    """Return x with shape (n, *event_shape). Scalar observations may also be given as one column."""
    x, event = as_numbers(x, "x"), support.event_shape
    if not np.ndim(x) or (np.shape(x)[1:] != event and (event or np.shape(x)[1:] != (1,))):
        wanted = f"(n, {', '.join(map(str, event))})" if event else "(n,): one number for each observation"
        raise ValueError(f"x has shape {np.shape(x)}, but on this support must be {wanted}.")
    return x.reshape(len(x), *event)


def deviations(root: Array) -> Array:
    """Return quasi-random normal vectors, as columns, with mean 0 and precision root·rootᵀ."""
    noise = xp.asarray(sobol_normals(_DRAWS, len(root)).T, root.dtype)
    return whiten(root, noise, transposed=True)


@pytree
class DensityFit(Result):
    """A density estimated by `fit_density`: the posterior mode, and Laplace's approximation around it.

    The fit is a pytree. Its methods take points `x` of shape (n,), or (n, *event_shape) on a finite support.

    >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
    >>> float(fit.log_prob([2])[0])
    -inf

    Attributes:
        kernel: the covariance function, with its tuned parameters if the fit chose them.
        log_evidence: the log marginal likelihood, by Laplace's approximation.
        nobs: the number of observations with a positive weight.
    """

    kernel: Kernel
    log_evidence: Array
    _base: Base
    _features: FeatureMap
    _coefs: Array
    """The features' coefficients. The first column is the mode, and the others are posterior draws."""
    _log_partitions: Array
    """`A` for each column of `_coefs`."""
    _root: Array
    """The Cholesky factor of the coefficients' posterior precision."""
    nobs: Array
    status: Array
    steps: Array

    @property
    def support(self) -> Support:
        """The set on which the density is defined."""
        return self._base.support

    def _read(self, x: Any, joint: bool = False) -> Array:
        self._check_one()
        x = cast(read_sample(self.support, x), canonicalize_dtype(self._root.dtype))
        if joint:
            check_joint(4 * len(x) ** 2, x.dtype, len(x))
        return x

    @method
    def log_prob(self, x: Any) -> Array:
        """Return the log density at the posterior mode of f, with shape (n,). It is −inf off the support.

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> print(jnp.exp(fit.log_prob([0, 1])).round(3))
        [0.25 0.75]
        """
        return _log_density(self, self._read(x), None, "mode")

    @method
    def log_predictive(self, x: Any) -> Array:
        """Return the logarithm of the posterior mean of the density, with shape (n,).

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> round(float(fit.log_predictive([1])[0]), 1)
        -0.3
        """
        return _log_density(self, self._read(x), None, "mean")

    @method
    def predict(self, x: Any) -> Array:
        """Return the posterior mean of the density, with shape (n,).

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> print(fit.predict([0, 1]).round(1))
        [0.3 0.7]
        """
        return xp.exp(self.log_predictive(x))

    @method
    def interval(self, x: Any, level: float = 0.95) -> Array:
        """Return central credible intervals of probability `level` for the density, with shape (n, 2).

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> print(fit.interval([1], level=0.5).round(1))
        [[0.6 0.9]]
        """
        x = self._read(x)
        return xp.exp(_log_density(self, x, cast(read_level(level), x.dtype), "interval"))

    @method
    def latent(self, x: Any, full_cov: bool = False) -> tuple[Array, Array]:
        """Return the posterior mean and variance of the latent function f, each with shape (n,).

        With `full_cov`, the second result is the (n, n) covariance between the points.

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> mean, variance = fit.latent([0, 1])
        >>> round(float(mean[1] - mean[0]), 3)  # The log odds of 3 to 1.
        1.099
        """
        return _latent(self, self._read(x, read_flag(full_cov, "full_cov")), full_cov)

    @method
    def sample_latent(self, key: Array, x: Any, shape: int | tuple[int, ...] = ()) -> Array:
        """Draw the latent function f from its posterior, jointly at all the points x.

        >>> fit = ef.kernel.fit_density(ef.kernel.RBF(0.1, 1e6), [0, 1, 1, 1], ef.support.Finite([0, 1]))
        >>> fit.sample_latent(jax.random.key(0), [0, 1], 5).shape
        (5, 2)

        Args:
            key: a JAX random key.
            x: the n points.
            shape: the number or shape of the draws.

        Returns:
            An array of shape (*shape, n).
        """
        return _sample(self, self._read(x, True), *read_request(key, shape))

    def _view(self) -> Parts:
        if self.status.ndim:
            return [f"{self.status.size:,} density fits: {tally(np.asarray(self.status))}"]
        title = f"Kernel density on {self.support!r} from {int(self.nobs):,} points, rank {len(self._root):,}"
        return describe(title, self, {"kernel": self.kernel})


@program("kind")
@full_precision
def _log_density(fit: DensityFit, x: Array, level: Any, kind: str) -> Array:
    used = slice(1) if kind == "mode" else slice(1, None)

    def block(x: Array) -> Array:
        points, inside = as_points(fit.support, x), contains(fit.support, x)[:, None]
        outside = xp.where(xp.any(xp.isnan(points), axis=1, keepdims=True), xp.nan, -xp.inf)
        points = xp.where(inside, points, 0)
        logs = fit._features(points) @ fit._coefs[:, used] - fit._log_partitions[None, used]
        logs = logs + fit._base.log_density(points)[:, None]
        if kind == "interval":
            ends = quantiles(logs.T, xp.ones(_DRAWS, bool), xp.stack([1 - level, 1 + level]) / 2)
            return xp.where(inside, ends, outside)
        return xp.where(inside[:, 0], log_total(logs, axis=1) - np.log(logs.shape[1]).item(), outside[:, 0])

    return map_blocks(block, x, BLOCK_ENTRIES // _DRAWS)


@program("full")
@full_precision
def _latent(fit: DensityFit, x: Array, full: bool) -> tuple[Array, Array]:
    points = as_points(fit.support, x)
    features = fit._features(points)
    loadings, residual = whiten(fit._root, features.T), unexplained(fit.kernel, points, features.T, full)
    covariance = (
        residual + loadings.T @ loadings if full else xp.maximum(residual + xp.sum(loadings**2, axis=0), 0)
    )
    return features @ fit._coefs[:, 0], covariance


@program("shape")
@full_precision
def _sample(fit: DensityFit, x: Array, key: Array, shape: tuple[int, ...]) -> Array:
    mean, covariance = _latent(fit, x, True)
    return xp.broadcast_to(mean, (*shape, len(x))) + draw_normal(key, covariance, shape)
