"""The primitives of k-means and fuzzy c-means, in NumPy."""

from typing import Self

import numpy as np
from scipy.sparse import csc_array

from gpuclust.backends.memory import host_result
from gpuclust.backends.numpy.distances import Screen, block_distances, paired_squares, squared_distances
from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.protocol.centers import DISTANCES_WAY_OUT, MEMBERSHIPS_WAY_OUT, CenterPrimitives
from gpuclust.backends.records import CenterSums, ClusterCosts, DrawnRows, FarRows, FuzzySums, SwapCosts
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.space import Distance
from gpuclust.backends.threads import for_each, serial_blas


def row_uniforms(first: int, count: int, seed: int) -> np.ndarray:
    """Return SplitMix64's uniform number for each of some consecutive row numbers."""
    bits = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)) * 2.0**-53


def sum_by_label(rows: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, k: int) -> np.ndarray:
    """Return (k, d) float64 sums of weighted rows."""
    if rows.shape[1] <= 6:
        columns = rows.T if weights is None else rows.T * weights
        return np.stack([np.bincount(labels, column, k) for column in columns], axis=1)
    entries = np.ones(len(rows)) if weights is None else weights
    return csc_array((entries, labels, np.arange(len(rows) + 1)), shape=(k, len(rows))) @ rows


def fuzzy_shares(squares: np.ndarray, m: float) -> np.ndarray:
    """Return (k, n) memberships from squared distances. The ratios are at most 1, so none overflows."""
    ratios = np.divide(squares.min(axis=0), squares, out=np.ones_like(squares), where=squares > 0)
    if m != 2:
        ratios **= 1 / (m - 1)
    ratios /= ratios.sum(axis=0)
    return ratios


