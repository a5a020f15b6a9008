"""FLAME's sources of neighbours: rows on a back end, a matrix of distances, or a sparse neighbour graph."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuclust.algorithms.neighbors.search import nearest_rows
from gpuclust.backends.arrays import to_host, uploaded_if
from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.backends.steps.array_ops import Array, beside, on_host, reduce_segments, repeated
from gpuclust.backends.steps.neighbors import fingerprints, held_rows, rows_at
from gpuclust.host.least import least_in_columns, least_of_lists
from gpuclust.host.threads import for_each, split_rows
from gpuclust.inputs.tables import Table, read_table

Found = tuple[Array, Array]
"""Distances and int32 positions."""


class RowGeometry:
    """Distances between rows. `unit` turns them into the user's, and `power` into lengths."""

    knows_all_pairs = True

    def __init__(self, data: Source, mode: str) -> None:
        self.mode = mode
        """How to search: "exact" or "approximate"."""
        self.data, self.n_rows, self.unit = data.run(held_rows), data.n_rows, data.space.distance_unit
        normalised = data.space.metric in ROW_METRICS
        self.power = 0.5 if normalised else 1.0
        # Normalising rounds each value, so multiples of one row end a few units in the last place apart.
        self.resolution = 8 * float(np.finfo(data.space.dtype).eps) ** 2 / self.unit if normalised else 0.0

    def first_copies(self) -> Array:
        """Return for each row the first with the same working values."""
        data, prints = self.data, uploaded_if(self.data.backend == "cuda", self.data.run(fingerprints))
        own, ordered = np.arange(self.n_rows, like=prints), np.sort(prints)
        is_new = np.ones_like(prints, bool)
        is_new[1:] = ordered[1:] != ordered[:-1]
        if is_new.all():
            return own
        order, starts, first_copy = np.argsort(prints), np.flatnonzero(is_new), np.empty_like(own)
        firsts = reduce_segments(order, starts, np.minimum)
        first_copy[order] = repeated(firsts, np.diff(starts, append=self.n_rows))
        later = np.flatnonzero(first_copy != own)
        for part in split_rows(len(later), (1 << 22) // data.row_values):
            rows = later[part]
            unequal = data.run(rows_at, rows) != data.run(rows_at, first_copy[rows])
            colliding = rows[beside(rows, unequal.sum(axis=1) > 0) if data.is_sparse else unequal.any(axis=1)]
            first_copy[colliding] = colliding
        return first_copy

    def search(self, first_copy: Array, rows: Array, count: int) -> Found:
        """Return the nearest neighbours of `rows` among themselves, where `rows` lies."""
        distances, indices = nearest_rows(self._among(rows), count, None, self.mode)
        return beside(rows, distances), beside(rows, indices)

    def search_for(self, queries: Source, rows: Array, count: int) -> Found:
        """Return the nearest neighbours of `queries` among `rows`, on the host."""
        distances, indices = nearest_rows(self._among(rows), count, queries, self.mode)
        return to_host(distances), to_host(indices)

    def _among(self, rows: Array) -> Source:
        return (
            self.data
            if len(rows) == self.n_rows
            else self.data.subset(to_host(rows) if self.data.is_sparse else beside(self.data.values, rows))
        )

    def dithered(self, least_step: float) -> "RowGeometry | None":
        """Return the rows with noise one step wide in the columns rounded to such steps, if any is."""
        data, rng = self.data, np.random.default_rng(0)
        if data.space.metric in ROW_METRICS or data.is_large_and_sparse:  # noise would make such rows dense
            return None
        if data.is_sparse:
            data = data.wrap_working_rows(data.take(np.arange(self.n_rows))).run(held_rows)
        steps = _rounding_steps(data.run(rows_at, data.choose_rows(1024, rng)), least_step)
        if not steps.any():
            return None
        rows = data.run(rows_at, np.arange(self.n_rows))
        for column in np.flatnonzero(steps):
            rows[:, column] += beside(rows, steps[column] * rng.uniform(-0.5, 0.5, self.n_rows))
        return RowGeometry(data.wrap_working_rows(rows), self.mode)


class GivenGeometry:
    """Distances that the user worked out, from some queries (rows) to the fitted rows (columns)."""

    resolution = 0.0
    unit = power = 1.0
    on_device = False
    """Whether the back end works on a GPU. The search for the least distances is on the host."""

    def __init__(self, table: Table) -> None:
        self.matrix: Any = table.values if issparse(table.values) else to_host(table.values)
        self.n_rows, self.knows_all_pairs = self.matrix.shape[0], not issparse(self.matrix)
        for part in split_rows(self.n_rows, self.n_rows if issparse(self.matrix) else 256):
            _check_distances(self.matrix[part], part.start, table)

    def first_copies(self) -> Array:
        """Return each row itself: copies show only as distances of 0."""
        return uploaded_if(self.on_device, np.arange(self.n_rows))

    def dithered(self, least_step: float) -> None:
        """Return None: distances have no columns."""

    def require_own_distances(self) -> None:
        """Raise unless the matrix can hold the distances among some rows. Its diagonal may show rounding."""
        if self.matrix.shape[1] != self.n_rows:
            raise ValueError(f'With metric="precomputed", X must be square; got shape {self.matrix.shape}.')
        own = self.matrix.diagonal()
        if own.any():
            stored = np.diff(self.matrix.indptr) if issparse(self.matrix) else self.n_rows
            far = own > self.matrix.sum(axis=1, dtype=np.float64) / np.maximum(stored, 1)
            if far.any():
                raise ValueError(
                    f"In X, row {far.argmax()} is farther from itself than from the average row. "
                    'With metric="precomputed", pass distances, such as 1 - similarity.'
                )

    def require_neighbors(self, count: int, own: bool) -> None:
        """Raise if a sparse graph stores too few distances in some row."""
        if issparse(self.matrix):
            entries = self.matrix.tocoo()
            sizes = np.bincount(entries.row[(entries.row != entries.col) | (not own)], minlength=self.n_rows)
            if sizes.min() < count:
                raise ValueError(
                    f"Row {sizes.argmin()} of the sparse X has {sizes.min()} neighbours, but n_neighbors="
                    f"{count}. Lower n_neighbors, or store more neighbours, with those at distance 0."
                )

    def search(self, first_copy: Array, rows: Array, count: int) -> Found:
        """Return the nearest neighbours of `rows` among themselves, where `rows` lies."""
        distances, neighbors = self._search_own(on_host(first_copy), on_host(rows), count)
        return beside(rows, distances), beside(rows, neighbors)

    def _search_own(self, first_copy: np.ndarray, rows: np.ndarray, count: int) -> Found:
        if not issparse(self.matrix):
            return self._search_dense(rows, rows, count, own=True)
        number = np.full(self.n_rows, -1)
        number[rows] = np.arange(len(rows))
        entries, number = self.matrix.tocoo(), number[first_copy]
        owners, items = number[entries.row], number[entries.col]
        keep = (owners != items) & (owners >= 0) & (items >= 0)
        # A row whose stored neighbours are all copies lists itself, as near as any two rows are.
        alone = np.flatnonzero(np.bincount(owners[keep], minlength=len(rows)) == 0)
        positive = entries.data[entries.data > 0]
        values = np.append(entries.data[keep], np.full(len(alone), positive.min() if len(positive) else 1.0))
        return _least_once(np.append(owners[keep], alone), np.append(items[keep], alone), values, count)

    def search_for(self, rows: np.ndarray, distinct: np.ndarray, count: int) -> Found:
        """Return each query's nearest neighbours among the distinct fitted `rows`."""
        if not issparse(self.matrix):
            return self._search_dense(np.arange(self.n_rows), rows, count, own=False)
        entries = self.matrix.tocoo()
        return _least_once(entries.row, distinct[entries.col], entries.data, count)

    def _search_dense(self, asking: np.ndarray, among: np.ndarray, count: int, own: bool) -> Found:
        distances, neighbors = np.empty((len(asking), count)), np.empty((len(asking), count), np.int32)

        def search(part: slice) -> None:
            block = np.array(self.matrix[asking[part]].T[among], np.float64, order="C", copy=None)
            distances[part], neighbors[part] = least_in_columns(block, count, part.start if own else None)

        for_each(search, split_rows(len(asking), max(8, (1 << 18) // self.matrix.shape[1])))
        return distances, neighbors


def read_distances(X: Any) -> Table:
    """Return dense or sparse distances as a table. A sparse one keeps its stored zeros."""
    if not issparse(X):
        return read_table(X)
    if X.ndim != 2 or X.dtype.kind not in "biuf" or not min(X.shape):
        raise ValueError(f"A sparse X must be 2-D, real and not empty; got shape {X.shape} and {X.dtype}.")
    return Table(csr_array(X, dtype=np.float64))


def _rounding_steps(sample: Array, least: float) -> np.ndarray:
    """Return the step between most of each column's values if it exceeds `least`, or else 0."""
    gaps, steps = np.diff(np.sort(sample, axis=0), axis=0), np.zeros(sample.shape[1])
    # Fewer than four values are categories, not a scale.
    for column in np.flatnonzero(on_host((gaps > least).sum(axis=0) >= 3)):
        between = gaps[:, column][gaps[:, column] > 0]
        step = np.median(between)
        if step > least and np.mean(np.abs(between - step) < step / 100) > 1 / 2:
            steps[column] = float(step)
    return steps


def _check_distances(block: Any, first_row: int, table: Table) -> None:
    values = block.data if issparse(block) else block
    if not values.size or (values.min() >= 0 and np.isfinite(values.max())):
        return
    at = int((np.isfinite(values) & (values >= 0)).argmin())
    row, column = (
        (axis[at] for axis in block.tocoo().coords) if issparse(block) else divmod(at, block.shape[1])
    )
    value = values.flat[at]
    if not np.isfinite(value):
        raise table.cell_error(first_row + row, column, "NaN" if np.isnan(value) else "infinity")
    raise ValueError(
        f'Negative values in data passed to FLAME with metric="precomputed": X has {value:g} at row '
        f"{first_row + row}, column {column}. Pass distances, such as (1 - similarity).clip(min=0)."
    )


def _least_once(owners: np.ndarray, items: np.ndarray, values: np.ndarray, count: int) -> Found:
    """Like `least_of_lists`, where an owner can list an item several times."""
    order = np.argsort(values, kind="stable")
    pairs = owners.astype(np.int64) << 32 | items
    once = order[np.unique(pairs[order], return_index=True)[1]]
    distances, neighbors = least_of_lists(owners[once], items[once], values[once], owners.max() + 1, count)
    return distances, neighbors.astype(np.int32)
