"""The compiled reduction of all pairs by cluster. `steps.pairs` explains the bands.

A sheet of distances, from a few of a band's rows to a stretch of the later rows, is written to the level 1
cache and then reduced across and down. Clusters may so begin and end anywhere, at no cost in distances.
A sheet is summed in the working dtype, and the sheets in float64.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpuclust.backends.dense import DenseSource, read_only
from gpuclust.backends.index_records import PairSummary
from gpuclust.backends.numba.jit import CPU_FEATURES, helper, inlined, kernel, scratch
from gpuclust.backends.numba.simd import (
    VECTOR_BYTES,
    fma,
    greatest,
    item,
    lane_numbers,
    lanes,
    least,
    load,
    load_first,
    maximum,
    minimum,
    per_line,
    splat,
    sqrt,
    store,
    store_first,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import distances_to_six, tiled
from gpuclust.backends.numba.vectors import call, filled, join, shuffle
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import pairs as steps
from gpuclust.backends.steps.pairs import Band, PairReduction

_HAS_ESTIMATES = "+avx2" in CPU_FEATURES
_FEW_FEATURES = 8
"""Up to this, float64 roots are most of the work, so some of them are computed by multiplications."""
_ROOT_TURN = 2 if VECTOR_BYTES == 128 else 3
"""One root in this many. The others keep the divider busy meanwhile."""
_HEIGHT = 12
_WIDTH = 512
_PITCH = _WIDTH + 32
"""Rows of the sheet that were a power of two apart would compete for the same cache sets."""
_MOST_BAND_WORK = 4e9
"""Differences in one band. More would keep Ctrl-C waiting."""
_STRETCH_BYTES = 1 << 19
"""A stretch of later rows stays in the level 2 cache while the band passes over it."""


def _avx512_estimate(builder: Any, register: Any) -> Any:
    return call(builder, "x86.avx512.rsqrt14.pd.512", register.type, register, register, ir.IntType(8)(-1))


def _avx2_estimate(builder: Any, register: Any) -> Any:
    """Only float32 has an estimate, so a power of four is taken out of each lane, and its root put back."""
    words, floats = ir.VectorType(ir.IntType(64), 4), ir.VectorType(ir.FloatType(), 8)
    pattern = builder.bitcast(register, words)
    kept = builder.and_(builder.lshr(pattern, filled(words, 29)), filled(words, (1 << 24) - 1))
    single = builder.bitcast(builder.or_(kept, filled(words, 126 << 23)), floats)
    estimate = builder.bitcast(call(builder, "x86.avx.rsqrt.ps.256", floats, single), words)
    fours = builder.and_(builder.lshr(pattern, filled(words, 1)), filled(words, 1023 << 52))
    exponent = builder.sub(filled(words, (1023 - 127 + 511) << 52), fours)
    return builder.bitcast(builder.add(builder.shl(estimate, filled(words, 29)), exponent), register.type)


@intrinsic
def _inverse_root(typing: Any, vector: Any) -> Any:
    """Return an 11-bit estimate of 1 / √x for float64 lanes on x86. For others the call is dead code."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if not _HAS_ESTIMATES or vector.dtype.bitwidth != 64:
            return values[0]
        half, estimate = vector.count // 2, _avx512_estimate if VECTOR_BYTES == 128 else _avx2_estimate
        registers = (shuffle(builder, values[0], values[0], range(at, at + half)) for at in (0, half))
        return join(builder, [estimate(builder, register) for register in registers], 1)[0]

    return vector(vector), generate


@inlined
def _multiplied_root(x: Any) -> Any:
    """Return √x to about one unit in the last place, without the divider, by the series of 1 / √(1 + e)."""
    inverse = _inverse_root(x + 1e-300)  # finite at 0
    root = x * inverse
    e = fma(root, inverse, -1.0)
    return fma(root * e, fma(fma(fma(e, 35 / 128, -5 / 16), e, 3 / 8), e, -1 / 2), root)


