"""The executor for Dask arrays: a step runs on every chunk, on that worker's best back end."""

from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpuclust.backends.arrays import place_of, uploaded_if
from gpuclust.backends.dask.source import DaskSource
from gpuclust.backends.dask.worker import merge_all
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Executor
from gpuclust.backends.step import Composite, Reduction, RowMap, Step
from gpuclust.backends.steps import borders, centers, distances, runs, seeding
from gpuclust.host.memory import Output

_FAN_IN = 16


class DaskExecutor(Executor):
    """Records merge in row order, and per-row results are lazy Dask arrays."""

    name = "dask"

    def __init__(self, requested: str, n_clusters: int) -> None:
        self.requested, self.n_clusters = requested, n_clusters

    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> DaskSource:
        return DaskSource(self, values, self.requested, self.n_clusters)

    def run(self, step: Step, data: DaskSource, *arguments: Any) -> Any:
        if isinstance(step, RowMap):
            return _lazy(data, step.output(data, *arguments), step, *arguments)
        if not isinstance(step, Reduction):
            return (step[self.name] if isinstance(step, Composite) else step.versions[self.name])(
                data, *arguments
            )
        replies = data.calls(data.task(step, *arguments[step.per_row :]), *arguments[: step.per_row])
        while len(replies) > _FAN_IN:
            groups = (replies[at : at + _FAN_IN] for at in range(0, len(replies), _FAN_IN))
            replies = [dask.delayed(merge_all)(*group) for group in groups]
        reply = merge_all(*dask.compute(*replies, optimize_graph=False))
        data.backend = reply.backend
        return reply.record


def _lazy(data: DaskSource, output: Output, step: Step, *arguments: Any) -> Any:
    chunks = (data.values.chunks[0], *((size,) for size in output.columns))
    meta = np.empty_like(data.values._meta, output.dtype, shape=(0,) * len(chunks))
    on_chunk = partial(data.task(step, *arguments).per_row, output=output)
    return data.values.map_blocks(on_chunk, chunks=chunks, drop_axis=() if output.columns else 1, meta=meta)


@centers.assign.on("dask")
def assign(data: DaskSource, points: np.ndarray) -> tuple[Any, ClusterCosts]:
    costs = data.run(centers.cluster_costs, points[None])
    return data.run(centers.label_rows, points), ClusterCosts(costs.weight[0], costs.cost[0])


@borders.placed_labels.on("dask")
def placed_labels(data: DaskSource, labels: np.ndarray) -> Any:
    chunked = da.from_array(labels, chunks=data.values.chunks[:1], name=False)
    meta = np.empty_like(data.values._meta, labels.dtype, shape=(0,))
    return chunked.map_blocks(partial(uploaded_if, place_of(meta) == "device"), meta=meta)


@distances.center_distances.on("dask")
def center_distances(data: DaskSource, points: np.ndarray) -> Any:
    return _lazy(data, distances.distances_output(data, len(points)), distances.center_distances, points)


@runs.starts_per_batch.on("dask")
def starts_per_batch(data: DaskSource, k: int) -> int:
    return max(1, (1 << 20) // (k * data.n_features))


@seeding.seed_plus_plus.on("dask")
def seed_plus_plus(data: DaskSource, draws: np.ndarray) -> np.ndarray:
    """k-means++ would take k passes, so it runs here: on all rows, or on as many as may be gathered."""
    chosen, size = np.arange(data.n_rows), max(data.most_gathered, draws.shape[1])
    if size < data.n_rows:
        chosen = data.choose_rows(size, np.random.default_rng(draws[0, 0].view(np.uint64)))
    sample = data.wrap_working_rows(data.take(chosen), None if data.weights is None else data.weights[chosen])
    return chosen[sample.run(seeding.seed_plus_plus, draws)]
