"""Starts k-means from an earlier solution, usually one at another k.

Clusters are split, the halves settle, and Ward's criterion merges them down to k. That spends the centres
where they gain most, even on a small cluster beside large ones, and mends the earlier solution's faults.
"""

from collections.abc import Mapping

import numpy as np

from gpuclust.algorithms.kmeans.far_groups import far_groups
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.algorithms.kmeans.swaps import split_worst
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.runs import Stopping
from gpuclust.host.blas import serial_blas
from gpuclust.host.distances import squared_distances
from gpuclust.host.screen import squared_norms
from gpuclust.host.threads import split_rows

SETTLING_STEPS = 4
SPLITS_A_STEP = 16
"""The most clusters split for each step from the solved k, so that a small step costs little beside Lloyd."""


def warm_start(
    data: Source, k: int, solved: Mapping[int, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return `k` centres made from the nearest of the `solved` ones."""
    centers = solved[min(solved, key=lambda other: (abs(other - k), -other))]
    count = min(max(2 * len(centers), k + k // 2), data.n_rows) - len(centers)
    count = min(count, SPLITS_A_STEP * max(abs(k - len(centers)), 1))
    costs = data.run(cluster_costs, centers[None])
    if not costs.cost.any():
        return np.resize(centers, (k, data.n_features))
    # Halving a round cluster saves about its cost over the number of features.
    far = far_groups(data, centers, costs.cost.mean() / (4 * data.n_features))
    halves = np.concatenate([split_worst(data, centers, costs, count, rng), data.take(far)])[: data.n_rows]
    return _settled_and_merged(data, halves, k)


def _settled_and_merged(data: Source, centers: np.ndarray, k: int) -> np.ndarray:
    settled = lloyd(data, centers[None], Stopping(SETTLING_STEPS, 0.0)).centers
    merged = ward_merged(settled[0].astype(np.float64), data.run(cluster_costs, settled).weight[0], k)
    return data.space.centers_from_means(merged)


def ward_merged(centers: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Merge the two clusters that add the least SSE until `k` are left, and return their centres."""
    centers, weights = centers.copy(), np.maximum(weights, 2.0**-30)
    alive = np.ones(len(centers), bool)

    def cheapest(cluster: int) -> tuple[float, int]:
        costs = squared_norms(centers - centers[cluster]) / (1 / weights + 1 / weights[cluster])
        costs[~alive] = costs[cluster] = np.inf
        return costs.min(), costs.argmin()

    # A merge never makes another one cheaper, so an outdated cost is a lower bound until it is looked at.
    bounds = np.empty(len(centers))
    for part in split_rows(len(centers), 1 + (1 << 20) // len(centers)):
        with serial_blas():
            costs = squared_distances(centers[part], centers) / (1 / weights + 1 / weights[part, None])
        np.fill_diagonal(costs[:, part], np.inf)
        bounds[part] = 0.999 * costs.min(axis=1)
    for _ in range(len(centers) - k):
        while True:
            kept = int(bounds.argmin())
            bounds[kept], partner = cheapest(kept)
            if bounds[kept] <= bounds.min():
                break
        weights[kept] += weights[partner]
        centers[kept] += (centers[partner] - centers[kept]) * (weights[partner] / weights[kept])
        alive[partner], bounds[partner] = False, np.inf
    return centers[alive]