@inlined
def _join(a: Any, b: Any, summing: bool) -> Any:
    return a + b if summing else maximum(a, b)


@helper
def _fill(
    sheet: np.ndarray, rows: np.ndarray, top: int, tiles: np.ndarray, left: int, right: int, kind: int
) -> None:
    rooted = kind == Distance.EUCLIDEAN
    shared = rooted and _HAS_ESTIMATES and per_line(rows) == 8 and rows.shape[1] <= _FEW_FEATURES
    for column in range(left, right, lanes(rows)):
        for row in range(0, _HEIGHT, 6):
            first, at = min(top + row, len(rows) - 1), row * _PITCH + column - left
            six = distances_to_six(tiles, column * rows.shape[1], rows, first, kind == Distance.MANHATTAN)
            if shared:
                for j in range(6):
                    root = _multiplied_root(six[j]) if j % _ROOT_TURN == 1 else sqrt(six[j])
                    store(sheet, at + j * _PITCH, root)
            else:
                for j in range(6):
                    store(sheet, at + j * _PITCH, sqrt(six[j]) if rooted else six[j])


@inlined
def _across(sheet: np.ndarray, start: int, stop: int, summing: bool, running: np.ndarray, row: int) -> None:
    """Add, or maximise, some columns of the sheet into `running`, from `row` on."""
    for top in range(0, _HEIGHT, 4):
        # The ragged end is read first, so that the loop needs no masks.
        ragged = (stop - start) % lanes(sheet)
        at = top * _PITCH + stop - ragged
        a, b = load_first(sheet, at, ragged, sheet), load_first(sheet, at + _PITCH, ragged, sheet)
        c = load_first(sheet, at + 2 * _PITCH, ragged, sheet)
        e = load_first(sheet, at + 3 * _PITCH, ragged, sheet)
        for at in range(top * _PITCH + start, top * _PITCH + stop - ragged, lanes(sheet)):
            a, b = _join(a, load(sheet, at), summing), _join(b, load(sheet, at + _PITCH), summing)
            c = _join(c, load(sheet, at + 2 * _PITCH), summing)
            e = _join(e, load(sheet, at + 3 * _PITCH), summing)
        for offset, joined in enumerate((a, b, c, e)):
            place = np.uint32(row + top + offset)
            if summing:
                running[place] += total(joined)
            else:
                running[place] = max(running[place], greatest(joined))


@inlined
def _reduce(
    sheet: np.ndarray,
    corners: tuple[int, int, int, int],
    band: tuple[int, int],
    clusters: tuple[np.ndarray, np.ndarray],
    summing: bool,
    running: np.ndarray,
    own: np.ndarray,
    closed: np.ndarray,
) -> None:
    """Reduce a sheet both ways: for sums into `own` and `other`, else into `reach` and `enclosure`."""
    (top, bottom, left, right), (start, stop), (labels, bounds) = corners, band, clusters
    column = max(left, start)
    while column < right:
        cluster = item(labels, column)
        begin, end = item(bounds, cluster), item(bounds, cluster + 1)
        _across(sheet, column - left, min(end, right) - left, summing, running, top - start)
        if end <= right:
            share = 1 / (end - begin)
            for row in range(top, bottom):
                place = np.uint32(row - start)
                if row >= begin and row < end:
                    own[place] = running[place]
                elif summing:
                    closed[place] = min(closed[place], running[place] * share)
                else:
                    closed[cluster] = min(closed[cluster], running[place])
                running[place] = 0
        column = end
    row = top
    while row < bottom:
        cluster = item(labels, row)
        begin, end = item(bounds, cluster), item(bounds, cluster + 1)
        share, lowest = 1 / (end - begin), widen(splat(sheet, np.inf))
        for column in range(max(left, stop), right, lanes(sheet)):
            joined, count, at = splat(sheet, 0), right - column, column - start
            if row == top and min(end, bottom) == top + _HEIGHT:  # the usual case, which unrolls
                for member in range(_HEIGHT):
                    joined = _join(joined, load(sheet, member * _PITCH + column - left), summing)
            else:
                for member in range(row - top, min(end, bottom) - top):
                    joined = _join(joined, load(sheet, member * _PITCH + column - left), summing)
            gathered = _join(load_first(own, at, count, lowest), widen(joined), summing)
            if end <= bottom and end < stop:
                if summing:
                    means = minimum(load_first(closed, at, count, lowest), gathered * share)
                    store_first(closed, at, means, count)
                else:
                    lowest = minimum(lowest, where(lane_numbers(lowest) < count, gathered, np.inf))
                gathered = splat(lowest, 0)
            store_first(own, at, gathered, count)
        if not summing:
            closed[cluster] = min(closed[cluster], least(lowest))
        row = end


