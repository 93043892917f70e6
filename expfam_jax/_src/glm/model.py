"""The inputs of a GLM once their shapes are checked: its structure, its method, its data and its settings."""

import dataclasses
from typing import Any, NamedTuple

from expfam_jax._src.core.definition import Definition, per_definition
from expfam_jax._src.core.family import Family
from expfam_jax._src.core.form import Form
from expfam_jax._src.regression.links import Link
from expfam_jax._src.regression.response import Response


@dataclasses.dataclass(frozen=True)
class Model:
    """What is fitted. A fit keeps this."""

    link: str | Link
    intercepts: tuple[bool, ...]
    """For each design, whether it has an intercept."""
    dispersion: str = "fixed"
    """How the dispersion is found: 'fixed', 'pearson' or 'mle'."""
    used: tuple[str, ...] = ()
    """Which of the rows' optional arguments the fit was given."""
    estimate: tuple[str, ...] = ()
    firth: bool = False
    natural: bool = False
    """Whether each statistic has a design, as in `fit_natural`."""

    def response(self, family: Family) -> Response:
        form = family._form
        return Response.of(
            Form(form.hyper, _undispersed(form.definition)) if self.natural else form, self.link
        )

    def is_quasi(self, response: Response) -> bool:
        return self.dispersion == "pearson" and not response.dispersed

    def shapes(self, response: Response) -> list[tuple[int, ...]]:
        """Return, for each design, the shape of one column's coefficients."""
        layout = response.form.layout
        return [
            (len(response.coordinates(k)),) if layout.shapes[k] else () for k in range(len(self.intercepts))
        ]

    def as_given(self, parts: Any) -> Any:
        """Return one item for each design as users see it: a tuple only from `fit_natural`."""
        return tuple(parts) if self.natural else parts[0]

    def as_parts(self, given: Any) -> tuple:
        return tuple(given) if self.natural else (given,)


@per_definition
def _undispersed(definition: Definition) -> Definition:
    return dataclasses.replace(definition, hooks=dataclasses.replace(definition.hooks, dispersed=None))


@dataclasses.dataclass(frozen=True)
class Plan:
    """How it is fitted."""

    orthonormal: bool
    """Whether X is orthonormalised, or only centred and scaled."""
    matrix_free: bool
    covariance: bool
    """Whether the information matrix is formed once at the end, for inference."""
    first: Any = None
    """A method that uses gradients alone, and goes ahead of Newton's."""
    progress: bool = False
    differentiable: bool = True
    """If not, as in an eager call, the gradient rule is not even traced."""


class Data(NamedTuple):
    """One model's arrays. In a batch, any of them may have a leading models axis."""

    X: Any
    """A tuple with a matrix for each design."""
    y: Any = None
    weights: Any = None
    freq_weights: Any = None
    offset: Any = None
    trials: Any = None
    init: Any = None


ROW_ARGUMENTS = ("weights", "freq_weights", "offset", "trials")
ARRAYS = ("X", "y", "weights", "freq_weights", "offset")
"""The arguments whose precision decides that of the results."""


class Settings(NamedTuple):
    """Numbers that all models of a batch share. The penalties are tuples, with an entry for each design."""

    l1: Any
    l2: Any
    dispersion: Any
    tol: Any
    max_steps: Any
