"""The cluster-by-cluster steps of the k-means search, on compiled loops. A task takes whole clusters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.index_records import one_hot, rows_by_label
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK, row_work
from gpuclust.backends.numba.jit import inlined, kernel, scratch
from gpuclust.backends.numba.nearest import add_row
from gpuclust.backends.numba.simd import (
    bits,
    consecutive,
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


@inlined
def _four_rows(at: np.ndarray, weights: np.ndarray, place: int, stop: int, factor: float) -> Any:
    """Return four rows' numbers, and their weights times `factor`. From `stop` on, they weigh nothing."""
    i, j, g, h = consecutive(place, stop, 4)
    return (item(at, i), item(at, j), item(at, g), item(at, h)), (
        item(weights, i) * factor,
        item(weights, j) * factor * (j > i),
        item(weights, g) * factor * (g > j),
        item(weights, h) * factor * (h > g),
    )


@inlined
def _offset(rows: np.ndarray, row: int, center: np.ndarray, f: int, count: int) -> Any:
    """Return `count` features from `f` on, and zeros. A constant count of a whole vector needs no mask."""
    return load_first(rows, row * rows.shape[1] + f, count, rows) - load(center, f)


@inlined
def _add_heights(
    sums: Any, rows: np.ndarray, four: Any, center: np.ndarray, normal: Any, f: int, count: int
) -> Any:
    w, x = _offset(rows, four[0], center, f, count), _offset(rows, four[1], center, f, count)
    a, b = (
        fma(w, w if normal is None else load(normal, f), sums[0]),
        fma(x, x if normal is None else load(normal, f), sums[1]),
    )
    y, z = _offset(rows, four[2], center, f, count), _offset(rows, four[3], center, f, count)
    return (
        a,
        b,
        fma(y, y if normal is None else load(normal, f), sums[2]),
        fma(z, z if normal is None else load(normal, f), sums[3]),
    )


@inlined
def _heights(rows: np.ndarray, four: Any, center: np.ndarray, normal: Any) -> Any:
    """Return the products of four rows' offsets from the centre with `normal` or, if None, themselves."""
    d, zeros = rows.shape[1], splat(rows, 0)
    sums, whole = (zeros, zeros, zeros, zeros), d - d % lanes(rows)
    for f in range(0, whole, lanes(rows)):
        sums = _add_heights(sums, rows, four, center, normal, f, lanes(rows))
    if whole < d:
        sums = _add_heights(sums, rows, four, center, normal, whole, d - whole)
    return total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@inlined
def _above(weights: Any, heights: Any, level: float) -> Any:
    """Return four weights, with 0 for the rows that are no higher than `level`."""
    (w, x, y, z), (a, b, c, e) = weights, heights
    return w * (a > level), x * (b > level), y * (c > level), z * (e > level)


@inlined
def _add_vector(
    rows: np.ndarray, four: Any, center: np.ndarray, weights: Any, sums: np.ndarray, f: int, count: int
) -> None:
    summed = load(sums, f)
    for j in range(4):
        summed = fma(_offset(rows, four[j], center, f, count), weights[j], summed)
    store(sums, f, summed)


@inlined
def _add_offsets(rows: np.ndarray, four: Any, center: np.ndarray, weights: Any, sums: np.ndarray) -> float:
    """Add four rows' weighted offsets to `sums`, and return their weight."""
    d, mass = rows.shape[1], (weights[0] + weights[1]) + (weights[2] + weights[3])
    whole = d - d % lanes(rows)
    if mass:
        for f in range(0, whole, lanes(rows)):
            _add_vector(rows, four, center, weights, sums, f, lanes(rows))
        if whole < d:
            _add_vector(rows, four, center, weights, sums, whole, d - whole)
    return mass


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
        for place in range(start, stop, 4):
            for ahead in range(place + 4, place + 8):
                _prefetch_row(rows, at, ahead)
            four, shares = _four_rows(at, weights, place, stop, per_unit)
            squares = _heights(rows, four, center, None)
            for j in range(4):
                if squares[j] > reach and shares[j] > 0:
                    farthest, reach = four[j], squares[j]
            mass += _add_offsets(rows, four, center, shares, whole)
        for turn in range(CUT_ROUNDS if farthest >= 0 else 0):
            ours, theirs = (1 / half_mass, 1 / (mass - half_mass)) if 0 < half_mass < mass else (0.0, 0.0)
            level = half_mass = 0.0
            for f in range(d):
                a, b = half[f] * ours, (whole[f] - half[f]) * theirs
                normal[f] = a - b if turn else rows[farthest, f] - center[f]
                level, half[f] = level + (a * a - b * b) / 2 if turn else 0.0, 0
            for place in range(start, stop, 4):
                four, shares = _four_rows(at, weights, place, stop, per_unit)
                heights = _heights(rows, four, center, normal)
                half_mass += _add_offsets(rows, four, center, _above(shares, heights, level), half)
                if turn == 0:
                    far_mass += _add_offsets(rows, four, center, _above(shares, heights, reach / 2), far)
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
        for place in range(bounds[cluster], stop, 6):
            a, b, c, e, g, h = consecutive(place, stop, 6)
            numbers = item(at, a), item(at, b), item(at, c), item(at, e), item(at, g), item(at, h)
            for first in range(0, count, width):
                for ahead in range(6 * first // count, 6 * (first + width) // count):
                    _prefetch_row(rows, at, place + 6 + ahead)
                six = distances_to(tiles, first * d, rows, numbers, False)
                for j in range(6):
                    store(spare, j * count + first, six[j])
            for j in range(min(6, stop - place)):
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


def over_clusters(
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
        spare = scratch(5 * (d + -d % lane_count(centers.dtype)), centers.dtype).reshape(5, -1)
        spare[:] = 0
        _cut(*rows, read_only(centers[clusters]), spare, out[clusters])

    over_clusters(data, *rows_by_label(labels, k), 64, work)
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
        spare = scratch(padded.shape[1] * d, dtype), scratch(6 * padded.shape[1], dtype)
        choices = padded[clusters], read_only(centers), per_mass[clusters]
        costs[clusters.start] = _move(*rows, *choices, *spare, moved[places], sums[clusters])

    over_clusters(data, order, bounds, width, move)
    if not np.array_equal(candidates[:, 0], np.arange(k)):  # the clusters have new numbers
        sums = one_hot(candidates[:, 0].copy(), np.ones(len(sums)), k) @ sums
    movers = np.flatnonzero(moved != np.repeat(candidates[:, 0], np.diff(bounds)))
    by_target, bounds = rows_by_label(moved[movers], k)
    over_clusters(
        data, order[movers[by_target]], bounds, 8, lambda clusters, _, *rows: _add_rows(*rows, sums[clusters])
    )
    labels = np.empty_like(labels)
    labels[order] = moved
    return labels, CenterSums.of(sums), float(costs.sum())
