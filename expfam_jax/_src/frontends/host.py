"""The labelled designs that the data-frame front ends share."""

from collections.abc import Sequence
from typing import Any

from expfam_jax._src.base.extras import require
from expfam_jax._src.glm.inputs import is_sparse


def with_names(X: Any, names: Sequence[str]) -> Any:
    """Return X with the `columns` from which a GLM takes the labels for its warnings."""
    if is_sparse(X):
        X = type(X)(X)
        X.columns = names
        return X
    return require("pandas", "formula").DataFrame(X, columns=names, copy=False)
