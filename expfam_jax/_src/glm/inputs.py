"""Check the shapes and options of a GLM, before anything is allocated or compiled."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._src.base.arrays import as_numbers, cast, check_row_order, concrete, float_type
from expfam_jax._src.base.text import number
from expfam_jax._src.core.family import Family, form_of
from expfam_jax._src.core.observations import check_one_distribution, read_observations
from expfam_jax._src.core.support import check_size
from expfam_jax._src.glm.model import Data, Model, Settings
from expfam_jax._src.glm.screening import penalty_matrix
from expfam_jax._src.regression.response import Response

MOST_COEFFICIENTS = 8192
_DEFAULT_STEPS = 100


class Inputs(NamedTuple):
    """A checked call. Arrays with a models axis are in `own`, unconverted, and the others in `shared`."""

    model: Model
    family: Family
    own: Data
    shared: Data
    settings: Settings
    names: tuple[str, ...] | None

    @property
    def response(self) -> Response:
        return Response(self.family._form, self.model.scale)


def column_names(X: Any) -> tuple[str, ...] | None:
    """Return the column labels of a data frame."""
    return tuple(map(str, X.columns)) if hasattr(X, "columns") else None


def read_rows(
    value: Any, name: str, shape: tuple[int, ...], models: tuple[int, ...] | None
) -> tuple[Any, bool]:
    """Return an array of this shape, and whether it has the leading axes `models` as well."""
    if value is None:
        return None, False
    value = as_numbers(value, name)
    if np.shape(value) == shape or (models and np.shape(value) == models + shape):
        return value, np.shape(value) != shape
    if np.ndim(value) == 0 and name != "init":
        return (jax.numpy if isinstance(value, jax.Array) else np).broadcast_to(value, shape), False
    wanted = f"{shape} or {models + shape}" if models else f"{shape}"
    reason = "the shape of coef" if name == "init" else "one entry for each row of X"
    raise ValueError(f"{name} has shape {np.shape(value)}, but must be {wanted}: {reason}.")


def check_takes_trials(family: Family) -> None:
    if "trials" not in family.hyper:
        raise ValueError(
            f"trials was given, but {family._form.definition.label} has no hyperparameter of that name. "
            "Use ef.families.Binomial(), or give the family hyper={'trials': 1} and use it in A and h."
        )


def read(
    family: Family, data: Data, many: bool, *, link: Any, intercept: Any, solver: Any, **options: Any
) -> Inputs:
    """Check the arguments of `fit`, or of `fit_many` if `many`."""
    form = form_of(family)
    if solver not in ("auto", "irls"):
        raise ValueError(f"solver is {solver!r}, but must be 'auto' or 'irls'.")
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError("intercept must be True or False; under jax.jit, close over it or make it static.")
    if np.ndim(form.hyper.get("trials", 0)):
        if data.trials is None:
            data = data._replace(trials=form.hyper["trials"])
        family = family.with_hyper(trials=1)
    if data.trials is not None:
        check_takes_trials(family)
    check_one_distribution(family._form, "Use jax.vmap to fit at several values.")

    if not many:
        check_row_order(X=data.X, y=data.y, weights=data.weights, offset=data.offset, trials=data.trials)
    y = read_observations(form, data.y, "Y" if many else "y", ("models", "n") if many else ("n",))
    models, rows = (y.shape[:1], y.shape[1]) if many else (None, len(y))
    X = _read_design(data.X, rows, models)
    link = form.definition.hooks.default_link if link is None else link
    response = Response.of(family._form, link)
    columns = X.shape[-1] + bool(intercept)
    _check_size(columns, response)

    arrays = {
        "X": (X, X.ndim == 3),
        "y": (y, many),
        "weights": read_rows(data.weights, "weights", (rows,), models),
        "offset": read_rows(data.offset, "offset", (rows, *response.coef_shape), models),
        "trials": read_rows(data.trials, "trials", (rows,), models),
        "init": read_rows(data.init, "init", (columns, *response.coef_shape), models),
    }
    scalars = [name for name in ("weights", "offset") if type(getattr(data, name)) in (int, float)]
    dtype = float_type(
        [value for name, (value, _) in arrays.items() if name not in ("trials", "init", *scalars)]
    )
    own = Data(*(value if batched else None for value, batched in arrays.values()))
    shared = Data(*(None if batched else value for value, batched in arrays.values()))
    method, settings = _read_settings(response, X.shape[-1], dtype, **options)
    used = tuple(name for name in ("weights", "offset", "trials") if arrays[name][0] is not None)
    model = Model(link, response.scale, bool(intercept), method, used)
    return Inputs(model, cast(family, dtype), own, cast(shared, dtype), settings, column_names(data.X))


def _read_design(X: Any, rows: int, models: tuple[int, ...] | None) -> Any:
    X = as_numbers(X, "X")
    if np.shape(X) == (rows,):
        return X.reshape(rows, 1)
    if np.shape(X)[:-1] == (rows,) or (models and np.shape(X)[:-1] == (*models, rows)):
        return X
    if models is None:
        raise ValueError(f"X has shape {np.shape(X)}, but must be ({rows}, p): a row for each of y's {rows}.")
    raise ValueError(
        f"X has shape {np.shape(X)}, but must be ({rows}, p) or ({models[0]}, {rows}, p), since Y holds "
        f"{models[0]} models of {rows} rows. If Y has a column for each model, pass Y.T."
    )


def _check_size(columns: int, response: Response) -> None:
    if not columns or not response.width:
        raise ValueError("There is no coefficient to fit. Give X a column, or pass intercept=True.")
    if (count := columns * response.width + response.size - response.width) > MOST_COEFFICIENTS:
        raise ValueError(
            f"This model has {count:,} coefficients, but IRLS forms their Hessian and is limited to "
            f"{MOST_COEFFICIENTS:,}. Use fewer columns."
        )


def _read_settings(
    response: Response, columns: int, dtype: np.dtype, *, l2: Any, dispersion: Any, tol: Any, max_steps: Any
) -> tuple[str, Settings]:
    l2 = cast(as_numbers(l2, "l2"), dtype)
    if l2.shape not in [(), (columns,), (columns, columns)]:
        raise ValueError(
            f"l2 has shape {l2.shape}, but must be a scalar, ({columns},) or ({columns}, {columns}), "
            "for the columns of X without the intercept."
        )
    if dispersion is None:
        dispersion = "pearson" if response.dispersed else 1.0
    method = dispersion if isinstance(dispersion, str) else "fixed"
    allowed = ["pearson"] * (response.size == 1) + ["mle"] * response.dispersed
    if isinstance(dispersion, str) and dispersion not in allowed:
        choices = "".join(f" or {name!r}" for name in allowed)
        raise ValueError(f"dispersion is {dispersion!r}, but for this family must be a number{choices}.")
    dispersion = _positive(dispersion if method == "fixed" else 1.0, "dispersion", dtype)
    if not isinstance(max_steps, jax.Array):
        max_steps = np.int32(
            _DEFAULT_STEPS if max_steps is None else min(check_size("max_steps", max_steps, 0), 2**30)
        )
    return method, Settings(l2, dispersion, None if tol is None else _positive(tol, "tol", dtype), max_steps)


def _positive(value: Any, name: str, dtype: np.dtype) -> Any:
    value = cast(as_numbers(value, name), dtype)
    if value.shape or ((known := concrete(value)) is not None and not 0 < known < np.inf):
        raise ValueError(f"{name} is {value}, but must be one finite number above 0.")
    return value


def raise_for_penalty(inputs: Inputs) -> None:
    """Raise if `l2` is known, and is no penalty."""
    l2 = concrete(inputs.settings.l2)
    if l2 is not None and not penalty_matrix(jax.numpy.asarray(l2), len(l2) if l2.ndim else 1)[1]:
        wanted = "positive semidefinite" if l2.ndim == 2 else "at least 0"
        raise ValueError(f"l2 must be finite and {wanted}, but is {number(l2)}. Use 0 for no penalty.")
