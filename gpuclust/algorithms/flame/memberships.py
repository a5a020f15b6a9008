"""FLAME's third and fourth steps: sparse memberships within a tolerance, and the labels they give."""

import numpy as np
from scipy.sparse import csr_array

from gpuclust._progress import Tick
from gpuclust.algorithms.flame.neighborhoods import Graph, neighbor_weights
from gpuclust.backends.steps.array_ops import (
    Array,
    SparseTable,
    beside,
    bounds_of,
    fold_ranges,
    on_host,
    over_rows,
    reduce_segments,
    repeated,
    sparse_table,
    sums_by_group,
)
from gpuclust.backends.steps.memberships import (
    BLOCK_COLUMNS,
    LEAST_RESIDUAL,
    Corrections,
    MembershipSolver,
    MembershipSystem,
)
from gpuclust.host.memory import require_host_memory
from gpuclust.host.threads import for_each

_PEAK_BYTES = 28
"""Bytes an entry while the result is put together."""
_DEVICE_ENTRIES, _DEVICE_ENTRIES_A_ROW = 1 << 26, 4
"""Memberships with more entries than both are put together on the host, which has more memory than a GPU."""
_WAY_OUT = 'Pass n_clusters="auto" or a smaller number, or raise tol.'


def solve_memberships(
    graph: Graph,
    count: int,
    fixed: Array,
    initial_column: Array,
    position: Array,
    *,
    n_clusters: int,
    by_distance: bool,
    tol: float,
    solver_class: type[MembershipSolver],
    tick: Tick,
) -> SparseTable:
    """Return the distinct rows' memberships under `count` neighbours.

    The `fixed` rows belong to their `initial_column`. Rows that are near in `position` are near in space.
    """
    n_rows = len(graph.rows)
    if initial_column.min() == initial_column.max():
        return _gathered(initial_column, [], initial_column, initial_column, n_clusters + 1)

    # The solvers work on stretches of rows and blocks of columns, so both are put in spatial order.
    rows = np.sort(position.astype(np.int64) << 32 | np.arange(n_rows, like=position)).astype(np.int32)
    sizes = sums_by_group(initial_column[fixed])
    middles = sums_by_group(initial_column[fixed], position[fixed]) / sizes
    middles[n_clusters:] = np.inf  # the outliers lie all over
    columns = np.argsort(middles, kind="stable").astype(np.int32)
    new_row, new_column = _inverse(rows), _inverse(columns)
    neighbors = np.empty((n_rows, count), np.int32, like=rows)

    def renumber(part: slice) -> None:
        neighbors[part] = new_row.take(graph.neighbors.take(rows[part], axis=0)[:, :count])

    over_rows(renumber, neighbors)
    fixed = new_row[fixed]
    neighbors[fixed] = fixed[:, None]
    weights = neighbor_weights(graph.distances[rows if by_distance else slice(1), :count], by_distance)
    solver = solver_class(
        MembershipSystem(neighbors, weights, new_column[initial_column[rows]], len(columns))
    )

    # Half of tol goes to the solver. The rest covers dropping small entries and restoring the rows' sums.
    error, floor = tol / 2, tol / min(4 * len(columns), 32)
    while error > LEAST_RESIDUAL:
        memberships = _gathered(
            initial_column, _all_corrections(solver, error, floor, tick), rows, columns, n_clusters + 1
        )
        if _finish(memberships, tol - error):
            return memberships
        error, floor = error / 2, floor / 8
    raise ValueError(
        "The memberships cannot be solved to tol, as some rows are far nearer to each other than to the "
        'rest. Pass weights="rank", or raise tol.'
    )


def _gathered(
    initial_column: Array, pieces: list[Corrections], rows: Array, columns: Array, n_columns: int
) -> SparseTable:
    """Return each row's initial guess, followed by its corrections, where those lie. It empties `pieces`."""
    if pieces:
        initial_column, rows, columns = (
            beside(pieces[0].rows, part) for part in (initial_column, rows, columns)
        )
    sizes = np.ones_like(initial_column, np.int64)
    for piece in pieces:
        piece.rows = rows[piece.rows]
        sizes[piece.rows] += piece.sizes
    starts = bounds_of(sizes)
    total = int(starts[-1])
    starts = starts.astype(np.int32 if total < 2**31 else np.int64)
    values, numbers = np.empty(total, like=starts), np.empty(total, starts.dtype, like=starts)
    values[starts[:-1]], numbers[starts[:-1]], ends = 1, initial_column, starts[1:].astype(np.int64)
    while pieces:
        piece = pieces.pop()
        places = repeated(ends[piece.rows] - np.cumsum(piece.sizes), piece.sizes)
        places += np.arange(len(places), like=places)
        values[places], numbers[places] = piece.values, columns.take(piece.columns)
        ends[piece.rows] -= piece.sizes
    return sparse_table(values, numbers, starts, n_columns)


