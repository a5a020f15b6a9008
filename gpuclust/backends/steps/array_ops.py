"""Operations on per-row arrays that lie on the host or on a GPU.

NumPy's functions hand CuPy arrays over to CuPy, so most code serves both as it is. ``like=`` makes a new
array beside another in `arange`, `empty` and `zeros`; `ones` and `full` would pass an option that CuPy lacks.
Here is the rest: what CuPy does not offer, and sums of floats, which it adds in no fixed order.
Each result lies where the first argument does, unless it says otherwise.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from gpuclust.backends.step import Function, Versioned
from gpuclust.host.threads import fold, split_rows

Array = Any
"""A NumPy or a CuPy array."""
SparseTable = Any
"""A `csr_array`, or on a GPU the part of one that `DeviceTable` offers."""
_RANGE_VALUES = 1 << 17
"""Values handled at a time, so that temporaries stay in cache."""


def is_on_device(array: Any) -> bool:
    """Return whether this is a CuPy array."""
    return not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__")


class ByPlace(Versioned[Function]):
    """A function whose "cuda" version runs if its first argument is on a GPU."""

    @property
    def __call__(self) -> Function:
        def call(first: Any, *rest: Any, **options: Any) -> Any:
            function = self.versions["cuda"] if is_on_device(first) else self.definition
            return function(first, *rest, **options)

        return cast(Function, call)


@ByPlace
def on_host(array: Array) -> np.ndarray:
    """Return an array on the host."""
    return array


@ByPlace
def beside(reference: Any, array: Array) -> Array:
    """Return `array` where `reference` lies."""
    return on_host(array)


@ByPlace
def picked(array: Array, positions: np.ndarray) -> np.ndarray:
    """Return the entries at some positions. Both are on the host."""
    return array[positions]


@ByPlace
def fold_ranges(
    values: Array, n_rows: int, work: Callable[[slice], Any], merge: Callable[..., Any], least_rows: int = 1
) -> Any:
    """Call `work` on ranges of the rows that hold these `values`, and merge its results in order."""
    return fold(work, split_rows(n_rows, max(_RANGE_VALUES * n_rows // values.size, least_rows)), merge)


def over_rows(work: Callable[[slice], object], table: Array) -> None:
    """Call `work` on ranges of a table's rows."""
    fold_ranges(table, len(table), work, lambda earlier, later: None)


@ByPlace
def mean_of(values: Array) -> float:
    """Return the mean of float64 values."""
    return float(values.mean())


def deviation_of(values: Array) -> float:
    """Return the standard deviation of float64 values."""
    offsets = values - mean_of(values)
    return float(np.sqrt(mean_of(offsets * offsets)))


@ByPlace
def row_sums(table: Array, weights: Array | None = None) -> Array:
    """Return the float64 sum of each row, with a weight for each column."""
    if weights is None:
        return np.einsum("ik->i", table, dtype=np.float64)
    return np.einsum("ik,k->i", table, weights)


@ByPlace
def reduce_segments(values: Array, starts: Array, operation: np.ufunc) -> Array:
    """Add up the values from each start to the next, or take their minimum or maximum. None is empty."""
    return operation.reduceat(values, starts)


@ByPlace
def repeated(values: Array, counts: Array) -> Array:
    """Repeat each value so many times."""
    return np.repeat(values, counts)


def bounds_of(sizes: Array) -> Array:
    """Return where segments of these sizes start, and where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64, like=sizes)
    np.cumsum(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


@ByPlace
def sums_by_group(group: Array, values: Array | None = None) -> Array:
    """Return each group's float64 sum of `values`, or its size."""
    return np.bincount(group, values)


@ByPlace
def sums_by_pair(left: Array, right: Array, first: Array, second: Array, n_items: int) -> tuple[Array, ...]:
    """Return the distinct pairs, in order, each with its sums of two kinds of values."""
    # As one complex number, both sums take one pass of SciPy's counting sort.
    sums = csr_array((first + 1j * second, (left, right)), shape=(n_items, n_items)).tocoo()
    return sums.row, sums.col, sums.data.real, sums.data.imag


@ByPlace
def components(left: Array, right: Array, n_items: int) -> Array:
    """Label the groups that these pairs join, numbered by their first items."""
    pairs = coo_array((np.ones(len(left), bool), (left, right)), shape=(n_items, n_items))
    return connected_components(pairs, directed=False)[1]


def roots_of(parent: Array) -> Array:
    """Return the root of each item in a forest. A root is its own parent."""
    while not np.array_equal(higher := parent.take(parent), parent):
        parent = higher
    return parent


@ByPlace
def sparse_table(values: Array, columns: Array, starts: Array, n_columns: int) -> SparseTable:
    """Return the table whose rows have these entries. `starts` ends with their number."""
    return csr_array((values, columns, starts), shape=(len(starts) - 1, n_columns))


def table_on_host(table: SparseTable) -> csr_array:
    """Return a sparse table as SciPy's."""
    if isinstance(table, csr_array):
        return table
    return csr_array(tuple(map(on_host, (table.data, table.indices, table.indptr))), shape=table.shape)
