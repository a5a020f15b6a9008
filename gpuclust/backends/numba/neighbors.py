"""Nearest neighbours by direct differences, skipping the blocks of rows that are too far apart."""

import math
from typing import Any

import numpy as np

from gpuclust.backends.numba.boxes import BLOCK_ROWS, in_blocks
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.neighbor_loops import compare_blocks, empty_heaps
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.tiles import tiled
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import neighbors as steps
from gpuclust.host.threads import for_each, split_rows

TASK_WORK = 4e9
"""Multiply-adds in one compiled call, which Ctrl-C has to wait for."""
_FEW_BLOCKS = 2


@steps.search_blocks.on("numba")
def search_blocks(rows: np.ndarray, queries: Any, kind: Distance, distances: Any, indices: Any) -> None:
    """Rows are put in the order of a k-d tree, so that consecutive blocks have small bounding boxes."""
    (n_queries, count), d = distances.shape, rows.shape[1]
    # Ordering one side costs each of its rows about as much as meeting a few blocks of the other.
    ordered = queries is None or min(n_queries, len(rows)) > _FEW_BLOCKS * BLOCK_ROWS
    arrange = in_blocks if ordered else _as_they_are
    rows, names, boxes = arrange(rows)
    asking, query_names, query_boxes = (rows, names, boxes) if queries is None else arrange(queries)
    tiles = tiled(asking)
    values = np.full(n_queries * count, np.inf, rows.dtype)
    numbers = np.full(n_queries * count, np.iinfo(np.int32).max, np.int32)
    worst = scratch(len(query_boxes) * BLOCK_ROWS + 6, rows.dtype)
    worst[:n_queries], worst[n_queries:] = np.inf, -1
    fixed = tiles, n_queries, rows, boxes, names, queries is None, kind == Distance.MANHATTAN, count
    task_pairs = max(1, int(TASK_WORK / BLOCK_ROWS**2 / (d + count + 8)))

    def compare(ours: np.ndarray, theirs: np.ndarray) -> None:
        pairs = np.stack(np.broadcast_arrays(ours, theirs), axis=-1).reshape(-1, 2)
        compare_blocks(pairs, *fixed, values, numbers, worst, scratch(6 * lane_count(rows.dtype), rows.dtype))

    if queries is None:
        groups = _groups(len(boxes), task_pairs)
        for_each(lambda group: compare(*_pairs_within(group)), groups)
        # Pairing group i with i XOR turn starts with near ones, and no two tasks of a turn share a row.
        for turn in range(1, len(groups)):
            meetings = [(group, groups[i ^ turn]) for i, group in enumerate(groups) if i < i ^ turn]
            for_each(lambda meeting: compare(meeting[0][:, None], meeting[1]), meetings)
    else:
        middles = boxes.mean(axis=1) if ordered else None

        def visit(task: tuple[int, int]) -> None:
            block, start = task
            order = np.arange(len(boxes))
            if middles is not None:
                order = np.abs(middles - query_boxes[block].mean(axis=0)).sum(axis=1).argsort()
            compare(np.array(block), order[start : start + task_pairs])

        for start in range(0, len(boxes), task_pairs):
            for_each(visit, [(block, start) for block in range(len(query_boxes))])

    outputs = query_names, kind == Distance.EUCLIDEAN, distances, indices
    parts = split_rows(n_queries, (1 << 17) // count)
    for_each(lambda part: empty_heaps(values, numbers, part.start, part.stop, *outputs), parts)


def _groups(n_blocks: int, task_pairs: int) -> list[np.ndarray]:
    """Cut the blocks into a power of two of groups: enough for many threads, each pair one task."""
    least = max(min(64, n_blocks / 8), n_blocks / math.sqrt(task_pairs), min(4, n_blocks))
    return np.array_split(np.arange(n_blocks), 2 ** math.ceil(math.log2(least)))


def _pairs_within(group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.triu_indices(len(group))
    order = np.argsort(second - first, kind="stable")
    return group[first[order]], group[second[order]]


def _as_they_are(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `in_blocks` does, with boxes that rule nothing out."""
    boxes = np.empty((-(-len(rows) // BLOCK_ROWS), 2, rows.shape[1]), rows.dtype)
    boxes[:, 0], boxes[:, 1] = -np.inf, np.inf
    return rows, np.arange(len(rows), dtype=np.int32), boxes
