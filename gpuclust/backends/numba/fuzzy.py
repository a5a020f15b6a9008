"""The steps of fuzzy c-means, on compiled loops. Empty `weights` stand for all ones."""

from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.numba.centers import center_ranges, loop_weights
from gpuclust.backends.numba.jit import inlined, kernel, scratch
from gpuclust.backends.numba.power import power
from gpuclust.backends.numba.simd import (
    fma,
    item,
    lane_count,
    lane_numbers,
    lanes,
    load,
    load_first,
    minimum,
    splat,
    store,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import distances_to_four, fill_tile
from gpuclust.backends.records import FuzzySums
from gpuclust.backends.steps import fuzzy as steps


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
    for first in range(0, len(centers), 4):
        four = distances_to_four(tile, at, centers, first, False)
        for j in range(4):
            store(out, to + (first + j) * stride, four[j])
            nearest = minimum(four[j], nearest)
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


@kernel
def add_pulls(
    rows: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    m: float,
    sums: np.ndarray,
    tiles: np.ndarray,
    pulls: np.ndarray,
) -> float:
    """Add Σ w u^m (x − v) and, last, Σ w u^m to the (k, d + 1) `sums`, and return J.

    Summing differences from the centre keeps short float32 sums accurate however far out a cluster lies.
    """
    k, d, width = len(centers), rows.shape[1], lanes(rows)
    # Strides are odd numbers of vectors: powers of two would crowd a loop's reads into a few cache sets.
    pitch = d | 1
    chunk = len(tiles) // pitch
    stride = chunk + width
    objective = widen(splat(rows, 0))
    for start in range(0, len(rows), chunk):
        count = min(chunk, len(rows) - start)
        for first in range(0, count, width):
            fill_tile(rows, start + first, tiles, first * pitch)
            nearest, summed = _shares(tiles, first * pitch, centers, m, True, pulls, first, stride)
            factor = 1 / (summed * summed) if m == 2 else power(summed, -m)
            if len(weights):
                factor *= load_first(weights, start + first, count - first, rows)
            factor = where(lane_numbers(rows) < count - first, factor, 0)
            objective = fma(widen(nearest), widen(summed * factor), objective)
            for center in range(k):
                store(pulls, center * stride + first, load(pulls, center * stride + first) * factor)
        for f in range(0, d if d > 2 else 0, 4):
            for center in range(k):
                _pull_features(tiles, pitch, pulls, stride, count, centers, center, f, 4, sums)
        for center in range(k if d <= 2 else 0):
            _pull_features(tiles, pitch, pulls, stride, count, centers, center, 0, 2, sums)
        for center in range(k):
            pull = splat(rows, 0)
            for first in range(0, count, width):
                pull += load(pulls, center * stride + first)
            sums[center, d] += total(pull)
    return total(objective)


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


@steps.fuzzy_sums.ranges.on("numba")
def fuzzy_ranges(data: DenseSource, batch: np.ndarray, m: float) -> list[slice]:
    return center_ranges(data, 4 * batch.shape[1])


@steps.fuzzy_sums.on("numba")
def fuzzy_sums(block: Block, batch: np.ndarray, m: float) -> FuzzySums:
    (starts, k, d), width = batch.shape, lane_count(batch.dtype)
    # A chunk's tiles and pulls stay in the level 2 cache.
    chunk, sums = 2 * width * min(16, max(1, 2048 // (k + d))), np.zeros((starts, k, d + 1))
    buffers = scratch(chunk * (d | 1), batch.dtype), scratch((k + 3) * (chunk + width), batch.dtype)
    objectives = [
        add_pulls(block.rows, loop_weights(block), centers, float(m), own, *buffers)
        for centers, own in zip(read_only(batch), sums, strict=True)
    ]
    return FuzzySums.of_offsets(sums, batch, np.array(objectives))


@steps.fuzzy_memberships.on("numba")
def fuzzy_memberships(block: Block, out: np.ndarray, centers: np.ndarray, m: float) -> None:
    buffers = (
        scratch(size * lane_count(out.dtype), out.dtype) for size in (centers.shape[1], len(centers) + 3)
    )
    write_memberships(block.rows, read_only(centers), float(m), out, *buffers)
