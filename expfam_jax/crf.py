"""CRFs over chains and graphs: `fit` for dense features, and `Tagger` for named attributes."""

from expfam_jax._src.crf.field_result import FieldCRFFit
from expfam_jax._src.crf.fit import fit
from expfam_jax._src.crf.result import CRFFit
from expfam_jax._src.crf.tagger import Tagger

__all__ = ["CRFFit", "FieldCRFFit", "Tagger", "fit"]
