"""Check the tables and the evidence that users pass, and report a query that has no answer."""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax._src.base.arrays import as_numbers, cast, concrete, is_traced
from expfam_jax._src.base.labels import is_pandas
from expfam_jax._src.base.lookup import fetch, first_true, namespace
from expfam_jax._src.base.precision import float_type
from expfam_jax._src.base.text import entry, number
from expfam_jax._src.graph.structure import Graph
from expfam_jax._src.solve.status import warn


class Query(NamedTuple):
    """θ as (1 or lanes, entries), evidence as (lanes, variables), and the leading axes of the lanes."""

    theta: Any
    evidence: Any
    batch: tuple[int, ...]


def read_query(graph: Graph, theta: Any, evidence: Any) -> Query:
    """Check θ and the evidence, and broadcast their leading axes."""
    theta, evidence = _read_theta(graph, theta), _read_evidence(graph, evidence)
    try:
        batch = np.broadcast_shapes(theta.shape[:-1], evidence.shape[:-1])
    except ValueError:
        raise ValueError(
            f"The leading axes of theta, {theta.shape[:-1]}, and of evidence, {evidence.shape[:-1]}, "
            "do not broadcast. Give them equal lengths."
        ) from None

    def in_lanes(array: Any, axes: tuple[int, ...]) -> Any:
        spread = namespace(array).broadcast_to(array, axes + array.shape[-1:])
        return spread.reshape(math.prod(axes), array.shape[-1])

    return Query(in_lanes(theta, batch if theta.ndim > 1 else ()), in_lanes(evidence, batch), batch)


def _read_theta(graph: Graph, theta: Any) -> Any:
    """Return θ flattened, after any leading axes."""
    if isinstance(theta, list | tuple):
        flat = _join(graph, theta)
    elif np.shape(flat := as_numbers(theta, "theta")) != (graph.size,):
        shape, *others = (group.shape for group in graph.groups)
        if others or np.shape(flat) != (len(graph.cliques), *shape):
            raise ValueError(
                f"theta has shape {np.shape(flat)}, but must be a tuple of {len(graph.cliques):,} log "
                f"tables, one for each clique, or their {graph.size:,} entries end to end."
            )
        flat = flat.reshape(-1)  # type: ignore[union-attr]
    flat = cast(flat, float_type(flat))
    for index in first_true(~(flat < np.inf)):
        clique = bisect.bisect(graph.offsets, index[-1]) - 1
        cell: Any = (*index[:-1], *np.unravel_index(index[-1] - graph.offsets[clique], graph.shapes[clique]))
        raise ValueError(
            f"{entry(f'theta[{clique}]', cell)} is {fetch(flat, index)}, but a log table holds finite "
            "numbers, and -inf for a probability of 0."
        )
    return flat


def _join(graph: Graph, theta: list | tuple) -> Any:
    """Flatten and join the tables. NumPy does it unless they are traced, as many arguments compile slowly."""
    if len(theta) != len(graph.cliques):
        raise ValueError(
            f"theta has {len(theta):,} tables, but the field has {len(graph.cliques):,} cliques. "
            "Give each a log table."
        )
    tables = [t if type(t) is np.ndarray and t.dtype.kind == "f" else as_numbers(t, "theta") for t in theta]
    library = jnp if is_traced(tables) else np
    parts = []
    for clique, (table, shape) in enumerate(zip(map(library.asarray, tables), graph.shapes, strict=True)):
        if table.shape[(leading := max(table.ndim - len(shape), 0)) :] != shape:
            raise ValueError(
                f"theta[{clique}] has shape {table.shape}, but must be {shape}: an axis for each of the "
                f"variables {graph.cliques[clique]}, in that order."
            )
        parts.append(table.reshape(*table.shape[:leading], math.prod(shape)))
    if len(batches := {part.shape[:-1] for part in parts}) > 1:
        parts = [
            library.broadcast_to(part, np.broadcast_shapes(*batches) + part.shape[-1:]) for part in parts
        ]
    return library.concatenate(parts, axis=-1)


def by_number(graph: Graph, states: Any, name: str, absent: int | None = None) -> Any:
    """Order a Series, or a frame's columns, by variable if its labels are the variables' numbers.

    A variable with no label gets the state `absent`. If that is None, the variable is left out.
    """
    if not is_pandas(states):
        return states
    labels, numbers = states.axes[-1].astype(str), list(map(str, range(graph.count)))
    if not labels.isin(numbers).all():
        return states
    if not labels.is_unique:
        raise ValueError(f"{name} names the variable {labels[labels.duplicated()][0]} twice. Keep one.")
    kept, axis = sorted(labels, key=int) if absent is None else numbers, states.ndim - 1
    return states.set_axis(labels, axis=axis).reindex(kept, axis=axis, fill_value=absent)


def _read_evidence(graph: Graph, evidence: Any) -> Any:
    """Return the evidence as int32 states. Under `jit`, an invalid state becomes −2."""
    evidence = by_number(graph, evidence, "evidence", absent=-1)
    if evidence is None or isinstance(evidence, Mapping):
        seen, evidence = evidence or {}, [-1] * graph.count
        for variable, state in seen.items():
            if variable not in range(graph.count):
                raise ValueError(
                    f"evidence names {variable!r}, but the variables are 0 to {graph.count - 1}."
                )
            evidence[variable] = state
    evidence = as_numbers(evidence, "evidence")
    if np.shape(evidence)[-1:] != (graph.count,):
        raise ValueError(
            f"evidence has shape {np.shape(evidence)}, but must end in ({graph.count},): a state for each "
            "variable, or −1 where it is unobserved."
        )
    values = (evidence if (known := concrete(evidence)) is None else known).astype(float)
    library, sizes = namespace(values), np.array(graph.cardinalities, ndmin=values.ndim)
    valid = (values >= -1) & (values < sizes) & (values == library.floor(values))
    for index in first_true(~valid):
        raise ValueError(
            f"{entry('evidence', index)} is {number(values[index])}, but must be a state from 0 to "
            f"{graph.cardinalities[index[-1]] - 1}, or −1 for unobserved."
        )
    return library.where(valid, values, -2).astype(np.int32)


def report_impossible(total: Any, evidence: Any, fill: str) -> None:
    """Raise if a single query's evidence has probability 0. For a batch, warn of such queries instead."""
    if (known := concrete(total)) is None or not (impossible := known == -np.inf).any():
        return
    if known.ndim:
        warn(
            f"{impossible.sum():,} of {known.size:,} queries are impossible, the first at "
            f"{entry('', np.argwhere(impossible)[0])}: every assignment that agrees with the evidence has "
            f"probability 0. Their results are {fill}.",
            RuntimeWarning,
        )
    elif np.any(evidence >= 0):
        raise ValueError(
            "The evidence is impossible: every assignment that agrees with it has probability 0. "
            "Correct it, or replace the tables' zeros."
        )
    else:
        raise ValueError(
            "Every assignment is impossible: each meets a -inf in some table. Correct the tables."
        )
