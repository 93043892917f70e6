"""scikit-learn's conventions for an estimator, which need no scikit-learn to be installed."""

import inspect
import sys
from typing import Any, Self


class NotFittedError(ValueError, AttributeError):
    """The estimator was used before `fit`."""


class Estimator:
    """An object whose constructor only stores its arguments, and whose `fit` sets `classes_`."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Replace some of the constructor's arguments."""
        for name in params.keys() - self.get_params().keys():
            raise ValueError(
                f"Invalid parameter {name!r}. {type(self).__name__} has {list(self.get_params())}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        shown = {name: repr(value) for name, value in self.get_params().items()}
        changed = (f"{name}={text}" for name, text in shown.items() if text != repr(defaults[name].default))
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        inputs = InputTags(two_d_array=False, string=True, dict=True)
        return Tags(estimator_type=None, target_tags=TargetTags(required=True), input_tags=inputs)

    def _check_fitted(self) -> None:
        if "classes_" not in vars(self):
            # Whoever would catch scikit-learn's error has imported it.
            error = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", NotFittedError)
            raise error(f"This {type(self).__name__} is not fitted yet. Call fit first.")
