"""The steps of k-means, on compiled loops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.numba import nearest as loops
from gpuclust.backends.numba.labelling import SCREENED_FEATURES, Labeller, own_squares
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.records import CenterSums
from gpuclust.backends.space import TINY, Space, working_dtype
from gpuclust.backends.steps import centers as steps
from gpuclust.host.threads import split_rows

# Work is counted in vector operations, of which a core does about one a cycle.
LEAST_RANGE_WORK = 600_000
"""Less is not worth waking a thread."""
_MOST_RANGE_WORK = 200_000_000
"""More would keep Ctrl-C waiting."""
_NO_WEIGHTS, _NO_LABELS = read_only(np.empty(0)), np.empty(0, np.int32)


def row_work(data: DenseSource, k: int) -> float:
    """Return the rough cost of comparing one row with `k` centres."""
    return (k + 8) * (data.n_features + 3) / lane_count(data.space.dtype) + 2


def loop_weights(block: Block) -> np.ndarray:
    """Return a block's weights as the loops take them."""
    return _NO_WEIGHTS if block.weights is None else read_only(block.weights)


def moved_sums(
    rows: np.ndarray, k: int, labels: np.ndarray, weights: Any = _NO_WEIGHTS, before: Any = _NO_LABELS
) -> np.ndarray:
    """Return (k, d + 1) sums of w x and w by label, or their change since `before`, which is updated."""
    sums = np.zeros((k, rows.shape[1] + 1))
    loops.move_rows(rows, weights, before, read_only(labels), sums)
    return sums


@steps.center_ranges.on("numba")
def center_ranges(data: DenseSource, k: int) -> list[slice]:
    work = row_work(data, k)
    if data.n_rows * work <= LEAST_RANGE_WORK:
        return [slice(0, data.n_rows)]
    # Python's share of a range holds the GIL, so the number of ranges grows only as the root of the work.
    count = min(math.sqrt(data.n_rows * work / LEAST_RANGE_WORK), 32)
    wanted = max(data.n_rows / count, min(16 * k, 1024))  # enough to outweigh the work on the centres
    most = min(_MOST_RANGE_WORK / work, 1 << 18, (1 << 21) / data.n_features)
    return split_rows(data.n_rows, int(max(128, min(wanted, most))))


@steps.label_rows.on("numba")
def label_rows(block: Block, out: np.ndarray, centers: np.ndarray) -> None:
    block.source.kept(Labeller).label(block.span, block.rows, centers, out)


def _labels(block: Block, centers: np.ndarray) -> np.ndarray:
    labels = np.zeros(block.size, np.int32)
    if len(centers) > 1:
        label_rows(block, labels, centers)
    return labels


@steps.nearest.on("numba")
def nearest(block: Block, centers: np.ndarray) -> tuple[np.ndarray, ...]:
    labels = np.zeros(block.size, np.int32)
    if len(centers) == 1 and centers.shape[1] >= SCREENED_FEATURES:
        return labels, own_squares(block.rows, centers, labels)
    return labels, block.source.kept(Labeller).label(block.span, block.rows, centers, labels, measured=True)


@steps.tally.on("numba")
def tally(block: Block, k: int, labels: np.ndarray, squares: np.ndarray) -> np.ndarray:
    sums = np.zeros((k, 2))
    loops.tally(labels, squares, loop_weights(block), sums)
    return sums.T


@steps.center_sums.on("numba")
def center_sums(block: Block, batch: np.ndarray) -> CenterSums:
    each = [moved_sums(block.rows, len(c), _labels(block, c), loop_weights(block)) for c in batch]
    return CenterSums.of(np.array(each))


@steps.predict.on("numba")
def predict(data: DenseSource, centers: np.ndarray, metric: str, check: Callable[[], Any]) -> np.ndarray:
    """Read the rows once where that suffices: a NaN, an infinity or an overflow leaves its row unlabelled."""
    if metric == "euclidean" and centers.dtype == working_dtype(data.values.dtype):
        low, high, sizes = centers.min(axis=0), centers.max(axis=0), np.abs(centers).max(axis=1)
        space = Space.covering(low.astype(float), high.astype(float), centers.dtype, metric)
        if space.keeps_values and not ((sizes > 0) & (sizes < TINY)).any():
            labels = data.prepare(space).run(steps.label_rows, space.centers_to_working(centers))
            if labels.min() >= 0:
                return labels
    return steps.predict.definition(data, centers, metric, check)
