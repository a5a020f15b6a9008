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
from gpuclust.host.screen import distance_rounding, rough_middle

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


def screen_by_rows(
    rows: np.ndarray, centers: np.ndarray, labels: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """Write likely labels with their squared distances, and return the positions of the close calls."""
    d, close = rows.shape[1], np.empty(len(rows), np.int64)
    errors = 2 * distance_rounding(d, rows.dtype), d * float(np.finfo(rows.dtype).tiny)
    return close[: nearest.screen_by_rows(rows, read_only(centers), *errors, labels, squares, close)]


def own_squares(block: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the centre that its label names."""
    squares = np.empty(len(block), block.dtype)
    nearest.own_squares(block, read_only(centers), labels, squares)
    return squares


class Route(Enum):
    """A way to label rows. The two screens leave their close calls to the tiles."""

    TILES = auto()
    ROWS = auto()
    INTEGERS = auto()


class Labeller:
    """Kept for each source. Costs are rough cycles a row: they choose a route, and never change a result."""

    def __init__(self, data: DenseSource) -> None:
        self.d, self.dtype = data.n_features, data.space.dtype
        self.rounded: RoundedRows | None = None
        self.screens = self.d >= SCREENED_FEATURES

    def cheapest(self, k: int, kept: bool = False) -> tuple[Route, float]:
        """Return the route of `label` and its cost, or what they would be if rounded rows were `kept`."""
        fours, size = k + -k % 4, self.d * self.dtype.itemsize
        costs = {Route.TILES: fours * (1.3 * self.d + 2) / lane_count(self.dtype) + size / 6}
        if self.screens and k <= 4:
            costs[Route.ROWS] = 20 + size / 8
        if self.screens and k > 1 and self.d <= MOST_FEATURES:
            rounding = self.d / 8 if kept or self.rounded else 25 + size / 5
            costs[Route.INTEGERS] = fours * (0.65 * self.d + 9) / WIDTH + rounding + costs[Route.TILES] / 16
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
        route, squares, close = self.cheapest(len(centers))[0], None, np.empty(0, np.int64)
        if route is Route.ROWS:
            close = screen_by_rows(rows, centers, labels, squares := np.empty(len(rows), rows.dtype))
        elif route is Route.INTEGERS:
            kept = self.rounded
            rounded = (
                kept.part(span) if kept else RoundedRows.blank(len(rows), rough_middle(rows), kept=False)
            )
            close = rounded.screen(rows, centers, labels)
        else:
            search(rows, centers, labels)
        if len(close):
            labels[close], squares = search(read_only(rows.take(close, axis=0)), centers)[0], None
        if len(close) > 64 + len(rows) / 3:  # as with tight clusters far apart
            self.screens = False
        return own_squares(rows, centers, labels) if measured and squares is None else squares
