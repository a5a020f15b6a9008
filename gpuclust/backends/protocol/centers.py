"""The primitives of k-means and fuzzy c-means."""

from abc import abstractmethod
from typing import Self

import numpy as np

from gpuclust.backends.memory import require_host_memory
from gpuclust.backends.protocol.rows import PerRow, Rows
from gpuclust.backends.records import CenterSums, ClusterCosts, DrawnRows, FarRows, FuzzySums, SwapCosts
from gpuclust.backends.runs import Run, Stopping
from gpuclust.backends.space import Distance, Space

MEMBERSHIPS_WAY_OUT = "Fit with keep_memberships=False, and call predict_proba on blocks of rows."
DISTANCES_WAY_OUT = "Pass the rows in blocks, or use metrics.nearest_neighbors."


class CenterPrimitives(Rows):
    """Centres are C-ordered host arrays of the working dtype: (k, d), or (starts, k, d) for a `batch`.

    A row belongs to its nearest centre, the lowest number on a tie. Every method that assigns rows makes
    the same choice, and one start's result does not depend on the others in its batch.
    """

    @abstractmethod
    def center_sums(self, batch: np.ndarray) -> CenterSums:
        """Assign the rows, and sum them by cluster."""

    @abstractmethod
    def swap_costs(self, batch: np.ndarray) -> SwapCosts:
        """Assign the rows, and sum their squared distances to the two nearest centres by cluster."""

    @abstractmethod
    def assign(self, centers: np.ndarray) -> tuple[PerRow, ClusterCosts]:
        """Return int32 labels and the clusters' costs."""

    @abstractmethod
    def farthest(self, centers: np.ndarray, count: int) -> FarRows:
        """Return up to `count` rows of positive weight that are farthest from their centres."""

    @abstractmethod
    def draw_rows(self, centers: np.ndarray, slope: float, floor: np.ndarray, seed: int) -> DrawnRows:
        """Draw each row with chance ``min(1, w * (slope * squared distance + floor[label]))``.

        Row number i is drawn when ``(splitmix64(seed + (i + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53`` is
        below its chance, so the sample does not depend on how the rows are split.
        """

    @abstractmethod
    def seed_plus_plus(self, draws: np.ndarray) -> np.ndarray:
        """Run greedy k-means++ from uniform `draws` (starts, k, trials); return positions (starts, k).

        A row's cost is w times its squared distance to the nearest chosen row, or w before the first choice.
        A draw u names the first row at which the running float64 sum of costs exceeds u times their total,
        or row 0 if the total is 0. The first step takes its first trial. Each later one takes the trial
        that leaves the least total, the first on a tie.
        """

    @abstractmethod
    def fuzzy_sums(self, batch: np.ndarray, m: float) -> FuzzySums:
        """Take the sums of one fuzzy step, storing no memberships."""

    @abstractmethod
    def memberships(self, centers: np.ndarray, m: float) -> PerRow:
        """Return the (n, k) memberships in the working dtype."""

    @abstractmethod
    def distances(self, other: Self, kind: Distance, unit: float) -> PerRow:
        """Return `unit` times the distance from every row to every row of `other`, in the working dtype."""

    def require_memberships(self, n_clusters: int) -> None:
        """Raise the `MemoryError` of `memberships` now, before a fit is spent on it."""
        if isinstance(self.values, np.ndarray):
            n_bytes = self.n_rows * n_clusters * self.space.dtype.itemsize
            require_host_memory("The memberships", n_bytes, MEMBERSHIPS_WAY_OUT)

    def labels(self, centers: np.ndarray) -> PerRow:
        """Return the labels of `assign` alone."""
        return self.assign(centers)[0]

    def labels_unscanned(self, space: Space, centers: np.ndarray) -> PerRow | None:
        """Return the labels of rows that have not been scanned, or None if they need the scan after all.

        `space` suits the centres and keeps values as they are. This saves one of two passes over the rows.
        """
        return None

    def cluster_costs(self, batch: np.ndarray) -> ClusterCosts:
        """Assign the rows, and sum their squared distances by cluster."""
        return self.swap_costs(batch)

    def batch_size(self, n_clusters: int) -> int:
        """Return how many starts to iterate together."""
        return max(1, (1 << 20) // (n_clusters * self.n_features))

    def start_lloyd(self, batch: np.ndarray, stopping: Stopping) -> Run:
        """Begin Lloyd's algorithm."""
        return Run(batch, stopping, self.space.unit_centers, lambda centers, _: self.center_sums(centers))

    def start_fuzzy(self, batch: np.ndarray, m: float, stopping: Stopping) -> Run:
        """Begin fuzzy c-means."""
        return Run(batch, stopping, self.space.unit_centers, lambda centers, _: self.fuzzy_sums(centers, m))

    def assign_after(
        self, run: Run, start: int, centers: np.ndarray, order: np.ndarray
    ) -> tuple[PerRow, ClusterCosts]:
        """Return `assign(centers)`, where `centers` are close to ``run.centers[start][order]``.

        A back end may use up what the run knows of each row to skip work.
        """
        return self.assign(centers)
