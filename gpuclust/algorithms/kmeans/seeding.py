"""Starting centres, and the sample on which large data is searched."""

import math

import numpy as np

from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.seeding import draw_rows, seed_plus_plus
from gpuclust.host.distances import squared_distances
from gpuclust.host.threads import split_rows

WARD_ROWS = 2_000
MAX_WARD_CLUSTERS = 5_000


def starting_centers(data: Source, k: int, init: str, starts: range, streams: RandomStreams) -> np.ndarray:
    """Return (starts, k, d) centres for "k-means++", "random" or "ward"."""
    rngs = [streams.rng("start", start) for start in starts]
    if init == "ward":
        return np.stack([ward_centers(data, k, rng) for rng in rngs])
    if init == "random":
        rows = np.stack([np.resize(data.choose_rows(k, rng, by_weight=True), k) for rng in rngs])
    else:
        trials = 2 + int(math.log(k))
        rows = data.run(seed_plus_plus, np.stack([rng.random((k, trials)) for rng in rngs]))
    return data.take(rows.ravel()).reshape(len(rngs), k, -1)


def ward_tree(rows: np.ndarray) -> np.ndarray:
    """Return SciPy's linkage matrix. On wide rows its own distances are slow, and ignore Ctrl-C."""
    from scipy.cluster.hierarchy import ward

    pairs = []
    for part in split_rows(len(rows), max(32, min(512, (1 << 31) // rows.size))):
        squares = squared_distances(rows[part], rows[part.start :])
        pairs.append(squares[~np.tri(*squares.shape, dtype=np.bool_)])
    return ward(np.sqrt(np.concatenate(pairs)))


def ward_centers(data: Source, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the means of Ward's clusters of a bounded sample."""
    from scipy.cluster.hierarchy import fcluster

    if k > MAX_WARD_CLUSTERS:
        raise ValueError(f'init="ward" is limited to n_clusters={MAX_WARD_CLUSTERS:,}. Use "k-means++".')
    chosen = data.choose_rows(max(min(WARD_ROWS, data.most_gathered), 2 * k), rng, by_weight=True)
    rows = data.take(chosen)
    if len(rows) <= k:
        return np.resize(rows, (k, data.n_features))
    tree = ward_tree(rows)
    # Cutting by merge number, not height, gives exactly k clusters when heights tie.
    labels = fcluster(tree, k, "maxclust_monocrit", monocrit=np.arange(len(tree), dtype=float))
    centers = np.stack([rows[labels == label].mean(axis=0, dtype=np.float64) for label in range(1, k + 1)])
    return data.space.centers_from_means(centers)


def search_size(data: Source, k: int) -> int:
    """Return how many rows to search for `k` centres on: enough for each, and more where they are cheap."""
    cheap = min(1 << 16, (1 << 24) // (k * (data.n_features + 8)))
    return max(8192, 32 * k, cheap, min(2048 * k, data.n_rows // 6, 1 << 18))


def search_sample(data: Source, k: int, streams: RandomStreams, for_swaps: bool = True) -> Source:
    """Return small data as it is, and large data as a weighted sample that keeps its rare clusters.

    Half the draws go by squared distance to rough centres, which finds small far groups that a uniform
    sample misses. The other half are shared equally among the rough clusters.
    """
    size, values = search_size(data, k), k * data.n_features
    # If clusters have few rows for their features, splitting noise in a sample gains as much as parting two
    # true clusters, and swaps go wrong.
    too_few_to_thin = for_swaps and data.n_rows <= min(8 * values, (1 << 30) // values)
    if data.n_rows <= 2 * size or too_few_to_thin:
        return data.gathered()
    rng = streams.rng("sample")
    uniform = data.sample(max(2048, 8 * k), rng)
    rough = uniform.take(uniform.run(seed_plus_plus, rng.random((1, k, 1)))[0])
    costs = data.run(cluster_costs, rough[None])
    weight, total = costs.weight[0], costs.cost.sum()
    floor = np.divide(size / 2 / np.count_nonzero(weight), weight, out=np.zeros(k), where=weight > 0)
    drawn = data.run(draw_rows, rough, size / 2 / total if total else 0.0, floor, int(rng.integers(2**63)))
    return data.subset(drawn.index, drawn.weight / drawn.weight.max())
