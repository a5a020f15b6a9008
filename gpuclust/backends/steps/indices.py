"""The steps of the validity indices that take linear time. Weights play no part.

The first argument has an entry a row, and is a host array or lives where the rows do. `labels` are int32,
from 0 to k − 1; a label may be unused. `memberships` are (n, k), of any real dtype and strides. `centers` are
(k, d) working values in float64, so that tight clusters far from zero lose nothing.
"""

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.index_records import (
    FuzzyScatter,
    LabelSums,
    MembershipSums,
    Outermost,
    Scatter,
    one_hot,
)
from gpuclust.backends.records import Extent
from gpuclust.backends.step import reduction
from gpuclust.backends.steps.scan import extent_of
from gpuclust.host.blas import serial_blas
from gpuclust.host.distances import squared_distances
from gpuclust.host.screen import paired_squares


def label_ranges(data: DenseSource, k: int) -> list[slice]:
    """Cut the rows into ranges that are long enough to outweigh a record of `k` clusters."""
    return data.ranges(data.n_features, max(1 << 18, 4 * k * data.n_features))


@reduction(lambda data, _, k: label_ranges(data, k), per_row=1)
def label_sums(block: Block, labels: np.ndarray, k: int) -> LabelSums:
    """Count and sum the rows by label."""
    members = one_hot(labels, np.ones(block.size), k)
    return LabelSums(np.bincount(labels, members.data, k), members @ block.rows)


@reduction(lambda data, _, centers: data.ranges(data.n_features, max(1 << 17, 4 * len(centers))), per_row=1)
def label_scatter(block: Block, labels: np.ndarray, centers: np.ndarray) -> Scatter:
    """Sum the rows' distances to the centres that their labels name."""
    squares, k = paired_squares(centers.take(labels, axis=0), block.rows), len(centers)
    return Scatter(np.bincount(labels, np.sqrt(squares), k), np.bincount(labels, squares, k))


@reduction(lambda data, *_: data.ranges(data.n_features), per_row=1)
def outermost(block: Block, labels: np.ndarray, centers: np.ndarray, counts: np.ndarray) -> Outermost:
    """Collect the greatest `counts[j]` of those distances for each label j."""
    return Outermost(counts, [(labels, np.sqrt(paired_squares(centers.take(labels, axis=0), block.rows)))])


@reduction(lambda data, *_: data.ranges(data.n_features), per_row=1)
def column_bounds(block: Block, labels: np.ndarray, skipped: int) -> Extent:
    """Find the range of the working rows whose label is not `skipped`; +inf to −inf for no rows."""
    kept, d = labels != skipped, block.source.n_features
    if not kept.any():
        return Extent(np.full(d, np.inf), np.full(d, -np.inf))
    return extent_of[block.backend](block.rows if kept.all() else block.rows[kept])


@reduction(lambda data, memberships, _: data.ranges(memberships.shape[1], 1 << 16), per_row=1)
@serial_blas()
def membership_sums(block: Block, memberships: np.ndarray, tolerance: float) -> MembershipSums:
    """Sum the memberships' squares and entropies, and check that each row is a distribution."""
    shares = np.ascontiguousarray(memberships, np.float64)
    bad = np.abs(np.einsum("ij->i", shares) - 1) > tolerance
    if shares.min() < 0:
        bad |= shares.min(axis=1) < 0
    logarithms = np.log(np.maximum(shares, np.finfo(float).tiny))
    bad_row = block.first_row + int(bad.argmax()) if bad.any() else None
    return MembershipSums(float(np.vdot(shares, shares)), -float(np.vdot(shares, logarithms)), bad_row)


@reduction(lambda data, _, centers, m: data.ranges(min(len(centers) + data.n_features, 4096)), per_row=1)
def fuzzy_scatter(block: Block, memberships: np.ndarray, centers: np.ndarray, m: float) -> FuzzyScatter:
    """Sum the squared distances from all rows to each centre, weighted by membership to the power m."""
    pull = np.ascontiguousarray(memberships.T, np.float64) ** m
    return FuzzyScatter(pull.sum(axis=1), np.einsum("ji,ji->j", pull, squared_distances(centers, block.rows)))
