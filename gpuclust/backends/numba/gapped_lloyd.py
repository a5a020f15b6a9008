"""Lloyd's algorithm on rows with missing cells. A step searches only the rows whose label may change."""

from operator import iadd
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.numba.centers import center_ranges, loop_weights, row_work
from gpuclust.backends.numba.gapped_screen import GappedScreen
from gpuclust.backends.numba.gapped_tiles import blank_sums, mask_tile, move_rows, to_four, unpadded
from gpuclust.backends.numba.jit import called, helper, kernel, scratch
from gpuclust.backends.numba.nearest import own_square
from gpuclust.backends.numba.simd import (
    item,
    lane_count,
    lanes,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)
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
from gpuclust.backends.numba.tiles import fill_tile, gather_tile
from gpuclust.backends.records import GappedSums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Stopping
from gpuclust.host.screen import distance_rounding
from gpuclust.host.threads import fold

_CHUNK = 512
"""Rows whose bounds are tested before any is searched."""


@kernel
def _relabel(
    rows: np.ndarray,
    negated: np.ndarray,
    drift: np.ndarray,
    slack: float,
    labels: np.ndarray,
    margins: np.ndarray,
    tile: np.ndarray,
    masks: np.ndarray,
    queue: np.ndarray,
    work: np.ndarray,
) -> None:
    """Search the rows whose label may have changed.

    A margin is a lower bound on how much farther the second centre is than the first, over the observed cells
    (Hamerly's two bounds as one). `drift` is how much of it a step may have used up, by label; −1 comes last.
    """
    (n, d), k, width = rows.shape, len(negated), lanes(rows)
    for start in range(0, n, _CHUNK):
        queued = 0
        for row in range(start, min(start + _CHUNK, n)):
            label = item(labels, row)
            margin = item(margins, row) * (1 - slack) - item(drift, label if label >= 0 else k)
            margins[np.uintp(row)], queue[np.uintp(queued)] = margin, row
            queued += margin <= 0
        for spare in range(width):
            queue[queued + spare] = start
        for first in range(0, queued, width):
            if first + width <= queued and queue[first + width - 1] - queue[first] == width - 1:
                fill_tile(rows, queue[first], tile, 0)
            else:
                gather_tile(rows, queue, first, tile, 0)
            mask_tile(tile, masks, 0, d)
            best, second, label_now = splat(tile, np.inf), splat(tile, np.inf), splat(tile, 0)
            for group in range(0, k, 4):
                four = to_four(tile, masks, 0, negated, group)
                for j in range(4):
                    if group + j < k:
                        label_now = where(four[j] < best, group + j, label_now)
                        best, second = minimum(four[j], best), minimum(second, maximum(four[j], best))
            store(work, 0, sqrt(second) * (1 - slack) - sqrt(best) * (1 + slack))
            store(work, width, label_now)
            for lane in range(min(width, queued - first)):
                at = np.uintp(item(queue, first + lane))
                margins[at], labels[at] = item(work, lane), item(work, width + lane)


@kernel
def _aim_at(
    centers: np.ndarray, slack: float, last: np.ndarray, negated: np.ndarray, drift: np.ndarray
) -> None:
    """Write the arguments of `_relabel` for new centres, which become the `last` ones."""
    longest = second = 0.0
    for center in range(len(centers)):  # no part of a move is longer than the whole
        drift[center] = np.sqrt(own_square(centers, center, last, center)) * (1 + slack)
        longest, second = max(longest, drift[center]), max(second, min(longest, drift[center]))
        for f in range(centers.shape[1]):
            last[center, f], negated[center, f] = centers[center, f], -centers[center, f]
    for center in range(len(centers)):
        drift[center] += second if drift[center] == longest else longest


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


