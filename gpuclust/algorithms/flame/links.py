"""Ties together the parts of a neighbour graph that no edge joins."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree

from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS, BasinStats
from gpuclust.algorithms.flame.neighborhoods import Geometry, Graph
from gpuclust.backends.steps.array_ops import beside, components, on_host

_CANDIDATES = 32
"""Peaks of each far part that are compared with those of other parts."""


@dataclass
class Links:
    """Pairs of distinct rows that tie the graph's separate parts together."""

    left: np.ndarray
    right: np.ndarray
    distance: np.ndarray


def find_links(graph: Graph, stats: BasinStats, geometry: Geometry) -> Links:
    """Return a spanning tree of the separate parts, through their nearest peaks."""
    peaks, first_copy = on_host(stats.peaks.supports), graph.rows[graph.distinct]
    part = components(stats.borders.left, stats.borders.right, len(peaks))
    shuffled = np.random.default_rng(0).permutation(len(peaks))
    found = [(peaks[:0], peaks[:0], np.empty(0))]
    # All peaks go first, as a gap that chance opened is narrow, and only its own rims show that.
    chosen, count = np.arange(len(peaks)), min(MERGING_NEIGHBORS, len(peaks) - 1)
    while (n_parts := part.max() + 1) > 1:
        rows = graph.rows[beside(graph.rows, peaks[chosen])]
        distances, neighbors = map(on_host, geometry.search(first_copy, rows, count))
        row, rank = np.nonzero(part[chosen][neighbors] != part[chosen][:, None])
        if not len(row) and len(found) > 1:  # a sparse graph holds no distances between its parts
            first = peaks[np.unique(part, return_index=True)[1]]
            found.append((first[:-1], first[1:], np.full(n_parts - 1, 1e3 * float(graph.distances.max()))))
            break
        left, right, distances = chosen[row], chosen[neighbors[row, rank]], distances[row, rank]
        edges = spanning_edges(part[left], part[right], distances, n_parts)
        found.append((peaks[left[edges]], peaks[right[edges]], distances[edges]))
        part = components(part[left[edges]], part[right[edges]], n_parts)[part]

        order = shuffled[np.argsort(part[shuffled], kind="stable")]
        turn = np.arange(len(order)) - np.searchsorted(part[order], part[order])
        chosen = np.sort(order[turn < _CANDIDATES])
        count = int(np.bincount(part[chosen]).max())  # with that many, each has a neighbour in another part
    return Links(*(np.concatenate(column) for column in zip(*found, strict=True)))


def spanning_edges(left: np.ndarray, right: np.ndarray, cost: np.ndarray, n_items: int) -> np.ndarray:
    """Return the positions of the edges of a minimum spanning forest. Pairs may repeat."""
    order = np.argsort(cost, kind="stable")
    ranks = np.unique((left.astype(np.int64) * n_items + right)[order], return_index=True)[1]
    ranked = coo_array((ranks + 1.0, (left[order[ranks]], right[order[ranks]])), shape=(n_items, n_items))
    return order[minimum_spanning_tree(ranked).data.astype(np.intp) - 1]
