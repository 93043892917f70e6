"""Mixtures, hidden Markov models and mixtures of GLMs, for any family."""

from expfam_jax._src.latent.fitting import fit_glm_mixture, fit_hmm, fit_mixture
from expfam_jax._src.latent.hmm import HMMFit
from expfam_jax._src.latent.mixtures import GLMMixtureFit, MixtureFit

__all__ = ["GLMMixtureFit", "HMMFit", "MixtureFit", "fit_glm_mixture", "fit_hmm", "fit_mixture"]
