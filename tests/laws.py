"""How a family is listed for the laws in tests/families/, which then test it."""

from collections.abc import Callable
from typing import NamedTuple


class Entry(NamedTuple):
    """A catalogue family, and references for it in NumPy that owe nothing to the library.

    An entry's key is the family's name in `ef.families`, and a variant adds a word: "Wishart large".
    """

    build: Callable
    """() → the family. It is called twice, to show that nothing recompiles."""
    params: Callable
    """u in [0.05, 0.95] → the usual parameters, as `from_params` takes and `to_params` returns them."""
    log_density: Callable
    """(x, **params) → n log densities, for x of shape (n, *event_shape)."""
    entropy: Callable | None = None
    """(**params) → the entropy. Without it, the mean of −log_density over the draws is the reference."""
    mle: Callable | None = None
    """x → the usual parameters at the maximum, to 7 digits. Without it, only the moments are matched."""
    cdf: Callable | None = None
    """(x, **params) → P(X ≤ x), for scalar events."""
