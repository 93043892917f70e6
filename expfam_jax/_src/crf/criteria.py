"""A smooth loss over a corpus with its penalty, as `minimize` takes it."""

import jax.numpy as jnp
from jax import Array

from expfam_jax._src.crf.corpus import Corpus
from expfam_jax._src.crf.options import Options
from expfam_jax._src.regression.coupled import Coupled, Loss
from expfam_jax._src.regression.penalty import Penalty, Ridge


def criterion(loss: Loss, corpus: Corpus, options: Options, unit: Array | float = 1.0) -> Coupled:
    """Return the criterion. `unit` is the change in a score over which the loss bends."""
    sizes, squares = corpus.totals(1), corpus.totals(2)
    ones = jnp.ones_like(sizes)
    ridge = Ridge(options.l2 * ones, jnp.ones((1, 1), ones.dtype), 0)
    penalty = Penalty((ridge,), None if options.l1 is None else options.l1 * ones)
    # For an indicator that occurs n times this is √n / 10. The Hessian's own diagonal grows as n, but common
    # features are nearly collinear, and it would slow their differences by more than it gains.
    diagonal = 0.1 / unit * squares * (jnp.sqrt(squares) / jnp.where(sizes > 0, sizes, 1)) + options.l2
    magnitude = sizes / corpus.allowed.shape[-1]
    rank = min(corpus.allowed.size, 2**30)
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    return Coupled(loss, penalty, diagonal, magnitude, rank, convex=not corpus.partial, least=0.0)
