"""`from_formula`: a GLM from a formula and a data frame."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from expfam_jax._src.base.frames import read_frame
from expfam_jax._src.base.precision import in_float64
from expfam_jax._src.base.text import check_choice, read_flag
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.family.prior import NormalPrior
from expfam_jax._src.frontends.additive import fit_terms, refuse
from expfam_jax._src.frontends.additive_fit import AdditiveFit, NaturalAdditiveFit
from expfam_jax._src.frontends.arguments import (
    columns_named_in,
    read_family_and_link,
    read_penalties,
    read_scope,
    sources_of,
)
from expfam_jax._src.frontends.encoding import Encoding
from expfam_jax._src.frontends.exposure import as_offset
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import Rows, with_names
from expfam_jax._src.frontends.groups import Groups
from expfam_jax._src.frontends.groups_fit import GroupedFit
from expfam_jax._src.frontends.natural_fit import NaturalFit, Sides, check_formulas
from expfam_jax._src.frontends.outcome import Outcome
from expfam_jax._src.frontends.sample import Sample
from expfam_jax._src.frontends.syntax import parse, with_responses
from expfam_jax._src.frontends.terms import Terms, dense, read_calls
from expfam_jax._src.glm.fitting import fit, fit_natural
from expfam_jax._src.regression.links import Link


@in_float64
def from_formula(
    formula: str | Sequence[str | None],
    frame: Any,
    family: Family,
    *,
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    exposure: Any = None,
    cluster: Any = None,
    missing: str = "raise",
    l1: Any = 0.0,
    l2: Any = 0.0,
    prior: NormalPrior | None = None,
    firth: bool = False,
    dispersion: Any = None,
    estimate: str | Sequence[str] = (),
    solver: Any = "auto",
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    context: Mapping[str, Any] | None = None,
    by: Any = None,
) -> FormulaFit | GroupedFit:
    """Fit a GLM to a data frame from a formula, in float64, and label the results with pandas.

    >>> frame = {"claims": [2, 4, 9, 3], "town": ["a", "a", "b", "b"], "years": [1, 2, 2, 1]}
    >>> fit = ef.glm.from_formula("claims ~ town", frame, ef.families.Poisson(), exposure="years")
    >>> fit.predict({"town": ["a", "b"], "years": [10, 10]}).round(6).tolist()
    [20.0, 40.0]

    The arguments not listed here are as in `ef.glm.fit`.

    Args:
        formula: a formula in formulaic's syntax, such as 'y ~ x + group'. It is evaluated as Python, so it
            must come from a source you trust. It may have smooths, `s(x, k=10)` and `te(x, z)`, and random
            effects, `re(g)` and `re(g, x)`. A tuple such as `('y ~ x', '~ z')` gives each statistic in `T`
            its own formula, as in `fit_natural`; `l1` and `l2` may then be tuples.
        frame: a pandas data frame, or a dict of columns.
        intercept: False removes the intercept, as `0 +` in the formula does.
        weights: a column's name, one value for each row, or a scalar. `freq_weights`, `offset`, `trials` and
            `exposure` take the same forms.
        exposure: each row's time or size at risk. Its logarithm is added to the offset, so the predictor must
            be a log rate.
        cluster: a column's name or a label for each row, or a list of two columns. `cov`, and all that is
            derived from it, is then cluster-robust.
        missing: 'raise', or 'drop' to leave out each row with a missing value in something the model uses.
        l1: as in `ef.glm.fit`, or a dict or a Series by the name of a column or a term, in which case the
            others are not penalised. `l2` takes the same forms.
        prior: as in `ef.glm.fit`. It may be labelled by column, as another fit's `coef` and `cov` are.
        context: the functions and constants that the formula may use. The default is those of the caller.
        by: a column's name, a list of them, or a label for each row. Each group then has a fit of its own.

    Returns:
        A `FormulaFit`. With smooths or random effects it is an `AdditiveFit`, and for a tuple of formulas a
        `NaturalFit`. With `by`, the result is a `GroupedFit`.

    Raises:
        ValueError: for data that cannot be fitted. The message names the column and the row's label.
    """
    check_choice("missing", missing, ("raise", "drop"))
    frame = read_frame(frame)
    if natural := isinstance(formula, tuple | list):
        check_formulas(formula, form_of(family), link=link, dispersion=dispersion)
        link = "natural"
    family, link, trials = read_family_and_link(family, link, trials, exposure)
    given = {"weights": weights, "freq_weights": freq_weights, "offset": offset, "by": by}
    given |= {"trials": trials, "exposure": exposure, "cluster": cluster}
    given = {name: value for name, value in given.items() if value is not None}
    formulas = with_responses(formula) if natural else [formula]
    sides = [
        parse(text, frame, columns_named_in(given), read_flag(intercept, "intercept")) for text in formulas
    ]
    scope = read_scope(context)
    plain, calls = zip(*(read_calls(side, frame, scope) for _, side in sides), strict=True)
    left = Encoding.of(sides[0][0], frame, scope)
    rights: list[Any] = [Encoding.of(side, frame, scope) for side in plain]
    if any(calls):
        refuse(l1=l1, prior=prior is not None, firth=firth, init=init is not None)
        refuse(solver=solver != "auto", cluster=cluster is not None)

    used = [name for part in (left, *rights, *itertools.chain(*calls)) for name in part.columns]
    rows = Rows.select(frame, used, given, missing)
    if not rows.count:
        raise ValueError(
            f"None of the frame's {len(frame):,} rows is complete and has a positive weight, so there is "
            "nothing to fit. Look for a column that is missing throughout."
        )
    groups = None if by is None else Groups(rows, by, plain=not (natural or any(calls)))
    outcome = Outcome.learn(left, rows, family)
    rights, designs = map(list, zip(*(right.learn(rows) for right in rights), strict=True))
    l1, l2 = (read_penalties(*pair, rights, natural) for pair in ((l1, "l1"), (l2, "l2")))
    designs = [with_names(dense(X) if k else X, rights[k].names) for k, X in enumerate(designs)]
    X, intercepts = tuple(designs) if natural else designs[0], tuple(right.intercept for right in rights)
    options: dict[str, Any] = {"estimate": estimate, "tol": tol, "max_steps": max_steps, "progress": progress}
    options |= {"intercept": intercepts} if natural else {"intercept": intercepts[0]}
    options |= {} if natural else {"link": link, "dispersion": dispersion}
    kind: Any = NaturalFit if natural else FormulaFit
    with rows.labelling_errors():
        inputs = outcome.read(rows) | as_offset(rows)
        if any(calls):
            rights = [Terms.learn(*pair, rows) for pair in zip(rights, calls, strict=True)]
            result, whole = fit_terms(family, rights, X, rows, inputs, l2, natural, **options)
            kind = functools.partial(NaturalAdditiveFit if natural else AdditiveFit, _additive=whole)
        else:
            options |= {"l1": l1, "l2": l2, "prior": prior, "firth": firth, "solver": solver, "init": init}
            fitter = groups.fit if groups else fit_natural if natural else fit
            result = fitter(family, X, **inputs, **options)
    dropped, sample = int(rows.incomplete.sum()), Sample.of(rows, inputs, outcome.levels is not None)
    if cluster is not None and not groups:
        result = result.robust(X, **inputs, cluster=rows.arguments["cluster"].to_numpy())
    text, right = (tuple(formula), Sides(tuple(rights))) if natural else (str(formula), rights[0])
    labelled = kind(text, missing, dropped, result, outcome, right, sources_of(given), sample)
    return groups.labelled(labelled, X, inputs) if groups else labelled