_called_relabel, _called_aim_at = called(_relabel), called(_aim_at)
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
) -> None:
    """In phase 1 the rows are summed afresh."""
    (rows, weights, edges, parts, means, slack), (labels, margins, summed, sums, peaks, aim) = source, state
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
            _called_relabel(rows[span], aim[1], aim[2], slack, labels[span], margins[span], *spare)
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
                    _called_aim_at(path[latest(path, progress)], slack, *aim)
            end_round(board, another)


def _new_state(n_rows: int, centers: np.ndarray) -> tuple[Any, ...]:
    """Return a start's labels, margins, summed labels, sums, peaks, and the last arguments of `_aim_at`."""
    (k, d), dtype = centers.shape, centers.dtype
    aim = centers.copy(), np.empty((k, d), dtype), np.zeros(k + 1, dtype)
    labels, summed = np.full((2, n_rows), -1, np.int32)
    return labels, np.zeros(n_rows, dtype), summed, blank_sums(k, d), blank_sums(k, d), aim


def _spare(d: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return the last four arguments of `_relabel`."""
    width = lane_count(dtype)
    return (
        scratch(d * width, dtype),
        scratch(d * width, dtype),
        np.empty(_CHUNK + width, np.int64),
        scratch(2 * width, dtype),
    )


class GappedStart:
    """The steps of one start."""

    def __init__(self, data: DenseSource) -> None:
        self.data, self.state = data, tuple[Any, ...]()
        data.cache_working_copy()

    def step(self, centers: np.ndarray) -> GappedSums:
        """Assign the rows, and return their sums."""
        data, (k, d), slack = self.data, centers.shape, distance_rounding(centers.shape[1], centers.dtype)
        # A run of one step would not repay the screen's copy.
        screen = data.kept(GappedScreen).for_centers(centers) if self.state else None
        labels, margins, summed, sums, peaks, aim = self.state = self.state or _new_state(
            data.n_rows, centers
        )
        _aim_at(centers, slack, *aim)

        def moves(block: Block) -> np.ndarray:
            table = blank_sums(k, d)
            move_rows(block.rows, loop_weights(block), summed[block.span], labels[block.span], table)
            return table

        def relabel(span: slice) -> np.ndarray:
            block, (_, negated, drift) = Block(data, span), aim
            if screen:
                screen(span, block.rows, drift, labels[span], margins[span])
                drift = np.zeros_like(drift)
            _relabel(
                block.rows, negated, drift, slack, labels[span], margins[span], *_spare(d, centers.dtype)
            )
            return moves(block)

        spans = center_ranges(data, k)
        if _apply_moves(fold(relabel, spans, iadd), sums, peaks):
            sums[:], peaks[:], summed[:] = 0, 0, -1
            _apply_moves(fold(lambda span: moves(Block(data, span)), spans, iadd), sums, peaks)
        return unpadded(sums.copy(), d)


class GappedTeamRun(TeamRun):
    """The same steps for small data. `data` wraps `rows`."""

    def __init__(self, data: Source, rows: DenseSource, batch: np.ndarray, stopping: Stopping) -> None:
        (_, k, d), n, work = batch.shape, rows.n_rows, row_work(rows, batch.shape[1])
        edges, parts = task_tables(n, work, k, blank_sums(0, d).shape[1])
        super().__init__(data, batch, stopping, n * work, len(parts))
        self.states, self.slack = (
            [_new_state(n, centers) for centers in batch],
            distance_rounding(d, batch.dtype),
        )
        weights = loop_weights(Block(rows, slice(0, n)))
        self.source = rows.whole(), weights, edges, parts, np.empty((k, d + 1)), self.slack

    def take_steps(self, start: int, most: int) -> int:
        _aim_at(self.centers[start], self.slack, *self.states[start][-1])
        return super().take_steps(start, most)

    def join(self, start: int, board: np.ndarray, home: int, *steps: Any) -> None:
        _steps(
            board,
            home,
            *steps,
            self.source,
            self.states[start],
            _spare(self.data.n_features, self.centers.dtype),
        )
