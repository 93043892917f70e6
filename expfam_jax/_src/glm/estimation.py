"""Everything that is computed for one GLM. A batch is this under `vmap`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from expfam_jax._src.core.family import Family
from expfam_jax._src.glm import goodness
from expfam_jax._src.glm.model import Data, Model, Settings
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.saturation import saturate
from expfam_jax._src.glm.screening import effective_weights, penalty_matrix, screen
from expfam_jax._src.glm.start import nearest_coefficients, pooled_fit
from expfam_jax._src.regression.basis import Basis, orthonormalise
from expfam_jax._src.regression.design import Dense, Design, WithConstants
from expfam_jax._src.regression.likelihood import Likelihood
from expfam_jax._src.regression.minimize import minimize, without_overflow
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.implicit import mark_failure, shield
from expfam_jax._src.solve.newton import Solution
from expfam_jax._src.solve.status import Status, is_converged
from expfam_jax._src.special.matrices import inverse_and_logdet

_NULL_STEPS = 200


class Columns(NamedTuple):
    """X, made ready for fitting. Models can share this."""

    design: Dense
    basis: Basis
    valid: Array


def prepare(model: Model, width: int, X: Array, weights: Array | None, l2: Array) -> Columns:
    """Orthonormalise X under these effective weights."""
    penalty, valid = penalty_matrix(l2, X.shape[1])
    basis = orthonormalise(X, weights, penalty, model.intercept)
    return Columns(Dense(basis.matrix, width), basis, valid)


def estimate(
    model: Model, family: Family, data: Data, settings: Settings, columns: Columns | None = None
) -> tuple[GLMFit, Array]:
    """Return the fit, and how fast each column's coefficients were still moving when it ended."""
    response = Response(family._form, model.scale)
    width, constants = response.width, response.size - response.width
    if columns is None:
        columns = prepare(model, width, data.X, effective_weights(data.weights, data.trials), settings.l2)
    basis, dtype = columns.basis, data.y.dtype
    design: Design = WithConstants(columns.design, constants) if constants else columns.design
    penalty = jnp.pad(jnp.kron(basis.penalty, response.penalty_metric().astype(dtype)), (0, constants))
    likelihood, valid = screen(response, data, basis.usable)
    valid &= (
        columns.valid
        & jnp.all(settings.dispersion > 0)
        & (data.init is None or jnp.all(jnp.isfinite(data.init)))
    )

    pooled = pooled_fit(likelihood, valid)
    start = _start(model, design, likelihood, penalty, basis, pooled, data.init)
    solution, objective = minimize(
        design, likelihood, penalty, start, max_steps=settings.max_steps, tol=settings.tol, valid=valid
    )
    converged = is_converged(solution.status)
    slopes, shared = solution.point[: columns.design.size], solution.point[columns.design.size :]

    nobs = jnp.sum(likelihood.weights() > 0, dtype=jnp.int32)
    rank = jnp.sum(~basis.aliased, dtype=jnp.int32) * width + constants
    eta = columns.design.matvec(slopes)
    held = without_overflow(likelihood.holding(shared), lax.stop_gradient(eta))
    null = _null_predictor(model, held, pooled, valid)
    held, eta, null, y, given = shield(converged, (held, eta, null, data.y, settings.dispersion))
    deviance, null_deviance, loglik, dispersion = _goodness(
        model, held, eta, null, y, given, nobs, nobs - rank
    )

    hessian = jnp.where(
        converged, objective.expand(solution.point).hessian, jnp.eye(design.size, dtype=dtype)
    )
    inverse = inverse_and_logdet(hessian)[0][: len(slopes), : len(slopes)]
    se, cov = _uncertainty(basis, inverse, dispersion, converged, width)

    shape = (len(basis.aliased), *response.coef_shape)
    coef = (basis.transform @ slopes.reshape(-1, width)).reshape(shape)
    numbers = {
        "coef": coef,
        "se": se.reshape(shape),
        "cov": cov,
        "deviance": deviance,
        "null_deviance": null_deviance,
        "loglik": loglik,
        "dispersion": dispersion,
        "_shared": shared,
    }
    numbers = {name: jnp.where(valid, value, jnp.nan) for name, value in numbers.items()}
    fit = GLMFit(
        family=family,
        aliased=basis.aliased & valid,
        nobs=nobs,
        df_resid=nobs - rank,
        status=solution.status,
        steps=solution.steps,
        _penalised=jnp.any(settings.l2 != 0),
        _model=model,
        _names=None,
        **mark_failure(converged, numbers, (family, data, settings)),
    )

    moving = jnp.abs(basis.transform @ solution.direction[: len(slopes)].reshape(-1, width))
    spread = jnp.sqrt(jnp.sum(basis.transform**2, axis=1))
    return fit, jnp.max(moving, axis=1) / jnp.where(basis.aliased, 1, spread)


