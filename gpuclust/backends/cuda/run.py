"""A run that iterates on the device, and is looked at every few steps."""

from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.device import on_own_device
from gpuclust.backends.cuda.fuzzy import FuzzyPass
from gpuclust.backends.cuda.lloyd import FusedPass, lloyd_pass
from gpuclust.backends.cuda.packet import Packet
from gpuclust.backends.cuda.passes import Pass, costs_of, queue_assignment
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, WARP, lanes_for
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.steps.runs import Run, Status, Stopping, start_fuzzy, start_lloyd, total_variance

UPDATE_CENTERS = Kernel("update.cu", "update_centers", FLOATS)
CONCLUDE_STEP = Kernel("update.cu", "conclude_step")

STEPS_PER_LOOK = 8
"""A step queued after a start has ended costs only its launches."""
_PATH_BYTES = 1 << 24
# The update's one block adds up the ranges itself if that takes at most this many rounds of loads.
# Beyond that, another launch is faster.
_FEW_ROUNDS = 20
_BLOCK_VALUES, _MOST_BLOCKS = 1 << 13, 256
"""A block of the update moves about this many values. Each reads all the weights, so there are few."""
_FUSED_STEPS = 1 << 10
_EARLY_STEPS = 24
"""A look fetches the path of this many steps. The rest, if they were taken, cost another download."""


