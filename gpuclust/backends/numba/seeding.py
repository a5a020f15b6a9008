"""Greedy k-means++ on compiled loops. Costs are summed by segments, so that a draw reads few rows."""

from collections.abc import Callable
from functools import partial
from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, center_ranges, nearest, row_work, tally
from gpuclust.backends.numba.jit import called, kernel, scratch
from gpuclust.backends.numba.labelling import Labeller
from gpuclust.backends.numba.simd import fma, lane_count, lanes, load, minimum, splat, store, total, widen
from gpuclust.backends.numba.team import claim, end_round, is_last, run_team
from gpuclust.backends.numba.team_run import CALL_WORK, is_small, task_edges, useful_members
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


_try_rows, _accept_and_draw = called(try_rows), called(accept_and_draw)


@kernel
def _choose_rows(
    board: np.ndarray,
    home: int,
    tiles: np.ndarray,
    edges: np.ndarray,
    uniforms: np.ndarray,
    state: Any,
    points: np.ndarray,
    span: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Take the steps from ``span[0]`` to ``span[1]`` as a team. `points` holds the trials' rows."""
    (weights, trials, closest, after, costs), d, width = state, points.shape[1], lanes(tiles)
    while True:
        task = claim(board, home)
        if task < 0:
            return
        _try_rows(
            points,
            tiles[edges[task] * SEGMENT * d :],
            edges[task],
            edges[task + 1],
            weights,
            closest,
            after,
            costs,
        )
        if is_last(board):
            chosen[span[0]] = _accept_and_draw(
                weights, trials, closest, after, costs, uniforms[(span[0] + 1) % len(uniforms)]
            )
            for trial, row in enumerate(trials):
                for f in range(d):
                    points[trial, f] = tiles[(row - row % width) * d + f * width + row % width]
            span[0] += 1
            end_round(board, span[0] < span[1])


@steps.seed_plus_plus.on("numba")
def seed_plus_plus(data: DenseSource, draws: np.ndarray) -> np.ndarray:
    dtype = data.space.dtype
    padded = data.n_rows + -data.n_rows % lane_count(dtype)
    weights = np.zeros(padded, dtype)
    weights[: data.n_rows] = 1 if data.weights is None else data.weights
    trials = np.empty(draws.shape[2] + -draws.shape[2] % 4, np.int64)
    closest, after = scratch(padded, dtype), scratch(len(trials) * padded, dtype)
    costs = np.empty((len(trials), -(-padded // SEGMENT)))
    state, work = (weights, trials, closest, after, costs), SEGMENT * row_work(data, len(trials))
    room = max(1 << 25, data.spare_bytes // (2 if data.kept(Labeller).rounded else 1))
    kept_segments, segments = room // (SEGMENT * data.n_features * dtype.itemsize), costs.shape[1]
    kept: dict[int, np.ndarray] = {}

    def try_part(points: np.ndarray, part: slice) -> None:
        tiles = kept.get(part.start)
        if tiles is None:
            tiles = tiled(data.rows(slice(part.start * SEGMENT, min(part.stop * SEGMENT, data.n_rows))))
            if part.stop <= kept_segments:
                kept[part.start] = tiles
        try_rows(points, tiles, part.start, part.stop, weights, closest, after, costs)

    def step_by_step(uniforms: np.ndarray, chosen: np.ndarray) -> None:
        parts = split_rows(segments, int(1 + LEAST_RANGE_WORK / work))
        for step in range(len(chosen)):
            for_each(partial(try_part, read_only(data.take(trials))), parts)
            chosen[step] = accept_and_draw(*state, uniforms[(step + 1) % len(chosen)])

    def as_a_team(uniforms: np.ndarray, chosen: np.ndarray) -> None:
        tiles = kept[0] = kept[0] if kept else tiled(data.whole())
        edges, most, points = (
            task_edges(segments, work, 1),
            1 + int(CALL_WORK / (segments * work)),
            data.take(trials),
        )
        span = np.zeros(2, np.int64)

        def member(board: np.ndarray, home: int) -> None:
            _choose_rows(board, home, tiles, edges, uniforms, state, points, span, chosen)

        while span[0] < len(chosen):
            span[1] = min(span[0] + most, len(chosen))
            run_team(member, len(edges) - 1, useful_members(segments * work, len(chosen)))

    chosen = np.empty(draws.shape[:2], np.int64)
    for start, uniforms in enumerate(np.array(draws, order="C")):
        after[:] = 1
        costs[:] = np.add.reduceat(weights, range(0, padded, SEGMENT), dtype=np.float64)
        accept_and_draw(*state, uniforms[0, :1])
        closest[:] = np.inf
        (as_a_team if is_small(data) else step_by_step)(uniforms, chosen[start])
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
