"""The table of kinds: every result, and the records inside it.

The tags and the names of the fields are the format. Where an attribute is renamed, write `old:new` here.
"""

from typing import Any

from expfam_jax._src.bayesnet.net import BayesNet
from expfam_jax._src.bayesnet.node import Node
from expfam_jax._src.bayesnet.result import BayesNetFit
from expfam_jax._src.canonical.running import RunningStatistics
from expfam_jax._src.canonical.summary import Summary
from expfam_jax._src.crf.field_result import FieldCRFFit
from expfam_jax._src.crf.result import CRFFit
from expfam_jax._src.family.comparison import LRTest
from expfam_jax._src.family.fit import Fit
from expfam_jax._src.frontends.additive_fit import AdditiveFit, NaturalAdditiveFit
from expfam_jax._src.frontends.formula_fit import FormulaFit
from expfam_jax._src.frontends.groups_fit import GroupedFit
from expfam_jax._src.frontends.many_fits import FormulaFits
from expfam_jax._src.frontends.natural_fit import NaturalFit
from expfam_jax._src.frontends.outcome import Outcome
from expfam_jax._src.frontends.sample import Sample
from expfam_jax._src.frontends.storage.codec import Kind, Reader, Writer, Written, exactly, record
from expfam_jax._src.frontends.storage.estimators import ESTIMATOR_PARTS, ESTIMATORS
from expfam_jax._src.frontends.storage.formulas import FORMULA_PARTS
from expfam_jax._src.frontends.storage.labels import PLAIN
from expfam_jax._src.frontends.storage.parts import CONJUGATE, PARTS
from expfam_jax._src.glm.inference.contrast import Contrast
from expfam_jax._src.glm.inference.fields import Robust
from expfam_jax._src.glm.model import Model
from expfam_jax._src.glm.named import NamedGLMFit
from expfam_jax._src.glm.path import Path
from expfam_jax._src.glm.result import GLMFit
from expfam_jax._src.glm.ridges import TunedPenalties
from expfam_jax._src.glm.scan.result import Scan
from expfam_jax._src.graph.loopy import Beliefs
from expfam_jax._src.graph.structure import Graph, read_graph
from expfam_jax._src.kernel.density_fit import DensityFit
from expfam_jax._src.kernel.gain import GainRoots
from expfam_jax._src.kernel.grid import Base
from expfam_jax._src.kernel.model import Flat, KernelModel
from expfam_jax._src.kernel.primal import Block, PrimalPosterior
from expfam_jax._src.kernel.result import KernelFit
from expfam_jax._src.latent.hmm import HMMFit
from expfam_jax._src.latent.mixtures import GLMMixtureFit, MixtureFit
from expfam_jax._src.latent.search import Restarts
from expfam_jax._src.matching.target import Target

_MODEL = "link intercepts dispersion used estimate firth natural"
_GLM = (
    "family coef se hyper_se deviance null_deviance loglik log_evidence dispersion aliased nobs df_resid edf "
    "status steps _shared _root _rank _penalised _selected _model _names _levels _null? _totals? "
    "_robust? _moderated_df?"
)
_CRF = "coef transition start end objective status steps _features _columns loss _names?"
_LATENT = "loglik objective nobs collapsed status steps restarts"
_LABELLED = "formula missing dropped _fit _outcome _design _sources _sample"
_FORMULA = record("formula_fit", FormulaFit, _LABELLED, host=True)
_NET_TOTALS = ("loglik", "nobs", "status", "steps")


def _split_formula(fit: FormulaFit, writer: Writer) -> dict[str, Any]:
    """Split a formula fit. Its GLM is stored under the tag 'formula_glm', unless it is a named batch."""
    tag = {"type": "formula_glm"} if type(fit._fit) is GLMFit else {}
    return _FORMULA.split(fit, writer) | {"fit": Written(writer.write(fit._fit) | tag)}


def _split_net(fit: BayesNetFit, writer: Writer) -> dict[str, Any]:
    nodes = fit.net.nodes
    return {
        "names": list(nodes),
        "nodes": list(map(writer.within, nodes, nodes.values())),
        "fitted": list(map(writer.within, nodes, fit._fitted)),
        "states": list(fit._states),
    } | {name: getattr(fit, name) for name in _NET_TOTALS}


