"""The rows of a search: those that are clustered, and the same rows as the indices see them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import issparse

from gpuclust.algorithms.indices.partitions import Labelling
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection.cells import Cells
from gpuclust.algorithms.selection.completion import completed
from gpuclust.algorithms.selection.far_groups import with_far_groups
from gpuclust.algorithms.selection.projection import is_wide, projection_of, wrap_points
from gpuclust.algorithms.selection.structure import has_groups
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import label_rows

SEARCH_ROWS, SEARCH_ROWS_A_CLUSTER = 20_000, 40
"""A sample of this size places a centre within a sixth of its cluster's spread."""
PAIR_ROWS, PAIR_ROWS_A_CLUSTER = 5_000, 10
"""The sample whose pairs are compared. Its silhouette costs about as much as a fit."""


def enough_rows(most_clusters: int) -> int:
    """Return the size of a sample that stands for all rows."""
    return max(SEARCH_ROWS, SEARCH_ROWS_A_CLUSTER * int(most_clusters))


@dataclass(frozen=True)
class Trial:
    """One clustering of the search's rows."""

    k: int
    labelling: Labelling
    centers: np.ndarray | None = None
    """Working centres, if each row belongs to the nearest."""
    m: float | None = None


@dataclass
class View:
    """Some or all of the clustered rows, as the indices see them."""

    clustered: Source
    positions: np.ndarray | None
    """Which of them, or None for all."""
    data: Source

    @cached_property
    def _as_clustered(self) -> Source:
        assert self.positions is not None
        return self.clustered.subset(self.positions)

    def labelling(self, trial: Trial) -> Labelling:
        """Return these rows' labels."""
        given = trial.labelling
        if self.positions is None:
            return given
        if trial.centers is not None:  # the labels of all rows may be far away, or not computed yet
            labels = self._as_clustered.run(label_rows, trial.centers)
            return Labelling(self._as_clustered.to_host(labels), trial.k)
        return Labelling(self.clustered.to_host(given.codes)[self.positions], given.n_codes, given.ignored)

    def part(self, positions: np.ndarray) -> "View":
        """Return some of these rows."""
        among_all = positions if self.positions is None else self.positions[positions]
        return View(self.clustered, among_all, self.data.subset(positions))


class SearchRows:
    """At most `size` of the rows of `data`.

    A `representative` sample also has a row of each far group that it missed. With `may_project`, wide rows
    are replaced by their leading principal axes. Rows with nothing to compare are left out.
    """

    def __init__(
        self,
        data: Source,
        size: int,
        most_clusters: int,
        streams: RandomStreams,
        representative: bool = False,
        may_project: bool = False,
    ) -> None:
        self.streams = streams
        some = size < data.n_rows or len(data.void)
        self.chosen = data.choose_rows(size, streams.rng("search rows")) if some else None
        """The positions of the rows in `data`, or None for all."""
        if self.chosen is not None and representative and size < data.n_rows - len(data.void):
            self.chosen = with_far_groups(data, self.chosen, streams.rng("far groups"))
        rows = data if self.chosen is None else data.subset(self.chosen)
        on_host = min(enough_rows(most_clusters), data.most_gathered)
        self.original = rows = rows.gathered() if rows.n_rows <= on_host else rows
        """The rows with all their features."""

        held = rows.choose_rows(on_host, streams.rng("host rows"))
        self._held = held if self.chosen is None else self.chosen[held]
        whole, complete = len(held) == rows.n_rows, rows
        if data.space.gapped:
            values = completed(rows.subset(held).gathered(always=True), streams.child("completion"))
            data = complete = rows.wrap_working_rows(values).prepare(replace(rows.space, gapped=False))
            self._held = held = np.arange(len(held))
        self._cells = Cells(data, streams.rng("probe"))
        self.rounded_columns = self._cells.columns
        self.projection = None
        if may_project and whole and is_wide(rows.n_rows, rows.n_features):
            values = complete.host_rows(held)
            self.projection = projection_of(values, streams.rng("axes"))
            points = self.projection.apply(values)
            if issparse(values) and rows.space.unit_centers:
                # The axes hold a small part of most documents, so those that they hold well would stand out.
                points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), np.finfo(float).tiny)
            rows = complete = wrap_points(rows, points)
        self.clustered = rows
        """The rows to fit."""

        self.scored = View(complete, None if complete is rows else held, complete)
        """The rows for the indices, with missing cells drawn and rounded values spread over their cells."""
        if len(self.rounded_columns):
            positions = None if whole and complete is rows else held
            self.scored = View(complete, positions, complete.wrap_working_rows(self._spread(self._held)))
        size = min(max(PAIR_ROWS, PAIR_ROWS_A_CLUSTER * most_clusters), on_host)
        self._paired = self.scored.data.choose_rows(size, streams.rng("pair rows"))

    @cached_property
    def paired(self) -> View:
        """A part of `scored` that is small enough to compare all pairs of."""
        return self.scored if len(self._paired) == self.scored.data.n_rows else self.scored.part(self._paired)

    def has_groups(self, k: int) -> bool:
        """Return whether valleys part `k` clusters of these rows into at least two groups."""
        if len(self.rounded_columns):
            rows, blurred = (self._spread(self._held[self._paired], blur) for blur in (False, True))
        else:
            rows = blurred = self.scored.data.host_rows(self._paired)
        return has_groups(self.clustered, rows, blurred, k, self.streams.child("structure"))

    def _spread(self, positions: np.ndarray, blur: bool = False) -> np.ndarray:
        rows = self._cells.spread(positions, self.streams.rng("cells"), blur)
        return rows if self.projection is None else self.projection.apply(rows)
