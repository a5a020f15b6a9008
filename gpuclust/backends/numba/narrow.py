"""The fuzzy step for m = 2 and rows of up to `NARROW` features, which stay in registers.

Each width is compiled by itself. It reaches a loop as the length of the tuple `narrow`.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuclust.backends.numba.jit import helper, inlined
from gpuclust.backends.numba.simd import (
    fma,
    item,
    lane_numbers,
    lanes,
    load,
    load_first,
    loader,
    maximum,
    minimum,
    per_line,
    prefetch,
    splat,
    store,
    total,
    where,
    widen,
)
from gpuclust.backends.numba.vectors import Vector, shuffle


@intrinsic
def _deinterleaved(typing: Any, rows: Any, offset: Any, count: Any, narrow: Any) -> Any:
    """Return a vector for each feature, from up to `count` values at a flat offset. Other lanes are 0."""
    d, vector = len(narrow), Vector(rows.dtype)
    block = Vector(rows.dtype, vector.count * d)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
        ragged = builder.icmp_signed("<", values[2], values[2].type(block.count))
        with builder.if_else(ragged, likely=False) as branches:
            for branch, masked in zip(branches, (True, False), strict=True):
                with branch:
                    flat = loader(rows, block, masked)(context, builder, signature, values)
                    features = [shuffle(builder, flat, flat, range(f, block.count, d)) for f in range(d)]
                    builder.store(context.make_tuple(builder, signature.return_type, features), result)
        return builder.load(result)

    return types.UniTuple(vector, d)(rows, types.intp, types.intp, narrow), generate


@inlined
def _write_shares(
    rows: np.ndarray,
    first: int,
    weights: np.ndarray,
    centers: np.ndarray,
    out: np.ndarray,
    at: int,
    narrow: Any,
) -> Any:
    """Write a tile's features, 1 / Σ s, weights and each centre's share s. Return the rows' terms of J.

    A share is `unit` over a squared distance, which needs no search for the nearest centre first. Squares
    are kept between `floor` and `ceiling`, beyond those of working values, so that shares and their sum are
    normal numbers. A row on several centres is then shared equally among them.
    """
    d, width, count, summed = len(narrow), lanes(rows), len(rows) - first, splat(rows, 0)
    floor, ceiling, unit = (
        (2.0**-124, 2.0**104, 2.0**-16) if per_line(rows) == 16 else (2.0**-1000, 2.0**900, 1.0)
    )
    for line in range(0, d * width, per_line(rows)):
        prefetch(rows, first * d + 64 * per_line(rows) + line)
    features = _deinterleaved(rows, first * d, count * d, narrow)
    for f in range(d):
        store(out, at + f * width, features[f])
    for center in range(len(centers)):
        square = splat(rows, floor)
        for f in range(d):
            gap = features[f] - item(centers, center * d + f)
            square = fma(gap, gap, square)
        share = unit / minimum(square, ceiling)
        store(out, at + (d + 2 + center) * width, share)
        summed += share
    factor, weight = 1 / summed, splat(rows, 1)
    if len(weights):
        weight = load_first(weights, first, count, rows)
    elif count < width:
        weight = where(lane_numbers(rows) < count, weight, 0)
    store(out, at + d * width, factor)
    store(out, at + (d + 1) * width, weight)
    return maximum(widen(factor) * unit - floor, 0) * widen(weight)


@helper
def add_narrow_pulls(
    rows: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    sums: np.ndarray,
    spare: np.ndarray,
    narrow: Any,
) -> float:
    """Do `fuzzy.add_pulls`, on as many tiles at a time as `spare` has room for."""
    d, width, objective = len(narrow), lanes(rows), widen(splat(rows, 0))
    pitch = (d + 2 + len(centers)) * width
    chunk = len(spare) // pitch * width
    for start in range(0, len(rows), chunk):
        filled = 0
        for first in range(start, min(start + chunk, len(rows)), width):
            objective += _write_shares(rows, first, weights, centers, spare, filled, narrow)
            filled += pitch
        for center in range(len(centers)):
            a = b = c = e = weight = splat(rows, 0)
            for at in range(0, filled, pitch):
                membership = load(spare, at + (d + 2 + center) * width) * load(spare, at + d * width)
                pull = membership * membership * load(spare, at + (d + 1) * width)
                weight, a = weight + pull, fma(pull, load(spare, at) - item(centers, center * d), a)
                if d > 1:
                    b = fma(pull, load(spare, at + width) - item(centers, center * d + 1), b)
                if d > 2:
                    c = fma(pull, load(spare, at + 2 * width) - item(centers, center * d + 2), c)
                if d > 3:
                    e = fma(pull, load(spare, at + 3 * width) - item(centers, center * d + 3), e)
            four = a, b, c, e
            for f in range(d):
                sums[center, f] += total(four[f])
            sums[center, d] += total(weight)
    return total(objective)
