"""What the GLM tests share: one small simulated data set, and the comparison of the two backends."""

import jax
import numpy as np
from scipy import special

import expfam_jax as ef

ROWS = 80
_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(ROWS, 3)) * (_RNG.random((ROWS, 3)) < 0.7)
X[:, 2] += 0.5 * X[:, 0]
DESIGN = np.c_[np.ones(ROWS), X]
ETA = DESIGN @ [0.4, 0.6, -0.4, 0]
WEIGHTS, COPIES = _RNG.uniform(0.5, 3, ROWS), _RNG.integers(0, 4, ROWS)
BINARY = _RNG.random(ROWS) < special.expit(ETA)
COUNTS, CLASSES = _RNG.poisson(np.exp(ETA + 1)), _RNG.integers(3, size=ROWS)
OVERDISPERSED = _RNG.negative_binomial(2, 2 / (2 + np.exp(ETA + 1)))
REALS, POSITIVES = _RNG.normal(ETA), _RNG.gamma(4, np.exp(ETA / 2) / 4)


def assert_backends_agree(family, X, y, **options):
    """An eager fit runs on the host, and one under `jit` is traced."""
    on_host = ef.glm.fit(family, X, y, **options)
    traced = jax.jit(lambda X, y: ef.glm.fit(family, X, y, **options))(X, y)
    for name in "status", "aliased", "nobs", "df_resid":
        np.testing.assert_array_equal(getattr(on_host, name), getattr(traced, name), name)
    # Without an optimum, the coefficients are wherever the search stopped.
    for name in ["se", "log_evidence"] + ["coef", "deviance", "null_deviance", "loglik", "dispersion"] * bool(
        traced.converged
    ):
        np.testing.assert_allclose(getattr(on_host, name), getattr(traced, name), 1e-8, 1e-10, err_msg=name)
