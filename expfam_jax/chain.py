"""Chains of labels: A by one recursion, marginals as its gradient, and paths from other semirings."""

from expfam_jax._src.chain.constraints import bio_constraints
from expfam_jax._src.chain.family import family
from expfam_jax._src.chain.functions import (
    entropy,
    log_partition,
    log_prob,
    margin_loss,
    marginals,
    pair_marginals,
    sample,
    top_k,
    viterbi,
)

__all__ = [
    "bio_constraints",
    "entropy",
    "family",
    "log_partition",
    "log_prob",
    "margin_loss",
    "marginals",
    "pair_marginals",
    "sample",
    "top_k",
    "viterbi",
]
