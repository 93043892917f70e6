"""Kernel fits beside scikit-learn's at 3,000 points, and low-rank fits to 100,000, each in a fresh process.

`python bench/kernel.py [regression] [classification] [rank]` runs only those parts.
"""

import subprocess
import sys

import numpy as np
from footprint import peak_bytes
from report import Times, record
from timing import timed

import expfam_jax as ef

ROWS = 3000


def simulate(rows):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, size=(rows, 2))
    truth = np.sin(2 * X[:, 0]) * np.cos(X[:, 1])
    return X, truth + 0.3 * rng.normal(size=rows), rng.random(rows) < 1 / (1 + np.exp(-3 * truth))


def time_here(model, variant, side):
    """Print the evidence and the seconds of two calls. Both sides start from the same kernel."""
    ours, theirs = MODELS[model](variant)
    fit, first, later = timed(ours if side == "ours" else theirs, repeats=1)
    assert side != "ours" or fit.converged
    print(float(fit.log_evidence if side == "ours" else fit.log_marginal_likelihood_value_), first, later)


def apart(*arguments):
    return subprocess.check_output([sys.executable, __file__, "--child", *arguments], text=True)


def compare(model, variant):
    ours, theirs = ([*map(float, apart(model, variant, side).split())] for side in ("ours", "theirs"))
    assert abs(ours[0] - theirs[0]) < 1e-3
    label = f"Gaussian process {model}, {variant}, {ROWS:,} points"
    record(label, Times(*ours[1:]), "scikit-learn", Times(*theirs[1:]), Times(1))


def regression(variant):
    from sklearn.gaussian_process import GaussianProcessRegressor as Regressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    (X, y, _), tuned = simulate(ROWS), variant == "tuned"
    options = {"tune": True} if tuned else {"dispersion": 0.1}
    peer = Regressor(1.0 * RBF() + WhiteKernel()) if tuned else Regressor(RBF(), alpha=0.1, optimizer=None)
    return (
        lambda: ef.kernel.fit(ef.families.Normal(), ef.kernel.RBF(), X, y, **options),
        lambda: peer.fit(X, y),
    )


def classification(variant):
    from sklearn.gaussian_process import GaussianProcessClassifier as Classifier
    from sklearn.gaussian_process.kernels import RBF

    (X, _, y), tuned = simulate(ROWS), variant == "tuned"
    peer = Classifier(1.0 * RBF()) if tuned else Classifier(RBF(), optimizer=None)
    return (
        lambda: ef.kernel.fit(ef.families.Bernoulli(), ef.kernel.RBF(), X, y, tune=tuned),
        lambda: peer.fit(X, y),
    )


def rank(name):
    X, values, classes = simulate(100_000)
    family, y = getattr(ef.families, name)(), values if name == "Normal" else classes
    fit, first, later = timed(lambda: ef.kernel.fit(family, ef.kernel.RBF(), X, y, rank=500), repeats=1)
    assert fit.converged
    assert np.isfinite(fit.predict(X)).all()
    print(f"{name}, rank 500: cold {first:.1f} s, warm {later:.1f} s; peak {peak_bytes() / 1e9:.2f} GB")


MODELS = {"regression": regression, "classification": classification}

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--child", "rank", name]:
            rank(name)
        case ["--child", *arguments]:
            time_here(*arguments)
        case chosen:
            for name in chosen or [*MODELS, "rank"]:
                if name == "rank":
                    print(apart("rank", "Normal"), apart("rank", "Bernoulli"), sep="", end="")
                else:
                    compare(name, "fixed")
                    compare(name, "tuned")
