"""FLAME's memberships by pushing residuals, which touches only the rows that a column reaches.

Pushing a row adds its residual to its value, and passes the weighted residual to the rows that have it as a
neighbour. That is FLAME's update for one row. A queue holds the rows whose residual has changed.
"""

import math
import threading

import numpy as np
from scipy.sparse import csc_array, csr_array

from gpuclust.backends.numba.jit import helper, kernel, scratch
from gpuclust.backends.numba.simd import bits, fma, item, lanes, load, splat, store
from gpuclust.backends.numpy.flow import NumpyFlow, transitions
from gpuclust.backends.protocol.graph import BLOCK_COLUMNS, Walk

_CALL_EDGES = 1 << 25
"""Edges in one compiled call, which Ctrl-C has to wait for."""
_LENGTH_SLACK = 0.9
_LENGTH_PUSHES = 150
_COLUMN_PUSHES = 1000
"""Pushes a row beyond which a walk counts as slow, for its expected lengths and for its columns."""
_HEAD, _WAITING, _REACHED = range(3)


@kernel
def push_lengths(
    starts: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    lengths: np.ndarray,
    residual: np.ndarray,
    queue: np.ndarray,
    state: np.ndarray,
) -> int:
    """Raise `lengths` toward the expected lengths of the walks. Return the edges visited."""
    head, waiting, edges, n_rows = state[_HEAD], state[_WAITING], 0, len(lengths)
    while waiting and edges < _CALL_EDGES:
        row = np.uint32(queue[head])
        head, waiting = (head + 1 if head < n_rows else 0), waiting - 1
        amount, residual[row] = residual[row], 0.0
        lengths[row] += amount
        edges += starts[row + 1] - starts[row] + 1
        for edge in range(starts[row], starts[row + 1]):
            source = np.uint32(item(sources, edge))
            before = residual[source]
            after = residual[source] = before + item(weights, edge) * amount
            queue[np.uint64(head + waiting - (n_rows + 1 if head + waiting > n_rows else 0))] = source
            waiting += (before <= _LENGTH_SLACK) & (after > _LENGTH_SLACK)
    state[_HEAD], state[_WAITING] = head, waiting
    return edges


@helper
def _reach(row: int, slots: np.ndarray, rows: np.ndarray, cells: np.ndarray, state: np.ndarray) -> int:
    """Give a row the next slot: its residuals and then its values, in `cells`."""
    slot = slots[row] = state[_REACHED]
    rows[slot] = row
    state[_REACHED] += 1
    for at in range(2 * BLOCK_COLUMNS * slot, 2 * BLOCK_COLUMNS * (slot + 1), lanes(cells)):
        store(cells, at, splat(cells, 0))
    return slot


