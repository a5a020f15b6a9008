"""The steps behind the validity indices in common use, on compiled loops."""

import numpy as np

from gpuclust.backends.dense import Block, DenseSource, read_only
from gpuclust.backends.index_records import LabelSums, Scatter
from gpuclust.backends.numba.centers import moved_sums
from gpuclust.backends.numba.nearest import sum_scatter
from gpuclust.backends.steps import indices as steps


@steps.label_sums.on("numba")
def label_sums(block: Block, labels: np.ndarray, k: int) -> LabelSums:
    sums = moved_sums(block.rows, k, _for_loops(labels))
    return LabelSums(sums[:, -1], sums[:, :-1])


@steps.label_scatter.ranges.on("numba")
def scatter_ranges(data: DenseSource, labels: np.ndarray, centers: np.ndarray) -> list[slice]:
    return steps.label_ranges(data, len(centers))


@steps.label_scatter.on("numba")
def label_scatter(block: Block, labels: np.ndarray, centers: np.ndarray) -> Scatter:
    sums = np.zeros((len(centers), 2))
    sum_scatter(block.rows, _for_loops(labels), _for_loops(centers), sums)
    return Scatter(*sums.T)


def _for_loops(array: np.ndarray) -> np.ndarray:
    return read_only(np.require(array, requirements=["C", "A"]))
