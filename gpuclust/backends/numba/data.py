"""The Numba back end, assembled."""

from gpuclust.backends.numba.centers import NumbaCenters
from gpuclust.backends.numba.graph import NumbaGraph
from gpuclust.backends.numba.indices import NumbaIndices
from gpuclust.backends.protocol import Data


class NumbaData(NumbaCenters, NumbaGraph, NumbaIndices, Data):
    """Host rows, computed on by compiled loops."""

    backend = "numba"
