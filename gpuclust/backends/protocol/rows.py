"""Rows held by a back end."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from gpuclust.backends.records import Extent
from gpuclust.backends.space import Space

PerRow = Any
"""An array with an entry a row, living where `Rows.values` does: NumPy, CuPy or Dask."""


class Rows(ABC):
    """A user's table on one back end. Construct it, `scan` it, `prepare` it, and then use the primitives.

    Primitives take and return working values (see `Space`) unless they say otherwise. Small arguments and
    results are NumPy arrays. No result may depend on the number of threads or on free memory.
    """

    backend: str
    space: Space
    weights: Any = None
    """Working weights, a float64 host array, or None for all ones."""
    is_working = False
    """Whether `values` are working values already, as in a sample."""
    came_from_device = False
    """Whether the user's rows were on a GPU, even if `values` is a downloaded copy."""

    def __init__(self, values: Any, first_row: int = 0, may_copy: bool = True) -> None:
        """Wrap a 2-D array of any real dtype and strides, which is never written to.

        Row numbers in records count from `first_row`. Without `may_copy`, the host holds no whole copy.
        """
        self.values = values
        self.n_rows: int = values.shape[0]
        self.n_features: int = values.shape[1]
        self.first_row = first_row
        self.may_copy = may_copy

    @abstractmethod
    def scan(self, metric: str) -> Extent:
        """Read the user's values once, for their range and their faults."""

    def prepare(self, space: Space, weights: Any = None) -> Self:
        """Fix the working values and weights."""
        self.space = space
        self.weights = weights
        return self

    @abstractmethod
    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the working rows at these positions, which may repeat, on the host."""

    def hold(self) -> None:  # noqa: B027
        """Get ready for many passes over the rows."""

    def like(self, rows: Any, weights: np.ndarray | None = None) -> Self:
        """Return working rows as resident data on this back end and in this space."""
        data = type(self)(rows)
        data.is_working = True
        return data.prepare(self.space, weights)

    def subset(self, indices: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Return some rows as resident data, with their own weights unless others are given."""
        if weights is None and self.weights is not None:
            weights = self.weights_of(indices)
        return self.like(self.take(indices), weights)

    def weights_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the working weights of some rows."""
        return np.ones(len(indices)) if self.weights is None else self.weights[indices]

    def choose_rows(self, size: int, rng: np.random.Generator, by_weight: bool = False) -> np.ndarray:
        """Draw up to `size` different rows of positive weight, and return their positions in order."""
        if self.weights is None:
            return np.sort(rng.choice(self.n_rows, min(size, self.n_rows), replace=False, shuffle=False))
        pool = np.flatnonzero(self.weights)
        chance = self.weights[pool] / self.weights.sum() if by_weight else None
        return np.sort(rng.choice(pool, min(size, len(pool)), replace=False, p=chance, shuffle=False))

    def sample(self, size: int, rng: np.random.Generator) -> Self:
        """Return a uniform sample of at most `size` rows, or these rows themselves if they are that few."""
        return self if self.n_rows <= size else self.subset(self.choose_rows(size, rng))

    def gathered(self) -> Self:
        """Return all rows in one process. Only for data that is known to be small."""
        return self
