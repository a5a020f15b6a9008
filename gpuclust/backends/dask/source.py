"""The source of rows in a Dask array. Only small arguments, records and bounded samples travel."""

from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np

from gpuclust.backends.dask import worker
from gpuclust.backends.dask.chunks import row_chunks
from gpuclust.backends.gapped import GappedSource, on_gapped_rows, with_column_means
from gpuclust.backends.source import Executor, Source
from gpuclust.backends.space import Space
from gpuclust.backends.step import Step
from gpuclust.backends.switch import choose_backend, executor_of

GATHERED_BYTES = 1 << 28
"""The most working rows that a fit brings to the client at once. A larger sample stays on the workers."""


class DaskSource(Source):
    """Rows in chunks. `requested` is the back end that the user asked the workers to use.

    `n_clusters` sizes the work of a pass.
    """

    def __init__(self, executor: Executor, values: Any, requested: str, n_clusters: int) -> None:
        super().__init__(executor, values)
        self.requested, self.n_clusters = requested, n_clusters
        sizes = np.array(values.chunks[0])
        self._filled = np.flatnonzero(sizes)
        self._firsts = (sizes.cumsum() - sizes)[self._filled]
        self._chunks = self.cut(values)
        self._weights: list[Any] = [None] * len(self._chunks)

    def prepare(self, space: Space, weights: Any = None) -> Self:
        self.most_gathered = GATHERED_BYTES // (self.n_features * space.dtype.itemsize)
        if weights is not None:
            self._weights = self.cut(da.from_array(weights, chunks=self.values.chunks[:1]).persist())
        return super().prepare(space, weights)

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows = self.stored_rows(indices)
        return with_column_means(self, rows) if self.space.gapped else rows

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        order = np.argsort(indices, kind="stable")
        groups = np.split(indices[order], np.searchsorted(indices[order], self._firsts[1:]))
        calls = [
            self.call(self.task(worker.take, group - self._firsts[number]), number)
            for number, group in enumerate(groups)
            if len(group)
        ]
        rows = np.empty((len(indices), self.n_features), self.space.dtype)
        if calls:
            rows[order] = np.concatenate(
                [reply.record for reply in dask.compute(*calls, optimize_graph=False)]
            )
        return rows

    def wrap_working_rows(self, rows: Any, weights: np.ndarray | None = None) -> Source:
        # Samples are searched in this process, which need not have a GPU even if the workers do.
        local = choose_backend("auto" if self.requested == "cuda" else self.requested, self.n_rows, 0, False)
        return executor_of(local).open(rows).prepare(self.space).wrap_working_rows(rows, weights)

    def subset(self, indices: np.ndarray, weights: np.ndarray | None = None) -> Source:
        if len(indices) <= self.most_gathered:
            return self._gather(indices, weights)
        part = DaskSource(self.executor, row_chunks(self.values[indices]), self.requested, self.n_clusters)
        own = weights is None and self.weights is not None
        return part.prepare(self.space, self.weights[indices] if own else weights)

    def gathered(self, always: bool = False) -> Source:
        return self._gather(np.arange(self.n_rows)) if always or self.n_rows <= self.most_gathered else self

    def _gather(self, indices: np.ndarray, weights: np.ndarray | None = None) -> Source:
        own = weights is None and self.weights is not None
        part = self.wrap_working_rows(self.stored_rows(indices), self.weights[indices] if own else weights)
        return GappedSource(part) if self.space.gapped else part

    def cut(self, per_row: Any) -> list[Any]:
        """Return the parts of a per-row array that go with the chunks that have rows."""
        chunks = (self.values.chunks[0], *((size,) for size in per_row.shape[1:]))
        if isinstance(per_row, da.Array):
            parts = per_row.rechunk(chunks).to_delayed(optimize_graph=False)
        else:
            parts = da.from_array(per_row, chunks=chunks, name=False).to_delayed()
        return list(parts.ravel()[self._filled])

    def task(self, step: Step, *arguments: Any) -> worker.Task:
        """Return what a worker needs to run a step on any chunk."""
        space = getattr(self, "space", None)
        if space and space.gapped and step is not worker.take:
            step, arguments = on_gapped_rows, (*arguments, step)
        return worker.Task(self.requested, self.n_rows, self.n_clusters, space, step, arguments)

    def call(self, task: worker.Task, number: int, *per_row: Any) -> Any:
        """Return the delayed reply of one chunk."""
        # Inside a partial, the task's arrays are passed as they are, not searched for Dask collections.
        call = dask.delayed(partial(task), traverse=False)
        return call(self._chunks[number], int(self._firsts[number]), self._weights[number], *per_row)

    def calls(self, task: worker.Task, *per_row: Any) -> list[Any]:
        """Return the delayed replies of all chunks, each given its part of the `per_row` arrays."""
        cuts = [self.cut(array) for array in per_row]
        return [
            self.call(task, number, *(cut[number] for cut in cuts)) for number in range(len(self._chunks))
        ]
