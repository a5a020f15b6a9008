"""A run that iterates on the device, and is looked at every few steps."""

import math
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.device import on_own_device
from gpuclust.backends.cuda.fuzzy import FuzzyPass
from gpuclust.backends.cuda.passes import LloydPass, Pass
from gpuclust.backends.cuda.runtime import FLOATS, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, WARP, lanes_for
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.steps.runs import Run, Status, Stopping, start_fuzzy, start_lloyd

UPDATE_CENTERS = Kernel("update.cu", "update_centers", FLOATS)

STEPS_PER_LOOK = 8
"""A step queued after a start has ended costs only its launches."""
_PATH_BYTES = 1 << 24
# The update's one block adds up the ranges itself if that takes at most this many rounds of loads.
# Beyond that, another launch is faster.
_FEW_ROUNDS = 20


class DeviceRun(Run):
    """Keeps its state in one buffer, so that a look is one download."""

    def __init__(self, step: Pass, centers: np.ndarray, stopping: Stopping) -> None:
        super().__init__(step.data, centers, stopping)
        self.device_id = step.data.device_id
        self._pass = step
        affordable = min(
            step.data.work_per_wait / (step.work_per_row * step.data.n_rows), _PATH_BYTES / centers.nbytes
        )
        # Streamed rows would be uploaded even for steps that are not taken.
        self._steps = 1 if step.data.resident is None else int(min(max(affordable, 1), STEPS_PER_LOOK))
        starts = len(centers)
        self._fields: list[tuple[tuple[int, ...], np.dtype]] = [
            ((2, starts), np.dtype(np.int64)),
            ((self._steps, starts), np.dtype(np.float64)),
            ((1 + self._steps * stopping.keep_path, *centers.shape), centers.dtype),
        ]
        n_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._fields)
        self._mirror = np.zeros(n_bytes, np.uint8)
        self._state = runtime.empty(n_bytes, np.uint8)
        self._changed = True

    def _split(self, state: Any) -> list[Any]:
        """Return views of the statuses and step counts, the objectives, and the centres and their path."""
        views, offset = [], 0
        for shape, dtype in self._fields:
            end = offset + math.prod(shape) * dtype.itemsize
            views.append(state[offset:end].view(dtype).reshape(shape))
            offset = end
        return views

    @on_own_device
    def advance(self) -> None:
        counts, objectives, trail = self._split(self._mirror)
        if self._changed:
            counts[0], counts[1], trail[0] = self.status, self.n_iter, self.centers
            runtime.upload_into(self._state, self._mirror)
            self._changed = False
        running = np.flatnonzero(self.status == Status.RUNNING)
        self._queue(min(self._steps, max(1, self.stopping.max_iter - int(self.n_iter[running].min()))))
        runtime.download(self._state, self._mirror)
        for start, taken in zip(running.tolist(), (counts[1] - self.n_iter)[running].tolist(), strict=True):
            if self._pass.has_objective:
                self.objectives[start] += objectives[:taken, start].tolist()
            if self.stopping.keep_path:
                self.paths[start] += list(trail[1 : 1 + taken, start].copy())
        self.status[:], self.n_iter[:], self.centers[:] = counts[0], counts[1], trail[0]

    def _queue(self, steps: int) -> None:
        step, (starts, k, d) = self._pass, self.centers.shape
        counts, objectives, trail = self._split(self._state)
        status, n_iter, batch = counts[0], counts[1], trail[0]
        n_ranges = step.ranges.count
        adds_ranges = n_ranges > 1 and ceil_div(step.width, WARP) * ceil_div(n_ranges, 64) <= _FEW_ROUNDS
        threads = THREADS if step.width <= 4096 else 1024
        sums = {
            "partials": step.partials if adds_ranges else None,
            "n_ranges": n_ranges,
            "all_sums": step.sums,
        }
        shape = {"k": k, "d": d, "lanes": lanes_for(d), "unit_length": step.data.space.unit_centers}
        rule = {"max_iter": min(self.stopping.max_iter, 1 << 62), "threshold": self.stopping.threshold}
        arguments = sums | shape | rule | {"status": status, "n_iter": n_iter, "batch": batch}
        for number in range(steps):
            step.run(batch, status)
            if not adds_ranges:
                step.combine(status)
            path = trail[1 + number] if self.stopping.keep_path else None
            objective = objectives[number] if self._pass.has_objective else None
            UPDATE_CENTERS[step.dtype]((1, starts), threads, **arguments, path=path, objective=objective)

    def resume(self, start: int, centers: np.ndarray, may_converge: bool) -> None:
        super().resume(start, centers, may_converge)
        self._changed = True

    def release(self) -> None:
        vars(self).pop("_pass", None)
        vars(self).pop("_state", None)


@start_lloyd.on("cuda")
def lloyd_run(data: DeviceSource, batch: np.ndarray, stopping: Stopping) -> Run:
    return DeviceRun(LloydPass(data, *batch.shape[:2]), batch, stopping)


@start_fuzzy.on("cuda")
def fuzzy_run(data: DeviceSource, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
    return DeviceRun(FuzzyPass(data, len(batch), batch.shape[1], m), batch, stopping)
