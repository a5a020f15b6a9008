"""Pairwise distances on a GPU, and the memberships that follow from them."""

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.centers import work_per_row
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS, TILES, Shape, lanes_for
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.source import PerRow
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import distances as steps
from gpuclust.backends.steps import fuzzy

METRICS = ("Squared", "Manhattan")
PAIRWISE_DISTANCES = Kernel("distances.cu", "pairwise_distances", FLOATS, TILES, METRICS)
TO_MEMBERSHIPS = Kernel("fuzzy.cu", "to_memberships", FLOATS)


def metric_of(kind: Distance) -> str:
    """Return the template argument that sums a distance of this kind."""
    return METRICS[kind == Distance.MANHATTAN]


def write_distances(
    left: DeviceArray, right: DeviceArray, kind: Distance, unit: float, out: DeviceArray
) -> None:
    """Fill `out` with `unit` times the distance from each left row to each right one."""
    tile = Shape.tile(len(right), left.itemsize)
    grid = ceil_div(len(left), tile.rows) * ceil_div(len(right), tile.columns)
    sides = {"left": left, "n_left": len(left), "right": right, "n_right": len(right), "d": left.shape[1]}
    launch = PAIRWISE_DISTANCES[left.dtype, tile.code, metric_of(kind)]
    launch(grid, THREADS, **sides, root=kind == Distance.EUCLIDEAN, unit=unit, out=out)


@steps.all_distances.on("cuda")
def all_distances(data: DeviceSource, other: DeviceSource, kind: Distance, unit: float) -> PerRow:
    points, output = runtime.on_current_device(other.whole()), steps.distances_output(data, other.n_rows)
    work = work_per_row(data, len(points)) + 50.0 * len(points)
    return data.per_row(
        lambda block, out: write_distances(block.rows, points, kind, unit, out), output, work_per_row=work
    )


@fuzzy.fuzzy_memberships.on("cuda")
def fuzzy_memberships(data: DeviceSource, centers: np.ndarray, m: float) -> PerRow:
    k, points, lanes = len(centers), runtime.upload(centers, data.space.dtype), lanes_for(len(centers))

    def fill(block: Block, out: DeviceArray) -> None:
        write_distances(block.rows, points, Distance.SQUARED, 1.0, out)
        grid = ceil_div(block.size * lanes, THREADS)
        TO_MEMBERSHIPS[out.dtype](
            grid, THREADS, values=out, n=block.size, k=k, lanes=lanes, is_two=m == 2, power=1 / (m - 1)
        )

    return data.per_row(
        fill, fuzzy.memberships_output(data, k), work_per_row=work_per_row(data, k) + 200.0 * k
    )
