"""Lloyd's algorithm and fuzzy c-means on small dense data, by a team of threads inside one kernel."""

from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.numba import fuzzy, margins, nearest
from gpuclust.backends.numba.centers import loop_weights, row_work
from gpuclust.backends.numba.jit import called, kernel, scratch
from gpuclust.backends.numba.labelling import SCREENED_FEATURES, Labeller, tile_cost
from gpuclust.backends.numba.lloyd import LloydRun, filter_saving, is_bounded
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.team import claim, end_round, is_last
from gpuclust.backends.numba.team_run import (
    PHASE,
    STEP_WORK,
    TAKEN,
    TeamRun,
    clear,
    latest,
    merge_parts,
    stalls,
    suits_team,
    take_step,
    task_tables,
)
from gpuclust.backends.steps.runs import Run, Stopping, start_fuzzy, start_lloyd

_CHUNK = 2048
"""Rows that stay in cache from being labelled to being summed."""

_relabel, _aim_at, _move_rows = called(margins.relabel), called(margins.aim_at), called(nearest.move_rows)
_nearest_centers = called(nearest.nearest_centers)
_apply_moves, _add_pulls = called(nearest.apply_moves), called(fuzzy.add_pulls)


@kernel
def _lloyd_steps(
    board: np.ndarray,
    home: int,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    source: Any,
    state: Any,
    plain: Any,
    bounded: Any,
) -> None:
    """In phase 1 the rows are summed afresh, as the running sums have lost too many digits.

    Either `plain` is None, or `bounded`, which has the rows' margins.
    """
    (rows, weights, edges, parts), (labels, sums, peaks) = source, state
    while True:
        task = claim(board, home)
        if task < 0:
            return
        clear(parts[task])
        for start in range(edges[task], edges[task + 1], _CHUNK):
            stop = min(start + _CHUNK, edges[task + 1])
            if plain is not None:
                found, tile = plain
                _nearest_centers(rows[start:stop], path[latest(path, progress)], found, tile[:0], tile)
            if bounded is not None:
                found, (_, left, last, drift, spare) = bounded[0][start:stop], bounded
                _relabel(rows[start:stop], last, drift, found, left[start:stop], spare, None)
            before = labels[start : start if progress[PHASE] else stop]
            _move_rows(rows[start:stop], weights[start:stop], before, found, parts[task])
        if is_last(board):
            merge_parts(parts, len(sums))
            progress[PHASE] = another = _apply_moves(parts[0], sums, peaks)
            if another:
                clear(sums)
                clear(peaks)
            elif not stalls(sums[:, -1], progress):
                another = take_step(sums, sums[:, -1], rule, path, progress)
            if bounded is not None and another:
                _aim_at(path[latest(path, progress)], bounded[4][0], bounded[2], bounded[3])
            end_round(board, another)


@kernel
def _fuzzy_steps(
    board: np.ndarray,
    home: int,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    source: Any,
    m: float,
    objectives: np.ndarray,
    wide: Any,
    narrow: Any,
) -> None:
    """`objectives` has a row for each step, and a column for each task."""
    (rows, weights, edges, parts), k = source, path.shape[1]
    while True:
        task = claim(board, home)
        if task < 0:
            return
        centers, start, stop = path[latest(path, progress)], edges[task], edges[task + 1]
        clear(parts[task])
        objectives[int(progress[TAKEN]), task] = _add_pulls(
            rows[start:stop], weights[start:stop], centers, m, parts[task, :k], wide, narrow
        )
        if is_last(board):
            merge_parts(parts, k)
            sums = parts[0, :k]
            for center in range(k):
                for f in range(centers.shape[1]):
                    sums[center, f] += sums[center, -1] * centers[center, f]
            end_round(board, take_step(sums, sums[:, -1], rule, path, progress))


