"""How `effort` and the shape of the data become the sizes of a k-means search."""

import math
from dataclasses import dataclass

FEW_CLUSTERS = 64
"""Up to this many, k-means++ is quick, and meeting every centre costs about as much as meeting candidates."""
FIRST_ROWS = 64 * FEW_CLUSTERS
"""These place the `FEW_CLUSTERS` centres from which a search among candidates grows."""
EARLY_CLUSTERS = 256
"""Up to this many, meeting every centre costs a row less than the rounds of splits that lead there."""
_CANDIDATES = 32
"""The centres, nearest to its own, among which a row may move. Half as many cost about 0.5% of SSE."""
_LOCAL_VALUES = 1 << 18
"""On smaller data, candidates cost each cluster more than they save."""
ROWS_A_CLUSTER = 256
"""In the sample. A mean of this many rows adds 0.4% to their squared error."""
_LEAST_ROWS_A_CLUSTER = 32
"""At any effort. Fewer would add over 3% to the error, and save little beside labelling all rows."""
_LEAST_ROWS = 1 << 13
"""A smaller sample would save less than drawing it costs."""
_CHEAP_WORK = 2e9
"""Multiply-adds that take a few hundredths of a second. Work below this goes on while it gains anything."""
_TOLERATED = 3e-4
"""At a tenth of the effort, faults then add under 0.3% to the SSE: a tenth of what fewer swaps do."""
_ROUNDS = 2, 24
"""Of swaps. The first two bring most of the gain."""


@dataclass(frozen=True)
class Budget:
    """What a search for `k` centres among `n` rows of `d` features may spend."""

    n: int
    d: int
    k: int
    effort: float = 1.0

    @property
    def sample_rows(self) -> int:
        """How many rows to search on."""
        values = self.k * self.d
        # With few rows for its features, splitting a cluster's noise gains as much as parting two clusters.
        wide = min(8 * values, _CHEAP_WORK / values)
        # A search takes about a hundred steps. On an eighth of the rows it costs as much as the last run.
        cheap = max(_CHEAP_WORK / (100 * self.k * (self.d + 8)), self.n / 8, _LEAST_ROWS)
        rows = max(ROWS_A_CLUSTER * self.k, wide, min(cheap, 1 << 16))
        return max(int(self.effort * rows), _LEAST_ROWS_A_CLUSTER * self.k)

    @property
    def seeding_rows(self) -> int:
        """How many rows to draw starts from, which takes far fewer than placing centres well."""
        return max(int(self.effort * max(_LEAST_ROWS, ROWS_A_CLUSTER * self.k / 8)), 4 * self.k)

    @property
    def candidates(self) -> int:
        """How many centres a row meets in a step of the search, or 0 for all of them."""
        local = self.k > FEW_CLUSTERS and self.n * (self.d + 8) >= _LOCAL_VALUES
        return local * _CANDIDATES

    @property
    def early_candidates(self) -> int:
        """The same, while the centres are still to be split again."""
        return self.candidates if self.effort > 0.5 else min(self.candidates, _CANDIDATES // 2)

    @property
    def settling_steps(self) -> tuple[int, int]:
        """How many steps follow a round's splits, and its merges."""
        return (2, 3) if self.effort > 0.5 else (1, 1)

    @property
    def starts(self) -> int:
        """How many starts to try. Only on tiny data, where they share Python's time, do they beat swaps."""
        return max(1, min(math.ceil(8 * self.effort), int(self.effort * (1 << 18) / self._work(self.k))))

    @property
    def rounds(self) -> int:
        """The most rounds of swaps."""
        # As k grows, a round costs ever less beside the one exact assignment.
        least = max(_ROUNDS[0], math.ceil(math.sqrt(self.k) / 16))
        cheap = min(_CHEAP_WORK / self._work(self.candidates or self.k), _ROUNDS[1])
        return int(self.effort * max(least, cheap))

    @property
    def least_repair(self) -> float:
        """The share of the SSE that a round of repairs must promise, where rounds are long and effort low."""
        return _TOLERATED * max(1 / self.effort - 1, 0) if self.candidates else 0.0

    @property
    def lloyd_steps(self) -> int:
        """How many exact steps on all rows are worth their time after a search among candidates."""
        return int(self.effort * 10 * _CHEAP_WORK / self._work(self.k))

    def _work(self, centers: int) -> float:
        """Return the multiply-adds of one step. Comparing a distance costs as much as 8 features."""
        return float(self.n) * centers * (self.d + 8)
