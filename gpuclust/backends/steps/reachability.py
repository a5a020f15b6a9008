"""The steps of DBCV. Two rows' mutual reachability is the greatest of their distance and core distances.

Cluster j is the rows at ``order[ends[j - 1]:ends[j]]``, with the small clusters first. Per-row arguments and
results follow `order`, and are host arrays. A distance is a Manhattan one if `manhattan`, and else squared.
"""

from collections.abc import Iterator

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.space import Distance
from gpuclust.backends.step import Step, Versioned
from gpuclust.backends.steps.distances import block_distances
from gpuclust.host.threads import for_each, split_rows

_TREE_WORK = 2e9
"""Differences in one call that grows a tree, which Ctrl-C has to wait for."""


def _table(left: np.ndarray, right: np.ndarray, manhattan: bool) -> np.ndarray:
    return block_distances(left, right, Distance.MANHATTAN if manhattan else Distance.SQUARED)


@Versioned
def piece_rows(n: int, d: int) -> int:
    """Return how many rows to compare with `n` others at a time."""
    return max(8, (1 << 19) // n)


def _pieces(data: DenseSource, ends: np.ndarray, others: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Yield each cluster with each piece of its rows, of which each is to meet that cluster's `others`."""
    for start, stop, n in zip(np.append(0, ends[:-1]).tolist(), ends.tolist(), others.tolist(), strict=True):
        for part in split_rows(stop - start, piece_rows[data.backend](n, data.n_features)):
            yield slice(start, stop), slice(start + part.start, start + part.stop)


@Versioned
@np.errstate(under="ignore")
def closeness(queries: np.ndarray, rows: np.ndarray, manhattan: bool, power: float) -> tuple[np.ndarray, ...]:
    """Return each query's least positive distance to the rows, and Σ (least / distance)^power over those."""
    table = _table(queries, rows, manhattan)
    table[table == 0] = np.inf
    least = table.min(axis=1)
    return least, ((np.nan_to_num(least, posinf=0)[:, None] / table) ** power).sum(axis=1)


@Step
def inner_closeness(
    data: DenseSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, power: float
) -> np.ndarray:
    """Return (2, n) values: the `closeness` of each row to its own cluster."""
    rows, out = read_only(data.take(order)), np.empty((2, len(order)))

    def work(task: tuple[slice, slice]) -> None:
        out[:, task[1]] = closeness[data.backend](rows[task[1]], rows[task[0]], manhattan, power)

    for_each(work, list(_pieces(data, ends, np.diff(ends, prepend=0))))
    return out


@Versioned
def grow_tree(
    rows: np.ndarray,
    core: np.ndarray,
    weight: np.ndarray,
    parent: np.ndarray,
    names: np.ndarray,
    steps: int,
    manhattan: bool,
) -> np.ndarray:
    """Take some steps of Prim's algorithm among rows outside the tree, and return which of them joined it.

    `weight` and `parent` describe each row's best edge to the tree, and are updated.
    """
    joined = np.zeros(len(rows), bool)
    for _ in range(steps):
        new = np.where(joined, np.inf, weight).argmin()
        joined[new] = True
        distances = _table(rows[new : new + 1], rows, manhattan)[0]
        reach = np.maximum(np.maximum(distances, core[new]), core)
        better = ~joined & ((reach < weight) | ((reach == weight) & (names[new] < parent)))
        weight[better], parent[better] = reach[better], names[new]
    return joined


@Step
def spanning_trees(
    data: DenseSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, core: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's edge in its cluster's minimum spanning tree: its weight, and its other end.

    Ties are common, so their rule matters. Prim's algorithm starts at the cluster's first row, which has
    weight 0 and parent −1. Of equally near rows it takes the first, and joins it to the first that it can.
    """
    weight, parent = np.full(len(order), np.inf), np.full(len(order), -1)

    def grow(cluster: int) -> None:
        outside = np.arange(ends[cluster - 1] if cluster else 0, ends[cluster])
        weight[outside[0]] = 0
        while len(outside):
            # Dropping the rows that have joined, now and then, halves the work.
            steps = min(
                len(outside), 1 + int(_TREE_WORK / len(outside) / data.n_features), 64 + len(outside) // 6
            )
            rows, best = read_only(data.take(order[outside])), (weight[outside], parent[outside])
            joined = grow_tree[data.backend](rows, core[outside], *best, outside, steps, manhattan)
            weight[outside], parent[outside] = best
            outside = outside[~joined]

    for_each(grow, range(len(ends))[::-1])
    return weight, parent


@Versioned
def least_reach(
    queries: np.ndarray, rows: np.ndarray, core: np.ndarray, skipped: slice, manhattan: bool
) -> np.ndarray:
    """Return each query's least distance to the rows not `skipped`, each raised to that row's `core`."""
    table = np.maximum(_table(queries, rows, manhattan), core)
    table[:, skipped] = np.inf
    return table.min(axis=1)


@Step
def outer_reach(
    data: DenseSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, core: np.ndarray
) -> np.ndarray:
    """Return the `least_reach` from each row to the other clusters."""
    rows, out = read_only(data.take(order)), np.empty(len(order))

    def work(task: tuple[slice, slice]) -> None:
        out[task[1]] = least_reach[data.backend](rows[task[1]], rows, core, task[0], manhattan)

    for_each(work, list(_pieces(data, ends, np.full(len(ends), len(order)))))
    return out
