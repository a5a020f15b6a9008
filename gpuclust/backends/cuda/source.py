"""The source of rows on a GPU: resident if they fit, and otherwise passed through it in blocks."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.device import on_own_device
from gpuclust.backends.cuda.pinned import PinnedUploads, fill_rows, upload_rows
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, lanes_for
from gpuclust.backends.source import Executor, PerRow, Source
from gpuclust.backends.space import ROW_METRICS, Space
from gpuclust.host.memory import Output, host_result, too_large

CONVERT_ROWS = Kernel("rows.cu", "convert_rows", FLOATS)
NORMALISE_ROWS = Kernel("rows.cu", "normalise_rows", FLOATS)

_TYPE_CODES = re.findall(r"enum Code \{ (.*) \}", runtime.source_of("rows.cu"))[0].lower().split(", ")
_ROW_BLOCKS = 1056
_SCRATCH_PER_ROW = 24
_ALWAYS_HELD = 1 << 25
_STREAMED_BYTES = 1 << 30
_ALL_PAIRS_WAY_OUT = 'This needs all rows on the GPU at once. Pass a sample, or backend="cpu".'


@dataclass
class Block:
    """Consecutive rows on the device."""

    start: int
    """Position of the first row."""
    rows: DeviceArray
    """C-ordered working values."""
    weights: DeviceArray | None
    """float64, or None for all ones."""
    spans: DeviceArray | None = None
    """In a stack of tables: where each start's own begins and ends."""
    longest: int = 0

    @property
    def size(self) -> int:
        """The number of rows, or those of the `longest` table in a stack."""
        return self.longest or self.rows.shape[0]

    @property
    def span(self) -> slice:
        """The rows' positions."""
        return slice(self.start, self.start + self.size)


