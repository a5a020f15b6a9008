"""One pass over the rows for a batch of starts: the launches, and the partial sums that they leave."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.direct_labels import label_directly
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.screen_probe import screen_pays
from gpuclust.backends.cuda.screened_labels import blocks_end_soon, label_by_screen
from gpuclust.backends.cuda.shapes import SIZES, THREADS, WARP, Ranges, Shape, Table
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import PerRow

SUM_IN_TABLE = Kernel("label_sums.cu", "sum_in_table", FLOATS, (True, False))
SUM_BY_WARPS = Kernel("label_sums.cu", "sum_by_warps", FLOATS, (True, False))
COMBINE_RANGES = Kernel("update.cu", "combine_ranges")

SCANNING_TASKS = 512
"""Each scans all labels, at about 12 instructions a label. For more, sorting the labels costs less."""
SCREENED_CENTERS = 32
"""With no more, the direct kernel waits on memory. Rounding the rows for one use needs twice as many."""
MOST_STARTS = 65_535
"""The limit of a grid's second and third dimensions."""
ROW_TERM_BYTES = 20
"""A label and two doubles."""

Terms = Callable[[Block], tuple[DeviceArray, DeviceArray]]


def screens_labels(n: int, k: int, n_features: int, dtype: np.dtype, repeats: bool = False) -> bool:
    """Return whether the tensor-core screen should label these rows."""
    enough = k > SCREENED_CENTERS * (1 if repeats else 2)
    return enough and screen_pays(n, k, n_features) and blocks_end_soon(k, n_features, dtype)


def assign_block(
    block: Block, batch: DeviceArray, labels: DeviceArray, costs: DeviceArray | None, status: Any = None
) -> None:
    """Write (starts, n) labels and, if wanted, the squared distances to those centres."""
    if block.spans is None and screens_labels(block.size, batch.shape[1], batch.shape[2], batch.dtype):
        label_by_screen(block.rows, batch, labels, costs)
    else:
        label_directly(block, batch, labels, costs, status)


