"""Nearest neighbours on a GPU: the host code of ``neighbors.cu``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.flow import CudaFlow
from gpuclust.backends.cuda.rows import WORK_PER_WAIT, CudaRows
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.memory import require_host_memory
from gpuclust.backends.protocol.graph import NEIGHBORS_WAY_OUT, Flow, GraphPrimitives
from gpuclust.backends.protocol.rows import PerRow
from gpuclust.backends.space import Distance

_METRICS = ("Squared", "Manhattan")
BOUND_CHUNKS = Kernel("neighbors.cu", "bound_chunks", FLOATS)
CURVE_POSITIONS = Kernel("neighbors.cu", "curve_positions", FLOATS)
SEARCH_CHUNKS = Kernel("neighbors.cu", "search_chunks", FLOATS, (2, 4, 8), _METRICS)
SEARCH_TILES = Kernel("neighbors.cu", "search_tiles", FLOATS, _METRICS)
FINGERPRINT_ROWS = Kernel("neighbors.cu", "fingerprint_rows", FLOATS)

_BLOCK_QUERIES = 128
"""CHUNK of neighbors.cu, and the rows of a Tile."""
_THREADS = 256
_BOXED_FEATURES = 8
_FULL_GRID = 264
"""Blocks that keep a large GPU busy."""


@dataclass
class _Sorted:
    """Rows along the Z-order curve."""

    rows: DeviceArray
    names: DeviceArray
    boxes: DeviceArray
    positions: DeviceArray


class CudaGraph(CudaRows, GraphPrimitives):
    """Searches need all rows, and the result, on the device."""

    flow: ClassVar[type[Flow]] = CudaFlow

    def neighbors(self, count: int, queries: Self | None = None, unit: float = 1.0) -> tuple[PerRow, PerRow]:
        asking, dtype, kind = queries or self, self.space.dtype, self.space.distance
        (n, d), n_queries = (self.n_rows, self.n_features), asking.n_rows
        what = f"{count:,} neighbours of each row"
        if asking.on_host:
            require_host_memory(what, n_queries * count * (dtype.itemsize + 12), NEIGHBORS_WAY_OUT)
        rows = self.whole()
        points = runtime.on_current_device(queries.whole()) if queries else rows
        distances = runtime.empty((n_queries, count), dtype, what, NEIGHBORS_WAY_OUT)
        indices = runtime.empty((n_queries, count), np.int32, what, NEIGHBORS_WAY_OUT)
        metric = _METRICS[kind == Distance.MANHATTAN]
        if d <= _BOXED_FEATURES:
            along_curve = _curve_through(rows)
            ours = theirs = along_curve(rows)
            landing = None
            if queries:
                ours = along_curve(points)
                landing = runtime.cupy().searchsorted(theirs.positions, ours.positions)
            launch, threads = SEARCH_CHUNKS[dtype, runtime.point_width(d), metric], _BLOCK_QUERIES
            sides: tuple = (ours.rows, ours.names, ours.boxes, n_queries, landing)
            sides += (theirs.rows, theirs.names, theirs.boxes, n)
            pairs = min(n, (100 * count) << d) + n // _BLOCK_QUERIES
        else:
            launch, threads = SEARCH_TILES[dtype, metric], _THREADS
            sides, pairs = (points, n_queries, rows, n, queries is None), n
        blocks = ceil_div(n_queries, _BLOCK_QUERIES)
        step = max(_FULL_GRID, int(WORK_PER_WAIT / (_BLOCK_QUERIES * pairs * (2 * d + 3))))
        for first in range(0, blocks, step):
            if first:
                runtime.wait()
            outputs = kind == Distance.EUCLIDEAN, float(unit), distances, indices
            launch(min(step, blocks - first), threads, *sides, first, d, count, *outputs)
        return asking.deliver(distances), asking.deliver(indices)

    def fingerprints(self) -> np.ndarray:
        prints = runtime.empty(self.n_rows, np.uint64)
        FINGERPRINT_ROWS[self.space.dtype](
            ceil_div(self.n_rows, _THREADS), _THREADS, self.whole(), self.n_rows, self.n_features, prints
        )
        return runtime.download(prints)


def _boxes(rows: DeviceArray) -> DeviceArray:
    n, d = rows.shape
    boxes = runtime.empty((2 * ceil_div(n, _BLOCK_QUERIES), d), rows.dtype)
    BOUND_CHUNKS[rows.dtype](len(boxes) // 2, 32, rows, n, d, boxes)
    return boxes


def _curve_through(rows: DeviceArray) -> Callable[[DeviceArray], _Sorted]:
    """Return a function that sorts rows along the curve through the cube around these."""
    ends = runtime.download(_boxes(rows)).astype(np.float64)
    corner, side = runtime.upload(ends.min(axis=0)), float(np.ptp(ends, axis=0).max())

    def along_curve(points: DeviceArray) -> _Sorted:
        (n, d), cupy = points.shape, runtime.cupy()
        positions = runtime.empty(n, np.uint64)
        CURVE_POSITIONS[points.dtype](
            ceil_div(n, _THREADS), _THREADS, points, n, d, corner, 1 / max(side, 1e-200), positions
        )
        names = cupy.argsort(positions)
        ordered = cupy.take(points, names, axis=0)
        return _Sorted(ordered, names, _boxes(ordered), cupy.take(positions, names))

    return along_curve
