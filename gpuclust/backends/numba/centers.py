"""The primitives of k-means and fuzzy c-means, on compiled loops."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from gpuclust.backends.numba import fuzzy, nearest, seeding
from gpuclust.backends.numba.jit import scratch
from gpuclust.backends.numba.labelling import NumbaLabelling, own_squares, search
from gpuclust.backends.numba.lloyd import LloydRun
from gpuclust.backends.numba.pairwise import write_distances
from gpuclust.backends.numba.simd import lane_count
from gpuclust.backends.numba.tiles import tiled
from gpuclust.backends.numpy.centers import NumpyCenters
from gpuclust.backends.numpy.rows import read_only
from gpuclust.backends.records import CenterSums, ClusterCosts, FuzzySums, SwapCosts
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.space import Distance, Space
from gpuclust.backends.threads import fold, for_each, split_rows

# Work is counted in vector operations, of which a core does about one a cycle.
_LEAST_RANGE_WORK = 600_000
"""Less is not worth waking a thread."""
_MOST_RANGE_WORK = 200_000_000
"""More would keep Ctrl-C waiting."""
_BOUNDED_ROW_WORK = 24
"""Below this, searching all centres costs a row less than keeping its bounds."""
_NO_WEIGHTS = read_only(np.empty(0))


class NumbaCenters(NumbaLabelling, NumpyCenters):
    """Overrides the hot primitives. The others reach compiled code through `nearest`."""

    def row_work(self, k: int) -> float:
        """Return the rough cost of comparing one row with `k` centres."""
        return (k + 8) * (self.n_features + 3) / lane_count(self.space.dtype) + 2

    def center_ranges(self, k: int) -> list[slice]:
        work = self.row_work(k)
        wanted = max(_LEAST_RANGE_WORK / work, self.n_rows / 32, 16 * k)
        most = min(_MOST_RANGE_WORK / work, 1 << 18, (1 << 21) / self.n_features)
        return split_rows(self.n_rows, int(max(128, min(wanted, most))))

    def loop_weights(self, rows: slice) -> np.ndarray:
        """Return the weights of a range as the loops take them."""
        return _NO_WEIGHTS if self.weights is None else read_only(self.weights[rows])

    def labels(self, centers: np.ndarray) -> np.ndarray:
        labels = np.empty(self.n_rows, np.int32)
        for_each(
            lambda rows: self.find_labels(rows, self.block(rows), centers, labels[rows]),
            self.center_ranges(len(centers)),
        )
        return labels

    def labels_unscanned(self, space: Space, centers: np.ndarray) -> np.ndarray | None:
        # A NaN, an infinity or an overflow leaves its row with no nearest centre.
        labels = self.prepare(space).labels(centers)
        return labels if labels.min() >= 0 else None

    def assign(self, centers: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
        labels = np.empty(self.n_rows, np.int32)

        def work(rows: slice) -> SwapCosts:
            labels[rows], squares = self.nearest(rows, centers)
            return self._tally(rows, len(centers), labels[rows], squares)

        return labels, fold(work, self.center_ranges(len(centers)))

    def assign_after(
        self, run: Run, start: int, centers: np.ndarray, order: np.ndarray
    ) -> tuple[np.ndarray, ClusterCosts]:
        clusters = run.clusters[start] if isinstance(run, LloydRun) and run.clusters else None
        if not clusters or not clusters.bounds:
            run.release()
            return self.assign(centers)
        clusters.bounds.renumber(order)
        clusters.bounds.move_to(centers)
        labels, numbers = clusters.labels, order.argsort()

        def work(rows: slice) -> SwapCosts:
            block = self.block(rows)
            labels[rows] = numbers.take(labels[rows])
            labels[rows] = clusters.new_labels(rows, block, centers)
            return self._tally(rows, len(centers), labels[rows], own_squares(block, centers, labels[rows]))

        return labels, fold(work, clusters.ranges)

    def cluster_costs(self, batch: np.ndarray) -> ClusterCosts:
        return self._costs(batch, self.nearest)

    def swap_costs(self, batch: np.ndarray) -> SwapCosts:
        return self._costs(
            batch, lambda rows, centers: search(self.block(rows), centers, min(2, len(centers)))
        )

    def center_sums(self, batch: np.ndarray) -> CenterSums:
        k = batch.shape[1]

        def work(rows: slice) -> CenterSums:
            block, sums = self.block(rows), np.zeros((len(batch), k, self.n_features + 1))
            for centers, moves in zip(batch, sums, strict=True):
                labels = np.zeros(len(block), np.int32)
                if k > 1:
                    self.find_labels(rows, block, centers, labels)
                nearest.move_rows(block, self.loop_weights(rows), np.full_like(labels, -1), labels, moves)
            return CenterSums(sums[:, :, -1], sums[:, :, :-1])

        return fold(work, self.center_ranges(k))

    def start_lloyd(self, batch: np.ndarray, stopping: Stopping) -> Run:
        self.hold()
        work = self.row_work(batch.shape[1])
        bounded = (
            work > _BOUNDED_ROW_WORK and self.n_rows * work > _LEAST_RANGE_WORK and stopping.max_iter > 3
        )
        # Of 48 bytes a row and half the unused copy of the data, the labels and weights take 12.
        room = (36 + self.spare_bytes // (2 * self.n_rows)) // self.space.dtype.itemsize - 1
        return LloydRun(self, batch, stopping, min(room, 64) if bounded else 0)

    def seed_plus_plus(self, draws: np.ndarray) -> np.ndarray:
        dtype, segment = self.space.dtype, seeding.SEGMENT
        padded = self.n_rows + -self.n_rows % lane_count(dtype)
        weights = np.zeros(padded, dtype)
        weights[: self.n_rows] = 1 if self.weights is None else self.weights
        trials = np.empty(draws.shape[2] + -draws.shape[2] % 4, np.int64)
        closest, after = scratch(padded, dtype), scratch(len(trials) * padded, dtype)
        costs = np.empty((len(trials), -(-padded // segment)))
        parts = split_rows(costs.shape[1], int(1 + _LEAST_RANGE_WORK / segment / self.row_work(len(trials))))
        room = max(1 << 25, self.spare_bytes // (2 if self._rounded else 1))
        kept_segments = room // (segment * self.n_features * dtype.itemsize)
        kept: dict[int, np.ndarray] = {}

        def try_part(points: np.ndarray, part: slice) -> None:
            tiles = kept.get(part.start)
            if tiles is None:
                tiles = tiled(self.block(slice(part.start * segment, min(part.stop * segment, self.n_rows))))
                if part.stop <= kept_segments:
                    kept[part.start] = tiles
            seeding.try_rows(points, tiles, part.start, part.stop, weights, closest, after, costs)

        accept_and_draw = partial(seeding.accept_and_draw, weights, trials, closest, after, costs)
        chosen = np.empty(draws.shape[:2], np.int64)
        for start, steps in enumerate(np.array(draws, order="C")):
            after[:] = 1
            costs[:] = np.add.reduceat(weights, range(0, padded, segment), dtype=np.float64)
            accept_and_draw(steps[0, :1])
            closest[:] = np.inf
            for step in range(len(steps)):
                for_each(partial(try_part, read_only(self.take(trials))), parts)
                chosen[start, step] = accept_and_draw(steps[(step + 1) % len(steps)])
        return chosen

    def fuzzy_sums(self, batch: np.ndarray, m: float) -> FuzzySums:
        (_, k, d), dtype, width = batch.shape, self.space.dtype, lane_count(self.space.dtype)
        # A chunk's tiles and pulls stay in the level 2 cache.
        chunk = 2 * width * min(16, max(1, 2048 // (k + d)))

        def work(rows: slice) -> FuzzySums:
            block, sums, objectives = self.block(rows), np.zeros((len(batch), k, d + 1)), np.empty(len(batch))
            buffers = scratch(chunk * (d | 1), dtype), scratch((k + 3) * (chunk + width), dtype)
            for start, centers in enumerate(read_only(batch)):
                objectives[start] = fuzzy.fuzzy_sums(
                    block, self.loop_weights(rows), centers, float(m), sums[start], *buffers
                )
            return FuzzySums(sums[:, :, -1], sums[:, :, :-1], objectives)

        sums = fold(work, self.center_ranges(4 * k))
        sums.total += sums.weight[:, :, None] * batch
        return sums

    def fill_memberships(self, rows: slice, centers: np.ndarray, m: float, out: np.ndarray) -> None:
        buffers = (
            scratch(size * lane_count(out.dtype), out.dtype) for size in (self.n_features, len(centers) + 3)
        )
        fuzzy.write_memberships(self.block(rows), read_only(centers), float(m), out, *buffers)

    def fill_distances(self, other: Self, kind: Distance, unit: float, out: np.ndarray) -> None:
        width = lane_count(out.dtype)
        piece = max(
            width, min(other.n_rows + width, (1 << 19) // out.itemsize // self.n_features) // width * width
        )
        columns = [slice(start, min(start + piece, other.n_rows)) for start in range(0, other.n_rows, piece)]
        row_ranges = split_rows(
            self.n_rows,
            max(256, min(4 * _LEAST_RANGE_WORK // int(self.row_work(piece)), (1 << 21) // self.n_features)),
        )
        other.hold()

        def work(cell: tuple[slice, slice]) -> None:
            rows, part = cell
            manhattan, root = kind == Distance.MANHATTAN, kind == Distance.EUCLIDEAN
            write_distances(
                self.block(rows),
                tiled(other.block(part)),
                part.start,
                part.stop,
                manhattan,
                root,
                unit,
                out[rows],
            )

        for_each(work, [(rows, part) for part in columns for rows in row_ranges])

    def _costs(
        self, batch: np.ndarray, find: Callable[[slice, np.ndarray], tuple[np.ndarray, ...]]
    ) -> SwapCosts:
        def work(rows: slice) -> SwapCosts:
            each = [self._tally(rows, len(centers), *find(rows, centers)) for centers in batch]
            return SwapCosts(*np.array([(c.weight, c.cost, c.removal) for c in each]).swapaxes(0, 1))

        return fold(work, self.center_ranges(batch.shape[1]))

    def _tally(
        self, rows: slice, k: int, labels: np.ndarray, squares: np.ndarray, seconds: np.ndarray | None = None
    ) -> SwapCosts:
        sums = np.zeros((k, 3))
        nearest.tally(
            labels, squares, squares[:0] if seconds is None else seconds, self.loop_weights(rows), sums
        )
        return SwapCosts(*sums.T)
