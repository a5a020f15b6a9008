"""FLAME's third and fourth steps: sparse memberships within a tolerance, and the labels they give."""

import numpy as np
from scipy.sparse import csc_array, csr_array, hstack, vstack

from gpuclust._progress import Tick
from gpuclust.algorithms.neighborhoods import RANGE_EDGES, Graph, Landscape, neighbor_weights, over_rows
from gpuclust.backends.memory import require_host_memory
from gpuclust.backends.protocol.graph import BLOCK_COLUMNS, Flow, Walk
from gpuclust.backends.threads import fold, for_each, split_rows

_PEAK_BYTES = 40
"""Bytes an entry while the result is put together."""
_WAY_OUT = 'Pass n_clusters="auto" or a smaller number, or raise tol.'


def solve_memberships(
    graph: Graph,
    landscape: Landscape,
    cluster: np.ndarray,
    position: np.ndarray,
    *,
    by_distance: bool,
    tol: float,
    flow: type[Flow],
    tick: Tick,
) -> csr_array:
    """Return the distinct rows' memberships, given each supporting object's `cluster` and `position`."""
    n_rows, n_clusters, count = len(graph.rows), int(cluster.max()) + 1, landscape.count
    home = cluster.astype(np.int32)[landscape.basin]
    home[landscape.outliers] = n_clusters
    if home.min() == home.max():
        return _certain(home, n_clusters + 1)

    # The solvers work on stretches of rows and blocks of columns, so both are put in spatial order.
    rows = np.sort(position[landscape.basin].astype(np.int64) << 32 | np.arange(n_rows)).astype(np.int32)
    columns = np.argsort(np.bincount(cluster, position) / np.bincount(cluster), kind="stable").astype(
        np.int32
    )
    if len(landscape.outliers):
        columns = np.append(columns, np.int32(n_clusters))
    new_row, new_column = _inverse(rows), _inverse(columns)
    neighbors = np.empty((n_rows, count), np.int32)

    def renumber(part: slice) -> None:
        new_row.take(graph.neighbors.take(rows[part], axis=0)[:, :count], out=neighbors[part], mode="clip")

    over_rows(renumber, neighbors)
    fixed = new_row[np.concatenate([landscape.supports, landscape.outliers])]
    neighbors[fixed] = fixed[:, None]
    weights = neighbor_weights(graph.distances[rows if by_distance else slice(1), :count], by_distance)
    solver = flow(Walk(neighbors, weights, new_column[home[rows]], len(columns)))

    # Half of tol goes to the solver. The rest covers dropping small entries and restoring the rows' sums.
    error, floor = tol / 2, tol / min(4 * len(columns), 32)
    while True:
        change = _all_corrections(solver, error, floor, tick).tocsr()
        memberships = _corrected(home[rows], change, columns, n_clusters + 1, tol - error)
        del change
        if memberships is not None:
            return memberships[new_row]
        error, floor = error / 2, floor / 8


def _certain(home: np.ndarray, n_columns: int) -> csr_array:
    """Return full membership of each row's home."""
    starts = np.arange(len(home) + 1, dtype=np.int32)
    return csr_array((np.ones(len(home)), home, starts), shape=(len(home), n_columns))


def _corrected(
    home: np.ndarray, change: csr_array, columns: np.ndarray, n_columns: int, slack: float
) -> csr_array | None:
    """Return finished rows, or None if some lack too much. Column j of `change` is for ``columns[j]``."""

    def finish(part: slice) -> list[csr_array | None]:
        starts = change.indptr[part.start : part.stop + 1]
        span = slice(starts[0], starts[-1])
        entries = change.data[span], columns.take(change.indices[span]), starts - starts[0]
        piece = csr_array(entries, shape=(len(starts) - 1, n_columns))
        piece.sort_indices()
        return [_summing_to_one(piece + _certain(home[part], n_columns), slack)]

    parts = split_rows(len(home), RANGE_EDGES * len(home) // (change.nnz + len(home)))
    pieces = fold(finish, parts, list.__add__)
    return None if any(piece is None for piece in pieces) else vstack(pieces, format="csr")


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order), dtype=order.dtype)
    return inverse