class DeviceRun(Run):
    """Keeps its state in one packet, so that a look is one download."""

    most_steps = STEPS_PER_LOOK

    def __init__(self, step: Pass, centers: np.ndarray, stopping: Stopping, assigns: bool = False) -> None:
        """If it `assigns`, the look that reaches `max_iter` also fetches what `assignment` returns."""
        super().__init__(step.data, centers, stopping)
        self.device_id, self.unit_length = step.data.device_id, step.data.space.unit_centers
        self._pass, (starts, k, d) = step, centers.shape
        # Reading a row, and adding it up, take about as long as 64 instructions a feature. Few blocks take as
        # long as those that would fill the GPU.
        busy = 0 if step.sums_by_label else step.ranges.rows * runtime.multiprocessors() / starts
        work = (step.work_per_row + 64 * starts * d) * max(step.data.n_rows, busy)
        most = min(self.most_steps, stopping.max_iter, step.data.work_per_wait / work)
        most = min(most, _PATH_BYTES / centers.nbytes) if stopping.keep_path else most
        # Streamed rows would be uploaded even for steps that are not taken.
        self._steps = 1 if step.data.resident is None else max(int(most), 1)
        self._state = Packet(
            counts=((2, starts), np.int64),
            thresholds=((starts,), np.float64),
            objectives=((self._steps * step.has_objective, starts), np.float64),
            costs=((2 * k * assigns,), np.float64),
            trail=((1 + self._steps * stopping.keep_path, *centers.shape), centers.dtype),
        )
        self._state.host.thresholds[:] = self.thresholds
        self._changed = True
        self._labels: DeviceArray | None = None

    @on_own_device
    def advance(self) -> None:
        host, device = self._state.host, self._state.device
        if self._changed:
            host.counts[0], host.counts[1], host.trail[0] = self.status, self.n_iter, self.centers
            self._state.upload(host.trail[0])
            self._changed = False
        running = np.flatnonzero(self.status == Status.RUNNING)
        left = max(1, self.stopping.max_iter - int(self.n_iter[running].min()))
        self._queue(min(self._steps, left))
        if device.costs is not None and left <= self._steps:
            self._labels = runtime.empty(self.data.n_rows, np.int32)
            queue_assignment(self._pass.data, device.trail[0], self._labels, device.costs)
        self._state.download(host.trail[: 1 + _EARLY_STEPS])
        taken = host.counts[1] - self.n_iter
        if self.stopping.keep_path and taken.max() > _EARLY_STEPS:
            self._state.download(host.trail[: 1 + taken.max()])
        for start in running.tolist():
            if self._pass.has_objective:
                self.objectives[start] += host.objectives[: taken[start], start].tolist()
            if self.stopping.keep_path:
                self.paths[start] += list(host.trail[1 : 1 + taken[start], start].copy())
        self.status[:], self.n_iter[:], self.centers[:] = host.counts[0], host.counts[1], host.trail[0]

    def assignment(self) -> tuple[Any, ClusterCosts]:
        if self._labels is None:
            return super().assignment()
        return self._labels, costs_of(self._state.host.costs)

    def _rule(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments that say how the centres move, and when they stop."""
        move = {"lanes": lanes_for(self.centers.shape[2]), "unit_length": self.unit_length}
        counts = self._state.device.counts
        stop = {"max_iter": min(self.stopping.max_iter, 1 << 62), "thresholds": self._state.device.thresholds}
        return move, stop | {"status": counts[0], "n_iter": counts[1]}

    def _queue(self, steps: int) -> None:
        step, (starts, k, d) = self._pass, self.centers.shape
        objectives, trail = self._state.device.objectives, self._state.device.trail
        (move, stop), n_ranges = self._rule(), step.ranges.count
        share = max(ceil_div(_BLOCK_VALUES, d), ceil_div(k, _MOST_BLOCKS))
        blocks = ceil_div(k, share)
        adds_ranges = n_ranges > 1 and ceil_div(step.width, WARP) * ceil_div(n_ranges, 64) <= _FEW_ROUNDS
        movements = runtime.empty((starts, blocks), np.float64) if blocks > 1 else None
        sums = {
            "partials": step.partials if adds_ranges else None,
            "n_ranges": n_ranges,
            "all_sums": step.sums,
        }
        arguments = (
            sums | move | stop | {"k": k, "d": d, "share": share, "batch": trail[0], "movements": movements}
        )
        for number in range(steps):
            step.run(arguments["batch"], stop["status"])
            if not adds_ranges:
                step.combine(stop["status"])
            path = trail[1 + number] if self.stopping.keep_path else None
            objective = objectives[number] if self._pass.has_objective else None
            UPDATE_CENTERS[step.dtype]((blocks, starts), THREADS, **arguments, path=path, objective=objective)
            if blocks > 1:
                CONCLUDE_STEP((1, starts), THREADS, movements=movements, count=blocks, **stop)

    def resume(self, start: int, centers: np.ndarray, may_converge: bool) -> None:
        super().resume(start, centers, may_converge)
        self._changed, self._labels = True, None

    def release(self) -> None:
        vars(self).pop("_pass", None)
        vars(self).pop("_state", None)
        self._labels = None


class FusedRun(DeviceRun):
    """Takes all the steps between two looks in one launch, which ends as soon as the starts have."""

    _pass: FusedPass
    most_steps = _FUSED_STEPS

    def _queue(self, steps: int) -> None:
        trail, (move, stop) = self._state.device.trail, self._rule()
        path = trail[1:] if self.stopping.keep_path else None
        self._pass.take_steps(trail[0], **move, **stop, steps=steps, path=path)


@start_lloyd.on("cuda")
def lloyd_run(data: DeviceSource, batch: np.ndarray, stopping: Stopping) -> DeviceRun:
    step = lloyd_pass(data, len(batch), batch.shape[1], repeats=stopping.max_iter > 1)
    in_one_launch = data.resident is not None and step.work_per_row * data.n_rows <= data.work_per_wait
    kind = FusedRun if isinstance(step, FusedPass) and in_one_launch else DeviceRun
    return kind(step, batch, stopping, assigns=stopping.then_assign and len(batch) == 1)


@total_variance.on("cuda")
def variance_in_one_look(data: DeviceSource) -> float:
    run = lloyd_run(
        data, np.zeros((1, 1, data.n_features), data.space.dtype), Stopping(1, 0, then_assign=True)
    )
    run.unit_length = False
    run.advance()
    costs = run.assignment()[1]
    return float(costs.cost[0] / costs.weight[0])


@start_fuzzy.on("cuda")
def fuzzy_run(data: DeviceSource, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
    return DeviceRun(FuzzyPass(data, len(batch), batch.shape[1], m), batch, stopping)
