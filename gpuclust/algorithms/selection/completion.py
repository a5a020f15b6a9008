"""Complete stand-ins for gapped rows, for the indices and the test of structure.

A column's mean would pile rows up on planes, and a cluster's mean would reward every further cluster. So a
missing cell takes the value that a similar row has there (hot-deck imputation), once, whatever k is tried.
"""

import numpy as np

from gpuclust.algorithms.kmeans.solve import KMeansPlan, solve_kmeans
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.backends.steps.centers import label_rows
from gpuclust.backends.steps.distances import center_distances
from gpuclust.host.threads import split_rows

DONORS, NEAREST_DONORS = 4_096, 16
"""A cell comes from one of the row's nearest donors at random. The nearest alone would make near-copies."""
ROWS_A_CENTER = 32
"""Donors are first completed by fine centres, so that a row is compared with them in all of its own cells."""


def completed(data: Source, streams: RandomStreams) -> np.ndarray:
    """Return all working rows of a source in this process, on the host, with each missing cell drawn."""
    rng, rows = streams.rng("donors"), np.array(data.stored_rows(np.arange(data.n_rows)))
    donors = data.sample(DONORS, rng)
    given, k = donors.stored_rows(np.arange(donors.n_rows)), 1 + donors.n_rows // ROWS_A_CENTER
    centers = solve_kmeans(donors, k, KMeansPlan(effort=0.25), streams).centers
    whole = np.where(np.isnan(given), centers[donors.run(label_rows, centers)], given)
    gapped, count = np.flatnonzero(np.isnan(rows).any(axis=1)), min(NEAREST_DONORS, len(given))
    for part in split_rows(len(gapped), (1 << 21) // len(given)) if len(gapped) else ():
        at = gapped[part]
        near = np.argpartition(data.subset(at).run(center_distances, whole), count - 1, axis=1)[:, :count]
        row, column = np.nonzero(np.isnan(rows[at]))
        values, first = whole[near[row, 0], column], rng.integers(count, size=len(row))
        for turn in range(count):
            offered = given[near[row, (first + turn) % count], column]
            values = np.where(np.isnan(offered), values, offered)
        rows[at[row], column] = values
    return data.space.rows_to_working(rows) if data.space.metric in ROW_METRICS else rows
