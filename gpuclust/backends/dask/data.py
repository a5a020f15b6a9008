"""A Dask array as `Data`: each primitive runs on every chunk, and the chunks' records merge."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np

from gpuclust.backends.dask.worker import Task, merge_all
from gpuclust.backends.protocol import Data
from gpuclust.backends.records import ClusterCosts, Extent
from gpuclust.backends.space import Distance, Space
from gpuclust.backends.switch import choose_backend, data_class

_FAN_IN = 16


def _merged(method: str, per_row: int = 0) -> Callable[..., Any]:
    """Return a primitive that merges the chunks' records. Its first `per_row` arguments are cut up too."""

    def primitive(self: "DaskData", *arguments: Any) -> Any:
        records = self._on_chunks(method, arguments[per_row:], arguments[:per_row])
        while len(records) > _FAN_IN:
            groups = (records[at : at + _FAN_IN] for at in range(0, len(records), _FAN_IN))
            records = [dask.delayed(merge_all)(*group) for group in groups]
        return merge_all(*dask.compute(*records, optimize_graph=False))

    return primitive


class DaskData(Data):
    """Only small arguments, records and samples travel. Per-row results are lazy Dask arrays."""

    def __init__(self, values: Any, requested: str) -> None:
        super().__init__(values)
        self.requested = requested
        sizes = np.array(values.chunks[0])
        self._filled = np.flatnonzero(sizes)
        self._sizes = sizes[self._filled]
        self._firsts = self._sizes.cumsum() - self._sizes
        self._chunks = self._cut(values)
        self._weights: list[Any] = [None] * len(self._chunks)

    center_sums = _merged("center_sums")
    swap_costs = _merged("swap_costs")
    cluster_costs = _merged("cluster_costs")
    farthest = _merged("farthest")
    draw_rows = _merged("draw_rows")
    fuzzy_sums = _merged("fuzzy_sums")
    label_sums = _merged("label_sums", per_row=1)
    scatter = _merged("scatter", per_row=1)
    outermost = _merged("outermost", per_row=1)
    column_bounds = _merged("column_bounds", per_row=1)
    membership_sums = _merged("membership_sums", per_row=1)
    fuzzy_scatter = _merged("fuzzy_scatter", per_row=1)

    def scan(self, metric: str) -> Extent:
        found = _merged("scan")(self, metric)
        self.backend = found.backend
        return found.extent

    def prepare(self, space: Space, weights: Any = None) -> Self:
        if weights is not None:
            self._weights = self._cut(da.from_array(weights, chunks=self.values.chunks[:1]).persist())
        return super().prepare(space, weights)

    def take(self, indices: np.ndarray) -> np.ndarray:
        order = np.argsort(indices, kind="stable")
        groups = np.split(indices[order], np.searchsorted(indices[order], self._firsts[1:]))
        calls = [
            self._call(self._task("take", (group - self._firsts[number],)), number)
            for number, group in enumerate(groups)
            if len(group)
        ]
        rows = np.empty((len(indices), self.n_features), self.space.dtype)
        if calls:
            rows[order] = np.concatenate(dask.compute(*calls, optimize_graph=False))
        return rows

    def like(self, rows: Any, weights: np.ndarray | None = None) -> Any:
        # Samples are searched in this process, which need not have a GPU even if the workers do.
        local = choose_backend("auto" if self.requested == "cuda" else self.requested, self.n_rows, 0, False)
        return data_class(local)(rows).prepare(self.space).like(rows, weights)

    def gathered(self) -> Any:
        return self.subset(np.arange(self.n_rows))

    def seed_plus_plus(self, draws: np.ndarray) -> np.ndarray:
        return self.gathered().seed_plus_plus(draws)

    def labels(self, centers: np.ndarray) -> Any:
        return self._per_row("labels", (centers,), (), np.dtype(np.int32))

    def assign(self, centers: np.ndarray) -> tuple[Any, ClusterCosts]:
        costs = self.cluster_costs(centers[None])
        return self.labels(centers), ClusterCosts(costs.weight[0], costs.cost[0])

    def memberships(self, centers: np.ndarray, m: float) -> Any:
        return self._per_row("memberships", (centers, m), (len(centers),), self.space.dtype)

    def distances(self, other: Data, kind: Distance, unit: float) -> Any:
        points = other.take(np.arange(other.n_rows))
        return self._per_row("distances", (points, kind, unit), (len(points),), self.space.dtype)

    def _cut(self, per_row: Any) -> list[Any]:
        """Return the parts of a per-row array that go with the chunks that have rows."""
        chunks = (self.values.chunks[0], *((size,) for size in per_row.shape[1:]))
        if isinstance(per_row, da.Array):
            parts = per_row.rechunk(chunks).to_delayed(optimize_graph=False)
        else:
            parts = da.from_array(per_row, chunks=chunks, name=False).to_delayed()
        return list(parts.ravel()[self._filled])

    def _task(self, method: str, arguments: tuple[Any, ...]) -> Task:
        return Task(self.requested, self.n_rows, getattr(self, "space", None), method, arguments)

    def _call(self, task: Task, number: int, *per_row: Any) -> Any:
        # Inside a partial, the task's arrays are passed as they are, not searched for Dask collections.
        call = dask.delayed(partial(task), traverse=False)
        return call(self._chunks[number], int(self._firsts[number]), self._weights[number], *per_row)

    def _on_chunks(self, method: str, arguments: tuple[Any, ...], per_row: tuple[Any, ...] = ()) -> list[Any]:
        task, cuts = self._task(method, arguments), [self._cut(array) for array in per_row]
        return [
            self._call(task, number, *(cut[number] for cut in cuts)) for number in range(len(self._chunks))
        ]

    def _per_row(
        self, method: str, arguments: tuple[Any, ...], columns: tuple[int, ...], dtype: np.dtype
    ) -> Any:
        task = self._task(method, arguments)
        chunks = (self.values.chunks[0], *((size,) for size in columns))
        return self.values.map_blocks(
            partial(task.per_row, columns=columns, dtype=dtype),
            chunks=chunks,
            drop_axis=() if columns else 1,
            meta=np.empty_like(self.values._meta, dtype, shape=(0,) * len(chunks)),
        )
