"""The steps that draw rows by their cost."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.records import ClusterCosts, DrawnRows
from gpuclust.backends.source import Source
from gpuclust.backends.step import Composite, Step, reduction, starts_iteration
from gpuclust.backends.steps.centers import by_centers, cluster_costs, nearest
from gpuclust.backends.steps.screened_rows import ScreenedRows


@reduction(by_centers)
def draw_rows(block: Block, centers: np.ndarray, slope: float, floor: np.ndarray, seed: int) -> DrawnRows:
    """Draw each row with chance ``min(1, w * (slope * squared distance + floor[label]))``.

    A row's uniform number is SplitMix64's for its row number, so the cut into blocks changes nothing.
    """
    return drawn_rows(block, *nearest[block.backend](block, centers), slope, floor, seed)


def drawn_rows(
    block: Block, labels: np.ndarray, squares: np.ndarray, slope: float, floor: np.ndarray, seed: int
) -> DrawnRows:
    """Do `draw_rows`, given the rows' `nearest`."""
    bits = np.arange(block.first_row + 1, block.first_row + block.size + 1, dtype=np.uint64)
    bits = bits * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    weights = np.ones(block.size) if block.weights is None else block.weights
    chance = weights * (np.multiply(squares, slope, dtype=np.float64) + floor.take(labels))
    drawn = np.flatnonzero((bits >> np.uint64(11)) * 2.0**-53 < chance)
    return DrawnRows(drawn + block.first_row, weights[drawn] / np.minimum(chance[drawn], 1.0))


@Composite
def draw_sample(
    data: Source, centers: np.ndarray, rates: Callable[[ClusterCosts], Any], seed: int
) -> DrawnRows:
    """Run `draw_rows` with the slope and floor that `rates` makes of the `cluster_costs`."""
    slope, floor = rates(data.run(cluster_costs, centers[None]))
    return data.run(draw_rows, centers, slope, floor, seed)


@starts_iteration
@Step
def seed_plus_plus(data: DenseSource, draws: np.ndarray) -> np.ndarray:
    """Run greedy k-means++ from uniform `draws` (starts, k, trials); return positions (starts, k).

    A row's cost is w times its squared distance to the nearest chosen row, or w before the first choice.
    A draw u names the first row at which the running float64 sum of costs exceeds u times their total,
    or row 0 if the total is 0. The first step takes its first trial. Each later one takes the trial
    that leaves the least total, the first on a tie.
    """
    screened = ScreenedRows(data.whole(), None)
    return greedy_plus_plus(data, draws, lambda positions: screened.rough_squares(screened.rows[positions]))


def greedy_plus_plus(data: Source, draws: np.ndarray, squares_to: Callable) -> np.ndarray:
    """Do `seed_plus_plus`, given a function from positions to those rows' squared distances to all rows."""
    chosen, starts = np.empty(draws.shape[:2], np.int64), np.arange(len(draws))
    costs = np.tile(data.weights_of(np.arange(data.n_rows)), (len(draws), 1))
    for step in range(draws.shape[1]):
        running = costs.cumsum(axis=1)
        targets = draws[:, step, : None if step else 1] * running[:, -1:]
        trials = np.array([sums.searchsorted(t, "right") for sums, t in zip(running, targets, strict=True)])
        trials %= data.n_rows
        after = squares_to(trials.ravel()).reshape(*trials.shape, -1)
        if data.weights is not None:
            after *= data.weights
        if step:
            np.minimum(after, costs[:, None], out=after)
        best = after.sum(axis=2).argmin(axis=1)
        chosen[:, step], costs = trials[starts, best], after[starts, best]
    return chosen
