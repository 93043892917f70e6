"""Fit a CRF to padded sequences of dense features."""

from typing import Any

import numpy as np
from jax import Array

from expfam_jax._src.base.backend import xp
from expfam_jax._src.base.compiling import program
from expfam_jax._src.base.labels import column_names
from expfam_jax._src.base.lookup import first_true, in_place
from expfam_jax._src.base.memory import check_memory, shares_of
from expfam_jax._src.base.meshes import pieces_of
from expfam_jax._src.base.precision import eager
from expfam_jax._src.base.text import read_flag
from expfam_jax._src.canonical.support import check_size
from expfam_jax._src.chain.inputs import Labels, check_sequences, is_length, live_positions, read_labels
from expfam_jax._src.crf.blocks import Block, Structure, dead_ends
from expfam_jax._src.crf.corpus import Corpus
from expfam_jax._src.crf.features import Features, read_features
from expfam_jax._src.crf.field_result import FieldCRFFit
from expfam_jax._src.crf.fields import FieldStructure, read_field
from expfam_jax._src.crf.options import read_options
from expfam_jax._src.crf.packing import Grid, Packing, grid, pack
from expfam_jax._src.crf.result import CRFFit
from expfam_jax._src.crf.rules import read_forbidden
from expfam_jax._src.crf.training import report, train
from expfam_jax._src.graph.elimination import block_lanes
from expfam_jax._src.kernel.features import FeatureMap, feature_map
from expfam_jax._src.kernel.kernels import read_kernel


@eager("X")
def fit(
    X: Any,
    labels: Any,
    num_states: int,
    *,
    lengths: Any = None,
    l1: Any = 0.0,
    l2: Any = 2.0,
    loss: str = "likelihood",
    forbidden: Any = None,
    kernel: Any = None,
    field: Any = None,
    tied: bool = True,
    rank: int | None = None,
    cost: str = "hamming",
    margin: Any = 1.0,
    tol: Any = None,
    max_steps: Any = None,
    progress: bool = False,
) -> CRFFit:
    """Fit a linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001) to array features.

    The score of each state at each position is `X @ coef`; for an intercept, give X a column of ones. The fit
    minimises the loss summed over the sequences, plus l1 ‖w‖₁ + l2/2 ‖w‖² on all the weights. For text with
    string features, use `Tagger`.

    >>> X = jnp.array([[[1.0], [0.5], [-1.0]], [[-1.0], [-0.5], [1.0]]])
    >>> ef.crf.fit(X, [[1, 1, 0], [0, 0, 1]], 2, l2=0.1).predict(X).tolist()
    [[1, 1, 0], [0, 0, 1]]

    Args:
        X: the features, of shape (sequences, T, p).
        labels: (sequences, T) states, with −1 for unknown, or a (sequences, T, K) mask of the possible ones.
        num_states: the number of states, K.
        lengths: (sequences,) how many positions each sequence has. The padding has no effect.
        l1: the lasso penalty.
        l2: the ridge penalty.
        loss: "likelihood", "margin" or "perceptron". The perceptron has no penalty. Only a fit by the
            likelihood can be differentiated.
        forbidden: the transitions that cannot occur: a (K, K) array that is True or −inf at them, or
            `ef.chain.bio_constraints(names)`.
        kernel: an `ef.kernel.Kernel`. Each state's score is then a Gaussian process in the features, with
            covariance kernel / l2.
        field: an `ef.graph.MarkovField` to use in place of the chain. Its variables are the T positions.
        tied: whether the field's cliques of the same size share one table, as those of a chain do.
        rank: the number of features with which to approximate the kernel.
        cost: for the margin loss, "hamming" or "constant", as in `ef.chain.margin_loss`.
        margin: for the margin loss, the size of that cost.
        tol: the decrement at which to stop, which measures how far the objective can still fall. For the
            margin loss it is the relative duality gap.
        max_steps: the most steps to take, or for the perceptron the most passes over the data.
        progress: whether to show a progress bar.

    Returns:
        A `CRFFit`, or with a `field` a `FieldCRFFit`.
    """
    check_sequences(labels, lengths, X=X)
    names, given, (X, lengths) = column_names(X), lengths, read_features(X, lengths)
    (count, steps, columns), states = X.shape, check_size("num_states", num_states, 1)
    size = 8 * count * steps * states / shares_of(count) + 45 * (columns + states) * states
    check_memory(size, X.dtype, f"A fit with {states:,} states", "Pass fewer states or sequences.")
    numbers = {"l1": l1, "l2": l2, "margin": margin, "tol": tol}
    options = read_options(X.dtype, loss=loss, cost=cost, max_steps=max_steps, progress=progress, **numbers)
    known = read_labels(labels, (count,), steps, states, lengths)
    if known.batch != (count,):
        raise ValueError(
            f"labels has shape {known.values.shape}, but X has {count} sequences. Give each a row."
        )
    rules = read_forbidden(forbidden, states, X.dtype)
    structure: Structure
    layout: Grid | Packing
    if field is not None:
        structure = read_field(field, tied := read_flag(tied, "tied"), X, rules, given, cost)
        layout = grid(count, steps, options.online, block_lanes(structure.tree))
    else:
        structure, packed = Structure(rules, rules.transition == 0), xp.on_host and not options.online
        layout = pack(lengths).of_padded(steps) if packed else grid(count, steps, options.online)

    X, blocks, valid = _lay_out(X, known, lengths, layout=layout, states=states)
    uneven = isinstance(structure, FieldStructure) and min(structure.graph.cardinalities) < states
    if forbidden is not None or known.masked or uneven:
        valid = valid & _check_paths(layout.collect(dead_ends(blocks, structure)), field is not None)
    features = None
    if kernel is not None:
        if options.l1 is not None:
            raise ValueError("l1 has no meaning with a kernel, whose features are not X's columns. Use l2.")
        features, X = _in_feature_space(X, lengths, read_kernel(kernel, columns, names=names), rank)
    elif rank is not None:
        raise ValueError("rank is for a kernel. Pass kernel=ef.kernel.RBF(), or leave rank out.")

    corpus = Corpus(Features(_spread(X, layout=layout), states), blocks, structure)
    trained = train(corpus, options, valid, exact=True)
    report(trained, options)
    coef, transition = trained.coef.reshape(-1, states), trained.transition + structure.rules.transition
    ends = xp.asarray(rules.start), xp.asarray(rules.end)
    rest = *ends, trained.objective, trained.status, trained.steps, features, columns, loss, names
    if not isinstance(structure, FieldStructure):
        return CRFFit(coef, transition, *rest)
    pairs: Any = transition[: states**2].reshape(states, states) if tied else None
    theta = transition[structure.sharing.source]
    return FieldCRFFit(coef, pairs, *rest, _theta=theta, _graph=structure.graph)


