"""The cluster-by-cluster steps of the k-means search, on compiled loops. A task takes whole clusters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.index_records import one_hot, rows_by_label
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, row_work
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.nearest import add_row
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    least,
    load,
    load_first,
    lowest_bit,
    per_line,
    prefetch,
    splat,
    store,
    total,
    where,
)
from gpuclust.backends.numba.tiles import distances_to, gather_tile
from gpuclust.backends.records import CenterSums
from gpuclust.backends.steps import regrouping as steps
from gpuclust.backends.steps.regrouping import CUT_ROUNDS, Cuts, inverse_masses
from gpuclust.host.threads import for_each

_TASK_VALUES = 1 << 21


@inlined
def _prefetch_row(rows: np.ndarray, at: np.ndarray, place: int) -> None:
    row = item(at, min(place, len(at) - 1))
    for f in range(0, rows.shape[1], per_line(rows)):
        prefetch(rows, row * rows.shape[1] + f)


@helper
def _height(rows: np.ndarray, row: int, center: np.ndarray, normal: np.ndarray, squared: bool) -> float:
    """Return the product of a row's offset from the centre with `normal`, or with itself if `squared`."""
    d, sums = rows.shape[1], splat(rows, 0)
    for f in range(0, d, lanes(rows)):
        offset = load_first(rows, row * d + f, d - f, rows) - load(center, f)
        sums = fma(offset, offset if squared else load(normal, f), sums)
    return total(sums)


@helper
def _add_offset(rows: np.ndarray, row: int, center: np.ndarray, weight: float, sums: np.ndarray) -> None:
    d = rows.shape[1]
    for f in range(0, d, lanes(rows)):
        store(
            sums, f, fma(load_first(rows, row * d + f, d - f, rows) - load(center, f), weight, load(sums, f))
        )


