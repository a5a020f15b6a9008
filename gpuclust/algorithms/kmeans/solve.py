"""k-means: restarts, refinement and the last run on all rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.budget import EARLY_CLUSTERS, FEW_CLUSTERS, FIRST_ROWS, Budget
from gpuclust.algorithms.kmeans.clusters import Clusters, LocalRun
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.algorithms.kmeans.sampling import search_sample
from gpuclust.algorithms.kmeans.search import refilled, refined, resized
from gpuclust.algorithms.kmeans.seeding import Method, starting_centers
from gpuclust.algorithms.kmeans.sparse_budget import budget_for
from gpuclust.algorithms.kmeans.transport import SizeLimits
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.steps.centers import assign, cluster_costs
from gpuclust.backends.steps.runs import Run, Stopping, starts_per_batch, total_variance

OBJECTIVES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sse": lambda cost, weight: cost.sum(axis=-1),
    "variance": lambda cost, weight: (cost / np.where(weight > 0, weight, 1)).sum(axis=-1),
    "weighted_inertia": lambda cost, weight: (cost * (weight / weight.sum(axis=-1, keepdims=True))).sum(
        axis=-1
    ),
}
"""Each takes the clusters' costs and weights, with clusters on the last axis."""

PATH_VALUES = 1 << 12
"""With more values in the centres, their whole path is not worth its size in a model."""
_START_STEPS = 20
"""Lloyd steps that a start gets before it is refined."""
_SHORT_RUN = 2
POLISH = 30
"""On flat data the SSE is still falling at `tol`, so with cheap steps a fit goes on to this part of it."""


@dataclass(frozen=True)
class KMeansPlan:
    """Checked parameters. The defaults are those of `KMeans`."""

    init: Method | np.ndarray = "k-means++"
    """A method, or (k, d) working centres."""
    n_init: int | None = None
    """None is as many as are cheap."""
    max_iter: int = 300
    tol: float = 1e-4
    refine: bool = True
    objective: str = "sse"
    effort: float = 1.0
    limits: SizeLimits | None = None
    """For `solve_within_limits`."""

    @property
    def draws_by_cost(self) -> bool:
        """Whether the starts come from k-means++."""
        return isinstance(self.init, str) and self.init == "k-means++"

    @property
    def allows_warm_starts(self) -> bool:
        """Whoever asks for restarts, plain Lloyd or another objective gets just that."""
        return self.refine and not self.n_init and self.objective == "sse" and not callable(self.init)

    def for_trial(self, start: np.ndarray | None) -> Self:
        """Return the plan for one k of a search, from a warm start if there is one."""
        return self if start is None else replace(self, init=start, refine=False)

    def for_winner(self, start: np.ndarray, centers: np.ndarray, same_rows: bool) -> Self:
        """Return the plan that carries a search's best run to all rows, or repeats it on the same rows."""
        return self.for_trial(start) if same_rows else replace(self, init=centers)


@dataclass
class Solution:
    """The best start of a fit."""

    run: Run
    start: int
    m: float | None = None
    """The fuzzifier, if the clusters are fuzzy."""

    @property
    def centers(self) -> np.ndarray:
        """Its working centres."""
        return self.run.centers[self.start]

    def assignment(self, data: Source, centers: np.ndarray, order: np.ndarray) -> tuple[PerRow, ClusterCosts]:
        """Label all rows by `centers`, which are ``self.centers[order]`` but for rounding."""
        run = self.run
        return run.finish(self.start, centers, order) if run.data is data else data.run(assign, centers)


