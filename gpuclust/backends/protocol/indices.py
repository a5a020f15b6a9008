"""The primitives of the validity indices."""

from abc import abstractmethod

import numpy as np

from gpuclust.backends.index_records import (
    FuzzyScatter,
    LabelSums,
    MembershipSums,
    Outermost,
    PairSummary,
    Scatter,
)
from gpuclust.backends.protocol.rows import PerRow, Rows
from gpuclust.backends.records import Extent
from gpuclust.backends.space import Distance


class IndexPrimitives(Rows):
    """Weights play no part. All but `pair_summary` work range by range, and their records merge.

    The first argument has an entry a row, and is a host array or lives where the rows do. `labels` are
    int32, from 0 to k − 1; a label may be unused. `memberships` are (n, k), of any real dtype and strides.
    `centers` are (k, d) working values in float64, so that tight clusters far from zero lose nothing.
    """

    def host_copy(self, per_row: PerRow) -> np.ndarray:
        """Return a per-row array as a host array."""
        return np.asarray(per_row)

    def integer_codes(self, labels: PerRow, most: int) -> tuple[range, PerRow] | None:
        """Return the range of integer device labels, and their offsets in it, if it is at most `most` long.

        None leaves the labels to the host.
        """
        return None

    @abstractmethod
    def label_sums(self, labels: PerRow, k: int) -> LabelSums:
        """Count and sum the rows by label."""

    @abstractmethod
    def scatter(self, labels: PerRow, centers: np.ndarray) -> Scatter:
        """Sum the rows' distances to the centres that their labels name."""

    @abstractmethod
    def outermost(self, labels: PerRow, centers: np.ndarray, counts: np.ndarray) -> Outermost:
        """Collect the greatest `counts[j]` of those distances for each label j."""

    @abstractmethod
    def column_bounds(self, labels: PerRow, skipped: int) -> Extent:
        """Return the range of the working rows whose label is not `skipped`; +inf to −inf for no rows."""

    @abstractmethod
    def membership_sums(self, memberships: PerRow, tolerance: float) -> MembershipSums:
        """Sum the memberships' squares and entropies, and check that each row is a distribution."""

    @abstractmethod
    def fuzzy_scatter(self, memberships: PerRow, centers: np.ndarray, m: float) -> FuzzyScatter:
        """Sum the squared distances from all rows to each centre, weighted by membership to the power m."""

    def pair_summary(
        self, order: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
    ) -> PairSummary:
        """Reduce all pairs of the rows at positions `order`, in memory linear in their number.

        Cluster j is ``order[ends[j - 1]:ends[j]]``. There are at least two, none is empty, and the small ones
        come first. Per-row results follow `order`. Partitioned data does not offer this.
        """
        raise NotImplementedError
