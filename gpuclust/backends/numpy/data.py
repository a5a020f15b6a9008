"""The NumPy back end, assembled."""

from gpuclust.backends.numpy.centers import NumpyCenters
from gpuclust.backends.numpy.graph import NumpyGraph
from gpuclust.backends.numpy.indices import NumpyIndices
from gpuclust.backends.protocol import Data


class NumpyData(NumpyCenters, NumpyGraph, NumpyIndices, Data):
    """Host rows, computed on with NumPy and SciPy."""

    backend = "numpy"
