"""Screens centres with 16-bit integer products, which x86 runs at two to four times the rate of floats.

Rows and centres are taken about a common middle and rounded to integer vectors of length at most `LENGTH`,
so that no product overflows. The centres whose scores are nearer to a row's best than all the rounding could
explain are then measured directly, so the labels are those of a full search.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba import simd, vectors
from gpuclust.backends.numba.jit import CPU_FEATURES, helper, inlined, kernel, scratch
from gpuclust.backends.numba.nearest import keep_two, nearest_listed, outspent, tie_errors
from gpuclust.backends.numba.simd import (
    bits,
    consecutive,
    fma,
    item,
    lanes,
    load,
    load_first,
    lowest_bit,
    prefetch,
    splat,
    store,
    store_first,
    total,
    widen,
)
from gpuclust.backends.numba.tiles import fill_tile, read_ahead

WIDTH = simd.lane_count(np.dtype(np.int32))
MOST_FEATURES = 4096 if "+avx2" in CPU_FEATURES else 0
"""With more, rounding leaves too many close calls. Other processors gain nothing from integers."""
LENGTH = 32000.0
LESS_UNIT = 0.5 / 63_000
"""No offset exceeds a half. The rest of the 16 bits is room for the rounding of `MOST_FEATURES` terms."""
_WIDE_NAMES = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}


def by_register(builder: Any, name: str, size: int, left: Any, right: Any) -> Any:
    """Emit a multiply-add, by its AVX2 name, of the `size`-bit pairs in two vectors of int32."""
    wide = "+avx512bw" in CPU_FEATURES
    step, name = (16, f"x86.avx512.{_WIDE_NAMES[name]}.512") if wide else (8, f"x86.avx2.{name}")
    factors, sums = (ir.VectorType(ir.IntType(bits), 32 * step // bits) for bits in (size, 2 * size))
    parts = []
    for at in range(0, WIDTH, step):
        registers = (vectors.shuffle(builder, side, side, range(at, at + step)) for side in (left, right))
        parts.append(vectors.call(builder, name, sums, *(builder.bitcast(it, factors) for it in registers)))
    return vectors.join(builder, parts, 1)[0]


@intrinsic
def _add_products(typing: Any, sums: Any, pairs: Any, pair: Any) -> Any:
    """Return `sums` plus each lane's dot product with `pair`. An int32 holds a pair of int16."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        other = vectors.repeat(builder, values[2], WIDTH)
        return builder.add(values[0], by_register(builder, "pmadd.wd", 16, values[1], other))

    return sums(sums, pairs, types.int32), generate


@helper
def round_rows(
    rows: np.ndarray, first: int, middle: np.ndarray, lost: float, lengths: np.ndarray, halves: np.ndarray
) -> None:
    """Write the lengths of `WIDTH` rows from `first` on, and their rounded features, padded to pairs."""
    d, width = rows.shape[1], lanes(rows)
    whole = d - d % width
    last_middle = load_first(middle, whole, d - whole, rows)
    for row in range(first, min(first + WIDTH, len(rows))):
        last = load_first(rows, row * d + whole, d - whole, rows) - last_middle
        squares = last * last
        read_ahead(rows, row * d + whole)
        for f in range(0, whole, width):
            read_ahead(rows, row * d + f)
            x = load(rows, row * d + f) - load(middle, f)
            squares = fma(x, x, squares)
        lengths[row] = np.sqrt(total(squares) + lost)  # by underflow, at most
    for row in range(first, min(first + WIDTH, len(rows))):
        factor, at = splat(rows, LENGTH / item(lengths, row)), (row - first) * (d + d % 2)
        for f in range(0, whole, width):
            store(halves, at + f, simd.rounded((load(rows, row * d + f) - load(middle, f)) * factor))
        last = load_first(rows, row * d + whole, d - whole, rows) - last_middle
        store(halves, at + whole, simd.rounded(last * factor))


