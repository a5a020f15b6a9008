"""The step of the approximate neighbour search."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.index_records import grouped_by_label, rows_by_label
from gpuclust.backends.step import Step
from gpuclust.backends.steps.distances import block_distances
from gpuclust.host.least import least_in_columns
from gpuclust.host.threads import for_each, split_rows


@Step
def search_cells(
    data: DenseSource, cells: np.ndarray, queries: Any, own_cells: np.ndarray, visits: csr_array, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return, where `queries` lives, each query's `count` nearest rows in the cells that it visits.

    `cells` holds each row's cell, and `visits` is (queries, cells). Queries with the same entry in
    `own_cells` visit much the same cells. Where those hold too few rows, the last distance is infinite.
    """
    kind, (order, bounds) = data.space.distance, rows_by_label(cells, visits.shape[1])
    distances = np.full((queries.n_rows, count), np.inf, data.space.dtype)
    indices = np.zeros((queries.n_rows, count), np.int32)

    def search(asking: np.ndarray) -> None:
        by_cell = visits[asking].tocsc()
        for cell in np.flatnonzero(np.diff(by_cell.indptr) * np.diff(bounds)):
            visitors = asking[by_cell.indices[by_cell.indptr[cell] : by_cell.indptr[cell + 1]]]
            members = order[bounds[cell] : bounds[cell + 1]]
            for part in split_rows(len(members), 1024):
                table = block_distances(data.take(members[part]), queries.take(visitors), kind)
                distances[visitors], best = least_in_columns(
                    np.vstack([distances[visitors].T, table]), count, None
                )
                earlier = np.take_along_axis(indices[visitors], np.minimum(best, count - 1), axis=1)
                indices[visitors] = np.where(
                    best < count, earlier, members[part].take(best - count, mode="clip")
                )

    together = grouped_by_label(own_cells, visits.shape[1])
    for_each(search, [together[part] for part in split_rows(queries.n_rows, 2048)])
    return distances, indices
