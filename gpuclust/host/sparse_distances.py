"""Distances between blocks of sparse rows on the host."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuclust.host.distances import squared_distances
from gpuclust.host.threads import split_rows

_CANCELLED = 2.0**-8
"""A squared distance that is a smaller part of the rows' squared lengths is measured directly."""
_MEASURED_ENTRIES = 1 << 20


def used_columns(*matrices: Any) -> np.ndarray:
    """Return the columns in which any CSR array has an entry, and the first, so that there is one."""
    used = np.zeros(matrices[0].shape[1], bool)
    used[0] = True
    for matrix in matrices:
        used[matrix.indices] = True
    return np.flatnonzero(used)


def on_used_columns(*matrices: Any) -> tuple[np.ndarray, list[Any]]:
    """Return `used_columns`, and the arrays on just those."""
    columns, numbers = used_columns(*matrices), np.zeros(matrices[0].shape[1], np.int32)
    numbers[columns] = np.arange(len(columns))
    return columns, [
        csr_array((m.data, numbers[m.indices], m.indptr), (m.shape[0], len(columns))) for m in matrices
    ]


class Columns:
    """Sparse rows as an inverted index, so that a product meets only the entries that two rows share."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows.astype(np.float64, copy=False)
        self.index, self.lengths = self.rows.T.tocsr(), _lengths(self.rows)

    def squares_from(self, left: Any) -> np.ndarray:
        """Return the float64 squared distances from other sparse rows to these."""
        left = left.astype(np.float64, copy=False)
        sizes, squares = _lengths(left)[:, None] + self.lengths, (left @ self.index).toarray()
        squares *= -2
        squares += sizes
        sizes *= _CANCELLED
        i, j = np.nonzero(squares < sizes)
        entries = 1 + left.nnz // left.shape[0] + self.rows.nnz // self.rows.shape[0]
        for part in split_rows(len(i), _MEASURED_ENTRIES // entries) if len(i) else ():
            squares[i[part], j[part]] = _lengths(left[i[part]] - self.rows[j[part]])
        return squares


def _lengths(rows: Any) -> np.ndarray:
    return csr_array((rows.data**2, rows.indices, rows.indptr), rows.shape).sum(axis=1)


def squares_between(left: Any, right: Any) -> np.ndarray:
    """Return `squared_distances` of two dense or two sparse blocks."""
    return Columns(right).squares_from(left) if issparse(left) else squared_distances(left, right)
