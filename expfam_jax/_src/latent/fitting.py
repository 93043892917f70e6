"""`fit_mixture`, `fit_hmm` and `fit_glm_mixture`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast, check_row_order, concrete
from expfam_jax._src.base.keys import read_request
from expfam_jax._src.base.memory import check_memory
from expfam_jax._src.chain.inputs import is_length
from expfam_jax._src.core.family import Family, form_of
from expfam_jax._src.core.form import Form
from expfam_jax._src.core.observations import check_one_distribution, explain_weight, is_weight
from expfam_jax._src.core.prior import check_prior, flatten_prior, read_prior
from expfam_jax._src.core.summary import read_sample
from expfam_jax._src.core.support import check_size
from expfam_jax._src.core.weighted import Sample
from expfam_jax._src.glm.diagnosis import explain_invalid
from expfam_jax._src.glm.inputs import is_sparse, read
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.options import read_flag
from expfam_jax._src.glm.screening import screen as screen_rows
from expfam_jax._src.glm.weighted import Regression, likeliest_dispersion
from expfam_jax._src.latent.hmm import HMMFit
from expfam_jax._src.latent.inputs import is_missing, read_init, read_labels, read_sequences, screen
from expfam_jax._src.latent.laws import Independent, Markov
from expfam_jax._src.latent.mixtures import GLMMixtureFit, MixtureFit
from expfam_jax._src.latent.model import Latent, Outcome, Params, estimate
from expfam_jax._src.solve.em import read_em_limits
from expfam_jax._src.solve.limits import read_number
from expfam_jax._src.solve.status import Status, is_converged, stalled_advice, warn

# EM holds about this many numbers for each row and component, and one more for each restart.
_COPIES = 16


class _Options(NamedTuple):
    """The arguments that the three models share."""

    key: Any
    restarts: Any
    pseudo_count: Any
    tol: Any
    max_steps: Any
    progress: Any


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
    """Fit a mixture of any family by EM. With every label given, it is the generative classifier.

    >>> counts = [0, 1, 0, 2, 1, 30, 28, 35]
    >>> fit = ef.latent.fit_mixture(ef.families.Poisson(), counts, 2, key=jax.random.key(0))
    >>> sorted(fit.params["rate"].round(3).tolist()), sorted(fit.weights.round(3).tolist())
    ([0.8, 31.0], [0.375, 0.625])

    Args:
        x: (n, *event_shape). An observation that is wholly NaN is missing.
        key: decides the starts. None is a fixed key.
        labels: (n,) components, with −1 for unknown, or an (n, components) mask of those possible.
        prior: an `ef.Conjugate` or `ef.NormalPrior` for each component's θ. It prevents collapse.
        restarts: how many starts to try. The best that did not collapse wins.
        weights: how many times each row counts.
        pseudo_count: is added to each expected count of the labels.
        init: one start in place of the restarts: an earlier fit, or a dict of its `theta` and `weights`.
        tol: the squared Hellinger step of the posteriors at which to stop: 1e-14, or 1e-9 in float32.
        max_steps: the most EM steps, by default 3,000.
    """
    check_row_order(x=x, labels=labels, weights=weights)
    form, x, weights = read_sample(form_of(family), x, weights)
    count, options = (
        _check_count("components", components, len(x), restarts, x.dtype),
        _Options(key, restarts, pseudo_count, tol, max_steps, progress),
    )
    weights, sound = _read_weights(weights, len(x), x.dtype)
    x, seen, valid = screen(form, x, weights > 0)
    allowed, proper, certain = read_labels(labels, weights > 0, count)
    law = Independent(jnp.where(seen | ~allowed.all(axis=1), weights, 0))
    start = read_init(init, form, {"weights": (count,)}, x.dtype)
    outcome = _run(
        _sample(form, x, prior), law, seen, allowed, x, start, options, valid & proper & sound, certain
    )
    return MixtureFit.of(cast(family, x.dtype), outcome)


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
    """Fit a hidden Markov model whose states emit from any family. The arguments are as in `fit_mixture`.

    >>> counts = [0, 1, 0, 2, 1, 30, 28, 35]
    >>> fit = ef.latent.fit_hmm(ef.families.Poisson(), counts, 2, labels=[0, -1, -1, -1, -1, -1, -1, 1])
    >>> fit.predict(counts).tolist(), fit.transition[0].round(3).tolist()
    ([0, 0, 0, 0, 0, 1, 1, 1], [0.8, 0.2])

    Args:
        x: one sequence, (T, *event_shape), or with `lengths`, (sequences, T, *event_shape).
        lengths: how many positions each sequence has. Nothing depends on the padding.
        labels: a state for each position, with −1 for unknown, or a mask of those possible.
        pseudo_count: is added to each expected count of a first state and of a transition.
        init: an earlier fit, or a dict of its `theta`, `start` and `transition`. Their zeros stay zero.
    """
    check_one_distribution(form := form_of(family), "Use jax.vmap to fit at several values.")
    check_row_order(x=x, labels=labels)
    x, lengths = read_sequences(form, x, lengths)
    steps, form = x.shape[lengths.ndim], cast(form, x.dtype)
    count, options = (
        _check_count("states", states, steps * lengths.size, restarts, x.dtype),
        _Options(key, restarts, pseudo_count, tol, max_steps, progress),
    )
    live = np.arange(steps).reshape((1,) * lengths.ndim + (steps,)) < lengths[..., None]
    x, seen, valid = screen(form, x, live)
    allowed, proper, certain = read_labels(labels, live, count)

    def by_time(values: Any) -> Any:
        return values.swapaxes(0, 1).reshape(-1, *values.shape[2:]) if lengths.ndim else values

    x, law = by_time(x), Markov(by_time(live).reshape(steps, -1))
    start = read_init(init, form, {"start": (count,), "transition": (count, count)}, x.dtype)
    valid &= proper & is_length(lengths, steps).all()
    outcome = _run(
        _sample(form, x, prior), law, by_time(seen), by_time(allowed), x, start, options, valid, certain
    )
    return HMMFit.of(cast(family, x.dtype), outcome)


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
    """Fit a mixture of regressions. The arguments are those of `fit_mixture` and `ef.glm.fit`, except that

    - `weights` say how many times each row counts;
    - each component has its own dispersion, at its maximum likelihood, unless `dispersion` is a number;
    - the penalties are on the log-likelihood itself, and not at dispersion 1.
    """
    check_row_order(X=X, y=y, labels=labels, weights=weights)
    if is_sparse(X):
        raise ValueError("X is a sparse matrix, but a mixture needs it dense. Pass X.toarray().")
    if isinstance(dispersion := likeliest_dispersion(family, dispersion), str) and dispersion != "mle":
        raise ValueError(f"dispersion is {dispersion!r}, but EM needs a likelihood. Pass a number, or None.")
    data = Data(X, y, freq_weights=1.0, offset=offset, trials=trials)
    inputs = read(
        family, data, link=link, intercept=intercept, l1=l1, l2=l2, dispersion=dispersion, estimate=estimate
    )
    (X,), y = inputs.shared.X, inputs.shared.y
    count, options = (
        _check_count("components", components, len(y), restarts, y.dtype),
        _Options(key, restarts, pseudo_count, tol, max_steps, progress),
    )
    weights, sound = _read_weights(weights, len(y), y.dtype)
    allowed, proper, certain = read_labels(labels, weights > 0, count)
    seen = (weights > 0) & ~is_missing(family._form, y)
    inputs = inputs._replace(shared=inputs.shared._replace(freq_weights=jnp.where(seen, weights, 0)))
    valid = jax.jit(screen_rows, static_argnums=3)(
        inputs.response, inputs.shared, jnp.isfinite(X).all(axis=1), False
    )[1]
    if concrete(valid) is not None and not valid:
        raise ValueError(explain_invalid(inputs, 0))

    law, features = Independent(jnp.where(seen | ~allowed.all(axis=1), weights, 0)), _scores(X, y, seen)
    outcome = _run(
        Regression.of(inputs, True),
        law,
        seen,
        allowed,
        features,
        None,
        options,
        valid & proper & sound,
        certain,
    )
    fits = dataclasses.replace(outcome.params.components.fit, _names=inputs.names)
    return GLMMixtureFit.of(fits, outcome)


def _check_count(name: str, count: Any, rows: int, restarts: Any, dtype: np.dtype) -> int:
    count, restarts = check_size(name, count, 1), check_size("restarts", restarts, 1)
    work = f"EM with {count:,} {name}, {rows:,} observations and {restarts:,} restarts"
    check_memory(count * (rows + count) * (_COPIES + restarts), dtype, work, "Use fewer of some of them.")
    return count


def _read_weights(weights: Any, rows: int, dtype: np.dtype) -> tuple[Any, Any]:
    """Return a weight for each row, and whether all are proper."""
    weights = np.ones(rows, dtype) if weights is None else cast(as_numbers(weights, "weights"), dtype)
    if weights.shape != (rows,):
        raise ValueError(f"weights has shape {weights.shape}, but must be ({rows},): one for each row.")
    for row in () if (known := concrete(weights)) is None else np.flatnonzero(~is_weight(known))[:1]:
        raise ValueError(explain_weight(known[row], f"weights[{row}]"))  # type: ignore[index]
    return weights, is_weight(weights).all()


def _sample(form: Form, x: Array, prior: Any) -> Sample:
    if (prior := read_prior(prior, x.dtype)) is not None:
        check_prior(prior := flatten_prior(prior, form.layout))
    return Sample(form, x, prior)


@jax.jit
def _scores(X: Array, y: Array, seen: Array) -> Array:
    """Return the residuals of a linear fit, alone and times each column. Regressions differ along these."""
    X, y = (
        jnp.where(seen[:, None], part.reshape(len(seen), -1), 0) for part in jax.lax.stop_gradient((X, y))
    )
    design = jnp.column_stack(
        [jnp.ones(len(X), X.dtype), X - jnp.sum(X, axis=0, keepdims=True) / jnp.sum(seen)]
    )
    design = jnp.where(seen[:, None], design, 0)
    residuals = y - design @ jnp.linalg.lstsq(design, y)[0]
    return (jnp.sign(design)[:, :, None] * residuals[:, None, :]).reshape(len(X), -1)


def _run(
    component: Sample | Regression,
    law: Independent | Markov,
    seen: Array,
    allowed: Any,
    features: Array,
    init: Params | None,
    options: _Options,
    valid: Array,
    certain: bool,
) -> Outcome:
    """Check the shared options, fit, and warn of any failure."""
    dtype, (key, _) = (
        features.dtype,
        read_request(jax.random.key(0) if options.key is None else options.key, ()),
    )
    model = Latent(component, law, seen, allowed.T, read_number(options.pseudo_count, "pseudo_count", dtype))
    limits, shown = (
        read_em_limits(options.tol, options.max_steps, dtype),
        read_flag(options.progress, "progress"),
    )
    restarts = 1 if certain or init is not None else int(options.restarts)
    outcome = estimate(
        model, features.reshape(len(features), -1).T, key, init, limits, valid, restarts, shown
    )
    if (status := concrete(outcome.status)) is None or is_converged(status):
        return outcome
    if status == Status.INVALID_DATA:
        raise ValueError("The data are impossible under init, or a penalty is not valid. Correct it.")
    if status == Status.NO_MLE:
        remedy = "l2=..., or a number as dispersion" if isinstance(component, Regression) else "a prior=..."
        which = np.flatnonzero(concrete(outcome.collapsed)).tolist()  # type: ignore[arg-type]
        warn(
            f"{'Every restart collapsed. In the first, c' if restarts > 1 else 'C'}omponents {which} collapsed: "
            "they have no maximum-likelihood estimate, as when one holds only equal values or separates its "
            f"classes. The fit is the last step before that. Pass {remedy}, or use fewer components."
        )
    elif status == Status.MAX_STEPS:
        warn(
            f"EM did not converge in {int(outcome.steps):,} steps. It is slow when components overlap or "
            "are too many. Raise max_steps, or use fewer."
        )
    else:
        warn(stalled_advice(dtype))
    return outcome