class NumpyCenters(HostRows, CenterPrimitives):
    """Each primitive is a function of one row range, merged over all ranges."""

    def center_ranges(self, k: int) -> list[slice]:
        """Return the row ranges for a pass against `k` centres."""
        return self.ranges(min(k + self.n_features, 4096), 1 << 19)

    def range_weights(self, rows: slice) -> np.ndarray | None:
        """Return the weights of a range, or None for all ones."""
        return None if self.weights is None else self.weights[rows]

    def nearest(self, rows: slice, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a range's labels and squared distances to their centres."""
        block = self.block(rows)
        labels = Screen(block).nearest(centers)
        return labels, paired_squares(block, centers.take(labels, axis=0))

    def center_sums(self, batch: np.ndarray) -> CenterSums:
        k = batch.shape[1]

        def work(rows: slice) -> CenterSums:
            screen, weights = Screen(self.block(rows)), self.range_weights(rows)
            sums = CenterSums(np.empty(batch.shape[:2]), np.empty(batch.shape))
            for start, centers in enumerate(batch):
                labels = screen.nearest(centers)
                sums.weight[start] = np.bincount(labels, weights, k)
                sums.total[start] = sum_by_label(screen.rows, labels, weights, k)
            return sums

        return self.reduce(work, self.center_ranges(k))

    def swap_costs(self, batch: np.ndarray) -> SwapCosts:
        k = batch.shape[1]

        def work(rows: slice) -> SwapCosts:
            block, weights = self.block(rows), self.range_weights(rows)
            screen, every = Screen(block), np.arange(len(block))
            sums = np.empty((3, len(batch), k))
            for start, centers in enumerate(batch):
                labels, squares = screen.nearest(centers), squared_distances(centers, block)
                own = squares[labels, every]
                squares[labels, every] = np.inf
                gap = squares.min(axis=0) - own if k > 1 else np.zeros_like(own)
                terms = (weights, own, gap) if weights is None else (weights, own * weights, gap * weights)
                sums[:, start] = [np.bincount(labels, term, k) for term in terms]
            return SwapCosts(*sums)

        return self.reduce(work, self.center_ranges(k))

    def assign(self, centers: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
        k = len(centers)
        all_labels = np.empty(self.n_rows, np.int32)

        def work(rows: slice) -> ClusterCosts:
            (labels, squares), weights = self.nearest(rows, centers), self.range_weights(rows)
            all_labels[rows] = labels
            costs = squares if weights is None else squares * weights
            return ClusterCosts(np.bincount(labels, weights, k).astype(float), np.bincount(labels, costs, k))

        return all_labels, self.reduce(work, self.center_ranges(k))

    def farthest(self, centers: np.ndarray, count: int) -> FarRows:
        def work(rows: slice) -> FarRows:
            (labels, squares), weights = self.nearest(rows, centers), self.range_weights(rows)
            index = np.arange(len(labels)) if weights is None else np.flatnonzero(weights)
            if len(index) > count:
                index = index[squares[index] >= np.partition(squares[index], -count)[-count]]
            first = self.first_row + rows.start
            return FarRows.top(count, index + first, squares[index].astype(np.float64), labels[index])

        return self.reduce(work, self.center_ranges(len(centers)))

    def draw_rows(self, centers: np.ndarray, slope: float, floor: np.ndarray, seed: int) -> DrawnRows:
        def work(rows: slice) -> DrawnRows:
            (labels, squares), first = self.nearest(rows, centers), self.first_row + rows.start
            weights = np.ones(len(labels)) if self.weights is None else self.weights[rows]
            chance = weights * (np.multiply(squares, slope, dtype=np.float64) + floor.take(labels))
            drawn = np.flatnonzero(row_uniforms(first, len(labels), seed) < chance)
            return DrawnRows(drawn + first, weights[drawn] / np.minimum(chance[drawn], 1.0))

        return self.reduce(work, self.center_ranges(len(centers)))

    def seed_plus_plus(self, draws: np.ndarray) -> np.ndarray:
        self.hold()
        weights = np.ones(self.n_rows) if self.weights is None else self.weights
        chosen = np.empty(draws.shape[:2], np.int64)
        for start, steps in enumerate(draws):
            costs = weights
            for step, uniforms in enumerate(steps):
                running = np.cumsum(costs)
                targets = (uniforms if step else uniforms[:1]) * running[-1]
                trials = np.searchsorted(running, targets, side="right") % self.n_rows
                after = self.distances_from(self.take(trials)) * weights
                if step:
                    np.minimum(after, costs, out=after)
                best = after.sum(axis=1).argmin()
                chosen[start, step], costs = trials[best], after[best]
        return chosen

    def distances_from(self, points: np.ndarray) -> np.ndarray:
        """Return the squared distances from a few points to all rows."""
        with serial_blas():
            return np.hstack(
                [squared_distances(points, self.block(r)) for r in self.center_ranges(len(points))]
            )

    def fuzzy_sums(self, batch: np.ndarray, m: float) -> FuzzySums:
        def work(rows: slice) -> FuzzySums:
            block, weights = self.block(rows), self.range_weights(rows)
            sums = FuzzySums(np.empty(batch.shape[:2]), np.empty(batch.shape), np.empty(len(batch)))
            for start, centers in enumerate(batch):
                squares = squared_distances(centers, block)
                pull = fuzzy_shares(squares, m) ** m
                if weights is not None:
                    pull *= weights
                sums.weight[start] = pull.sum(axis=1)
                sums.total[start] = pull @ block.astype(np.float64, copy=False)
                sums.objective[start] = np.vdot(pull, squares)
            return sums

        return self.reduce(work, self.center_ranges(batch.shape[1]))

    def memberships(self, centers: np.ndarray, m: float) -> np.ndarray:
        out = host_result(
            (self.n_rows, len(centers)), self.space.dtype, "The memberships", MEMBERSHIPS_WAY_OUT
        )
        with serial_blas():
            for_each(
                lambda rows: self.fill_memberships(rows, centers, m, out[rows]),
                self.center_ranges(len(centers)),
            )
        return out

    def fill_memberships(self, rows: slice, centers: np.ndarray, m: float, out: np.ndarray) -> None:
        """Write a range's memberships."""
        out[:] = fuzzy_shares(squared_distances(centers, self.block(rows)), m).T

    def distances(self, other: Self, kind: Distance, unit: float) -> np.ndarray:
        out = host_result((self.n_rows, other.n_rows), self.space.dtype, "The distances", DISTANCES_WAY_OUT)
        with serial_blas():
            self.fill_distances(other, kind, unit, out)
        return out

    def fill_distances(self, other: Self, kind: Distance, unit: float, out: np.ndarray) -> None:
        """Write all distances."""
        pieces = other.ranges(1, 1024)

        def work(rows: slice) -> None:
            block = self.block(rows)
            for columns in pieces:
                np.multiply(block_distances(block, other.block(columns), kind), unit, out=out[rows, columns])

        for_each(work, self.center_ranges(pieces[0].stop))

    def start_lloyd(self, batch: np.ndarray, stopping: Stopping) -> Run:
        self.hold()
        return super().start_lloyd(batch, stopping)

    def start_fuzzy(self, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
        self.hold()
        return super().start_fuzzy(batch, m, stopping)
