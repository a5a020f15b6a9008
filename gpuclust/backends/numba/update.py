"""The update rule of `steps.runs`, compiled: one pass over the centres, which kernels can also call."""

from operator import add
from typing import Any

import numpy as np

from gpuclust.backends.numba.centers import LEAST_RANGE_WORK
from gpuclust.backends.numba.jit import inlined, kernel
from gpuclust.backends.numba.simd import fma, lanes, load_first, splat, store_first, total
from gpuclust.backends.records import CenterSums
from gpuclust.backends.steps import runs
from gpuclust.host.threads import fold, split_rows


@inlined
def _move_values(totals: Any, divisor: float, before: Any, after: Any, f: int, count: int) -> Any:
    old = load_first(before, f, count, totals)
    store_first(after, f, load_first(totals, f, count, totals) / divisor if divisor > 0 else old, count)
    move = load_first(after, f, count, totals) - old
    return move * move


@kernel
def move_centers(
    totals: np.ndarray, weights: np.ndarray, before: np.ndarray, after: np.ndarray, unit_length: bool
) -> float:
    """Write (k, d) centres, and return their summed squared movement. `totals` may have further columns."""
    d, width, moves = before.shape[1], lanes(totals), splat(totals, 0)
    for center in range(len(before)):
        divisor, squares, own = weights[center], splat(totals, 0), totals[center]
        if unit_length:
            for f in range(0, d, width):
                sums = load_first(own, f, d - f, totals)
                squares = fma(sums, sums, squares)
            divisor = np.sqrt(total(squares))
        for f in range(0, d - d % width, width):
            moves += _move_values(own, divisor, before[center], after[center], f, width)
        moves += _move_values(own, divisor, before[center], after[center], d - d % width, d % width)
    return total(moves)


def lloyd_update(batch: np.ndarray, sums: CenterSums, unit_length: bool) -> runs.Update:
    """Do `runs.lloyd_update`."""
    (starts, k, d), after = batch.shape, np.empty_like(batch)
    if sums.weight.min() <= 0:
        return runs.lloyd_update(batch, sums, unit_length)
    parts = split_rows(k, 1 + LEAST_RANGE_WORK // d)
    totals, weights = np.ascontiguousarray(sums.total), np.ascontiguousarray(sums.weight)

    def movement(start: int) -> float:
        arrays = totals[start], weights[start], batch[start], after[start]
        return fold(lambda part: move_centers(*(a[part] for a in arrays), unit_length), parts, add)

    return runs.Update(after, movement=np.array([movement(start) for start in range(starts)]))
