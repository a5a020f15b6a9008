"""Nearest neighbours of narrow rows: a tile of queries, one a lane, walks a k-d tree together.

Each lane keeps its best rows sorted by distance and then by number, so that one insertion serves all lanes.
"""

from typing import Any

import numpy as np

from gpuclust.backends.numba.boxes import cut_at, in_blocks
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
    item,
    lane_count,
    lane_numbers,
    lanes,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    total,
    where,
)
from gpuclust.backends.numba.tiles import distance_to_box, distances_to_four, fill_tile
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import neighbors as steps
from gpuclust.host.threads import for_each, split_rows

_LEAF = 16
_DEPTH = 32
"""More than that of any tree whose rows are numbered in 32 bits."""
_NO_ROW = 2**31 - 1
_MOST_NEIGHBORS = 128
"""With more, heaps beat sorted lists."""


@kernel
def _write_nodes(leaves: np.ndarray, names: np.ndarray, boxes: np.ndarray, firsts: np.ndarray) -> None:
    """Write each node's box and least row number. The halves of a cut before leaf i are 2 i and 2 i + 1."""
    for leaf in range(len(leaves)):
        low, high, first = 0, len(names), _NO_ROW
        for place in range(leaf * _LEAF, min((leaf + 1) * _LEAF, high)):
            first = min(first, item(names, place))
        while high - low > _LEAF:
            middle = cut_at(low, high, _LEAF)
            node = np.uintp(2 * (middle // _LEAF) + (leaf * _LEAF >= middle))
            low, high = (low, middle) if leaf * _LEAF < middle else (middle, high)
            firsts[node] = min(firsts[node], first)
            for f in range(leaves.shape[2]):
                boxes[node, 0, f] = min(boxes[node, 0, f], leaves[leaf, 0, f])
                boxes[node, 1, f] = max(boxes[node, 1, f], leaves[leaf, 1, f])


@inlined
def _precedes(value: Any, number: int, values: np.ndarray, numbers: np.ndarray, at: int) -> Any:
    held = load(values, at)
    return (value < held) | ((value == held) & (load(numbers, at) > number))


@inlined
def _insert(value: Any, number: int, values: np.ndarray, numbers: np.ndarray) -> None:
    """Put a row into the lists of the lanes that it suits. A list begins with an entry that none precedes."""
    width = lanes(values)
    at = len(values) - width
    moves = _precedes(value, number, values, numbers, at)
    while bits(moves):
        further = _precedes(value, number, values, numbers, at - width)
        store(values, at, maximum(load(values, at - width), minimum(value, load(values, at))))
        store(numbers, at, where(further, load(numbers, at - width), where(moves, number, load(numbers, at))))
        at, moves = at - width, further


@helper
def _walk(tree: Any, own: Any, manhattan: bool, spare: Any) -> None:
    """Fill the lists of a tile. `own` is each lane's place among the rows, if it has one."""
    (rows, names, boxes, firsts), (tile, values, numbers, gaps, stack) = tree, spare
    width, top = lanes(rows), 1
    stack[0, 0], stack[0, 1], stack[0, 2] = 0, len(rows), 0
    store(gaps, 0, splat(rows, 0))
    while top:
        top -= 1
        low, high, first_name = item(stack, 3 * top), item(stack, 3 * top + 1), item(stack, 3 * top + 2)
        if not bits(_precedes(load(gaps, top * width), first_name, values, numbers, len(values) - width)):
            continue
        if high - low <= _LEAF:
            for first in range(low, high, 4):
                four = distances_to_four(tile, 0, rows, first, manhattan)
                for j in range(4):
                    if first + j < high:
                        value = where(own == first + j, np.inf, four[j])
                        _insert(value, item(names, first + j), values, numbers)
            continue
        middle = cut_at(low, high, _LEAF)
        node = 2 * (middle // _LEAF)
        left = distance_to_box(tile, 0, boxes[node], manhattan)
        right = distance_to_box(tile, 0, boxes[node + 1], manhattan)
        # The nearer half goes on top. Among copies it is the one with the first row, so few of them are read.
        lead = total(left - right)
        on_top = int(lead < 0 if lead else item(firsts, node) < item(firsts, node + 1))
        ours, theirs = np.uintp(top + on_top), np.uintp(top + 1 - on_top)
        store(gaps, ours * width, left)
        store(gaps, theirs * width, right)
        stack[ours, 0], stack[ours, 1], stack[ours, 2] = low, middle, item(firsts, node)
        stack[theirs, 0], stack[theirs, 1], stack[theirs, 2] = middle, high, item(firsts, node + 1)
        top += 2


@kernel
def _search(
    queries: np.ndarray,
    query_names: np.ndarray,
    own: int,
    tree: Any,
    manhattan: bool,
    root: bool,
    spare: Any,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write the results of some queries. They are the tree's rows from `own` on, unless that is negative."""
    (tile, values, numbers, _, _), width, count = spare, lanes(queries), distances.shape[1]
    for first in range(0, len(queries), width):
        fill_tile(queries, first, tile, 0)
        for at in range(0, len(values), width):
            store(values, at, splat(values, np.inf if at else -1))
            store(numbers, at, splat(numbers, _NO_ROW))
        _walk(tree, lane_numbers(numbers) + (own + first if own >= 0 else -width), manhattan, spare)
        for at in range(width, len(values) * root, width):
            store(values, at, sqrt(load(values, at)))
        for lane in range(min(width, len(queries) - first)):
            row = np.uintp(item(query_names, first + lane))
            for rank in range(count):
                at = (rank + 1) * width + lane
                distances[row, rank], indices[row, rank] = item(values, at), item(numbers, at)


@steps.tree_features.on("numba")
def tree_features(n_rows: int, count: int) -> float:
    return 8 if count <= _MOST_NEIGHBORS else 3


@steps.search_tree.on("numba")
def search_tree(rows: np.ndarray, queries: Any, kind: Distance, distances: Any, indices: Any) -> None:
    if distances.shape[1] > _MOST_NEIGHBORS:
        return steps.search_tree.definition(rows, queries, kind, distances, indices)
    rows, names, leaves = in_blocks(rows, _LEAF)
    asking, query_names = (rows, names) if queries is None else in_blocks(queries, _LEAF)[:2]
    d, dtype, count, width = rows.shape[1], rows.dtype, distances.shape[1], lane_count(rows.dtype)
    boxes, firsts = np.empty((2 * len(leaves), 2, d), dtype), np.full(2 * len(leaves), _NO_ROW, np.int32)
    boxes[:, 0], boxes[:, 1] = np.inf, -np.inf
    _write_nodes(leaves, names, boxes, firsts)
    options = (rows, names, boxes, firsts), kind == Distance.MANHATTAN, kind == Distance.EUCLIDEAN

    def search(part: slice) -> None:
        lists = (scratch((count + 1) * width, np.dtype(f"{letter}{dtype.itemsize}")) for letter in "fi")
        stack = scratch(_DEPTH * width, dtype), np.empty((_DEPTH, 3), np.int64)
        own, spare = part.start if queries is None else -1, (scratch(d * width, dtype), *lists, *stack)
        _search(asking[part], query_names[part], own, *options, spare, distances, indices)

    for_each(search, split_rows(len(asking), max(256, min(len(asking) // 16, 80_000 // count))))
