"""Numba."""

from gpuclust.backends.numpy.centers import NumpyCenters


class NumbaCenters(NumpyCenters):
    """Numba."""
