"""The hot primitives of the validity indices, on compiled loops."""

import numpy as np

from gpuclust.backends.index_records import LabelSums, PairSummary, Scatter
from gpuclust.backends.numba.jit import inlined, kernel
from gpuclust.backends.numba.pairs import CompiledPairReduction
from gpuclust.backends.numba.simd import fma, item, lanes, load, load_first, total
from gpuclust.backends.numpy.indices import NumpyIndices
from gpuclust.backends.numpy.rows import read_only
from gpuclust.backends.space import Distance
from gpuclust.backends.threads import fold

_SCALAR_FEATURES = 6
"""Up to this many features, a row is too short to gain from vectors."""


@kernel
def sum_by_label(rows: np.ndarray, labels: np.ndarray, counts: np.ndarray, totals: np.ndarray) -> None:
    """Count each row for its label, and add it to that label's total."""
    d = rows.shape[1]
    for row in range(len(rows)):
        label = np.uint32(item(labels, row))
        counts[label] += 1
        for f in range(d):
            totals[label, f] += item(rows, row * d + f)


@inlined
def _square(rows: np.ndarray, row: int, centers: np.ndarray, label: int) -> float:
    d = rows.shape[1]
    if d <= _SCALAR_FEATURES:
        square = 0.0
        for f in range(d):
            square += (item(rows, row * d + f) - item(centers, label * d + f)) ** 2
        return square
    width = lanes(centers)
    whole = d - d % width
    gaps = load_first(rows, row * d + whole, d - whole, centers)
    gaps -= load_first(centers, label * d + whole, d - whole, centers)
    squares = gaps * gaps
    for f in range(0, whole, width):
        gaps = load_first(rows, row * d + f, width, centers) - load(centers, label * d + f)
        squares = fma(gaps, gaps, squares)
    return total(squares)


@kernel
def sum_scatter(rows: np.ndarray, labels: np.ndarray, centers: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's distance to its own centre, and its square, to the (k, 2) `sums`."""
    for row in range(len(rows)):
        label = np.uint32(item(labels, row))
        square = _square(rows, row, centers, label)
        sums[label, 0] += np.sqrt(square)
        sums[label, 1] += square


class NumbaIndices(NumpyIndices):
    """Overrides the primitives behind the indices in common use."""

    def label_sums(self, labels: np.ndarray, k: int) -> LabelSums:
        def work(rows: slice) -> LabelSums:
            sums = LabelSums(np.zeros(k), np.zeros((k, self.n_features)))
            sum_by_label(self.block(rows), _for_loops(labels[rows]), sums.count, sums.total)
            return sums

        return fold(work, self.label_ranges(k))

    def scatter(self, labels: np.ndarray, centers: np.ndarray) -> Scatter:
        def work(rows: slice) -> Scatter:
            sums = np.zeros((len(centers), 2))
            sum_scatter(self.block(rows), _for_loops(labels[rows]), _for_loops(centers), sums)
            return Scatter(*sums.T)

        return fold(work, self.label_ranges(len(centers)))

    def pair_summary(
        self, order: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
    ) -> PairSummary:
        return CompiledPairReduction(self.take(order), ends, kind, means, extremes).run()


def _for_loops(array: np.ndarray) -> np.ndarray:
    return read_only(np.require(array, requirements=["C", "A"]))
