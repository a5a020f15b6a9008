"""The table of a search: the recorded indices of the clustering at each k."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import or_
from typing import Any

import numpy as np

from gpuclust.algorithms.indices.formulas import INDICES, silhouette
from gpuclust.algorithms.indices.partitions import Labelling, Memberships, Need, Pairs, Partition, hardened
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import label_rows
from gpuclust.backends.steps.fuzzy import fuzzy_memberships, fuzzy_sums

SILHOUETTE_ROWS = 10_000
SILHOUETTE_ROWS_A_CLUSTER = 10


@dataclass(frozen=True)
class Trial:
    """One clustering of the search's rows."""

    k: int
    labelling: Labelling
    centers: np.ndarray | None = None
    """Working centres, if each row belongs to the nearest."""
    m: float | None = None


class Scoreboard:
    """Scores trials. The indices of one trial share their passes over the rows."""

    def __init__(
        self,
        data: Source,
        names: Sequence[str],
        asked: Collection[str],
        most_clusters: int,
        rng: np.random.Generator,
    ) -> None:
        """Record `names`. Unless one of the `asked` ones needs all pairs, silhouettes use a fixed sample."""
        self.data, self.names = data, names
        self.needs = reduce(or_, (INDICES[name].needs for name in names))
        self.rows: dict[int, dict[str, float]] = {}
        self.sampled: np.ndarray | None = None
        size = min(max(SILHOUETTE_ROWS, SILHOUETTE_ROWS_A_CLUSTER * most_clusters), data.most_gathered)
        if size < data.n_rows and not any(INDICES[name].needs & Need.PAIRS for name in asked):
            self.sampled = data.choose_rows(size, rng)

    @cached_property
    def pair_data(self) -> Source:
        """The rows whose pairs are compared."""
        return self.data.gathered() if self.sampled is None else self.data.subset(self.sampled)

    def record(self, trial: Trial, objective: str) -> None:
        """Add a row. Its indices are NaN if the trial has fewer than k distinct clusters, or 1, or n."""
        hard = Partition(self.data, trial.labelling)
        feasible = 1 < trial.k <= hard.k < hard.n and bool(hard.gaps.nearest.all())
        row = self.rows[trial.k] = dict.fromkeys(["objective", *self.names], np.nan)
        if trial.centers is not None and trial.m is not None:
            row["objective"] = self.data.space.cost(
                self.data.run(fuzzy_sums, trial.centers[None], trial.m).objective[0]
            )
        else:
            row["objective"] = INDICES[objective].formula(hard)
        parts: dict[str, Callable[[], Any]] = {
            "hard": lambda: hard,
            "pairs": cache(lambda: self._pairs(trial, self.needs)),
            "fuzzy": cache(lambda: self._memberships(trial)),
            "leads": lambda: hardened(self.data.to_host(parts["fuzzy"]().values))[1],
        }
        for name in self.names if feasible else ():
            index = INDICES[name]
            if "pairs" in index.reads and parts["pairs"]().k < 2:
                row[name] = 0.0  # all but one of the clusters are too small to be in the silhouette's sample
            else:
                row[name] = index.formula(*(parts[part]() for part in index.reads))

    def silhouette_of(self, k: int, trial: Callable[[], Trial]) -> float:
        """Return the silhouette at `k`. The `trial` is made only if that was not recorded."""
        if "silhouette" in self.names:
            return self.rows[k]["silhouette"]
        pairs = self._pairs(trial(), Need.PAIR_MEANS)
        return silhouette(pairs) if pairs.k > 1 else 0.0

    def table(self) -> dict[str, np.ndarray]:
        """Return the columns, by ascending k."""
        ks = sorted(self.rows)
        return {"k": np.array(ks)} | {
            name: np.array([self.rows[k][name] for k in ks]) for name in self.rows[ks[0]]
        }

    def _pairs(self, trial: Trial, needs: Need) -> Pairs:
        labelling, rows = trial.labelling, self.pair_data
        if rows is not self.data and trial.centers is not None:
            labelling = Labelling(rows.run(label_rows, trial.centers), trial.k)
        elif self.sampled is not None:
            labelling = Labelling(
                self.data.to_host(labelling.codes)[self.sampled], labelling.n_codes, labelling.ignored
            )
        return Pairs(rows, labelling, needs)

    def _memberships(self, trial: Trial) -> Memberships:
        assert trial.centers is not None and trial.m is not None
        fuzzy = Memberships(self.data, self.data.run(fuzzy_memberships, trial.centers, trial.m))
        return fuzzy.about(self.data.space.centers_to_user(trial.centers), trial.m)
