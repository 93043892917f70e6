"""Generalised linear models for any family, one at a time or thousands at once."""

from expfam_jax._src.glm.fitting import fit, fit_many
from expfam_jax._src.glm.result import GLMFit

__all__ = ["GLMFit", "fit", "fit_many"]
