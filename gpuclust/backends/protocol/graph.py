"""The primitives of nearest neighbours and FLAME."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from gpuclust.backends.protocol.rows import PerRow, Rows

MAX_GRAPH_ROWS = 2**31 - 1
"""Neighbours are numbered in 32 bits."""
NEIGHBORS_WAY_OUT = "Lower n_neighbors, or pass the queries in blocks."
_NEEDS_ONE_PROCESS = "A neighbour search needs all rows in one process."
BLOCK_COLUMNS = 16
"""Membership columns that are solved together."""


@dataclass
class Walk:
    """FLAME's linear system, on the host. Rows that are near in number are near in space, and so are columns.

    A fixed row has full membership of its `home`. Any other row has the weighted mean of its neighbours'
    memberships. These are the chances that a random walk along the neighbours stops at each column.
    """

    neighbors: np.ndarray
    """(n, K) int32. A fixed row lists only itself."""
    weights: np.ndarray
    """(n, K) float64, or (1, K) for weights that all rows share. They sum to 1."""
    home: np.ndarray
    """(n,) int32: a first guess at each row's column, which is right for the fixed rows."""
    n_columns: int

    @property
    def free(self) -> np.ndarray:
        """Whether each row is not fixed."""
        return self.neighbors[:, 0] != np.arange(len(self.home), dtype=np.int32)


@dataclass
class Corrections:
    """Sparse entries of some columns, row by row."""

    rows: np.ndarray
    """Each at most once, in any order."""
    sizes: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def above(cls, floor: float, rows: np.ndarray, first_column: int, table: np.ndarray) -> "Corrections":
        """Keep the entries of a dense table that are larger than `floor`."""
        kept = np.abs(table) > floor
        columns = np.broadcast_to(np.arange(table.shape[1], dtype=np.int32) + first_column, table.shape)
        sizes = np.einsum("ij->i", kept, dtype=np.int32)
        return cls(rows[sizes > 0], sizes[sizes > 0], columns[kept], table[kept])


class Flow(ABC):
    """Solves a `Walk`.

    A residual of at most r in every row leaves an error of at most r times the longest expected walk.
    Solvers bound that length and stop on the residual, as a small step alone proves nothing.
    """

    batch_columns = BLOCK_COLUMNS
    """How many columns to ask for at a time."""
    threaded = True
    """Whether several threads should call `corrections` at once."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk

    @abstractmethod
    def corrections(self, columns: range, error: float, floor: float) -> list[Corrections]:
        """Return these columns of the memberships less full membership of `home`, each within `error`.

        Entries of at most `floor` in size are left out. `columns` starts at a multiple of `BLOCK_COLUMNS`.
        """


class GraphPrimitives(Rows):
    """Searches among rows, and the solver that goes with the back end."""

    flow: ClassVar[type[Flow]]

    def neighbors(self, count: int, queries: Self | None = None, unit: float = 1.0) -> tuple[PerRow, PerRow]:
        """Return the distances and int32 numbers of each query's `count` nearest rows, nearest first.

        Without `queries`, each row is a query and is not its own neighbour. Distances are `unit` times
        ``space.distance``, in the working dtype. The choice among equally near rows is fixed but unspecified.
        """
        raise TypeError(_NEEDS_ONE_PROCESS)

    def fingerprints(self) -> np.ndarray:
        """Return a uint64 hash of each working row, on the host. Equal rows have equal hashes."""
        raise TypeError(_NEEDS_ONE_PROCESS)
