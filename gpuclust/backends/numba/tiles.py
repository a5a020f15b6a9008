"""Distances by direct differences, a vector of rows at a time.

A tile holds as many rows as a vector has lanes, feature by feature: value (lane, f) lies at flat offset
``f * lanes + lane``. Either side of a comparison can be the tile. Features are summed in order, so a pair
of rows has the same distance, bit for bit, in every loop built on this.
"""

from typing import Any

import numpy as np

from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.simd import fma, item, lane_count, lanes, load, prefetch, splat, store, transpose
from gpuclust.host.threads import for_each, split_rows

# Entry (last, lane) is min(lane, last): a short tile repeats its last row and reads nothing out of bounds.
_ROW_OF_LANE = np.minimum(np.arange(32), np.arange(32)[:, None]).astype(np.int32).ravel()


@helper
def fill_tile(rows: np.ndarray, first: int, tile: np.ndarray, at: int) -> None:
    """Write the tile of the rows from `first` on at offset `at`. Past the end, the last row is repeated."""
    d, width = rows.shape[1], lanes(rows)
    last = 32 * (min(width, len(rows) - first) - 1)
    if d >= 8:
        for step in range(0, d, 8):
            f = min(step, d - 8)
            # The processor's own prefetcher cannot follow a stream a lane.
            for line in range(0, 8 * width, 64 // rows.itemsize):
                prefetch(rows, (first + width) * d + step * width + line)
            transpose(rows, first * d + f, d, _ROW_OF_LANE, last, 8, tile, at + f * width)
    elif d >= 2:
        for step in range(0, d, 2):
            f = min(step, d - 2)
            transpose(rows, first * d + f, d, _ROW_OF_LANE, last, 2, tile, at + f * width)
    elif first + width <= len(rows):
        store(tile, at, load(rows, first))
    else:
        for lane in range(width):
            tile[at + lane] = item(rows, first + item(_ROW_OF_LANE, last + lane))


@helper
def gather_tile(rows: np.ndarray, numbers: np.ndarray, first: int, tile: np.ndarray, at: int) -> None:
    """Write the tile of the rows that `numbers` lists from `first` on at offset `at`."""
    d, width = rows.shape[1], lanes(rows)
    if d >= 8:
        for step in range(0, d, 8):
            f = min(step, d - 8)
            transpose(rows, f, d, numbers, first, 8, tile, at + f * width)
    else:
        for lane in range(width):
            for f in range(d):
                tile[at + f * width + lane] = item(rows, item(numbers, first + lane) * d + f)


@kernel
def fill_tiles(rows: np.ndarray, tiles: np.ndarray) -> None:
    """Write all rows as consecutive tiles. The tile of row r, a multiple of the lanes, is at ``r * d``."""
    for first in range(0, len(rows), lanes(rows)):
        fill_tile(rows, first, tiles, first * rows.shape[1])


def tiled(rows: np.ndarray) -> np.ndarray:
    """Return a copy of read-only rows as consecutive tiles."""
    tiles = scratch((len(rows) + -len(rows) % lane_count(rows.dtype)) * rows.shape[1], rows.dtype)
    d = rows.shape[1]
    parts = split_rows(len(rows), 128 + (1 << 21) // d)
    for_each(lambda part: fill_tiles(rows[part], tiles[part.start * d :]), parts)
    return tiles


@inlined
def _add_feature(total: Any, gap: Any, manhattan: bool) -> Any:
    return total + abs(gap) if manhattan else fma(gap, gap, total)


@inlined
def _sum_features(
    tile: np.ndarray, at: int, points: np.ndarray, a: int, b: int, c: int, e: int, manhattan: bool
) -> Any:
    d = points.shape[1]
    to_a = to_b = to_c = to_e = splat(tile, 0)
    for f in range(d):
        # Each difference is used at once. Taking all four first needs more than AVX2's 16 registers.
        x = load(tile, at + f * lanes(tile))
        to_a = _add_feature(to_a, x - item(points, a * d + f), manhattan)
        to_b = _add_feature(to_b, x - item(points, b * d + f), manhattan)
        to_c = _add_feature(to_c, x - item(points, c * d + f), manhattan)
        to_e = _add_feature(to_e, x - item(points, e * d + f), manhattan)
    return to_a, to_b, to_c, to_e


@inlined
def distances_to(
    tile: np.ndarray, at: int, points: np.ndarray, a: int, b: int, c: int, e: int, manhattan: bool
) -> Any:
    """Return four vectors: the tile's squared, or Manhattan, distances to the points with these numbers."""
    if manhattan:  # LLVM would leave this test inside the loop
        return _sum_features(tile, at, points, a, b, c, e, True)
    return _sum_features(tile, at, points, a, b, c, e, False)


@inlined
def distances_to_four(tile: np.ndarray, at: int, points: np.ndarray, first: int, manhattan: bool) -> Any:
    """Return `distances_to` four consecutive points. Past the end, the last point is repeated."""
    last = len(points) - 1
    return distances_to(
        tile, at, points, first, min(first + 1, last), min(first + 2, last), min(first + 3, last), manhattan
    )
