"""FLAME's outliers: rows far sparser than their cluster, or those of the published rule."""

from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS, BasinStats
from gpuclust.algorithms.flame.counting import Sides, separation
from gpuclust.algorithms.flame.merging import LEAST_CONTACT, Hierarchy
from gpuclust.algorithms.flame.neighborhoods import DensityPeaks, Graph, denser_neighbors, mean_distances
from gpuclust.backends.steps.array_ops import (
    Array,
    bounds_of,
    deviation_of,
    mean_of,
    on_host,
    over_rows,
    picked,
    sums_by_group,
)

PUBLISHED_THRESHOLD = -2.0
_MODE = 0.25
"""The separation that a sparse group needs to be judged on its own. Patches of noise reach about 0."""
_SPARSER = 150.0
"""An outlier is this many times sparser than its cluster's dense quarter. Under 1% of a Gaussian is."""
_FALSE_SHARE = 0.2
"""Over background noise less will do, while Gaussian tails would explain under this share of the outliers."""
_TRIM = 3.0
"""Rows whose neighbours are this many times as far as the dense quarter's do not describe the cluster."""
_FENCE = 2.5
"""It also lies this many interquartile ranges out, as density varies far more in many dimensions.
A ratio of distances that makes an outlier in the plane makes one anywhere."""
_KNOT = 0.1
"""A far group is a knot of outliers if it has under this share of the rows of the group that it joins."""


