"""Greedy k-means++ on compiled loops. Costs are summed by segments, so that a draw reads few rows."""

from collections.abc import Callable
from functools import partial
from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, center_ranges, nearest, row_work, tally
from gpuclust.backends.numba.jit import kernel, scratch
from gpuclust.backends.numba.labelling import Labeller
from gpuclust.backends.numba.simd import fma, lane_count, lanes, load, minimum, splat, store, total, widen
from gpuclust.backends.numba.tiles import distances_to_four, tiled
from gpuclust.backends.records import ClusterCosts, DrawnRows
from gpuclust.backends.steps import seeding as steps
from gpuclust.host.threads import fold, for_each, split_rows

SEGMENT = 256
_KEPT_WORK = 24


@kernel
def try_rows(
    trials: np.ndarray,
    tiles: np.ndarray,
    start: int,
    stop: int,
    weights: np.ndarray,
    closest: np.ndarray,
    after: np.ndarray,
    costs: np.ndarray,
) -> None:
    """For each trial row, write what `closest` would become, and its weighted sum over each segment.

    `tiles` holds segments `start` to `stop`. `weights` is padded with zeros to whole tiles, and `trials` with
    repeats to a multiple of four rows.
    """
    padded = len(weights)
    for segment in range(start, stop):
        for t in range(0, len(trials), 4):
            a = b = c = e = splat(tiles, 0)
            for first in range(segment * SEGMENT, min((segment + 1) * SEGMENT, padded), lanes(tiles)):
                at = (first - start * SEGMENT) * trials.shape[1]
                four = distances_to_four(tiles, at, trials, t, False)
                before, weight = load(closest, first), load(weights, first)
                four = (
                    minimum(four[0], before),
                    minimum(four[1], before),
                    minimum(four[2], before),
                    minimum(four[3], before),
                )
                for j in range(4):
                    store(after, (t + j) * padded + first, four[j])
                a, b, c, e = (
                    fma(four[0], weight, a),
                    fma(four[1], weight, b),
                    fma(four[2], weight, c),
                    fma(four[3], weight, e),
                )
            for j, summed in enumerate((a, b, c, e)):
                costs[t + j, segment] = total(widen(summed))


@kernel
def accept_and_draw(
    weights: np.ndarray,
    trials: np.ndarray,
    closest: np.ndarray,
    after: np.ndarray,
    costs: np.ndarray,
    uniforms: np.ndarray,
) -> int:
    """Return the best trial row and make its distances the `closest`. Then draw the next `trials`."""
    best, least = 0, np.inf
    for t in range(len(trials)):
        summed = 0.0
        for cost in costs[t]:
            summed += cost
        if summed < least:
            best, least = t, summed
    accepted = trials[best]
    for first in range(0, len(weights), lanes(weights)):
        store(closest, first, load(after, best * len(weights) + first))
    for t in range(len(trials)):
        target, segment = uniforms[min(t, len(uniforms) - 1)] * least, 0
        # Rounding can carry the target past the end: the last segment and row with a cost then take it.
        passed = before = 0.0
        for candidate, cost in enumerate(costs[best]):
            if cost > 0 and passed <= target:
                segment, before = candidate, passed
            passed += cost
        trials[t] = 0
        for row in range(segment * SEGMENT, min((segment + 1) * SEGMENT, len(weights))):
            cost = np.float64(closest[row]) * weights[row]
            if cost > 0 and before <= target:
                trials[t] = row
            before += cost
    return accepted


@steps.seed_plus_plus.on("numba")
def seed_plus_plus(data: DenseSource, draws: np.ndarray) -> np.ndarray:
    dtype = data.space.dtype
    padded = data.n_rows + -data.n_rows % lane_count(dtype)
    weights = np.zeros(padded, dtype)
    weights[: data.n_rows] = 1 if data.weights is None else data.weights
    trials = np.empty(draws.shape[2] + -draws.shape[2] % 4, np.int64)
    closest, after = scratch(padded, dtype), scratch(len(trials) * padded, dtype)
    costs = np.empty((len(trials), -(-padded // SEGMENT)))
    parts = split_rows(costs.shape[1], int(1 + LEAST_RANGE_WORK / SEGMENT / row_work(data, len(trials))))
    room = max(1 << 25, data.spare_bytes // (2 if data.kept(Labeller).rounded else 1))
    kept_segments = room // (SEGMENT * data.n_features * dtype.itemsize)
    kept: dict[int, np.ndarray] = {}

    def try_part(points: np.ndarray, part: slice) -> None:
        tiles = kept.get(part.start)
        if tiles is None:
            tiles = tiled(data.rows(slice(part.start * SEGMENT, min(part.stop * SEGMENT, data.n_rows))))
            if part.stop <= kept_segments:
                kept[part.start] = tiles
        try_rows(points, tiles, part.start, part.stop, weights, closest, after, costs)

    accept = partial(accept_and_draw, weights, trials, closest, after, costs)
    chosen = np.empty(draws.shape[:2], np.int64)
    for start, uniforms in enumerate(np.array(draws, order="C")):
        after[:] = 1
        costs[:] = np.add.reduceat(weights, range(0, padded, SEGMENT), dtype=np.float64)
        accept(uniforms[0, :1])
        closest[:] = np.inf
        for step in range(len(uniforms)):
            for_each(partial(try_part, read_only(data.take(trials))), parts)
            chosen[start, step] = accept(uniforms[(step + 1) % len(uniforms)])
    return chosen


@steps.draw_sample.on("numba")
def draw_sample(data: DenseSource, centers: np.ndarray, rates: Callable[..., Any], seed: int) -> DrawnRows:
    """Keep each row's nearest centre between the two passes, if finding it costs more than storing it."""
    data.cache_working_copy()
    if row_work(data, len(centers)) < _KEPT_WORK or (
        12 * data.n_rows > data.spare_bytes and not data.may_copy
    ):
        return steps.draw_sample.definition(data, centers, rates, seed)
    spans, found = center_ranges(data, len(centers)), {}

    def measure(span: slice) -> np.ndarray:
        block = Block(data, span)
        found[span.start] = nearest(block, centers)
        return tally(block, len(centers), *found[span.start])

    slope, floor = rates(ClusterCosts(*fold(measure, spans, iadd)[:, None]))

    def draw(span: slice) -> DrawnRows:
        labels, squares = found.pop(span.start)
        return steps.drawn_rows(Block(data, span), labels, squares, slope, floor, seed)

    return fold(draw, spans)
