"""Merges FLAME's basins into a hierarchy, and chooses clusters from it. docs/flame.md explains the rule."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from gpuclust.algorithms.neighborhoods import (
    RANGE_EDGES,
    Geometry,
    Graph,
    Landscape,
    components,
    rank_weights,
)
from gpuclust.backends.threads import fold, split_rows

_LINK_WEIGHT = 0.002
"""The contact of two groups that no edge joins: that of one farthest neighbour in ten."""
_LINK_CANDIDATES = 32
_ORDER_VALLEY = 4.0
_SPLIT_VALLEY = 7.0
_NOISE_LEVEL = 1.5
"""Separations up to this arise by chance inside any cluster."""
_WHOLE_LEVEL = 7.0
"""The separation credited to the data as a whole, which its parts have to outlast."""
_LEVEL_SCALE = 10.0
_LEAST_SIZE = 2.0
"""A cluster has at least this many neighbourhoods of rows."""


@dataclass
class Borders:
    """The pairs of groups that edges join. Sizes and weights are in units of K rows, so that K cancels."""

    left: np.ndarray
    right: np.ndarray
    contact: np.ndarray
    """The summed rank weights of the edges between the two."""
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
class Terrain:
    """What merging needs to know of the basins."""

    borders: Borders
    size: np.ndarray
    """Distinct rows, in units of K."""
    length: np.ndarray
    """`size` times the mean log length of the basin's edges."""
    mass: np.ndarray
    """Rows with their copies, in units of K."""
    dimension: float


@dataclass
class Links:
    """Pairs of distinct rows that tie the graph's separate parts together."""

    left: np.ndarray
    right: np.ndarray
    distance: np.ndarray


@dataclass
class _Round:
    """Disjoint merges. The group `joining` becomes part of the group `keeping`, which keeps its number."""

    keeping: np.ndarray
    joining: np.ndarray
    affinity: np.ndarray
    separation: np.ndarray


@dataclass
class Hierarchy:
    """Merges of supporting objects, in the order in which they apply."""

    keeping: np.ndarray
    joining: np.ndarray
    position: np.ndarray
    """An order of the supporting objects in which those that merge early lie together."""
    natural_count: int

    def groups(self, n_clusters: int) -> np.ndarray:
        """Return each supporting object's cluster. Clusters are numbered by their first supporting objects."""
        merges = max(len(self.position) - n_clusters, 0)
        return components(self.keeping[:merges], self.joining[:merges], len(self.position))


