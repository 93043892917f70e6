"""Outside `jit`, turn a GLM's status into an error or a warning that gives the cause and the remedy."""

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import cast, concrete
from expfam_jax._src.glm.inputs import Inputs, raise_for_penalty
from expfam_jax._src.glm.model import Data
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.screening import explain
from expfam_jax._src.solve.status import Status, stalled_advice, tally, warn

_MOST_NAMED = 5


class AliasingWarning(UserWarning):
    """A column of X depends on those before it, so its coefficient was set to 0."""


def report(inputs: Inputs, fit: GLMFit, moving: Array) -> None:
    """Raise for invalid data, and warn of any other failure or of aliased columns."""
    if (status := concrete(fit.status)) is None:
        return
    if status == Status.INVALID_DATA:
        raise ValueError(_explain_invalid(inputs, 0))
    if status == Status.NO_MLE:
        speed = np.asarray(concrete(moving))
        fast = speed > 1e-3 * speed.max()
        slopes = fast & (np.arange(len(fast)) >= inputs.model.intercept)
        if slopes.any():
            cause = (
                f"the fit keeps improving as the coefficients of {_name(fit, slopes)} grow, as when classes "
            )
            cause += (
                "are separated or a group's counts are all 0. Pass l2=..., or merge or drop those columns"
            )
        else:
            cause = (
                "y is on the edge of its range in every row, as when all values are 0 or a class never occurs"
            )
            cause += ". Add data, or drop the unused class"
        warn(f"No maximum-likelihood estimate exists: {cause}.")
    elif status != Status.CONVERGED:
        warn(_advice(Status(int(status)), inputs, fit))
    else:
        _warn_of_aliasing(inputs, fit)


def report_batch(inputs: Inputs, fits: GLMFit) -> None:
    """Give one warning for a batch, with the count of each status."""
    if (status := concrete(fits.status)) is None:
        return
    if not len(failed := np.flatnonzero(status > Status.BOUNDARY)):
        _warn_of_aliasing(inputs, fits)
        return
    notes = []
    for code in map(Status, np.unique(status[failed])):
        first = int(np.argmax(status == code))
        note = (
            _explain_invalid(inputs, first)
            if code == Status.INVALID_DATA
            else _advice(code, inputs, fits[first])
        )
        notes.append(f"{code.name}, first in model {first}: {note}")
    heading = f"{len(failed):,} of {len(status):,} fits did not converge ({tally(status[failed])})."
    warn("\n".join([f"{heading} Select the others with fits.converged.", *notes]))


def _explain_invalid(inputs: Inputs, lane: int) -> str:
    raise_for_penalty(inputs)
    own = jax.tree.map(lambda value: value[lane], inputs.own)
    data = Data(*(b if a is None else a for a, b in zip(own, inputs.shared, strict=True)))
    response, data = jax.tree.map(concrete, (inputs.response, cast(data, inputs.settings.l2.dtype)))
    return explain(
        response, data, {name: (lane,) for name, value in own._asdict().items() if value is not None}
    )


def _advice(status: Status, inputs: Inputs, fit: GLMFit) -> str:
    if status == Status.NO_MLE:
        return "No maximum-likelihood estimate exists: classes are separated or a group is all 0. Try l2=..."
    offset = " Check that the offset is on the link's scale." * ("offset" in inputs.model.used)
    if status == Status.MAX_STEPS:
        return f"The fit did not converge in {int(fit.steps)} steps. Raise max_steps, or pass l2=...{offset}"
    if int(fit.steps) == 0:
        return (
            "The fit could not start: some row's predictor is outside the family's domain, or overflows. "
            "Pass init= with coefficients that are valid for every row, and check the offset's scale."
        )
    return stalled_advice(inputs.settings.l2.dtype) + offset


def _warn_of_aliasing(inputs: Inputs, fit: GLMFit) -> None:
    aliased = np.asarray(concrete(fit.aliased))
    if aliased.any():
        where = f" in {aliased.any(axis=1).sum():,} of {len(aliased):,} models" if aliased.ndim > 1 else ""
        warn(
            f"Aliased{where}: {_name(fit, np.atleast_2d(aliased).sum(axis=0))}. Such a column depends on "
            f"those before it, to within rounding in {inputs.settings.l2.dtype}, so it gets coefficient 0 "
            "and standard error NaN. Drop it, or centre it if its values are large and vary little.",
            AliasingWarning,
        )


def _name(fit: GLMFit, chosen: np.ndarray) -> str:
    names = [repr(name) for name, pick in zip(fit.columns, chosen, strict=True) if pick]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"column{'s' * (len(names) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"
