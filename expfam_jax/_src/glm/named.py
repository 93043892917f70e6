"""A batch of fits to the rows of a data frame. Each fit keeps its row's name when the batch is indexed."""

import dataclasses
from typing import Any, Self

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import is_traced
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.labels import has_labels, is_pandas
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.glm.result import GLMFit


@pytree
class NamedGLMFit(GLMFit):
    """What `fit_many` returns for a Y whose rows have names. `fits["name"]` selects by those."""

    _places: Any = None
    """Each model's index in `_labels`. It is a pytree leaf, so it is indexed along with the other arrays."""
    _labels: tuple[str, ...] = static(default=())

    @property
    def names(self) -> Any:
        """Each model's name, as text."""
        return np.array(self._labels, object)[np.asarray(self._places)]

    def _unnamed(self) -> Self:
        return dataclasses.replace(self, _names=None, _labels=())

    def __getitem__(self, index: Any) -> Self:
        return super().__getitem__(positions(self, index))


def positions(fits: GLMFit, index: Any) -> Any:
    """Turn a name, or several, into positions in a batch. Any other index is left as it is."""
    if isinstance(index, slice | Array) or not np.size(index):
        return index
    if not all(isinstance(key, str) for key in np.ravel(index)):
        return index
    by_name: dict[str, list[int]] = {}
    for position, name in enumerate(np.ravel(getattr(fits, "names", ()))):
        by_name.setdefault(name, []).append(position)
    for key in np.ravel(index).tolist():
        if (count := len(by_name.get(key, []))) != 1:
            raise KeyError(f"{count} models are named {key!r}. See fits.names, or select by position.")
    return np.reshape([by_name[key] for key in np.ravel(index)], np.shape(index))


def with_names_of(Y: Any, fits: GLMFit) -> GLMFit:
    """Return the fits with the names of Y's rows, if it has any."""
    if not is_pandas(Y) or not has_labels(Y.index):
        return fits
    places = xp.arange(len(Y), dtype=xp.int32)
    return NamedGLMFit(**vars(fits), _places=places, _labels=tuple(map(str, Y.index)))


def check_same_models(first: Any, second: Any) -> None:
    """Raise if two batches are known to hold different models, or the same in another order."""
    named = all(isinstance(fits, NamedGLMFit) and not is_traced(fits._places) for fits in (first, second))
    if named and first.status.ndim == second.status.ndim == 1 and list(first.names) != list(second.names):
        raise ValueError("The batches' models have different names or orders. Use second[first.names].")
