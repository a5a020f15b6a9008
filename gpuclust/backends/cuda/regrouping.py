"""The cluster-by-cluster steps of the k-means search, on a GPU: the host code of ``regrouping.cu``."""

from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.packet import Packet
from gpuclust.backends.cuda.passes import LabelPass, block_part
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, WARP, lanes_for
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import CenterSums
from gpuclust.backends.source import PerRow
from gpuclust.backends.steps import regrouping as steps
from gpuclust.backends.steps.regrouping import CUT_ROUNDS, Cuts, inverse_masses

FIND_FARTHEST = Kernel("regrouping.cu", "find_farthest", FLOATS)
FACE_FARTHEST = Kernel("regrouping.cu", "face_farthest", FLOATS)
TURN_CUTS = Kernel("regrouping.cu", "turn_cuts", FLOATS)
FIND_SIDES = Kernel("regrouping.cu", "find_sides", FLOATS)
MOVE_ROWS = Kernel("regrouping.cu", "move_rows", FLOATS)

_FEW_LOADS = 128


def _launch(kernel: Kernel, block: Block, labels: DeviceArray, **arguments: Any) -> None:
    (n, d), lanes = block.rows.shape, lanes_for(ceil_div(block.rows.shape[1], 16))
    rows = {"rows": block.rows, "labels": labels, "n": n, "d": d, "lanes": lanes}
    kernel[block.rows.dtype](ceil_div(n * lanes, THREADS), THREADS, **rows, **arguments)


@steps.cut_clusters.on("cuda")
def cut_clusters(data: DeviceSource, labels: PerRow, centers: np.ndarray) -> Cuts:
    (k, d), points, keys = centers.shape, runtime.upload(centers), runtime.zeros(len(centers), np.uint64)
    labels = runtime.upload(labels) if isinstance(labels, np.ndarray) else labels
    for block in data.blocks():
        out = {"centers": points, "first_row": block.start, "farthest": keys}
        _launch(FIND_FARTHEST, block, labels[block.span], weights=block.weights, **out)
    cut = {"centers": points, "normals": runtime.empty((k, d), centers.dtype)}
    cut["levels"] = runtime.empty((k, 2), np.float64)
    rows = {"rows": data.resident, "n": data.n_rows, "farthest": keys}
    if rows["rows"] is None:
        positions = np.minimum(~runtime.download(keys) & np.uint64(2**32 - 1), data.n_rows - 1)
        rows |= {"rows": data.gather(positions.astype(np.int64)), "farthest": None}
    grid = ceil_div(k * WARP, THREADS)
    FACE_FARTHEST[centers.dtype](grid, THREADS, **rows, k=k, d=d, **cut)

    def terms(block: Block) -> tuple[DeviceArray, DeviceArray]:
        sides = runtime.empty(block.size, np.int32)
        _launch(FIND_SIDES, block, labels[block.span], **cut, sides=sides)
        return block.rows, sides

    sides, cuts = LabelPass(data, 3 * k, d, terms), runtime.empty((3, k, d + 1), np.float64)
    # A warp adds up its cluster's ranges itself if they are few.
    adds = sides.ranges.count * ceil_div(d + 1, WARP) <= _FEW_LOADS
    sums = {"partials": sides.partials if adds else sides.sums, "n_ranges": sides.ranges.count if adds else 1}
    for turn in range(CUT_ROUNDS):
        sides.run(None)
        if not adds:
            sides.combine()
        TURN_CUTS[centers.dtype](grid, THREADS, **sums, k=k, d=d, is_first=turn == 0, **cut, cuts=cuts)
    return Cuts(*runtime.download(cuts))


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
    moving.work_per_row += width * (3.0 * d + 20)
    packet = Packet(cost=((2,), np.float64), sums=((k, d + 1), np.float64))
    moving.leave_sums_in(packet.device.sums)
    moving.run(None)
    moving.combine()
    # The squares are a table of their own, or streamed rows would be sent again.
    column: Any = data.wrap_working_rows(squares, data.weights)
    column.weights_on_device = data.whole_weights()
    costs = LabelPass(column, 1, 1, lambda block: (squares[block.span], runtime.zeros(block.size, np.int32)))
    costs.leave_sums_in(packet.device.cost)
    costs.run(None)
    costs.combine()
    packet.download(packet.host.sums)
    return moved, CenterSums.of(packet.host.sums), float(packet.host.cost[0])
