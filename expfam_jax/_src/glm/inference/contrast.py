"""Wald tests of linear combinations of a GLM's coefficients, one at a time or jointly."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.linalg
from jax import Array

from expfam_jax._src.base.arrays import as_numbers, concrete, epsilon, full_precision
from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.display import Parts, Shown, Table
from expfam_jax._src.base.labels import has_labels, is_pandas, listed
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.pytree import pytree, static
from expfam_jax._src.base.text import number
from expfam_jax._src.glm.inference import wald
from expfam_jax._src.glm.inference.fields import GLMFields
from expfam_jax._src.glm.inference.printing import frame_of_tests, most_significant, on_host, terms
from expfam_jax._src.solve.status import AliasingWarning, warn

_MOST_TERMS_SHOWN = 10


@pytree
class Contrast(Shown):
    """The result of `fit.contrast`. For a batch of fits, every array has a leading axis over the models.

    >>> ratio = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).contrast("x0")
    >>> round(float(ratio.estimate), 4), round(float(ratio.pvalue), 4)
    (0.6931, 0.327)
    """

    estimate: Array
    """The combination of the coefficients. For a joint test, the last axis has one for each combination."""
    se: Array
    """The standard error, shaped like `estimate`."""
    statistic: Array
    """z or t for one combination, and χ² or F for a joint test."""
    status: Array
    """The status of the fit."""
    df_resid: Array | None
    """The degrees of freedom of t, or of F's denominator. It is None for z and χ²."""
    _inflation: Array
    df: int = static()
    """How many independent combinations are tested."""
    labels: tuple[str, ...] = static()
    """Each combination as text."""
    _places: Any = None
    _labels: tuple[str, ...] = static(default=())

    @property
    def names(self) -> Any:
        """Each model's name, or None if the batch has none."""
        return None if self._places is None else np.array(self._labels, object)[np.asarray(self._places)]

    @property
    def _is_joint(self) -> bool:
        return self.estimate.ndim > self.status.ndim

    @property
    @eager("self")
    def pvalue(self) -> Array:
        """The p-value, with one for each model of a batch. For a single combination it is two-sided."""
        known = ~xp.isnan(self.statistic)
        size = xp.where(known, self.statistic, 1)
        ratio = size / (self.df if self.df_resid is None else 1) if self._is_joint else size**2
        return xp.where(known, wald.tail(self.df, self.df_resid, ratio), xp.nan)

    @eager("self")
    def conf_int(self, level: float = 0.95) -> Array:
        """Return Wald confidence intervals for `estimate`.

        >>> fit = ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6])
        >>> print(fit.contrast("x0").conf_int().round(3))
        [-0.693  2.079]

        Args:
            level: the coverage. In a joint test it holds for each combination separately, not simultaneously.

        Returns:
            An array of shape (*estimate.shape, 2), with the lower and upper ends on the last axis.
        """
        return wald.intervals(self.estimate, self.se, self.df_resid, self._inflation, level)

    def table(self, adjust: str | None = "bh") -> Any:
        """Return the test as a data frame with a row for each model, labelled by its name if it has one.

        >>> ef.glm.fit(ef.families.Poisson(), [0, 1], [3, 6]).contrast("x0").table().columns.tolist()
        ['model', 'estimate', 'se', 'statistic', 'pvalue', 'status']

        A joint test has `df` in place of `estimate` and `se`.

        Args:
            adjust: for a batch, the correction for multiple testing, as in `GLMFit.table`.
        """
        names = None if self._places is None else np.ravel(self.names)
        return frame_of_tests("model", names, self._tests(), self.status, adjust)

    def _tests(self) -> dict[str, np.ndarray]:
        """Return the columns of a table, in float64 so that no p-value rounds to 0."""
        joint = {"df": np.full(self.status.shape, self.df)}
        columns = joint if self._is_joint else {"estimate": self.estimate, "se": self.se}
        columns |= {"statistic": self.statistic, "pvalue": on_host(lambda result: result.pvalue, self)}
        return {name: np.ravel(values) for name, values in columns.items()}

    def _view(self) -> Parts:
        tests, many = self._tests(), bool(self.status.ndim)
        test = (("z", "t"), ("χ²", "F"))[self._is_joint][self.df_resid is not None]
        if self._is_joint and not many:
            estimates = zip(self.labels, self.estimate, self.se, strict=True)
            rows = [[label, number(estimate), number(se)] for label, estimate, se in estimates]
            df = f"{self.df}" + ("" if self.df_resid is None else f" and {number(self.df_resid, 4)}")
            return [
                Table(["", "Estimate", "Std. Error"], rows),
                f"Joint Wald test: {test} {number(self.statistic, 4)} on {df} df, "
                f"p-value {number(tests['pvalue'][0], 3)}",
            ]
        if self._is_joint:
            header, digits = ["df", f"{test} value", f"Pr(>{test})"], [6, 4, 3]
        else:
            header, digits = ["Estimate", "Std. Error", f"{test} value", f"Pr(>|{test}|)"], [6, 6, 4, 3]
        if not many:
            return [most_significant(header, self.labels, tests, digits)]
        names = None if self._places is None else np.ravel(self.names)
        heading = f"Wald tests of {listed(self.labels)} in {self.status.size:,} models, by p-value"
        return [heading, most_significant(header, names, tests, digits)]


