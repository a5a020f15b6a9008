"""The primitives of k-means and fuzzy c-means, in NumPy."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Self

import numpy as np

from gpuclust.backends.memory import host_result
from gpuclust.backends.numpy.distances import block_distances, paired_squares, squared_distances
from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.numpy.screen import Screen
from gpuclust.backends.protocol.centers import DISTANCES_WAY_OUT, MEMBERSHIPS_WAY_OUT, CenterPrimitives
from gpuclust.backends.records import CenterSums, ClusterCosts, DrawnRows, FarRows, FuzzySums, SwapCosts
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.space import Distance
from gpuclust.backends.threads import for_each, serial_blas

_KEPT_VALUES = 3 << 20


def row_uniforms(first: int, count: int, seed: int) -> np.ndarray:
    """Return SplitMix64's uniform number for each of some consecutive row numbers."""
    bits = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)) * 2.0**-53


def nearness(squares: np.ndarray) -> np.ndarray:
    """Overwrite (k, n) squared distances with (least of the column) / (this one), and return the least.

    The ratios are at most 1, so no power of them overflows. For a row on centres they are 1 there, else 0.
    """
    nearest = squares.min(axis=0)
    on_center = np.flatnonzero(nearest == 0)
    hits = squares[:, on_center] == 0
    squares[:, on_center] = 1
    np.divide(nearest, squares, out=squares)
    squares[:, on_center] = hits
    return nearest


class NumpyCenters(HostRows, CenterPrimitives):
    """Each primitive is a function of one row range, merged over all ranges."""

    _screens: Mapping[tuple[int, int], Screen] = MappingProxyType({})

    def center_ranges(self, k: int) -> list[slice]:
        """Return the row ranges for a pass against `k` centres."""
        # Rounding up lets nearby k share their ranges, and so their screens.
        return self.ranges(min(1 << (k + self.n_features).bit_length(), 2048), 1 << 19)

    def range_weights(self, rows: slice) -> np.ndarray | None:
        """Return the weights of a range, or None for all ones."""
        return None if self.weights is None else self.weights[rows]

    def screen(self, rows: slice) -> Screen:
        """Return a range made ready for assignment. Small data keeps these between passes."""
        screen = self._screens.get((rows.start, rows.stop))
        if screen is None:
            screen = Screen(self.block(rows), self.range_weights(rows))
            if self.n_rows * (self.n_features + 3) <= _KEPT_VALUES:
                apart = {
                    key: kept
                    for key, kept in self._screens.items()
                    if key[1] <= rows.start or key[0] >= rows.stop
                }
                self._screens = {**apart, (rows.start, rows.stop): screen}
        return screen

    def nearest(self, rows: slice, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a range's labels and squared distances to their centres."""
        screen = self.screen(rows)
        labels = screen.nearest(centers[None])[0]
        return labels, paired_squares(screen.rows, centers.take(labels, axis=0))

    def center_sums(self, batch: np.ndarray) -> CenterSums:
        def work(rows: slice) -> CenterSums:
            screen = self.screen(rows)
            sums = screen.sum_by_label(screen.nearest(batch), batch.shape[1])
            return CenterSums(sums[:, :, -1], sums[:, :, :-1])

        return self.reduce(work, self.center_ranges(batch.shape[1]))

    def swap_costs(self, batch: np.ndarray) -> SwapCosts:
        k = batch.shape[1]

        def work(rows: slice) -> SwapCosts:
            screen, weights = self.screen(rows), self.range_weights(rows)
            sums = np.empty((3, len(batch), k))
            for start, centers in enumerate(batch):
                labels, own = self.nearest(rows, centers)
                runners_up = screen.nearest(centers[None], without=labels)[0] if k > 1 else labels
                gap = paired_squares(screen.rows, centers.take(runners_up, axis=0)) - own
                terms = (weights, own, gap) if weights is None else (weights, own * weights, gap * weights)
                sums[:, start] = [np.bincount(labels, term, k) for term in terms]
            return SwapCosts(*sums)

        return self.reduce(work, self.center_ranges(k))

    def cluster_costs(self, batch: np.ndarray) -> ClusterCosts:
        each = [self.assign(centers)[1] for centers in batch]
        return ClusterCosts(
            np.array([costs.weight for costs in each]), np.array([costs.cost for costs in each])
        )

    def labels(self, centers: np.ndarray) -> np.ndarray:
        labels = np.empty(self.n_rows, np.int32)

        def work(rows: slice) -> None:
            labels[rows] = self.screen(rows).nearest(centers[None])[0]

        with serial_blas():
            for_each(work, self.center_ranges(len(centers)))
        return labels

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
        rows, starts = self.whole(), np.arange(len(draws))
        screen = Screen(rows, None)
        chosen = np.empty(draws.shape[:2], np.int64)
        costs = np.tile(self.weights_of(np.arange(self.n_rows)), (len(draws), 1))
        with serial_blas():
            for step in range(draws.shape[1]):
                running = costs.cumsum(axis=1)
                targets = draws[:, step, : None if step else 1] * running[:, -1:]
                trials = np.array(
                    [sums.searchsorted(t, "right") for sums, t in zip(running, targets, strict=True)]
                )
                trials %= self.n_rows
                after = screen.rough_squares(rows[trials.ravel()]).reshape(*trials.shape, -1)
                if self.weights is not None:
                    after *= self.weights
                if step:
                    np.minimum(after, costs[:, None], out=after)
                best = after.sum(axis=2).argmin(axis=1)
                chosen[:, step], costs = trials[starts, best], after[starts, best]
        return chosen

    def fuzzy_sums(self, batch: np.ndarray, m: float) -> FuzzySums:
        @np.errstate(under="ignore")  # far centres' shares vanish, whatever numpy.seterr says
        def work(rows: slice) -> FuzzySums:
            screen = self.screen(rows)
            sums = FuzzySums(np.empty(batch.shape[:2]), np.empty(batch.shape), np.empty(len(batch)))
            for start, centers in enumerate(batch):
                ratios = squared_distances(centers, screen.rows)
                nearest = nearness(ratios)
                # With s = ratios^(1 / (m − 1)) and S = Σ s: u = s / S, and u^m = s × ratios / S^m.
                shares = ratios if m == 2 else ratios ** (1 / (m - 1))
                summed = shares.sum(axis=0)
                factor = summed**-m
                ratios *= shares
                ratios *= factor
                pulled = ratios @ screen.weighted
                sums.weight[start], sums.total[start] = pulled[:, -1], pulled[:, :-1]
                sums.objective[start] = (nearest * summed * factor) @ screen.weighted[:, -1]
            return sums

        return self.reduce(work, self.center_ranges(2 * batch.shape[1]))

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

    @np.errstate(under="ignore")
    def fill_memberships(self, rows: slice, centers: np.ndarray, m: float, out: np.ndarray) -> None:
        """Write a range's memberships."""
        shares = squared_distances(centers, self.block(rows))
        nearness(shares)
        if m != 2:
            shares **= 1 / (m - 1)
        np.divide(shares, shares.sum(axis=0), out=out.T)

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

    def batch_size(self, n_clusters: int) -> int:
        # Batching saves Python's overhead, which only small data notices.
        return max(1, min(super().batch_size(n_clusters), (1 << 18) // (self.n_rows * n_clusters)))

    def start_lloyd(self, batch: np.ndarray, stopping: Stopping) -> Run:
        self.hold()
        return super().start_lloyd(batch, stopping)

    def start_fuzzy(self, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
        self.hold()
        return super().start_fuzzy(batch, m, stopping)
