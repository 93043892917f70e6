"""Settings shared by the tests and the docstring examples."""

import jax
import pytest

import expfam_jax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(ef=expfam_jax, jax=jax, jnp=jax.numpy)
