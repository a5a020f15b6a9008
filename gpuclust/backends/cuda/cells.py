"""The approximate neighbour search on a GPU. A block compares a cell with some of its visitors."""

import numpy as np
from scipy.sparse import csr_array

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.distances import metric_of
from gpuclust.backends.cuda.neighbors import MERGE_RANGES, SEARCH_TILES
from gpuclust.backends.cuda.runtime import DeviceArray, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.index_records import grouped_by_label, rows_by_label
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import cells as steps
from gpuclust.host.threads import split_rows

_BATCH_BYTES = 1 << 30


@steps.search_cells.on("cuda")
def search_cells(
    data: DeviceSource,
    cells: np.ndarray,
    queries: DeviceSource,
    own_cells: np.ndarray,
    visits: csr_array,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    (n, n_cells), d, dtype = visits.shape, data.n_features, data.space.dtype
    order, bounds = rows_by_label(cells, n_cells)
    rows, asking = data.gather(order), runtime.on_current_device(queries.whole())
    distances, indices = np.empty((n, count), dtype), np.empty((n, count), np.int32)
    # A visit takes a copy of its query, and a list of neighbours.
    query_bytes = int(np.diff(visits.indptr).max()) * ((d + count) * dtype.itemsize + 4 * count + 16)
    query_work = max(float(np.diff(bounds)[visits.indices].sum()), n) / n * (2 * d + 3)
    most = min(
        min(_BATCH_BYTES, runtime.free_bytes() // 2) // query_bytes, int(data.work_per_wait / query_work)
    )
    together = grouped_by_label(own_cells, n_cells)
    for part in split_rows(n, most):
        group = together[part]
        distances[group], found = _search(data, rows, bounds, asking, group, visits[group], count)
        indices[group] = order.take(found, mode="clip")
    return distances, indices


def _search(
    data: DeviceSource,
    rows: DeviceArray,
    bounds: np.ndarray,
    asking: DeviceArray,
    group: np.ndarray,
    visits: csr_array,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Search for the queries at `group`. Their i-th visits fill the i-th of the ranges to be merged."""
    n, cupy, kind, lengths = len(group), runtime.cupy(), data.space.distance, np.diff(visits.indptr)
    visitor = np.repeat(np.arange(n), lengths)
    slots = (np.arange(len(visitor)) - visits.indptr[visitor]) * n + visitor
    by_cell, ends = rows_by_label(visits.indices, visits.shape[1])
    blocks = -(-np.diff(ends) // SIZES.BOX_ROWS)
    cell = np.repeat(np.arange(len(blocks)), blocks)
    first = ends[cell] + SIZES.BOX_ROWS * (np.arange(len(cell)) - (blocks.cumsum() - blocks)[cell])
    jobs = np.column_stack([first, ends[cell + 1], bounds[cell], bounds[cell + 1]])

    shape = int(lengths.max()), n, count
    values, numbers = cupy.full(shape, np.inf, rows.dtype), cupy.full(shape, 2**31 - 1, np.int32)
    visitors = cupy.take(asking, runtime.upload(group[visitor[by_cell]], np.int64), axis=0)
    inputs = {
        "queries": visitors,
        "n_queries": len(visitors),
        "rows": rows,
        "n": len(rows),
        "d": rows.shape[1],
    }
    plan = {"jobs": runtime.upload(jobs, np.int64), "slots": runtime.upload(slots[by_cell], np.int64)}
    partial = {"count": count, "root": False, "unit": 1.0, "distances": values, "indices": numbers}
    launch = SEARCH_TILES[rows.dtype, metric_of(kind)]
    launch(len(jobs), THREADS, **inputs, **plan, own=False, span=len(rows), first_block=0, **partial)

    distances, indices = runtime.empty((n, count), rows.dtype), runtime.empty((n, count), np.int32)
    out = partial | {"root": kind == Distance.EUCLIDEAN, "distances": distances, "indices": indices}
    parts = {"values": values, "numbers": numbers, "ranges": shape[0], "n_queries": n}
    MERGE_RANGES[rows.dtype](ceil_div(n, THREADS), THREADS, **parts, **out)
    return runtime.download(distances), runtime.download(indices)
