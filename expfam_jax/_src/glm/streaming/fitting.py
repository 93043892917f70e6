"""Fit a GLM to data that is read in batches."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import is_eager
from expfam_jax._src.base.precision import run_on_host
from expfam_jax._src.base.text import read_flag
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.family.hyperparameters import read_names
from expfam_jax._src.glm import assembly, goodness
from expfam_jax._src.glm.columns import Columns, prepare
from expfam_jax._src.glm.diagnosis import report
from expfam_jax._src.glm.faults import BAD_INIT, raise_for_penalty
from expfam_jax._src.glm.hyperparameters import JointLoss, search_jointly
from expfam_jax._src.glm.model import ARRAYS
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.start import choose_start, pooled_fit
from expfam_jax._src.glm.streaming.batches import Batches
from expfam_jax._src.glm.streaming.objective import BlockView, FittedView, ObservedView, Streamed, StreamedFit
from expfam_jax._src.glm.streaming.passes import Passes, Request
from expfam_jax._src.glm.streaming.start import improve_by_sample, nearest_coefficients, null_point
from expfam_jax._src.glm.streaming.survey import survey
from expfam_jax._src.regression.links import Link
from expfam_jax._src.regression.minimize import Limits, search
from expfam_jax._src.regression.objective import Objective, expansion
from expfam_jax._src.regression.response import Response
from expfam_jax._src.solve.curvature import Curvature
from expfam_jax._src.solve.profile import Derivatives


def fit_stream(
    family: Family,
    batches: Callable[[], Iterable[Mapping[str, Any]]],
    *,
    link: str | Link | None = None,
    intercept: bool = True,
    l1: Any = 0.0,
    l2: Any = 0.0,
    dispersion: Any = None,
    estimate: str | Sequence[str] = (),
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    checkpoint: Callable[[dict[str, np.ndarray]], Any] | None = None,
) -> GLMFit:
    """Fit a GLM to data that is read in batches, so that memory does not grow with the number of rows.

    >>> def batches():
    ...     yield {"X": [0, 1, 2], "y": [1, 0, 4]}
    ...     yield {"X": [3, 4], "y": [6, 13]}
    >>> print(ef.glm.fit_stream(ef.families.Poisson(), batches).coef.round(4))
    [-0.5132  0.7734]

    The arguments not listed here are as in `ef.glm.fit`.

    Args:
        batches: a function that is called once for each pass over the data. It yields dicts of `X`, `y` and
            any of `weights`, `freq_weights`, `offset` and `trials`. Every pass must have the same rows, but
            their order and the sizes of the batches may change.
        init: where to start: coefficients, a checkpoint, or an earlier fit, such as one that `max_steps`
            ended.
        checkpoint: a function that is called after each pass that improved the fit. It receives a dict of
            `coef` and any hyperparameters that are being estimated.

    Returns:
        The `GLMFit` that `ef.glm.fit` would give for all the rows together.

    Raises:
        ValueError: for a batch that cannot be used, an exhausted iterator, or data that changes.
    """
    if not is_eager():
        raise TypeError(
            "fit_stream reads its batches on the host, so jax.grad, jit and vmap cannot pass through. "
            "Use ef.glm.fit, with ef.shard for data that one device cannot hold."
        )
    if not (checkpoint is None or callable(checkpoint)):
        raise TypeError("checkpoint must be a function, such as lambda state: np.savez(path, **state).")
    family, init = _resumed(family, init, estimate)
    options = {"link": link, "intercept": intercept, "l1": l1, "l2": l2, "dispersion": dispersion}
    options |= {"estimate": estimate, "tol": tol, "max_steps": max_steps}
    source = Batches(batches)
    fit = functools.partial(_fit, family, source, init, options, read_flag(progress, "progress"), checkpoint)
    return run_on_host(fit, like=[array for name, array in source.first.items() if name in ARRAYS])


def _fit(
    family: Family,
    source: Batches,
    init: Any,
    options: dict[str, Any],
    shown: bool,
    checkpoint: Callable | None,
) -> GLMFit:
    source.read_inputs(family, init, **options)
    inputs = source.inputs
    raise_for_penalty(inputs.settings)
    if not all(np.isfinite(part).all() for part in inputs.shared.init or ()):
        raise ValueError(BAD_INIT)
    with contextlib.closing(Passes(source, shown)) as passes:
        result, moving = _estimate(passes, checkpoint)
    result = dataclasses.replace(result, _names=inputs.names)
    report(inputs, result, moving)
    return result


def _resumed(family: Family, init: Any, estimate: Any) -> tuple[Family, Any]:
    """Return the family and the coefficients at which a fit or a checkpoint stopped."""
    if isinstance(init, GLMFit):
        init = {name: init.family.hyper[name] for name in init._model.estimate} | {"coef": init.coef}
    if not isinstance(init, Mapping):
        return family, init
    if "coef" not in init:
        raise ValueError(f"init has the keys {list(init)}, but a checkpoint has 'coef'.")
    free = {*read_names(form_of(family), estimate), *family._unset}
    return family._replace({name: init[name] for name in free if name in init}, family._unset), init["coef"]


def _estimate(passes: Passes, checkpoint: Callable | None) -> tuple[GLMFit, Array]:
    family, _, given, settings, _ = passes.batches.inputs
    model, stand_ins = settings.model, survey(passes)
    columns = prepare(stand_ins.likelihood.response, (stand_ins.X,), stand_ins.likelihood.weights(), settings)
    view = BlockView.of(model, stand_ins.likelihood.response, columns, xp.mean(stand_ins.X, axis=0))
    pooled = pooled_fit(stand_ins.likelihood, xp.array(True))
    checkpointer = functools.partial(_checkpointer, checkpoint, passes, columns, view.response)
    objective = Streamed.of(
        Objective(columns.design, stand_ins.likelihood, columns.penalty), view, passes, checkpointer()
    )
    limits, hyper_se = Limits(settings.max_steps, settings.tol), {}

    # Unless it depends on the result, the null model is fitted in the same passes.
    independent = view.response.size == view.response.width and not model.estimate
    null = functools.partial(null_point, objective, pooled, view.shared)
    with passes.fusing(null if independent else lambda: None):
        start = choose_start(model, columns, objective, pooled, given.init, nearest_coefficients)
        if stand_ins.sample is not None and given.init is None:
            start = improve_by_sample(objective, start, *stand_ins.sample)
        solution = search(objective, start, limits)
    if model.estimate:
        loss = _StreamedLoss(model, objective, stand_ins.nobs, settings.dispersion, checkpointer())
        solution, optimum, se = search_jointly(loss, solution, limits)
        hyper_se = loss.named(se)
        objective = loss.at(optimum.nuisance)

    point = solution.point
    shared = assembly.shared_parameters(model, columns, point)
    fitted = StreamedFit(FittedView(objective.view, point, null_point(objective, pooled, shared)), passes)
    for call in goodness.foreseen_sums(model, view.response, settings.dispersion):
        fitted.plan(*call)
    passes.plan(*[objective.request(expansion, point)] * (not objective.convex))

    def measure(df_resid: Array) -> goodness.Goodness:
        return goodness.measure(model, fitted, stand_ins.nobs, settings.dispersion, df_resid)

    numbers, counts = assembly.fields(
        columns, objective, objective, solution, settings, stand_ins.nobs, measure
    )
    fit = assembly.build(model, family, solution, numbers | {"hyper_se": hyper_se}, counts)
    return fit, assembly.still_moving(model, columns, solution)


def _checkpointer(
    checkpoint: Callable | None, passes: Passes, columns: Columns, response: Response
) -> Callable | None:
    """Return a callback of a point and its loss, which passes each best point so far to `checkpoint`."""
    if checkpoint is None:
        return None
    least = np.inf

    def keep(point: Array, value: Array, **hyper: Array) -> None:
        nonlocal least
        if value < least:
            least, coef = float(value), columns.blocks[0].to_user(point).reshape(-1, *response.coef_shape)
            with passes.batches.as_called():
                checkpoint(jax.tree.map(np.array, hyper | {"coef": coef}))

    return keep


@dataclasses.dataclass(frozen=True)
class _StreamedLoss(JointLoss):
    """The joint loss of coefficients and hyperparameters over a stream. `y` is the number of observations."""

    objective: Streamed
    keep: Callable[..., None] | None

    @property
    def count(self) -> Array:
        dispersed = self.objective.likelihood.response.dispersed
        return self.y.astype(self.dispersion.dtype) if dispersed else super().count

    def at(self, values: Array) -> Streamed:
        return self.objective.with_response(self.response_at(values))

    def across(self, function: Callable[..., Any], objective: Any, *args: Any) -> Any:
        return objective.passes.total(Request(function, ObservedView(objective.view), args))

    def derivatives(self, point: Array, values: Array) -> Derivatives:
        self.at(values).expect(point)  # `divide` will need this expansion.
        result = super().derivatives(point, values)
        if self.keep is not None:
            self.keep(point, result.value, **self.named(values))
        return result

    def divide(self, point: Array, values: Array, columns: Array) -> Array:
        hessian, free = self.at(values).expand(point).hessian, self.objective.penalty.free(point)
        return xp.vmap(Curvature.of(hessian).solver(free), 1, 1)(columns) * self.count * self.spread(values)

    def precompute_losses(self, point: Array, several: Array) -> None:
        """Have one pass find the loss at each of these values."""
        for values in several:
            self.fitted(self.at(values), point).plan(goodness.total_log_prob, self.spread(values))

    def fitted(self, objective: Any, point: Array) -> Any:
        return StreamedFit(FittedView(objective.view, point), objective.passes)
