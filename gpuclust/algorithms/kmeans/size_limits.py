"""k-means within size limits: from the free solution, through a sample, to a run on all rows."""

import math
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
    start_scores,
)
from gpuclust.algorithms.kmeans.sparse_budget import budget_for
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.steps.borders import member_sums, placed_labels
from gpuclust.backends.steps.centers import assign
from gpuclust.backends.steps.runs import Stopping, move_centers, total_variance

_ROWS_A_CLUSTER, _SHRINKING = 128, 8
"""The least sample, and the ratio of one sample to the next. Each starts from the smaller one's prices."""
_SAMPLING_NOISE = 3
"""Centres that move less than this many times their sampling variance have learnt nothing from a sample."""
_CLOSER_THAN_TOL = 100
"""The last assignment is this much nearer to the cheapest than `tol` asks. That costs about one more pass."""
_ROUGH_TOL = 1e-4
"""Of a sample's assignment, whose prices are no more accurate than that."""
_CHEAP_STARTS, _STEPS_A_START = 3, 200
"""With ``n_init="auto"``: the most starts, and the affordable Lloyd steps that pay for each further one."""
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
    affordable = budget_for(data, k, plan.effort).lloyd_steps
    cheap_starts = min(math.ceil(_CHEAP_STARTS * plan.effort), 1 + affordable // _STEPS_A_START)
    starts = 1 if isinstance(plan.init, np.ndarray) else plan.n_init or cheap_starts
    tick.phase("balancing", (starts + plan.refine) * plan.max_iter)
    if not plan.refine:
        first = free.run.paths[free.start][0]
        return _best_start(
            Assignment.around(data, limits, first), first, starts, plan, stopping, streams, tick
        )

    centers, levels = free.centers, _with_samples(state, free.centers, plan.effort, streams.rng("balancing"))
    state = levels.pop()
    searched = _pulls_far(state, centers) or (plan.n_init is not None and starts > 1)
    if searched:
        best = _best_start(state, centers, starts, plan, stopping, streams, tick)
        centers, state = best.centers, best.state
    elif starts > 1:
        # The limits cost little, so the best free solution is the best start.
        others = (solve_kmeans(data, k, plan, streams.child("free", it)).centers for it in range(1, starts))
        batch = np.stack([centers, *others])
        if best_free := int(start_scores(data, batch, plan.objective).argmin()):
            centers, levels = batch[best_free], []
            state = Assignment.around(data, limits, centers)
    for larger in reversed(levels):
        larger.adopt(centers, state)
        state = larger
        if state.data is not data and searched:
            centers = limited_lloyd(state, centers, replace(stopping, max_iter=_LEAST_STEPS)).centers[0]
        elif state.data is not data:
            state.settle(centers, _ROUGH_TOL)
    steps = min(plan.max_iter, max(affordable, _LEAST_STEPS))
    threshold /= POLISH if affordable >= _STEPS_A_START else 1
    run = limited_lloyd(state, centers, replace(stopping, max_iter=steps, threshold=threshold), tick)
    return LimitedSolution(run, 0, state=state, plan=plan)


def _pulls_far(state: Assignment, centers: np.ndarray) -> bool:
    """Meet the limits, and return whether that moves the means by more than sampling error would."""
    costs = state.settle(centers, _ROUGH_TOL)
    sums = state.data.run(member_sums, state.labels, len(centers))
    moves = move_centers(centers[None], sums, state.data.space.unit_centers)[0] - centers
    variances = costs.cost / np.where(costs.weight > 0, costs.weight, 1) / state.sizes
    return bool(np.square(moves, dtype=np.float64).sum() > _SAMPLING_NOISE * variances.sum())


def _with_samples(
    state: Assignment, centers: np.ndarray, effort: float, rng: np.random.Generator
) -> list[Assignment]:
    """Return `state` and ever smaller samples. Each has the same share of every cluster's rows."""
    k, n = len(state.sizes), int(state.sizes.sum())
    size = k * max(4, int(effort * _ROWS_A_CLUSTER), n // k // _SHRINKING)
    if n <= 3 * size:
        return [state]
    members = np.argsort((state.labels + 1).astype(np.min_scalar_type(k)), kind="stable")[-n:]
    edges = np.linspace(0, n, size + 1).astype(np.intp)
    sample = state.data.subset(np.sort(members[rng.integers(edges[:-1], edges[1:])]))
    if sample.weights is not None and np.count_nonzero(sample.weights) < size / 2:  # too few to place centres
        return [state]
    smaller = Assignment.around(sample, state.limits.for_sample(sample.n_rows, k), centers)
    return [state, *_with_samples(smaller, centers, effort, rng)]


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
