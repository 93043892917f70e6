"""Marginals of 256 chains of 128 steps and 32 states, beside autodiff of a plain log-space scan."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import timed

import expfam_jax as ef


@jax.jit
@jax.grad
def plain(unary, transition):
    def step(message, scores):
        return jax.nn.logsumexp(message[:, :, None] + transition, axis=1) + scores, None

    by_time = unary.swapaxes(0, 1)
    return jax.nn.logsumexp(jax.lax.scan(step, by_time[0], by_time[1:])[0], axis=1).sum()


rng = np.random.default_rng(0)
for dtype, size in (np.float32, 1), (np.float64, 1), (np.float32, 1000):
    scores = [jnp.asarray(size * rng.normal(size=shape), dtype) for shape in ((256, 128, 32), (32, 32))]
    (ours, _, fast), (theirs, _, slow) = (timed(f, *scores, repeats=15) for f in (ef.chain.marginals, plain))
    print(
        f"{dtype.__name__}, scores of size {size}: {1e3 * fast:.1f} ms, plain {1e3 * slow:.1f} ms, "
        f"{slow / fast:.1f} times as fast; they differ by {jnp.max(jnp.abs(ours - theirs)):.0e}"
    )