class Pass(ABC):
    """Sums `width` values for each start. It can be run again and again, and never waits on small data."""

    scratch_per_row = 0
    """Bytes that `add` allocates for a row and a start."""
    finds_distances = True
    has_objective = False
    """Whether the last sum is the objective, and the others are of offsets from the centres."""
    sums_by_label = False
    """Whether `add` labels the rows in launches of its own, and many blocks then share a range's sums."""

    def __init__(self, data: DeviceSource, starts: int, k: int, width: int) -> None:
        self.data, self.starts, self.k, self.width = data, starts, k, width
        self.dtype = data.space.dtype
        self.shape = Shape.of(data.n_features, k, self.dtype.itemsize)
        row_work = self.shape.work_per_row(data.n_features, k) if self.finds_distances else 0.0
        self.work_per_row = starts * row_work
        sizes = data.n_rows, data.n_features * self.dtype.itemsize, width, self.shape.rows
        # A table in a stack is one range, so that its sums do not depend on the others.
        self.ranges = self._cut(sizes, row_work) if data.spans is None else Ranges(data.n_rows, 1)
        self.partials = runtime.empty((starts, self.ranges.count, width), np.float64)
        self.sums = self.partials if self.ranges.count == 1 else runtime.empty((starts, width), np.float64)

    def _cut(self, sizes: tuple[int, int, int, int], row_work: float) -> Ranges:
        # Where blocks share a range, a few fill the GPU, and their sums should cost little beside the rows.
        return Ranges.of(*sizes, share=8 if self.sums_by_label else 2)

    @abstractmethod
    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        """Write the partial sums of a block's ranges, for the starts that are running."""

    def run(self, batch: DeviceArray, status: DeviceArray | None = None) -> None:
        """Fill `partials`."""
        scratch = self.starts * self.scratch_per_row
        for block in self.data.blocks(self.ranges.rows, scratch, self.work_per_row):
            self.add(block, batch, status)

    def combine(self, status: DeviceArray | None = None) -> None:
        """Add up `partials` into `sums`."""
        if self.ranges.count > 1:
            grid = (ceil_div(self.width, WARP), self.starts)
            partials = {"partials": self.partials, "n_ranges": self.ranges.count, "width": self.width}
            COMBINE_RANGES(grid, THREADS, **partials, status=status, sums=self.sums)

    def leave_sums_in(self, sums: DeviceArray) -> None:
        """Use the caller's array as `sums`."""
        self.partials, self.sums = sums if self.partials is self.sums else self.partials, sums

    def totals(self) -> np.ndarray:
        """Return the (starts, width) sums over all ranges, on the host."""
        self.combine()
        return runtime.download(self.sums).reshape(self.starts, self.width)

    def totals_for(self, batch: np.ndarray) -> np.ndarray:
        """Make the pass for centres on the host, and return `totals`."""
        self.run(runtime.upload(batch, self.dtype))
        return self.totals()

    def _grid(self, block: Block) -> tuple[int, int]:
        return ceil_div(block.size, self.ranges.rows), self.starts

    def _arguments(self, block: Block, values: DeviceArray, status: DeviceArray | None) -> dict[str, Any]:
        """Return the arguments that every summing kernel takes."""
        rows = {
            "rows": values,
            "weights": block.weights,
            "n": block.size,
            "d": values.shape[-1],
            "spans": block.spans,
        }
        ranges = {"range_rows": self.ranges.rows, "first_range": block.start // self.ranges.rows}
        sums = {"partials": self.partials, "n_ranges": self.ranges.count, "status": status, "k": self.k}
        return rows | ranges | sums

    def _sum_by_label(
        self,
        block: Block,
        values: DeviceArray,
        labels: DeviceArray,
        status: Any,
        changed: DeviceArray | None = None,
        stamp: int = 0,
    ) -> None:
        """Sum (n, d) or (starts, n, d) values. Sums whose entry in `changed` is not `stamp` may be left."""
        d, grid, weighted = values.shape[-1], self._grid(block), block.weights is not None
        stride = block.size * d * (values.ndim == 3)
        arguments = self._arguments(block, values, status) | {"start_stride": stride, "labels": labels}
        table = Table.fitting(self.k, d, weighted, 0)
        # A thread serves one column of the table, and a lane of a warp one feature. The busier way wins.
        if table and table.groups * (d + weighted) >= (WARP if d < WARP else THREADS // 2):
            SUM_IN_TABLE[self.dtype, weighted](grid, THREADS, **arguments, **vars(table))
            return
        held, tasks = _warp_tasks(self.k, d)
        arguments |= {"held": held, "changed": changed, "stamp": stamp, "order": None, "bounds": None}
        if tasks > SCANNING_TASKS and block.spans is None:
            arguments |= self._sorted_by_label(block, labels)
        layers = min(ceil_div(tasks, THREADS // WARP), MOST_STARTS)
        SUM_BY_WARPS[self.dtype, weighted]((*grid, layers), THREADS, **arguments)

    def _sorted_by_label(self, block: Block, labels: DeviceArray) -> dict[str, DeviceArray]:
        """Return the `order` and `bounds` of ``sum_by_warps``."""
        cupy, ranges = runtime.cupy(), ceil_div(block.size, self.ranges.rows)
        keys = cupy.arange(block.size) // self.ranges.rows + ranges * cupy.arange(self.starts)[:, None]
        # The labels of a start that has ended were never written.
        keys = (keys * self.k + labels.reshape(self.starts, -1) % self.k).ravel()
        order = cupy.argsort(keys)
        bounds = cupy.searchsorted(keys.take(order), cupy.arange(self.starts * ranges * self.k + 1))
        return {"order": order, "bounds": bounds}


def _warp_tasks(k: int, n_features: int) -> tuple[int, int]:
    """Return how many labels a warp of ``sum_by_warps`` holds, and how many warps' work a range is."""
    features = SIZES.SLAB * WARP
    slabs = ceil_div(n_features, features)
    held = min(SIZES.WARP_CELLS // (min(n_features, features) + 1), ceil_div(k * slabs, THREADS // WARP))
    return held, ceil_div(k, held) * slabs


class CostPass(Pass):
    """Per cluster: the cost, then Σ w."""

    sums_by_label = True

    def __init__(self, data: DeviceSource, starts: int, k: int) -> None:
        super().__init__(data, starts, k, 2 * k)
        self.scratch_per_row = 4 + self.dtype.itemsize

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        self.add_with_labels(block, batch, runtime.empty((self.starts, block.size), np.int32))

    def add_with_labels(self, block: Block, batch: DeviceArray, labels: DeviceArray) -> None:
        """Do as `add`, and leave the labels in `labels`."""
        costs = runtime.empty((self.starts, block.size, 1), self.dtype)
        assign_block(block, batch, labels, costs)
        self._sum_by_label(block, costs, labels, None)


def costs_of(sums: np.ndarray, *starts: int) -> ClusterCosts:
    """Return the sums of a `CostPass` for one start, or for a number of `starts`."""
    cost, weight = np.moveaxis(sums.reshape(*starts, -1, 2), -1, 0).copy()
    return ClusterCosts(weight, cost)


def queue_assignment(data: DeviceSource, batch: DeviceArray, labels: DeviceArray, sums: DeviceArray) -> None:
    """Write all rows' labels by one start's centres, and the sums of a `CostPass`."""
    step = CostPass(data, 1, batch.shape[1])
    step.leave_sums_in(sums)
    for block in data.blocks(step.ranges.rows, step.scratch_per_row, step.work_per_row):
        step.add_with_labels(block, batch, labels[block.span])
    step.combine()


class LabelPass(Pass):
    """Per label: the weighted sums of some columns, then the weight. `terms` gives columns and labels."""

    finds_distances, sums_by_label = False, True

    def __init__(
        self, data: DeviceSource, k: int, columns: int, terms: Terms, scratch_per_row: int = 0
    ) -> None:
        super().__init__(data, 1, k, k * (columns + 1))
        self.terms, self.scratch_per_row = terms, ROW_TERM_BYTES + scratch_per_row
        self.work_per_row = (
            12.0 * min(_warp_tasks(k, columns)[1], SCANNING_TASKS) / runtime.slowdown(self.dtype)
        )

    def add(self, block: Block, batch: None, status: None) -> None:
        values, labels = self.terms(block)
        self.dtype = values.dtype
        self._sum_by_label(block, values, labels, None)

    def table(self) -> np.ndarray:
        """Make the pass, and return its (k, columns + 1) sums."""
        self.run(None)
        return self.totals().reshape(self.k, -1)


def block_part(per_row: PerRow, block: Block, dtype: Any) -> DeviceArray:
    """Return a block's part of a host or device array, C-ordered on the device."""
    part = per_row[block.span]
    if isinstance(part, np.ndarray):
        return runtime.upload(part, dtype)
    part = part.astype(dtype, copy=False)
    return part if part.flags.c_contiguous else runtime.cupy().ascontiguousarray(part)
