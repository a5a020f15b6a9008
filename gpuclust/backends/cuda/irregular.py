"""Passes over sparse and gapped rows on a GPU: the host code of ``irregular.cu``."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.sparse import csc_array, hstack

from gpuclust.backends import gapped, sparse, sparse_pairs
from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.device import on_own_device
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, lanes_for
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.irregular import Passes
from gpuclust.backends.records import FuzzySums, GappedSums
from gpuclust.host.sparse_distances import on_used_columns
from gpuclust.host.threads import fold, split_rows

LEARN_POINTS = Kernel("irregular.cu", "learn_points", FLOATS)
MEASURE_ROWS = Kernel("irregular.cu", "measure_rows", FLOATS, FLOATS)
TO_PULLS = Kernel("irregular.cu", "to_pulls")
ADD_COLUMNS = Kernel("irregular.cu", "add_columns", FLOATS)
COUNT_CELLS = Kernel("irregular.cu", "count_cells", FLOATS)
SUM_CELLS = Kernel("irregular.cu", "sum_cells", FLOATS)
ADD_IN_ORDER = Kernel("irregular.cu", "add_in_order")
SPARSE_PAIRS = Kernel("irregular.cu", "sparse_pairs", FLOATS)

_THREADS = SIZES.ROW_THREADS
_LAUNCH_WORK = 1 << 31
"""Values times points in one launch. Each takes a load and a few instructions, so a slow card needs 0.2 s."""
_BLOCK_ROWS, _BLOCK_VALUES = 1 << 15, 1 << 25
"""A thread may have to add all of a block's rows; and a block's table or partial sums are held."""
_RANGE_ROWS = 256


def _blocks_for(threads: int) -> int:
    return ceil_div(threads, _THREADS)


@dataclass
class _Block:
    """Consecutive rows on the device, as the kernels' arguments."""

    span: slice
    rows: dict[str, Any]
    weights: DeviceArray | None

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


class _DevicePasses(Passes):
    """Sums stay on the device until a pass ends. Other per-row results come back a block at a time."""

    device_id: int

    @abstractmethod
    def blocks(self, k: int) -> Iterator[_Block]:
        """Yield the rows in blocks that one launch can take to `k` points."""

    @abstractmethod
    def add(self, block: _Block, counted: dict[str, Any], sums: DeviceArray) -> None:
        """Add a block's rows to the `blank_sums`."""

    @abstractmethod
    def blank_sums(self, k: int) -> DeviceArray:
        """Return zeros for the sums of `k` clusters."""

    @abstractmethod
    def record(self, sums: np.ndarray, objective: float) -> FuzzySums:
        """Return the downloaded sums as one start's."""

    def _measurer(self, points: np.ndarray) -> Callable[..., DeviceArray]:
        (k, d), given = points.shape, runtime.upload(points)
        learned = {"columns": runtime.empty((d, k), given.dtype), "known": runtime.empty((k, 5), np.float64)}
        LEARN_POINTS[given.dtype](k, _THREADS, points=given, k=k, d=d, **learned)
        launch = MEASURE_ROWS[self.data.space.dtype, given.dtype]

        def measure(block: _Block, labels: Any = None, given: bool = False, **rule: Any) -> DeviceArray:
            out = runtime.empty((block.size, k) if labels is None else block.size, np.float64)
            lanes, rule = 1 if given else lanes_for(k), {"before": None, "per_mass": None} | rule
            rows = block.rows | {"n": block.size, "d": d, "weights": block.weights}
            choice = {"lanes": lanes, "k": k, "given": given, "labels": labels, "out": out}
            launch(_blocks_for(block.size * lanes), _THREADS, **rows, **learned, **choice, **rule)
            return out

        return measure

    @on_own_device
    def each_table(self, points: np.ndarray, work: Callable[[slice, np.ndarray], object]) -> None:
        measure = self._measurer(points)
        for block in self.blocks(len(points)):
            work(block.span, runtime.download(measure(block)))

    @on_own_device
    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        labels, squares = np.empty(self.data.n_rows, np.int32), np.empty(self.data.n_rows)
        measure, rule = (
            self._measurer(centers),
            {} if masses is None else {"per_mass": runtime.upload(1 / masses)},
        )
        for block in self.blocks(len(centers)):
            chosen = runtime.empty(block.size, np.int32)
            if rule:
                rule["before"] = runtime.upload(before[block.span], np.int32)
            runtime.download(measure(block, chosen, **rule), squares[block.span])
            runtime.download(chosen, labels[block.span])
        return labels, squares

    @on_own_device
    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        squares, measure = np.empty(self.data.n_rows), self._measurer(points)
        for block in self.blocks(1):
            own = runtime.upload(labels[block.span], np.int32)
            runtime.download(measure(block, own, given=True), squares[block.span])
        return squares

    def _sums(self, k: int, counted: Callable[[_Block], dict[str, Any]]) -> np.ndarray:
        sums = self.blank_sums(k)
        for block in self.blocks(k):
            self.add(
                block,
                {"pulls": None, "labels": None, "weights": block.weights, "k": k} | counted(block),
                sums,
            )
        return runtime.download(sums)

    @on_own_device
    def label_sums(self, labels: np.ndarray, k: int) -> FuzzySums:
        return self.record(
            self._sums(k, lambda block: {"labels": runtime.upload(labels[block.span], np.int32)}), 0
        )

    @on_own_device
    def nearest_sums(self, centers: np.ndarray) -> FuzzySums:
        measure = self._measurer(centers)

        def labelled(block: _Block) -> dict[str, Any]:
            measure(block, labels := runtime.empty(block.size, np.int32))
            return {"labels": labels}

        return self.record(self._sums(len(centers), labelled), 0)

    @on_own_device
    def fuzzy_sums(self, centers: np.ndarray, m: float) -> FuzzySums:
        measure, k, objectives = self._measurer(centers), len(centers), np.empty(self.data.n_rows)

        def pulled(block: _Block) -> dict[str, Any]:
            table, parts = measure(block), runtime.empty(block.size, np.float64)
            rows = {"table": table, "weights": block.weights, "n": block.size}
            TO_PULLS(_blocks_for(block.size), _THREADS, **rows, k=k, m=m, objectives=parts)
            runtime.download(parts, objectives[block.span])
            return {"pulls": table}

        sums = self._sums(k, pulled)
        return self.record(sums, float(objectives.sum()))


