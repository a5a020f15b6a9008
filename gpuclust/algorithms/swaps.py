"""Escapes local optima by adding centres where the error is greatest and removing the least useful.

The scheme follows Fritzke's breathing k-means. Its work is bounded by a number of cycles and of steps.
"""

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.lloyd import lloyd
from gpuclust.backends.protocol import Data
from gpuclust.backends.records import ClusterCosts, SwapCosts
from gpuclust.backends.runs import Stopping

MAX_CYCLES = 24
# Settled: the centres' mean squared move is this fraction of the rows' mean squared error.
SETTLED = 2e-5
LEAST_GAIN = 3e-4


def split_worst(
    data: Data, centers: np.ndarray, costs: ClusterCosts, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `centers` with `count` more, each beside one of the clusters of greatest cost."""
    cost, weight = costs.cost.ravel(), costs.weight.ravel()
    worst = np.resize(np.argsort(-cost, kind="stable")[: max(1, np.count_nonzero(cost))], count)
    spread = np.sqrt(cost[worst] / np.maximum(weight[worst], np.finfo(float).tiny) / data.n_features)
    offsets = 0.25 * spread[:, None] * rng.standard_normal((count, data.n_features))
    grown = np.concatenate([centers, centers[worst] + offsets])
    grown[worst] -= offsets
    return grown.astype(centers.dtype)


def drop_least_useful(centers: np.ndarray, costs: SwapCosts, count: int) -> np.ndarray:
    """Return `centers` without `count` of those whose loss costs least, and never both of a close pair."""
    usefulness = costs.removal.ravel().copy()
    kept = np.ones(len(centers), bool)
    for _ in range(count):
        candidates = np.flatnonzero(kept)
        dropped = candidates[usefulness[candidates].argmin()]
        kept[dropped] = False
        # Its neighbour looked cheap to lose only while this one was there to take its rows.
        gaps = np.square(centers - centers[dropped]).sum(axis=1)
        usefulness[np.where(kept, gaps, np.inf).argmin()] = np.inf
    return centers[kept]


def refine(data: Data, centers: np.ndarray, rng: np.random.Generator, tick: Tick = silent) -> np.ndarray:
    """Return centres whose SSE on `data` is at most that of `centers`."""
    k = len(centers)
    breath = min(max(3, k // 8), k, data.n_rows - k) if k > 1 else 0
    # With more rows, Lloyd takes more steps to settle.
    steps = min(24, 5 + data.n_rows // 600)
    costs = data.cluster_costs(centers[None])
    for _ in range(MAX_CYCLES):
        error = costs.cost.sum()
        if not breath or not error:
            break
        stopping = Stopping(steps, SETTLED * k * error / costs.weight.sum())
        grown = lloyd(data, split_worst(data, centers, costs, breath, rng)[None], stopping, tick).centers
        shrunk = drop_least_useful(grown[0], data.swap_costs(grown), breath)
        trial = lloyd(data, shrunk[None], stopping, tick).centers
        trial_costs = data.cluster_costs(trial)
        if trial_costs.cost.sum() < error:
            centers, costs = trial[0], trial_costs
        if trial_costs.cost.sum() > error * (1 - LEAST_GAIN):
            breath = breath // 2 if breath > 3 else breath - 1
    return centers
