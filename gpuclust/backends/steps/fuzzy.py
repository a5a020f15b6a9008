"""The steps of fuzzy c-means."""

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.records import FuzzySums
from gpuclust.backends.shares import memberships_of, pulls_of
from gpuclust.backends.source import Source
from gpuclust.backends.step import reduction, row_map
from gpuclust.backends.steps.centers import by_centers, center_ranges
from gpuclust.backends.steps.screened_rows import screened
from gpuclust.host.blas import serial_blas
from gpuclust.host.memory import Output


def memberships_output(data: Source, k: int) -> Output:
    """Describe the result of `fuzzy_memberships`."""
    way_out = "Fit with keep_memberships=False, and call predict_proba on blocks of rows."
    return Output((k,), data.space.dtype, "The memberships", way_out)


@reduction(lambda data, batch, _: center_ranges.definition(data, 2 * batch.shape[1]))
@np.errstate(under="ignore")
@serial_blas()
def fuzzy_sums(block: Block, batch: np.ndarray, m: float) -> FuzzySums:
    """Take the sums of one iteration, storing no memberships."""
    rows = screened(block)
    sums = FuzzySums(np.empty(batch.shape[:2]), np.empty(batch.shape), np.empty(len(batch)))
    for start, centers in enumerate(batch):
        pulls, sums.objective[start] = pulls_of(rows.squares(centers), m, rows.weights)
        sums.weight[start], sums.total[start] = pulls.sum(axis=1), (rows.wide.T @ pulls.T).T
    return sums


@row_map(by_centers, lambda data, centers, _: memberships_output(data, len(centers)))
@np.errstate(under="ignore")
def fuzzy_memberships(block: Block, out: np.ndarray, centers: np.ndarray, m: float) -> None:
    """Give each row its k memberships."""
    memberships_of(screened(block).squares(centers), m, out.T)
