"""Kernel models: any family, with a Gaussian process in place of a linear predictor."""

from expfam_jax._src.kernel.kernels import RBF, Constant, Custom, Kernel, Linear, Matern, Periodic, Polynomial

__all__ = ["RBF", "Constant", "Custom", "Kernel", "Linear", "Matern", "Periodic", "Polynomial"]
