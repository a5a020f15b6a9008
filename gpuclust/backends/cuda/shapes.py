"""How a pass against the centres is laid out. It depends on the data's shape alone, never on the GPU."""

import math
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

from gpuclust.backends.cuda.runtime import SHARED_BYTES, ceil_div, point_width, source_of

_DECLARED = re.findall(r"^constexpr int (\w+) = (\d+);", source_of("sizes.cuh"), re.MULTILINE)
SIZES = SimpleNamespace(**{name: int(number) for name, number in _DECLARED})
"""The constants of ``kernels/sizes.cuh``."""
THREADS, WARP = SIZES.TILE_THREADS, SIZES.WARP
TILES = (SIZES.WIDE_TILE, SIZES.NARROW_TILE)
POINTS = (2, 4, 8, 16)
MOST_RANGES = 528
"""Four blocks for each of an H100's 132 multiprocessors."""

_NARROW_CENTERS = 32
_LEAST_PARTIAL_BYTES, _MOST_PARTIAL_BYTES = 1 << 25, 1 << 29


@dataclass(frozen=True)
class Shape:
    """A block's layout, as in ``kernels/shapes.cuh``."""

    code: int
    rows: int
    """Rows that a block handles at a time."""
    columns: int
    """Centres that it handles at a time."""
    staging_bytes: int

    @classmethod
    def tile(cls, n_columns: int, itemsize: int) -> Self:
        """Return the tile that suits this many centres."""
        code, rows, columns = SIZES.WIDE_TILE, SIZES.WIDE_TILE_BYTES // itemsize, SIZES.WIDE_TILE_COLUMNS
        if n_columns <= _NARROW_CENTERS:
            code, rows, columns = SIZES.NARROW_TILE, SIZES.NARROW_TILE_ROWS, SIZES.NARROW_TILE_COLUMNS
        return cls(code, rows, columns, SIZES.TILE_DEPTH * (rows + columns + 8) * itemsize)

    @classmethod
    def of(cls, n_features: int, k: int, itemsize: int) -> Self:
        """Return points in registers for few features, else a tile."""
        width = point_width(n_features)
        if not width:
            return cls.tile(k, itemsize)
        held = min(SIZES.POINT_ROWS, SIZES.POINT_HELD_BYTES // (width * itemsize))
        return cls(width, THREADS * held, 1, SIZES.POINT_STAGING_BYTES)

    def work_per_row(self, n_features: int, k: int) -> float:
        """Return about how many instructions a row's distances take."""
        return ceil_div(k, self.columns) * self.columns * (2.0 * n_features + 3)


@dataclass(frozen=True)
class Ranges:
    """The rows, cut so that each block writes one partial sum."""

    rows: int
    count: int

    @classmethod
    def of(
        cls, n_rows: int, row_bytes: int, width: int, multiple: int, share: int = 2, most_rows: int = 1 << 30
    ) -> Self:
        """Cut at multiples of a tile, into as many ranges as their `width` float64 sums each allow.

        Those sums may take one part in `share` of the rows' memory, and more to keep within `most_rows`.
        """
        n_bytes = n_rows * row_bytes
        affordable = min(max(n_bytes // share, _LEAST_PARTIAL_BYTES), _MOST_PARTIAL_BYTES) // (8 * width)
        # Streaming holds one range and all the sums. Together they are least at this count.
        balanced = math.isqrt(n_bytes // (8 * width))
        most = min(max(affordable, balanced, 1), MOST_RANGES)
        rows = min(ceil_div(n_rows, most * multiple), max(1, most_rows // multiple)) * multiple
        return cls(rows, ceil_div(n_rows, rows))


@dataclass(frozen=True)
class Table:
    """The layout of a `LabelTable` of ``kernels/label_table.cuh``."""

    groups: int
    pitch: int
    shared: int
    """Its bytes."""

    @classmethod
    def fitting(cls, k: int, n_features: int, weighted: bool, used_bytes: int) -> Self | None:
        """Return the widest table that fits beside `used_bytes` of shared memory, if any does."""
        width, most = n_features + weighted, (SHARED_BYTES - used_bytes - 4 * (k + 1)) // (8 * k)
        if width > most:
            return None
        # With a pitch that is a multiple of 16, a column stays in its bank whatever the label.
        groups = max(1, min(most - most % 16 or most, THREADS) // width)
        pitch = groups * width if groups == 1 or most < 16 else ceil_div(groups * width, 16) * 16
        return cls(groups, pitch, 8 * k * pitch + 4 * (k + 1))


def lanes_for(count: int) -> int:
    """Return how many threads of a warp share `count` values: a power of two."""
    return min(WARP, 1 << (count - 1).bit_length())
