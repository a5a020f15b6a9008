"""Chooses the merges to undo: how many clusters stand out, and which are best for a given number."""

import math
from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS, BasinStats
from gpuclust.algorithms.flame.merging import Hierarchy, affinity
from gpuclust.backends.steps.array_ops import Array

_CONTACT_NOISE = 1.4
"""Chance alone takes about this much contact from a border, so none at all is little better evidence."""
_RIVALS, _CHANCE_GAP, _ALLOWANCE = 0.27, 0.4, 0.5
"""The separation that one cloud reaches by chance. It rises with the number of groups as small as this one,
and with the widest gap among all the rows, which matters most in few dimensions."""
_FAINT, _CLEAR = -1.2, 4.2
"""Separations below the first lie inside any cluster, and beyond the second are no more convincing."""
_MODULARITY, _RESOLUTION = 1.8, 0.25
"""Valleys fade as dimensions are added, so modularity gains a say. A low resolution favours broad groups."""
_CRUMB = 0.25
"""A group with less than this share of the mean cluster's rows is a crumb."""


@dataclass
class Sides:
    """Both groups of each merge, as (2, merges) arrays."""

    size: np.ndarray
    """Distinct rows."""
    mass: np.ndarray
    """Rows with their copies."""
    length: np.ndarray
    """The mean log length of the group's edges."""

    @classmethod
    def of(
        cls, hierarchy: Hierarchy, length: Array, copies: Array | None, counted: Array | None = None
    ) -> "Sides":
        """Sum the rows that are `counted`. The others weigh just enough to leave no group empty."""
        weights = np.ones_like(length) if counted is None else np.maximum(counted, 1e-9, dtype=np.float64)
        size = hierarchy.sums(weights)
        mass = size if copies is None else hierarchy.sums(weights * copies)
        return cls(size, mass, hierarchy.sums(weights * length) / size)


def separation(hierarchy: Hierarchy, sides: Sides, within: np.ndarray, stats: BasinStats) -> np.ndarray:
    """Return how many times emptier than by chance each merge's border is, in logs. Above 0 is significant.

    A border is empty for a valley below the density of edges `within`, or for lack of contact.
    """
    dimension = stats.dimension
    smaller, n_rows = sides.size.min(axis=0), sides.size[:, -1:].sum()
    # A cut through an even cloud grows as a surface does with its volume.
    lacking = (1 - 1 / dimension) * np.log(smaller / MERGING_NEIGHBORS) - np.log(
        hierarchy.contact / _CONTACT_NOISE + 1
    )
    rivals = sides.mass[:, -1:].sum() / (2 * sides.mass.min(axis=0))
    chance = _RIVALS * np.log(rivals) + _CHANCE_GAP * math.log(max(n_rows, 1)) / dimension - _ALLOWANCE
    # Densities scatter less among evenly spaced rows, so a valley there tells more.
    found = dimension * math.sqrt(stats.evenness) * (hierarchy.across - within) + lacking - chance
    # Fewer rows than a neighbourhood have no density of their own.
    return np.where(sides.mass.min(axis=0) < MERGING_NEIGHBORS, -np.inf, found)


def choose_cuts(hierarchy: Hierarchy, sides: Sides, stats: BasinStats, n_clusters: int | None) -> np.ndarray:
    """Return the merges to undo for so many clusters, or else for those that stand out."""
    smaller, depth = sides.mass.min(axis=0), hierarchy.across - sides.length.mean(axis=0)
    weakness = np.log(smaller) - affinity(hierarchy.contact, depth, sides.size, stats.dimension)
    order = np.argsort(-weakness, kind="stable")
    standing = _standing_out(hierarchy, sides, stats, order)
    n_cuts = len(standing) if n_clusters is None else n_clusters - 1
    # Of the groups that stand out, crumbs come last, and the largest of them first.
    is_crumb = smaller[standing] < _CRUMB * sides.mass[:, -1:].sum() / (n_cuts + 1)
    standing = standing[np.argsort(np.where(is_crumb, -smaller[standing], -np.inf), kind="stable")]
    return np.append(standing, order[~np.isin(order, standing)])[:n_cuts]


def _standing_out(hierarchy: Hierarchy, sides: Sides, stats: BasinStats, order: np.ndarray) -> np.ndarray:
    """Return the first merges in this `order` that differ most from the rest, if one is significant."""
    separations = separation(hierarchy, sides, sides.length.mean(axis=0), stats)
    order = order[np.isfinite(separations[order])]
    if not len(order):
        return order
    pairs = 2 * sides.mass.prod(axis=0) / sides.mass[:, -1].sum() ** 2
    gains = pairs - hierarchy.contact / sides.size[:, -1].sum() / _RESOLUTION
    modularity = _MODULARITY * (math.sqrt(stats.dimension) - 1) * np.cumsum(gains[order])
    best = order[: np.argmax(_contrast(separations[order]) + modularity) + 1]
    return best if separations[best].max() > 0 else best[:0]


def _contrast(separations: np.ndarray) -> np.ndarray:
    """For each number of cuts from 1 on, return their mean separation less the greatest that is left."""
    held = separations.clip(_FAINT, _CLEAR)
    left = np.maximum.accumulate(np.append(held[1:], _FAINT)[::-1])[::-1]
    cuts = np.arange(1, len(held) + 1)
    # Faint borders are believed in numbers, so a few must clear a higher floor.
    return np.cumsum(held) / cuts - np.maximum(left, _FAINT * cuts / (cuts + 2))