class DeviceSource(Source):
    """`values` is a host array or a CuPy array. Either is uploaded or converted once, if memory allows."""

    work_per_wait: float
    """Instructions to queue between two waits, so that Ctrl-C is noticed."""
    spans: DeviceArray | None = None
    """See `Block.spans`."""

    def __init__(self, executor: Executor, values: Any, first_row: int = 0, may_copy: bool = True) -> None:
        super().__init__(executor, values, first_row, may_copy)
        self.on_host = isinstance(values, np.ndarray)
        self.device_id: int = runtime.cupy().cuda.runtime.getDevice() if self.on_host else values.device.id
        name = values.dtype.name if values.dtype.name in _TYPE_CODES else "float64"
        self._code = _TYPE_CODES.index(name)
        self._stored = values.dtype.newbyteorder("=") if name == values.dtype.name else np.dtype(name)
        self._raw: DeviceArray | None = None if self.on_host else values
        self._held: DeviceArray | None = None
        self.weights_on_device: DeviceArray | None = None
        self._origin: DeviceArray | None = None
        self._placed = False
        self._seen_free = 0

    @on_own_device
    def prepare(self, space: Space, weights: Any = None) -> Self:
        self._held = self.weights_on_device = self._origin = None
        self._placed = False
        self.work_per_wait = runtime.work_per_wait(space.dtype)
        return super().prepare(space, weights)

    def raw_blocks(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each block's first row, and the arguments with which ``rows.cu`` reads the user's values."""
        self._upload_if_fitting()
        row_bytes = self.n_features * self._stored.itemsize
        step = self.n_rows if self._raw is not None else self._fitting_rows(row_bytes, 1)
        for start in range(0, self.n_rows, step):
            arguments = _reading(self._raw_rows(slice(start, start + step)), self._code)
            yield start, arguments
            arguments.clear()  # frees a streamed block before the next is uploaded

    @on_own_device
    def to_host(self, per_row: PerRow) -> np.ndarray:
        return per_row if isinstance(per_row, np.ndarray) else runtime.download(per_row)

    @on_own_device
    def require_room(self, output: Output) -> None:
        super().require_room(output)
        if not self.on_host and self.n_rows * output.row_bytes > self.free_bytes(
            self.n_rows * output.row_bytes
        ):
            raise too_large(output.what, self.n_rows * output.row_bytes, "the GPU", output.way_out)

    @on_own_device
    def wrap_working_rows(self, rows: Any, weights: np.ndarray | None = None) -> Source:
        return super().wrap_working_rows(rows, weights)

    @on_own_device
    def take(self, indices: np.ndarray) -> np.ndarray:
        if self.is_working and self.on_host:
            return self.values[indices]
        if self.on_host and self.space.metric not in ROW_METRICS:
            # The exact map gives the same values here as on the device, with no transfer.
            return self.space.rows_to_working(self.values[indices])
        taken = np.empty((len(indices), self.n_features), self.space.dtype)
        step = max(1, self.free_bytes(taken.nbytes) // (2 * taken.itemsize * self.n_features + 8) // 2)
        for start in range(0, len(indices), step):
            runtime.download(self.gather(indices[start : start + step]), taken[start : start + step])
        return taken

    @on_own_device
    def subset(self, indices: PerRow, weights: np.ndarray | None = None) -> Source:
        """Rows from the device stay there, if they fit. `indices` may be there too."""
        n_bytes = len(indices) * self.n_features * self.space.dtype.itemsize
        if self.on_host or (n_bytes > _ALWAYS_HELD and not self._fits(n_bytes)):
            return super().subset(self.to_host(indices), weights)
        if weights is None and self.weights is not None:
            weights = self.weights[self.to_host(indices)]
        return self.wrap_working_rows(self.gather(indices), weights)

    def gather(self, indices: PerRow) -> DeviceArray:
        """Return the working rows at these positions, on the device."""
        out = runtime.empty((len(indices), self.n_features), self.space.dtype)
        if self._held is None and self._raw is None:
            self._convert(self._upload(self.values[self.to_host(indices)]), None, out)
            return out
        picks = (
            runtime.upload(indices, np.int64) if isinstance(indices, np.ndarray) else indices.astype(np.int64)
        )
        if self._held is not None:
            _copy_rows(self._held, picks, out)
        else:
            self._convert(self._raw, picks, out)
        return out

    @property
    def resident(self) -> DeviceArray | None:
        """All working rows on the device, or None if they pass through in blocks."""
        if not self._placed:
            self._upload_if_fitting()
            raw = self._raw
            if raw is not None and self._is_plain(raw):
                self._held = raw
            elif raw is not None:
                n_bytes = raw.size * self.space.dtype.itemsize
                allowed = self.on_host or n_bytes <= max(raw.nbytes, _ALWAYS_HELD)
                if allowed and self._fits(n_bytes):
                    self._hold()
            self._placed = True
        return self._held

    @on_own_device
    def whole(self) -> DeviceArray:
        """Return all working rows on the device, or raise `MemoryError`. For work on all pairs of rows."""
        if self.resident is None:
            self._hold()
        return self._held

    def whole_weights(self) -> DeviceArray | None:
        """Return all working weights on the device, or None for all ones."""
        if self.weights_on_device is None and self.weights is not None:
            self.weights_on_device = runtime.upload(self.weights)
        return self.weights_on_device

    def blocks(self, multiple: int = 1, bytes_per_row: int = 0, work_per_row: float = 0) -> Iterator[Block]:
        """Yield all rows in order, in as few blocks as memory allows. A block is valid until the next one.

        Each starts at a multiple of `multiple`. So that free memory changes no bit, let a kernel write a
        partial sum for each range of that many rows, and combine the partial sums after the last block.
        The caller allocates `bytes_per_row` for a block's rows, and runs `work_per_row` instructions on each.
        """
        held, row_bytes = self.resident, self.n_features * self.space.dtype.itemsize
        weights = None if held is None else self.whole_weights()
        if held is None:
            arrives_plain = self._raw is None and self._is_plain(self.values)
            uploaded = (self._raw is None) * self.n_features * self._stored.itemsize + 8
            bytes_per_row += 2 * uploaded + (not arrives_plain) * row_bytes
        step = self._fitting_rows(bytes_per_row, multiple)
        if held is None:  # a widened block is no larger than the user's array
            most = min(max(self.values.nbytes, _ALWAYS_HELD), _STREAMED_BYTES) // row_bytes
            step = min(step, max(multiple, most - most % multiple))
        if work_per_row * step > self.work_per_wait:
            step = multiple * max(1, int(self.work_per_wait / work_per_row / multiple))
        spans = [slice(start, min(start + step, self.n_rows)) for start in range(0, self.n_rows, step)]
        if held is None:
            yield from self._streamed(spans, arrives_plain)
            return
        for span in spans:
            if span.start and work_per_row:
                runtime.wait()
            yield Block(span.start, held[span], None if weights is None else weights[span])

    def _streamed(self, spans: list[slice], arrives_plain: bool) -> Iterator[Block]:
        """Two buffers take turns: a block arrives in one while the kernels work on the block before."""
        size, slots, sent = spans[0].stop, min(len(spans), 2), {}
        if self._raw is None:
            sent["rows"] = self._as_sent(self.values)
        if self.weights is not None:
            sent["weights"] = self.weights, np.float64
        buffers = {
            name: runtime.empty((slots, size, *array.shape[1:]), dtype)
            for name, (array, dtype) in sent.items()
        }
        working: DeviceArray = (
            None if arrives_plain else runtime.empty((size, self.n_features), self.space.dtype)
        )
        runtime.wait()  # the pool may have taken the buffers from kernels that are still queued
        with PinnedUploads() as uploads:
            for number, span in enumerate(spans):
                count = span.stop - span.start
                arrived = {name: buffer[number % 2, :count] for name, buffer in buffers.items()}
                for name, (array, _) in sent.items():
                    uploads.start(arrived[name], array[span])
                uploads.wait()
                runtime.wait()  # the other buffer is then free for the next block
                rows = arrived["rows"] if self._raw is None else self._raw[span]
                if not arrives_plain:
                    self._convert(rows, None, rows := working[:count])
                yield Block(span.start, rows, arrived.get("weights"))

    def per_row(
        self,
        fill: Callable[[Block, DeviceArray], None],
        output: Output,
        multiple: int = 1,
        bytes_per_row: int = 0,
        work_per_row: float = 0,
    ) -> PerRow:
        """Return a per-row array where `values` lives, made by ``fill(block, out)``."""
        if not self.on_host:
            result = runtime.empty((self.n_rows, *output.columns), output.dtype, output.what, output.way_out)
            for block in self.blocks(multiple, bytes_per_row, work_per_row):
                fill(block, result[block.span])
            return self.deliver(result)
        result = host_result(self.n_rows, output)
        buffer, pending = None, slice(0, 0)
        for block in self.blocks(multiple, bytes_per_row + output.row_bytes, work_per_row):
            if buffer is None:
                buffer = runtime.empty((block.size, *output.columns), output.dtype)
            else:  # only now, so that this block arrived during the work on that one
                runtime.download(buffer, result[pending])
            fill(block, out := buffer[: block.size])
            pending = block.span
        runtime.download(out, result[pending])
        return result

    def deliver(self, per_row: DeviceArray) -> PerRow:
        """Return a device result where `values` lives."""
        if self.on_host:
            return runtime.download(per_row)
        runtime.wait()  # once the call returns, another stream may overwrite or reuse the input
        return per_row

    def free_bytes(self, wanted: int) -> int:
        """Return the free memory. Asking the driver is slow, so the last answer serves while it is ample."""
        if self._seen_free <= 64 * wanted:
            self._seen_free = runtime.free_bytes()
        return self._seen_free

    def _fits(self, n_bytes: int) -> bool:
        """Return whether an array can stay on the device and leave room for a fit."""
        n_bytes += self.n_rows * _SCRATCH_PER_ROW
        return n_bytes <= 0.8 * self.free_bytes(n_bytes)

    def _fitting_rows(self, bytes_per_row: int, multiple: int) -> int:
        """Return how many rows to handle at once, as a multiple of `multiple`."""
        rows = ceil_div(self.n_rows, multiple) * multiple
        if bytes_per_row:
            fitting = self.free_bytes(self.n_rows * bytes_per_row) // 2 // bytes_per_row
            if fitting < self.n_rows:
                rows = max(multiple, fitting - fitting % multiple)
        return rows

    def _is_plain(self, raw: DeviceArray) -> bool:
        unchanged = self.is_working or self.space.keeps_values
        return unchanged and raw.dtype == self.space.dtype and raw.flags.c_contiguous

    def _as_sent(self, values: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return host rows, and their type on the device. The kernels tell bfloat16 by its code."""
        return (
            (values.view(np.uint16), np.uint16) if self._stored.name == "bfloat16" else (values, self._stored)
        )

    def _upload(self, values: np.ndarray) -> DeviceArray:
        """Return host rows on the device, in their own type."""
        if values.flags.f_contiguous and not values.flags.c_contiguous:
            return upload_rows(*self._as_sent(values.T)).T
        return upload_rows(*self._as_sent(values))

    def _upload_if_fitting(self) -> None:
        if self._raw is None and self._fits(self.values.size * self._stored.itemsize):
            self._raw = self._upload(self.values)

    def _raw_rows(self, span: slice) -> DeviceArray:
        return self._upload(self.values[span]) if self._raw is None else self._raw[span]

    def _hold(self) -> None:
        held = runtime.empty(self.values.shape, self.space.dtype, "The data", _ALL_PAIRS_WAY_OUT)
        staged = 0 if self._raw is not None else self.n_features * self._stored.itemsize
        step = self._fitting_rows(staged, 1)
        for start in range(0, self.n_rows, step):
            span = slice(start, start + step)
            if self._raw is None and self._is_plain(self.values):
                fill_rows(held[span], self.values[span])
            else:
                self._convert(self._raw_rows(span), None, held[span])
        self._held = held
        if self.on_host:
            self._raw = None

    def _convert(self, raw: DeviceArray, picks: DeviceArray | None, out: DeviceArray) -> None:
        space, (n, d) = self.space, out.shape
        source = _reading(raw, self._code) | {"picks": picks, "n": n, "out": out}
        if self.is_working:
            _copy_rows(raw, picks, out)
        elif space.metric in ROW_METRICS:
            lanes, centred = lanes_for(ceil_div(d, 4)), space.metric == "correlation"
            grid = ceil_div(n * lanes, SIZES.ROW_THREADS)
            NORMALISE_ROWS[space.dtype](grid, SIZES.ROW_THREADS, **source, lanes=lanes, centred=centred)
        else:
            if self._origin is None and space.origin is not None:
                self._origin = runtime.upload(space.origin)
            CONVERT_ROWS[space.dtype](*row_layout(n, d), **source, origin=self._origin, scale=space.scale)


def _reading(raw: DeviceArray, code: int) -> dict[str, Any]:
    (n, d), (down, across) = raw.shape, raw.strides
    return {"values": raw, "code": code, "row_stride": down, "column_stride": across, "n": n, "d": d}


def _copy_rows(rows: DeviceArray, picks: DeviceArray | None, out: DeviceArray) -> None:
    source = _reading(rows, _TYPE_CODES.index(rows.dtype.name)) | {"picks": picks, "n": len(out), "out": out}
    CONVERT_ROWS[out.dtype](*row_layout(*out.shape), **source, origin=None, scale=1.0)


def row_layout(n: int, d: int) -> tuple[tuple[int, int], int]:
    """Return the grid and the block for the `Layout` of ``rows.cu``."""
    threads, across = SIZES.ROW_THREADS, ceil_div(d, SIZES.ROW_THREADS)
    return (across, min(ceil_div(n, 8 * max(1, threads // d)), ceil_div(_ROW_BLOCKS, across))), threads
