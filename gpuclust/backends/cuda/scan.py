"""The steps that read the user's values, on a GPU."""

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES
from gpuclust.backends.cuda.source import DeviceSource, row_layout
from gpuclust.backends.records import Extent, Least
from gpuclust.backends.space import ROW_METRICS, TINY
from gpuclust.backends.steps import scan as steps

SCAN_COLUMNS = Kernel("rows.cu", "scan_columns")
FIND_FLAT_ROW = Kernel("rows.cu", "find_flat_row")
FIND_SMALLEST_ROW = Kernel("rows.cu", "find_smallest_row")
_THREADS = SIZES.ROW_THREADS


@steps.scan.on("cuda")
def scan(data: DeviceSource, metric: str) -> Extent:
    d, centred = data.n_features, metric == "correlation"
    found = runtime.zeros(2 * d + 3, np.uint64)
    for first, raw in data.raw_blocks():
        SCAN_COLUMNS(*row_layout(raw["n"], d), **raw, first=first, tiny=TINY, found=found)
        if metric in ROW_METRICS:
            FIND_FLAT_ROW(
                ceil_div(raw["n"], _THREADS), _THREADS, **raw, first=first, centred=centred, found=found
            )
    keys = runtime.download(found)
    cell, row = (int(~key) if key else None for key in keys[2 * d : -1])
    extent = Extent(_from_ordered(~keys[:d]), _from_ordered(keys[d : 2 * d]), has_tiny=bool(keys[-1]))
    if cell is not None:
        extent.bad_cell = (data.first_row + cell // d, cell % d)
    elif row is not None:
        extent.flat_row = data.first_row + row
    return extent


@steps.smallest_row.on("cuda")
def smallest_row(data: DeviceSource, origin: np.ndarray) -> Least:
    least, origin = runtime.zeros(1, np.uint64), runtime.upload(origin)
    for _, raw in data.raw_blocks():
        FIND_SMALLEST_ROW(ceil_div(raw["n"], _THREADS), _THREADS, **raw, origin=origin, least=least)
    return Least(float(_from_ordered(~runtime.download(least))[0]))


def _from_ordered(keys: np.ndarray) -> np.ndarray:
    """Undo `ordered` of rows.cu."""
    top = np.uint64(1 << 63)
    return np.where(keys >= top, keys ^ top, ~keys).view(np.float64)
