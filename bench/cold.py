"""Time first calls on 200 rows, and a script of ten formulas, and record the times.

Each has a fresh process, with no compilation cache on disk. An argument selects the rows that contain it.
"""

import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from report import Times, record

REPEATS = int(os.environ.get("REPEATS", 3))
PROBE = Path(__file__).resolve().parents[2] / "shared/probes/first_call.py"
# The floors are for a machine on which the probe's times add up to this.
PROBE_SECONDS = 2.85

SET_UP = """
import time, jax, jax.numpy as jnp, numpy as np, pandas as pd, expfam_jax as ef
from jax.scipy.special import gammaln

F, rng = ef.families, np.random.default_rng(0)
X = rng.normal(size=(200, 3))
mean = np.exp(0.5 + X @ [0.3, -0.2, 0.1])
counts, flags, sizes = rng.poisson(mean), rng.random(200) < mean / (1 + mean), rng.gamma(3, mean / 3)
spread = rng.negative_binomial(3, 3 / (3 + mean))
lumps = rng.normal(3.0 * (np.arange(200) // 20 % 2))
sky, road = np.where(X[:, 0] > 0, "wet", "dry"), np.where(flags, "bad", "ok")
claims = pd.DataFrame(dict(sky=sky, road=road, n=counts)).mask(rng.random((200, 3)) < 0.15)
sentences = [[[word] for word in text.split()] for text in ("Ada wrote notes", "we read Alan Turing")]
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
{before}
compiled.clear()
start = time.perf_counter()
jax.block_until_ready({call})
print([time.perf_counter() - start, sum("backend_compile" in event for event in compiled)])
"""
POISSON = "ef.glm.fit(F.Poisson(), X, counts).summary()"
OTHER = "ef.glm.fit(F.Poisson(), X[:150, :2], counts[:150], weights=sizes[:150], l2=1.0).summary()"
GAMMA = """ef.Family(
    T=lambda x: (x, jnp.log(x)), A=lambda t: gammaln(t[1]) - t[1] * jnp.log(-t[0]), h=lambda x: 1 / x
)"""
MLE = GAMMA + ".fit(sizes)"
COMPUTED = "ef.Family(T=lambda x: (x, -gammaln(x + 1)), support=ef.support.Counts())"
ONE_STATISTIC = "ef.Family(T=lambda x: x, log_h=lambda x: -1.3 * gammaln(x + 1), support=ef.support.Counts())"
PRIOR = f"ef.Conjugate({GAMMA}, (2.0, 0.3), 1.0).update(sizes).log_predictive([0.5, 3.0])"
GP = "ef.kernel.fit(F.Poisson(), ef.kernel.RBF(), X, counts).predict(X[:5])"
NET = """ef.bayesnet.BayesNet(dict(
    sky=ef.bayesnet.Node(),
    road=ef.bayesnet.Node(parents=["sky"]),
    n=ef.bayesnet.Node(F.Poisson(), parents=["road"]),
)).fit(claims).query(["sky"], evidence=dict(n=4))"""
TAGGER = "ef.crf.Tagger().fit(sentences, [list('POO'), list('OOPP')]).predict(sentences)"
STREAM = "ef.glm.fit_stream(F.Poisson(), lambda: (dict(X=X[k::4], y=counts[k::4]) for k in range(4)))"
CALLS = {
    "A Poisson GLM, with its summary": ("", POISSON, 0.8),
    "Then other rows, columns, weights and a penalty": (POISSON, OTHER, 0.05),
    "Probit": ("", "ef.glm.fit(F.Bernoulli(), X, flags, link='probit')", 1.5),
    "Gamma with the log link": ("", "ef.glm.fit(F.Gamma(), X, sizes, link='log')", 1.5),
    "Negative binomial with its shape": ("", "ef.glm.fit(F.NegativeBinomial(), X, spread)", 3),
    "`jit(glm.fit)`, Poisson": ("", "jax.jit(ef.glm.fit)(F.Poisson(), X, counts)", 3),
    "The MLE of a gamma written as three functions": ("", MLE, 1),
    "Then the same cell, with new lambdas": (MLE, MLE, 0.1),
    "A computed on the counts: the MLE": ("", COMPUTED + ".fit(counts)", 2),
    "A computed on the counts: a GLM": ("", f"ef.glm.fit({ONE_STATISTIC}, X, counts)", 3),
    "A computed on the counts: `check`": ("", f"ef.check({COMPUTED})", 5),
    "A conjugate prior with no closed form: update and predict": ("", PRIOR, 2),
    "A mixture of normals": ("", "ef.latent.fit_mixture(F.Normal(), lumps, 2)", 1.5),
    "A normal HMM": ("", "ef.latent.fit_hmm(F.Normal(), lumps, 2)", 2),
    "A Poisson GP, with a prediction": ("", GP, 1.5),
    "A Bayes net of three nodes with missing cells, and a query": ("", NET, 2.5),
    "`Tagger` on two sentences": ("", TAGGER, 2),
    "`fit_stream`": ("", STREAM, 1.2),
}

