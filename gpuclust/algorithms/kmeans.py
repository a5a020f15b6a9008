"""k-means: restarts, refinement and the last run on all rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.lloyd import lloyd, total_variance
from gpuclust.algorithms.seeding import search_sample, starting_centers
from gpuclust.algorithms.seeds import Seeds
from gpuclust.algorithms.swaps import CHEAP_STEP, refine
from gpuclust.algorithms.warm_starts import adopt_far_groups
from gpuclust.backends.protocol import Data
from gpuclust.backends.runs import Run, Stopping

OBJECTIVES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sse": lambda cost, weight: cost.sum(axis=-1),
    "variance": lambda cost, weight: (cost / np.where(weight > 0, weight, 1)).sum(axis=-1),
    "weighted_inertia": lambda cost, weight: (cost * (weight / weight.sum(axis=-1, keepdims=True))).sum(
        axis=-1
    ),
}
"""Each takes the clusters' costs and weights, with clusters on the last axis."""

# A longer path of centres is not worth its size in a model.
_PATH_VALUES = 1 << 12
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


def solve_kmeans(data: Data, k: int, plan: KMeansPlan, seeds: Seeds, tick: Tick = silent) -> tuple[Run, int]:
    """Return the run that holds the best solution, and the number of its start in that run."""
    threshold = plan.tol and plan.tol * total_variance(data) / data.n_features
    stopping = Stopping(plan.max_iter, threshold, keep_path=k * data.n_features <= _PATH_VALUES)
    seeds_by_cost = isinstance(plan.init, str) and plan.init == "k-means++"
    sample = search_sample(data, k, seeds, plan.refine) if plan.refine or seeds_by_cost else data
    plan = replace(plan, n_init=plan.n_init or affordable_starts(data, k))
    if not plan.refine:
        return _best_start(data, sample, k, plan, stopping, seeds, tick)
    search = Stopping(min(plan.max_iter, SEARCH_STEPS), threshold / 4)
    run, start = _best_start(sample, sample, k, plan, search, seeds, tick)
    refined = adopt_far_groups(sample, refine(sample, run.centers[start], seeds.rng("swaps"), tick))
    rivals = np.stack([refined, run.centers[start]])
    best = 0 if plan.objective == "sse" else int(_scores(sample, rivals, plan.objective).argmin())
    if data.n_rows * k * data.n_features <= CHEAP_STEP:  # on flat data, the SSE is still falling at tol
        stopping = replace(stopping, threshold=threshold / 30)
    return lloyd(data, rivals[[best]], stopping, tick), 0


def affordable_starts(data: Data, k: int) -> int:
    """Return how many starts to try before refining. With a large k, swaps do more than starts."""
    while_tiny = (1 << 18) // (data.n_rows * k * (data.n_features + 8))
    while_narrow = min(
        5, 1 + data.n_rows // (300 * k), data.n_rows // 2000, 4096 // (k * (data.n_features + 8))
    )
    return min(8, max(1, while_tiny, while_narrow))


def _scores(data: Data, batch: np.ndarray, objective: str) -> np.ndarray:
    costs = data.cluster_costs(batch)
    return OBJECTIVES[objective](costs.cost, costs.weight)


def _best_start(
    data: Data, sample: Data, k: int, plan: KMeansPlan, stopping: Stopping, seeds: Seeds, tick: Tick
) -> tuple[Run, int]:
    if not isinstance(plan.init, str):
        return lloyd(data, plan.init[None], stopping, tick), 0
    init, n_init, size = plan.init, plan.n_init or 1, data.batch_size(k)

    def run_batch(first: int) -> tuple[float, int, Run]:
        starts = range(first, min(first + size, n_init))
        run = lloyd(data, starting_centers(sample, k, init, starts, seeds), stopping, tick)
        if n_init == 1:
            return 0.0, 0, run
        run.release()
        scores = _scores(data, run.centers, plan.objective)
        return scores.min(), int(scores.argmin()), run

    _, start, run = min(map(run_batch, range(0, n_init, size)), key=lambda result: result[0])
    return run, start
