"""FLAME's memberships by pushing residuals, which touches only the rows that a column reaches.

Pushing a row adds its residual to its value, and passes the weighted residual to the rows that have it as a
neighbour. That is FLAME's update for one row. A queue holds the rows whose residual has changed.
"""

import math
import threading

import numpy as np
from scipy.sparse import csr_array

from gpuclust.backends.numba.jit import helper, kernel, scratch
from gpuclust.backends.numba.simd import bits, fma, item, lanes, load, splat, store
from gpuclust.backends.steps.memberships import (
    BLOCK_COLUMNS,
    Corrections,
    MembershipSolver,
    MembershipSystem,
    membership_solver,
)

_CALL_EDGES = 1 << 25
"""Edges in one compiled call, which Ctrl-C has to wait for."""
_LENGTH_SLACK = 0.9
_STRETCH = 128
_LENGTH_SWEEPS, _COLUMN_PUSHES = 600, 1000
"""Updates a row beyond which walks count as slow, for their expected lengths and for a block of columns."""
_HEAD, _WAITING, _REACHED = range(3)


@kernel
def reverse_edges(
    neighbors: np.ndarray,
    initial_column: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    ranks: np.ndarray,
    on_border: np.ndarray,
) -> None:
    """List for each row the free rows that have it as a neighbour, and at which rank. `starts` is all 0."""
    n_rows, count = neighbors.shape
    for row in range(n_rows):
        if item(neighbors, row * count) != row:
            differs = False
            for edge in range(row * count, (row + 1) * count):
                starts[np.uint32(item(neighbors, edge))] += 1
                differs |= item(initial_column, item(neighbors, edge)) != item(initial_column, row)
            on_border[row] = differs
    for row in range(n_rows):
        starts[row + 1] += starts[row]
    for row in range(n_rows - 1, -1, -1):
        if item(neighbors, row * count) != row:
            for rank in range(count):
                target = np.uint32(item(neighbors, row * count + rank))
                at = starts[target] - 1
                starts[target], sources[np.uint64(at)], ranks[np.uint64(at)] = at, row, rank


@kernel
def extend_lengths(neighbors: np.ndarray, weights: np.ndarray, first: int, lengths: np.ndarray) -> int:
    """Raise `lengths` toward the walks' expected lengths. Return the rows of the sweeps that were repeated.

    Each stretch of rows is swept until no length rises by more than the slack, which bounds the residual.
    """
    (n_rows, count), repeated = neighbors.shape, 0
    stride = count if len(weights) > 1 else 0
    for start in range(first, n_rows, _STRETCH):
        rise = np.inf
        while rise > _LENGTH_SLACK and repeated * count < _CALL_EDGES:
            rise = 0.0
            for row in range(max(start, 0), min(start + _STRETCH, n_rows)):
                if item(neighbors, row * count) != row:
                    length = 1.0
                    for rank in range(count):
                        theirs = item(lengths, item(neighbors, row * count + rank))
                        length += item(weights, row * stride + rank) * theirs
                    rise = max(rise, length - item(lengths, row))
                    lengths[np.uint64(row)] = length
            repeated += _STRETCH if rise > _LENGTH_SLACK else 0
    return repeated