@helper
def round_centers(centers: np.ndarray, middle: np.ndarray, rounded: np.ndarray, offsets: np.ndarray) -> float:
    """Write int16 centres, and half their squared lengths in units of the longest. Return that length."""
    d, longest = centers.shape[1], 0.0
    wide = widen(splat(centers, 0))
    for last_pass in range(2):
        for j in range(len(centers)):
            squares = wide
            for f in range(0, d, lanes(wide)):
                x = load_first(centers, j * d + f, d - f, wide) - load_first(middle, f, d - f, wide)
                squares = fma(x, x, squares)
                if last_pass:
                    store_first(
                        rounded, j * rounded.shape[1] + f, simd.rounded(x * (LENGTH / longest)), d - f
                    )
            if last_pass:
                offsets[j] = total(squares) / longest / longest / 2
            else:
                longest = max(longest, np.sqrt(total(squares)))
    return longest


@helper
def score_tile(
    pairs: np.ndarray,
    at: int,
    centers: np.ndarray,
    offsets: np.ndarray,
    slope: Any,
    scores: np.ndarray,
    less: Any,
) -> Any:
    """Write a vector of `scores` for each centre. Return the best centres, and the two best scores.

    `less` is None, or has 16-bit multiples of `LESS_UNIT` to take off the scores: a vector for two centres.
    """
    depth = centers.shape[1]
    best = second = splat(offsets, np.inf)
    label = splat(offsets, 0)
    for first in range(0, len(centers), 4):
        i, j, g, h = consecutive(first, len(centers), 4)
        a = b = c = e = splat(pairs, 0)
        for p in range(depth):
            if first < 8:
                prefetch(pairs, at + WIDTH * depth + (2 * p + first // 4) * (WIDTH // 2))
            x = load(pairs, at + p * WIDTH)
            a = _add_products(a, x, item(centers, i * depth + p))
            b = _add_products(b, x, item(centers, j * depth + p))
            c = _add_products(c, x, item(centers, g * depth + p))
            e = _add_products(e, x, item(centers, h * depth + p))
        four = a, b, c, e
        for step in range(4):
            score = fma(splat(offsets, four[step]), slope, item(offsets, first + step))
            if less is not None:
                both = load(less, (first + step) // 2 * WIDTH)
                score = fma(splat(offsets, both >> 16 if step % 2 else both & 0xFFFF), -LESS_UNIT, score)
            store(scores, (first + step) * WIDTH, score)
            best, second, label = keep_two((best, second, label), score, first + step)
    return label, best, second


@inlined
def score_gap(length: Any, depth: int, tile_rounding: float) -> Any:
    """Return how far apart two scores of a row of this `length` can be, if a tile orders them otherwise."""
    # Each rounded vector is off by at most half a unit a feature. The rest covers float32 arithmetic.
    rounding = 2.02 * np.sqrt(2 * depth) / LENGTH + 4e-6
    # A score is half a squared distance, which a tile would round too.
    return fma(length, rounding, (length + 1) * (length + 1) * (tile_rounding / 2) + 2e-6)


@helper
def settle_lanes(
    rows: np.ndarray,
    first: int,
    centers: np.ndarray,
    scores: np.ndarray,
    limit: Any,
    open_lanes: int,
    errors: tuple[float, float],
    lists: np.ndarray,
    labels: np.ndarray,
) -> int:
    """Relabel some of a tile by measuring the centres whose scores are within `limit`. Return the cost."""
    contenders, their_lanes, listed, found, spent = lists[0], lists[1], lists[2], 0, 0
    for center in range(len(centers)):
        near = ~bits(load(scores, center * WIDTH) > limit) & open_lanes
        contenders[found], their_lanes[found] = center, near
        found += near != 0
    while open_lanes:
        lane, size = lowest_bit(open_lanes), np.intp(0)  # a literal would compile the callee twice
        open_lanes &= open_lanes - 1
        for place in range(found):
            listed[size] = item(contenders, place)
            size += item(their_lanes, place) >> lane & 1
        if size != 1:  # a lone contender has the best score, and so is the label already
            labels[first + lane], _, cost = nearest_listed(rows, first + lane, centers, listed, size, errors)
            spent += cost + 2 * size
    return spent


@kernel
def _screen(
    rows: np.ndarray,
    middle: np.ndarray,
    pairs: np.ndarray,
    lengths: np.ndarray,
    centers: np.ndarray,
    errors: tuple[float, float],
    point_halves: np.ndarray,
    points: np.ndarray,
    offsets: np.ndarray,
    halves: np.ndarray,
    words: np.ndarray,
    scores: np.ndarray,
    lists: np.ndarray,
    labels: np.ndarray,
) -> int:
    """Write labels until close calls cost too much, and return the rows done.

    `words` is room for `WIDTH` rows of pairs, and `halves` the same memory as int16, and a vector more.
    Likewise `points` for the centres, and `point_halves`.
    """
    (k, depth), spent = points.shape, 0
    offsets[k] = offsets[k + 1] = offsets[k + 2] = np.inf
    longest = round_centers(centers, middle, point_halves, offsets)
    for first in range(0, len(rows), WIDTH):
        count, at = len(rows) - first, first * depth if len(pairs) > WIDTH * depth else 0
        if item(lengths, first) == 0:
            round_rows(rows, first, middle, errors[1], lengths, halves)
            fill_tile(words, 0, pairs, at)
        length = splat(offsets, load_first(lengths, first, count, widen(splat(offsets, 0))) / longest)
        label, best, second = score_tile(pairs, at, points, offsets, length * (-1 / LENGTH**2), scores, None)
        store_first(labels, first, label, count)
        limit = best + score_gap(length, depth, errors[0])
        open_lanes = ~bits(second > limit) & ((1 << min(count, WIDTH)) - 1)
        if open_lanes:
            spent += settle_lanes(rows, first, centers, scores, limit, open_lanes, errors, lists, labels)
        if outspent(spent, first, k):
            return min(first + WIDTH, len(rows))
    return len(rows)


@kernel
def _write_middle(rows: np.ndarray, middle: np.ndarray) -> None:
    some = range(0, len(rows), 1 + len(rows) // 64)
    for row in some:
        for f in range(len(middle)):
            middle[f] += rows[row, f] / len(some)


def middle_of(rows: np.ndarray) -> np.ndarray:
    """Return a point amid some read-only rows, without reading them all."""
    _write_middle(rows, middle := np.zeros(rows.shape[1], rows.dtype))
    return middle


@dataclass
class RoundedRows:
    """Rows about `middle`, as tiles of 16-bit pairs. A tile is rounded when it is first screened."""

    middle: np.ndarray
    pairs: np.ndarray
    lengths: np.ndarray
    """0 for rows that are not rounded yet."""

    @classmethod
    def blank(cls, n_rows: int, sample: np.ndarray, kept: bool) -> "RoundedRows":
        """Return room for rows like `sample`. Unless `kept`, all tiles share a place for one pass."""
        middle = middle_of(sample)
        room = n_rows + -n_rows % WIDTH if kept else WIDTH
        pairs = scratch(room * ((len(middle) + 1) // 2), np.dtype(np.int32))
        return cls(middle, pairs, np.zeros(n_rows, middle.dtype))

    def part(self, rows: slice) -> "RoundedRows":
        """Return a view of a range of kept rows that starts at a multiple of `WIDTH`."""
        start = rows.start * ((len(self.middle) + 1) // 2)
        return RoundedRows(self.middle, self.pairs[start:], self.lengths[rows])

    def screen(self, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> int:
        """Write the labels of the first rows, and return how many. It is all, unless most calls are close."""
        k, depth = len(centers), (centers.shape[1] + 1) // 2
        halves, offsets = np.zeros((k, 2 * depth), np.int16), np.empty(k + 3, np.float32)
        room = scratch(WIDTH * (depth + k + 4), self.pairs.dtype)
        words, scores = (
            room[: WIDTH * depth].reshape(WIDTH, depth),
            room[WIDTH * (depth + 1) :].view(np.float32),
        )
        ours, theirs = (self.middle, self.pairs, self.lengths), (halves, halves.view(np.int32), offsets)
        spare, errors = (
            (room.view(np.int16), words, scores, np.empty((3, k), np.int64)),
            tie_errors(rows.shape[1], rows.dtype),
        )
        return _screen(rows, *ours, read_only(centers), errors, *theirs, *spare, labels)
