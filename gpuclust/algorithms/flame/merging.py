"""Merges FLAME's basins into a hierarchy, and chooses clusters from it. docs/flame.md explains the rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.flame.basins import BasinStats, Borders, Links
from gpuclust.algorithms.flame.neighborhoods import components

_LINK_CONTACT = 0.002
"""The contact of two parts that no edge joins: about that of one last neighbour in ten."""
_VALLEY = 5.0
"""How much a valley in the density counts against the contact across it."""
_TYPICAL_SIZE, _TYPICAL_CONTACT = 5.0, 0.75
_CHANCE, _CLEAR = 3.0, 22.0
"""Separations below the first arise inside any cluster, and beyond the second are no more convincing."""
_FADING = 2.0
_WHOLE = 4.5
"""The level that the data as a whole lives up to. It rises with the number of basins, as chance does."""


@dataclass
class Hierarchy:
    """Pairs of supporting objects that span them all, in the order in which they merge."""

    left: np.ndarray
    right: np.ndarray
    position: np.ndarray
    """An order of the supporting objects in which those that merge early lie together."""
    natural_count: int

    def groups(self, n_clusters: int) -> np.ndarray:
        """Return each supporting object's cluster, numbered in the order of their first objects."""
        merges = max(len(self.position) - n_clusters, 0)
        return components(self.left[:merges], self.right[:merges], len(self.position))


@dataclass
class _Round:
    """Disjoint merges."""

    sides: np.ndarray
    """(2, merges): the groups. The second becomes part of the first, which keeps its number."""
    affinity: np.ndarray
    """The least of this merge's and of those inside the two groups."""
    separation: np.ndarray


def build_hierarchy(stats: BasinStats, links: Links, basin: np.ndarray, power: float) -> Hierarchy:
    """Merge all basins, and count the clusters that stand out."""
    touching, n_basins = stats.borders, len(stats.size)
    borders = Borders(
        np.append(touching.left, basin[links.left]),
        np.append(touching.right, basin[links.right]),
        np.append(touching.contact, np.full(len(links.left), _LINK_CONTACT)),
        np.append(touching.length, _LINK_CONTACT * power * np.log(links.distance)),
    )
    rounds = list(_agglomerate(borders, stats))
    if not rounds:
        return Hierarchy(basin[:0], basin[:0], np.zeros(1, np.intp), 1)
    order = np.argsort(-np.concatenate([merges.affinity for merges in rounds]), kind="stable")
    left, right = np.concatenate([merges.sides for merges in rounds], axis=1)[:, order]
    return Hierarchy(left, right, _leaf_order(rounds, n_basins), _count_lasting(rounds, stats.mass))


def _agglomerate(borders: Borders, stats: BasinStats) -> Iterator[_Round]:
    """In each round, merge every two groups that are each other's first choice."""
    size, length, n_basins = stats.size.copy(), stats.length.copy(), len(stats.size)
    weakest, group = np.full(n_basins, np.inf), np.arange(n_basins)
    left, right, contact, across = borders.left, borders.right, borders.contact, borders.length
    # A cut through a curve does not grow with the pieces, but one through a surface does.
    growth = min(1.5 * (1 - 1 / stats.dimension), 0.75)
    while len(left):
        smaller, larger = np.minimum(size[left], size[right]), np.maximum(size[left], size[right])
        valleys = [across / contact - length[side] / size[side] for side in (left, right)]
        affinity = np.log(contact / (smaller * np.sqrt(larger))) - _VALLEY * (valleys[0] + valleys[1]) / 2
        mutual = _first_choices(left, right, affinity, n_basins)
        keeping, joining = sides = np.stack([left[mutual], right[mutual]])
        # Seen from the sparser side, a mere step in density is no valley.
        depth = np.minimum(*valleys)[mutual] * (stats.dimension / 2) ** 1.5
        expected = _TYPICAL_CONTACT * (smaller[mutual] / _TYPICAL_SIZE) ** growth
        separation = _VALLEY * depth + np.log(expected / contact[mutual])
        weakest[keeping] = np.minimum(affinity[mutual], weakest[sides].min(axis=0))
        yield _Round(sides, weakest[keeping], separation)

        size[keeping] += size[joining]
        length[keeping] += length[joining]
        group[joining] = keeping
        left, right = group[left], group[right]
        apart = np.flatnonzero(left != right)
        pairs = (np.minimum(left, right) * n_basins + np.maximum(left, right))[apart]
        pairs, pair = np.unique(pairs, return_inverse=True)
        contact, across = np.bincount(pair, contact[apart]), np.bincount(pair, across[apart])
        left, right = np.divmod(pairs, n_basins)


def _first_choices(left: np.ndarray, right: np.ndarray, affinity: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the pairs that have the greatest affinity of both their groups, the first on a tie."""
    best, choice, pairs = np.full(n_groups, -np.inf), np.full(n_groups, len(left)), np.arange(len(left))
    for side in (left, right):
        np.maximum.at(best, side, affinity)
    for side in (left, right):
        tops = pairs[affinity == best[side]]
        np.minimum.at(choice, side[tops], tops)
    return pairs[(choice[left] == pairs) & (choice[right] == pairs)]


def _count_lasting(rounds: list[_Round], mass: np.ndarray) -> int:
    """Return the number of disjoint groups that have the greatest sum of mass × life.

    A group lives from its level, the greatest separation inside it, to the level of the group that it joins.
    """
    mass, level = mass.copy(), np.full(len(mass), _CHANCE)
    of_parts, n_parts = np.zeros(len(mass)), np.ones(len(mass), np.intp)
    for merges in rounds:
        sides, merged = merges.sides, merges.sides[0]
        total = mass[sides].sum(axis=0)
        # A separation that concerns a small part says little about a much larger whole.
        inherited = (level[sides] + _FADING * np.log(mass[sides] / total)).max(axis=0)
        own = merges.separation + _FADING * np.log(2 * mass[sides].min(axis=0) / total)
        new_level = np.maximum(own, inherited).clip(_CHANCE, _CLEAR)
        whole = mass[sides] * _life(level[sides], new_level)
        n_parts[merged] = np.where(whole >= of_parts[sides], 1, n_parts[sides]).sum(axis=0)
        of_parts[merged] = np.maximum(whole, of_parts[sides]).sum(axis=0)
        mass[merged], level[merged] = total, new_level
    root = rounds[-1].sides[0, 0]
    whole = mass[root] * _life(level[root], _WHOLE + math.log(len(mass)) / 2)
    return 1 if whole >= of_parts[root] else int(n_parts[root])


def _life(level: np.ndarray, until: np.ndarray | float) -> np.ndarray:
    return np.log(np.maximum(until / level, 1))


def _leaf_order(rounds: list[_Round], n_basins: int) -> np.ndarray:
    count, position = np.ones(n_basins, np.intp), np.zeros(n_basins, np.intp)
    for keeping, joining in (merges.sides for merges in rounds):
        position[joining] = count[keeping]
        count[keeping] += count[joining]
    for keeping, joining in (merges.sides for merges in reversed(rounds)):
        position[joining] += position[keeping]
    return position
