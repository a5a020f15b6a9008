"""Compiled passes over rows with missing cells.

A tile comes with masks: 1 for an observed cell, and 0 for a missing one, whose value is made 0.
A difference is then one multiply-add with the negated point, so it costs what it does in complete rows.
"""

from collections.abc import Callable
from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends import gapped
from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.numba.centers import center_ranges
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.power import power
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    store_first,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import fill_tile, gather_tile
from gpuclust.backends.records import GappedSums
from gpuclust.host.screen import distance_rounding, paired_squares
from gpuclust.host.threads import fold, for_each

_NONE, _NO_LABELS = read_only(np.empty(0)), read_only(np.empty(0, np.int32))
_CHUNK = 512
"""Rows whose bounds are tested before any is searched."""


@inlined
def _mask(tile: np.ndarray, masks: np.ndarray, at: int, d: int) -> Any:
    """Split the tile at an offset into values and masks. Return d / o, which is infinite for an empty row."""
    observed = splat(tile, 0)
    for f in range(at, at + d * lanes(tile), lanes(tile)):
        x = load(tile, f)
        mask = where(abs(x) >= 0, splat(tile, 1), 0)
        store(tile, f, where(mask > 0, x, 0))
        store(masks, f, mask)
        observed += mask
    return d / observed


@inlined
def _to_four(tile: np.ndarray, masks: np.ndarray, at: int, negated: np.ndarray, first: int) -> Any:
    """Return Σ (x − v)² over the observed cells, for four points. Past the end, the last is repeated."""
    d, last = negated.shape[1], len(negated) - 1
    a, b, c, e = first * d, min(first + 1, last) * d, min(first + 2, last) * d, min(first + 3, last) * d
    to_a = to_b = to_c = to_e = splat(tile, 0)
    for f in range(d):
        x, mask = load(tile, at + f * lanes(tile)), load(masks, at + f * lanes(tile))
        gap = fma(mask, item(negated, a + f), x)
        to_a = fma(gap, gap, to_a)
        gap = fma(mask, item(negated, b + f), x)
        to_b = fma(gap, gap, to_b)
        gap = fma(mask, item(negated, c + f), x)
        to_c = fma(gap, gap, to_c)
        gap = fma(mask, item(negated, e + f), x)
        to_e = fma(gap, gap, to_e)
    return to_a, to_b, to_c, to_e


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
        factor, count = _mask(tile, masks, 0, d), n - first
        best, label, chosen = splat(tile, np.inf), splat(tile, 0), splat(tile, 0)
        weight = load_first(weights, first, count, tile) if len(weights) else splat(tile, 1)
        own = load_first(before, first, count, tile) if len(before) else label
        for group in range(0, k, 4):
            four = _to_four(tile, masks, 0, negated, group)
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


