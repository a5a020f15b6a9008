"""The steps of fuzzy c-means, on compiled loops. Empty `weights` stand for all ones."""

from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.numba.centers import center_ranges, loop_weights
from gpuclust.backends.numba.jit import helper, inlined, kernel, scratch
from gpuclust.backends.numba.narrow import add_narrow_pulls
from gpuclust.backends.numba.nearest import own_square
from gpuclust.backends.numba.power import power
from gpuclust.backends.numba.simd import (
    NARROW,
    consecutive,
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    least,
    load,
    load_first,
    minimum,
    splat,
    store,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import distances_to_four, distances_to_six, fill_tile
from gpuclust.backends.records import FuzzySums
from gpuclust.backends.steps import fuzzy as steps

_PRODUCT_REACH = 32**2
"""Rows this many times nearer to a centre, in squares, than it is to the middle would lose over 5 bits."""


@inlined
def _keep(squares: Any, nearest: Any, out: np.ndarray, to: int, stride: int) -> Any:
    """Write a tuple of vectors, and return the least of them and `nearest`."""
    for j in range(len(squares)):
        store(out, to + j * stride, squares[j])
        nearest = minimum(squares[j], nearest)
    return nearest


@inlined
def _shares(
    tile: np.ndarray,
    at: int,
    centers: np.ndarray,
    m: float,
    raised: bool,
    out: np.ndarray,
    to: int,
    stride: int,
) -> Any:
    """Write each centre's shares s, or s^m if `raised`. Return the least squared distances, and Σ s.

    A membership is s / Σ s. `out` has room for three more centres.
    """
    nearest = splat(tile, np.inf)
    # As many sixes as leave whole fours.
    pairs = (len(centers) + 1) // 2
    sixes = max(0, pairs // 3 - (pairs // 3 + pairs) % 2)
    for first in range(0, 6 * sixes, 6):
        nearest = _keep(
            distances_to_six(tile, at, centers, first, False), nearest, out, to + first * stride, stride
        )
    for first in range(6 * sixes, len(centers), 4):
        nearest = _keep(
            distances_to_four(tile, at, centers, first, False), nearest, out, to + first * stride, stride
        )
    summed = splat(tile, 0)
    for center in range(len(centers)):
        square = load(out, to + center * stride)
        ratio = where(square > nearest, nearest / square, 1)
        share = ratio if m == 2 else power(ratio, 1 / (m - 1))
        summed += share
        store(out, to + center * stride, share * ratio if raised else share)
    return nearest, summed


@inlined
def _pull_features(
    tiles: np.ndarray,
    pitch: int,
    pulls: np.ndarray,
    stride: int,
    count: int,
    centers: np.ndarray,
    center: int,
    f: int,
    many: int,
    sums: np.ndarray,
) -> None:
    """Add one centre's pulled differences in `many` features from `f` on, 2 or 4, to its `sums`."""
    d, width = centers.shape[1], lanes(tiles)
    g, h, i = min(f + 1, d - 1), min(f + 2, d - 1), min(f + 3, d - 1)
    a = b = c = e = splat(tiles, 0)
    for first in range(0, count, width):
        pull, at = load(pulls, center * stride + first), first * pitch
        a = fma(pull, item(centers, center * d + f) - load(tiles, at + f * width), a)
        b = fma(pull, item(centers, center * d + g) - load(tiles, at + g * width), b)
        if many == 4:
            c = fma(pull, item(centers, center * d + h) - load(tiles, at + h * width), c)
            e = fma(pull, item(centers, center * d + i) - load(tiles, at + i * width), e)
    for offset, pulled in enumerate((total(a), total(b), total(c), total(e))):
        if f + offset < d:
            sums[center, f + offset] -= pulled


@helper
def _find_middle(centers: np.ndarray, middle: np.ndarray) -> float:
    """Write the centres' mean, and return their greatest squared distance from it."""
    reach = 0.0
    for f in range(centers.shape[1]):
        middle[0, f] = 0
    for center in range(len(centers)):
        for f in range(centers.shape[1]):
            middle[0, f] += centers[center, f] / len(centers)
    for center in range(len(centers)):
        reach = max(reach, own_square(centers, center, middle, 0))
    return reach


@helper
def _pull_rows(
    rows: np.ndarray,
    start: int,
    count: int,
    pulls: np.ndarray,
    stride: int,
    centers: np.ndarray,
    middle: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add pulled differences by a product about `middle`. Each centre's `pulls` end on their sum."""
    k, d, width = len(sums), rows.shape[1], lanes(rows)
    for step in range(0, d, width):
        f = min(step, d - width)  # the last vector overlaps the one before
        for center in range(0, k, 6):
            six = consecutive(center, k, 6)
            a = b = c = e = g = h = splat(rows, 0)
            for row in range(count):
                x = load(rows, (start + row) * d + f) - load(middle, f)
                a = fma(x, item(pulls, six[0] * stride + row), a)
                b = fma(x, item(pulls, six[1] * stride + row), b)
                c = fma(x, item(pulls, six[2] * stride + row), c)
                e = fma(x, item(pulls, six[3] * stride + row), e)
                g = fma(x, item(pulls, six[4] * stride + row), g)
                h = fma(x, item(pulls, six[5] * stride + row), h)
            for j, pulled in enumerate((a, b, c, e, g, h)):
                if center + j < k:
                    shift, at = (
                        load(middle, f) - load(centers, (center + j) * d + f),
                        (center + j) * (d + 1) + f,
                    )
                    moved = fma(shift, item(pulls, (center + j + 1) * stride - 1), pulled)
                    fresh = widen(where(lane_numbers(rows) >= step - f, moved, 0))
                    store(sums, at, load_first(sums, at, width, fresh) + fresh)


@helper
def _add_tile_pulls(
    rows: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    m: float,
    sums: np.ndarray,
    middle: np.ndarray,
    tiles: np.ndarray,
    pulls: np.ndarray,
) -> float:
    """Do `add_pulls`. A product about the centres' middle serves the chunks in which it loses few bits."""
    k, d, width = len(centers), rows.shape[1], lanes(rows)
    # Strides are odd numbers of vectors: powers of two would crowd a loop's reads into a few cache sets.
    pitch = d | 1
    chunk = len(tiles) // pitch
    stride = chunk + width
    objective, reach = widen(splat(rows, 0)), _find_middle(centers, middle) if d >= width else np.inf
    for start in range(0, len(rows), chunk):
        count, closest = min(chunk, len(rows) - start), splat(rows, np.inf)
        for first in range(0, count, width):
            fill_tile(rows, start + first, tiles, first * pitch)
            nearest, summed = _shares(tiles, first * pitch, centers, m, True, pulls, first, stride)
            closest = minimum(nearest, closest)
            factor = 1 / (summed * summed) if m == 2 else power(summed, -m)
            if len(weights):
                factor *= load_first(weights, start + first, count - first, rows)
            factor = where(lane_numbers(rows) < count - first, factor, 0)
            objective = fma(widen(nearest), widen(summed * factor), objective)
            for center in range(k):
                store(pulls, center * stride + first, load(pulls, center * stride + first) * factor)
        for center in range(k):
            pull = splat(rows, 0)
            for first in range(0, count, width):
                pull += load(pulls, center * stride + first)
            pulls[(center + 1) * stride - 1] = total(pull)
            sums[center, d] += total(pull)
        if reach < _PRODUCT_REACH * least(closest):
            _pull_rows(rows, start, count, pulls, stride, centers, middle, sums)
        elif d > 2:
            for f in range(0, d, 4):
                for center in range(k):
                    _pull_features(tiles, pitch, pulls, stride, count, centers, center, f, 4, sums)
        else:
            for center in range(k):
                _pull_features(tiles, pitch, pulls, stride, count, centers, center, 0, 2, sums)
    return total(objective)


@kernel
def add_pulls(
    rows: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    m: float,
    sums: np.ndarray,
    wide: Any,
    narrow: Any,
) -> float:
    """Add Σ w u^m (x − v) and, last, Σ w u^m to the (k, d + 1) `sums`, and return J.

    Summing differences from the centre keeps short float32 sums accurate however far out a cluster lies.
    Either `wide` or `narrow` is None, and that branch is not compiled.
    """
    objective = 0.0
    if wide is not None:
        objective = _add_tile_pulls(rows, weights, centers, m, sums, wide[0], wide[1], wide[2])
    if narrow is not None:
        objective = add_narrow_pulls(rows, weights, centers, sums, narrow[0], narrow[1])
    return objective


@kernel
def write_memberships(
    rows: np.ndarray, centers: np.ndarray, m: float, out: np.ndarray, tile: np.ndarray, shares: np.ndarray
) -> None:
    """Write the (n, k) memberships."""
    k, width = len(centers), lanes(rows)
    for first in range(0, len(rows), width):
        fill_tile(rows, first, tile, 0)
        _, summed = _shares(tile, 0, centers, m, False, shares, 0, width)
        for center in range(k):
            store(shares, center * width, load(shares, center * width) / summed)
        for lane in range(min(width, len(rows) - first)):
            for center in range(k):
                out[np.uintp(first + lane), center] = item(shares, center * width + lane)


def pull_buffers(k: int, d: int, m: float, dtype: np.dtype) -> tuple[Any, Any]:
    """Return the last two arguments of `add_pulls`."""
    # A chunk's tiles and pulls stay in the level 2 cache.
    width = lane_count(dtype)
    chunk = 2 * width * min(16, max(2, 4096 // (k + d)))
    pulls = scratch((k + 3) * (chunk + width), dtype)
    if d <= NARROW and m == 2:
        return None, (pulls, (0,) * d)
    return (np.empty((1, d), dtype), scratch(chunk * (d | 1), dtype), pulls), None


@steps.fuzzy_sums.ranges.on("numba")
def fuzzy_ranges(data: DenseSource, batch: np.ndarray, m: float) -> list[slice]:
    return center_ranges(data, 4 * batch.shape[1])


@steps.fuzzy_sums.on("numba")
def fuzzy_sums(block: Block, batch: np.ndarray, m: float) -> FuzzySums:
    starts, k, d = batch.shape
    sums, buffers = np.zeros((starts, k, d + 1)), pull_buffers(k, d, m, batch.dtype)
    objectives = [  # a copy is writable, as a team's centres are, so both share their compiled helpers
        add_pulls(block.rows, loop_weights(block), centers, float(m), own, *buffers)
        for centers, own in zip(batch.copy(), sums, strict=True)
    ]
    return FuzzySums.of_offsets(sums, batch, np.array(objectives))


@steps.fuzzy_memberships.on("numba")
def fuzzy_memberships(block: Block, out: np.ndarray, centers: np.ndarray, m: float) -> None:
    buffers = (
        scratch(size * lane_count(out.dtype), out.dtype) for size in (centers.shape[1], len(centers) + 3)
    )
    write_memberships(block.rows, read_only(centers), float(m), out, *buffers)
