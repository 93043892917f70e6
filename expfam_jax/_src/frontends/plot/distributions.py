"""One interface to any fitted distribution, for plotting: its density, its components and its support."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._src.canonical.support import Counts, Finite, Support, ZeroOrPositive, ends_of
from expfam_jax._src.combinators.supports import directions
from expfam_jax._src.conjugate.conjugate import Conjugate
from expfam_jax._src.family.fit import Fit
from expfam_jax._src.kernel.density_fit import DensityFit
from expfam_jax._src.latent.hmm import HMMFit

_LONGEST_SUM = 2**16


class Distribution(NamedTuple):
    """What `density` needs of any fit."""

    name: str
    support: Support | None
    event_shape: tuple[int, ...]
    hyper: dict[str, Any]
    parts: Callable[[np.ndarray], np.ndarray]
    """Takes points, and returns each component's density times its weight, as (points, components)."""
    draw: Callable[[int], Any] | None
    part_name: str = "component"

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.parts(points).sum(axis=1)

    @property
    def ends(self) -> tuple[float, float] | None:
        """The ends of the support, if it is a known range of numbers."""
        ends = (0.0, math.inf) if isinstance(self.support, ZeroOrPositive) else ends_of(self.support)
        if ends is None:
            return None
        low, high = (float(self.hyper[end] if isinstance(end, str) else end) for end in ends)
        return low, high

    @property
    def is_bivariate(self) -> bool:
        """Whether an observation is two numbers that have a joint density."""
        tangents = np.eye(2) if self.support is None else directions(self.support, self.event_shape)
        return self.event_shape == (2,) and tangents is not None and tangents.shape == (2, 2)


def _exp(logs: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(np.asarray(logs, float)).reshape(len(logs), -1)


def distribution_of(fit: Any, x: np.ndarray) -> Distribution:
    """Return the distribution of one observation. An HMM's states are weighted by their shares of x."""
    if isinstance(fit, DensityFit):
        support = fit.support
        return Distribution(
            "kernel density", support, support.event_shape, {}, lambda at: _exp(fit.log_prob(at)), None
        )
    family, (first, second) = fit.family, jax.random.split(jax.random.key(0))
    name, where = family._form.definition.name or "fit", (family.support, family.event_shape, family.hyper)
    if isinstance(fit, Conjugate):
        return Distribution(
            "predictive",
            *where,
            lambda at: _exp(fit.log_predictive(at)),
            lambda count: family.sample(first, fit.sample(second, count)),
        )
    if isinstance(fit, Fit):
        return Distribution(
            name,
            *where,
            lambda at: _exp(family.log_prob(fit.theta, at)),
            lambda count: family.sample(first, fit.theta, count),
        )
    hidden = isinstance(fit, HMMFit)
    weights = np.asarray(fit.posterior(x)).mean(axis=0) if hidden else np.asarray(fit.weights)
    return Distribution(
        "mixture",
        *where,
        lambda at: weights * _exp(family.log_prob(fit.theta, at[:, None])),
        lambda count: fit._emit(first, jax.random.choice(second, len(weights), (count,), p=weights)),
        "state" if hidden else "component",
    )


def is_whole(x: np.ndarray) -> bool:
    return bool(np.all(x == np.round(x)))


def count_range(distribution: Distribution, x: np.ndarray) -> tuple[float, float] | None:
    """Return the first and last whole number that has a probability, or None if x is not a count.

    With no declared support, the density's formula may give a value anywhere. x is then taken to be a count
    if the data are whole numbers, and the values add up to 1 over a run of whole numbers that contains the
    data.
    """
    if distribution.support is not None:
        return distribution.ends if isinstance(distribution.support, Counts) else None
    if not is_whole(x) or x.min() < 0:
        return None
    reach = 10 * np.ptp(x) + 100
    low = max(0, x.min() - reach)
    points = np.arange(low, low + min(_LONGEST_SUM, 2 ** np.ceil(np.log2(3 * reach))))
    values = np.nan_to_num(distribution(points), posinf=0)
    for first in (0, 1) if x.min() > low else (0,):
        complete = (np.abs(np.cumsum(values[first:]) - 1) < 1e-4) & (points[first:] >= x.max())
        if complete.any():
            return points[first], points[first:][complete][-1]
    return None


def finite_values(distribution: Distribution) -> np.ndarray | None:
    return np.unique(distribution.support.values) if isinstance(distribution.support, Finite) else None
