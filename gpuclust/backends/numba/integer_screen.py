"""Screens centres with 16-bit integer products, which x86 runs at two to four times the rate of floats.

Rows and centres are taken about a common middle and rounded to integer vectors of length at most `_LENGTH`,
so that no product overflows. A row's label stands only if its two best scores differ by more than all the
rounding could explain. The other rows are searched exactly, so the labels are those of a full search.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba import simd, vectors
from gpuclust.backends.numba.jit import CPU_FEATURES, helper, kernel, scratch
from gpuclust.backends.numba.simd import (
    bits,
    fma,
    item,
    lanes,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    store_first,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import fill_tile, read_ahead
from gpuclust.host.screen import distance_rounding

WIDTH = simd.lane_count(np.dtype(np.int32))
MOST_FEATURES = 4096 if "+avx2" in CPU_FEATURES else 0
"""With more, rounding leaves too many close calls. Other processors gain nothing from integers."""
_LENGTH = 32000.0
_INSTRUCTION = "x86.avx512.pmaddw.d.512" if "+avx512bw" in CPU_FEATURES else "x86.avx2.pmadd.wd"


@intrinsic
def _add_products(typing: Any, sums: Any, pairs: Any, pair: Any) -> Any:
    """Return `sums` plus each lane's dot product with `pair`. An int32 holds a pair of int16."""
    step = 16 if "512" in _INSTRUCTION else 8
    halves, words = ir.VectorType(ir.IntType(16), 2 * step), ir.VectorType(ir.IntType(32), step)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        other = builder.bitcast(vectors.repeat(builder, values[2], step), halves)
        parts = [
            vectors.shuffle(builder, values[1], values[1], range(at, at + step))
            for at in range(0, WIDTH, step)
        ]
        parts = [
            vectors.call(builder, _INSTRUCTION, words, builder.bitcast(part, halves), other) for part in parts
        ]
        return builder.add(values[0], vectors.join(builder, parts, 1)[0])

    return sums(sums, pairs, types.int32), generate


@helper
def _round_rows(
    rows: np.ndarray, first: int, middle: np.ndarray, tiny: float, lengths: np.ndarray, halves: np.ndarray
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
        lengths[row] = np.sqrt(total(squares) + d * tiny)  # with what underflow may have lost
    for row in range(first, min(first + WIDTH, len(rows))):
        factor, at = splat(rows, _LENGTH / item(lengths, row)), (row - first) * (d + d % 2)
        for f in range(0, whole, width):
            store(halves, at + f, simd.rounded((load(rows, row * d + f) - load(middle, f)) * factor))
        last = load_first(rows, row * d + whole, d - whole, rows) - last_middle
        store(halves, at + whole, simd.rounded(last * factor))


@kernel
def _round_centers(
    centers: np.ndarray, middle: np.ndarray, rounded: np.ndarray, offsets: np.ndarray
) -> float:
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
                        rounded, j * rounded.shape[1] + f, simd.rounded(x * (_LENGTH / longest)), d - f
                    )
            if last_pass:
                offsets[j] = total(squares) / longest / longest / 2
            else:
                longest = max(longest, np.sqrt(total(squares)))
    return longest


