"""Protocol."""

from gpuclust.backends.protocol.rows import Rows


class GraphPrimitives(Rows):
    """Protocol."""
