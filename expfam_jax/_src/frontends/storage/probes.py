"""Recognise a user's code by its values at a few points, which are called probes.

The points are stored with the values, so later releases may choose them differently. Saving and loading both
compute in float64 whatever the fit's precision, so two machines differ only in the rounding of constants.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, run_now
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.canonical.definition import Definition, Function, Layout, call
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.start import guesses
from expfam_jax._src.canonical.support import Finite, Graphs, Permutations, ends_of
from expfam_jax._src.canonical.ties import ties
from expfam_jax._src.combinators.supports import Region
from expfam_jax._src.regression.links import Link

TOLERANCE = 1e-5
_POINTS = 16
_TRIED = 256
# Beyond this size of θ, the file would be mostly probes, and the usual guesses would fill the memory.
_LONG, _FEW_POINTS = 1024, 4
_PREDICTORS = (-4.0, -1.7, -0.6, -0.15, 0.05, 0.3, 0.8, 1.9, 4.5, 11.0)


class Probes(NamedTuple):
    """Arguments and results, by name, with a row for each point. NaN is a result that is not compared."""

    points: dict[str, Any]
    values: dict[str, np.ndarray]
    traits: dict[str, Any]
    """What must be equal before values can be compared."""


class Difference(NamedTuple):
    """The largest relative difference between some code and the stored probes, and a description of it."""

    size: float
    reason: str = ""


Probe = Callable[[Any, dict[str, Any]], dict[str, Array]]
"""Takes the code and one point, and returns the code's values there by name."""


@in_float64
def _evaluate(probe: Probe, code: Hashable, points: dict[str, Any]) -> dict[str, np.ndarray]:
    # Outside a domain the results are meant to be NaN.
    with jax.debug_nans(False), jax.debug_infs(False):
        points = cast(points, np.float64)
        return cast(_compiled(probe, code, Layout.of(points))(points), np.float64)


@functools.lru_cache(256)
def _compiled(probe: Probe, code: Hashable, layout: Layout) -> Function:
    examples = layout.structure.unflatten([np.zeros(shape) for shape in layout.shapes])
    return run_now(lambda points: jax.lax.map(functools.partial(probe, code), points), examples)


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _difference(saved: Probes, probe: Probe, code: Hashable, computed: str = "") -> Difference:
    """Compare code with stored probes. `computed` names a value that comes from a quadrature, if any."""
    if any(len(leaf) > _POINTS for leaf in jax.tree.leaves(saved.points)):
        raise ValueError("there are too many probes")
    try:
        values = _evaluate(probe, code, saved.points)
    except Exception as error:
        return Difference(
            math.inf, f"calling it as the fit did raises {type(error).__name__}: {error!s:.200}"
        )
    differences = [Difference(0.0)]
    for name, expected in saved.values.items():
        if name not in values:
            continue
        if values[name].shape != expected.shape:
            return Difference(math.inf, f"its {name} has another shape")
        known = np.isfinite(expected)
        # Where a quadrature gives up may differ between machines and releases.
        if name == computed and 2 * np.sum(shared := known & ~np.isnan(values[name])) >= np.sum(known):
            known = shared
        expected, actual = expected[known], values[name][known]
        floor = min(np.abs(expected).max(initial=0), 1) or 1
        gaps = np.nan_to_num(np.abs(actual - expected) / (np.abs(expected) + floor), nan=np.inf)
        for at in np.argsort(gaps)[-1:]:
            reason = f"its {name} is {actual[at]:.7g} at a point where the fit's was {expected[at]:.7g}"
            differences.append(Difference(gaps[at], reason))
    return max(differences)


def _family_probe(definition: Definition, point: dict[str, Any]) -> dict[str, Array]:
    form, theta, x = Form(point["hyper"], definition), point["theta"], point["x"]
    if definition.A is None:
        A = form.cumulant(theta) if definition.has_A else jnp.zeros((), theta.dtype)
    else:
        A = definition.evaluate_A(theta, form.hyper)
    values = {"A": A, "T": form.statistic(x), "log h": form.log_base(x), "domain": form.in_domain(theta)}
    if definition.support is not None:
        values["support"] = form.in_support(x)
    if definition.hooks.translate is not None:
        values["translate"] = form.translate(theta, x)
    if definition.hooks.dispersed is not None:
        eta = jax.tree.leaves(form.layout.unravel(theta))[0]
        values["dispersed"] = form.layout.ravel(form.call(definition.hooks.dispersed, eta, jnp.array(1.7)))
    return values


