"""Cuts long work into short launches. Windows ends a launch after 2 seconds on a GPU with a display.

A launch lasts as long as its blocks take together, or as its longest block, so both are bounded.
"""

import itertools
import math
from collections.abc import Iterator

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.source import DeviceSource

BLOCK_WORK = 4e9
"""float32 instructions of one block. A multiprocessor of a slow gaming card issues about 1e11 a second."""
_SLOWEST_DOUBLES = 32
"""It is this much slower in float64. Newer ones are 64 times slower, but twice as wide."""
_GRID_LIMITS = 2**31 - 1, 65_535, 65_535


def slices(data: DeviceSource, length: int, work_each: float, multiple: int = 1) -> Iterator[range]:
    """Cut what each block has to walk through, with waits between. The cut depends on the shape alone."""
    work = work_each * (_SLOWEST_DOUBLES if data.space.dtype.itemsize == 8 else 1)
    step = multiple * max(1, int(BLOCK_WORK / work / multiple))
    for first in range(0, length, step):
        if first:
            runtime.wait()
        yield range(first, min(first + step, length))


def sub_grids(data: DeviceSource, work: float, *grid: int) -> Iterator[tuple[range, ...]]:
    """Cut a grid of blocks with this much work each, with waits between. Yield a range for each dimension."""
    # A launch with fewer blocks than fill the GPU would end no sooner.
    most, steps = max(2 * runtime.multiprocessors(), math.ceil(data.work_per_wait / work)), []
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
