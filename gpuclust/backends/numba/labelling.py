"""Finds each row's nearest centre by the cheaper of two routes, which give the same labels."""

import numpy as np

from gpuclust.backends.numba import nearest, screen
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.rows import NumbaRows
from gpuclust.backends.numba.screen import RoundedRows
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numpy.rows import read_only
from gpuclust.backends.threads import for_each, split_rows

_SCREENED_FEATURES = 12
"""Narrower rows are always searched directly."""


def search(
    block: np.ndarray, centers: np.ndarray, depth: int, labels: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """Return labels, and the least and second least squared distances. Those beyond `depth` are empty."""
    n, dtype = len(block), block.dtype
    labels = np.empty(n, np.int32) if labels is None else labels
    squares, seconds = np.empty(n * (depth > 0), dtype), np.empty(n * (depth > 1), dtype)
    tile = scratch(lane_count(dtype) * block.shape[1], dtype)
    nearest.nearest_centers(block, read_only(centers), labels, squares, seconds, tile)
    return labels, squares, seconds


def own_squares(block: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the centre that its label names."""
    squares = np.empty(len(block), block.dtype)
    nearest.own_squares(block, read_only(centers), labels, squares)
    return squares


def _middle(rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # unscanned rows may not be finite, and are then all close calls
        return rows[:: 1 + len(rows) // 64].mean(axis=0, dtype=np.float64).astype(rows.dtype)


class NumbaLabelling(NumbaRows):
    """Costs are rough cycles a row. They choose a route, and never change a result."""

    _rounded: RoundedRows | None = None
    _screening_pays = True

    def exact_cost(self, k: int) -> float:
        """Return the cost of searching `k` centres directly."""
        d, dtype = self.n_features, self.space.dtype
        return k * (d + 1.5) / lane_count(dtype) + d * dtype.itemsize / 8

    def screened_cost(self, k: int, kept: bool) -> float:
        """Return the cost of screening them first, from rows that are `kept` rounded or are rounded anew."""
        d = self.n_features
        if not (self._screening_pays and k > 1 and _SCREENED_FEATURES <= d <= screen.MOST_FEATURES):
            return np.inf
        reading = d / 6 if kept else d * self.space.dtype.itemsize / 5
        return k * (d / 2 + 5) / screen.WIDTH + reading + self.exact_cost(k) / 16

    def labelling_cost(self, k: int) -> float:
        """Return the cost of `find_labels`."""
        return min(self.exact_cost(k), self.screened_cost(k, self._rounded is not None))

    def keep_rounded(self, k: int) -> None:
        """Before many passes: round the rows once, if that pays and fits in half the allowance."""
        fits = 4 * self.values.size <= self.spare_bytes
        if self._rounded is None and fits and self.screened_cost(k, kept=True) < self.exact_cost(k):
            spread = np.arange(0, self.n_rows, 1 + self.n_rows // 64)
            rounded = RoundedRows.blank(self.n_rows, _middle(self.take(spread)))
            ranges = split_rows(self.n_rows, 128 + (1 << 19) // self.n_features)
            for_each(lambda rows: rounded.part(rows).fill(self.block(rows)), ranges)
            self._rounded = rounded

    def find_labels(self, rows: slice, block: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> None:
        """Write the labels of a range that starts at a multiple of `screen.WIDTH`."""
        if self.labelling_cost(len(centers)) == self.exact_cost(len(centers)):
            search(block, centers, 0, labels)
            return
        kept = self._rounded
        rounded = kept.part(rows) if kept else RoundedRows.blank(len(block), _middle(block)).fill(block)
        close = rounded.screen(centers, labels)
        if len(close):
            labels[close] = search(read_only(block.take(close, axis=0)), centers, 0)[0]
        if len(close) > 64 + len(block) / 3:  # as with tight clusters far apart
            self._screening_pays = False

    def nearest(self, rows: slice, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a range's labels and squared distances to their centres."""
        block = self.block(rows)
        # The two sums round differently, so the shape alone must decide which is used.
        if self.n_features < _SCREENED_FEATURES:
            labels, squares, _ = search(block, centers, 1)
            return labels, squares
        labels = np.zeros(len(block), np.int32)
        if len(centers) > 1:
            self.find_labels(rows, block, centers, labels)
        return labels, own_squares(block, centers, labels)
