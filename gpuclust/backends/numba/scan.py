"""Compiled reading of the user's values: their range, and their conversion to working values."""

import numpy as np

from gpuclust.backends import dense
from gpuclust.backends.dense import read_only
from gpuclust.backends.numba.jit import kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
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
from gpuclust.backends.records import Extent
from gpuclust.backends.space import ROW_METRICS, TINY, Space
from gpuclust.backends.steps import scan as steps


@kernel
def _fold_bounds(values: np.ndarray, bounds: np.ndarray) -> tuple[float, bool]:
    """Fold flat `values` onto the least and greatest in (2, period) `bounds`.

    Return 0 if all are finite and otherwise NaN, and whether any is tiny.
    """
    period, faults, tiny = bounds.shape[1], splat(values, 0), splat(values, 0)
    # The last period, and the last vector of each, overlap the ones before: repeats change no bound.
    for step in range(0, len(values), period):
        start = min(step, len(values) - period)
        for column in range(0, period, lanes(values)):
            at = min(column, period - lanes(values))
            prefetch(values, start + at + 16 * lanes(values))
            prefetch(values, start + at + 16 * lanes(values) + lanes(values) // 2)
            x = load(values, start + at)
            faults += x - x
            tiny = maximum(tiny, where(abs(x) < TINY, abs(x), 0))
            store(bounds, at, minimum(x, load(bounds, at)))
            store(bounds, period + at, maximum(x, load(bounds, period + at)))
    return total(faults), bits(tiny > 0) != 0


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


@steps.widened.on("numba")
def widened(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.float16:
        return steps.widened.definition(values)
    return _as_float32(values, np.empty(values.shape, np.float32))


@dense.write_working.on("numba")
def write_working(space: Space, values: np.ndarray, out: np.ndarray) -> None:
    if out.dtype == np.float32 and space.metric in ROW_METRICS:
        _normalise(_as_float32(values, out), space.metric == "correlation")
    elif out.dtype == np.float32 and space.keeps_values:
        _as_float32(values, out)
    else:
        dense.write_working.definition(space, values, out)


@steps.extent_of.on("numba")
def extent_of(values: np.ndarray) -> Extent:
    d, folds = values.shape[1], 64 if values.shape[1] < 64 else 1
    if not (values.flags.c_contiguous and values.flags.aligned and len(values) >= folds):
        return steps.extent_of.definition(values)
    bounds = scratch(2 * folds * d, values.dtype).reshape(2, -1)
    bounds[0], bounds[1] = np.inf, -np.inf
    fault, has_tiny = _fold_bounds(read_only(values).reshape(-1), bounds)
    low, high = np.add(bounds, fault, dtype=float).reshape(2, -1, d)
    return Extent(low.min(axis=0), high.max(axis=0), has_tiny=has_tiny)
