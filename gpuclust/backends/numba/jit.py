"""How loops are compiled: serial, without the GIL, allocation-free, and cached on disk.

This is the only module that uses anything which Numba does not document: the processor's features
as Numba sees them, and three of the options below.
"""

import ctypes
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from gpuclust.host.threads import run_uninterrupted

CPU_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
# Numba's cache misses edits to callees in other files, so the text of all loops is part of each name.
_CALLEES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
# Without the runtime, passing an array to a helper costs no reference counting. Wrappers cost compile time.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_CALLEE_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, on first use. It cannot allocate: the caller passes its `scratch`."""
    function.__qualname__ += f"_{_CALLEES:08x}"
    by_dtypes: dict[tuple[Any, ...], Any] = {}

    def call(*arguments: Any) -> Any:
        dtypes = tuple([len(a) if type(a) is tuple else getattr(a, "dtype", a is None) for a in arguments])
        if dtypes not in by_dtypes:
            by_dtypes[dtypes] = run_uninterrupted(_compiled, function, tuple(map(numba.typeof, arguments)))
        return by_dtypes[dtypes](*arguments)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def _compiled(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    for attempt in ("use the cache", "replace a damaged cache", "do without, as on a read-only disk"):
        try:
            loop = numba.njit(function, cache="cache" in attempt, **_OPTIONS)
            if "damaged" in attempt:
                loop.recompile()  # with nothing compiled yet, this only empties the cache's index
            loop.compile(signature)
            return loop
        except Exception as error:  # unpickling a damaged file can raise anything
            failure = error
    raise failure


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers, where constant arguments and unused results cost nothing."""
    return numba.njit(function, forceinline=True, **_CALLEE_OPTIONS)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a helper that kernels call, and that is too large to gain from inlining."""
    return numba.njit(function, **_CALLEE_OPTIONS)


def called(loop: Any) -> Any:
    """Return a `kernel` as a `helper`, for another kernel to call."""
    return helper(loop.__wrapped__)


def scratch(size: int, dtype: np.dtype) -> np.ndarray:
    """Return a flat, uninitialised array that starts on a cache line, so that no vector straddles two."""
    padded = np.empty(size + 64, dtype)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(padded.data)) % 64 // padded.itemsize
    return padded[skip : skip + size]