@kernel
def _screen(
    rows: np.ndarray,
    middle: np.ndarray,
    tiny: float,
    pairs: np.ndarray,
    lengths: np.ndarray,
    halves: np.ndarray,
    words: np.ndarray,
    centers: np.ndarray,
    offsets: np.ndarray,
    longest: float,
    direct_rounding: float,
    labels: np.ndarray,
    close: np.ndarray,
) -> int:
    """Write each row's likely label, list the close calls, and return how many there are.

    `words` is room for `WIDTH` rows of pairs. `halves` is the same memory as int16, and a vector more.
    """
    depth, last, found = centers.shape[1], len(centers) - 1, 0
    # Each rounded vector is off by at most half a unit a feature. The rest covers float32 arithmetic.
    rounding = 2.02 * np.sqrt(2 * depth) / _LENGTH + 4e-6
    for first in range(0, len(labels), WIDTH):
        count, at = len(labels) - first, first * depth if len(pairs) > WIDTH * depth else 0
        if item(lengths, first) == 0:
            _round_rows(rows, first, middle, tiny, lengths, halves)
            fill_tile(words, 0, pairs, at)
        length = splat(offsets, load_first(lengths, first, count, widen(splat(offsets, 0))) / longest)
        slope = length * (-1 / _LENGTH**2)
        best = second = splat(offsets, np.inf)
        label = splat(offsets, 0)
        ahead = at + WIDTH * depth
        for j in range(0, last + 1, 4):
            a = b = c = e = splat(pairs, 0)
            for p in range(depth):
                if j < 8:
                    prefetch(pairs, ahead + (2 * p + j // 4) * (WIDTH // 2))
                x = load(pairs, at + p * WIDTH)
                a = _add_products(a, x, item(centers, j * depth + p))
                b = _add_products(b, x, item(centers, min(j + 1, last) * depth + p))
                c = _add_products(c, x, item(centers, min(j + 2, last) * depth + p))
                e = _add_products(e, x, item(centers, min(j + 3, last) * depth + p))
            four = a, b, c, e
            for i in range(4):
                score = fma(splat(offsets, four[i]), slope, item(offsets, j + i))
                second = minimum(second, maximum(score, best))
                label = where(score < best, j + i, label)
                best = minimum(score, best)
        store_first(labels, first, label, count)
        doubt = fma(length, rounding, (length + 1) * (length + 1) * direct_rounding + 2e-6)
        open_lanes = ~bits(second - best > doubt) & ((1 << min(count, WIDTH)) - 1)
        while open_lanes:
            close[found] = first + lowest_bit(open_lanes)
            found += 1
            open_lanes &= open_lanes - 1
    return found


@dataclass
class RoundedRows:
    """Rows about `middle`, as tiles of 16-bit pairs. A tile is rounded when it is first screened."""

    middle: np.ndarray
    pairs: np.ndarray
    lengths: np.ndarray
    """0 for rows that are not rounded yet."""

    @classmethod
    def blank(cls, n_rows: int, middle: np.ndarray, kept: bool) -> "RoundedRows":
        """Return room for some rows. Unless they are `kept`, all tiles share a place, and serve one pass."""
        room = n_rows + -n_rows % WIDTH if kept else WIDTH
        pairs = scratch(room * ((len(middle) + 1) // 2), np.dtype(np.int32))
        return cls(middle, pairs, np.zeros(n_rows, middle.dtype))

    def part(self, rows: slice) -> "RoundedRows":
        """Return a view of a range of kept rows that starts at a multiple of `WIDTH`."""
        start = rows.start * ((len(self.middle) + 1) // 2)
        return RoundedRows(self.middle, self.pairs[start:], self.lengths[rows])

    def screen(self, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Write the labels, and return the positions of the rows whose labels cannot be trusted."""
        (k, d), depth, tiny = centers.shape, (centers.shape[1] + 1) // 2, np.finfo(rows.dtype).tiny
        rounded, offsets = np.zeros((k, 2 * depth), np.int16), np.full(k + 3, np.inf, np.float32)
        longest = _round_centers(read_only(centers), self.middle, rounded, offsets)
        close, room = np.empty(len(labels), np.int64), scratch(WIDTH * (depth + 1), self.pairs.dtype)
        spare = room.view(np.int16), room[: WIDTH * depth].reshape(WIDTH, depth)
        # A score is half a squared distance. Two of them err by half of `distance_rounding`, at most.
        points = rounded.view(np.int32), offsets, longest, distance_rounding(d, rows.dtype) / 2
        return close[
            : _screen(rows, self.middle, tiny, self.pairs, self.lengths, *spare, *points, labels, close)
        ]