@gapped.GappedPasses.on("cuda")
class GappedPasses(_DevicePasses):
    """The rows are resident or streamed, as their `DeviceSource` decides."""

    def __init__(self, data: DeviceSource) -> None:
        super().__init__(data)
        self.device_id = data.device_id

    def blocks(self, k: int) -> Iterator[_Block]:
        d = self.data.n_features
        held = k * (1 + (2 * d + 1) / _RANGE_ROWS) + 4  # doubles a row
        step = _RANGE_ROWS * max(
            1, int(min(_LAUNCH_WORK / (k * d), _BLOCK_VALUES / held) / _RANGE_ROWS)
        )  # < 2¹⁵
        for block in self.data.blocks(_RANGE_ROWS, int(8 * held)):
            for start in range(0, block.size, step):
                if start:
                    runtime.wait()
                part = slice(start, min(start + step, block.size))
                rows = {"values": block.rows[part], "indptr": None, "indices": None, "lengths": None}
                weights = None if block.weights is None else block.weights[part]
                yield _Block(slice(block.start + start, block.start + part.stop), rows, weights)

    def blank_sums(self, k: int) -> DeviceArray:
        return runtime.zeros((k, 2 * self.data.n_features + 1), np.float64)

    def add(self, block: _Block, counted: dict[str, Any], sums: DeviceArray) -> None:
        values, ranges = block.rows["values"], ceil_div(block.size, _RANGE_ROWS)
        rows = {"rows": values, "n": block.size, "d": values.shape[1]}
        rows["factors"], partials = (
            runtime.empty(block.size, np.float64),
            runtime.empty((ranges, sums.size), float),
        )
        COUNT_CELLS[values.dtype](_blocks_for(block.size), _THREADS, **rows)
        grid = _blocks_for(len(sums) * values.shape[1]), ranges
        SUM_CELLS[values.dtype](grid, _THREADS, **rows, **counted, range_rows=_RANGE_ROWS, partials=partials)
        ADD_IN_ORDER(
            _blocks_for(sums.size), _THREADS, partials=partials, n_ranges=ranges, width=sums.size, sums=sums
        )

    def record(self, sums: np.ndarray, objective: float) -> GappedSums:
        return GappedSums.of_table(sums, objective)


