"""Lloyd runs that remember each row's label, so that a step sums only the rows that moved."""

from collections.abc import Callable
from functools import partial
from operator import iadd

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.numba.bounds import Bounds
from gpuclust.backends.numba.centers import (
    LEAST_RANGE_WORK,
    center_ranges,
    loop_weights,
    moved_sums,
    row_work,
    tally,
)
from gpuclust.backends.numba.filtering import Filter
from gpuclust.backends.numba.labelling import Labeller, own_squares
from gpuclust.backends.numba.margins import Margins, margins_suffice
from gpuclust.backends.numba.nearest import apply_moves
from gpuclust.backends.numba.probing import ProbedBounds
from gpuclust.backends.numba.update import lloyd_update
from gpuclust.backends.records import CenterSums, ClusterCosts, FarRows
from gpuclust.backends.steps.centers import far_rows_of
from gpuclust.backends.steps.runs import HostRun, Stopping
from gpuclust.host.threads import fold

_BOUNDED_ROW_WORK = 24
"""Below this, searching all centres costs a row less than keeping its bounds."""
_LEAST_FILTERED = 64
"""With fewer centres, clusters are wide and margins last."""


def is_bounded(data: DenseSource, k: int, stopping: Stopping) -> bool:
    """Return whether a run is worth distance bounds."""
    work = row_work(data, k)
    return work > _BOUNDED_ROW_WORK and data.n_rows * work > LEAST_RANGE_WORK and stopping.max_iter > 3


def filter_saving(data: DenseSource, k: int, bounded: bool) -> float:
    """Return `Filter.saving`, or 0 where margins save as much without putting the rows in order."""
    return 0.0 if bounded and k < _LEAST_FILTERED else Filter.saving(data, k)


class Clusters:
    """One start's labels, sums and distance bounds."""

    def __init__(self, data: DenseSource, centers: np.ndarray, most_groups: int, max_iter: int) -> None:
        self.data, self.labeller, self.max_iter = data, data.kept(Labeller), max_iter
        self.ranges = center_ranges(data, len(centers))
        self.filter, self.saving = data.kept(Filter), filter_saving(data, len(centers), most_groups > 0)
        self.bounds: ProbedBounds | None = None
        if most_groups and not self.saving:
            few = margins_suffice(len(centers), data.n_features, centers.dtype)
            self.bounds = Margins(centers) if few else Bounds(centers, most_groups)
        self.steps = 0
        self.labels = np.full(data.n_rows, -1, np.int32)
        self.sums = np.zeros((len(centers), data.n_features + 1))
        self.peaks = np.zeros((len(centers), 2))

    def step(self, centers: np.ndarray) -> np.ndarray:
        """Assign the rows, and return each cluster's sums of w x and, last, of w."""
        self.steps, k = self.steps + 1, len(centers)
        # After this pass, a run is likely to last half as long again, and it ends on one more.
        self.labeller.keep_rounded(self.data, k, 2 + min((self.steps - 1) // 2, self.max_iter - self.steps))
        labels_of = self.labelling(centers)

        def reassign(span: slice) -> np.ndarray:
            block = Block(self.data, span)
            labels = labels_of(block)
            return moved_sums(block.rows, k, labels, loop_weights(block), before=self.labels[span])

        def recount(span: slice) -> np.ndarray:
            block = Block(self.data, span)
            return moved_sums(block.rows, k, self.labels[span], loop_weights(block))

        if apply_moves(fold(reassign, self.ranges, iadd), self.sums, self.peaks):
            self.sums[:], self.peaks[:] = 0, 0
            apply_moves(fold(recount, self.ranges, iadd), self.sums, self.peaks)
        return self.sums

    def labelling(self, centers: np.ndarray) -> Callable[[Block], np.ndarray]:
        """Begin a pass, and return the function that labels a block."""
        if self.saving and self.filter.is_ready(self.data, self.saving):
            labels = self.filter.labels(centers)
            return lambda block: labels[block.span]
        if self.bounds:
            self.bounds.move_to(centers)
        return partial(self._new_labels, centers)

    def _new_labels(self, centers: np.ndarray, block: Block) -> np.ndarray:
        span, done = block.span, 0
        labels = np.maximum(self.labels[span], 0) if self.bounds else np.empty(block.size, np.int32)
        if self.bounds:
            done = self.bounds.update(span.start, block.rows, labels, self.labeller.cheapest(len(centers))[1])
        if done < block.size:
            self.labeller.label(
                slice(span.start + done, span.stop), block.rows[done:], centers, labels[done:]
            )
        return labels


class LloydRun(HostRun):
    """A run with `Clusters` for each start."""

    def __init__(self, data: DenseSource, batch: np.ndarray, stopping: Stopping) -> None:
        bounded = is_bounded(data, batch.shape[1], stopping)
        # Of 48 bytes a row and half the unused copy of the data, the labels and weights take 12.
        groups = min(64, (36 + data.spare_bytes // (2 * data.n_rows)) // data.space.dtype.itemsize - 1)
        self.clusters = clusters = [
            Clusters(data, centers, groups * bounded, stopping.max_iter) for centers in batch
        ]

        # A closure, not a method: a cycle through self would keep the per-row arrays until a collection.
        def accumulate(batch: np.ndarray, starts: np.ndarray) -> CenterSums:
            return CenterSums.of(np.array([clusters[s].step(c) for s, c in zip(starts, batch, strict=True)]))

        super().__init__(data, batch, stopping, accumulate, lloyd_update)

    def stalled_sums(self, start: int) -> CenterSums:
        return CenterSums.of(self.clusters[start].sums[None].copy())

    def stalled_far_rows(self, start: int, count: int) -> FarRows:
        clusters = self.clusters[start]

        def of_range(span: slice) -> FarRows:
            block, labels = Block(clusters.data, span), clusters.labels[span]
            return far_rows_of(block, labels, own_squares(block.rows, self.centers[start], labels), count)

        return fold(of_range, clusters.ranges)

    def finish(self, start: int, centers: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
        clusters = self.clusters[start] if self.clusters else None
        if not clusters or not (clusters.bounds.paying if clusters.bounds else clusters.saving):
            return super().finish(start, centers, order)
        self.release()
        if clusters.bounds:
            clusters.bounds.renumber(order)
        labels_of, numbers = clusters.labelling(centers), order.argsort()

        def relabel(span: slice) -> np.ndarray:
            block, labels = Block(clusters.data, span), clusters.labels[span]
            labels[:] = numbers.take(labels)
            labels[:] = labels_of(block)
            return tally(block, len(centers), labels, own_squares(block.rows, centers, labels))

        return clusters.labels, ClusterCosts(*fold(relabel, clusters.ranges, iadd))

    def release(self) -> None:
        self.clusters.clear()
