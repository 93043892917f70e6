"""Mixtures and hidden Markov models of any family or GLM, fitted by one EM."""
