"""Bayes nets: one table, family or GLM for each node."""
