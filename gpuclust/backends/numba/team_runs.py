"""Runs on small data. Their steps follow one another in a kernel, as Python takes longer than a pass."""

from abc import abstractmethod
from typing import Any

import numpy as np

from gpuclust.backends.dense import FREE_BYTES, Block, DenseSource
from gpuclust.backends.numba import fuzzy, nearest, update
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, loop_weights, row_work
from gpuclust.backends.numba.filtering import Filter
from gpuclust.backends.numba.jit import called, helper, kernel, scratch
from gpuclust.backends.numba.labelling import Labeller, tile_cost
from gpuclust.backends.numba.lloyd import LloydRun, is_bounded
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.team import claim, end_round, is_last, run_team
from gpuclust.backends.steps.runs import Run, Status, Stopping, start_fuzzy, start_lloyd
from gpuclust.host.threads import split_rows

# Work is counted as in `centers`.
_TASK_WORK, _MOST_TASKS = 40_000, 64
_STEP_WORK = 2_000_000
"""What Python, the wait for threads and keeping bounds add to a step of `LloydRun`."""
_CALL_WORK = 200_000_000
"""More would keep Ctrl-C waiting."""
_CHUNK = 2048
"""Rows that stay in cache from being labelled to being summed."""
_TAKEN, _MOVEMENT, _STALLED, _RECOUNT = range(4)

_nearest_centers, _move_rows, _apply_moves = map(
    called, (nearest.nearest_centers, nearest.move_rows, nearest.apply_moves)
)
_add_pulls, _move_centers = called(fuzzy.add_pulls), called(update.move_centers)


@helper
def _clear(values: np.ndarray) -> None:
    for at in range(values.size):
        values.flat[at] = 0


@helper
def _take_step(sums: np.ndarray, rule: Any, path: np.ndarray, progress: np.ndarray) -> bool:
    """Add the centres of (k, d + 1) `sums` to the path, and return whether to go on. A short path wraps."""
    (threshold, most, unit_length), taken = rule, int(progress[_TAKEN])
    before, after = path[taken % len(path)], path[(taken + 1) % len(path)]
    progress[_TAKEN], progress[_MOVEMENT] = (
        taken + 1,
        _move_centers(sums, sums[:, -1], before, after, unit_length),
    )
    return progress[_MOVEMENT] > threshold and taken + 1 < most


@helper
def _end_lloyd_step(parts: Any, sums: Any, peaks: Any, rule: Any, path: Any, progress: Any) -> bool:
    for task in range(1, len(parts)):
        for at in range(sums.size):
            parts[0, at] += parts[task, at]
    progress[_RECOUNT] = _apply_moves(parts[0], sums, peaks)
    if progress[_RECOUNT]:
        _clear(sums)
        _clear(peaks)
        return True
    for weight in sums[:, -1]:
        if weight <= 0:
            progress[_STALLED] = True
            return False
    return _take_step(sums, rule, path, progress)


@kernel
def _lloyd_steps(
    board: np.ndarray,
    home: int,
    source: Any,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    state: Any,
    spare: Any,
) -> None:
    (rows, weights, edges, parts, flat_parts), (labels, sums, peaks), (found, tile) = source, state, spare
    while True:
        task = claim(board, home)
        if task < 0:
            return
        centers = path[int(progress[_TAKEN]) % len(path)]
        _clear(flat_parts[task])
        for start in range(edges[task], edges[task + 1], len(found)):
            stop = min(start + len(found), edges[task + 1])
            _nearest_centers(rows[start:stop], centers, found, tile[:0], tile)
            before = labels[start : start if progress[_RECOUNT] else stop]
            _move_rows(rows[start:stop], weights[start:stop], before, found, parts[task])
        if is_last(board):
            end_round(board, _end_lloyd_step(flat_parts, sums, peaks, rule, path, progress))


@kernel
def _fuzzy_steps(
    board: np.ndarray,
    home: int,
    source: Any,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    m: float,
    objectives: np.ndarray,
    spare: Any,
    narrow: Any,
) -> None:
    """`objectives` has a column for each task, and a row for each step."""
    rows, weights, edges, parts, flat_parts = source
    while True:
        task = claim(board, home)
        if task < 0:
            return
        step, start, stop = int(progress[_TAKEN]), edges[task], edges[task + 1]
        centers = path[step % len(path)]
        _clear(flat_parts[task])
        objectives[step, task] = _add_pulls(
            rows[start:stop], weights[start:stop], centers, m, parts[task, : len(centers)], spare, narrow
        )
        if is_last(board):
            sums = parts[0]
            for other in range(1, len(parts)):
                for at in range(sums.size):
                    flat_parts[0, at] += flat_parts[other, at]
            for center in range(len(centers)):
                for f in range(centers.shape[1]):
                    sums[center, f] += sums[center, -1] * centers[center, f]
            end_round(board, _take_step(sums, rule, path, progress))


