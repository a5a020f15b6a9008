"""Several small arrays in one allocation, so that one transfer and one wait move them all."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime

_ALIGNMENT = 16


class Packet:
    """`device` and `host` each have an attribute for every field, which is given as a shape and a dtype."""

    def __init__(self, **fields: tuple[tuple[int, ...], Any]) -> None:
        spans, end = {}, 0
        for name, (shape, dtype) in fields.items():
            start = end + -end % _ALIGNMENT
            end = start + math.prod(shape) * np.dtype(dtype).itemsize
            spans[name] = slice(start, end)
        self._host, self._device = np.empty(end, np.uint8), runtime.empty(end, np.uint8)
        self.host, self.device = (
            SimpleNamespace(
                **{
                    name: memory[spans[name]].view(dtype).reshape(shape) if math.prod(shape) else None
                    for name, (shape, dtype) in fields.items()
                }
            )
            for memory in (self._host, self._device)
        )

    def upload(self, through: np.ndarray) -> None:
        """Copy the fields up to the end of `through`, which is a view of one of them on the host."""
        end = self._end_of(through)
        runtime.upload_into(self._device[:end], self._host[:end])

    def download(self, through: np.ndarray) -> None:
        """Wait, and copy the other way."""
        end = self._end_of(through)
        runtime.download(self._device[:end], self._host[:end])

    def _end_of(self, view: np.ndarray) -> int:
        return view.ctypes.data + view.nbytes - self._host.ctypes.data
