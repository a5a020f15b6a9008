"""The small host results of steps. Threads, streamed blocks and Dask chunks combine through `merge`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


class Additive:
    """Base of dataclasses whose fields are all float64 sums."""

    def merge(self, later: Self) -> Self:
        """Combine with the record of the rows that follow."""
        return type(self)(**{name: value + getattr(later, name) for name, value in vars(self).items()})


def join_starts(each: list[Any]) -> Any:
    """Join the sums of single starts into those of the batch."""
    if len(each) == 1:
        return each[0]
    return type(each[0])(**{name: np.concatenate([vars(s)[name] for s in each]) for name in vars(each[0])})


@dataclass
class Extent:
    """What a first pass learns of the user's values."""

    low: np.ndarray
    """Least value of each column, as float64. Meaningless if there is a `bad_cell`."""
    high: np.ndarray
    bad_cell: tuple[int, int] | None = None
    """Row and column of the first NaN or infinity."""
    flat_row: int | None = None
    """The first row that a row metric cannot normalise: zero for cosine, constant for correlation."""
    has_tiny: bool = False
    """Whether some value is not zero, yet smaller in size than `space.TINY`."""

    @property
    def is_finite(self) -> bool:
        """Whether all values are. A NaN is both the least and the greatest to `argmin` and `argmax`."""
        return bool(self.low[self.low.argmin()] > -np.inf and self.high[self.high.argmax()] < np.inf)

    def merge(self, later: "Extent") -> "Extent":
        """Combine with the record of the rows that follow."""
        return Extent(
            np.minimum(self.low, later.low),
            np.maximum(self.high, later.high),
            self.bad_cell or later.bad_cell,
            later.flat_row if self.flat_row is None else self.flat_row,
            self.has_tiny or later.has_tiny,
        )


@dataclass
class Least:
    """A minimum over the rows."""

    value: float

    def merge(self, later: "Least") -> "Least":
        """Combine with the record of the rows that follow."""
        return Least(min(self.value, later.value))


@dataclass
class CenterSums(Additive):
    """What a Lloyd step needs of each cluster."""

    weight: np.ndarray
    """(starts, k): Σ w."""
    total: np.ndarray
    """(starts, k, d): Σ w x."""

    @staticmethod
    def of(table: np.ndarray) -> "CenterSums":
        """Split (starts, k, d + 1) sums whose last column is the weight."""
        return CenterSums(table[..., -1], table[..., :-1])

    def completed(self, centers: np.ndarray) -> "CenterSums":
        """Return sums whose `total` is `weight` times the mean. Only gapped rows need `centers`."""
        return self


@dataclass
class FuzzySums(CenterSums):
    """The same with w u^m for w."""

    objective: np.ndarray
    """(starts,): J for the given centres and their best memberships."""

    @staticmethod
    def of_offsets(table: np.ndarray, batch: np.ndarray, objective: np.ndarray) -> "FuzzySums":
        """Split (starts, k, d + 1) sums of the rows' offsets from the centres, and last of their weights."""
        return FuzzySums(table[..., -1], table[..., :-1] + table[..., -1:] * batch, objective)


@dataclass
class GappedSums(FuzzySums):
    """The sums of rows with missing cells. In `total` and `observed`, a row counts d / o times."""

    observed: np.ndarray
    """(starts, k, d): the weight of the cells in `total`."""

    @staticmethod
    def of_table(table: np.ndarray, objective: float = 0.0) -> "GappedSums":
        """Split one start's (k, 2 d + 1) sums: `total`, `observed` and `weight`."""
        d = table.shape[1] // 2
        return GappedSums(table[None, :, -1], table[None, :, :d], np.array([objective]), table[None, :, d:-1])

    def means(self, otherwise: Any) -> np.ndarray:
        """Return the mean of each feature's observed cells, or `otherwise` where there are none."""
        seen = self.observed > 0
        return np.where(seen, self.total / np.where(seen, self.observed, 1), otherwise)

    def completed(self, centers: np.ndarray) -> CenterSums:
        return CenterSums(self.weight, self.means(centers) * self.weight[..., None])


@dataclass
class ClusterCosts(Additive):
    """How well each centre serves its rows. Each field is (starts, k), or (k,) from `assign`."""

    weight: np.ndarray
    cost: np.ndarray
    """Σ w ‖x − v‖²."""


@dataclass
class FarRows:
    """The rows farthest from their centres: farthest first, the lowest row number on a tie."""

    limit: int
    index: np.ndarray
    cost: np.ndarray
    """Squared distance, unweighted."""
    label: np.ndarray

    @classmethod
    def top(cls, limit: int, index: np.ndarray, cost: np.ndarray, label: np.ndarray) -> "FarRows":
        """Keep the best `limit` of some candidates."""
        keep = np.lexsort((index, -cost))[:limit]
        return cls(limit, index[keep], cost[keep], label[keep])

    def merge(self, later: "FarRows") -> "FarRows":
        """Combine with the record of the rows that follow."""
        fields = ("index", "cost", "label")
        return self.top(self.limit, *(np.concatenate([getattr(self, f), getattr(later, f)]) for f in fields))


@dataclass
class DrawnRows:
    """An importance sample, in row order."""

    index: np.ndarray
    weight: np.ndarray
    """The row's weight over its chance of being drawn."""

    def merge(self, later: "DrawnRows") -> "DrawnRows":
        """Combine with the record of the rows that follow."""
        return DrawnRows(
            np.concatenate([self.index, later.index]), np.concatenate([self.weight, later.weight])
        )
