"""A large positive definite matrix and its factor, whose derivatives cost no more than they must."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from expfam_jax._src.base.arrays import epsilon, full_precision
from expfam_jax._src.base.pytree import pytree

_PANEL = 512
_MOST_PANELS = 6


@pytree
class Cholesky:
    """M = LLᵀ. Nothing but `root` itself is differentiated through the factorisation."""

    matrix: Array
    root: Array

    @classmethod
    def of(cls, matrix: Array) -> "Cholesky":
        # A symmetric matrix's transpose is already laid out as LAPACK wants it.
        return cls(matrix, lax.linalg.cholesky(matrix.T, symmetrize_input=False))

    def solve(self, targets: Array) -> Array:
        """Return M⁻¹·targets."""
        root = lax.stop_gradient(self.root)
        return lax.custom_linear_solve(
            lambda x: self.matrix @ x, targets, lambda _, b: cho_solve((root, True), b), symmetric=True
        )

    def inverse(self) -> Array:
        return _inverse(self.matrix, self.root)

    def logdet(self) -> Array:
        return _logdet(self.matrix, self.root)


def whiten(root: Array, targets: Array) -> Array:
    """Return root⁻¹·targets, for targets with any further axes."""
    flat = targets.reshape(len(targets), int(np.prod(targets.shape[1:])))
    return solve_triangular(root, flat, lower=True).reshape(targets.shape)


@jax.custom_jvp
def _inverse(matrix: Array, root: Array) -> Array:
    """Working by panels skips the zeros of L⁻¹, which are two thirds of the arithmetic."""
    size = len(root)
    edges = np.linspace(0, size, min(max(size // _PANEL, 1), _MOST_PANELS) + 1).astype(int)
    spans = list(itertools.pairwise(edges.tolist()))
    columns = [whiten(root[a:, a:], jnp.eye(size - a, b - a, dtype=root.dtype)) for a, b in spans]
    lower = {
        (i, j): columns[i].T @ columns[j][spans[i][0] - spans[j][0] :]
        for j, i in itertools.combinations_with_replacement(range(len(spans)), 2)
    }
    count = range(len(spans))
    return jnp.block([[lower[i, j] if j <= i else lower[j, i].T for j in count] for i in count])


@_inverse.defjvp
@full_precision
def _inverse_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


@jax.custom_jvp
def _logdet(matrix: Array, root: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diag(root)))


@_logdet.defjvp
@full_precision
def _logdet_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _logdet(*primals), jnp.sum(_inverse(*primals) * tangents[0])


def semidefinite_root(matrix: Array) -> Array:
    """Return a root of a covariance that rounding left indefinite, with the least ridge that serves."""
    fixed, identity = lax.stop_gradient(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
    sizes = jnp.abs(jnp.diag(fixed))
    sizes += epsilon(matrix) * jnp.max(sizes, initial=0) + jnp.finfo(matrix.dtype).tiny ** 0.5

    def fails(ridge: Array) -> Array:
        return jnp.any(jnp.isnan(jnp.linalg.cholesky(fixed + ridge * sizes[None] * identity))) & (ridge < 1e6)

    ridge = lax.while_loop(fails, lambda ridge: 10 * ridge, jnp.array(100 * epsilon(matrix), matrix.dtype))
    return jnp.linalg.cholesky(matrix + 2 * ridge * sizes[None] * identity)
