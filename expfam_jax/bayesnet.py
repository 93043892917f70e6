"""Bayes nets over the columns of a data frame, with a table, a family or a GLM at each node."""

from expfam_jax._src.bayesnet.interchange import from_pgmpy
from expfam_jax._src.bayesnet.net import BayesNet
from expfam_jax._src.bayesnet.node import Node
from expfam_jax._src.bayesnet.queries import Answers
from expfam_jax._src.bayesnet.result import BayesNetFit

__all__ = ["Answers", "BayesNet", "BayesNetFit", "Node", "from_pgmpy"]
