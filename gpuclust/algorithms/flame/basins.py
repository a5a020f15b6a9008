"""Sums up a neighbour graph by basin: how the basins touch, and how the graph's separate parts lie."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from gpuclust.algorithms.flame.neighborhoods import (
    RANGE_EDGES,
    DensityPeaks,
    Geometry,
    Graph,
    components,
    rank_weights,
)
from gpuclust.host.threads import fold, split_rows

MERGING_NEIGHBORS = 10
"""The neighbours that merging looks at. A sparser graph falls apart by chance; a denser one blurs gaps."""
_LINK_CANDIDATES = 32
"""Supporting objects of each separate part that are compared with those of other parts."""


@dataclass
class Borders:
    """The pairs of groups that edges join. Sizes and weights are in units of one neighbourhood of rows."""

    left: np.ndarray
    right: np.ndarray
    contact: np.ndarray
    """The summed weights of the edges between the two."""
    length: np.ndarray
    """The same sum of weight × log length."""

    @classmethod
    def summed(
        cls, left: np.ndarray, right: np.ndarray, contact: np.ndarray, length: np.ndarray, n_groups: int
    ) -> "Borders":
        """Add up repeated pairs, in either order."""
        # As one complex number, both sums take one pass of SciPy's counting sort.
        pairs = np.minimum(left, right), np.maximum(left, right)
        sums = csr_array((contact + 1j * length, pairs), shape=(n_groups, n_groups)).tocoo()
        return cls(sums.row, sums.col, sums.data.real, sums.data.imag)


@dataclass
class BasinStats:
    """What merging needs to know of the basins."""

    borders: Borders
    size: np.ndarray
    """Distinct rows, in neighbourhoods."""
    length: np.ndarray
    """`size` times the mean log length of the basin's edges."""
    mass: np.ndarray
    """Rows with their copies, in neighbourhoods."""
    dimension: float


@dataclass
class Links:
    """Pairs of distinct rows that tie the graph's separate parts together."""

    left: np.ndarray
    right: np.ndarray
    distance: np.ndarray


def summarize_basins(graph: Graph, peaks: DensityPeaks, power: float, n_features: int) -> BasinStats:
    """Sum the edges within and between basins. A distance to the `power` is a length."""
    (n_rows, count), basin, n_basins = graph.neighbors.shape, peaks.basin, len(peaks.supports)
    near, copies = min(count, MERGING_NEIGHBORS), graph.copies
    # Farther edges only keep the basins connected.
    weights = np.append(rank_weights(near) / near, np.full(count - near, 1e-6 / count))
    sample = power * np.log(graph.distances[:: max(1, n_rows // 20_000), :near], dtype=np.float64)
    # The maximum-likelihood estimate of intrinsic dimension, from how fast distances grow with rank.
    growth = float((sample[:, -1:] - sample[:, :-1]).mean()) if count > 1 else 0.5
    dimension = max(1 / max(growth, 1 / min(n_features + 0.5, 64)), 1.0)
    # Copies stand for rows that would otherwise lie that much closer together.
    crowding = None if copies is None else np.log(copies) / (2 * dimension)
    own_length, reach = np.empty(n_rows), graph.distances[:, near - 1].astype(np.float64)

    def crossing(part: slice) -> list[tuple[np.ndarray, ...]]:
        neighbors, lengths = graph.neighbors[part], power * np.log(graph.distances[part], dtype=np.float64)
        if crowding is not None:
            lengths -= crowding[part, None] + crowding.take(neighbors)
        own_length[part] = np.einsum("ik,k->i", lengths, weights)
        theirs = basin.take(neighbors)
        edges = np.flatnonzero(theirs != basin[part, None])
        row, rank = np.divmod(edges, count)
        # Down-weight one-way edges: the target does not count this row among its neighbours.
        returned = reach.take(neighbors.take(edges)) / graph.distances[part].take(edges)
        shares = weights[rank] * np.square(np.square((returned**power).clip(0.25, 1)))
        found = Borders.summed(
            basin[part][row], theirs.take(edges), shares, shares * lengths.take(edges), n_basins
        )
        return [(found.left, found.right, found.contact, found.length)]

    parts = fold(crossing, split_rows(n_rows, max(RANGE_EDGES // count, n_basins)), list.__add__)
    left, right, contact, length = (np.concatenate(column) for column in zip(*parts, strict=True))
    return BasinStats(
        Borders.summed(left, right, contact, length, n_basins),
        np.bincount(basin) / near,
        np.bincount(basin, own_length),
        np.bincount(basin, copies) / near,
        dimension,
    )


def find_links(graph: Graph, peaks: DensityPeaks, stats: BasinStats, geometry: Geometry) -> Links:
    """Join the graph's separate parts through their nearest supporting objects, of a few from each part."""
    supports, first_copy = peaks.supports, graph.rows[graph.distinct]
    part = components(stats.borders.left, stats.borders.right, len(supports))
    shuffled = np.random.default_rng(0).permutation(len(supports))
    found = [(supports[:0], supports[:0], np.empty(0))]
    while (n_parts := part.max() + 1) > 1:
        order = shuffled[np.argsort(part[shuffled], kind="stable")]
        turn = np.arange(len(order)) - np.searchsorted(part[order], part[order])
        chosen = np.sort(order[turn < _LINK_CANDIDATES])
        # With that many neighbours, each candidate has one in another part.
        count = int(np.bincount(part[chosen]).max())
        distances, neighbors = geometry.search(first_copy, graph.rows[supports[chosen]], count)
        row, rank = np.nonzero(part[chosen][neighbors] != part[chosen][:, None])
        if not len(row):  # a sparse graph holds no distances between its parts
            first = supports[np.unique(part, return_index=True)[1]]
            found.append((first[:-1], first[1:], np.full(n_parts - 1, 1e3 * float(graph.distances.max()))))
            break
        nearest = np.argsort(distances[row, rank], kind="stable")
        left, right = chosen[row[nearest]], chosen[neighbors[row, rank][nearest]]
        edges = np.unique(part[left].astype(np.int64) * n_parts + part[right], return_index=True)[1]
        ranked = coo_array((edges + 1.0, (part[left[edges]], part[right[edges]])), shape=(n_parts, n_parts))
        edges = minimum_spanning_tree(ranked).data.astype(np.intp) - 1
        found.append((supports[left[edges]], supports[right[edges]], distances[row, rank][nearest[edges]]))
        part = components(part[left[edges]], part[right[edges]], n_parts)[part]
    return Links(*(np.concatenate(column) for column in zip(*found, strict=True)))
