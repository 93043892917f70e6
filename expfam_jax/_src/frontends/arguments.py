"""Read the arguments that `from_formula` and `many_from_formula` have in common."""

import collections
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expfam_jax._src.base.frames import names_columns
from expfam_jax._src.base.labels import listed
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.frontends.encoding import Encoding
from expfam_jax._src.frontends.exposure import check_link
from expfam_jax._src.regression.links import read_link
from expfam_jax._src.regression.response import Response


def read_family_and_link(family: Family, link: Any, trials: Any, exposure: Any) -> tuple[Family, Any, Any]:
    """Return the family, the link and the trials, and raise if the link does not allow an exposure.

    If the family has trials for each row, they become the row argument, so that they are dropped with a row.
    """
    form = form_of(family)
    link = read_link(form.definition.hooks.default_link if link is None else link)
    if trials is None and np.ndim(form.hyper.get("trials", 0)):
        trials, family = form.hyper["trials"], family.with_hyper(trials=1)
    if exposure is not None:
        check_link(Response.of(family._form, link), getattr(link, "name", str(link)))
    return family, link, trials


def columns_named_in(arguments: Mapping[str, Any]) -> set[str]:
    """Return the columns that the row arguments name. A `.` in the formula leaves them out."""
    return {name for value in arguments.values() if names_columns(value) for name in np.ravel(value)}


def sources_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a fit keeps of its row arguments.

    Column names and scalars apply to a new frame too. An array belongs to the fitted rows, and becomes None.
    """
    return {
        name: copy.copy(value) if names_columns(value) or not np.ndim(value) else None
        for name, value in arguments.items()
    }


def read_scope(context: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Return `context`, or by default the variables of the nearest caller outside the library."""
    if context is not None:
        return context
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith("expfam_jax._src.") and frame.f_back:
        frame = frame.f_back
    return collections.ChainMap(frame.f_locals, frame.f_globals)


def read_penalty(value: Any, argument: str, encoding: Encoding) -> Any:
    """Put a labelled penalty in the order of the design's columns, and return any other as it is."""
    labelled = isinstance(value, Mapping) or (
        hasattr(value, "iloc") and value.index.inferred_type != "integer"
    )
    if not labelled or np.ndim(value) == 2:
        return value
    value, names = dict(value), encoding.names
    if encoding.intercept and value.pop("Intercept", 0) != 0:
        raise ValueError(f"{argument} names 'Intercept', which is never penalised. Leave it out.")
    terms = {str(part.term): part.columns for part in encoding.spec.structure if part.term.degree}
    known = list(dict.fromkeys([*terms, *names]))
    if unknown := [name for name in value if name not in known]:
        raise ValueError(f"{argument} names {listed(unknown)}, but can name only {listed(known)}.")
    by_term = {name: size for term, size in value.items() for name in terms.get(term, ())}
    return np.array([value.get(name, by_term.get(name, 0)) for name in names], float)


def read_penalties(value: Any, argument: str, encodings: Sequence[Encoding], natural: bool) -> Any:
    """Read the penalty of one formula or, if `natural`, a tuple with one for each statistic's formula."""
    if not natural:
        return read_penalty(value, argument, encodings[0])
    values = value if isinstance(value, tuple) else (value,) * len(encodings)
    if len(values) != len(encodings):
        raise ValueError(f"{argument} must be a tuple of {len(encodings)}: one for each formula.")
    return tuple(read_penalty(part, argument, side) for part, side in zip(values, encodings, strict=True))
