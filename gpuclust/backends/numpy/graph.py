"""NumPy."""

from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.protocol.graph import GraphPrimitives


class NumpyGraph(HostRows, GraphPrimitives):
    """NumPy."""
