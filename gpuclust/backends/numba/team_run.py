"""The base of runs whose steps follow one another in a kernel, as Python takes longer than a short pass."""

from abc import abstractmethod
from typing import Any

import numpy as np

from gpuclust.backends.dense import FREE_BYTES
from gpuclust.backends.numba import update
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK
from gpuclust.backends.numba.jit import called, helper
from gpuclust.backends.numba.team import run_team
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Run, Status, Stopping
from gpuclust.host.threads import split_rows

# Work is counted as in `centers`.
STEP_WORK = 2_000_000
"""What Python, the wait for threads and keeping bounds add to a step outside a team."""
CALL_WORK = 200_000_000
"""More would keep Ctrl-C waiting."""
_TASK_WORK, _MOST_TASKS = 40_000, 64
_TABLE_VALUES = 1 << 19
"""In the sums of all tasks."""
TAKEN, MOVEMENT, STALLED, PHASE = range(4)
"""The cells of `progress`. The last is the kernel's own, and begins as 0."""

_move_centers = called(update.move_centers)


@helper
def clear(values: np.ndarray) -> None:
    """Fill an array with zeros."""
    for at in range(values.size):
        values.flat[at] = 0


@helper
def merge_parts(parts: np.ndarray, k: int) -> None:
    """Add the first `k` rows of the later tasks' tables to those of the first, in order."""
    for task in range(1, len(parts)):
        for row in range(k):
            ours, theirs = parts[0, row], parts[task, row]
            for at in range(len(ours)):
                ours[at] += theirs[at]


@helper
def latest(path: np.ndarray, progress: np.ndarray) -> int:
    """Return the place of the latest centres. A path that is not kept has two places, which take turns."""
    return int(progress[TAKEN]) % len(path)


@helper
def stalls(weights: np.ndarray, progress: np.ndarray) -> bool:
    """Return whether a cluster is empty, and note that."""
    for weight in weights:
        progress[STALLED] += weight <= 0
    return progress[STALLED] > 0


@helper
def take_step(
    totals: np.ndarray, weights: np.ndarray, rule: Any, path: np.ndarray, progress: np.ndarray
) -> bool:
    """Add the clusters' means to the path, and return whether to go on."""
    (threshold, most, unit_length), before = rule, path[latest(path, progress)]
    progress[TAKEN] += 1
    progress[MOVEMENT] = _move_centers(totals, weights, before, path[latest(path, progress)], unit_length)
    return progress[MOVEMENT] > threshold and progress[TAKEN] < most


def is_small(data: Source) -> bool:
    """Return whether dense working rows are in memory however the user holds them, so that bits agree."""
    return data.values.size * data.space.dtype.itemsize <= FREE_BYTES


def suits_team(data: Source, k: int, row_work: float) -> bool:
    """Return whether data `is_small`, with steps that are short, and sums that leave room for many tasks."""
    return is_small(data) and data.n_rows * row_work < CALL_WORK and 8 * k * data.n_features <= _TABLE_VALUES


def useful_members(work: float, most_rounds: int) -> int:
    """Return how many threads repay their waking, given a round's `work`. A run often ends after a few."""
    return 1 + int(work * min(most_rounds, 8) / (2 * LEAST_RANGE_WORK))


def task_edges(n_rows: int, row_work: float, least_rows: int) -> np.ndarray:
    """Return where the tasks' rows begin, and last where they end."""
    spans = split_rows(n_rows, int(max(_TASK_WORK / row_work, n_rows / _MOST_TASKS, least_rows)))
    return np.array([0] + [span.stop for span in spans])


def task_tables(n_rows: int, row_work: float, k: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `task_edges`, and room for each task's sums. A task outweighs them, as one thread merges all."""
    edges = task_edges(n_rows, row_work, max(min(32 * k, 256), n_rows * k * columns // _TABLE_VALUES))
    return edges, np.empty((len(edges) - 1, k + 8, columns))  # the spare rows keep cache lines apart


class TeamRun(Run):
    """Takes the starts one after another. A step has `tasks` tasks, and costs about `work`."""

    def __init__(self, data: Source, batch: np.ndarray, stopping: Stopping, work: float, tasks: int) -> None:
        super().__init__(data, batch, stopping)
        self.work, self.tasks, self.states = work, tasks, list[Any]()
        """`states` has what each start keeps between calls."""

    @abstractmethod
    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        """Work as a member of the team. `steps` are the last three arguments of `take_step`."""

    def most_steps(self, start: int) -> int:
        """Return how many steps one call may take."""
        affordable = 1 + int(CALL_WORK / (self.work + _TASK_WORK) / len(self.centers))
        return min(self.stopping.max_iter - int(self.n_iter[start]), affordable, 512)

    def advance(self) -> None:
        for start in (self.status == Status.RUNNING.value).nonzero()[0].tolist():
            self.take_steps(start, self.most_steps(start))

    def take_steps(self, start: int, most: int) -> int:
        """Take up to `most` steps, and return how many."""
        centers, progress, keep_path = self.centers[start], np.zeros(4), self.stopping.keep_path
        path = np.empty((most + 1 if keep_path else 2, *centers.shape), centers.dtype)
        path[0], rule = centers, (float(self.thresholds[start]), most, self.data.space.unit_centers)
        members = useful_members(self.work, most)
        run_team(lambda board, home: self.join(start, board, home, rule, path, progress), self.tasks, members)
        if taken := int(progress[TAKEN]):
            steps = path[1 : taken + 1].copy() if keep_path else path[taken % 2, None]
            self._record_steps(start, steps, taken, progress[MOVEMENT])
        if progress[STALLED]:
            self.status[start] = Status.STALLED
        return taken

    def release(self) -> None:
        self.states.clear()
