"""What the compiled loops over rows with missing cells share: distances, and sums by cluster.

A tile comes with masks: 1 for an observed cell, and 0 for a missing one, whose value is made 0.
A difference is then one multiply-add with the negated point, so it costs what it does in complete rows.
"""

from typing import Any

import numpy as np

from gpuclust.backends.numba.jit import inlined, kernel
from gpuclust.backends.numba.nearest import moved_lanes, prefetch_moved
from gpuclust.backends.numba.simd import (
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    load,
    load_first,
    lowest_bit,
    splat,
    store,
    total,
    where,
)
from gpuclust.backends.records import GappedSums


@inlined
def mask_tile(tile: np.ndarray, masks: np.ndarray, at: int, d: int) -> Any:
    """Split the tile at an offset into values and masks. Return d / o, which is infinite for an empty row."""
    observed = splat(tile, 0)
    for f in range(at, at + d * lanes(tile), lanes(tile)):
        x = load(tile, f)
        mask = where(abs(x) >= 0, splat(tile, 1), 0)
        store(tile, f, where(mask > 0, x, 0))
        store(masks, f, mask)
        observed += mask
    return d / observed


@inlined
def to_four(tile: np.ndarray, masks: np.ndarray, at: int, negated: np.ndarray, first: int) -> Any:
    """Return Σ (x − v)² over the observed cells, for four points. Past the end, the last is repeated."""
    d, last = negated.shape[1], len(negated) - 1
    a, b, c, e = first * d, min(first + 1, last) * d, min(first + 2, last) * d, min(first + 3, last) * d
    to_a = to_b = to_c = to_e = splat(tile, 0)
    for f in range(d):
        x, mask = load(tile, at + f * lanes(tile)), load(masks, at + f * lanes(tile))
        gap = fma(mask, item(negated, a + f), x)
        to_a = fma(gap, gap, to_a)
        gap = fma(mask, item(negated, b + f), x)
        to_b = fma(gap, gap, to_b)
        gap = fma(mask, item(negated, c + f), x)
        to_c = fma(gap, gap, to_c)
        gap = fma(mask, item(negated, e + f), x)
        to_e = fma(gap, gap, to_e)
    return to_a, to_b, to_c, to_e


@inlined
def observed_square(rows: np.ndarray, row: int, points: np.ndarray, point: int) -> tuple[float, float]:
    """Return one row's Σ (x − v)² over its observed cells, and how many those are."""
    d, sums, observed = rows.shape[1], splat(points, 0), splat(points, 0)
    for f in range(0, d, lanes(points)):
        gap = load_first(rows, row * d + f, d - f, points) - load_first(points, point * d + f, d - f, points)
        seen = (abs(gap) >= 0) & (lane_numbers(points) < d - f)
        sums, observed = sums + where(seen, gap * gap, 0), observed + where(seen, splat(points, 1), 0)
    return total(sums), total(observed)


@inlined
def _add_cells(x: Any, pull: float, sums: np.ndarray, at: int) -> None:
    counted, half = where(abs(x) >= 0, splat(sums, pull), 0), sums.shape[1] // 2
    store(sums, at, fma(where(abs(x) >= 0, x, 0), counted, load(sums, at)))
    store(sums, at + half, load(sums, at + half) + counted)


@inlined
def _move_row(rows: np.ndarray, row: int, weight: float, source: int, target: int, sums: np.ndarray) -> None:
    d, pitch, width, observed = rows.shape[1], sums.shape[1], lanes(sums), splat(rows, 0)
    for f in range(0, d, lanes(rows)):
        seen = (abs(load_first(rows, row * d + f, d - f, rows)) >= 0) & (lane_numbers(rows) < d - f)
        observed += where(seen, splat(rows, 1), 0)
    pull = weight * d / max(total(observed), 1.0)
    for f in range(0, d, width):
        whole = d - f >= width  # a constant count needs no mask
        x = (
            load_first(rows, row * d + f, width, sums)
            if whole
            else load_first(rows, row * d + f, d - f, sums)
        )
        if source >= 0:
            _add_cells(x, -pull, sums, source * pitch + f)
        _add_cells(x, pull, sums, target * pitch + f)
    if source >= 0:
        sums[source, pitch - 1] -= weight
    sums[target, pitch - 1] += weight


@kernel
def move_rows(
    rows: np.ndarray, weights: np.ndarray, labels: np.ndarray, new_labels: np.ndarray, sums: np.ndarray
) -> None:
    """Move the rows whose label changed between `blank_sums`. The old label −1 is no cluster."""
    for start in range(0, len(rows), 512):
        stop = min(start + 512, len(rows))
        prefetch_moved(rows, labels, new_labels, start, stop)
        for first in range(start, stop, lanes(labels)):
            moved = moved_lanes(labels, new_labels, first)
            while moved:
                row, moved = first + lowest_bit(moved), moved & (moved - 1)
                weight = item(weights, row) if len(weights) else 1.0
                _move_row(rows, row, weight, np.int64(labels[row]), np.int64(new_labels[row]), sums)
                labels[row] = new_labels[row]


def blank_sums(k: int, d: int) -> np.ndarray:
    """Return (k, 2 p + 1) zeros for `GappedSums.of_table`, with d padded to p, which is whole vectors."""
    return np.zeros((k, 2 * (d + -d % lane_count(np.dtype(float))) + 1))


def unpadded(table: np.ndarray, d: int) -> GappedSums:
    """Return the record of filled `blank_sums`."""
    sums = GappedSums.of_table(table)
    return GappedSums(sums.weight, sums.total[..., :d], sums.objective, sums.observed[..., :d])