def solve_kmeans(
    data: Source, k: int, plan: KMeansPlan, streams: RandomStreams, tick: Tick = silent
) -> Solution:
    """Seed, search on a sample, and end with a run of Lloyd's algorithm on all rows."""
    keep_path = k * data.n_features <= PATH_VALUES
    if isinstance(plan.init, str) and not keep_path and (found := data.on_used_columns()):
        narrow, columns = found  # as with hashed features
        own = replace(plan, tol=plan.tol * len(columns) / data.n_features)
        return _widened(solve_kmeans(narrow, k, own, streams, tick), columns, data.n_features)
    variance = cache(lambda: (sample if plan.refine else data).run(total_variance))

    def stopping(steps: int, share_of_tol: float = 1.0) -> Stopping:
        tol = plan.tol * share_of_tol * (plan.max_iter > 1)  # one step needs no passes for a threshold
        threshold = tol and tol * variance() / data.n_features
        return Stopping(min(steps, plan.max_iter), threshold, keep_path)

    tick.phase("sampling", 1)
    if not plan.refine:
        sample = search_sample(data, k, streams, plan.effort, to_refine=False) if plan.draws_by_cost else data
        tick.phase("iterating", (plan.n_init or 1) * plan.max_iter)
        return _best_start(data, sample, k, plan, stopping(plan.max_iter), streams, tick)

    sample = search_sample(data, k, streams, plan.effort)
    budget = budget_for(sample, k, plan.effort)
    best = _search(sample, budget, plan, stopping, streams, tick)
    # With too few distinct rows, at least in the sample, the spare centres repeat others.
    centers, affordable = (
        np.resize(best.centers, (k, data.n_features)),
        budget_for(data, k, plan.effort).lloyd_steps,
    )
    if data.is_large_and_sparse and budget.candidates and len(best.centers) == k:
        # A sample has missed most of the rare words, so Hartigan's rule also runs on all rows.
        best = best if sample is data else Clusters.around(data, centers)
        run = LocalRun(
            data, best, budget.candidates, stopping(max(_SHORT_RUN, min(affordable, _START_STEPS)))
        )
        tick.phase("settling", run.stopping.max_iter)
        centers = refilled(data, run.to_end(tick))
    elif budget.candidates and len(best.centers) == k:
        run = LocalRun(sample, best, budget.candidates, stopping(math.ceil(_SHORT_RUN * plan.effort), 0))
        tick.phase("settling", run.stopping.max_iter)
        centers = run.centers[0] = refilled(sample, run.to_end(tick))
        outside_sample = sample.n_rows < data.n_rows and plan.effort >= 1
        if affordable < _SHORT_RUN and not outside_sample:
            return Solution(run, 0)
    steps = max(affordable, _SHORT_RUN) if budget.candidates else plan.max_iter
    last = stopping(steps, 1 / POLISH if affordable >= 10 * _START_STEPS else 1.0)
    tick.phase("iterating", last.max_iter)
    return Solution(lloyd(data, centers[None], last, tick), 0)


def _widened(solution: Solution, columns: np.ndarray, n_features: int) -> Solution:
    """Give a solution on some columns zeros in all the others."""
    run, start = solution.run, solution.start
    ends = np.zeros((2, run.centers.shape[1], n_features), run.centers.dtype)
    ends[..., columns] = run.paths[start][0], run.centers[start]
    run.centers, run.paths, run.n_iter = ends[1:], [[ends[0]]], run.n_iter[[start]]
    run.stopping = replace(run.stopping, keep_path=False)
    return Solution(run, 0)


def _search(
    data: Source,
    budget: Budget,
    plan: KMeansPlan,
    stopping: Callable[..., Stopping],
    streams: RandomStreams,
    tick: Tick,
) -> Clusters:
    """Take the best start, grow it to k centres if it has fewer, and refine it."""
    tick.phase("seeding", budget.k, " centres")
    rows, k, until = data, budget.k, (_START_STEPS, 1 / 4)
    if budget.candidates:
        until = _SHORT_RUN, 0
        if plan.draws_by_cost and k > FEW_CLUSTERS:  # k-means++ would take k passes
            rows, k = data.sample(FIRST_ROWS, streams.rng("first centres")), FEW_CLUSTERS
    starts = replace(plan, n_init=plan.n_init or budget.starts)
    alone = rows is data and starts.n_init == 1
    first = _best_start(rows, rows, k, starts, replace(stopping(*until), then_assign=alone), streams, silent)
    tick(k)
    centers, early = first.centers, min(budget.k // 8, EARLY_CLUSTERS)
    if rows is not data and early >= 2 * k:
        rows = data.sample(FIRST_ROWS * early // k, streams.rng("early centres"))
        centers = resized(rows, Clusters.around(rows, centers), replace(budget, k=early), tick).centers
    start = resized(
        data, Clusters.after(first.run) if alone else Clusters.around(data, centers), budget, tick
    )
    tick.phase("refining", budget.rounds, " rounds")
    best = refined(data, start, budget, streams.rng("swaps"), tick)
    if plan.objective == "sse":
        return best
    return (best, start)[start_scores(data, np.stack([best.centers, start.centers]), plan.objective).argmin()]


def start_scores(data: Source, batch: np.ndarray, objective: str) -> np.ndarray:
    """Return the objective of each start, with every row at its nearest centre."""
    costs = data.run(cluster_costs, batch)
    return OBJECTIVES[objective](costs.cost, costs.weight)


def _best_start(
    data: Source,
    sample: Source,
    k: int,
    plan: KMeansPlan,
    stopping: Stopping,
    streams: RandomStreams,
    tick: Tick,
) -> Solution:
    if isinstance(plan.init, np.ndarray):
        return Solution(lloyd(data, plan.init[None], stopping, tick), 0)
    init, n_init, size = plan.init, plan.n_init or 1, data.run(starts_per_batch, k)

    def run_batch(first: int) -> tuple[float, int, Run]:
        starts = range(first, min(first + size, n_init))
        run = lloyd(data, starting_centers(sample, k, init, starts, streams), stopping, tick)
        if n_init == 1:
            return 0.0, 0, run
        run.release()
        scores = start_scores(data, run.centers, plan.objective)
        return scores.min(), int(scores.argmin()), run

    _, start, run = min(map(run_batch, range(0, n_init, size)), key=lambda result: result[0])
    return Solution(run, start)
