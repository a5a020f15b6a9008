"""Plain k-means for a stack of tables: every line handles all of them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from gpuclust.algorithms.kmeans.budget import Budget
from gpuclust.algorithms.kmeans.seeding import plus_plus_draws
from gpuclust.algorithms.kmeans.solve import OBJECTIVES, PATH_VALUES, KMeansPlan
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source, random_rows
from gpuclust.backends.space import ROW_METRICS, surely_kept
from gpuclust.backends.steps import stacked
from gpuclust.backends.steps.runs import Status, Stopping, move_centers


@dataclass
class StackedFits:
    """Each table's best start."""

    centers: np.ndarray
    paths: list[list[np.ndarray]]
    n_iter: np.ndarray
    ordinary: np.ndarray
    """Which fits are those of their table alone. The others need a refill, or working values of their own."""


def is_plain(plan: KMeansPlan, n_rows: int, n_features: int, k: int) -> bool:
    """Return whether a fit is only a start from all rows, and Lloyd's algorithm."""
    if plan.refine or callable(plan.init) or (isinstance(plan.init, str) and plan.init == "ward"):
        return False
    return not plan.draws_by_cost or n_rows <= 2 * Budget(n_rows, n_features, k, plan.effort).seeding_rows


def solve_stacked(
    data: Source, spans: np.ndarray, k: int, plan: KMeansPlan, streams: list[RandomStreams]
) -> StackedFits:
    """Do for each table what `solve_kmeans` does with a plan that `is_plain`."""
    (count, d), sizes = (len(spans), data.n_features), np.diff(spans)[:, 0]
    origin = np.zeros((count, 1, d), data.space.dtype)
    means = move_centers(origin, data.run(stacked.center_sums, spans, origin), unit_length=False)
    variances = data.run(stacked.assign, spans, means)[1].cost[:, 0] / sizes
    ordinary = surely_kept(means[:, 0], variances / d) | (data.space.metric in ROW_METRICS)
    stopping = Stopping(plan.max_iter, plan.tol * variances / d, keep_path=k * d <= PATH_VALUES)

    best = StackedFits(np.empty((count, k, d), origin.dtype), [[]] * count, np.zeros(count, int), ordinary)
    starts, least = (plan.n_init or 1) if isinstance(plan.init, str) else 1, np.full(count, np.inf)
    for start in range(starts):
        run = data.run(
            stacked.start_run, spans, _starts(data, spans, k, plan, streams, start), None, stopping
        )
        while (run.status == Status.RUNNING).any():
            run.advance()
        run.release()
        ordinary &= run.status != Status.STALLED
        scores = np.zeros(count)
        if starts > 1:
            costs = data.run(stacked.assign, spans, run.centers)[1]
            scores = OBJECTIVES[plan.objective](costs.cost, costs.weight)
        better, least = np.flatnonzero(scores < least), np.minimum(scores, least)
        best.centers[better], best.n_iter[better] = run.centers[better], run.n_iter[better]
        for table in better.tolist():
            best.paths[table] = run.paths[table] + [run.centers[table]] * (not stopping.keep_path)
    return best


def _starts(
    data: Source, spans: np.ndarray, k: int, plan: KMeansPlan, streams: list[RandomStreams], start: int
) -> np.ndarray:
    if isinstance(plan.init, np.ndarray):
        return np.broadcast_to(plan.init, (len(spans), *plan.init.shape))
    # With a seed, all tables draw the same numbers.
    if plan.draws_by_cost:
        draws = cache(lambda own: plus_plus_draws(k, own.rng("start", start)))
        rows = data.run(stacked.seed_plus_plus, spans, np.array([draws(own) for own in streams]))
    else:
        drawn = cache(lambda own, size: random_rows(size, k, own.rng("start", start)))
        rows = np.array([drawn(*table) for table in zip(streams, np.diff(spans)[:, 0].tolist(), strict=True)])
    return data.take((rows + spans[:, :1]).ravel()).reshape(len(spans), k, -1)
