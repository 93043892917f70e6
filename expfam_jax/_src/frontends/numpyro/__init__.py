"""Families as NumPyro distributions. Only `convert` can be imported without NumPyro."""
