"""Nearest centres by the tensor-core screen: the host code of ``screened_labels.cu``."""

from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime, screen
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.screen import TILE, Frame, Halves
from gpuclust.backends.cuda.shapes import SIZES, THREADS, WARP, Shape
from gpuclust.host.threads import split_rows

MEASURE_DRIFTS = Kernel("screened_labels.cu", "measure_drifts", FLOATS)
SELECT_ROWS = Kernel("screened_labels.cu", "select_rows")
SCREEN_NEAREST = Kernel("screened_labels.cu", "screen_nearest")
ASSIGN_SPANS = Kernel("screened_labels.cu", "assign_spans", FLOATS)
RECHECK_LABELS = Kernel("screened_labels.cu", "recheck_labels", FLOATS)
MEASURE_COSTS = Kernel("screened_labels.cu", "measure_costs", FLOATS)

CHUNK_ROWS = 1 << 20
WIDTH = 16
"""Centres that a close call may have. One with more is searched directly, in as many spans."""
LIST_BYTES = 4 * (WIDTH + 5)
"""What a row of the current chunk takes."""
UNTRACKED = {"changed": None, "range_rows": 1, "stamp": 0}


def row_work(k: int, n_features: int) -> float:
    """Return the float32 instructions that a row takes at most, if it is a close call."""
    return 2 * screen.padded(k, TILE) * screen.pair_work(n_features)


def blocks_end_soon(k: int, n_features: int, dtype: np.dtype) -> bool:
    """Return whether a block can meet all centres, or directly a span of them, within one launch's time."""
    work = max(row_work(k, n_features) / runtime.work_per_wait(np.dtype(np.float32)),
               2 * k * n_features / WIDTH / runtime.work_per_wait(dtype))  # fmt: skip
    return work * TILE * screen.busy_blocks() <= 4


