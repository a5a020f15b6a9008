"""FLAME, from a neighbour graph to merged clusters and their memberships."""

from collections.abc import Callable
from dataclasses import dataclass

from scipy.sparse import csr_array

from gpuclust._progress import Tick
from gpuclust.algorithms.flame.basins import BasinStats, Links, summarize_basins
from gpuclust.algorithms.flame.memberships import solve_memberships
from gpuclust.algorithms.flame.merging import build_hierarchy
from gpuclust.algorithms.flame.neighborhoods import DensityPeaks, Graph, find_peaks
from gpuclust.backends.steps.memberships import MembershipSolver


@dataclass
class FlamePlan:
    """The settings that stay the same for every number of clusters."""

    n_neighbors: int
    outlier_threshold: float | None
    by_distance: bool
    tol: float
    power: float
    """A distance to this power is a length."""
    n_features: int


@dataclass
class FlameSolution:
    """The result on the distinct rows."""

    peaks: DensityPeaks
    links: Links
    memberships: csr_array


def solve_flame(
    graph: Graph,
    n_clusters: int | str | None,
    plan: FlamePlan,
    link: Callable[[DensityPeaks, BasinStats], Links],
    solver_class: type[MembershipSolver],
    tick: Tick,
) -> FlameSolution:
    """Cluster a graph. `link` finds, or recalls, the pairs of rows that join its separate parts."""
    peaks = find_peaks(graph, min(plan.n_neighbors, graph.neighbors.shape[1]), plan.outlier_threshold)
    stats = summarize_basins(graph, peaks, plan.power, plan.n_features)
    links = link(peaks, stats)
    if isinstance(n_clusters, int) and len(peaks.supports) < n_clusters:
        peaks = _with_enough_supports(graph, peaks, n_clusters, plan)
        stats = summarize_basins(graph, peaks, plan.power, plan.n_features)
    hierarchy = build_hierarchy(stats, links, peaks.basin, plan.power)
    wanted = hierarchy.natural_count if isinstance(n_clusters, str) else n_clusters or len(peaks.supports)
    memberships = solve_memberships(
        graph,
        peaks,
        hierarchy.groups(wanted),
        hierarchy.position,
        by_distance=plan.by_distance,
        tol=plan.tol,
        solver_class=solver_class,
        tick=tick,
    )
    return FlameSolution(peaks, links, memberships)


def _with_enough_supports(
    graph: Graph, peaks: DensityPeaks, n_clusters: int, plan: FlamePlan
) -> DensityPeaks:
    """Use fewer neighbours until there are enough supporting objects, or as many as there can be."""
    count = peaks.count
    while count > 1 and len(peaks.supports) < n_clusters:
        count -= 1 + count // 32
        lower = find_peaks(graph, count, plan.outlier_threshold)
        peaks = lower if len(lower.supports) > len(peaks.supports) else peaks
    return peaks
