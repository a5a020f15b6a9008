"""The steps of the validity indices, on a GPU. The linear ones stream, but the pairs need all rows there."""

import math
from functools import reduce

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.distances import METRICS, metric_of
from gpuclust.backends.cuda.passes import ROW_TERM_BYTES, LabelPass, Pass, block_part
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import POINTS, SIZES, THREADS
from gpuclust.backends.cuda.slices import sliced_launches
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.index_records import (
    FuzzyScatter,
    LabelSums,
    MembershipSums,
    Outermost,
    PairSummary,
    Scatter,
)
from gpuclust.backends.records import Extent
from gpuclust.backends.source import PerRow, Source
from gpuclust.backends.space import Distance, working_dtype
from gpuclust.backends.steps import indices as steps
from gpuclust.backends.steps import pairs
from gpuclust.backends.steps.scan import scan

KEPT_BOUNDS = Kernel("index_terms.cu", "kept_bounds", FLOATS)
OWN_DISTANCES = Kernel("index_terms.cu", "own_distances", FLOATS)
CRISPNESS = Kernel("index_terms.cu", "crispness", FLOATS)
FUZZY_SCATTER = Kernel("index_terms.cu", "fuzzy_scatter", FLOATS, FLOATS)
SUMMARISE_POINTS = Kernel("pair_summary.cu", "summarise_points", FLOATS, POINTS, (False, True))
SUMMARISE_TILES = Kernel("pair_summary.cu", "summarise_tiles", FLOATS, METRICS)

_THREADS = 128
_MOST_RANGES = 4096
_LOAD_WORK = 30
_CLOSING_COLUMNS = 64
"""The end of a cluster takes at most about as long as this many columns of pairs."""


def integer_codes(data: Source, labels: DeviceArray, most: int) -> tuple[range, DeviceArray] | None:
    """Return the range of integer device labels, and their offsets in it, if it is at most `most` long."""
    extent = data.executor.open(labels.reshape(-1, 1)).run(scan, "euclidean")
    names = range(int(extent.low[0]), int(extent.high[0]) + 1)
    if names.stop - names.start > most or max(-names.start, names.stop) > 2**53:
        return None
    with labels.device:
        if names.start:
            labels = runtime.cupy().searchsorted(runtime.upload(np.array(names), labels.dtype), labels)
        return names, labels.astype(np.int32, copy=False)


@steps.label_sums.on("cuda")
def label_sums(data: DeviceSource, labels: PerRow, k: int) -> LabelSums:
    def terms(block: Block) -> tuple[DeviceArray, DeviceArray]:
        return block.rows, block_part(labels, block, np.int32)

    sums = LabelPass(data, k, data.n_features, terms).table()
    return LabelSums(sums[:, -1], sums[:, :-1])


@steps.label_scatter.on("cuda")
def label_scatter(data: DeviceSource, labels: PerRow, centers: np.ndarray) -> Scatter:
    points = runtime.upload(centers)
    sums = LabelPass(data, len(centers), 2, lambda block: _own_distances(block, labels, points)).table()
    return Scatter(sums[:, 0], sums[:, 1])


@steps.outermost.on("cuda")
def outermost(data: DeviceSource, labels: PerRow, centers: np.ndarray, counts: np.ndarray) -> Outermost:
    points = runtime.upload(centers)

    def candidates(block: Block) -> Outermost:
        distances = runtime.download(_own_distances(block, labels, points)[0][:, 0])
        return Outermost(counts, [(data.to_host(labels[block.span]), distances)])

    return reduce(Outermost.merge, map(candidates, data.blocks(bytes_per_row=ROW_TERM_BYTES)))


@steps.column_bounds.on("cuda")
def column_bounds(data: DeviceSource, labels: PerRow, skipped: int) -> Extent:
    d, range_rows = data.n_features, max(64, ceil_div(data.n_rows, _MOST_RANGES))

    def bounds(block: Block) -> Extent:
        found = runtime.empty((ceil_div(block.size, range_rows), 2, d), np.float64)
        rows = {"rows": block.rows, "labels": block_part(labels, block, np.int32), "n": block.size, "d": d}
        launch, grid = KEPT_BOUNDS[data.space.dtype], ceil_div(len(found) * d, _THREADS)
        launch(grid, _THREADS, **rows, skipped=skipped, range_rows=range_rows, bounds=found)
        low, high = runtime.download(found).swapaxes(0, 1)
        return Extent(low.min(axis=0), high.max(axis=0))

    return reduce(Extent.merge, map(bounds, data.blocks(bytes_per_row=4 + d)))


@steps.membership_sums.on("cuda")
def membership_sums(data: DeviceSource, memberships: PerRow, tolerance: float) -> MembershipSums:
    k, dtype, bad = memberships.shape[1], working_dtype(memberships.dtype), runtime.zeros(1, np.uint64)
    are_the_rows = memberships is data.values and data.space.keeps_values

    def crispness(block: Block) -> tuple[DeviceArray, DeviceArray]:
        shares = block.rows if are_the_rows else block_part(memberships, block, dtype)
        out, lanes = runtime.empty((block.size, 2), dtype), _lanes(k)
        rows = {"memberships": shares, "first": block.start, "n": block.size, "k": k, "lanes": lanes}
        grid = ceil_div(block.size * lanes, _THREADS)
        CRISPNESS[dtype](grid, _THREADS, **rows, tolerance=tolerance, out=out, bad=bad)
        return out, runtime.zeros(block.size, np.int32)

    square, entropy, _ = LabelPass(data, 1, 2, crispness, 2 * k * dtype.itemsize).table()[0].tolist()
    key = runtime.download(bad)[0]
    return MembershipSums(square, entropy, data.first_row + int(~key) if key else None)


