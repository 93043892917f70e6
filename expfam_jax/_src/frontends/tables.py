"""What `anova` and `margins` need from a formula: its terms, and how its design changes with a variable."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from expfam_jax._src.base.frames import pandas
from expfam_jax._src.frontends.encoding import Encoding
from expfam_jax._src.frontends.frames import Rows
from expfam_jax._src.frontends.terms import RandomEffect, Terms
from expfam_jax._src.glm.inference.anova import Term
from expfam_jax._src.glm.inputs import is_sparse
from expfam_jax._src.glm.result import GLMFit

_FIRST_STEP = 2.0**-17
_SHRINKINGS = 4

Average = Callable[..., np.ndarray]
"""Takes X and an optional direction. Returns the average mean or its derivative, with the gradient."""


def sides_of(design: Any) -> Sequence[Any]:
    """Return the right side of each statistic's formula."""
    return getattr(design, "parts", [design])


def _encodings(design: Any) -> Iterator[Encoding]:
    """Yield the encodings of the plain terms, the smooths and any random slopes."""
    for side in sides_of(design):
        if isinstance(side, Terms):
            yield from (side.plain, *(encoding for term in side.terms for encoding in term.encodings))
        else:
            yield side


def has_penalised_terms(design: Any) -> bool:
    return any(isinstance(side, Terms) for side in sides_of(design))


def variables_of(design: Any) -> list[str]:
    return list(dict.fromkeys(name for encoding in _encodings(design) for name in encoding.columns))


def factors_of(design: Any) -> set[str]:
    """Return the columns of the frame that are used as factors or as groups."""
    terms = (term for side in sides_of(design) if isinstance(side, Terms) for term in side.terms)
    groups = {name for term in terms if isinstance(term, RandomEffect) for name in term.groups}
    return groups.union(*(encoding.coded for encoding in _encodings(design)))


def terms_of(design: Any) -> dict[str, Term]:
    """Return each plain term's columns, with those of the interactions that contain it."""
    terms, natural = {}, hasattr(design, "parts")
    for k, side in enumerate(sides_of(design)):
        places, factors, start = {}, {}, -side.intercept
        for term, _, columns in side.spec.structure:
            places[term] = range(start, start := start + len(columns))
            factors[term] = {factor.expr for factor in term.factors if factor.eval_method.value != "literal"}
        for term in (term for term in places if term.degree):
            above = [place for other in places if factors[term] < factors[other] for place in places[other]]
            terms[f"{f'θ{k}: ' * natural}{term}"] = Term(places[term], above, k)
    return terms


def eliminated_groups(design: Any, fit: GLMFit) -> np.ndarray | None:
    """Return each coefficient's group in the largest grouping, or −1 if it is not in that grouping.

    Those groups share columns of the covariance's square root. If the root is square, return None.
    """
    root, start, codes = fit._checked_root(), 0, dict[tuple[str, ...], np.ndarray]()
    if root.shape[-2] == root.shape[-1]:
        return None
    for side, coef in zip(sides_of(design), fit._model.as_parts(fit.coef), strict=True):
        places, start = start + np.arange(coef.size).reshape(len(coef), -1), start + coef.size
        for term, columns in zip(side.terms, side.places(), strict=True):
            if isinstance(term, RandomEffect):
                groups = codes.setdefault(term.groups, np.full(len(root), -1))
                groups[places[columns]] = np.arange(len(columns))[:, None]
    return max(codes.values(), key=lambda code: np.sum(code >= 0))


def effects_of(name: str, design: Any, rows: Rows, X: Any, average: Average) -> Iterator[tuple[str, Any]]:
    """Yield a numeric variable's average derivative, or each level's difference from the reference."""
    frame, encodings = rows.whole.loc[rows.used, list(design.columns)], list(_encodings(design))
    kind = next(encoding.dtypes[name].kind for encoding in encodings if name in encoding.columns)

    def with_values(new: Any) -> Any:
        changed = frame.copy(deep=False)
        changed[name] = new
        return design.apply(dataclasses.replace(rows, whole=changed, used=np.ones(len(frame), bool)))

    if (levels := _levels(name, encodings, frame[name], kind)) is not None:
        reference = average(with_values([levels[0]] * len(frame)))
        for level in levels[1:]:
            label = name if kind == "b" else f"{name}[T.{level}]"
            yield label, average(with_values([level] * len(frame))) - reference
        return
    slopes = (
        _design_derivative(lambda x: _joined(with_values(x)), frame[name].to_numpy(float), _joined(X))
        if kind in "iuf"
        else None
    )
    if slopes is not None and isinstance(X, tuple):
        ends = np.cumsum([0, *(part.shape[1] for part in X)])
        slopes = tuple(slopes[:, first:last] for first, last in itertools.pairwise(ends))
    yield name, np.nan * average(X) if slopes is None else average(X, slopes)


def _joined(X: Any) -> Any:
    return sparse.hstack([sparse.csr_array(part) for part in X], format="csr") if isinstance(X, tuple) else X


def _levels(name: str, encodings: list[Encoding], values: Any, kind: str) -> list | None:
    """Return the levels of a column that the formula takes as a factor, with the reference first."""
    itself = re.compile(rf"{re.escape(name)}|C\(`?{re.escape(name)}`?(, .*)?\)")
    for encoding in encodings:
        for factor in filter(itself.fullmatch, encoding.levels):
            levels = encoding.levels[factor]
            named = [any(f"{factor}[T.{level}]" in column for column in encoding.names) for level in levels]
            return [levels[k] for k in np.argsort(named, kind="stable")]
    if kind == "b":
        return [False, True]
    return list(pandas().Categorical(values).remove_unused_categories().categories) if kind == "O" else None


def _design_derivative(design_at: Callable[[np.ndarray], Any], x: np.ndarray, X: Any) -> Any:
    """Differentiate each row of the design X in its x. Return None for a step function or a pole.

    The finite differences are one-sided and of second order. They step towards the middle of x, since a
    spline may end at the edge of its range. A row's step shrinks while the design is not linear over it, as
    happens for log x near 0.
    """
    scale = x.std() or np.abs(x).max() or 1.0
    steps = np.where(x <= (x.min() + x.max()) / 2, 1, -1) * 2.0 ** np.round(np.log2(scale)) * _FIRST_STEP
    sizes = np.ravel(abs(X).max(axis=0).toarray() if is_sparse(X) else np.abs(X).max(axis=0))
    for _ in range(_SHRINKINGS):
        steps = np.copysign(np.maximum(np.abs(steps), 4 * np.spacing(np.abs(x))), steps)
        near, far = (sparse.csr_array(design_at(x + k * steps) - X) for k in (1, 2))
        second_difference = abs(far - 2 * near)
        curved = (second_difference > 1e-4 * abs(near)).multiply(
            second_difference.multiply(1 / np.where(sizes > 0, sizes, 1)) > 1e-9
        )
        if not curved.nnz:
            return (2 * near - far / 2).multiply(1 / steps[:, None]).tocsr() if near.nnz else None
        steps = np.where(curved.sum(axis=1) > 0, steps / 256, steps)
    return None
