"""Distance bounds save nothing while centres move far. Until they pay, only a few rows keep them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.simd import lane_count

_PROBED_COST = 1 / 32
"""The part of a pass that is spent on learning whether bounds would pay."""


@dataclass
class _RangeBounds:
    values: np.ndarray
    paying: bool = False
    kept: int = 0
    """The tiles of rows, from the first, whose bounds hold."""


class ProbedBounds(ABC):
    """One start's bounds, by range of rows. Costs are rough cycles.

    A row's bounds begin as `blank`, and its search then costs `row_search`.
    """

    def __init__(self, dtype: np.dtype, blank: list[float], row_search: float) -> None:
        self.width, self.blank = lane_count(dtype), np.array(blank, dtype)[:, None]
        self.row_search = row_search
        self.by_range: dict[int, _RangeBounds] = {}

    @property
    def paying(self) -> bool:
        """Whether some range gains from its bounds."""
        return any(state.paying for state in self.by_range.values())

    @abstractmethod
    def renumber(self, order: np.ndarray) -> None:
        """Give centre ``order[j]`` the number j."""

    @abstractmethod
    def move_to(self, centers: np.ndarray) -> None:
        """Take the centres for the next `update` of every range."""

    @abstractmethod
    def _search(self, rows: np.ndarray, labels: np.ndarray, values: np.ndarray) -> float:
        """Update labels and bounds, and return the cost. Each tile has a vector of `values` a bound."""

    def update(self, key: int, rows: np.ndarray, labels: np.ndarray, full_search: float) -> int:
        """Update the labels of the first rows of the range that `key` names, and return how many.

        At first the labels may be any centres' numbers. `full_search` is a row's cost without bounds.
        """
        shape = -(-len(rows) // self.width), len(self.blank), self.width
        if key not in self.by_range:
            self.by_range[key] = _RangeBounds(scratch(math.prod(shape), rows.dtype))
        state, probed = self.by_range[key], _PROBED_COST * min(1, full_search / self.row_search)
        kept = shape[0] if state.paying else min(shape[0], 2 + 2 * int(shape[0] * probed / 2))
        if kept > state.kept:
            state.values.reshape(shape)[state.kept : kept] = self.blank
        rows = rows[: kept * self.width]
        cost = self._search(rows, labels, state.values) / len(rows) + 6
        if kept <= state.kept:
            state.paying = cost < full_search * (1 if state.paying else 0.85)
        state.kept = kept
        return len(rows)
