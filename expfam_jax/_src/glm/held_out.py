"""A GLM's loss on rows that it was not fitted to."""

from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.glm.diagnostics import deviances, leave_one_out
from expfam_jax._src.glm.goodness import log_likelihood
from expfam_jax._src.glm.model import Data, Model
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.rows import Cases
from expfam_jax._src.regression.response import Response


def has_dispersion(model: Model, response: Response) -> bool:
    return response.dispersed or model.dispersion != "fixed"


def held_out_loss(fit: GLMFit, data: Data, fitted: bool = False) -> Array:
    """Return the deviance if there is a dispersion, and else −2 log p.

    If these are the `fitted` rows, each observation is judged by the approximate fit without it.
    """
    cases, likelihood, _ = Cases(fit, data).screened()
    eta, likelihood = cases.predictors(), likelihood.without_idle_rows()
    if fitted:
        eta = eta + leave_one_out(*Cases(fit, data._replace(freq_weights=None)).screened()[:2])[2]
    if has_dispersion(fit._model, likelihood.response):
        return xp.sum(deviances(cases, likelihood, eta))
    return -2 * log_likelihood(likelihood, eta, data.y)
