"""Skips the rows that cannot change label, by Hamerly's two bounds folded into one number a row.

A row's margin is how much farther the second nearest centre is than the nearest. A step takes at most two
centres' moves off it, so a row is not even read while its margin lasts. Margins are narrowed by more than the
rounding of a distance, so the labels are those of a full search, bit for bit.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from gpuclust.backends.numba.gapped_tiles import mask_tile, to_four
from gpuclust.backends.numba.jit import inlined, kernel, scratch
from gpuclust.backends.numba.labelling import tile_cost
from gpuclust.backends.numba.nearest import keep_two, own_square
from gpuclust.backends.numba.probing import ProbedBounds
from gpuclust.backends.numba.simd import (
    NARROW,
    bit_count,
    bits,
    item,
    lane_count,
    lanes,
    load_first,
    look_up,
    lowest_bit,
    per_line,
    prefetch,
    splat,
    sqrt,
    store,
    store_first,
)
from gpuclust.backends.numba.tiles import distances_to_four, fill_tile, gather_tile
from gpuclust.host.screen import distance_rounding

_CHUNK = 2048
"""Rows whose margins are tested before any is searched."""
_QUEUE_COST = 12
"""Rough cycles to search a row apart from its neighbours."""


@kernel
def aim_at(centers: np.ndarray, errors: tuple[float, float], last: np.ndarray, drift: np.ndarray) -> None:
    """Write how much of a margin, by label, the moves from the `last` centres use up. Then copy `centers`."""
    longest = second = 0.0
    for center in range(len(centers)):  # for gapped rows too, as no part of a move is longer than the whole
        drift[center] = np.sqrt(own_square(centers, center, last, center)) * (1 + errors[0]) + errors[1]
        longest, second = max(longest, drift[center]), max(second, min(longest, drift[center]))
        for f in range(centers.shape[1]):
            last[center, f] = centers[center, f]
    for center in range(len(centers)):
        drift[center] += second if drift[center] == longest else longest


@inlined
def _nearest_two(tile: np.ndarray, points: np.ndarray, masks: Any) -> Any:
    """Return each row's two least squared distances, and its label."""
    state = splat(tile, np.inf), splat(tile, np.inf), splat(tile, 0)
    if masks is not None:
        mask_tile(tile, masks, 0, points.shape[1])
    for first in range(0, len(points), 4):
        if masks is None:
            four = distances_to_four(tile, 0, points, first, False)
        else:
            four = to_four(tile, masks, 0, points, first)
        for j in range(4):
            if first + j == len(points):
                break
            state = keep_two(state, four[j], first + j)
    return state


@kernel
def relabel(
    rows: np.ndarray,
    points: np.ndarray,
    drift: np.ndarray,
    labels: np.ndarray,
    margins: np.ndarray,
    spare: Any,
    masks: Any,
) -> int:
    """Update `labels` and `margins`, which begin as zeros. Return how many rows were searched.

    `points` are the centres and `masks` is None. For gapped rows they are negated, and it is room for a tile.
    """
    (slack, lost), crowded, tile, queue, results = spare
    d, width, searched = rows.shape[1], lanes(rows), 0
    for start in range(0, len(rows), _CHUNK):
        # Single rows are queued from the front. Tiles in which many are open are queued whole, from the back.
        single = whole = 0
        for first in range(start, min(start + _CHUNK, len(rows)), width):
            count = min(width, len(rows) - first)
            used = look_up(drift, labels, first, count)
            left = (load_first(margins, first, count, rows) - used) * (1 - slack)
            store_first(margins, first, left, count)
            open_lanes = ~bits(left > 0) & ((1 << count) - 1)
            if bit_count(open_lanes) >= crowded:
                whole, open_lanes = whole + 1, 0
                queue[len(queue) - whole] = first
            while open_lanes:
                queue[single] = first + lowest_bit(open_lanes)
                single, open_lanes = single + 1, open_lanes & (open_lanes - 1)
        searched += single + whole * width
        for at in range(single, single + width):
            queue[at] = start
        for at in range(-whole * width, single, width):
            first = item(queue, len(queue) - 1 - whole - at // width) if at < 0 else 0
            if at < 0:
                fill_tile(rows, first, tile, 0)
            else:
                for ahead in range(at + width, min(at + 2 * width, single)):
                    for f in range(0, d + per_line(rows) - 1, per_line(rows)):
                        prefetch(rows, item(queue, ahead) * d + min(f, d - 1))
                gather_tile(rows, queue, at, tile, 0)
            best, second, label = _nearest_two(tile, points, masks)
            margin = sqrt(second) * (1 - slack) - sqrt(best) * (1 + slack) - lost
            if at < 0:
                store_first(labels, first, label, len(rows) - first)
                store_first(margins, first, margin, len(rows) - first)
            else:
                store(results, 0, label)
                store(results, width, margin)
                for lane in range(min(width, single - at)):
                    row = np.uint32(item(queue, at + lane))
                    labels[row], margins[row] = item(results, lane), item(results, width + lane)
    return searched


@lru_cache
def margin_errors(d: int, dtype: np.dtype) -> tuple[float, float]:
    """Return bounds, with room to spare, on a distance's relative error and on what it loses by underflow."""
    return 2 * distance_rounding(d, dtype), 4 * math.sqrt(d * float(np.finfo(dtype).tiny))


def margin_buffers(k: int, d: int, dtype: np.dtype) -> tuple[Any, ...]:
    """Return the argument `spare` of `relabel`."""
    width, cost = lane_count(dtype), tile_cost(k, d, dtype)
    room = scratch(width * d, dtype), np.empty(_CHUNK + 2 * width, np.int32), np.empty(2 * width, dtype)
    return margin_errors(d, dtype), width * cost / (cost + _QUEUE_COST), *room


def margins_suffice(k: int, d: int, dtype: np.dtype) -> bool:
    """Return whether searching all centres is so cheap that bounds for groups of them would not pay."""
    return k <= 32 or tile_cost(k, d, dtype) <= 12 * _QUEUE_COST


def margins_pay(k: int, d: int, dtype: np.dtype) -> bool:
    """Return whether margins cost so little beside a search that they are worth keeping without a probe."""
    return d >= NARROW and tile_cost(k, d, dtype) >= 5 / 3 * _QUEUE_COST


def blank_margins(n_rows: int, centers: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a start's labels and margins, and the last two arguments of `aim_at`."""
    margins, drift = np.zeros(n_rows, centers.dtype), np.zeros(len(centers), centers.dtype)
    return np.zeros(n_rows, np.int32), margins, centers.copy(), drift


class Margins(ProbedBounds):
    """The margins of each range of complete rows."""

    def __init__(self, centers: np.ndarray) -> None:
        (k, d), dtype = centers.shape, centers.dtype
        super().__init__(dtype, [0.0], tile_cost(k, d, dtype) + _QUEUE_COST)
        self.last, self.drift = blank_margins(0, centers)[2:]

    def renumber(self, order: np.ndarray) -> None:
        self.last = self.last[order]

    def move_to(self, centers: np.ndarray) -> None:
        aim_at(centers.copy(), margin_errors(centers.shape[1], centers.dtype), self.last, self.drift)

    def _search(self, rows: np.ndarray, labels: np.ndarray, values: np.ndarray) -> float:
        spare = margin_buffers(len(self.last), rows.shape[1], rows.dtype)
        return self.row_search * relabel(rows, self.last, self.drift, labels, values, spare, None)
