"""The compiled loop of pairwise distances."""

import numpy as np

from gpuclust.backends.numba.jit import kernel
from gpuclust.backends.numba.simd import lanes, sqrt, store_first, widen
from gpuclust.backends.numba.tiles import distances_to_four


@kernel
def write_distances(
    rows: np.ndarray,
    tiles: np.ndarray,
    start: int,
    stop: int,
    manhattan: bool,
    root: bool,
    unit: float,
    out: np.ndarray,
) -> None:
    """Write columns `start` to `stop` of `out`, which are the rows in `tiles`."""
    for first in range(0, len(rows), 4):
        for column in range(start, stop, lanes(rows)):
            four = distances_to_four(tiles, (column - start) * rows.shape[1], rows, first, manhattan)
            for j in range(4):
                distance = sqrt(four[j]) if root else four[j]
                at = min(first + j, len(rows) - 1) * out.shape[1] + column
                if unit == 1:
                    store_first(out, at, distance, stop - column)
                else:  # the unit alone can be beyond float32
                    store_first(out, at, widen(distance) * unit, stop - column)
