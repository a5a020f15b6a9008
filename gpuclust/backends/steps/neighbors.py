"""The steps of the neighbour search: a k-d tree for few features, and a screening product for many."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.space import Distance
from gpuclust.backends.step import Composite, Step, Versioned, row_map
from gpuclust.backends.steps.distances import block_distances
from gpuclust.host.blas import product
from gpuclust.host.least import least_in_columns, least_of_lists, upper_bound
from gpuclust.host.memory import Output, host_result, require_host_memory
from gpuclust.host.screen import Screen, recheck, rough_middle
from gpuclust.host.threads import fold, for_each, split_rows

MAX_GRAPH_ROWS = 2**31 - 1
"""Neighbours are numbered in 32 bits."""
_FEW_QUERIES = 128
"""For fewer queries than this, sorting the rows in space costs more than it saves."""
_BLOCK_PAIRS = 1 << 19
_STREAMED_QUERIES = 8192
_STREAMED_VALUES = 1 << 22


def neighbors_output(count: int, dtype: Any) -> Output:
    """Describe either result of `find_neighbors`."""
    way_out = "Lower n_neighbors, or pass the queries in blocks."
    return Output((count,), dtype, f"{count:,} neighbours of each row", way_out)


def require_room_for_neighbors(n_queries: int, count: int) -> None:
    """Raise if the host cannot hold the result of a search, with its heaps and its conversion."""
    output = neighbors_output(count, np.int32)
    require_host_memory(output.what, 32 * n_queries * count, output.way_out)


@Step
def find_neighbors(
    data: DenseSource, count: int, queries: Any = None, unit: float = 1.0
) -> tuple[PerRow, PerRow]:
    """Return the distances and int32 numbers of each query's `count` nearest rows, nearest first.

    Without a source of `queries`, each row is a query and is not its own neighbour. Distances are `unit`
    times ``space.distance``, in the working dtype. The choice among equally near rows is fixed.
    """
    n_queries, kind, output = (queries or data).n_rows, data.space.distance, neighbors_output(count, np.int32)
    require_room_for_neighbors(n_queries, count)
    distances = host_result(n_queries, output._replace(dtype=data.space.dtype))
    indices = host_result(n_queries, output)
    by_tree = n_queries >= _FEW_QUERIES and data.n_features <= tree_features[data.backend](data.n_rows, count)
    search = (search_tree if by_tree else search_blocks)[data.backend]
    parts = data.ranges(1, max(_STREAMED_VALUES // data.n_features, 4 * count))
    if queries and n_queries <= _STREAMED_QUERIES and len(parts) > 1:
        distances[:], indices[:] = _search_streaming(data, parts, queries.whole(), count, search)
    else:
        search(data.whole(), queries.whole() if queries else None, kind, distances, indices)
    if unit != 1:  # the unit alone can be beyond float32
        np.multiply(distances, np.float64(unit), out=distances, casting="same_kind")
    return distances, indices


@Composite
def held_rows(data: Source) -> Source:
    """Return the rows as a source whose per-row results stay where the back end works."""
    return data


@Composite
def rows_at(data: Source, indices: PerRow) -> PerRow:
    """Return the working rows at these positions, where the back end works."""
    return data.take(indices)


@row_map(lambda data: data.ranges(data.n_features, 1 << 16), lambda _: Output((), np.uint64, "The hashes"))
def fingerprints(block: Block, out: np.ndarray) -> None:
    """Give each working row a hash. Equal rows have equal hashes."""
    factors = block.source.kept(hash_factors)
    out[:] = mixed_words(block.rows, factors) @ factors


def mixed_words(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return a hash of each value, given its column's factor. That of zero is 0."""
    words = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0
    words ^= words >> 32
    words *= factors
    words ^= words >> 29
    return words


def hash_factors(data: Any) -> np.ndarray:
    """Return an odd random number for each column."""
    return np.random.default_rng(0).integers(2**64, size=data.n_features, dtype=np.uint64) | 1


@Versioned
def tree_features(n_rows: int, count: int) -> float:
    """Return the most features at which a k-d tree beats `search_blocks`."""
    return max(3, math.log2(n_rows) - 6)


