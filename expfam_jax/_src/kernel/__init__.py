"""Exponential families whose natural parameter is a Gaussian process."""