def contrast(fit: GLMFields, weights: Any, value: Any) -> Contrast:
    """Read the hypothesis and test it. Warn if the data do not determine some combination."""
    fit._check_tests()
    names = terms(fit)
    matrix, joint = read_weights(weights, names)
    values = np.asarray(as_numbers(value, "value"), float)
    if values.shape not in ((), (len(matrix),)) or not np.isfinite(values).all():
        raise ValueError(f"value is {value}, but must be one finite number, or one for each combination.")
    values = np.broadcast_to(values, len(matrix))
    labels = tuple(_as_text(row, names) for row in matrix)
    result, undetermined = wald_test(fit, matrix, values, labels, joint)
    if (known := concrete(undetermined)) is not None and known.any():
        first = np.nonzero(known)[-1][0]
        where = f" in {known[..., first].sum():,} of {fit.status.size:,} models" * bool(fit.status.ndim)
        warn(
            f"The contrast {labels[first]!r} is NaN{where}: the data do not determine it, since it depends "
            "on an aliased column, as for a combination of levels that never occurred. See fit.aliased, and "
            "drop that column or term.",
            AliasingWarning,
        )
    return result


@full_precision
def wald_test(
    fit: GLMFields, matrix: np.ndarray, values: np.ndarray, labels: tuple[str, ...], joint: bool
) -> tuple[Contrast, Array]:
    """Test that `matrix` times the coefficients is `values`. Also return which rows are not estimable."""
    coef, kept = fit._ravel(fit.coef), _independent_rows(matrix, values)
    weights, values = xp.asarray(matrix, coef.dtype), xp.asarray(values, coef.dtype)
    rows = xp.expand_dims(weights, range(fit.status.ndim))
    loadings, known, undetermined = wald.propagate(fit, rows)
    finite = xp.isfinite(coef)
    estimate = xp.where(finite, coef, 0) @ weights.T
    se = wald.standard_errors(fit, loadings, known)
    differences = estimate - xp.expand_dims(values, range(fit.status.ndim))
    df, inflation = wald.degrees_of_freedom(fit), wald.inflation(fit)
    estimate = xp.where(undetermined | xp.any((rows != 0) & ~finite[..., None, :], axis=-1), xp.nan, estimate)
    known = ~xp.isnan(se)
    differences = xp.where(known, differences, 0) / inflation[..., None]
    if joint:
        chi_squared = _mahalanobis(fit, loadings[..., kept, :], differences[..., kept])
        statistic = xp.where(xp.all(known, axis=-1), chi_squared / (1 if df is None else len(kept)), xp.nan)
    else:
        statistic = xp.where(known, differences / xp.where(known, se, 1), xp.nan)
        statistic, estimate, se = statistic[..., 0], estimate[..., 0], se[..., 0]
    names = getattr(fit, "_places", None), getattr(fit, "_labels", ())
    result = Contrast(estimate, se, statistic, fit.status, df, inflation, len(kept), labels, *names)
    return result, undetermined


