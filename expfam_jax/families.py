"""The catalogue of ready-made families."""

from expfam_jax._src.families.discrete import Bernoulli, Binomial, Categorical, Poisson
from expfam_jax._src.families.gamma import Dirichlet, Gamma
from expfam_jax._src.families.normal import MultivariateNormal, Normal

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Gamma",
    "MultivariateNormal",
    "Normal",
    "Poisson",
]
