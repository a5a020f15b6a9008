"""Finds each row's nearest centre by the cheaper of two routes, which give the same labels."""

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba import nearest
from gpuclust.backends.numba.integer_screen import MOST_FEATURES, WIDTH, RoundedRows
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.simd import lane_count
from gpuclust.host.screen import rough_middle
from gpuclust.host.threads import for_each, split_rows

SCREENED_FEATURES = 12
"""Narrower rows are always searched directly."""


def search(
    rows: np.ndarray, centers: np.ndarray, labels: np.ndarray | None = None, measured: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and, if `measured`, the squared distances to those centres."""
    labels = np.empty(len(rows), np.int32) if labels is None else labels
    squares, tile = (
        np.empty(len(rows) * measured, rows.dtype),
        scratch(lane_count(rows.dtype) * rows.shape[1], rows.dtype),
    )
    nearest.nearest_centers(rows, read_only(centers), labels, squares, tile)
    return labels, squares


def own_squares(block: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the centre that its label names."""
    squares = np.empty(len(block), block.dtype)
    nearest.own_squares(block, read_only(centers), labels, squares)
    return squares


class Labeller:
    """Kept for each source. Costs are rough cycles a row: they choose a route, and never change a result."""

    def __init__(self, data: DenseSource) -> None:
        self.d, self.dtype = data.n_features, data.space.dtype
        self.rounded: RoundedRows | None = None
        self.screens = SCREENED_FEATURES <= self.d <= MOST_FEATURES

    def cost(self, k: int) -> float:
        """Return the cost of `label`."""
        return min(self._direct_cost(k), self._screened_cost(k, self.rounded is not None))

    def keep_rounded(self, data: DenseSource, k: int) -> None:
        """Before many passes: round the rows once, if that pays and fits in half the allowance."""
        pays = self._screened_cost(k, kept=True) < self._direct_cost(k)
        if self.rounded is None and pays and 4 * data.values.size <= data.spare_bytes:
            spread = np.arange(0, data.n_rows, 1 + data.n_rows // 64)
            rounded = RoundedRows.blank(data.n_rows, rough_middle(data.take(spread)))
            spans = split_rows(data.n_rows, 128 + (1 << 19) // self.d)
            for_each(lambda span: rounded.part(span).fill(data.rows(span)), spans)
            self.rounded = rounded

    def label(self, span: slice, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> None:
        """Write the labels of the rows in a range that starts at a multiple of `WIDTH`."""
        if not self.screens or self.cost(len(centers)) == self._direct_cost(len(centers)):
            search(rows, centers, labels)
            return
        kept = self.rounded
        rounded = kept.part(span) if kept else RoundedRows.blank(len(rows), rough_middle(rows)).fill(rows)
        close = rounded.screen(centers, labels)
        if len(close):
            labels[close] = search(read_only(rows.take(close, axis=0)), centers)[0]
        if len(close) > 64 + len(rows) / 3:  # as with tight clusters far apart
            self.screens = False

    def _direct_cost(self, k: int) -> float:
        return k * (self.d + 1.5) / lane_count(self.dtype) + self.d * self.dtype.itemsize / 8

    def _screened_cost(self, k: int, kept: bool) -> float:
        """Return the cost of screening first, from rows that are `kept` rounded or are rounded anew."""
        reading = self.d / 6 if kept else self.d * self.dtype.itemsize / 5
        cost = k * (self.d / 2 + 5) / WIDTH + reading + self._direct_cost(k) / 16
        return cost if self.screens and k > 1 else np.inf
