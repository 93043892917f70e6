"""`many_from_formula`: fit one formula to each row of a matrix of responses."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expfam_jax._src.base.frames import pandas, read_frame
from expfam_jax._src.base.labels import check_labels, labels_of, show
from expfam_jax._src.base.precision import in_float64, run_on_host
from expfam_jax._src.base.text import check_choice, read_flag
from expfam_jax._src.family.family import Family
from expfam_jax._src.frontends.arguments import (
    columns_named_in,
    read_family_and_link,
    read_penalty,
    read_scope,
    sources_of,
)
from expfam_jax._src.frontends.encoding import Encoding
from expfam_jax._src.frontends.exposure import as_offset
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.frames import Rows, with_names
from expfam_jax._src.frontends.many_fits import FormulaFits
from expfam_jax._src.frontends.many_inputs import join_by_model, match_samples, read_counts, split_by_model
from expfam_jax._src.frontends.outcome import Outcome
from expfam_jax._src.frontends.sample import Sample
from expfam_jax._src.frontends.syntax import parse
from expfam_jax._src.frontends.terms import dense, read_calls
from expfam_jax._src.glm.diagnosis import report_batch
from expfam_jax._src.glm.fitting import fit_many
from expfam_jax._src.glm.inputs import read
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.moderated import CannotModerate, fit_moderated, spread_of
from expfam_jax._src.glm.named import with_names_of
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.regression.links import Link
from expfam_jax._src.solve.status import rewording, warn


@in_float64
def many_from_formula(
    formula: str,
    samples: Any,
    counts: Any,
    family: Family,
    *,
    moderate: bool = True,
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    exposure: Any = None,
    missing: str = "raise",
    l1: Any = 0.0,
    l2: Any = 0.0,
    firth: bool = False,
    dispersion: Any = None,
    estimate: str | Sequence[str] = (),
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    context: Mapping[str, Any] | None = None,
) -> FormulaFits:
    """Fit the same formula to many responses, such as the genes of an RNA-seq experiment.

    The fits are in float64, and the results are labelled with pandas. A model that fails says so in its
    status and does not stop the others. One warning counts the failures.

    >>> import pandas as pd
    >>> counts = pd.DataFrame([[9, 11, 38, 42], [30, 20, 22, 28]], index=["up", "same"])
    >>> family = ef.families.NegativeBinomial()
    >>> fits = ef.glm.many_from_formula("~ dose", {"dose": [0, 0, 1, 1]}, counts, family)
    >>> print(np.exp(fits.coef["dose"]).round(6).to_dict())
    {'up': 4.0, 'same': 1.0}

    The arguments not listed here are as in `from_formula`.

    Args:
        formula: the right side alone, such as '~ batch + condition'. It is evaluated as Python.
        samples: the covariates, as a pandas data frame or a dict of columns with n rows.
        counts: the responses, of shape (models, n, *event_shape). They need not be counts. A data frame's row
            labels name the models, and its column labels must be those of the samples, in their order.
        family: any `ef.Family`. Its hyperparameters may have a value for each model, as in
            `NegativeBinomial(shapes)`.
        moderate: whether to shrink each model's estimated dispersion or shape toward a trend in the mean.
            This is empirical Bayes on the adjusted profile likelihood of Cox and Reid (1987), and tests then
            use the posterior's degrees of freedom. It has no effect if only coefficients are estimated.
        exposure: a column's name, a scalar, one value for each sample, such as `size_factors(counts)`, or a
            matrix like `counts`. `weights`, `freq_weights`, `offset` and `trials` take the same forms.
        missing: 'drop' leaves out each sample with a missing value that the formula uses, and leaves each NaN
            in `counts` out of its own model. Under 'raise', such a sample is an error, and a model with a NaN
            has the status `INVALID_DATA`.
        dispersion: as in `ef.glm.fit`, or a number for each model.

    Returns:
        A `FormulaFits`, whose results have a row for each model.

    Raises:
        ValueError: for labels that do not match. The message names them.
    """
    check_choice("missing", missing, ("raise", "drop"))
    family, link, trials = read_family_and_link(family, link, trials, exposure)
    Y, index = read_counts(counts), labels_of(counts)
    frame = match_samples(read_frame(samples), counts, Y.shape)
    fixed = {name: labels_of(value) for name, value in (family.hyper | {"dispersion": dispersion}).items()}
    check_labels("model", {"counts": index} | fixed)
    given = {"weights": weights, "freq_weights": freq_weights, "offset": offset}
    given, per_model = split_by_model(given | {"trials": trials, "exposure": exposure}, frame, len(Y), index)

    text, frame = _with_response(formula, frame, math.prod(family.event_shape))
    scope = read_scope(context)
    sides = parse(text, frame, columns_named_in(given), read_flag(intercept, "intercept"))
    if read_calls(sides[1], frame, scope)[1]:
        raise ValueError(
            "A batch takes no smooths or random effects. Use a fixed basis, such as bs(x, df=4)."
        )
    left, right = (Encoding.of(side, frame, scope) for side in sides)
    rows = Rows.select(frame, right.columns, given, missing)
    if not rows.count:
        raise ValueError("No sample is complete and has a positive weight, so there is nothing to fit.")
    right, X = right.learn(rows)
    data = join_by_model(as_offset(rows), per_model | {"y": Y}, rows) | {"X": dense(X)}
    if missing == "drop":
        absent = np.isnan(data["y"]).reshape(len(Y), rows.count, -1).any(axis=2)
        if absent.any():
            data["weights"] = np.where(absent, 0.0, data.get("weights", 1))

    options = {"link": link, "intercept": right.intercept, "firth": firth, "estimate": estimate, "tol": tol}
    options |= {"l1": read_penalty(l1, "l1", right), "l2": read_penalty(l2, "l2", right)}
    options |= {"dispersion": dispersion, "max_steps": max_steps, "progress": progress}
    named = Data(**data | {"X": with_names(data["X"], right.names)})
    models = range(len(Y)) if index is None else index

    def relabel(message: str) -> str:
        message = re.sub(
            r"\bin model (\d+)", lambda match: f"in model {show(models[int(match[1])])}", message
        )
        return re.sub(r"\bY\[\d+, (\d+)\]", lambda match: f"Its response in {rows.row(match[1])}", message)

    with rewording(relabel):
        fits, moderation = run_on_host(_fit, family, named, read_flag(moderate, "moderate"), options)
    batch = FormulaFit(
        text,
        missing,
        int(rows.incomplete.sum()),
        run_on_host(with_names_of, pandas().DataFrame(index=models), fits),
        Outcome(left.learn(rows, response=True)[0], family.event_shape),
        right,
        sources_of(given) | dict.fromkeys(per_model),
        Sample.of(rows, {"y": np.zeros(rows.count)}, False),
    )
    return FormulaFits(batch, data, rows.whole.index[rows.used], **moderation)


def _with_response(formula: Any, frame: Any, width: int) -> tuple[str, Any]:
    """Add a response to the formula, and placeholder columns for it to the frame.

    The `FormulaFit` of a single model needs one. It is named `y`, unless that name is already in use.
    """
    if not isinstance(formula, str) or not formula.lstrip().startswith("~"):
        raise ValueError(
            f"formula is {formula!r}, but must be text with no left side, such as '~ batch + condition', "
            "since counts holds the responses."
        )
    stem = "y"
    while any(re.fullmatch(rf"{stem}\d*", name) for name in [*frame.columns, *re.findall(r"\w+", formula)]):
        stem += "_"
    names = [stem] if width == 1 else [f"{stem}{k}" for k in range(width)]
    return f"{' + '.join(names)} {formula.strip()}", frame.assign(**dict.fromkeys(names, 0.0))


def _fit(
    family: Family, data: Data, moderate: bool, options: dict[str, Any]
) -> tuple[GLMFit, dict[str, Any]]:
    """Return the batch, and the arguments of `FormulaFits` that describe any moderation."""
    inputs = read(family, data, many=True, **options)
    try:
        if moderate and (name := spread_of(inputs)):
            fits, mean, trend = fit_moderated(inputs, name)
            report_batch(inputs, fits, None)
            return fits, {"_moderation": {name: (mean, trend)}}
    except CannotModerate as reason:
        warn(
            f"The models were not moderated, since {reason}. moderate=False fits them so with no warning.",
            UserWarning,
        )
    rows = {name: getattr(data, name) for name in ("weights", "freq_weights", "offset", "trials")}
    return fit_many(family, data.X, data.y, **rows, **options), {}
