"""Adds centres where a split saves the most SSE, and removes them where a merge costs the least."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclust.algorithms.kmeans.clusters import Clusters, nearest_centers
from gpuclust.backends.source import Source
from gpuclust.backends.steps.regrouping import cut_clusters
from gpuclust.host.screen import paired_squares, squared_norms
from gpuclust.host.threads import split_rows

_PARTNERS = 4
"""The nearest centres with which a cluster may merge."""
_LEAST_SHARE = 1e-9
"""A side with less of its cluster's weight is the rounding of a difference."""


@dataclass
class Splits:
    """The better of each cluster's two cuts, as sums of weighted offsets from its mean and of weights."""

    side: np.ndarray
    whole: np.ndarray
    gain: np.ndarray
    """The SSE that it saves, which is 0 for a cluster of equal rows."""

    @classmethod
    def of(cls, data: Source, clusters: Clusters) -> "Splits":
        """Cut every cluster."""
        means = clusters.means
        cuts = data.run(cut_clusters, clusters.labels, means)
        half, far = np.empty((2, len(means)))
        for part in split_rows(len(means), 1 + (1 << 16) // data.n_features):  # small temporaries
            for side, gain in (cuts.half[part], half[part]), (cuts.far[part], far[part]):
                gain[:] = _gain(side, cuts.whole[part])
                if clusters.resultant is not None:
                    gain[:] = (gain > 0) * _gain_on_sphere(means[part], side, cuts.whole[part])
        cuts.half[far > half] = cuts.far[far > half]
        return cls(cuts.half, cuts.whole, np.maximum(half, far))


def _gain(side: np.ndarray, whole: np.ndarray) -> np.ndarray:
    share = np.divide(side[:, -1], whole[:, -1], out=np.zeros(len(side)), where=whole[:, -1] > 0)
    excess = squared_norms(side[:, :-1] - share[:, None] * whole[:, :-1])
    proper = (share > 0) & (share < 1 - _LEAST_SHARE)
    return np.divide(excess, side[:, -1] * (1 - share), out=np.zeros(len(side)), where=proper)


def _gain_on_sphere(means: np.ndarray, side: np.ndarray, whole: np.ndarray) -> np.ndarray:
    sums = [np.add(half[:, :-1], half[:, -1:] * means, dtype=float) for half in (side, whole - side)]
    a, b = (np.maximum(np.sqrt(squared_norms(total)), 1e-150) for total in sums)
    return _cost_on_sphere(a, b, paired_squares(sums[0] / a[:, None], sums[1] / b[:, None]))


def _cost_on_sphere(a: Any, b: Any, squares: Any) -> Any:
    """Return 2 (a + b − c), the SSE of joining sums of lengths a and b to one of length c."""
    joined = np.sqrt(np.maximum((a + b) ** 2 - a * b * squares, 0))
    return 2 * a * b * squares / np.maximum(a + b + joined, 1e-300)


def split(data: Source, clusters: Clusters, splits: Splits, chosen: np.ndarray) -> Clusters:
    """Split the `chosen` clusters. The new centres follow the old ones, in that order."""
    sides = splits.side[chosen], splits.whole[chosen] - splits.side[chosen]
    middles = clusters.means[chosen]
    means = [middles + side[:, :-1] / side[:, -1:] for side in sides]
    new, old = map(data.space.centers_from_means, means)
    centers, weight = np.concatenate([clusters.centers, new]), np.append(clusters.weight, sides[0][:, -1])
    centers[chosen], weight[chosen] = old, sides[1][:, -1]
    renumbered = np.arange(len(clusters.centers))[:, None].repeat(2, axis=1)
    renumbered[chosen, 1] = range(len(clusters.centers), len(centers))
    if (resultant := clusters.resultant) is not None:
        new, old = (
            side[:, -1] * np.sqrt(squared_norms(mean)) for side, mean in zip(sides, means, strict=True)
        )
        resultant = np.append(resultant, new)
        resultant[chosen] = old
    return Clusters(centers, weight, clusters.labels, clusters.sse, renumbered, resultant=resultant)


def merge_costs(data: Source, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's possible partners, and the SSE that merging with each adds (Ward's criterion)."""
    centers, per_weight = clusters.centers, 1 / np.maximum(clusters.weight, 1e-300)
    partners = nearest_centers(data, centers, _PARTNERS) if clusters.nearest is None else clusters.nearest
    partners = partners[:, :_PARTNERS]
    squares = np.empty(partners.shape, centers.dtype)
    for rank, others in enumerate(partners.T):
        squares[:, rank] = paired_squares(centers, centers.take(others, axis=0))
    if clusters.resultant is not None:
        return partners, _cost_on_sphere(clusters.resultant[:, None], clusters.resultant[partners], squares)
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
    ours, theirs = (np.maximum(clusters.mass[side], 1e-300)[:, None] for side in (into, ~kept))
    between = centers[into] + (centers[~kept] - centers[into]) * (theirs / (ours + theirs))
    centers[into], numbers = data.space.centers_from_means(between), (kept.cumsum() - 1)[target]
    if (resultant := clusters.resultant) is not None:
        resultant = np.bincount(numbers, resultant)
        resultant[numbers[into]] *= np.sqrt(squared_norms(between))
    renumbered = (
        np.column_stack([numbers] * 2) if clusters.renumbered is None else numbers[clusters.renumbered]
    )
    weight = np.bincount(numbers, clusters.weight)
    return Clusters(centers[kept], weight, clusters.labels, clusters.sse, renumbered, resultant=resultant)
