"""Every kind of fit as a function from its arguments to its results, for the tests of derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import users

import expfam_jax as ef

F, K = ef.families, ef.kernel
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
N = 24
X, NEW = RNG.normal(size=(N, 2)), RNG.normal(size=(3, 2))
REALS = X @ [0.7, -0.4] + RNG.normal(size=N)
POSITIVES = RNG.gamma(5, 0.3 * np.exp(0.1 * X[:, 0]))
COUNTS = RNG.poisson(4 * np.exp(0.2 * X[:, 0])).astype(float)
SPREAD = RNG.negative_binomial(2, 0.25, N).astype(float)
FLAGS, CLASSES = (REALS > 0).astype(int), np.arange(N) % 3
MANY = RNG.gamma(5, 0.3, (5, N))
WEIGHTS, OFFSET = RNG.uniform(0.5, 2, N), RNG.normal(0, 0.03, N)
ROWS = {"X": X, "weights": WEIGHTS, "offset": OFFSET}
RIDGE = ROWS | {"l2": np.array([0.5, 2.0])}

MODELS = {}
"""name → (function, its arguments). The function returns a dict of results."""


def add(name, function, *groups, **arguments):
    MODELS[name] = function, {key: value for group in groups for key, value in group.items()} | arguments


def take(fit, names):
    return {name: getattr(fit, name) for name in names.split()}


# Maximum likelihood and MAP

known_variance = ef.Family(
    T=lambda x: x,
    A=lambda t, variance: variance * t**2 / 2,
    log_h=lambda x, variance: -(x**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2,
    hyper={"variance": 1.0},
)


def mle(family, x=None, **options):
    def function(x=x, hyper=None, mean=None, variance=None, tau=None, n0=None, **arguments):
        own = family if hyper is None else family.with_hyper(**hyper)
        if mean is not None:
            arguments["prior"] = ef.NormalPrior(mean, variance)
        if tau is not None:
            arguments["prior"] = ef.Conjugate(own, tau, n0)
        fit = own.fit(x, **arguments, **options)
        return take(fit, "theta cov loglik aic bic hyper_se") | {"hyper": fit.family.hyper}

    return function


SAMPLE = {"x": POSITIVES, "weights": WEIGHTS}
add("mle", mle(users.gamma), SAMPLE)
add("mle-closed-form", mle(F.Normal()), SAMPLE)
add("mle-computed", mle(users.computed.gamma), SAMPLE)
add("mle-singular", mle(users.categorical, CLASSES), weights=WEIGHTS)
add("mle-shape", mle(F.NegativeBinomial(), SPREAD, estimate="shape"), weights=WEIGHTS)
add("map", mle(known_variance), SAMPLE, hyper={"variance": 0.7}, mean=0.3, variance=0.5)
add("map-conjugate", mle(F.Gamma()), SAMPLE, tau=(3.0, 0.5), n0=2.0)


def merged(x, weights):
    normal = F.Normal()
    fit = normal.fit(normal.summarize(x[:9], weights[:9]) + normal.summarize(x[9:], weights[9:]))
    return take(fit, "params cov loglik")


add("mle-summaries", merged, SAMPLE)

# Conjugate posteriors


def conjugate(make, data=None):
    def function(weights, decay, x=data, **parameters):
        prior = make(**parameters)
        posterior = prior.update(x, weights, decay)
        return take(posterior, "tau n0 mode moments mean_theta") | {
            "evidence": prior.log_evidence(x, weights),
            "predictive": posterior.log_predictive(x[:2]),
            "density": posterior.log_prob(jax.tree.map(lambda part: 1.01 * part, posterior.mode)),
        }

    return function


UPDATE = {"weights": WEIGHTS, "decay": 0.8}
DIRICHLET = RNG.dirichlet([3, 4, 5], N)
add("conjugate-gamma", conjugate(F.Poisson().prior, COUNTS), UPDATE, shape=2.0, rate=1.0)
add(
    "conjugate-normal", conjugate(F.Normal().prior), UPDATE, x=REALS, mean=0.2, count=1.5, shape=2.0, rate=1.0
)
add(
    "conjugate-quadrature",
    conjugate(lambda **a: ef.Conjugate(users.exponential, **a)),
    UPDATE,
    x=POSITIVES,
    tau=3.0,
    n0=2.0,
)
add(
    "conjugate-laplace",
    conjugate(lambda **a: ef.Conjugate(users.dirichlet, **a), DIRICHLET),
    UPDATE,
    tau=np.array([-6.0, -5, -4.5]),
    n0=4.0,
)

# GLMs

INFERENCE = "coef se cov pvalues deviance null_deviance loglik log_evidence aic dispersion hyper_se"


def glm(family, y=None, results=INFERENCE, fit=ef.glm.fit, design=None, **options):
    def function(X=None, y=y, hyper=None, **arguments):
        own, X = family if hyper is None else family.with_hyper(**hyper), X if design is None else design(X)
        found = fit(own, X, y, **arguments, **options)
        rows = {
            name: (arguments | options)[name]
            for name in ("weights", "offset", "trials")
            if name in arguments | options
        }
        predicted = {"predict": found.predict(X, **rows), "log_prob": found.log_prob(X, y, **rows)}
        return take(found, results) | predicted | {"hyper": found.family.hyper}

    return function


POINT, BRIEF = "coef deviance loglik dispersion", "coef se loglik"
for link in ("probit", "cloglog", "loglog", "cauchit"):
    add(f"glm-{link}", glm(F.Bernoulli(), FLAGS, BRIEF, link=link), RIDGE)
for link in ("identity", "sqrt", "softplus"):
    add(f"glm-{link}", glm(F.Poisson(), COUNTS, BRIEF, link=link), RIDGE)
add("glm-natural", glm(users.poisson), RIDGE, y=POSITIVES)
add("glm-logit", glm(F.Binomial(), COUNTS, trials=COUNTS + SPREAD + 1), RIDGE, freq_weights=WEIGHTS[::-1])
add("glm-log", glm(F.Gamma(), link="log"), RIDGE, y=POSITIVES)
add("glm-inverse", glm(F.Gamma(), dispersion="mle"), RIDGE, y=POSITIVES)
add("glm-inverse_squared", glm(F.InverseGaussian()), RIDGE, y=POSITIVES)
add("glm-own-link", glm(F.Normal(), link=ef.glm.Link(inverse=jnp.sinh)), RIDGE, y=REALS, dispersion=0.8)
add("glm-matrix-penalty", glm(F.Normal()), ROWS, y=REALS, l2=np.array([[2.0, 0.5], [0.5, 1.0]]))
add("glm-tweedie", glm(F.Tweedie(1.5)), RIDGE, y=POSITIVES, hyper={"power": 1.5})
add("glm-hyper", glm(F.NegativeBinomial(3.0), SPREAD), RIDGE, hyper={"shape": 3.0})
add("glm-shape", glm(F.NegativeBinomial(), SPREAD), RIDGE)
add("glm-shared", glm(users.normal), RIDGE, y=REALS)
add("glm-classes", glm(F.Categorical(3), CLASSES), X=X, weights=WEIGHTS, l2=1.0)
add("glm-lasso", glm(F.Bernoulli(), FLAGS, POINT, link="probit"), RIDGE, l1=np.array([0.3, 50.0]))
add("glm-lasso-classes", glm(F.Categorical(3), CLASSES, POINT), X=X, weights=WEIGHTS, l1=0.2)
add("glm-firth", glm(F.Bernoulli(), X[:, 0] > 0, BRIEF, firth=True), ROWS)
add(
    "glm-aliased",
    glm(
        F.Gamma(),
        results="coef deviance loglik log_evidence",
        link="log",
        design=lambda X: jnp.c_[X[:, 0], 2 * X[:, 0], X[:, 1]],
    ),
    ROWS,
    y=POSITIVES,
)
add(
    "glm-sparse",
    glm(F.Gamma(), link="log", design=lambda _: scipy.sparse.csr_array(X * (X > -0.5))),
    y=POSITIVES,
    weights=WEIGHTS,
    offset=OFFSET,
    l2=0.5,
)
for name, solver in {
    "newton-cg": "newton-cg",
    "lbfgs": "lbfgs",
    "sgd": "sgd",
    "optax": optax.adam(0.05),
}.items():
    add(f"glm-{name}", glm(F.Bernoulli(), FLAGS, BRIEF, link="probit", solver=solver), RIDGE)
add(
    "fit_natural",
    glm(F.Normal(), results=BRIEF, fit=ef.glm.fit_natural, design=lambda X: (X, X[:, :1])),
    RIDGE | {"l2": 0.5},
    y=REALS,
)
add("fit_many", glm(F.Gamma(), results=BRIEF, fit=ef.glm.fit_many, link="log", batch_size=2), RIDGE, y=MANY)
add(
    "fit_many-shape",
    glm(F.NegativeBinomial(), np.stack([SPREAD, SPREAD[::-1]]), "coef hyper_se", fit=ef.glm.fit_many),
    RIDGE,
)


def diagnostics(X, y, **arguments):
    fit, rows = ef.glm.fit(F.Gamma(), X, y, link="log", **arguments), arguments.copy()
    rows.pop("l2")
    return {
        "residuals": fit.residuals(X, y, **rows),
        "influence": fit.influence(X, y, **rows),
        "robust_cov": fit.robust_cov(X, y, "HC3", **rows),
        "interval": fit.interval(X, **rows),
        "conf_int": fit.conf_int(),
        "draws": fit.sample_coef(KEY),
    }


def path(X, y, **arguments):
    found = ef.glm.fit_path(F.Normal(), X, y, folds=3, **arguments)
    return take(found, "penalties coef cv_loss cv_se")


add("glm-diagnostics", diagnostics, RIDGE, y=POSITIVES)
add(
    "fit_path",
    path,
    ROWS,
    y=REALS,
    penalties=np.array([12.0, 1.0]),
    l1_ratio=0.6,
    penalty_factors=np.array([1.0, 1.3]),
)


def tuned(X, y, **arguments):
    found = ef.glm.tune_penalties(F.Normal(), X, y, **arguments)
    return {"l2": found.l2, "loss": found.loss, "coef": found.fit.coef}


add("tune_penalties", tuned, X=X, y=REALS, weights=WEIGHTS, spread=1.5)

# Kernel models


def kernel(family, y=None, make=K.RBF, fit=K.fit, **options):
    def function(X, lengthscale, variance, y=y, **arguments):
        found = fit(family, make(lengthscale=lengthscale, variance=variance), X, y, **arguments, **options)
        extra = {"covariates": NEW[:, :1]} if "covariates" in arguments else {}
        shift = extra | ({"offset": 0.0} if "offset" in arguments else {})
        return take(found, "log_evidence dispersion kernel") | {
            "latent": found.latent(NEW, **extra),
            "predict": found.predict(NEW, **shift),
            # Over several predictors it is a quasi-random sum, with two or three digits.
            "log_predictive": () if fit is K.fit_natural else found.log_predictive(NEW, y[:3], **shift),
            "hyper": found.family.hyper,
        }

    return function


def density(x, lengthscale, variance, weights):
    fit = K.fit_density(
        K.RBF(lengthscale, variance), x, ef.support.Reals(), weights=weights, rank=16, nodes=256
    )
    return {
        "evidence": fit.log_evidence,
        "log_prob": fit.log_prob(NEW[:, 0]),
        "predict": fit.predict(NEW[:, 0]),
    }


SCALES = {"lengthscale": np.array([1.2, 0.8]), "variance": 0.7}
add(
    "kernel-normal",
    kernel(F.Normal(), intercept=True),
    ROWS,
    SCALES,
    y=REALS,
    dispersion=0.5,
    covariates=X[:, :1] ** 2,
)
add("kernel-poisson", kernel(F.Poisson(), COUNTS, lambda **a: K.Matern(1.5, **a)), ROWS, SCALES)
add("kernel-link", kernel(F.Bernoulli(), FLAGS, link="probit"), ROWS, SCALES)
add("kernel-low-rank", kernel(F.Poisson(), COUNTS, rank=6), ROWS, SCALES)
add("kernel-classes", kernel(F.Categorical(3), CLASSES), SCALES, X=X, weights=WEIGHTS)
add(
    "kernel-tuned",
    functools.partial(kernel(F.Normal(), tune=True), lengthscale=1.0, variance=1.0),
    X=X,
    y=np.sin(1.5 * X[:, 0]) + 0.2 * REALS,
    weights=WEIGHTS,
)
add("kernel-shape", kernel(F.NegativeBinomial(), SPREAD, intercept=True), ROWS, lengthscale=1.0, variance=0.1)
add(
    "kernel-natural",
    kernel(F.Normal(), make=lambda **a: (K.RBF(**a), K.RBF(1.0, 0.01)), fit=K.fit_natural),
    SCALES,
    ROWS,
    y=REALS,
)
add("kernel-density", density, x=REALS, lengthscale=1.0, variance=0.7, weights=WEIGHTS)

# CRFs and fields

STEPS, LABELS, LENGTHS = X.reshape(6, 4, 2), RNG.integers(0, 3, (6, 4)), np.array([4, 3, 4, 2, 4, 4])
RING = ef.graph.MarkovField([3] * 4, [(0, 1), (1, 2), (2, 3), (3, 0)])
TABLES = tuple(RNG.normal(0, 0.4, (4, 3, 3)))
# Over 256 entries, so that no Fisher matrix is formed.
LONG = ef.graph.MarkovField([3] * 31, [(i, i + 1) for i in range(30)])
STATES = RNG.integers(0, 3, (150, 31))


def crf(labels=LABELS, **options):
    def function(X, lengthscale=None, **arguments):
        if lengthscale is not None:
            arguments["kernel"] = K.RBF(lengthscale)
        fit = ef.crf.fit(X, labels, 3, **arguments, **options)
        found = take(fit, "transition objective" + " coef" * (lengthscale is None))
        return found | {"marginals": fit.marginals(X[:2]), "log_prob": fit.log_prob(X[:2], LABELS[:2])}

    return function


def field(family):
    x = STATES[:, : family.event_shape[0]]

    def function(weights, variance=None):
        fit = family.fit(x, weights, None if variance is None else ef.NormalPrior(0.0, variance))
        return {"theta": fit.theta, "loglik": fit.loglik, "marginals": family.marginals(fit.theta)}

    return function


add("crf", crf(lengths=LENGTHS), X=STEPS, l2=0.7)
add("crf-lasso", crf(), X=STEPS, l1=0.3, l2=0.7)
add("crf-partial", crf(np.where(STEPS[..., 0] > 1, -1, LABELS)), X=STEPS, l2=0.7)
add("crf-kernel", crf(), X=STEPS, l2=0.7, lengthscale=1.0)
add("crf-field", crf(field=RING), X=STEPS, l2=0.7)
add("field", field(RING), weights=RNG.uniform(0.5, 2, 150))
add("field-matrix-free", field(LONG), weights=RNG.uniform(0.5, 2, 150))
add("field-prior", field(LONG), weights=RNG.uniform(0.5, 2, 150), variance=0.6)
add("loopy", lambda theta: take(ef.graph.loopy(RING, theta), "marginals log_partition"), theta=TABLES)

# EM

GROUPS = np.arange(N) // 4 % 2
TWO = 3.0 * GROUPS + 0.9 * RNG.normal(size=N)


def latent(fit, family, x=None):
    def function(x=x, hyper=None, tau=None, n0=None, **arguments):
        own = family if hyper is None else family.with_hyper(**hyper)
        prior = None if tau is None else ef.Conjugate(own, tau, n0)
        found = fit(own, x, 2, key=KEY, prior=prior, restarts=1, **arguments)
        return take(found, "theta loglik objective") | {
            "posterior": found.posterior(x),
            "log_prob": found.log_prob(x),
        }

    return function


def lines(X, y, **arguments):
    fit = ef.latent.fit_glm_mixture(
        F.Normal(), X, y, 2, key=KEY, restarts=1, labels=np.where(np.arange(N) < 8, GROUPS, -1), **arguments
    )
    return take(fit, "coef dispersion weights loglik") | {"predict": fit.predict(NEW)}


add("mixture", latent(ef.latent.fit_mixture, F.Normal()), x=TWO, weights=WEIGHTS, pseudo_count=0.5)
add(
    "mixture-prior",
    latent(ef.latent.fit_mixture, known_variance),
    x=TWO,
    hyper={"variance": 0.8},
    tau=1.0,
    n0=0.5,
)
add("hmm", latent(ef.latent.fit_hmm, users.normal), x=TWO, pseudo_count=0.5)
add("glm-mixture", lines, X=X, y=TWO + X[:, 0], weights=WEIGHTS, l2=0.5)
