"""One small simulated data set for the GLM tests. A shared shape lets them share compiled code."""

import numpy as np
from scipy import special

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
