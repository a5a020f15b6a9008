"""The state of the k-means search, and the two ways in which its centres settle."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.source import Source
from gpuclust.backends.steps.neighbors import find_neighbors
from gpuclust.backends.steps.regrouping import assign_for_search, move_locally
from gpuclust.backends.steps.runs import HostRun, Run, Status, Stopping, Update, move_centers
from gpuclust.host.distances import squared_distances
from gpuclust.host.screen import paired_squares, squared_norms

_PICKED = 8
"""Up to this many, picking the nearest one by one is quicker than a sort."""
_HOST_CENTERS = 256
"""Up to this many, the centres are compared on the host, which takes less than starting a search."""


@dataclass
class Clusters:
    """Centres with their rows. After a split or a merge, the labels and the SSE are those from before it."""

    centers: np.ndarray
    weight: np.ndarray
    labels: Any
    sse: float
    renumbered: np.ndarray | None = None
    """After a split or a merge: for each label, the two clusters that now hold its rows, or one twice."""
    nearest: np.ndarray | None = None
    """Each centre's nearest others, if they were found since then."""
    resultant: np.ndarray | None = None
    """If centres are directions: the length of each cluster's sum."""

    @property
    def mass(self) -> np.ndarray:
        """What moving each centre by a distance of 1 adds to the SSE."""
        return self.weight if self.resultant is None else self.resultant

    @property
    def means(self) -> np.ndarray:
        """The clusters' means, which lie inside the sphere if the centres lie on it."""
        if self.resultant is None:
            return self.centers
        return (
            self.centers
            * (self.resultant / np.maximum(self.weight, 1e-300)).astype(self.centers.dtype)[:, None]
        )

    @classmethod
    def around(cls, data: Source, centers: np.ndarray) -> "Clusters":
        """Assign every row to its nearest centre."""
        return cls._assigned(data, centers, *data.run(assign_for_search, centers))

    @classmethod
    def after(cls, run: Run) -> "Clusters":
        """Assign every row to the nearest of the centres at which a run of one start has ended."""
        return cls._assigned(run.data, run.centers[0], *run.assignment())

    @classmethod
    def _assigned(cls, data: Source, centers: np.ndarray, labels: Any, costs: ClusterCosts) -> "Clusters":
        resultant = np.maximum(costs.weight - costs.cost / 2, 0) if data.space.unit_centers else None
        return cls(centers, costs.weight, labels, float(costs.cost.sum()), resultant=resultant)


def nearest_centers(data: Source, centers: np.ndarray, count: int) -> np.ndarray:
    """Return the numbers of up to `count` nearest other centres of each, nearest first."""
    count = min(count, len(centers) - 1)
    if len(centers) > _HOST_CENTERS:
        among = data.wrap_working_rows(centers)
        return among.to_host(among.run(find_neighbors, count)[1])
    squares = squared_distances(centers, centers)
    np.fill_diagonal(squares, np.inf)
    if count > _PICKED:
        return squares.argsort(axis=1, kind="stable")[:, :count]
    nearest, own = np.empty((len(centers), count), np.intp), np.arange(len(centers))
    for picks in nearest.T:
        squares[own, squares.argmin(axis=1, out=picks)] = np.inf
    return nearest


class LocalRun(HostRun):
    """Moves each row among its centre's nearest few, so that a step costs n × candidates × d, not n k d.

    Hartigan's rule discounts a row's pull on its own centre, which otherwise traps wide rows.
    """

    def __init__(self, data: Source, clusters: Clusters, candidates: int, stopping: Stopping) -> None:
        k, nearest = len(clusters.centers), clusters.nearest
        if nearest is None:
            nearest = nearest_centers(data, clusters.centers, candidates - 1)
        table = np.column_stack([np.arange(k), nearest]).astype(np.int32)
        self.clusters = state = replace(clusters, nearest=nearest)

        def accumulate(batch: np.ndarray, _: np.ndarray) -> tuple[CenterSums, float]:
            # An infinite mass turns the rule off, for an empty cluster or while the labels are out of date.
            current = state.renumbered is None
            masses = np.where((state.weight > 0) & current, state.weight, np.inf)
            choices = table if state.renumbered is None else _choices(table, state.renumbered)
            state.labels, sums, cost = data.run(move_locally, state.labels, choices, batch[0], masses)
            return sums, cost

        def update(batch: np.ndarray, record: tuple[CenterSums, float], unit_length: bool) -> Update:
            sums, cost = record
            state.centers, state.weight = move_centers(batch[0], sums, unit_length), sums.weight
            state.resultant = np.sqrt(squared_norms(sums.total)) if unit_length else None
            moves = paired_squares(state.centers, batch[0])
            state.sse, state.renumbered = cost - float((state.mass * moves).sum()), None
            return Update(state.centers[None], movement=moves.sum(dtype=np.float64, keepdims=True))

        super().__init__(data, clusters.centers[None], stopping, accumulate, update)

    def to_end(self, tick: Tick = silent) -> Clusters:
        """Iterate until the run stops."""
        while self.status[0] == Status.RUNNING:
            self.advance()
            tick(1)
        return self.clusters


def _choices(table: np.ndarray, renumbered: np.ndarray) -> np.ndarray:
    """Return each old label's candidates. They include its other half, which may lie far beyond the rest."""
    choices, halves = table[renumbered[:, 0]], renumbered[:, 1]
    missing = (choices != halves[:, None]).all(axis=1)
    choices[missing, -1] = halves[missing]
    return choices


def settled(data: Source, clusters: Clusters, candidates: int, steps: int) -> Clusters:
    """Take up to `steps` steps among `candidates` centres. With none, take more steps, but exact ones."""
    # The centres have settled when their mean squared move is a tiny part of the rows' mean squared error.
    threshold = 2e-5 * len(clusters.centers) * clusters.sse / clusters.weight.sum()
    if candidates:
        return LocalRun(data, clusters, candidates, Stopping(steps, threshold)).to_end()
    return Clusters.after(
        lloyd(data, clusters.centers[None], Stopping(4 * steps, threshold, then_assign=True))
    )
