"""Compiled reading of the user's values: their range, and their conversion to working values."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuclust.backends import dense
from gpuclust.backends import gapped as gaps
from gpuclust.backends.dense import read_only
from gpuclust.backends.numba.jit import helper, kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    lane_count,
    lane_numbers,
    lanes,
    load,
    load_first,
    load_halves,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    store_first,
    total,
    transpose,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import ROW_OF_LANE, read_ahead
from gpuclust.backends.records import Extent
from gpuclust.backends.space import ROW_METRICS, TINY, Space
from gpuclust.backends.steps import scan as steps

_LEAST_COLUMN = 128
"""Shorter columns are left to NumPy. It is a whole number of vectors."""


@helper
def _fold_bounds(values: np.ndarray, stride: int, length: int, bounds: np.ndarray) -> tuple[float, bool]:
    """Fold runs of flat `values`, `stride` apart, onto the least and greatest in (runs, 2, period) `bounds`.

    Return 0 if all are finite and otherwise NaN, and whether any is tiny.
    """
    period, faults, tiny = bounds.shape[2], splat(values, 0), splat(values, 0)
    for run in range(len(bounds)):
        # The last period, and the last vector of each, overlap the ones before: repeats change no bound.
        for step in range(0, length, period):
            start = run * stride + min(step, length - period)
            for column in range(0, period, lanes(values)):
                at = min(column, period - lanes(values))
                read_ahead(values, start + at)
                x, low = load(values, start + at), 2 * run * period + at
                faults += x - x
                tiny = maximum(tiny, where(abs(x) < TINY, abs(x), 0))
                store(bounds, low, minimum(x, load(bounds, low)))
                store(bounds, low + period, maximum(x, load(bounds, low + period)))
    return total(faults), bits(tiny > 0) != 0


@kernel
def _write_extent(
    values: np.ndarray, stride: int, length: int, gapped: bool, bounds: np.ndarray, out: np.ndarray
) -> bool:
    """Write the (2, d) least and greatest values of `_fold_bounds`, and return whether any is tiny.

    They are NaN if any value is not finite, unless the values are `gapped`.
    """
    (runs, _, period), d = bounds.shape, out.shape[1]
    for run in range(runs):
        for at in range(period):
            bounds[run, 0, at], bounds[run, 1, at] = np.inf, -np.inf
    fault, has_tiny = _fold_bounds(values, stride, length, bounds)
    for f in range(d):
        run, first, step = (0, f, d) if runs == 1 else (f, 0, 1)
        low, high = np.inf, -np.inf
        for at in range(first, period, step):
            low, high = min(low, bounds[run, 0, at]), max(high, bounds[run, 1, at])
        out[0, f], out[1, f] = (low, high) if gapped else (low + fault, high + fault)
    return has_tiny


@kernel
def _columns_to_rows(columns: np.ndarray, stride: int, out: np.ndarray, tile: np.ndarray) -> None:
    """Write flat `columns`, which begin `stride` apart, as the 8 or more rows of `out`."""
    (n, d), width = out.shape, lanes(out)
    for step in range(0, n, 8):
        first = min(step, n - 8)
        for f in range(0, d, width):
            count = min(width, d - f)
            for column in range(f, f + count):
                prefetch(columns, column * stride + first + 64)
            transpose(columns, f * stride + first, stride, ROW_OF_LANE, 32 * (count - 1), 8, tile, 0)
            for row in range(8):
                store_first(out, (first + row) * d + f, load(tile, row * width), count)


def _by_column(values: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Return the memory of rows that lie column by column, as in a data frame, and the columns' stride."""
    (n, d), stride = values.shape, values.strides[1] // values.itemsize
    if values.strides[0] != values.itemsize or not values.flags.aligned or not _LEAST_COLUMN <= n <= stride:
        return None
    return as_strided(values, ((d - 1) * stride + n,), (values.itemsize,), writeable=False), stride


