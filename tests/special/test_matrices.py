import jax
import numpy as np
import pytest
from helpers import close

from expfam_jax._src.special.matrices import factorise, inverse_and_logdet, whitener

pytestmark = pytest.mark.core


@pytest.mark.parametrize("size", [1, 2, 9, 40])
def test_against_lapack(size):
    root = np.random.default_rng(size).normal(size=(size, 2 * size))
    matrix = root @ root.T
    inverse, pivots = factorise(jax.numpy.asarray(matrix))
    close(inverse, np.linalg.inv(matrix), atol=1e-12)
    close(pivots, np.diag(np.linalg.cholesky(matrix)) ** 2)
    close(whitener(jax.numpy.asarray(matrix)), np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=1e-12)
    close(jax.grad(lambda m: inverse_and_logdet(m)[1])(matrix), np.linalg.inv(matrix), atol=1e-12)
    assert np.isnan(inverse_and_logdet(-matrix)[1])
