"""The steps of many small fits: the loops of a single fit, called table after table without Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba import fuzzy, nearest, seeding, tiles
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, row_work
from gpuclust.backends.numba.jit import called, kernel, scratch
from gpuclust.backends.numba.seeding import SEGMENT
from gpuclust.backends.numba.simd import lane_count, lanes
from gpuclust.backends.records import CenterSums, ClusterCosts, FuzzySums
from gpuclust.backends.steps import stacked as steps
from gpuclust.host.threads import for_each, split_rows

_nearest_centers, _move_rows, _tally = map(
    called, (nearest.nearest_centers, nearest.move_rows, nearest.tally)
)
_fill_tiles, _add_pulls = called(tiles.fill_tiles), called(fuzzy.add_pulls)
_try_rows, _accept_and_draw = called(seeding.try_rows), called(seeding.accept_and_draw)
_NO_WEIGHTS = read_only(np.empty(0))


@kernel
def sum_tables(rows: Any, spans: Any, batch: Any, sums: Any, weights: Any, labels: Any, tile: Any) -> None:
    """Add to the (starts, k, d + 1) `sums`. `weights` is empty."""
    for start in range(len(spans)):
        own = rows[spans[start, 0] : spans[start, 1]]
        _nearest_centers(own, batch[start], labels, tile[:0], tile)
        _move_rows(own, weights, labels[:0], labels, sums[start])


@kernel
def label_tables(
    rows: Any, spans: Any, batch: Any, labels: Any, sums: Any, weights: Any, squares: Any, tile: Any
) -> None:
    """Write (starts, longest) `labels`, and add to the (starts, k, 2) `sums` of weights and costs."""
    for start in range(len(spans)):
        own = rows[spans[start, 0] : spans[start, 1]]
        _nearest_centers(own, batch[start], labels[start], squares, tile)
        _tally(labels[start, : len(own)], squares, weights, sums[start])


@kernel
def pull_tables(
    rows: Any,
    spans: Any,
    batch: Any,
    sums: Any,
    objectives: Any,
    m: float,
    weights: Any,
    wide: Any,
    narrow: Any,
) -> None:
    """Add to the (starts, k, d + 1) `sums`, and write the `objectives`."""
    for start in range(len(spans)):
        own = rows[spans[start, 0] : spans[start, 1]]
        objectives[start] = _add_pulls(own, weights, batch[start], m, sums[start], wide, narrow)


@kernel
def seed_tables(
    rows: Any, spans: Any, draws: Any, chosen: Any, trials: Any, points: Any, costs: Any, buffers: Any
) -> None:
    """Write the (starts, k) `chosen` rows, as `seeding.seed_plus_plus` does."""
    tiled, all_weights, closest, after = buffers
    k = draws.shape[1]
    for start in range(len(spans)):
        own = rows[spans[start, 0] : spans[start, 1]]
        weights = all_weights[: len(own) + -len(own) % lanes(rows)]
        _fill_tiles(own, tiled)
        for row in range(len(weights)):
            weights[row], after[row] = row < len(own), 1
        for trial in range(len(costs)):
            for segment in range(costs.shape[1]):
                costs[trial, segment] = min(max(len(own) - segment * SEGMENT, 0), SEGMENT)
        _accept_and_draw(weights, trials, closest, after, costs, draws[start, 0, :1])
        for row in range(len(weights)):
            closest[row] = np.inf
        for step in range(k):
            for trial in range(len(trials)):
                for f in range(rows.shape[1]):
                    points[trial, f] = own[trials[trial], f]
            _try_rows(points, tiled, 0, costs.shape[1], weights, closest, after, costs)
            chosen[start, step] = _accept_and_draw(
                weights, trials, closest, after, costs, draws[start, (step + 1) % k]
            )


def _on_threads(
    data: DenseSource, spans: np.ndarray, k: int, work: Callable[..., None], *by_start: Any
) -> None:
    """Call ``work(rows, spans, *by_start)`` for parts of the starts."""
    rows, arrays = data.whole(), [np.ascontiguousarray(array) for array in (spans, *by_start)]
    most = int(4 * LEAST_RANGE_WORK / row_work(data, k) / steps.longest(spans))
    for_each(lambda part: work(rows, *(array[part] for array in arrays)), split_rows(len(spans), most))


def _tile(data: DenseSource) -> np.ndarray:
    return scratch(lane_count(data.space.dtype) * data.n_features, data.space.dtype)


@steps.center_sums.on("numba")
def center_sums(data: DenseSource, spans: np.ndarray, batch: np.ndarray) -> CenterSums:
    (starts, k, d), longest = batch.shape, steps.longest(spans)
    sums = np.zeros((starts, k, d + 1))

    def work(*arrays: np.ndarray) -> None:
        sum_tables(*arrays, _NO_WEIGHTS, np.empty(longest, np.int32), _tile(data))

    _on_threads(data, spans, k, work, read_only(batch), sums)
    return CenterSums.of(sums)


@steps.assign.on("numba")
def assign(data: DenseSource, spans: np.ndarray, batch: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
    (starts, k, _), longest = batch.shape, steps.longest(spans)
    labels, sums = np.empty((starts, longest), np.int32), np.zeros((starts, k, 2))

    def work(*arrays: np.ndarray) -> None:
        label_tables(*arrays, _NO_WEIGHTS, np.empty(longest, batch.dtype), _tile(data))

    _on_threads(data, spans, k, work, read_only(batch), labels, sums)
    return labels, ClusterCosts(sums[..., 0], sums[..., 1])


@steps.fuzzy_sums.on("numba")
def fuzzy_sums(data: DenseSource, spans: np.ndarray, batch: np.ndarray, m: float) -> FuzzySums:
    starts, k, d = batch.shape
    sums, objectives = np.zeros((starts, k, d + 1)), np.empty(starts)

    def work(*arrays: np.ndarray) -> None:
        pull_tables(*arrays, float(m), _NO_WEIGHTS, *fuzzy.pull_buffers(k, d, m, batch.dtype))

    _on_threads(data, spans, 4 * k, work, read_only(batch), sums, objectives)
    return FuzzySums.of_offsets(sums, batch, objectives)


@steps.seed_plus_plus.on("numba")
def seed_plus_plus(data: DenseSource, spans: np.ndarray, draws: np.ndarray) -> np.ndarray:
    (starts, k, trials), d, dtype = draws.shape, data.n_features, data.space.dtype
    padded, trials = (count + -count % unit for count, unit in ((steps.longest(spans), SEGMENT), (trials, 4)))
    chosen = np.empty((starts, k), np.int64)

    def work(*arrays: np.ndarray) -> None:
        buffers = tuple(scratch(count * padded, dtype) for count in (d, 1, 1, trials))
        points, costs = np.empty((trials, d), dtype), np.empty((trials, padded // SEGMENT))
        seed_tables(*arrays, np.empty(trials, np.int64), points, costs, buffers)

    _on_threads(data, spans, k * trials, work, read_only(draws), chosen)
    return chosen