def _start(
    model: Model,
    design: Design,
    likelihood: Likelihood,
    penalty: Array,
    basis: Basis,
    pooled: Solution,
    init: Array | None,
) -> Array:
    width, centre = likelihood.response.width, lax.stop_gradient(pooled.point)
    if init is not None:
        triangle = basis.transform + jnp.diag(basis.aliased.astype(centre.dtype))
        init = jnp.where(
            basis.aliased[:, None] | ~jnp.isfinite(init.reshape(-1, width)), 0, init.reshape(-1, width)
        )
        return jnp.concatenate([solve_triangular(triangle, init).ravel(), centre[width:]])
    if not model.intercept:
        # The pooled fit may be at infinity when this model's is not.
        centre = jnp.where(pooled.status == Status.NO_MLE.value, likelihood.anchor, centre)
    elif likelihood.rows.offset is None:
        first = centre[:width] / jnp.where(basis.aliased[0], 1, basis.transform[0, 0])
        return jnp.concatenate([first, jnp.zeros(design.size - len(centre), centre.dtype), centre[width:]])
    return nearest_coefficients(design, likelihood, penalty, centre)


def _null_predictor(model: Model, held: Likelihood, pooled: Solution, valid: Array) -> Array:
    """Fit the model with no columns. It keeps the intercept, the offset and the shared parameters."""
    rows, width = held.rows, held.response.width
    if not model.intercept:
        return jnp.zeros(width, rows.statistic.dtype)
    if rows.offset is None and rows.trials is None and held.response.held is None:
        return pooled.point
    design = Dense(jnp.ones((len(rows.statistic), 1), rows.statistic.dtype), width)
    start = nearest_coefficients(design, held, None, pooled.point[:width])
    null, _ = minimize(design, held, None, start, max_steps=_NULL_STEPS, valid=valid)
    return jnp.where(null.status <= Status.NO_MLE.value, null.point, jnp.nan)


def _goodness(
    model: Model,
    held: Likelihood,
    eta: Array,
    null: Array,
    y: Array,
    given: Array,
    nobs: Array,
    df_resid: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the deviance, the null deviance, the log-likelihood and the dispersion."""
    best = held.each(functools.partial(saturate, anchor=held.anchor), eta)
    null = jnp.broadcast_to(null, eta.shape)
    deviance = goodness.deviance(held, eta, best)
    null_deviance = goodness.deviance(without_overflow(held, lax.stop_gradient(null)), null, best)
    dispersion = likeliest = given
    if held.response.dispersed and model.dispersion != "fixed":
        dispersion = likeliest = goodness.most_likely_dispersion(
            held, eta, y, deviance / nobs.astype(eta.dtype)
        )
    if model.dispersion == "pearson":
        spare = jnp.maximum(df_resid, 1).astype(eta.dtype)
        dispersion = jnp.where(df_resid > 0, goodness.pearson(held, eta) / spare, jnp.nan)
    loglik = goodness.log_likelihood(held, eta, y, jnp.where(likeliest == 0, 1, likeliest))
    return deviance, null_deviance, jnp.where(likeliest == 0, jnp.inf, loglik), dispersion


def _uncertainty(
    basis: Basis, inverse: Array, dispersion: Array, converged: Array, width: int
) -> tuple[Array, Array]:
    """Return the standard errors and covariance of the user's coefficients, flattened."""
    # Rows of unit size keep a standard error finite where its square would overflow.
    size = jnp.where(basis.aliased, 1, jnp.max(jnp.abs(basis.transform), axis=1))
    unit = jnp.kron(basis.transform / size[:, None], np.eye(width, dtype=size.dtype))
    known = jnp.repeat(~basis.aliased & converged & (dispersion >= 0), width)
    size, scaled = jnp.repeat(size, width), unit @ inverse @ unit.T * jnp.where(jnp.any(known), dispersion, 1)
    positive = known & (jnp.diag(scaled) > 0)
    se = jnp.where(positive, size * jnp.sqrt(jnp.where(positive, jnp.diag(scaled), 1)), jnp.diag(scaled))
    cov = size[:, None] * (scaled + scaled.T) / 2 * size[None, :]
    return jnp.where(known, se, jnp.nan), jnp.where(known[:, None] & known[None, :], cov, jnp.nan)
