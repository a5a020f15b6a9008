"""The one module that imports CuPy: device memory, transfers, and the kernels in ``kernels/``."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gpuclust.host.memory import too_large

DeviceArray = Any
FLOATS = ("float", "double")
OPTIONS = ("--std=c++17",)
SHARED_BYTES = 48 << 10
"""Shared memory that a block gets on every GPU. Staying within it keeps launch shapes the same on all."""
WORK_PER_MULTIPROCESSOR = 1e10
"""Instructions in one launch. At 64 lanes and 1 GHz they take 0.16 s, and Windows ends a launch after 2 s."""
GAMING_SLOWDOWN = 64
"""How many times slower than float32 the slowest cards run float64."""
FREE_THE_GPU = 'Free some GPU memory, or pass backend="cpu".'

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_SCALARS = {"bool": np.bool_, "double": np.float64, "i64": np.int64, "int": np.int32, "u64": np.uint64}
_NULL = np.uint64(0)


def cupy() -> Any:
    """Import CuPy."""
    import cupy

    return cupy


def ceil_div(count: int, size: int) -> int:
    """Return how many groups of `size` hold `count` things."""
    return -(-count // size)


def point_width(n_features: int) -> int:
    """Return the D of the ``Point<T, D>`` that holds a row, or 0 if rows need a ``Tile``."""
    return next((width for width in (2, 4, 8, 16) if n_features <= width), 0)


def free_bytes() -> int:
    """Return what can still be allocated on the current device, within any limit set on CuPy's pool."""
    pool, (free, total) = cupy().get_default_memory_pool(), cupy().cuda.runtime.memGetInfo()
    if cupy().cuda.get_allocator() == pool.malloc:
        free, limit = free + pool.free_bytes(), pool.get_limit()
        return min(free, limit - pool.used_bytes()) if limit else free
    # Another pool, such as RMM's, looks used to the driver. What exceeds the free memory cannot make it grow.
    while (total := total * 3 // 4) > max(free, 1 << 20):
        with suppress(MemoryError, RuntimeError):  # an allocator without a pool raises the second
            return cupy().empty(total, np.uint8).nbytes
    return free


@cache
def _attribute(library: Any, device: int, name: str) -> int:
    return library.cuda.runtime.deviceGetAttribute(getattr(library.cuda.runtime, name), device)


def multiprocessors() -> int:
    """Return how many multiprocessors the current device has."""
    return _attribute(cupy(), cupy().cuda.runtime.getDevice(), "cudaDevAttrMultiProcessorCount")


def slowdown(dtype: np.dtype) -> int:
    """Return how many times slower than float32 the current device runs this type."""
    if dtype.itemsize < 8:
        return 1
    return _attribute(cupy(), cupy().cuda.runtime.getDevice(), "cudaDevAttrSingleToDoublePrecisionPerfRatio")


def work_per_wait(dtype: np.dtype) -> float:
    """Return how many instructions one launch may take, and all launches between two waits."""
    return WORK_PER_MULTIPROCESSOR * multiprocessors() / slowdown(dtype)


def _allocate(
    make: Callable[..., DeviceArray], shape: Any, dtype: Any, what: str, way_out: str
) -> DeviceArray:
    try:
        return make(shape, dtype)
    except MemoryError:
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        raise too_large(what, count * np.dtype(dtype).itemsize, "the GPU", way_out) from None


def empty(shape: Any, dtype: Any, what: str = "Working memory", way_out: str = FREE_THE_GPU) -> DeviceArray:
    """Return an uninitialised array, or raise a `MemoryError` with its size and the way out."""
    return _allocate(cupy().empty, shape, dtype, what, way_out)


def zeros(shape: Any, dtype: Any, what: str = "Working memory", way_out: str = FREE_THE_GPU) -> DeviceArray:
    """Return an array of zeros, or raise as `empty` does."""
    return _allocate(cupy().zeros, shape, dtype, what, way_out)


def upload(array: np.ndarray, dtype: Any = None) -> DeviceArray:
    """Return a C-ordered device copy of a host array."""
    out = empty(array.shape, dtype or array.dtype, "The data")
    upload_into(out, array)
    return out


def upload_into(out: DeviceArray, array: np.ndarray) -> None:
    """Fill a C-ordered device array from a host array of any layout and type."""
    if array.size:
        out.set(np.asarray(array, out.dtype, order="C"))


def download(array: DeviceArray, out: np.ndarray | None = None) -> np.ndarray:
    """Wait for the current stream, and return a host copy."""
    return array.get(out=out)


def pick(array: DeviceArray, positions: np.ndarray) -> np.ndarray:
    """Return the values at some flat positions, on the host."""
    if array.nbytes <= 16 * len(positions):  # no more traffic than the positions and their values
        return download(array).take(positions)
    return download(cupy().take(array, upload(positions, np.int64)))


def on_current_device(array: DeviceArray) -> DeviceArray:
    """Return an array, copied if it is on another GPU."""
    if array.device.id == cupy().cuda.runtime.getDevice():
        return array
    with array.device:
        wait()
    return array.copy()


def wait() -> None:
    """Wait for the current stream. Long work needs this now and then, or Ctrl-C would go unnoticed."""
    cupy().cuda.get_current_stream().synchronize()


@cache
def source_of(file: str) -> str:
    """Return a kernel file with its headers spliced in, as CuPy's cache would not notice an edited header."""
    package = Path(__file__).parents[2]
    # The folder is installed inside the package. In a checkout it lies beside it.
    folder = (package if (package / "kernels" / file).exists() else package.parent) / "kernels"
    seen = set()

    def read(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (folder / name).read_text(encoding="utf-8")
        text = text.replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda include: read(include[1]), text, flags=re.MULTILINE)

    return read(file)


class Kernel:
    """A ``__global__`` function, and the values that each of its template parameters may take.

    ``kernel[dtype, 4](grid, block, **arguments)`` compiles that instantiation on first use and launches it on
    the current stream. Arguments go by their names in the source, and numbers take the types declared there.
    A pointer is a C-ordered device array or None. ``shared=`` gives the bytes of dynamic shared memory.
    """

    declared: ClassVar[list["Kernel"]] = []

    def __init__(self, file: str, name: str, *choices: Iterable[Any]) -> None:
        self.file = file
        self.name = name
        self.expressions = [self._expression(values) for values in itertools.product(*choices)]
        self._launchers: dict[Any, Callable[..., None]] = {}
        Kernel.declared.append(self)

    def _expression(self, values: tuple[Any, ...]) -> str:
        def spelled(value: Any) -> str:
            if isinstance(value, bool):
                return str(value).lower()
            return _C_TYPES[value.name] if isinstance(value, np.dtype) else str(value)

        return f"{self.name}<{', '.join(map(spelled, values))}>" if values else self.name

    def __getitem__(self, values: Any) -> Callable[..., None]:
        if values not in self._launchers:
            expression = self._expression(values if isinstance(values, tuple) else (values,))
            if expression not in self.expressions:
                raise KeyError(f"{expression} is not among the declared instantiations.")
            self._launchers[values] = partial(
                _launch, self.file, expression, _parameters(self.file, self.name)
            )
        return self._launchers[values]

    def __call__(self, grid: Any, block: Any, /, **arguments: Any) -> None:
        """Launch a kernel that is no template."""
        self[()](grid, block, **arguments)


def _parameters(file: str, name: str) -> dict[str, Callable[[Any], Any]]:
    """Return a kernel's parameters in order, each with the conversion to its type. CuPy checks neither."""
    listed = re.findall(rf"__global__ void[^{{;]*\b{name}\(([^)]*)\)", source_of(file))[0]
    return {
        parameter.split()[-1]: _pointer if "*" in parameter else _SCALARS[parameter.split()[0]]
        for parameter in listed.split(",")
    }


def _pointer(array: DeviceArray | None) -> Any:
    return _NULL if array is None else array


@cache
def _compiled(library: Any, device: int, file: str, expression: str) -> Any:
    module = library.RawModule(code=source_of(file), options=OPTIONS, name_expressions=[expression])
    try:
        return module.get_function(expression)
    except library.cuda.compiler.CompileException as error:
        raise RuntimeError(
            f"NVRTC could not compile {expression} in {file}. Reinstall gpuclust with the extra that matches "
            f'the driver (cuda12 or cuda13), or pass backend="cpu". The compiler said:\n{error}'
        ) from error


def _launch(
    file: str, expression: str, parameters: Any, grid: Any, block: Any, /, shared: int = 0, **arguments: Any
) -> None:
    if arguments.keys() != parameters.keys():
        raise TypeError(
            f"{expression} lacks, or does not take, {sorted(arguments.keys() ^ parameters.keys())}."
        )
    grid, block = (size if isinstance(size, tuple) else (size,) for size in (grid, block))
    if 0 in grid:  # CuPy would launch one block
        return
    library = cupy()
    function = _compiled(library, library.cuda.runtime.getDevice(), file, expression)
    if shared >= SHARED_BYTES:  # with the kernel's static memory, that is more than a block gets unasked
        function.max_dynamic_shared_size_bytes = shared
    values = tuple([convert(arguments[name]) for name, convert in parameters.items()])
    function(grid, block, values, shared_mem=shared)
