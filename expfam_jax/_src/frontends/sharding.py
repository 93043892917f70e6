"""Split arrays on the host over a mesh of devices, which may belong to several processes."""

import zlib
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from expfam_jax._src.base.arrays import as_numbers, check_row_order, gathered
from expfam_jax._src.base.text import check_choice

_NEUTRALISERS = ("freq_weights", "weights", "lengths")


def shard(mesh: Mesh | None = None, *, padding: str = "ignored", **arrays: Any) -> dict[str, Array]:
    """Split arrays along their first axis over the devices, and return them under the same names.

    Where the rows do not divide, the last is repeated, and given weight 0 or, if there are `lengths`,
    length 0. So the result may have `weights` though the call had none: pass all of it to the fit.

    >>> data = ef.shard(X=[0, 1, 2, 3, 4], y=[1, 0, 4, 6, 13])
    >>> print(ef.glm.fit(ef.families.Poisson(), **data).coef.round(4))
    [-0.5132  0.7734]

    Args:
        mesh: by default, one axis over all devices. The rows are split over all its axes.
        padding: 'ignored' as above, or 'repeated' to add no weights, as for the models of `fit_many` or rows
            to predict. Then drop the extra results.
        **arrays: with equally many rows. Under `jax.distributed`, every process calls this with its own
            rows; their numbers may differ.
    """
    check_choice("padding", padding, ("ignored", "repeated"))
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}. Pass the arrays by name: ef.shard(X=X, y=y).")
    mesh = mesh or Mesh(jax.devices(), ("rows",))
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    own, count = _read(arrays)
    devices, counts = len(mesh.local_devices), _counts(own, count, sharding)
    if not counts.any():
        raise ValueError("The arrays have no rows, so there is nothing to shard.")
    size = -(-int(counts.max()) // devices)

    neutral = [name for name in _NEUTRALISERS if name in own and padding == "ignored"]
    if padding == "ignored" and not neutral and (counts != size * devices).any():
        own["weights"], neutral = np.ones(count, bool), ["weights"]

    def place(name: str, array: np.ndarray) -> Array:
        def piece(start: int) -> np.ndarray:
            rows = array[start : start + size]
            if len(rows) == size:
                return rows
            filler = array[-1] if count and name not in neutral else np.zeros(array.shape[1:], array.dtype)
            return np.concatenate([rows, np.broadcast_to(filler, (size - len(rows), *array.shape[1:]))])

        return _assemble([piece(k * size) for k in range(devices)], sharding)

    return {name: place(name, array) for name, array in own.items()}


def _read(arrays: dict[str, Any]) -> tuple[dict[str, np.ndarray], int]:
    check_row_order(**arrays)
    own = {name: np.asarray(as_numbers(value, name)) for name, value in arrays.items() if value is not None}
    if len(lengths := {array.shape[:1] for array in own.values()}) != 1 or () in lengths:
        shapes = (
            ", ".join(f"{name} has shape {array.shape}" for name, array in own.items()) or "none was given"
        )
        raise ValueError(
            f"The arrays must have equally many rows, but {shapes}. Give the fit the others directly."
        )
    return own, lengths.pop()[0]


def _assemble(pieces: list[np.ndarray], sharding: NamedSharding) -> Array:
    """Return the array of which this process holds these pieces, one for each of its devices."""
    mesh: Any = sharding.mesh
    shape = (len(pieces[0]) * mesh.size, *pieces[0].shape[1:])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        placed = [
            jax.device_put(piece, device) for piece, device in zip(pieces, mesh.local_devices, strict=True)
        ]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def _counts(own: dict[str, np.ndarray], count: int, sharding: NamedSharding) -> np.ndarray:
    """Return how many rows each device's process has. Unlike arrays would give them different programs."""
    mesh: Any = sharding.mesh
    if not mesh.is_multi_process:
        return np.array([count])
    kinds = repr(sorted((name, array.shape[1:], array.dtype.name) for name, array in own.items()))
    mine = np.array([[count, zlib.crc32(kinds.encode()) >> 1, len(mesh.local_devices)]], np.int32)
    told = np.asarray(gathered(_assemble([mine] * len(mesh.local_devices), sharding)))
    if (told[:, 1:] != mine[:, 1:]).any():
        raise ValueError(
            "The processes must have equally many devices, and pass arrays of the same names, columns and "
            f"types. This one has {len(mesh.local_devices)} and passed {kinds}."
        )
    return told[:, 0]
