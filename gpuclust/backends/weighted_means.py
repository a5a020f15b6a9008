"""Means with their weights: all that is kept of rows that have gone by."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuclust.backends.records import CenterSums, GappedSums
from gpuclust.backends.space import Space

NO_WEIGHT = 2.0**-1000
"""Stands in for a weight of 0 as a divisor."""


def _sums_by(groups: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    cells = groups[:, None] * rows.shape[1] + np.arange(rows.shape[1])
    return np.bincount(cells.ravel(), rows.ravel(), count * rows.shape[1]).reshape(count, -1)


@dataclass(frozen=True)
class WeightedMeans:
    """Float64 means, which are not of length 1 even where centres are. One without weight marks a place."""

    means: np.ndarray
    weights: np.ndarray
    observed: np.ndarray | None = None
    """The weight behind each value of `means`, once some rows have had missing cells."""

    @classmethod
    def at(cls, points: np.ndarray) -> "WeightedMeans":
        """Return places that no row has reached yet."""
        return cls(points.astype(np.float64), np.zeros(len(points)))

    def to_working(self, space: Space) -> "WeightedMeans":
        """Convert from the user's units."""
        if space.keeps_units:
            return self
        means = self.means if space.origin is None else self.means - space.origin
        return self._scaled(means, space.scale, 1 / space.weight_unit)

    def to_user(self, space: Space) -> "WeightedMeans":
        """Convert to the user's units."""
        if space.keeps_units:
            return self
        scaled = self._scaled(self.means, 1 / space.scale, space.weight_unit)
        return scaled if space.origin is None else replace(scaled, means=scaled.means + space.origin)

    def plus(self, sums: CenterSums) -> "WeightedMeans":
        """Add one start's sums of new rows."""
        weight, total = sums.weight[0], sums.total[0]
        new = sums.observed[0] if isinstance(sums, GappedSums) else weight[:, None]
        both = self._behind + new
        means = self.means + (total - new * self.means) / np.maximum(both, NO_WEIGHT)
        gapped = self.observed is not None or isinstance(sums, GappedSums)
        if gapped and not both.all():  # a cell that a cluster has never had takes the mean of all clusters
            seen = both.sum(axis=0)
            overall = (both * means).sum(axis=0) / np.where(seen > 0, seen, 1)
            means = np.where(
                (both > 0) | (seen == 0) | (both.sum(axis=1, keepdims=True) == 0), means, overall
            )
        return WeightedMeans(means, self.weights + weight, both if gapped else None)

    def pooled(self, groups: np.ndarray, count: int) -> "WeightedMeans":
        """Return the mean of each group. One without weight lies on its first member."""
        first, weights = np.zeros(count, np.intp), np.bincount(groups, self.weights, count)
        first[groups[::-1]] = np.arange(len(groups) - 1, -1, -1)
        # Offsets from the first member keep a lone member's bits, and a far cluster's digits.
        anchors, observed = self.means.take(first, 0), self.observed
        offsets = _sums_by(groups, count, self._behind * (self.means - anchors.take(groups, 0)))
        behind = weights[:, None] if observed is None else (observed := _sums_by(groups, count, observed))
        return WeightedMeans(anchors + offsets / np.maximum(behind, NO_WEIGHT), weights, observed)

    def joined(self, later: "WeightedMeans") -> "WeightedMeans":
        """Return these means, followed by the `later` ones."""
        both, observed = (self, later), None
        if self.observed is not None or later.observed is not None:
            observed = np.concatenate([np.broadcast_to(part._behind, part.means.shape) for part in both])
        means = np.concatenate([part.means for part in both])
        return WeightedMeans(means, np.append(self.weights, later.weights), observed)

    def __getitem__(self, chosen: Any) -> "WeightedMeans":
        observed = None if self.observed is None else self.observed[chosen]
        return WeightedMeans(self.means[chosen], self.weights[chosen], observed)

    @property
    def _behind(self) -> np.ndarray:
        return self.weights[:, None] if self.observed is None else self.observed

    def _scaled(self, means: np.ndarray, scale: float, weight_scale: float) -> "WeightedMeans":
        observed = None if self.observed is None else self.observed * weight_scale
        return WeightedMeans(means * scale, self.weights * weight_scale, observed)
