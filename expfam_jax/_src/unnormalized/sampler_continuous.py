"""Hamiltonian Monte Carlo, by BlackJAX, in coordinates that map all of ℝⁿ onto a continuous support."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import epsilon
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.extras import require
from expfam_jax._src.base.keys import scrambled
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.canonical.space import line_of
from expfam_jax._src.integrate.continuum import Continuum
from expfam_jax._src.unnormalized.sampler import MoveInputs, Sampler, State, metropolis, straight_rays

MOST_COORDINATES = 2048
_LEAPFROG_STEPS = 8
# A direction's length has this many more degrees of freedom than a normal vector's, to keep it away from 0.
_EXTRA_DEGREES = 8
_LOGISTIC_SCALE = math.sqrt(3) / math.pi


class Affine(NamedTuple):
    """The reference: mean + root @ u, where u has independent logistic entries of variance 1."""

    mean: Array
    root: Array
    inverse: Array


@pytree
class Hamiltonian(Sampler):
    """One HMC step with the reference's covariance, and then an independence proposal from the reference.

    That proposal can reach another mode, since the reference covers all that the chains have found.
    """

    acceptance: ClassVar[float] = 0.75
    log_scales: ClassVar[tuple[float, float]] = (-40.0, 1.0)

    @property
    def chains(self) -> int:
        return 128

    @property
    def stride(self) -> int:
        return 2

    @property
    def reach(self) -> Any:
        """The spread of the farthest starts."""
        return 5.0

    def starts(self, rng: np.random.Generator, count: int) -> Array:
        powers, noise = np.linspace(0, 1, count)[:, None], rng.normal(size=(count, self.size))
        return xp.asarray(0.1 * (10 * self.reach) ** powers * noise, self.theta.dtype)

    def fit(self, z: Array) -> Affine:
        mean = xp.mean(z, axis=0)
        cov = (z - mean[None]).T @ (z - mean[None]) / len(z)
        # With few positions for each coordinate, the correlations are mostly noise.
        shrinkage = min(1, (2 * self.size / len(z)) ** 2 + 100 * epsilon(z))
        variance = shrinkage * xp.diag(cov) + (epsilon(z) * mean) ** 2 + xp.finfo(z.dtype).tiny ** 0.5
        root = xp.cholesky((1 - shrinkage) * cov + xp.diag(variance))
        return Affine(mean, root, xp.solve_triangular(root, xp.eye(self.size, dtype=z.dtype), lower=True))

    def draw(self, reference: Affine, seed: Array, count: int) -> Array:
        noise = _LOGISTIC_SCALE * jax.scipy.special.logit(self.uniforms(seed, count, self.size))
        return reference.mean[None] + noise @ reference.root.T

    def log_reference(self, reference: Affine, z: Array) -> Array:
        u = reference.inverse @ (z - reference.mean) / _LOGISTIC_SCALE
        return -jnp.sum(
            2 * jnp.logaddexp(u / 2, -u / 2) + jnp.log(_LOGISTIC_SCALE * jnp.diag(reference.root))
        )

    def move(self, reference: Affine, state: State, turn: MoveInputs) -> tuple[State, Array]:
        hmc, dtype, count = require("blackjax").hmc, self.theta.dtype, len(state.z)

        def follow(key: Array, z: Array, step_size: Array) -> tuple[Array, Array]:
            def tempered(u: Array) -> Array:
                at = z + reference.root @ u
                return turn.beta * self.log_density(at) + (1 - turn.beta) * self.log_reference(reference, at)

            kernel = hmc(tempered, step_size, jnp.ones_like(z), _LEAPFROG_STEPS)
            end, info = kernel.step(key, kernel.init(jnp.zeros_like(z)))
            return z + reference.root @ end.position, info.acceptance_rate.astype(dtype)

        seeds = scrambled(turn.seed, 2 * count + 2).reshape(-1, 2)
        keys = jax.random.wrap_key_data(seeds[1:], impl="threefry2x32")
        jitter, level = self.uniforms(seeds[0, 0], 2, count)
        z, chance = jax.vmap(follow)(keys, state.z, jnp.exp(turn.log_scale - 2 * jitter**2))
        both = self.state(reference, jnp.concatenate([z, self.draw(reference, seeds[0, 1], count)]))
        here, far = State(*(a[:count] for a in both)), State(*(a[count:] for a in both))
        return metropolis(here, far, turn.beta, level)[0], chance


@pytree
class Box(Hamiltonian):
    """A product of intervals. An entry is z with no finite end, exp z from one end, or a sigmoid with two."""

    @property
    def line(self) -> Continuum:
        line: Any = line_of(self.form.definition.support, self.form.hyper, self.theta.dtype)
        return line._replace(straight=True)

    @property
    def reach(self) -> Any:
        return xp.where(xp.isfinite(self.line.low) | xp.isfinite(self.line.high), 8.0, 500.0)

    def rays(self) -> Array:
        return xp.asarray(straight_rays(self.size), self.theta.dtype)

    def observe(self, z: Array) -> tuple[Array, Any]:
        change = jnp.sum(jnp.broadcast_to(self.line.log_stretch(z), z.shape))
        return self.line.place(z).reshape(self.form.definition.event_shape), change


def _log_radial_density(z: Array) -> Array:
    """Return the log of a chi density of ‖z‖, minus the log Jacobian of polar coordinates."""
    half, square = (z.shape[-1] + _EXTRA_DEGREES) / 2, jnp.sum(z**2, axis=-1)
    return jnp.sum(
        _EXTRA_DEGREES / 2 * jnp.log(square) - square / 2 - math.lgamma(half) - (half - 1) * math.log(2)
    )


@pytree
class Directions(Hamiltonian):
    """A unit vector is the direction of z, whose length is independent of it."""

    def observe(self, z: Array) -> tuple[Array, Any]:
        return z / jnp.sqrt(jnp.sum(z**2)), _log_radial_density(z)

    def nearest(self, x: Array) -> Array:
        return x / xp.sqrt(xp.sum(x**2, axis=1, keepdims=True))


@pytree
class Angles(Hamiltonian):
    """Each angle is the direction of two entries of z, so that the circle has no seam."""

    @property
    def size(self) -> int:
        return 2 * super().size

    def observe(self, z: Array) -> tuple[Array, Any]:
        pairs = z.reshape(*self.form.definition.event_shape, 2)
        return jnp.arctan2(pairs[..., 1], pairs[..., 0]), _log_radial_density(pairs)


@pytree
class Proportions(Hamiltonian):
    """z holds the logs of the ratios to the last proportion."""

    @property
    def size(self) -> int:
        return super().size - 1

    def rays(self) -> Array:
        return xp.asarray(straight_rays(self.size), self.theta.dtype)

    def observe(self, z: Array) -> tuple[Array, Any]:
        logs = jax.nn.log_softmax(jnp.pad(z, (0, 1)))
        return jnp.exp(logs), jnp.sum(logs)

    def nearest(self, x: Array) -> Array:
        return x / xp.sum(x, axis=1, keepdims=True)


@pytree
class Factors(Hamiltonian):
    """A positive definite matrix is L Lᵀ.

    z holds the logs of L's diagonal, and then the entries below it, each divided by its row's diagonal entry.
    """

    @property
    def size(self) -> int:
        return math.comb(self.form.definition.event_shape[0] + 1, 2)

    def observe(self, z: Array) -> tuple[Array, Any]:
        d = self.form.definition.event_shape[0]
        factor = jnp.exp(z[:d, None]) * jnp.eye(d, dtype=z.dtype).at[np.tril_indices(d, -1)].set(z[d:])
        return factor @ factor.T, d * math.log(2) + (d + 1) * jnp.sum(z[:d])