def _search_streaming(
    data: DenseSource, parts: list[slice], queries: np.ndarray, count: int, search: Callable[..., None]
) -> Any:
    """Search each range of rows by itself, so that no copy of all rows is made."""
    shape = len(queries), count

    def of_range(part: slice) -> tuple[np.ndarray, ...]:
        distances, indices = np.empty(shape, queries.dtype), np.empty(shape, np.int32)
        search(data.rows(part), queries, data.space.distance, distances, indices)
        return distances, indices + part.start

    def merge(*both: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        joined = [np.hstack(halves) for halves in zip(*both, strict=True)]
        nearest = np.argsort(joined[0], axis=1, kind="stable")[:, :count]
        return tuple(np.take_along_axis(table, nearest, axis=1) for table in joined)

    return fold(of_range, parts, merge)


@Versioned
def search_tree(rows: np.ndarray, queries: Any, kind: Distance, distances: Any, indices: Any) -> None:
    """Do `search_blocks` by a k-d tree."""
    count = distances.shape[1]
    kept = _without_spare_copies(rows, count + 1)
    tree = cKDTree(rows if kept is None else rows[kept], balanced_tree=False, compact_nodes=False)
    # In a tree's order, successive queries walk the same leaves.
    order = tree.indices
    if queries is not None or kept is not None:
        asked = rows if queries is None else queries
        order = cKDTree(asked, leafsize=512, balanced_tree=False, compact_nodes=False).indices
    ranks = range(1, count + 1 + (queries is None))

    def search(part: slice) -> None:
        asking = order[part]
        points = (rows if queries is None else queries).take(asking, axis=0)
        near, found = tree.query(points, ranks, p=1 if kind == Distance.MANHATTAN else 2)
        found = found if kept is None else kept[found]
        if queries is None:
            # A row that is not its own first hit has copies. The first one takes its place.
            late = np.flatnonzero(found[:, 0] != asking)
            found[late] = np.where(found[late] == asking[late, None], found[late, :1], found[late])
            near, found = near[:, 1:], found[:, 1:]
        distances[asking] = near * near if kind == Distance.SQUARED else near
        indices[asking] = found

    for_each(search, split_rows(len(order), max(16, min(len(order) // 2 + 512, 40_000 // count))))


def _without_spare_copies(rows: np.ndarray, most: int) -> np.ndarray | None:
    """Return the positions of up to `most` copies of each row, or None if no row seems to have thousands.

    A tree cannot split copies, so each query near them would read them all.
    """
    sample = rows[::251]
    sample = sample[np.lexsort(sample.T)]
    if not (sample[4:] == sample[:-4]).all(axis=1).any():
        return None
    order = np.lexsort(rows.T)
    ordered = rows[order]
    return np.append(order[:most], order[most:][(ordered[most:] != ordered[:-most]).any(axis=1)])


@Versioned
def search_blocks(rows: np.ndarray, queries: Any, kind: Distance, distances: Any, indices: Any) -> None:
    """Fill `distances` and `indices` by comparing each query, or each row if that is None, with all rows."""
    count, asking = distances.shape[1], rows if queries is None else queries
    screened = (
        None if kind == Distance.MANHATTAN or len(asking) <= 4 else _screened_search(rows, asking, count)
    )

    def search(part: slice) -> None:
        block, own = asking[part], part.start if queries is None else None
        found = screened and screened(block, own)
        if found is None:
            exact = block_distances(rows, block, kind if kind == Distance.MANHATTAN else Distance.SQUARED)
            found = least_in_columns(exact, count, own)
        distances[part] = np.sqrt(found[0]) if kind == Distance.EUCLIDEAN else found[0]
        indices[part] = found[1]

    for_each(search, split_rows(len(asking), max(32, min(256, _BLOCK_PAIRS // len(rows)))))


def _screened_search(rows: np.ndarray, asking: np.ndarray, count: int) -> Any:
    """Return a search for a block of queries, which gives None where rounding leaves too many contenders."""
    reach = max(rows.max(), asking.max(), -rows.min(), -asking.min())
    screen = Screen(rough_middle(rows), np.float32, 2.0 ** -math.frexp(reach)[1])
    candidates = screen.candidates(rows)

    def search(block: np.ndarray, own: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        queries = screen.queries(block)
        estimates = product(candidates, queries.T)
        cutoff = screen.cutoff(upper_bound(estimates, count, own), screen.slack(queries))
        contenders = np.flatnonzero(estimates <= cutoff)
        if len(contenders) > max(estimates.size // 16, min(3 * count * len(block), estimates.size // 4)):
            return None
        found, query = np.divmod(contenders, len(block))
        return least_of_lists(query, found, recheck(rows, found, block, query, rows.dtype), len(block), count)

    return search
