"""Labels narrow rows among many centres by the filtering of Kanungo et al. (2002), on one level of boxes.

A centre is dropped for a block if another one is nearer everywhere in its box, by more than the rounding of
a distance. So the labels are those of a full search, bit for bit.
"""

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba.boxes import BLOCK_ROWS, in_blocks
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK
from gpuclust.backends.numba.jit import inlined, kernel, scratch
from gpuclust.backends.numba.nearest import nearest_in_tile
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    least,
    load,
    lowest_bit,
    minimum,
    splat,
    store,
    where,
)
from gpuclust.backends.numba.tiles import distances_to, fill_tile, tiled
from gpuclust.backends.steps.neighbors import MAX_GRAPH_ROWS
from gpuclust.host.screen import distance_rounding
from gpuclust.host.threads import for_each, split_rows

_MOST_FEATURES = 8
_ORDERING_COST = 250
"""Rough cycles a row."""


@inlined
def _nearest_to(tiles: np.ndarray, k: int, points: np.ndarray, point: int) -> int:
    best, label = splat(tiles, np.inf), splat(tiles, 0)
    for first in range(0, k, lanes(tiles)):
        squares = distances_to(tiles, first * points.shape[1], points, (point,), False)[0]
        label, best = where(squares < best, lane_numbers(tiles) + first, label), minimum(squares, best)
    return int(least(where(best == least(best), label, k - 1)))


@kernel
def _label_blocks(
    rows: np.ndarray,
    names: np.ndarray,
    boxes: np.ndarray,
    middles: np.ndarray,
    centers: np.ndarray,
    tiles: np.ndarray,
    errors: tuple[float, float],
    spare: tuple[np.ndarray, ...],
    labels: np.ndarray,
) -> None:
    """Write the labels of some blocks at the places that `names` gives. `tiles` holds the centres."""
    (k, d), width, (tile, left, numbers, found) = centers.shape, lanes(rows), spare
    for block in range(len(boxes)):
        box, own, reach, count = boxes[block], _nearest_to(tiles, k, middles, block), 0.0, 0
        for f in range(d):
            reach += max(centers[own, f] - box[0, f], box[1, f] - centers[own, f]) ** 2
        for first in range(0, k, width):
            # A rival does best against `own` at the corner that lies farthest on its side.
            to_rival, to_own = splat(rows, 0), splat(rows, 4 * errors[0] * reach + errors[1])
            for f in range(d):
                rival, ours = load(tiles, first * d + f * width), item(centers, own * d + f)
                corner = where(rival > ours, splat(rows, item(box, d + f)), item(box, f))
                to_rival = fma(corner - rival, corner - rival, to_rival)
                to_own = fma(corner - ours, corner - ours, to_own)
            rivals = ~bits(to_rival * (1 - 2 * errors[0]) > to_own) & ((1 << min(width, k - first)) - 1)
            while rivals:
                numbers[count] = first + lowest_bit(rivals)
                count, rivals = count + 1, rivals & (rivals - 1)
        for place in range(count):
            for f in range(d):
                left[place, f] = item(centers, item(numbers, place) * d + f)
        for first in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, len(rows)), width):
            fill_tile(rows, first, tile, 0)
            store(found, 0, nearest_in_tile(tile, left[:count])[1])
            for lane in range(min(width, len(rows) - first)):
                labels[np.uint32(item(names, first + lane))] = item(numbers, item(found, lane))


class Filter:
    """Kept for each source: a copy of its rows in blocks, once that has come to pay."""

    def __init__(self, _: DenseSource) -> None:
        self.ready, self.forgone = False, 0.0

    @staticmethod
    def saving(data: DenseSource, k: int) -> float:
        """Return the rough cycles a row that a pass would save, or 0 if that is under half or has no room."""
        (n, d), dtype = data.values.shape, data.space.dtype
        if d > _MOST_FEATURES or n > MAX_GRAPH_ROWS or 2 * d * dtype.itemsize > 24 + data.spare_bytes / n:
            return 0.0
        # A block's box, widened by a cluster, holds about this share of the centres.
        share = (2 * (BLOCK_ROWS / n) ** (1 / d) + 0.6 * k ** (-1 / d)) ** d
        full = k * (1.3 * d + 2) / lane_count(dtype)
        cost = full * (share + 1 / 64) + 6
        return full - cost if cost < full / 2 and n * full > LEAST_RANGE_WORK else 0.0

    def is_ready(self, data: DenseSource, saving: float) -> bool:
        """Count a pass. Order the rows once twice the passes so far would repay it."""
        self.forgone += saving
        if not self.ready and 2 * self.forgone > _ORDERING_COST:
            self.rows, self.names, self.boxes = in_blocks(data.rows(slice(0, data.n_rows)))
            self.middles, self.ready = self.boxes.mean(axis=1), True
        return self.ready

    def labels(self, centers: np.ndarray) -> np.ndarray:
        """Return the labels of all rows."""
        (k, d), dtype, width = centers.shape, centers.dtype, lane_count(centers.dtype)
        labels, centers = np.empty(len(self.rows), np.int32), read_only(centers)
        fixed = centers, tiled(centers), (distance_rounding(d, dtype), d * float(np.finfo(dtype).tiny))

        def work(blocks: slice) -> None:
            part = slice(blocks.start * BLOCK_ROWS, blocks.stop * BLOCK_ROWS)
            spare = (
                scratch(width * d, dtype),
                np.empty((k, d), dtype),
                np.empty(k, np.int32),
                np.empty(width, np.int32),
            )
            _label_blocks(
                self.rows[part],
                self.names[part],
                self.boxes[blocks],
                self.middles[blocks],
                *fixed,
                spare,
                labels,
            )

        for_each(work, split_rows(len(self.boxes), max(64, min(len(self.boxes) // 16, (1 << 20) // k))))
        return labels
