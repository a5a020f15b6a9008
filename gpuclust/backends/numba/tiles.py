"""Distances by direct differences, a vector of rows at a time.

A tile holds as many rows as a vector has lanes, feature by feature: value (lane, f) lies at flat offset
``f * lanes + lane``. Either side of a comparison can be the tile. Features are summed in order, so a pair
of rows has the same distance, bit for bit, in every loop built on this.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.simd import (
    NARROW,
    consecutive,
    deinterleave,
    fma,
    item,
    lane_count,
    lanes,
    load,
    maximum,
    per_line,
    prefetch,
    read,
    splat,
    transpose,
)
from gpuclust.backends.numba.vectors import Vector, filled, math_function, shuffle
from gpuclust.host.threads import for_each, split_rows

# Entry (last, lane) is min(lane, last): a short tile repeats its last row and reads nothing out of bounds.
ROW_OF_LANE = np.minimum(np.arange(32), np.arange(32)[:, None]).astype(np.int32).ravel()


@inlined
def read_ahead(rows: np.ndarray, offset: int) -> None:
    """Prefetch a vector some way past a flat offset. The processor alone does not look far enough."""
    for line in range(0, lanes(rows), per_line(rows)):
        prefetch(rows, offset + 32 * lanes(rows) + line)


@helper
def fill_tile(rows: np.ndarray, first: int, tile: np.ndarray, at: int) -> None:
    """Write the tile of the rows from `first` on at offset `at`. Past the end, the last row is repeated."""
    d, width = rows.shape[1], lanes(rows)
    last = 32 * (min(width, len(rows) - first) - 1)
    if d <= NARROW and first + width <= len(rows):
        deinterleave(rows, first * d, d, tile, at)
    elif d >= 8:
        for step in range(0, d, 8):
            f = min(step, d - 8)
            # The processor's own prefetcher cannot follow a stream a lane.
            for line in range(0, 8 * width, per_line(rows)):
                prefetch(rows, (first + width) * d + step * width + line)
            transpose(rows, first * d + f, d, ROW_OF_LANE, last, 8, tile, at + f * width)
    elif d >= 2:
        for step in range(0, d, 2):
            f = min(step, d - 2)
            transpose(rows, first * d + f, d, ROW_OF_LANE, last, 2, tile, at + f * width)
    else:
        for lane in range(width):
            tile[at + lane] = item(rows, first + item(ROW_OF_LANE, last + lane))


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


@intrinsic
def _sum_features(typing: Any, tile: Any, at: Any, points: Any, d: Any, numbers: Any, manhattan: Any) -> Any:
    """Return a vector for each of the `numbers`. Numba cannot write this loop for tuples of any length."""
    vector = Vector(tile.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, index = context.get_value_type(vector), values[3].type
        sums = [cgutils.alloca_once_value(builder, filled(kind, 0.0)) for _ in numbers]
        starts = [
            builder.mul(context.cast(builder, number, its_type, types.intp), values[3])
            for number, its_type in zip(cgutils.unpack_tuple(builder, values[4]), numbers, strict=True)
        ]
        with builder.if_else(values[5]) as branches:
            for branch, absolute in zip(branches, (True, False), strict=True):
                with branch, cgutils.for_range(builder, values[3]) as loop:
                    offset = builder.add(values[1], builder.mul(loop.index, index(vector.count)))
                    x = read(context, builder, tile, values[0], offset, vector.count)
                    for start, summed in zip(starts, sums, strict=True):
                        # Each difference is used at once. Taking all first needs more than 16 registers.
                        y = read(context, builder, points, values[2], builder.add(start, loop.index), 1)
                        gap = builder.fsub(x, shuffle(builder, y, y, [0] * vector.count))
                        builder.store(add_gap(builder, builder.load(summed), gap, absolute), summed)
        return context.make_tuple(builder, signature.return_type, [builder.load(summed) for summed in sums])

    def add_gap(builder: Any, summed: Any, gap: Any, absolute: bool) -> Any:
        if absolute:
            return builder.fadd(summed, math_function("fabs")(builder, gap))
        return math_function("fmuladd")(builder, gap, gap, summed)

    result = types.UniTuple(vector, len(numbers))
    return result(tile, types.intp, points, types.intp, numbers, types.boolean), generate


@inlined
def distances_to(tile: np.ndarray, at: int, points: np.ndarray, numbers: Any, manhattan: bool) -> Any:
    """Return the tile's squared, or Manhattan, distances to each of the points in a tuple of `numbers`."""
    return _sum_features(tile, at, points, points.shape[1], numbers, manhattan)


@inlined
def distance_to_box(tile: np.ndarray, at: int, box: np.ndarray, manhattan: bool) -> Any:
    """Return the same for the nearest point of a (2, d) box.

    The sum runs as in a distance, and rounding is monotonic, so it never exceeds a distance to a row inside.
    """
    d, gap = box.shape[1], splat(tile, 0)
    for f in range(d):
        x = load(tile, at + f * lanes(tile))
        beyond = maximum(maximum(item(box, f) - x, x - item(box, d + f)), 0)
        gap = gap + beyond if manhattan else fma(beyond, beyond, gap)
    return gap


@inlined
def distances_to_four(tile: np.ndarray, at: int, points: np.ndarray, first: int, manhattan: bool) -> Any:
    """Return `distances_to` four consecutive points. Past the end, the last point is repeated."""
    return distances_to(tile, at, points, consecutive(first, len(points), 4), manhattan)


@inlined
def distances_to_six(tile: np.ndarray, at: int, points: np.ndarray, first: int, manhattan: bool) -> Any:
    """Return the same for six, which fill AVX2's registers. On wide rows that is a quarter faster a point."""
    return distances_to(tile, at, points, consecutive(first, len(points), 6), manhattan)