def _mahalanobis(fit: GLMFields, loadings: Array, differences: Array) -> Array:
    """Return dᵀV⁻¹d, for the differences d and their covariance V.

    The result is NaN if V is not positive definite, as happens with too few clusters.
    """
    identity = xp.expand_dims(xp.eye(differences.shape[-1], dtype=differences.dtype), range(fit.status.ndim))

    def solve(matrix: Array, vector: Array, regular: Array) -> Array:
        matrix = xp.where(regular[..., None, None], matrix, identity)
        return xp.linalg.solve(matrix, vector[..., None])[..., 0]

    # Forming V would lose accuracy for columns that are far from the origin, so QR factorises its root.
    span, triangle = xp.linalg.qr(loadings.mT)
    middle = fit._times_middle(span.mT) @ span
    eigenvalues = xp.linalg.eigvalsh(xp.stop_gradient(xp.where(xp.isfinite(middle), middle, 0)))
    regular = xp.all(xp.diagonal(triangle, 0, -2, -1) != 0, axis=-1)
    regular = regular & (eigenvalues[..., 0] > epsilon(differences) ** 0.7 * eigenvalues[..., -1])
    whitened = solve(triangle.mT, differences, regular)
    return xp.where(regular, xp.sum(whitened * solve(middle, whitened, regular), axis=-1), xp.nan)


def _independent_rows(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices of linearly independent hypotheses that imply all the others."""
    if len(matrix) == 1:
        return np.zeros(1, int)
    used = matrix[:, matrix.any(axis=0)]
    used = used / np.abs(used).max(axis=0)
    sizes = np.linalg.norm(used, axis=1)
    used, values = used / sizes[:, None], values / sizes
    triangle, order = scipy.linalg.qr(used.T, mode="r", pivoting=True)
    kept = np.sort(order[: np.sum(np.abs(np.diag(triangle)) > 1e-10)])
    if len(kept) < len(matrix):
        implied = used @ np.linalg.lstsq(used[kept], values[kept])[0]
        if not np.allclose(implied, values, 1e-8, 1e-8 * np.abs(values).max()):
            raise ValueError("Some combinations follow from others, but their values do not. Leave them out.")
    return kept


def read_weights(weights: Any, names: Sequence[str]) -> tuple[np.ndarray, bool]:
    """Return a matrix with a row for each combination of the coefficients, and whether it is a joint test."""
    if is_pandas(weights) and weights.ndim == 2:
        weights = [row for _, row in weights.iterrows()]
    listing = isinstance(weights, list | tuple) and any(
        isinstance(item, str | Mapping) or np.ndim(item) for item in weights
    )
    joint = listing or (not isinstance(weights, str | Mapping) and np.ndim(weights) == 2)
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    rows = [_read_row(row, positions, len(names)) for row in (weights if joint else [weights])]
    if not rows or not all(row.any() and np.isfinite(row).all() for row in rows):
        raise ValueError("A contrast needs finite weights that are not all 0, such as {'a': 1, 'b': -1}.")
    return np.stack(rows), joint


def _read_row(weights: Any, positions: Mapping[str, list[int]], size: int) -> np.ndarray:
    if isinstance(weights, str):
        weights = {weights: 1}
    if isinstance(weights, Mapping) or (is_pandas(weights) and has_labels(weights.index)):
        row = np.zeros(size)
        for key, weight in weights.items():
            name = f"{key[0]}[{key[1]}]" if isinstance(key, tuple) and len(key) == 2 else str(key)
            if name not in positions:
                raise ValueError(
                    f"The contrast names {name!r}, but the coefficients are {listed(positions)}."
                )
            if len(positions[name]) > 1:
                raise ValueError(f"Several coefficients are labelled {name!r}. Pass the weights as an array.")
            row[positions[name]] = row[positions[name]] + float(as_numbers(weight, f"The weight of {name!r}"))
        return row
    if isinstance(weights, jax.core.Tracer):
        raise TypeError(
            "A contrast's weights must be known. Under jax.jit, close over them as NumPy's array."
        )
    row = np.asarray(as_numbers(weights, "weights"), float)
    if row.shape != (size,):
        raise ValueError(
            f"A contrast has shape {row.shape}, but needs a weight for each of the {size} coefficients, "
            f"{listed(positions)}. A dict may name just some of them."
        )
    return row


def _as_text(row: np.ndarray, names: Sequence[str]) -> str:
    """Write a combination as in 'a - 0.5 b'."""
    parts = (
        f"{'-' if row[k] < 0 else '+'} {f'{abs(row[k]):.4g} ' * bool(abs(row[k]) != 1)}{names[k]}"
        for k in sorted(np.flatnonzero(row).tolist(), key=lambda k: row[k] < 0)
    )
    return " ".join(itertools.islice(parts, _MOST_TERMS_SHOWN)).removeprefix("+ ") + " ..." * any(parts)
