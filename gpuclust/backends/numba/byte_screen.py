"""Screens very many wide centres with 8-bit products, at nearly twice the rate of `integer_screen`.

Two products at a time are added to a 16-bit sum, which may wrap. Rows and centres are scaled so that no true
sum over half a block of features leaves 16 bits, so the wrapped one equals it. Rounding is coarse, but
its residuals are measured: a product errs by at most ‖δx‖ ‖v‖ + ‖x̂‖ ‖δv‖. The centre with the best score is
measured directly, and then all that this bound cannot put behind it. The labels are those of a full search.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba import simd
from gpuclust.backends.numba.integer_screen import WIDTH, by_register, middle_of, settle_lanes
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.nearest import own_square, tie_errors
from gpuclust.backends.numba.simd import (
    consecutive,
    fma,
    greatest,
    item,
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
)
from gpuclust.backends.numba.tiles import fill_tile, read_ahead
from gpuclust.backends.numba.vectors import filled, repeat

_BLOCK = 64
"""Features from one flush of the 16-bit sums to the next. Alternate pairs make up its two halves."""
_HALF_LENGTH = 178.0
"""Rounding adds at most √32 / 2 to the length of a half, whose square then stays below 2¹⁵."""
_ROW_MOST, _CENTER_MOST, _BIAS = 127.0, 64.0, 128
"""A row's bytes are unsigned, so they carry a bias. Two products of such values do not saturate."""
_LENGTH, _STEP, _RESIDUAL = range(3)


