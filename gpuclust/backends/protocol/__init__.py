"""What every back end offers: checked rows, and three families of primitives on them."""

from gpuclust.backends.protocol.centers import CenterPrimitives
from gpuclust.backends.protocol.graph import GraphPrimitives
from gpuclust.backends.protocol.indices import IndexPrimitives


class Data(CenterPrimitives, GraphPrimitives, IndexPrimitives):
    """Checked rows on one back end, with every primitive."""
