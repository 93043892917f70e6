"""The arguments that all latent models share, and the run of EM that they control."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from expfam_jax._src.base.arrays import concrete
from expfam_jax._src.base.keys import key_words
from expfam_jax._src.base.memory import check_memory, shares_of
from expfam_jax._src.base.text import read_flag
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.glm.weighted import Regression
from expfam_jax._src.latent.model import Latent, Params
from expfam_jax._src.latent.search import Outcome, estimate
from expfam_jax._src.solve.em import read_em_limits, warn_unless_converged
from expfam_jax._src.solve.limits import read_number
from expfam_jax._src.solve.status import Status

# EM holds about this many numbers for each row and component, and one more for each restart.
_COPIES = 24


class Options(NamedTuple):
    words: Any
    """The integers of the random key."""
    restarts: int
    pseudo_count: Array
    limits: tuple[Array, Array]
    """The tolerance, and the most steps."""
    progress: bool

    @classmethod
    def read(
        cls,
        dtype: np.dtype,
        key: Any,
        restarts: Any,
        pseudo_count: Any,
        tol: Any,
        max_steps: Any,
        progress: Any,
    ) -> "Options":
        return cls(
            key_words(key),
            check_size("restarts", restarts, 1),
            read_number(pseudo_count, "pseudo_count", dtype),
            read_em_limits(tol, max_steps, dtype),
            read_flag(progress, "progress"),
        )

    def read_count(self, name: str, count: Any, rows: int) -> int:
        """Check the number of components, and that EM has enough memory for it."""
        count, dtype = check_size(name, count, 1), self.pseudo_count.dtype
        work = f"EM with {count:,} {name}, {rows:,} observations and {self.restarts:,} restarts"
        numbers = count * (rows / shares_of(rows) + count) * (_COPIES + self.restarts)
        check_memory(numbers, dtype, work, f"Use fewer {name}, observations or restarts.")
        return count

    def run(self, model: Latent, features: Any, init: Params | None, valid: Any, certain: bool) -> Outcome:
        """Fit, and warn of any failure. If every label is `certain`, one start is enough."""
        restarts = 1 if certain or init is not None else self.restarts
        outcome = estimate(model, features, self.words, init, self.limits, valid, restarts, self.progress)
        if (status := concrete(outcome.status)) is None:
            return outcome
        if status == Status.INVALID_DATA:
            raise ValueError(
                "A penalty is not valid. Correct it."
                if init is None
                else "The data or their labels are impossible under init. Correct its θ or its zeros."
            )
        indices = np.flatnonzero(np.asarray(concrete(outcome.collapsed))).tolist()
        opening = "Every restart collapsed. In the first, components" if restarts > 1 else "Components"
        remedy = "a prior=..."
        if isinstance(part := model.component, Regression):
            remedy = "l2=..." + ", or a number as dispersion" * (part.model.dispersion != "fixed")
        collapse_message = (
            f"{opening} {indices} collapsed: they have no maximum-likelihood estimate, as when one holds "
            f"only equal values or separates its classes. The fit is the last step before that. "
            f"Pass {remedy}, or use fewer components."
        )
        warn_unless_converged(status, concrete(outcome.steps), self.pseudo_count.dtype, collapse_message)
        return outcome
