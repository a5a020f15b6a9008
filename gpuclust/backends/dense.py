"""The source of dense rows in host memory, and the blocks that it yields."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from gpuclust.backends.source import Source
from gpuclust.backends.space import Space
from gpuclust.backends.step import Versioned
from gpuclust.host.threads import for_each, split_rows

_CONVERTED_VALUES = 1 << 18
"""Values converted at a time: their float64 temporaries stay in cache."""
FREE_BYTES = 1 << 24
"""A working copy of this size is always allowed."""

Kept = TypeVar("Kept")


@Versioned
def write_working(space: Space, values: np.ndarray, out: np.ndarray) -> None:
    """Convert the user's values to working values."""
    out[:] = values if space.keeps_values else space.rows_to_working(values)


class DenseSource(Source):
    """Converts each range to working values as it is read, unless it has cached a working copy."""

    def prepare(self, space: Space, weights: Any = None) -> Self:
        values = self.values
        plain = values.dtype == space.dtype and values.flags.c_contiguous and values.flags.aligned
        ready = self.is_working or (plain and space.keeps_values)
        self._working = read_only(np.ascontiguousarray(values)) if ready else None
        self._kept: dict[Any, Any] = {}
        return super().prepare(space, weights)

    @property
    def spare_bytes(self) -> int:
        """How much of the allowance of one copy of the data is unused."""
        copied = self._working is not None and not np.may_share_memory(self._working, self.values)
        return max(FREE_BYTES, self.values.nbytes if self.may_copy and not copied else 0)

    def kept(self, make: Callable[[Self], Kept]) -> Kept:
        """Return ``make(self)``, made once: what a step keeps from one pass to the next."""
        return self._kept[make] if make in self._kept else self._kept.setdefault(make, make(self))

    def cache_working_copy(self) -> None:
        """Before many passes: convert all rows once, if that fits the allowance."""
        if self._working is None and self.values.size * self.space.dtype.itemsize <= self.spare_bytes:
            self.whole()

    def whole(self) -> np.ndarray:
        """Return all working rows, converting them if need be. For work on all pairs of rows."""
        if self._working is None:
            copy = np.empty(self.values.shape, self.space.dtype)
            for_each(lambda span: self._convert(self.values[span], copy[span]), self.ranges(self.n_features))
            self._working = read_only(copy)
        return self._working

    def rows(self, span: slice) -> np.ndarray:
        """Return a range of working rows, C-ordered and read-only."""
        if self._working is not None:
            return self._working[span]
        rows = np.empty((span.stop - span.start, self.n_features), self.space.dtype)
        self._convert(self.values[span], rows)
        return read_only(rows)

    def rows_at(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return read-only rows, and where these positions lie in them. It copies only if it must convert."""
        if self._working is not None:
            return self._working, indices
        return read_only(self.take(indices)), np.arange(len(indices))

    def ranges(self, values_per_row: int, values: int = _CONVERTED_VALUES) -> list[slice]:
        """Cut the rows so that a range involves about `values` values. The cut depends on the shape alone."""
        return split_rows(self.n_rows, values // values_per_row)

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._working is not None:
            return self._working.take(indices, axis=0)
        taken = np.empty((len(indices), self.n_features), self.space.dtype)
        for part in split_rows(len(indices), _CONVERTED_VALUES // self.n_features):
            self._convert(self.values[indices[part]], taken[part])
        return taken

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        for part in split_rows(len(values), _CONVERTED_VALUES // self.n_features):
            write_working[self.backend](self.space, values[part], out[part])


class Block:
    """A range of a source's rows, which is converted only if it is read."""

    def __init__(self, source: DenseSource, span: slice) -> None:
        self.source, self.span, self.backend = source, span, source.backend
        self.size = span.stop - span.start
        self.first_row = source.first_row + span.start
        self.weights = None if source.weights is None else source.weights[span]
        self._rows: np.ndarray | None = None

    @property
    def rows(self) -> np.ndarray:
        """The working rows, C-ordered and read-only."""
        if self._rows is None:  # Python 3.11's cached_property would make all threads share one lock
            self._rows = self.source.rows(self.span)
        return self._rows


def read_only(array: Any) -> Any:
    """Return a view that cannot be written to. Compiled loops then see one array type, whatever came in."""
    if not isinstance(array, np.ndarray):  # sparse rows
        return array
    view = array.view()
    view.setflags(write=False)
    return view
