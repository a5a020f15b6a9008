"""Rows in the order of a k-d tree, cut into blocks with small bounding boxes."""

from typing import Any

import numpy as np

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba.jit import helper, inlined, kernel
from gpuclust.backends.numba.simd import item
from gpuclust.host.threads import for_each, split_rows

BLOCK_ROWS = 256
"""Rows that share a bounding box."""


@inlined
def _partition(keys: np.ndarray, names: np.ndarray, low: int, high: int, pivot: float, equal: bool) -> Any:
    """Move the keys below `pivot`, or also those `equal` to it, to the front, and return their end."""
    end = np.uintp(low)
    for place in range(np.uintp(low), np.uintp(high)):
        key, name = keys[place], names[place]
        keys[place], names[place] = keys[end], names[end]
        keys[end], names[end] = key, name
        end += np.uintp(key <= pivot if equal else key < pivot)  # a branch would be mispredicted
    return np.intp(end)


@helper
def _widest(rows: np.ndarray, names: np.ndarray, start: int, stop: int) -> int:
    """Return the feature of greatest variance in 64 of some rows."""
    widest, most, step = 0, -1.0, (stop - start) // 64
    for f in range(rows.shape[1]):
        summed = squares = 0.0
        for place in range(start, start + 64 * step, step):
            offset = np.float64(rows[names[place], f]) - rows[names[start], f]
            summed, squares = summed + offset, squares + offset * offset
        if squares - summed * summed / 64 > most:
            widest, most = f, squares - summed * summed / 64
    return widest


@kernel
def _halve(rows: np.ndarray, spans: np.ndarray, names: np.ndarray, keys: np.ndarray) -> None:
    """For each (start, middle, stop), put the lowest rows along the widest feature before `middle`."""
    for span in range(len(spans)):
        low, middle, high = spans[span, 0], spans[span, 1], spans[span, 2]
        widest, chance = _widest(rows, names, low, high), 1
        for place in range(low, high):
            keys[place] = item(rows, item(names, place) * rows.shape[1] + widest)
        while low < middle < high:  # quickselect
            chance = chance * 48271 % 2147483647
            pivot = keys[low + chance % (high - low)]
            end = _partition(keys, names, low, high, pivot, False)
            if end == low:
                low = _partition(keys, names, low, high, pivot, True)
            else:
                low, high = (end, high) if end <= middle else (low, end)


def in_blocks(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows in k-d order, their former positions, and each block's least and greatest values."""
    n_rows, n_features = rows.shape
    names, keys, cuts = np.arange(n_rows, dtype=np.int32), np.empty(n_rows, rows.dtype), np.array([0, n_rows])
    while (sizes := np.diff(cuts)).max() > BLOCK_ROWS:
        middles = cuts[:-1] + (sizes // BLOCK_ROWS + 1) // 2 * BLOCK_ROWS
        spans = np.column_stack([cuts[:-1], middles, cuts[1:]])[sizes > BLOCK_ROWS]
        parts = np.array_split(spans, min(len(spans), 1 + n_rows // (1 << 15)))
        for_each(lambda part: _halve(rows, part, names, keys), parts)
        cuts = np.union1d(cuts, spans[:, 1])
    ordered = np.empty_like(rows)
    boxes = np.empty((-(-n_rows // BLOCK_ROWS), 2, n_features), rows.dtype)

    def gather(blocks: slice) -> None:
        part = slice(blocks.start * BLOCK_ROWS, blocks.stop * BLOCK_ROWS)
        taken = rows.take(names[part], axis=0, out=ordered[part], mode="clip")
        starts = np.arange(0, len(taken), BLOCK_ROWS)
        boxes[blocks, 0], boxes[blocks, 1] = (
            np.minimum.reduceat(taken, starts),
            np.maximum.reduceat(taken, starts),
        )

    for_each(gather, split_rows(len(boxes), 1024 // n_features))
    return read_only(ordered), names, boxes
