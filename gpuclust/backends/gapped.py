"""The source of rows with missing cells, and their passes in NumPy.

A row with o of its d cells observed is at the squared distance (d / o) Σ (x − v)² over those, and counts
d / o times its weight in each of their means (Hathaway and Bezdek, 2001). The working rows keep their NaN, so
an ordinary source holds them: it converts, samples and streams them as it does complete rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.index_records import one_hot
from gpuclust.backends.irregular import CANCELLED, HostPasses, IrregularSource, Passes
from gpuclust.backends.records import CenterSums, Extent, GappedSums
from gpuclust.backends.source import Source
from gpuclust.backends.space import TINY
from gpuclust.backends.step import Composite, Step, Versioned, reduction
from gpuclust.backends.steps.centers import center_sums
from gpuclust.backends.steps.scan import widened
from gpuclust.host.blas import product
from gpuclust.host.screen import squared_norms
from gpuclust.host.threads import fold, for_each, split_rows

_KEPT_VALUES = 1 << 20
"""Sources up to this size keep their `_Lifted` rows between passes."""


@dataclass
class Gaps:
    """What a first pass learns of values with missing cells."""

    extent: Extent
    """Of the observed values; +inf to −inf for a column without any. Only an infinity is a bad cell."""
    void: np.ndarray
    """The rows with nothing to compare."""

    def merge(self, later: "Gaps") -> "Gaps":
        """Combine with the record of the rows that follow."""
        return Gaps(self.extent.merge(later.extent), np.concatenate([self.void, later.void]))


@Versioned
def observed_extent(values: np.ndarray) -> Extent:
    """Return the ranges of the columns' observed values."""
    low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    tiny = values.dtype == np.float32 and bool((((sizes := np.abs(values)) < TINY) & (sizes > 0)).any())
    return Extent(low.astype(float), high.astype(float), has_tiny=tiny)


@Versioned
def usable_rows(values: np.ndarray, metric: str) -> np.ndarray:
    """Return which rows have something to compare."""
    if metric == "correlation":
        return np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
    return np.einsum("ij->i", np.abs(values) > 0 if metric == "cosine" else values == values)


def gaps_of(values: np.ndarray, first_row: int, metric: str, backend: str = "numpy") -> Gaps:
    """Scan some of the user's rows."""
    values = widened.definition(values)  # the compiled one does not tell NaN from infinity
    extent = observed_extent[backend](values)
    if not extent.is_finite:
        row, column = divmod(int(np.isinf(values).argmax()), values.shape[1])
        extent.bad_cell = (first_row + row, column)
    return Gaps(extent, first_row + np.flatnonzero(~usable_rows[backend](values, metric)))


@reduction(lambda data, _: data.ranges(data.n_features, 1 << 20))
def scan_gaps(block: Block, metric: str) -> Gaps:
    """Find the observed values' range, any infinity, and the rows with nothing to compare."""
    return gaps_of(block.source.values[block.span], block.first_row, metric, block.backend)


def column_sums(data: Source) -> GappedSums:
    """Return the sums of all rows, as one start with one cluster."""
    sums = data.run(center_sums, np.zeros((1, 1, data.n_features), data.space.dtype))
    assert isinstance(sums, GappedSums)
    return sums


def with_column_means(data: Source, rows: np.ndarray) -> np.ndarray:
    """Return working rows with each missing cell at its column's mean, so that they can be centres."""
    if not hasattr(data, "column_means"):
        data.column_means = column_sums(data).means(0.0)[0].astype(rows.dtype)  # type: ignore[attr-defined]
    return np.where(np.isnan(rows), data.column_means, rows)  # type: ignore[attr-defined]


class GappedSource(IrregularSource):
    """Wraps a prepared source of this process, whose space is `gapped`."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner.executor, inner.values, inner.first_row)
        self.inner, self.is_working, self.came_from_device = inner, inner.is_working, inner.came_from_device
        self.prepare(inner.space, inner.weights)

    def make_passes(self) -> Passes:
        return GappedPasses[self.backend](self.inner)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return with_column_means(self, self.inner.take(indices))

    def take_beside(self, indices: np.ndarray, points: np.ndarray) -> np.ndarray:
        rows = self.inner.take(indices)
        return np.where(np.isnan(rows), points, rows)

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.inner.take(indices)

    def subset(self, indices: np.ndarray, weights: np.ndarray | None = None) -> Source:
        return GappedSource(self.inner.subset(indices, weights))

    def wrap_working_rows(self, rows: Any, weights: np.ndarray | None = None) -> Source:
        return self.inner.wrap_working_rows(rows, weights)


@Composite
def on_gapped_rows(data: Source, *arguments: Any) -> Any:
    """Run the step that is the last argument on a prepared Dask chunk that has missing cells."""
    step: Step = arguments[-1]
    return GappedSource(data).run(step, *arguments[:-1])


class _Lifted:
    """A range of rows as (n, 2 d + 1) float64 values: x or 0, and 1 or 0, both times d / o; and then 1."""

    def __init__(self, rows: np.ndarray) -> None:
        d, observed = rows.shape[1], rows == rows
        counts = np.einsum("ij->i", observed, dtype=np.float64)
        self.rows, self.factor = rows, d / np.where(counts > 0, counts, np.nan)
        self.table = np.ones((len(rows), 2 * d + 1))
        np.multiply(observed, np.nan_to_num(self.factor)[:, None], out=self.table[:, d:-1])
        values = np.where(observed, rows, 0).astype(np.float64)
        np.multiply(values, self.table[:, d:-1], out=self.table[:, :d])
        self.lengths = self.factor * squared_norms(values)
        self._members: Any = None

    def members(self, labels: np.ndarray, weights: np.ndarray, k: int) -> Any:
        """Return `one_hot`. Refilling the last one is several times faster than building one."""
        if self._members is None or self._members.shape[0] != k:
            self._members = one_hot(labels.copy(), weights.copy(), k)
        self._members.indices[:], self._members.data[:] = labels, weights
        return self._members

    def scores(self, terms: np.ndarray) -> np.ndarray:
        """Return (n, k) estimates of the squared distances, less the rows' `lengths`."""
        return product(terms, self.table[:, :-1].T).T  # a point's column is contiguous

    def squares(self, at: Any, points: np.ndarray) -> np.ndarray:
        """Return the direct squared distance from each of some rows to the same row of `points`."""
        gaps = np.subtract(self.rows[at], points, dtype=np.float64)
        return self.factor[at] * squared_norms(np.nan_to_num(gaps, copy=False))


