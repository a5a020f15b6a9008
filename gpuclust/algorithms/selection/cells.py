"""Rounded values as the cells that they stand for.

Every index rewards a cluster of identical values, and every lattice has gaps. Spreading each value over its
cell removes both, and leaves the gaps that are wider than a cell.
"""

import numpy as np

from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS, Space

PROBED_ROWS = 2_000
"""A column whose values seldom repeat in this many rows has cells that are finer than any cluster."""
GAP_TOLERANCE = 1.005
"""Gaps within this ratio are one step: wider than float32's rounding, too narrow to be met by chance."""
LATTICE_SHARE = 0.25
"""The share of a column's gaps that must be one step. The others span empty cells, or meet imputed values."""
FEW_LEVELS = 3
"""Any two values lie on a grid, and three round numbers often do."""
MANY_ROWS = 10
"""A cell that expects this many rows is not empty by chance."""


class Cells:
    """The rounded columns of a source, and the widths of their cells."""

    def __init__(self, data: Source, rng: np.random.Generator) -> None:
        self.data = self._given = data
        self._cells, self.columns = {}, np.empty(0, np.intp)
        if data.is_large_and_sparse:
            return  # spreading the zeros would make the rows dense
        if data.space.metric in ROW_METRICS and not data.is_working:
            # Normalising a row moves its values off their grid, so read them as they were given.
            self._given = data.reopened().prepare(Space(np.dtype(np.float64), data.n_features))
        probe = self._given.take(data.choose_rows(min(PROBED_ROWS, data.most_gathered), rng))
        ordered = np.sort(np.ascontiguousarray(probe.T))
        first = np.pad(ordered[:, 1:] > ordered[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        counts = first.sum(axis=1)
        exact = counts.max() <= FEW_LEVELS and _are_repeated_points(probe)
        for column in () if exact else np.flatnonzero(2 * counts <= len(probe)):
            levels = ordered[column, first[column]]
            if (widths := cell_widths(levels)) is not None:
                self._cells[column] = levels, widths
        self.columns = np.array(list(self._cells), np.intp)

    def spread(self, positions: np.ndarray, rng: np.random.Generator, blur: bool = False) -> np.ndarray:
        """Return some working rows on the host, with each rounded value drawn uniformly from its cell.

        A column that is nearly constant is spread no more, for its variance, than a fair coin is. Otherwise
        the noise of many rare flags would drown the data. `blur` adds a whole cell of noise to every rounded
        column, which interpolates the density between cells, so that no step of it looks like a valley.
        """
        rows = self._given.take(positions)
        for column, (levels, widths) in self._cells.items():
            values = rows[:, column].astype(np.float64)
            width = widths[0] if len(widths) == 1 else np.interp(values, levels, widths)
            noise = rng.random((2, len(rows))) - 0.5
            rows[:, column] = (
                values
                + np.minimum(width, 2 * widths[0] * (values / widths[0]).std()) * noise[0]
                + blur * width * noise[1]
            )
        return rows if self._given is self.data else self.data.space.rows_to_working(rows)


def _are_repeated_points(rows: np.ndarray) -> bool:
    """Return whether every row is common, and yet combinations of the columns' values are plainly missing."""
    points, copies = np.unique(rows, axis=0, return_counts=True)
    if copies.min() < MANY_ROWS:
        return False
    expected = np.prod([(column == column[:, None]) @ copies / len(rows) for column in points.T], axis=0)
    return bool(len(rows) * (1 - expected.sum()) >= MANY_ROWS)


def cell_widths(levels: np.ndarray) -> np.ndarray | None:
    """Return the width of the cells of ascending distinct values, one or one each, or None if not rounded."""
    gaps = np.diff(levels.astype(np.float64))
    if len(gaps) < 2:
        return gaps if len(gaps) else None
    steps = np.sort(gaps)
    matches = np.searchsorted(steps, steps * GAP_TOLERANCE) - np.arange(len(steps))
    if matches.max() >= max(2, LATTICE_SHARE * len(steps)):
        return steps[[matches.argmax()]]
    # The logarithms or roots of counts: the first gaps shrink, and ever more slowly.
    if len(gaps) >= 4 and (np.diff([1 / 3, *(gaps[1:4] / gaps[:3]), 1]) > 0).all():
        return np.minimum.accumulate(np.r_[gaps[0], gaps])  # a gap wider than the last spans empty cells
    return None
