"""Every model's derivatives in every kind of argument, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differentiable import MODELS
from helpers import close, flat

pytestmark = pytest.mark.timeout(900)
QUICK = {"mle", "map", "conjugate-gamma", "glm-lasso", "kernel-low-rank", "loopy"}
# One model for each way in which a fit gets its derivatives.
KINDS = """mle map-conjugate mle-shape conjugate-normal conjugate-quadrature
glm-cloglog glm-shape glm-lasso glm-firth glm-newton-cg fit_many
kernel-poisson kernel-low-rank kernel-density crf field field-matrix-free loopy mixture hmm"""
STEP = 1e-3


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def load(name):
    """Return a model's arguments, and a function of them that gives a random sum of each result."""
    function, arguments = MODELS[name]

    def sums(arguments):
        rng, results = np.random.default_rng(2), function(**arguments)
        parts = {key: leaves for key, value in results.items() if (leaves := jax.tree.leaves(value))}
        return {
            key: sum(jnp.sum(leaf * rng.uniform(0.5, 1.5, jnp.shape(leaf))) for leaf in leaves)
            for key, leaves in parts.items()
        }

    return sums, jax.tree.map(lambda value: np.asarray(value, float), arguments)


def directions(arguments):
    """Yield a random move of each argument alone."""
    rng, still = np.random.default_rng(1), jax.tree.map(np.zeros_like, arguments)
    for name, value in arguments.items():
        yield name, still | {name: jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), value)}


def differences(function, arguments, move):
    """Return the slope along `move`, to fourth order."""
    values = [
        function(jax.tree.map(lambda at, way, k=k: np.asarray(at + k * STEP * way), arguments, move))
        for k in (1, -1, 2, -2)
    ]
    return jax.tree.map(lambda a, b, c, d: (8 * (a - b) - (c - d)) / (12 * STEP), *values)


def both_modes(function):
    """Return (point, tangent, cotangent) → the value and its two derivatives, as one compiled program."""

    @jax.jit
    def run(point, tangent, cotangent):
        value, along = jax.linearize(function, point)
        return value, along(tangent), jax.linear_transpose(along, point)(cotangent(value, tangent))[0]

    return lambda point, tangent, cotangent: run(point, tangent, jax.tree_util.Partial(cotangent))


def agree(actual, expected, label):
    assert np.isfinite(expected).all(), label
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-8, err_msg=label)


@pytest.mark.parametrize("name", cases(MODELS, QUICK))
def test_first_derivatives(name):
    sums, arguments = load(name)
    run, ones = both_modes(sums), lambda value, _: jax.tree.map(jnp.ones_like, value)
    for argument, move in directions(arguments):
        _, forward, reverse = run(arguments, move, ones)
        expected = differences(lambda point, move=move: run(point, move, ones)[0], arguments, move)
        for result in expected:
            agree(forward[result], expected[result], f"{result} in {argument}")
        agree(flat(reverse) @ flat(move), sum(expected.values()), f"reverse mode in {argument}")


def main_result(name):
    """Return the sum of a model's first three results, which keeps the costlier programs short."""
    sums, arguments = load(name)
    return lambda point: sum(list(sums(point).values())[:3]), arguments


@pytest.mark.parametrize("name", cases(KINDS.split(), {"mle"}))
def test_second_derivatives(name):
    total, arguments = main_result(name)
    run, same = both_modes(jax.grad(total)), lambda _, tangent: tangent
    for argument, move in directions(arguments):
        _, forward, reverse = run(arguments, move, same)
        expected = flat(differences(lambda point, move=move: run(point, move, same)[0], arguments, move))
        slack = 1e-6 * np.abs(expected).max() + 1e-8
        for found in forward, reverse:
            np.testing.assert_allclose(flat(found), expected, rtol=1e-5, atol=slack, err_msg=argument)


@pytest.mark.parametrize(
    "name",
    cases(["map", "conjugate-gamma", "glm-cloglog", "kernel-poisson", "crf", "field", "mixture"], {"map"}),
)
def test_jit_vmap_and_grad_compose_in_any_order(name):
    total, arguments = main_result(name)
    lanes = jax.tree.map(lambda value: np.stack([value, 1.05 * value]), arguments)
    one = jax.grad(jax.jit(total))
    expected = [one(jax.tree.map(lambda value, k=k: value[k], lanes)) for k in range(2)]
    expected = flat(jax.tree.map(lambda *rows: np.stack(rows), *expected))
    close(flat(jax.jit(jax.vmap(jax.grad(total)))(lanes)), expected, rtol=1e-6, atol=1e-9)
    close(flat(jax.grad(lambda at: jnp.sum(jax.vmap(total)(at)))(lanes)), expected, rtol=1e-6, atol=1e-9)
