"""Sums up a neighbour graph by basin: how large and how dense the basins are, and how they touch."""

from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.flame.neighborhoods import DensityPeaks, Graph, rank_weights
from gpuclust.backends.steps.array_ops import (
    Array,
    beside,
    deviation_of,
    fold_ranges,
    mean_of,
    on_host,
    over_rows,
    row_sums,
    sums_by_group,
    sums_by_pair,
)

MERGING_NEIGHBORS = 10
"""The neighbours that merging looks at. A sparser graph falls apart by chance; a denser one blurs gaps."""
TRACE_CONTACT = 1e-6
"""The weight of a farther edge or a link. It keeps the basins connected, and tells how far apart they are."""
_ONE_WAY = 4
"""An edge t times as long as its target's last counts t to minus this power, for t up to this number."""


@dataclass
class Borders:
    """The pairs of groups that edges join, on the host."""

    left: np.ndarray
    right: np.ndarray
    contact: np.ndarray
    """The summed weights of the edges between the two. One row's edges weigh 1 at most."""
    length: np.ndarray
    """The same sum of weight × log length."""


@dataclass
class BasinStats:
    """What merging needs to know of the basins."""

    peaks: DensityPeaks
    borders: Borders
    length: Array
    """For each row, the mean log length of its edges."""
    dimension: float
    evenness: float
    """How many times more evenly than at random the rows are spaced: at least 1."""

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each basin's number of rows and their summed `length`, on the host."""
        basin = self.peaks.basin
        return on_host(sums_by_group(basin)), on_host(sums_by_group(basin, self.length))


def summarize_basins(
    graph: Graph, peaks: DensityPeaks, copies: Array | None, power: float, n_features: int
) -> BasinStats:
    """Sum the edges between basins. A distance to the `power` is a length."""
    (n_rows, count), basin, n_basins = graph.neighbors.shape, peaks.basin, len(peaks.supports)
    near, dimension = min(count, MERGING_NEIGHBORS), _intrinsic_dimension(graph, power, n_features)
    weights = beside(basin, np.append(rank_weights(near), np.full(count - near, TRACE_CONTACT)))
    own_length, reach = np.empty(n_rows, like=basin), graph.distances[:, near - 1].astype(np.float64)

    def measure(part: slice) -> None:
        own_length[part] = power * row_sums(np.log(graph.distances[part], dtype=np.float64), weights)

    over_rows(measure, graph.distances)
    # Copies stand for rows that would otherwise lie that much closer together.
    crowding = 0 if copies is None else np.log(copies) / dimension
    at_end = own_length / 4 - crowding / 2

    def crossing(part: slice) -> list[tuple[Array, ...]]:
        neighbors = graph.neighbors[part]
        theirs = basin.take(neighbors)
        edges = np.flatnonzero(theirs != basin[part, None])
        row, rank = np.divmod(edges, count)
        target, distance = neighbors.take(edges), graph.distances[part].take(edges).astype(np.float64)
        # Down-weight one-way edges: the target does not count this row among its neighbours.
        shares = weights[rank] * ((reach.take(target) / distance) ** power).clip(1 / _ONE_WAY, 1) ** _ONE_WAY
        # An edge's own length shows a narrow gap; that of its ends' edges shows a broad one, with less noise.
        lengths = power / 2 * np.log(distance) + at_end[part].take(row) + at_end.take(target)
        ends = basin[part].take(row), theirs.take(edges)
        return [sums_by_pair(np.minimum(*ends), np.maximum(*ends), shares, shares * lengths, n_basins)]

    parts = fold_ranges(graph.neighbors, n_rows, crossing, list.__add__, least_rows=n_basins)
    left, right, contact, length = (np.concatenate(column) for column in zip(*parts, strict=True))
    evenness = _evenness(graph, power, dimension) if copies is None else 1.0
    borders = Borders(*map(on_host, sums_by_pair(left, right, contact, length, n_basins)))
    return BasinStats(peaks, borders, own_length - crowding, dimension, evenness)


def sampled_log_lengths(graph: Graph, power: float) -> Array:
    """Return the log lengths of the edges that merging looks at, for enough rows to take a mean."""
    every = max(1, len(graph.rows) // 20_000)
    return power * np.log(graph.distances[::every, :MERGING_NEIGHBORS], dtype=np.float64)


def _evenness(graph: Graph, power: float, dimension: float) -> float:
    """Compare the scatter of the nearest distance with that among random rows, a Gumbel distribution's."""
    lengths = sampled_log_lengths(graph, power)
    scatter = dimension * deviation_of(lengths[:, 0] - lengths[:, -1])
    return 1 / float(np.clip(scatter / (np.pi / np.sqrt(6)), 1 / 4, 1))


def _intrinsic_dimension(graph: Graph, power: float, n_features: int) -> float:
    """Return the maximum-likelihood estimate, from how fast distances grow with rank."""
    lengths = sampled_log_lengths(graph, power)
    growth = mean_of(lengths[:, -1:] - lengths[:, :-1]) if lengths.shape[1] > 1 else 0.5
    # Equal distances, as on a grid, would give any dimension.
    return max(1 / max(growth, 1 / min(n_features + 0.5, 64)), 1.0)
