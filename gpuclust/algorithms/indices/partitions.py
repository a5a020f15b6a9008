"""What the validity indices need to know of a clustering. Each pass over the rows is made at most once."""

from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property

import numpy as np

from gpuclust.backends.index_records import (
    FuzzyScatter,
    MembershipSums,
    PairSummary,
    Scatter,
    grouped_by_label,
)
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.space import Distance
from gpuclust.backends.steps.indices import (
    column_bounds,
    fuzzy_scatter,
    label_scatter,
    label_sums,
    membership_sums,
    outermost,
)
from gpuclust.backends.steps.pairs import pair_summary
from gpuclust.host.distances import CenterGaps
from gpuclust.host.threads import split_rows

ROW_SUM_TOLERANCE = 0.05
"""Wide enough for memberships that were rounded for a table or stored in 16 bits."""


class Need(Flag):
    """What an index has to read."""

    CENTERS = auto()
    """Rows against their centres: linear time."""
    PAIR_MEANS = auto()
    """All pairs of rows, for mean distances to clusters."""
    PAIR_EXTREMES = auto()
    """All pairs of rows, for least and greatest distances."""
    MEMBERSHIPS = auto()
    REACHABILITY = auto()
    """All pairs of rows, for densities and spanning trees."""
    PAIRS = PAIR_MEANS | PAIR_EXTREMES | REACHABILITY


@dataclass(frozen=True)
class Labelling:
    """An int32 code for each row, below `n_codes`. Some codes may be unused."""

    codes: PerRow
    n_codes: int
    ignored: int = -1
    """The code of the rows that no index counts."""


