"""A second graph for merging, where ten neighbours see only near-copies or a rounded column's stripes."""

import numpy as np

from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS, BasinStats, sampled_log_lengths
from gpuclust.algorithms.flame.neighborhoods import Geometry, Graph, build_graph, mean_distances
from gpuclust.backends.steps.array_ops import Array, beside, components, sums_by_group

_JUMP = 4.0
"""Near-copies end at a rank j with j × log(next length / this one) above this. By chance that is exponential
with mean 1 / dimension, so one row in seven has such a jump on a line, and one in 300 in the plane."""
_TIGHT = 3.0
"""The gap around a clump is this many times as long as its own edges."""
_CLUMPS = 100
"""A clump holds under one part in this many of the rows, so that there are enough clumps to cluster."""


def without_stripes(graph: Graph, geometry: Geometry) -> tuple[Graph, Geometry]:
    """Spread the rows over the cells of any column that is rounded more coarsely than they lie apart."""
    spacing = float(np.exp(np.median(sampled_log_lengths(graph, 1)[:, -1]))) / 2
    if len(graph.rows) <= MERGING_NEIGHBORS or (spread := geometry.dithered(spacing)) is None:
        return graph, geometry
    return build_graph(spread, MERGING_NEIGHBORS, graph.rows[graph.distinct]), spread


def without_near_copies(graph: Graph, geometry: Geometry, power: float) -> Graph:
    """Count a row and its few near-copies as one, if a quarter of the rows have some."""
    if len(graph.rows) < _CLUMPS or np.mean(_near_copies(sampled_log_lengths(graph, power)) > 0) < 1 / 4:
        return graph
    distances = graph.distances[:, :MERGING_NEIGHBORS]
    counts = _near_copies(power * np.log(distances, dtype=np.float64))
    # Where places lie close together no jump shows, but the copies are as near as elsewhere.
    jumping = np.flatnonzero(counts)
    jitter = np.median(distances[jumping, counts[jumping] - 1]) * 2 ** (1 / power)
    row, rank = np.nonzero(
        (np.arange(distances.shape[1], like=counts) < counts[:, None]) | (distances <= jitter)
    )
    return _collapsed(graph, geometry, components(row, graph.neighbors[row, rank], len(counts)))


def without_clumps(graph: Graph, stats: BasinStats, geometry: Geometry, power: float) -> Graph:
    """Count each tight clump as one row, if half of the rows lie in clumps that fill their neighbourhoods."""
    basin, borders = stats.peaks.basin, stats.borders
    size, length = stats.totals()
    length = length / size
    valley = borders.length / borders.contact - np.minimum(length[borders.left], length[borders.right])
    joined = valley < np.log(_TIGHT)
    clump = components(borders.left[joined], borders.right[joined], len(length))
    clumped = np.flatnonzero(beside(basin, np.bincount(clump, size)[clump] < len(basin) / _CLUMPS)[basin])
    if len(clumped) < len(basin) / 2:
        return graph
    distances = graph.distances[:, :MERGING_NEIGHBORS]
    row, rank = np.nonzero(distances <= np.median(distances[clumped, -1]) * _TIGHT ** (1 / power))
    coarse = _collapsed(graph, geometry, components(row, graph.neighbors[row, rank], len(basin)))
    # The pieces that chance cuts a line into are as wide as they are apart.
    place = coarse.distinct[graph.rows]
    width = (stats.length + np.log(sums_by_group(place)[place]) / stats.dimension)[clumped]
    spacing = mean_distances(coarse.distances, 4)[place[clumped]]
    return coarse if np.median(power * np.log(spacing) - width) > 0.5 else graph


def _near_copies(log_lengths: Array) -> Array:
    """Return how many neighbours of each row come before its last jump."""
    ranks = np.arange(1, log_lengths.shape[1], like=log_lengths)
    return (ranks * (ranks * np.diff(log_lengths) > _JUMP)).max(axis=1)


def _collapsed(graph: Graph, geometry: Geometry, group: Array) -> Graph:
    """Return the graph in which the first row of each group stands for it."""
    first = graph.rows[np.unique(group, return_index=True)[1]]
    return build_graph(geometry, MERGING_NEIGHBORS, first[group][graph.distinct])
