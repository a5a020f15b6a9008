"""Where an array lives, and moving it between the host and a GPU."""

import sys
from typing import Any, Literal

import numpy as np
from scipy.sparse import issparse

Place = Literal["host", "device", "dask"]
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_from(value: Any, module: str, *names: str) -> bool:
    """Return whether `value` is one of a library's classes, without importing that library."""
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name) for name in names if hasattr(library, name)))


def place_of(array: Any) -> Place:
    """Return where an array or frame lives."""
    if isinstance(array, (np.ndarray, type)):
        return "host"
    if is_from(array, "dask.array", "Array"):
        return "dask"
    if is_from(array, "cudf", "DataFrame", "Series"):
        return "device"
    on_gpu = hasattr(type(array), "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA
    return "device" if on_gpu else "host"


def uploaded_if(on_device: bool, array: Any) -> Any:
    """Return an array on the GPU if `on_device`, and otherwise as it is."""
    if on_device and isinstance(array, np.ndarray):
        from gpuclust.backends.cuda import device

        return device.to_device(array)
    return array


def finished(array: Any) -> Any:
    """Return a device array once the current stream has computed it."""
    from gpuclust.backends.cuda import runtime

    runtime.wait()
    return array


def is_device_sparse(value: Any) -> bool:
    """Return whether `value` is one of CuPy's sparse matrices or arrays."""
    library = sys.modules.get("cupyx.scipy.sparse")
    return library is not None and library.issparse(value)


def to_host(array: Any) -> Any:
    """Return anything array-like as a NumPy array, downloading or computing it. Sparse rows stay sparse."""
    if type(array) is np.ndarray or issparse(array):
        return array
    if place_of(array) == "dask":
        array = array.compute()
    if place_of(array) == "device":
        from gpuclust.backends.cuda import device

        return device.to_host(device.as_device_array(array))
    if is_from(array, "torch", "Tensor"):
        numpy_lacks = str(array.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return (array.detach().float() if numpy_lacks else array).numpy(force=True)
    return np.asarray(array)
