"""A family's canonical form, as functions of one flat θ and one observation."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import full_precision
from expfam_jax._src.base.backend import host, xp
from expfam_jax._src.base.compiling import ClosesOverTracer, compiled, row_function
from expfam_jax._src.base.derivatives import derivatives
from expfam_jax._src.base.hardware import FACTORISATION_BLOCK
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.snapshot import is_users
from expfam_jax._src.canonical.definition import (
    Definition,
    Function,
    Layout,
    as_written,
    call,
    per_definition,
    scalar,
)
from expfam_jax._src.canonical.space import most_lanes, space_of
from expfam_jax._src.canonical.tails import broken_tails, with_straight_tails
from expfam_jax._src.canonical.ties import ties
from expfam_jax._src.integrate import shared_grid
from expfam_jax._src.integrate.continuum import Continuum
from expfam_jax._src.integrate.grouping import group_size, map_distinct
from expfam_jax._src.integrate.lattice import Lattice
from expfam_jax._src.integrate.measure import Integrand, Listed, Space, cumulants
from expfam_jax._src.integrate.roughness import is_smooth
from expfam_jax._src.special.products import inner


@pytree
class Form:
    """p(x; θ) = h(x) exp(⟨θ, T(x)⟩ − A(θ)), at given hyperparameters."""

    hyper: dict[str, Any]
    definition: Definition = static()

    @property
    def layout(self) -> Layout:
        return self.definition.layout

    @property
    def block(self) -> int | None:
        """The block of θ in which a CPU differentiates an `A` that has a factorisation or a quadrature."""
        if self.definition.A is None and not xp.on_host and (lanes := most_lanes(self.definition)):
            return lanes
        large = self.definition.is_computed or any(len(shape) > 1 for shape in self.layout.shapes)
        return FACTORISATION_BLOCK if large and not xp.on_host else None

    def call(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Call one of the family's functions or hooks."""
        return call(function, self.hyper, *args, **kwargs)

    @row_function
    def statistic(self, x: Array) -> Array:
        """Return T(x)."""
        if hasattr(self.definition.T, "flat"):
            return self.definition.T.flat(x)
        return self.layout.ravel(self.call(self.definition.T, x)).astype(x.dtype)

    @row_function
    def indicators(self, x: Array) -> Array:
        """Return the indices of the 1s in `T(x)`, for a family with the `indicators` hook."""
        hook: Any = self.definition.hooks.indicators
        return jnp.ravel(self.call(hook, x)).astype(jnp.int32)

    @row_function
    def log_base(self, x: Array) -> Array:
        """Return log h(x)."""
        h, log_h = self.definition.h, self.definition.log_h
        if h is not None:
            return jnp.log(scalar(self.call(h, x), x.dtype, "h"))
        return scalar(0 if log_h is None else self.call(log_h, x), x.dtype, "log_h")

    @row_function
    def terms(self, x: Array) -> Array:
        """Return log `h(x)` followed by `T(x)`. This is all that the host compiles for a computed `A`."""
        return jnp.append(self.log_base(x), self.statistic(x))

    def space(self, dtype: Any) -> Space:
        """Return the support of an integrable family, to be scanned finely if `T` or `h` is not smooth."""
        self.definition.require_A()
        space = space_of(self.definition, self.hyper, dtype)
        return space if isinstance(space, Listed) else space._replace(scans=_is_rough(self.definition))

    def measure(self, theta: Array) -> tuple[Space, Integrand]:
        """Return the support, and p(x; θ) up to a factor. The `log_prob` hook is used if there is one."""
        if self.definition.hooks.log_prob is None:
            return self.space(theta.dtype), self._integrand(theta)
        density = Integrand(lambda x: self.log_density(theta, x)[None], xp.ones(1, theta.dtype))
        return self.space(theta.dtype), density

    def _integrand(self, theta: Array) -> Integrand:
        return Integrand(self.terms, xp.append(xp.ones(1, theta.dtype), theta))

    def _integrate(self, theta: Array, order: int = 0) -> tuple[Array, ...]:
        """Return a computed `A` and its derivatives. It is NaN unless `T`'s second moments are accurate."""
        integrand = self._integrand(theta)._replace(watched=slice(1, None), power=2)
        return cumulants(self.space(theta.dtype), integrand, order)

    def sums_on_host(self, order: int) -> bool:
        """Return whether `derivatives` sums central moments over nodes in NumPy, and compiles no `A`."""
        return xp.on_host and self.definition.is_computed and order <= 3

    def derivatives(self, theta: Array, order: int) -> tuple[Array, ...]:
        """Return A(θ), and the cumulants up to this order: the mean, the Fisher matrix and so on."""
        self.definition.require_A()
        if self.sums_on_host(order):
            if (A := self.definition.A) is None:
                size = group_size(self.space(theta.dtype), len(theta) ** max(order - 1, 1))
                value, *rest = map_distinct(
                    functools.partial(Form._integrate, order=order), (self, theta), size
                )
            else:
                value, *rest = vars(A)["derivatives"](self.hyper, theta, order)
            return self._within_domain(theta, value), *rest
        if xp.on_host and _is_as_written(self.definition):
            # This reuses the program that was compiled to analyse the family's domain.
            return derivatives(as_written, self.hyper, theta, order, definition=self.definition)
        return derivatives(Form._cumulant, self, theta, order)

    def cumulant(self, theta: Array) -> Array:
        """Return A(θ), or NaN outside a declared domain."""
        return self.derivatives(theta, 0)[0]

    @full_precision
    def _cumulant(self, theta: Array) -> Array:
        self.definition.require_A()
        tied = ties(self.definition).even_out(theta)
        if self.definition.A is None:
            value = self._traced_integral(tied)
        else:
            value = with_straight_tails(
                self.definition, lambda t: self.definition.evaluate_A(t, self.hyper), tied
            )
        return self._within_domain(theta, value)

    def _traced_integral(self, theta: Array) -> Array:
        return _integrate(self, theta)[0]

    def _within_domain(self, theta: Array, value: Array) -> Array:
        return value if self.definition.domain is None else value + xp.where(self.in_domain(theta), 0, np.nan)

    @row_function
    def in_domain(self, theta: Array) -> Array:
        """Return whether θ is in the declared domain, if there is one."""
        if self.definition.domain is None:
            return jnp.array(True)
        tied = ties(self.definition).even_out(jax.lax.stop_gradient(theta))
        return jnp.all(jnp.asarray(self.call(self.definition.domain, self.layout.unravel(tied))))

    @row_function
    def in_support(self, x: Array) -> Array:
        """Return whether x is finite, and in the declared support if there is one."""
        support, x = self.definition.support, jax.lax.stop_gradient(x)
        return jnp.all(jnp.isfinite(x)) if support is None else jnp.all(support.contains(x, **self.hyper))

    def hook(self, name: str, *thetas: Array, x: Array | None = None) -> Array:
        """Call a hook that returns a number. Its arguments are the flat `thetas`, and then any `x`."""
        run = _call_hook if is_portable(getattr(self.definition.hooks, name)) else _compiled_hook
        return run(self, thetas, x, name=name)

    def log_density(self, theta: Array, x: Array, A: Array | None = None) -> Array:
        """Return log p(x; θ) for an x in the support and a θ in the domain. Pass `A` if A(θ) is known."""
        if self.definition.hooks.log_prob is not None:
            return self.hook("log_prob", theta, x=x)
        return (_log_density if self.definition.is_computed else _compiled_log_density)(self, theta, x, A)

    @row_function
    def natural(self, mean: Array) -> Array:
        """Return the θ that has this mean, for a family with the `natural` hook."""
        hook: Any = self.definition.hooks.natural
        return self.layout.ravel(self.call(hook, self.layout.unravel(mean))).astype(mean.dtype)

    def translate(self, theta: Array, by: Array | None) -> Array:
        """Return the θ of x + `by`, which is linear in the θ of x."""
        return theta if self.definition.hooks.translate is None or by is None else self._translate(theta, by)

    @compiled
    def _translate(self, theta: Array, by: Array) -> Array:
        hook: Any = self.definition.hooks.translate
        return self.layout.ravel(self.call(hook, self.layout.unravel(theta), by))


