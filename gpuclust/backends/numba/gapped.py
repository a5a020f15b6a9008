"""Compiled passes over rows with missing cells."""

from collections.abc import Callable
from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends import gapped
from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.index_records import rows_by_label
from gpuclust.backends.numba.centers import center_ranges, row_work
from gpuclust.backends.numba.gapped_lloyd import GappedStart, GappedTeamRun
from gpuclust.backends.numba.gapped_screen import suits_screen
from gpuclust.backends.numba.gapped_tiles import (
    blank_sums,
    mask_tile,
    move_rows,
    observed_square,
    to_four,
    unpadded,
)
from gpuclust.backends.numba.jit import called, kernel, scratch
from gpuclust.backends.numba.power import power
from gpuclust.backends.numba.regrouping import over_clusters
from gpuclust.backends.numba.simd import (
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    splat,
    store,
    store_first,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.team_run import STEP_WORK, suits_team
from gpuclust.backends.numba.tiles import fill_tile
from gpuclust.backends.records import GappedSums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.regrouping import inverse_masses
from gpuclust.backends.steps.runs import Run, Stopping
from gpuclust.host.threads import fold, for_each

_NONE, _NO_LABELS = read_only(np.empty(0)), read_only(np.empty(0, np.int32))


@kernel
def _measure(
    rows: np.ndarray,
    negated: np.ndarray,
    tile: np.ndarray,
    masks: np.ndarray,
    weights: np.ndarray,
    before: np.ndarray,
    per_mass: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write flat (k, n) squared distances to `out` or, given room for `labels`, only those to the chosen.

    With labels from `before`, Hartigan's rule chooses.
    """
    (n, d), k = rows.shape, len(negated)
    for first in range(0, n, lanes(rows)):
        fill_tile(rows, first, tile, 0)
        factor, count = mask_tile(tile, masks, 0, d), n - first
        best, label, chosen = splat(tile, np.inf), splat(tile, 0), splat(tile, 0)
        weight = load_first(weights, first, count, tile) if len(weights) else splat(tile, 1)
        own = load_first(before, first, count, tile) if len(before) else label
        for group in range(0, k, 4):
            four = to_four(tile, masks, 0, negated, group)
            for j in range(4):
                point, score = min(group + j, k - 1), four[j]
                if not len(labels):
                    store_first(out, point * n + first, score * factor, count)
                if len(before):
                    share = weight * item(per_mass, point)
                    score = score / where(own == point, maximum(1 - share, 0.5), 1 + share)
                    score = where((own == point) & (share > 0.5), -1, score)
                label, chosen = where(score < best, point, label), where(score < best, four[j], chosen)
                best = minimum(score, best)
        if len(labels):
            store_first(labels, first, label, count)
            store_first(out, first, chosen * factor, count)


_called_measure = called(_measure)


@kernel
def _move_locally(
    rows: np.ndarray,
    at: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    candidates: np.ndarray,
    centers: np.ndarray,
    per_mass: np.ndarray,
    spare: Any,
    moved: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Do `_measure` for each cluster's rows, which are copied a few at a time, against its candidates."""
    gathered, negated, their_per_mass, own, tile, masks = spare
    for cluster in range(len(bounds) - 1):
        choices = candidates[cluster]
        for rank in range(len(choices) if bounds[cluster] < bounds[cluster + 1] else 0):
            their_per_mass[rank], center, point = (
                per_mass[choices[rank]],
                centers[choices[rank]],
                negated[rank],
            )
            for f in range(len(point)):
                point[f] = -center[f]
        for start in range(bounds[cluster], bounds[cluster + 1], len(gathered)):
            stop = min(start + len(gathered), bounds[cluster + 1])
            for place in range(start, stop):
                row, copy = rows[at[place]], gathered[place - start]
                for f in range(len(row)):
                    copy[f] = row[f]
            _called_measure(
                gathered[: stop - start],
                negated,
                tile,
                masks,
                weights[start:stop],
                own,
                their_per_mass,
                moved[start:stop],
                squares[start:stop],
            )
            for place in range(start, stop):
                moved[place] = choices[moved[place]]


@kernel
def _own_squares(rows: np.ndarray, labels: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(rows)):
        square, observed = observed_square(rows, row, points, item(labels, row))
        out[row] = square * rows.shape[1] / observed


@kernel
def _add_pulls(
    rows: np.ndarray,
    weights: np.ndarray,
    negated: np.ndarray,
    m: float,
    sums: np.ndarray,
    tiles: np.ndarray,
    masks: np.ndarray,
    pulls: np.ndarray,
) -> float:
    """Add the pulled offsets from the centres, the pull on each feature, and Σ w u^m to `sums`. Return J."""
    (n, d), k, width, pitch = rows.shape, len(negated), lanes(rows), rows.shape[1] | 1
    chunk, objective = len(tiles) // pitch, widen(splat(rows, 0))
    stride, masses = chunk + width, (k + 3) * (chunk + width)
    for start in range(0, n, chunk):
        count = min(chunk, n - start)
        for center in range(k):
            store(pulls, masses + center * width, splat(rows, 0))
        for first in range(0, count, width):
            fill_tile(rows, start + first, tiles, first * pitch)
            factor, nearest, summed = (
                mask_tile(tiles, masks, first * pitch, d),
                splat(rows, np.inf),
                splat(rows, 0),
            )
            for group in range(0, k, 4):
                four = to_four(tiles, masks, first * pitch, negated, group)
                for j in range(4):
                    store(pulls, (group + j) * stride + first, four[j])
                    nearest = minimum(four[j], nearest)
            for at in range(first, k * stride, stride):
                ratio = where(load(pulls, at) > nearest, nearest / load(pulls, at), 1)
                share = ratio if m == 2 else power(ratio, 1 / (m - 1))
                summed += share
                store(pulls, at, share * ratio)
            weight = 1 / (summed * summed) if m == 2 else power(summed, -m)
            if len(weights):
                weight *= load_first(weights, start + first, count - first, rows)
            weight, factor = where(lane_numbers(rows) < count - first, weight, 0), minimum(factor, d)
            objective = fma(widen(nearest * factor), widen(summed * weight), objective)
            for center in range(k):
                pull, at = load(pulls, center * stride + first) * weight, masses + center * width
                store(pulls, center * stride + first, pull * factor)
                store(pulls, at, load(pulls, at) + pull)
        for f in range(0, d, 2):
            g = min(f + 1, d - 1)
            for center in range(k):
                a = b = seen_a = seen_b = splat(rows, 0)
                for first in range(0, count, width):
                    pull, at = load(pulls, center * stride + first), first * pitch
                    mask = load(masks, at + f * width)
                    a = fma(pull, fma(mask, item(negated, center * d + f), load(tiles, at + f * width)), a)
                    seen_a, mask = fma(pull, mask, seen_a), load(masks, at + g * width)
                    b = fma(pull, fma(mask, item(negated, center * d + g), load(tiles, at + g * width)), b)
                    seen_b = fma(pull, mask, seen_b)
                sums[center, f] += total(a)
                sums[center, d + f] += total(seen_a)
                if g > f:
                    sums[center, g] += total(b)
                    sums[center, d + g] += total(seen_b)
        for center in range(k):
            sums[center, 2 * d] += total(load(pulls, masses + center * width))
    return total(objective)


@gapped.GappedPasses.on("numba")
class GappedPasses(gapped.NumpyPasses):
    def __init__(self, data: DenseSource) -> None:
        super().__init__(data)
        self.weights = _NONE if data.weights is None else read_only(data.weights)
        self.d, self.dtype, self.width = data.n_features, data.space.dtype, lane_count(data.space.dtype)

    def ranges(self, k: int) -> list[slice]:
        return center_ranges(self.data, k)

    def _tiles(self, values: int) -> tuple[np.ndarray, np.ndarray]:
        return scratch(values, self.dtype), scratch(values, self.dtype)

    def _measure(self, span: slice, negated: np.ndarray, *choice: np.ndarray) -> None:
        _measure(
            self.data.rows(span), negated, *self._tiles(self.d * self.width), self.weights[span], *choice
        )

    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        negated = np.negative(points, order="C")

        def squares_of(span: slice) -> np.ndarray:
            out = np.empty((len(points), span.stop - span.start))
            self._measure(span, negated, _NO_LABELS, _NONE, np.empty(0, np.int32), out.reshape(-1))
            return out.T

        return squares_of

    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        labels, squares = np.empty(self.data.n_rows, np.int32), np.empty(self.data.n_rows)
        before, negated = _NO_LABELS if masses is None else read_only(before), np.negative(centers, order="C")
        per_mass = _NONE if masses is None else read_only(np.minimum(1 / masses, np.finfo(self.dtype).max))
        for_each(
            lambda span: self._measure(span, negated, before[span], per_mass, labels[span], squares[span]),
            self.ranges(len(centers)),
        )
        return labels, squares

    def move_locally(
        self, labels: np.ndarray, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        # Rows with nothing to compare have no label yet, and no weight.
        (order, bounds), count = rows_by_label(np.maximum(labels, 0), len(candidates)), candidates.shape[1]
        moved, squares = np.empty(len(order), np.int32), np.empty(len(order))
        points = read_only(centers), inverse_masses(masses, self.dtype)

        def move(clusters: slice, places: slice, *rows: np.ndarray) -> None:
            copies = np.empty((4 * self.width, self.d), self.dtype), np.empty((count, self.d), self.dtype)
            own = np.empty(count, self.dtype), np.zeros(4 * self.width, np.int32)
            spare = *copies, *own, *self._tiles(self.d * self.width)
            _move_locally(*rows, candidates[clusters], *points, spare, moved[places], squares[places])

        self.data.cache_working_copy()
        over_clusters(self.data, order, bounds, count, move)
        moved[order], squares[order] = moved.copy(), squares.copy()
        return moved, squares

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        out = np.empty(len(labels))
        for_each(
            lambda span: _own_squares(self.data.rows(span), labels[span], points, out[span]), self.ranges(8)
        )
        return out

    def label_sums(self, labels: np.ndarray, k: int) -> GappedSums:
        labels = labels.astype(np.int32, copy=False)

        def of_range(span: slice) -> np.ndarray:
            sums, before = blank_sums(k, self.d), np.full(span.stop - span.start, -1, np.int32)
            move_rows(self.data.rows(span), self.weights[span], before, labels[span], sums)
            return sums

        return unpadded(fold(of_range, self.ranges(k), iadd), self.d)

    def lloyd_sums(self) -> Callable[[np.ndarray], GappedSums]:
        return GappedStart(self.data).step

    def start_lloyd(self, data: Source, batch: np.ndarray, stopping: Stopping) -> Run:
        k, work = batch.shape[1], row_work(self.data, batch.shape[1])
        if suits_team(data, k, work) and not (suits_screen(self.d, k) and data.n_rows * work > STEP_WORK):
            return GappedTeamRun(data, self.data, batch, stopping)
        return super().start_lloyd(data, batch, stopping)

    def fuzzy_sums(self, centers: np.ndarray, m: float) -> GappedSums:
        (k, d), negated = centers.shape, np.negative(centers, order="C")
        chunk = 2 * self.width * min(16, max(1, 2048 // (k + 2 * d)))
        self.data.cache_working_copy()

        def of_range(span: slice) -> GappedSums:
            sums, pulls = np.zeros((k, 2 * d + 1)), scratch((k + 3) * (chunk + 2 * self.width), self.dtype)
            rows, tiles = self.data.rows(span), self._tiles(chunk * (d | 1))
            objective = _add_pulls(rows, self.weights[span], negated, float(m), sums, *tiles, pulls)
            sums[:, :d] += sums[:, d:-1] * centers
            return GappedSums.of_table(sums, objective)

        return fold(of_range, self.ranges(4 * k))