@inlined
def _least_gap(sheet: np.ndarray, corners: tuple[int, int, int, int], clusters: Any) -> float:
    (top, bottom, left, right), (labels, bounds) = corners, clusters
    lowest = splat(sheet, np.inf)
    for row in range(top, bottom):
        for column in range(max(left, item(bounds, item(labels, row) + 1)), right, lanes(sheet)):
            distances = load_first(sheet, (row - top) * _PITCH + column - left, right - column, sheet)
            lowest = minimum(lowest, where(lane_numbers(sheet) < right - column, distances, np.inf))
    return least(lowest)


@kernel
def reduce_band(
    rows: np.ndarray,
    tiles: np.ndarray,
    clusters: tuple[np.ndarray, np.ndarray],
    band: tuple[int, int],
    kind: int,
    stretch: int,
    sheet: np.ndarray,
    means: Any,
    extremes: Any,
) -> float:
    """Fill a band's summary, and return its gap. A part that is None is not even compiled.

    `clusters` is each row's label, and the k + 1 bounds of the clusters. `means` is a scratch array with
    `own` and `other`; `extremes` is one with `reach` and `enclosure`.
    """
    (start, stop), gap = band, np.inf
    for left in range(start - start % lanes(rows), len(rows), stretch):
        right = min(left + stretch, len(rows))
        for top in range(start, stop, _HEIGHT):
            corners = top, min(top + _HEIGHT, stop), left, right
            _fill(sheet, rows, top, tiles, left, right, kind)
            if means is not None:
                _reduce(sheet, corners, band, clusters, True, means[0], means[1], means[2])
            if extremes is not None:
                _reduce(sheet, corners, band, clusters, False, extremes[0], extremes[1], extremes[2])
                gap = min(gap, _least_gap(sheet, corners, clusters))
    return gap


class CompiledPairReduction(PairReduction):
    """The same bands, each reduced by one call."""

    def run(self) -> PairSummary:
        self.rows = read_only(self.rows)
        self.tiles = tiled(self.rows)
        self.clusters = (
            np.repeat(np.arange(len(self.ends), dtype=np.int32), self.sizes),
            np.append(0, self.ends),
        )
        return super().run()

    def band_rows(self) -> int:
        n, d = self.rows.shape
        # A band meets itself in both orders, so it should be a small share of the rows.
        return int(max(2 * _HEIGHT, min(max(256, n / 32), 1024, _MOST_BAND_WORK / (n * (d + 4)))))

    def reduce(self, band: Band) -> PairSummary:
        part, room = self.blank(band), band.stop - band.start + _HEIGHT
        part.gap = reduce_band(
            self.rows,
            self.tiles,
            self.clusters,
            (band.start, band.stop),
            self.kind.value,
            min(_WIDTH, max(1, _STRETCH_BYTES // self.rows[0].nbytes // 32) * 32),
            scratch(_HEIGHT * _PITCH, self.rows.dtype),
            (np.zeros(room), part.own, part.other) if self.means else None,
            (np.zeros(room), part.reach, part.enclosure) if self.extremes else None,
        )
        return part


@steps.pair_summary.on("numba")
def pair_summary(data: DenseSource, order: np.ndarray, *arguments: Any) -> PairSummary:
    return CompiledPairReduction(data.take(order), *arguments).run()
