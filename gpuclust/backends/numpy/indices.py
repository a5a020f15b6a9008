"""NumPy."""

from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.protocol.indices import IndexPrimitives


class NumpyIndices(HostRows, IndexPrimitives):
    """NumPy."""
