"""Plumbing with no statistics in it: pytrees, arrays, batching and text."""
