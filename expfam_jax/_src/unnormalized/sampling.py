"""Draws and estimates of `A` by MCMC, for a batch of θ, with a warning wherever they cannot be trusted."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, concrete, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import broadcast_shape, map_in_turn, only_if
from expfam_jax._src.base.extras import require
from expfam_jax._src.base.keys import scrambled
from expfam_jax._src.base.memory import check_memory
from expfam_jax._src.base.precision import eager, float_type
from expfam_jax._src.base.text import entry
from expfam_jax._src.canonical.definition import Definition, Natural, Unavailable
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.support import (
    Circle,
    Interval,
    Positive,
    PositiveDefinite,
    Reals,
    Simplex,
    Sphere,
)
from expfam_jax._src.solve.implicit import refuse_derivatives
from expfam_jax._src.solve.status import warn
from expfam_jax._src.unnormalized import moves
from expfam_jax._src.unnormalized import sampler_continuous as continuous
from expfam_jax._src.unnormalized import sampler_discrete as discrete
from expfam_jax._src.unnormalized.annealing import anneal, log_mean_exp
from expfam_jax._src.unnormalized.chains import (
    Verdict,
    clock_of,
    equilibrate,
    pooled,
    record,
    scatter,
)
from expfam_jax._src.unnormalized.sampler import Sampler

_DISCRETE = {
    moves.Listed: discrete.Choices,
    moves.Counted: discrete.LongCounts,
    moves.Swaps: discrete.Transpositions,
}
_CONTINUOUS: dict[Any, type[Sampler]] = {
    Circle: continuous.Angles,
    Reals | Positive | Interval: continuous.Box,
    Sphere: continuous.Directions,
    Simplex: continuous.Proportions,
    PositiveDefinite: continuous.Factors,
}
_FOR_DERIVATIVES = 32
_FAULTS = {
    Verdict.UNMIXED: (
        "the Markov chains did not mix: from different starts they stay in different places, as when modes "
        "are far apart, a model is cold or degenerate, or the tails are very heavy. {unmixed} "
        "Try a θ with weaker interactions"
    ),
    Verdict.IMPROPER: (
        "the density cannot be normalised: θ is invalid, or the mass does not die away toward an edge of the "
        "support or infinity. {invalid} Check the signs in θ"
    ),
    Verdict.IMPOSSIBLE: (
        "no chain found an observation of positive probability. {invalid} Check that T and log h are finite "
        "on the support, and that any evidence is possible"
    ),
}


def kind_of(definition: Definition) -> type[Sampler] | None:
    """Return the sampler for a family's support, if there is one. A support may name its own `_sampler`."""
    support = definition.support
    if hasattr(support, "_sampler"):
        return support._sampler  # type: ignore[union-attr]
    if (sites := moves.moves_of(definition)) is not None:
        return _DISCRETE.get(type(sites))
    return next((kind for supports, kind in _CONTINUOUS.items() if isinstance(support, supports)), None)


def sampler_of(form: Form, theta: Array) -> Sampler:
    """Return the sampler of one distribution, or raise if it has none or is too large."""
    label = form.definition.label
    if (kind := kind_of(form.definition)) is None:
        raise Unavailable(
            f"MCMC has no moves for the support of {label}. Give it one from ef.support that is either "
            "discrete or continuous, such as support=ef.support.Reals()."
        )
    sampler = kind(form, theta)
    if isinstance(sampler, continuous.Hamiltonian):
        if sampler.size > continuous.MOST_COORDINATES:
            raise ValueError(
                f"An observation of {label} needs {sampler.size:,} coordinates, but MCMC on a continuous "
                f"support takes at most {continuous.MOST_COORDINATES:,}. Use a smaller model, or NumPyro."
            )
        require("blackjax")
    numbers = sampler.chains * (200 * sampler.size + 4 * form.layout.size * (not sampler.is_sparse))
    check_memory(numbers, theta.dtype, f"MCMC for {label}", "Use a smaller model.")
    return sampler


def samplers_of(form: Form, theta: Natural) -> tuple[Sampler, tuple[int, ...]]:
    """Return a stack of samplers, and the leading axes of θ and the hyperparameters that it flattens."""
    ranks = form.definition.hyper_ranks, form.layout.ranks
    given, sizes = cast((form.hyper, theta), float_type(theta)), form.layout.sizes
    count = math.prod(batch := broadcast_shape(given, ranks))

    def flatten(array: Array, rank: int) -> Array:
        shape = array.shape[array.ndim - rank :]
        return xp.broadcast_to(array, batch + shape).reshape(count, *shape)

    hyper, parts = jax.tree.map(flatten, given, ranks)
    flat = [part.reshape(count, size) for part, size in zip(jax.tree.leaves(parts), sizes, strict=True)]
    samplers = sampler_of(Form(hyper, form.definition), xp.concatenate(flat, axis=1))
    if form.definition.domain is not None:
        inside = concrete(xp.vmap(Form.in_domain)(samplers.form, samplers.theta))
        for index in () if inside is None else np.argwhere(~inside.reshape(batch))[:1]:
            raise ValueError(f"{entry('theta', index)} is outside the domain of {form.definition.label}.")
    return samplers, batch


