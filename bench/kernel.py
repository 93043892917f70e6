"""Kernel fits beside scikit-learn's at 3,000 points, and a low-rank fit to 100,000 in a process of its own.

`python bench/kernel.py [regression] [classification] [rank]` runs only those parts.
"""

import subprocess
import sys
import time

import numpy as np
from footprint import peak_bytes
from timing import timed

import expfam_jax as ef

ROWS = 3000


def simulate(rows):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, size=(rows, 2))
    truth = np.sin(2 * X[:, 0]) * np.cos(X[:, 1])
    return X, truth + 0.3 * rng.normal(size=rows), rng.random(rows) < 1 / (1 + np.exp(-3 * truth))


def compare(name, ours, theirs):
    """Both start from the same kernel. Our first call includes compilation."""
    fit, first, later = timed(ours, repeats=1)
    assert fit.converged
    start = time.perf_counter()
    evidence = theirs().log_marginal_likelihood_value_
    seconds = time.perf_counter() - start
    assert abs(fit.log_evidence - evidence) < 1e-3
    print(
        f"{name:24} ours {first:6.1f} s, then {later:6.1f} s; scikit-learn {seconds:6.1f} s; "
        f"log evidence {fit.log_evidence:.4f} and {evidence:.4f}",
        flush=True,
    )


def regression():
    from sklearn.gaussian_process import GaussianProcessRegressor as Regressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    (X, y, _), normal, k = simulate(ROWS), ef.families.Normal(), ef.kernel.RBF()
    compare(
        "regression",
        lambda: ef.kernel.fit(normal, k, X, y, dispersion=0.1),
        lambda: Regressor(RBF(), alpha=0.1, optimizer=None).fit(X, y),
    )
    compare(
        "regression, tuned",
        lambda: ef.kernel.fit(normal, k, X, y, tune=True),
        lambda: Regressor(1.0 * RBF() + WhiteKernel()).fit(X, y),
    )


def classification():
    from sklearn.gaussian_process import GaussianProcessClassifier as Classifier
    from sklearn.gaussian_process.kernels import RBF

    (X, _, y), bernoulli, k = simulate(ROWS), ef.families.Bernoulli(), ef.kernel.RBF()
    compare(
        "classification",
        lambda: ef.kernel.fit(bernoulli, k, X, y),
        lambda: Classifier(RBF(), optimizer=None).fit(X, y),
    )
    compare(
        "classification, tuned",
        lambda: ef.kernel.fit(bernoulli, k, X, y, tune=True),
        lambda: Classifier(1.0 * RBF()).fit(X, y),
    )


def rank():
    for family in ("Normal", "Bernoulli"):
        subprocess.run([sys.executable, __file__, "--rank", family], check=True)


def measure_rank(name):
    X, values, classes = simulate(100_000)
    family, y = getattr(ef.families, name)(), values if name == "Normal" else classes
    fit, first, later = timed(lambda: ef.kernel.fit(family, ef.kernel.RBF(), X, y, rank=500), repeats=1)
    assert fit.converged
    assert np.isfinite(fit.predict(X)).all()
    print(f"{name}, rank 500: {first:.1f} s, then {later:.1f} s; peak {peak_bytes() / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {"regression": regression, "classification": classification, "rank": rank}
    if sys.argv[1:2] == ["--rank"]:
        measure_rank(sys.argv[2])
    else:
        for name in sys.argv[1:] or parts:
            parts[name]()
