"""k-means: restarts, refinement and the last run on all rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.lloyd import lloyd, total_variance
from gpuclust.algorithms.kmeans.seeding import search_sample, starting_centers
from gpuclust.algorithms.kmeans.swaps import CHEAP_STEP, refine
from gpuclust.algorithms.kmeans.warm_starts import adopt_far_groups
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.runs import Run, Stopping, starts_per_batch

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
SEARCH_STEPS = 60


@dataclass(frozen=True)
class KMeansPlan:
    """Checked parameters. The defaults are those of `KMeans`."""

    init: str | np.ndarray = "k-means++"
    """A method, or (k, d) working centres."""
    n_init: int | None = None
    """None is as many as are cheap beside the run on all rows."""
    max_iter: int = 300
    tol: float = 1e-4
    refine: bool = True
    objective: str = "sse"

    @property
    def allows_warm_starts(self) -> bool:
        """Whoever asks for restarts, plain Lloyd or another objective gets just that."""
        return self.refine and not self.n_init and self.objective == "sse"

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


def solve_kmeans(
    data: Source, k: int, plan: KMeansPlan, streams: RandomStreams, tick: Tick = silent
) -> Solution:
    """Seed, refine on a sample, and end with a run of Lloyd's algorithm on all rows."""
    threshold = plan.tol and plan.tol * total_variance(data) / data.n_features
    stopping = Stopping(plan.max_iter, threshold, keep_path=k * data.n_features <= PATH_VALUES)
    seeds_by_cost = isinstance(plan.init, str) and plan.init == "k-means++"
    sample = search_sample(data, k, streams, plan.refine) if plan.refine or seeds_by_cost else data
    plan = replace(plan, n_init=plan.n_init or affordable_starts(data, k))
    if not plan.refine:
        return _best_start(data, sample, k, plan, stopping, streams, tick)
    search = Stopping(min(plan.max_iter, SEARCH_STEPS), threshold / 4)
    found = _best_start(sample, sample, k, plan, search, streams, tick).centers
    refined = adopt_far_groups(sample, refine(sample, found, streams.rng("swaps"), tick))
    rivals = np.stack([refined, found])
    best = 0 if plan.objective == "sse" else int(_scores(sample, rivals, plan.objective).argmin())
    if data.n_rows * k * data.n_features <= CHEAP_STEP:  # on flat data, the SSE is still falling at tol
        stopping = replace(stopping, threshold=threshold / 30)
    return Solution(lloyd(data, rivals[[best]], stopping, tick), 0)


def affordable_starts(data: Source, k: int) -> int:
    """Return how many starts to try before refining. With a large k, swaps do more than starts."""
    while_tiny = (1 << 18) // (data.n_rows * k * (data.n_features + 8))
    while_narrow = min(
        5, 1 + data.n_rows // (300 * k), data.n_rows // 2000, 4096 // (k * (data.n_features + 8))
    )
    return min(8, max(1, while_tiny, while_narrow))


def _scores(data: Source, batch: np.ndarray, objective: str) -> np.ndarray:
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
    if not isinstance(plan.init, str):
        return Solution(lloyd(data, plan.init[None], stopping, tick), 0)
    init, n_init, size = plan.init, plan.n_init or 1, data.run(starts_per_batch, k)

    def run_batch(first: int) -> tuple[float, int, Run]:
        starts = range(first, min(first + size, n_init))
        run = lloyd(data, starting_centers(sample, k, init, starts, streams), stopping, tick)
        if n_init == 1:
            return 0.0, 0, run
        run.release()
        scores = _scores(data, run.centers, plan.objective)
        return scores.min(), int(scores.argmin()), run

    _, start, run = min(map(run_batch, range(0, n_init, size)), key=lambda result: result[0])
    return Solution(run, start)
