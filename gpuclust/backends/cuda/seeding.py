"""The steps that draw rows by their cost, on a GPU: the host code of ``seeding.cu``."""

from functools import partial

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.centers import BATCH_BYTES, assigned_blocks
from gpuclust.backends.cuda.passes import MOST_STARTS
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS
from gpuclust.backends.cuda.source import Block, DeviceSource
from gpuclust.backends.records import DrawnRows
from gpuclust.backends.steps import seeding as steps

SEED_PLUS_PLUS = Kernel("seeding.cu", "seed_plus_plus", FLOATS)
DRAW_ROWS = Kernel("seeding.cu", "draw_rows", FLOATS)


@steps.draw_rows.on("cuda")
def draw_rows(
    data: DeviceSource, centers: np.ndarray, slope: float, floor: np.ndarray, seed: int
) -> DrawnRows:
    rule = {"slope": slope, "floors": runtime.upload(floor, np.float64), "seed": seed}

    def of_block(block: Block, labels: DeviceArray, costs: DeviceArray) -> np.ndarray:
        count, drawn = runtime.zeros(1, np.uint64), runtime.empty((block.size, 2), np.float64)
        rows = {"costs": costs, "weights": block.weights, "n": block.size, "labels": labels}
        out = {"first_row": data.first_row + block.start, "count": count, "drawn": drawn}
        DRAW_ROWS[costs.dtype](ceil_div(block.size, THREADS), THREADS, **rows, **rule, **out)
        return runtime.download(drawn[: int(runtime.download(count)[0])])

    drawn = np.concatenate([of_block(*assigned) for assigned in assigned_blocks(data, centers)])
    drawn = drawn[np.argsort(drawn[:, 0])]
    return DrawnRows(drawn[:, 0].astype(np.int64), drawn[:, 1].copy())


@steps.seed_plus_plus.on("cuda")
def seed_plus_plus(data: DeviceSource, draws: np.ndarray) -> np.ndarray:
    per_start = draws.shape[2] * (data.n_rows + data.n_features) * data.space.dtype.itemsize
    size = min(
        max(1, min(BATCH_BYTES, data.free_bytes(len(draws) * per_start) // 4) // per_start), MOST_STARTS
    )
    return np.concatenate(
        [seed_batch(data, draws[first : first + size]) for first in range(0, len(draws), size)]
    )


def seed_batch(data: DeviceSource, draws: np.ndarray) -> np.ndarray:
    """Seed all the starts together."""
    (starts, k, trials), n, d, dtype = draws.shape, data.n_rows, data.n_features, data.space.dtype
    rows, tile = data.resident, SIZES.NARROW_TILE_ROWS
    state = {"weights": data.whole_weights(), "n": n, "d": d, "trials": trials, "spans": data.spans}
    candidates = state["candidates"] = runtime.empty((starts, trials, d), dtype)
    state["winners"] = runtime.empty(starts, np.int64)
    state["squares"] = runtime.empty((starts, trials, n), dtype)
    state["sums"] = runtime.empty((starts, trials, ceil_div(n, tile)), np.float64)
    positions, chosen = runtime.zeros(starts * trials, np.int64), runtime.empty((starts, k), np.int64)
    state |= {"draws": runtime.upload(draws, np.float64), "k": k, "positions": positions, "chosen": chosen}
    launch, tiles = partial(SEED_PLUS_PLUS[dtype], **state, shared=8 * trials), ceil_div(n, tile)
    row_work = starts * ceil_div(trials, SIZES.NARROW_TILE_COLUMNS) * 64 * (d + 16)
    # Few blocks take as long as those that would fill the GPU.
    steps = int(data.work_per_wait / (row_work * max(n, tile * runtime.multiprocessors() / starts)))
    if rows is not None and (steps := max(steps, data.spans is not None)):
        grid = (min(tiles, ceil_div(2 * runtime.multiprocessors(), starts)), starts)
        for first in range(0, k + 1, steps):
            if first:
                runtime.wait()
            phases = {"begin": 2 * first, "end": 2 * min(first + steps, k + 1)}
            launch(
                grid, THREADS, counters=runtime.zeros(2 * starts, np.int32), **phases, rows=rows, first_row=0
            )
        return runtime.download(chosen)
    launch = partial(launch, counters=None, end=0)
    for phase in range(0, 2 * (k + 1), 2):
        for block in data.blocks(tile, work_per_row=row_work):
            launch(
                (ceil_div(block.size, tile), starts),
                THREADS,
                begin=phase,
                rows=block.rows,
                first_row=block.start,
            )
        launch((1, starts), THREADS, begin=phase + 1, rows=None, first_row=0)
        runtime.upload_into(candidates, data.take(runtime.download(positions)).reshape(starts, trials, d))
    return runtime.download(chosen)