SCRIPT = """
import numpy as np, pandas as pd
{imports}

rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.normal(size=(500, 4)), columns=list("abcd")).assign(g=rng.choice(list("uvw"), 500))
frame["y"] = rng.poisson(np.exp(0.5 + 0.3 * frame.a))
terms = "a", "a + b", "a + b + c", "a * b", "a + g", "a * g", "a + I(a**2)", "a + b + c + d", "g", "a * b + g"
fits = [{fit} for formula in ("y ~ " + term for term in terms)]
summaries = [str(fit.summary()) for fit in fits]
print([float(fit.deviance) for fit in fits])
"""
OURS = {
    "imports": "import expfam_jax as ef",
    "fit": "ef.glm.from_formula(formula, frame, ef.families.Poisson())",
}
THEIRS = {
    "imports": "import statsmodels.api as sm",
    "fit": "sm.GLM.from_formula(formula, frame, family=sm.families.Poisson()).fit()",
}


def run(*arguments):
    """Return what a fresh Python prints, and the seconds that its whole process took."""
    settings, start = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}, time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=settings, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode(), time.perf_counter() - start


def machine_scale():
    if not PROBE.exists():
        return 1.0
    totals = (sum(map(float, re.findall(r"([\d.]+) ms", run(PROBE)[0]))) for _ in range(REPEATS))
    return statistics.median(totals) / 1e3 / PROBE_SECONDS


def first_call(label, scale):
    before, call, floor = CALLS[label]
    runs = [json.loads(run("-c", SET_UP.format(before=before, call=call))[0]) for _ in range(REPEATS)]
    seconds, programs = map(statistics.median, zip(*runs, strict=True))
    record(label, Times(seconds), limit=scale * floor)
    print(f"  {programs} programs were compiled")


def ten_formulas():
    # pip compiles a package when it installs it, as it did statsmodels. A checkout may have no bytecode.
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "expfam_jax", quiet=1)
    runs = [[run("-c", SCRIPT.format(**own)) for own in (OURS, THEIRS)] for _ in range(REPEATS)]
    deviances = zip(*(json.loads(printed) for printed, _ in runs[0]), strict=True)
    assert all(abs(ours / theirs - 1) < 1e-8 for ours, theirs in deviances)
    ours, theirs = (statistics.median(pair[side][1] for pair in runs) for side in (0, 1))
    record("Ten formulas on one table, with imports", Times(ours), "statsmodels", Times(theirs), Times(0.5))


def main(chosen):
    print(f"The targets are scaled by {(scale := machine_scale()):.2f} for this machine's speed.")
    for label in CALLS:
        if chosen.lower() in label.lower():
            first_call(label, scale)
    if chosen in "formulas":
        ten_formulas()


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
