"""Compiled passes over sparse rows. The points lie feature by feature, so an entry meets a vector of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends import sparse
from gpuclust.backends.dense import read_only
from gpuclust.backends.irregular import CANCELLED
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    least,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    store_first,
    total,
    where,
)
from gpuclust.backends.numba.update import lloyd_update
from gpuclust.backends.records import CenterSums, FuzzySums
from gpuclust.backends.steps.runs import Update
from gpuclust.host.threads import for_each, split_rows, thread_count

_NONE, _NO_LABELS = read_only(np.empty(0)), read_only(np.empty(0, np.int32))
_EVEN_SIZES = 4096
"""Within this ratio of weighted rows, a sum that they enter and leave loses at most 12 of its 53 bits."""
_AHEAD = 12
"""Entries between asking for a column and reading it."""


@kernel
def _write_columns(
    points: np.ndarray, first: int, stop: int, columns: np.ndarray, lengths: np.ndarray
) -> None:
    """Write some features of the (k, d) points as rows of flat `columns`, and sum their squares."""
    k, d = points.shape
    for start in range(first, stop, 128):
        end = min(start + 128, stop)
        for point in range(k):
            sums = splat(lengths, 0)
            for f in range(start, end, lanes(lengths)):
                whole = end - f >= lanes(lengths)  # a constant count needs no mask
                values = (
                    load_first(points, point * d + f, lanes(lengths), lengths)
                    if whole
                    else load_first(points, point * d + f, end - f, lengths)
                )
                sums = fma(values, values, sums)
            lengths[point] += total(sums)
            for f in range(start, end):
                columns[np.uintp(f * k + point)] = item(points, point * d + f)


@inlined
def _parts(value: Any, coarse: float, fine: float) -> tuple[Any, Any]:
    """Return `sparse.square_parts`."""
    high = (value * value + coarse) - coarse
    return high, ((value * value - high) + fine) - fine


@helper
def _learn_point(points: np.ndarray, point: int, known: np.ndarray) -> None:
    """Write a point's two grids, and the sums of its squares' parts, to its row of `known`."""
    d, sums = points.shape[1], splat(known, 0)
    for f in range(0, d, lanes(known)):
        values = load_first(points, point * d + f, d - f, known)
        sums = fma(values, values, sums)
    coarse = np.exp2(np.floor(np.log2(max(total(sums), 1e-290))) + 2)
    fine = 1.5 * coarse * np.exp2(np.floor(np.log2(d)) - 50)
    highs = lows = splat(known, 0)
    for f in range(0, d, lanes(known)):
        high, low = _parts(load_first(points, point * d + f, d - f, known), coarse, fine)
        highs, lows = highs + high, lows + low
    known[point, 0], known[point, 1], known[point, 2], known[point, 3] = (
        coarse,
        fine,
        total(highs),
        total(lows),
    )


@helper
def _direct(
    values: np.ndarray, indices: np.ndarray, start: int, stop: int, points: np.ndarray, point: int, known: Any
) -> float:
    """Return the squared distance from a row's entries to a point. A point's row of `known` starts as 0."""
    if known[point, 0] == 0:
        _learn_point(points, point, known)
    square, coarse, fine, highs, lows = (
        0.0,
        known[point, 0],
        known[point, 1],
        known[point, 2],
        known[point, 3],
    )
    for at in range(start, stop):
        theirs = np.float64(item(points, point * points.shape[1] + item(indices, at)))
        high, low = _parts(theirs, coarse, fine)
        square, highs, lows = square + (item(values, at) - theirs) ** 2, highs - high, lows - low
    return square + (highs + lows)


@kernel
def _own_squares(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    labels: np.ndarray,
    points: np.ndarray,
    known: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(out)):
        out[row] = _direct(values, indices, indptr[row], indptr[row + 1], points, labels[row], known)


@inlined
def _write_products(
    values: np.ndarray,
    indices: np.ndarray,
    start: int,
    stop: int,
    columns: np.ndarray,
    k: int,
    out: np.ndarray,
) -> None:
    """Write a row's products with `k` points. Lanes past the last point read on into the next column."""
    width, first, last = lanes(columns), 0, len(indices) - 1
    while first + 2 * width < k:
        a = b = c = e = splat(columns, 0)
        for at in range(start, stop):
            for line in range(0, 4 * width, 64 // columns.itemsize):
                prefetch(columns, np.int64(item(indices, min(at + _AHEAD, last))) * k + first + line)
            x, column = item(values, at), np.int64(item(indices, at)) * k + first
            a, b = fma(load(columns, column), x, a), fma(load(columns, column + width), x, b)
            c, e = fma(load(columns, column + 2 * width), x, c), fma(load(columns, column + 3 * width), x, e)
        for j, products in enumerate((a, b, c, e)):
            store(out, first + j * width, products)
        first += 4 * width
    a = b = splat(columns, 0)
    if first + width < k:
        for at in range(start, stop):
            x, column = item(values, at), np.int64(item(indices, at)) * k + first
            a, b = fma(load(columns, column), x, a), fma(load(columns, column + width), x, b)
        store(out, first + width, b)
    elif first < k:
        for at in range(start, stop):
            a = fma(load(columns, np.int64(item(indices, at)) * k + first), item(values, at), a)
    store(out, first, a)


@kernel
def _measure(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_lengths: np.ndarray,
    points: np.ndarray,
    columns: np.ndarray,
    lengths: np.ndarray,
    known: np.ndarray,
    products: np.ndarray,
    squares: np.ndarray,
    weights: np.ndarray,
    before: np.ndarray,
    per_mass: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write flat (n, k) squared distances to `out` or, given room for `labels`, only those to the chosen.

    `lengths` is padded with infinity to whole vectors. With labels from `before`, Hartigan's rule chooses.
    """
    k, width = len(points), lanes(squares)
    for row in range(len(row_lengths)):
        start, stop = item(indptr, row), item(indptr, row + 1)
        weight = item(weights, row) if len(weights) else 1.0
        _write_products(values, indices, start, stop, columns, k, products)
        best, label = splat(squares, np.inf), splat(squares, 0)
        for first in range(0, k, width):
            sizes = load(lengths, first) + item(row_lengths, row)
            scores = sizes - 2 * load_first(products, first, width, squares)
            store(squares, first, scores)
            doubtful = bits(scores < sizes * CANCELLED)
            while doubtful:
                point = first + lowest_bit(doubtful)
                squares[point] = _direct(values, indices, start, stop, points, point, known)
                doubtful &= doubtful - 1
            scores = load(squares, first)
            if not len(labels):
                store_first(out, row * k + first, scores, k - first)
                continue
            numbers = lane_numbers(squares) + first
            if len(before):
                share, own = load(per_mass, first) * weight, numbers == item(before, row)
                scores = scores / where(own, maximum(1 - share, 0.5), 1 + share)
                scores = where(own & (share > 0.5), -1, scores)
            best, label = minimum(scores, best), where(scores < best, numbers, label)
        if len(labels):
            labels[row] = chosen = int(least(where(best == least(best), label, np.inf)))
            out[row] = item(squares, chosen)


@kernel
def _move_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    before: np.ndarray,
    labels: np.ndarray,
    owned: np.ndarray,
    masses: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the rows to the `masses` and (k, d) `sums` of the `owned` clusters, or move them from `before`.

    A sum that a row leaves with only rounding error becomes 0, as it is in a cluster without that word.
    """
    for row in range(len(labels)):
        old, new = item(before, row) if len(before) else -1, item(labels, row)
        weight = item(weights, row) if len(weights) else 1.0
        if new >= 0 and owned[new]:
            masses[new] += weight
        if old == new:
            continue
        start, stop = item(indptr, row), item(indptr, row + 1)
        if old >= 0 and owned[old]:
            for at in range(start, stop):
                column, term = np.uintp(item(indices, at)), weight * item(values, at)
                left = sums[old, column] - term
                sums[old, column] = left if abs(left) > 2.0**-44 * abs(term) else 0.0
        if new >= 0 and owned[new]:
            for at in range(start, stop):
                sums[np.uintp(new), np.uintp(item(indices, at))] += weight * item(values, at)


@kernel
def _add_pulls(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, pulls: Any, sums: Any) -> None:
    """Add each row, times each of its (n, k) pulls, to (d, k) sums."""
    k = pulls.shape[1]
    for row in range(len(pulls)):
        for at in range(item(indptr, row), item(indptr, row + 1)):
            x, column = np.float64(item(values, at)), sums[np.uintp(item(indices, at))]
            for j in range(k):
                column[j] += x * item(pulls, row * k + j)


@sparse.SparsePasses.on("numba")
class SparsePasses(sparse.NumpyPasses):
    def __init__(self, data: sparse.SparseSource) -> None:
        super().__init__(data)
        self.indptr, *self.entries = map(read_only, (self.rows.indptr, self.rows.indices, self.rows.data))
        self.loop_weights = _NONE if data.weights is None else read_only(data.weights)
        self._ranges: dict[int, list[slice]] = {}

    def ranges(self, k: int) -> list[slice]:
        if k not in self._ranges:
            work = 6 + k / lane_count(self.rows.dtype)
            entries = max(LEAST_RANGE_WORK / work, min(self.rows.nnz / 16, 2e7 / work))
            table_rows = max(64, (1 << 20) // k)
            self._ranges[k] = [
                slice(span.start + part.start, span.start + part.stop)
                for span in sparse.pieces(self.rows, int(entries))
                for part in split_rows(span.stop - span.start, table_rows)
            ]
        return self._ranges[k]

    def _of(self, span: slice) -> tuple[np.ndarray, ...]:
        return self.indptr[span.start : span.stop + 1], *self.entries

    def _measurer(self, points: np.ndarray) -> Callable[..., None]:
        (k, d), dtype, points = points.shape, self.rows.dtype, read_only(np.ascontiguousarray(points))
        spare = 5 * lane_count(dtype)
        columns, parts = scratch(k * d + spare, dtype), split_rows(d, max(128, (1 << 19) // k))
        columns[k * d :], sums = 0, np.zeros((len(parts), k))
        for_each(
            lambda i: _write_columns(points, parts[i].start, parts[i].stop, columns, sums[i]),
            range(len(parts)),
        )
        lengths = np.append(sums.sum(axis=0), np.full(spare, np.inf))

        def measure(span: slice, *choice: np.ndarray) -> None:
            work = np.zeros((k, 4)), scratch(k + spare, dtype), scratch(k + spare, lengths.dtype)
            weights = self.loop_weights[span]
            _measure(*self._of(span), self.lengths[span], points, columns, lengths, *work, weights, *choice)

        return measure

    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        measure = self._measurer(points)

        def squares_of(span: slice) -> np.ndarray:
            out = np.empty((span.stop - span.start, len(points)))
            measure(span, _NO_LABELS, _NONE, np.empty(0, np.int32), out.reshape(-1))
            return out

        return squares_of

    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        labels, squares = np.empty(self.data.n_rows, np.int32), np.empty(self.data.n_rows)
        before = _NO_LABELS if masses is None else read_only(before)
        per_mass = _NONE if masses is None else read_only(np.append(1 / masses, np.zeros(32)))
        measure, spans = self._measurer(centers), self.ranges(len(centers))
        for_each(lambda span: measure(span, before[span], per_mass, labels[span], squares[span]), spans)
        return labels, squares

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        labels, points = (read_only(np.ascontiguousarray(array)) for array in (labels, points))
        out = np.empty(len(labels))

        def measure(span: slice) -> None:
            _own_squares(*self._of(span), labels[span], points, np.zeros((len(points), 4)), out[span])

        for_each(measure, sparse.pieces(self.rows, max(1 << 17, points.size // 2)))
        return out

    def label_sums(self, labels: np.ndarray, k: int) -> CenterSums:
        return self._moved(np.zeros((1, k, self.data.n_features)), _NO_LABELS, labels, len(labels))

    def _moved(self, sums: np.ndarray, before: np.ndarray, labels: np.ndarray, count: int) -> CenterSums:
        """Move `count` rows. Each cluster is summed by one thread in row order, so threads change no bit."""
        labels, k = read_only(np.ascontiguousarray(labels, np.int32)), sums.shape[1]
        threads = thread_count() if self.rows.nnz * count > LEAST_RANGE_WORK * len(labels) else 1
        owners, weight = np.arange(k) % threads, np.zeros((threads, k + 8))  # 8 keeps cache lines apart
        rows = *self._of(slice(0, len(labels))), self.loop_weights, read_only(before), labels
        for_each(lambda owner: _move_rows(*rows, owners == owner, weight[owner], sums[0]), range(threads))
        return CenterSums(weight.sum(axis=0)[None, :k], sums)

    def lloyd_sums(self) -> Callable[[np.ndarray], CenterSums]:
        """Only the rows that move are summed, unless one could leave an error that matters to others."""
        sizes = np.sqrt(self.lengths) * (1.0 if self.weights is None else self.weights)
        if sizes.max() > _EVEN_SIZES * sizes.min(where=sizes > 0, initial=np.inf):
            return self.nearest_sums
        state: list[Any] = [_NO_LABELS, None]

        def step(centers: np.ndarray) -> CenterSums:
            (before, total), labels = state, self.nearest(centers)[0]
            moved = int(np.count_nonzero(labels != before)) if len(before) else len(labels)
            sums = (
                self.label_sums(labels, len(centers))
                if total is None
                else self._moved(total, before, labels, moved)
            )
            state[:] = labels, sums.total
            return sums

        return step

    def lloyd_update(self, batch: np.ndarray, sums: CenterSums, unit_length: bool) -> Update:
        return lloyd_update(batch, sums, unit_length)

    def pulled_sums(self, span: slice, pulls: np.ndarray, objective: np.ndarray) -> FuzzySums:
        sums = np.zeros((self.data.n_features, pulls.shape[1]))
        _add_pulls(*self._of(span), pulls, sums)
        return FuzzySums(pulls.sum(axis=0)[None], sums.T[None], objective)
