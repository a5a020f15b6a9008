"""A step of fuzzy c-means on a GPU: the host code of ``fuzzy.cu`` and ``fuzzy_tiles.cu``."""

from functools import partial

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.passes import Pass
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import POINTS, SIZES, THREADS, TILES, WARP
from gpuclust.backends.cuda.slices import slices, sub_grids
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import FuzzySums

FUZZY_STEP_POINTS = Kernel("fuzzy.cu", "fuzzy_step_points", FLOATS, POINTS, (True, False))
NOTE_SHARES_POINTS = Kernel("fuzzy.cu", "note_shares_points", FLOATS, POINTS, (True, False))
FUZZY_STEP_TILES = Kernel("fuzzy_tiles.cu", "fuzzy_step_tiles", FLOATS, TILES, (True, False))
NOTE_SHARES_TILES = Kernel("fuzzy_tiles.cu", "note_shares_tiles", FLOATS, TILES, (True, False))

_NOTED_LANES = 8
"""With the shares noted, a group of any size will do. A small one leaves few places empty."""
_POWER_WORK = 40
"""About the instructions that turn a squared distance into a pull."""


class FuzzyPass(Pass):
    """Per cluster: Σ w u^m (x − v), then Σ w u^m. Last of all comes J."""

    has_objective = True

    def __init__(self, data: DeviceSource, starts: int, k: int, m: float) -> None:
        super().__init__(data, starts, k, k * (data.n_features + 1) + 1)
        self.m, code, itemsize = float(m), self.shape.code, self.dtype.itemsize
        if code in TILES:
            self._chunk = self.shape.columns
            self._sum = partial(FUZZY_STEP_TILES[self.dtype, code, m == 2], m=self.m)
            self._note = NOTE_SHARES_TILES[self.dtype, code, m == 2]
        else:
            values = SIZES.FUZZY_HELD_FLOATS if itemsize == 4 else SIZES.FUZZY_HELD_DOUBLES
            held = min(SIZES.FUZZY_CENTERS, values // code)
            lanes = ceil_div(k, held) if k <= held * WARP else _NOTED_LANES
            self._chunk = held * lanes
            self._sum = partial(FUZZY_STEP_POINTS[self.dtype, code, k > self._chunk], m=self.m, lanes=lanes)
            self._note = NOTE_SHARES_POINTS[self.dtype, code, m == 2]
        self._chunks = ceil_div(k, self._chunk)
        self._pair_work = 4 * (data.n_features if code in TILES else code) + _POWER_WORK
        self.scratch_per_row = 2 * itemsize * (self._chunks > 1)
        self.work_per_row = min(self._chunks, 2) * starts * self._chunks * self._chunk * self._pair_work

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        notes = self._notes(block, batch, status) if self._chunks > 1 else None
        arguments, work = self._arguments(block, block.rows, status), self._chunk * self._pair_work
        grid = ceil_div(block.size, self.ranges.rows), self.starts, self._chunks
        for rows in slices(self.data, min(self.ranges.rows, block.size), work, self.shape.rows):
            for ranges, starts, chunks in sub_grids(self.data.work_per_wait, work * len(rows), *grid):
                own = _of_starts(
                    starts, batch=batch, status=status, notes=notes, partials=self.partials, spans=block.spans
                )
                own |= {"first_block": ranges.start, "first_chunk": chunks.start}
                part = {"from": rows.start, "to": rows.stop}
                self._sum((len(ranges), len(starts), len(chunks)), THREADS, **arguments | own | part)

    def _notes(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> DeviceArray:
        """Return each row's nearest squared distance and its sum of shares, for each start."""
        notes = runtime.empty((self.starts, block.size, 2), self.dtype)
        grid, work = (ceil_div(block.size, self.shape.rows), self.starts), self.shape.rows * self._pair_work
        inputs = {"rows": block.rows, "n": block.size, "d": self.data.n_features, "k": self.k, "m": self.m}
        for centers in slices(self.data, self.k, work, self.shape.columns):
            for blocks, starts in sub_grids(self.data.work_per_wait, work * len(centers), *grid):
                own = _of_starts(starts, batch=batch, status=status, notes=notes, spans=block.spans)
                part = {"from": centers.start, "to": centers.stop, "first_block": blocks.start}
                self._note((len(blocks), len(starts)), THREADS, **inputs, **own, **part)
        return notes


def fuzzy_record(totals: np.ndarray, batch: np.ndarray) -> FuzzySums:
    """Return the totals of a `FuzzyPass`."""
    return FuzzySums.of_offsets(totals[:, :-1].reshape(*batch.shape[:2], -1), batch, totals[:, -1])


def _of_starts(starts: range, **arrays: DeviceArray | None) -> dict[str, DeviceArray | None]:
    """Return some starts' parts of arrays that have an entry for each."""
    return {
        name: array if array is None or len(array) == len(starts) else array[starts.start : starts.stop]
        for name, array in arrays.items()
    }