def _join_net(_: Reader, names: list, nodes: list, fitted: list, states: list, **totals: Any) -> BayesNetFit:
    if not len(names) == len(fitted) == len(states):
        raise ValueError("a node has no fit")
    net = BayesNet(dict(zip(names, nodes, strict=True)))
    return BayesNetFit(net, _fitted=tuple(fitted), _states=tuple(states), **totals)


RESULTS = [
    record(
        "fit",
        Fit,
        "family theta params loglik nobs status steps hyper_se _target _centred _joint_cov _totals? "
        "_method? _loglik_se? _rank?",
    ),
    record("summary", Summary, "_form tally:_statistics _rounding _centre _names?"),
    CONJUGATE,
    record("glm_fit", GLMFit, _GLM),
    record("named_glm_fit", NamedGLMFit, f"{_GLM} _places _labels"),
    record(
        "contrast",
        Contrast,
        "estimate se statistic status df_resid _inflation df labels _places models:_labels",
    ),
    record(
        "scan", Scan, "coef se statistic pvalue status aliased nobs test _title _entries _labels", host=True
    ),
    record("glm_path", Path, "penalties fits cv_loss cv_se"),
    record("tuned_penalties", TunedPenalties, "l2 fit loss status steps _criterion?"),
    record("grouped_fit", GroupedFit, "_batch by _labels _samples _dropped", host=True),
    _FORMULA._replace(split=_split_formula),
    record("natural_formula_fit", NaturalFit, _LABELLED, host=True),
    record("additive_fit", AdditiveFit, f"{_LABELLED} _additive", host=True),
    record("natural_additive_fit", NaturalAdditiveFit, f"{_LABELLED} _additive", host=True),
    record("formula_fits", FormulaFits, "_batch _data _samples _moderation?", host=True),
    record("lr_test", LRTest, "statistic df pvalue _ratio _spare _on_edge _places _labels"),
    record(
        "kernel_fit",
        KernelFit,
        "family kernel dispersion log_evidence labels nobs status steps "
        "_posterior _centre _origin _model _columns _names _shift?",
    ),
    record(
        "density_fit",
        DensityFit,
        "kernel log_evidence nobs status steps _base _features _coefs _log_partitions _root",
    ),
    record("crf_fit", CRFFit, _CRF),
    record("field_crf_fit", FieldCRFFit, f"{_CRF} _theta _graph"),
    record("mixture_fit", MixtureFit, f"{_LATENT} family theta weights _names?"),
    record("hmm_fit", HMMFit, f"{_LATENT} family theta start transition _names?"),
    record("glm_mixture_fit", GLMMixtureFit, f"{_LATENT} weights _fits"),
    Kind("bayes_net_fit", exactly(BayesNetFit), _split_net, _join_net, host=True),
    record("loopy_beliefs", Beliefs, "padded log_partition mode residual status steps _graph"),
    *ESTIMATORS,
]
"""What a file may hold."""

_RECORDS = [
    record("target", Target, "form mean nobs prior centre"),
    record("tally", RunningStatistics, "nobs mean log_base low high valid"),
    record("robust_covariance", Robust, "middle clusters df kind"),
    record("glm_model", Model, f"{_MODEL} soft?"),
    record("formula_glm", GLMFit, _GLM, accepts=lambda _: False),
    record("outcome", Outcome, "encoding event_shape levels totals"),
    record("sample", Sample, "count dropped totals"),
    record("kernel_model", KernelModel, f"{_MODEL} rank tuned impute progress"),
    record("unpenalised_columns", Flat, "transform intercept"),
    record("gain_roots", GainRoots, "scales roots shares tie"),
    record("primal_posterior", PrimalPosterior, "blocks point loadings"),
    record("primal_block", Block, "flat features metric start columns"),
    record("base_density", Base, "support centre scale reach"),
    record("restarts", Restarts, "objective status steps"),
    record("node", Node, "family parents link l1 l2 prior pseudo_count states dispersion estimate"),
    record("graph", Graph, "cardinalities cliques", join=lambda _, **fields: read_graph(**fields)),
]

KINDS = [*PLAIN, *PARTS, *_RECORDS, *FORMULA_PARTS, *ESTIMATOR_PARTS, *RESULTS]


EAGER = [kind.tag for kind in RESULTS if not kind.host and kind not in ESTIMATORS]
"""The results whose methods keep float64 with x64 off, and which are then held in NumPy."""
