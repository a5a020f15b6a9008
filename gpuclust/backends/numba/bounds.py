"""Skips distances that cannot change a label, with the bounds of Yinyang k-means (Hamerly's, for one group).

Centres are split into groups of whole tiles. Each row keeps an upper bound on the distance to its centre
and, per group, a lower bound on the distance to that group's other centres. Every bound is widened by more
than the rounding of a distance, so the labels are those of a full search, bit for bit.
"""

from typing import Any

import numpy as np

from gpuclust.backends.dense import read_only
from gpuclust.backends.numba.jit import inlined, kernel, scratch
from gpuclust.backends.numba.nearest import keep_two
from gpuclust.backends.numba.probing import ProbedBounds
from gpuclust.backends.numba.simd import (
    bits,
    item,
    lane_count,
    lanes,
    least,
    load,
    lowest_bit,
    minimum,
    splat,
    store,
    where,
)
from gpuclust.backends.numba.tiles import distances_to, tiled
from gpuclust.host.screen import distance_rounding, paired_squares


@inlined
def _search_group(
    rows: np.ndarray, queue: np.ndarray, at: int, tiles: np.ndarray, numbers: np.ndarray, group: int
) -> Any:
    """Return, for four queued rows, each lane's two least squared distances and the number of the nearer."""
    far = splat(rows, np.inf)
    a = b = c = e = (far, far, far)
    size = numbers.shape[1]
    queued = item(queue, at), item(queue, at + 1), item(queue, at + 2), item(queue, at + 3)
    for first in range(group * size, (group + 1) * size, lanes(rows)):
        four = distances_to(tiles, first * rows.shape[1], rows, queued, False)
        names = load(numbers, first)
        a, b = keep_two(a, four[0], names), keep_two(b, four[1], names)
        c, e = keep_two(c, four[2], names), keep_two(e, four[3], names)
    return a, b, c, e


@kernel
def _nearest_bounded(
    rows: np.ndarray,
    tiles: np.ndarray,
    numbers: np.ndarray,
    group_of: np.ndarray,
    drift: np.ndarray,
    group_drift: np.ndarray,
    slack: float,
    labels: np.ndarray,
    bounds: np.ndarray,
    work: np.ndarray,
    queue: np.ndarray,
) -> int:
    """Update `labels` and `bounds`, and return how many times a row searched a group.

    For each tile of rows, `bounds` holds a vector of lower bounds a group, and then the upper bounds.
    """
    searches = 0
    width, groups, chunk = lanes(rows), len(numbers), len(work) // 2
    stride, above = (groups + 1) * width, groups * width
    for start in range(0, len(rows), chunk):
        stop = min(start + chunk, len(rows))
        # work holds each row's least squared distance so far, then its group: -1 if its label is safe.
        for first in range(start, stop, width):
            at, own = first // width * stride, chunk + first - start
            for lane in range(width):
                label = item(labels, min(first + lane, stop - 1))
                work[own + lane], work[first - start + lane] = item(group_of, label), item(drift, label)
            upper = (load(bounds, at + above) + load(work, first - start)) * (1 + slack)
            store(bounds, at + above, upper)
            nearest_other = splat(rows, np.inf)
            for group in range(groups):
                lower = (load(bounds, at + group * width) - item(group_drift, group)) * (1 - slack)
                store(bounds, at + group * width, lower)
                nearest_other = minimum(lower, nearest_other)
            store(work, own, where(nearest_other > upper, -1, load(work, own)))
            store(work, first - start, splat(rows, np.inf))
        # A row's own group goes first: it tightens the upper bound that rules out the others.
        for turn in range(2 * groups):
            group, queued = turn % groups, 0
            for first in range(start, stop, width):
                at, own_group = first // width * stride, load(work, chunk + first - start)
                open_lanes = bits(own_group == group)
                if turn >= groups:
                    near = load(bounds, at + group * width) <= load(bounds, at + above)
                    open_lanes = bits(near & (own_group >= 0)) & ~open_lanes
                open_lanes &= (1 << min(width, stop - first)) - 1
                while open_lanes:
                    queue[queued] = first + lowest_bit(open_lanes)
                    queued += 1
                    open_lanes &= open_lanes - 1
            searches += queued
            for spare in range(3):
                queue[queued + spare] = start
            for position in range(0, queued, 4):
                found = _search_group(rows, queue, position, tiles, numbers, group)
                for offset in range(4):
                    if position + offset >= queued:
                        break
                    row = item(queue, position + offset)
                    at = row // width * stride + row % width
                    best, second, names = found[offset]
                    square, before = least(best), item(work, row - start)
                    if square <= before:
                        name = least(where(best == square, names, np.inf))
                        if square < before or name < item(labels, row):
                            rival = at + item(group_of, item(labels, row)) * width
                            bounds[rival] = min(item(bounds, rival), np.sqrt(before))
                            labels[row], work[row - start], bounds[at + above] = name, square, np.sqrt(square)
                            square = least(where(names == name, second, best))
                    bounds[at + group * width] = np.sqrt(square)
    return searches


