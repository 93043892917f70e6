"""Normal families, of numbers and of vectors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.support import Reals, check_size, is_positive_definite
from expfam_jax._src.special.matrices import factorise, inverse_and_logdet, smallest_relative_pivot

Pair = tuple[Array, Array]
_LOG_2PI = 1.8378770664093453


def _mean(theta: Pair) -> Array:
    return -theta[0] / (2 * theta[1])


def _from_mean_and_variance(mean: Array, variance: Array) -> Pair:
    return mean / variance, -0.5 / variance


def _natural(moments: Pair) -> Pair:
    mean, square = moments
    variance = square - mean**2
    return _from_mean_and_variance(mean, jnp.where(variance > 4 * epsilon(mean) * square, variance, jnp.nan))


_NORMAL = Family(
    T=lambda x: (x, x**2),
    A=lambda theta: (theta[0] * _mean(theta) - jnp.log(-2 * theta[1])) / 2,
    log_h=lambda x: -_LOG_2PI / 2,
    support=Reals(),
    domain=lambda theta: theta[1] < 0,
    name="Normal",
    to_params=lambda theta: {"mean": _mean(theta), "variance": -0.5 / theta[1]},
    from_params=_from_mean_and_variance,
    natural=_natural,
    translate=lambda theta, by: (theta[0] - 2 * theta[1] * by, theta[1]),
    log_prob=lambda theta, x: theta[1] * (x - _mean(theta)) ** 2 + (jnp.log(-2 * theta[1]) - _LOG_2PI) / 2,
    sample=lambda key, theta: (
        _mean(theta) + jax.random.normal(key, (), theta[0].dtype) / jnp.sqrt(-2 * theta[1])
    ),
    dispersed=_from_mean_and_variance,
    default_link="identity",
)


def Normal() -> Family:
    """Real numbers, with parameters `mean` and `variance`. T = (x, x²) and θ = (mean, −1/2) / variance.

    >>> float(ef.families.Normal().fit([1e9 - 1, 1e9 + 1]).params["variance"])
    1.0
    """
    return _NORMAL


def _precision(theta: Pair) -> Array:
    return -(theta[1] + theta[1].T)


def _vector_params(theta: Pair) -> dict[str, Array]:
    cov, _ = inverse_and_logdet(_precision(theta))
    return {"mean": cov @ theta[0], "cov": cov}


def _vector_cumulant(theta: Pair) -> Array:
    cov, logdet = inverse_and_logdet(_precision(theta))
    return (theta[0] @ cov @ theta[0] - logdet) / 2


def _from_mean_and_cov(mean: Array, cov: Array) -> Pair:
    precision = jnp.where(is_positive_definite(cov), inverse_and_logdet((cov + cov.T) / 2)[0], jnp.nan)
    return precision @ mean, -precision / 2


def _vector_natural(moments: Pair) -> Pair:
    mean, square = moments
    cov = square - jnp.outer(mean, mean)
    # Rounding leaves collinear data with a covariance that is barely positive definite.
    left = smallest_relative_pivot(cov) * jnp.min(jnp.diag(cov) / jnp.diag(square))
    return _from_mean_and_cov(mean, jnp.where(left > 16 * len(mean) * epsilon(mean), cov, jnp.nan))


def _vector_log_prob(theta: Pair, x: Array) -> Array:
    cov, logdet = inverse_and_logdet(_precision(theta))
    gap = x - cov @ theta[0]
    return gap @ theta[1] @ gap + (logdet - len(x) * _LOG_2PI) / 2


def _vector_sample(key: Array, theta: Pair) -> Array:
    params = _vector_params(theta)
    return jax.random.multivariate_normal(key, params["mean"], params["cov"], dtype=theta[0].dtype)


_MULTIVARIATE: dict[str, Any] = {
    "T": lambda x: (x, jnp.outer(x, x)),
    "A": _vector_cumulant,
    "log_h": lambda x: -len(x) * _LOG_2PI / 2,
    "support": Reals(),
    "domain": lambda theta: jnp.all(factorise(_precision(theta))[1] > 0),
    "name": "MultivariateNormal",
    "to_params": _vector_params,
    "from_params": _from_mean_and_cov,
    "natural": _vector_natural,
    "translate": lambda theta, by: (theta[0] + _precision(theta) @ by, theta[1]),
    "log_prob": _vector_log_prob,
    "sample": _vector_sample,
}


def MultivariateNormal(d: int) -> Family:
    """Vectors of `d` numbers, with parameters `mean` and `cov`. T = (x, xxᵀ), θ = (cov⁻¹ mean, −cov⁻¹ / 2).

    >>> fit = ef.families.MultivariateNormal(2).fit([[0, 0], [2, 0], [0, 4], [2, 4]])
    >>> fit.params["cov"].tolist()
    [[1.0, 0.0], [0.0, 4.0]]
    """
    return Family(event_shape=(check_size("d", d, 1),), **_MULTIVARIATE)
