"""CUDA."""

from gpuclust.backends.protocol.indices import IndexPrimitives


class CudaIndices(IndexPrimitives):
    """CUDA."""
