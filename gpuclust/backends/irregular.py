"""What sparse and gapped rows share: a few passes of their own, and every step of a fit made from those.

Their arithmetic differs from that of dense rows only in a row's distance to a point, and in how rows add up.
Per-row arguments and results are host arrays on every back end. A row with nothing to compare has weight 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.records import CenterSums, ClusterCosts, FuzzySums, join_starts
from gpuclust.backends.shares import memberships_of, pulls_of
from gpuclust.backends.source import Executor, Source
from gpuclust.backends.step import Composite, Step
from gpuclust.backends.steps import borders, distances, fuzzy, indices, regrouping, runs, seeding
from gpuclust.backends.steps import centers as center_steps
from gpuclust.backends.steps.regrouping import CUT_ROUNDS, Cuts, hartigan_scores
from gpuclust.host.memory import host_result
from gpuclust.host.threads import fold, for_each, split_rows

IRREGULAR = "irregular"
CANCELLED = 2.0**-3
"""A difference of sums that is a smaller part of them has lost too many bits, and is measured directly."""
_TABLE_VALUES = 1 << 17


class Passes(ABC):
    """One back end's passes over one source. Points are dense host arrays, and labels are int32."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @abstractmethod
    def each_table(self, points: np.ndarray, work: Callable[[slice, np.ndarray], object]) -> None:
        """Call `work` with each range of rows, and their float64 squared distances to all points."""

    @abstractmethod
    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        """Return labels, and squared distances to those centres. With `masses`, choose as `move_locally`."""

    @abstractmethod
    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return each row's squared distance to the one of the float64 points that its label names."""

    @abstractmethod
    def label_sums(self, labels: np.ndarray, k: int) -> CenterSums:
        """Sum the weighted rows by label, as one start. The label −1 is no cluster."""

    @abstractmethod
    def fuzzy_sums(self, centers: np.ndarray, m: float) -> FuzzySums:
        """Take one start's sums of an iteration of fuzzy c-means."""

    def move_locally(
        self, labels: np.ndarray, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return `nearest` by Hartigan's rule. It may choose among all centres, if that is no slower."""
        return self.nearest(centers, candidates[labels, 0].astype(np.int32), masses)

    def nearest_sums(self, centers: np.ndarray) -> CenterSums:
        """Assign the rows, and sum them by cluster."""
        return self.label_sums(self.nearest(centers)[0], len(centers))

    def lloyd_sums(self) -> Callable[[np.ndarray], CenterSums]:
        """Return `nearest_sums` for the steps of one start. It may remember the rows' labels."""
        return self.nearest_sums

    def lloyd_update(self, batch: np.ndarray, sums: CenterSums, unit_length: bool) -> runs.Update:
        """Apply the update rule."""
        return runs.lloyd_update(batch, sums, unit_length)

    def start_lloyd(self, data: Source, batch: np.ndarray, stopping: runs.Stopping) -> runs.Run:
        """Begin Lloyd's algorithm on the source that these passes serve."""
        summers = [self.lloyd_sums() for _ in batch]

        def accumulate(batch: np.ndarray, starts: np.ndarray) -> CenterSums:
            return join_starts(
                [summers[start](centers) for start, centers in zip(starts, batch, strict=True)]
            )

        run = runs.HostRun(data, batch, stopping, accumulate, self.lloyd_update)
        run.release = summers.clear  # type: ignore[method-assign]
        return run


class HostPasses(Passes):
    """Makes the passes from tables of squared distances, a range of rows to a thread."""

    @abstractmethod
    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        """Return a function from a range of rows to their squared distances to all points."""

    @abstractmethod
    def pulled_sums(self, span: slice, pulls: np.ndarray, objective: np.ndarray) -> FuzzySums:
        """Sum a range of rows with (n, k) weights, as one start."""

    def least_columns(self, scores: np.ndarray) -> np.ndarray:
        """Return where each row of a table has its least score: first on a tie, and 0 for a row of NaN."""
        return scores.argmin(axis=1)

    def ranges(self, k: int) -> list[slice]:
        """Cut the rows for a table of `k` columns."""
        return split_rows(self.data.n_rows, max(64, _TABLE_VALUES // k))

    def sum_ranges(self, k: int) -> list[slice]:
        """Cut the rows so that each range outweighs its record."""
        return self.ranges(k)

    def each_table(self, points: np.ndarray, work: Callable[[slice, np.ndarray], object]) -> None:
        squares_of = self.squares_to(points)
        for_each(lambda span: work(span, squares_of(span)), self.ranges(len(points)))

    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        labels, squares = np.empty(self.data.n_rows, np.int32), np.empty(self.data.n_rows)

        def choose(span: slice, table: np.ndarray) -> None:
            scores, rows = table, np.arange(len(table))
            if masses is not None:
                share = self.data.weights_of(rows + span.start)[:, None] / masses
                scores = hartigan_scores(table, share, (rows, before[span]))
            labels[span] = best = self.least_columns(scores)
            squares[span] = table[rows, best]

        self.each_table(centers, choose)
        return labels, squares

    def fuzzy_sums(self, centers: np.ndarray, m: float) -> FuzzySums:
        squares_of = self.squares_to(centers)

        @np.errstate(under="ignore")
        def of_range(span: slice) -> FuzzySums:
            weights = None if self.data.weights is None else self.data.weights[span]
            pulls, objective = pulls_of(squares_of(span).T, m, weights)
            return self.pulled_sums(span, pulls.T, np.array([objective]))

        return fold(of_range, self.sum_ranges(len(centers)))


class IrregularExecutor(Executor):
    """A step's version gets the whole source. Dense points go to the back end's own executor."""

    name = IRREGULAR

    def __init__(self, dense: Executor) -> None:
        self.dense = dense

    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> Source:
        return self.dense.open(values, first_row, may_copy)

    def run(self, step: Step, data: Any, *arguments: Any) -> Any:
        return (step[IRREGULAR] if isinstance(step, Composite) else step.versions[IRREGULAR])(
            data, *arguments
        )


class IrregularSource(Source):
    """Base of the sources of sparse and of gapped rows."""

    def __init__(self, dense: Executor, values: Any, first_row: int = 0) -> None:
        super().__init__(IrregularExecutor(dense), values, first_row)
        self.backend = dense.name

    @abstractmethod
    def make_passes(self) -> Passes:
        """Return this back end's passes over the prepared rows."""

    @cached_property
    def passes(self) -> Passes:
        """The passes, which keep whatever they have made of the rows."""
        return self.make_passes()

    def take_beside(self, indices: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return `take`, with any missing cells from the same row of `points`."""
        return self.take(indices)


def _on_one_block(step: Step) -> None:
    """Let a `Reduction` that reads rows only through `nearest`, or not at all, serve as it is."""

    def version(data: Any, *arguments: Any) -> Any:
        block = Block(data, slice(0, data.n_rows))
        block.backend = IRREGULAR
        return step.definition(block, *arguments)

    step.on(IRREGULAR)(version)


for _step in (center_steps.cluster_costs, center_steps.farthest_rows, seeding.draw_rows):
    _on_one_block(_step)
_on_one_block(indices.membership_sums)
runs.starts_per_batch.on(IRREGULAR)(runs.starts_per_batch.definition)
regrouping.assign_for_search.on(IRREGULAR)(regrouping.assign_for_search.definition)


@center_steps.nearest.on(IRREGULAR)
def nearest(block: Any, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, squares = block.source.passes.nearest(centers)
    return labels, np.fmax(squares, 0)


@center_steps.assign.on(IRREGULAR)
def assign(data: IrregularSource, centers: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
    labels, squares = data.passes.nearest(centers)
    block: Any = Block(data, slice(0, data.n_rows))  # type: ignore[arg-type]
    costs = ClusterCosts(*center_steps.tally.definition(block, len(centers), labels, np.fmax(squares, 0)))
    labels[np.isnan(squares)] = labels[data.void] = -1
    return labels, costs


@center_steps.label_rows.on(IRREGULAR)
def label_rows(data: IrregularSource, centers: np.ndarray) -> np.ndarray:
    return assign(data, centers)[0]


@center_steps.center_sums.on(IRREGULAR)
def center_sums(data: IrregularSource, batch: np.ndarray) -> CenterSums:
    return join_starts([data.passes.nearest_sums(centers) for centers in batch])


@runs.start_lloyd.on(IRREGULAR)
def start_lloyd(data: IrregularSource, batch: np.ndarray, stopping: runs.Stopping) -> runs.Run:
    return data.passes.start_lloyd(data, batch, stopping)


@fuzzy.fuzzy_sums.on(IRREGULAR)
def fuzzy_sums(data: IrregularSource, batch: np.ndarray, m: float) -> FuzzySums:
    return join_starts([data.passes.fuzzy_sums(centers, m) for centers in batch])


def _per_center(data: IrregularSource, points: np.ndarray, out: np.ndarray, finish: Callable) -> np.ndarray:
    data.passes.each_table(points, lambda span, squares: np.copyto(out[span], finish(squares)))
    return out


@fuzzy.fuzzy_memberships.on(IRREGULAR)
def fuzzy_memberships(data: IrregularSource, centers: np.ndarray, m: float) -> np.ndarray:
    out = host_result(data.n_rows, fuzzy.memberships_output(data, len(centers)))
    data.passes.each_table(centers, lambda span, squares: memberships_of(squares.T, m, out[span].T))
    out[data.void] = 1 / len(centers)
    return out


@distances.center_distances.on(IRREGULAR)
def center_distances(data: IrregularSource, centers: np.ndarray) -> np.ndarray:
    out = host_result(data.n_rows, distances.distances_output(data, len(centers)))
    return _per_center(data, centers, out, lambda squares: data.space.length(np.sqrt(squares)))


@seeding.seed_plus_plus.on(IRREGULAR)
def seed_plus_plus(data: IrregularSource, draws: np.ndarray) -> np.ndarray:
    def squares_to(positions: np.ndarray) -> np.ndarray:
        out = np.empty((len(positions), data.n_rows))
        _per_center(data, data.take(positions), out.T, partial(np.fmax, 0))
        return out

    return seeding.greedy_plus_plus(data, draws, squares_to)


@regrouping.move_locally.on(IRREGULAR)
def move_locally(
    data: IrregularSource, labels: np.ndarray, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
) -> tuple[np.ndarray, CenterSums, float]:
    moved, squares = data.passes.move_locally(labels, candidates, centers, masses)
    sums = data.passes.label_sums(moved, len(centers)).completed(centers[None])
    cost = np.fmax(squares, 0) if data.weights is None else np.fmax(squares, 0) * data.weights
    return moved, CenterSums(sums.weight[0], sums.total[0]), float(cost.sum())


@borders.border_rows.on(IRREGULAR)
def border_rows(data: IrregularSource, labels: np.ndarray, market: borders.Market) -> borders.Border:
    parts = {}

    def search(span: slice, squares: np.ndarray) -> None:
        weights, first = None if data.weights is None else data.weights[span], data.first_row + span.start
        table = np.asarray(squares.T, np.float64)
        parts[span.start] = borders.border_of_table(table, first, weights, labels[span], market)

    data.passes.each_table(market.centers, search)
    return borders.Border.merge(*(parts[start] for start in sorted(parts)))


@borders.member_sums.on(IRREGULAR)
def member_sums(data: IrregularSource, labels: np.ndarray, k: int) -> CenterSums:
    return data.passes.label_sums(labels, k)


@regrouping.cut_clusters.on(IRREGULAR)
def cut_clusters(data: IrregularSource, labels: np.ndarray, centers: np.ndarray) -> Cuts:
    (k, d), passes, labels = centers.shape, data.passes, np.maximum(labels, 0)

    def squares_at(offsets: Any) -> np.ndarray:
        return passes.own_squares(labels, np.add(centers, offsets, dtype=np.float64))

    def sums_of(side: Any) -> np.ndarray:
        sums = passes.label_sums(np.where(side, labels, -1), k).completed(centers[None])
        # Such tables are most of the memory of a sparse fit, and they only guide the search.
        table = np.empty((k, d + 1), centers.dtype if data.is_large_and_sparse else np.float64)
        table[:, -1] = sums.weight[0]
        for part in split_rows(k, 1 + _TABLE_VALUES // d):
            table[part, :-1] = sums.total[0, part] - sums.weight[0, part, None] * centers[part]
        return table

    def squares_to_mean(sums: np.ndarray) -> np.ndarray:
        return squares_at(sums[:, :-1] / np.where(sums[:, -1:] > 0, sums[:, -1:], np.inf))

    squares = squares_at(0)
    order = np.lexsort((-np.where(data.weights_of(np.arange(data.n_rows)) > 0, squares, -1), labels))
    farthest = order.take(np.searchsorted(labels[order], np.arange(k)), mode="clip")
    reach = data.take_beside(farthest, centers) - centers
    to_farthest = squares_at(reach)
    side = to_farthest < squares_at(-reach)
    del reach
    whole = sums_of(True)
    for _ in range(CUT_ROUNDS - 1):
        half = sums_of(side)
        side = squares_to_mean(half) < squares_to_mean(np.subtract(whole, half, out=half))
        del half
    return Cuts(whole, sums_of(to_farthest < squares), sums_of(side))