def measure(graph: Graph, landscape: Landscape, power: float, n_features: int) -> Terrain:
    """Sum the edges within and between basins. A distance to the `power` is a length."""
    (n_rows, count), basin, n_basins = graph.neighbors.shape, landscape.basin, len(landscape.supports)
    weights, copies = rank_weights(count) / count, graph.copies
    sample = power * np.log(graph.distances[:: max(1, n_rows // 20_000)], dtype=np.float64)
    # The maximum-likelihood estimate of intrinsic dimension, from how fast distances grow with rank.
    growth = float((sample[:, -1:] - sample[:, :-1]).mean()) if count > 1 else 0.5
    dimension = max(1 / max(growth, 1 / min(n_features + 0.5, 64)), 1.0)
    # Copies stand for rows that would otherwise lie that much closer together.
    crowding = None if copies is None else np.log(copies) / (2 * dimension)
    own_length = np.empty(n_rows)

    def crossing(part: slice) -> list[tuple[np.ndarray, ...]]:
        neighbors, lengths = graph.neighbors[part], power * np.log(graph.distances[part], dtype=np.float64)
        if crowding is not None:
            lengths -= crowding[part, None] + crowding.take(neighbors)
        own_length[part] = np.einsum("ik,k->i", lengths, weights)
        theirs = basin.take(neighbors)
        edges = np.flatnonzero(theirs != basin[part, None])
        row, rank = np.divmod(edges, count)
        return [(basin[part][row], theirs.take(edges), weights[rank], weights[rank] * lengths.take(edges))]

    parts = fold(crossing, split_rows(n_rows, RANGE_EDGES // count), list.__add__)
    left, right, contact, length = (np.concatenate(column) for column in zip(*parts, strict=True))
    return Terrain(
        Borders.summed(left, right, contact, length, n_basins),
        np.bincount(basin) / count,
        np.bincount(basin, own_length),
        np.bincount(basin, copies) / count,
        dimension,
    )


def find_links(graph: Graph, landscape: Landscape, terrain: Terrain, geometry: Geometry) -> Links:
    """Join the graph's separate parts through their nearest supporting objects, of a few from each part."""
    supports, first_copy = landscape.supports, graph.rows[graph.distinct]
    part = components(terrain.borders.left, terrain.borders.right, len(supports))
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
            found.append((first[:-1:], first[1:], np.full(n_parts - 1, 1e3 * float(graph.distances.max()))))
            break
        nearest = np.argsort(distances[row, rank], kind="stable")
        left, right = chosen[row[nearest]], chosen[neighbors[row, rank][nearest]]
        edges = np.unique(part[left].astype(np.int64) * n_parts + part[right], return_index=True)[1]
        ranked = coo_array((edges + 1.0, (part[left[edges]], part[right[edges]])), shape=(n_parts, n_parts))
        edges = minimum_spanning_tree(ranked).data.astype(np.intp) - 1
        found.append((supports[left[edges]], supports[right[edges]], distances[row, rank][nearest[edges]]))
        part = components(part[left[edges]], part[right[edges]], n_parts)[part]
    return Links(*(np.concatenate(column) for column in zip(*found, strict=True)))


def build_hierarchy(terrain: Terrain, links: Links, basin: np.ndarray, power: float) -> Hierarchy:
    """Merge all basins. The merges inside the natural clusters come first, so those are one of its cuts."""
    borders, n_basins = terrain.borders, len(terrain.size)
    linked = Borders(
        np.concatenate([borders.left, basin[links.left]]),
        np.concatenate([borders.right, basin[links.right]]),
        np.concatenate([borders.contact, np.full(len(links.left), _LINK_WEIGHT)]),
        np.concatenate([borders.length, _LINK_WEIGHT * power * np.log(links.distance)]),
    )
    rounds = list(_agglomerate(linked, terrain))
    if not rounds:
        return Hierarchy(basin[:0], basin[:0], np.zeros(1, np.intp), 1)
    splits = _lasting_splits(rounds, terrain.mass)
    order = np.lexsort((-np.concatenate([merges.affinity for merges in rounds]), splits))
    return Hierarchy(
        np.concatenate([merges.keeping for merges in rounds])[order],
        np.concatenate([merges.joining for merges in rounds])[order],
        _leaf_order(rounds, n_basins),
        int(splits.sum()) + 1,
    )


def _agglomerate(borders: Borders, terrain: Terrain) -> Iterator[_Round]:
    """In each round, merge every two groups that are each other's first choice."""
    size, length, n_basins = terrain.size.copy(), terrain.length.copy(), len(terrain.size)
    weakest, group = np.full(n_basins, np.inf), np.arange(n_basins, dtype=np.int32)
    best, choice = np.empty(n_basins), np.empty(n_basins, np.intp)
    left, right, contact, across = borders.left, borders.right, borders.contact, borders.length
    while len(left):
        smaller, larger = np.minimum(size[left], size[right]), np.maximum(size[left], size[right])
        inside = length[left] / size[left], length[right] / size[right]
        valley = across / contact - (inside[0] + inside[1]) / 2
        affinity = np.log(contact / (smaller * np.sqrt(larger))) - _ORDER_VALLEY * valley

        edges = np.arange(len(left))
        best[left] = best[right] = -np.inf
        choice[left] = choice[right] = len(left)
        for side in (left, right):
            np.maximum.at(best, side, affinity)
        for side in (left, right):
            tops = edges[affinity == best[side]]
            np.minimum.at(choice, side[tops], tops)
        mutual = edges[(choice[left] == edges) & (choice[right] == edges)]
        keeping, joining = left[mutual], right[mutual]

        # Against the sparser side, a mere step in density is no valley.
        depth = (across / contact - np.maximum(*inside))[mutual] * (terrain.dimension / 2) ** 1.5
        separation = _SPLIT_VALLEY * depth - np.log(10 * contact[mutual] / (smaller[mutual] / 5) ** 0.75)
        weakest[keeping] = np.minimum(affinity[mutual], np.minimum(weakest[keeping], weakest[joining]))
        yield _Round(keeping, joining, weakest[keeping], separation)

        size[keeping] += size[joining]
        length[keeping] += length[joining]
        group[joining] = keeping
        left, right = group[left], group[right]
        apart = np.flatnonzero(left != right)
        pairs = np.minimum(left, right)[apart].astype(np.int64) * n_basins + np.maximum(left, right)[apart]
        pairs, pair = np.unique(pairs, return_inverse=True)
        contact, across = np.bincount(pair, contact[apart]), np.bincount(pair, across[apart])
        left, right = np.divmod(pairs, n_basins)


def _lasting_splits(rounds: list[_Round], mass: np.ndarray) -> np.ndarray:
    """Return which merges lie above the groups that, in sum, last longest as the separation grows."""
    mass, level, of_parts = mass.copy(), np.full(len(mass), _NOISE_LEVEL), np.zeros(len(mass))

    def worth(groups: np.ndarray, until: np.ndarray | float) -> np.ndarray:
        return mass[groups] * (np.exp(-level[groups] / _LEVEL_SCALE) - np.exp(-until / _LEVEL_SCALE))

    outlasts = []
    for merges in rounds:
        sides = np.stack([merges.keeping, merges.joining])
        separation = np.where(mass[sides].min(axis=0) >= _LEAST_SIZE, merges.separation, _NOISE_LEVEL)
        until = np.maximum(separation, level[sides].max(axis=0))
        whole = worth(sides, until)
        outlasts.append(whole >= of_parts[sides])
        of_parts[merges.keeping] = np.maximum(whole, of_parts[sides]).sum(axis=0)
        mass[merges.keeping] += mass[merges.joining]
        level[merges.keeping] = until

    root, is_whole, splits = rounds[-1].keeping, np.zeros(len(mass), bool), []
    is_whole[root] = worth(root, _WHOLE_LEVEL) >= of_parts[root]
    for merges, lasting in zip(reversed(rounds), reversed(outlasts), strict=True):
        splits.append(~is_whole[merges.keeping])
        is_whole[merges.keeping], is_whole[merges.joining] = is_whole[merges.keeping] | lasting
    return np.concatenate(splits[::-1])


def _leaf_order(rounds: list[_Round], n_basins: int) -> np.ndarray:
    count, position = np.ones(n_basins, np.intp), np.zeros(n_basins, np.intp)
    for merges in rounds:
        position[merges.joining] = count[merges.keeping]
        count[merges.keeping] += count[merges.joining]
    for merges in reversed(rounds):
        position[merges.joining] += position[merges.keeping]
    return position
