"""Numba."""

from gpuclust.backends.numpy.indices import NumpyIndices


class NumbaIndices(NumpyIndices):
    """Numba."""