def shapes_of(definition: Definition) -> dict[str, Any]:
    """Return the shapes that a fit's arrays follow."""
    layout = definition.layout
    return {
        "shape of an observation": definition.event_shape,
        "shape of θ": layout.structure.unflatten([list(shape) for shape in layout.shapes]),
        "hyperparameters": dict(definition.hyper_shapes),
    }


def _traits(definition: Definition) -> dict[str, Any]:
    """Return the shapes, and the hooks that decide what a fit's numbers mean."""
    hooks = definition.hooks
    given = {"dispersed": hooks.dispersed, "translate": hooks.translate}
    given["conjugate.log_base"] = getattr(hooks.conjugate, "log_base", None)
    return shapes_of(definition) | {"hooks": [name for name, hook in given.items() if hook is not None]}


def _thetas(definition: Definition, rng: np.random.Generator) -> np.ndarray:
    """Return random values of θ, at several distances from the simple values that a fit starts from."""
    layout = definition.layout
    starts = np.zeros((1, layout.size)) if layout.size > _LONG else guesses(layout)
    starts = starts if definition.init is None else np.array([definition.init])
    count = _POINTS if layout.size > _LONG else max(len(starts), _TRIED)
    starts = starts[np.arange(count) % len(starts)]
    spread = rng.choice([0.03, 0.3, 1.0], (count, 1))
    noise = spread * rng.normal(size=starts.shape) * np.where(starts, 1, rng.choice([0.3, 3.0], (count, 1)))
    # `A` is only ever called with equal entries where `T` has them, as in a symmetric matrix.
    tied = ties(definition)
    return np.where(starts, starts * np.exp(noise), noise)[:, tied.first[tied.group]]


