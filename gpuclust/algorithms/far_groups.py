"""Finds small groups of rows that lie far from every centre.

Splitting the cluster that holds such a group cuts its bulk in two and leaves the group where it was.
"""

import numpy as np

from gpuclust.backends.numpy.distances import squared_distances
from gpuclust.backends.protocol import Data
from gpuclust.backends.threads import serial_blas

MOST_ROWS = 256
MOST_GROUPS = 8


def far_groups(data: Data, centers: np.ndarray, least_gain: float) -> np.ndarray:
    """Return the positions of a few rows, each of which as a new centre would save more than `least_gain`."""
    far = data.farthest(centers, min(MOST_ROWS, 1 + data.n_rows // 16))
    costs, weights = far.cost, data.weights_of(far.index)
    if costs @ weights <= least_gain:
        return far.index[:0]
    rows, chosen = data.take(far.index), []
    with serial_blas():
        squares = squared_distances(rows, rows)
    for _ in range(MOST_GROUPS):
        gains = np.einsum("ij,j->i", np.maximum(costs - squares, 0), weights)
        if gains.max() <= least_gain:
            break
        chosen.append(gains.argmax())
        costs = np.minimum(costs, squares[chosen[-1]])
    return far.index[chosen]
