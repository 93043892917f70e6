"""Markov fields: exact inference by junction tree, and loopy belief propagation."""
