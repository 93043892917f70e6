"""The static part of a family: the user's functions and shapes, without the hyperparameters' values."""

import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import Numbers, as_numbers, epsilon
from expfam_jax._src.base.backend import traced, xp
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.canonical.support import (
    Circle,
    Counts,
    Finite,
    Graphs,
    Interval,
    Permutations,
    Positive,
    Reals,
    Simplex,
    Sphere,
    Support,
)

Natural = Any
"""θ, or anything else shaped like T(x): an array or a tuple of arrays."""

Function = Callable[..., Any]
_Result = TypeVar("_Result")

# The transpose of each slice is as long as the whole vector, so more parts than this take one `split`.
_MOST_SLICES = 8
MOST_STATES, MOST_TERMS = 2**20, 2**25
"""Limits on enumerating a support: the number of observations, and of entries of `T` over all of them."""
MOST_DIMENSIONS = 3
"""The most dimensions over which `A` is integrated numerically."""
_RANGES = Reals, Circle, Positive, Interval, Counts


class Unavailable(ValueError):
    """A family has neither the hook nor the support that a quantity needs."""


@dataclasses.dataclass(frozen=True)
class Hooks:
    """Optional extras and overrides. docs/families.md gives each one's signature."""

    to_params: Function | None = None
    from_params: Function | None = None
    from_free: Function | None = None
    to_free: Function | None = None
    sample: Function | None = None
    pathwise: bool = False
    log_prob: Function | None = None
    natural: Function | None = None
    translate: Function | None = None
    dispersed: Function | None = None
    entropy: Function | None = None
    kl: Function | None = None
    cdf: Function | None = None
    quantile: Function | None = None
    indicators: Function | None = None
    dimension: Function | None = None
    conjugate: Any = None
    default_link: Hashable = "natural"


