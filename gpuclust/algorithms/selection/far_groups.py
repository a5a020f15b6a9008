"""Adds to a uniform sample the small, far groups of rows that it missed."""

import numpy as np

from gpuclust.algorithms.kmeans.seeding import plain_plus_plus
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs, farthest_rows
from gpuclust.host.sparse_distances import squares_between

MOST_ROWS = 256
MOST_GROUPS = 8
ROUGH_CENTERS = 32


def far_groups(data: Source, centers: np.ndarray, least_gain: float) -> np.ndarray:
    """Return the positions of a few rows, each of which as a new centre would save more than `least_gain`."""
    far = data.run(farthest_rows, centers, min(MOST_ROWS, data.most_gathered, 1 + data.n_rows // 16))
    costs, weights = far.cost, data.weights_of(far.index)
    if costs @ weights <= least_gain:
        return far.index[:0]
    rows, chosen = data.host_rows(far.index), []
    squares = squares_between(rows, rows)
    for _ in range(MOST_GROUPS):
        gains = np.einsum("ij,j->i", np.maximum(costs - squares, 0), weights)
        if gains.max() <= least_gain:
            break
        chosen.append(gains.argmax())
        costs = np.minimum(costs, squares[chosen[-1]])
    return far.index[chosen]


def with_far_groups(data: Source, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the positions of a uniform sample, with a row of each weighty far group that it missed."""
    sample = data.subset(chosen)
    rough = plain_plus_plus(sample, ROUGH_CENTERS, rng)
    error = sample.run(cluster_costs, rough[None]).cost.sum() * data.n_rows / len(chosen)
    far = np.setdiff1d(far_groups(data, rough, error / (4 * data.n_features)), chosen)
    return np.union1d(rng.choice(chosen, len(chosen) - len(far), replace=False), far) if len(far) else chosen
