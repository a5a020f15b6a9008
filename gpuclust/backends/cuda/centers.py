"""The steps of k-means and fuzzy c-means on a GPU: upload the centres, make a pass, download its sums."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.fuzzy import FuzzyPass, fuzzy_record
from gpuclust.backends.cuda.lloyd import lloyd_pass
from gpuclust.backends.cuda.packet import Packet
from gpuclust.backends.cuda.passes import (
    MOST_STARTS,
    CostPass,
    Pass,
    assign_block,
    costs_of,
    queue_assignment,
)
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, Ranges, Shape
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import CenterSums, ClusterCosts, FarRows, FuzzySums
from gpuclust.backends.source import PerRow
from gpuclust.backends.steps import centers as steps
from gpuclust.backends.steps import fuzzy, runs
from gpuclust.backends.steps.regrouping import assign_for_search

GREATEST_COSTS = Kernel("seeding.cu", "greatest_costs", FLOATS)
BATCH_BYTES = 1 << 26


def work_per_row(data: DeviceSource, k: int) -> float:
    """Return about how many instructions a row's distances to `k` centres take."""
    return Shape.of(data.n_features, k, data.space.dtype.itemsize).work_per_row(data.n_features, k)


@runs.starts_per_batch.on("cuda")
def starts_per_batch(data: DeviceSource, k: int) -> int:
    width = k * (data.n_features + 1)
    ranges = Ranges.of(data.n_rows, data.n_features * data.space.dtype.itemsize, width, THREADS)
    return min(max(1, BATCH_BYTES // (8 * width * (ranges.count + 1) + 12 * data.n_rows)), MOST_STARTS)


def _totals(data: DeviceSource, batch: np.ndarray, make: Callable[..., Pass]) -> np.ndarray:
    size, k = starts_per_batch(data, batch.shape[1]), batch.shape[1]
    parts = (batch[first : first + size] for first in range(0, len(batch), size))
    return np.concatenate([make(data, len(part), k).totals_for(part) for part in parts])


@steps.center_sums.on("cuda")
def center_sums(data: DeviceSource, batch: np.ndarray) -> CenterSums:
    return CenterSums.of(_totals(data, batch, lloyd_pass).reshape(*batch.shape[:2], -1))


@steps.cluster_costs.on("cuda")
def cluster_costs(data: DeviceSource, batch: np.ndarray) -> ClusterCosts:
    return costs_of(_totals(data, batch, CostPass), len(batch))


@fuzzy.fuzzy_sums.on("cuda")
def fuzzy_sums(data: DeviceSource, batch: np.ndarray, m: float) -> FuzzySums:
    return fuzzy_record(_totals(data, batch, partial(FuzzyPass, m=m)), batch)


@steps.assign.on("cuda")
def assign(data: DeviceSource, centers: np.ndarray) -> tuple[PerRow, ClusterCosts]:
    if not data.on_host:
        return assign_on_device(data, centers)
    batch = runtime.upload(centers[None], data.space.dtype)
    if data.resident is None:
        step = CostPass(data, 1, len(centers))
        needs = step.ranges.rows, step.scratch_per_row, step.work_per_row
        labels = data.per_row(
            lambda block, out: step.add_with_labels(block, batch, out), steps.LABELS, *needs
        )
        return labels, costs_of(step.totals())
    packet = Packet(sums=((2 * len(centers),), np.float64), labels=((data.n_rows,), np.int32))
    queue_assignment(data, batch, packet.device.labels, packet.device.sums)
    packet.download(packet.host.labels)
    return packet.host.labels, costs_of(packet.host.sums)


@assign_for_search.on("cuda")
def assign_on_device(data: DeviceSource, centers: np.ndarray) -> tuple[DeviceArray, ClusterCosts]:
    labels = runtime.empty(data.n_rows, np.int32, steps.LABELS.what, steps.LABELS.way_out)
    sums = runtime.empty(2 * len(centers), np.float64)
    queue_assignment(data, runtime.upload(centers[None], data.space.dtype), labels, sums)
    return labels, costs_of(runtime.download(sums))


@steps.label_rows.on("cuda")
def label_rows(data: DeviceSource, centers: np.ndarray) -> PerRow:
    batch, work = runtime.upload(centers[None], data.space.dtype), work_per_row(data, len(centers))
    return data.per_row(
        lambda block, out: assign_block(block, batch, out, None), steps.LABELS, work_per_row=work
    )


def assigned_blocks(
    data: DeviceSource, centers: np.ndarray
) -> Iterator[tuple[Block, DeviceArray, DeviceArray]]:
    """Yield each block with its labels and costs, leaving room for 16 more bytes a row."""
    batch = runtime.upload(centers[None], data.space.dtype)
    for block in data.blocks(1, 2 * (4 + batch.itemsize) + 16, work_per_row(data, len(centers))):
        labels, costs = runtime.empty(block.size, np.int32), runtime.empty(block.size, batch.dtype)
        assign_block(block, batch, labels, costs)
        yield block, labels, costs


@steps.farthest_rows.on("cuda")
def farthest_rows(data: DeviceSource, centers: np.ndarray, count: int) -> FarRows:
    def of_block(block: Block, labels: DeviceArray, costs: DeviceArray) -> FarRows:
        out = runtime.empty(ceil_div(block.size, THREADS), costs.dtype)
        GREATEST_COSTS[costs.dtype](
            out.size, THREADS, costs=costs, weights=block.weights, n=block.size, out=out
        )
        # Only the `count` pieces with the greatest maxima can hold the `count` greatest costs.
        pieces = np.argsort(-runtime.download(out), kind="stable")[:count]
        index = (pieces[:, None] * THREADS + np.arange(THREADS)).ravel()
        index = index[index < block.size]
        index = index[data.weights_of(block.start + index) > 0]
        cost, label = runtime.pick(costs, index), runtime.pick(labels, index)
        return FarRows.top(count, data.first_row + block.start + index, cost.astype(np.float64), label)

    return reduce(FarRows.merge, (of_block(*assigned) for assigned in assigned_blocks(data, centers)))