@dataclasses.dataclass(frozen=True)
class Definition:
    """The part of a family that decides what is compiled."""

    T: Function
    A: Function | None
    """None if `A` is to be computed by summing or integrating over the support."""
    h: Function | None
    log_h: Function | None
    domain: Function | None
    support: Support | None
    event_shape: tuple[int, ...]
    name: str
    hooks: Hooks
    hyper_shapes: tuple[tuple[str, tuple[int, ...]], ...]
    example_hyper: Mapping[str, np.ndarray] = dataclasses.field(compare=False)
    """Concrete values of the hyperparameters, at which the family's structure is analysed."""
    init: tuple[float, ...] | None = None
    hyper_layouts: tuple[tuple[str, "Layout"], ...] = ()
    """The layout of each hyperparameter that the user gave as a pytree."""
    recipe: functools.partial[Any] | None = dataclasses.field(default=None, init=False, compare=False)
    """A call that returns a family with this definition, if the library made it. `replace` drops it."""

    def remember(self, make: Function, /, *args: Any, **kwargs: Any) -> None:
        """Record this call as the `recipe`, unless there already is one."""
        if self.recipe is None:
            vars(self)["recipe"] = functools.partial(make, *args, **kwargs)

    def __hash__(self) -> int:
        return hash((self.T, self.A, self.name, self.event_shape, self.hyper_shapes))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Lambdas do not pickle, and a copy of one would be a new program to compile.
        return super().__reduce_ex__(protocol) if self.recipe is None else (_from_recipe, (self.recipe,))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Definition":
        return self

    @property
    def layout(self) -> "Layout":
        """The structure of T(x), and so of θ."""
        return _layout(self)

    @property
    def hyper_ranks(self) -> dict[str, int]:
        """How many axes of each hyperparameter belong to one family. Any others are batch axes."""
        return {name: len(shape) for name, shape in self.hyper_shapes}

    def rounding(self, like: Any) -> float:
        """Return the relative error of `A` in this dtype, or in float32 if `A` can only run in that."""
        return float(np.finfo(np.float32).eps) if getattr(self.A, "only_float32", False) else epsilon(like)

    @property
    def is_computed(self) -> bool:
        """Whether `A` is a quadrature, or combines other families' `A` of which one is a quadrature."""
        return self.A is None or hasattr(self.A, "derivatives")

    @property
    def is_discrete(self) -> bool:
        """Whether the support is declared and discrete."""
        return isinstance(self.support, Counts | Finite | Graphs | Permutations)

    @property
    def states(self) -> float:
        """The number of possible observations, which is infinite if it is huge or not fixed."""
        if self.support is None:
            return math.inf
        copies = 1 if self.support.event_shape else math.prod(self.event_shape)
        with np.errstate(over="ignore"):
            return float(np.float64(self.support._count()) ** copies)

    @property
    def is_enumerable(self) -> bool:
        """Whether `T` can be tabulated at every observation."""
        if isinstance(self.support, Finite) and self.support.event_shape == self.event_shape:
            return True
        return self.states <= MOST_STATES and self.states * self.layout.size <= MOST_TERMS

    @property
    def is_integrable(self) -> bool:
        """Whether sums or integrals over the support can be taken."""
        return 1 <= self.dimension <= MOST_DIMENSIONS or self.is_enumerable

    @property
    def dimension(self) -> float:
        """The number of coordinates of an observation, or infinity if no chart covers the support."""
        if isinstance(self.support, Simplex | Sphere):
            return self.event_shape[0] - 1
        return math.prod(self.event_shape) if isinstance(self.support, _RANGES) else math.inf

    @property
    def takes_cubature(self) -> bool:
        """Whether `A` is an adaptive integral or sum over vectors, which costs milliseconds for each θ."""
        return self.A is None and bool(self.event_shape) and not self.is_enumerable

    @property
    def has_A(self) -> bool:
        """Whether `A` was given or can be computed. This check is cheap, however large the support is."""
        return self.A is not None or self.is_integrable

    def require_A(self) -> None:
        """Raise unless the family has an `A`."""
        if not self.has_A:
            raise Unavailable(
                f"This needs A, which {self.label} lacks: none was given, and it is computed only in up to "
                f"three dimensions, or over at most {MOST_STATES:,} states with {MOST_TERMS:,} entries of T "
                f'in all. Fit by fit(x, method="{"pseudo" if self.is_discrete else "score"}") or '
                'fit(x, method="mcmc", key=key), estimate A by estimate_log_partition(key, theta), '
                "or pass A=..."
            )

    @property
    def label(self) -> str:
        """The family's name in messages."""
        return self.name or "this family"

    def evaluate_A(self, theta: Array, hyper: Mapping[str, Any]) -> Array:
        """Return `A` at a flat θ, exactly as the user wrote it."""
        assert self.A is not None
        return scalar(self.call_at(self.A, hyper, theta), theta.dtype, "A")

    def call_at(self, function: Function, hyper: Mapping[str, Any], theta: Array, *args: Any) -> Any:
        """Call a function of θ at a flat θ.

        If the function has an attribute `flat`, that is called instead, which saves compiling the
        unravelling.
        """
        if hasattr(function, "flat"):
            return function.flat(theta, *args)
        return call(function, hyper, self.layout.unravel(theta), *args)


def _from_recipe(recipe: Callable[[], Any]) -> Definition:
    return recipe()._form.definition


@dataclasses.dataclass(frozen=True)
class Layout:
    """Maps between θ as the user sees it and one flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Any) -> "Layout":
        """Return the layout of these arrays."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def is_scalar(self) -> bool:
        return self.shapes == ((),)

    @property
    def ranks(self) -> Natural:
        return self.structure.unflatten([len(shape) for shape in self.shapes])

    def ravel(self, theta: Natural) -> Array:
        """Flatten one θ."""
        return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(theta)])

    def unravel(self, flat: Any) -> Natural:
        """Restore the structure of the last axis of `flat`."""
        ends = np.cumsum(self.sizes)
        if isinstance(flat, jax.Array) and len(ends) > _MOST_SLICES:
            if not isinstance(flat, jax.core.Tracer):
                return jax.device_put(self.unravel(np.asarray(flat)))
            parts = jnp.split(flat, ends[:-1], axis=-1)
        else:
            parts = [flat[..., end - size : end] for end, size in zip(ends, self.sizes, strict=True)]
        shaped = [
            part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, self.shapes, strict=True)
        ]
        return self.structure.unflatten(shaped)

    def read(self, value: Any, name: str) -> Natural:
        """Return a user's θ as arrays in this structure, which may have leading axes."""
        if isinstance(value, list) and not jax.tree_util.treedef_is_leaf(self.structure):
            value = tuple(value)
        shapes = self.structure.unflatten(self.shapes)
        try:
            leaves = self.structure.flatten_up_to(value)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} must be a tuple like T(x), whose parts have the shapes {shapes}."
            ) from None
        numbers = [as_numbers(leaf, name) for leaf in leaves]
        for leaf, shape in zip(numbers, self.shapes, strict=True):
            check_trailing_shape(leaf, shape, name, "as T(x) does")
        return self.structure.unflatten(numbers)


