"""What the data-frame front ends share: float64 as a scope, fits held in NumPy, and classes as a response."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from expfam_jax._src.base.extras import require
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.core.family import Family, form_of
from expfam_jax._src.glm.inputs import is_sparse
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.regression.response import Response

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def in_float64(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Run `function` with 64-bit types, whatever the user's setting."""

    @functools.wraps(function)
    def wrapped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


def to_numpy(tree: Any) -> Any:
    """Return writable copies. Outside the float64 scope, JAX would round its own arrays on use."""
    return jax.tree.map(np.array, tree)


def with_names(X: Any, names: Sequence[str]) -> Any:
    """Return X with the `columns` from which a GLM takes the labels for its warnings."""
    if is_sparse(X):
        X = type(X)(X)
        X.columns = names
        return X
    return require("pandas", "formula").DataFrame(X, columns=names, copy=False)


def class_count(family: Family) -> int | None:
    """Return K if the family's outcomes can be the classes 0 to K − 1, each with a probability of its own."""
    response, support = Response.of(form_of(family), "natural"), family._form.definition.support
    if family.event_shape or response.dispersed or response.size > response.width:
        return None
    count = response.width + 1
    if support is None:
        return count
    inside = np.asarray(support.contains(np.array([*range(count), -1, 0.5, count]), **family.hyper))
    return count if inside[:count].all() and not inside[count:].any() else None


@pytree
class HostFit(GLMFit):
    """One fit, whose t tests and intervals call SciPy directly.

    A float64 scope belongs to one thread. JAX may run a callback on another, which then rounds to float32.
    """

    @classmethod
    def of(cls, fit: GLMFit, **changes: Any) -> "HostFit":
        return cls(**vars(to_numpy(fit)) | changes)

    @property
    def pvalues(self) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            lower = -np.abs(np.divide(self.coef, self.se))
        fixed = self._model.dispersion == "fixed"
        return 2 * (special.ndtr(lower) if fixed else special.stdtr(self._spare, lower))

    def widened(self, level: float) -> GLMFit:
        """Return a fit of known dispersion, whose normal intervals at this level are this one's."""
        tail, factor = (1 - level) / 2, 1.0
        if self._model.dispersion != "fixed":
            factor = special.stdtrit(self._spare, tail) / special.ndtri(tail)
        model = dataclasses.replace(self._model, dispersion="fixed")
        return dataclasses.replace(
            self, _model=model, se=self.se * factor, dispersion=jnp.asarray(self.dispersion * factor**2)
        )
