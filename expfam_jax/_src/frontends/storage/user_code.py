"""Fill a file's slots with families rebuilt from their recipes, and with the code passed to `load`."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from expfam_jax._src.base.labels import listed, show
from expfam_jax._src.base.snapshot import snapshot
from expfam_jax._src.canonical.trees import taking_trees
from expfam_jax._src.family.family import Family, form_of
from expfam_jax._src.frontends.storage import probes
from expfam_jax._src.frontends.storage.archive import Refusal
from expfam_jax._src.frontends.storage.codec import Slot
from expfam_jax._src.frontends.storage.probes import TOLERANCE, Difference
from expfam_jax._src.frontends.storage.recipes import Maker, TooCostly, recipe_of
from expfam_jax._src.kernel.kernels import Custom, Kernel
from expfam_jax._src.regression.links import Link

UserCode = dict[tuple[str, tuple], list]
"""Maps an argument of `load` and a node to the families or functions that were passed for them."""

_MISSING = object()
# Each comparison may compile, so a file may have at most this many more slots than the user passed values.
_MOST_UNMATCHED = 8
_NOUNS = {"family": "family", "link": "link", "kernel": "kernel function", "log_base": "log_base"}


def read_user_code(**arguments: Any) -> UserCode:
    """Check the arguments of `load` that supply code, and group them by role and node."""
    user_code = {}
    for role, value in arguments.items():
        by_node = (
            {(node,): code for node, code in value.items()} if isinstance(value, Mapping) else {(): value}
        )
        for node, code in by_node.items():
            if pieces := list(dict.fromkeys(_pieces(role, code))):
                user_code[role, node] = pieces
    return user_code


def _pieces(role: str, value: Any) -> Iterator[Any]:
    """Yield each family, link or function in one argument of `load`."""
    if value is None:
        return
    if isinstance(value, list | tuple):
        yield from (piece for item in value for piece in _pieces(role, item))
    elif role == "family":
        # A family that cannot be traced raises here, where the file is not blamed for it.
        probes.shapes_of(form_of(value).definition)
        yield value
    elif role == "kernel" and isinstance(value, Kernel):
        yield from (part.f for part in value._parts() if isinstance(part, Custom))
    elif role == "link" and (isinstance(value, Link) or callable(value)):
        yield value if isinstance(value, Link) else Link(value)
    elif callable(value):
        yield value
    else:
        raise TypeError(
            f"{role} is {value!r:.60}, but must be the {_NOUNS[role]} that you wrote for the fit. "
            "Leave out one of the library's own, which the file names."
        )


def fill_slots(slots: Sequence[Slot], user_code: UserCode, context: Mapping[str, Any]) -> list[Any]:
    """Return the code for each slot. Raise if any is missing, or if the user passed some that is unused."""
    groups: dict[tuple[str, tuple], list[int]] = collections.defaultdict(list)
    for number, slot in enumerate(slots):
        groups[slot.role, slot.node].append(number)
    for role, node in (key for key in user_code if key not in groups):
        raise _unwanted(role, node, [known for other, known in groups if other == role])

    maker, code = Maker(), [_MISSING] * len(slots)
    for (role, node), numbers in sorted(groups.items(), key=lambda group: group[0][0] == "log_base"):
        members, pieces = [slots[number] for number in numbers], user_code.get((role, node), [])
        if role == "log_base":
            pieces = _taking_trees(
                pieces, [c for s, c in zip(slots, code, strict=True) if s.role == "family"]
            )
        if role == "context":
            matched = [context.get(slot.name, _MISSING) for slot in members]
        else:
            matched = _match(members, pieces, maker)
        if role == "link" and (role, node) not in user_code and len(members) == 1:
            matched = [_default_link(slot, user_code.get(("family", node), [])) for slot in members]
        for number, piece in zip(numbers, matched, strict=True):
            code[number] = piece
    if missing := [slot for slot, piece in zip(slots, code, strict=True) if piece is _MISSING]:
        raise _request(missing, groups)
    return code


def _taking_trees(functions: list[Any], families: list[Any]) -> list[Any]:
    """Adapt the user's functions to take the families' packed hyperparameters.

    If a family is missing, their layout is unknown, and the result is empty.
    """
    if any(family is _MISSING for family in families):
        return []
    layouts = tuple(pair for family in families for pair in family._form.definition.hyper_layouts)
    return [taking_trees(function, layouts) for function in functions]


def _match(slots: Sequence[Slot], pieces: Sequence[Any], maker: Maker) -> list[Any]:
    """Return, for each slot, the family made from its recipe or the piece that best matches its probes."""
    made = [_make(slot, maker) for slot in slots]
    if len(slots) > len(pieces) + _MOST_UNMATCHED and pieces:
        return [_MISSING] * len(slots)
    table = [
        [_compare(slot, code, piece) for piece in pieces] for slot, code in zip(slots, made, strict=True)
    ]
    for column in range(len(pieces)):
        difference, slot = min(zip((row[column] for row in table), slots, strict=True), key=lambda p: p[0])
        if difference.size > TOLERANCE:
            raise _mismatch(slot, difference)
    matched = []
    for slot, code, row in zip(slots, made, table, strict=True):
        closest = min(range(len(row)), key=lambda column: row[column].size, default=None)
        if code is _MISSING and closest is not None and row[closest].size <= TOLERANCE:
            code = _renamed(pieces[closest], slot)
            if slot.role == "kernel":
                point = jax.tree.map(lambda values: values[0], slot.probes.points)
                code = snapshot(code, point["x"], point["z"], **point["parameters"])
        matched.append(code)
    return matched


def _make(slot: Slot, maker: Maker) -> Any:
    try:
        return _MISSING if slot.recipe is None else maker.make(slot.recipe)
    except TooCostly:
        return _MISSING


def _compare(slot: Slot, made: Any, piece: Any) -> Difference:
    """Return how far a user's piece is from a slot's probes, or from the family `made` for the slot."""
    if slot.role != "family":
        return probes.compare(slot.role, slot.probes, piece)
    definition = piece._form.definition
    if slot.recipe is None:
        return probes.compare_family(slot.probes, definition)
    if (recipe := recipe_of(definition)) is not None or made is _MISSING:
        return Difference(0.0 if recipe == slot.recipe else math.inf, f"it is {recipe or 'your own'}")
    # The file's family is the one that is used, so a user's version of it needs none of its hooks.
    unlike = probes.compare_traits(probes.shapes_of(made._form.definition), probes.shapes_of(definition))
    if unlike.size:
        return unlike
    return probes.compare_family(probes.probe_family(made._form.definition)._replace(traits={}), definition)


def _renamed(piece: Any, slot: Slot) -> Any:
    """Give a link the name under which the fit prints it."""
    return dataclasses.replace(piece, name=slot.name) if isinstance(piece, Link) else piece


def _default_link(slot: Slot, families: Sequence[Family]) -> Any:
    """Return the link that a family brings with it, if that is the slot's."""
    for link in (family._form.definition.hooks.default_link for family in families):
        if isinstance(link, Link) and probes.compare("link", slot.probes, link).size <= TOLERANCE:
            return _renamed(link, slot)
    return _MISSING


