"""Counts the arithmetic that each block of an emulated launch really does."""

import ctypes
import math

import numpy as np

from tests.emulator import stand_in

_MOST_BLOCKS = 1 << 16
_COUNTER = f"""
extern "C" {{ long long counts[{_MOST_BLOCKS}]; }}
__attribute__((no_sanitize_thread)) inline void tally() {{
    ++counts[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)];
}}
"""


def count_calls(monkeypatch, kernels, call="fma("):
    """Return a list that gets the name of each launch of these kernels, and each block's number of calls."""
    launches = []

    class Counting(stand_in.RawKernel):
        def __init__(self, code, name):
            self.counted = name.startswith(kernels)
            if self.counted:
                assert call in code
                tallied = f"#define TALLIED(...) (tally(), {call}__VA_ARGS__))\n"
                code = _COUNTER + tallied + code.replace(call, "TALLIED(")
            super().__init__(code, name)

        def __call__(self, grid, *rest, **options):
            super().__call__(grid, *rest, **options)
            if self.counted:
                counts = np.ctypeslib.as_array(
                    (ctypes.c_int64 * _MOST_BLOCKS).in_dll(self._library, "counts")
                )
                launches.append((self.name.split("<")[0], counts[: math.prod(grid)].copy()))
                counts[:] = 0

    monkeypatch.setattr(stand_in, "RawKernel", Counting)
    return launches
