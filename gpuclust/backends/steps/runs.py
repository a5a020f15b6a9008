"""Iteration: a run moves a batch of starts by an update rule until each one stops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gpuclust.backends.records import CenterSums, ClusterCosts, FarRows, FuzzySums
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.step import Composite, Step, starts_iteration
from gpuclust.backends.steps.centers import assign, center_sums, cluster_costs, farthest_rows
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.backends.steps.regrouping import assign_for_search


class Status(IntEnum):
    """Where one start stands."""

    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    """The update rule could not take a step. The algorithm takes it, and calls `resume`."""


@dataclass(frozen=True)
class Stopping:
    """When a start ends, and whether its path is kept."""

    max_iter: int
    threshold: Any
    """The summed squared movement of the centres at which all starts, or each, converge. Negative: never."""
    keep_path: bool = False
    then_assign: bool = False
    """Whether `Run.assignment` will be called, so that a GPU can queue it behind the steps."""


def move_centers(centers: np.ndarray, sums: CenterSums, unit_length: bool) -> np.ndarray:
    """Return each cluster's mean, or its direction, in the centres' dtype. A cluster without one stays."""
    sums = sums.completed(centers)
    divisor = np.sqrt(np.einsum("...f,...f", sums.total, sums.total)) if unit_length else sums.weight
    moved = np.divide(sums.total, np.where(divisor > 0, divisor, 1)[..., None], out=np.empty_like(centers))
    if divisor.min() <= 0:
        moved[divisor <= 0] = centers[divisor <= 0]
    return moved


class Update(NamedTuple):
    """What an update rule makes of the sums of some starts."""

    centers: np.ndarray
    stalled: np.ndarray | None = None
    """Which starts cannot take this step, if any."""
    objective: np.ndarray | None = None
    movement: np.ndarray | None = None
    """The centres' summed squared moves, if the rule has measured them on its way."""


def lloyd_update(centers: np.ndarray, sums: CenterSums, unit_length: bool) -> Update:
    """Move each centre to the mean of its rows. A start with an empty cluster stalls."""
    stalled = sums.weight.min(axis=1) <= 0 if sums.weight.min() <= 0 else None
    return Update(move_centers(centers, sums, unit_length), stalled)


def fuzzy_update(centers: np.ndarray, sums: FuzzySums, unit_length: bool) -> Update:
    """Move each centre to the mean of all rows, weighted by their memberships."""
    return Update(move_centers(centers, sums, unit_length), objective=sums.objective)


class Run(ABC):
    """Moves a batch of starts, and freezes each as it ends. The attributes are current after `advance`."""

    def __init__(self, data: Source, centers: np.ndarray, stopping: Stopping) -> None:
        self.data, self.centers, self.stopping = data, centers.copy(), stopping
        self.n_iter = np.zeros(len(centers), np.int64)
        self.status = np.zeros(len(centers), np.int32)
        given = stopping.threshold
        self.thresholds: list[float] = (
            given.tolist() if isinstance(given, np.ndarray) else [given] * len(centers)
        )
        self.paths: list[list[np.ndarray]] = [[start] for start in centers]
        """Per start: the first centres and, with `keep_path`, those after each step."""
        self.objectives: list[list[float]] = [[] for _ in centers]
        """Per start, if the rule has an objective: its value at the centres that each step began with."""

    @abstractmethod
    def advance(self) -> None:
        """Move every running start by at least one step, and return within a fraction of a second."""

    def stalled_sums(self, start: int) -> CenterSums:
        """Return the `center_sums` at which a start has stalled, for the caller to change."""
        return self.data.run(center_sums, self.centers[start, None])

    def stalled_far_rows(self, start: int, count: int) -> FarRows:
        """Return the `farthest_rows` from a stalled start's centres."""
        return self.data.run(farthest_rows, self.centers[start], count)

    def resume(self, start: int, centers: np.ndarray, may_converge: bool) -> None:
        """Count `centers` as the next step of a stalled start."""
        self.status[start] = Status.RUNNING
        self._take_step(np.array([start]), centers[None], may_converge)

    def finish(self, start: int, centers: np.ndarray, order: np.ndarray) -> tuple[PerRow, ClusterCosts]:
        """End on an assignment to `centers`, which are ``self.centers[start][order]`` but for rounding."""
        self.release()
        return self.data.run(assign, centers)

    def assignment(self) -> tuple[Any, ClusterCosts]:
        """Return `assign_for_search` for the centres at which the first start has ended."""
        self.release()
        return self.data.run(assign_for_search, self.centers[0])

    def release(self) -> None:  # noqa: B027
        """Free what is kept for each row. The run has ended, and only its attributes are still needed."""

    def _take_step(
        self, starts: np.ndarray, after: np.ndarray, may_converge: bool, moves: Any = None
    ) -> None:
        if moves is None:
            change = np.subtract(after, self.centers[starts], dtype=np.float64)
            moves = np.einsum("skf,skf->s", change, change)
        for start, movement, centers in zip(starts.tolist(), moves.tolist(), after, strict=True):
            self._record_steps(start, (centers,), 1, movement if may_converge else math.nan)

    def _record_steps(self, start: int, path: Any, count: int, movement: float) -> None:
        """Count some steps. `path` ends on the last one's centres, and with `keep_path` it has them all."""
        self.centers[start] = path[-1]
        self.n_iter[start] += count
        if movement <= self.thresholds[start]:
            self.status[start] = Status.CONVERGED
        elif self.n_iter[start] >= self.stopping.max_iter:
            self.status[start] = Status.OUT_OF_STEPS
        if self.stopping.keep_path:
            self.paths[start].extend(path)


class HostRun(Run):
    """Applies an update rule on the host to what `accumulate(centers, starts)` returns for some starts."""

    def __init__(
        self, data: Source, centers: np.ndarray, stopping: Stopping, accumulate: Callable, update: Callable
    ) -> None:
        super().__init__(data, centers, stopping)
        self.accumulate, self.update = accumulate, update

    def advance(self) -> None:
        starts = (self.status == Status.RUNNING.value).nonzero()[0]
        before = self.centers[starts]
        record = self.accumulate(before, starts)
        after, stalled, objective, moves = self.update(before, record, self.data.space.unit_centers)
        if objective is not None:
            for start, value in zip(starts, objective.tolist(), strict=True):
                self.objectives[start].append(value)
        if stalled is not None:
            self.status[starts[stalled]] = Status.STALLED
            starts, after, moves = starts[~stalled], after[~stalled], None
        self._take_step(starts, after, True, moves)


@starts_iteration
@Composite
def start_lloyd(data: Source, batch: np.ndarray, stopping: Stopping) -> Run:
    """Begin Lloyd's algorithm."""
    return HostRun(data, batch, stopping, lambda centers, _: data.run(center_sums, centers), lloyd_update)


@starts_iteration
@Composite
def start_fuzzy(data: Source, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
    """Begin fuzzy c-means."""
    return HostRun(data, batch, stopping, lambda centers, _: data.run(fuzzy_sums, centers, m), fuzzy_update)


@Composite
def total_variance(data: Source) -> float:
    """Return the weighted mean squared distance of the rows from their mean."""
    origin = np.zeros((1, 1, data.n_features), data.space.dtype)
    costs = data.run(cluster_costs, move_centers(origin, data.run(center_sums, origin), unit_length=False))
    return float(costs.cost.sum() / costs.weight.sum())


@Step
def starts_per_batch(data: Source, k: int) -> int:
    """Return how many starts to iterate together. That saves Python's overhead, which small data notices."""
    return max(1, min((1 << 20) // (k * data.n_features), (1 << 18) // (k * data.n_rows)))
