"""FLAME, from a neighbour graph to merged clusters and their memberships."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuclust._progress import Tick
from gpuclust.algorithms.flame.memberships import largest_membership, solve_memberships
from gpuclust.algorithms.flame.neighborhoods import DensityPeaks, find_peaks
from gpuclust.algorithms.flame.outliers import PUBLISHED_THRESHOLD, OutlierLimits, published_outliers
from gpuclust.algorithms.flame.partition import Merger, Partition
from gpuclust.backends.steps.array_ops import Array, SparseTable, beside
from gpuclust.backends.steps.memberships import MembershipSolver

_STRAYING = 0.05
"""If memberships take more than this share of the rows out of their clusters, K is too large."""


@dataclass
class FlamePlan:
    """The settings that stay the same for every number of clusters."""

    n_neighbors: int
    outlier_threshold: float | str | None
    by_distance: bool
    tol: float
    power: float
    """A distance to this power is a length."""
    n_features: int


@dataclass
class FixedRows:
    """The distinct rows whose memberships are fixed, under some number of neighbours."""

    peaks: DensityPeaks
    supports: Array
    """The peaks that are no outliers."""
    is_outlier: Array
    limits: OutlierLimits | None


@dataclass
class FlameSolution:
    """The result on the distinct rows."""

    fixed: FixedRows
    memberships: SparseTable
    labels: Array


def solve_flame(
    mergers: list[Merger],
    n_clusters: int | str | None,
    plan: FlamePlan,
    solver_class: type[MembershipSolver],
    tick: Tick,
) -> FlameSolution:
    """Cluster the graph of these mergers, by the coarsest view that has enough basins."""
    wanted = n_clusters if isinstance(n_clusters, int) else None
    merger = mergers[-1] if len(mergers[-1].stats.peaks.supports) >= (wanted or 1) else mergers[0]
    graph, partition = merger.graph, merger.partition(wanted)

    def solve(fixed: FixedRows, cluster: Array) -> FlameSolution:
        # Clusters are numbered in the order of their first supporting objects.
        _, first, cluster = np.unique(cluster, return_index=True, return_inverse=True)
        column = np.full_like(graph.rows, len(first), np.int32)
        column[fixed.supports] = np.argsort(np.argsort(first))[cluster]
        column = column[fixed.peaks.supports][fixed.peaks.basin]
        column[fixed.is_outlier] = len(first)
        memberships = solve_memberships(
            graph,
            fixed.peaks.count,
            np.concatenate([fixed.supports, np.flatnonzero(fixed.is_outlier)]),
            column,
            partition.position[fixed.peaks.supports][fixed.peaks.basin],
            n_clusters=len(first),
            by_distance=plan.by_distance,
            tol=plan.tol,
            solver_class=solver_class,
            tick=tick,
        )
        return FlameSolution(fixed, memberships, beside(column, largest_membership(memberships)))

    most = min(plan.n_neighbors, graph.neighbors.shape[1])
    if n_clusters is None:
        threshold = PUBLISHED_THRESHOLD if plan.outlier_threshold == "auto" else plan.outlier_threshold
        fixed = _fixed_rows(mergers[0], partition, most, threshold)
        return solve(fixed, fixed.supports)
    while True:
        fixed = _supporting_most(mergers[0], partition, most, plan.outlier_threshold)
        solution = solve(fixed, partition.cluster[fixed.supports])
        number = np.zeros(int(partition.cluster.max()) + 1, int, like=graph.rows) - 1
        number[partition.cluster[fixed.supports]] = solution.labels[fixed.supports]
        straying = (solution.labels != number[partition.cluster]) & ~partition.is_outlier
        if np.mean(straying) <= _STRAYING or fixed.peaks.count <= merger.stats.peaks.count:
            return solution
        most = max(fixed.peaks.count // 2, merger.stats.peaks.count)


def _fixed_rows(plain: Merger, partition: Partition, count: int, threshold: float | str | None) -> FixedRows:
    graph, peaks = plain.graph, plain.stats.peaks
    if peaks.count != count:
        peaks = find_peaks(graph, count, graph.copies)
    limits: OutlierLimits | None
    if threshold is None:
        is_outlier, limits = np.zeros_like(graph.rows, bool), None
    elif isinstance(threshold, str):
        is_outlier, limits = partition.is_outlier, partition.limits
    else:
        is_outlier, limits = published_outliers(graph, peaks, threshold)
    return FixedRows(peaks, peaks.supports[~is_outlier[peaks.supports]], is_outlier, limits)


def _supporting_most(
    plain: Merger, partition: Partition, most: int, threshold: float | str | None
) -> FixedRows:
    """Use fewer neighbours until every cluster has a supporting object, or as many as can have one."""
    best, n_best = None, -1
    for count in _lowered(most):
        fixed = _fixed_rows(plain, partition, count, threshold)
        if (n_supported := len(np.unique(partition.cluster[fixed.supports]))) > n_best:
            best, n_best = fixed, n_supported
        if n_best > partition.cluster.max():
            break
    assert best is not None
    return best


def _lowered(count: int) -> Iterator[int]:
    while count:
        yield count
        count -= 1 + count // 32
