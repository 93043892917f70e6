"""Generalised linear models, one or many at a time."""
