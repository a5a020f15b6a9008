"""Protocol."""

from gpuclust.backends.protocol.rows import Rows


class IndexPrimitives(Rows):
    """Protocol."""
