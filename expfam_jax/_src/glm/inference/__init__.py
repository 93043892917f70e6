"""What follows from a fitted GLM: predictions, tests, diagnostics and tables."""
