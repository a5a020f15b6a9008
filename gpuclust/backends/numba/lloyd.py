"""Lloyd runs that remember each row's label, so that a step sums only the rows that moved."""

from typing import TYPE_CHECKING

import numpy as np

from gpuclust.backends.numba.bounds import Bounds
from gpuclust.backends.numba.nearest import apply_moves, move_rows
from gpuclust.backends.records import CenterSums
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.threads import fold

if TYPE_CHECKING:
    from gpuclust.backends.numba.centers import NumbaCenters

_LONG_RUN = 4
"""A run that reaches this step is likely to repay a rounded copy of the rows."""


def _add_to(sums: np.ndarray, more: np.ndarray) -> np.ndarray:
    sums += more
    return sums


class Clusters:
    """One start's labels, sums and distance bounds."""

    def __init__(self, data: "NumbaCenters", centers: np.ndarray, most_groups: int) -> None:
        self.data = data
        self.ranges = data.center_ranges(len(centers))
        self.bounds = Bounds(centers, most_groups) if most_groups else None
        self.steps = 0
        self.labels = np.full(data.n_rows, -1, np.int32)
        self.sums = np.zeros((len(centers), data.n_features + 1))
        self.peaks = np.zeros((len(centers), 2))

    def step(self, centers: np.ndarray) -> np.ndarray:
        """Assign the rows, and return each cluster's sums of w x and, last, of w."""
        self.steps += 1
        if self.steps == _LONG_RUN:
            self.data.keep_rounded(len(centers))
        if self.bounds:
            self.bounds.move_to(centers)

        def reassign(rows: slice) -> np.ndarray:
            block = self.data.block(rows)
            return self._moves(rows, block, self.labels[rows], self.new_labels(rows, block, centers))

        def recount(rows: slice) -> np.ndarray:
            labels = self.labels[rows]
            return self._moves(rows, self.data.block(rows), np.full_like(labels, -1), labels)

        if apply_moves(fold(reassign, self.ranges, _add_to), self.sums, self.peaks):
            self.sums[:], self.peaks[:] = 0, 0
            apply_moves(fold(recount, self.ranges, _add_to), self.sums, self.peaks)
        return self.sums

    def new_labels(self, rows: slice, block: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Return a range's labels. With bounds, they must have been moved to `centers`."""
        labels = np.maximum(self.labels[rows], 0) if self.bounds else np.empty(len(block), np.int32)
        cost = self.data.labelling_cost(len(centers))
        done = self.bounds.update(rows.start, block, labels, cost) if self.bounds else 0
        if done < len(block):
            self.data.find_labels(slice(rows.start + done, rows.stop), block[done:], centers, labels[done:])
        return labels

    def _moves(
        self, rows: slice, block: np.ndarray, labels: np.ndarray, new_labels: np.ndarray
    ) -> np.ndarray:
        moves = np.zeros(self.sums.shape)
        move_rows(block, self.data.loop_weights(rows), labels, new_labels, moves)
        return moves


class LloydRun(Run):
    """A run with `Clusters` for each start."""

    def __init__(self, data: "NumbaCenters", batch: np.ndarray, stopping: Stopping, most_groups: int) -> None:
        clusters = [Clusters(data, centers, most_groups) for centers in batch]

        # A closure, not a method: a cycle through self would keep the per-row arrays until a collection.
        def step(batch: np.ndarray, starts: np.ndarray) -> CenterSums:
            sums = np.array(
                [clusters[start].step(c) for start, c in zip(starts.tolist(), batch, strict=True)]
            )
            return CenterSums(sums[:, :, -1], sums[:, :, :-1])

        super().__init__(batch, stopping, data.space.unit_centers, step)
        self.clusters = clusters

    def release(self) -> None:
        self.clusters.clear()
