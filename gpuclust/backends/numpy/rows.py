"""Rows in host memory, read range by range."""

from collections.abc import Callable

import numpy as np

from gpuclust.backends.protocol.rows import Rows
from gpuclust.backends.records import Extent
from gpuclust.backends.space import ROW_METRICS, working_dtype
from gpuclust.backends.threads import Record, fold, for_each, serial_blas, split_rows

CONVERTED_VALUES = 1 << 18
"""Values converted at a time: their float64 temporaries stay in cache."""
_FREE_BYTES = 1 << 24


class HostRows(Rows):
    """Converts each range to working values as it is read, unless `hold` has made a copy."""

    _held: np.ndarray | None = None

    @property
    def resident(self) -> np.ndarray | None:
        """All working rows, if they exist without conversion."""
        if self._held is None:
            values = self.values
            plain = values.dtype == self.space.dtype and values.flags.c_contiguous and values.flags.aligned
            if self.is_working or (plain and self.space.keeps_values):
                self._held = read_only(np.ascontiguousarray(values))
        return self._held

    @property
    def spare_bytes(self) -> int:
        """How much of the allowance of one copy of the data is unused."""
        copied = self._held is not None and not np.may_share_memory(self._held, self.values)
        return max(_FREE_BYTES, self.values.nbytes if self.may_copy and not copied else 0)

    def hold(self) -> None:
        """Before many passes: convert all rows once, if that fits the allowance."""
        if self.values.size * self.space.dtype.itemsize <= self.spare_bytes:
            self.whole()

    def whole(self) -> np.ndarray:
        """Return all working rows, converting them if need be. For work on all pairs of rows."""
        held = self.resident
        if held is None:
            copy = np.empty(self.values.shape, self.space.dtype)
            for_each(lambda rows: self._convert(rows, copy[rows]), self.ranges(self.n_features))
            held = self._held = read_only(copy)
        return held

    def block(self, rows: slice) -> np.ndarray:
        """Return a range of working rows, C-ordered and read-only."""
        held = self.resident
        if held is not None:
            return held[rows]
        block = np.empty((rows.stop - rows.start, self.n_features), self.space.dtype)
        self._convert(rows, block)
        return read_only(block)

    def ranges(self, values_per_row: int, values: int = CONVERTED_VALUES) -> list[slice]:
        """Cut the rows so that a range involves about `values` values. The cut depends on the shape alone."""
        return split_rows(self.n_rows, values // values_per_row)

    def reduce(self, work: Callable[[slice], Record], ranges: list[slice]) -> Record:
        """Merge the records of all ranges, for `work` that may call BLAS."""
        with serial_blas():
            return fold(work, ranges)

    def take(self, indices: np.ndarray) -> np.ndarray:
        held = self.resident
        if held is not None:
            return held.take(indices, axis=0)
        taken = np.empty((len(indices), self.n_features), self.space.dtype)
        for part in split_rows(len(indices), CONVERTED_VALUES // self.n_features):
            self._write_working(self.values[indices[part]], taken[part])
        return taken

    def scan(self, metric: str) -> Extent:
        return fold(lambda rows: self._scan_range(rows, metric), self.ranges(self.n_features, 1 << 20))

    def _write_working(self, values: np.ndarray, out: np.ndarray) -> None:
        out[:] = values if self.space.keeps_values else self.space.rows_to_working(values)

    def _convert(self, rows: slice, out: np.ndarray) -> None:
        values = self.values[rows]
        for part in split_rows(len(values), CONVERTED_VALUES // self.n_features):
            self._write_working(values[part], out[part])

    def _widened(self, values: np.ndarray) -> np.ndarray:
        """Return the user's values unchanged, in float32 or float64."""
        with np.errstate(over="ignore"):  # a long double beyond float64 is then reported as infinite
            return values.astype(working_dtype(values.dtype), copy=False)

    def _column_bounds(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's least and greatest value; one of them is not finite if any value is not."""
        folds = 256 // self.n_features
        if folds > 1 and len(block) >= 4 * folds and block.flags.c_contiguous:
            # NumPy reduces long rows far faster than many short ones.
            even = len(block) - len(block) % folds
            long = block[:even].reshape(-1, folds * self.n_features)
            ends = (long.min(axis=0), long.max(axis=0), block[even:].ravel())
            block = np.concatenate(ends).reshape(-1, self.n_features)
        return block.min(axis=0), block.max(axis=0)

    def _scan_range(self, rows: slice, metric: str) -> Extent:
        block = self._widened(self.values[rows])
        low, high = self._column_bounds(block)
        extent = Extent(low.astype(np.float64), high.astype(np.float64))
        first = self.first_row + rows.start
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            row, column = divmod(int(np.isfinite(block).argmin()), self.n_features)
            extent.bad_cell = (first + row, column)
        elif metric in ROW_METRICS:
            varied = (block != (0 if metric == "cosine" else block[:, :1])).any(axis=1)
            if not varied.all():
                extent.flat_row = first + int(varied.argmin())
        return extent


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a view that cannot be written to. Compiled loops then see one array type, whatever came in."""
    view = array.view()
    view.flags.writeable = False
    return view
