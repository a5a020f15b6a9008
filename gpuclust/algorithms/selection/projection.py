"""Wide rows on their leading principal axes, where a search costs a fraction and finds the same groups."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.extmath import randomized_svd

from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.host.blas import serial_blas
from gpuclust.host.sparse_axes import SparseAxes

AXES = 96
"""Centres of k clusters span k - 1 axes. With 64, the smallest of 77 topics were crowded together."""
ROWS_AN_AXIS = 4
"""With fewer, each row draws its own centre so far towards itself that Lloyd's algorithm cannot move it."""
WIDE_VALUES = 1 << 20
"""Fewer values than this are searched quickly as they are."""


def is_wide(n_rows: int, n_features: int) -> bool:
    """Return whether there are so many features that a search on them all would be slow or stuck."""
    return n_features > 2 * AXES and (n_rows * n_features > WIDE_VALUES or n_features > n_rows)


class Projection:
    """The map from working rows to their leading principal axes."""

    def __init__(self, rows: np.ndarray, count: int, rng: np.random.Generator) -> None:
        # Unlike the mean, the median stays among the rows when one of them is huge.
        self.origin = np.median(rows[:: 1 + len(rows) // AXES], axis=0)
        with serial_blas():
            # One power iteration will do, as axes near the leading ones serve as well. Unless it is
            # normalised, it cubes the values, which overflows float32.
            self.axes = randomized_svd(
                rows - self.origin,
                count,
                n_iter=1,
                power_iteration_normalizer="LU",
                random_state=int(rng.integers(2**32)),
            )[2]

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows' coordinates on the axes."""
        with serial_blas():
            return (rows - self.origin) @ self.axes.T

    def invert(self, points: np.ndarray) -> np.ndarray:
        """Return the working rows, in float64, that have these coordinates and lie in the axes' span."""
        with serial_blas():
            return points.astype(np.float64) @ self.axes + self.origin


def projection_of(rows: Any, rng: np.random.Generator) -> Any:
    """Return the `Projection`, or the `SparseAxes`, of some host rows."""
    count = min(AXES, math.ceil(rows.shape[0] / ROWS_AN_AXIS))
    return (SparseAxes if issparse(rows) else Projection)(rows, count, rng)


def wrap_points(like: Source, points: np.ndarray) -> Source:
    """Return host points of any width as a source, with the back end, units and distance of `like`."""
    space = like.space
    metric = "sqeuclidean" if space.metric in ROW_METRICS else space.metric
    source = like.wrap_working_rows(np.ascontiguousarray(points, space.dtype))
    return source.prepare(
        replace(space, n_features=points.shape[1], metric=metric, origin=None, gapped=False)
    )
