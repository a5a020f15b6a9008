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
_GROWTH, _LEAST_GROWTH = 3, 1.15
"""Of a margin that was too narrow. The least keeps the passes logarithmic in how far prices must go."""
_FEW_CHOICES, _CHOICES_A_ROW = 1 << 17, 1 / 4
"""Beyond both, placing the border rows takes longer than another pass with a narrower margin."""
_FEW_ROWS = 512
"""Up to this many, every step is exact. One row moves a centre so far that back ends would otherwise part."""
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
    choices: float = 0
    """How many the last pass listed."""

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
        self.choices = sample.choices * self.data.n_rows / sample.data.n_rows
        self.margin = max(sample.margin, self.margin / 4) * min(self._room(), 1)
        border = self.data.run(border_rows, self.labels, Market(centers, self.prices, 0.0, 0))
        best = np.flatnonzero(np.diff(border.row, prepend=-1)) + 1
        self.labels[border.row[best]] = border.cluster[best]
        self.sizes = np.bincount(self.labels + 1, minlength=len(centers) + 1)[1:]

    def settle(self, centers: np.ndarray, tol: float) -> ClusterCosts:
        """Meet the limits at a cost that a pass has shown to be within a share `tol` of the least."""
        return self._improve(centers, max(tol, _EXACT), any_gain=False)

    def step(self, centers: np.ndarray) -> CenterSums:
        """Meet the limits, save most of what can be saved, and sum the rows by cluster."""
        self._improve(centers, _EXACT, any_gain=self.data.n_rows > _FEW_ROWS)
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
        to_beat, solved, before_growth = None, False, 0.0
        for turn in itertools.count():
            costs, news = self._offer_border(rows, centers, turn)
            cost, allowed = float(costs.cost.sum()), self.is_within_limits
            gap = min(rows.regrets()[0], cost) if allowed else math.inf
            if gap <= tol * (cost - gap) or (solved and not news):
                return costs
            if allowed and self._close_idle_gaps(cost):
                solved = False
                continue
            if any_gain and to_beat is None and gap <= _NEARLY_SOLVED * cost:
                to_beat = cost
            goal = None if to_beat is None else rows.total + to_beat - cost
            last = allowed and not (any_gain and goal is None)
            prices = self.prices.copy()
            unit = rows.solve(self.margin, (tol if last else _NEARLY_SOLVED / 8) * cost / 4, goal)
            if unit is None:
                # If the last growth brought hardly any choices, the next ones lie far off.
                far_off = abs(self.choices - before_growth) <= self.choices / 50
                self.margin *= _GROWTH if far_off else max(self._room(), _LEAST_GROWTH)
                solved, before_growth = False, self.choices
                continue
            done, solved = goal is not None and rows.total < goal, rows.is_exact
            # The next step's prices will move about as far as this one's.
            drift = np.ptp(self.prices - (first_prices if done else prices))
            self.margin = min(max(1.5 * drift, 4 * unit, self.margin / 8), self.margin * self._room())
            if done:
                break
        return costs

    def _offer_border(self, rows: Transport, centers: np.ndarray, turn: int) -> tuple[ClusterCosts, bool]:
        """Make a pass, and return its costs and whether any choice is new."""
        border = self.data.run(border_rows, self.labels, Market(centers, self.prices, self.margin, turn))
        self.choices = len(border.row)
        return border.costs, rows.offer(border.row, border.cluster, border.cost)

    def _room(self) -> float:
        """Return the factor on the margin that would bring as many choices as are worth holding."""
        worthwhile = max(_FEW_CHOICES, _CHOICES_A_ROW * self.data.n_rows)
        room = max(worthwhile / max(self.choices, 1), 1 / 16)
        # Choices multiply faster than the margin, as it reaches denser rows and more clusters for each.
        return min(room, math.sqrt(room), _GROWTH)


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
