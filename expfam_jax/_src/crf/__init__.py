"""Conditional random fields: regressions whose family is a chain."""
