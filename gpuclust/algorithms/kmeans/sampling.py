"""The sample on which large data is searched."""

import numpy as np

from gpuclust.algorithms.kmeans.budget import FEW_CLUSTERS, Budget
from gpuclust.algorithms.kmeans.clusters import Clusters
from gpuclust.algorithms.kmeans.search import resized
from gpuclust.algorithms.kmeans.seeding import plain_plus_plus
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Source
from gpuclust.backends.steps.seeding import draw_sample


def search_sample(
    data: Source, k: int, streams: RandomStreams, effort: float = 1.0, to_refine: bool = True
) -> Source:
    """Return, in this process, small data as it is and large data as a sample that keeps its rare clusters.

    Half the draws go by squared distance to rough centres, which finds small far groups that a uniform
    sample misses. The other half are shared equally among the rough clusters. Weights undo both biases.
    """
    budget = Budget(data.n_rows, data.row_values, k, effort)
    size = min(budget.sample_rows if to_refine else budget.seeding_rows, max(data.most_gathered // 2, 2 * k))
    if data.n_rows <= 2 * size:
        return data.gathered(always=True)
    rng = streams.rng("sample")
    rough = _rough_centers(data, min(k, max(FEW_CLUSTERS, int(k * effort))), size, rng)

    def rates(costs: ClusterCosts) -> tuple[float, np.ndarray]:
        weight, total = costs.weight[0], costs.cost.sum()
        each = size / 2 / np.count_nonzero(weight)
        floor = np.divide(each, weight, out=np.zeros(len(rough)), where=weight > 0)
        return size / 2 / total if total else 0.0, floor

    drawn = data.run(draw_sample, rough, rates, int(rng.integers(2**63)))
    return data.subset(drawn.index, drawn.weight / drawn.weight.max()).gathered(always=True)


def _rough_centers(data: Source, k: int, most_rows: int, rng: np.random.Generator) -> np.ndarray:
    uniform = data.sample(min(max(2048, 8 * k), most_rows), rng).gathered(always=True)
    centers = plain_plus_plus(uniform, min(k, FEW_CLUSTERS), rng)
    if k <= FEW_CLUSTERS:
        return centers
    return resized(
        uniform, Clusters.around(uniform, centers), Budget(uniform.n_rows, data.row_values, k, 0.5)
    ).centers
