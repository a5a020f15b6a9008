"""The primitives of k-means and fuzzy c-means, on a GPU."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.passes import MOST_STARTS, CostPass, FuzzyPass, LloydPass, Pass, assign_block
from gpuclust.backends.cuda.rows import Block, CudaRows
from gpuclust.backends.cuda.run import DeviceRun
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, TILES, WARP, Ranges, Shape, lanes_for
from gpuclust.backends.memory import too_large
from gpuclust.backends.protocol.centers import DISTANCES_WAY_OUT, MEMBERSHIPS_WAY_OUT, CenterPrimitives
from gpuclust.backends.protocol.rows import PerRow
from gpuclust.backends.records import CenterSums, ClusterCosts, DrawnRows, FarRows, FuzzySums, SwapCosts
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.space import Distance

PAIRWISE_DISTANCES = Kernel("distances.cu", "pairwise_distances", FLOATS, TILES, ("Squared", "Manhattan"))
TO_MEMBERSHIPS = Kernel("fuzzy.cu", "to_memberships", FLOATS)
TRY_CANDIDATES = Kernel("seeding.cu", "try_candidates", FLOATS)
CHOOSE_CANDIDATE = Kernel("seeding.cu", "choose_candidate", FLOATS)
GREATEST_COSTS = Kernel("seeding.cu", "greatest_costs", FLOATS)
DRAW_ROWS = Kernel("seeding.cu", "draw_rows", FLOATS)

_BATCH_BYTES = 1 << 26


class CudaCenters(CudaRows, CenterPrimitives):
    """Each primitive uploads the centres, launches its kernels block by block, and downloads its record."""

    def center_sums(self, batch: np.ndarray) -> CenterSums:
        sums = self._totals(batch, LloydPass).reshape(*batch.shape[:2], -1)
        return CenterSums(sums[..., -1], sums[..., :-1])

    def swap_costs(self, batch: np.ndarray) -> SwapCosts:
        sums = self._totals(batch, CostPass).reshape(*batch.shape[:2], 3)
        return SwapCosts(sums[..., 2], sums[..., 0], sums[..., 1])

    def fuzzy_sums(self, batch: np.ndarray, m: float) -> FuzzySums:
        totals = self._totals(batch, lambda data, starts, k: FuzzyPass(data, starts, k, m))
        sums = totals[:, :-1].reshape(*batch.shape[:2], -1)
        return FuzzySums(sums[..., -1], sums[..., :-1] + sums[..., -1:] * batch, totals[:, -1])

    def batch_size(self, n_clusters: int) -> int:
        width = n_clusters * (self.n_features + 1)
        ranges = Ranges.of(self.n_rows, self.n_features * self.space.dtype.itemsize, width, THREADS)
        n_bytes = 8 * width * (ranges.count + 1) + 12 * self.n_rows
        return min(max(1, _BATCH_BYTES // n_bytes), MOST_STARTS)

    def start_lloyd(self, batch: np.ndarray, stopping: Stopping) -> Run:
        return DeviceRun(LloydPass(self, *batch.shape[:2]), batch, stopping, self.center_sums)

    def start_fuzzy(self, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
        step = FuzzyPass(self, len(batch), batch.shape[1], m)
        return DeviceRun(step, batch, stopping, lambda centers: self.fuzzy_sums(centers, m))

    def assign(self, centers: np.ndarray) -> tuple[PerRow, ClusterCosts]:
        step, batch = CostPass(self, 1, len(centers)), self._uploaded(centers[None])
        labels = self.per_row(
            lambda block, out: step.add_with_labels(block, batch, out),
            (),
            np.int32,
            "The labels",
            multiple=step.ranges.rows,
            bytes_per_row=step.scratch_per_row,
            work_per_row=step.work_per_row,
        )
        sums = step.totals().reshape(-1, 3)
        return labels, ClusterCosts(sums[:, 2], sums[:, 0])

    def labels(self, centers: np.ndarray) -> PerRow:
        batch = self._uploaded(centers[None])
        return self.per_row(
            lambda block, out: assign_block(block, batch, out, None),
            (),
            np.int32,
            "The labels",
            work_per_row=self._work_per_row(len(centers)),
        )

    def farthest(self, centers: np.ndarray, count: int) -> FarRows:
        def of_block(block: Block, labels: DeviceArray, costs: DeviceArray) -> FarRows:
            greatest = runtime.empty(ceil_div(block.size, THREADS), costs.dtype)
            GREATEST_COSTS[costs.dtype](greatest.size, THREADS, costs, block.weights, block.size, greatest)
            # The farthest rows lie in the pieces whose own farthest rows are farthest.
            pieces = np.argsort(-runtime.download(greatest), kind="stable")[:count]
            index = (pieces[:, None] * THREADS + np.arange(THREADS)).ravel()
            index = index[index < block.size]
            index = index[self.weights_of(block.start + index) > 0]
            cost, label = runtime.pick(costs, 2 * index), runtime.pick(labels, index)
            return FarRows.top(count, self.first_row + block.start + index, cost.astype(np.float64), label)

        return reduce(FarRows.merge, (of_block(*assigned) for assigned in self._assigned(centers)))

    def draw_rows(self, centers: np.ndarray, slope: float, floor: np.ndarray, seed: int) -> DrawnRows:
        rule = (float(slope), runtime.upload(floor, np.float64), np.uint64(seed))

        def of_block(block: Block, labels: DeviceArray, costs: DeviceArray) -> np.ndarray:
            count, drawn = runtime.zeros(1, np.uint64), runtime.empty((block.size, 2), np.float64)
            arguments = (costs, block.weights, block.size, labels, *rule, self.first_row + block.start)
            DRAW_ROWS[costs.dtype](ceil_div(block.size, THREADS), THREADS, *arguments, count, drawn)
            return runtime.download(drawn[: int(runtime.download(count)[0])])

        drawn = np.concatenate([of_block(*assigned) for assigned in self._assigned(centers)])
        drawn = drawn[np.argsort(drawn[:, 0])]
        return DrawnRows(drawn[:, 0].astype(np.int64), drawn[:, 1].copy())

    def seed_plus_plus(self, draws: np.ndarray) -> np.ndarray:
        per_start = draws.shape[2] * (self.n_rows + self.n_features) * self.space.dtype.itemsize
        size = min(max(1, min(_BATCH_BYTES, runtime.free_bytes() // 4) // per_start), MOST_STARTS)
        return np.concatenate(
            [self._seed(draws[first : first + size]) for first in range(0, len(draws), size)]
        )

    def require_memberships(self, n_clusters: int) -> None:
        super().require_memberships(n_clusters)
        n_bytes = self.n_rows * n_clusters * self.space.dtype.itemsize
        if not self.on_host and n_bytes > runtime.free_bytes():
            raise too_large("The memberships", n_bytes, "the GPU", MEMBERSHIPS_WAY_OUT)

    def memberships(self, centers: np.ndarray, m: float) -> PerRow:
        k, points, lanes = len(centers), self._uploaded(centers), lanes_for(len(centers))

        def fill(block: Block, out: DeviceArray) -> None:
            _write_distances(block.rows, points, Distance.SQUARED, 1.0, out)
            grid = ceil_div(block.size * lanes, THREADS)
            TO_MEMBERSHIPS[out.dtype](grid, THREADS, out, block.size, k, lanes, float(m))

        work = self._work_per_row(k) + 200.0 * k
        return self.per_row(
            fill, (k,), points.dtype, "The memberships", MEMBERSHIPS_WAY_OUT, work_per_row=work
        )

    def distances(self, other: Self, kind: Distance, unit: float) -> PerRow:
        points = runtime.on_current_device(other.whole())
        return self.per_row(
            lambda block, out: _write_distances(block.rows, points, kind, unit, out),
            (other.n_rows,),
            self.space.dtype,
            "The distances",
            DISTANCES_WAY_OUT,
            work_per_row=self._work_per_row(other.n_rows) + 50.0 * other.n_rows,
        )

    def _uploaded(self, centers: np.ndarray) -> DeviceArray:
        return runtime.upload(centers, self.space.dtype)

    def _work_per_row(self, k: int) -> float:
        return Shape.of(self.n_features, k, self.space.dtype.itemsize).work_per_row(self.n_features, k)

    def _totals(self, batch: np.ndarray, make: Callable[[CudaRows, int, int], Pass]) -> np.ndarray:
        def of_part(part: np.ndarray) -> np.ndarray:
            step = make(self, len(part), part.shape[1])
            step.run(self._uploaded(part))
            return step.totals()

        size = self.batch_size(batch.shape[1])
        return np.concatenate([of_part(batch[first : first + size]) for first in range(0, len(batch), size)])

    def _assigned(self, centers: np.ndarray) -> Iterator[tuple[Block, DeviceArray, DeviceArray]]:
        """Yield each block with its labels and costs, leaving room for 16 more bytes a row."""
        batch = self._uploaded(centers[None])
        for block in self.blocks(1, 2 * (4 + 2 * batch.itemsize) + 16, self._work_per_row(len(centers))):
            labels, costs = runtime.empty(block.size, np.int32), runtime.empty((block.size, 2), batch.dtype)
            assign_block(block, batch, labels, costs)
            yield block, labels, costs

    def _seed(self, draws: np.ndarray) -> np.ndarray:
        (starts, k, trials), (n, d), dtype = draws.shape, self.values.shape, self.space.dtype
        rows, weights, tiles = self.resident, self.whole_weights(), ceil_div(n, THREADS)
        candidates, chosen = runtime.empty((starts, trials, d), dtype), runtime.empty((starts, k), np.int64)
        state = (
            candidates,
            runtime.empty(starts, np.int64),
            runtime.empty((starts, trials, n), dtype),
            runtime.empty((starts, trials, tiles), np.float64),
        )
        positions = runtime.zeros(starts * trials, np.int64)
        choice = (runtime.upload(draws, np.float64), k, positions, chosen)
        steps_per_wait = max(1, int(self.work_per_wait / (starts * n * 64 * (d + 16))))
        for step in range(-1, k):
            arguments = (weights, n, d, step, trials, *state)
            for block in self.blocks(THREADS):
                grid = (ceil_div(block.size, THREADS), starts)
                TRY_CANDIDATES[dtype](grid, THREADS, block.rows, block.start, *arguments)
            CHOOSE_CANDIDATE[dtype](
                starts, WARP * min(trials, 16), rows, *arguments, *choice, shared=8 * trials
            )
            if rows is None:
                runtime.upload_into(
                    candidates, self.take(runtime.download(positions)).reshape(candidates.shape)
                )
            elif (step + 2) % steps_per_wait == 0:
                runtime.wait()
        return runtime.download(chosen)


def _write_distances(
    left: DeviceArray, right: DeviceArray, kind: Distance, unit: float, out: DeviceArray
) -> None:
    (n_left, d), n_right = left.shape, len(right)
    tile = Shape.tile(n_right, left.itemsize)
    grid = ceil_div(n_left, tile.rows) * ceil_div(n_right, tile.columns)
    launch = PAIRWISE_DISTANCES[
        left.dtype, tile.code, "Manhattan" if kind == Distance.MANHATTAN else "Squared"
    ]
    launch(grid, THREADS, left, n_left, right, n_right, d, kind == Distance.EUCLIDEAN, float(unit), out)
