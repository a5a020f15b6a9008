"""The tensor-core screen's float16 rows and lists of candidates: the host code of ``screen.cu``."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS

ROUND_ROWS = Kernel("screen.cu", "round_rows", FLOATS)
COLLECT_CANDIDATES = Kernel("screen.cu", "collect_candidates")

TILE = SIZES.SCREEN_ROWS
LEAST_WORK = 1 << 31
"""Multiply-adds. Less takes the direct kernels about as long as the screen's launches take Python."""
FEATURES = range(17, 1 << 16)
"""Fewer stay in registers. With more, the bound on the sums' rounding would leave no clear calls."""
OPEN_CUTOFF = 2.0**99
"""Every estimate is below this, except those of the rows that fill up a tile."""
_FRAME_POINTS = 32
_TYPICAL_EXPONENT = 9
"""Rows 64 times as long are still not clamped, and those 1,000 times as short keep most of their bits."""
_SCALE_EXPONENTS = {4: (-100, 40), 8: (-400, 400)}
"""Within these, a direct sum's underflow stays below ``UNDERFLOW_LENGTH`` of ``screen_bounds.cuh``."""


def padded(count: int, multiple: int) -> int:
    """Round up to a multiple."""
    return ceil_div(count, multiple) * multiple


def in_tiles(n_rows: int, most: int) -> list[slice]:
    """Cut rows into near-equal spans of whole tiles, each of about `most` rows at most."""
    size = padded(ceil_div(n_rows, ceil_div(n_rows, max(most, 1))), TILE)
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def pair_work(n_features: int) -> float:
    """Return the float32 instructions that take as long as one estimate, on a gaming card's tensor cores."""
    return padded(n_features, SIZES.SCREEN_DEPTH) / 2 + 8


def busy_blocks() -> int:
    """Return how many of the screen's blocks run at once."""
    return 2 * runtime.multiprocessors()


@dataclass(frozen=True)
class Frame:
    """Rows are rounded as ``(x - middle) * scale``. Any frame is safe; a good one leaves few close calls."""

    middle: DeviceArray
    scale: float

    @classmethod
    def around(cls, points: DeviceArray) -> Self:
        """Return a frame for the bulk of some points, which a few far ones do not disturb."""
        sample = runtime.download(points[:: ceil_div(len(points), _FRAME_POINTS)].copy()).astype(np.float64)
        order = np.linalg.norm(sample - sample.mean(axis=0), axis=1).argsort()
        middle = sample[order[: ceil_div(3 * len(sample), 4)]].mean(axis=0)
        lengths = np.sort(np.linalg.norm(sample - middle, axis=1))
        exponent = _TYPICAL_EXPONENT - math.frexp(lengths[3 * (len(sample) - 1) // 4] or lengths[-1])[1]
        scale = 2.0 ** float(np.clip(exponent, *_SCALE_EXPONENTS[points.itemsize]))
        return cls(runtime.upload(middle, points.dtype), scale)


class Halves:
    """Rows rounded to float16, with their squared lengths and rounding errors, in whole tiles."""

    def __init__(
        self, rows: DeviceArray, frame: Frame, are_candidates: bool = False, stride: int = 1
    ) -> None:
        """Put row ``place * stride % n`` at each place."""
        self.frame, self.stride, self.depth = frame, stride, padded(rows.shape[1], SIZES.SCREEN_DEPTH)
        places = padded(len(rows), TILE)
        self.words = runtime.empty(places * self.depth // 2 + TILE * SIZES.SCREEN_DEPTH, np.uint32)
        self.squares, self.errors = runtime.empty(places, np.float32), runtime.empty(places, np.float32)
        self.extremes = runtime.zeros(2, np.int32) if are_candidates else None
        self.refill(rows)

    @staticmethod
    def row_bytes(n_features: int) -> int:
        """Return the memory that a row takes."""
        return 2 * padded(n_features, SIZES.SCREEN_DEPTH) + 8

    def refill(self, rows: DeviceArray) -> None:
        """Round as many other rows. `extremes` then cover both."""
        inputs = {"rows": rows, "n": len(rows), "d": rows.shape[1], "stride": self.stride, **vars(self.frame)}
        outputs = {"halves": self.words, "squares": self.squares, "errors": self.errors, "depth": self.depth}
        grid = len(self.squares) * SIZES.SCREEN_DEPTH // 2 // THREADS
        ROUND_ROWS[rows.dtype](grid, THREADS, **inputs, **outputs, extremes=self.extremes)

    def meeting(self, candidates: "Halves", span: slice) -> dict[str, Any]:
        """Return the arguments with which some tiles of these rows meet the candidates."""
        ours = {"queries": self.words[span.start * self.depth // 2 :], "query_squares": self.squares[span]}
        theirs = {"candidates": candidates.words, "candidate_squares": candidates.squares}
        return ours | theirs | {"depth": self.depth, "shared": SIZES.SCREEN_SHARED_BYTES}


def collect_candidates(meeting: dict[str, Any], places: range, numbers: DeviceArray, **lists: Any) -> None:
    """Append to the (slots, width) `numbers` the candidates at `places` that pass each slot's cutoff."""
    unused = dict.fromkeys(("listed", "n_listed", "scores", "overflowed", "n_overflowed"))
    n_slots, width = numbers.shape
    sizes = {"n_slots": n_slots, "width": width, "begin": places.start, "end": places.stop}
    grid = min(ceil_div(n_slots, TILE), 4 * busy_blocks())
    COLLECT_CANDIDATES(grid, TILE, **meeting, **sizes, numbers=numbers, **(unused | lists))


def suits(n_queries: int, n_candidates: int, n_features: int) -> bool:
    """Return whether work of this shape repays the screen."""
    return n_features in FEATURES and n_queries * n_candidates * n_features >= LEAST_WORK
