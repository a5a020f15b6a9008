"""k-means within size limits: from the free solution, through a sample, to a run on all rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpuclust._progress import Tick
from gpuclust.algorithms.kmeans.priced import Assignment, limited_lloyd
from gpuclust.algorithms.kmeans.seeding import starting_centers
from gpuclust.algorithms.kmeans.solve import (
    OBJECTIVES,
    PATH_VALUES,
    POLISH,
    KMeansPlan,
    Solution,
    solve_kmeans,
)
from gpuclust.algorithms.kmeans.sparse_budget import budget_for
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.steps.borders import placed_labels
from gpuclust.backends.steps.centers import assign
from gpuclust.backends.steps.runs import Stopping, total_variance

_ROWS_A_CLUSTER, _SHARE_OF_ROWS = 128, 1 / 16
"""In the sample, at least. Finding its prices then costs little beside one step on all rows."""
_SAMPLING_NOISE = 3
"""Centres that move less than this many times their sampling variance have learnt nothing from a sample."""
_CLOSER_THAN_TOL = 100
"""The last assignment is this much nearer to the cheapest than `tol` asks. That costs about one more pass."""
_LEAST_STEPS = 8
"""On all rows, however many they are. The first few undo the sample's noise."""


@dataclass(kw_only=True)
class LimitedSolution(Solution):
    """A solution whose labels come from its prices."""

    state: Assignment
    plan: KMeansPlan

    def assignment(self, data: Source, centers: np.ndarray, order: np.ndarray) -> tuple[PerRow, ClusterCosts]:
        assert self.plan.limits is not None
        if self.state.data is data and self.state.is_priced:
            state = self.state.renumbered(order)
        else:
            labels, costs = data.run(assign, centers)
            state = Assignment.nearest(data, self.plan.limits, labels, costs)
            if state.is_within_limits:
                return labels, costs
            state.adopt(centers, self.state.renumbered(order))
        costs = state.settle(centers, self.plan.tol / _CLOSER_THAN_TOL)
        return data.run(placed_labels, state.labels), costs


def solve_within_limits(
    data: Source, k: int, plan: KMeansPlan, streams: RandomStreams, tick: Tick
) -> Solution:
    """Return the free solution if it is within `plan.limits`, and otherwise search within them."""
    assert plan.limits is not None
    free = solve_kmeans(data, k, plan, streams, tick)
    free.run.release()
    limits = plan.limits.for_sample(data.n_rows - len(data.void), k)
    state = Assignment.around(data, limits, free.centers)
    if state.is_within_limits:
        return LimitedSolution(free.run, free.start, state=state, plan=plan)

    threshold = plan.tol and plan.tol * data.run(total_variance) / data.n_features
    stopping = Stopping(plan.max_iter, threshold, keep_path=k * data.n_features <= PATH_VALUES)
    n_init = 1 if isinstance(plan.init, np.ndarray) else plan.n_init or 1
    tick.phase("balancing", n_init * plan.max_iter)
    if not plan.refine:
        first = free.run.paths[free.start][0]
        return _best_start(
            Assignment.around(data, limits, first), first, n_init, plan, stopping, streams, tick
        )

    centers, sample = free.centers, _sample(state, plan.effort, streams.rng("balanced sample"))
    if sample is None:
        return _best_start(
            state, centers, n_init, plan, replace(stopping, threshold=threshold / POLISH), streams, tick
        )
    rough = Assignment.around(sample, limits.for_sample(sample.n_rows, k), centers)
    costs = rough.settle(centers, 1e-4)
    noise = float(np.sum(costs.cost / np.maximum(costs.weight, 1e-300) / rough.sizes))
    moved = limited_lloyd(rough, centers, Stopping(1, 0)).centers[0]
    far = np.square(moved - centers, dtype=np.float64).sum() > _SAMPLING_NOISE * noise
    if far or n_init > 1:
        best = _best_start(rough, moved, n_init, plan, stopping, streams, tick)
        centers, rough = best.centers, best.state
    state.adopt(centers, rough)
    affordable = budget_for(data, k, plan.effort).lloyd_steps
    steps = min(plan.max_iter, max(affordable, _LEAST_STEPS))
    last = replace(stopping, max_iter=steps, threshold=threshold / (POLISH if affordable >= 200 else 1))
    return LimitedSolution(limited_lloyd(state, centers, last, tick), 0, state=state, plan=plan)


def _sample(state: Assignment, effort: float, rng: np.random.Generator) -> Source | None:
    """Return the same share of each cluster's rows, so that the sample is as unbalanced as all rows are."""
    k, n = len(state.sizes), int(state.sizes.sum())
    size = k * max(4, int(effort * max(_ROWS_A_CLUSTER, _SHARE_OF_ROWS * n / k)))
    if n <= 3 * size:
        return None
    members = np.argsort((state.labels + 1).astype(np.min_scalar_type(k)), kind="stable")[-n:]
    places = ((np.arange(size) + rng.random(size)) * (n / size)).astype(np.intp)
    return state.data.subset(np.unique(members.take(places, mode="clip")))


def _best_start(
    state: Assignment,
    centers: np.ndarray,
    n_init: int,
    plan: KMeansPlan,
    stopping: Stopping,
    streams: RandomStreams,
    tick: Tick,
) -> LimitedSolution:
    """Iterate from `centers` and from new starts, `n_init` in all, and return the best."""
    data, limits, k = state.data, state.limits, len(centers)

    def run(start: int) -> tuple[float, LimitedSolution]:
        own, first = state, centers
        if start:
            assert not isinstance(plan.init, np.ndarray)
            first = starting_centers(data, k, plan.init, range(start, start + 1), streams.child("limited"))[0]
            own = Assignment.around(data, limits, first)
        solution = LimitedSolution(limited_lloyd(own, first, stopping, tick), 0, state=own, plan=plan)
        if n_init == 1:
            return 0.0, solution
        costs = own.settle(solution.centers, plan.tol)
        return float(OBJECTIVES[plan.objective](costs.cost, costs.weight)), solution

    return min(map(run, range(n_init)), key=lambda result: result[0])[1]
