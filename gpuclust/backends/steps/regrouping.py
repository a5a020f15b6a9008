"""The steps of the k-means search that work cluster by cluster. They guide it, and need not be exact.

`labels` are int32, on the host or as an earlier step returned them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.index_records import one_hot, rows_by_label
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.step import Step, starts_iteration
from gpuclust.backends.steps.centers import assign
from gpuclust.host.distances import squared_distances
from gpuclust.host.screen import squared_norms
from gpuclust.host.threads import for_each

CUT_ROUNDS = 3
"""Updates of a cut through a cluster's middle. They turn it across the cluster's long axis."""


@dataclass
class Cuts:
    """(k, d + 1) sums of each cluster's weighted offsets from its centre, and last of its weights."""

    whole: np.ndarray
    far: np.ndarray
    """Of the rows that are nearer to the cluster's farthest row than to its centre."""
    half: np.ndarray
    """Of one side of a cut through the centre, which faces that row and then moves as in 2-means."""


def bisector(half: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normals and levels of the planes midway between the means of `half` and of the rest."""
    proper = (half[:, -1:] > 0) & (half[:, -1:] < whole[:, -1:])
    ours, theirs = (s[:, :-1] / np.where(proper, s[:, -1:], np.inf) for s in (half, whole - half))
    return ours - theirs, (squared_norms(ours) - squared_norms(theirs)) / 2


def hartigan_scores(squares: np.ndarray, share: np.ndarray, own: Any) -> np.ndarray:
    """Return the scores of `move_locally`. `share` is w / M, and `own` indexes each row's own cluster."""
    scores = squares / (1 + share)
    scores[own] = np.where(share[own] > 0.5, -1, squares[own] / np.maximum(1 - share[own], 0.5))
    return scores


def inverse_masses(masses: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return ``1 / masses`` for a kernel. They stay finite, since infinity times a weight of 0 is NaN."""
    return (1 / np.maximum(masses, np.finfo(dtype).tiny)).astype(dtype)


@Step
def assign_for_search(data: DenseSource, centers: np.ndarray) -> tuple[Any, ClusterCosts]:
    """Return `assign`, with the labels wherever the other steps here read them best."""
    return data.run(assign, centers)


@starts_iteration
@Step
def cut_clusters(data: DenseSource, labels: np.ndarray, centers: np.ndarray) -> Cuts:
    """Try two ways to cut each cluster in two: one for a small far group, and one for its bulk."""
    k, weights = len(centers), data.weights_of(np.arange(data.n_rows))
    table, members = np.ones((data.n_rows, data.n_features + 1)), one_hot(labels, weights, k)
    offsets = np.subtract(data.whole(), centers.take(labels, axis=0), out=table[:, :-1])

    def sums_of(side: np.ndarray) -> np.ndarray:
        members.data = weights * side
        return members @ table

    squares = np.where(weights > 0, squared_norms(offsets), -1)
    order = np.lexsort((-squares, labels))
    farthest = order.take(np.searchsorted(labels[order], np.arange(k)), mode="clip")[labels]
    heights = np.einsum("if,if->i", offsets, offsets.take(farthest, axis=0))
    whole, far, half = members @ table, sums_of(2 * heights > squares[farthest]), sums_of(heights > 0)
    for _ in range(CUT_ROUNDS - 1):
        normals, levels = bisector(half, whole)
        half = sums_of(np.einsum("if,if->i", offsets, normals.take(labels, axis=0)) > levels[labels])
    return Cuts(whole, far, half)


@starts_iteration
@Step
def move_locally(
    data: DenseSource, labels: np.ndarray, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
) -> tuple[Any, CenterSums, float]:
    """Move each row to the best of ``candidates[label]``, of which the first is its own cluster.

    A row of weight w adds its squared distance times M / (M + w) to a cluster of mass M, and saves it times
    M / (M − w) by leaving (Hartigan's rule). The least score wins, the first on a tie. A row that is over
    half of its cluster stays. Return the new labels, their sums, and Σ w × squared distance to `centers`.
    """
    order, bounds = rows_by_label(labels, len(candidates))
    moved, squares = np.empty_like(labels), np.empty(data.n_rows)

    def move(label: int) -> None:
        at, choices = order[bounds[label] : bounds[label + 1]], candidates[label]
        table, share = (
            squared_distances(data.take(at), centers[choices]),
            data.weights_of(at)[:, None] / masses[choices],
        )
        best = hartigan_scores(table, share, np.s_[:, 0]).argmin(axis=1)
        moved[at], squares[at] = choices[best], table[np.arange(len(at)), best]

    for_each(move, np.flatnonzero(np.diff(bounds)).tolist())
    weights = data.weights_of(np.arange(data.n_rows))
    sums = one_hot(moved, weights, len(centers)) @ data.whole()
    return (
        moved,
        CenterSums(np.bincount(moved, weights, len(centers)), sums),
        float((weights * squares).sum()),
    )