def chunk_rows(k: int, n_features: int, bytes_per_row: int) -> int:
    """Return how many rows to label at a time."""
    affordable = int(runtime.work_per_wait(np.dtype(np.float32)) / row_work(k, n_features))
    most = min(max(affordable, TILE * screen.busy_blocks()), CHUNK_ROWS, (1 << 30) // bytes_per_row)
    return min(most, runtime.free_bytes() // 2 // bytes_per_row)


class ScreenedLabels:
    """Labels rows by one start's centres. If these `move`, it keeps bounds that spare it rows next time."""

    def __init__(self, rows: DeviceArray, halves: Halves, centers: DeviceArray, move: bool = False) -> None:
        self.rows, self.halves, self.k = rows, halves, len(centers)
        self.centers = Halves(centers, halves.frame, are_candidates=True)
        self.chunks = screen.in_tiles(len(rows), chunk_rows(self.k, rows.shape[1], LIST_BYTES))
        self._bounds = runtime.empty((2, len(rows)), np.float32) if move else None
        self._before = centers.copy() if move else None
        self.counts: DeviceArray = None
        """Of the last call, by chunk: the rows that bounds did not spare, close calls, and overflows."""

    def label(self, centers: DeviceArray, labels: DeviceArray, status: Any = None, **marks: Any) -> None:
        """Write the labels. From the second call on, `labels` holds those of the call before."""
        tallies = runtime.zeros(1 + 3 * len(self.chunks), np.int32)
        again, self.counts = self.counts is not None, tallies[1:].reshape(-1, 3)
        drifts = self._drifts(centers, status, tallies[:1]) if again else None
        for counts, span in zip(self.counts, self.chunks, strict=True):
            if span.start:
                runtime.wait()
            target = {"labels": labels[span], "first_row": span.start, "k": self.k, **UNTRACKED, **marks}
            self._label_chunk(span, centers, target, drifts, counts)

    def _drifts(self, centers: DeviceArray, status: Any, greatest: DeviceArray) -> dict[str, Any]:
        self.centers.refill(centers)
        drifts = {"drifts": runtime.empty(self.k, np.float32), "greatest": greatest, "status": status}
        drifts["depth"] = self.halves.depth
        inputs = {"centers": centers, "before": self._before, "k": self.k, "d": centers.shape[1]}
        launch = MEASURE_DRIFTS[centers.dtype]
        launch(ceil_div(self.k * WARP, THREADS), THREADS, **inputs, scale=self.halves.frame.scale, **drifts)
        return drifts

    def _label_chunk(self, span: slice, centers: DeviceArray, target: Any, drifts: Any, counts: Any) -> None:
        n, meeting = span.stop - span.start, self.halves.meeting(self.centers, span)
        upper, lower = (None, None) if self._bounds is None else self._bounds[:, span]
        active, close, found, overflowed = runtime.empty((4, n), np.int32)
        cutoffs, numbers = runtime.empty(n, np.float32), runtime.empty((n, WIDTH), np.int32)
        rows = {"n": n, "upper": upper, "lower": lower, "active": drifts and active, "n_active": counts[:1]}
        if drifts:
            SELECT_ROWS(ceil_div(n, THREADS), THREADS, labels=target["labels"], **rows, **drifts)

        calls = {"close": close, "n_close": counts[1:2], "found": found}
        errors = {"errors": self.halves.errors[span], "extremes": self.centers.extremes, "cutoffs": cutoffs}
        grid = min(ceil_div(n, TILE), 4 * screen.busy_blocks())
        SCREEN_NEAREST(grid, TILE, **meeting, **rows, **errors, **target, **calls)

        overflow = {"overflowed": overflowed, "n_overflowed": counts[2:]}
        lists = {"listed": close, "n_listed": counts[1:2], "cutoffs": cutoffs, "found": found}
        screen.collect_candidates(meeting, range(self.k), numbers, **lists, **overflow)

        d, columns = centers.shape[1], screen.padded(ceil_div(self.k, WIDTH), SIZES.WIDE_TILE_COLUMNS)
        exact = {"rows": self.rows[span], "d": d, "centers": centers, "span": columns}
        exact |= {"width": WIDTH, "numbers": numbers}
        tile = Shape.tile(columns, centers.itemsize)
        tasks = ceil_div(n, tile.rows) * ceil_div(self.k, columns)
        affordable = int(runtime.work_per_wait(centers.dtype) / (tile.rows * tile.work_per_row(d, columns)))
        for part in split_rows(tasks, max(affordable, screen.busy_blocks())):
            grid, ends = min(tasks, screen.busy_blocks()), {"begin": part.start, "end": part.stop}
            ASSIGN_SPANS[centers.dtype](grid, THREADS, **exact, k=self.k, **ends, close=close, **overflow)
        grid = min(ceil_div(4 * n, THREADS), 4 * screen.busy_blocks())
        RECHECK_LABELS[centers.dtype](grid, THREADS, **exact, **calls, **target)


def label_by_screen(
    rows: DeviceArray, batch: DeviceArray, labels: DeviceArray, costs: DeviceArray | None = None
) -> None:
    """Do as `label_directly` does, rounding a chunk of the rows at a time."""
    (starts, k, d), n, frame = batch.shape, len(rows), Frame.around(batch[0])
    for span in screen.in_tiles(n, chunk_rows(k, d, Halves.row_bytes(d) + LIST_BYTES)):
        if span.start:
            runtime.wait()
        part, halves = rows[span], Halves(rows[span], frame)
        for start, centers in enumerate(batch):
            own = labels.reshape(starts, n)[start, span]
            ScreenedLabels(part, halves, centers).label(centers, own)
            if costs is not None:
                inputs = {"rows": part, "n": len(part), "d": d, "centers": centers, "labels": own}
                out = costs.reshape(starts, n)[start, span]
                MEASURE_COSTS[batch.dtype](ceil_div(len(part), THREADS), THREADS, **inputs, costs=out)
        del halves  # before the next chunk's are made
