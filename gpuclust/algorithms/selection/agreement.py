"""How well a clustering keeps rows with their nearest neighbours."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from gpuclust.algorithms.indices.partitions import Labelling
from gpuclust.backends.source import Source
from gpuclust.backends.steps.neighbors import find_neighbors

NEIGHBORS = 30
"""With fewer, near-copies pass for clusters; with many more, small topics are merged."""
LEAST_NEIGHBORS = 15
"""In a sample, fewer neighbours reach as far. This limit keeps the score of large data from being noisy."""
ISLAND_NEIGHBORS = 10
"""Enough to hold one cloud together, and few enough to stay inside a small cluster."""


class NeighborAgreement:
    """Scores clusterings of one set of rows, whose neighbours are found once."""

    def __init__(self, data: Source, n_rows: int) -> None:
        """`data` is all of `n_rows` rows, or a sample of them."""
        count = min(max(NEIGHBORS * data.n_rows // n_rows, LEAST_NEIGHBORS), data.n_rows - 1)
        self.data, self.neighbors = data, data.to_host(data.run(find_neighbors, count)[1])

    def count_islands(self) -> int:
        """Return the number of sets of rows that have no near neighbour in another set."""
        near = self.neighbors[:, :ISLAND_NEIGHBORS]
        n, count = near.shape
        graph = csr_array((np.ones(near.size), near.ravel(), np.arange(n + 1) * count), shape=(n, n))
        return int(connected_components(graph, directed=False, return_labels=False))

    def score(self, labelling: Labelling, sizes: np.ndarray) -> float:
        """Return the share of a cluster's neighbours that are its own, averaged over clusters, less 1 / k.

        A small cluster counts as much as a large one, and looks only as far as it has rows. A lone row scores
        0. The rows may be a sample, so `sizes` gives each code's rows in the whole.
        """
        codes = self.data.to_host(labelling.codes)
        sampled = np.bincount(codes, minlength=labelling.n_codes)
        reach = np.minimum(sampled - 1, self.neighbors.shape[1])
        own = codes.take(self.neighbors) == codes[:, None]
        own &= np.arange(self.neighbors.shape[1]) < reach[codes, None]
        shares = np.bincount(codes, own.sum(axis=1), len(sampled)) / np.maximum(sampled * reach, 1)
        known = (sizes > 0) & ((sampled > 1) | (sizes == 1))
        return float(shares[known].sum() / max(known.sum(), 1) - 1 / np.count_nonzero(sizes))