@helper
def _reach(row: int, slots: np.ndarray, rows: np.ndarray, cells: np.ndarray, state: np.ndarray) -> int:
    """Give a row the next slot of `cells`, whose first half holds residuals and whose second values."""
    slot = slots[row] = state[_REACHED]
    rows[slot] = row
    state[_REACHED] += 1
    for at in range(BLOCK_COLUMNS * slot, BLOCK_COLUMNS * (slot + 1), lanes(cells)):
        store(cells, at, splat(cells, 0))
        store(cells, at + len(cells) // 2, splat(cells, 0))
    return slot


@kernel
def push_columns(
    starts: np.ndarray,
    sources: np.ndarray,
    ranks: np.ndarray,
    weights: np.ndarray,
    seeds: np.ndarray,
    seed_lanes: np.ndarray,
    seed_values: np.ndarray,
    limit: float,
    overshoot: float,
    slots: np.ndarray,
    rows: np.ndarray,
    cells: np.ndarray,
    queue: np.ndarray,
    queued: np.ndarray,
    state: np.ndarray,
) -> int:
    """Add the seeds to the residuals, and push those above `limit`. Return the edges visited."""
    head, waiting, edges, n_rows = state[_HEAD], state[_WAITING], 0, len(slots)
    stride = weights.shape[1] if len(weights) > 1 else 0
    for seed in range(len(seeds)):
        slot = slots[seeds[seed]]
        if slot < 0:
            slot = queue[waiting] = _reach(np.int64(seeds[seed]), slots, rows, cells, state)
            queued[slot] = 1
            waiting += 1
        cells[BLOCK_COLUMNS * slot + seed_lanes[seed]] += seed_values[seed]
    while waiting and edges < _CALL_EDGES:
        own = item(queue, head)
        head, waiting = (head + 1 if head + 1 < n_rows else 0), waiting - 1
        queued[np.uint32(own)] = 0
        row = item(rows, own)
        for lane in range(0, BLOCK_COLUMNS, lanes(cells)):
            at = BLOCK_COLUMNS * own + lane
            residual = load(cells, at)
            if not bits(abs(residual) > limit):
                continue
            amount = residual * overshoot
            store(cells, at, residual - amount)
            store(cells, at + len(cells) // 2, load(cells, at + len(cells) // 2) + amount)
            edges += item(starts, row + 1) - item(starts, row) + 1
            for edge in range(item(starts, row), item(starts, row + 1)):
                source = np.int64(item(sources, edge))
                slot = item(slots, source)
                if slot < 0:
                    slot = _reach(source, slots, rows, cells, state)
                to, weight = (
                    BLOCK_COLUMNS * slot + lane,
                    item(weights, source * stride + item(ranks, edge)),
                )
                store(cells, to, fma(amount, weight, load(cells, to)))
                if not item(queued, slot):
                    queue[(head + waiting) % n_rows], queued[slot], waiting = slot, 1, waiting + 1
            if not item(queued, own):  # overshooting left it a residual
                queue[(head + waiting) % n_rows], queued[own], waiting = own, 1, waiting + 1
    state[_HEAD], state[_WAITING] = head, waiting
    return edges


@membership_solver.on("numba")
class QueueSolver(MembershipSolver):
    """Pushes while walks are short, and otherwise solves as the NumPy back end does."""

    def __init__(self, system: MembershipSystem) -> None:
        super().__init__(system)
        n_rows, count = system.neighbors.shape
        starts, on_border = np.zeros(n_rows + 1, np.int64), np.zeros(n_rows, bool)
        sources = np.empty(n_rows * count, np.int32)
        ranks = np.empty(n_rows * count, np.promote_types(np.uint16, np.min_scalar_type(count)))
        reverse_edges(system.neighbors, system.initial_column, starts, sources, ranks, on_border)
        self._edges = starts, sources, ranks, system.weights
        # The guess has residuals only where a row and its neighbours have different initial columns.
        self._border = border = np.flatnonzero(on_border).astype(np.int32)
        columns = system.initial_column.take(np.column_stack([system.neighbors[border], border]))
        shares = np.full(columns.shape, -1.0)
        shares[:, :count] = system.weights[border] if len(system.weights) > 1 else system.weights
        entries = shares.ravel(), columns.ravel(), np.arange(len(border) + 1) * (count + 1)
        self._seeds = csr_array(entries, shape=(len(border), system.n_columns)).tocsc()
        self._lengths = self._bound_lengths()
        self._local = threading.local()

    def _bound_lengths(self) -> tuple[float, float] | None:
        """Return upper estimates of the mean and the longest expected walk, or None if walks are slow."""
        n_rows = len(self.system.initial_column)
        lengths, first = np.zeros(n_rows), 0
        allowance = _LENGTH_SWEEPS * n_rows + _CALL_EDGES // self.system.neighbors.shape[1]
        while repeated := extend_lengths(self.system.neighbors, self.system.weights, first, lengths):
            # Two rows that mostly step to each other settle fast only within one stretch, so vary the cut.
            first, allowance = -((37 - first) % _STRETCH), allowance - repeated - n_rows
            if allowance < 0:
                return None
        lengths /= 1 - _LENGTH_SLACK
        return float(lengths.mean()), float(lengths.max())

    def corrections(self, columns: range, error: float, floor: float) -> list[Corrections]:
        if self._lengths is not None:
            mean, longest = self._lengths
            # Pushing more than the residual anticipates what flows back, the more so in long walks.
            # That can diverge on a lopsided graph, where plain pushing cannot.
            for overshoot in (min(2 / (1 + math.sqrt(18 / max(mean, 18))), 1.75), 1.0):
                if found := self._push(columns, error / longest, overshoot):
                    return [Corrections.above(floor, found[0], columns.start, found[1])]
        return super().corrections(columns, error, floor)

    def _push(self, columns: range, limit: float, overshoot: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the rows reached and their values, or None on failure to converge."""
        n_rows, count = self.system.neighbors.shape
        if not hasattr(self._local, "arrays"):
            slots, rows, queue = np.full((3, n_rows), -1, np.int32)
            cells = scratch(2 * BLOCK_COLUMNS * n_rows, np.dtype(np.float64))
            self._local.arrays = slots, rows, cells, queue, np.zeros(n_rows, np.int8)
        slots, rows, cells, _, queued = self._local.arrays
        ends = self._seeds.indptr[columns.start : columns.stop + 1]
        span, seed_lanes = slice(ends[0], ends[-1]), np.arange(len(columns)).repeat(np.diff(ends))
        seeds = [self._border[self._seeds.indices[span]], seed_lanes, self._seeds.data[span]]
        state, edges = np.zeros(3, np.int64), 0
        while True:
            edges += push_columns(*self._edges, *seeds, limit, overshoot, *self._local.arrays, state)
            seeds, reached = [array[:0] for array in seeds], rows[: state[_REACHED]]
            values = cells.reshape(2, n_rows, BLOCK_COLUMNS)[1, : len(reached), : len(columns)]
            bounded = values.min(initial=0) > -4 and values.max(initial=0) < 4
            if not (state[_WAITING] and bounded and edges <= _COLUMN_PUSHES * len(reached) * count):
                break
        slots[reached], queued[: len(reached)] = -1, 0
        return (reached, values) if bounded and not state[_WAITING] else None
