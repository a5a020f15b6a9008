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


def _as_float32(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    if values.dtype == np.float16:
        _widen_halves(read_only(np.require(values, requirements=["C", "A"])).view(np.int16), out)
    else:
        out[:] = values
    return out


class NumbaRows(HostRows):
    """Overrides the steps at which NumPy is far from the speed of memory."""

    def _widened(self, values: np.ndarray) -> np.ndarray:
        if values.dtype != np.float16:
            return super()._widened(values)
        return _as_float32(values, np.empty(values.shape, np.float32))

    def _write_working(self, values: np.ndarray, out: np.ndarray) -> None:
        normalised = self.space.metric in ROW_METRICS
        if out.dtype != np.float32 or not (normalised or self.space.keeps_values):
            super()._write_working(values, out)
        elif normalised:
            _normalise(_as_float32(values, out), self.space.metric == "correlation")
        else:
            _as_float32(values, out)

    def _column_bounds(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        folds = 64 if self.n_features < 64 else 1
        if not (block.flags.c_contiguous and block.flags.aligned and len(block) >= folds):
            return super()._column_bounds(block)
        bounds = scratch(2 * folds * self.n_features, block.dtype).reshape(2, -1)
        bounds[0], bounds[1] = np.inf, -np.inf
        bounds += _fold_bounds(read_only(block).reshape(-1), bounds)
        low, high = bounds.reshape(2, -1, self.n_features)
        return low.min(axis=0), high.max(axis=0)
