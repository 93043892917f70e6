"""Functions for writing A, which keep their digits in the tails through the third derivative."""

from expfam_jax._src.special.bessel import log_bessel_i
from expfam_jax._src.special.exponentials import log_exprel
from expfam_jax._src.special.logspace import (
    log1mexp,
    log_expm1,
    log_softmax,
    logsumexp,
    sigmoid,
    softmax,
    softplus,
)

__all__ = [
    "log1mexp",
    "log_bessel_i",
    "log_expm1",
    "log_exprel",
    "log_softmax",
    "logsumexp",
    "sigmoid",
    "softmax",
    "softplus",
]
