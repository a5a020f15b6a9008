"""FLAME's memberships by SciPy: a sparse factorisation where that is cheap, else a Krylov method."""

import threading
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from gpuclust.backends.protocol.graph import Corrections, Flow, Walk
from gpuclust.backends.threads import serial_blas

_FACTOR_WORK = 1e10
"""Factorise first if a banded factorisation, which a sparse one undercuts, takes fewer multiply-adds."""
_KRYLOV_STEPS = 2000
LEAST_RESIDUAL = 1e-15
"""No residual is known more finely than this."""


def _transitions(walk: Walk) -> csr_array:
    """Return the weights as a matrix, in which a fixed row is empty."""
    (n_rows, count), free = walk.neighbors.shape, walk.free
    starts = np.zeros(n_rows + 1, np.int32 if n_rows * count < 2**31 else np.int64)
    np.cumsum(free * count, out=starts[1:])
    weights = np.broadcast_to(walk.weights, walk.neighbors.shape).compress(free, axis=0)
    neighbors = walk.neighbors.compress(free, axis=0)
    return csr_array((weights.ravel(), neighbors.ravel(), starts), shape=(n_rows, n_rows))


class NumpyFlow(Flow):
    """Solves over all rows, however local the memberships are. Other back ends leave slow walks to it."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self._lock = threading.Lock()
        self._system: Any = None
        self._factors: Any = None
        self._longest: float | None = None

    def corrections(self, columns: range, error: float, floor: float) -> list[Corrections]:
        with serial_blas():
            self._prepare()
            guess = (self.walk.home[:, None] == np.array(columns)).astype(np.float64)
            residual = -(self._system @ guess)
            residual[~self.walk.free] = 0
            change = (
                None if self._longest is None else _bicgstab(self._system, residual, error / self._longest)
            )
            if change is None:
                change = self._factorised().solve(residual)
        return [Corrections.above(floor, np.arange(len(change)), columns.start, change)]

    def _prepare(self) -> None:
        with self._lock:
            if self._system is not None:
                return
            steps = _transitions(self.walk)
            n_rows = steps.shape[0]
            system = csr_array(eye_array(n_rows) - steps)
            if not _is_narrow(steps, self.walk.neighbors):
                # Expected lengths solve the same system for a residual of 1. Half of that is left.
                lengths = _bicgstab(system, np.ones((n_rows, 1)), 0.5)
                self._longest = None if lengths is None else 2 * float(lengths.max())
            self._system = system

    def _factorised(self) -> Any:
        with self._lock:
            if self._factors is None:
                # The diagonal dominates, so it needs no pivoting that would spoil the ordering.
                self._factors = splu(
                    csc_array(self._system), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}
                )
            return self._factors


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
