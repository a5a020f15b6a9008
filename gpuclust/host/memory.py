"""Host allocations that are refused up front when they cannot fit."""

import math
from typing import Any, NamedTuple

import numpy as np
import psutil

_ALWAYS_FITS = 1 << 26


class Output(NamedTuple):
    """A result with an entry a row, and what to say if it cannot fit."""

    columns: tuple[int, ...]
    dtype: Any
    what: str
    way_out: str = "Pass the rows in blocks."

    @property
    def row_bytes(self) -> int:
        """The size of one row's entry."""
        return math.prod(self.columns) * np.dtype(self.dtype).itemsize


def too_large(what: str, n_bytes: float, place: str, way_out: str) -> MemoryError:
    """Return the error for a result that `place` cannot hold."""
    return MemoryError(f"{what} would need {n_bytes / 1e9:,.2f} GB, more than {place} has free. {way_out}")


def require_host_memory(what: str, n_bytes: float, way_out: str) -> None:
    """Raise now what overcommitted memory would otherwise turn into a killed process later."""
    if n_bytes > _ALWAYS_FITS and n_bytes > psutil.virtual_memory().available:
        raise too_large(what, n_bytes, "this machine", way_out)


def host_result(n_rows: int, output: Output) -> np.ndarray:
    """Return an uninitialised array, or raise a `MemoryError` with its size and the way out."""
    require_host_memory(output.what, n_rows * output.row_bytes, output.way_out)
    try:
        return np.empty((n_rows, *output.columns), output.dtype)
    except MemoryError:
        raise too_large(output.what, n_rows * output.row_bytes, "this process", output.way_out) from None
