"""The status with which a fit ends, and the warnings that report it outside `jit`."""

import contextlib
import enum
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.display import Shown


class Status(enum.IntEnum):
    """How a fit ended. `fit.status` is an integer array that can be compared with these values.

    >>> fit = ef.families.Poisson().fit([1, 2, 6])
    >>> ef.Status(fit.status).name
    'CONVERGED'
    """

    CONVERGED = 0
    """The fit reached the optimum."""
    BOUNDARY = 1
    """The coefficients are at their optimum, and a nuisance parameter at its limit."""
    NO_MLE = 2
    """The optimum is at infinity, as with separated classes, a group of all zeros or a variance of 0."""
    MAX_STEPS = 3
    """The fit used all of its steps without converging."""
    STALLED = 4
    """No step improves the fit, as when float32 runs out of digits."""
    INVALID_DATA = 5
    """The input holds NaN, or a value outside the support."""

    @classmethod
    def _missing_(cls, value: Any) -> "Status | None":
        """Let `Status(fit.status)` take the array of one fit."""
        return cls(int(value)) if getattr(value, "shape", None) == () else None


class ConvergenceWarning(UserWarning):
    """A fit ended without converging."""


class AliasingWarning(UserWarning):
    """A column of X depends on those before it, so its coefficient is 0 and some predictions are NaN."""


def is_converged(status: Array | np.ndarray) -> Any:
    """Return whether a status stands for a usable optimum."""
    return status <= Status.BOUNDARY.value


class Result(Shown):
    """The base class of every fit's result."""

    status: Any

    @property
    def converged(self) -> Any:
        """Whether the fit reached an optimum."""
        return is_converged(self.status)

    def _check_one(self) -> None:
        """Raise if this is a batch of fits, for a method that takes only one."""
        if np.ndim(self.status):
            raise ValueError(
                "This is a batch of fits. Map over it: jax.vmap(lambda fit: fit.predict(X))(fits)."
            )


def as_status(status: Status) -> Array:
    """Return the array that stands for `status`."""
    return xp.asarray(int(status), np.int32)


def status_names(status: Array | np.ndarray) -> np.ndarray:
    """Return the name of each status, in one flat array for a table's column."""
    return np.array([code.name for code in Status])[np.ravel(status)]


def tally(status: np.ndarray) -> str:
    """Count a batch's statuses, as in '12 CONVERGED, 3 NO_MLE'."""
    codes, counts = np.unique(status, return_counts=True)
    return ", ".join(f"{count:,} {Status(code).name}" for code, count in zip(codes, counts, strict=True))


def stalled_advice(dtype: np.dtype) -> str:
    """Explain STALLED, with the remedies that apply in this precision."""
    widen = ", or use float64: jax.config.update('jax_enable_x64', True)" if dtype == np.float32 else ""
    return (
        f"The fit stalled: in {dtype} no step improves it, or its curvature is too close to singular. "
        f"Centre and rescale the data{widen}. For a family of your own, also check that A is convex "
        "and that its formula does not overflow at this scale; see ef.special."
    )


_REWORDINGS: ContextVar[tuple[Callable[[str], str], ...]] = ContextVar("rewordings", default=())


@contextlib.contextmanager
def rewording(change: Callable[[str], str]) -> Iterator[None]:
    """Pass this thread's warnings through `change`. `warnings.catch_warnings` would affect every thread."""
    token = _REWORDINGS.set((change, *_REWORDINGS.get()))
    try:
        yield
    finally:
        _REWORDINGS.reset(token)


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn at the line of the user's code that called the library."""
    for change in _REWORDINGS.get():
        message = change(message)
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(
        ("expfam_jax._src.", "contextlib")
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
