"""The steps of DBCV, on compiled loops. The queries are the tiles."""

import numpy as np

from gpuclust.backends.numba.jit import kernel, scratch
from gpuclust.backends.numba.power import power as raised
from gpuclust.backends.numba.simd import (
    bits,
    item,
    lane_count,
    lanes,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
    store_first,
    where,
    widen,
)
from gpuclust.backends.numba.tiles import distances_to, distances_to_four, fill_tile, tiled
from gpuclust.backends.steps import reachability as steps

_STRETCH = 256
"""Rows between two updates of the least distance, each of which rescales the sum."""


@kernel
def _sum_closeness(
    queries: np.ndarray,
    rows: np.ndarray,
    manhattan: bool,
    power: float,
    tile: np.ndarray,
    held: np.ndarray,
    out: np.ndarray,
) -> None:
    width = lanes(rows)
    for first in range(0, len(queries), width):
        fill_tile(queries, first, tile, 0)
        nearest, summed = splat(rows, np.inf), widen(splat(rows, 0))
        for start in range(0, len(rows), _STRETCH):
            size, before, part = min(_STRETCH, len(rows) - start), nearest, splat(rows, 0)
            for at in range(0, size, 4):
                four = distances_to_four(tile, 0, rows, start + at, manhattan)
                for j in range(4):
                    distance = where(four[j] > 0, four[j], np.inf)
                    nearest = minimum(distance, nearest)
                    store(held, (at + j) * width, distance)
            finite = where(nearest < np.inf, nearest, 0)
            for at in range(size):
                ratio = finite / load(held, at * width)
                part += ratio if power == 1 else raised(ratio, power)
            summed = summed * raised(widen(finite) / widen(before), power) + widen(part)
        store_first(out, first, nearest, len(queries) - first)
        store_first(out, len(queries) + first, summed, len(queries) - first)


@kernel
def _find_reach(
    queries: np.ndarray,
    rows: np.ndarray,
    core: np.ndarray,
    manhattan: bool,
    tile: np.ndarray,
    out: np.ndarray,
) -> None:
    for first in range(0, len(queries), lanes(rows)):
        fill_tile(queries, first, tile, 0)
        nearest = splat(rows, np.inf)
        for at in range(0, len(rows), 4):
            four = distances_to_four(tile, 0, rows, at, manhattan)
            for j in range(4):
                nearest = minimum(maximum(four[j], item(core, min(at + j, len(rows) - 1))), nearest)
        store_first(out, first, nearest, len(queries) - first)


@kernel
def _join_rows(
    rows: np.ndarray,
    tiles: np.ndarray,
    state: np.ndarray,
    parent: np.ndarray,
    names: np.ndarray,
    steps: int,
    manhattan: bool,
) -> None:
    """`state` is padded rows of core distances, weights, and the weights with which rows have joined.

    A row that has joined gets an infinite core distance and weight, so that no edge is better.
    """
    (n, d), width, padded = rows.shape, lanes(rows), state.shape[1]
    lightest = splat(rows, np.inf)
    for first in range(0, n, width):
        lightest = minimum(load(state, padded + first), lightest)
    for _ in range(steps):
        new, weight = 0, least(lightest)
        while bits(load(state, padded + new) == weight) == 0:
            new += width
        new += lowest_bit(bits(load(state, padded + new) == weight))
        own_core, lightest = state[0, new], splat(rows, np.inf)
        state[0, new], state[1, new], state[2, new] = np.inf, np.inf, weight
        for first in range(0, n, width):
            distances = distances_to(tiles, first * d, rows, (new,), manhattan)[0]
            reach, best = (
                maximum(maximum(distances, own_core), load(state, first)),
                load(state, padded + first),
            )
            hits = bits((reach <= best) & (reach < np.inf))
            if hits:
                lighter = bits(reach < best)
                while hits:
                    row = first + lowest_bit(hits)
                    if lighter >> (row - first) & 1 or names[new] < parent[row]:
                        parent[row] = names[new]
                    hits &= hits - 1
                best = minimum(reach, best)
                store(state, padded + first, best)
            lightest = minimum(best, lightest)


def _tile_for(rows: np.ndarray, features: int) -> np.ndarray:
    return scratch(lane_count(rows.dtype) * features, rows.dtype)


@steps.piece_rows.on("numba")
def piece_rows(n: int, d: int) -> int:
    return max(64, 200_000_000 // (n * (d + 20)))


@steps.closeness.on("numba")
def closeness(queries: np.ndarray, rows: np.ndarray, manhattan: bool, power: float) -> np.ndarray:
    out = np.empty((2, len(queries)))
    _sum_closeness(
        queries, rows, manhattan, power, _tile_for(rows, rows.shape[1]), _tile_for(rows, _STRETCH), out
    )
    return out


@steps.least_reach.on("numba")
def least_reach(
    queries: np.ndarray, rows: np.ndarray, core: np.ndarray, skipped: slice, manhattan: bool
) -> np.ndarray:
    out, tile = np.empty((2, len(queries))), _tile_for(rows, rows.shape[1])
    for side, found in zip((slice(skipped.start), slice(skipped.stop, None)), out, strict=True):
        _find_reach(queries, rows[side], core[side], manhattan, tile, found)
    return out.min(axis=0)


@steps.grow_tree.on("numba")
def grow_tree(
    rows: np.ndarray,
    core: np.ndarray,
    weight: np.ndarray,
    parent: np.ndarray,
    names: np.ndarray,
    steps: int,
    manhattan: bool,
) -> np.ndarray:
    n = len(rows)
    state = np.full((3, n + -n % lane_count(rows.dtype)), np.inf, rows.dtype)
    state[0, :n], state[1, :n] = core, weight
    _join_rows(rows, tiled(rows), state, parent, names, steps, manhattan)
    weight[:] = state[1:, :n].min(axis=0)
    return state[2, :n] < np.inf
