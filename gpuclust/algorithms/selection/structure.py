"""Whether a clustering is any better than one of noise."""

import numpy as np

from gpuclust.algorithms.indices.formulas import silhouette
from gpuclust.algorithms.indices.partitions import Labelling, Need, Pairs
from gpuclust.algorithms.kmeans.solve import KMeansPlan, solve_kmeans
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.backends.steps.centers import label_rows
from gpuclust.host.blas import serial_blas

DEVIATIONS = 3, 5
"""The winner is the luckiest of many k, so a lead of less than `CLEAR_MARGIN` needs the greater number."""
LEAST_MARGIN, CLEAR_MARGIN = 0.02, 0.1
FEW_REFERENCES, MOST_REFERENCES = 3, 10


def beats_noise(data: Source, rows: np.ndarray, k: int, found: float, streams: RandomStreams) -> bool:
    """Return whether the silhouette `found` at `k` beats those of k-means on uniform noise.

    The noise has as many rows as `rows`, a sample of `data`, and their variances along their principal axes.
    """
    mean = rows.mean(axis=0, dtype=np.float64)
    with serial_blas():
        axes = _principal_axes(rows - mean)
    references = []
    for number in range(MOST_REFERENCES):
        own = streams.child("reference", number)
        with serial_blas():
            noise = own.rng("rows").uniform(-(3**0.5), 3**0.5, (len(rows), len(axes))) @ axes
        # Normalised rows lie on a sphere, so their noise must too.
        on_sphere = data.space.metric in ROW_METRICS
        noise = data.space.rows_to_working(noise + mean) if on_sphere else noise.astype(rows.dtype)
        references.append(_kmeans_silhouette(data.wrap_working_rows(noise), k, own))
        lead = found - np.mean(references)
        # The references' silhouettes vary by less than 0.4 / √rows, so more of them cannot undo such a lead.
        if lead > CLEAR_MARGIN + 1.5 / len(rows) ** 0.5:
            return True
        if lead <= 0 and len(references) >= FEW_REFERENCES:
            return False
    margin = np.clip(CLEAR_MARGIN, *np.multiply(DEVIATIONS, np.std(references, ddof=1)))
    return bool(lead > max(margin, LEAST_MARGIN))


def _principal_axes(centred: np.ndarray) -> np.ndarray:
    """Return the principal axes as rows, each as long as the standard deviation along it."""
    n, d = centred.shape
    if d > n:
        return np.linalg.eigh(centred @ centred.T)[1].T @ centred / np.sqrt(n)
    variances, directions = np.linalg.eigh(centred.T @ centred / n)
    return (directions * np.sqrt(np.maximum(variances, 0))).T


def _kmeans_silhouette(data: Source, k: int, streams: RandomStreams) -> float:
    centers = solve_kmeans(data, k, KMeansPlan(n_init=1), streams).centers
    pairs = Pairs(data, Labelling(data.run(label_rows, centers), k), Need.PAIR_MEANS)
    return silhouette(pairs) if pairs.k > 1 else 0.0
