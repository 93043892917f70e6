"""Frozen dataclasses that JAX can carry through its transformations."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

_Class = TypeVar("_Class", bound=type)


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as structure: it is hashable, and a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass whose fields are leaves unless marked `static`."""
    dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
    jax.tree_util.register_dataclass(cls)
    return cls
