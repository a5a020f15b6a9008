"""FLAME's linear system, and its solution by SciPy: a sparse factorisation or a Krylov method."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from gpuclust.backends.step import Versioned
from gpuclust.backends.steps.array_ops import Array
from gpuclust.host.blas import serial_blas

_FACTOR_WORK = 1e10
"""Factorise first if a banded factorisation, which a sparse one undercuts, takes fewer multiply-adds."""
_KRYLOV_STEPS = 2000
LEAST_RESIDUAL = 1e-15
"""No residual is known more finely than this."""
BLOCK_COLUMNS = 16
"""Membership columns that are solved together."""


@dataclass
class MembershipSystem:
    """FLAME's linear system. Rows that are near in number are near in space, and so are columns.

    A fixed row has full membership of its `initial_column`. Any other row has the weighted mean of its
    neighbours' memberships. These are the chances that a random walk stops at each column.
    """

    neighbors: Array
    """(n, K) int32. A fixed row lists only itself."""
    weights: Array
    """(n, K) float64, or (1, K) for weights that all rows share. They sum to 1."""
    initial_column: Array
    """(n,) int32: a first guess at each row's column, which is right for the fixed rows."""
    n_columns: int

    @property
    def free(self) -> np.ndarray:
        """Whether each row is not fixed."""
        return self.neighbors[:, 0] != np.arange(len(self.neighbors), dtype=np.int32)


@dataclass
class Corrections:
    """Sparse entries of some columns, row by row."""

    rows: Array
    """Each at most once, in any order."""
    sizes: Array
    columns: Array
    values: Array

    def moved(self, move: Callable[[Array], Array]) -> "Corrections":
        """Return the entries in another place."""
        return Corrections(*map(move, (self.rows, self.sizes, self.columns, self.values)))

    @classmethod
    def above(cls, floor: float, rows: np.ndarray, first_column: int, table: np.ndarray) -> "Corrections":
        """Keep the entries of a dense table that are larger than `floor`."""
        kept = np.abs(table) > floor
        columns = np.broadcast_to(np.arange(table.shape[1], dtype=np.int32) + first_column, table.shape)
        sizes = np.einsum("ij->i", kept, dtype=np.int32)
        return cls(rows[sizes > 0], sizes[sizes > 0], columns[kept], table[kept])


def _transitions(system: MembershipSystem) -> csr_array:
    """Return the weights as a matrix, in which a fixed row is empty."""
    (n_rows, count), free = system.neighbors.shape, system.free
    starts = np.zeros(n_rows + 1, np.int32 if n_rows * count < 2**31 else np.int64)
    np.cumsum(free * count, out=starts[1:])
    weights = np.broadcast_to(system.weights, system.neighbors.shape).compress(free, axis=0)
    neighbors = system.neighbors.compress(free, axis=0)
    return csr_array((weights.ravel(), neighbors.ravel(), starts), shape=(n_rows, n_rows))


class MembershipSolver:
    """Solves over all rows, however local the memberships are. Other back ends leave slow walks to it.

    A residual of at most r in every row leaves an error of at most r times the longest expected walk.
    Solvers bound that length and stop on the residual, as a small step alone proves nothing.
    """

    batch_columns = BLOCK_COLUMNS
    """How many columns to ask for at a time."""
    threaded = True
    """Whether several threads should call `corrections` at once."""

    def __init__(self, system: MembershipSystem) -> None:
        self.system = system
        self._lock = threading.Lock()
        self._matrix: Any = None
        self._factors: Any = None
        self._longest: float | None = None

    def corrections(self, columns: range, error: float, floor: float) -> list[Corrections]:
        """Return these columns of the memberships less the initial guess, each within `error`.

        Entries of at most `floor` in size are left out. `columns` starts at a multiple of `BLOCK_COLUMNS`.
        """
        with serial_blas():
            self._prepare()
            guess = (self.system.initial_column[:, None] == np.array(columns)).astype(np.float64)
            residual = -(self._matrix @ guess)
            residual[~self.system.free] = 0
            change = (
                None if self._longest is None else _bicgstab(self._matrix, residual, error / self._longest)
            )
            if change is None:
                change = self._factorised().solve(residual)
        return [Corrections.above(floor, np.arange(len(change)), columns.start, change)]

    def _prepare(self) -> None:
        with self._lock:
            if self._matrix is not None:
                return
            steps = _transitions(self.system)
            n_rows = steps.shape[0]
            system = csr_array(eye_array(n_rows) - steps)
            if not _is_narrow(steps, self.system.neighbors):
                # The walks' expected lengths solve the system for a right side of 1. A residual of
                # at most a half puts them within twice these values.
                lengths = _bicgstab(system, np.ones((n_rows, 1)), 0.5)
                self._longest = None if lengths is None else 2 * float(lengths.max())
            self._matrix = system

    def _factorised(self) -> Any:
        with self._lock:
            if self._factors is None:
                # The diagonal dominates, so it needs no pivoting that would spoil the ordering.
                self._factors = splu(
                    csc_array(self._matrix), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}
                )
            return self._factors


membership_solver = Versioned(MembershipSolver)


def _is_narrow(steps: csr_array, neighbors: np.ndarray) -> bool:
    """Return whether the rows can be ordered into a thin band, as in one or two dimensions."""
    position = np.empty(len(neighbors))
    position[reverse_cuthill_mckee(steps)] = np.arange(len(neighbors))
    stride = max(1, len(neighbors) // 4096)
    widths = np.abs(position[neighbors[::stride]] - position[::stride, None]).max(axis=1)
    work = float(np.mean(widths**2))
    return work * len(neighbors) <= _FACTOR_WORK and work <= 4000 * neighbors.shape[1]


def _bicgstab(system: csr_array, target: np.ndarray, limit: float) -> np.ndarray | None:
    """Solve for all columns at once, until no residual exceeds `limit`. Return None on failure."""

    def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", left, right)

    def ratios(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return np.divide(above, below, out=np.zeros_like(above), where=np.abs(below) > 1e-100)

    limit, solution, steps = max(limit, LEAST_RESIDUAL), np.zeros_like(target), 0
    while steps < _KRYLOV_STEPS:
        # The recurrence drifts from the true residual, so only the true one can end the solve.
        residual = target - system @ solution
        if np.abs(residual).max() <= limit:
            return solution
        shadow, direction = residual.copy(), residual.copy()
        overlap = dots(shadow, residual)
        for _ in range(_KRYLOV_STEPS // 8):
            steps += 1
            moved = system @ direction
            alpha = ratios(overlap, dots(shadow, moved))
            residual -= alpha * moved
            turned = system @ residual
            omega = ratios(dots(turned, residual), dots(turned, turned))
            solution += alpha * direction
            solution += omega * residual
            residual -= omega * turned
            largest = max(residual.max(), -residual.min())
            if largest <= limit / 2:
                break
            if not largest < 1e30:
                return None
            earlier, overlap = overlap, dots(shadow, residual)
            direction -= omega * moved
            direction *= ratios(overlap * alpha, earlier * omega)
            direction += residual
    return None
