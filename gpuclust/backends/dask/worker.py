"""What runs on a worker: one step on one chunk."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gpuclust.backends.arrays import place_of, to_host, uploaded_if
from gpuclust.backends.source import Source
from gpuclust.backends.space import Space
from gpuclust.backends.step import Composite, Step
from gpuclust.backends.switch import choose_backend, executor_of, requested_backend
from gpuclust.host.memory import Output

_NARROW_FEATURES, _FEW_CLUSTERS = 16, 64
"""A chunk on the host would be uploaded at every pass. While one value travels, eight cores can compare it
with about 64 centres. They do better still on narrow rows, where boxes rule out most centres."""


@dataclass
class Reply:
    """The record of some chunks, and the back end that read the first."""

    record: Any
    backend: str


def merge_all(*replies: Reply) -> Reply:
    """Merge the replies of consecutive chunks."""
    return Reply(reduce(lambda a, b: a.merge(b), (reply.record for reply in replies)), replies[0].backend)


@Composite
def take(data: Source, indices: np.ndarray) -> np.ndarray:
    """Return a chunk's working rows at these positions."""
    return data.take(indices)


@dataclass(frozen=True)
class Task:
    """A step, to be run on each chunk. It keeps nothing, so any worker can repeat it."""

    requested: str
    total_rows: int
    n_clusters: int
    space: Space | None
    step: Step
    arguments: tuple[Any, ...]

    def __call__(self, chunk: Any, first_row: int, weights: np.ndarray | None, *per_row: Any) -> Reply:
        on_device = place_of(chunk) == "device"
        requested = requested_backend(self.requested)
        repays_upload = chunk.shape[1] > _NARROW_FEATURES and self.n_clusters >= _FEW_CLUSTERS
        if requested == "auto" and not (on_device or repays_upload):
            requested = "cpu"
        backend = choose_backend(requested, self.total_rows, 0, on_device)
        values = chunk if on_device and backend == "cuda" else to_host(chunk)
        if np.ma.is_masked(chunk):
            values = chunk.astype(np.promote_types(chunk.dtype, np.float32)).filled(np.nan)
        data = executor_of(backend).open(values, first_row, may_copy=False)
        if self.space:
            data.prepare(self.space, weights)
        return Reply(data.run(self.step, *per_row, *self.arguments), backend)

    def per_row(self, chunk: Any, output: Output) -> Any:
        """Return the step's result for each row, in the kind of array that the chunk is."""
        if not len(chunk):
            return np.empty_like(chunk, output.dtype, shape=(0, *output.columns))
        return uploaded_if(place_of(chunk) == "device", self(chunk, 0, None).record)
