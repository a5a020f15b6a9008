"""All pairs of rows, reduced by cluster, with each distance computed once.

The rows are sorted by cluster and cut into bands: whole small clusters, or a piece of one large cluster.
A band meets itself and all later rows. Reducing across, its own rows learn of every cluster from the band on.
Reducing down, the later rows learn of the band's clusters. Bands are merged in order, so no bit depends
on the threads, and a cluster's running sums are closed as soon as its last piece is in, so memory is linear.
"""

from dataclasses import dataclass

import numpy as np

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.index_records import PairSummary
from gpuclust.backends.space import Distance
from gpuclust.backends.step import Step
from gpuclust.backends.steps.distances import block_distances
from gpuclust.host.threads import fold, split_rows


@dataclass(frozen=True)
class Band:
    """Rows `start` to `stop`, which belong to clusters `first` to `last`, inclusive."""

    start: int
    stop: int
    first: int
    last: int


def cut_bands(ends: np.ndarray, most: int) -> list[Band]:
    """Cut the clusters into bands of at most about `most` rows."""
    bands, start, first = [], 0, 0
    while first < len(ends):
        last = max(first, int(np.searchsorted(ends, start + most, side="right")) - 1)
        pieces = split_rows(int(ends[last]) - start, most)
        bands += [Band(start + piece.start, start + piece.stop, first, last) for piece in pieces]
        start, first = int(ends[last]), last + 1
    return bands


class PairReduction:
    """One reduction of rows that are sorted by cluster."""

    def __init__(
        self, rows: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
    ) -> None:
        self.rows, self.ends, self.kind, self.means, self.extremes = rows, ends, kind, means, extremes
        self.sizes = np.diff(ends, prepend=0)
        self.bands = cut_bands(ends, self.band_rows())

    def band_rows(self) -> int:
        """Return the most rows in a band."""
        return 384

    def run(self) -> PairSummary:
        """Reduce all bands."""

        def merge(
            earlier: tuple[Band, PairSummary], later: tuple[Band, PairSummary]
        ) -> tuple[Band, PairSummary]:
            (done, whole), (band, part) = earlier, later
            if band.first > done.last:
                self.close(whole, done.last, done.stop)
            after = slice(band.start, None)
            np.add(whole.own[after], part.own, out=whole.own[after])
            np.minimum(whole.other[after], part.other, out=whole.other[after])
            np.maximum(whole.reach[after], part.reach, out=whole.reach[after])
            np.minimum(whole.enclosure, part.enclosure, out=whole.enclosure)
            whole.gap = min(whole.gap, part.gap)
            return band, whole

        return fold(lambda band: (band, self.reduce(band)), self.bands, merge)[1]

    def close(self, whole: PairSummary, cluster: int, end: int) -> None:
        """Fold the later rows' sums and maxima for a finished cluster into their results, and reset them."""
        np.minimum(whole.other[end:], whole.own[end:] / self.sizes[cluster], out=whole.other[end:])
        if self.extremes:
            whole.enclosure[cluster] = min(whole.enclosure[cluster], whole.reach[end:].min())
        whole.own[end:], whole.reach[end:] = 0, 0

    def blank(self, band: Band) -> PairSummary:
        """Return the summary of no pairs, for the rows from a band on."""
        count = int(self.ends[-1]) - band.start
        means, extremes = count * self.means, count * self.extremes
        enclosure = np.full(len(self.ends) * self.extremes, np.inf)
        return PairSummary(np.zeros(means), np.full(means, np.inf), np.zeros(extremes), enclosure, np.inf)

    def reduce(self, band: Band) -> PairSummary:
        """Return what the rows from a band on learn from its pairs.

        For the rows after the band, `own` and `reach` refer to the band's last cluster, which is left open.
        """
        part, height = self.blank(band), band.stop - band.start
        labels = np.searchsorted(self.ends, np.arange(band.start, band.stop), side="right")
        open_sum, open_reach = np.zeros((2, height, 1))
        for later in self.bands[self.bands.index(band) :]:
            tile = block_distances(
                self.rows[band.start : band.stop], self.rows[later.start : later.stop], self.kind
            )
            clusters = slice(later.first, later.last + 1)
            is_own = labels[:, None] == np.arange(later.first, later.last + 1)
            if self.means:
                open_sum = open_sum + self._by_cluster(np.add, tile, later, 1)
            if self.extremes:
                open_reach = np.maximum(open_reach, self._by_cluster(np.maximum, tile, later, 1))
                nearest = self._by_cluster(np.minimum, tile, later, 1)
                part.gap = min(part.gap, nearest.min(where=~is_own, initial=np.inf))
            if later is not band:
                self._reduce_down(part, tile, band, slice(later.start - band.start, later.stop - band.start))
            if later.stop < self.ends[later.last]:
                continue
            if self.means:
                part.own[:height] += open_sum.sum(axis=1, where=is_own)
                least = np.where(is_own, np.inf, open_sum / self.sizes[clusters]).min(axis=1)
                np.minimum(part.other[:height], least, out=part.other[:height])
            if self.extremes:
                part.reach[:height] += open_reach.sum(axis=1, where=is_own)
                part.enclosure[clusters] = np.where(is_own, np.inf, open_reach).min(axis=0)
            open_sum, open_reach = np.zeros((2, height, 1))
        return part

    def _reduce_down(self, part: PairSummary, tile: np.ndarray, band: Band, columns: slice) -> None:
        closed = slice(band.first, band.last)
        if self.means:
            sums = self._by_cluster(np.add, tile, band, 0)
            part.own[columns] = sums[-1]
            part.other[columns] = (sums[:-1] / self.sizes[closed, None]).min(axis=0, initial=np.inf)
        if self.extremes:
            reaches = self._by_cluster(np.maximum, tile, band, 0)
            part.reach[columns] = reaches[-1]
            np.minimum(part.enclosure[closed], reaches[:-1].min(axis=1), out=part.enclosure[closed])

    def _by_cluster(self, operation: np.ufunc, tile: np.ndarray, band: Band, axis: int) -> np.ndarray:
        """Reduce the axis of a tile that runs over a band, to one entry for each of the band's clusters."""
        if band.first == band.last:
            return operation.reduce(tile, axis=axis, keepdims=True)
        return operation.reduceat(tile, np.append(0, self.ends[band.first : band.last] - band.start), axis)


@Step
def pair_summary(
    data: DenseSource, order: np.ndarray, ends: np.ndarray, kind: Distance, means: bool, extremes: bool
) -> PairSummary:
    """Reduce all pairs of the rows at positions `order`, in memory linear in their number.

    Cluster j is ``order[ends[j - 1]:ends[j]]``. There are at least two, none is empty, and the small ones
    come first. Per-row results follow `order`.
    """
    return PairReduction(data.take(order), ends, kind, means, extremes).run()
