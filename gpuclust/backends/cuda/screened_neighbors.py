"""Nearest neighbours by the tensor-core screen: the host code of ``screened_neighbors.cu``."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime, screen
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.screen import TILE, Frame, Halves
from gpuclust.backends.cuda.screen_probe import screen_pays
from gpuclust.backends.cuda.shapes import SIZES, THREADS, WARP
from gpuclust.host.threads import split_rows

PRUNE_CANDIDATES = Kernel("screened_neighbors.cu", "prune_candidates")
RECHECK_NEIGHBORS = Kernel("screened_neighbors.cu", "recheck_neighbors", FLOATS)
PLACE_NEIGHBORS = Kernel("screened_neighbors.cu", "place_neighbors", FLOATS)

LEAST_QUERIES = 32 * TILE
"""Fewer leave most of the GPU idle, while the direct search also splits the rows."""
_GROWTH = 3
"""A round multiplies the rows that were met by this, and so the lists too, until they are pruned."""
_ROOM = 8
"""Entries of a list for each neighbour: for that growth, for close calls, and for chance."""
_LIST_BYTES = 1 << 28


def screens_neighbors(rows: DeviceArray, queries: DeviceArray | None, count: int) -> bool:
    """Return whether the screen suits this search, and its float16 rows fit."""
    (n, d), n_queries = rows.shape, len(rows if queries is None else queries)
    if n_queries < LEAST_QUERIES or _ROOM * (count + 1) > min(SIZES.MOST_CANDIDATES, n):
        return False
    rounded = n + (queries is not None) * n_queries
    return screen_pays(n_queries, n, d) and 2 * rounded * Halves.row_bytes(d) <= runtime.free_bytes()


def search_by_screen(
    rows: DeviceArray, queries: DeviceArray | None, out: Any, search_directly: Callable[..., None]
) -> None:
    """Fill `out` as ``search_directly(queries, out)`` would, which gets those with too many close calls."""
    own, (n, d), points = queries is None, rows.shape, rows if queries is None else queries
    frame, wanted = Frame.around(rows), out["count"] + own
    theirs = Halves(rows, frame, are_candidates=True, stride=_scattering_stride(n))
    ours = theirs if own else Halves(points, frame)
    width = screen.padded(_ROOM * wanted, TILE)
    left = {"left_over": runtime.empty(len(points), np.int64), "n_left_over": runtime.zeros(1, np.int32)}
    inputs = {"queries": points, "rows": rows, "n": n, "d": d, "stride": theirs.stride, "own": own}
    most = min(_LIST_BYTES, runtime.free_bytes() // 2) // (8 * width + 8)
    most = min(most, max(int(runtime.work_per_wait(rows.dtype) / (4 * d * width)), LEAST_QUERIES))
    for span in screen.in_tiles(len(points), most):
        lists = _candidates(ours, span, theirs, wanted, width)
        grid = ceil_div(lists["n_slots"] * WARP, TILE)
        RECHECK_NEIGHBORS[rows.dtype](grid, TILE, **inputs, first_place=span.start, **lists, **out, **left)
        del lists
    del ours, theirs
    left_over = left["left_over"][: int(runtime.download(left["n_left_over"])[0])]
    if not len(left_over):
        return
    for part in split_rows(
        len(left_over), max(1, runtime.free_bytes() // 4 // ((d + 3 * wanted) * rows.itemsize))
    ):
        picks = left_over[part]
        values, numbers = (runtime.empty((len(picks), wanted), dtype) for dtype in (rows.dtype, np.int32))
        search_directly(
            points.take(picks, axis=0), out | {"count": wanted, "distances": values, "indices": numbers}
        )
        found = {
            "left_over": picks,
            "n_left_over": len(picks),
            "own": own,
            "values": values,
            "numbers": numbers,
        }
        result = {name: out[name] for name in ("count", "distances", "indices")}
        PLACE_NEIGHBORS[rows.dtype](ceil_div(len(picks), THREADS), THREADS, **found, **result)


def _scattering_stride(n: int) -> int:
    """Return a step that visits all n rows, so that the first few are a sample even if they are sorted."""
    return next(step for step in itertools.count(int(n * (math.sqrt(5) - 1) / 2)) if math.gcd(step, n) == 1)


def _candidates(ours: Halves, span: slice, theirs: Halves, wanted: int, width: int) -> dict[str, Any]:
    """Return lists that hold the `wanted` nearest of some queries, unless they have overflowed."""
    n_slots, places, meeting = span.stop - span.start, len(theirs.squares), ours.meeting(theirs, span)
    numbers = runtime.empty((n_slots, width), np.int32)
    lists = {
        "scores": runtime.empty((n_slots, width), np.float32),
        "found": runtime.zeros(n_slots, np.int32),
    }
    lists["cutoffs"] = runtime.cupy().full(n_slots, screen.OPEN_CUTOFF, np.float32)
    bounds = {"query_squares": ours.squares[span], "errors": ours.errors[span], "extremes": theirs.extremes}
    sizes = {"n_slots": n_slots, "width": width}
    column_work = max(n_slots, TILE * screen.busy_blocks()) * screen.pair_work(ours.depth)
    most = screen.padded(max(1, int(runtime.work_per_wait(np.dtype(np.float32)) / column_work)), TILE)
    begin, end, unawaited = 0, TILE * ceil_div(wanted, TILE // 2), 0
    while begin < places:
        end = min(end, begin + most, places)
        if (unawaited := unawaited + end - begin) > 2 * most:
            runtime.wait()
            unawaited = end - begin
        screen.collect_candidates(meeting, range(begin, end), numbers, **lists)
        grid = ceil_div(n_slots * WARP, THREADS)
        PRUNE_CANDIDATES(
            grid, THREADS, **bounds, **sizes, depth=ours.depth, wanted=wanted, numbers=numbers, **lists
        )
        begin, end = end, _GROWTH * end
    return sizes | {"found": lists["found"], "numbers": numbers}
