"""Free coordinates: a smooth one-to-one map from all real vectors z to a family's θ.

Without hooks, z = θ + ∇A(θ) in minimal coordinates. If `A` is steep, meaning that ∇A diverges at the boundary
of the domain, this maps the domain onto all of ℝᵈ. Its inverse is the proximal map, which minimises A(θ) +
½‖θ − z‖² (Moreau, 1965).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, cast, concrete, epsilon
from expfam_jax._src.base.backend import host, traced, xp
from expfam_jax._src.base.batching import vmapped_in_blocks
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.base.derivatives import Expansion
from expfam_jax._src.base.labels import check_broadcast
from expfam_jax._src.base.meshes import on_any_mesh
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.text import entry
from expfam_jax._src.canonical.definition import (
    Definition,
    Natural,
    Unavailable,
    check_trailing_shape,
    per_definition,
)
from expfam_jax._src.canonical.form import Form, is_portable
from expfam_jax._src.canonical.geometry import dimension, geometry
from expfam_jax._src.canonical.start import MOST_RESTARTED
from expfam_jax._src.family.broadcasting import apply
from expfam_jax._src.solve.implicit import implicit, mark_failure, stop_gradient_unless
from expfam_jax._src.solve.newton import newton
from expfam_jax._src.solve.status import is_converged, warn
from expfam_jax._src.solve.steps import Problem, TrustRegion

_MAX_STEPS = 300
# The search for a bound on one coordinate tries this many values of the others, and looks this far.
_PROBES = 48
_FARTHEST_END = 100


def is_closed(definition: Definition) -> bool:
    """Return whether both maps are plain formulas, with no solver or quadrature."""
    return definition.hooks.from_free is not None and not is_portable(definition.hooks.from_free)


@per_definition
def free_size(definition: Definition) -> int:
    """Return the length of z."""
    form = Form(dict(definition.example_hyper), definition)
    if definition.hooks.to_free is None:
        return dimension(form)
    with traced():
        return jax.eval_shape(to_free, *cast((form, np.zeros(definition.layout.size)), float_type())).size


def from_free(form: Form, z: Array) -> Array:
    """Return the flat θ for the free coordinates z, or NaN if none is found."""
    hooks = form.definition.hooks
    if hooks.from_free is None:
        if hooks.to_free is not None:
            raise Unavailable(f"{form.definition.label} has the hook to_free, so it needs from_free too.")
        return _proximal(form, z)
    theta = (_compiled_hook if is_closed(form.definition) else _hook)(form, z, name="from_free")
    if len(theta) != form.layout.size:
        raise ValueError(f"from_free returned {len(theta)} numbers, but θ has {form.layout.size}.")
    return theta


def to_free(form: Form, theta: Array) -> Array:
    """Return the free coordinates of a flat θ."""
    hooks = form.definition.hooks
    if hooks.to_free is not None:
        run = _hook if is_portable(hooks.to_free) else _compiled_hook
        return run(form, form.layout.unravel(theta), name="to_free")
    if hooks.from_free is not None:
        raise Unavailable(f"{form.definition.label} has the hook from_free. Give it the inverse, to_free.")
    point = geometry(form.definition).minimal(theta)
    value, gradient = _potential(form, point, 1)
    return xp.where(xp.isfinite(value), point + gradient, np.nan)


def _hook(form: Form, value: Any, *, name: str) -> Array:
    result = form.layout.ravel(form.call(getattr(form.definition.hooks, name), value))
    return result.astype(jax.tree.leaves(value)[0].dtype)


_compiled_hook = row_function(_hook)


def _potential(form: Form, point: Array, order: int) -> tuple[Array, ...]:
    """Return `A` and its derivatives in minimal coordinates, plus a log barrier where `A` is not steep."""
    terms = geometry(form.definition).derivatives(form, point, order)
    normals, offsets = cast(_non_steep_bounds(form.definition), point.dtype)
    if not len(offsets):
        return terms
    gaps = normals @ point - offsets
    slopes = normals / gaps[:, None]
    barrier = -xp.sum(xp.log(gaps)), -xp.sum(slopes, axis=0), slopes.T @ slopes
    return tuple(a + b for a, b in zip(terms, barrier, strict=False))


@per_definition
@host()
def _non_steep_bounds(definition: Definition) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds on single coordinates, normals @ point > offsets, at which ∇A is still finite.

    For example, with T = (x², x⁴) the coefficient of x⁴ must be negative. As it tends to 0 the distribution
    tends to a normal one, whose moments are finite.
    """
    minimal, form = geometry(definition), Form(dict(definition.example_hyper), definition)
    start = minimal.starts[0]
    signs = np.sign(start) * minimal.bounded if minimal.rank == 1 else minimal.signs
    others = np.random.default_rng(0).permutation(minimal.starts)[:_PROBES]
    others = np.where(signs == 0, others, signs * np.maximum(np.abs(others), 0.5))
    others = np.vstack([start, others])[: 1 if minimal.rank == 1 else None]

    def evaluate(index: int, value: float, points: np.ndarray = others) -> tuple[np.ndarray, np.ndarray]:
        """Set one coordinate of each point to `value`. Return where `A` is finite, and its slope in it."""
        moved = np.where(np.arange(minimal.rank) == index, value, points)
        values, slopes = xp.vmap(lambda point: minimal.derivatives(form, point, 1))(moved)
        return np.isfinite(values), slopes[:, index]

    def find_end(index: int, sign: int) -> float | None:
        """Return the bound of a coordinate in the direction −`sign`, if the others do not move it."""
        if sign == signs[index] and not (
            evaluate(index, -0.01 * sign)[0].all() or evaluate(index, -10 * sign)[0].any()
        ):
            return 0.0
        inside, outside = start[index], start[index] - _FARTHEST_END * sign
        if minimal.rank > MOST_RESTARTED or evaluate(index, outside, start[None])[0][0]:
            return None
        while abs(inside - outside) > 1e-8:
            middle = (inside + outside) / 2
            inside, outside = (
                (middle, outside) if evaluate(index, middle, start[None])[0][0] else (inside, middle)
            )
        end = round(inside, 7)
        # A bound could depend on the hyperparameters, so if there are any, only a bound at 0 is trusted.
        return None if (end and form.hyper) or evaluate(index, end - 1e-3 * sign)[0].any() else end

    def slope_converges(index: int, sign: int, end: float) -> bool:
        """Return whether the slope of `A` converges as the coordinate approaches this bound."""
        inside, slopes = zip(*(evaluate(index, end + gap * sign) for gap in (1e-2, 1e-4, 1e-6)), strict=True)
        earlier, later = np.abs(np.diff(slopes, axis=0))
        return bool(np.any(np.all(inside, axis=0) & (later < 0.9 * earlier)))

    faces = [
        (sign * (np.arange(minimal.rank) == index), sign * end)
        for index, sign in itertools.product(range(minimal.rank * minimal.bounded), (1, -1))
        if (end := find_end(index, sign)) is not None and slope_converges(index, sign, end)
    ]
    return np.array([normal for normal, _ in faces], float), np.array([offset for _, offset in faces], float)


