"""What algorithms hold: a source of working rows, with the executor that runs steps over it."""

import sys
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from gpuclust.backends.space import Space
from gpuclust.backends.step import P, R, Step
from gpuclust.host.memory import Output, require_host_memory

PerRow = Any
"""An array with an entry a row, living where `Source.values` does: NumPy, CuPy or Dask."""
SMALL_VALUES = 1 << 22
"""Sparse rows that would have no more values if they were dense are treated just as dense ones are."""


def random_rows(n_rows: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw up to `size` different positions, and return them in order."""
    return np.sort(rng.choice(n_rows, min(size, n_rows), replace=False, shuffle=False))


class Executor(ABC):
    """Runs steps over a source, and merges their records."""

    name: str
    """Selects the steps' versions."""

    @abstractmethod
    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> "Source":
        """Return the source for an array."""

    @abstractmethod
    def run(self, step: Step, data: Any, *arguments: Any) -> Any:
        """Return a step's result. It may depend neither on the number of threads nor on free memory."""


class Source(ABC):
    """A user's table. Open it, run `scan`, `prepare` it, and then run any step.

    Steps take and return working values (see `Space`). Small arguments and results are NumPy arrays.
    """

    space: Space
    weights: Any = None
    """Working weights, a float64 host array, or None for all ones."""
    is_working = False
    """Whether `values` are working values already, as in a sample."""
    came_from_device = False
    """Whether the user's rows were on a GPU, even if `values` is a downloaded copy."""
    most_gathered = sys.maxsize
    """How many rows may be brought into this process at once."""
    is_sparse = is_large_and_sparse = False
    """The second means that a dense copy of all rows is out of the question."""
    void = np.empty(0, np.intp)
    """The positions of the sparse or gapped rows that have nothing to compare. Their weight is 0."""

    def __init__(self, executor: Executor, values: Any, first_row: int = 0, may_copy: bool = True) -> None:
        """Wrap a 2-D array of any real dtype and strides, which is never written to.

        Row numbers in records count from `first_row`. Without `may_copy`, the host holds no whole copy.
        """
        self.executor, self.backend = executor, executor.name
        self.values, self.first_row, self.may_copy = values, first_row, may_copy
        self.n_rows: int = values.shape[0]
        self.n_features: int = values.shape[1]
        self.row_values = self.n_features
        """How many values a pass reads for each row."""

    def run(self, step: Step[P, R], *arguments: P.args, **options: P.kwargs) -> R:
        """Run a step over these rows."""
        return self.executor.run(step, self, *arguments, **options)

    def prepare(self, space: Space, weights: Any = None) -> Self:
        """Fix the working values and weights."""
        self.space, self.weights = space, weights
        return self

    @abstractmethod
    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the working rows at these positions, which may repeat, on the host: dense and complete."""

    def stored_rows(self, indices: np.ndarray) -> Any:
        """Return `take` in the source's own form: as a sparse array, or with its missing cells."""
        return self.take(indices)

    def to_host(self, per_row: PerRow) -> np.ndarray:
        """Return a per-row array as a host array."""
        return np.asarray(per_row)

    def require_room(self, output: Output) -> None:
        """Raise the `MemoryError` of a per-row result now, before a fit is spent on it."""
        if isinstance(self.values, np.ndarray):
            require_host_memory(output.what, self.n_rows * output.row_bytes, output.way_out)

    def wrap_working_rows(self, rows: Any, weights: np.ndarray | None = None) -> "Source":
        """Return working rows as a source in this process, on this back end and in this space."""
        data = self.executor.open(rows)
        data.is_working = True
        return data.prepare(self.space, weights)

    def subset(self, indices: np.ndarray, weights: np.ndarray | None = None) -> "Source":
        """Return some rows, with their own weights unless others are given."""
        if weights is None and self.weights is not None:
            weights = self.weights[indices]
        return self.wrap_working_rows(self.take(indices), weights)

    def weights_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the working weights of some rows."""
        return np.ones(len(indices)) if self.weights is None else self.weights[indices]

    def choose_rows(self, size: int, rng: np.random.Generator, by_weight: bool = False) -> np.ndarray:
        """Draw up to `size` different rows of positive weight, and return their positions in order."""
        if self.weights is None:
            return random_rows(self.n_rows, size, rng)
        pool = np.flatnonzero(self.weights)
        chance = self.weights[pool] / self.weights.sum() if by_weight else None
        return np.sort(rng.choice(pool, min(size, len(pool)), replace=False, p=chance, shuffle=False))

    def sample(self, size: int, rng: np.random.Generator) -> "Source":
        """Return a uniform sample of at most `size` rows, or these rows themselves if they are that few."""
        return self if self.n_rows <= size else self.subset(self.choose_rows(size, rng))

    def host_rows(self, indices: np.ndarray) -> Any:
        """Return `take`, or a sparse array if that would be large."""
        large = self.is_sparse and len(indices) * self.n_features > SMALL_VALUES
        return self.stored_rows(indices) if large else self.take(indices)

    def small_sample(self, size: int, rng: np.random.Generator) -> Any:
        """Return at most `size` random `host_rows`."""
        return self.host_rows(self.choose_rows(min(size, self.most_gathered), rng))

    def on_used_columns(self) -> tuple["Source", np.ndarray] | None:
        """Return the rows on just the columns that have entries, and those columns, if most have none."""
        return None

    def reopened(self) -> "Source":
        """Return the user's values as another source, which is not yet prepared."""
        return self.executor.open(self.values, may_copy=False)

    def gathered(self, always: bool = False) -> "Source":
        """Return all rows in this process, if `always` or if they are at most `most_gathered`."""
        return self
