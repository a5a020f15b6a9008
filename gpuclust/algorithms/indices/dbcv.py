"""Density-based clustering validation (Moulavi, Jaskowiak, Campello, Zimek and Sander, 2014)."""

import numpy as np

from gpuclust.algorithms.indices.partitions import Pairs
from gpuclust.backends.space import Distance
from gpuclust.backends.steps.reachability import inner_closeness, outer_reach, spanning_trees


def dbcv(pairs: Pairs) -> float:
    """Return the rows' mean validity. Noise, and a row that is alone in its cluster, count as 0."""
    data, kind, alone = pairs.data, pairs.data.space.distance, np.count_nonzero(pairs.sizes == 1)
    order, sizes = pairs.order[alone:], pairs.sizes[alone:]
    if len(sizes) < 2:
        return 0.0
    ends, manhattan = sizes.cumsum(), kind == Distance.MANHATTAN
    starts, cluster = ends - sizes, np.repeat(np.arange(len(sizes)), sizes)
    # Euclidean distances stay squared until the end, as that keeps their order.
    root = 0.5 if kind == Distance.EUCLIDEAN else 1.0
    power = data.n_features * root
    least, summed = data.run(inner_closeness, order, ends, manhattan, power)
    core = np.where(summed > 0, least, 0) * ((sizes[cluster] - 1) / np.maximum(summed, 1)) ** (1 / power)
    core = core.astype(data.space.dtype).astype(float)  # so that every back end sees the same ties

    weight, parent = data.run(spanning_trees, order, ends, manhattan, core)
    has_edge = parent >= 0
    inner = np.bincount(parent[has_edge], minlength=len(order)) + has_edge > 1
    # A tree without inner edges is judged by all its edges, and one without inner rows by its first row.
    inner_weight = np.maximum.reduceat(np.where(has_edge & inner & inner[parent], weight, -1), starts)
    sparseness = np.where(inner_weight >= 0, inner_weight, np.maximum.reduceat(weight, starts)) ** root
    inner[starts[sizes == 2]] = True

    counts = np.bincount(cluster[inner])
    reach = np.maximum(
        data.run(outer_reach, order[inner], counts.cumsum(), manhattan, core[inner]), core[inner]
    )
    separation = np.minimum.reduceat(reach, counts.cumsum() - counts) ** root
    wider = np.maximum(separation, sparseness)
    validity = np.divide(separation - sparseness, wider, out=np.zeros(len(sizes)), where=wider > 0)
    return float((sizes * validity).sum() / (pairs.n + pairs.n_ignored))
