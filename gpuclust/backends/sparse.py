"""The source of sparse rows, their passes in NumPy, and their versions of the steps that read each row once.

A squared distance is ‖x‖² + ‖v‖² − 2 x·v unless that cancels. Then it is the sum of squared differences over
the stored entries, plus the rest of ‖v‖². That rest is a difference too, so its terms are split in two
on fixed grids, whose sums are exact in any order (`square_parts`).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from gpuclust.backends.dense import read_only
from gpuclust.backends.index_records import FuzzyScatter, LabelSums, Outermost, Scatter
from gpuclust.backends.irregular import CANCELLED, IRREGULAR, HostPasses, IrregularSource, Passes
from gpuclust.backends.records import CenterSums, Extent, FuzzySums, Least
from gpuclust.backends.source import SMALL_VALUES, Executor, Source
from gpuclust.backends.space import TINY, Space, working_dtype
from gpuclust.backends.step import Versioned
from gpuclust.backends.steps import indices, scan
from gpuclust.host.sparse_distances import on_used_columns, used_columns
from gpuclust.host.threads import fold, for_each, split_rows

_PIECE_ENTRIES = 1 << 18


def row_sums(values: np.ndarray, indptr: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
    """Reduce each row's entries, which start at ``indptr[0]``. An empty row gives 0."""
    filled, sums = np.flatnonzero(np.diff(indptr)), np.zeros(len(indptr) - 1, values.dtype)
    sums[filled] = combine.reduceat(values, indptr[filled] - indptr[0])
    return sums


def pieces(matrix: Any, entries: int = _PIECE_ENTRIES) -> list[slice]:
    """Cut the rows into ranges of about so many entries, counting one more for each row."""
    n = matrix.shape[0]
    passed = matrix.indptr + np.arange(n + 1)
    cuts = np.unique(np.r_[0, np.searchsorted(passed, np.arange(entries, passed[-1], entries)), n]).tolist()
    return list(map(slice, cuts[:-1], cuts[1:]))


def entries_of(matrix: Any, span: slice) -> tuple[slice, np.ndarray]:
    """Return where a range's entries lie, and its part of ``indptr``."""
    indptr = matrix.indptr[span.start : span.stop + 1]
    return slice(indptr[0], indptr[-1]), indptr


def squared_lengths(matrix: Any) -> np.ndarray:
    """Return each row's squared length, in float64."""
    parts = [entries_of(matrix, span) for span in pieces(matrix)]
    return np.concatenate([row_sums(np.square(matrix.data[at], dtype=float), ptr) for at, ptr in parts])


def square_grids(lengths: np.ndarray, n_features: int) -> np.ndarray:
    """Return (2, k) numbers. Adding and then subtracting one rounds to a grid of `square_parts`."""
    coarse = np.ldexp(1.0, np.frexp(lengths)[1] + 1)
    return np.stack([coarse, np.ldexp(1.5 * coarse, n_features.bit_length() - 51)])