def _describe(slot: Slot) -> str:
    where = "".join(f" of node {show(node)}" for node in slot.node)
    if slot.role == "context":
        return repr(slot.name)
    return f"the {_NOUNS[slot.role]} {slot.recipe or repr(slot.name)}{where}"


def _mismatch(slot: Slot, difference: Difference) -> Refusal:
    remedy = f"Pass the {_NOUNS[slot.role]} of the fit"
    if slot.recipe is not None and not slot.recipe.parts:
        remedy = "Leave it out, since the file names its family"
    return Refusal(
        f"was fitted with {_describe(slot)}, and the one passed is another: {difference.reason}. {remedy}."
    )


def _unwanted(role: str, node: tuple, nodes: Sequence[tuple]) -> Refusal:
    if not nodes:
        return Refusal(
            f"needs no {_NOUNS[role]} from you, so the one passed is not the fit's. Leave out {role}=."
        )
    if not any(nodes):
        return Refusal(f"holds no Bayes net, so {role} cannot be a mapping. Pass the {_NOUNS[role]} itself.")
    names = [name for known in nodes for name in known]
    if not node:
        return Refusal(f"holds a Bayes net, so pass a mapping by node: {role}={{{show(names[0])}: ...}}.")
    return Refusal(f"has no {_NOUNS[role]} for a node {show(node[0])}, but only for {listed(names)}.")


def _request(missing: Sequence[Slot], groups: Mapping[tuple[str, tuple], list[int]]) -> Refusal:
    """Return an error that lists the missing code, and shows the call of `load` that would supply it."""
    wanted: dict[str, dict[tuple, str]] = collections.defaultdict(dict)
    missing = sorted(missing, key=lambda slot: slot.role != "family")
    for slot in missing:
        if slot.role == "context":
            wanted[slot.role][(slot.name,)] = "..."
        else:
            count = len(groups[slot.role, slot.node])
            wanted[slot.role][slot.node] = "..." if count == 1 else f"[{', '.join(['...'] * count)}]"
    arguments = [
        f"{role}={by_node[()]}"
        if () in by_node
        else f"{role}={{{', '.join(f'{show(key[0])}: {value}' for key, value in by_node.items())}}}"
        for role, by_node in wanted.items()
    ]
    large = any(slot.recipe is not None for slot in missing)
    return Refusal(
        f"needs code that a file cannot hold: {', '.join(map(_describe, missing))}. "
        + "A combination this large is not rebuilt from a file. " * large
        + f"Pass what the fit was given: ef.load(path, {', '.join(arguments)})."
    )
