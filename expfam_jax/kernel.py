"""Kernel models: any family, with a Gaussian process in place of a linear predictor."""

from expfam_jax._src.kernel.density import fit_density
from expfam_jax._src.kernel.density_fit import DensityFit
from expfam_jax._src.kernel.fitting import fit, fit_natural
from expfam_jax._src.kernel.kernels import RBF, Constant, Custom, Kernel, Linear, Matern, Periodic, Polynomial
from expfam_jax._src.kernel.result import KernelFit

__all__ = [
    "RBF",
    "Constant",
    "Custom",
    "DensityFit",
    "Kernel",
    "KernelFit",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "fit",
    "fit_density",
    "fit_natural",
]
