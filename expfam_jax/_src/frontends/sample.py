"""A few numbers that tell whether two fits saw the same data, without keeping any row."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from expfam_jax._src.base.frames import pandas
from expfam_jax._src.frontends.frames import Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A fingerprint of a fit's data. It ignores the order of the rows, and of y's classes or columns."""

    count: int
    """How many rows were used."""
    dropped: int
    """A hash of the labels of the rows that had a missing value."""
    totals: np.ndarray
    """Weighted sums of the response."""

    @classmethod
    def of(cls, rows: Rows, inputs: Mapping[str, np.ndarray], classes: bool) -> "Sample":
        pd, dropped = pandas(), 0
        if rows.incomplete.any():
            labels = pd.util.hash_pandas_object(rows.whole.index).to_numpy()
            repeats = pd.Series(labels).groupby(labels).cumcount().to_numpy(np.uint64)
            dropped = pd.util.hash_array((labels + repeats)[rows.incomplete]).sum()
        return cls(rows.count, int(dropped), totals_of(inputs, classes))

    def has_response_of(self, other: "Sample") -> bool:
        return self.totals.shape == other.totals.shape and np.allclose(self.totals, other.totals, 1e-6, 0)


def totals_of(inputs: Mapping[str, np.ndarray], classes: bool) -> np.ndarray:
    """Return weighted sums of y in ascending order. For `classes`, they are each class's weight."""
    y = np.abs(inputs["y"]).reshape(len(inputs["y"]), -1)
    weights = np.ones(len(y)) * inputs.get("weights", 1) * inputs.get("freq_weights", 1)
    if classes or (y.shape[1] == 1 and np.isin(inputs["y"], [0, 1]).all()):
        return np.sort(np.bincount(y[:, 0].astype(int), weights))
    return np.sort(np.concatenate([[weights.sum()], weights @ y, weights @ np.sqrt(y)]))
