"""Lloyd's algorithm on rows with missing cells. A step searches only the rows whose label may change."""

from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.numba.centers import center_ranges, loop_weights, row_work
from gpuclust.backends.numba.gapped_screen import GappedScreen
from gpuclust.backends.numba.gapped_tiles import blank_sums, move_rows, unpadded
from gpuclust.backends.numba.jit import called, helper, kernel, scratch
from gpuclust.backends.numba.margins import aim_at, blank_margins, margin_buffers, margin_errors, relabel
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.team import claim, end_round, is_last
from gpuclust.backends.numba.team_run import (
    PHASE,
    TeamRun,
    clear,
    latest,
    merge_parts,
    stalls,
    take_step,
    task_tables,
)
from gpuclust.backends.records import GappedSums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Stopping
from gpuclust.host.threads import fold

_called_relabel, _called_aim_at = called(relabel), called(aim_at)


@kernel
def _aim_at(
    centers: np.ndarray, errors: Any, last: np.ndarray, drift: np.ndarray, negated: np.ndarray
) -> None:
    """Do `aim_at`, and write the points of `relabel`."""
    _called_aim_at(centers, errors, last, drift)
    for at in range(centers.size):
        negated.flat[at] = -centers.flat[at]


@kernel
def _apply_moves(moves: np.ndarray, sums: np.ndarray, peaks: np.ndarray) -> bool:
    """Add `moves` to `sums`. Return whether most of a weight or a total has gone, leaving rounding error."""
    half, eroded = sums.shape[1] // 2, False
    for cluster in range(len(sums)):
        own, peak, size = sums[cluster], peaks[cluster], 0.0
        for at in range(len(own)):
            own[at] += moves[cluster, at]
        for at in range(half):
            size += abs(own[at])
        for at in range(half - 1, len(own)):  # the totals count as one
            now = size if at < half else abs(own[at])
            peak[at] = max(peak[at], now)
            eroded |= peak[at] > 4096 * now
    return eroded


@helper
def _write_means(sums: np.ndarray, centers: np.ndarray, out: np.ndarray) -> None:
    """Write the totals and weights of `GappedSums.completed`."""
    half = sums.shape[1] // 2
    for center in range(len(centers)):
        own = sums[center]
        for f in range(centers.shape[1]):
            out[center, f] = (own[f] / own[half + f] if own[half + f] > 0 else centers[center, f]) * own[-1]
        out[center, -1] = own[-1]


_aim_in_team = called(_aim_at)
_called_move_rows, _called_apply_moves = called(move_rows), called(_apply_moves)


@kernel
def _steps(
    board: np.ndarray,
    home: int,
    rule: Any,
    path: np.ndarray,
    progress: np.ndarray,
    source: Any,
    state: Any,
    spare: Any,
    masks: np.ndarray,
) -> None:
    """In phase 1 the rows are summed afresh."""
    (rows, weights, edges, parts, means), (labels, margins, aim, summed, sums, peaks) = source, state
    while True:
        task = claim(board, home)
        if task < 0:
            return
        span = slice(edges[task], edges[task + 1])
        clear(parts[task])
        if progress[PHASE]:
            for row in range(edges[task], edges[task + 1]):
                summed[row] = -1
        else:
            _called_relabel(rows[span], aim[2], aim[1], labels[span], margins[span], spare, masks)
        _called_move_rows(rows[span], weights[span], summed[span], labels[span], parts[task])
        if is_last(board):
            merge_parts(parts, len(sums))
            progress[PHASE] = another = _called_apply_moves(parts[0], sums, peaks)
            if another:
                clear(sums)
                clear(peaks)
            elif not stalls(sums[:, -1], progress):
                _write_means(sums, path[latest(path, progress)], means)
                another = take_step(means, means[:, -1], rule, path, progress)
                if another:
                    _aim_in_team(path[latest(path, progress)], spare[0], *aim)
            end_round(board, another)


def _new_state(n_rows: int, centers: np.ndarray) -> tuple[Any, ...]:
    """Return a start's labels, margins, the last arguments of `_aim_at`, summed labels, sums and peaks."""
    labels, margins, *aim = blank_margins(n_rows, centers)
    sums = np.full(n_rows, -1, np.int32), blank_sums(*centers.shape), blank_sums(*centers.shape)
    return labels, margins, (*aim, np.empty_like(aim[0])), *sums


def _spare(centers: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the last two arguments of `relabel`."""
    (k, d), dtype = centers.shape, centers.dtype
    return margin_buffers(k, d, dtype), scratch(d * lane_count(dtype), dtype)


class GappedStart:
    """The steps of one start."""

    def __init__(self, data: DenseSource) -> None:
        self.data, self.state = data, tuple[Any, ...]()
        data.cache_working_copy()

    def step(self, centers: np.ndarray) -> GappedSums:
        """Assign the rows, and return their sums."""
        data, (k, d) = self.data, centers.shape
        # A run of one step would not repay the screen's copy.
        screen = data.kept(GappedScreen).for_centers(centers) if self.state else None
        labels, margins, aim, summed, sums, peaks = self.state = self.state or _new_state(
            data.n_rows, centers
        )
        _aim_at(centers, margin_errors(d, centers.dtype), *aim)

        def moves(block: Block) -> np.ndarray:
            table = blank_sums(k, d)
            move_rows(block.rows, loop_weights(block), summed[block.span], labels[block.span], table)
            return table

        def reassign(span: slice) -> np.ndarray:
            block, (_, drift, negated) = Block(data, span), aim
            if screen:
                screen(span, block.rows, drift, labels[span], margins[span])
                drift = np.zeros_like(drift)
            relabel(block.rows, negated, drift, labels[span], margins[span], *_spare(centers))
            return moves(block)

        spans = center_ranges(data, k)
        if _apply_moves(fold(reassign, spans, iadd), sums, peaks):
            sums[:], peaks[:], summed[:] = 0, 0, -1
            _apply_moves(fold(lambda span: moves(Block(data, span)), spans, iadd), sums, peaks)
        return unpadded(sums.copy(), d)


class GappedTeamRun(TeamRun):
    """The same steps for small data. `data` wraps `rows`."""

    def __init__(self, data: Source, rows: DenseSource, batch: np.ndarray, stopping: Stopping) -> None:
        (_, k, d), n, work = batch.shape, rows.n_rows, row_work(rows, batch.shape[1])
        edges, parts = task_tables(n, work, k, blank_sums(0, d).shape[1])
        super().__init__(data, batch, stopping, n * work, len(parts))
        self.states, self.errors = (
            [_new_state(n, centers) for centers in batch],
            margin_errors(d, batch.dtype),
        )
        weights = loop_weights(Block(rows, slice(0, n)))
        self.source = rows.whole(), weights, edges, parts, np.empty((k, d + 1))

    def take_steps(self, start: int, most: int) -> int:
        _aim_at(self.centers[start], self.errors, *self.states[start][2])
        return super().take_steps(start, most)

    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        _steps(board, home, *steps, self.source, self.states[start], *_spare(self.centers[start]))
