"""Pairwise distances on a compiled loop."""

import numpy as np

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, row_work
from gpuclust.backends.numba.jit import kernel
from gpuclust.backends.numba.simd import lane_count, lanes, per_line, prefetch, sqrt, store_first, widen
from gpuclust.backends.numba.tiles import distances_to_six, tiled
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import distances as steps
from gpuclust.host.memory import host_result
from gpuclust.host.threads import for_each, split_rows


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
    for first in range(0, len(rows), 6):
        for ahead in range((first + 12) * rows.shape[1], (first + 18) * rows.shape[1], per_line(rows)):
            prefetch(rows, ahead)
        for column in range(start, stop, lanes(rows)):
            six = distances_to_six(tiles, (column - start) * rows.shape[1], rows, first, manhattan)
            for j in range(6):
                distance = sqrt(six[j]) if root else six[j]
                at = min(first + j, len(rows) - 1) * out.shape[1] + column
                if unit == 1:
                    store_first(out, at, distance, stop - column)
                else:  # the unit alone can be beyond float32
                    store_first(out, at, widen(distance) * unit, stop - column)


@steps.all_distances.on("numba")
def all_distances(data: DenseSource, other: DenseSource, kind: Distance, unit: float) -> np.ndarray:
    out, d = host_result(data.n_rows, steps.distances_output(data, other.n_rows)), data.n_features
    width, manhattan, root = lane_count(out.dtype), kind == Distance.MANHATTAN, kind == Distance.EUCLIDEAN
    piece = width * max(1, min(other.n_rows + width, (1 << 19) // out.itemsize // d) // width)
    # Each range makes its own tiles, which it should then use many times.
    wanted = max(4 * LEAST_RANGE_WORK // int(row_work(data, piece)), min(data.n_rows // 8, 1536))
    height = max(256, min(wanted, (1 << 21) // d))
    other.cache_working_copy()

    def work(cell: tuple[slice, int]) -> None:
        span, start, stop = *cell, min(cell[1] + piece, other.n_rows)
        tiles = tiled(other.rows(slice(start, stop)))
        write_distances(data.rows(span), tiles, start, stop, manhattan, root, unit, out[span])

    spans = split_rows(data.n_rows, height)
    for_each(work, [(span, start) for start in range(0, other.n_rows, piece) for span in spans])
    return out
