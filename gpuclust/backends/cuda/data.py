"""The CUDA back end, assembled."""

import inspect

from gpuclust.backends.cuda.centers import CudaCenters
from gpuclust.backends.cuda.device import on_own_device
from gpuclust.backends.cuda.graph import CudaGraph
from gpuclust.backends.cuda.indices import CudaIndices
from gpuclust.backends.protocol import Data


class CudaData(CudaCenters, CudaGraph, CudaIndices, Data):
    """Rows computed on by the kernels in ``kernels/``, on the device that holds them."""

    backend = "cuda"


for _name, _method in inspect.getmembers(CudaData, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(CudaData, _name, on_own_device(_method))
