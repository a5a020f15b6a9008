"""The step of pairwise distances."""

from functools import singledispatch
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.space import Distance
from gpuclust.backends.step import Composite, Step
from gpuclust.backends.steps.centers import center_ranges
from gpuclust.host.distances import squared_distances
from gpuclust.host.memory import Output, host_result
from gpuclust.host.threads import for_each


@singledispatch
def block_distances(left: Any, right: Any, kind: Distance) -> np.ndarray:
    """Return all distances of one kind, in float64."""
    if kind == Distance.MANHATTAN:
        return cdist(left, right, "cityblock")
    squares = squared_distances(left, right)
    return np.sqrt(squares, out=squares) if kind == Distance.EUCLIDEAN else squares


def distances_output(data: Source, columns: int) -> Output:
    """Describe the result of `all_distances`."""
    way_out = "Pass the rows in blocks, or use metrics.nearest_neighbors."
    return Output((columns,), data.space.dtype, "The distances", way_out)


@Step
def all_distances(data: DenseSource, other: Any, kind: Distance, unit: float) -> PerRow:
    """Return `unit` times the distance from every row to every row of the source `other`."""
    out, pieces = host_result(data.n_rows, distances_output(data, other.n_rows)), other.ranges(1, 1024)

    def work(span: slice) -> None:
        rows = data.rows(span)
        for columns in pieces:
            np.multiply(block_distances(rows, other.rows(columns), kind), unit, out=out[span, columns])

    for_each(work, center_ranges.definition(data, pieces[0].stop))
    return out


@Composite
def center_distances(data: Source, centers: np.ndarray) -> PerRow:
    """Return the Euclidean distance from every row to every centre, in the user's units."""
    return data.run(
        all_distances, data.wrap_working_rows(centers), Distance.EUCLIDEAN, data.space.length(1.0)
    )