@intrinsic
def _add_products(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of each lane's four bytes with a word's, two to each 16-bit half of `sums`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        products = by_register(builder, "pmadd.ub.sw", 8, values[1], repeat(builder, values[2], WIDTH))
        return builder.bitcast(
            builder.add(builder.bitcast(values[0], products.type), products), values[0].type
        )

    return sums(sums, unsigned, types.int32), generate


@intrinsic
def _both_halves(typing: Any, sums: Any) -> Any:
    """Return the sum of the two signed 16-bit halves of each lane."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return by_register(
            builder, "pmadd.wd", 16, values[0], filled(ir.VectorType(ir.IntType(32), WIDTH), 0x10001)
        )

    return sums(sums), generate


@inlined
def _halves(sums: Any) -> tuple[Any, Any]:
    """Return the totals of the lanes that belong to each half of a block."""
    first = (splat(simd.rounded(sums), lane_numbers(sums)) & 2) == 0
    return total(where(first, sums, 0)), total(where(first, 0, sums))


@inlined
def _offset(rows: np.ndarray, row: int, middle: np.ndarray, f: int) -> Any:
    d = rows.shape[1]
    if f + lanes(rows) <= d:
        return load(rows, row * d + f) - load(middle, f)
    return load_first(rows, row * d + f, d - f, rows) - load_first(middle, f, d - f, rows)


@helper
def _round(
    rows: np.ndarray,
    row: int,
    middle: np.ndarray,
    most: float,
    bias: int,
    lost: float,
    out: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Write a row's bytes, plus a bias, to `out`. Write its length, step and residual to `sizes`."""
    d, squares, longest_half, largest = rows.shape[1], lost, 0.0, splat(rows, 0)
    for block in range(0, d, _BLOCK):
        sums = splat(rows, 0)
        for f in range(block, min(block + _BLOCK, d), lanes(rows)):
            read_ahead(rows, row * d + f)
            x = _offset(rows, row, middle, f)
            sums, largest = fma(x, x, sums), maximum(abs(x), largest)
        one, other = _halves(sums)
        squares, longest_half = squares + one + other, max(longest_half, one, other)
    step = max(np.sqrt(longest_half + lost) / _HALF_LENGTH, greatest(largest) / most)  # `lost` by underflow
    factor, residuals = splat(rows, 1 / step), splat(rows, 0)
    for f in range(0, d, lanes(rows)):
        x = _offset(rows, row, middle, f) * factor
        whole = simd.rounded(x)
        store(out, f, whole + bias)
        residuals = fma(x - splat(rows, whole), x - splat(rows, whole), residuals)
    length = np.sqrt(squares)
    sizes[_LENGTH], sizes[_STEP], sizes[_RESIDUAL] = (
        length,
        step,
        1.001 * step * np.sqrt(total(residuals)) + 1e-6 * length,
    )


@helper
def _round_centers(
    centers: np.ndarray,
    middle: np.ndarray,
    lost: float,
    rounded: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    terms: np.ndarray,
) -> float:
    """Write int8 centres, int16 sums that cancel the rows' bias, and `terms`: `sizes` over the longest.

    Return that length.
    """
    longest = 0.0
    for center in range(len(centers)):
        _round(centers, center, middle, _CENTER_MOST, 0, lost, rounded[center], sizes[center])
        longest = max(longest, sizes[center, _LENGTH])
        for block in range(starts.shape[1] // 2):
            sums = splat(terms, 0)
            for f in range(block * _BLOCK, (block + 1) * _BLOCK, WIDTH):
                sums += load_first(rounded, center * rounded.shape[1] + f, WIDTH, terms)
            for half, summed in enumerate(_halves(sums)):
                starts[center, 2 * block + half] = np.int16(-_BIAS * np.int64(summed))
    for center in range(len(centers)):
        for column in range(3):
            terms[center, column] = sizes[center, column] / longest
    return longest


@helper
def _score_tile(
    tile: np.ndarray,
    depth: int,
    words: np.ndarray,
    starts: np.ndarray,
    terms: np.ndarray,
    sizes: Any,
    scores: np.ndarray,
) -> Any:
    """Write lower bounds on the scores, a vector for each centre, and return the centres of the least."""
    (k, pitch), blocks, (length, step, residual) = words.shape, starts.shape[1], sizes
    best, label, reach = splat(terms, np.inf), splat(terms, 0), length + residual
    for first in range(0, k, 4):
        i, j, g, h = numbers = consecutive(first, k, 4)
        w = x = y = z = splat(tile, 0)
        for block in range(blocks):
            a, b = (
                splat(tile, item(starts, i * blocks + block)),
                splat(tile, item(starts, j * blocks + block)),
            )
            c, e = (
                splat(tile, item(starts, g * blocks + block)),
                splat(tile, item(starts, h * blocks + block)),
            )
            for p in range(block * (_BLOCK // 4), min((block + 1) * (_BLOCK // 4), depth)):
                ours = load(tile, p * WIDTH)
                a = _add_products(a, ours, item(words, i * pitch + p))
                b = _add_products(b, ours, item(words, j * pitch + p))
                c = _add_products(c, ours, item(words, g * pitch + p))
                e = _add_products(e, ours, item(words, h * pitch + p))
            w, x, y, z = w + _both_halves(a), x + _both_halves(b), y + _both_halves(c), z + _both_halves(e)
        four = w, x, y, z
        for place in range(4):
            at = 3 * numbers[place]
            theirs = item(terms, at + _LENGTH)
            score = fma(
                fma(residual, -1, theirs * np.float32(0.5)), theirs, reach * -item(terms, at + _RESIDUAL)
            )
            score = fma(splat(terms, four[place]), step * -item(terms, at + _STEP), score)
            store(scores, numbers[place] * WIDTH, score)
            label, best = where(score < best, numbers[place], label), minimum(score, best)
    return label


@kernel
def _screen(
    rows: np.ndarray,
    centers: np.ndarray,
    middle: np.ndarray,
    errors: tuple[float, float],
    points: tuple[np.ndarray, ...],
    spare: tuple[np.ndarray, ...],
    labels: np.ndarray,
) -> int:
    """Write labels until close calls cost too much, and return the rows done.

    A score is half of a squared distance less the row's squared length, in units of the longest centre.
    """
    rounded, words, starts, start_words, center_sizes, terms = points
    row_bytes, row_words, tile, sizes, by_lane, scores, lists = spare
    k, depth, spent = len(centers), (rows.shape[1] + 3) // 4, 0
    longest = _round_centers(centers, middle, errors[1], rounded, starts, center_sizes, terms)
    for first in range(0, len(rows), WIDTH):
        count = min(WIDTH, len(rows) - first)
        for lane in range(count):
            _round(rows, first + lane, middle, _ROW_MOST, _BIAS, errors[1], row_bytes[lane], sizes)
            for column in range(3):
                by_lane[column, lane] = sizes[column] / longest
        fill_tile(row_words, 0, tile, 0)
        length, step, residual = load(by_lane, 0), load(by_lane, WIDTH), load(by_lane, 2 * WIDTH)
        store_first(
            labels,
            first,
            _score_tile(tile, depth, words, start_words, terms, (length, step, residual), scores),
            count,
        )
        for lane in range(count):
            by_lane[0, lane] = (
                own_square(rows, first + lane, centers, labels[first + lane]) / longest / longest
            )
        # The last term covers float32 arithmetic, and how a tile would round two squared distances.
        limit = fma((length + 1) * (length + 1), errors[0] + 2e-6, (load(by_lane, 0) - length * length) * 0.5)
        spent += settle_lanes(rows, first, centers, scores, limit, (1 << count) - 1, errors, lists, labels)
        if 8 * spent > (first + 4 * WIDTH) * k:
            return first + count
    return len(rows)


def screen_bytes(rows: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> int:
    """Write the labels of the first rows, and return how many. It is all, unless many calls are close."""
    (k, d), single = centers.shape, np.dtype(np.float32)
    padded = d + -d % _BLOCK
    rounded, starts = np.zeros((k, padded), np.int8), np.empty((k, 2 * padded // _BLOCK), np.int16)
    points = (
        rounded,
        rounded.view(np.int32),
        starts,
        starts.view(np.int32),
        np.empty((k, 3)),
        np.empty((k, 3), single),
    )
    row_bytes, tile = np.zeros((WIDTH, padded), np.uint8), scratch(WIDTH * padded // 4, np.dtype(np.int32))
    sizes = np.empty(3), np.zeros((3, WIDTH), single)
    spare = (
        row_bytes,
        row_bytes.view(np.int32),
        tile,
        *sizes,
        scratch(WIDTH * k, single),
        np.empty((3, k), np.int64),
    )
    return _screen(
        rows, read_only(centers), middle_of(rows), tie_errors(d, rows.dtype), points, spare, labels
    )
