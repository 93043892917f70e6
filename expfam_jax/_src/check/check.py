"""Run the tests of a family in order, and collect their findings."""

import contextlib
import dataclasses
import functools
import operator
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import chdtri

from expfam_jax._src.base.arrays import cast, is_traced
from expfam_jax._src.base.backend import host, xp
from expfam_jax._src.base.compiling import row_function
from expfam_jax._src.canonical.definition import Definition, Natural
from expfam_jax._src.canonical.form import Form
from expfam_jax._src.canonical.geometry import IgnoredStatistic, NoValidTheta, geometry
from expfam_jax._src.canonical.observations import check_one_distribution
from expfam_jax._src.canonical.summary import read_sample, summarize
from expfam_jax._src.check import agreement, diagnosis, integrals
from expfam_jax._src.check.agreement import Pairs
from expfam_jax._src.check.hooks import Case, compare_hooks
from expfam_jax._src.check.log_partition import LogPartition, Point, explore, smoothness
from expfam_jax._src.check.report import Finding, Report, show
from expfam_jax._src.family import derived, distribution
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.family.fit import estimate_quietly
from expfam_jax._src.solve.status import Status

_CONVEX = "A is convex"
_SMOOTH = "A's derivatives are finite and smooth"
_MINIMAL = "T is minimal"
_TOTAL = "the density integrates to 1"
_MEAN = "∇A is the mean of T"
_COVARIANCE = "∇²A is the covariance of T"
_FIT = "a fit recovers θ"
_HOOKS = "the hooks agree"
_UNCHECKED = dict.fromkeys(
    [_CONVEX, _SMOOTH, _MINIMAL, _TOTAL, _MEAN, _COVARIANCE, _FIT], Finding("not checked")
)

_LARGEST_THETA = 256
_DRAWS = 10_000
# With more parameters than this, a sample is too likely to miss some class altogether.
_MOST_FITTED = 16


def check(family: Family, theta: Natural = None) -> Report:
    """Test whether a family's `T`, `A`, `h` and hooks agree, and name the likely mistake if they do not.

    The tests run in float64, at the family's own hyperparameters and at a few θ that the check finds. The
    result is the same every time.

    >>> half_done = ef.Family(T=lambda x: x, A=lambda t: t**2 / 2, log_h=lambda x: -(x**2) / 2)
    >>> report = ef.check(half_done)
    >>> report.ok
    False
    >>> print(report.hint)
    a constant is missing, since the integral is the same at every θ. Divide h by √(2π), or add 0.9189 to A.

    Args:
        family: the `ef.Family` to test.
        theta: more natural parameters at which to test it, with any leading axes.

    Returns:
        A report to print. `ok` says whether the family passed, `findings` holds the tests' results, and
        `hint` describes the likely mistake.
    """
    form = form_of(family)
    check_one_distribution(form, "Check one at a time.")
    if form.layout.size > _LARGEST_THETA:
        raise ValueError(
            f"θ of {form.definition.label} has {form.layout.size:,} entries, but check takes at most "
            f"{_LARGEST_THETA}. Check the same formulas with fewer dimensions or classes."
        )
    if is_traced((form, theta)):
        raise ValueError("check runs on the host and needs known values. Call it outside jit and vmap.")
    with jax.core.eval_context(), host():
        family, extra = cast(family, np.float64), _read_thetas(form, theta)
        return Report(repr(family) if form.hyper else form.definition.label, *_examine(family, extra))


def _read_thetas(form: Form, theta: Any) -> np.ndarray:
    """Return the user's θ as flat rows."""
    if theta is None:
        return np.zeros((0, form.layout.size))
    parts = jax.tree.leaves(form.layout.read(theta, "theta"))
    rows = [np.reshape(part, (-1, size)) for part, size in zip(parts, form.layout.sizes, strict=True)]
    count = max(map(len, rows))
    return np.hstack([np.broadcast_to(row, (count, row.shape[1])) for row in rows], dtype=float)


def _examine(family: Family, extra: np.ndarray) -> tuple[dict[str, Finding], str]:
    """Return the findings and the likely mistake."""
    form = family._form
    try:
        A = _log_partition_of(form)
    except IgnoredStatistic as error:
        return _UNCHECKED | {_MEAN: Finding("FAIL", "one of its entries is always 0.")}, str(error)
    if A is None or (start := A.start()) is None:
        return _without_a_start(form)
    points, convex = explore(A, start)
    for point in map(A.at, extra):
        if A.is_valid(point):
            points.append(point)
        else:
            convex = Finding("FAIL", f"A is not both finite and convex {A.where(point)}, which you gave.")
    findings = {_CONVEX: convex, _SMOOTH: smoothness(A, points), _MINIMAL: _minimality(A)}

    draws = [_draws(form, point.theta) for point in points]
    pairs, method, findings[_TOTAL] = _integrate(A, points)
    hint = diagnosis.diagnose(form, pairs) if findings[_TOTAL].verdict == "FAIL" else ""
    if not (pairs := [(point, nodes) for point, nodes in pairs if nodes.accurate]) and not hint:
        method = "sampling"
        pairs = [
            (p, integrals.from_draws(form, x)) for p, x in zip(points, draws, strict=True) if x is not None
        ]
    for order, claim in enumerate((_MEAN, _COVARIANCE), 1):
        lacking = Finding("not checked", "this needs an integral that converges, or a sample hook.")
        findings[claim] = agreement.moments(A, pairs, order, method) if pairs else lacking
    if method == "sampling" and "FAIL" in (findings[_MEAN].verdict, findings[_COVARIANCE].verdict):
        hint = "either A or the sample hook. Nothing else here can tell which."

    known = {id(point): nodes for point, nodes in pairs}
    cases = [Case(point, known.get(id(point)), x) for point, x in zip(points, draws, strict=True)]
    findings[_FIT] = _recovery(family, A, cases)
    if (hooks := compare_hooks(A, cases)) is not None:
        findings[_HOOKS] = hooks
    return findings, hint