@kernel
def _cut(
    rows: np.ndarray,
    at: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    centers: np.ndarray,
    spare: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill the (clusters, 3, d + 1) `out`. `spare` has five rows of zeros, padded to whole vectors."""
    d, center, normal, whole, far, half = rows.shape[1], spare[0], spare[1], spare[2], spare[3], spare[4]
    for cluster in range(len(bounds) - 1):
        start, stop = bounds[cluster], bounds[cluster + 1]
        for f in range(d):
            center[f], whole[f], far[f] = centers[cluster, f], 0, 0
        mass, far_mass, half_mass, farthest, reach, level = 0.0, 0.0, 0.0, -1, -1.0, 0.0
        unit = 1e-300  # the cluster's largest weight, since float32 sums would lose very small ones
        for place in range(start, stop):
            unit = max(unit, weights[place])
        per_unit = 1 / unit
        for place in range(start, stop):
            _prefetch_row(rows, at, place + 2)
            square, weight = _height(rows, at[place], center, normal, True), weights[place] * per_unit
            if square > reach and weight > 0:
                farthest, reach = at[place], square
            _add_offset(rows, at[place], center, weight, whole)
            mass += weight
        for turn in range(CUT_ROUNDS if farthest >= 0 else 0):
            ours, theirs = (1 / half_mass, 1 / (mass - half_mass)) if 0 < half_mass < mass else (0.0, 0.0)
            level = half_mass = 0.0
            for f in range(d):
                a, b = half[f] * ours, (whole[f] - half[f]) * theirs
                normal[f] = a - b if turn else rows[farthest, f] - center[f]
                level, half[f] = level + (a * a - b * b) / 2 if turn else 0.0, 0
            for place in range(start, stop):
                height, weight = _height(rows, at[place], center, normal, False), weights[place] * per_unit
                if height > level:
                    _add_offset(rows, at[place], center, weight, half)
                    half_mass += weight
                    if turn == 0 and 2 * height > reach:
                        _add_offset(rows, at[place], center, weight, far)
                        far_mass += weight
        for side, weight in enumerate((mass, far_mass, half_mass)):
            for f in range(d):
                out[cluster, side, f] = spare[2 + side, f] * unit if weight else 0
            out[cluster, side, d] = weight * unit


@kernel
def _move(
    rows: np.ndarray,
    at: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    candidates: np.ndarray,
    centers: np.ndarray,
    per_mass: np.ndarray,
    tiles: np.ndarray,
    spare: np.ndarray,
    moved: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Write the rows' new labels, add those that stay to their cluster's row of `sums`, and return the cost.

    `candidates` and `per_mass`, their inverse masses, have a row for each cluster, padded with repeats.
    """
    d, width, count, cost = rows.shape[1], lanes(rows), candidates.shape[1], 0.0
    for cluster in range(len(bounds) - 1):
        stop = bounds[cluster + 1]
        for first in range(0, count if bounds[cluster] < stop else 0, width):
            gather_tile(centers, candidates, cluster * count + first, tiles, first * d)
        for place in range(bounds[cluster], stop, 4):
            a, b, c, e = (
                at[place],
                at[min(place + 1, stop - 1)],
                at[min(place + 2, stop - 1)],
                at[min(place + 3, stop - 1)],
            )
            for first in range(0, count, width):
                for ahead in range(4 * first // count, 4 * (first + width) // count):
                    _prefetch_row(rows, at, place + 4 + ahead)
                four = distances_to(tiles, first * d, rows, (a, b, c, e), False)
                for j in range(4):
                    store(spare, j * count + first, four[j])
            for j in range(min(4, stop - place)):
                weight, best = weights[place + j], 0
                share = weight * per_mass[cluster, 0]
                score = spare[j * count] / (1 - share) if share <= 0.5 else -1.0
                for first in range(0, count, width):
                    scores = load(spare, j * count + first) / fma(
                        load(per_mass, cluster * count + first), weight, 1
                    )
                    scores = where(lane_numbers(rows) + first > 0, scores, np.inf)
                    if bits(scores < score):
                        score = least(scores)
                        best = first + lowest_bit(bits(scores == score))
                moved[place + j], cost = candidates[cluster, best], cost + weight * spare[j * count + best]
                if best == 0:
                    add_row(rows, at[place + j], weight, sums, cluster)
    return cost


@kernel
def _add_rows(
    rows: np.ndarray, at: np.ndarray, weights: np.ndarray, bounds: np.ndarray, sums: np.ndarray
) -> None:
    for cluster in range(len(bounds) - 1):
        for place in range(bounds[cluster], bounds[cluster + 1]):
            _prefetch_row(rows, at, place + 2)
            add_row(rows, at[place], weights[place], sums, cluster)


def _over_clusters(
    data: DenseSource, order: np.ndarray, bounds: np.ndarray, k: int, work: Callable[..., Any]
) -> None:
    """Call ``work(clusters, places, rows, at, weights, bounds)`` on groups of clusters, on all threads.

    The rows at `places` of `order` are ``rows[at]``. Each costs as much as meeting `k` centres.
    """
    size = min(max(LEAST_RANGE_WORK / row_work(data, k), len(order) / 16), _TASK_VALUES / data.n_features)
    cuts = np.unique([0, *np.searchsorted(bounds, np.arange(0, len(order), size)), len(bounds) - 1]).tolist()

    def run(number: int) -> None:
        first, last = cuts[number : number + 2]
        places = slice(bounds[first], bounds[last])
        rows, at = data.rows_at(order[places])
        work(
            slice(first, last),
            places,
            rows,
            at,
            data.weights_of(order[places]),
            bounds[first : last + 1] - places.start,
        )

    for_each(run, range(len(cuts) - 1))


@steps.cut_clusters.on("numba")
def cut_clusters(data: DenseSource, labels: np.ndarray, centers: np.ndarray) -> Cuts:
    (k, d), out = centers.shape, np.empty((len(centers), 3, data.n_features + 1))

    def work(clusters: slice, _: slice, *rows: np.ndarray) -> None:
        spare = np.zeros((5, d + -d % lane_count(centers.dtype)), centers.dtype)
        _cut(*rows, read_only(centers[clusters]), spare, out[clusters])

    _over_clusters(data, *rows_by_label(labels, k), 64, work)
    return Cuts(*out.swapaxes(0, 1))


@steps.move_locally.on("numba")
def move_locally(
    data: DenseSource, labels: np.ndarray, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
) -> tuple[np.ndarray, CenterSums, float]:
    (k, d), dtype, width = centers.shape, centers.dtype, candidates.shape[1]
    padded = candidates.take(np.arange(width + -width % lane_count(dtype)), axis=1, mode="clip")
    per_mass, (order, bounds) = inverse_masses(masses, dtype)[padded], rows_by_label(labels, len(candidates))
    moved, sums, costs = np.empty_like(labels), np.zeros((len(candidates), d + 1)), np.zeros(len(candidates))

    def move(clusters: slice, places: slice, *rows: np.ndarray) -> None:
        spare = scratch(padded.shape[1] * d, dtype), scratch(4 * padded.shape[1], dtype)
        choices = padded[clusters], read_only(centers), per_mass[clusters]
        costs[clusters.start] = _move(*rows, *choices, *spare, moved[places], sums[clusters])

    _over_clusters(data, order, bounds, width, move)
    if not np.array_equal(candidates[:, 0], np.arange(k)):  # the clusters have new numbers
        sums = one_hot(candidates[:, 0].copy(), np.ones(len(sums)), k) @ sums
    movers = np.flatnonzero(moved != np.repeat(candidates[:, 0], np.diff(bounds)))
    by_target, bounds = rows_by_label(moved[movers], k)
    _over_clusters(
        data, order[movers[by_target]], bounds, 8, lambda clusters, _, *rows: _add_rows(*rows, sums[clusters])
    )
    labels = np.empty_like(labels)
    labels[order] = moved
    return labels, CenterSums.of(sums), float(costs.sum())
