"""FLAME, from a neighbour graph to merged clusters and their memberships."""

from collections.abc import Callable
from dataclasses import dataclass

from scipy.sparse import csr_array

from gpuclust._progress import Tick
from gpuclust.algorithms.borders import Links, Terrain, measure
from gpuclust.algorithms.memberships import solve_memberships
from gpuclust.algorithms.merging import build_hierarchy
from gpuclust.algorithms.neighborhoods import Graph, Landscape, survey
from gpuclust.backends.protocol.graph import Flow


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

    landscape: Landscape
    links: Links
    memberships: csr_array


def solve_flame(
    graph: Graph,
    n_clusters: int | str | None,
    plan: FlamePlan,
    link: Callable[[Landscape, Terrain], Links],
    flow: type[Flow],
    tick: Tick,
) -> FlameSolution:
    """Cluster a graph. `link` finds, or recalls, the pairs of rows that join its separate parts."""
    landscape = survey(graph, min(plan.n_neighbors, graph.neighbors.shape[1]), plan.outlier_threshold)
    terrain = measure(graph, landscape, plan.power, plan.n_features)
    links = link(landscape, terrain)
    if isinstance(n_clusters, int) and len(landscape.supports) < n_clusters:
        landscape = _with_enough_supports(graph, landscape, n_clusters, plan)
        terrain = measure(graph, landscape, plan.power, plan.n_features)
    hierarchy = build_hierarchy(terrain, links, landscape.basin, plan.power)
    wanted = hierarchy.natural_count if isinstance(n_clusters, str) else n_clusters or len(landscape.supports)
    memberships = solve_memberships(
        graph,
        landscape,
        hierarchy.groups(wanted),
        hierarchy.position,
        by_distance=plan.by_distance,
        tol=plan.tol,
        flow=flow,
        tick=tick,
    )
    return FlameSolution(landscape, links, memberships)


def _with_enough_supports(graph: Graph, landscape: Landscape, n_clusters: int, plan: FlamePlan) -> Landscape:
    """Use fewer neighbours until there are enough supporting objects, or as many as there can be."""
    count = landscape.count
    while count > 1 and len(landscape.supports) < n_clusters:
        count -= 1 + count // 32
        lower = survey(graph, count, plan.outlier_threshold)
        landscape = lower if len(lower.supports) > len(landscape.supports) else landscape
    return landscape
