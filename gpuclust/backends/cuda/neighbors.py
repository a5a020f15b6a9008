"""Nearest neighbours on a GPU: the host code of ``neighbors.cu``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.distances import METRICS, metric_of
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS, WARP
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import neighbors as steps
from gpuclust.host.memory import require_host_memory

BOUND_CHUNKS = Kernel("neighbors.cu", "bound_chunks", FLOATS)
CURVE_POSITIONS = Kernel("neighbors.cu", "curve_positions", FLOATS)
SEARCH_CHUNKS = Kernel("neighbors.cu", "search_chunks", FLOATS, (2, 4, 8), METRICS)
SEARCH_TILES = Kernel("neighbors.cu", "search_tiles", FLOATS, METRICS)
MERGE_RANGES = Kernel("neighbors.cu", "merge_ranges", FLOATS)
FINGERPRINT_ROWS = Kernel("neighbors.cu", "fingerprint_rows", FLOATS)

_BOXED_FEATURES = 8
_FULL_GRID = 264
"""Blocks that keep a large GPU busy."""
_SHARED_HEAP_BYTES = 36 << 10
_RANGE_ROWS = 100
"""The least rows of a range for each neighbour, so that filling its own heaps is a small part of its work."""


@dataclass
class _Sorted:
    """Rows along the Z-order curve."""

    rows: DeviceArray
    names: DeviceArray
    boxes: DeviceArray
    positions: DeviceArray


@steps.find_neighbors.on("cuda")
def find_neighbors(
    data: DeviceSource, count: int, queries: Any = None, unit: float = 1.0
) -> tuple[PerRow, PerRow]:
    """All rows, and the result, have to fit on the device."""
    asking, (_, dtype, what, way_out) = queries or data, steps.neighbors_output(count, data.space.dtype)
    if asking.on_host:
        require_host_memory(what, asking.n_rows * count * (dtype.itemsize + 12), way_out)
    rows, points = data.whole(), runtime.on_current_device(queries.whole()) if queries else None
    out = {"count": count, "root": data.space.distance == Distance.EUCLIDEAN, "unit": unit}
    out["distances"] = runtime.empty((asking.n_rows, count), dtype, what, way_out)
    out["indices"] = runtime.empty((asking.n_rows, count), np.int32, what, way_out)
    (_search_chunks if data.n_features <= _BOXED_FEATURES else _search_tiles)(data, rows, points, out)
    return asking.deliver(out["distances"]), asking.deliver(out["indices"])


@steps.held_rows.on("cuda")
def held_rows(data: DeviceSource) -> Source:
    return data.wrap_working_rows(data.whole(), data.weights)


steps.rows_at.on("cuda")(DeviceSource.gather)


@steps.fingerprints.on("cuda")
def fingerprints(data: DeviceSource) -> PerRow:
    (n, d), prints = data.values.shape, runtime.empty(data.n_rows, np.uint64)
    FINGERPRINT_ROWS[data.space.dtype](
        ceil_div(n, THREADS), THREADS, rows=data.whole(), n=n, d=d, prints=prints
    )
    return data.deliver(prints)


def _search_chunks(data: DeviceSource, rows: DeviceArray, queries: DeviceArray | None, out: Any) -> None:
    (n, d), count, along_curve = rows.shape, out["count"], _curve_through(rows)
    theirs = along_curve(rows)
    ours = theirs if queries is None else along_curve(queries)
    landing = None if queries is None else runtime.cupy().searchsorted(theirs.positions, ours.positions)
    heap_bytes = count * SIZES.BOX_ROWS * (rows.itemsize + 4)
    shared = heap_bytes if heap_bytes <= _SHARED_HEAP_BYTES else 0
    inputs = {"queries": ours.rows, "query_names": ours.names, "query_boxes": ours.boxes, "landing": landing}
    inputs |= {"rows": theirs.rows, "row_names": theirs.names, "boxes": theirs.boxes, "n": n, "d": d}
    inputs |= {"n_queries": len(ours.rows), "shared_heaps": shared > 0, "shared": shared}
    launch = SEARCH_CHUNKS[rows.dtype, runtime.point_width(d), metric_of(data.space.distance)]
    pairs = min(n, (100 * count) << d) + n // SIZES.BOX_ROWS
    for top, blocks in data.launches(len(ours.rows), SIZES.BOX_ROWS, pairs * (2 * d + 3)):
        launch(blocks, SIZES.BOX_ROWS, **inputs, first_block=top // SIZES.BOX_ROWS, **out)


def _search_tiles(data: DeviceSource, rows: DeviceArray, queries: DeviceArray | None, out: Any) -> None:
    (n, d), count, points = rows.shape, out["count"], rows if queries is None else queries
    ranges = 2 * _FULL_GRID // ceil_div(len(points), SIZES.BOX_ROWS)
    span = max(ceil_div(n, max(ranges, 1)), _RANGE_ROWS * count)
    ranges, partial = ceil_div(n, span), out
    if ranges > 1:
        shape = ranges, len(points), count
        values, numbers = runtime.empty(shape, rows.dtype), runtime.empty(shape, np.int32)
        partial = {"count": count, "root": False, "unit": 1.0, "distances": values, "indices": numbers}
    inputs = {"queries": points, "n_queries": len(points), "rows": rows, "n": n, "d": d, "span": span}
    launch = SEARCH_TILES[rows.dtype, metric_of(data.space.distance)]
    for top, blocks in data.launches(len(points), SIZES.BOX_ROWS, n * (2 * d + 3)):
        launch(
            (blocks, ranges),
            THREADS,
            **inputs,
            jobs=None,
            slots=None,
            own=queries is None,
            first_block=top // SIZES.BOX_ROWS,
            **partial,
        )
    if ranges > 1:
        parts = {"values": values, "numbers": numbers, "ranges": ranges, "n_queries": len(points)}
        MERGE_RANGES[rows.dtype](ceil_div(len(points), THREADS), THREADS, **parts, **out)


def _boxes(rows: DeviceArray) -> DeviceArray:
    n, d = rows.shape
    boxes = runtime.empty((2 * ceil_div(n, SIZES.BOX_ROWS), d), rows.dtype)
    BOUND_CHUNKS[rows.dtype](len(boxes) // 2, WARP, rows=rows, n=n, d=d, boxes=boxes)
    return boxes


def _curve_through(rows: DeviceArray) -> Callable[[DeviceArray], _Sorted]:
    """Return a function that sorts rows along the curve through the cube around these."""
    ends = _boxes(rows).astype(np.float64)
    corner = ends.min(axis=0)
    side = float((ends - corner).max())

    def along_curve(points: DeviceArray) -> _Sorted:
        (n, d), cupy = points.shape, runtime.cupy()
        positions = runtime.empty(n, np.uint64)
        cube = {"corner": corner, "scale": 1 / max(side, 1e-200), "positions": positions}
        CURVE_POSITIONS[points.dtype](ceil_div(n, THREADS), THREADS, rows=points, n=n, d=d, **cube)
        names = cupy.argsort(positions)
        ordered = cupy.take(points, names, axis=0)
        return _Sorted(ordered, names, _boxes(ordered), cupy.take(positions, names))

    return along_curve
