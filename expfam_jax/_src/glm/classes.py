"""Tell whether a family's outcomes are classes."""

import numpy as np

from expfam_jax._src.core.family import Family, form_of
from expfam_jax._src.regression.response import Response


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