class Partition:
    """Rows in hard clusters, in working values. Per-cluster arrays leave out unused and ignored codes."""

    def __init__(self, data: Source, labelling: Labelling) -> None:
        self.data, self.space, self.labelling = data, data.space, labelling
        sums = data.run(label_sums, labelling.codes, labelling.n_codes)
        self._counted = (sums.count > 0) & (np.arange(labelling.n_codes) != labelling.ignored)
        self._all_centers = sums.total / np.maximum(sums.count, 1)[:, None]
        self.sizes, self.centers = sums.count[self._counted], self._all_centers[self._counted]
        self.code_sizes = sums.count * self._counted
        self.k, self.n = len(self.sizes), int(self.sizes.sum())
        self.mean = sums.total[self._counted].sum(axis=0) / max(self.n, 1)

    @cached_property
    def scatter(self) -> Scatter:
        """The distances from each cluster's rows to its centre."""
        return self._scatter_about(self._all_centers)

    @cached_property
    def scatter_about_mean(self) -> Scatter:
        """The distances from each cluster's rows to the mean of all rows."""
        return self._scatter_about(np.tile(self.mean, (self.labelling.n_codes, 1)))

    @property
    def within(self) -> float:
        """The SSE."""
        return float(self.scatter.square.sum())

    @property
    def between(self) -> float:
        """What the SSE lacks of the total sum of squares."""
        return float((self.sizes * np.square(self.centers - self.mean).sum(axis=1)).sum())

    @property
    def radii(self) -> np.ndarray:
        """The mean distance of each cluster's rows to its centre."""
        return self.scatter.distance / self.sizes

    @cached_property
    def gaps(self) -> CenterGaps:
        """The distances between centres, with ratios for the mean and then the RMS scatter."""
        return CenterGaps(self.centers, np.stack([self.radii, np.sqrt(self.scatter.square / self.sizes)]))

    @cached_property
    def outer_radii(self) -> np.ndarray:
        """The mean distance to its centre of the farthest tenth of each cluster, rounded up."""
        counts = np.zeros(self.labelling.n_codes, np.int64)
        counts[self._counted] = -(-self.sizes // 10)
        codes, distances = self.data.run(outermost, self.labelling.codes, self._all_centers, counts).winners()
        return np.bincount(codes, distances, len(counts))[self._counted] / counts[self._counted]

    @cached_property
    def widest_range(self) -> float:
        """The greatest difference between two values of one feature."""
        extent = self.data.run(column_bounds, self.labelling.codes, self.labelling.ignored)
        return float((extent.high - extent.low).max())

    def _scatter_about(self, points: np.ndarray) -> Scatter:
        scatter = self.data.run(label_scatter, self.labelling.codes, points)
        return Scatter(scatter.distance[self._counted], scatter.square[self._counted])


class Pairs:
    """Rows in hard clusters, compared pair by pair. Clusters go by ascending size, and rows by cluster."""

    def __init__(
        self, data: Source, labelling: Labelling, needs: Need, among: np.ndarray | None = None
    ) -> None:
        """One pass serves all `needs`. `among` names a sample of the rows."""
        self.data, self.needs = data, needs
        rows = np.arange(data.n_rows) if among is None else among
        codes = data.to_host(labelling.codes)
        counted = codes[rows] != labelling.ignored
        rows, self.n_ignored = rows[counted], int(np.count_nonzero(~counted))
        codes = codes[rows]
        counts = np.bincount(codes, minlength=labelling.n_codes)
        by_size = np.argsort(counts, kind="stable")
        self.order = rows[grouped_by_label(np.argsort(by_size).take(codes), labelling.n_codes)]
        self.codes = by_size[counts[by_size] > 0]
        self.sizes = counts[self.codes]
        self.k, self.n = len(self.sizes), len(rows)

    @cached_property
    def summary(self) -> PairSummary:
        """The reduction. Means are of the metric; extremes are lengths, like the distances of centres."""
        means, extremes = Need.PAIR_MEANS in self.needs, Need.PAIR_EXTREMES in self.needs
        kind = self.data.space.distance
        if kind == Distance.EUCLIDEAN and not means:
            kind = Distance.SQUARED  # the order is the same, and the root is most of the work
        found = self.data.run(pair_summary, self.order, self.sizes.cumsum(), kind, means, extremes)
        if kind == Distance.SQUARED:
            found.reach, found.enclosure, found.gap = (
                np.sqrt(found.reach),
                np.sqrt(found.enclosure),
                found.gap**0.5,
            )
        return found

    @cached_property
    def silhouettes(self) -> np.ndarray:
        """The silhouette of each row in `order`."""
        peers = np.repeat(self.sizes - 1, self.sizes)
        within, nearest = self.summary.own / np.maximum(peers, 1), self.summary.other
        wider = np.maximum(within, nearest)
        return np.divide(nearest - within, wider, out=np.zeros(self.n), where=(wider > 0) & (peers > 0))


class Memberships:
    """Rows in fuzzy clusters, with working centres and a fuzzifier if an index needs them."""

    centers: np.ndarray
    m: float

    def __init__(self, data: Source, values: PerRow) -> None:
        self.data, self.values = data, values
        self.n, self.k = values.shape

    def about(self, centers: np.ndarray, m: float) -> "Memberships":
        """Name the centres, in the user's units, and the fuzzifier."""
        self.centers, self.m = replace(self.data.space, dtype=np.dtype(float)).centers_to_working(centers), m
        return self

    @cached_property
    def sums(self) -> MembershipSums:
        """How crisp the memberships are."""
        return self.data.run(membership_sums, self.values, ROW_SUM_TOLERANCE)

    @cached_property
    def scatter(self) -> FuzzyScatter:
        """The weighted squared distances to each centre."""
        return self.data.run(fuzzy_scatter, self.values, self.centers, self.m)

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean of all rows."""
        return self.data.run(label_sums, np.zeros(self.n, np.int32), 1).total[0] / self.n


def hardened(memberships: np.ndarray) -> tuple[Labelling, np.ndarray]:
    """Return each row's strongest cluster, and its lead over the second strongest."""
    n, k = memberships.shape
    codes, leads = np.empty(n, np.int32), np.empty(n)
    for rows in split_rows(n, (1 << 18) // k):
        shares = memberships[rows].astype(np.float64)
        codes[rows] = shares.argmax(axis=1)
        shares.partition(k - 2, axis=1)
        leads[rows] = shares[:, -1] - shares[:, -2]
    return Labelling(codes, k), leads
