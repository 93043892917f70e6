"""Families: their derived quantities, summaries and fits."""
