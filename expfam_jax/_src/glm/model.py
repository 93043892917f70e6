"""The inputs of a GLM once their shapes are checked: its structure, its data and its settings."""

import dataclasses
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Model:
    """The choices that decide what is compiled."""

    link: str
    scale: float
    """θ per unit of predictor."""
    intercept: bool
    dispersion: str
    """How the dispersion is found: 'fixed', 'pearson' or 'mle'."""
    used: tuple[str, ...]
    """Which of weights, offset and trials the fit was given."""


class Data(NamedTuple):
    """One model's arrays. In a batch, any of them may have a leading models axis."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    trials: Any
    init: Any


class Settings(NamedTuple):
    """Numbers that all models of a batch share."""

    l2: Any
    dispersion: Any
    tol: Any
    max_steps: Any
