"""Splits clusters at random."""

import numpy as np

from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Source


def split_worst(
    data: Source, centers: np.ndarray, costs: ClusterCosts, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `centers` with `count` more, each in a cluster of great cost or of unusual spread."""
    cost, weight = costs.cost.ravel(), costs.weight.ravel()
    variance = cost / np.maximum(weight, np.finfo(float).tiny)
    # With many features a large, round cluster has the greatest cost, yet gains little from a split.
    excess = cost - weight * np.sort(variance)[len(cost) // 4]
    rankings = np.argsort([-cost, -excess], axis=1, kind="stable").T.ravel()
    candidates = [cluster for cluster in dict.fromkeys(rankings.tolist()) if cost[cluster] > 0]
    worst = np.resize(candidates, count)
    spread = np.sqrt(variance[worst] / data.n_features)
    offsets = 0.25 * spread[:, None] * rng.standard_normal((count, data.n_features))
    grown = np.concatenate([centers, centers[worst] + offsets])
    grown[worst] -= offsets
    return grown.astype(centers.dtype)
