"""Markov fields over discrete variables: exact inference, loopy belief propagation and the UAI format."""

from expfam_jax._src.graph.field import MarkovField
from expfam_jax._src.graph.loopy import Beliefs, loopy
from expfam_jax._src.graph.uai import read_evidence, read_uai

__all__ = ["Beliefs", "MarkovField", "loopy", "read_evidence", "read_uai"]