@gapped.scan_gaps.on("cuda")
def scan_gaps(data: DeviceSource, metric: str) -> gapped.Gaps:
    """Once for each call, on the host, a range at a time."""

    def of_range(span: slice) -> gapped.Gaps:
        return gapped.gaps_of(data.to_host(data.values[span]), data.first_row + span.start, metric)

    spans = split_rows(data.n_rows, (1 << 22) // data.n_features)
    if data.on_host:
        return fold(of_range, spans)
    return reduce(gapped.Gaps.merge, map(of_range, spans))  # other threads are on other streams


def _uploaded(matrix: Any) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return a CSR or CSC array's values, `indptr` and `indices`. An empty array would be a null."""
    values, indices = (
        array if len(array) else np.zeros(1, array.dtype) for array in (matrix.data, matrix.indices)
    )
    return runtime.upload(values), runtime.upload(matrix.indptr, np.int64), runtime.upload(indices, np.int32)


@sparse.SparsePasses.on("cuda")
class SparsePasses(_DevicePasses):
    """Each block goes up by rows and, for sums, by columns. Blocks may fill half of the free memory."""

    def __init__(self, data: sparse.SparseSource) -> None:
        super().__init__(data)
        self.device_id = runtime.cupy().cuda.runtime.getDevice()
        self._reserve = runtime.free_bytes() // 2
        self._held: dict[tuple[str, int, int], dict[str, Any]] = {}
        self._lengths = sparse.squared_lengths(data.rows)

    def _kept(self, make: Callable[[slice], dict[str, Any]], span: slice) -> dict[str, Any]:
        if (arrays := self._held.get((make.__name__, span.start, span.stop))) is None:
            arrays = make(span)
            if runtime.free_bytes() > self._reserve:
                self._held[make.__name__, span.start, span.stop] = arrays
        return arrays

    def _by_rows(self, span: slice) -> dict[str, Any]:
        rows = dict(zip(("values", "indptr", "indices"), _uploaded(self.data.rows[span]), strict=True))
        weights = None if self.data.weights is None else runtime.upload(self.data.weights[span])
        return rows | {"lengths": runtime.upload(self._lengths[span]), "weights": weights}

    def _by_columns(self, span: slice) -> dict[str, Any]:
        """A last column of ones sums the weights."""
        used, (rows,) = on_used_columns(self.data.rows[span])
        ones = csc_array(np.ones((rows.shape[0], 1), rows.dtype))
        arrays = zip(
            ("values", "starts", "rows"), _uploaded(hstack([rows.tocsc(), ones], "csc")), strict=True
        )
        used = runtime.upload(np.append(used, self.data.n_features), np.int32)
        return dict(arrays) | {"used": used, "n_used": len(used)}

    def blocks(self, k: int) -> Iterator[_Block]:
        k = max(256, 1 << (k - 1).bit_length())  # so that most passes cut the rows alike
        for number, piece in enumerate(sparse.pieces(self.data.rows, _LAUNCH_WORK // k)):
            if number:
                runtime.wait()
            for part in split_rows(piece.stop - piece.start, min(_BLOCK_ROWS, _BLOCK_VALUES // k)):
                span = slice(piece.start + part.start, piece.start + part.stop)
                rows = dict(self._kept(self._by_rows, span))
                yield _Block(span, rows, rows.pop("weights"))

    def blank_sums(self, k: int) -> DeviceArray:
        return runtime.zeros((self.data.n_features + 1, k), np.float64)

    def add(self, block: _Block, counted: dict[str, Any], sums: DeviceArray) -> None:
        columns = self._kept(self._by_columns, block.span)
        grid = _blocks_for(columns["n_used"] * counted["k"])
        ADD_COLUMNS[self.data.space.dtype](grid, _THREADS, **columns, **counted, sums=sums)

    def record(self, sums: np.ndarray, objective: float) -> FuzzySums:
        return FuzzySums(
            sums[None, -1], np.ascontiguousarray(sums[:-1].T)[None], np.array([objective], float)
        )


@sparse_pairs.sparse_tile.on("cuda")
def sparse_tile(left: sparse_pairs.SparseRows, right: sparse_pairs.SparseRows, manhattan: bool) -> np.ndarray:
    right.prepared = right.prepared or _uploaded(right.matrix)
    out = np.empty((len(left), len(right)))
    work = right.matrix.nnz + len(right) * (1 + left.matrix.nnz // len(left))
    for part in split_rows(len(left), _LAUNCH_WORK // 8 // work):
        tile, sides = runtime.empty(out[part].shape, np.float64), dict[str, Any]()
        for name, arrays in (("left", _uploaded(left.matrix[part])), ("right", right.prepared)):
            sides |= dict(zip((name, f"{name}_indptr", f"{name}_indices"), arrays, strict=True))
        sizes = {"n_left": len(tile), "n_right": len(right)}
        SPARSE_PAIRS[left.dtype](
            _blocks_for(tile.size), _THREADS, **sides, **sizes, manhattan=manhattan, out=tile
        )
        runtime.download(tile, out[part])
    return out
