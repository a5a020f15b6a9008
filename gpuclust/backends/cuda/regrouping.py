"""The cluster-by-cluster steps of the k-means search, on a GPU: the host code of ``regrouping.cu``."""

from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.passes import CostPass, LabelPass, block_part
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, lanes_for
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import CenterSums, ClusterCosts
from gpuclust.backends.source import PerRow
from gpuclust.backends.steps import regrouping as steps
from gpuclust.backends.steps.regrouping import CUT_ROUNDS, Cuts, bisector, inverse_masses
from gpuclust.host.screen import squared_norms

FIND_FARTHEST = Kernel("regrouping.cu", "find_farthest", FLOATS)
FIND_SIDES = Kernel("regrouping.cu", "find_sides", FLOATS)
MOVE_ROWS = Kernel("regrouping.cu", "move_rows", FLOATS)


def _launch(kernel: Kernel, block: Block, labels: DeviceArray, **arguments: Any) -> None:
    (n, d), lanes = block.rows.shape, lanes_for(ceil_div(block.rows.shape[1], 16))
    rows = {"rows": block.rows, "labels": labels, "n": n, "d": d, "lanes": lanes}
    kernel[block.rows.dtype](ceil_div(n * lanes, THREADS), THREADS, **rows, **arguments)


@steps.assign_for_search.on("cuda")
def assign_for_search(data: DeviceSource, centers: np.ndarray) -> tuple[DeviceArray, ClusterCosts]:
    step, batch = CostPass(data, 1, len(centers)), runtime.upload(centers[None])
    labels = runtime.empty(data.n_rows, np.int32)
    for block in data.blocks(step.ranges.rows, step.scratch_per_row, step.work_per_row):
        step.add_with_labels(block, batch, labels[block.span])
    return labels, step.costs()


@steps.cut_clusters.on("cuda")
def cut_clusters(data: DeviceSource, labels: PerRow, centers: np.ndarray) -> Cuts:
    (k, d), points, keys = centers.shape, runtime.upload(centers), runtime.zeros(len(centers), np.uint64)
    labels = runtime.upload(labels) if isinstance(labels, np.ndarray) else labels
    for block in data.blocks():
        out = {"centers": points, "first_row": block.start, "farthest": keys}
        _launch(FIND_FARTHEST, block, labels[block.span], weights=block.weights, **out)
    # A cluster without rows keeps a key of 0, and then any row will do.
    farthest = np.minimum(~runtime.download(keys) & np.uint64(2**32 - 1), data.n_rows - 1).astype(np.int64)

    def sums_above(normals: np.ndarray, low: Any, high: Any) -> np.ndarray:
        """Return the sums of each cluster's rows above no level, above the low one, and above both."""
        levels = np.column_stack(np.broadcast_arrays(low, high))
        cut = {
            "normals": runtime.upload(normals, centers.dtype),
            "levels": runtime.upload(levels, np.float64),
        }

        def terms(block: Block) -> tuple[DeviceArray, DeviceArray]:
            sides = runtime.empty(block.size, np.int32)
            _launch(FIND_SIDES, block, labels[block.span], centers=points, **cut, sides=sides)
            return block.rows, sides

        sums = LabelPass(data, 3 * k, d, terms).table().reshape(k, 3, d + 1).swapaxes(0, 1)
        sums[..., :-1] -= sums[..., -1:] * centers
        return sums[::-1].cumsum(axis=0)[::-1]

    normals = data.take(farthest) - centers
    whole, half, far = sums_above(normals, 0.0, squared_norms(normals) / 2)
    for _ in range(CUT_ROUNDS - 1):
        half = sums_above(*bisector(half, whole), np.inf)[1]
    return Cuts(whole, far, half)


@steps.move_locally.on("cuda")
def move_locally(
    data: DeviceSource, labels: PerRow, candidates: np.ndarray, centers: np.ndarray, masses: np.ndarray
) -> tuple[DeviceArray, CenterSums, float]:
    (k, d), width = centers.shape, candidates.shape[1]
    moved, squares = runtime.empty(data.n_rows, np.int32), runtime.empty((data.n_rows, 1), centers.dtype)
    choices = {
        "centers": runtime.upload(centers),
        "per_mass": runtime.upload(inverse_masses(masses, centers.dtype)),
    }
    choices |= {"candidates": runtime.upload(candidates), "width": width}

    def terms(block: Block) -> tuple[DeviceArray, DeviceArray]:
        before, out = (
            block_part(labels, block, np.int32),
            {"moved": moved[block.span], "squares": squares[block.span]},
        )
        _launch(
            MOVE_ROWS,
            block,
            before,
            weights=block.weights,
            order=runtime.cupy().argsort(before),
            **choices,
            **out,
        )
        return block.rows, out["moved"]

    moving = LabelPass(data, k, d, terms, scratch_per_row=16)
    moving.work_per_row = width * (3.0 * d + 20)
    sums = moving.table()
    cost = LabelPass(
        data, 1, 1, lambda block: (squares[block.span], runtime.zeros(block.size, np.int32))
    ).table()
    return moved, CenterSums.of(sums), float(cost[0, 0])