@kernel
def _own_squares(rows: np.ndarray, labels: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    d = rows.shape[1]
    for row in range(len(rows)):
        sums = observed = splat(points, 0)
        for f in range(0, d, lanes(points)):
            gap = load_first(rows, row * d + f, d - f, points)
            gap -= load_first(points, item(labels, row) * d + f, d - f, points)
            seen = (abs(gap) >= 0) & (lane_numbers(points) < d - f)
            sums, observed = sums + where(seen, gap * gap, 0), observed + where(seen, splat(points, 1), 0)
        out[row] = total(sums) * d / total(observed)


@helper
def _move_row(rows: np.ndarray, row: int, weight: float, source: int, target: int, sums: np.ndarray) -> None:
    """Move a row between the sums of `_blank_sums`. The label −1 is no cluster."""
    d, pitch, observed = rows.shape[1], sums.shape[1], splat(sums, 0)
    for f in range(0, d, lanes(sums)):
        seen = (abs(load_first(rows, row * d + f, d - f, sums)) >= 0) & (lane_numbers(sums) < d - f)
        observed += where(seen, splat(sums, 1), 0)
    pull = weight * d / max(total(observed), 1.0)
    for label, sign in ((source, -1.0), (target, 1.0)):
        if label >= 0:
            for f in range(0, d, lanes(sums)):
                x, at = load_first(rows, row * d + f, d - f, sums), label * pitch + f
                counted = where(abs(x) >= 0, splat(sums, sign * pull), 0)
                store(sums, at, fma(where(abs(x) >= 0, x, 0), counted, load(sums, at)))
                store(sums, at + pitch // 2, load(sums, at + pitch // 2) + counted)
            sums[label, pitch - 1] += sign * weight


@kernel
def _add_rows(rows: np.ndarray, weights: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(rows)):
        _move_row(rows, row, item(weights, row) if len(weights) else 1.0, -1, np.int64(labels[row]), sums)


@kernel
def _relabel(
    rows: np.ndarray,
    weights: np.ndarray,
    negated: np.ndarray,
    drift: np.ndarray,
    slack: float,
    labels: np.ndarray,
    margins: np.ndarray,
    sums: np.ndarray,
    tile: np.ndarray,
    masks: np.ndarray,
    queue: np.ndarray,
    work: np.ndarray,
) -> None:
    """Search the rows whose label may have changed, and move those whose label did between the `sums`.

    A margin is a lower bound on how much farther the second centre is than the first, over the observed cells
    (Hamerly's two bounds as one). `drift` is how much of it a step may have used up, by label; −1 comes last.
    """
    (n, d), k, width = rows.shape, len(negated), lanes(rows)
    for start in range(0, n, _CHUNK):
        queued = 0
        for row in range(start, min(start + _CHUNK, n)):
            label = item(labels, row)
            margin = item(margins, row) * (1 - slack) - item(drift, label if label >= 0 else k)
            margins[np.uintp(row)], queue[np.uintp(queued)] = margin, row
            queued += margin <= 0
        for spare in range(width):
            queue[queued + spare] = start
        for first in range(0, queued, width):
            if first + width <= queued and queue[first + width - 1] - queue[first] == width - 1:
                fill_tile(rows, queue[first], tile, 0)
            else:
                gather_tile(rows, queue, first, tile, 0)
            _mask(tile, masks, 0, d)
            best, second, label_now = splat(tile, np.inf), splat(tile, np.inf), splat(tile, 0)
            for group in range(0, k, 4):
                four = _to_four(tile, masks, 0, negated, group)
                for j in range(4):
                    if group + j < k:
                        label_now = where(four[j] < best, group + j, label_now)
                        best, second = minimum(four[j], best), minimum(second, maximum(four[j], best))
            store(work, 0, sqrt(second) * (1 - slack) - sqrt(best) * (1 + slack))
            for lane in range(width):
                at = np.uintp(item(queue, min(first + lane, queued - 1)))
                margins[at], work[width + lane] = item(work, min(lane, queued - 1 - first)), labels[at]
            moved = bits(load(work, width) != label_now) & ((1 << min(width, queued - first)) - 1)
            store(work, width, label_now)
            while moved:
                row, new = (
                    item(queue, first + lowest_bit(moved)),
                    np.int64(item(work, width + lowest_bit(moved))),
                )
                _move_row(
                    rows, row, item(weights, row) if len(weights) else 1.0, np.int64(labels[row]), new, sums
                )
                labels[row], moved = new, moved & (moved - 1)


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
                _mask(tiles, masks, first * pitch, d),
                splat(rows, np.inf),
                splat(rows, 0),
            )
            for group in range(0, k, 4):
                four = _to_four(tiles, masks, first * pitch, negated, group)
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

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        out = np.empty(len(labels))
        for_each(
            lambda span: _own_squares(self.data.rows(span), labels[span], points, out[span]), self.ranges(8)
        )
        return out

    def _blank_sums(self, k: int) -> np.ndarray:
        """Return (k, 2 p + 1) zeros for `GappedSums.of_table`, with d padded to whole vectors."""
        return np.zeros((k, 2 * (self.d + -self.d % lane_count(np.dtype(float))) + 1))

    def _unpadded(self, table: np.ndarray) -> GappedSums:
        sums = GappedSums.of_table(table)
        return GappedSums(
            sums.weight, sums.total[..., : self.d], sums.objective, sums.observed[..., : self.d]
        )

    def _table(self, labels: np.ndarray, k: int) -> np.ndarray:
        def of_range(span: slice) -> np.ndarray:
            _add_rows(self.data.rows(span), self.weights[span], labels[span], sums := self._blank_sums(k))
            return sums

        return fold(of_range, self.ranges(k), iadd)

    def label_sums(self, labels: np.ndarray, k: int) -> GappedSums:
        return self._unpadded(self._table(labels.astype(np.int32, copy=False), k))

    def lloyd_sums(self) -> Callable[[np.ndarray], GappedSums]:
        return _Start(self).step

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


class _Start:
    """One start's labels, margins and sums, so that a step handles only the rows that may move."""

    def __init__(self, passes: GappedPasses) -> None:
        self.passes, self.centers, n = passes, None, passes.data.n_rows
        self.labels, self.margins = np.full(n, -1, np.int32), np.zeros(n, passes.dtype)
        passes.data.cache_working_copy()

    def step(self, centers: np.ndarray) -> GappedSums:
        passes, k, negated = self.passes, len(centers), np.negative(centers, order="C")
        slack, drift = distance_rounding(passes.d, passes.dtype), np.zeros(k + 1, passes.dtype)
        if self.centers is None:
            self.sums, self.peaks = passes._blank_sums(k), passes._blank_sums(k)
        else:  # no part of a move is longer than the whole
            moves = np.sqrt(paired_squares(centers, self.centers)) * (1 + slack)
            others = np.full(k, moves.max())
            others[moves.argmax()] = np.delete(moves, moves.argmax()).max(initial=0)
            drift[:k] = moves + others
        self.centers = centers  # type: ignore[assignment]

        def relabel(span: slice) -> np.ndarray:
            moved, tiles = passes._blank_sums(k), passes._tiles(passes.d * passes.width)
            work = np.empty(_CHUNK + passes.width, np.int64), scratch(2 * passes.width, passes.dtype)
            rows, state = passes.data.rows(span), (self.labels[span], self.margins[span])
            _relabel(rows, passes.weights[span], negated, drift, slack, *state, moved, *tiles, *work)
            return moved

        self.sums += fold(relabel, passes.ranges(k), iadd)
        # What rows leave behind is rounding error, which matters once most of a weight or a total has gone.
        sizes, half = np.abs(self.sums), self.sums.shape[1] // 2
        sizes[:, :half] = sizes[:, :half].sum(axis=1, keepdims=True)
        if (np.maximum(self.peaks, sizes, out=self.peaks) > 4096 * sizes).any():
            self.sums, self.peaks = passes._table(self.labels, k), passes._blank_sums(k)
        return passes._unpadded(self.sums.copy())
