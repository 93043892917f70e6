"""Map a function of one θ over the leading axes of its arguments, on the backend that suits it.

An eager call that holds a quadrature or a solver runs on the host. Any other is one small program in the
caller's precision, on a padded batch. Tracers and large or committed JAX arrays stay as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base import hardware
from expfam_jax._src.base.arrays import cast, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.batching import broadcast_map, broadcast_shape, grouped_map
from expfam_jax._src.base.compiling import SHORT_BLOCK, is_eager, program, round_up
from expfam_jax._src.base.hardware import FACTORISATION_BLOCK
from expfam_jax._src.base.meshes import is_on_mesh
from expfam_jax._src.base.precision import run_on_host
from expfam_jax._src.canonical.form import BatchedForm, Form
from expfam_jax._src.canonical.observations import restore_ends
from expfam_jax._src.canonical.space import most_lanes
from expfam_jax._src.family.distribution import LANES

# Copying a JAX array of more entries than this would take longer than evaluating a closed form on it.
_MOST_COPIED = 2**16
# An axis shorter than this is padded only if it is the first.
_SHORT_AXIS = 64
# With fewer entries than this, a program takes far longer to optimise than to run.
_TINY = 6 * SHORT_BLOCK
# From this many θ, one grid for a computed `A` saves more than it takes to compile.
_WORTH_SHARING = 32


def is_local(tree: Any, most: float = _MOST_COPIED) -> bool:
    """Return whether these arrays are concrete, not committed to a device, and of `most` entries or fewer."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if not is_eager() or is_on_mesh(arrays):
        return False
    most = _MOST_COPIED if hardware.accelerated() else most
    return all(not isinstance(a, jax.core.Tracer) and not a.committed and a.size <= most for a in arrays)


def _arguments(form: Form, thetas: tuple, others: tuple, ranks: tuple) -> tuple[tuple, tuple]:
    """Return the arguments that broadcast, and how many axes of each array belong to one item."""
    theta_ranks = (form.layout.ranks,) * len(thetas)
    return (form.hyper, thetas, *others), (form.definition.hyper_ranks, theta_ranks, *ranks)


def batch_shape(form: Form, thetas: tuple, others: tuple = (), ranks: tuple = ()) -> tuple[int, ...]:
    """Return the leading axes of a result."""
    return broadcast_shape(*_arguments(form, thetas, others, ranks))


@program("function", "ranks", "blocked", "lanes", kept=128, tiny=_TINY)
@full_precision
def over_batch(
    function: Callable[..., Any],
    form: Form,
    thetas: tuple,
    others: tuple,
    ranks: tuple,
    blocked: bool,
    lanes: int | None = None,
) -> Any:
    """Map `function(form, *flat thetas, *others)` over the leading axes of all three.

    If it holds a quadrature, a CPU takes `lanes` calls at a time, and the work on each θ is shared.
    """
    is_many = not xp.on_host and math.prod(batch_shape(form, thetas)) >= _WORTH_SHARING
    kind = BatchedForm if is_many and form.definition.A is None else Form

    def one(hyper: dict[str, Array], thetas: tuple, *others: Array) -> Any:
        return function(kind(hyper, form.definition), *map(form.layout.ravel, thetas), *others)

    args, ranks = _arguments(form, thetas, others, ranks)
    most = most_lanes(form.definition) if lanes else None
    if lanes and others:
        return grouped_map(one, args, ranks, most or FACTORISATION_BLOCK, lanes)
    return broadcast_map(
        one, args, ranks, min(most or lanes, lanes) if lanes else (form.block if blocked else None)
    )


@program("function", "ranks", "blocked", "lanes", kept=128, tiny=_TINY)
def over_draws(
    function: Callable[..., Any],
    form: Form,
    thetas: tuple,
    others: tuple,
    ranks: tuple,
    blocked: bool,
    lanes: int | None,
) -> Any:
    """Do as `over_batch`, but in blocks if differentiated: a draw's derivative may hold a quadrature."""
    hooks = form.definition.hooks

    def run(function: Callable[..., Any], lanes: int | None, form: Form, thetas: tuple, others: tuple) -> Any:
        return over_batch(function, form, thetas, others, ranks, blocked, lanes)

    if lanes or hooks.cdf or hooks.pathwise:
        return run(function, lanes, form, thetas, others)
    whole = jax.custom_jvp(functools.partial(run, function, None))

    @whole.defjvp
    def in_blocks(primals: tuple, tangents: tuple) -> Any:
        draw = functools.partial(_with_derivative, function) if hardware.accelerated() else function
        return jax.jvp(functools.partial(run, draw, LANES, others=primals[2]), primals[:2], tangents[:2])

    return whole(form, thetas, others)


