"""Lloyd's algorithm within size limits: a pass finds the border rows, and `Transport` places them."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.transport import SizeLimits, Transport
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.source import Source
from gpuclust.backends.steps.borders import Market, border_rows, member_sums
from gpuclust.backends.steps.centers import assign
from gpuclust.backends.steps.runs import HostRun, Run, Status, Stopping, Update, move_centers, total_variance

_EXACT = 1e-13
"""A smaller share of the cost is rounding error."""
_NEARLY_SOLVED = 1e-2
"""From a gap of this share of the cost, prices move so little that no pass need check where they ended."""
_GROWTH, _SLOW_GROWTH = 3, 1.25
"""Of a margin that was too narrow. Once it holds many choices, more passes cost less than more choices."""
_FEW_CHOICES = 1 << 16
_IDLE_GAP = 64
"""Prices that lie this many times the whole cost apart are left over from other centres."""


@dataclass
class Assignment:
    """Each row's cluster, and the clusters' prices. They are carried from one set of centres to the next."""

    data: Source
    limits: SizeLimits
    labels: np.ndarray
    sizes: np.ndarray
    prices: np.ndarray
    margin: float
    """How far prices are expected to draw apart."""

    @classmethod
    def nearest(cls, data: Source, limits: SizeLimits, labels: np.ndarray, costs: ClusterCosts) -> Self:
        """Begin without prices, from the result of `assign`. The limits need not hold yet."""
        labels, k = np.array(data.to_host(labels), np.int32), len(costs.cost)
        margin = costs.cost.sum() / data.n_rows / 4 or data.run(total_variance) / k or 1.0
        return cls(data, limits, labels, np.bincount(labels + 1, minlength=k + 1)[1:], np.zeros(k), margin)

    @classmethod
    def around(cls, data: Source, limits: SizeLimits, centers: np.ndarray) -> Self:
        """Begin with every row at its nearest centre."""
        return cls.nearest(data, limits, *data.run(assign, centers))

    @property
    def is_within_limits(self) -> bool:
        """Whether every cluster's size is allowed."""
        return self.limits.hold_for(self.sizes)

    @property
    def is_priced(self) -> bool:
        """Whether any cluster has a price."""
        return bool(self.prices.any())

    def renumbered(self, order: np.ndarray) -> Self:
        """Return a copy in which cluster j is this one's ``order[j]``."""
        labels = np.append(order.argsort(), -1).astype(np.int32)[self.labels]
        return replace(self, labels=labels, sizes=self.sizes[order], prices=self.prices[order])

    def adopt(self, centers: np.ndarray, sample: "Assignment") -> None:
        """Take the prices of a sample, and give each row the cluster where it scores least."""
        # Among equal sizes only the prices' differences count. Elsewhere 0 is the price of a size in between.
        self.prices = sample.prices - np.median(sample.prices) * (sample.limits.least == sample.limits.most)
        self.margin = max(sample.margin, self.margin / 4)
        border = self.data.run(border_rows, self.labels, Market(centers, self.prices, 0.0, 0))
        best = np.flatnonzero(np.diff(border.row, prepend=-1)) + 1
        self.labels[border.row[best]] = border.cluster[best]
        self.sizes = np.bincount(self.labels + 1, minlength=len(centers) + 1)[1:]

    def settle(self, centers: np.ndarray, tol: float) -> ClusterCosts:
        """Meet the limits at a cost that a pass has shown to be within a share `tol` of the least."""
        return self._improve(centers, max(tol, _EXACT), any_gain=False)

    def step(self, centers: np.ndarray) -> CenterSums:
        """Meet the limits, save most of what can be saved, and sum the rows by cluster."""
        self._improve(centers, _EXACT, any_gain=True)
        return self.data.run(member_sums, self.labels, len(centers))

    def _close_idle_gaps(self, cost: float) -> bool:
        """Narrow vast gaps between prices, whose rounding would hide the costs. Return whether any was.

        No row crosses a gap that is as wide as the whole cost.
        """
        levels, which = np.unique(np.append(self.prices, 0), return_inverse=True)
        if np.diff(levels).max(initial=0) <= _IDLE_GAP * cost:
            return False
        levels = np.append(0, np.minimum(np.diff(levels), cost).cumsum())[which]
        self.prices[:], self.margin = levels[:-1] - levels[-1], min(self.margin, cost)
        return True

    def _improve(self, centers: np.ndarray, tol: float, any_gain: bool) -> ClusterCosts:
        """Alternate passes and solutions. Choices are only ever added, so this ends."""
        rows, first_prices = Transport(self.labels, self.sizes, self.prices, self.limits), self.prices.copy()
        solved, held = False, 0
        for turn in itertools.count():
            border = self.data.run(border_rows, self.labels, Market(centers, self.prices, self.margin, turn))
            news, costs = rows.offer(border.row, border.cluster, border.cost), border.costs
            del border
            cost, total, allowed = float(costs.cost.sum()), rows.total, self.is_within_limits
            gap = min(rows.regrets()[0], cost) if allowed else math.inf
            if gap <= tol * (cost - gap) or (solved and not news):
                break
            if allowed and self._close_idle_gaps(cost):
                solved = False
                continue
            prices = self.prices.copy()
            enough = tol * cost / 4 if allowed else math.inf
            unit = rows.solve(self.margin, enough, 1 / 2 if any_gain else 0)
            drift = np.ptp(self.prices - prices)
            # If the last growth brought hardly any choices, the next ones lie far off.
            cheap, held = len(rows.keys) < max(_FEW_CHOICES, 1.1 * held), len(rows.keys)
            widest = self.margin * (_GROWTH if cheap else _SLOW_GROWTH)
            if drift >= self.margin or not self.is_within_limits:
                self.margin, solved = widest, False
                continue
            self.margin, solved = min(max(2 * drift, 4 * unit, self.margin / 8), widest), rows.is_exact
            if any_gain and gap <= _NEARLY_SOLVED * cost and rows.total < total:
                break
        if any_gain and turn and held < _FEW_CHOICES:
            self.margin = max(self.margin, np.ptp(self.prices - first_prices) / 2)
        return costs


def limited_lloyd(
    assignment: Assignment, centers: np.ndarray, stopping: Stopping, tick: Tick = silent
) -> Run:
    """Iterate one start to its end. `assignment` follows it."""
    run = HostRun(
        assignment.data,
        centers[None],
        stopping,
        lambda batch, _: assignment.step(batch[0]),
        lambda *arguments: Update(move_centers(*arguments)),
    )
    while run.status[0] == Status.RUNNING:
        run.advance()
        tick(1)
    return run