@kernel
def _widen_halves(patterns: np.ndarray, out: np.ndarray) -> None:
    for at in range(0, patterns.size, lanes(out)):
        store_first(out, at, load_halves(patterns, at, patterns.size - at), patterns.size - at)


@kernel
def _normalise(rows: np.ndarray, centred: bool) -> None:
    """Normalise float32 rows in place, as `Space` does."""
    d, width = rows.shape[1], lanes(rows)
    for row in range(len(rows)):
        sums = squares = widen(splat(rows, 0))
        for f in range(0, d * centred, width):
            sums += load_first(rows, row * d + f, d - f, sums)
        mean = total(sums) / d
        for f in range(0, d, width):
            x = where(lane_numbers(sums) < d - f, load_first(rows, row * d + f, d - f, sums) - mean, 0)
            squares = fma(x, x, squares)
        factor = np.sqrt((d - 1 if centred else 1) / total(squares))
        for f in range(0, d, width):
            store_first(
                rows, row * d + f, (load_first(rows, row * d + f, d - f, sums) - mean) * factor, d - f
            )


def _copied(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    if values.dtype == np.float16 and out.dtype == np.float32:
        _widen_halves(read_only(np.require(values, requirements=["C", "A"])).view(np.int16), out)
    elif values.dtype == out.dtype and out.shape[1] >= 4 and (columns := _by_column(values)):
        _columns_to_rows(*columns, out, scratch(8 * lane_count(out.dtype), out.dtype))
    else:
        out[:] = values
    return out


@steps.widened.on("numba")
def widened(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.float16:
        return steps.widened.definition(values)
    return _copied(values, np.empty(values.shape, np.float32))


@dense.write_working.on("numba")
def write_working(space: Space, values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype == np.float32 and space.metric in ROW_METRICS and not space.gapped:
        _normalise(_copied(values, out), space.metric == "correlation")
    elif space.keeps_values:
        _copied(values, out)
    else:
        dense.write_working.definition(space, values, out)


def _extent(values: np.ndarray, gapped: bool) -> Extent | None:
    (n, d), width = values.shape, lane_count(values.dtype)
    # A period of whole vectors is the fastest, as no load then overlaps the last store.
    folds = width // math.gcd(d, width) if d < 64 else 1
    folds *= -(-4 * width // (folds * d))
    if values.flags.c_contiguous and values.flags.aligned and n >= folds:
        runs, shape = (read_only(values).reshape(-1), 0, n * d), (1, 2, folds * d)
    elif columns := _by_column(values):
        runs, shape = (*columns, n), (d, 2, _LEAST_COLUMN)
    else:
        return None
    out = np.empty((2, d))
    has_tiny = _write_extent(*runs, gapped, scratch(math.prod(shape), values.dtype).reshape(shape), out)
    return Extent(out[0], out[1], has_tiny=has_tiny)


@steps.extent_of.on("numba")
def extent_of(values: np.ndarray) -> Extent:
    return _extent(values, False) or steps.extent_of.definition(values)


@gaps.observed_extent.on("numba")
def observed_extent(values: np.ndarray) -> Extent:
    return _extent(values, True) or gaps.observed_extent.definition(values)


@kernel
def _mark_usable(values: np.ndarray, reference: float, centred: bool, usable: np.ndarray) -> None:
    """Mark the rows with an observed value other than `reference` or, if `centred`, than their first."""
    for row in range(len(values)):
        first = np.nan if centred else reference
        for value in values[row]:
            if centred and np.isnan(first):
                first = value
            elif not np.isnan(value) and value != first:
                usable[row] = True
                break


@gaps.usable_rows.on("numba")
def usable_rows(values: np.ndarray, metric: str) -> np.ndarray:
    if not (values.flags.c_contiguous and values.flags.aligned):
        return gaps.usable_rows.definition(values, metric)
    usable = np.zeros(len(values), np.bool_)
    _mark_usable(read_only(values), 0.0 if metric == "cosine" else np.nan, metric == "correlation", usable)
    return usable
