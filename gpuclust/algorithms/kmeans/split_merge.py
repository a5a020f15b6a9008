"""Adds centres where a split saves the most SSE, and removes them where a merge costs the least."""

from dataclasses import dataclass

import numpy as np

from gpuclust.algorithms.kmeans.clusters import Clusters, nearest_centers
from gpuclust.backends.source import Source
from gpuclust.backends.steps.regrouping import cut_clusters
from gpuclust.host.screen import paired_squares, squared_norms

_PARTNERS = 4
"""The nearest centres with which a cluster may merge."""
_LEAST_SHARE = 1e-9
"""A side with less of its cluster's weight is the rounding of a difference."""


@dataclass
class Splits:
    """The better of each cluster's two cuts, as sums of weighted offsets from its centre and of weights."""

    side: np.ndarray
    whole: np.ndarray
    gain: np.ndarray
    """The SSE that it saves, which is 0 for a cluster of equal rows."""

    @classmethod
    def of(cls, data: Source, clusters: Clusters) -> "Splits":
        """Cut every cluster."""
        cuts = data.run(cut_clusters, clusters.labels, clusters.centers)
        half, far = (_gain(side, cuts.whole) for side in (cuts.half, cuts.far))
        cuts.half[far > half] = cuts.far[far > half]
        return cls(cuts.half, cuts.whole, np.maximum(half, far))


def _gain(side: np.ndarray, whole: np.ndarray) -> np.ndarray:
    share = np.divide(side[:, -1], whole[:, -1], out=np.zeros(len(side)), where=whole[:, -1] > 0)
    excess = squared_norms(side[:, :-1] - share[:, None] * whole[:, :-1])
    proper = (share > 0) & (share < 1 - _LEAST_SHARE)
    return np.divide(excess, side[:, -1] * (1 - share), out=np.zeros(len(side)), where=proper)


def split(data: Source, clusters: Clusters, splits: Splits, chosen: np.ndarray) -> Clusters:
    """Split the `chosen` clusters. The new centres follow the old ones, in that order."""
    sides = splits.side[chosen], splits.whole[chosen] - splits.side[chosen]
    new, old = (
        data.space.centers_from_means(clusters.centers[chosen] + s[:, :-1] / s[:, -1:]) for s in sides
    )
    centers, weight = np.concatenate([clusters.centers, new]), np.append(clusters.weight, sides[0][:, -1])
    centers[chosen], weight[chosen] = old, sides[1][:, -1]
    renumbered = np.arange(len(clusters.centers))[:, None].repeat(2, axis=1)
    renumbered[chosen, 1] = range(len(clusters.centers), len(centers))
    return Clusters(centers, weight, clusters.labels, clusters.sse, renumbered)


def merge_costs(data: Source, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's possible partners, and the SSE that merging with each adds (Ward's criterion)."""
    centers, per_weight = clusters.centers, 1 / np.maximum(clusters.weight, 1e-300)
    partners = nearest_centers(data, centers, _PARTNERS) if clusters.nearest is None else clusters.nearest
    partners = partners[:, :_PARTNERS]
    squares = np.column_stack([paired_squares(centers, centers[others]) for others in partners.T])
    return partners, squares / (per_weight[:, None] + per_weight[partners])


def merge(data: Source, clusters: Clusters, k: int, protected: int = 0) -> Clusters:
    """Merge the cheapest pairs until `k` clusters are left, sparing the last `protected` ones if possible."""
    while len(clusters.centers) > k:
        (partners, costs), target = merge_costs(data, clusters), np.arange(len(clusters.centers))
        firsts, ranks = np.divmod(costs.argsort(axis=None, kind="stable"), partners.shape[1])
        # A merge outdates the costs around it, so only a small share of the clusters merge at a time.
        wanted, taken = min(len(target) - k, 1 + len(target) // 8), set[int]()
        for a, b in zip(firsts.tolist(), partners[firsts, ranks].tolist(), strict=True):
            if a not in taken and b not in taken and max(a, b) < len(target) - protected:
                taken |= {a, b}
                target[b] = a
                if len(taken) == 2 * wanted:
                    break
        clusters, protected = _joined(data, clusters, target), protected if taken else 0
    return clusters


def _joined(data: Source, clusters: Clusters, target: np.ndarray) -> Clusters:
    """Join each cluster to its `target`, which is its own number if it is kept."""
    kept = target == np.arange(len(target))
    centers, into = clusters.centers.copy(), target[~kept]
    ours, theirs = (np.maximum(clusters.weight[side], 1e-300)[:, None] for side in (into, ~kept))
    centers[into] = data.space.centers_from_means(
        centers[into] + (centers[~kept] - centers[into]) * (theirs / (ours + theirs))
    )
    numbers = (kept.cumsum() - 1)[target]
    renumbered = (
        np.column_stack([numbers] * 2) if clusters.renumbered is None else numbers[clusters.renumbered]
    )
    return Clusters(
        centers[kept], np.bincount(numbers, clusters.weight), clusters.labels, clusters.sse, renumbered
    )
