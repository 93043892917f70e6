"""Convert values to JSON and back, through a fixed table of tagged kinds.

JSON's native values are stored as they are. Any other value is an object with a `type`, which is the tag of a
`Kind`, and with that kind's fields, which are converted in turn. A tag is only ever looked up in the table,
so a file cannot name code to import.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._src.frontends.storage.archive import Refusal

_NATIVE = (type(None), bool, int, str)


class Kind(NamedTuple):
    """How one type is stored."""

    tag: str
    accepts: Callable[[Any], bool]
    split: Callable[[Any, "Writer"], dict[str, Any]]
    """Takes the value and the writer, and returns the value's fields."""
    join: Callable[..., Any]
    """Takes the reader and the fields as keywords, and returns the value."""
    settings: tuple[str, ...] = ()
    """The fields that hold a user's settings. Their NumPy arrays stay float64 even if x64 is off."""
    host: bool = False
    """Whether the value works in float64 whatever JAX's setting."""


class Written(NamedTuple):
    """A value that has already been converted to JSON."""

    json: Any


class Unstorable(TypeError):
    """A value is of no kind in the table."""


def exactly(cls: type) -> Callable[[Any], bool]:
    """Accept this type but no subclass, whose code would be lost."""
    return lambda value: type(value) is cls


def optional(module: str, name: str) -> Callable[[Any], bool]:
    """Accept a type from an optional module, without importing it: such a value implies that it is loaded."""
    return lambda value: type(value) is getattr(sys.modules.get(module), name, None)


def record(tag: str, cls: Any, attributes: str, **options: Any) -> Kind:
    """Return the kind of a class that is constructed from these space-separated attributes.

    A file stores each name without any leading underscore. `stored:attribute` stores it under another name.
    `attribute?` may be None, and is then left out, as it is in the formats from before it existed.
    `options` replace fields of the `Kind`. If they include `accepts`, `cls` may be any function.
    """
    given = attributes.split()
    names = {name.split(":")[0].lstrip("_").rstrip("?"): name.split(":")[-1].rstrip("?") for name in given}
    optional = {stored: None for stored, name in zip(names, given, strict=True) if name.endswith("?")}

    def join(_: Reader, **fields: Any) -> Any:
        if (fields := optional | fields).keys() != names.keys():
            raise ValueError(f"a {tag} has the fields {list(fields)}")
        return cls(**{names[stored]: value for stored, value in fields.items()})

    def split(value: Any, _: Writer) -> dict[str, Any]:
        fields = {stored: getattr(value, name) for stored, name in names.items()}
        return {name: field for name, field in fields.items() if field is not None or name not in optional}

    return Kind(tag, exactly(cls), split, join)._replace(**options)


@dataclasses.dataclass
class Slot:
    """A placeholder for a family or for a piece of the user's code, with the data that identify it."""

    role: str
    """The argument of `load` that supplies it."""
    node: tuple
    """A tuple with the name of its node in a Bayes net, or else empty."""
    name: str
    recipe: Any = None
    probes: Any = None


@dataclasses.dataclass
class Writer:
    """Turns values into JSON, and collects their arrays and slots."""

    kinds: Sequence[Kind]
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    slots: list[Slot] = dataclasses.field(default_factory=list)
    node: tuple = ()
    _numbers: dict[tuple, int] = dataclasses.field(default_factory=dict)

    def write(self, value: Any) -> Any:
        if type(value) in _NATIVE or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is list:
            return [self.write(item) for item in value]
        if type(value) is Written:
            return value.json
        for kind in self.kinds:
            if kind.accepts(value):
                fields = kind.split(value, self)
                return {"type": kind.tag} | {name: self.write(field) for name, field in fields.items()}
        raise Unstorable(
            f"The fit holds {value!r:.60}, a {type(value).__name__}, which cannot be stored. "
            "Fit again with numbers, strings, dates or the library's own types in its place."
        )

    def within(self, node: Any, value: Any) -> Written:
        """Write a part of a Bayes net, whose code is passed to `load` under the name of its node."""
        return Written(dataclasses.replace(self, node=(node,)).write(value))

    def slot(self, role: str, code: Hashable, describe: Callable[[], dict[str, Any]]) -> int:
        """Return the number of this code's slot. `describe` gives the slot's fields if it is new."""
        if (key := (role, self.node, code)) not in self._numbers:
            self.slots.append(Slot(role, self.node, **describe()))
            self._numbers[key] = len(self.slots) - 1
        return self._numbers[key]

    def named(self, name: str) -> Written:
        """Return a reference to code that is passed in `load`'s `context` under this name."""
        return reference(self.slot("context", name, lambda: {"name": name}))


def reference(slot: int) -> Written:
    """Return what stands for the code in a slot."""
    return Written({"type": "code", "slot": slot})


def can_store(value: Any, kinds: Sequence[Kind]) -> bool:
    """Return whether a value is made of these kinds alone."""
    try:
        Writer(kinds).write(value)
    except Unstorable:
        return False
    return True


@dataclasses.dataclass
class Reader:
    """Turns JSON into values."""

    kinds: Mapping[str, Kind]
    arrays: dict[int, np.ndarray]
    """The arrays not yet used. Each may be used once, or a small file could fill the memory with copies."""
    context: Mapping[str, Any]
    formula: Any
    allow_float32: bool
    code: list[Any] = dataclasses.field(default_factory=list)
    """What fills each slot."""
    host: bool = False
    setting: bool = False

    def read(self, json: Any) -> Any:
        if type(json) is list:
            return [self.read(item) for item in json]
        if type(json) is not dict:
            return json
        fields = dict(json)
        if (tag := fields.pop("type")) == "code":
            return self.code[fields["slot"]]
        if (kind := self.kinds.get(tag)) is None:
            raise Refusal(
                f"holds a {tag!r:.40}, which this release does not know. "
                "Install a later release of expfam_jax."
            )
        reader = dataclasses.replace(self, host=True) if kind.host else self
        for name, field in fields.items():
            field_reader = dataclasses.replace(reader, setting=True) if name in kind.settings else reader
            fields[name] = field_reader.read(field)
        return kind.join(reader, **fields)
