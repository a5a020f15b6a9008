"""Starts k-means from an earlier solution, usually one at another k."""

from collections.abc import Mapping

import numpy as np

from gpuclust.algorithms.kmeans.clusters import Clusters
from gpuclust.algorithms.kmeans.search import refined, resized
from gpuclust.algorithms.kmeans.sparse_budget import budget_for
from gpuclust.backends.source import Source

_EFFORT = 0.05
"""The start is already good. This mends its clear faults, and adds one round of swaps where that is cheap."""


def warm_start(
    data: Source, k: int, solved: Mapping[int, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return `k` centres, made from the nearest of the `solved` ones by splits or merges, and then swaps."""
    near = solved[min(solved, key=lambda other: (abs(other - k), -other))]
    # After a step that changed few of the centres, swaps would only repeat those of the last one.
    effort = min(_EFFORT, max(abs(k - len(near)), 1) / k)
    budget = budget_for(data, k, effort)
    clusters = refined(data, resized(data, Clusters.around(data, near), budget), budget, rng)
    return np.resize(clusters.centers, (k, data.n_features))