def _finish(memberships: SparseTable, slack: float) -> bool:
    """Add up repeated entries and make rows sum to 1, in place. Return False if some row lacks too much."""
    (n_rows, n_columns), values, numbers = memberships.shape, memberships.data, memberships.indices
    starts, sizes, filled = memberships.indptr, np.zeros_like(memberships.indptr), 0

    def finish(part: slice) -> tuple[bool, list[SparseTable]]:
        span = slice(int(starts[part.start]), int(starts[part.stop]))
        own_starts = starts[part.start : part.stop + 1] - span.start
        piece = sparse_table(values[span].copy(), numbers[span].copy(), own_starts, n_columns)
        piece.sum_duplicates()
        fits = _make_sums_one(piece, slack)
        sizes[part.start + 1 : part.stop + 1] = np.diff(piece.indptr)
        return fits, [piece]

    def store(earlier: tuple[bool, list], later: tuple[bool, list]) -> tuple[bool, list]:
        """Pieces arrive in order and only shrink, so they overwrite nothing that is still to be read."""
        nonlocal filled
        for piece in earlier[1] + later[1]:
            span = slice(filled, filled := filled + piece.nnz)
            values[span], numbers[span] = piece.data, piece.indices
        return earlier[0] and later[0], []

    fits = store(fold_ranges(values, n_rows, finish, store), (True, []))[0]
    memberships.data, memberships.indices = values[:filled], numbers[:filled]
    memberships.indptr = np.cumsum(sizes, dtype=sizes.dtype)
    return fits


def _inverse(order: Array) -> Array:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order), dtype=order.dtype, like=order)
    return inverse


def _all_corrections(solver: MembershipSolver, error: float, floor: float, tick: Tick) -> list[Corrections]:
    """Solve every column. The first block goes ahead, to show whether the result can fit."""
    n_columns, first = solver.system.n_columns, BLOCK_COLUMNS
    starts = [0, *range(first, n_columns, solver.batch_columns), n_columns]
    pieces: dict[int, list[Corrections]] = {}

    def solve(number: int) -> None:
        columns = range(starts[number], starts[number + 1])
        pieces[number] = solver.corrections(columns, error, floor)
        if is_large:
            pieces[number] = [piece.moved(on_host) for piece in pieces[number]]
        tick(len(columns))

    done, is_large = 0, False
    while done < len(starts) - 1:
        batches = range(done, min(max(1, 8 * done), len(starts) - 1))
        for batch in [batches] if solver.threaded else [[number] for number in batches]:
            for_each(solve, batch)
        done = batches.stop
        # Columns with many rows of their own have many entries, so the share solved is taken both ways.
        share = max(starts[done] / n_columns, float(np.mean(solver.system.initial_column < starts[done])))
        entries = sum(len(piece.values) for batch in pieces.values() for piece in batch) / share
        require_host_memory(f"The memberships of {n_columns:,} clusters", _PEAK_BYTES * entries, _WAY_OUT)
        is_large |= entries > max(_DEVICE_ENTRIES, _DEVICE_ENTRIES_A_ROW * len(solver.system.neighbors))
    return [piece.moved(on_host) if is_large else piece for number in range(done) for piece in pieces[number]]


def _make_sums_one(memberships: SparseTable, slack: float) -> bool:
    """Make each row sum to 1, or return False if that would move an entry by more than `slack`."""
    np.maximum(memberships.data, 0, out=memberships.data)
    memberships.eliminate_zeros()
    sizes, starts = np.diff(memberships.indptr), memberships.indptr[:-1]
    if not sizes.all():
        return False
    # Shares go by an entry's size, up to a cap: even for all but the tiny ones, which stay positive.
    shares = np.minimum(memberships.data, 8 * slack)
    step = (1 - reduce_segments(memberships.data, starts, np.add)) / reduce_segments(shares, starts, np.add)
    if np.abs(step).max() > 1 / 8:
        return False
    shares *= repeated(step, sizes)
    memberships.data += shares
    np.minimum(memberships.data, 1, out=memberships.data)
    return True


def largest_membership(memberships: SparseTable) -> Array:
    """Return each row's column of largest membership, the first on a tie, with −1 for the last column."""
    starts, sizes = memberships.indptr[:-1], np.diff(memberships.indptr)
    is_top = memberships.data == repeated(reduce_segments(memberships.data, starts, np.maximum), sizes)
    last = memberships.shape[1] - 1
    labels = reduce_segments(np.where(is_top, memberships.indices, last), starts, np.minimum).astype(np.int32)
    labels[labels == last] = -1
    return labels


def place(
    distances: np.ndarray,
    neighbors: np.ndarray,
    is_outlier: np.ndarray,
    memberships: csr_array,
    by_distance: bool,
    resolution: float,
) -> csr_array:
    """Return the weighted mean of the neighbours' memberships, or full membership of the outlier group.

    A copy of a fitted row gets that row's memberships.
    """
    n_rows, count = neighbors.shape
    is_copy = distances[:, :1] <= resolution
    is_outlier = is_outlier[:, None] & ~is_copy
    weights = neighbor_weights(np.where(is_copy, 1, distances), by_distance)
    weights = np.where(is_copy, np.arange(count) == 0, weights) * ~is_outlier
    starts = np.arange(n_rows + 1) * count
    mixture = csr_array((weights.ravel(), neighbors.ravel(), starts), shape=(n_rows, memberships.shape[0]))
    entries = np.diff(memberships.indptr)[neighbors].sum(axis=1).clip(max=memberships.shape[1]).sum()
    require_host_memory("The memberships of these rows", 16.0 * entries, "Pass the rows in blocks.")
    outlier_group = csr_array(([1.0], ([0], [memberships.shape[1] - 1])))
    placed = mixture @ memberships + csr_array(is_outlier) @ outlier_group
    placed.sort_indices()
    return placed
