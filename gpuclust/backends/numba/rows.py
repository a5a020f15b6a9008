"""Compiled reading of the user's values: their range, and their conversion to working values."""

import numpy as np

from gpuclust.backends.numba.jit import kernel, scratch
from gpuclust.backends.numba.simd import (
    fma,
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
    where,
    widen,
)
from gpuclust.backends.numpy.rows import HostRows, read_only
from gpuclust.backends.space import ROW_METRICS


@kernel
def _fold_bounds(values: np.ndarray, bounds: np.ndarray) -> float:
    """Fold flat `values` onto the least and greatest in (2, period) `bounds`. Return 0 if all are finite."""
    period, faults = bounds.shape[1], splat(values, 0)
    # The last period, and the last vector of each, overlap the ones before: repeats change no bound.
    for step in range(0, len(values), period):
        start = min(step, len(values) - period)
        for column in range(0, period, lanes(values)):
            at = min(column, period - lanes(values))
            prefetch(values, start + at + 16 * lanes(values))
            prefetch(values, start + at + 16 * lanes(values) + lanes(values) // 2)
            x = load(values, start + at)
            faults += x - x
            store(bounds, at, minimum(x, load(bounds, at)))
            store(bounds, period + at, maximum(x, load(bounds, period + at)))
    return total(faults)


@kernel
def _widen_halves(patterns: np.ndarray, out: np.ndarray) -> None:
    for at in range(0, patterns.size, lanes(out)):
        store_first(out, at, load_halves(patterns, at, patterns.size - at), patterns.size - at)


@kernel
def _normalise(rows: np.ndarray, centred: bool, out: np.ndarray) -> None:
    """Write float32 rows as `Space` normalises them."""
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
            store_first(out, row * d + f, (load_first(rows, row * d + f, d - f, sums) - mean) * factor, d - f)


class NumbaRows(HostRows):
    """Overrides the steps at which NumPy is far from the speed of memory."""

    def _widened(self, values: np.ndarray) -> np.ndarray:
        if values.dtype != np.float16:
            return super()._widened(values)
        out = np.empty(values.shape, np.float32)
        _widen_halves(read_only(np.require(values, requirements=["C", "A"])).view(np.int16), out)
        return out

    def _to_working(self, values: np.ndarray) -> np.ndarray:
        values = self._widened(values)
        if self.space.metric not in ROW_METRICS or not values.dtype == self.space.dtype == np.float32:
            return super()._to_working(values)
        out = np.empty(values.shape, np.float32)
        _normalise(
            read_only(np.require(values, requirements=["C", "A"])), self.space.metric == "correlation", out
        )
        return out

    def _column_bounds(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        folds = 64 if self.n_features < 64 else 1
        if not (block.flags.c_contiguous and block.flags.aligned and len(block) >= folds):
            return super()._column_bounds(block)
        bounds = scratch(2 * folds * self.n_features, block.dtype).reshape(2, -1)
        bounds[0], bounds[1] = np.inf, -np.inf
        bounds += _fold_bounds(read_only(block).reshape(-1), bounds)
        low, high = bounds.reshape(2, -1, self.n_features)
        return low.min(axis=0), high.max(axis=0)
