"""Covariance kernels of the Gaussian processes, each a fixed Fourier basis with a spectrum.

A length scale is a share of the clock's axis (of the period, for `Periodic`), so it has no unit.
Amplitude and length scale may be numbers, sites, or arrays with one entry per component.
"""

from contim_ppl.building.kernels import RBF, Kernel, Matern, Periodic, Sum

__all__ = ["RBF", "Kernel", "Matern", "Periodic", "Sum"]
