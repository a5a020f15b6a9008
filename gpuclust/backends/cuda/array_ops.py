"""The operations on per-row arrays, on a GPU. Floats are sorted into segments, and never added atomically."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gpuclust.backends.cuda import device, runtime
from gpuclust.backends.cuda.runtime import DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS
from gpuclust.backends.steps import array_ops as steps
from gpuclust.host.threads import split_rows

_OPERATIONS: dict[np.ufunc, str] = {np.add: "Plus", np.minimum: "Least", np.maximum: "Greatest"}
REDUCE_SEGMENTS = Kernel("segments.cu", "reduce_segments", _OPERATIONS.values())

_RANGE_VALUES = 1 << 24
"""Values handled at a time: enough to fill a GPU, with temporaries of under a gigabyte."""

steps.on_host.on("cuda")(device.to_host)


@steps.beside.on("cuda")
def beside(reference: DeviceArray, array: Any) -> DeviceArray:
    with reference.device:
        return runtime.upload(array) if isinstance(array, np.ndarray) else runtime.on_current_device(array)


@steps.picked.on("cuda")
def picked(array: DeviceArray, positions: np.ndarray) -> np.ndarray:
    with array.device:
        return runtime.pick(array, positions)


@steps.fold_ranges.on("cuda")
def fold_ranges(
    values: DeviceArray, n_rows: int, work: Callable[[slice], Any], merge: Any, least_rows: int = 1
) -> Any:
    # The current device and stream belong to this thread.
    parts = split_rows(n_rows, max(_RANGE_VALUES * n_rows // values.size, least_rows))
    return reduce(merge, map(work, parts))


def _reduced(
    values: DeviceArray, operation: np.ufunc, starts: DeviceArray | None = None, width: int = 0
) -> DeviceArray:
    """Reduce the segments that begin at `starts`, or else those of one `width`, in float64."""
    values = values.astype(np.float64, copy=False).ravel()
    longest = width if starts is None else values.size
    of_piece = None
    if longest > 2 * SIZES.SEGMENT_PIECE:
        of_piece = _reduced(values, operation, width=SIZES.SEGMENT_PIECE)
    out = runtime.empty(ceil_div(values.size, width) if starts is None else len(starts), np.float64)
    starts = None if starts is None else starts.astype(np.int64, copy=False)
    segments = {"starts": starts, "width": width, "n_segments": len(out), "of_piece": of_piece}
    launch = REDUCE_SEGMENTS[_OPERATIONS[operation]]
    launch(ceil_div(len(out), THREADS), THREADS, values=values, n=values.size, **segments, out=out)
    return out


@steps.mean_of.on("cuda")
def mean_of(values: DeviceArray) -> float:
    return float(_reduced(values, np.add, width=values.size)[0]) / values.size


@steps.row_sums.on("cuda")
def row_sums(table: DeviceArray, weights: DeviceArray | None = None) -> DeviceArray:
    sums = runtime.empty(len(table), np.float64)

    def add(part: slice) -> None:
        terms = table[part] if weights is None else table[part] * weights
        sums[part] = _reduced(terms, np.add, width=table.shape[1])

    steps.over_rows(add, table)
    return sums


@steps.reduce_segments.on("cuda")
def reduce_segments(values: DeviceArray, starts: DeviceArray, operation: np.ufunc) -> DeviceArray:
    return _reduced(values, operation, starts).astype(values.dtype, copy=False)


@steps.repeated.on("cuda")
def repeated(values: DeviceArray, counts: DeviceArray) -> DeviceArray:
    # Before 14.1, CuPy's `repeat` takes no array of counts.
    bounds = steps.bounds_of(counts)
    return values.take(np.searchsorted(bounds[1:], np.arange(int(bounds[-1]), like=bounds), side="right"))


def sorted_by_group(group: DeviceArray, n_groups: int) -> tuple[DeviceArray, DeviceArray]:
    """Return the stable order that sorts the groups, and their n_groups + 1 bounds in it."""
    order = np.argsort(group, kind="stable")
    return order, np.searchsorted(group.take(order), np.arange(n_groups + 1, dtype=group.dtype, like=group))


@steps.sums_by_group.on("cuda")
def sums_by_group(group: DeviceArray, values: DeviceArray | None = None) -> DeviceArray:
    order, bounds = sorted_by_group(group, int(group.max()) + 1)
    return np.diff(bounds) if values is None else _reduced(values.take(order), np.add, bounds[:-1])


def sums_by_key(keys: DeviceArray, *values: DeviceArray) -> tuple[DeviceArray, ...]:
    """Return the distinct keys, ascending, and the sums of each kind of values under them."""
    order = np.argsort(keys, kind="stable")
    keys, is_first = keys.take(order), np.ones_like(keys, bool)
    is_first[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(is_first)
    return keys.take(starts), *(_reduced(kind.take(order), np.add, starts) for kind in values)


@steps.sums_by_pair.on("cuda")
def sums_by_pair(
    left: DeviceArray, right: DeviceArray, first: DeviceArray, second: DeviceArray, n_items: int
) -> tuple[DeviceArray, ...]:
    keys, *sums = sums_by_key(left.astype(np.int64) * n_items + right, first, second)
    return *(side.astype(np.int32) for side in np.divmod(keys, n_items)), *sums


@steps.components.on("cuda")
def components(left: DeviceArray, right: DeviceArray, n_items: int) -> DeviceArray:
    """Each root joins the least root next to it. Two rounds at least halve the groups still to be joined."""
    items = np.arange(n_items, dtype=np.int32, like=left)
    root = items.copy()
    while True:
        left, right = root.take(left), root.take(right)
        if not len(apart := np.flatnonzero(left != right)):
            return (np.cumsum(root == items, dtype=np.int32) - 1).take(root)
        left, right = left.take(apart), right.take(apart)
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        root = steps.roots_of(root)


@steps.sparse_table.on("cuda")
class DeviceTable:
    """What `csr_array` does under the same names. CuPy's own class sums duplicates with atomics."""

    def __init__(
        self, values: DeviceArray, columns: DeviceArray, starts: DeviceArray, n_columns: int
    ) -> None:
        self.data, self.indices, self.indptr = values, columns, starts
        self.shape = len(starts) - 1, n_columns

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return len(self.data)

    def __getitem__(self, rows: DeviceArray) -> "DeviceTable":
        sizes = np.diff(self.indptr).take(rows)
        starts = steps.bounds_of(sizes)
        entries = repeated(self.indptr.take(rows) - starts[:-1], sizes)
        entries += np.arange(len(entries), like=entries)
        starts = starts.astype(self.indptr.dtype if len(entries) < 2**31 else np.int64, copy=False)
        return DeviceTable(self.data.take(entries), self.indices.take(entries), starts, self.shape[1])

    def sum_duplicates(self) -> None:
        """Sort each row's entries, and add up those of one column."""
        row_keys = np.arange(self.shape[0] + 1, like=self.data) * self.shape[1]
        keys, self.data = sums_by_key(repeated(row_keys, np.diff(self.indptr)) + self.indices, self.data)
        self.indices = (keys % self.shape[1]).astype(self.indices.dtype)
        self.indptr = np.searchsorted(keys, row_keys).astype(self.indptr.dtype)

    def eliminate_zeros(self) -> None:
        """Drop the entries that are 0."""
        kept = np.flatnonzero(self.data)
        self.data, self.indices = self.data.take(kept), self.indices.take(kept)
        self.indptr = np.searchsorted(kept, self.indptr.astype(np.int64)).astype(self.indptr.dtype)