def check_trailing_shape(value: Numbers, shape: tuple[int, ...], name: str, reason: str) -> None:
    """Raise unless `value` is one item of this shape, or a batch of them."""
    if np.shape(value)[max(np.ndim(value) - len(shape), 0) :] != shape:
        raise ValueError(f"{name} has shape {np.shape(value)}, but must end in {shape}, {reason}.")


def call(function: Function, hyper: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call a user's function with those hyperparameters that its signature asks for."""
    return function(*args, **kwargs, **wanted(function, hyper))


def wanted(function: Function, hyper: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters that a function's signature asks for."""
    return {name: hyper[name] for name in hyper if accepts(function, name)}


def accepts(function: Function, name: str) -> bool:
    """Return whether `function` takes a keyword argument of this name."""
    parameters = inspect.signature(function).parameters.values()
    return any(
        p.kind is p.VAR_KEYWORD or (p.name == name and p.kind is not p.POSITIONAL_ONLY) for p in parameters
    )


def scalar(value: Any, dtype: Any, name: str) -> Array:
    """Check that the user's function `name` returned one number, and return it in this dtype."""
    if xp.shape(value) != ():
        raise ValueError(
            f"{name} returned shape {xp.shape(value)}, but must return one number. Sum its terms."
        )
    return xp.asarray(value, dtype)


def read_hooks(given: Mapping[str, Any]) -> Hooks:
    """Check the names and kinds of a family's hooks."""
    known = [*(field.name for field in dataclasses.fields(Hooks)), "default_estimate"]
    for name, hook in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The hooks are {', '.join(known)}."
            raise TypeError(f"Family has no argument or hook {name!r}. {hint}")
        if name == "pathwise" and not isinstance(hook, bool):
            raise TypeError(f"pathwise is {hook!r}, but must be True or False.")
        if name not in ("default_link", "conjugate", "pathwise") and hook is not None and not callable(hook):
            raise TypeError(f"The hook {name} is {hook!r}, but must be a function; see help(ef.Family).")
    hooks = Hooks(**given)
    try:
        hash(hooks.default_link)
    except TypeError:
        raise TypeError(
            f"default_link is {hooks.default_link!r}, but must be a link's name or an ef.glm.Link."
        ) from None
    return hooks


def per_definition(function: Callable[[Definition], _Result]) -> Callable[[Definition], _Result]:
    """Cache a function of a `Definition`, for the most recently used definitions."""
    return functools.lru_cache(maxsize=512)(function)


def as_written(hyper: Mapping[str, Any], theta: Array, definition: Definition) -> Array:
    """Return `definition.evaluate_A`, in the form that `derivatives` takes."""
    return definition.evaluate_A(theta, hyper)


@per_definition
def _layout(definition: Definition) -> Layout:
    def spec(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, float_type())

    def statistic(x: Array, hyper: Mapping[str, Array]) -> Natural:
        value = call(definition.T, hyper, x)
        return tuple(value) if isinstance(value, list) else value

    hyper = {name: spec(shape) for name, shape in definition.hyper_shapes}
    try:
        with traced():
            shapes = jax.eval_shape(statistic, spec(definition.event_shape), hyper)
    except Exception as error:
        error.add_note(
            f"T was called with one observation, a float array of shape {definition.event_shape}. "
            "It must use jax.numpy; if observations have another shape, pass event_shape=..."
        )
        raise
    if not (layout := Layout.of(shapes)).size:
        raise ValueError("T returned no statistic. It must return an array or a tuple of arrays.")
    return layout
