"""The primitives of the validity indices, in NumPy."""

import numpy as np
from scipy.sparse import csc_array

from gpuclust.backends.index_records import (
    FuzzyScatter,
    LabelSums,
    MembershipSums,
    Outermost,
    PairSummary,
    Scatter,
)
from gpuclust.backends.numpy.distances import paired_squares, squared_distances
from gpuclust.backends.numpy.pairs import PairReduction
from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.protocol.indices import IndexPrimitives
from gpuclust.backends.records import Extent
from gpuclust.backends.space import Distance
from gpuclust.backends.threads import fold


class NumpyIndices(HostRows, IndexPrimitives):
    """Each primitive is a function of one row range, merged over all ranges."""

    def label_ranges(self, k: int) -> list[slice]:
        """Return row ranges that are long enough to outweigh a record of `k` clusters."""
        return self.ranges(self.n_features, max(1 << 18, 4 * k * self.n_features))

    def own_squares(self, rows: slice, labels: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Return a range's squared distances to its rows' own centres, in float64."""
        return paired_squares(centers.take(labels[rows], axis=0), self.block(rows))

    def label_sums(self, labels: np.ndarray, k: int) -> LabelSums:
        def work(rows: slice) -> LabelSums:
            n = rows.stop - rows.start
            members = csc_array((np.ones(n), labels[rows], np.arange(n + 1)), shape=(k, n))
            return LabelSums(np.bincount(labels[rows], members.data, k), members @ self.block(rows))

        return fold(work, self.label_ranges(k))

    def scatter(self, labels: np.ndarray, centers: np.ndarray) -> Scatter:
        k = len(centers)

        def work(rows: slice) -> Scatter:
            squares = self.own_squares(rows, labels, centers)
            return Scatter(
                np.bincount(labels[rows], np.sqrt(squares), k), np.bincount(labels[rows], squares, k)
            )

        return fold(work, self.ranges(self.n_features, max(1 << 17, 4 * k)))

    def outermost(self, labels: np.ndarray, centers: np.ndarray, counts: np.ndarray) -> Outermost:
        def work(rows: slice) -> Outermost:
            return Outermost(counts, [(labels[rows], np.sqrt(self.own_squares(rows, labels, centers)))])

        return fold(work, self.ranges(self.n_features))

    def column_bounds(self, labels: np.ndarray, skipped: int) -> Extent:
        def work(rows: slice) -> Extent:
            kept = labels[rows] != skipped
            if not kept.any():
                return Extent(np.full(self.n_features, np.inf), np.full(self.n_features, -np.inf))
            low, high = self._column_bounds(self.block(rows) if kept.all() else self.block(rows)[kept])
            return Extent(low.astype(np.float64), high.astype(np.float64))

        return fold(work, self.ranges(self.n_features))

    def membership_sums(self, memberships: np.ndarray, tolerance: float) -> MembershipSums:
        def work(rows: slice) -> MembershipSums:
            shares = np.ascontiguousarray(memberships[rows], np.float64)
            bad = np.abs(np.einsum("ij->i", shares) - 1) > tolerance
            if shares.min() < 0:
                bad |= shares.min(axis=1) < 0
            logarithms = np.log(np.maximum(shares, np.finfo(float).tiny))
            bad_row = self.first_row + rows.start + int(bad.argmax()) if bad.any() else None
            return MembershipSums(
                float(np.vdot(shares, shares)), -float(np.vdot(shares, logarithms)), bad_row
            )

        return self.reduce(work, self.ranges(memberships.shape[1], 1 << 16))

    def fuzzy_scatter(self, memberships: np.ndarray, centers: np.ndarray, m: float) -> FuzzyScatter:
        def work(rows: slice) -> FuzzyScatter:
            pull = np.ascontiguousarray(memberships[rows].T, np.float64) ** m
            squares = squared_distances(centers, self.block(rows))
            return FuzzyScatter(pull.sum(axis=1), np.einsum("ji,ji->j", pull, squares))

        return self.reduce(work, self.ranges(min(len(centers) + self.n_features, 4096)))

    def pair_summary(
        self, order: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
    ) -> PairSummary:
        return PairReduction(self.take(order), ends, kind, means, extremes).run()
