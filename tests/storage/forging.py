"""The stored fixtures, and copies of them that are changed as a forger would: with a right checksum."""

from pathlib import Path

from expfam_jax._src.frontends.storage.archive import read_archive, write_archive

FORMAT_1 = Path(__file__).parent / "format1"


def objects(json, tag):
    """Yield the objects of this type, the outermost first."""
    if isinstance(json, dict) and json.get("type") == tag:
        yield json
    for part in json.values() if isinstance(json, dict) else json if isinstance(json, list) else ():
        yield from objects(part, tag)


def forged(folder, name, tag, /, **fields):
    """Return a copy of a fixture in which the last object of this type has these fields."""
    document, arrays = read_archive(FORMAT_1 / f"{name}.ef")
    [*objects(document, tag)][-1].update(fields)
    write_archive(folder / "forged.ef", document, arrays)
    return folder / "forged.ef"


def as_tuple(*items):
    return {"type": "tuple", "items": list(items)}


def as_dict(mapping):
    keys = [as_tuple(*key) if isinstance(key, tuple) else key for key in mapping]
    return {"type": "dict", "keys": keys, "values": list(mapping.values())}
