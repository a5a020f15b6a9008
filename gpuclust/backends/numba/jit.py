"""How loops are compiled: serial, without the GIL, allocation-free, and cached on disk."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

from gpuclust.backends.threads import unbroken

# Numba's cache misses edits to callees in other files, so the shared callees' text is part of each name.
_CALLEES = zlib.crc32(
    b"".join(
        (Path(__file__).parent / name).read_bytes()
        for name in ("vectors.py", "simd.py", "power.py", "tiles.py")
    )
)
# Without the runtime, passing an array to a helper costs no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls. It cannot allocate: the caller passes its `scratch`."""
    function.__qualname__ += f"_{_CALLEES:08x}"
    try:
        loop = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # no cache folder is writable
        loop = numba.njit(function, **_OPTIONS)
    loop.compile = partial(unbroken, loop.compile)
    return loop


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers, where constant arguments and unused results cost nothing."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a helper that kernels call, and that is too large to gain from inlining."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def scratch(size: int, dtype: np.dtype) -> np.ndarray:
    """Return a flat, uninitialised array that starts on a cache line, so that no vector straddles two."""
    padded = np.empty(size + 64, dtype)
    skip = -padded.ctypes.data % 64 // padded.itemsize
    return padded[skip : skip + size]
