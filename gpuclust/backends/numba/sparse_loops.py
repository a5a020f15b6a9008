"""Compiled loops over sparse rows. The points lie feature by feature, so an entry meets a vector of them."""

from typing import Any

import numpy as np

from gpuclust.backends.irregular import CANCELLED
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
    short_zeros,
    splat,
    store,
    store_first,
    total,
    where,
)

_AHEAD = 12
"""Entries between asking for a column and reading it."""


@kernel
def write_columns(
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
def own_squares(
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


@inlined
def _write_few_products(
    values: np.ndarray,
    indices: np.ndarray,
    start: int,
    stop: int,
    columns: np.ndarray,
    k: int,
    out: np.ndarray,
    few: Any,
) -> None:
    """Do `_write_products` for no more points than the tuple `few` is long. Two sums halve the latency."""
    a = b = short_zeros(columns, few)
    for at in range(start, stop - 1, 2):
        a = fma(load_first(columns, np.int64(item(indices, at)) * k, len(few), a), item(values, at), a)
        b = fma(
            load_first(columns, np.int64(item(indices, at + 1)) * k, len(few), a), item(values, at + 1), b
        )
    if stop > start:
        odd = item(values, stop - 1) * ((stop - start) & 1)
        a = fma(load_first(columns, np.int64(item(indices, stop - 1)) * k, len(few), a), odd, a)
    store(out, 0, a + b)


@kernel
def measure(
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
    few: Any,
) -> None:
    """Write flat (n, k) squared distances to `out` or, given room for `labels`, only those to the chosen.

    `lengths` is padded with infinity to whole vectors. With labels from `before`, Hartigan's rule chooses.
    """
    k, width = len(points), lanes(squares)
    for row in range(len(row_lengths)):
        start, stop = item(indptr, row), item(indptr, row + 1)
        weight = item(weights, row) if len(weights) else 1.0
        if few is None:
            _write_products(values, indices, start, stop, columns, k, products)
        else:
            _write_few_products(values, indices, start, stop, columns, k, products, few)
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
def move_rows(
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
def add_pulls(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, pulls: Any, sums: Any) -> None:
    """Add each row, times each of its (n, k) pulls, to (d, k) sums."""
    k = pulls.shape[1]
    for row in range(len(pulls)):
        for at in range(item(indptr, row), item(indptr, row + 1)):
            x, column = np.float64(item(values, at)), sums[np.uintp(item(indices, at))]
            for j in range(k):
                column[j] += x * item(pulls, row * k + j)


def point_buffers(k: int, d: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return room for the `columns` and `lengths` of `measure`, with the padding that it reads."""
    spare = 5 * lane_count(dtype)
    columns, lengths = scratch(k * d + spare, dtype), np.zeros(k + spare)
    columns[k * d :], lengths[k:] = 0, np.inf
    return columns, lengths


def row_buffers(k: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return one thread's `known`, `products` and `squares` of `measure`."""
    products, squares = (scratch(k + 5 * lane_count(dtype), kind) for kind in (dtype, np.dtype(float)))
    products[:] = 0
    return np.zeros((k, 4)), products, squares


def few_points(k: int) -> tuple[int, ...] | None:
    """Return the argument `few` of `measure`."""
    return (0,) * 4 if k <= 4 else (0,) * 8 if k <= 8 else None
