"""Compiled passes over sparse rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpuclust.backends import sparse
from gpuclust.backends.dense import read_only
from gpuclust.backends.numba import sparse_loops as loops
from gpuclust.backends.numba.centers import LEAST_RANGE_WORK
from gpuclust.backends.numba.sparse_lloyd import SparseTeamRun, pass_work, suits_sparse_team
from gpuclust.backends.numba.update import lloyd_update
from gpuclust.backends.records import CenterSums, FuzzySums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Run, Stopping, Update
from gpuclust.host.threads import for_each, split_rows, thread_count

_NONE, _NO_LABELS = read_only(np.empty(0)), read_only(np.empty(0, np.int32))
_EVEN_SIZES = 4096
"""Within this ratio of weighted rows, a sum that they enter and leave loses at most 12 of its 53 bits."""


@sparse.SparsePasses.on("numba")
class SparsePasses(sparse.NumpyPasses):
    def __init__(self, data: sparse.SparseSource) -> None:
        super().__init__(data)
        self.indptr, *self.entries = map(read_only, (self.rows.indptr, self.rows.indices, self.rows.data))
        self.loop_weights = _NONE if data.weights is None else read_only(data.weights)
        self._ranges: dict[int, list[slice]] = {}

    def ranges(self, k: int) -> list[slice]:
        if k not in self._ranges:
            work = pass_work(1, k, self.rows.dtype)
            entries = max(LEAST_RANGE_WORK / work, min(self.rows.nnz / 16, 2e7 / work))
            table_rows = max(64, (1 << 20) // k)
            self._ranges[k] = [
                slice(span.start + part.start, span.start + part.stop)
                for span in sparse.pieces(self.rows, int(entries))
                for part in split_rows(span.stop - span.start, table_rows)
            ]
        return self._ranges[k]

    def _of(self, span: slice) -> tuple[np.ndarray, ...]:
        return self.indptr[span.start : span.stop + 1], *self.entries

    def _measurer(self, points: np.ndarray) -> Callable[..., None]:
        (k, d), dtype, points = points.shape, self.rows.dtype, read_only(np.ascontiguousarray(points))
        (columns, lengths), parts = loops.point_buffers(k, d, dtype), split_rows(d, max(128, (1 << 19) // k))
        sums = np.zeros((len(parts), k))
        for_each(
            lambda i: loops.write_columns(points, parts[i].start, parts[i].stop, columns, sums[i]),
            range(len(parts)),
        )
        lengths[:k] = sums.sum(axis=0)

        def measure(span: slice, *choice: np.ndarray) -> None:
            rows, spare = (*self._of(span), self.lengths[span]), loops.row_buffers(k, dtype)
            loops.measure(
                *rows, points, columns, lengths, *spare, self.loop_weights[span], *choice, loops.few_points(k)
            )

        return measure

    def squares_to(self, points: np.ndarray) -> Callable[[slice], np.ndarray]:
        measure = self._measurer(points)

        def squares_of(span: slice) -> np.ndarray:
            out = np.empty((span.stop - span.start, len(points)))
            measure(span, _NO_LABELS, _NONE, np.empty(0, np.int32), out.reshape(-1))
            return out

        return squares_of

    def nearest(self, centers: np.ndarray, before: Any = None, masses: Any = None) -> tuple[np.ndarray, ...]:
        labels, squares = np.empty(self.data.n_rows, np.int32), np.empty(self.data.n_rows)
        before = _NO_LABELS if masses is None else read_only(before)
        per_mass = _NONE if masses is None else read_only(np.append(1 / masses, np.zeros(32)))
        measure, spans = self._measurer(centers), self.ranges(len(centers))
        for_each(lambda span: measure(span, before[span], per_mass, labels[span], squares[span]), spans)
        return labels, squares

    def own_squares(self, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
        labels, points = (read_only(np.ascontiguousarray(array)) for array in (labels, points))
        out = np.empty(len(labels))

        def measure(span: slice) -> None:
            loops.own_squares(*self._of(span), labels[span], points, np.zeros((len(points), 4)), out[span])

        for_each(measure, sparse.pieces(self.rows, max(1 << 17, points.size // 2)))
        return out

    def label_sums(self, labels: np.ndarray, k: int) -> CenterSums:
        return self._moved(np.zeros((1, k, self.data.n_features)), _NO_LABELS, labels, len(labels))

    def _moved(self, sums: np.ndarray, before: np.ndarray, labels: np.ndarray, count: int) -> CenterSums:
        """Move `count` rows. Each cluster is summed by one thread in row order, so threads change no bit."""
        labels, k = read_only(np.ascontiguousarray(labels, np.int32)), sums.shape[1]
        threads = thread_count() if self.rows.nnz * count > LEAST_RANGE_WORK * len(labels) else 1
        owners, weight = np.arange(k) % threads, np.zeros((threads, k + 8))  # 8 keeps cache lines apart
        rows = *self._of(slice(0, len(labels))), self.loop_weights, read_only(before), labels
        for_each(
            lambda owner: loops.move_rows(*rows, owners == owner, weight[owner], sums[0]), range(threads)
        )
        return CenterSums(weight.sum(axis=0)[None, :k], sums)

    @cached_property
    def _moves_suffice(self) -> bool:
        """Whether to sum only the rows that move: none could leave an error that matters to others."""
        sizes = np.sqrt(self.lengths) * (1.0 if self.weights is None else self.weights)
        return bool(sizes.max() <= _EVEN_SIZES * sizes.min(where=sizes > 0, initial=np.inf))

    def start_lloyd(self, data: Source, batch: np.ndarray, stopping: Stopping) -> Run:
        if not (self._moves_suffice and suits_sparse_team(self.rows, batch.shape[1])):
            return super().start_lloyd(data, batch, stopping)
        rows = self.indptr, *self.entries, self.lengths, self.loop_weights
        return SparseTeamRun(data, rows, batch, stopping)

    def lloyd_sums(self) -> Callable[[np.ndarray], CenterSums]:
        if not self._moves_suffice:
            return self.nearest_sums
        state: list[Any] = [_NO_LABELS, None]

        def step(centers: np.ndarray) -> CenterSums:
            (before, total), labels = state, self.nearest(centers)[0]
            moved = int(np.count_nonzero(labels != before)) if len(before) else len(labels)
            sums = (
                self.label_sums(labels, len(centers))
                if total is None
                else self._moved(total, before, labels, moved)
            )
            state[:] = labels, sums.total
            return sums

        return step

    def lloyd_update(self, batch: np.ndarray, sums: CenterSums, unit_length: bool) -> Update:
        return lloyd_update(batch, sums, unit_length)

    def pulled_sums(self, span: slice, pulls: np.ndarray, objective: np.ndarray) -> FuzzySums:
        sums = np.zeros((self.data.n_features, pulls.shape[1]))
        loops.add_pulls(*self._of(span), pulls, sums)
        return FuzzySums(pulls.sum(axis=0)[None], sums.T[None], objective)