@steps.fuzzy_scatter.on("cuda")
def fuzzy_scatter(data: DeviceSource, memberships: PerRow, centers: np.ndarray, m: float) -> FuzzyScatter:
    scatter = _FuzzyScatterPass(data, memberships, m)
    scatter.run(_split(centers.T, data.space.dtype))
    return FuzzyScatter(*scatter.totals().reshape(2, -1))


@pairs.pair_summary.on("cuda")
def pair_summary(
    data: DeviceSource, order: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
) -> PairSummary:
    n, d, dtype = len(order), data.n_features, data.space.dtype
    width = 0 if kind == Distance.MANHATTAN else runtime.point_width(d)
    if width:
        launch, threads = SUMMARISE_POINTS[dtype, width, extremes], SIZES.PAIR_THREADS
        block_rows = (
            threads * SIZES.POINT_ROWS // (1 if width * dtype.itemsize <= SIZES.PAIR_POINT_BYTES else 2)
        )
    else:
        launch, threads = SUMMARISE_TILES[dtype, metric_of(kind)], THREADS
        block_rows = SIZES.WIDE_TILE_BYTES // dtype.itemsize
    inputs = {"rows": data.gather(order), "ends": runtime.upload(ends, np.int64), "n": n, "d": d}
    per_row, least = runtime.zeros((3, n), dtype), runtime.zeros(len(ends) + 1, np.uint64)
    outputs = {
        "per_row": per_row,
        "carried": runtime.empty((3, n), dtype),
        "least": least if extremes else None,
    }
    inputs |= {"k": len(ends), "root": kind == Distance.EUCLIDEAN}
    # On this scale a column has the length 1, and the end of a cluster has its own.
    marks, work = ends + _CLOSING_COLUMNS * np.arange(1, len(ends) + 1), block_rows * (2 * (width or d) + 8)

    def column_at(mark: int) -> int:
        cluster = min(int(np.searchsorted(marks, mark, side="right")), len(ends) - 1)
        return min(mark - _CLOSING_COLUMNS * cluster, int(ends[cluster]))

    for grid, part in sliced_launches(data, ceil_div(n, block_rows), int(marks[-1]), work, _CLOSING_COLUMNS):
        part |= {end: column_at(part[end]) for end in ("from", "to")}
        if part["from"] < part["to"]:
            launch(
                grid,
                threads,
                **inputs,
                **outputs,
                **part,
                cluster=np.searchsorted(ends, part["from"], "right"),
            )
    own, other, reach = runtime.download(per_row).astype(np.float64)
    least = (~runtime.download(least)).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    if extremes and kind == Distance.EUCLIDEAN:
        reach, least = np.sqrt(reach), np.sqrt(least)
    if not extremes:
        return PairSummary(own, other, reach[:0], least[:0], math.inf)
    return PairSummary(own[: n * means], other[: n * means], reach, least[:-1], float(least[-1]))


class _FuzzyScatterPass(Pass):
    """Each cluster's Σ u^m, then each one's Σ u^m ‖x − v‖²."""

    sweeps = 16

    def __init__(self, data: DeviceSource, memberships: PerRow, m: float) -> None:
        super().__init__(data, 1, memberships.shape[1], 2 * memberships.shape[1])
        self.memberships, self.m, self.shares_dtype = memberships, float(m), working_dtype(memberships.dtype)
        self.scratch_per_row = 2 * self.k * self.shares_dtype.itemsize

    def add(self, block: Block, batch: DeviceArray, status: None) -> None:
        """`batch` is the (d, k) centres, split in two."""
        shares, range_rows = block_part(self.memberships, block, self.shares_dtype), self.ranges.rows
        partials = self.partials[0, block.start // range_rows :]
        rows = {"rows": block.rows, "memberships": shares, "n": block.size, "d": self.data.n_features}
        sums = {"centers": batch, "k": self.k, "m": self.m, "range_rows": range_rows, "partials": partials}
        n_blocks = ceil_div(ceil_div(block.size, range_rows) * self.k, _THREADS)
        # A thread waits for each load, so its block takes far longer than its instructions do.
        work = _THREADS * (_LOAD_WORK * self.data.n_features + 200)
        for grid, part in sliced_launches(self.data, n_blocks, min(range_rows, block.size), work):
            FUZZY_SCATTER[self.dtype, self.shares_dtype](grid, _THREADS, **rows, **sums, **part)


def _split(centers: np.ndarray, dtype: np.dtype) -> DeviceArray:
    """Upload float64 centres as pairs in the working dtype: each value rounded, and what that left out."""
    rounded = centers.astype(dtype)
    return runtime.upload(np.stack([rounded, (centers - rounded).astype(dtype)], axis=-1))


def _lanes(columns: int) -> int:
    """Return how many threads share a row."""
    return min(32, 1 << (columns // 4).bit_length())


def _own_distances(block: Block, labels: PerRow, centers: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return each row's distance to its own centre with its square, and the block's labels."""
    (n, d), codes = block.rows.shape, block_part(labels, block, np.int32)
    out, lanes = runtime.empty((n, 2), np.float64), _lanes(d)
    rows = {"rows": block.rows, "labels": codes, "centers": centers, "n": n, "d": d}
    OWN_DISTANCES[block.rows.dtype](ceil_div(n * lanes, _THREADS), _THREADS, **rows, lanes=lanes, out=out)
    return out, codes