@dataclass
class OutlierLimits:
    """A row is an outlier if its mean distance to `count` neighbours exceeds the limit of each of them."""

    count: int
    distance: Array
    """The limit of each distinct row."""

    def exceeded(self, distances: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        """Return whether each new row with these neighbours is an outlier."""
        limits = picked(self.distance, neighbors[:, : self.count])
        return mean_distances(distances, self.count) > limits.max(axis=1)


def published_outliers(graph: Graph, peaks: DensityPeaks, threshold: float) -> tuple[Array, OutlierLimits]:
    """Mark the rows less dense than all their neighbours, and than `threshold` deviations from the mean."""
    greatest = peaks.density.max()
    relative = peaks.density / greatest  # squares of the densities themselves could overflow
    least = mean_of(relative) + threshold * deviation_of(relative)
    is_outlier = relative < least
    rows = np.flatnonzero(is_outlier)
    is_outlier[rows] = denser_neighbors(graph.neighbors[rows, : peaks.count], rows, peaks.density).all(axis=1)
    limits = 1 / (greatest * np.minimum(relative, least)) if least > 0 else np.full_like(relative, np.inf)
    return is_outlier, OutlierLimits(peaks.count, limits)


def sparse_rows(
    graph: Graph, stats: BasinStats, hierarchy: Hierarchy, copies: Array | None, power: float
) -> tuple[Array, OutlierLimits]:
    """Mark the rows far sparser than their mode: a group that a valley parts from all denser ones.

    Background noise has no such valley, so it is compared with a cluster that it surrounds.
    """
    count = min(graph.neighbors.shape[1], MERGING_NEIGHBORS)
    sides = Sides.of(hierarchy, stats.length, copies)
    stands = separation(hierarchy, sides, sides.length.max(axis=0), stats) > _MODE
    mode = hierarchy.by_row(hierarchy.groups(np.flatnonzero(stands)))
    distance = mean_distances(graph.distances, count)
    # A row's copies are its nearest neighbours.
    crowded = distance if copies is None else distance * np.maximum(1 - (copies - 1) / count, 0)
    typical = np.ones_like(mode, bool)
    while True:
        least, fence = _limits(distance[typical], mode[typical], power, stats.dimension)
        is_outlier = crowded > np.maximum(fence, least)[mode]
        if np.mean(is_outlier) <= 1 / 2:
            break
        # Outliers are a minority. Where they would not be, they are the cluster, and surround a spike.
        typical &= is_outlier | (sums_by_group(mode, is_outlier) <= sums_by_group(mode) / 2)[mode]
    # Distances between unit rows are bounded, and a fence can lie beyond them all.
    limits = np.maximum(np.minimum(fence, np.where(is_outlier, 0.0, crowded).max()), least)
    return is_outlier, OutlierLimits(count, limits[mode])


def _limits(distance: Array, mode: Array, power: float, dimension: float) -> tuple[Array, Array]:
    """Return the distances beyond which each mode's rows are far sparser, and beyond its fence."""
    # Noise can make up much of a mode, so the quartiles are taken again without the clearly sparse rows.
    kept = distance <= _quartiles(distance, mode)[0][mode] * _TRIM ** (1 / power)
    dense, sparse = _quartiles(distance[kept], mode[kept])
    # Gaussian tails grow heavier with the dimension, so ratios of distances are also judged as in the plane.
    planar, every = power * min(dimension, 2), slice(None, None, max(1, len(mode) // 20_000))
    sparser = _outlying_ratio(np.maximum(distance[every] / dense[mode[every]], 1) ** -planar)
    # Ten neighbours understate a high dimension by far.
    least = dense * sparser ** (1 / (power * max(dimension, dimension**2 / 4)))
    # The quartiles of a small mode can lie close together by chance.
    spread = np.maximum(sparse / dense, np.median((sparse / dense)[mode[every]]))
    return least, dense * np.minimum(spread ** (1 + _FENCE), sparser ** (1 / planar))


def with_adjacent(graph: Graph, is_outlier: Array) -> Array:
    """Mark the outliers, and the rows that have one among their neighbours."""
    marked = is_outlier.copy()

    def mark(part: slice) -> None:
        found = is_outlier.take(graph.neighbors[part, :MERGING_NEIGHBORS])
        marked[part.start + np.flatnonzero(found) // found.shape[1]] = True

    over_rows(mark, graph.neighbors)
    return marked


def far_knots(
    hierarchy: Hierarchy, sides: Sides, undone: np.ndarray, copies: Array | None, dimension: float
) -> Array:
    """Mark the rows of small knots that lie far from the cluster which they would join."""
    larger = np.where(sides.mass[0] >= sides.mass[1], *sides.length)
    is_far = hierarchy.across - larger > np.log(_SPARSER) / min(dimension, 2)
    is_far &= hierarchy.contact < LEAST_CONTACT
    is_far[undone] = False
    if not is_far.any():
        return np.zeros_like(hierarchy.basin, bool)
    cluster, piece = hierarchy.groups(undone), hierarchy.groups(np.append(undone, np.flatnonzero(is_far)))
    mass = np.bincount(piece, on_host(sums_by_group(hierarchy.basin, copies)))[piece]
    largest = np.zeros(len(undone) + 1)
    np.maximum.at(largest, cluster, mass)
    return hierarchy.by_row(mass < _KNOT * largest[cluster])


def _outlying_ratio(densities: Array) -> float:
    """Return how many times sparser an outlier is, given densities relative to the dense quarter's.

    Those of a Gaussian in the plane are about uniform, so they serve as p-values for Benjamini and Hochberg.
    Their test runs at twice the level, so that it does not miss noise which lies close to the threshold.
    """
    ordered = np.sort(densities)
    is_excess = ordered < 2 * _FALSE_SHARE * np.arange(len(ordered), like=ordered) / len(ordered)
    return 2 / max(float(np.where(is_excess, ordered, 0.0).max()), 2 / _SPARSER)


def _quartiles(values: Array, group: Array) -> tuple[Array, Array]:
    """Return the lower and upper quartiles of positive values in each group, to 1 part in a million."""
    # Positive floats sort as their leading bits do, so one quick sort of integers serves.
    ordered = np.sort(group.astype(np.int64) << 32 | values.view(np.int64) >> 32)
    sizes = sums_by_group(group)
    starts = bounds_of(sizes)[:-1]
    lower, upper = ((ordered[starts + turn * (sizes - 1) // 4] << 32).view(np.float64) for turn in (1, 3))
    return lower, upper
