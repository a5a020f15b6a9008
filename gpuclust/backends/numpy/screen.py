"""Nearest centres by a matrix product, with the close calls rechecked directly."""

import numpy as np
from scipy.sparse import csc_array
from scipy.spatial.distance import cdist

from gpuclust.backends.numpy.distances import DIRECT_FEATURES, paired_squares, squared_norms


class Screen:
    """A range of rows, with the copies that repeated passes over it need."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray | None) -> None:
        self.rows = rows
        self.weights = weights
        # Bounds the rounding of centring and of the product, per unit of ‖x‖² + ‖v‖².
        self.error = (rows.shape[1] + 8) * float(np.finfo(rows.dtype).eps)
        # Filled on first use. Python 3.11's cached_property would make all threads share one lock.
        self._centred: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._weighted: np.ndarray | None = None
        self._one_hot: csc_array | None = None

    @property
    def centred(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A point amid the rows; (d + 1, n) rows less that point, above ones; and their squared lengths."""
        if self._centred is not None:
            return self._centred
        n, d = self.rows.shape
        middle = self.rows[:: max(1, n // 16)].mean(axis=0, dtype=np.float64).astype(self.rows.dtype)
        lifted = np.empty((d + 1, n), self.rows.dtype, order="C" if d < 16 else "F")
        lifted[-1] = 1
        np.subtract(self.rows.T, middle[:, None], out=lifted[:-1])
        self._centred = middle, lifted, squared_norms(lifted[:-1].T)
        return self._centred

    @property
    def weighted(self) -> np.ndarray:
        """(n, d + 1) float64 values of w x and, last, w."""
        if self._weighted is not None:
            return self._weighted
        weighted = self._weighted = np.empty((len(self.rows), self.rows.shape[1] + 1))
        weighted[:, :-1], weighted[:, -1] = self.rows, 1
        if self.weights is not None:
            weighted *= self.weights[:, None]
        return weighted

    def nearest(self, batch: np.ndarray, without: np.ndarray | None = None) -> np.ndarray:
        """Return (starts, n) numbers of the nearest centres, leaving out each row's entry in `without`."""
        starts, k, d = batch.shape
        scores, error = self._scores(batch.reshape(-1, d))
        scores = scores.reshape(starts, k, -1)
        if without is not None:
            scores[:, without, np.arange(len(without))] = np.inf
        contenders = (scores <= (scores.min(axis=1) + 2 * error)[:, None]).view(np.uint8)
        # Where a row has one contender, this sum is its number. It is much faster than argmin across rows.
        numbers = np.arange(k, dtype=np.min_scalar_type(k))
        labels = np.einsum("k,ski->si", numbers, contenders).astype(np.intp)
        if np.count_nonzero(contenders) > labels.size:
            close = contenders.sum(axis=1, dtype=numbers.dtype) > 1
            for start in close.any(axis=1).nonzero()[0]:
                rows = close[start].nonzero()[0]
                labels[start, rows] = self._settle(batch[start], rows, contenders[start])
        return labels

    def rough_squares(self, points: np.ndarray) -> np.ndarray:
        """Return (points, n) float64 squared distances, good enough to draw rows by however small."""
        if points.shape[1] <= DIRECT_FEATURES:
            return cdist(points, self.rows, "sqeuclidean")
        scores, error = self._scores(points)
        scores += self.centred[2]
        point, row = np.divmod(np.flatnonzero(scores <= 64 * error), len(self.rows))
        scores[point, row] = self._recheck(points, point, row)
        return scores.astype(np.float64, copy=False)

    def sum_by_label(self, labels: np.ndarray, k: int) -> np.ndarray:
        """Return (starts, k, d + 1) sums of `weighted` for (starts, n) labels."""
        starts, n = labels.shape
        if self._one_hot is None or self._one_hot.shape[0] != starts * k or self._one_hot.nnz != labels.size:
            parts = (
                np.ones(labels.size),
                np.zeros(labels.size, np.intp),
                np.arange(0, labels.size + 1, starts),
            )
            self._one_hot = csc_array(parts, shape=(starts * k, n))
        # Refilling the matrix is several times faster than building one.
        np.add(labels.T, np.arange(0, starts * k, k), out=self._one_hot.indices.reshape(n, starts))
        return (self._one_hot @ self.weighted).reshape(starts, k, -1)

    def _scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (points, n) squared distances less the rows' squared lengths, and each row's error bound."""
        middle, lifted, norms = self.centred
        factors, centred = np.empty((len(points), len(lifted)), points.dtype), points - middle
        factors[:, -1] = lengths = squared_norms(centred)
        np.multiply(centred, -2, out=factors[:, :-1])
        return factors @ lifted, self.error * (norms + lengths.max())

    def _settle(self, centers: np.ndarray, rows: np.ndarray, contenders: np.ndarray) -> np.ndarray:
        """Return the nearest centre of each of some rows, which is one of its (k, n) `contenders`."""
        center, row = contenders[:, rows].nonzero()
        if 8 * len(row) >= len(rows) * len(centers):
            squares = cdist(self.rows[rows], centers, "sqeuclidean")
            return np.where(contenders[:, rows].T, squares, np.inf).argmin(axis=1)
        squares = np.full((len(rows), len(centers)), np.inf)
        squares[row, center] = self._recheck(centers, center, rows[row])
        return squares.argmin(axis=1)

    def _recheck(self, points: np.ndarray, point: np.ndarray, row: np.ndarray) -> np.ndarray:
        squares, step = np.empty(len(row)), 1 + (1 << 17) // points.shape[1]
        for at in range(0, len(row), step):
            pairs = slice(at, at + step)
            squares[pairs] = paired_squares(
                self.rows[row[pairs]].astype(np.float64, copy=False), points[point[pairs]]
            )
        return squares
