"""Four Bayes nets: all marginals for 1,000 rows of evidence beside a pyAgrum loop, and fits beside pgmpy."""

import jax
import numpy as np
import pyagrum
from pgmpy.parameter_estimator import DiscreteMLE
from pgmpy.readwrite import BIFReader
from sequences import data_path
from timing import timed

import expfam_jax as ef


def pyagrum_loop(engine, names, rows):
    found = []
    for row in rows:
        engine.setEvidence(row)
        engine.makeInference()
        found.append([engine.posterior(name).toarray() for name in names])
    return found


def compare(name):
    path, rng = str(data_path(f"{name}.bif")), np.random.default_rng(0)
    model = BIFReader(path).get_model()
    truth = ef.bayesnet.from_pgmpy(model)
    frame = truth.sample(jax.random.key(0), 100_000)
    evidence = frame[:1000].mask(rng.random((1000, frame.shape[1])) < 0.7)
    rows = [row.dropna().to_dict() for _, row in evidence.iterrows()]
    ours, cold, warm = timed(truth.query, None, evidence)
    theirs, _, peer = timed(
        pyagrum_loop, pyagrum.LazyPropagation(pyagrum.loadBN(path)), list(ours), rows, repeats=2
    )
    gap = np.abs(np.hstack(list(ours.values())) - np.array(list(map(np.hstack, theirs)))).max()
    print(
        f"{name}: marginals in {warm:.3f} s ({cold:.1f} s at first), pyAgrum {peer:.2f} s: "
        f"{peer / warm:.0f} times, agreeing to {gap:.0e}"
    )
    _, _, warm = timed(truth.net.fit, frame, repeats=3)
    _, _, peer = timed(DiscreteMLE(state_names=model.states).fit, model, frame, repeats=3)
    print(f"  a fit of 100,000 rows in {warm:.2f} s, pgmpy {peer:.2f} s")
    holes = frame[:10_000].mask(rng.random((10_000, frame.shape[1])) < 0.1)
    fit, cold, warm = timed(truth.net.fit, holes, 1.0, repeats=1)
    print(
        f"  EM on 10,000 rows with a tenth of the cells missing: {ef.Status(int(fit.status)).name} in "
        f"{fit.steps} steps and {warm:.1f} s ({cold:.1f} s at first)"
    )


if __name__ == "__main__":
    for name in "asia", "alarm", "insurance", "hepar2":
        compare(name)
