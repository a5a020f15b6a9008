"""Rows in the order of a k-d tree, cut into blocks with small bounding boxes."""

from itertools import pairwise
from typing import Any

import numpy as np

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba.jit import helper, inlined, kernel
from gpuclust.backends.numba.simd import item
from gpuclust.host.threads import for_each

BLOCK_ROWS = 256
"""Rows that share a bounding box."""
_TASK_VALUES = 1 << 20
"""A node with fewer is sorted by one thread, in its cache."""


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
    """Return the feature of greatest variance in 16 to 64 of some rows, which are more than 16."""
    widest, most, count = 0, -1.0, min(64, max((stop - start) // 4, 16))
    d, step = rows.shape[1], (stop - start) // count
    for f in range(d):
        summed, squares, origin = 0.0, 0.0, np.float64(item(rows, item(names, start) * d + f))
        for place in range(start, start + count * step, step):
            offset = item(rows, item(names, place) * d + f) - origin
            summed, squares = summed + offset, squares + offset * offset
        if squares - summed * summed / count > most:
            widest, most = f, squares - summed * summed / count
    return widest


def _cut_at(low: int, high: int, size: int) -> int:
    """Return where a node of the tree is cut, so that all its blocks but the last have `size` rows."""
    return low + ((high - low) // size + 1) // 2 * size


cut_at = inlined(_cut_at)


@inlined
def _key_at(keys: np.ndarray, low: int, high: int, chance: int) -> Any:
    """Return a key at a place that 16 random bits choose. Fixed places would be slow on some orders."""
    return item(keys, low + ((chance & 0xFFFF) * (high - low) >> 16))


@helper
def _halve(rows: np.ndarray, low: int, middle: int, high: int, names: np.ndarray, keys: np.ndarray) -> None:
    """Put the lowest rows along the widest feature before `middle`."""
    widest, chance = _widest(rows, names, low, high), low
    for place in range(low, high):
        keys[np.uintp(place)] = item(rows, item(names, place) * rows.shape[1] + widest)
    while low < middle < high:  # quickselect
        chance = (chance * 6364136223846793005 + 1442695040888963407) & (2**63 - 1)
        a, b, c = (
            _key_at(keys, low, high, chance >> 47),
            _key_at(keys, low, high, chance >> 31),
            _key_at(keys, low, high, chance >> 15),
        )
        pivot = max(min(a, b), min(max(a, b), c))
        end = _partition(keys, names, low, high, pivot, False)
        if end == low:
            low = _partition(keys, names, low, high, pivot, True)
        else:
            low, high = (end, high) if end <= middle else (low, end)


@kernel
def _sort_node(
    rows: np.ndarray, start: int, stop: int, size: int, below: bool, names: np.ndarray, keys: np.ndarray
) -> None:
    """Halve a node, and perhaps all those `below` it: depth first, so that their rows stay in cache."""
    for first in range(start, stop, size):
        low, high = start, stop
        while high - low > size:
            middle = cut_at(low, high, size)
            if low == first:
                _halve(rows, low, middle, high, names, keys)
            if not below:
                return
            low, high = (low, middle) if first < middle else (middle, high)


@kernel
def _gather(rows: np.ndarray, names: np.ndarray, size: int, ordered: np.ndarray, boxes: np.ndarray) -> None:
    """Write the rows that `names` lists, and the box of each block."""
    d = rows.shape[1]
    for block in range(len(boxes)):
        low, high = boxes[block, 0], boxes[block, 1]
        for f in range(d):
            low[f], high[f] = np.inf, -np.inf
        for place in range(block * size, min((block + 1) * size, len(names))):
            row, out = rows[np.uintp(item(names, place))], ordered[np.uintp(place)]
            for f in range(d):
                out[f], low[f], high[f] = row[f], min(low[f], row[f]), max(high[f], row[f])


def in_blocks(rows: np.ndarray, size: int = BLOCK_ROWS) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows in k-d order, their former positions, and each block's least and greatest values."""
    (n_rows, d), ordered = rows.shape, np.empty_like(rows)
    names, keys = np.arange(n_rows, dtype=np.int32), np.empty(n_rows, rows.dtype)
    boxes, edges = np.empty((-(-n_rows // size), 2, d), rows.dtype), [0, n_rows]
    while edges[1] > max(4 * size, min(_TASK_VALUES // (d + 16), max(n_rows // 8, 2048))):
        nodes = list(pairwise(edges))
        for_each(lambda node: _sort_node(rows, *node, size, False, names, keys), nodes)
        edges = sorted(edges + [_cut_at(*node, size) for node in nodes])

    def finish(node: tuple[int, int]) -> None:
        _sort_node(rows, *node, size, True, names, keys)
        part, blocks = slice(*node), slice(node[0] // size, -(-node[1] // size))
        _gather(rows, names[part], size, ordered[part], boxes[blocks])

    for_each(finish, list(pairwise(edges)))
    return read_only(ordered), names, boxes
