"""What fuzzy c-means does on rows that have no clusters, and whether some rows are like that.

All centres at the grand mean are a stable solution for m > 1 / (1 - 2λ), where λ is the top eigenvalue of the
mean outer product of the rows' directions from that mean.
"""

import math

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.extmath import randomized_svd

from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.host.blas import serial_blas
from gpuclust.host.sparse_axes import SparseAxes

DEVIATIONS = 3
"""The λ of noise varies from sample to sample. It passes this many Tracy-Widom units once in a thousand."""
LEAST_FEATURES = 5
"""With fewer, λ is at least 1/4, so even noise keeps its centres apart at the customary m = 2."""
SAMPLE_ROWS = 4_096
"""Enough to bring the λ of noise near its limit of 1 / d, for tens of features."""


def noise_eigenvalue(data: Source, n_rows: float) -> float:
    """Return a bound on λ for round noise with these features: the Marchenko-Pastur edge, over the trace."""
    d = max(data.n_features - (data.space.metric in ROW_METRICS), 1)
    roots = math.sqrt(n_rows) + math.sqrt(d)
    return (roots**2 + DEVIATIONS * roots * (n_rows**-0.5 + d**-0.5) ** (1 / 3)) / (n_rows * d)


def noise_floor(data: Source) -> float:
    """Return the least m, up to 2, at which noise of this shape still collapses."""
    weights = data.weights
    top = noise_eigenvalue(data, data.n_rows if weights is None else weights.sum() ** 2 / (weights**2).sum())
    return round(1 / (1 - 2 * min(top, 1 / 4)), 3)


def is_round(data: Source, rng: np.random.Generator) -> bool:
    """Return whether the rows, which must count equally, favour no direction more than noise does."""
    if data.n_features < LEAST_FEATURES or (
        data.weights is not None and np.ptp(data.weights[data.weights > 0])
    ):
        return False
    rows = data.small_sample(SAMPLE_ROWS, rng).astype(np.float64)
    if issparse(rows):
        return bool(0 < SparseAxes(rows, 1, rng).shares[0] <= noise_eigenvalue(data, rows.shape[0]))
    rows -= rows.mean(axis=0)
    # Of the rows, and not their directions, which skew alone would tilt.
    with serial_blas():
        top = randomized_svd(rows, 1, random_state=int(rng.integers(2**32)))[1][0] ** 2
    return bool(0 < top <= noise_eigenvalue(data, len(rows)) * np.square(rows).sum())
