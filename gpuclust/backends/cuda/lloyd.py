"""The passes that make a step of Lloyd's algorithm on a GPU. Each sums, per cluster, Σ w x and then Σ w."""

from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime, screen
from gpuclust.backends.cuda.passes import SCREENED_CENTERS, Pass, assign_block, screens_labels
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel
from gpuclust.backends.cuda.screen import Frame, Halves
from gpuclust.backends.cuda.screened_labels import CHUNK_ROWS, LIST_BYTES, ScreenedLabels, row_work
from gpuclust.backends.cuda.shapes import MOST_RANGES, POINTS, SIZES, THREADS, TILES, Ranges, Shape, Table
from gpuclust.backends.cuda.slices import slice_length
from gpuclust.backends.cuda.source import Block, DeviceSource

LLOYD_STEPS = Kernel("lloyd.cu", "lloyd_steps", FLOATS, TILES + POINTS, (True, False))

_UPDATE_BYTES = 8 * (THREADS + SIZES.WARP) + 32
"""The shared memory of ``update.cuh`` and ``phases.cuh``."""
_SUMS_ONLY = dict.fromkeys(("counters", "all_sums", "n_iter", "path", "thresholds")) | dict.fromkeys(
    ("lanes", "unit_length", "max_iter", "steps"), 1
)


def lloyd_pass(data: DeviceSource, starts: int, k: int, repeats: bool = False) -> Pass:
    """Return the pass for this shape. One that `repeats` may keep what makes the next one cheaper."""
    n, d = data.n_rows, data.n_features
    shape = Shape.of(d, k, data.space.dtype.itemsize)
    table = Table.fitting(
        k, d, data.weights is not None, shape.staging_bytes + 4 * shape.rows + _UPDATE_BYTES
    )
    # The shape alone chooses how the rows are summed, so the bits are the same with and without tensor cores.
    suits_screen = k > SCREENED_CENTERS and screen.suits(n, k, d)
    # A block's range has to end soon, and with very many centres its sums would then outweigh its rows.
    most_rows = slice_length(data.space.dtype, shape.work_per_row(d, k), shape.rows)
    if table and not suits_screen and (n <= MOST_RANGES * most_rows or 16 * k <= most_rows):
        return FusedPass(data, starts, k, table)
    if (
        repeats
        and data.spans is None
        and data.resident is not None
        and screens_labels(n, k, d, data.space.dtype, repeats)
    ):
        kept = n * (Halves.row_bytes(d) + 12 * starts) + min(n, CHUNK_ROWS) * LIST_BYTES
        if 2 * kept <= runtime.free_bytes():
            return BoundedPass(data, starts, k)
    return LloydPass(data, starts, k)


class FusedPass(Pass):
    """One kernel assigns and sums, where the sums fit shared memory. It can also take whole steps."""

    def __init__(self, data: DeviceSource, starts: int, k: int, table: Table) -> None:
        super().__init__(data, starts, k, k * (data.n_features + 1))
        self.table = table

    def _cut(self, sizes: tuple[int, int, int, int], row_work: float) -> Ranges:
        # One block does all the work on a range, and must end soon on the slowest card.
        return Ranges.of(*sizes, most_rows=slice_length(self.dtype, row_work))

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        self._launch(block, batch, status, _SUMS_ONLY)

    def take_steps(self, batch: DeviceArray, status: DeviceArray, **rule: Any) -> None:
        """Take ``rule["steps"]`` steps on resident rows in one launch, or fewer if the starts end."""
        block = next(self.data.blocks())
        rule |= {"counters": runtime.zeros(2 * self.starts, np.int32), "all_sums": self.sums}
        self._launch(block, batch, status, rule)

    def _launch(self, block: Block, batch: DeviceArray, status: Any, rule: Any) -> None:
        launch = LLOYD_STEPS[self.dtype, self.shape.code, block.weights is not None]
        launch(
            self._grid(block),
            THREADS,
            **self._arguments(block, block.rows, status),
            **vars(self.table),
            batch=batch,
            **rule,
        )


class LloydPass(Pass):
    """Labels a block of rows, and then sums it by label."""

    scratch_per_row, sums_by_label = 4, True

    def __init__(self, data: DeviceSource, starts: int, k: int) -> None:
        super().__init__(data, starts, k, k * (data.n_features + 1))

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        labels = runtime.empty((self.starts, block.size), np.int32)
        assign_block(block, batch, labels, None, status)
        self._sum_by_label(block, block.rows, labels, status)


class BoundedPass(LloydPass):
    """Keeps resident rows' float16 copy, labels and bounds. It sums only where a label has changed."""

    def __init__(self, data: DeviceSource, starts: int, k: int) -> None:
        super().__init__(data, starts, k)
        self.work_per_row = starts * row_work(k, data.n_features) / runtime.slowdown(self.dtype)
        self.labels = runtime.empty((starts, data.n_rows), np.int32)
        self.screens: list[ScreenedLabels] = []
        self._changed, self._stamp = runtime.zeros((starts, self.ranges.count, k), np.int32), 0

    def run(self, batch: DeviceArray, status: DeviceArray | None = None) -> None:
        block = next(self.data.blocks())
        if not self.screens:
            halves = Halves(block.rows, Frame.around(batch[0]))
            self.screens = [ScreenedLabels(block.rows, halves, centers, move=True) for centers in batch]
        for start, labeller in enumerate(self.screens):
            marks = {"changed": self._changed[start], "range_rows": self.ranges.rows, "stamp": self._stamp}
            frozen = None if status is None else status[start : start + 1]
            labeller.label(batch[start], self.labels[start], frozen, **marks if self._stamp else {})
        # At first every entry equals the stamp, so all sums are made.
        self._sum_by_label(block, block.rows, self.labels, status, self._changed, self._stamp)
        self._stamp += 1
