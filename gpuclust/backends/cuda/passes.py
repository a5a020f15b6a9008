"""One pass over the rows for a batch of starts: the launches, and the partial sums that they leave."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import POINTS, SIZES, THREADS, TILES, WARP, Ranges, Shape, Table
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import PerRow

LLOYD_STEP = Kernel("lloyd.cu", "lloyd_step", FLOATS, TILES + POINTS)
ASSIGN_ROWS = Kernel("lloyd.cu", "assign_rows", FLOATS, TILES + POINTS)
SUM_IN_TABLE = Kernel("lloyd.cu", "sum_in_table", FLOATS)
SUM_BY_WARPS = Kernel("lloyd.cu", "sum_by_warps", FLOATS)
COMBINE_RANGES = Kernel("update.cu", "combine_ranges")

MOST_STARTS = 65_535
"""The limit of a grid's second and third dimensions."""
ROW_TERM_BYTES = 20
"""A label and two doubles."""

Terms = Callable[[Block], tuple[DeviceArray, DeviceArray]]


def assign_block(
    block: Block, batch: DeviceArray, labels: DeviceArray, costs: DeviceArray | None, status: Any = None
) -> None:
    """Write (starts, n) labels and, if wanted, the squared distances to those centres."""
    starts, k, d = batch.shape
    shape = Shape.of(d, k, batch.itemsize)
    grid = (ceil_div(block.size, shape.rows), starts)
    inputs = {"rows": block.rows, "n": block.size, "d": d, "status": status, "k": k, "batch": batch}
    ASSIGN_ROWS[batch.dtype, shape.code](grid, THREADS, **inputs, labels=labels, costs=costs)


class Pass(ABC):
    """Sums `width` values for each start. It can be run again and again, and never waits on small data."""

    scratch_per_row = 0
    """Bytes that `add` allocates for a row and a start."""
    sweeps = 1
    """The work, counted in sweeps of distances."""
    has_objective = False
    """Whether the last sum is the objective, and the others are of offsets from the centres."""

    def __init__(self, data: DeviceSource, starts: int, k: int, width: int) -> None:
        self.data, self.starts, self.k, self.width = data, starts, k, width
        self.dtype = data.space.dtype
        self.shape = Shape.of(data.n_features, k, self.dtype.itemsize)
        self.ranges = Ranges.of(data.n_rows, data.n_features * self.dtype.itemsize, width, self.shape.rows)
        self.partials = runtime.empty((starts, self.ranges.count, width), np.float64)
        self.sums = self.partials if self.ranges.count == 1 else runtime.empty((starts, width), np.float64)
        self.work_per_row = self.sweeps * starts * self.shape.work_per_row(data.n_features, k)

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

    def totals(self) -> np.ndarray:
        """Return the (starts, width) sums over all ranges, on the host."""
        self.combine()
        return runtime.download(self.sums).reshape(self.starts, self.width)

    def _grid(self, block: Block) -> tuple[int, int]:
        return ceil_div(block.size, self.ranges.rows), self.starts

    def _arguments(self, block: Block, values: DeviceArray, status: DeviceArray | None) -> dict[str, Any]:
        """Return the arguments that every summing kernel takes."""
        rows = {"rows": values, "weights": block.weights, "n": block.size, "d": values.shape[-1]}
        ranges = {"range_rows": self.ranges.rows, "first_range": block.start // self.ranges.rows}
        sums = {"partials": self.partials, "n_ranges": self.ranges.count, "status": status, "k": self.k}
        return rows | ranges | sums

    def _sum_by_label(self, block: Block, values: DeviceArray, labels: DeviceArray, status: Any) -> None:
        """Sum (n, d) or (starts, n, d) values."""
        d, grid = values.shape[-1], self._grid(block)
        stride = block.size * d * (values.ndim == 3)
        arguments = self._arguments(block, values, status) | {"start_stride": stride, "labels": labels}
        table = Table.fitting(self.k, d, 0)
        # A thread serves one column of the table, so a narrow table would leave most of the block idle.
        if table and table.groups * (d + 1) >= WARP:
            SUM_IN_TABLE[self.dtype](grid, THREADS, **arguments, **vars(table))
        else:
            layers = ceil_div(self.k * ceil_div(d, SIZES.SLAB * WARP), THREADS // WARP)
            SUM_BY_WARPS[self.dtype]((*grid, min(layers, MOST_STARTS)), THREADS, **arguments)


class LloydPass(Pass):
    """Per cluster: Σ w x, then Σ w. One fused kernel where those sums fit shared memory, else two."""

    def __init__(self, data: DeviceSource, starts: int, k: int) -> None:
        super().__init__(data, starts, k, k * (data.n_features + 1))
        self.table = Table.fitting(k, data.n_features, self.shape.staging_bytes + 4 * self.shape.rows)
        self.scratch_per_row = 0 if self.table else 4

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        if self.table:
            arguments = self._arguments(block, block.rows, status) | vars(self.table)
            LLOYD_STEP[self.dtype, self.shape.code](self._grid(block), THREADS, **arguments, batch=batch)
        else:
            labels = runtime.empty((self.starts, block.size), np.int32)
            assign_block(block, batch, labels, None, status)
            self._sum_by_label(block, block.rows, labels, status)


class CostPass(Pass):
    """Per cluster: the cost, then Σ w."""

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

    def costs(self) -> ClusterCosts:
        """Return the sums of a pass for one start."""
        sums = self.totals().reshape(-1, 2)
        return ClusterCosts(sums[:, 1], sums[:, 0])


class LabelPass(Pass):
    """Per label: the weighted sums of some columns, then the weight. `terms` gives columns and labels."""

    sweeps = 0

    def __init__(
        self, data: DeviceSource, k: int, columns: int, terms: Terms, scratch_per_row: int = 0
    ) -> None:
        super().__init__(data, 1, k, k * (columns + 1))
        self.terms, self.scratch_per_row = terms, ROW_TERM_BYTES + scratch_per_row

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
