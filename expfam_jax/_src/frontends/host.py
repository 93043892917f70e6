"""What the data-frame front ends share: labelled designs, and fits held in NumPy."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import special

from expfam_jax._src.base.arrays import to_numpy
from expfam_jax._src.base.extras import require
from expfam_jax._src.base.pytree import pytree
from expfam_jax._src.glm.inputs import is_sparse
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.wald import pvalue_on_host


def with_names(X: Any, names: Sequence[str]) -> Any:
    """Return X with the `columns` from which a GLM takes the labels for its warnings."""
    if is_sparse(X):
        X = type(X)(X)
        X.columns = names
        return X
    return require("pandas", "formula").DataFrame(X, columns=names, copy=False)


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
            return pvalue_on_host(self, np.divide(self.coef, self.se))

    def widened(self, level: float) -> GLMFit:
        """Return a fit of known dispersion, whose normal intervals at this level are this one's."""
        tail, factor = (1 - level) / 2, 1.0
        if self._model.dispersion != "fixed":
            factor = special.stdtrit(self._spare, tail) / special.ndtri(tail)
        model = dataclasses.replace(self._model, dispersion="fixed")
        return dataclasses.replace(
            self, _model=model, se=self.se * factor, dispersion=jnp.asarray(self.dispersion * factor**2)
        )
