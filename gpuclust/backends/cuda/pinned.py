"""Uploads at the speed of the bus, while the current stream goes on computing.

From pageable memory a copy is slower, and overlaps nothing.
"""

from functools import partial
from typing import Any, Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.runtime import DeviceArray
from gpuclust.host.threads import for_each, split_rows

PIECE_BYTES = 1 << 24
_THREAD_BYTES = 1 << 21


class PinnedUploads:
    """Two pinned buffers, each with a stream. One is filled from the user's array while the other is sent.

    The copies are not ordered with the current stream: no queued kernel may use their targets.
    """

    def __init__(self) -> None:
        self._streams = [runtime.cupy().cuda.Stream(non_blocking=True) for _ in range(2)]
        self._buffers = [np.empty(0, np.uint8)] * 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.wait()  # the targets and the buffers are about to go back to their pools

    def start(self, out: DeviceArray, array: np.ndarray) -> None:
        """Begin to fill a C-ordered device array from a host array of any layout and type."""
        if out.ndim > 1 and out.nbytes > PIECE_BYTES * len(out):  # such as the columns of a frame
            for number in range(len(out)):
                self.start(out[number], array[number])
            return
        step = max(1, PIECE_BYTES * len(array) // out.nbytes)
        for first in range(0, len(array), step):
            target, source = out[first : first + step], array[first : first + step]
            self._streams.reverse()
            self._buffers.reverse()
            self._streams[0].synchronize()
            if self._buffers[0].size < target.nbytes:
                memory = runtime.cupy().cuda.alloc_pinned_memory(target.nbytes)
                self._buffers[0] = np.frombuffer(memory, np.uint8, target.nbytes)
            staged = self._buffers[0][: target.nbytes].view(out.dtype).reshape(target.shape)
            # One core copies more slowly than the bus.
            parts = split_rows(len(staged), _THREAD_BYTES * len(staged) // staged.nbytes)
            for_each(partial(_copy, staged, source), parts)
            target.set(staged, stream=self._streams[0])

    def wait(self) -> None:
        """Wait until all that was started has arrived."""
        for stream in self._streams:
            stream.synchronize()


def _copy(target: np.ndarray, source: np.ndarray, rows: slice) -> None:
    with np.errstate(over="ignore"):  # a long double beyond float64 is then reported as infinite
        target[rows] = source[rows]


def fill_rows(out: DeviceArray, array: np.ndarray) -> None:
    """Do as `runtime.upload_into` does, for an array that may be large."""
    if out.nbytes <= PIECE_BYTES:
        with np.errstate(over="ignore"):
            runtime.upload_into(out, array)
        return
    runtime.wait()  # the pool may have taken this memory from kernels that are still queued
    with PinnedUploads() as uploads:
        uploads.start(out, array)


def upload_rows(array: np.ndarray, dtype: Any) -> DeviceArray:
    """Return a C-ordered device copy of a host array that may be large."""
    fill_rows(out := runtime.empty(array.shape, dtype, "The data"), array)
    return out
