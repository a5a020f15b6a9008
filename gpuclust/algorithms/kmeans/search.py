"""The search for good centres: grow to k by splits, then swap by splitting some clusters and merging others.

A swap that keeps the number of centres is Fritzke's "breathing". Here its gains and costs are measured.
"""

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.budget import Budget
from gpuclust.algorithms.kmeans.clusters import Clusters, settled
from gpuclust.algorithms.kmeans.split_merge import Splits, merge, merge_costs, split
from gpuclust.backends.source import Source

_SWAPPED_SHARE = 1 / 8
_LEAST_GAIN = 3e-5
"""A round that lowers the SSE by a smaller part has failed, and the next one swaps fewer centres."""
_CLEAR_RATIO = 8
"""Settling changes what a split saves, or what a merge costs, by less than this factor."""
_MOST_REPAIRS = 32
"""Rounds that mend clear faults. Each can halve the groups that share a cluster."""
_JITTER = 0.2
"""When more effort repeats the swaps, gains vary by about this part, so that other clusters get a turn."""


def _best(gains: np.ndarray, count: int) -> np.ndarray:
    chosen = np.argsort(-gains, kind="stable")[:count]
    return chosen[gains[chosen] > 0]


def resized(data: Source, clusters: Clusters, budget: Budget, tick: Tick = silent) -> Clusters:
    """Return `budget.k` clusters, or fewer if the distinct rows are. They at most double at a time."""
    k, (after_splits, after_merges) = budget.k, budget.settling_steps
    while (count := len(clusters.centers)) < k:
        splits = Splits.of(data, clusters)
        # Splitting a round cluster would waste a centre while others still hold several groups.
        chosen = _best(splits.gain * (splits.gain * _CLEAR_RATIO**2 > splits.gain.mean()), k - count)
        if not len(chosen):
            break
        # Centres that will be split again need only be roughly in place.
        steps, candidates = (
            (after_splits, budget.candidates) if 2 * count >= k else (1, budget.early_candidates)
        )
        clusters = settled(data, split(data, clusters, splits, chosen), candidates, steps)
        tick(len(chosen))
    if len(clusters.centers) > k:
        clusters = settled(data, merge(data, clusters, k), budget.candidates, after_merges)
    return clusters


def refilled(data: Source, clusters: Clusters) -> np.ndarray:
    """Return the centres, with those of empty clusters moved to the best splits."""
    empty = np.flatnonzero(clusters.weight <= 0)
    if not len(empty):
        return clusters.centers
    splits = Splits.of(data, clusters)
    centers, new = np.split(
        split(data, clusters, splits, _best(splits.gain, len(empty))).centers, [len(splits.gain)]
    )
    centers[empty[: len(new)]] = new
    return centers


def refined(
    data: Source, clusters: Clusters, budget: Budget, rng: np.random.Generator, tick: Tick = silent
) -> Clusters:
    """Return as many clusters, with an SSE that is no greater. Repairs of clear faults are not budgeted."""
    k, attempt, rounds, repairs, splits = len(clusters.centers), 0, budget.rounds, _MOST_REPAIRS, None
    count = first_count = max(4, int(k * _SWAPPED_SHARE))
    forced, (after_splits, after_merges) = False, budget.settling_steps
    while k > 1 and attempt < budget.effort:
        if splits is None:
            splits = Splits.of(data, clusters)
            least = budget.least_repair * clusters.sse
            faults, hopes = _worthwhile_swaps(splits.gain, merge_costs(data, clusters)[1], least)
        repairing = bool(faults and repairs)
        if not (repairing or (hopes and rounds)):
            break
        gains = splits.gain * rng.lognormal(0, _JITTER * bool(attempt), k)
        chosen = _best(gains, faults if repairing else min(count, hopes) if forced else count)
        grown = settled(data, split(data, clusters, splits, chosen), budget.candidates, after_splits)
        # Free merges can undo a split that would pay once the rest has settled. So after a failure, it stays.
        protected = len(chosen) if forced and not repairing else 0
        trial = settled(data, merge(data, grown, k, protected), budget.candidates, after_merges)
        failed = trial.sse > clusters.sse * (1 - _LEAST_GAIN)
        if trial.sse < clusters.sse:
            clusters, splits = trial, None
        repairs, faults = repairs - repairing, faults // 2
        if rounds:
            rounds -= 1
            tick(1)
        if failed and not repairing:
            count, forced = min(count, len(chosen) + (not forced)) // 2, True
            attempt, count = attempt + (not count), count or first_count
    return clusters


def _worthwhile_swaps(gains: np.ndarray, merges: np.ndarray, least: float) -> tuple[int, int]:
    """Pair the best splits with the cheapest merges, and count the clear faults and the swaps that may pay.

    A fault is a cluster whose split saves more than its merge costs, and far more than is usual. None
    counts unless they save `least` together.
    """
    costs = np.sort(merges.min(axis=1))[::2]  # both clusters of a pair list it
    ranked = np.sort(gains)[::-1]
    best, median = ranked[: len(costs)], (ranked[len(gains) // 2] + ranked[(len(gains) - 1) // 2]) / 2
    faults = best > np.maximum(costs, _CLEAR_RATIO * median)
    faults &= best[faults].sum() >= least
    return int(np.count_nonzero(faults)), int(np.count_nonzero(_CLEAR_RATIO * best > costs))
