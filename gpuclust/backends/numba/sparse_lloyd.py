"""Lloyd's algorithm on a few sparse rows, by a team of threads inside one kernel."""

from typing import Any

import numpy as np

from gpuclust.backends.numba import sparse_loops as loops
from gpuclust.backends.numba.jit import called, kernel
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.team import claim, end_round, is_last
from gpuclust.backends.numba.team_run import (
    STEP_WORK,
    TAKEN,
    TeamRun,
    clear,
    latest,
    stalls,
    take_step,
    task_edges,
)
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Stopping

_MOST_CENTER_VALUES = 1 << 19
"""One thread moves the centres. More of them are worth sharing out."""

_measure, _move_rows, _write_columns = map(called, (loops.measure, loops.move_rows, loops.write_columns))


@kernel
def _steps(
    board: np.ndarray,
    home: int,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    rows: Any,
    shared: Any,
    state: Any,
    spare: Any,
    few: Any,
) -> None:
    """Each member writes its own columns: reading another core's at random takes longer."""
    (indptr, indices, values, row_lengths, weights), (summed, sums) = rows, state
    (edges, labels, squares, owned, masses), (columns, lengths, known, products, scores) = shared, spare
    written = -1.0
    while True:
        task = claim(board, home)
        if task < 0:
            return
        centers, span = path[latest(path, progress)], slice(edges[task], edges[task + 1])
        if written < progress[TAKEN]:
            clear(known)
            clear(lengths[: len(centers)])
            _write_columns(centers, 0, centers.shape[1], columns, lengths)
            written = progress[TAKEN]
        _measure(
            indptr[span.start :],
            indices,
            values,
            row_lengths[span],
            centers,
            columns,
            lengths,
            known,
            products,
            scores,
            weights[:0],
            labels[:0],
            masses[:0],
            labels[span],
            squares[span],
            few,
        )
        if is_last(board):
            clear(masses)
            _move_rows(indptr, indices, values, weights, summed, labels, owned, masses, sums)
            for row in range(len(labels)):
                summed[row] = labels[row]
            end_round(board, not stalls(masses, progress) and take_step(sums, masses, rule, path, progress))


def pass_work(entries: int, k: int, dtype: np.dtype) -> float:
    """Return the rough cost of comparing some entries with `k` centres."""
    return entries * (6 + k / lane_count(dtype))


def suits_sparse_team(rows: Any, k: int) -> bool:
    """Return whether Python and the wait for threads would be much of a step."""
    return k * rows.shape[1] <= _MOST_CENTER_VALUES and pass_work(rows.nnz, k, rows.dtype) <= 10 * STEP_WORK


class SparseTeamRun(TeamRun):
    """`rows` holds the three arrays of a CSR matrix, the rows' squared lengths, and their weights."""

    def __init__(self, data: Source, rows: Any, batch: np.ndarray, stopping: Stopping) -> None:
        (_, k, d), n = batch.shape, data.n_rows
        work = pass_work(len(rows[1]) + n, k, batch.dtype)
        edges = task_edges(n, work / n, 64)
        super().__init__(data, batch, stopping, work + 2 * k * d, len(edges) - 1)
        self.rows = rows
        self.shared = edges, np.empty(n, np.int32), np.empty(n), np.ones(k, np.bool_), np.empty(k)
        self.states = [(np.full(n, -1, np.int32), np.zeros((k, d))) for _ in batch]

    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        (k, d), dtype = self.centers.shape[1:], self.centers.dtype
        spare = *loops.point_buffers(k, d, dtype), *loops.row_buffers(k, dtype)
        _steps(board, home, *steps, self.rows, self.shared, self.states[start], spare, loops.few_points(k))
