"""The cheapest way to place some rows, each with a few clusters to choose from, within size limits.

This is a minimum-cost flow. Its dual variables are the clusters' prices: an assignment is the cheapest if
each row scores least in its own cluster, each cluster with a positive price is full, and each with a negative
one is at its least size. The primal-dual method reaches that for costs that are rounded to a unit. Rounding
makes ties, so that rows move in bulk, and a finer unit then has little left to move.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra, maximum_flow

_REFINEMENT = 1.5
"""The unit is at least this many times smaller than the regrets that it is to remove."""
_STRIDE = 4.0
"""Units that prices first rise by at most, so that only choices with as little slack need sorting."""
_FINEST = 2.0**-46
"""Beside the greatest score, a smaller unit is lost in rounding."""


class SizeLimits(NamedTuple):
    """The least and the most rows of a cluster, among `n_rows`."""

    least: int
    most: int
    n_rows: int

    def for_sample(self, n_rows: int, k: int) -> "SizeLimits":
        """Return the same shares of another number of rows, rounded so that `k` clusters can meet them."""
        least, most = (round(size * n_rows / self.n_rows) for size in (self.least, self.most))
        return SizeLimits(min(max(least, 1), n_rows // k), max(most, -(-n_rows // k)), n_rows)

    def hold_for(self, sizes: np.ndarray) -> bool:
        """Return whether clusters of these sizes are within the limits."""
        return bool(self.least <= sizes.min() and sizes.max() <= self.most)

    def due(self, sizes: np.ndarray, prices: np.ndarray) -> np.ndarray:
        """Return the sizes, nearest to these, that the prices call for."""
        return np.where(
            prices > 0, self.most, np.where(prices < 0, self.least, sizes.clip(self.least, self.most))
        )


class Transport:
    """Some rows' choices, in the order of row and cluster. It keeps `labels`, `sizes` and `prices` current.

    Other rows stay in their clusters.
    """

    def __init__(self, labels: np.ndarray, sizes: np.ndarray, prices: np.ndarray, limits: SizeLimits) -> None:
        self.labels, self.sizes, self.prices, self.limits, self.k = labels, sizes, prices, limits, len(sizes)
        self.keys, self.cost = np.empty(0, np.int64), np.empty(0)
        self.is_exact = False
        """Whether the last `solve` left only rounding errors."""

    def offer(self, row: np.ndarray, cluster: np.ndarray, cost: np.ndarray) -> bool:
        """Add choices, which include each row's own cluster. Return whether any is new."""
        known = len(self.keys)
        self.keys, first = np.unique(np.concatenate([self.keys, row * self.k + cluster]), return_index=True)
        self.cost = np.concatenate([self.cost, cost])[first]
        row, self.cluster = np.divmod(self.keys, self.k)
        begins = _run_starts(row)
        self.rows, self.owner, self.starts = row[begins], begins.cumsum() - 1, np.flatnonzero(begins)
        self.held = np.flatnonzero(self.cluster == self.labels[row])
        return len(self.keys) > known

    @property
    def total(self) -> float:
        """The cost of these rows."""
        return float(self.cost[self.held].sum())

    def regrets(self) -> tuple[float, float]:
        """Return the duality gap, which bounds what any assignment could save, and the size of its terms."""
        missing = np.abs(self.limits.due(self.sizes, self.prices) - self.sizes)
        regret, unearned = self._slack()[self.held], np.abs(self.prices)
        gap = float(regret.sum() + missing @ unearned)
        return gap, gap and float(regret @ (regret / gap) + (missing * unearned) @ (unearned / gap))

    def solve(self, margin: float, gap: float, to_beat: float | None) -> float | None:
        """Meet the limits with at most this `gap`, or save most of what can be saved on `to_beat`.

        Return the last unit, or None if the prices have drawn `margin` apart, so that other rows may move.
        """
        prices, left = self.prices.copy(), margin
        regret = min(self.regrets()[1], margin / 2) if self.limits.hold_for(self.sizes) else margin / 4
        finest = _FINEST * max(np.abs(prices).max() + self.cost[self.held].max(initial=0), margin)
        while True:
            unit = 2.0 ** math.floor(math.log2(max(regret / _REFINEMENT, finest)))
            if not self._solve_rounded(unit, math.ceil(left / unit)):
                return None
            (remaining, regret), left = self.regrets(), margin - np.ptp(self.prices - prices)
            self.is_exact = unit <= finest
            if self.is_exact or remaining <= max(gap, 0 if to_beat is None else (to_beat - self.total) / 2):
                return unit

    def _solve_rounded(self, unit: float, reach: int) -> bool:
        levels = np.rint(self.prices / unit)
        self.prices[:], first = levels * unit, levels.copy()
        slack = np.rint(self._slack() / unit)
        best = np.flatnonzero((slack == 0) & (slack[self.held] > 0)[self.owner])
        self._move(best[_run_starts(self.owner[best])])
        # Each cluster sends a quota of rows to a sink, node k, whose price is 0.
        quota, stride = self.limits.due(self.sizes, levels), _STRIDE
        while (excess := np.append(self.sizes - quota, quota.sum() - self.sizes.sum())).any():
            if (left := reach - np.ptp(levels - first)) <= 0:
                break
            rise = self._rises(slack, levels, quota, excess, min(left, stride))
            stride = max(_STRIDE, 2 * np.abs(rise).max())
            levels += rise
            slack += rise[self.cluster]
            slack -= slack[self.held][self.owner]
            quota += self._push(slack, levels, quota, excess)
        self.prices[:] = levels * unit
        return not excess.any()

    def _slack(self) -> np.ndarray:
        """Return how much more each choice scores than its row's best."""
        scores = self.cost + self.prices[self.cluster]
        return scores - np.minimum.reduceat(scores, self.starts)[self.owner]

    def _move(self, choices: np.ndarray) -> None:
        owners, clusters = self.owner[choices], self.cluster[choices]
        left = self.cluster[self.held[owners]]
        self.sizes += np.bincount(clusters, minlength=self.k) - np.bincount(left, minlength=self.k)
        self.held[owners], self.labels[self.rows[owners]] = choices, clusters

    def _choices_within(self, slack: np.ndarray, most: float) -> np.ndarray:
        near = slack <= most
        near[self.held] = False
        return np.flatnonzero(near)

    def _sink_arcs(self, quota: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the tail, head and capacity of the arcs along which quotas can grow or shrink."""
        clusters, sink = np.arange(self.k), np.full(self.k, self.k)
        room = np.concatenate([self.limits.most - quota, quota - self.limits.least])
        return np.append(clusters, sink)[room > 0], np.append(sink, clusters)[room > 0], room[room > 0]

    def _rises(
        self, slack: np.ndarray, levels: np.ndarray, quota: np.ndarray, excess: np.ndarray, most: float
    ) -> np.ndarray:
        """Return the change of prices that opens a path without slack to every node that lacks rows."""
        nodes, (tail, head, _) = self.k + 1, self._sink_arcs(quota)
        near = self._choices_within(slack, most)
        pairs = np.append(
            self.cluster[self.held[self.owner[near]]] * nodes + self.cluster[near], tail * nodes + head
        )
        lengths = np.append(slack[near], np.abs(levels[np.minimum(tail, head)]))
        # One sort finds each pair's shortest arc. A length that is cut to fit only takes more rounds.
        shift = min(63 - (nodes * nodes).bit_length(), 50)
        arcs = np.sort(pairs << shift | np.minimum(lengths, 2.0**shift - 1).astype(np.int64))
        pairs, lengths = np.divmod(arcs[_run_starts(arcs >> shift)], 1 << shift)
        graph = _graph(*np.divmod(pairs, nodes), lengths.astype(np.float64), nodes)
        distance = dijkstra(graph, indices=np.flatnonzero(excess > 0), min_only=True)
        distance = np.minimum(distance, min(distance[excess < 0].max(), most))
        return distance[-1] - distance[:-1]

    def _push(
        self, slack: np.ndarray, levels: np.ndarray, quota: np.ndarray, excess: np.ndarray
    ) -> np.ndarray:
        """Move as much of the excess as arcs without slack can carry. Return the change of the quotas."""
        k, source, target = self.k, self.k + 1, self.k + 2
        choices = self._choices_within(slack, 0)
        begins = _run_starts(self.owner[choices])
        owners, node = self.owner[choices[begins]], target + begins.cumsum()
        tail, head, room = self._sink_arcs(quota)
        free, over, under = (
            levels[np.minimum(tail, head)] == 0,
            *map(np.flatnonzero, (excess > 0, excess < 0)),
        )
        arcs = [
            (np.full(len(over), source), over, excess[over]),
            (under, np.full(len(under), target), -excess[under]),
            (tail[free], head[free], room[free]),
            (self.cluster[self.held[owners]], node[begins], np.ones_like(owners)),
            (node, self.cluster[choices], np.ones_like(choices)),
        ]
        tail, head, room = map(np.concatenate, zip(*arcs, strict=True))
        graph = _graph(tail, head, np.minimum(room, 1 << 29).astype(np.int32), target + 1 + len(owners))
        flow = maximum_flow(graph, source, target).flow
        tail, head = np.arange(flow.shape[0]).repeat(np.diff(flow.indptr)), flow.indices
        moved = (tail > target) & (flow.data > 0)
        self._move(self.keys.searchsorted(self.rows[owners[tail[moved] - target - 1]] * k + head[moved]))
        return np.bincount(tail[head == k], flow.data[head == k], k)[:k].astype(np.int64)


def _graph(tail: np.ndarray, head: np.ndarray, values: np.ndarray, nodes: int) -> csr_array:
    """Return distinct arcs as SciPy's graph routines take them. An explicit zero is an arc."""
    order = np.argsort(tail * nodes + head, kind="stable")
    starts = tail[order].searchsorted(np.arange(nodes + 1))
    return csr_array((values[order], head[order].astype(np.int32), starts.astype(np.int32)), (nodes, nodes))


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Return which entries differ from the one before."""
    starts = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts
