"""Merges FLAME's basins into a hierarchy. docs/flame.md explains the rule."""

from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.flame.basins import TRACE_CONTACT, BasinStats, Borders
from gpuclust.algorithms.flame.links import Links
from gpuclust.backends.steps.array_ops import Array, beside, components, on_host, picked, sums_by_group

_VALLEY = 5.0
"""How much a valley in the density counts against the contact across it."""
LEAST_CONTACT = 0.02
"""The weight of one last neighbour. Groups with less contact do not touch, and only distance ranks them."""


@dataclass
class Hierarchy:
    """The merges that make one group of all basins, in order. Their arrays have an entry a merge."""

    basin: Array
    """Each row's basin."""
    sides: np.ndarray
    """(2, merges): the groups. The second becomes part of the first, which keeps its number."""
    ends: np.ndarray
    """(2, merges): the two basins, one of each group, that touch most."""
    contact: np.ndarray
    across: np.ndarray
    """The mean log length of the edges between the groups."""
    rounds: list[slice]
    """Runs of merges that share no group."""

    def sums(self, per_row: Array) -> np.ndarray:
        """Return the sums of some values on both sides of each merge."""
        totals, sums = on_host(sums_by_group(self.basin, per_row)), np.empty(self.sides.shape)
        for merges in self.rounds:
            sums[:, merges] = totals[self.sides[:, merges]]
            totals[self.sides[0, merges]] += sums[1, merges]
        return sums

    def groups(self, undone: np.ndarray) -> np.ndarray:
        """Return each basin's group without these merges. Any other merge joins the groups of its `ends`."""
        left, right = np.delete(self.ends, undone, axis=1)
        return components(left, right, len(self.contact) + 1)

    def by_row(self, per_basin: np.ndarray) -> Array:
        """Give each row its basin's entry."""
        return beside(self.basin, per_basin)[self.basin]

    def positions(self) -> np.ndarray:
        """Return each basin's place in an order where those that merge early lie together."""
        count, position = np.ones(len(self.contact) + 1, np.intp), np.zeros(len(self.contact) + 1, np.intp)
        for keeping, joining in (self.sides[:, merges] for merges in self.rounds):
            position[joining] = count[keeping]
            count[keeping] += count[joining]
        for keeping, joining in (self.sides[:, merges] for merges in reversed(self.rounds)):
            position[joining] += position[keeping]
        return position


def affinity(contact: np.ndarray, depth: np.ndarray, sizes: np.ndarray, dimension: float) -> np.ndarray:
    """Return how readily two groups of these `sizes` merge across a valley of this `depth`."""
    # The larger group counts as its surface does.
    return (
        np.log((contact + LEAST_CONTACT) / (np.minimum(*sizes) * np.maximum(*sizes) ** (1 - 1 / dimension)))
        - _VALLEY * depth
    )


def build_hierarchy(stats: BasinStats, links: Links, power: float) -> Hierarchy:
    """Merge all basins. In each round, every two groups that are each other's first choice merge."""
    basin, touching = stats.peaks.basin, stats.borders
    size, length = stats.totals()
    size, n_basins, group = size.astype(np.float64), len(size), np.arange(len(size))
    borders = Borders(
        np.append(touching.left, picked(basin, links.left)),
        np.append(touching.right, picked(basin, links.right)),
        np.append(touching.contact, np.full(len(links.left), TRACE_CONTACT)),
        np.append(touching.length, TRACE_CONTACT * power * np.log(links.distance)),
    )
    order = np.argsort(-borders.contact, kind="stable")
    ends = np.stack([borders.left, borders.right]).astype(np.intp)[:, order]
    pairs, contact, across, widest = (
        ends,
        borders.contact[order],
        borders.length[order],
        np.arange(len(order)),
    )
    merged, rounds = [(pairs[:, :0], pairs[:, :0], contact[:0], across[:0])], [slice(0, 0)]
    while len(contact):
        depth = across / contact - (length / size).take(pairs).mean(axis=0)
        mutual = _first_choices(pairs, affinity(contact, depth, size.take(pairs), stats.dimension), n_basins)
        keeping, joining = sides = pairs[:, mutual]
        merged.append((sides, ends[:, widest[mutual]], contact[mutual], across[mutual] / contact[mutual]))
        rounds.append(slice(rounds[-1].stop, rounds[-1].stop + len(mutual)))

        size[keeping] += size[joining]
        length[keeping] += length[joining]
        group[joining] = keeping
        left, right = group.take(pairs)
        apart = np.flatnonzero(left != right)
        keys = (np.minimum(left, right) * n_basins + np.maximum(left, right))[apart]
        keys, pair = np.unique(keys, return_inverse=True)
        contact, across = np.bincount(pair, contact[apart]), np.bincount(pair, across[apart])
        candidates, widest = widest[apart], np.full(len(keys), len(order))
        np.minimum.at(widest, pair, candidates)
        pairs = np.stack(np.divmod(keys, n_basins))
    sides, ends, contact, across = (np.concatenate(column, axis=-1) for column in zip(*merged, strict=True))
    return Hierarchy(basin, sides, ends, contact, across, rounds)


def _first_choices(pairs: np.ndarray, score: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the pairs that have the greatest score of both their groups, the first on a tie."""
    best, choice, numbers = np.full(n_groups, -np.inf), np.full(n_groups, len(score)), np.arange(len(score))
    for side in pairs:
        np.maximum.at(best, side, score)
    for side in pairs:
        tops = numbers[score == best[side]]
        np.minimum.at(choice, side[tops], tops)
    return numbers[(choice.take(pairs) == numbers).all(axis=0)]
