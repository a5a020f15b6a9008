"""Nearest centres by direct differences: the launches of ``assign_rows`` in ``lloyd.cu``."""

from functools import partial

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import POINTS, THREADS, TILES, Shape
from gpuclust.backends.cuda.slices import slice_length, sub_grids
from gpuclust.backends.cuda.source import Block

ASSIGN_ROWS = Kernel("lloyd.cu", "assign_rows", FLOATS, TILES + POINTS)


def label_directly(
    block: Block,
    batch: DeviceArray,
    labels: DeviceArray,
    costs: DeviceArray | None = None,
    status: DeviceArray | None = None,
) -> None:
    """Write (starts, n) labels and, if wanted, the squared distances to those centres."""
    (starts, k, d), n = batch.shape, block.size
    shape = Shape.of(d, k, batch.itemsize)
    center_work = shape.rows * shape.work_per_row(d, shape.columns) / shape.columns
    span = min(k, slice_length(batch.dtype, center_work, shape.columns))
    if span < k and costs is None:
        costs = runtime.empty((starts, n), batch.dtype)
    launch = partial(ASSIGN_ROWS[batch.dtype, shape.code], n=n, d=d, k=k, batch=batch, status=status)
    arrays = {"rows": block.rows, "spans": block.spans, "labels": labels, "costs": costs}
    for first in range(0, k, span):
        if first:
            runtime.wait()
        work, centers = starts * span * center_work, {"first_center": first, "span": min(span, k - first)}
        for (tiles,) in sub_grids(runtime.work_per_wait(batch.dtype), work, ceil_div(n, shape.rows)):
            launch((len(tiles), starts), THREADS, **arrays, **centers, first_block=tiles.start)