def _observations(definition: Definition, hyper: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
    """Return one random x of a kind that some family takes: real, positive, whole, on a simplex and so on."""
    shape, support = definition.event_shape, definition.support
    if isinstance(support, Finite):
        if definition.A is None and not support.event_shape:
            return rng.choice(support.values, shape or None)
        return np.broadcast_to(rng.choice(support.values), shape)
    if isinstance(support, Permutations):
        return rng.permutation(support.n).astype(float)
    if isinstance(support, Graphs):
        edges = (rng.uniform(size=shape) < rng.uniform()) * (1 - np.eye(support.n))
        return edges if support.directed else np.triu(edges) + np.triu(edges).T
    real, share, whole = rng.normal(size=shape), rng.uniform(0.02, 0.98, shape), rng.integers(0, 7, shape)
    kinds = [3 * real, share, np.exp(2 * real), whole, whole % 2, whole**2]
    if shape:
        kinds += [share / share.sum(), real / np.linalg.norm(real), share == share.max()]
    if len(shape) == 2 and shape[0] == shape[1]:
        kinds.append(real @ real.T + np.eye(shape[0]))
    low, high = (np.max(hyper[end]) if isinstance(end, str) else end for end in ends_of(support) or (0, 1))
    with np.errstate(invalid="ignore"):
        kinds += [low + whole, high - whole, low + share * (high - low)]
    return np.nan_to_num(np.asarray(kinds[rng.integers(len(kinds))], float), posinf=0, neginf=0)


def _family_points(definition: Definition) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    thetas = _thetas(definition, rng)
    usual = cast(dict(definition.example_hyper), np.float64)
    # The usual value is often 0 or 1, at which a hyperparameter changes nothing.
    other = {name: np.where(value, 2 * value, 0.25) for name, value in usual.items()}
    hyper = [other if row % 2 else usual for row in range(len(thetas))]
    x = np.array([_observations(definition, values, rng) for values in hyper])
    return {"theta": thetas, "x": x, "hyper": jax.tree.map(lambda *rows: np.array(rows), *hyper)}


def _best(points: dict[str, Any], values: dict[str, np.ndarray], count: int) -> tuple[Any, Any]:
    """Keep the `count` points at which the most values are finite."""
    finite = [np.isfinite(value).reshape(len(value), -1).all(axis=1) for value in values.values()]
    return _rows((points, values), np.argsort(-np.sum(finite, axis=0), kind="stable")[:count])


@functools.lru_cache(64)
def probe_family(definition: Definition) -> Probes:
    """Evaluate `A`, `T`, log `h` and the hooks that a fit depends on, inside the domain and the support."""
    points = _family_points(definition)
    values = _evaluate(_family_probe, definition, points)
    values["A"] = np.where(values.pop("domain"), values["A"], np.nan)
    # Few points lie in a region by chance, and its parts' `T` and `h` are defined beyond it.
    if "support" in values and values["support"].any() and not isinstance(definition.support, Region):
        for name in ("T", "log h"):
            values[name] = np.where(values["support"], values[name].T, np.nan).T
    count = _FEW_POINTS if definition.layout.size > _LONG else _POINTS
    return Probes(*_best(points, values, count), _traits(definition))


def compare_traits(saved: Mapping[str, Any], actual: Mapping[str, Any]) -> Difference:
    for name in (name for name in saved if saved[name] != actual[name]):
        return Difference(
            math.inf, f"it has {actual[name]!s:.80} for the {name}, and not {saved[name]!s:.80}"
        )
    return Difference(0.0)


def compare_family(saved: Probes, definition: Definition) -> Difference:
    unlike = compare_traits(saved.traits, _traits(definition))
    return (
        unlike if unlike.size else _difference(saved, _family_probe, definition, "A" * (definition.A is None))
    )


def _link_probe(link: Link, point: dict[str, Any]) -> dict[str, Array]:
    return {"mean": link.inverse(point["eta"]), "log mean": link._log_mean(point["eta"])}


def probe_link(link: Link) -> Probes:
    points = {"eta": np.array(_PREDICTORS)}
    return Probes(points, _evaluate(_link_probe, link, points), {})


def _kernel_probe(function: Function, point: dict[str, Any]) -> dict[str, Array]:
    return {"value": jnp.ravel(function(point["x"], point["z"], **point["parameters"]))}


def probe_kernel(function: Function, parameters: Mapping[str, Any], X: Any) -> Probes:
    """Probe a kernel on pairs of the rows that a fit keeps; in a batch, those of the first fit."""
    first = (0,) * (np.ndim(X) - 2)
    X, parameters = _rows(jax.tree.map(np.asarray, (X, dict(parameters))), first)
    X = np.unique(X, axis=0)
    rows, others = np.random.default_rng(0).integers(len(X), size=(2, _POINTS))
    # A short lengthscale gives 0 between distinct rows, so the second point is at times near the first.
    share = (
        np.resize([0.0, 1.0, 1.0, 0.03], (_POINTS, 1)) if np.any(X % 1) else np.resize([0, 1], (_POINTS, 1))
    )
    repeated = {name: np.repeat(np.asarray(value)[None], _POINTS, 0) for name, value in parameters.items()}
    points = {"x": X[rows], "z": (1 - share) * X[rows] + share * X[others], "parameters": repeated}
    return Probes(points, _evaluate(_kernel_probe, function, points), {})


def _base_probe(function: Function, point: dict[str, Any]) -> dict[str, Array]:
    return {"value": jnp.asarray(call(function, point["hyper"], point["theta"]))}


def probe_log_base(function: Function, definition: Definition) -> Probes:
    """Probe a term of a prior's log density. θ is stored in its parts, so no family is needed to compare."""
    points = _family_points(definition)
    points = {"theta": definition.layout.unravel(points["theta"]), "hyper": points["hyper"]}
    return Probes(*_best(points, _evaluate(_base_probe, function, points), _POINTS), {})


def compare(role: str, saved: Probes, code: Hashable) -> Difference:
    """Compare a link, a kernel's function or a `log_base` with its stored probes."""
    probe: Any = {"link": _link_probe, "kernel": _kernel_probe, "log_base": _base_probe}[role]
    return _difference(saved, probe, code)
