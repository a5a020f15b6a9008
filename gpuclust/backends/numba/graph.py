"""Numba."""

from gpuclust.backends.numpy.graph import NumpyGraph


class NumbaGraph(NumpyGraph):
    """Numba."""
