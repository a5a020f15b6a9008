"""The steps that compare sparse rows with one another. Each tile of distances is reduced on the host."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from gpuclust.backends.irregular import IRREGULAR
from gpuclust.backends.space import Distance
from gpuclust.backends.sparse import SparseSource, entries_of, pieces, row_sums
from gpuclust.backends.step import Step, Versioned
from gpuclust.backends.steps import distances, neighbors, pairs, reachability
from gpuclust.backends.steps.array_ops import on_host
from gpuclust.host.least import least_in_columns
from gpuclust.host.memory import host_result
from gpuclust.host.sparse_distances import Columns, on_used_columns
from gpuclust.host.threads import for_each, split_rows

__all__ = ["SparseSource"]
_TILE_PAIRS = 1 << 19


class SparseRows:
    """Working rows that can be sliced like a dense array, and passed to `block_distances`."""

    def __init__(self, matrix: Any, backend: str) -> None:
        self.matrix, self.backend, self.shape, self.dtype = matrix, backend, matrix.shape, matrix.dtype
        self.prepared: Any = None
        """What the back end has made of them."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Any) -> "SparseRows":
        return SparseRows(self.matrix[positions], self.backend)


@Versioned
def sparse_tile(left: SparseRows, right: SparseRows, manhattan: bool) -> np.ndarray:
    """Return all squared, or Manhattan, distances in float64."""
    if manhattan:
        from sklearn.metrics.pairwise import manhattan_distances  # slow to import

        return manhattan_distances(*(_with_narrow_indices(side.matrix) for side in (left, right)))
    right.prepared = right.prepared or Columns(right.matrix)
    return right.prepared.squares_from(left.matrix)


def _with_narrow_indices(matrix: Any) -> Any:
    entries = matrix.data.astype(np.float64), matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return csr_array(entries, matrix.shape)


@distances.block_distances.register
def _block_distances(left: SparseRows, right: SparseRows, kind: Distance) -> np.ndarray:
    table = sparse_tile[left.backend](left, right, kind == Distance.MANHATTAN)
    return np.sqrt(table, out=table) if kind == Distance.EUCLIDEAN else table


def _comparable(*sources: SparseSource) -> list[SparseRows]:
    """Return each source's rows on the columns in use.

    Under "cosine", an empty row gets a column to itself: as in scikit-learn, it is orthogonal to all others.
    """
    matrices, first, width = on_used_columns(*(data.rows for data in sources))[1], 0, 0
    if sources[0].space.unit_centers:
        empty = [np.flatnonzero(np.diff(matrix.indptr) == 0) for matrix in matrices]
        width = sum(map(len, empty))
    for number, rows in enumerate(empty if width else ()):
        ones, matrix = np.ones(len(rows), matrices[number].dtype), matrices[number]
        own = csr_array((ones, (rows, first + np.arange(len(rows)))), (matrix.shape[0], width))
        matrices[number], first = hstack([matrix, own], format="csr"), first + len(rows)
    return [SparseRows(matrix, sources[0].backend) for matrix in matrices]


def _each_tile(left: SparseSource, right: SparseSource, kind: Distance, work: Any) -> None:
    """Call `work` with each range of `left`, and its distances to all of `right`."""
    rows = _comparable(left) if left is right else _comparable(left, right)
    spans = split_rows(left.n_rows, max(1, _TILE_PAIRS // right.n_rows))

    def measure(span: slice) -> None:
        work(span, distances.block_distances(rows[0][span], rows[-1], kind))

    measure(spans[0])  # alone, so that `right` is prepared once
    for_each(measure, spans[1:])


@distances.all_distances.on(IRREGULAR)
def all_distances(data: SparseSource, other: SparseSource, kind: Distance, unit: float) -> np.ndarray:
    out = host_result(data.n_rows, distances.distances_output(data, other.n_rows))
    _each_tile(data, other, kind, lambda span, tile: np.multiply(tile, unit, out=out[span]))
    return out


@neighbors.find_neighbors.on(IRREGULAR)
def find_neighbors(data: SparseSource, count: int, queries: Any = None, unit: float = 1.0) -> Any:
    asking, kind = queries or data, data.space.distance
    neighbors.require_room_for_neighbors(asking.n_rows, count)
    near, found = (np.empty((asking.n_rows, count), dtype) for dtype in (data.space.dtype, np.int32))

    def select(span: slice, tile: np.ndarray) -> None:
        least, found[span] = least_in_columns(tile.T, count, None if queries else span.start)
        near[span] = unit * (np.sqrt(least) if kind == Distance.EUCLIDEAN else least)

    _each_tile(asking, data, kind if kind == Distance.MANHATTAN else Distance.SQUARED, select)
    return near, found


@neighbors.fingerprints.on(IRREGULAR)
def fingerprints(data: SparseSource) -> Any:
    factors, sums = neighbors.hash_factors(data), []
    for span in pieces(data.rows):
        at, indptr = entries_of(data.rows, span)
        own = factors.take(data.rows.indices[at])
        sums.append(row_sums(neighbors.mixed_words(data.rows.data[at], own) * own, indptr))
    return np.concatenate(sums)


@neighbors.rows_at.on(IRREGULAR)
def rows_at(data: SparseSource, indices: Any) -> Any:
    return data.stored_rows(on_host(indices))


def _on_sparse_rows(step: Step) -> None:
    """Let a step that takes rows only to pass them to `block_distances` serve as it is."""

    def version(data: SparseSource, *arguments: Any) -> Any:
        rows = SimpleNamespace(take=_comparable(data)[0].__getitem__, n_features=data.row_values)
        rows.backend = IRREGULAR
        return step.definition(rows, *arguments)

    step.on(IRREGULAR)(version)


for _step in (
    pairs.pair_summary,
    reachability.inner_closeness,
    reachability.spanning_trees,
    reachability.outer_reach,
):
    _on_sparse_rows(_step)