def square_parts(values: np.ndarray, coarse: Any, fine: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the squares of a point's values as two parts. Any sum of either is exact."""
    squares = np.square(values, dtype=np.float64)
    high = (squares + coarse) - coarse
    return high, ((squares - high) + fine) - fine


class SparseSource(IrregularSource):
    """`values` is a CSR array with sorted, distinct and non-zero entries. `rows` holds the working values."""

    is_sparse = True

    def __init__(self, dense: Executor, values: Any) -> None:
        super().__init__(dense, values)
        self.dense = dense
        self.is_large_and_sparse = self.n_rows * self.n_features > SMALL_VALUES
        if self.is_large_and_sparse:
            self.row_values = max(1, values.nnz // self.n_rows)

    def prepare(self, space: Space, weights: Any = None) -> Self:
        self.rows = values = self.values
        if not (self.is_working or (space.keeps_values and values.dtype == space.dtype)):
            working = np.empty(values.nnz, space.dtype)
            for_each(lambda span: _write_working(space, values, span, working), pieces(values))
            self.rows = csr_array((working, values.indices, values.indptr), values.shape)
        return super().prepare(space, weights)

    def make_passes(self) -> Passes:
        return SparsePasses[self.backend](self)

    def on_used_columns(self) -> tuple[Source, np.ndarray] | None:
        if not self.is_large_and_sparse or 2 * len(used_columns(self.rows)) > self.n_features:
            return None
        columns, (rows,) = on_used_columns(self.rows)
        part = SparseSource(self.dense, rows)
        part.is_working, part.is_large_and_sparse, part.row_values = True, True, self.row_values
        return part.prepare(replace(self.space, n_features=len(columns), origin=None), self.weights), columns

    def reopened(self) -> Source:
        return SparseSource(self.dense, self.values)

    def stored_rows(self, indices: np.ndarray) -> Any:
        return self.rows[indices]

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self.rows[indices].toarray()

    def subset(self, indices: np.ndarray, weights: np.ndarray | None = None) -> Source:
        part = SparseSource(self.dense, self.rows[indices])
        part.is_working, part.row_values = True, self.row_values
        own = weights is None and self.weights is not None
        return part.prepare(self.space, self.weights[indices] if own else weights)


def _write_working(space: Space, matrix: Any, span: slice, out: np.ndarray) -> None:
    """Convert a range's entries. Only a column that is stored in every row can have an origin."""
    at, indptr = entries_of(matrix, span)
    wide, sizes = matrix.data[at].astype(np.float64), np.diff(indptr)
    if space.metric == "cosine":
        wide = np.ldexp(wide, -np.frexp(row_sums(np.abs(wide), indptr, np.maximum))[1].repeat(sizes))
        wide /= np.sqrt(row_sums(wide * wide, indptr)).repeat(sizes)
    elif space.origin is not None:
        wide -= space.origin[matrix.indices[at]]
    out[at] = wide * space.scale


class NumpyPasses(HostPasses):
    """SciPy's products, with the doubtful pairs measured again."""

    def __init__(self, data: SparseSource) -> None:
        super().__init__(data)
        self.rows, self.lengths = data.rows, read_only(squared_lengths(data.rows))
        self.weights = data.weights

    def part(self, span: slice) -> Any:
        """Return a range of rows, without a copy."""
        at, indptr = entries_of(self.rows, span)
        if len(indptr) == len(self.rows.indptr):
            return self.rows
        entries = self.rows.data[at], self.rows.indices[at], indptr - indptr[0]
        return csr_array(entries, (len(indptr) - 1, self.data.n_features))

    def sum_ranges(self, k: int) -> list[slice]:
        return split_rows(self.data.n_rows, max(64, (1 << 17) // k, self.data.n_features))

    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        columns, lengths = np.ascontiguousarray(points.T), np.einsum("jf,jf->j", points, points, dtype=float)
        measure = _measurer(points)

        def squares_of(span: slice) -> np.ndarray:
            rows, sizes = self.part(span), self.lengths[span, None] + lengths
            squares = sizes - 2 * (rows @ columns)
            row, point = np.nonzero(squares < CANCELLED * sizes)
            step = 1 + _PIECE_ENTRIES * rows.shape[0] // max(rows.nnz, 1)
            for part in split_rows(len(row), step) if len(row) else ():
                squares[row[part], point[part]] = measure(rows[row[part]], point[part])
            return squares

        return squares_of

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        measure = _measurer(points)
        return np.concatenate([measure(self.part(span), labels[span]) for span in pieces(self.rows)])

    def label_sums(self, labels: np.ndarray, k: int) -> CenterSums:
        d, weights = self.data.n_features, (labels >= 0) * (1.0 if self.weights is None else self.weights)
        total, labels = np.zeros((1, k, d)), np.maximum(labels, 0)
        for span in pieces(self.rows):
            at, indptr = entries_of(self.rows, span)
            cells = (labels[span] * np.int64(d)).repeat(np.diff(indptr)) + self.rows.indices[at]
            np.add.at(total.reshape(-1), cells, self.rows.data[at] * weights[span].repeat(np.diff(indptr)))
        return CenterSums(np.bincount(labels, weights, k)[None], total)

    def pulled_sums(self, span: slice, pulls: np.ndarray, objective: np.ndarray) -> FuzzySums:
        return FuzzySums(pulls.sum(axis=0)[None], (self.part(span).T @ pulls).T[None], objective)


SparsePasses: Versioned[Any] = Versioned(lambda data: NumpyPasses(data))


def _measurer(points: np.ndarray) -> Callable[[Any, np.ndarray], np.ndarray]:
    """Return a function from some rows and labels to the rows' direct squared distances to those points."""
    known = np.full((4, len(points)), np.nan)

    def measure(rows: Any, labels: np.ndarray) -> np.ndarray:
        for point in np.unique(labels[np.isnan(known[3, labels])]).tolist():
            values = points[point].astype(np.float64)
            grids = square_grids(np.square(values).sum(), len(values))
            known[:, point] = *grids, *(part.sum() for part in square_parts(values, *grids))
        owners, indptr = labels.repeat(np.diff(rows.indptr)), rows.indptr
        theirs = points[owners, rows.indices].astype(np.float64)
        high, low = (row_sums(part, indptr) for part in square_parts(theirs, *known[:2, owners]))
        rest = (known[2, labels] - high) + (known[3, labels] - low)
        return row_sums(np.square(rows.data - theirs), indptr) + rest

    return measure


def _extent(matrix: Any) -> Extent:
    """Return the columns' ranges, which reach 0 wherever an entry is not stored."""
    (n, d), dtype = matrix.shape, working_dtype(matrix.dtype)

    def of_range(span: slice) -> tuple[Extent, np.ndarray]:
        at = entries_of(matrix, span)[0]
        values, columns = scan.widened.definition(matrix.data[at]), matrix.indices[at].astype(np.intp)
        low, high = np.full(d, np.inf, dtype), np.full(d, -np.inf, dtype)
        with np.errstate(invalid="ignore"):
            np.minimum.at(low, columns, values)
            np.maximum.at(high, columns, values)
        tiny = dtype == np.float32 and bool(np.abs(values).min(initial=1) < TINY)
        return Extent(low.astype(float), high.astype(float), has_tiny=tiny), np.bincount(columns, minlength=d)

    spans = pieces(matrix, max(1 << 20, 4 * d))
    extent, counts = fold(of_range, spans, lambda a, b: (a[0].merge(b[0]), a[1] + b[1]))
    holed = (counts < n) & (n > 0)
    extent.low[holed], extent.high[holed] = (
        np.minimum(extent.low[holed], 0),
        np.maximum(extent.high[holed], 0),
    )
    return extent


@scan.scan.on(IRREGULAR)
def scan_entries(data: SparseSource, metric: str) -> Extent:
    matrix, extent = data.values, _extent(data.values)
    if not extent.is_finite:
        at = int(np.isfinite(scan.widened.definition(matrix.data)).argmin())
        extent.bad_cell = int(np.searchsorted(matrix.indptr, at, "right")) - 1, int(matrix.indices[at])
    return extent


@scan.smallest_row.on(IRREGULAR)
def smallest_row(data: SparseSource, origin: np.ndarray) -> Least:
    def of_range(span: slice) -> Least:
        at, indptr = entries_of(data.values, span)
        offsets = np.abs(data.values.data[at] - origin[data.values.indices[at]])
        sizes = row_sums(offsets, indptr, np.maximum)
        return Least(float(sizes.min(where=sizes > 0, initial=np.inf)))

    return fold(of_range, pieces(data.values))


@indices.label_sums.on(IRREGULAR)
def label_sums(data: SparseSource, labels: np.ndarray, k: int) -> LabelSums:
    sums = data.passes.label_sums(labels, k)
    return LabelSums(sums.weight[0], sums.total[0])


@indices.label_scatter.on(IRREGULAR)
def label_scatter(data: SparseSource, labels: np.ndarray, centers: np.ndarray) -> Scatter:
    squares, k = data.passes.own_squares(labels, centers), len(centers)
    return Scatter(np.bincount(labels, np.sqrt(squares), k), np.bincount(labels, squares, k))


@indices.outermost.on(IRREGULAR)
def outermost(data: SparseSource, labels: np.ndarray, centers: np.ndarray, counts: np.ndarray) -> Outermost:
    return Outermost(counts, [(labels, np.sqrt(data.passes.own_squares(labels, centers)))])


@indices.column_bounds.on(IRREGULAR)
def column_bounds(data: SparseSource, labels: np.ndarray, skipped: int) -> Extent:
    kept = labels != skipped
    return _extent(data.rows if kept.all() else data.rows[kept])


@indices.fuzzy_scatter.on(IRREGULAR)
def fuzzy_scatter(data: SparseSource, memberships: np.ndarray, centers: np.ndarray, m: float) -> FuzzyScatter:
    sums = np.empty((2, len(centers)))
    for number in range(len(centers)):  # `own_squares` alone takes float64 centres as they are
        pull = memberships[:, number].astype(np.float64) ** m
        squares = data.passes.own_squares(np.zeros(data.n_rows, np.int32), centers[number : number + 1])
        sums[:, number] = pull.sum(), (pull * squares).sum()
    return FuzzyScatter(*sums)