def _all_corrections(solver: Flow, error: float, floor: float, tick: Tick) -> csc_array:
    """Solve every column. The first block goes ahead, to show whether the result can fit."""
    n_columns, first = solver.walk.n_columns, BLOCK_COLUMNS
    starts = [0, *range(first, n_columns, solver.batch_columns), n_columns]
    pieces: dict[int, csc_array] = {}

    def solve(number: int) -> None:
        columns = range(starts[number], starts[number + 1])
        pieces[number] = solver.corrections(columns, error, floor)
        tick(len(columns))

    done = 0
    while done < len(starts) - 1:
        batches = range(done, min(max(1, 8 * done), len(starts) - 1))
        for batch in [batches] if solver.threaded else [[number] for number in batches]:
            for_each(solve, batch)
        done = batches.stop
        # Columns with many rows of their own have many entries, so the share solved is taken both ways.
        share = max(starts[done] / n_columns, float(np.mean(solver.walk.home < starts[done])))
        entries = sum(piece.nnz for piece in pieces.values()) / share
        require_host_memory(f"The memberships of {n_columns:,} clusters", _PEAK_BYTES * entries, _WAY_OUT)
    return hstack([pieces.pop(number) for number in range(done)], format="csc")


def _summing_to_one(memberships: csr_array, slack: float) -> csr_array | None:
    """Make each row sum to 1, or return None if that would move an entry by more than `slack`."""
    np.maximum(memberships.data, 0, out=memberships.data)
    memberships.eliminate_zeros()
    sizes, starts = np.diff(memberships.indptr), memberships.indptr[:-1]
    if not sizes.all():
        return None
    # Shares go by an entry's size, up to a cap: even for all but the tiny ones, which stay positive.
    shares = np.minimum(memberships.data, 8 * slack)
    step = (1 - np.add.reduceat(memberships.data, starts)) / np.add.reduceat(shares, starts)
    if np.abs(step).max() > 1 / 8:
        return None
    shares *= np.repeat(step, sizes)
    memberships.data += shares
    np.minimum(memberships.data, 1, out=memberships.data)
    return memberships


def largest_membership(memberships: csr_array) -> np.ndarray:
    """Return each row's column of largest membership, the first on a tie, with −1 for the last column."""
    starts, sizes = memberships.indptr[:-1], np.diff(memberships.indptr)
    is_top = memberships.data == np.repeat(np.maximum.reduceat(memberships.data, starts), sizes)
    last = memberships.shape[1] - 1
    labels = np.minimum.reduceat(np.where(is_top, memberships.indices, last), starts).astype(np.int32)
    labels[labels == last] = -1
    return labels


def place(
    distances: np.ndarray, neighbors: np.ndarray, memberships: csr_array, by_distance: bool, resolution: float
) -> csr_array:
    """Return the weighted mean of the neighbours' memberships. A copy of a fitted row gets that row's."""
    n_rows, count = neighbors.shape
    is_copy = distances[:, :1] <= resolution
    weights = neighbor_weights(np.where(is_copy, 1, distances), by_distance)
    weights = np.where(is_copy, np.arange(count) == 0, weights)
    starts = np.arange(n_rows + 1) * count
    mixture = csr_array((weights.ravel(), neighbors.ravel(), starts), shape=(n_rows, memberships.shape[0]))
    entries = np.diff(memberships.indptr)[neighbors].sum(axis=1).clip(max=memberships.shape[1]).sum()
    require_host_memory("The memberships of these rows", 16.0 * entries, "Pass the rows in blocks.")
    placed = mixture @ memberships
    placed.sort_indices()
    return placed
