"""The update-and-stop rule of Lloyd's algorithm and of fuzzy c-means, for a batch of starts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpuclust.backends.records import CenterSums, FuzzySums


class Status(IntEnum):
    """Where one start stands."""

    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    """A Lloyd step found an empty cluster and was not taken. The algorithm takes it and calls `resume`."""


@dataclass(frozen=True)
class Stopping:
    """When a start ends, and whether its path is kept."""

    max_iter: int
    threshold: float
    """Converged when the centres' summed squared movement is at most this. Negative: never."""
    keep_path: bool = False


def move_centers(centers: np.ndarray, sums: CenterSums, unit_length: bool) -> np.ndarray:
    """Return each cluster's mean, or its direction, in the centres' dtype. A cluster without one stays."""
    divisor = np.sqrt(np.einsum("...f,...f", sums.total, sums.total)) if unit_length else sums.weight
    if divisor.min() > 0:
        return (sums.total / divisor[..., None]).astype(centers.dtype, copy=False)
    moved, movable = centers.copy(), divisor > 0
    moved[movable] = sums.total[movable] / divisor[movable][:, None]
    return moved


class Run:
    """Moves a batch of starts, and freezes each as it ends.

    The attributes are host values that are current whenever `advance` has returned. A back end that
    iterates on a device overrides `advance` and `resume`.
    """

    def __init__(
        self,
        centers: np.ndarray,
        stopping: Stopping,
        unit_length: bool,
        step: Callable[[np.ndarray, np.ndarray], CenterSums],
    ) -> None:
        """`step(centers, starts)` returns the sums for the centres of the starts with those numbers."""
        self.centers = centers.copy()
        self.stopping = stopping
        self.unit_length = unit_length
        self.step = step
        self.n_iter = np.zeros(len(centers), np.int64)
        self.status = np.zeros(len(centers), np.int32)
        self.paths: list[list[np.ndarray]] = [[start] for start in centers]
        """Per start: the first centres and, with `keep_path`, those after each step."""
        self.objectives: list[list[float]] = [[] for _ in centers]
        """Per start of a fuzzy run: J at the centres that each step began with."""

    def advance(self) -> None:
        """Move every running start by at least one step, and return within a fraction of a second."""
        starts = (self.status == Status.RUNNING.value).nonzero()[0]
        before = self.centers[starts]
        sums = self.step(before, starts)
        after = move_centers(before, sums, self.unit_length)
        if isinstance(sums, FuzzySums):
            for start, objective in zip(starts, sums.objective.tolist(), strict=True):
                self.objectives[start].append(objective)
        elif sums.weight.min() <= 0:
            whole = sums.weight.min(axis=1) > 0
            self.status[starts[~whole]] = Status.STALLED
            starts, before, after = starts[whole], before[whole], after[whole]
        self._take_step(starts, before, after, self.stopping.threshold)

    def resume(self, start: int, centers: np.ndarray, may_converge: bool) -> None:
        """Count `centers` as the next step of a stalled start."""
        self.status[start] = Status.RUNNING
        threshold = self.stopping.threshold if may_converge else -1.0
        self._take_step(np.array([start]), self.centers[[start]], centers[None], threshold)

    def release(self) -> None:
        """Free what is kept for each row. The run has ended, and only its attributes are still needed."""

    def _take_step(self, starts: np.ndarray, before: np.ndarray, after: np.ndarray, threshold: float) -> None:
        change = np.subtract(after, before, dtype=np.float64)
        movements = np.einsum("skf,skf->s", change, change).tolist()
        self.centers[starts] = after
        for start, movement, centers in zip(starts.tolist(), movements, after, strict=True):
            self.n_iter[start] += 1
            if movement <= threshold:
                self.status[start] = Status.CONVERGED
            elif self.n_iter[start] >= self.stopping.max_iter:
                self.status[start] = Status.OUT_OF_STEPS
            if self.stopping.keep_path:
                self.paths[start].append(centers)
