"""CUDA."""

from gpuclust.backends.protocol.graph import GraphPrimitives


class CudaGraph(GraphPrimitives):
    """CUDA."""
