"""What runs on a worker: one primitive on one chunk."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gpuclust.backends.arrays import place_of, to_host
from gpuclust.backends.cuda import device
from gpuclust.backends.protocol import Data
from gpuclust.backends.records import Extent
from gpuclust.backends.space import Distance, Space
from gpuclust.backends.switch import choose_backend, data_class


@dataclass(frozen=True)
class Task:
    """A call of a primitive, to be made on each chunk. It keeps nothing, so any worker can repeat it."""

    requested: str
    total_rows: int
    space: Space | None
    method: str
    arguments: tuple[Any, ...]

    def open(self, chunk: Any, first_row: int, weights: np.ndarray | None) -> Data:
        """Return a chunk on this worker's best back end."""
        on_device = place_of(chunk) == "device"
        backend = choose_backend(self.requested, self.total_rows, 0, on_device)
        values = chunk if on_device and backend == "cuda" else to_host(chunk)
        if np.ma.is_masked(chunk):
            values = chunk.astype(np.promote_types(chunk.dtype, np.float32)).filled(np.nan)
        data = data_class(backend)(values, first_row, may_copy=False)
        return data.prepare(self.space, weights) if self.space else data

    def __call__(self, chunk: Any, first_row: int, weights: np.ndarray | None, *per_row: Any) -> Any:
        data = self.open(chunk, first_row, weights)
        if self.method in _ADAPTERS:
            return _ADAPTERS[self.method](data, *per_row, *self.arguments)
        return getattr(data, self.method)(*per_row, *self.arguments)

    def per_row(self, chunk: Any, columns: tuple[int, ...], dtype: np.dtype) -> Any:
        """Return the primitive's result for each row, in the kind of array that the chunk is."""
        if not len(chunk):
            return np.empty_like(chunk, dtype, shape=(0, *columns))
        result = self(chunk, 0, None)
        return device.to_device(result) if place_of(result) != place_of(chunk) else result


@dataclass
class Scan:
    """A chunk's extent, and the back end that read it."""

    extent: Extent
    backend: str

    def merge(self, later: "Scan") -> "Scan":
        """Combine with the record of the rows that follow."""
        return Scan(self.extent.merge(later.extent), self.backend)


def merge_all(*records: Any) -> Any:
    """Merge the records of consecutive chunks."""
    return reduce(lambda earlier, later: earlier.merge(later), records)


def _distances(data: Data, points: np.ndarray, kind: Distance, unit: float) -> Any:
    return data.distances(data.like(points), kind, unit)


_ADAPTERS: dict[str, Any] = {
    "scan": lambda data, metric: Scan(data.scan(metric), data.backend),
    "distances": _distances,
}
