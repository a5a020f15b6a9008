"""Nearest neighbours on a GPU: the host code of ``neighbors.cu``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.flow import CudaFlow
from gpuclust.backends.cuda.rows import CudaRows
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
MERGE_RANGES = Kernel("neighbors.cu", "merge_ranges", FLOATS)
FINGERPRINT_ROWS = Kernel("neighbors.cu", "fingerprint_rows", FLOATS)

_BLOCK_QUERIES = 128
"""CHUNK of neighbors.cu, and the rows of a Tile."""
_THREADS = 256
_BOXED_FEATURES = 8
_FULL_GRID = 264
"""Blocks that keep a large GPU busy."""
_SHARED_HEAP_BYTES = 36 << 10
_RANGE_ROWS = 100
"""The least rows of a range for each neighbour, so that filling its own heaps is a small part of its work."""

_Outputs = tuple[int, bool, float, DeviceArray, DeviceArray]
"""The neighbours a query, whether to take roots, the unit, the distances and the indices."""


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
        n_queries, what = asking.n_rows, f"{count:,} neighbours of each row"
        if asking.on_host:
            require_host_memory(what, n_queries * count * (dtype.itemsize + 12), NEIGHBORS_WAY_OUT)
        rows = self.whole()
        points = runtime.on_current_device(queries.whole()) if queries else None
        distances = runtime.empty((n_queries, count), dtype, what, NEIGHBORS_WAY_OUT)
        indices = runtime.empty((n_queries, count), np.int32, what, NEIGHBORS_WAY_OUT)
        search = self._search_chunks if self.n_features <= _BOXED_FEATURES else self._search_tiles
        search(rows, points, (count, kind == Distance.EUCLIDEAN, float(unit), distances, indices))
        return asking.deliver(distances), asking.deliver(indices)

    def fingerprints(self) -> np.ndarray:
        prints = runtime.empty(self.n_rows, np.uint64)
        FINGERPRINT_ROWS[self.space.dtype](
            ceil_div(self.n_rows, _THREADS), _THREADS, self.whole(), self.n_rows, self.n_features, prints
        )
        return runtime.download(prints)

    def _batches(self, n_queries: int, pairs: float) -> Iterator[tuple[int, int]]:
        """Yield the first block and the blocks of each launch, where a query meets `pairs` rows."""
        blocks = ceil_div(n_queries, _BLOCK_QUERIES)
        step = max(_FULL_GRID, int(self.work_per_wait / (_BLOCK_QUERIES * pairs * (2 * self.n_features + 3))))
        for first in range(0, blocks, step):
            if first:
                runtime.wait()
            yield first, min(step, blocks - first)

    @property
    def _metric(self) -> str:
        return _METRICS[self.space.distance == Distance.MANHATTAN]

    def _search_chunks(self, rows: DeviceArray, queries: DeviceArray | None, outputs: _Outputs) -> None:
        (n, d), count, along_curve = rows.shape, outputs[0], _curve_through(rows)
        theirs = along_curve(rows)
        ours = theirs if queries is None else along_curve(queries)
        landing = None if queries is None else runtime.cupy().searchsorted(theirs.positions, ours.positions)
        shared = count * _BLOCK_QUERIES * (rows.itemsize + 4)
        shared = shared if shared <= _SHARED_HEAP_BYTES else 0
        inputs = (ours.rows, ours.names, ours.boxes, len(ours.rows), landing)
        among = theirs.rows, theirs.names, theirs.boxes, n
        launch = SEARCH_CHUNKS[rows.dtype, runtime.point_width(d), self._metric]
        for first, blocks in self._batches(len(ours.rows), min(n, (100 * count) << d) + n // _BLOCK_QUERIES):
            launch(blocks, _BLOCK_QUERIES, *inputs, *among, shared > 0, first, d, *outputs, shared=shared)

    def _search_tiles(self, rows: DeviceArray, queries: DeviceArray | None, outputs: _Outputs) -> None:
        (n, d), count, points = rows.shape, outputs[0], rows if queries is None else queries
        ranges = 2 * _FULL_GRID // ceil_div(len(points), _BLOCK_QUERIES)
        span = max(ceil_div(n, max(ranges, 1)), _RANGE_ROWS * count)
        ranges, partial = ceil_div(n, span), outputs
        if ranges > 1:
            shape = ranges, len(points), count
            partial = count, False, 1.0, runtime.empty(shape, rows.dtype), runtime.empty(shape, np.int32)
        inputs = points, len(points), rows, n, queries is None, span
        for first, blocks in self._batches(len(points), n):
            SEARCH_TILES[rows.dtype, self._metric]((blocks, ranges), _THREADS, *inputs, first, d, *partial)
        if ranges > 1:
            grid = ceil_div(len(points), _THREADS)
            MERGE_RANGES[rows.dtype](grid, _THREADS, *partial[3:], ranges, len(points), *outputs)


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
