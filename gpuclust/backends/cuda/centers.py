"""The primitives of k-means and fuzzy c-means, on a GPU."""

from gpuclust.backends.cuda.rows import CudaRows
from gpuclust.backends.protocol.centers import CenterPrimitives


class CudaCenters(CudaRows, CenterPrimitives):
    """Launches the kernels."""
