"""Nearest centres by direct differences: the launches of ``assign_rows`` in ``lloyd.cu``."""

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import POINTS, THREADS, TILES, Shape

ASSIGN_ROWS = Kernel("lloyd.cu", "assign_rows", FLOATS, TILES + POINTS)


def label_directly(
    rows: DeviceArray,
    batch: DeviceArray,
    labels: DeviceArray,
    costs: DeviceArray | None = None,
    status: DeviceArray | None = None,
) -> None:
    """Write (starts, n) labels and, if wanted, the squared distances to those centres."""
    (starts, k, d), n = batch.shape, len(rows)
    shape, budget = Shape.of(d, k, batch.itemsize), runtime.work_per_wait(batch.dtype)
    # A launch has enough blocks to fill the GPU. If that is too much work, each meets only some centres.
    least_rows = min(n, 2 * runtime.multiprocessors() * shape.rows)
    column_work = starts * max(least_rows, shape.rows * runtime.multiprocessors() / starts)
    span = min(k, shape.columns * max(1, int(budget / (column_work * shape.work_per_row(d, 1)))))
    if span < k and costs is None:
        costs = runtime.empty((starts, n), batch.dtype)
    tiles = max(1, int(budget / (starts * shape.rows * shape.work_per_row(d, span))))
    arguments = {"rows": rows, "n": n, "d": d, "status": status, "k": k, "batch": batch}
    for first in range(0, ceil_div(n, shape.rows), tiles):
        for center in range(0, k, span):
            if first or center:
                runtime.wait()
            part = {"first_block": first, "first_center": center, "span": min(span, k - center)}
            grid = (min(tiles, ceil_div(n, shape.rows) - first), starts)
            ASSIGN_ROWS[batch.dtype, shape.code](
                grid, THREADS, **arguments, **part, labels=labels, costs=costs
            )
