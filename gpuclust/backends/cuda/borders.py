"""The steps of k-means within size limits, on a GPU. Labels go up, and only border rows come down."""

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.centers import work_per_row
from gpuclust.backends.cuda.distances import write_distances
from gpuclust.backends.cuda.passes import LabelPass, block_part, costs_of
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import THREADS
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import CenterSums
from gpuclust.backends.source import PerRow
from gpuclust.backends.space import Distance
from gpuclust.backends.steps import borders as steps
from gpuclust.backends.steps.borders import CHOICES, Border, Market
from gpuclust.host.threads import split_rows

FIND_BORDER = Kernel("borders.cu", "find_border", FLOATS)
_SCRATCH_BYTES = 1 << 26
"""For the distances and choices of the rows in hand."""
_CHOICE_WORK = 10 + 3 * runtime.GAMING_SLOWDOWN
"""Instructions for a border row and a centre, three of them on doubles."""


@steps.border_rows.on("cuda")
def border_rows(data: DeviceSource, labels: np.ndarray, market: Market) -> Border:
    k, dtype, cupy = len(market.centers), data.space.dtype, runtime.cupy()
    points, (rough, rounding) = runtime.upload(market.centers, dtype), market.rough_prices()
    terms = {"prices": runtime.upload(market.prices), "rough_prices": runtime.upload(rough)}
    terms |= {"k": k, "rounding": rounding, "margin": market.margin}
    room = min(_SCRATCH_BYTES, data.free_bytes(_SCRATCH_BYTES) // 8) // (k * dtype.itemsize + 32 * CHOICES)
    height = min(room, int(data.work_per_wait / (work_per_row(data, k) + _CHOICE_WORK * k)))
    parts = [(np.empty(0, np.intp), np.empty((0, CHOICES), np.int32), np.empty((0, CHOICES)))]

    def search(block: Block, span: slice, own: DeviceArray, squares: DeviceArray) -> None:
        n, first = span.stop - span.start, data.first_row + block.start + span.start
        table, found = runtime.empty((k, n), dtype), runtime.empty(n, np.int32)
        clusters, costs = runtime.empty((n, CHOICES), np.int32), runtime.empty((n, CHOICES), np.float64)
        write_distances(points, block.rows[span], Distance.SQUARED, 1.0, table)
        weights = None if block.weights is None else block.weights[span]
        rows = {"table": table, "n": n, "weights": weights, "labels": own, "turn": first + market.turn}
        out = {"squares": squares, "found": found, "all_clusters": clusters, "all_costs": costs}
        FIND_BORDER[dtype](ceil_div(n, THREADS), THREADS, **rows, **terms, **out)
        if len(border := cupy.flatnonzero(found)):
            clusters, costs = (runtime.download(cupy.take(it, border, axis=0)) for it in (clusters, costs))
            parts.append((runtime.download(border) + first, clusters, costs))

    def own_squares(block: Block) -> tuple[DeviceArray, DeviceArray]:
        own, squares = block_part(labels, block, np.int32), runtime.empty((block.size, 1), dtype)
        for span in split_rows(block.size, height):
            search(block, span, own[span], squares[span])
        return squares, own

    totals = costs_of(LabelPass(data, k, 1, own_squares).table())
    rows, clusters, costs = map(np.concatenate, zip(*parts, strict=True))
    return Border.of(rows, clusters, costs, totals)


@steps.member_sums.on("cuda")
def member_sums(data: DeviceSource, labels: np.ndarray, k: int) -> CenterSums:
    def terms(block: Block) -> tuple[DeviceArray, DeviceArray]:
        return block.rows, block_part(labels, block, np.int32)

    return CenterSums.of(LabelPass(data, k, data.n_features, terms).table()[None])


@steps.placed_labels.on("cuda")
def placed_labels(data: DeviceSource, labels: np.ndarray) -> PerRow:
    return labels if data.on_host else data.deliver(runtime.upload(labels))
