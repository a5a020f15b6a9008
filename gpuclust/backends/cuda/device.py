"""Finding a GPU, and moving arrays to and from it."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime

_OLDEST_DRIVER = 12_000
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_NOT_INITIALISED = 3  # CUDA_ERROR_NOT_INITIALIZED, which a forked child gets
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY
_TRIAL_KERNEL = "__global__ void nothing() {}"


def load_driver() -> Any:
    """Open the driver's library, which takes microseconds where importing CuPy takes most of a second."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _diagnose(process: int) -> tuple[bool, str | None]:
    """Return whether a GPU is present, and why it is unusable. A forked child has to ask again."""
    try:
        driver = load_driver()
    except OSError:
        return False, "no NVIDIA driver was found. Install one; in a container, start it with `--gpus all`."
    status = driver.cuInit(0)
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            return False, f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU visible. Unset it, or name a GPU."
        return False, "the NVIDIA driver finds no GPU. Check that `nvidia-smi` lists one."
    if status == _NOT_INITIALISED:
        return True, (
            "CUDA cannot start in a process that was forked after its parent had used it. "
            'Start workers with "spawn" or "forkserver".'
        )
    if status:
        return (
            True,
            f"the NVIDIA driver failed to start (CUDA error {status}). Check `nvidia-smi`, or reboot.",
        )
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return True, _software_fault(version.value)


def _software_fault(driver: int) -> str | None:
    if driver < _OLDEST_DRIVER:
        return f"the NVIDIA driver supports CUDA {_dotted(driver)}, and 12.0 is needed. Update the driver."
    install = f'`pip install "gpuclust[cuda{min(driver // 1000, 13)}]"`'
    try:
        library = runtime.cupy()
    except ImportError as error:
        return f"CuPy cannot be imported ({str(error).strip()}). Run {install}."
    try:
        capability = int(library.cuda.Device().compute_capability)
    except library.cuda.runtime.CUDARuntimeError as error:
        return (
            f"CuPy cannot use the driver, which supports CUDA {_dotted(driver)} ({error}). "
            f"Update the driver, or uninstall CuPy and run {install}."
        )
    try:
        oldest = min(library.cuda.nvrtc.getSupportedArchs())
    except (ImportError, OSError, RuntimeError) as error:
        return f"CuPy cannot load the NVRTC compiler ({error}). Run {install}."
    if capability < oldest:
        return (
            f"the GPU has compute capability {capability / 10}, and the installed NVRTC needs {oldest / 10}. "
            'Uninstall CuPy and run `pip install "gpuclust[cuda12]"`, which supports older GPUs.'
        )
    try:
        library.RawModule(code=_TRIAL_KERNEL, options=runtime.OPTIONS).compile()
    except RuntimeError as error:  # CuPy wants the CUDA runtime's headers, even for code that includes none
        return f"CuPy cannot compile ({str(error).strip()}). Run {install}."
    return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def unusable_reason() -> str | None:
    """Return why the CUDA back end cannot run and what to do about it, or None if it can."""
    return _diagnose(os.getpid())[1]


def gpu_present() -> bool:
    """Return whether this process is meant to see a GPU, usable or not."""
    return _diagnose(os.getpid())[0]


def describe() -> list[str]:
    """Return lines on the driver, CuPy and each GPU, for `show_config`."""
    import pynvml

    reason = unusable_reason()
    if reason:
        lines = [f"CUDA back end: unusable, as {reason}"]
    else:
        library = runtime.cupy()
        compiler = ".".join(map(str, library.cuda.nvrtc.getVersion()))
        lines = [f"CUDA back end: usable, with CuPy {library.__version__} and NVRTC {compiler}"]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        lines.append(f"CUDA_VISIBLE_DEVICES: {os.environ['CUDA_VISIBLE_DEVICES']!r}")
    try:
        pynvml.nvmlInit()
        try:
            lines.append(f"NVIDIA driver: {pynvml.nvmlSystemGetDriverVersion()}")
            for number in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(number)
                lines.append(f"GPU {number}: {pynvml.nvmlDeviceGetName(handle)}")
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                lines[-1] += f", {memory.free / 1e9:.1f} of {memory.total / 1e9:.1f} GB free"
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        lines.append(f"NVML, which only describes GPUs: {error}")
    return lines


def on_own_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method on the GPU numbered ``self.device_id``, and then restore the user's current one."""

    @wraps(method)
    def switched(self: Any, *args: Any, **options: Any) -> Any:
        with runtime.cupy().cuda.Device(self.device_id):
            return method(self, *args, **options)

    return switched


def as_device_array(foreign: Any) -> Any:
    """Return a CuPy, cuDF or DLPack device array as a CuPy array, without a trip through the host."""
    reason = unusable_reason()
    if reason:
        raise RuntimeError(f"The input is on a GPU, but {reason}")
    library = runtime.cupy()
    if isinstance(foreign, library.ndarray):
        return foreign
    if not hasattr(type(foreign), "__dlpack_device__"):  # cuDF, whose columns lie apart
        missing = foreign.isna().to_cupy().any()
        return foreign.to_cupy(dtype=np.float64, na_value=np.nan) if missing else foreign.to_cupy()
    if getattr(foreign, "requires_grad", False):
        foreign = foreign.detach()
    # DLPack orders the producer's work before the stream that is current on the array's device.
    with library.cuda.Device(foreign.__dlpack_device__()[1]):
        if str(getattr(foreign, "dtype", "")) != "torch.bfloat16":
            return library.from_dlpack(foreign)
        import ml_dtypes  # NumPy has no bfloat16 of its own

        return library.from_dlpack(foreign.view(sys.modules["torch"].int16)).view(ml_dtypes.bfloat16)


def to_host(array: Any) -> np.ndarray:
    """Download a CuPy array."""
    with array.device:
        return runtime.download(array)


def to_device(array: np.ndarray) -> Any:
    """Upload a NumPy array."""
    return runtime.upload(array)
