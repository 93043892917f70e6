"""The gamma family, and the Dirichlet family of gammas divided by their sum."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax._src.core.family import Family
from expfam_jax._src.core.support import Positive, Simplex, check_size
from expfam_jax._src.special.saddlepoint import log_poisson


def _gamma_log_prob(theta: tuple[Array, Array], x: Array) -> Array:
    # As a Poisson probability of `shape` events, the density has no large terms that cancel.
    rate, shape = -theta[0], theta[1] + 1
    return log_poisson(shape, jnp.log(rate) + jnp.log(x)) + jnp.log(shape) - jnp.log(x)


_GAMMA = Family(
    T=lambda x: (x, jnp.log(x)),
    A=lambda theta: gammaln(theta[1] + 1) - (theta[1] + 1) * jnp.log(-theta[0]),
    support=Positive(),
    domain=lambda theta: (theta[0] < 0) & (theta[1] > -1),
    name="Gamma",
    to_params=lambda theta: {"shape": theta[1] + 1, "rate": -theta[0]},
    from_params=lambda shape, rate: (-rate, shape - 1),
    log_prob=_gamma_log_prob,
    sample=lambda key, theta: jax.random.gamma(key, theta[1] + 1, dtype=theta[0].dtype) / -theta[0],
    dispersed=lambda eta, dispersion: (eta / dispersion, 1 / dispersion - 1),
    default_link="inverse",
)


def Gamma() -> Family:
    """Positive numbers, with parameters `shape` and `rate`. T = (x, log x) and θ = (−rate, shape − 1).

    >>> round(float(ef.families.Gamma().fit([1.0, 2.0, 6.0]).params["shape"]), 4)
    2.0004
    """
    return _GAMMA


_DIRICHLET: dict[str, Any] = {
    "T": jnp.log,
    "A": lambda theta: jnp.sum(gammaln(theta + 1)) - gammaln(jnp.sum(theta + 1)),
    "domain": lambda theta: jnp.all(theta > -1),
    "name": "Dirichlet",
    "to_params": lambda theta: {"concentration": theta + 1},
    "from_params": lambda concentration: concentration - 1,
    "sample": lambda key, theta: jax.random.dirichlet(key, theta + 1, dtype=theta.dtype),
}


def Dirichlet(k: int) -> Family:
    """Vectors of `k` proportions, with parameter `concentration`. T = log x and θ = concentration − 1.

    >>> float(ef.families.Dirichlet(2).log_prob([0.0, 0.0], [0.3, 0.7]).round(10))
    0.0
    """
    return Family(support=Simplex(check_size("k", k, 2)), **_DIRICHLET)
