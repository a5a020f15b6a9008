"""The steps of fuzzy c-means. Far centres' shares vanish by underflow, whatever `numpy.seterr` says."""

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.records import FuzzySums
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


def _ratios(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's least squared distance, and that over each of its (k, n) squared distances.

    The ratios are at most 1, so no power of them overflows. For a row on centres they are 1 there, else 0.
    """
    least = squares.min(axis=0)
    on_center = np.flatnonzero(least == 0)
    hits = squares[:, on_center] == 0
    squares[:, on_center] = 1
    np.divide(least, squares, out=squares)
    squares[:, on_center] = hits
    return least, squares


@reduction(lambda data, batch, _: center_ranges.definition(data, 2 * batch.shape[1]))
@np.errstate(under="ignore")
@serial_blas()
def fuzzy_sums(block: Block, batch: np.ndarray, m: float) -> FuzzySums:
    """Take the sums of one iteration, storing no memberships."""
    rows = screened(block)
    sums = FuzzySums(np.empty(batch.shape[:2]), np.empty(batch.shape), np.empty(len(batch)))
    for start, centers in enumerate(batch):
        least, ratios = _ratios(rows.squares(centers))
        # With s = ratios^(1 / (m − 1)) and S = Σ s: u = s / S, and u^m = s × ratios / S^m.
        shares = ratios if m == 2 else ratios ** (1 / (m - 1))
        summed = shares.sum(axis=0)
        factor = summed**-m if rows.weights is None else summed**-m * rows.weights
        ratios *= shares
        ratios *= factor
        sums.weight[start], sums.total[start] = ratios.sum(axis=1), (rows.wide.T @ ratios.T).T
        sums.objective[start] = (least * summed) @ factor
    return sums


@row_map(by_centers, lambda data, centers, _: memberships_output(data, len(centers)))
@np.errstate(under="ignore")
def fuzzy_memberships(block: Block, out: np.ndarray, centers: np.ndarray, m: float) -> None:
    """Give each row its k memberships."""
    shares = _ratios(screened(block).squares(centers))[1]
    if m != 2:
        shares **= 1 / (m - 1)
    np.divide(shares, shares.sum(axis=0), out=out.T)
