import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close

from expfam_jax._src.base.batching import broadcast_map, map_blocks, only_if, reduce_blocks

pytestmark = pytest.mark.core


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize(
    ("left", "right"), [((), ()), ((5,), ()), ((3, 1), (5,)), ((1,), (1, 1)), ((0,), (2, 1))]
)
def test_broadcast_map_follows_numpy(left, right, block):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(*left, 2)), rng.normal(size=right)
    result = broadcast_map(lambda a, b: a * b, (jnp.asarray(a), jnp.asarray(b)), (1, 0), block)
    assert result.shape == (a * b[..., None]).shape
    close(result, a * b[..., None])


@pytest.mark.parametrize("length", [1, 4, 7, 8, 9, 13])
def test_blocks_count_each_row_once(length):
    rows = jnp.arange(1.0, length + 1)
    close(map_blocks(jnp.square, rows, 4), rows**2)

    def total(rows):
        return reduce_blocks(lambda block, fresh: jnp.sum(block**2, where=fresh), rows, 4)

    close(total(rows), np.sum(rows**2))
    close(jax.grad(total)(rows), 2 * rows)


def test_only_if_is_lazy_under_vmap():
    calls = []

    def compute():
        jax.debug.callback(lambda: calls.append(1))
        return jnp.ones(())

    run = jax.vmap(jax.vmap(lambda needed: only_if(needed, compute, jnp.zeros(()))))
    assert not run(jnp.zeros((2, 2), bool)).any()
    jax.effects_barrier()
    assert not calls
    close(run(jnp.eye(2, dtype=bool)), np.eye(2))
