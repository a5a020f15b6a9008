"""Exact or approximate nearest neighbours.

The approximate search cuts the rows into cells by k-means, and measures a query exactly against the rows of
its nearest cells. How many cells that takes depends on the data, so an exact search of a sample decides.
"""

import math

import numpy as np

from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.steps.array_ops import Array, SparseTable, beside, bounds_of, on_host, sparse_table
from gpuclust.backends.steps.cells import search_cells
from gpuclust.backends.steps.neighbors import find_neighbors, require_room_for_neighbors
from gpuclust.backends.steps.runs import Stopping
from gpuclust.host.threads import split_rows

SEARCHES = ("auto", "exact", "approximate")
_RECALL, _CHECKED_QUERIES = 0.975, 256
"""The share of a sample's true neighbours to reach. Its standard error is under 1%, which leaves 95%."""
_ROWS_A_CELL, _LLOYD_STEPS = 24, 6
"""What the cells are trained with. Better cells would save less than they cost."""
_RANKED_VALUES = 1 << 24


def chosen_search(search: str, n_rows: int, n_queries: int, n_features: int) -> str:
    """Resolve "auto". Approximate where cells save a factor of several, and that is a second or more."""
    if search != "auto":
        return search
    # Up to 16 features, the exact search skips most rows by their bounding boxes.
    large = min(n_rows, n_queries) >= 20_000 and n_features > 16 and n_rows * n_queries * n_features >= 1e11
    return "approximate" if large else "exact"


def nearest_rows(
    data: Source, count: int, queries: Source | None, search: str, unit: float = 1.0
) -> tuple[PerRow, PerRow]:
    """Return what `find_neighbors` does."""
    found = None if search == "exact" else _approximate(data, count, queries)
    if found is None:
        return data.run(find_neighbors, count, queries, unit)
    return np.multiply(found[0], np.float64(unit), out=found[0], casting="same_kind"), found[1]


def _approximate(data: Source, count: int, queries: Source | None) -> tuple[Array, Array] | None:
    """Return None where the exact search is as fast."""
    asking, streams, wanted = queries or data, RandomStreams(0), count + (queries is None)
    if asking.n_rows <= 2 * _CHECKED_QUERIES:
        return None
    require_room_for_neighbors(asking.n_rows, count)
    centers = _cell_centers(data, streams.rng("cells"))
    limit, depth, share = _calibrate(
        data, centers, asking.sample(_CHECKED_QUERIES, streams.rng("queries")), wanted
    )
    if share > 1 / 3:  # as on noise; the exact search uses each distance twice
        return None
    own_cells, visits = _visits(centers, asking, limit, depth)
    cells = own_cells if queries is None else _nearest(centers, 1, data)[1][:, 0]
    distances, indices = data.run(search_cells, cells, asking, own_cells, visits, wanted)
    if len(short := np.flatnonzero(np.isinf(distances[:, -1]))):  # their cells hold too few rows
        found = _nearest(data, wanted, asking.subset(short))
        distances[short], indices[short] = (beside(short, table) for table in found)
    if queries is None:
        is_own = indices == np.arange(data.n_rows, like=indices)[:, None]
        is_own[:, -1] |= ~is_own.any(axis=1)  # a row with many copies may not have found itself
        distances, indices = (table[~is_own].reshape(-1, count) for table in (distances, indices))
    return distances, indices


def _nearest(data: Source, count: int, queries: Source) -> tuple[Array, Array]:
    return data.run(find_neighbors, count, queries)


def _cell_centers(data: Source, rng: np.random.Generator) -> Source:
    """With 2 √n cells, ranking them costs a query about as much as searching its few nearest."""
    k = min(round(2 * math.sqrt(data.n_rows)), data.n_rows)
    sample = data.sample(_ROWS_A_CELL * k, rng)
    start = sample.take(sample.choose_rows(k, rng))
    return data.wrap_working_rows(lloyd(sample, start[None], Stopping(_LLOYD_STEPS, 0.0)).centers[0])


def _remoteness(distances: Array) -> Array:
    """Score cells, nearest first, by rank and by excess distance. Together these beat either alone."""
    apart = distances > 0
    ratios = np.where(apart, distances[:, :1] / np.where(apart, distances, 1), 1)
    return (1 - ratios) * np.arange(distances.shape[1], dtype=distances.dtype, like=distances)


def _calibrate(data: Source, centers: Source, sample: Source, count: int) -> tuple[float, int, float]:
    """Return the remoteness up to which to visit cells, how many to rank, and the share of rows met."""
    # Ranks are taken from the far end, as the nearest row may be the query itself.
    true = on_host(_nearest(data, count, sample)[1])[:, : 0 if count > 1 else None : -1 - count // 17]
    needed = on_host(_nearest(centers, 1, data.subset(true.ravel()))[1]).reshape(true.shape)
    distances, ranked = map(on_host, _nearest(centers, centers.n_rows, sample))
    remoteness = _remoteness(distances)
    by_cell = np.take_along_axis(remoteness, ranked.argsort(axis=1), axis=1)
    limit = float(np.quantile(np.take_along_axis(by_cell, needed, axis=1), _RECALL, method="higher"))
    visited = remoteness <= limit
    # A cell's share of the true neighbours stands for its share of the rows.
    shares = np.bincount(needed.ravel(), minlength=centers.n_rows) / needed.size
    return limit, int(visited.sum(axis=1).max()), float(shares[ranked[visited]].sum() / len(true))


def _visits(centers: Source, queries: Source, limit: float, depth: int) -> tuple[Array, SparseTable]:
    """Return each query's nearest cell, and a (queries, cells) table of the cells that it visits."""
    found = []
    parts = split_rows(queries.n_rows, _RANKED_VALUES // depth)
    for part in parts:
        asking = queries if len(parts) == 1 else queries.subset(np.arange(part.start, part.stop))
        distances, ranked = (beside(queries.values, table) for table in _nearest(centers, depth, asking))
        visited = _remoteness(distances) <= limit
        found.append((ranked[:, 0].copy(), ranked[visited], visited.sum(axis=1)))
    own, cells, sizes = (np.concatenate(column) for column in zip(*found, strict=True))
    starts = bounds_of(sizes).astype(np.int32 if len(cells) < 2**31 else np.int64)
    return own, sparse_table(np.ones_like(cells, bool), cells, starts, centers.n_rows)
