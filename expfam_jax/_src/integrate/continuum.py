"""An interval of the real line, in a coordinate u that moves its ends to ±∞.

u is a logit between two finite ends, a log with one finite end, and arcsinh x with none.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.precision import data_epsilon
from expfam_jax._src.integrate.rules import clenshaw_curtis, even_rule
from expfam_jax._src.special.sums import error_limit

Terms = Callable[[Array], Array]
"""One observation → a vector, whose first entry is the log of a density."""

# Near 0, u is linear in x. The panels shrink geometrically there, to resolve a density of any scale.
_NEAR = np.array([1e-7, 1e-5, 1e-3, 0.04])
_FAR = np.array([30, 100, 400, 2e3, 1e4, 1e5, 1e6])
_EDGES = np.concatenate([_NEAR, [1.5, 4, 7, 10, 15, 22], _FAR])
_SCANNED_EDGES = np.concatenate([_NEAR, np.arange(0.75, 24.1, 0.75), _FAR])
_GRID_STEPS = 1024
_MOST_STEPS = 100


class Continuum(NamedTuple):
    """The numbers between two ends. An end is a float, or an array that may turn out to be infinite."""

    low: Any
    high: Any
    dtype: Any
    scans: bool = False
    straight: bool = False
    """Whether u is x itself if neither end is finite."""

    @property
    def slots(self) -> int:
        return 256 if self.scans else 56

    def edges(self) -> Array:
        """Return the edges of the first panels."""
        edges = _SCANNED_EDGES if self.scans else _EDGES
        return xp.asarray(np.concatenate([-edges[::-1], [0], edges]), self.dtype)

    def nodes(
        self, start: Array, stop: Array, fine: bool = False, rule: Callable = clenshaw_curtis
    ) -> tuple[Array, Array]:
        shares, rules = (part.view() for part in _unit_panel(fine, rule, start.dtype))  # See `arrays.cast`.
        width = (stop - start)[:, None]
        return start[:, None] + width * shares[None], width[None] * rules[:, None]

    def middle(self, start: Array, stop: Array) -> Array:
        return (start + stop) / 2

    def _by_kind(self, both: Callable, above: Callable, below: Callable, neither: Callable) -> Array:
        """Evaluate the formula for the case that both ends, only `low`, only `high` or neither is finite.

        Each formula takes (low, high), with a finite stand-in for an infinite end.
        """
        has_low, has_high = (_is_finite(end) for end in (self.low, self.high))
        low = either(has_low, lambda: self.low, lambda: either(has_high, lambda: self.high - 1, lambda: 0.0))
        ends = low, either(has_high, lambda: self.high, lambda: low + 1)
        return either(
            has_low,
            lambda: either(has_high, lambda: both(*ends), lambda: above(*ends)),
            lambda: either(has_high, lambda: below(*ends), lambda: neither(*ends)),
        )

    def place(self, u: Array) -> Array:
        """Return the x at u."""

        def between(low: Array, high: Array) -> Array:
            gap = (high - low) * (odds := xp.exp(-_abs(u))) / (1 + odds)
            central = (low + high) / 2 + (high - low) / 2 * xp.tanh(u / 2)
            return xp.where(xp.abs(u) < 1, central, xp.where(u < 0, low + gap, high - gap))

        def exp_if(used: Any, power: Array) -> Array:
            """Return exp(power), or 1 if it is not used, since its overflow would reach the gradient."""
            return xp.exp(either(used, lambda: power, lambda: xp.zeros_like(power)))

        has_low, has_high = _is_finite(self.low), _is_finite(self.high)
        return self._by_kind(
            between,
            lambda low, _: low + exp_if(has_low > has_high, u),
            lambda _, high: high - exp_if(has_high > has_low, -u),
            lambda *_: u if self.straight else _sinh(u),
        )

    def position(self, x: Array) -> Array:
        """Return the u of an x that is strictly between the ends."""

        def log(gap: Array) -> Array:
            return xp.log(xp.where(gap > 0, gap, 1))

        return self._by_kind(
            lambda low, high: log(x - low) - log(high - x),
            lambda low, _: log(x - low),
            lambda _, high: -log(high - x),
            lambda *_: x if self.straight else xp.arcsinh(x),
        )

    def log_stretch(self, u: Array) -> Array:
        """Return log dx/du."""
        return self._by_kind(
            lambda low, high: xp.log(xp.asarray(high - low, self.dtype) / 4) - 2 * log_cosh(u / 2),
            lambda *_: u,
            lambda *_: -u,
            lambda *_: xp.zeros((), self.dtype) if self.straight else log_cosh(u),
        )

    def _knots(self) -> Array:
        """Return three x near each end, as near as rounding allows, the outermost first."""
        ends = xp.stack([xp.asarray(end, self.dtype) for end in (self.low, self.high)])[:, None]
        finite, inward = xp.isfinite(ends), xp.array([[1], [-1]], self.dtype)
        steps, info = xp.array([[1, 4, 16]], self.dtype), xp.finfo(self.dtype)
        gap = xp.maximum(4 * info.eps * xp.abs(xp.stop_gradient(ends)), info.tiny**0.5)
        near = xp.where(finite, ends, 0) + inward * xp.where(finite, gap, 1) * steps
        return xp.where(finite, near, -inward * info.max**0.5 / 4 / steps)

    def evaluator(self, terms: Terms) -> Callable[[Array], Array]:
        """Return a function from many u to their `terms`, in columns, with the density taken in u.

        Much of the mass can lie where x rounds to an end, or overflows. There a term is extrapolated if it
        has converged, or if it is linear in u, as log x is. Otherwise it is NaN.
        """
        knots = self._knots()
        knot_u, at_knots = self.position(knots), xp.vmap(xp.vmap(terms))
        values = at_knots(xp.stop_gradient(knots))
        usable = xp.all(xp.isfinite(values), axis=(1, 2))
        if not xp.on_host:  # Overflow would reach the gradient.
            values = at_knots(xp.where(usable[:, None], knots, self.place(xp.zeros((), self.dtype))))
        slopes = (values[:, 1:] - values[:, :-1]) / (knot_u[:, 1:] - knot_u[:, :-1])[:, :, None]
        outer, inner = slopes[:, 0], slopes[:, 1]
        converged = xp.abs(outer) <= 0.6 * xp.abs(inner) + 16 * epsilon(knot_u) * xp.abs(values[:, 0])
        linear = usable[:, None] & ~converged & (xp.abs(outer - inner) <= error_limit(knot_u) * xp.abs(outer))
        known = (linear | (usable[:, None] & converged))[..., None]
        slope = xp.where(linear, outer, 0)[..., None]

        def at(u: Array) -> Array:
            inside = xp.where(u < knot_u[0, 0], knot_u[0, 0], xp.where(u > knot_u[1, 0], knot_u[1, 0], u))
            x, lower = self.place(inside), (u < 0)[None]
            excess = u - inside + xp.stop_gradient(inside - self.position(x))
            columns = xp.vmap(terms, 0, 1)(x) + excess[None] * xp.where(lower, slope[0], slope[1])
            columns = xp.concatenate([columns[:1] + self.log_stretch(u)[None], columns[1:]])
            # XLA may round two copies of u differently, so u == inside would not do.
            above, below = (u >= knot_u[0, 0])[None] | known[0], (u <= knot_u[1, 0])[None] | known[1]
            reached = xp.where(lower, above, below) & (xp.abs(u) < 0.999 * _EDGES[-1])[None]
            return xp.where(reached, columns, xp.nan)

        return at

    def up_to(self, x: Array) -> Array:
        """Return the u below which lie all the numbers that are at most x."""
        inside = (x > self.low) & (x < self.high)
        u = self.position(xp.where(inside, x, self.place(xp.zeros_like(x))))
        return xp.where(inside, u, xp.where(x > self.low, xp.inf, -xp.inf))

    def locate(self, density: Callable[[Array], Array], start: Array, stop: Array, share: Array) -> Array:
        """Return the x that has this share of a panel's mass below it. `density` sums to 1 over the panel."""

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high, u, _, steps = state
            points, rules = self.nodes(start[None], u[None])
            values = density(points[0])
            excess = xp.sum(rules[0, 0] * values) - share
            low, high = xp.where(excess < 0, u, low), xp.where(excess < 0, high, u)
            guess = u - excess / values[-1]
            bracketed = (guess >= low) & (guess <= high)
            close = bracketed & (xp.abs(guess - u) <= epsilon(u) ** 0.5 / 8 * (stop - start))
            done = close | (high - low <= 4 * epsilon(u) * xp.abs(u))
            return low, high, xp.where(bracketed, guess, (low + high) / 2), done, steps + 1

        first: tuple[Array, ...] = start, stop, start + share * (stop - start), xp.isnan(share), xp.int32(0)
        u = xp.while_loop(lambda state: ~state[3] & (state[4] < _MOST_STEPS), step, first)[2]
        return self.within(self.place(u))

    def within(self, x: Array) -> Array:
        """Move an x that has rounded to an end just inside it."""

        def inward(end: Any, sign: int) -> Array:
            end, info = xp.asarray(end, self.dtype), np.finfo(np.float32 if data_epsilon() else self.dtype)
            gap = xp.maximum(info.eps / 2 * xp.abs(end), info.tiny) * 1.001
            return xp.where(xp.isfinite(end), end + sign * gap, end)

        return xp.clip(x, inward(self.low, 1), inward(self.high, -1))


