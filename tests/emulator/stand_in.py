"""Stands in for the part of CuPy that gpuclust uses, and refuses what a GPU would silently get wrong."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from tests.emulator import compiler
from tests.emulator.arrays import empty, ndarray, zeros
from tests.emulator.machine import CUDARuntimeError, Device, OutOfMemoryError, PinnedMemory, Stream, machine
from tests.emulator.routines import ROUTINES

__all__ = ["RawModule", "cuda", "empty", "from_dlpack", "get_default_memory_pool", "ndarray", "zeros"]
__version__ = "emulated"

C_TYPES = {
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    "signed char": "int8",
    "short int": "int16",
    "int": "int32",
    "long long int": "int64",
    "unsigned char": "uint8",
    "short unsigned int": "uint16",
    "unsigned int": "uint32",
    "long long unsigned int": "uint64",
}
PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535, 1024, 1024, 64)


class LaunchError(RuntimeError):
    """A launch that would crash on a GPU, or compute nonsense."""


class RawKernel:
    max_dynamic_shared_size_bytes = None

    def __init__(self, code, name):
        self.name = name
        self._library, self._parameters = compiler.load_kernel(code, name, machine().sanitize)

    def __call__(self, grid, block, args, *, shared_mem=0):
        if not all(isinstance(value, tuple) for value in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples.")
        sizes = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3]
        if math.prod(block) > 1024 or not all(1 <= a <= b for a, b in zip(sizes, GRID_LIMITS, strict=True)):
            raise LaunchError(f"{self.name}: grid {grid} or block {block} is out of range.")
        if len(args) != len(self._parameters):
            raise LaunchError(f"{self.name} takes {len(self._parameters)} arguments, not {len(args)}.")
        packed = b"".join(self._packed(place, value).ljust(8) for place, value in enumerate(args))
        values = (ctypes.c_uint64 * len(args)).from_buffer_copy(packed)
        first = ctypes.addressof(values)
        bounds = [end for value in args if isinstance(value, ndarray) for end in value._allocation.bounds]
        state = machine()
        state.counts["launches"] += 1
        state.events.append("launch")
        state.launched.append((self.name, state.device, state.stream))
        ctypes.c_double.in_dll(compiler.scheduler(), "tensor_core_error").value = state.tensor_core_error
        fault = compiler.scheduler().launch(
            self._library.entry,
            self._library.anchor(),
            (ctypes.c_void_p * len(args))(*range(first, first + len(packed), 8)),
            (ctypes.c_uint * 6)(*sizes),
            (ctypes.c_void_p * (len(bounds) + 1))(*bounds),
            shared_mem,
            self.max_dynamic_shared_size_bytes or -1,
            state.seed * 1_000_003 + state.counts["launches"],
            "<float" in self.name,
        )
        if fault:
            raise LaunchError(f"{self.name}: {fault.decode()}")
        for place, value in enumerate(args):
            if isinstance(value, ndarray) and not value._allocation.intact():
                raise LaunchError(f"{self.name} wrote outside argument {place}.")

    def _packed(self, place, value):
        declared = self._parameters[place]
        base = declared.removeprefix("const ").removeprefix("volatile ").removesuffix("*")
        if type(value) in PYTHON_SCALARS:
            value = PYTHON_SCALARS[type(value)](value)
        if not declared.endswith("*"):
            if isinstance(value, np.generic) and value.dtype == C_TYPES[base]:
                return value.tobytes()
        elif isinstance(value, np.uint64) and value == 0:
            return bytes(8)
        # Only a kernel that takes void* is told the type and the strides.
        elif isinstance(value, ndarray) and (
            base == "void" or (value.dtype == C_TYPES[base] and value.flags.c_contiguous)
        ):
            address = value._here().ctypes.data if value._allocation.charged else 0  # as CuPy's empty arrays
            return np.uint64(address).tobytes()
        given = f"{type(value).__module__}.{type(value).__name__} {getattr(value, 'dtype', '')}"
        raise LaunchError(f"{self.name}: argument {place} must be a contiguous {declared}, not {given}.")


class RawModule:
    def __init__(self, *, code, options=(), name_expressions=None):
        self._code, self._names = code, name_expressions

    def compile(self):
        if not machine().has_headers:
            raise RuntimeError("Failed to find CUDA headers. Please install CUDA toolkit headers")

    def get_function(self, name):
        if name not in self._names:
            raise ValueError(f"{name} is not among the name expressions.")
        if not machine().compiles:
            raise compiler.CompileException("nvrtc: error: invalid value for --gpu-architecture (-arch)")
        if "mma.sync" in self._code and int(machine().capability) < 80:
            raise compiler.CompileException("ptxas: Feature 'cp.async' requires .target sm_80 or higher")
        return RawKernel(self._code, name)


def from_dlpack(array):
    """The emulated capsule is the stand-in's own array."""
    if array.__dlpack_device__()[1] != machine().device:
        raise RuntimeError("from_dlpack needs the array's device to be the current one.")
    return array.__dlpack__(stream=machine().stream)


def _pool_malloc(size):
    """Only tells CuPy's own allocator from others."""


def _memory_info():
    machine().counts["memory queries"] += 1
    return 0 if machine().foreign_pool else machine().memory - machine().used, machine().memory


def get_default_memory_pool():
    return SimpleNamespace(
        free_bytes=lambda: 0, used_bytes=lambda: machine().used, get_limit=lambda: 0, malloc=_pool_malloc
    )


def _supported_architectures():
    if not machine().has_nvrtc:
        raise RuntimeError("CuPy failed to load libnvrtc.so.12")
    return 75, 90, 120


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    alloc_pinned_memory=lambda size: PinnedMemory(size),
    get_allocator=lambda: object() if machine().foreign_pool else _pool_malloc,
    get_current_stream=lambda: machine().stream,
    compiler=SimpleNamespace(CompileException=compiler.CompileException),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    nvrtc=SimpleNamespace(getVersion=lambda: (12, 9), getSupportedArchs=_supported_architectures),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        cudaDevAttrMultiProcessorCount=16,
        cudaDevAttrSingleToDoublePrecisionPerfRatio=87,
        deviceGetAttribute=lambda attrib, device: {
            16: machine().multiprocessors,
            87: machine().float64_slowdown,
        }[attrib],
        getDevice=lambda: machine().device,
        memGetInfo=_memory_info,
    ),
)


def __getattr__(name):
    if name not in ROUTINES:
        raise AttributeError(f"The stand-in has no cupy.{name}.")
    return ROUTINES[name]