class _DenseRun(TeamRun):
    def __init__(self, data: DenseSource, batch: np.ndarray, stopping: Stopping, work: float) -> None:
        edges, parts = task_tables(data.n_rows, work, batch.shape[1], data.n_features + 1)
        super().__init__(data, batch, stopping, data.n_rows * work, len(parts))
        self.source = data.whole(), loop_weights(Block(data, slice(0, data.n_rows))), edges, parts


class _LloydRun(_DenseRun):
    def __init__(self, data: DenseSource, batch: np.ndarray, stopping: Stopping) -> None:
        _, k, d = batch.shape
        super().__init__(data, batch, stopping, row_work(data, k))
        self.bounded = margins.margins_pay(k, d, batch.dtype)
        for centers in batch:
            sums = np.full(data.n_rows, -1, np.int32), np.zeros((k, d + 1)), np.zeros((k, 2))
            self.states.append((sums, margins.blank_margins(data.n_rows, centers) if self.bounded else None))

    def take_steps(self, start: int, most: int) -> int:
        if self.bounded and self.n_iter[start]:
            errors = margins.margin_errors(self.data.n_features, self.centers.dtype)
            margins.aim_at(self.centers[start], errors, *self.states[start][1][2:])
        return super().take_steps(start, most)

    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        (sums, kept), (_, k, d), dtype = self.states[start], self.centers.shape, self.centers.dtype
        plain = None if kept else (np.empty(_CHUNK, np.int32), scratch(lane_count(dtype) * d, dtype))
        bounded = (*kept, margins.margin_buffers(k, d, dtype)) if kept else None
        _lloyd_steps(board, home, *steps, self.source, sums, plain, bounded)


class _FuzzyRun(_DenseRun):
    def __init__(self, data: DenseSource, batch: np.ndarray, m: float, stopping: Stopping) -> None:
        super().__init__(data, batch, stopping, row_work(data, 4 * batch.shape[1]))
        self.m = float(m)

    def most_steps(self, start: int) -> int:
        # The caller watches for a collapse, above all early on.
        return min(super().most_steps(start), 8 + 2 * int(self.n_iter[start]))

    def take_steps(self, start: int, most: int) -> int:
        self.terms = np.empty((most, self.tasks))
        taken = super().take_steps(start, most)
        self.objectives[start] += self.terms[:taken].sum(axis=1).tolist()
        return taken

    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        buffers = fuzzy.pull_buffers(self.centers.shape[1], self.data.n_features, self.m, self.centers.dtype)
        _fuzzy_steps(board, home, *steps, self.source, self.m, self.terms, *buffers)


def _forgone(data: DenseSource, k: int, stopping: Stopping) -> float:
    """Return the rough cycles a row that a team loses, as it has no screen, filter or bounds for groups."""
    shape, bounded = (k, data.n_features, data.space.dtype), is_bounded(data, k, stopping)
    # Over a short run, bounds spare about a quarter of the distances. Where margins suit the shape, half.
    suited = k <= 16 or (data.n_features < SCREENED_FEATURES and margins.margins_suffice(*shape))
    ours = tile_cost(*shape) * (0.5 if suited and margins.margins_pay(*shape) else 1)
    least = Labeller(data).cheapest(k, kept=True)[1] * (0.75 if bounded else 1)
    return max(ours - least, 2 * filter_saving(data, k, bounded))


@start_lloyd.on("numba")
def lloyd_run(data: DenseSource, batch: np.ndarray, stopping: Stopping) -> Run:
    k = batch.shape[1]
    if suits_team(data, k, row_work(data, k)) and data.n_rows * _forgone(data, k, stopping) <= STEP_WORK:
        return _LloydRun(data, batch, stopping)
    return LloydRun(data, batch, stopping)


@start_fuzzy.on("numba")
def fuzzy_run(data: DenseSource, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
    if suits_team(data, batch.shape[1], row_work(data, 4 * batch.shape[1])):
        return _FuzzyRun(data, batch, m, stopping)
    return start_fuzzy.definition(data, batch, m, stopping)
