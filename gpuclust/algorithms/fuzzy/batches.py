"""Fuzzy c-means on rows that arrive in batches: the old centres are weighted rows beside the new ones.

A k-means summary runs alongside, and says when a centre is better spent elsewhere.
"""

import numpy as np

from gpuclust.algorithms.fuzzy.solve import COLLAPSED, LEAST_AUTO_M, lowered
from gpuclust.algorithms.kmeans.batches import Learned
from gpuclust.backends.records import FuzzySums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.backends.steps.runs import HostRun, Status, Stopping, Update
from gpuclust.backends.weighted_means import WeightedMeans
from gpuclust.host.distances import CenterGaps


def learn_fuzzy(
    data: Source, old: WeightedMeans, hard: Learned, m: float, auto: bool, stopping: Stopping
) -> tuple[WeightedMeans, float, HostRun]:
    """Return the working means with their pulls, m, and the run. An `auto` m falls if centres collapse."""
    space, k, changed = data.space, len(old.weights), hard.regrouped
    scale = old.weights.sum() / hard.clusters.weights.sum()
    fresh = WeightedMeans(hard.clusters.means, hard.clusters.weights * scale)
    prior = old.joined(fresh)[np.arange(k) + k * changed]
    least_gap = COLLAPSED * CenterGaps(space.centers_from_means(fresh.means)).nearest.min()
    while True:
        means, run = _settled(data, prior, hard.clusters.weights > 0, m, stopping)
        if not auto or lowered(m) < LEAST_AUTO_M or CenterGaps(run.centers[0]).nearest.min() >= least_gap:
            return means, m, run
        prior, m = fresh, lowered(m)


def _settled(
    data: Source, prior: WeightedMeans, reached: np.ndarray, m: float, stopping: Stopping
) -> tuple[WeightedMeans, HostRun]:
    """A centre that no row has `reached` stays, or the faint pulls of other clusters' rows would take it."""
    latest, k = [prior], len(reached)

    def update(batch: np.ndarray, sums: FuzzySums, unit_length: bool) -> Update:
        latest[0] = prior.joined(prior.plus(sums))[np.arange(k) + k * reached]
        return Update(data.space.centers_from_means(latest[0].means)[None], objective=sums.objective)

    start = data.space.centers_from_means(prior.means)[None]
    run = HostRun(data, start, stopping, lambda centers, _: data.run(fuzzy_sums, centers, m), update)
    while run.status[0] == Status.RUNNING:
        run.advance()
    return latest[0], run