def _grouped(centers: np.ndarray, size: int) -> np.ndarray:
    """Return (groups, size) numbers, padded with k. A group is the outermost free centre and its nearest."""
    k = len(centers)
    members = np.full((-(-k // size), size), k)
    left = np.arange(k)
    outwardness = paired_squares(centers, centers.mean(axis=0))
    for group in members:
        order = paired_squares(centers[left], centers[left[outwardness[left].argmax()]]).argsort(
            kind="stable"
        )
        group[: min(size, len(left))], left = np.sort(left[order[:size]]), left[order[size:]]
    return members


class Bounds(ProbedBounds):
    """The groups of one start's centres."""

    def __init__(self, centers: np.ndarray, most_groups: int) -> None:
        (k, d), width, self.centers = centers.shape, lane_count(centers.dtype), centers
        self._set_members(_grouped(centers, width * -(-k // (width * most_groups))))
        self.slack, (groups, size) = distance_rounding(d, centers.dtype), self.members.shape
        # A chunk of rows stays in the level 2 cache while the groups pass by.
        self.chunk = min(1024, max(128, (1 << 19) // (d * centers.itemsize))) // width * width
        self.group_search = size * (1.3 * d + 4) / width + 50 + d * centers.itemsize / 6 / groups
        super().__init__(centers.dtype, [0] * groups + [np.inf], groups * self.group_search)

    def renumber(self, order: np.ndarray) -> None:
        self.centers = self.centers[order]
        self._set_members(np.sort(np.append(order.argsort(), len(order))[self.members], axis=1))

    def move_to(self, centers: np.ndarray) -> None:
        k, dtype = len(centers), centers.dtype
        drift = np.zeros(k + 1, dtype)
        drift[:k] = np.sqrt(paired_squares(centers, self.centers)) * (1 + self.slack)
        self.centers, self.drift, self.group_drift = centers, drift, drift[self.members].max(axis=1)
        arranged = centers.take(self.members.ravel(), axis=0, mode="clip")
        arranged[self.members.ravel() == k] = np.inf
        self.tiles = tiled(read_only(arranged))

    def _search(self, rows: np.ndarray, labels: np.ndarray, values: np.ndarray) -> float:
        work, queue = scratch(2 * self.chunk, rows.dtype), np.empty(self.chunk + 3, np.int64)
        centers = self.tiles, self.numbers, self.group_of, self.drift, self.group_drift
        return self.group_search * _nearest_bounded(rows, *centers, self.slack, labels, values, work, queue)

    def _set_members(self, members: np.ndarray) -> None:
        self.members, self.numbers = members, members.astype(self.centers.dtype)
        self.group_of = np.empty(len(self.centers) + 1, np.int32)
        self.group_of[members] = np.arange(len(members))[:, None]
