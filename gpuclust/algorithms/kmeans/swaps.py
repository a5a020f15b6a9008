"""Escapes local optima by adding centres where the error is greatest and removing the least useful.

The scheme follows Fritzke's breathing k-means. Its work is bounded by a number of cycles and of steps.
"""

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.records import ClusterCosts, SwapCosts
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs, swap_costs
from gpuclust.backends.steps.runs import Stopping
from gpuclust.host.screen import paired_squares

LEAST_CYCLES, MAX_CYCLES = 5, 24
CYCLE_BUDGET = 1e11
"""Cycles times rows times centre values. The first few cycles bring most of the gain."""
# Settled: the centres' mean squared move is this fraction of the rows' mean squared error.
SETTLED = 2e-5
LEAST_GAIN = 3e-4
CHEAP_STEP = 1e8
"""Up to this many multiply-adds in a Lloyd step, small gains are worth tabsorber time."""


def split_worst(
    data: Source, centers: np.ndarray, costs: ClusterCosts, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `centers` with `count` more, each in a cluster of great cost or of unusual spread."""
    cost, weight = costs.cost.ravel(), costs.weight.ravel()
    variance = cost / np.maximum(weight, np.finfo(float).tiny)
    # With many features a large, round cluster has the greatest cost, yet gains little from a split.
    excess = cost - weight * np.sort(variance)[len(cost) // 4]
    rankings = np.argsort([-cost, -excess], axis=1, kind="stable").T.ravel()
    candidates = [cluster for cluster in dict.fromkeys(rankings.tolist()) if cost[cluster] > 0]
    worst = np.resize(candidates, count)
    spread = np.sqrt(variance[worst] / data.n_features)
    offsets = 0.25 * spread[:, None] * rng.standard_normal((count, data.n_features))
    grown = np.concatenate([centers, centers[worst] + offsets])
    grown[worst] -= offsets
    return grown.astype(centers.dtype)


def drop_least_useful(centers: np.ndarray, costs: SwapCosts, count: int) -> np.ndarray:
    """Return `centers` without `count` of those whose loss costs least."""
    usefulness, weight = costs.removal.ravel().copy(), costs.weight.ravel().copy()
    kept = np.ones(len(centers), bool)

    def nearest_kept(center: int) -> tuple[int, float]:
        gaps = np.where(kept, paired_squares(centers, centers[center]), np.inf)
        gaps[center] = np.inf
        return int(gaps.argmin()), float(gaps.min())

    for _ in range(count):
        candidates = np.flatnonzero(kept)
        dropped = int(candidates[usefulness[candidates].argmin()])
        kept[dropped] = False
        # Its nearest centre absorbs these rows, so that centre's removal cost is now stale.
        absorber = nearest_kept(dropped)[0]
        weight[absorber] += weight[dropped]
        usefulness[absorber] = max(usefulness[absorber], float(weight[absorber]) * nearest_kept(absorber)[1])
    return centers[kept]


def refine(data: Source, centers: np.ndarray, rng: np.random.Generator, tick: Tick = silent) -> np.ndarray:
    """Return centres whose SSE on `data` is at most that of `centers`."""
    k = len(centers)
    swapped = min(max(3, k // 8), k, data.n_rows - k) if k > 1 else 0
    # With more rows, Lloyd takes more steps to settle.
    steps = min(24, 5 + data.n_rows // 600)
    # With more rows, small gains are less often chance.
    patient = data.n_rows >= 16_000 and data.n_rows * centers.size <= CHEAP_STEP
    least_gain = LEAST_GAIN / 15 if patient else LEAST_GAIN
    costs = data.run(cluster_costs, centers[None])
    for _ in range(min(MAX_CYCLES, max(LEAST_CYCLES, int(CYCLE_BUDGET / (data.n_rows * centers.size))))):
        error = costs.cost.sum()
        if not swapped or not error:
            break
        stopping = Stopping(steps, SETTLED * k * error / costs.weight.sum())
        grown = lloyd(data, split_worst(data, centers, costs, swapped, rng)[None], stopping, tick).centers
        shrunk = drop_least_useful(grown[0], data.run(swap_costs, grown), swapped)
        trial = lloyd(data, shrunk[None], stopping, tick).centers
        trial_costs = data.run(cluster_costs, trial)
        if trial_costs.cost.sum() < error:
            centers, costs = trial[0], trial_costs
        if trial_costs.cost.sum() > error * (1 - least_gain):
            swapped = max(3, swapped // 3) if swapped > 3 else swapped - 1
    return centers
