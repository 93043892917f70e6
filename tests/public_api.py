"""List the public names and signatures. After adding one, write the output to tests/public_api.txt."""

import inspect
import re
import types

import expfam_jax as ef

_PROTOCOLS = {"__add__", "__call__", "__getitem__", "__iter__", "__len__", "__mul__"}
# The classes that these return are not exported, but programs use their members.
_UNNAMED_RESULTS = {"ef.chain.bio_constraints", "ef.check", "ef.lr_test"}


def signature(function):
    found = inspect.signature(function)
    bare = [own.replace(annotation=own.empty) for own in found.parameters.values() if own.name != "self"]
    return str(inspect.Signature([own for own in bare if not own.name.startswith("_")]))


def members(cls):
    """Return what the library's own classes define, and not what Python or scikit-learn adds."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("expfam_jax")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if name in _PROTOCOLS or not re.match("_|set_.*_request", name))


def lines(name, value):
    if isinstance(value, types.ModuleType):
        for own in sorted(value.__all__):
            yield from lines(f"{name}.{own}", getattr(value, own))
    elif isinstance(value, type):
        made_by_users = inspect.isfunction(value.__init__) and value.__init__.__module__.startswith(
            "expfam_jax"
        )
        is_result = any(field.startswith("_") for field in getattr(value, "__dataclass_fields__", ()))
        written = made_by_users and value.__init__.__code__.co_filename.endswith(".py")
        yield name + (signature(value.__init__) if written or (made_by_users and not is_result) else "")
        for own in members(value):
            yield from lines(f"{name}.{own}", getattr(value, own, None))
    else:
        yield name + (signature(value) if callable(value) else "")
        if name in _UNNAMED_RESULTS:
            result = value.__annotations__["return"]
            for own in members(result):
                yield from lines(f"{name}().{own}", getattr(result, own, None))


if __name__ == "__main__":
    print(*lines("ef", ef), sep="\n")
