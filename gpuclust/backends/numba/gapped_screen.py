"""Labels wide rows with missing cells by the 16-bit products of `integer_screen`.

About a middle, with 0 for a missing x, the squared distance over the observed cells is that of a complete row
less Σ v² over the missing cells. So each row keeps a list of those, and sums their lines of a table of v².
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.numba.gapped_tiles import observed_square
from gpuclust.backends.numba.integer_screen import (
    LENGTH,
    LESS_UNIT,
    MOST_FEATURES,
    WIDTH,
    round_centers,
    round_rows,
    score_gap,
    score_tile,
)
from gpuclust.backends.numba.jit import helper, kernel, scratch
from gpuclust.backends.numba.nearest import outspent, tie_errors
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lanes,
    load,
    load_first,
    lowest_bit,
    maximum,
    per_line,
    prefetch,
    splat,
    sqrt,
    store,
    store_first,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import fill_tile

_LEAST_FEATURES, _LEAST_CENTERS = 24, 12
"""With fewer, what a screen does for each score or row outweighs its products."""


@helper
def _fill_gaps(rows: np.ndarray, middle: np.ndarray, filled: np.ndarray, gaps: np.ndarray) -> int:
    """Write a tile's rows about the middle, and lists of their missing features. Return the lists' length.

    The lists are padded with d to one length, so that the loops over them end when expected.
    """
    d, most = rows.shape[1], 0
    for row in range(len(rows)):
        missing = splat(rows, 0)
        for f in range(0, d, lanes(rows)):
            x = load_first(rows, row * d + f, d - f, rows) - load_first(middle, f, d - f, rows)
            store_first(filled, row * d + f, where(abs(x) >= 0, x, 0), d - f)
            missing += where(abs(x) >= 0, 0, splat(rows, 1))
        most = max(most, int(total(missing)))
    for row in range(len(rows)):
        at = row * most
        for f in range(d):  # without a branch, which would be mispredicted
            gaps[np.uintp(at)] = f
            at += np.isnan(item(rows, row * d + f))
        for spare in range(at, (row + 1) * most):
            gaps[np.uintp(spare)] = d
    return most


@helper
def _sum_gaps(gaps: np.ndarray, count: int, most: int, table: np.ndarray, out: np.ndarray) -> None:
    """For each of `count` rows, sum the lines of `table` that it lists. A line is whole vectors."""
    pitch = table.shape[1]
    for first in range(0, pitch, WIDTH):
        for row in range(0, count, 2):
            a, b, other = splat(table, 0), splat(table, 0), min(row + 1, count - 1)
            for place in range(most):
                a += load(table, np.int64(item(gaps, row * most + place)) * pitch + first)
                b += load(table, np.int64(item(gaps, other * most + place)) * pitch + first)
            store(out, row * pitch + first, a)
            store(out, other * pitch + first, b)


@helper
def _settle(
    rows: np.ndarray,
    row: int,
    centers: np.ndarray,
    scores: np.ndarray,
    limit: float,
    errors: tuple[float, float],
) -> tuple[int, int]:
    """Measure the centres whose scores are within a limit. Return the nearest, or −1 for a near-tie.

    Also return the cost, in a tile's comparisons of one row and centre.
    """
    label, best, second, cost = -1, np.inf, np.inf, 0
    for center in range(len(centers)):
        if item(scores, center * WIDTH) <= limit:
            square, cost = observed_square(rows, row, centers, center)[0], cost + 2
            label = center if square < best else label
            best, second = min(square, best), min(second, max(square, best))
    return (label, cost) if second > best * (1 + errors[0]) + errors[1] else (-1, cost + len(centers))


@kernel
def _screen(
    rows: np.ndarray,
    drift: np.ndarray,
    labels: np.ndarray,
    margins: np.ndarray,
    kept: tuple[np.ndarray, ...],
    points: tuple[np.ndarray, ...],
    errors: tuple[float, float],
    spare: tuple[np.ndarray, ...],
) -> bool:
    """Do `margins.relabel` for the tiles that are mostly due. Return whether that cost too much.

    Every margin loses its `drift`. Rows that are left to the direct search end without any.
    """
    (middle, pairs, lengths, gaps, gap_counts), (centers, table, halves, words, offsets) = kept, points
    origin, filled, row_halves, row_words, by_row, less, scores, limits = spare
    d, depth, spent = rows.shape[1], words.shape[1], 0
    longest, wide = round_centers(centers, middle, halves, offsets), widen(splat(offsets, 0))
    for first in range(0, len(rows), WIDTH):
        count, due = min(WIDTH, len(rows) - first), 0
        for row in range(first, first + count):
            margin = item(margins, row) * (1 - errors[0]) - item(drift, item(labels, row))
            margins[np.uintp(row)], due = margin, due + (margin <= 0)
        if 2 * due < count:
            continue
        if item(lengths, first) == 0:
            gap_counts[first] = _fill_gaps(rows[first : first + count], middle, filled, gaps[first * d :])
            round_rows(filled[:count], 0, origin, errors[1], lengths[first:], row_halves)
            fill_tile(row_words, 0, pairs, first * depth)
        _sum_gaps(gaps[first * d :], count, gap_counts[first], table, by_row)
        for at in range(0, WIDTH * (gap_counts[first] + 4), per_line(gaps)):
            prefetch(gaps, (first + WIDTH) * d + at)
        fill_tile(by_row[:count], 0, less, 0)
        length = splat(offsets, load_first(lengths, first, count, wide) / longest)
        slope = length * (-1 / LENGTH**2)
        label, best, second = score_tile(pairs, first * depth, words, offsets, slope, scores, less)
        # The gap is twice the error of a score, so these bound the distances.
        own = length * length
        gap = score_gap(length, depth, errors[0]) + fma(own, 1e-6, 1.01 * LESS_UNIT * gap_counts[first])
        near, far = sqrt(maximum(own + 2 * best + gap, 0)), sqrt(maximum(own + 2 * second - gap, 0))
        renewed = far * (1 - errors[0]) - near * (1 + errors[0])
        store_first(margins, first, widen(where(renewed > 0, renewed, 0)) * longest, count)
        store_first(labels, first, label, count)
        store(limits, 0, best + gap)
        doubtful = ~bits(renewed > 0) & ((1 << count) - 1)
        while doubtful:
            lane, doubtful = lowest_bit(doubtful), doubtful & (doubtful - 1)
            nearest, cost = _settle(rows, first + lane, centers, scores[lane:], item(limits, lane), errors)
            if nearest >= 0:  # the margin is just enough to last this step
                labels[first + lane], margins[first + lane] = nearest, errors[1]
            spent += cost
    return outspent(spent, len(rows), len(centers))


def suits_screen(d: int, k: int) -> bool:
    """Return whether the screen beats a direct search of this shape."""
    return _LEAST_FEATURES <= d <= MOST_FEATURES and k >= _LEAST_CENTERS


class GappedScreen:
    """Kept for each source: its rows as tiles of 16-bit pairs and lists of gaps, made when first screened."""

    def __init__(self, data: DenseSource) -> None:
        self.n_rows, self.pays = data.n_rows, 4 * data.values.size <= data.spare_bytes
        self.kept = tuple[np.ndarray, ...]()

    def for_centers(self, centers: np.ndarray) -> Callable[..., None] | None:
        """Return a function of a range and the first four arguments of `_screen`, if a screen would pay."""
        (k, d), n, dtype = centers.shape, self.n_rows, centers.dtype
        if not (self.pays and suits_screen(d, k)):
            return None
        depth = (d + 1) // 2
        if not self.kept:
            middle, pairs = (
                centers.mean(axis=0, dtype=np.float64),
                scratch((n + -n % WIDTH) * depth, np.dtype(np.int32)),
            )
            self.kept = (
                middle.astype(dtype),
                pairs,
                np.zeros(n, dtype),
                np.empty(n * d, np.uint16),
                np.empty(n, np.uint16),
            )
        squares = np.square(np.subtract(centers, self.kept[0], dtype=np.float64))
        if (longest := squares.sum(axis=1).max()) < 1e-290:
            return None
        table = scratch((d + 1) * (k + -k % (2 * WIDTH)), np.dtype(np.uint16)).reshape(d + 1, -1)
        table[:] = 0
        table[:d, :k] = np.rint(squares.T * (1 / (2 * LESS_UNIT) / longest))
        return partial(self._run, centers, table.view(np.int32))

    def _run(self, centers: np.ndarray, table: np.ndarray, span: slice, *arguments: Any) -> None:
        (k, d), dtype, (middle, pairs, lengths, gaps, gap_counts) = centers.shape, centers.dtype, self.kept
        depth, pitch = (d + 1) // 2, table.shape[1]
        kept = middle, pairs[span.start * depth :], lengths[span], gaps[span.start * d :], gap_counts[span]
        halves, room = np.zeros((k, 2 * depth), np.int16), scratch(WIDTH * (depth + 1), pairs.dtype)
        points = centers, table, halves, halves.view(np.int32), np.full(k + 3, np.inf, np.float32)
        rounding = np.zeros(d, dtype), np.empty((WIDTH, d), dtype), room.view(np.int16)
        by_row, less = scratch(2 * WIDTH * (pitch + 2), table.dtype).reshape(2, -1)
        scores, limits = (scratch(WIDTH * size, np.dtype(np.float32)) for size in (k + 3, 1))
        words, by_row = (
            room[: WIDTH * depth].reshape(WIDTH, depth),
            by_row[: WIDTH * pitch].reshape(WIDTH, pitch),
        )
        if _screen(
            *arguments, kept, points, tie_errors(d, dtype), (*rounding, words, by_row, less, scores, limits)
        ):
            self.pays = False