def _terms(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the factors of a `_Lifted` table, and below what part of its length a square is doubtful."""
    wide = points.astype(np.float64)
    # An estimate errs with ‖x‖² + ‖v‖² ≤ 3 ‖x‖² + 2 ‖x − v‖². Float32 rows have bits to spare in float64.
    cancelled = 2.0**-23 if points.dtype == np.float32 else CANCELLED / 32
    return np.concatenate([-2 * wide, wide**2], axis=1), cancelled


class NumpyPasses(HostPasses):
    """Matrix products in float64, with the doubtful pairs measured again. An empty row is at distance NaN."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._kept: dict[int, _Lifted] = {}

    def ranges(self, k: int) -> list[slice]:
        return self.data.ranges(min(1 << (k + self.data.n_features).bit_length(), 2048))

    def _lifted(self, span: slice) -> _Lifted:
        lifted = self._kept.get(span.start)
        if lifted is None or len(lifted.rows) != span.stop - span.start:
            lifted = _Lifted(self.data.rows(span))
            if self.data.values.size <= _KEPT_VALUES:
                self._kept[span.start] = lifted
        return lifted

    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        (terms, cancelled), d = _terms(points), points.shape[1]

        def squares_of(span: slice) -> np.ndarray:
            lifted = self._lifted(span)
            squares = lifted.scores(terms)
            squares += lifted.lengths[:, None]
            point, row = np.divmod(np.flatnonzero(cancelled * lifted.lengths >= squares.T), len(squares))
            for part in split_rows(len(row), 1 + (1 << 16) // d) if len(row) else ():
                squares[row[part], point[part]] = lifted.squares(row[part], points[point[part]])
            return squares

        return squares_of

    def least_columns(self, scores: np.ndarray, least: Any = None) -> np.ndarray:
        # The tables lie column by column, across which this is several times faster than argmin.
        k, least = scores.shape[1], scores.min(axis=1) if least is None else least
        ranks = np.arange(k, 0, -1, dtype=np.min_scalar_type(k))
        return (k - ((scores == least[:, None]) * ranks).max(axis=1)) % k

    def lloyd_sums(self) -> Callable[[np.ndarray], CenterSums]:
        return self._sums_by_products

    def _sums_by_products(self, centers: np.ndarray) -> CenterSums:
        """Choose by the products alone, unless some row is so near a centre that they have cancelled."""
        (terms, cancelled), labels = _terms(centers), np.empty(self.data.n_rows, np.int32)

        def choose(span: slice) -> None:
            lifted = self._lifted(span)
            scores = lifted.scores(terms)
            if ((least := scores.min(axis=1)) <= (cancelled - 1) * lifted.lengths).any():
                scores, least = self.squares_to(centers)(span), None
            labels[span] = self.least_columns(scores, least)

        for_each(choose, self.ranges(len(centers)))
        return self.label_sums(labels, len(centers))

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        squares = np.empty(len(labels))

        def measure(span: slice) -> None:
            squares[span] = self._lifted(span).squares(slice(None), points[labels[span]])

        for_each(measure, self.ranges(len(points)))
        return squares

    def label_sums(self, labels: np.ndarray, k: int) -> CenterSums:
        weights = (labels >= 0) * (1.0 if self.data.weights is None else self.data.weights)

        def of_range(span: slice) -> GappedSums:
            lifted = self._lifted(span)
            return GappedSums.of_table(
                lifted.members(np.maximum(labels[span], 0), weights[span], k) @ lifted.table
            )

        return fold(of_range, self.ranges(k))

    def pulled_sums(self, span: slice, pulls: np.ndarray, objective: np.ndarray) -> GappedSums:
        return GappedSums.of_table(product(pulls.T, self._lifted(span).table), objective[0])


GappedPasses: Versioned[Any] = Versioned(lambda data: NumpyPasses(data))
