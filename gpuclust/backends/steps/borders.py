"""The steps of k-means within size limits.

`labels` are an int32 host array on every back end, in which −1 is a row with nothing to compare. A row's cost
in a cluster is its weight times its squared distance, and its score there adds the cluster's price.
Costs, `prices` and scores are float64.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.index_records import one_hot
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.step import Composite, reduction
from gpuclust.backends.steps.centers import by_centers
from gpuclust.backends.steps.indices import label_ranges
from gpuclust.backends.steps.screened_rows import screened

CHOICES = 5
"""A border row's own cluster, its best three others, and one by turns. Any that it lacks cost another pass.

Without the last, many equal rows would all ask for the same few clusters.
"""


class Market(NamedTuple):
    """What a pass compares the rows with."""

    centers: np.ndarray
    prices: np.ndarray
    margin: float
    turn: int
    """Row i's choice by turns is cluster ``(i + turn) % k``."""

    def rough_prices(self) -> tuple[np.ndarray, float]:
        """Return prices from 0 up in the centres' dtype, and a bound on the relative error of such scores."""
        limits = np.finfo(self.centers.dtype)
        return np.minimum(self.prices - self.prices.min(), limits.max).astype(limits.dtype), 8 * float(
            limits.eps
        )


@dataclass
class Border:
    """The rows that score less than a margin worse in another cluster than in their own, in row order.

    Each has up to `CHOICES` consecutive entries: its own cluster, then others within the margin.
    The choice by turns may repeat another.
    """

    row: np.ndarray
    cluster: np.ndarray
    cost: np.ndarray
    costs: ClusterCosts
    """Of all rows, in their own clusters."""

    @classmethod
    def of(cls, rows: np.ndarray, clusters: np.ndarray, costs: np.ndarray, totals: ClusterCosts) -> Self:
        """Flatten the (rows, CHOICES) tables of some rows. The cluster −1 is an unused place."""
        used = np.flatnonzero(clusters >= 0)
        return cls(rows[used // CHOICES], clusters.take(used), costs.take(used), totals)

    def merge(self, *later: "Border") -> "Border":
        """Combine with the records of the rows that follow."""
        parts = self, *later
        row, cluster, cost = (np.concatenate([vars(p)[f] for p in parts]) for f in ("row", "cluster", "cost"))
        return Border(row, cluster, cost, reduce(ClusterCosts.merge, (part.costs for part in parts)))


def border_of_table(
    squares: np.ndarray, first_row: int, weights: Any, labels: np.ndarray, market: Market
) -> Border:
    """Return `border_rows` from a range's (k, n) float64 squared distances."""
    (k, n), labelled, (_, prices, margin, turn) = squares.shape, labels >= 0, market
    costs, own = squares if weights is None else squares * weights, np.maximum(labels, 0)
    own_costs = np.where(labelled, costs[own, np.arange(n)], 0)
    scores, bars = costs + prices[:, None], own_costs + prices[own] + margin
    scores[own, np.arange(n)] = np.inf
    rows = np.flatnonzero((scores.min(axis=0) < bars) & labelled)
    scores, clusters = scores.T[rows], np.empty((len(rows), CHOICES), np.int32)
    clusters[:, 0] = own[rows]
    for place in (-1, *range(1, CHOICES - 1)):
        wanted = scores.argmin(axis=1) if place > 0 else (first_row + rows + turn) % k
        clusters[:, place] = np.where(scores[np.arange(len(rows)), wanted] < bars[rows], wanted, -1)
        if place > 0:
            scores[np.arange(len(rows)), wanted] = np.inf
    totals = ClusterCosts(np.bincount(own, weights, k).astype(np.float64), np.bincount(own, own_costs, k))
    return Border.of(rows + first_row, clusters, costs[clusters, rows[:, None]], totals)


@reduction(lambda data, _, market: by_centers(data, market.centers), per_row=1)
def border_rows(block: Block, labels: np.ndarray, market: Market) -> Border:
    """Find the rows that could change cluster if no two prices drew apart by the margin or more."""
    squares = screened(block).squares(market.centers)
    return border_of_table(squares, block.first_row, block.weights, labels, market)


@reduction(lambda data, _, k: label_ranges(data, k), per_row=1)
def member_sums(block: Block, labels: np.ndarray, k: int) -> CenterSums:
    """Sum the weighted rows by label, as one start."""
    members = one_hot(labels, np.ones(block.size) if block.weights is None else block.weights, k)
    return CenterSums(np.bincount(labels, members.data, k)[None], (members @ block.rows)[None])


@Composite
def placed_labels(data: Source, labels: np.ndarray) -> PerRow:
    """Return the labels where the source's `values` live."""
    return labels
