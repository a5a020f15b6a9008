"""Exact distances between blocks of rows on the host."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from gpuclust.host.blas import product
from gpuclust.host.screen import Lifted, recheck
from gpuclust.host.threads import for_each, split_rows

DIRECT_FEATURES = 6
"""Up to this many features, summing differences is faster than a matrix product and its recheck."""


def squared_distances(
    left: np.ndarray, right: np.ndarray, lifted: Callable[[], Lifted] | None = None
) -> np.ndarray:
    """Return all squared distances in float64, at least as accurate as differences in the rows' dtype.

    `lifted` returns `right` in float64, if the caller keeps that from one call to the next.
    """
    if left.shape[1] <= DIRECT_FEATURES or (min(len(left), len(right)) <= 4 and not lifted):
        return cdist(left, right, "sqeuclidean")
    screen, queries = (
        lifted() if lifted else Lifted.of(right, left.mean(axis=0, dtype=np.float64), np.float64)
    )
    squares = product(screen.candidates(left), queries.T)
    # Cancellation costs log2(‖q‖² / square) bits, and float32 rows have 29 to spare in float64.
    doubtful = np.flatnonzero(squares <= queries[:, -1] * (2.0**-23 if left.dtype == np.float32 else 2.0**-3))
    if len(doubtful) > squares.size // 4:
        return cdist(left, right, "sqeuclidean")
    i, j = np.divmod(doubtful, len(right))
    squares[i, j] = recheck(left, i, right, j, np.float64)
    return squares


class CenterGaps:
    """Each centre's distance to the `nearest` and the `farthest` other one, in memory linear in k."""

    def __init__(self, centers: np.ndarray, spreads: np.ndarray | None = None) -> None:
        """With (s, k) `spreads`, also find each cluster's worst Davies-Bouldin ratio for each of the s."""
        k = len(centers)
        spreads = np.empty((0, k)) if spreads is None else spreads
        self.nearest, self.farthest, self.ratios = np.empty(k), np.empty(k), np.empty(spreads.shape)

        def work(part: slice) -> None:
            gaps = np.sqrt(squared_distances(centers[part], centers))
            self.farthest[part] = gaps.max(axis=1)
            np.fill_diagonal(gaps[:, part], np.inf)
            self.nearest[part] = gaps.min(axis=1)
            for spread, worst in zip(spreads, self.ratios, strict=True):
                sums, infinite = spread[part, None] + spread, np.full_like(gaps, np.inf)
                worst[part] = np.divide(sums, gaps, out=infinite, where=gaps > 0).max(axis=1)

        for_each(work, split_rows(k, max(64, (1 << 18) // k)))
