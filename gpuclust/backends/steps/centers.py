"""The steps of k-means.

Centres are C-ordered host arrays of the working dtype: (k, d), or (starts, k, d) for a `batch`. A row belongs
to its nearest centre, the lowest number on a tie. Every step makes the same choice, and one start's result
does not depend on the others in its batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.records import CenterSums, ClusterCosts, FarRows
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.step import Composite, Step, Versioned, reduction, row_map, starts_iteration
from gpuclust.backends.steps.screened_rows import screened
from gpuclust.host.memory import Output
from gpuclust.host.screen import squared_norms

LABELS = Output((), np.int32, "The labels")


@Versioned
def center_ranges(data: DenseSource, k: int) -> list[slice]:
    """Cut the rows for a pass against `k` centres."""
    # Rounding up lets nearby k share their ranges, and so their screens.
    return data.ranges(min(1 << (k + data.n_features).bit_length(), 2048), 1 << 19)


def by_centers(data: DenseSource, centers: np.ndarray, *_: Any) -> list[slice]:
    """Cut the rows for a step whose first argument is the centres."""
    return center_ranges[data.backend](data, centers.shape[-2])


@Versioned
def nearest(block: Block, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' labels, and their squared distances to those centres."""
    rows = screened(block)
    labels = rows.nearest(centers[None])[0]
    gaps = centers.take(labels, axis=0)
    return labels, squared_norms(np.subtract(gaps, rows.rows, out=gaps))


@Versioned
def tally(block: Block, k: int, labels: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the fields of `ClusterCosts` as a (2, k) array."""
    costs = squares if block.weights is None else squares * block.weights
    return np.array([np.bincount(labels, block.weights, k), np.bincount(labels, costs, k)])


@starts_iteration
@reduction(by_centers)
def center_sums(block: Block, batch: np.ndarray) -> CenterSums:
    """Assign the rows, and sum them by cluster."""
    rows = screened(block)
    return rows.sum_by_label(rows.nearest(batch), batch.shape[1])


@reduction(by_centers)
def cluster_costs(block: Block, batch: np.ndarray) -> ClusterCosts:
    """Assign the rows, and sum their squared distances by cluster."""
    each = [tally[block.backend](block, len(c), *nearest[block.backend](block, c)) for c in batch]
    return ClusterCosts(*np.array(each).swapaxes(0, 1))


@reduction(by_centers)
def farthest_rows(block: Block, centers: np.ndarray, count: int) -> FarRows:
    """Find up to `count` rows of positive weight that are farthest from their centres."""
    return far_rows_of(block, *nearest[block.backend](block, centers), count)


def far_rows_of(block: Block, labels: np.ndarray, squares: np.ndarray, count: int) -> FarRows:
    """Do `farthest_rows`, given the rows' `nearest`."""
    index = np.arange(block.size) if block.weights is None else np.flatnonzero(block.weights)
    if len(index) > count:
        index = index[squares[index] >= np.partition(squares[index], -count)[-count]]
    return FarRows.top(count, index + block.first_row, squares[index].astype(np.float64), labels[index])


@row_map(by_centers, lambda *_: LABELS)
def label_rows(block: Block, out: np.ndarray, centers: np.ndarray) -> None:
    """Give each row the number of its nearest centre."""
    out[:] = screened(block).nearest(centers[None])[0]


@reduction(lambda data, _, centers: by_centers(data, centers), per_row=1)
def _label_and_tally(block: Block, labels: np.ndarray, centers: np.ndarray) -> ClusterCosts:
    labels[:], squares = nearest[block.backend](block, centers)
    return ClusterCosts(*tally[block.backend](block, len(centers), labels, squares))


@Step
def assign(data: DenseSource, centers: np.ndarray) -> tuple[PerRow, ClusterCosts]:
    """Return `label_rows` and `cluster_costs` together."""
    labels = np.empty(data.n_rows, np.int32)
    return labels, data.run(_label_and_tally, labels, centers)


@Composite
def predict(data: Source, centers: np.ndarray, metric: str, check: Callable[[], Source]) -> PerRow:
    """Label new rows by centres in the user's units. `check` raises for faults, and prepares the source."""
    return check().run(label_rows, data.space.centers_to_working(centers))
