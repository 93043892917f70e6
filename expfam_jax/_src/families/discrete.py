"""Families of counts and classes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.support import Counts, check_size
from expfam_jax._src.special.logspace import log_softmax, logsumexp, sigmoid, softmax, softplus
from expfam_jax._src.special.saddlepoint import log_poisson


def _logit(p: Array) -> Array:
    return jnp.log(p) - jnp.log1p(-p)


_BERNOULLI = Family(
    T=lambda x: x,
    A=softplus,
    support=Counts(0, 1),
    name="Bernoulli",
    to_params=lambda theta: {"p": sigmoid(theta)},
    from_params=_logit,
    natural=_logit,
    log_prob=lambda theta, x: -softplus((1 - 2 * x) * theta),
    sample=lambda key, theta: jax.random.bernoulli(key, sigmoid(theta)).astype(int),
)


def Bernoulli() -> Family:
    """0 or 1, with parameter `p`. T = x and θ = log(p / (1 − p)).

    >>> float(ef.families.Bernoulli().fit([True, False, False, False]).params["p"])
    0.25
    """
    return _BERNOULLI


def _binomial_log_prob(theta: Array, x: Array, trials: Array) -> Array:
    # Successes and failures are two Poisson counts, given their sum. No large terms cancel in that form.
    mixed = (x > 0) & (x < trials)
    log_trials = jnp.log(jnp.where(mixed, trials, 1))
    successes = log_poisson(x, log_trials - softplus(-theta))
    failures = log_poisson(trials - x, log_trials - softplus(theta))
    unanimous = -trials * softplus(jnp.where(trials == 0, 0, jnp.where(x == 0, theta, -theta)))
    return jnp.where(mixed, successes + failures - log_poisson(trials, log_trials), unanimous)


_BINOMIAL = Family(
    T=lambda x: x,
    A=lambda theta, trials: trials * softplus(theta),
    log_h=lambda x, trials: gammaln(trials + 1) - gammaln(x + 1) - gammaln(trials - x + 1),
    support=Counts(0, "trials"),
    hyper={"trials": 1},
    name="Binomial",
    to_params=lambda theta: {"p": sigmoid(theta)},
    from_params=_logit,
    natural=lambda mean, trials: jnp.log(mean) - jnp.log(trials - mean),
    log_prob=_binomial_log_prob,
    sample=lambda key, theta, trials: jax.random.binomial(key, trials, sigmoid(theta)).astype(int),
)


def Binomial(trials: Any = 1) -> Family:
    """Successes in `trials` trials, with parameter `p`. T = x and θ = log(p / (1 − p)).

    A GLM takes `trials=` itself, one value a row.

    >>> round(float(ef.families.Binomial(10).fit([2, 4]).params["p"]), 10)
    0.3
    """
    family = _BINOMIAL.with_hyper(trials=trials)
    known = concrete(family.hyper["trials"])
    if known is not None and not ((known >= 0) & (known == known.round())).all():
        raise ValueError(f"trials is {trials}, but must hold whole numbers from 0.")
    return family


@dataclasses.dataclass(frozen=True)
class _OneHot:
    """Equal for equal `k`, unlike a closure, so that every `Categorical(k)` shares its compiled code."""

    k: int

    def __call__(self, x: Array) -> Array:
        return x == jnp.arange(self.k)


def _logits(probs: Array) -> Array:
    return jnp.where(jnp.abs(jnp.sum(probs) - 1) <= 1e-4, jnp.log(probs), jnp.nan)


_CATEGORICAL: dict[str, Any] = {
    "A": lambda theta: logsumexp(theta),
    "name": "Categorical",
    "to_params": lambda theta: {"probs": softmax(theta)},
    "from_params": _logits,
    "natural": _logits,
    "log_prob": lambda theta, x: log_softmax(theta)[x.astype(int)],
    "sample": lambda key, theta: jax.random.categorical(key, theta),
}


def Categorical(k: int) -> Family:
    """A class from 0 to `k` − 1, with parameter `probs`. T is its indicator vector and θ holds `k` logits.

    >>> ef.families.Categorical(3).fit([0, 2, 2, 1]).params["probs"].round(10).tolist()
    [0.25, 0.25, 0.5]
    """
    k = check_size("k", k, 2)
    return Family(T=_OneHot(k), support=Counts(0, k - 1), **_CATEGORICAL)


def _poisson_sample(key: Array, theta: Array) -> Array:
    # JAX's sampler works in float32, and is wrong for large rates. So first skip to an event that is all but
    # sure to come in time, whose arrival is gamma distributed, until the time left is short.
    def skip(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, events, rate = state
        key, own = jax.random.split(key)
        sure = jnp.floor(rate - 10 * jnp.sqrt(rate))
        return key, events + sure, rate - jax.random.gamma(own, sure, dtype=rate.dtype)

    start = key, jnp.zeros_like(theta), jnp.exp(theta)
    key, events, rate = jax.lax.while_loop(lambda state: state[2] > 1e4, skip, start)
    fits = events + 2e4 < float(jnp.iinfo(jnp.result_type(int)).max)
    return jnp.where(fits, events.astype(int) + jax.random.poisson(key, rate), -1)


_POISSON = Family(
    T=lambda x: x,
    A=jnp.exp,
    log_h=lambda x: -gammaln(x + 1),
    support=Counts(),
    name="Poisson",
    to_params=lambda theta: {"rate": jnp.exp(theta)},
    from_params=lambda rate: jnp.log(rate),
    natural=jnp.log,
    log_prob=lambda theta, x: log_poisson(x, theta),
    sample=_poisson_sample,
)


def Poisson() -> Family:
    """Counts, with parameter `rate`. T = x and θ = log(rate).

    >>> round(float(ef.families.Poisson().fit([1, 2, 6]).params["rate"]), 10)
    3.0
    """
    return _POISSON