@kernel
def push_columns(
    starts: np.ndarray,
    sources: np.ndarray,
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
    for seed in range(len(seeds)):
        slot = slots[seeds[seed]]
        if slot < 0:
            slot = queue[waiting] = _reach(np.int64(seeds[seed]), slots, rows, cells, state)
            queued[slot] = 1
            waiting += 1
        cells[2 * BLOCK_COLUMNS * slot + seed_lanes[seed]] += seed_values[seed]
    while waiting and edges < _CALL_EDGES:
        own = item(queue, head)
        head, waiting = (head + 1 if head < n_rows else 0), waiting - 1
        queued[np.uint32(own)] = 0
        row = item(rows, own)
        for lane in range(0, BLOCK_COLUMNS, lanes(cells)):
            at = 2 * BLOCK_COLUMNS * own + lane
            residual = load(cells, at)
            if not bits(abs(residual) > limit):
                continue
            amount = residual * overshoot
            store(cells, at, residual - amount)
            store(cells, at + BLOCK_COLUMNS, load(cells, at + BLOCK_COLUMNS) + amount)
            edges += item(starts, row + 1) - item(starts, row) + 1
            # The last turn of the loop queues the row itself, whose residual is not 0.
            for edge in range(item(starts, row), item(starts, row + 1) + 1):
                slot = own
                if edge < item(starts, row + 1):
                    slot = item(slots, item(sources, edge))
                    if slot < 0:
                        slot = _reach(np.int64(item(sources, edge)), slots, rows, cells, state)
                    to = 2 * BLOCK_COLUMNS * slot + lane
                    store(cells, to, fma(amount, item(weights, edge), load(cells, to)))
                queue[np.uint64(head + waiting - (n_rows + 1 if head + waiting > n_rows else 0))] = slot
                waiting += 1 - item(queued, slot)
                queued[np.uint32(slot)] = 1
    state[_HEAD], state[_WAITING] = head, waiting
    return edges


class NumbaFlow(NumpyFlow):
    """Pushes while walks are short, and otherwise solves as the NumPy back end does."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        steps, n_rows = transitions(walk), len(walk.home)
        inflow = steps.tocsc()
        self._edges = inflow.indptr.astype(np.int64), inflow.indices.astype(np.int32, copy=False), inflow.data
        # The guess is off only where a row and its neighbours have different homes.
        guess = csr_array((np.ones(n_rows), walk.home, np.arange(n_rows + 1)), shape=(n_rows, walk.n_columns))
        border = np.flatnonzero((walk.home.take(walk.neighbors) != walk.home[:, None]).any(axis=1))
        self._seeds = csc_array(steps[border] @ guess - guess[border])
        self._border = border.astype(np.int32)
        self._lengths = self._bound_lengths()
        self._local = threading.local()

    def _bound_lengths(self) -> tuple[float, float] | None:
        """Return upper estimates of the mean and the longest expected walk, or None if walks are slow."""
        n_rows = len(self.walk.home)
        lengths, residual = np.zeros(n_rows), np.ones(n_rows)
        queue, state = np.arange(n_rows + 1, dtype=np.int32), np.array([0, n_rows])
        allowance = _LENGTH_PUSHES * self.walk.neighbors.size + _CALL_EDGES
        while state[_WAITING]:
            allowance -= push_lengths(*self._edges, lengths, residual, queue, state)
            if allowance < 0:
                return None
        lengths /= 1 - _LENGTH_SLACK
        return float(lengths.mean()), float(lengths.max())

    def corrections(self, columns: range, error: float, floor: float) -> csc_array:
        if self._lengths is not None:
            mean, longest = self._lengths
            # Pushing more than the residual anticipates what flows back, the more so in long walks.
            # That can diverge on a lopsided graph, where plain pushing cannot.
            for overshoot in (min(2 / (1 + math.sqrt(12 / max(mean, 12))), 1.75), 1.0):
                if found := self._push(columns, error / longest, overshoot):
                    rows, values = found
                    lane, slot = np.nonzero(np.abs(values) > floor)
                    starts = np.searchsorted(lane, np.arange(len(columns) + 1)).astype(np.int32)
                    shape = len(self.walk.home), len(columns)
                    return csc_array((values[lane, slot], rows[slot], starts), shape=shape)
        return super().corrections(columns, error, floor)

    def _push(self, columns: range, limit: float, overshoot: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the rows reached and their values, a column in each row, or None on failure to converge."""
        n_rows, count = self.walk.neighbors.shape
        if not hasattr(self._local, "arrays"):
            slots, rows, queue = (np.full(size, -1, np.int32) for size in (n_rows, n_rows, n_rows + 1))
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
            values = cells.reshape(n_rows, 2, BLOCK_COLUMNS)[: len(reached), 1, : len(columns)]
            bounded = values.min(initial=0) > -4 and values.max(initial=0) < 4
            if not (state[_WAITING] and bounded and edges <= _COLUMN_PUSHES * len(reached) * count):
                break
        slots[reached], queued[: len(reached)] = -1, 0
        return (reached, values.T) if bounded and not state[_WAITING] else None
