"""Cuts long work into short launches. Windows ends a launch after 2 seconds on a GPU with a display.

A launch lasts as long as its blocks take together, or as its longest block, so both are bounded.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.source import DeviceSource

BLOCK_WORK = runtime.WORK_PER_MULTIPROCESSOR / 10
"""float32 instructions of one block. With ten blocks a multiprocessor, the last ones leave little idle."""
MOST_BUDGET = 10**9
"""Of a block that counts its work, and of one step of that work. The kernels count in 32 bits."""
_GRID_LIMITS = 2**31 - 1, 65_535, 65_535


def slice_length(dtype: np.dtype, work_each: float, multiple: int = 1) -> int:
    """Return how many items one block may walk through in a launch."""
    work = work_each * (runtime.GAMING_SLOWDOWN if dtype.itemsize == 8 else 1)
    return multiple * max(1, int(BLOCK_WORK / work / multiple))


def slices(data: DeviceSource, length: int, work_each: float, multiple: int = 1) -> Iterator[range]:
    """Cut what each block has to walk through, with waits between. The cut depends on the shape alone."""
    step = slice_length(data.space.dtype, work_each, multiple)
    for first in range(0, length, step):
        if first:
            runtime.wait()
        yield range(first, min(first + step, length))


def sub_grids(launch_work: float, work: float, *grid: int) -> Iterator[tuple[range, ...]]:
    """Cut a grid of blocks with this much `work` each, with waits between. Yield a range a dimension."""
    # Each multiprocessor gets as many blocks as the others, and at least the two that it runs side by side.
    count, steps = runtime.multiprocessors(), []
    most = count * max(2, math.ceil(launch_work / work / count))
    for size, limit in zip(grid, _GRID_LIMITS, strict=False):
        steps.append(min(size, most, limit))
        most //= steps[-1]
    cuts = [
        [range(at, min(at + step, size)) for at in range(0, size, step)]
        for size, step in zip(grid, steps, strict=True)
    ]
    for number, part in enumerate(itertools.product(*cuts)):
        if number:
            runtime.wait()
        yield part


def sliced_launches(
    data: DeviceSource, n_blocks: int, length: int, work_each: float, multiple: int = 1
) -> Iterator[tuple[int, dict[str, int]]]:
    """For blocks that each walk through `length` items: yield each launch's grid and its part."""
    for items in slices(data, length, work_each, multiple):
        for (blocks,) in sub_grids(data.work_per_wait, work_each * len(items), n_blocks):
            yield len(blocks), {"first_block": blocks.start, "from": items.start, "to": items.stop}


def run_until_finished(
    data: DeviceSource, n_blocks: int, expected: float, launch: Callable[..., None]
) -> None:
    """Launch blocks that pause once they have spent a budget, again and again until none has work left.

    They do about `expected` instructions each. Where they pause changes no result.
    """
    # Eight blocks a multiprocessor keep it busy.
    most = min(data.work_per_wait / (8 * runtime.multiprocessors()), MOST_BUDGET)
    progress = runtime.zeros(n_blocks, np.int32)
    unfinished: Any = None
    while n_blocks:
        for (part,) in sub_grids(data.work_per_wait, min(expected, most), n_blocks):
            budget = int(min(data.work_per_wait / len(part), most))
            launch(len(part), blocks=unfinished, first_block=part.start, progress=progress, budget=budget)
        unfinished = np.flatnonzero(progress >= 0)
        n_blocks, expected = len(unfinished), 4 * expected
