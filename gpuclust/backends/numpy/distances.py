"""Exact distances between blocks of working rows. Matrix products only screen."""

import numpy as np
from scipy.spatial.distance import cdist

from gpuclust.backends.space import Distance
from gpuclust.backends.threads import serial_blas, split_rows

DIRECT_FEATURES = 6
"""Up to this many features, summing differences is faster than a matrix product and its recheck."""


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """Return each row's squared length."""
    return np.einsum("ij,ij->i", rows, rows)


def paired_squares(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row of `left` to the same row of `right`."""
    return squared_norms(left - right)


def _lifted(rows: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """Return float64 rows about `middle`, each followed by 1 and its squared length."""
    lifted = np.empty((len(rows), len(middle) + 2))
    lifted[:, -2], lifted[:, -1] = 1, squared_norms(np.subtract(rows, middle, out=lifted[:, :-2]))
    return lifted


def squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return all squared distances in float64, at least as accurate as differences in the rows' dtype."""
    n_features = left.shape[1]
    if n_features <= DIRECT_FEATURES or min(len(left), len(right)) <= 4:
        return cdist(left, right, "sqeuclidean")
    middle = left.mean(axis=0, dtype=np.float64)
    near_left, near_right = _lifted(left, middle), _lifted(right, middle)
    left_norms, right_norms = near_left[:, -1].copy(), near_right[:, -1]
    near_left[:, :-2] *= -2
    near_left[:, -2], near_left[:, -1] = left_norms, 1
    squares = near_left @ near_right.T
    # Cancellation costs log2(norms / squares) bits; float32 rows have 29 of them to spare. Where that
    # matters, the two rows are close and so have like norms: one of them can stand for both.
    doubtful = np.flatnonzero(squares <= right_norms * (2.0**-23 if left.dtype == np.float32 else 2.0**-3))
    if len(doubtful) > squares.size // 4:
        return cdist(left, right, "sqeuclidean")
    step = max(1, (1 << 17) // n_features)
    for start in range(0, len(doubtful), step):
        rows, columns = np.divmod(doubtful[start : start + step], len(right))
        squares[rows, columns] = paired_squares(left[rows].astype(np.float64, copy=False), right[columns])
    return squares


def nearest_gaps(centers: np.ndarray) -> np.ndarray:
    """Return the distance from each centre to the nearest other one."""
    least = np.empty(len(centers))
    with serial_blas():
        for part in split_rows(len(centers), 1 + (1 << 20) // len(centers)):
            squares = squared_distances(centers[part], centers)
            np.fill_diagonal(squares[:, part], np.inf)
            least[part] = squares.min(axis=1)
    return np.sqrt(least)


def block_distances(left: np.ndarray, right: np.ndarray, kind: Distance) -> np.ndarray:
    """Return all distances of one kind, in float64."""
    if kind == Distance.MANHATTAN:
        return cdist(left, right, "cityblock")
    squares = squared_distances(left, right)
    return np.sqrt(squares, out=squares) if kind == Distance.EUCLIDEAN else squares
