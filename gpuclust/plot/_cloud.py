"""A sample of the rows, as coloured points."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuclust.plot._clustering import Clustering
from gpuclust.plot._groups import fair_sample
from gpuclust.plot._names import MOST_NAMES, write_names
from gpuclust.plot._plane import choose_plane
from gpuclust.plot._style import counted, dots, footnote, marker_area

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Cloud:
    """A sample of the rows on a plane, in drawing order: shuffled, and with the rarest clusters on top."""

    def __init__(
        self,
        clustering: Clustering,
        features: Any,
        embedding: Any = None,
        strata: Any = None,
        most: int = 0,
        needs_centers: bool = False,
    ) -> None:
        self._groups = groups = clustering.groups
        size = min(clustering.most_rows, most or clustering.most_rows)
        positions = fair_sample(groups.codes if strata is None else strata, size)
        self.plane, points = choose_plane(clustering, positions, features, embedding, needs_centers)
        placed = np.isfinite(points).all(axis=1)
        if not placed.any():
            raise ValueError(f"No row has a finite value for {' and '.join(self.plane.titles)}.")
        self.positions, self.points = positions[placed], points[placed]
        self.codes = groups.codes[self.positions]
        lacking = "" if placed.all() else f"{counted(np.sum(~placed), 'row')} without coordinates"
        self.note = "; ".join(filter(None, (clustering.sampling_note(len(self.positions)), lacking)))
        rare = groups.sizes[self.codes] * (10 * len(groups.names)) < len(groups.codes)
        area = marker_area(len(self.positions))
        self.areas = np.where(rare, max(area, 9), area)
        self.order = np.argsort(rare + np.random.default_rng(0).random(len(self.positions)))
        self.colors = groups.colors[self.codes]

    def draw(self, ax: Axes, paleness: float = 0.0, among: Any = None, **style: Any) -> None:
        """Draw the rows, or those that `among` marks, in their clusters' colours mixed with white."""
        order = self.order if among is None else self.order[among[self.order]]
        colors = self.colors[order]
        dots(ax, self.points[order], c=colors + paleness * (1 - colors), s=self.areas[order], **style)

    def caption(self, ax: Axes, named: Any = None, marks: Any = ()) -> None:
        """Say what is left out, and write the names of the clusters whose codes are `named`."""
        rows = np.isin(self.codes, [] if named is None else named) & (self.codes < self._groups.k)
        too_many = len(np.unique(self.codes[rows])) > MOST_NAMES
        footnote(ax, "; ".join(filter(None, (self.note, f"the {MOST_NAMES} largest named" * too_many))))
        write_names(ax, self.points, np.where(rows, self.codes, -1), self._groups, marks)
