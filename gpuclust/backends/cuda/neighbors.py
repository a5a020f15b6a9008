"""Nearest neighbours on a GPU: the host code of ``neighbors.cu``."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.distances import METRICS, metric_of
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.screened_neighbors import screens_neighbors, search_by_screen
from gpuclust.backends.cuda.shapes import SIZES, THREADS, WARP
from gpuclust.backends.cuda.slices import MOST_BUDGET, run_until_finished, sliced_launches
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
SORT_HEAPS = Kernel("neighbors.cu", "sort_heaps", FLOATS)
FINGERPRINT_ROWS = Kernel("neighbors.cu", "fingerprint_rows", FLOATS)

_BOXED_FEATURES = 8
_FULL_GRID = 264
"""Blocks that keep a large GPU busy."""
_SHARED_HEAP_BYTES = 36 << 10
_TILE_COLUMNS = 64
_SHARED_LEVEL_WORK, _GLOBAL_LEVEL_WORK = 4_000, 20_000
"""The instructions that a multiprocessor could issue while a thread waits for one level of a heap."""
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
    if data.space.distance != Distance.MANHATTAN and screens_neighbors(rows, points, count):
        search_by_screen(rows, points, out, lambda *rest: _search_tiles(data, rows, *rest))
    else:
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
    inputs |= {"group_boxes": _boxes(theirs.boxes), "n_queries": len(ours.rows), "shared_heaps": shared > 0}
    chunk_work = SIZES.BOX_ROWS**2 * (2 * runtime.point_width(d) + 6)
    offer_work = _offer_work(count, _SHARED_LEVEL_WORK if shared else _GLOBAL_LEVEL_WORK)
    inputs |= {"chunk_work": chunk_work, "offer_work": offer_work, "shared": shared}
    kernel = SEARCH_CHUNKS[rows.dtype, runtime.point_width(d), metric_of(data.space.distance)]
    chunks = ceil_div(min(n, (100 * count) << d), SIZES.BOX_ROWS)
    expected = chunks * chunk_work + min(chunks, 10 + count) * SIZES.BOX_ROWS * offer_work

    def launch(grid: int, **part: Any) -> None:
        kernel(grid, SIZES.BOX_ROWS, **inputs, **out, **part)

    run_until_finished(data, ceil_div(len(ours.rows), SIZES.BOX_ROWS), expected, launch)
    if not shared:
        _sort_heaps(data, out)


def _search_tiles(data: DeviceSource, rows: DeviceArray, queries: DeviceArray | None, out: Any) -> None:
    n, count, points = len(rows), out["count"], rows if queries is None else queries
    across = ceil_div(len(points), SIZES.BOX_ROWS)
    span = max(ceil_div(n, max(2 * _FULL_GRID // across, 1)), _RANGE_ROWS * count)
    ranges, values, numbers = ceil_div(n, span), out["distances"], out["indices"]
    if ranges > 1:
        shape = ranges, len(points), count
        values, numbers = runtime.empty(shape, rows.dtype), runtime.empty(shape, np.int32)
    plan = {"span": span, "own": queries is None, "jobs": None, "slots": None}
    fill_heaps(data, rows, points, ranges * across, min(span, n), plan, values, numbers)
    if ranges > 1:
        merge_heaps(data, values, numbers, out)
    else:
        _sort_heaps(data, out)


def fill_heaps(
    data: DeviceSource,
    rows: DeviceArray,
    queries: DeviceArray,
    n_blocks: int,
    usual_rows: float,
    plan: dict[str, Any],
    values: DeviceArray,
    numbers: DeviceArray,
) -> None:
    """Run `search_tiles` by a `plan`, in which a block meets about `usual_rows` rows."""
    (n, d), count = rows.shape, values.shape[-1]
    tile_work, offer_work = SIZES.BOX_ROWS * _TILE_COLUMNS * (2 * d + 6), _offer_work(count)
    inputs = {"queries": queries, "n_queries": len(queries), "rows": rows, "n": n, "d": d, "count": count}
    inputs |= {"tile_work": min(tile_work, MOST_BUDGET), "offer_work": offer_work}
    kernel = SEARCH_TILES[rows.dtype, metric_of(data.space.distance)]
    # In a random order, the i-th row enters a heap with the chance count / i. A thread has 8 queries.
    offers = 8 * (_TILE_COLUMNS + count * math.log(2 + usual_rows / count))
    expected = 1.5 * ((usual_rows / _TILE_COLUMNS + 1) * tile_work + offers * offer_work)

    def launch(grid: int, **part: Any) -> None:
        kernel(grid, THREADS, **inputs, **plan, distances=values, indices=numbers, **part)

    run_until_finished(data, n_blocks, expected, launch)


def merge_heaps(data: DeviceSource, values: DeviceArray, numbers: DeviceArray, out: Any) -> None:
    """Turn (ranges, queries, count) heaps into the result."""
    ranges, n, count = values.shape
    heaps = {"n_queries": n, "count": count, "distances": out["distances"], "indices": out["indices"]}
    for grid, part in sliced_launches(data, ceil_div(n, THREADS), ranges * count, _offer_work(count)):
        MERGE_RANGES[values.dtype](grid, THREADS, values=values, numbers=numbers, **heaps, **part)
    _sort_heaps(data, out)


def _sort_heaps(data: DeviceSource, out: Any) -> None:
    n, count = out["distances"].shape
    for grid, part in sliced_launches(data, ceil_div(n, THREADS), count, _offer_work(count)):
        SORT_HEAPS[out["distances"].dtype](grid, THREADS, n_queries=n, **out, **part)


def _offer_work(count: int, level_work: int = _GLOBAL_LEVEL_WORK) -> int:
    return count.bit_length() * level_work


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
