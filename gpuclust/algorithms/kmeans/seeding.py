"""Starting centres."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.steps.seeding import seed_plus_plus
from gpuclust.host.sparse_distances import squares_between
from gpuclust.host.threads import split_rows

WARD_ROWS = 2_000
MAX_WARD_CLUSTERS = 5_000

Method = str | Callable[[int], np.ndarray]
"""A name, or the user's own way to draw k working centres."""


def starting_centers(data: Source, k: int, init: Method, starts: range, streams: RandomStreams) -> np.ndarray:
    """Return (starts, k, d) centres for "k-means++", "random", "ward" or a function."""
    if callable(init):
        return np.stack([init(k) for _ in starts])
    rngs = [streams.rng("start", start) for start in starts]
    if init == "ward":
        return np.stack([ward_centers(data, k, rng) for rng in rngs])
    if init == "random":
        rows = np.stack([np.resize(data.choose_rows(k, rng, by_weight=True), k) for rng in rngs])
    else:
        rows = data.run(seed_plus_plus, np.stack([plus_plus_draws(k, rng) for rng in rngs]))
    return data.take(rows.ravel()).reshape(len(rngs), k, -1)


def plus_plus_draws(k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the (k, trials) uniform numbers of one greedy k-means++."""
    return rng.random((k, 2 + int(math.log(k))))


def plain_plus_plus(data: Source, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return `k` rows by k-means++ with one draw each, for centres that need only be rough."""
    return data.take(data.run(seed_plus_plus, rng.random((1, k, 1)))[0])


def ward_tree(rows: Any) -> np.ndarray:
    """Return SciPy's linkage matrix. On wide rows its own distances are slow, and ignore Ctrl-C."""
    from scipy.cluster.hierarchy import ward

    pairs = []
    for part in split_rows(rows.shape[0], max(32, min(512, (1 << 31) // max(rows.size, 1)))):
        squares = squares_between(rows[part], rows[part.start :])
        pairs.append(squares[~np.tri(*squares.shape, dtype=np.bool_)])
    return ward(np.sqrt(np.concatenate(pairs)))


def ward_centers(data: Source, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the means of Ward's clusters of a bounded sample."""
    from scipy.cluster.hierarchy import fcluster

    if k > MAX_WARD_CLUSTERS:
        raise ValueError(f'init="ward" is limited to n_clusters={MAX_WARD_CLUSTERS:,}. Use "k-means++".')
    chosen = data.choose_rows(max(min(WARD_ROWS, data.most_gathered), 2 * k), rng, by_weight=True)
    if len(chosen) <= k:
        return data.take(np.resize(chosen, k))
    rows = data.host_rows(chosen)
    tree = ward_tree(rows)
    # Cutting by merge number, not height, gives exactly k clusters when heights tie.
    labels = fcluster(tree, k, "maxclust_monocrit", monocrit=np.arange(len(tree), dtype=float))
    centers = np.stack([rows[labels == label].mean(axis=0, dtype=np.float64) for label in range(1, k + 1)])
    return data.space.centers_from_means(centers)
