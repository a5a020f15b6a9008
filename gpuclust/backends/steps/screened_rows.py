"""How NumPy labels a block and sums it by label, with the copies that repeated passes share."""

import numpy as np
from scipy.sparse import csc_array
from scipy.spatial.distance import cdist

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.records import CenterSums
from gpuclust.host.blas import product
from gpuclust.host.distances import DIRECT_FEATURES, squared_distances
from gpuclust.host.screen import Lifted, Screen, recheck, rough_middle

_KEPT_VALUES = 3 << 20
"""Sources up to this size keep their `ScreenedRows` between passes."""


class ScreenedRows:
    """Finds nearest centres by a matrix product, and rechecks the close calls directly."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray | None) -> None:
        self.rows, self.weights = rows, weights
        # Filled on first use. Python 3.11's cached_property would make all threads share one lock.
        self._screening: tuple[Screen, np.ndarray, np.ndarray] | None = None
        self._measuring: Lifted | None = None
        self._wide: np.ndarray | None = None
        self._one_hot: csc_array | None = None

    @property
    def wide(self) -> np.ndarray:
        """The rows in float64."""
        if self._wide is None:
            self._wide = self.rows.astype(np.float64, copy=False)
        return self._wide

    def squares(self, points: np.ndarray) -> np.ndarray:
        """Return the (points, n) `squared_distances`."""

        def lifted() -> Lifted:
            self._measuring = self._measuring or Lifted.of(self.wide, rough_middle(self.wide), np.float64)
            return self._measuring

        return squared_distances(points, self.rows, lifted)

    def nearest(self, batch: np.ndarray) -> np.ndarray:
        """Return (starts, n) numbers of the nearest centres."""
        (starts, k, d), (screen, queries, slack) = batch.shape, self._lift()
        estimates = product(screen.candidates(batch.reshape(-1, d)), queries).reshape(starts, k, -1)
        contenders = (estimates <= screen.cutoff(estimates.min(axis=1), slack)[:, None]).view(np.uint8)
        # Where a row has one contender, this sum is its number. It is much faster than argmin across rows.
        numbers = np.arange(k, dtype=np.min_scalar_type(k))
        labels = np.einsum("k,ski->si", numbers, contenders).astype(np.intp)
        if np.count_nonzero(contenders) > labels.size:
            close = contenders.sum(axis=1, dtype=numbers.dtype) > 1
            for start in close.any(axis=1).nonzero()[0]:
                rows = close[start].nonzero()[0]
                labels[start, rows] = self._settle(batch[start], rows, contenders[start][:, rows])
        return labels

    def rough_squares(self, points: np.ndarray) -> np.ndarray:
        """Return (points, n) float64 squared distances, each within a few percent however small."""
        if points.shape[1] <= DIRECT_FEATURES:
            return cdist(points, self.rows, "sqeuclidean")
        screen, queries, slack = self._lift()
        estimates = product(screen.candidates(points), queries)
        point, row = np.divmod(np.flatnonzero(estimates <= 32 * slack), len(self.rows))
        estimates[point, row] = recheck(self.rows, row, points, point, np.float64)
        return estimates.astype(np.float64, copy=False)

    def sum_by_label(self, labels: np.ndarray, k: int) -> CenterSums:
        """Return the sums for (starts, n) labels."""
        (starts, n), size = labels.shape, labels.size
        if self._one_hot is None or self._one_hot.shape[0] != starts * k or self._one_hot.nnz != size:
            weights = np.ones(size) if self.weights is None else self.weights.repeat(starts)
            parts = weights, np.zeros(size, np.intp), np.arange(0, size + 1, starts)
            self._one_hot = csc_array(parts, shape=(starts * k, n))
        # Refilling the matrix is several times faster than building one.
        members = self._one_hot
        np.add(labels.T, np.arange(0, starts * k, k), out=members.indices.reshape(n, starts))
        weight = np.bincount(members.indices, members.data, starts * k)
        return CenterSums(weight.reshape(starts, k), (members @ self.wide).reshape(starts, k, -1))

    def _lift(self) -> tuple[Screen, np.ndarray, np.ndarray]:
        if self._screening is None:
            screen, queries = Lifted.of(self.rows, rough_middle(self.rows), self.rows.dtype)
            self._screening = screen, queries.T, screen.slack(queries)
        return self._screening

    def _settle(self, centers: np.ndarray, rows: np.ndarray, contenders: np.ndarray) -> np.ndarray:
        """Return the nearest centre of each of some rows, which is one of its (k, rows) `contenders`."""
        center, row = contenders.nonzero()
        if 8 * len(row) >= contenders.size:
            squares = np.where(contenders.T, cdist(self.rows[rows], centers, "sqeuclidean"), np.inf)
        else:
            squares = np.full((len(rows), len(centers)), np.inf)
            squares[row, center] = recheck(self.rows, rows[row], centers, center, np.float64)
        return squares.argmin(axis=1)


def _by_span(data: DenseSource) -> dict[tuple[int, int], ScreenedRows]:
    return {}


def screened(block: Block) -> ScreenedRows:
    """Return a block made ready for labelling."""
    data, start, stop = block.source, block.span.start, block.span.stop
    kept = data.kept(_by_span)
    rows = kept.get((start, stop))
    if rows is None:
        rows = ScreenedRows(block.rows, block.weights)
        if data.n_rows * (data.n_features + 3) <= _KEPT_VALUES:
            for span in list(kept):
                if span[0] < stop and span[1] > start:  # from a pass that cut the rows otherwise
                    kept.pop(span, None)
            kept[start, stop] = rows
    return rows
