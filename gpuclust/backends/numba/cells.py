"""The approximate neighbour search on a compiled loop. Cells are tiled once, and queries read in place."""

import numpy as np
from scipy.sparse import csr_array

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.index_records import grouped_by_label, rows_by_label
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.neighbor_loops import compare_cells, empty_heaps
from gpuclust.backends.numba.neighbors import TASK_WORK
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.tiles import fill_tiles
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import cells as steps
from gpuclust.host.threads import for_each, split_rows


@steps.search_cells.on("numba")
def search_cells(
    data: DenseSource,
    cells: np.ndarray,
    queries: DenseSource,
    own_cells: np.ndarray,
    visits: csr_array,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    (n, n_cells), d, dtype, kind = visits.shape, data.n_features, data.space.dtype, data.space.distance
    order, bounds = rows_by_label(cells, n_cells)
    sizes, asking, names = np.diff(bounds), queries.whole(), order.astype(np.int32)
    first_tiles = np.append(0, np.cumsum(sizes + -sizes % lane_count(dtype)))
    tiles = scratch(int(first_tiles[-1]) * d, dtype)

    def tile(cell: int) -> None:
        fill_tiles(
            read_only(data.take(order[bounds[cell] : bounds[cell + 1]])), tiles[first_tiles[cell] * d :]
        )

    for_each(tile, range(n_cells))
    heaps = np.full(n * count, np.inf, dtype), np.full(n * count, np.iinfo(np.int32).max, np.int32)
    worst, manhattan = np.full(n, np.inf, dtype), kind == Distance.MANHATTAN

    def search(group: np.ndarray) -> None:
        cell, visitor = visits[group].tocsc().T.nonzero()
        pairs = cell.astype(np.int64), group[visitor]
        spare = scratch(4 * lane_count(dtype), dtype)
        compare_cells(
            *pairs, asking, tiles, first_tiles, bounds, names, manhattan, count, *heaps, worst, spare
        )

    together, work = grouped_by_label(own_cells, n_cells), float(sizes[visits.indices].sum()) * (d + 8)
    most = int(np.clip(TASK_WORK * n / max(work, 1), 16, max(256, n / 16)))
    for_each(search, [together[part] for part in split_rows(n, most)])
    distances, indices = np.empty((n, count), dtype), np.empty((n, count), np.int32)
    outputs = np.arange(n, dtype=np.int32), kind == Distance.EUCLIDEAN, distances, indices
    for_each(
        lambda part: empty_heaps(*heaps, part.start, part.stop, *outputs), split_rows(n, (1 << 17) // count)
    )
    return distances, indices