class _TeamRun(Run):
    """Takes the starts one after another. `row_work` is the rough cost of a row in a step."""

    def __init__(self, data: DenseSource, batch: np.ndarray, stopping: Stopping, row_work: float) -> None:
        super().__init__(data, batch, stopping)
        (_, k, d), n, self._work = batch.shape, data.n_rows, data.n_rows * row_work
        # A task has to outweigh its sums, which one thread merges.
        spans = split_rows(n, int(max(_TASK_WORK / row_work, n / _MOST_TASKS, 32 * k)))
        edges, parts = np.array([0] + [span.stop for span in spans]), np.empty((len(spans), k + 8, d + 1))
        weights = loop_weights(Block(data, slice(0, n)))
        # The spare clusters keep the tasks' cache lines apart.
        self._source = data.whole(), weights, edges, parts, parts.reshape(len(spans), -1)

    @abstractmethod
    def _take_steps(self, start: int, rule: Any, path: np.ndarray, progress: np.ndarray) -> None:
        """Let a team fill `path` and `progress`."""

    def _most_steps(self, start: int) -> int:
        affordable = 1 + int(_CALL_WORK / (self._work + _TASK_WORK) / len(self.centers))
        return min(self.stopping.max_iter - int(self.n_iter[start]), affordable, 512)

    def _run_team(self, member: Any, steps: int) -> None:
        run_team(member, len(self._source[3]), self._work * min(steps, 8) > 2 * LEAST_RANGE_WORK)

    def advance(self) -> None:
        for start in (self.status == Status.RUNNING.value).nonzero()[0].tolist():
            most, centers, progress = self._most_steps(start), self.centers[start], np.zeros(4)
            path = np.empty((most + 1 if self.stopping.keep_path else 2, *centers.shape), centers.dtype)
            path[0], rule = centers, (float(self.thresholds[start]), most, self.data.space.unit_centers)
            self._take_steps(start, rule, path, progress)
            if taken := int(progress[_TAKEN]):
                steps = path[1 : taken + 1].copy() if self.stopping.keep_path else path[taken % 2, None]
                self._record_steps(start, steps, taken, progress[_MOVEMENT])
            if progress[_STALLED]:
                self.status[start] = Status.STALLED


class _LloydRun(_TeamRun):
    def __init__(self, data: DenseSource, batch: np.ndarray, stopping: Stopping) -> None:
        super().__init__(data, batch, stopping, row_work(data, batch.shape[1]))
        starts, k, d = batch.shape
        labels = np.full((starts, data.n_rows), -1, np.int32)
        self._states = list(zip(labels, np.zeros((starts, k, d + 1)), np.zeros((starts, k, 2)), strict=True))

    def _take_steps(self, start: int, rule: Any, path: np.ndarray, progress: np.ndarray) -> None:
        def member(board: np.ndarray, home: int) -> None:
            spare = np.empty(_CHUNK, np.int32), scratch(lane_count(path.dtype) * path.shape[2], path.dtype)
            _lloyd_steps(board, home, self._source, rule, path, progress, self._states[start], spare)

        self._run_team(member, rule[1])

    def release(self) -> None:
        self._states.clear()


class _FuzzyRun(_TeamRun):
    def __init__(self, data: DenseSource, batch: np.ndarray, m: float, stopping: Stopping) -> None:
        super().__init__(data, batch, stopping, row_work(data, 4 * batch.shape[1]))
        self.m = float(m)

    def _most_steps(self, start: int) -> int:
        # The caller watches for a collapse, above all early on.
        return min(super()._most_steps(start), 8 + 2 * int(self.n_iter[start]))

    def _take_steps(self, start: int, rule: Any, path: np.ndarray, progress: np.ndarray) -> None:
        objectives = np.empty((rule[1], len(self._source[3])))

        def member(board: np.ndarray, home: int) -> None:
            buffers = fuzzy.pull_buffers(path.shape[1], path.shape[2], self.m, path.dtype)
            _fuzzy_steps(board, home, self._source, rule, path, progress, self.m, objectives, *buffers)

        self._run_team(member, rule[1])
        self.objectives[start] += objectives[: int(progress[_TAKEN])].sum(axis=1).tolist()


def _is_small(data: DenseSource) -> bool:
    """Return whether the working rows are in memory however the user holds them, so that bits agree."""
    return data.values.size * data.space.dtype.itemsize <= FREE_BYTES


@start_lloyd.on("numba")
def lloyd_run(data: DenseSource, batch: np.ndarray, stopping: Stopping) -> Run:
    if _is_small(data):
        k, labeller = batch.shape[1], Labeller(data)
        # Over a short run, bounds spare about a quarter of the distances.
        least = labeller.cheapest(k, kept=True)[1] * (0.75 if is_bounded(data, k, stopping) else 1)
        if (
            data.n_rows * max(tile_cost(k, data.n_features, batch.dtype) - least, 2 * Filter.saving(data, k))
            <= _STEP_WORK
        ):
            return _LloydRun(data, batch, stopping)
    return LloydRun(data, batch, stopping)


@start_fuzzy.on("numba")
def fuzzy_run(data: DenseSource, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
    if _is_small(data) and data.n_rows * row_work(data, 4 * batch.shape[1]) < _CALL_WORK:
        return _FuzzyRun(data, batch, m, stopping)
    return start_fuzzy.definition(data, batch, m, stopping)