@functools.cache
def _unit_panel(fine: bool, rule: Callable, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    shares, rules = even_rule(_GRID_STEPS) if fine else rule()
    # An extra node of weight 0 beside each end shows the integrand's slope there.
    step = float(np.finfo(dtype).eps) ** 0.5
    shares, rules = np.insert(shares, [1, -1], [step, 1 - step]), np.insert(rules, [1, -1], 0, axis=1)
    return shares.astype(dtype), rules.astype(dtype)


def _abs(u: Array) -> Array:
    """Return |u|, with a slope of 1 at 0."""
    return xp.where(u < 0, -u, u)


def log_cosh(u: Array) -> Array:
    """Return log cosh u, without overflow."""
    return _abs(u) + xp.log1p(xp.exp(-2 * _abs(u))) - math.log(2)


def _sinh(u: Array) -> Array:
    # Inside a large sum, JAX 0.10.2 confuses expm1(−u) with expm1(u) if both appear, so only one is used.
    return xp.expm1(u) * (1 + xp.exp(-u)) / 2


def _is_finite(end: Any) -> Any:
    return bool(np.isfinite(end)) if isinstance(end, float) else xp.isfinite(end)


def either(flag: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """Like `where`, but if the flag is known while tracing, only the chosen branch is compiled."""
    if isinstance(flag, bool | np.bool_):
        return yes() if flag else no()
    return jax.tree.map(functools.partial(xp.where, flag), yes(), no())
