"""The public functions that fit latent models: `fit_mixture`, `fit_hmm` and `fit_glm_mixture`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from expfam_jax._src.base.arrays import cast, concrete
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.labels import check_row_order
from expfam_jax._src.base.precision import eager
from expfam_jax._src.canonical.observations import check_one_distribution
from expfam_jax._src.canonical.summary import read_sample
from expfam_jax._src.chain.inputs import is_length, live_positions
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.family.weighted import Sample
from expfam_jax._src.glm.diagnosis import explain_invalid
from expfam_jax._src.glm.inputs import is_sparse, read
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.screening import screen as screen_rows
from expfam_jax._src.glm.weighted import Regression, likeliest_dispersion
from expfam_jax._src.latent.hmm import HMMFit
from expfam_jax._src.latent.inputs import (
    columns_of,
    is_missing,
    read_init,
    read_labels,
    read_sequences,
    screen,
    screen_weights,
)
from expfam_jax._src.latent.laws import Independent, Markov, pack
from expfam_jax._src.latent.mixtures import GLMMixtureFit, MixtureFit
from expfam_jax._src.latent.model import Latent
from expfam_jax._src.latent.options import Options
from expfam_jax._src.latent.result import family_fields
from expfam_jax._src.latent.start import regression_features

_screen_rows = program("quasi")(screen_rows)


@eager("x", "weights")
def fit_mixture(
    family: Family,
    x: Any,
    components: int,
    *,
    key: Any = None,
    labels: Any = None,
    prior: Any = None,
    restarts: int = 8,
    weights: Any = None,
    pseudo_count: Any = 0.0,
    init: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    progress: bool = False,
) -> MixtureFit:
    """Fit a finite mixture of any family by the EM algorithm (Dempster, Laird and Rubin, 1977).

    Some or all of the rows may have known components. With all of them known, the fit is a generative
    classifier.

    >>> counts = [0, 1, 0, 2, 1, 30, 28, 35]
    >>> fit = ef.latent.fit_mixture(ef.families.Poisson(), counts, 2, key=jax.random.key(0))
    >>> sorted(fit.params["rate"].round(3).tolist()), sorted(fit.weights.round(3).tolist())
    ([0.8, 31.0], [0.375, 0.625])

    Args:
        family: the `ef.Family` of the components.
        x: observations, of shape (n, *event_shape). An observation that is wholly NaN is missing.
        components: the number of components.
        key: the JAX random key that chooses the starting points. The default is a fixed one.
        labels: (n,) known components, with −1 for unknown, or an (n, components) mask of the possible ones.
        prior: an `ef.Conjugate` or `ef.NormalPrior` for each component's θ. It keeps a component from
            collapsing, as a normal does when its variance shrinks to 0.
        restarts: how many starting points to try. The best fit that did not collapse is returned. If the
            restarts disagree, further rounds of as many try to improve on it.
        weights: (n,) how many times each row counts.
        pseudo_count: a number added to each component's expected count, which smooths the mixing proportions.
        init: one starting point in place of the restarts: an earlier fit, or a dict of its `theta` and
            `weights`. A mixing proportion of 0 stays 0.
        tol: EM stops when a step changes the components' posterior probabilities by less than this, in
            squared Hellinger distance. The default is 1e-14, or 1e-9 in float32.
        max_steps: the most EM steps to take. The default is 3,000.
        progress: whether to show a progress bar.

    Returns:
        A `MixtureFit`, with the mixing proportions in `weights` and the components in `theta` and `params`.
    """
    check_row_order(x=x, labels=labels, weights=weights)
    names = columns_of(form_of(family), x, init)
    form, x, weights = read_sample(form_of(family), x, weights)
    options = Options.read(x.dtype, key, restarts, pseudo_count, tol, max_steps, progress)
    count = options.read_count("components", components, len(x))
    weights, valid_weights = screen_weights(weights, x)
    x, seen, valid = screen(form, x, weights > 0)
    allowed, valid_labels, certain = read_labels(labels, weights > 0, count)
    law = Independent(xp.where(seen | ~allowed.all(axis=1), weights, 0))
    start = read_init(init, form, {"weights": (count,)}, x.dtype)
    model = Latent(Sample.of(form, x, prior), law, seen, allowed.T, options.pseudo_count)
    outcome = options.run(model, x, start, valid & valid_labels & valid_weights, certain)
    return MixtureFit(*family_fields(cast(family, x.dtype), outcome), _names=names)


@eager("x")
def fit_hmm(
    family: Family,
    x: Any,
    states: int,
    *,
    key: Any = None,
    lengths: Any = None,
    labels: Any = None,
    prior: Any = None,
    restarts: int = 8,
    pseudo_count: Any = 0.0,
    init: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    progress: bool = False,
) -> HMMFit:
    """Fit a hidden Markov model with emissions from any family, by EM.

    This is the Baum-Welch algorithm (Baum, Petrie, Soules and Weiss, 1970).

    >>> counts = [0, 1, 0, 2, 1, 30, 28, 35]
    >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), counts, 2, labels=[0, -1, -1, -1, -1, -1, -1, 1])
    >>> fit.predict(counts).tolist(), fit.transition[0].round(3).tolist()
    ([0, 0, 0, 0, 0, 1, 1, 1], [0.8, 0.2])

    The arguments not listed here are as in `fit_mixture`.

    Args:
        family: the `ef.Family` of the emissions.
        x: one sequence of shape (T, *event_shape), or with `lengths`, padded sequences of shape (sequences,
            T, *event_shape).
        states: the number of hidden states.
        lengths: (sequences,) how many positions each sequence has. The padding has no effect.
        labels: the known state at each position, with −1 for unknown, or a mask of the possible states.
        pseudo_count: a number added to the expected count of each first state and each transition.
        init: one starting point: an earlier fit, or a dict of its `theta`, `start` and `transition`.
            Probabilities of 0 stay 0.

    Returns:
        An `HMMFit`.
    """
    check_one_distribution(form := form_of(family), "Use jax.vmap to fit at several values.")
    check_row_order(x=x, labels=labels, lengths=lengths)
    names = columns_of(form, x, init)
    x, lengths = read_sequences(form, x, lengths)
    steps, form = x.shape[lengths.ndim], cast(form, x.dtype)
    options = Options.read(x.dtype, key, restarts, pseudo_count, tol, max_steps, progress)
    count = options.read_count("states", states, steps * lengths.size)
    x, seen, valid = screen(form, x, live := live_positions(lengths, steps))
    allowed, valid_labels, certain = read_labels(labels, live, count)
    if lengths.ndim:
        x, seen, allowed = (pack(values, live) for values in (x, seen, allowed))
    start = read_init(init, form, {"start": (count,), "transition": (count, count)}, x.dtype)
    law = Markov.of(live.reshape(-1, steps))
    model = Latent(Sample.of(form, x, prior), law, seen, allowed.T, options.pseudo_count)
    outcome = options.run(model, x, start, valid & valid_labels & is_length(lengths, steps).all(), certain)
    return HMMFit(*family_fields(cast(family, x.dtype), outcome), _names=names)


@eager("X", "y", "weights", "offset")
def fit_glm_mixture(
    family: Family,
    X: Any,
    y: Any,
    components: int,
    *,
    key: Any = None,
    labels: Any = None,
    restarts: int = 8,
    link: Any = None,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    l1: Any = 0.0,
    l2: Any = 0.0,
    dispersion: Any = None,
    estimate: str | Sequence[str] = (),
    pseudo_count: Any = 0.0,
    tol: Any = None,
    max_steps: Any = None,
    progress: bool = False,
) -> GLMMixtureFit:
    """Fit a mixture of GLMs by EM. Each row comes from one of several regressions, which is not observed.

    >>> x, y = [0, 1, 0, 1], [1, 2, 30, 10]
    >>> fit = ef.latent.fit_glm_mixture(ef.families.Poisson(), x, y, 2, labels=[0, 0, 1, 1])
    >>> jnp.exp(fit.coef).round(3).tolist()
    [[1.0, 2.0], [30.0, 0.333]]

    The arguments not listed here are as in `fit_mixture` and `ef.glm.fit`.

    Args:
        X: the design, of shape (n, p), or (n,) for one column. It must be dense.
        y: the responses, of shape (n, *event_shape).
        components: the number of regressions.
        weights: (n,) how many times each row counts.
        l1: the lasso penalty. It and `l2` apply to the log-likelihood itself, and not to its value at
            dispersion 1 as in `ef.glm.fit`.
        dispersion: a fixed number. By default each component has its own, estimated by maximum likelihood.

    Returns:
        A `GLMMixtureFit`.
    """
    check_row_order(X=X, y=y, labels=labels, weights=weights, offset=offset, trials=trials)
    if is_sparse(X):
        raise ValueError("X is a sparse matrix, but a mixture needs it dense. Pass X.toarray().")
    if isinstance(dispersion := likeliest_dispersion(family, dispersion), str) and dispersion != "mle":
        raise ValueError(f"dispersion is {dispersion!r}, but EM needs a likelihood. Pass a number, or None.")
    data = Data(X, y, freq_weights=1.0, offset=offset, trials=trials)
    inputs = read(
        family, data, link=link, intercept=intercept, l1=l1, l2=l2, dispersion=dispersion, estimate=estimate
    )
    (X,), y = inputs.shared.X, inputs.shared.y
    options = Options.read(y.dtype, key, restarts, pseudo_count, tol, max_steps, progress)
    count = options.read_count("components", components, len(y))
    weights, valid_weights = screen_weights(weights, y)
    allowed, valid_labels, certain = read_labels(labels, weights > 0, count)
    seen = (weights > 0) & ~is_missing(family._form, y)
    inputs = inputs._replace(shared=inputs.shared._replace(freq_weights=xp.where(seen, weights, 0)))
    valid = _screen_rows(inputs.response, inputs.shared, xp.isfinite(X).all(axis=1), False)[1]
    if concrete(valid) is not None and not valid:
        raise ValueError(explain_invalid(inputs, 0))

    law = Independent(xp.where(seen | ~allowed.all(axis=1), weights, 0))
    model = Latent(Regression.of(inputs, absolute=True), law, seen, allowed.T, options.pseudo_count)
    valid = valid & valid_labels & valid_weights
    outcome = options.run(model, regression_features(X, y, seen), None, valid, certain)
    fits = dataclasses.replace(outcome.params.components.fit, _names=inputs.names)
    return GLMMixtureFit(*outcome[1:], outcome.params.probabilities[0], fits)
