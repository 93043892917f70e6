"""Designs, likelihoods and the one function that minimises over them."""
