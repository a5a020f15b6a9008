"""Whether rows fall into groups with thinner regions between them.

k-means cuts the rows into cells. Between neighbouring cells, the rows are counted along the line that joins
the centres. In one cloud of any shape, every cell can reach the densest one without a significant fall in
those counts. So there are groups if two sets of cells cannot be left without one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array, issparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.special import ndtri, rel_entr

from gpuclust.algorithms.kmeans.solve import KMeansPlan, solve_kmeans
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection.projection import is_wide, projection_of, wrap_points
from gpuclust.backends.source import Source
from gpuclust.host.blas import serial_blas
from gpuclust.host.distances import squared_distances

FOLDS = 5
"""Rows are counted between centres that the other folds placed, as k-means finds gaps in its own rows."""
LEVEL = 0.05
"""Of the test of a fall, shared among the cuts. Groups need two falls, so about 1% of single clouds pass."""
DEPTH = 0.8
"""A valley is thinner than this share of its peak. With many rows, mere ripples would be significant."""
PEAKS = np.array([1 / 4, 1 / 8, 1 / 24])
"""Half-widths of the windows around a centre, in units of the distance to its neighbour."""
VALLEYS = np.array([[1, 7], [2, 6], [3, 5], [2, 4], [4, 6]]) / 8
"""Windows between two centres: wide for a clear gap, narrow for overlap, off-centre for unequal clusters."""


@dataclass
class _Fold:
    """Rows, and centres that were placed without them."""

    squares: np.ndarray
    """From each row to each centre."""
    gaps: np.ndarray
    """The squared distances between the centres."""
    nearest: np.ndarray
    labels: np.ndarray
    """Each row's cluster in the fit to all rows, whose numbering the centres follow."""

    def between(self, one: int, other: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of two cells' rows, from 0 at one centre to 1 at the other, and their labels.

        Only the prism over the cells' common face counts. Whole cells taper towards it, which is no valley.
        """
        gap = self.gaps[one, other]
        rows = np.flatnonzero(((self.nearest == one) | (self.nearest == other)) & (gap > 0))
        margins = self.squares[rows] - self.squares[rows, one, None]
        to_face = margins[:, other] / (2 * gap)
        # Move each row along the line to the plane of the face, and see if a third centre is nearer there.
        margins += to_face[:, None] * (self.gaps[other] - self.gaps[one] - gap)
        margins[:, other] = margins[:, one] = 0
        inside = margins.min(axis=1) >= 0
        return 0.5 - to_face[inside], self.labels[rows[inside]]


def has_groups(like: Source, rows: Any, blurred: Any, k: int, streams: RandomStreams) -> bool:
    """Return whether valleys part `k` clusters of some host `rows` into at least two groups.

    The counts are of `blurred`, the same rows with rounding smoothed away. `like` lends its back end.
    """
    k = min(k, rows.shape[0] // 2)
    if k < 2:
        return False
    if is_wide(*rows.shape) or issparse(rows):
        projection = projection_of(rows, streams.rng("axes"))
        rows, blurred = projection.apply(rows), projection.apply(blurred)

    def centers_of(part: np.ndarray, number: int) -> np.ndarray:
        plan, own = KMeansPlan(n_init=1), streams.child("fit", number)
        return solve_kmeans(wrap_points(like, part), k, plan, own).centers

    centers = centers_of(rows, FOLDS)
    labels = _squares(rows, centers).argmin(axis=1)
    # Dealing each cluster's rows out in turn leaves a small cluster in every fold's fit.
    dealt = np.empty(len(rows), int)
    dealt[np.lexsort((streams.rng("folds").random(len(rows)), labels))] = np.arange(len(rows)) % FOLDS
    folds = []
    for number in range(FOLDS):
        held = dealt == number
        own = centers_of(rows[~held], number)
        own = own[linear_sum_assignment(_squares(centers, own))[1]]
        squares = _squares(blurred[held], own)
        folds.append(_Fold(squares, _squares(own, own), squares.argmin(axis=1), labels[held]))

    paths, significant = [], -float(ndtri(LEVEL / (k - 1)))
    # The spanning tree takes zero for no edge, but coincident centres are neighbours too.
    tree = minimum_spanning_tree(coo_array(np.maximum(_squares(centers, centers), np.finfo(float).tiny)))
    for one, other in zip(*tree.nonzero(), strict=True):
        places, owners = map(np.concatenate, zip(*(fold.between(one, other) for fold in folds), strict=True))
        paths += [(one, other)] * (_fall(places, owners == one) < significant)
        paths += [(other, one)] * (_fall(1 - places, owners == other) < significant)
    return _closed_sets(k, np.array(paths, int).reshape(-1, 2)) > 1


def _squares(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    with serial_blas():
        return squared_distances(left, right)


def _fall(places: np.ndarray, own: np.ndarray) -> float:
    """Return by how many standard deviations the density falls from a cluster's peak at 0, towards 1."""
    near, far = places[places < 0.5], places[places >= 0.5]
    if not len(near):
        return 0.0
    # With many features, held-out rows lie well inside the centres. So measure from the rows' own medians.
    start, end = np.median(near), np.median(far) if len(far) else 1.0
    places = (places - start) / (end - start)
    # Folds can number one dense region differently. It is a peak only of the cluster that holds most of it.
    # The median row is always in the window, so it is no evidence.
    peak = np.maximum((np.abs(places) < PEAKS[:, None]) @ np.where(own, 1, -1) - 1, 0)[:, None]
    valley = np.count_nonzero((places > VALLEYS[:, :1]) & (places < VALLEYS[:, 1:]), axis=1)
    share = 2 * PEAKS[:, None] / (2 * PEAKS[:, None] + DEPTH * np.ptp(VALLEYS, axis=1))
    total = peak + valley
    deviance = 2 * (rel_entr(peak, share * total) + rel_entr(valley, (1 - share) * total))
    falls = (peak > share * total) & (PEAKS[:, None] <= VALLEYS[:, 0])
    return float(np.sqrt(deviance[falls].max(initial=0)))


def _closed_sets(k: int, paths: np.ndarray) -> int:
    """Count the strongly connected sets of cells that no path leaves."""
    graph = coo_array((np.ones(len(paths)), tuple(paths.T)), shape=(k, k))
    count, sets = connected_components(graph, connection="strong")
    sources, targets = sets[paths].T
    return int(count) - len(np.unique(sources[sources != targets]))