@program("layout", "states")
def _lay_out(
    X: Array, labels: Labels, lengths: Array, *, layout: Grid | Packing, states: int
) -> tuple[Array, Block, Array]:
    """Return X with 0 in the padding, the labelled blocks, and whether the rows and labels are valid."""
    time = xp.arange(X.shape[1])[None]
    live, (allowed, valid_labels) = time < lengths[:, None], labels.read(states, xp)
    usable = xp.all(xp.isfinite(X), axis=-1) & valid_labels
    valid = xp.all(usable | ~live) & xp.all(is_length(lengths, X.shape[1]))
    X = xp.where((live & usable)[..., None], X, 0)
    live, linked, allowed = map(layout.spread, (live, live & (time > 0), allowed))
    allowed = xp.where(live[..., None], allowed, (xp.arange(states) == 0)[None, None, None])
    return X, Block(live, linked, allowed, labels.partial), valid


@program("layout")
def _spread(X: Array, *, layout: Grid | Packing) -> Array:
    return layout.spread(X)


def _check_paths(unreachable: Array, over_field: bool) -> Array:
    """Return whether each sequence has a path that its labels allow. Outside `jit`, raise if one has none."""
    for sequence, time in first_true(unreachable):
        if over_field:
            raise ValueError(
                f"labels[{sequence}] allows no assignment: it has a forbidden pair, or a variable has none "
                "of its states. Correct it, or make a label unknown."
            )
        raise ValueError(
            f"labels[{sequence}, {time}] leaves no path: it allows no state, or only forbidden moves "
            "lead to it. Correct it, or make it unknown."
        )
    return ~xp.any(unreachable)


def _in_feature_space(X: Array, lengths: Any, kernel: Any, rank: int | None) -> tuple[FeatureMap, Array]:
    """Replace the rows by a kernel's features. If the lengths are known, the padding is dropped first."""
    (count, steps, columns), known = X.shape, in_place(lengths)
    rows, live = X.reshape(-1, columns), live_positions(lengths, steps).ravel()
    if known is None or pieces_of(count) > 1 or not known.any():
        features, rows = feature_map(kernel, rows, rank, live)
    else:
        kept = live_positions(known, steps).ravel()
        features, rows = feature_map(kernel, rows[kept], rank)
        rows = rows[np.cumsum(kept) - 1]
    return features, xp.where(live[:, None], rows, 0).reshape(count, steps, -1)