def _expand(form: Form, z: Array, point: Array) -> Expansion:
    """Return the value, gradient and Hessian of the proximal objective A(θ) + ½‖θ − z‖²."""
    (value, slope, curvature), gap = _potential(form, point, 2), point - z
    return Expansion(value + xp.sum(gap**2) / 2, slope + gap, curvature + xp.eye(len(z), dtype=z.dtype))


def _search(form: Form, z: Array) -> tuple[Array, Array]:
    """Minimise the proximal objective by Newton's method. Return the point, and whether it converged."""
    minimal = geometry(form.definition)
    problem = Problem(
        functools.partial(_expand, form, z),
        form.definition.rounding(z) * (1 + xp.abs(z)),
        recession_slope=lambda _: xp.ones((), z.dtype),
        trust_region=TrustRegion() if minimal.finite_outside else None,
    )
    start, valid = minimal.start(form, z.dtype), xp.all(xp.isfinite(z))
    solution = newton(problem, start, max_steps=_MAX_STEPS, tol=epsilon(z) ** 0.75, valid=valid)
    return xp.where(solved := is_converged(solution.status), solution.point, start), solved


def _proximal(form: Form, z: Array) -> Array:
    """Return the flat θ of the proximal map at z, with implicit derivatives."""
    search: Callable[..., Any] = _search if form.block is None else vmapped_in_blocks(_search, form.block)
    point, solved = search(*xp.stop_gradient((form, z)))
    point = implicit(functools.partial(_expand, *stop_gradient_unless(solved, (form, z))), point, solved)
    theta = xp.where(solved, geometry(form.definition).embed(point), np.nan)
    return mark_failure(solved, theta, (form, z))


def _checked(form: Form, z: Array) -> tuple[Natural, Array]:
    """Return θ, and whether the map failed at a z with no NaN. Rounding can take θ out of the domain."""
    theta = from_free(form, z)
    valid = xp.all(xp.isfinite(theta)) & form.in_domain(theta)
    return form.layout.unravel(xp.where(valid, theta, np.nan)), ~valid & ~xp.any(xp.isnan(z))


@on_any_mesh
def batched_from_free(form: Form, given: Any) -> Natural:
    """Apply `from_free` to a user's array, and warn of failures."""
    definition, z = form.definition, as_numbers(given, "z")
    check_trailing_shape(z, (free_size(definition),), "z", f"the free_size of {definition.label}")
    check_broadcast(
        {k: (form.hyper[k], rank) for k, rank in definition.hyper_ranks.items()} | {"z": (given, 1)}
    )
    closed = is_closed(definition)
    theta, failed = apply(_checked, form, (), (z,), (1,), float_type(z), on_host=not closed, blocked=True)
    if (failed := concrete(failed)) is not None and failed.any():
        remedy = "" if closed else " If A is not steep, give the family the hooks from_free and to_free."
        warn(
            f"Found no θ for {entry('z', np.argwhere(failed)[0])} ({failed.sum():,} of {failed.size:,} "
            f"failed), so it is NaN. Bring z nearer to 0, or use float64.{remedy}"
        )
    return theta


def report_unreached(form: Form, theta: Natural, z: Array) -> None:
    """Warn if `to_free` is known to have given NaN for a θ that has no NaN."""
    if (known := concrete(z)) is None or not np.isnan(known).any():
        return
    if not any(np.isnan(np.asarray(concrete(part), float)).any() for part in jax.tree.leaves(theta)):
        warn(
            f"Some θ has no free coordinates, so its z is NaN: from_free of {form.definition.label} does "
            "not reach it. It may be on the edge of the domain, or valid only because of a truncation."
        )
