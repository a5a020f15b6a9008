"""FLAME's first two steps: the neighbour graph of the distinct rows, densities, and their peaks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpuclust.host.threads import for_each, split_rows

RANGE_EDGES = 1 << 17
"""Edges handled at a time, so that temporaries stay in cache."""


class Geometry(Protocol):
    """Where neighbours come from: rows on a back end, or precomputed distances."""

    n_rows: int
    resolution: float
    """Rows this near are the same under the metric."""
    knows_all_pairs: bool
    """False for a sparse graph, which cannot find the neighbours among a few of its rows."""

    def first_copies(self) -> np.ndarray:
        """Return for each row the first that is known to equal it."""

    def search(self, first_copy: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and positions of the nearest neighbours among `rows`, which ascend."""

    def dithered(self, least_step: float) -> "Geometry | None":
        """Return the rows with noise one step wide in the columns rounded to such steps, if any is."""


@dataclass
class Graph:
    """The distinct rows and their nearest neighbours. It holds plain arrays only."""

    rows: np.ndarray
    """The position of each distinct row's first copy, ascending."""
    distinct: np.ndarray
    """For each of the user's rows, the number of its distinct row."""
    distances: np.ndarray
    neighbors: np.ndarray
    """(distinct rows, K) int32, nearest first. A row with nothing near it lists itself."""

    @property
    def copies(self) -> np.ndarray | None:
        """How often each distinct row occurs, or None if all occur once."""
        return np.bincount(self.distinct) if len(self.rows) < len(self.distinct) else None


@dataclass
class DensityPeaks:
    """The densities of the distinct rows under their first `count` neighbours, and the peaks among them."""

    count: int
    density: np.ndarray
    supports: np.ndarray
    basin: np.ndarray
    """For each row, the number of the supporting object reached by stepping to the nearest denser row."""


def components(left: np.ndarray, right: np.ndarray, n_items: int) -> np.ndarray:
    """Label the groups that these pairs join, numbered by their first items."""
    pairs = coo_array((np.ones(len(left), bool), (left, right)), shape=(n_items, n_items))
    return connected_components(pairs, directed=False)[1]


def build_graph(geometry: Geometry, count: int, first_copy: np.ndarray) -> Graph:
    """Return up to `count` neighbours of each row that is its own `first_copy`, and distinct."""
    while True:
        is_first = first_copy == np.arange(len(first_copy))
        rows, distinct = np.flatnonzero(is_first), (np.cumsum(is_first, dtype=np.int32) - 1)[first_copy]
        if len(rows) == 1:
            return Graph(rows, distinct, np.ones((1, 1)), np.zeros((1, 1), np.int32))
        distances, neighbors = geometry.search(first_copy, rows, min(count, len(rows) - 1))
        twins = np.flatnonzero(distances[:, 0] <= geometry.resolution)
        if not len(twins):
            return Graph(rows, distinct, distances, neighbors)
        # Rows can differ in their bits and yet be no distance apart, like x and 3x under the cosine.
        twin, rank = np.nonzero(distances[twins] <= geometry.resolution)
        group = components(twins[twin], neighbors[twins[twin], rank], len(rows))
        first_copy = rows[np.unique(group, return_index=True)[1]][group][distinct]


def over_rows(work: Callable[[slice], object], table: np.ndarray) -> None:
    """Call `work` on ranges of a table's rows, on all threads."""
    for_each(work, split_rows(len(table), RANGE_EDGES // table.shape[1]))


def rank_weights(count: int) -> np.ndarray:
    """Return K, K − 1, ..., 1, scaled to sum to 1."""
    return np.arange(count, 0, -1) / (count * (count + 1) / 2)


def neighbor_weights(distances: np.ndarray, by_distance: bool) -> np.ndarray:
    """Return weights that sum to 1 in each row. By rank, one row of them serves all."""
    if not by_distance:
        return rank_weights(distances.shape[1])[None]
    weights = np.divide(distances[:, :1], distances, dtype=np.float64)
    weights /= np.einsum("ik->i", weights)[:, None]
    return weights


def mean_distances(distances: np.ndarray, count: int) -> np.ndarray:
    """Return each row's mean distance to its first `count` neighbours."""
    return np.einsum("ik->i", distances[:, :count], dtype=np.float64) / count


def denser_neighbors(neighbors: np.ndarray, rows: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Return whether each neighbour of these rows is denser than the row. Only a row ties with itself."""
    theirs, ours = density.take(neighbors), density.take(rows)[:, None]
    denser = theirs > ours
    row, rank = np.divmod(np.flatnonzero(theirs == ours), neighbors.shape[1])
    denser[row, rank] = _precedence(neighbors[row, rank]) > _precedence(rows[row])
    return denser


def find_peaks(graph: Graph, count: int, copies: np.ndarray | None) -> DensityPeaks:
    """Find the densities, the rows denser than all their neighbours, and their basins."""
    n_rows = len(graph.rows)
    density = (1 if copies is None else copies) / mean_distances(graph.distances, count)
    uphill = np.empty(n_rows, np.int32)

    def compare(part: slice) -> None:
        neighbors, own = graph.neighbors[part, :count], np.arange(part.start, part.stop)
        denser = denser_neighbors(neighbors, own, density)
        nearest = own - part.start, denser.argmax(axis=1)
        uphill[part] = np.where(denser[nearest], neighbors[nearest], own)

    over_rows(compare, graph.neighbors)
    supports = np.flatnonzero(uphill == np.arange(n_rows))
    while not np.array_equal(higher := uphill.take(uphill), uphill):
        uphill = higher
    number = np.empty(n_rows, np.int32)
    number[supports] = np.arange(len(supports))
    return DensityPeaks(count, density, supports, number.take(uphill))


def _precedence(rows: np.ndarray) -> np.ndarray:
    """Order rows of equal density. Row order would give a whole grid one peak, and very long walks to it."""
    mixed = rows.astype(np.uint32) * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
