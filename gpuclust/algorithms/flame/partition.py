"""From a neighbour graph to the clusters that FLAME's supporting objects are merged into."""

from dataclasses import dataclass

from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS, BasinStats, summarize_basins
from gpuclust.algorithms.flame.coarsening import without_clumps, without_near_copies, without_stripes
from gpuclust.algorithms.flame.counting import Sides, choose_cuts
from gpuclust.algorithms.flame.links import Links, find_links
from gpuclust.algorithms.flame.merging import build_hierarchy
from gpuclust.algorithms.flame.neighborhoods import Geometry, Graph, find_peaks
from gpuclust.algorithms.flame.outliers import OutlierLimits, far_knots, sparse_rows, with_adjacent
from gpuclust.backends.steps.array_ops import Array

_BASIN_NEIGHBORS = 4
"""A basin's peak is denser than this many neighbours. Small basins seldom straddle two clusters."""
_MANY_ROWS = 1 << 17
"""Beyond this, basins are small enough with all neighbours, and far quicker to merge."""


@dataclass
class Partition:
    """The result of merging. Its arrays have an entry for each distinct row."""

    cluster: Array
    position: Array
    """An order in which rows that merge early lie together."""
    is_outlier: Array
    limits: OutlierLimits


class Merger:
    """Merges the basins of a `view`: the graph of the distinct rows, or a coarser graph of them."""

    def __init__(self, graph: Graph, view: Graph, power: float, n_features: int) -> None:
        self.graph, self.view, self.power, self.n_features = graph, view, power, n_features
        self.links: Links
        # How often a place was measured says little about how crowded its surroundings are.
        self._copies = view.copies if len(view.rows) == len(graph.rows) else None
        wanted = _BASIN_NEIGHBORS if len(view.rows) <= _MANY_ROWS else MERGING_NEIGHBORS
        self.stats = self._summarize(min(wanted, view.neighbors.shape[1]))

    def linked(self, links: Links) -> "Merger":
        """Take the links between the view's separate parts, which `partition` needs."""
        self.links = links
        return self

    def partition(self, n_clusters: int | None) -> Partition:
        """Return so many clusters if the view has the peaks for them, or else those that stand out."""
        stats, view, copies = self.stats, self.view, self.view.copies
        while True:
            hierarchy = build_hierarchy(stats, self.links, self.power)
            is_outlier, limits = sparse_rows(view, stats, hierarchy, copies, self.power)
            if stats.peaks.count == 1 or (~is_outlier[stats.peaks.supports]).sum() >= (n_clusters or 1):
                break
            stats = self._summarize(stats.peaks.count - 1)
        # What is left of background noise lies among outliers, and must not count as a cluster.
        sides = Sides.of(hierarchy, stats.length, copies, ~with_adjacent(view, is_outlier))
        undone = choose_cuts(hierarchy, sides, stats, n_clusters)
        is_outlier |= far_knots(hierarchy, sides, undone, copies, stats.dimension)
        place = slice(None) if view is self.graph else view.distinct[self.graph.rows]
        return Partition(
            hierarchy.by_row(hierarchy.groups(undone))[place],
            hierarchy.by_row(hierarchy.positions())[place],
            is_outlier[place],
            OutlierLimits(limits.count, limits.distance[place]),
        )

    def _summarize(self, count: int) -> BasinStats:
        peaks = find_peaks(self.view, count, self._copies)
        return summarize_basins(self.view, peaks, self._copies, self.power, self.n_features)


def prepare_mergers(graph: Graph, geometry: Geometry, power: float, n_features: int) -> list[Merger]:
    """Return the merger of the graph, followed by that of a coarser view if the data needs one."""

    def merger(view: Graph, among: Geometry) -> Merger:
        made = Merger(graph, view, power, n_features)
        return made.linked(find_links(view, made.stats, among))

    plain = merger(graph, geometry)
    if not geometry.knows_all_pairs:
        return [plain]
    view, geometry = without_stripes(graph, geometry)
    view = without_near_copies(view, geometry, power)
    best = plain if view is graph else merger(view, geometry)
    # Clumps that form no larger clusters are the clusters.
    if (places := without_clumps(view, best.stats, geometry, power)) is not view:
        coarse = merger(places, geometry)
        best = coarse if coarse.partition(None).cluster.any() else best
    return [plain] if best is plain else [plain, best]
