"""The approximate neighbour search on a GPU. A block compares a cell with some of its visitors."""

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.array_ops import DeviceTable, beside, repeated, sorted_by_group
from gpuclust.backends.cuda.neighbors import fill_heaps, merge_heaps
from gpuclust.backends.cuda.runtime import DeviceArray
from gpuclust.backends.cuda.shapes import SIZES
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.source import PerRow
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import cells as steps
from gpuclust.backends.steps.array_ops import SparseTable
from gpuclust.host.threads import split_rows

_BATCH_BYTES = 1 << 30


@steps.search_cells.on("cuda")
def search_cells(
    data: DeviceSource,
    cells: PerRow,
    queries: DeviceSource,
    own_cells: PerRow,
    visits: SparseTable,
    count: int,
) -> tuple[PerRow, PerRow]:
    (n, n_cells), d, dtype = visits.shape, data.n_features, data.space.dtype
    asking = runtime.on_current_device(queries.whole())
    entries, columns, starts = (beside(asking, part) for part in (visits.data, visits.indices, visits.indptr))
    visits = DeviceTable(entries, columns, starts, n_cells)
    order, bounds = sorted_by_group(beside(asking, cells), n_cells)
    rows, names = data.gather(order), order.astype(np.int32)
    distances, indices = runtime.empty((n, count), dtype), runtime.empty((n, count), np.int32)
    # A visit takes a copy of its query, a list of neighbours, and its places in a few orders.
    query_bytes = int(np.diff(starts).max()) * ((d + count) * dtype.itemsize + 4 * count + 64)
    most = min(_BATCH_BYTES, runtime.free_bytes() // 2) // query_bytes
    together, bounds = np.argsort(beside(asking, own_cells), kind="stable"), runtime.download(bounds)
    for part in split_rows(n, most):
        group = together[part]
        distances[group], found = _search(data, rows, bounds, asking, group, visits[group], count)
        indices[group] = names.take(np.minimum(found, len(names) - 1))
    return queries.deliver(distances), queries.deliver(indices)


def _search(
    data: DeviceSource,
    rows: DeviceArray,
    bounds: np.ndarray,
    asking: DeviceArray,
    group: DeviceArray,
    visits: DeviceTable,
    count: int,
) -> tuple[DeviceArray, DeviceArray]:
    """Search for the queries at `group`. Their i-th visits fill the i-th of the ranges to be merged."""
    n, cupy, kind, lengths = len(group), runtime.cupy(), data.space.distance, np.diff(visits.indptr)
    by_cell, ends = sorted_by_group(visits.indices, visits.shape[1])
    visitor, ends = repeated(cupy.arange(n), lengths).take(by_cell), runtime.download(ends)
    slots = (by_cell - visits.indptr.take(visitor)) * n + visitor
    blocks = -(-np.diff(ends) // SIZES.BOX_ROWS)
    cell = np.repeat(np.arange(len(blocks)), blocks)
    first = ends[cell] + SIZES.BOX_ROWS * (np.arange(len(cell)) - (blocks.cumsum() - blocks)[cell])
    jobs = np.column_stack([first, ends[cell + 1], bounds[cell], bounds[cell + 1]])

    shape = int(lengths.max()), n, count
    values, numbers = cupy.full(shape, np.inf, rows.dtype), cupy.full(shape, 2**31 - 1, np.int32)
    visitors = asking.take(group.take(visitor), axis=0)
    plan = {"jobs": runtime.upload(jobs, np.int64), "slots": slots, "own": False, "span": len(rows)}
    fill_heaps(data, rows, visitors, len(jobs), float(np.diff(bounds)[cell].mean()), plan, values, numbers)
    distances, indices = runtime.empty((n, count), rows.dtype), runtime.empty((n, count), np.int32)
    out = {"count": count, "root": kind == Distance.EUCLIDEAN, "unit": 1.0}
    merge_heaps(data, values, numbers, out | {"distances": distances, "indices": indices})
    return distances, indices