def _each(function: Callable[[Sampler, Array], Any], samplers: Sampler, key: Array) -> Any:
    """Apply `function` to one distribution at a time, each with its own random numbers."""
    return map_in_turn(function, samplers, scrambled(clock_of(key), len(samplers.theta)))


def _report(verdicts: Array, unmixed: str, invalid: str) -> None:
    """Warn once for each kind of failure. A traced call returns no status, so it warns by a callback.

    `unmixed` and `invalid` say what the result is when the chains did not mix, and when they could not run.
    """

    def tell(verdicts: Any) -> None:
        for verdict, text in _FAULTS.items():
            if count := np.sum(np.asarray(verdicts) == verdict):
                where = (
                    "At this θ" if verdicts.size == 1 else f"At {count:,} of {verdicts.size:,} values of θ"
                )
                warn(f"{where} {text.format(unmixed=unmixed, invalid=invalid)}.")

    if (known := concrete(verdicts)) is None:
        jax.debug.callback(tell, verdicts)
    else:
        tell(known)


@full_precision
def draw(samplers: Sampler, batch: tuple[int, ...], key: Array, sizes: tuple[int, ...]) -> Array:
    """Return nearly independent draws, (*sizes, *batch, *event_shape), which are NaN for an invalid θ."""
    shape = (count := math.prod(sizes), *samplers.form.definition.event_shape)
    if 0 in sizes + batch:
        return xp.zeros(sizes + batch + shape[1:], samplers.theta.dtype)
    check_memory(3 * len(samplers.theta) * math.prod(shape), samplers.theta.dtype, "Sampling", "Draw fewer.")

    def one(sampler: Sampler, clock: Array) -> tuple[Array, Array]:
        chains, verdict = equilibrate(sampler, scatter(sampler, clock))
        moves_apart = xp.ceil(2 * chains.correlation_time) * chains.thinning
        thinning = xp.where(verdict == Verdict.MIXED.value, moves_apart, 1)
        chains = chains._replace(thinning=thinning.astype(np.int32))
        run = functools.partial(
            record, sampler, chains, -(-count // sampler.chains), lambda snapshot: snapshot.x
        )
        missing = xp.full(shape, np.nan, sampler.theta.dtype)
        return only_if(verdict <= Verdict.UNMIXED.value, lambda: pooled(run()[1])[:count], missing), verdict

    draws, verdicts = _each(one, xp.stop_gradient(samplers), key)
    unmixed = "The draws may miss modes, or give them the wrong weights."
    _report(verdicts, unmixed, "The draws are NaN, or −1 if they are integers.")
    message = "Draws by MCMC have no gradient. Pass θ through jax.lax.stop_gradient."
    return refuse_derivatives(message, xp.swapaxes(draws, 0, 1).reshape(sizes + batch + shape[1:]), samplers)


@full_precision
def estimate(samplers: Sampler, batch: tuple[int, ...], key: Array) -> tuple[Array, Array]:
    """Return an estimate of `A` for each θ, and its standard error."""
    if 0 in batch:
        return (xp.zeros(batch, samplers.theta.dtype),) * 2

    def one(differentiable: Sampler, clock: Array) -> tuple[Array, Array, Array]:
        sampler = xp.stop_gradient(differentiable)
        chains, verdict = equilibrate(sampler, scatter(sampler, clock))
        mixed, nan = verdict == Verdict.MIXED.value, xp.asarray(np.nan, sampler.theta.dtype)
        run = functools.partial(anneal, sampler, chains, mixed)
        value, se = only_if(verdict <= Verdict.UNMIXED.value, run, (nan, nan))
        if not xp.on_host:  # Reweighting a sample gives the derivatives of `A`, of every order.
            z = pooled(record(sampler, chains, _FOR_DERIVATIVES, lambda snapshot: snapshot.state.z)[1])
            logs = jax.vmap(differentiable.log_density)(z)
            change = log_mean_exp(logs - xp.stop_gradient(logs))[0]
            value = value + xp.where(xp.isfinite(change), change, 0)
        verdict = xp.where(mixed & ~xp.isfinite(se), Verdict.UNMIXED.value, verdict)
        return value, xp.where(verdict == Verdict.UNMIXED.value, xp.inf, se), verdict

    values, errors, verdicts = _each(one, samplers, key)
    _report(verdicts, "The estimate of A may be far too low, so its standard error is inf.", "A is NaN.")
    return values.reshape(batch), errors.reshape(batch)


@eager("theta")
def sample(form: Form, theta: Natural, key: Array, sizes: tuple[int, ...]) -> Array:
    """Like `draw`, for a family and its θ."""
    return draw(*samplers_of(form, theta), key, sizes)


@eager("theta")
def log_partition(form: Form, theta: Natural, key: Array) -> tuple[Array, Array]:
    """Like `estimate`, for a family and its θ."""
    return estimate(*samplers_of(form, theta), key)