def _with_derivative(draw: Callable[..., Any], form: Form, theta: Array, *others: Any) -> Any:
    """Return the draw, and trace its derivative too, so that an accelerator's blocks leave room for that.

    The derivative is unused, so XLA removes it.
    """
    fixed_form, fixed_theta = xp.stop_gradient((form, theta))
    jax.jvp(lambda theta: draw(fixed_form, theta, *others), (fixed_theta,), (fixed_theta,))
    return draw(form, theta, *others)


def apply(
    function: Callable[..., Any],
    form: Form,
    thetas: tuple,
    others: tuple,
    ranks: tuple,
    dtype: np.dtype,
    *,
    on_host: bool = False,
    observed: bool = False,
    blocked: bool = False,
    lanes: int | None = None,
    key: Array | None = None,
) -> Any:
    """Return `over_batch` in the precision `dtype`, compiling nothing for a batch of a new length.

    Args:
        function: it takes a form, flat θs, any `key` and then one item of each of `others`.
        form: the family, whose hyperparameters broadcast too.
        thetas: each in the structure of T(x).
        others: further arrays. With a `key`, it is the number of each draw.
        ranks: how many axes of each of `others` belong to one item.
        dtype: the precision of the results.
        on_host: whether `function` is written against `xp`, and is slow to compile whole.
        observed: whether `others` are observations.
        blocked: whether it differentiates `A`.
        lanes: how many calls a CPU's program takes at a time, if it holds a quadrature.
        key: the key of all the draws.
    """
    batch = batch_shape(form, thetas, others, ranks)
    local = is_local((form, thetas, others, key), math.inf if on_host else _MOST_COPIED) and 0 not in batch
    if local:
        form, thetas, others = jax.tree.map(np.asarray, (form, thetas, others))
    form, thetas = cast((form, thetas), dtype)
    others = cast(others, dtype) if key is None else others

    def on_lanes() -> Any:
        # An observation that float32 rounded past an end of the support is put back on that end.
        restored = tuple(restore_ends(form, a) if observed else a for a in others)
        return over_batch(function, *cast((form, thetas, restored), float), ranks, False)

    def as_program(form: Form, thetas: tuple, others: tuple) -> Any:
        if key is None:
            return over_batch(function, form, thetas, others, ranks, blocked, lanes)
        return over_draws(function, form, thetas, (key, *others), (0, *ranks), blocked, lanes)

    if xp.on_host or (local and on_host):
        return run_on_host(on_lanes, like=np.zeros(0, dtype))
    if not (local and batch):
        return as_program(form, thetas, others)

    # The longest axis is padded to one of a few lengths, so that similar batches share a program.
    axis = int(np.argmax(np.maximum(batch, _SHORT_AXIS)))
    count, entries = batch[axis], max(form.layout.size, math.prod(form.definition.event_shape))
    least = 16 * SHORT_BLOCK * count // (entries**2 * math.prod(batch))
    length = round_up(count, min(least, _SHORT_AXIS if lanes else SHORT_BLOCK))

    def pad(array: np.ndarray, rank: int) -> np.ndarray:
        place = axis + array.ndim - rank - len(batch)
        if place < 0 or array.shape[place] != count:
            return array
        return np.concatenate([array, array.take([0], place).repeat(length - count, place)], place)

    hyper, thetas, *padded = jax.tree.map(pad, *_arguments(form, thetas, others, ranks))
    results = as_program(Form(hyper, form.definition), thetas, tuple(padded))
    return jax.device_put(
        jax.tree.map(lambda a: np.asarray(a)[(slice(None),) * axis + (slice(count),)], results)
    )
