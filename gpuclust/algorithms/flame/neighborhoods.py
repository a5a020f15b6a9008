"""FLAME's first two steps: the neighbour graph of the distinct rows, densities, and their peaks.

Here and in the other modules, an `Array` lies where the back end works: on the host, or on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuclust.backends.steps.array_ops import (
    Array,
    beside,
    components,
    over_rows,
    roots_of,
    row_sums,
    sums_by_group,
)


class Geometry(Protocol):
    """Where neighbours come from: rows on a back end, or precomputed distances."""

    n_rows: int
    resolution: float
    """Rows this near are the same under the metric."""
    knows_all_pairs: bool
    """False for a sparse graph, which cannot find the neighbours among a few of its rows."""

    def first_copies(self) -> Array:
        """Return for each row the first that is known to equal it."""

    def search(self, first_copy: Array, rows: Array, count: int) -> tuple[Array, Array]:
        """Return the distances and positions of the nearest neighbours among `rows`, which ascend."""

    def dithered(self, least_step: float) -> "Geometry | None":
        """Return the rows with noise one step wide in the columns rounded to such steps, if any is."""


@dataclass
class Graph:
    """The distinct rows and their nearest neighbours. It holds plain arrays only."""

    rows: Array
    """The position of each distinct row's first copy, ascending."""
    distinct: Array
    """For each of the user's rows, the number of its distinct row."""
    distances: Array
    neighbors: Array
    """(distinct rows, K) int32, nearest first. A row with nothing near it lists itself."""

    @property
    def copies(self) -> Array | None:
        """How often each distinct row occurs, or None if all occur once."""
        return sums_by_group(self.distinct) if len(self.rows) < len(self.distinct) else None

    def moved(self, move: Callable[[Array], Array]) -> "Graph":
        """Return the graph with its arrays in another place."""
        return Graph(*map(move, (self.rows, self.distinct, self.distances, self.neighbors)))


@dataclass
class DensityPeaks:
    """The densities of the distinct rows under their first `count` neighbours, and the peaks among them."""

    count: int
    density: Array
    supports: Array
    basin: Array
    """For each row, the number of the supporting object reached by stepping to the nearest denser row."""


def build_graph(geometry: Geometry, count: int, first_copy: Array) -> Graph:
    """Return up to `count` neighbours of each row that is its own `first_copy`, and distinct."""
    while True:
        is_first = first_copy == np.arange(len(first_copy), like=first_copy)
        rows, distinct = np.flatnonzero(is_first), (np.cumsum(is_first, dtype=np.int32) - 1)[first_copy]
        if len(rows) == 1:
            return Graph(rows, distinct, np.ones_like(rows[None], float), np.zeros_like(rows[None], np.int32))
        distances, neighbors = geometry.search(first_copy, rows, min(count, len(rows) - 1))
        twins = np.flatnonzero(distances[:, 0] <= geometry.resolution)
        if not len(twins):
            _shuffle_ties(distances, neighbors)
            return Graph(rows, distinct, distances, neighbors)
        # Rows can differ in their bits and yet be no distance apart, like x and 3x under the cosine.
        twin, rank = np.nonzero(distances[twins] <= geometry.resolution)
        group = components(twins[twin], neighbors[twins[twin], rank], len(rows))
        first_copy = rows[np.unique(group, return_index=True)[1]][group][distinct]


def _shuffle_ties(distances: Array, neighbors: Array) -> None:
    """Rank equally near neighbours by `_precedence`. In row order, sorted rows would all lean one way."""

    def shuffle(part: slice) -> None:
        ties = distances[part, 1:] == distances[part, :-1]
        if len(tied := np.flatnonzero(ties.any(axis=1))):
            listed = neighbors[part][tied]
            keys = _precedence(listed).astype(np.int64)
            keys[:, 1:] += np.cumsum(~ties[tied], axis=1) << 32
            starts = np.arange(len(tied), like=tied)[:, None] * listed.shape[1]
            neighbors[part][tied] = listed.take(starts + np.argsort(keys, axis=1, kind="stable"))

    over_rows(shuffle, neighbors)


def rank_weights(count: int) -> np.ndarray:
    """Return K, K − 1, ..., 1, scaled to sum to 1."""
    return np.arange(count, 0, -1) / (count * (count + 1) / 2)


def neighbor_weights(distances: Array, by_distance: bool) -> Array:
    """Return weights that sum to 1 in each row. By rank, one row of them serves all."""
    if not by_distance:
        return beside(distances, rank_weights(distances.shape[1])[None])
    weights = np.divide(distances[:, :1], distances, dtype=np.float64)
    weights /= row_sums(weights)[:, None]
    return weights


def mean_distances(distances: Array, count: int) -> Array:
    """Return each row's mean distance to its first `count` neighbours."""
    return row_sums(distances[:, :count]) / count


def denser_neighbors(neighbors: Array, rows: Array, density: Array) -> Array:
    """Return whether each neighbour of these rows is denser than the row. Only a row ties with itself."""
    theirs, ours = density.take(neighbors), density.take(rows)[:, None]
    denser = theirs > ours
    row, rank = np.divmod(np.flatnonzero(theirs == ours), neighbors.shape[1])
    denser[row, rank] = _precedence(neighbors[row, rank]) > _precedence(rows[row])
    return denser


def find_peaks(graph: Graph, count: int, copies: Array | None) -> DensityPeaks:
    """Find the densities, the rows denser than all their neighbours, and their basins."""
    n_rows = len(graph.rows)
    density = (1 if copies is None else copies) / mean_distances(graph.distances, count)
    uphill = np.empty(n_rows, np.int32, like=density)

    def compare(part: slice) -> None:
        neighbors, own = graph.neighbors[part, :count], np.arange(part.start, part.stop, like=density)
        denser = denser_neighbors(neighbors, own, density)
        nearest = own - part.start, denser.argmax(axis=1)
        uphill[part] = np.where(denser[nearest], neighbors[nearest], own)

    over_rows(compare, graph.neighbors)
    supports = np.flatnonzero(uphill == np.arange(n_rows, like=uphill))
    number = np.empty_like(uphill)
    number[supports] = np.arange(len(supports), like=uphill)
    return DensityPeaks(count, density, supports, number.take(roots_of(uphill)))


def _precedence(rows: Array) -> Array:
    """Order rows of equal density. Row order would give a whole grid one peak, and very long walks to it."""
    mixed = rows.astype(np.uint32) * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