def _log_partition_of(form: Form) -> LogPartition | None:
    """Return the family's `A` with its geometry, or None if no valid θ can be found."""
    try:
        return LogPartition(form, geometry(form.definition))
    except NoValidTheta:
        return None


def _without_a_start(form: Form) -> tuple[dict[str, Finding], str]:
    """Return the findings and the likely mistake for a family that has no valid θ."""
    definition = form.definition
    findings = _UNCHECKED | {
        _CONVEX: Finding("FAIL", "A is not both finite and convex at any θ that was tried.")
    }
    if definition.A is None:
        return findings, "the integral diverges. Look at the signs in h and at the support, or pass init=."
    if _log_partition_of(Form(form.hyper, _negated(definition))) is not None:
        return findings, "A has the wrong sign, since −A is convex. The density is h exp(⟨θ, T⟩ − A)."
    return findings, "a sign inside A or domain. If the domain is just hard to find, pass a valid θ as init=."


def _negated(definition: Definition) -> Definition:
    def negated(theta: Natural, /, **hyper: Array) -> Array:
        return -definition.evaluate_A(definition.layout.ravel(theta), hyper)

    return dataclasses.replace(definition, A=negated)


def _minimality(A: LogPartition) -> Finding:
    """Report whether the statistics are linearly independent."""
    size, rank = A.form.layout.size, A.geometry.rank
    if rank == size:
        return Finding("pass")
    return Finding(
        "note",
        f"it is not. Its {size} entries vary in {rank} dimension{'s' * (rank > 1)}, as with indicators "
        "that sum to 1 or a symmetric matrix. The Fisher matrix is singular, which fits allow for.",
    )


def _integrate(A: LogPartition, points: list[Point]) -> tuple[Pairs, str, Finding]:
    """Return the integrals over the support, the name of their method, and whether the total is 1."""
    form, definition = A.form, A.form.definition
    size = integrals.dimension(definition)
    # In three dimensions a cubature takes seconds, and importance sampling is enough to test a formula.
    if definition.is_integrable and (definition.A is None or size != 3):
        space, method = form.space(np.dtype(float)), "integration"
        pairs = [(point, integrals.by_quadrature(space, form.terms, point.theta)) for point in points]
    elif size is not None and size <= integrals.MOST_DIMENSIONS:
        pairs = [(point, integrals.by_importance(form, point.theta, size)) for point in points]
        method = "importance sampling"
    elif definition.support is not None:
        reason = f"no integral is taken over this support, or in over {integrals.MOST_DIMENSIONS} dimensions."
        return [], "", Finding("not checked", reason)
    elif not definition.event_shape and (implied := diagnosis.find_support(form, points)) is not None:
        total = agreement.normalisation(A, implied[1], "integration")
        detail = f"{total.detail.rstrip('.')}. No support is declared, but A implies support={implied[0]}."
        return implied[1], "integration", total._replace(detail=detail)
    else:
        mismatch = ", and A matches none of the common ones, which may be a mistake"
        tried = "" if definition.event_shape else mismatch
        return [], "", Finding("not checked", f"no support is declared{tried}. Pass support=.")
    return pairs, method, agreement.normalisation(A, pairs, method)


@row_function
def _from_hook(form: Form, theta: Any, index: Array) -> Array:
    return derived.draw(form, theta, jax.random.key(0), index)


def _draws(form: Form, theta: Any) -> np.ndarray | None:
    """Draw observations as `family.sample` does, if it can."""
    hooks, levels = form.definition.hooks, np.random.default_rng(0).random(_DRAWS)
    with contextlib.suppress(distribution.Unavailable):  # A product's hooks may defer to its parts.
        if hooks.sample:
            indices = np.arange(_DRAWS, dtype=np.uint32)
            return integrals.in_blocks(functools.partial(_from_hook, form, theta), indices).astype(float)
        if hooks.quantile or form.definition.is_integrable:
            invert = distribution.quantile if hooks.quantile else distribution.draw_at
            return integrals.in_blocks(functools.partial(invert, form, theta), levels)
    return None


def _recovery(family: Family, A: LogPartition, cases: list[Case]) -> Finding:
    """Test that a fit to draws recovers θ. Without draws, or if they have no MLE, match the exact moments."""
    form, rank, sources = family._form, A.geometry.rank, set()
    for point, _, draws in cases:
        fit = None
        if draws is not None and rank <= _MOST_FITTED:
            blocks = xp.array_split(read_sample(form, draws, None)[1], -(-_DRAWS // integrals.BLOCK))
            summary = functools.reduce(operator.add, (summarize(form, block, None) for block in blocks))
            fit = estimate_quietly(family, summary, None, None, (), False)
        if fit is not None and fit.status == Status.INVALID_DATA:
            return Finding("FAIL", f"the draws {A.where(point)} are not data that can be fitted.")
        if fit is not None and fit.status == Status.CONVERGED:
            source, allowance, theta = f"{_DRAWS:,} draws", np.sqrt(chdtri(rank, 1e-7) / _DRAWS), fit.theta
        else:
            source, allowance, theta = "the exact moments", 1e-4, derived.natural(form, point.mean)[0]
        if not point.distance(theta := form.layout.ravel(theta)) < allowance:
            return Finding("FAIL", f"{source} {A.where(point)} lead to {show(form.layout, theta)}.")
        sources.add(source)
    return Finding("pass", f"from {' or '.join(sorted(sources))}")
