"""The steps of many small fits at once. Their tables lie one after another in one source, without weights.

Start s of a batch sees only the rows from ``spans[s, 0]`` to ``spans[s, 1]``, and gets what the step of
the same name gives for those rows alone. Several starts may share a table.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.records import CenterSums, ClusterCosts, FuzzySums, join_starts
from gpuclust.backends.source import Source
from gpuclust.backends.step import Composite, Step
from gpuclust.backends.steps import centers, fuzzy, seeding
from gpuclust.backends.steps.runs import HostRun, Run, Stopping, fuzzy_update, lloyd_update

STACK_STARTS, STACK_WORK = 1 << 13, 1 << 32
"""The most starts and multiply-adds that callers give one pass. That keeps its launch short on any GPU."""


def longest(spans: np.ndarray) -> int:
    """Return the rows of the longest table."""
    return int(np.diff(spans).max())


def _each(
    data: DenseSource, spans: np.ndarray, call: Callable[[Source, Any], Any], batch: np.ndarray
) -> list:
    tables = (data.wrap_working_rows(data.rows(slice(*span))) for span in spans.tolist())
    return [call(table, own) for table, own in zip(tables, batch, strict=True)]


@Step
def center_sums(data: DenseSource, spans: np.ndarray, batch: np.ndarray) -> CenterSums:
    """Assign each start's rows, and sum them by cluster."""
    return join_starts(
        _each(data, spans, lambda table, own: table.run(centers.center_sums, own[None]), batch)
    )


@Step
def fuzzy_sums(data: DenseSource, spans: np.ndarray, batch: np.ndarray, m: float) -> FuzzySums:
    """Take the sums of one fuzzy iteration for each start."""
    return join_starts(
        _each(data, spans, lambda table, own: table.run(fuzzy.fuzzy_sums, own[None], m), batch)
    )


@Step
def assign(data: DenseSource, spans: np.ndarray, batch: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
    """Return (starts, longest) host labels, of which each start uses the first, and (starts, k) costs."""
    labels = np.empty((len(spans), longest(spans)), np.int32)
    found = _each(data, spans, lambda table, own: table.run(centers.assign, own), batch)
    for out, (own, _) in zip(labels, found, strict=True):
        out[: len(own)] = own
    return labels, ClusterCosts(*np.array([(costs.weight, costs.cost) for _, costs in found]).swapaxes(0, 1))


@Step
def seed_plus_plus(data: DenseSource, spans: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return (starts, k) positions, each within its start's table."""
    chosen = _each(data, spans, lambda table, own: table.run(seeding.seed_plus_plus, own[None]), draws)
    return np.concatenate(chosen)


@Composite
def start_run(data: Source, spans: np.ndarray, batch: np.ndarray, m: float | None, stopping: Stopping) -> Run:
    """Begin fuzzy c-means or, without `m`, Lloyd's algorithm."""

    def accumulate(now: np.ndarray, starts: np.ndarray) -> CenterSums:
        if m is None:
            return data.run(center_sums, spans[starts], now)
        return data.run(fuzzy_sums, spans[starts], now, m)

    return HostRun(data, batch, stopping, accumulate, lloyd_update if m is None else fuzzy_update)
