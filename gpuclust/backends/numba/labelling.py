"""Finds each row's nearest centre by the cheapest of four routes, which give the same labels."""

from enum import Enum, auto
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba import nearest
from gpuclust.backends.numba.byte_screen import screen_bytes
from gpuclust.backends.numba.integer_screen import MOST_FEATURES, WIDTH, RoundedRows
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.simd import lane_count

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


class Route(Enum):
    """A way to label rows. All but the first measure their close calls as tiles would."""

    TILES = auto()
    ROWS = auto()
    INTEGERS = auto()
    BYTES = auto()


def tile_cost(k: int, d: int, dtype: np.dtype) -> float:
    """Return the cost of the direct route. Costs are rough cycles a row, and never change a result."""
    return (k + -k % 4) * (1.3 * d + 2) / lane_count(dtype) + d * dtype.itemsize / 6


@lru_cache
def _cheapest(
    k: int, d: int, dtype: np.dtype, screens: bool, coarsely: bool, kept: bool
) -> tuple[Route, float]:
    costs, size = {Route.TILES: tile_cost(k, d, dtype)}, d * dtype.itemsize
    if screens and k <= 4:
        costs[Route.ROWS] = 20 + size / 8
    if screens and k > 1 and d <= MOST_FEATURES:
        rounding = d / 8 if kept else 25 + size / 5
        costs[Route.INTEGERS] = (k + -k % 4) * (0.65 * d + 9) / WIDTH + rounding + size / 64 + 5
        if coarsely:
            costs[Route.BYTES] = k * (0.35 * d + 15) / WIDTH + 200 + size / 2
    return min(costs.items(), key=itemgetter(1))


class Labeller:
    """Kept for each source."""

    def __init__(self, data: DenseSource) -> None:
        self.d, self.dtype = data.n_features, data.space.dtype
        self.rounded: RoundedRows | None = None
        self.screens = self.coarsely = self.d >= SCREENED_FEATURES

    def cheapest(self, k: int, kept: bool = False) -> tuple[Route, float]:
        """Return the route of `label` and its cost, or what they would be if rounded rows were `kept`."""
        return _cheapest(k, self.d, self.dtype, self.screens, self.coarsely, kept or self.rounded is not None)

    def keep_rounded(self, data: DenseSource, k: int, passes: int) -> None:
        """Keep the rounded rows from now on, if these `passes` repay that and it fits half the allowance."""
        if self.rounded or not self.screens or 4 * data.values.size > data.spare_bytes:
            return
        making = 25 + self.d * (self.dtype.itemsize / 5 + 0.5)
        if passes * (self.cheapest(k)[1] - self.cheapest(k, kept=True)[1]) > making:
            spread = read_only(data.take(np.arange(0, data.n_rows, 1 + data.n_rows // 63)))
            self.rounded = RoundedRows.blank(data.n_rows, spread, kept=True)

    def label(
        self, span: slice, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray, measured: bool = False
    ) -> Any:
        """Write the labels of a range that starts at a multiple of `WIDTH`. Return any `measured` squares."""
        # The two ways to a squared distance round differently, so the width alone decides which is used.
        if self.d < SCREENED_FEATURES:
            return search(rows, centers, labels, measured)[1]
        route, squares, done = self.cheapest(len(centers))[0], None, 0
        if route is Route.BYTES and (done := screen_bytes(rows, centers, labels)) < len(rows):
            self.coarsely = False  # it gave up, as where rows lie far nearer to a centre than to the middle
            self.label(slice(span.start + done, span.stop), rows[done:], centers, labels[done:])
            done = len(rows)
        elif route is Route.ROWS:
            squares, numbers = np.empty(len(rows), rows.dtype), np.arange(len(centers))
            done = nearest.nearest_by_rows(
                rows, read_only(centers), numbers, nearest.tie_errors(self.d, self.dtype), labels, squares
            )
        elif route is Route.INTEGERS:
            kept = self.rounded
            rounded = kept.part(span) if kept else RoundedRows.blank(len(rows), rows, kept=False)
            done = rounded.screen(rows, centers, labels)
        if done < len(rows):
            self.screens &= route is Route.TILES  # the others gave up, as with tight clusters far apart
            search(rows[done:], centers, labels[done:])
            squares = None
        return own_squares(rows, centers, labels) if measured and squares is None else squares
