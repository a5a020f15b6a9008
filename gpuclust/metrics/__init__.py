"""Validity indices, objectives, distances and neighbours.

`INDICES` maps the name of each index in `BestK` to its ``title``, its direction ``best`` and its ``needs``.
"""

from gpuclust.algorithms.indices.formulas import INDICES
from gpuclust.metrics.centers import (
    calinski_harabasz_score,
    davies_bouldin_score,
    i_score,
    r_squared_score,
    rmsstd_score,
    score_function,
    sse,
    sv_score,
    variance,
    weighted_inertia,
)
from gpuclust.metrics.fuzzy import (
    fukuyama_sugeno_score,
    fuzzy_silhouette_score,
    modified_partition_coefficient,
    partition_coefficient,
    partition_entropy,
    xie_beni_score,
)
from gpuclust.metrics.neighbors import nearest_neighbors
from gpuclust.metrics.pair_indices import (
    cop_score,
    cs_score,
    dbcv_score,
    dunn_score,
    silhouette_samples,
    silhouette_score,
)
from gpuclust.metrics.pairwise import pairwise_distances

__all__ = [
    "INDICES",
    "calinski_harabasz_score",
    "cop_score",
    "cs_score",
    "davies_bouldin_score",
    "dbcv_score",
    "dunn_score",
    "fukuyama_sugeno_score",
    "fuzzy_silhouette_score",
    "i_score",
    "modified_partition_coefficient",
    "nearest_neighbors",
    "pairwise_distances",
    "partition_coefficient",
    "partition_entropy",
    "r_squared_score",
    "rmsstd_score",
    "score_function",
    "silhouette_samples",
    "silhouette_score",
    "sse",
    "sv_score",
    "variance",
    "weighted_inertia",
    "xie_beni_score",
]
