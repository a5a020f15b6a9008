"""Finds each row's nearest centre by the cheapest of three routes, which give the same labels."""

from enum import Enum, auto
from operator import itemgetter
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba import nearest
from gpuclust.backends.numba.integer_screen import MOST_FEATURES, WIDTH, RoundedRows
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.simd import lane_count
from gpuclust.host.screen import rough_middle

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
    """A way to label rows. The last two measure their close calls as tiles would."""

    TILES = auto()
    ROWS = auto()
    INTEGERS = auto()


class Labeller:
    """Kept for each source. Costs are rough cycles a row: they choose a route, and never change a result."""

    def __init__(self, data: DenseSource) -> None:
        self.d, self.dtype = data.n_features, data.space.dtype
        self.rounded: RoundedRows | None = None
        self.screens = self.d >= SCREENED_FEATURES

    def tile_cost(self, k: int) -> float:
        """Return the cost of the direct route."""
        return (k + -k % 4) * (1.3 * self.d + 2) / lane_count(self.dtype) + self.d * self.dtype.itemsize / 6

    def cheapest(self, k: int, kept: bool = False) -> tuple[Route, float]:
        """Return the route of `label` and its cost, or what they would be if rounded rows were `kept`."""
        fours, size = k + -k % 4, self.d * self.dtype.itemsize
        costs = {Route.TILES: self.tile_cost(k)}
        if self.screens and k <= 4:
            costs[Route.ROWS] = 20 + size / 8
        if self.screens and k > 1 and self.d <= MOST_FEATURES:
            rounding = self.d / 8 if kept or self.rounded else 25 + size / 5
            costs[Route.INTEGERS] = fours * (0.65 * self.d + 9) / WIDTH + rounding + size / 64 + 5
        return min(costs.items(), key=itemgetter(1))

    def keep_rounded(self, data: DenseSource, k: int, passes: int) -> None:
        """Keep the rounded rows from now on, if these `passes` repay that and it fits half the allowance."""
        if self.rounded or not self.screens or 4 * data.values.size > data.spare_bytes:
            return
        making = 25 + self.d * (self.dtype.itemsize / 5 + 0.5)
        if passes * (self.cheapest(k)[1] - self.cheapest(k, kept=True)[1]) > making:
            spread = np.arange(0, data.n_rows, 1 + data.n_rows // 64)
            self.rounded = RoundedRows.blank(data.n_rows, rough_middle(data.take(spread)), kept=True)

    def label(
        self, span: slice, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray, measured: bool = False
    ) -> Any:
        """Write the labels of a range that starts at a multiple of `WIDTH`. Return any `measured` squares."""
        # The two ways to a squared distance round differently, so the width alone decides which is used.
        if self.d < SCREENED_FEATURES:
            return search(rows, centers, labels, measured)[1]
        route, squares, done = self.cheapest(len(centers))[0], None, 0
        if route is Route.ROWS:
            squares, numbers = np.empty(len(rows), rows.dtype), np.arange(len(centers))
            done = nearest.nearest_by_rows(
                rows, read_only(centers), numbers, nearest.tie_errors(rows), labels, squares
            )
        elif route is Route.INTEGERS:
            kept = self.rounded
            rounded = (
                kept.part(span) if kept else RoundedRows.blank(len(rows), rough_middle(rows), kept=False)
            )
            done = rounded.screen(rows, centers, labels)
        if done < len(rows):
            self.screens &= route is Route.TILES  # the others gave up, as with tight clusters far apart
            search(rows[done:], centers, labels[done:])
            squares = None
        return own_squares(rows, centers, labels) if measured and squares is None else squares
