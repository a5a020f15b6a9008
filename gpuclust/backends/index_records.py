"""The host results of the indices' steps. Threads, streamed blocks and Dask chunks use `merge`."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

from gpuclust.backends.records import Additive

_FEW_CANDIDATES = 1 << 22


def grouped_by_label(labels: np.ndarray, k: int) -> np.ndarray:
    """Return the stable order that sorts labels below `k`. Narrow integers get NumPy's radix sort."""
    return np.argsort(labels.astype(np.min_scalar_type(k)), kind="stable")


def rows_by_label(labels: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return that order, and the k + 1 bounds of the labels in it."""
    return grouped_by_label(labels, k), np.append(0, np.bincount(labels, minlength=k).cumsum())


def one_hot(labels: np.ndarray, weights: np.ndarray, k: int) -> csc_array:
    """Return the (k, n) matrix whose product with n rows is their weighted sums by label."""
    return csc_array((weights, labels, np.arange(len(labels) + 1)), shape=(k, len(labels)))


@dataclass
class LabelSums(Additive):
    """What the clusters' means need."""

    count: np.ndarray
    """(k,): rows."""
    total: np.ndarray
    """(k, d): Σ x."""


@dataclass
class Scatter(Additive):
    """How far each cluster's rows lie from a point. Each field is (k,)."""

    distance: np.ndarray
    """Σ ‖x − v‖."""
    square: np.ndarray
    """Σ ‖x − v‖²."""


@dataclass
class FuzzyScatter(Additive):
    """The same for given memberships. Each field is (k,)."""

    pull: np.ndarray
    """Σ u^m."""
    square: np.ndarray
    """Σ u^m ‖x − v‖²."""


@dataclass
class MembershipSums:
    """How crisp memberships are."""

    square: float
    """ΣΣ u²."""
    entropy: float
    """−ΣΣ u ln u over the positive entries."""
    bad_row: int | None
    """The first row with a negative entry, or whose sum is further from 1 than the tolerance."""

    def merge(self, later: "MembershipSums") -> "MembershipSums":
        """Combine with the record of the rows that follow."""
        bad_row = later.bad_row if self.bad_row is None else self.bad_row
        return MembershipSums(self.square + later.square, self.entropy + later.entropy, bad_row)


@dataclass
class Outermost:
    """Candidates for the greatest `counts[j]` distances of each cluster j."""

    counts: np.ndarray
    parts: list[tuple[np.ndarray, np.ndarray]]
    """Labels, each with its row's distance."""

    def merge(self, later: "Outermost") -> "Outermost":
        """Combine with the record of the rows that follow, and drop the losers now and then."""
        both = Outermost(self.counts, self.parts + later.parts)
        crowded = sum(len(labels) for labels, _ in both.parts) > max(4 * self.counts.sum(), _FEW_CANDIDATES)
        return Outermost(self.counts, [both.winners()]) if crowded else both

    def winners(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and distances of the best candidates."""
        labels, distances = map(np.concatenate, zip(*self.parts, strict=True))
        k = len(self.counts)
        sizes = np.bincount(labels, minlength=k)
        kept = np.minimum(self.counts, sizes)
        groups = np.split(distances[grouped_by_label(labels, k)], sizes.cumsum()[:-1])
        best = [np.sort(group)[len(group) - count :] for group, count in zip(groups, kept, strict=True)]
        return np.repeat(np.arange(k, dtype=labels.dtype), kept), np.concatenate(best)


@dataclass
class PairSummary:
    """All pairs of rows, reduced by cluster, in float64. The arrays of a part not asked for are empty."""

    own: np.ndarray
    """Means, per row: the sum of its distances to its own cluster."""
    other: np.ndarray
    """Means, per row: its least mean distance to another cluster."""
    reach: np.ndarray
    """Extremes, per row: its greatest distance within its own cluster."""
    enclosure: np.ndarray
    """Extremes, per cluster: the least, over rows outside it, of their greatest distance to it."""
    gap: float
    """Extremes: the least distance between two rows of different clusters."""
