"""Families of proportions, and of counts that share a total."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from expfam_jax._src.core.family import Family
from expfam_jax._src.core.support import Simplex, check_size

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
