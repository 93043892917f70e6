"""scikit-learn's conventions for an estimator, which need no scikit-learn to be installed."""

import inspect
import sys
from typing import Any, ClassVar, Self


class NotFittedError(ValueError, AttributeError):
    """The estimator was used before `fit`."""


class Estimator:
    """An object whose constructor only stores its arguments, and whose `fit` sets `classes_`."""

    _ELSEWHERE: ClassVar[dict[str, str]] = {}
    """What to pass in place of other libraries' arguments. Python's own guess at it may change the model."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        if advice := [f"for {name}, pass {cls._ELSEWHERE[name]}" for name in given if name in cls._ELSEWHERE]:
            raise TypeError(f"{cls.__name__} has other names: {'; '.join(advice)}.")
        return super().__new__(cls)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(self.__init__).parameters}  # type: ignore[misc]

    def set_params(self, **params: Any) -> Self:
        """Replace some of the constructor's arguments."""
        for name in params.keys() - self.get_params().keys():
            raise ValueError(
                f"Invalid parameter {name!r}. {type(self).__name__} has {list(self.get_params())}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(self.__init__).parameters  # type: ignore[misc]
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
