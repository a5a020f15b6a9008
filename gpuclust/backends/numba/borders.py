"""The steps of k-means within size limits, on compiled loops."""

import numpy as np

from gpuclust.backends.dense import Block, read_only
from gpuclust.backends.numba.centers import loop_weights, moved_sums, tally
from gpuclust.backends.numba.jit import helper, kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lane_count,
    lanes,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
)
from gpuclust.backends.numba.tiles import distances_to_four, fill_tile
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.steps import borders as steps
from gpuclust.backends.steps.borders import CHOICES, Border, Market


@helper
def _choose(
    table: np.ndarray,
    lane: int,
    weight: float,
    prices: np.ndarray,
    own: int,
    turn: int,
    margin: float,
    clusters: np.ndarray,
    costs: np.ndarray,
    at: int,
) -> bool:
    """Fill row `at` of `clusters` and `costs` from one lane of `table`. Return whether it has a choice."""
    clusters[at, 0], costs[at, 0] = own, weight * item(table, own * lanes(table) + lane)
    for place in range(1, CHOICES):
        clusters[at, place] = -1
    bar, count, last = costs[at, 0] + item(prices, own) + margin, 1, CHOICES - 2
    clusters[at, CHOICES - 1], costs[at, CHOICES - 1] = turn, weight * item(table, turn * lanes(table) + lane)
    if turn == own or not costs[at, CHOICES - 1] + item(prices, turn) < bar:
        clusters[at, CHOICES - 1] = -1
    for cluster in range(len(prices)):
        cost = weight * item(table, cluster * lanes(table) + lane)
        score = cost + item(prices, cluster)
        if score < bar and cluster != own:
            place, count = min(count, last), count + 1
            while place > 1 and score < costs[at, place - 1] + prices[clusters[at, place - 1]]:
                clusters[at, place], costs[at, place] = clusters[at, place - 1], costs[at, place - 1]
                place -= 1
            clusters[at, place], costs[at, place] = cluster, cost
            if count > last:
                bar = costs[at, last] + prices[clusters[at, last]]
    return count > 1


@kernel
def find_border(
    rows: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    centers: np.ndarray,
    prices: np.ndarray,
    margin: float,
    turn: int,
    rough_prices: np.ndarray,
    rounding: float,
    tile: np.ndarray,
    table: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    clusters: np.ndarray,
    costs: np.ndarray,
) -> int:
    """Write each row's own squared distance, list the border rows in `found`, and return their number.

    Scores in the rows' dtype pick the rows that `_choose` looks at. `rough_prices` are not negative, so
    these err by a relative `rounding`. They go on with infinities up to a multiple of four.
    """
    count, width = 0, lanes(rows)
    for first in range(0, len(rows), width):
        fill_tile(rows, first, tile, 0)
        size = min(width, len(rows) - first)
        weight = load_first(weights, first, size, rows) if len(weights) else splat(rows, 1)
        best = second = splat(rows, np.inf)
        for center in range(0, len(centers), 4):
            four = distances_to_four(tile, 0, centers, center, False)
            for j in range(4):
                store(table, (center + j) * width, four[j])
                score = fma(four[j], weight, item(rough_prices, center + j))
                best, second = minimum(score, best), minimum(maximum(score, best), second)
        for lane in range(size):
            own = item(labels, first + lane)
            squares[first + lane], tile[lane] = item(table, own * width + lane), item(rough_prices, own)
        bar = fma(load_first(squares, first, size, rows), weight, load(tile, 0)) + margin
        close = bits(second <= fma(bar, rounding, bar)) & ((1 << size) - 1)
        while close:
            lane = lowest_bit(close)
            close &= close - 1
            found[count] = row = first + lane
            exact = item(weights, row) if len(weights) else 1.0
            own, next_turn = item(labels, row), (row + turn) % len(centers)
            count += _choose(table, lane, exact, prices, own, next_turn, margin, clusters, costs, count)
    return count


@steps.border_rows.on("numba")
def border_rows(block: Block, labels: np.ndarray, market: Market) -> Border:
    centers, prices, margin, turn = market
    (k, d), n, dtype = centers.shape, block.size, centers.dtype
    rough, rounding = market.rough_prices()
    rough = np.append(rough, np.full(-k % 4, np.inf, dtype))
    labels, width = read_only(np.ascontiguousarray(labels)), lane_count(dtype)
    squares, found = np.empty(n, dtype), np.empty(n, np.intp)
    clusters, costs = np.empty((n, CHOICES), np.int32), np.empty((n, CHOICES))
    count = find_border(
        *(block.rows, loop_weights(block), labels, read_only(centers), read_only(prices)),
        *(float(margin), block.first_row + turn),
        *(rough, rounding, scratch(d * width, dtype), scratch(rough.size * width, dtype)),
        *(squares, found, clusters, costs),
    )
    totals = ClusterCosts(*tally(block, k, labels, squares))
    return Border.of(found[:count] + block.first_row, clusters[:count], costs[:count], totals)


@steps.member_sums.on("numba")
def member_sums(block: Block, labels: np.ndarray, k: int) -> CenterSums:
    return CenterSums.of(moved_sums(block.rows, k, np.ascontiguousarray(labels), loop_weights(block))[None])