@pytree
class BatchedForm(Form):
    """A form that is mapped over many θ, so that a computed `A` first tries one grid for them all."""

    def _traced_integral(self, theta: Array) -> Array:
        space, adaptively = self.space(theta.dtype), functools.partial(Form._traced_integral, self, theta)
        if not isinstance(space, Continuum | Lattice) or space.scans:
            return adaptively()
        return shared_grid.log_integral(space, self._integrand(theta), adaptively)


def portable(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a hook that is written against `xp`, so that the host calls it as it is."""
    vars(hook)["portable"] = True
    return hook


def is_portable(hook: Callable[..., Any] | None) -> bool:
    return hasattr(hook, "portable")


def _call_hook(form: Form, thetas: tuple[Array, ...], x: Array | None, *, name: str) -> Array:
    rest = *map(form.layout.unravel, thetas[1:]), *([] if x is None else [x])
    value = form.definition.call_at(getattr(form.definition.hooks, name), form.hyper, thetas[0], *rest)
    return scalar(value, (thetas[0] if x is None else x).dtype, name)


def _log_density(form: Form, theta: Array, x: Array, A: Array | None) -> Array:
    terms = form.terms(x) if xp.on_host else None
    base, statistic = (form.log_base(x), form.statistic(x)) if terms is None else (terms[0], terms[1:])
    return inner(theta, statistic) - (form.cumulant(theta) if A is None else A) + base


_compiled_hook, _compiled_log_density = row_function(_call_hook), row_function(_log_density)
_integrate = jax.jit(Form._integrate)  # Traced once for all its uses.


@per_definition
def _is_rough(definition: Definition) -> bool:
    """Return whether `T` or `h` may have a spike or a jump. The catalogue's have none."""
    if (recipe := definition.recipe) is not None and not any(map(is_users, recipe.args)):
        return any(_is_rough(part) for part in recipe.args if isinstance(part, Definition))
    if not definition.is_integrable:
        return True

    def rescaled(powers: tuple[int, int]) -> dict[str, Any]:
        hyper = zip(example.items(), itertools.cycle(powers), strict=False)
        return {name: np.where(value == 0, 1, value) * 4.0**power for (name, value), power in hyper}

    def is_smooth_at(hyper: dict[str, Any]) -> bool:
        space = space_of(definition, hyper, np.dtype(float))
        return is_smooth(space, Form(hyper, definition).terms)

    # Hyperparameters may change, so each is also tried four times larger and smaller.
    example = dict(definition.example_hyper)
    others = map(rescaled, [(1, -1), (-1, 1), (1, 1), (-1, -1)][: 2 * len(example)])
    try:
        with host():
            return not all(map(is_smooth_at, [example, *others]))
    except ClosesOverTracer:
        return True


@per_definition
def _is_as_written(definition: Definition) -> bool:
    """Return whether the user's `A` needs no domain check, no tied entries and no repair of its tails."""
    plain = definition.A is not None and definition.domain is None and ties(definition).are_none
    return plain and not any(broken_tails(definition))
