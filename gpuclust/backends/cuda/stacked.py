"""The steps of many small fits on a GPU: the passes of a single fit, with a block for each start's table."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclust.backends.cuda import run, runtime, seeding
from gpuclust.backends.cuda.fuzzy import FuzzyPass, fuzzy_record
from gpuclust.backends.cuda.lloyd import lloyd_pass
from gpuclust.backends.cuda.passes import CostPass, costs_of
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import CenterSums, ClusterCosts, FuzzySums
from gpuclust.backends.steps import stacked as steps
from gpuclust.backends.steps.runs import Run, Stopping


class Stack(DeviceSource):
    """To a pass, it looks like the longest table. The kernels find each start's own by its span."""

    def __init__(self, data: DeviceSource, spans: np.ndarray) -> None:
        data.whole()
        vars(self).update(vars(data), n_rows=steps.longest(spans), spans=runtime.upload(spans, np.int64))

    def blocks(self, *_: Any, **__: Any) -> Iterator[Block]:
        yield Block(0, self.resident, None, self.spans, self.n_rows)


@steps.center_sums.on("cuda")
def center_sums(data: DeviceSource, spans: np.ndarray, batch: np.ndarray) -> CenterSums:
    totals = lloyd_pass(Stack(data, spans), len(batch), batch.shape[1]).totals_for(batch)
    return CenterSums.of(totals.reshape(*batch.shape[:2], -1))


@steps.fuzzy_sums.on("cuda")
def fuzzy_sums(data: DeviceSource, spans: np.ndarray, batch: np.ndarray, m: float) -> FuzzySums:
    return fuzzy_record(FuzzyPass(Stack(data, spans), len(batch), batch.shape[1], m).totals_for(batch), batch)


@steps.assign.on("cuda")
def assign(data: DeviceSource, spans: np.ndarray, batch: np.ndarray) -> tuple[np.ndarray, ClusterCosts]:
    stack, (starts, k, _) = Stack(data, spans), batch.shape
    step, labels = CostPass(stack, starts, k), runtime.empty((starts, stack.n_rows), np.int32)
    step.add_with_labels(next(stack.blocks()), runtime.upload(batch), labels)
    costs = costs_of(step.totals(), starts)
    return runtime.download(labels), costs


@steps.seed_plus_plus.on("cuda")
def seed_plus_plus(data: DeviceSource, spans: np.ndarray, draws: np.ndarray) -> np.ndarray:
    return seeding.seed_batch(Stack(data, spans), draws)


@steps.start_run.on("cuda")
def start_run(data: DeviceSource, spans: np.ndarray, batch: np.ndarray, m: Any, stopping: Stopping) -> Run:
    stack = Stack(data, spans)
    return run.lloyd_run(stack, batch, stopping) if m is None else run.fuzzy_run(stack, batch, m, stopping)
