"""FLAME's memberships on a GPU: the host code of ``flame_memberships.cu``."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS
from gpuclust.backends.cuda.slices import sub_grids
from gpuclust.backends.steps.memberships import (
    BLOCK_COLUMNS,
    LEAST_RESIDUAL,
    Corrections,
    MembershipSolver,
    MembershipSystem,
    membership_solver,
)

EXTEND_WALKS = Kernel("flame_memberships.cu", "extend_walks")
UPDATE_MEMBERSHIPS = Kernel("flame_memberships.cu", "update_memberships")
FIND_UNSETTLED = Kernel("flame_memberships.cu", "find_unsettled")

_BATCH_BYTES = 1 << 31
"""What a batch of columns needs if they reach every row."""
_SLOW_STEPS = 4096
"""If half of some row's walks last longer than this, sweeps are too slow."""
_WORK_PER_CHECK = 5e11
"""Half a second on a slow GPU. It is the same on all, as the number of sweeps decides the last bits."""
_EDGE_WORK = 100
"""The instructions that take as long as gathering one value."""


@membership_solver.on("cuda")
class SweepSolver(MembershipSolver):
    """Sweeps the patches that the columns reach. Very slow walks are left to the host's direct solver."""

    threaded = False

    def __init__(self, system: MembershipSystem) -> None:
        super().__init__(system)
        n, count = system.neighbors.shape
        self._width = min(BLOCK_COLUMNS, 1 << (system.n_columns - 1).bit_length())
        self.batch_columns = BLOCK_COLUMNS * int(np.clip(_BATCH_BYTES // (16 * BLOCK_COLUMNS * n), 1, 4096))
        stride = count if len(system.weights) > 1 else 0
        self._graph = {
            "neighbors": system.neighbors,
            "weights": system.weights,
            "weight_stride": stride,
            "n": n,
            "count": count,
        }
        self._work_per_wait = runtime.work_per_wait(np.dtype(np.float32))
        self._longest_walk = self._bound_lengths()

    @cached_property
    def _host_solver(self) -> MembershipSolver:
        system = self.system
        neighbors, weights, initial = map(
            runtime.download, (system.neighbors, system.weights, system.initial_column)
        )
        return MembershipSolver(MembershipSystem(neighbors, weights, initial, system.n_columns))

    def _sweeps_between_checks(self, done: int, cells: int) -> int:
        """Check ever more rarely, as each check makes the host wait."""
        affordable = int(_WORK_PER_CHECK / (_EDGE_WORK * cells * self.system.neighbors.shape[1]))
        return max(1, min(8 + done // 4, affordable))

    def _launch(self, kernel: Kernel, n_patches: int, threads: int, /, **arguments: Any) -> None:
        """Launch a kernel with a block a patch."""
        work = _EDGE_WORK * SIZES.STRETCH * self._width * self.system.neighbors.shape[1]
        for (part,) in sub_grids(self._work_per_wait, work, n_patches):
            kernel(len(part), threads, first_block=part.start, **arguments)

    def _bound_lengths(self) -> float | None:
        n, steps = len(self.system.initial_column), 0
        before, after = runtime.zeros(n, np.float64), runtime.empty(n, np.float64)
        while steps < _SLOW_STEPS:
            unsettled, sweeps = runtime.zeros(1, np.int32), self._sweeps_between_checks(steps, n)
            for sweep in range(1, sweeps + 1):
                flag = unsettled if sweep == sweeps else None
                EXTEND_WALKS(
                    ceil_div(n, THREADS), THREADS, **self._graph, before=before, after=after, unsettled=flag
                )
                before, after = after, before
            steps += sweeps
            if not runtime.download(unsettled)[0]:
                return 2 * float(before.max())
        return None

    def corrections(self, columns: range, error: float, floor: float) -> list[Corrections]:
        if self._longest_walk is None or error / self._longest_walk < 10 * LEAST_RESIDUAL:
            return [
                piece.moved(runtime.upload) for piece in self._host_solver.corrections(columns, error, floor)
            ]
        n, width = len(self.system.initial_column), self._width
        n_patches = ceil_div(n, SIZES.STRETCH) * ceil_div(len(columns), width)
        system = self._graph | {
            "initial": self.system.initial_column,
            "first_column": columns.start,
            "width": width,
        }
        wanted, slot_of = (runtime.zeros(n_patches, np.int32) for _ in range(2))
        values, patches, done = None, None, 0
        while True:
            unsettled, limit = runtime.zeros(1, np.int32), error / self._longest_walk
            state = {"slot_of": slot_of, "values": values, "wanted": wanted, "unsettled": unsettled}
            self._launch(FIND_UNSETTLED, n_patches, SIZES.STRETCH, **system, **state, limit=limit)
            del state
            if not runtime.download(unsettled)[0]:
                break
            patches = runtime.cupy().flatnonzero(wanted)
            threads = min(THREADS, SIZES.STRETCH * width)
            sweep = partial(
                self._launch, UPDATE_MEMBERSHIPS, len(patches), threads, **system, patches=patches
            )
            grown, new_slot_of = runtime.empty((len(patches), SIZES.STRETCH, width), float), slot_of.copy()
            sweep(slot_of=slot_of, before=values, new_slot_of=new_slot_of, after=grown)
            values, slot_of = grown, new_slot_of
            spare, sweeps = runtime.empty(values.shape, float), self._sweeps_between_checks(done, values.size)
            for _ in range(sweeps):
                sweep(slot_of=slot_of, before=values, new_slot_of=None, after=spare)
                values, spare = spare, values
            done += sweeps
            del grown, spare
        if patches is None:
            return []
        return [self._above(floor, values, patches, columns.start)]

    def _above(self, floor: float, values: DeviceArray, patches: DeviceArray, first: int) -> Corrections:
        """Return the patches' values that differ from the initial guess by more than `floor`."""
        initial, width = self.system.initial_column, self._width
        block, stretch = np.divmod(patches, ceil_div(len(initial), SIZES.STRETCH))
        rows = stretch[:, None] * SIZES.STRETCH + np.arange(SIZES.STRETCH, like=patches)
        columns = block[:, None] * width + np.arange(first, first + width, like=patches)
        # Places past the last row hold 0, and no column is their guess.
        guess = np.where(rows < len(initial), initial.take(np.minimum(rows, len(initial) - 1)), -1)
        values -= guess[:, :, None] == columns[:, None]
        kept = np.flatnonzero((values > floor) | (values < -floor))
        kept = kept.take(np.argsort(rows.take(kept // width), kind="stable"))
        found, sizes = np.unique(rows.take(kept // width), return_counts=True)
        column = columns[kept // (SIZES.STRETCH * width), kept % width]
        return Corrections(found, sizes, column.astype(np.int32), values.take(kept))
