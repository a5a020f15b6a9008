"""The table of a search: the recorded scores of the clustering at each k."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np

from gpuclust.algorithms.indices.formulas import INDICES
from gpuclust.algorithms.indices.partitions import Memberships, Need, Pairs, Partition, hardened
from gpuclust.algorithms.kmeans.solve import OBJECTIVES
from gpuclust.algorithms.selection import search
from gpuclust.algorithms.selection.agreement import NeighborAgreement
from gpuclust.algorithms.selection.gap import GapStatistic
from gpuclust.algorithms.selection.rows import SearchRows, Trial, enough_rows
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.fuzzy import fuzzy_memberships, fuzzy_sums


def compares_pairs(names: Collection[str]) -> bool:
    """Return whether any of these scores is an index on all pairs of rows."""
    return any(INDICES[name].needs & Need.PAIRS for name in names if name in INDICES)


class Scoreboard:
    """Scores trials. The indices of one trial share their passes over the rows."""

    def __init__(
        self, rows: SearchRows, names: Sequence[str], asked: Collection[str], most_clusters: int
    ) -> None:
        """Record `names`. Unless one of the `asked` ones needs all pairs, silhouettes use a fixed sample."""
        self.rows, self.names = rows, names
        self.indices = [name for name in names if name in INDICES]
        self.needs = reduce(or_, (INDICES[name].needs for name in self.indices), Need.CENTERS)
        self.exact_pairs = compares_pairs(asked)
        self.agreement = self.gap = None
        if "neighbor_agreement" in names:
            self.agreement = NeighborAgreement(rows.paired.data, rows.clustered.n_rows)
        if "gap" in names:
            self.gap = GapStatistic(rows.scored.data, enough_rows(most_clusters), rows.streams.child("gap"))
        self.columns = ["objective", *names, *["gap_error"] * ("gap" in names)]
        self.has_groups = False
        self.records: dict[int, dict[str, float]] = {}

    def record(self, trial: Trial, objective: str) -> None:
        """Add a row. Its indices are NaN if the trial has fewer than k distinct clusters, or 1, or n."""
        clustered, scored = self.rows.clustered, self.rows.scored
        row = self.records[trial.k] = dict.fromkeys(self.columns, np.nan)
        gapped = clustered.space.gapped
        hard = (
            Partition(scored.data, scored.labelling(trial))
            if gapped
            else Partition(clustered, trial.labelling)
        )
        if trial.centers is not None and trial.m is not None:
            sums = clustered.run(fuzzy_sums, trial.centers[None], trial.m)
            row["objective"] = clustered.space.cost(sums.objective[0])
        elif trial.centers is not None and gapped:
            costs = clustered.run(cluster_costs, trial.centers[None])
            row["objective"] = clustered.space.cost(OBJECTIVES[objective](costs.cost, costs.weight)[0])
        else:
            row["objective"] = INDICES[objective].formula(hard)
        if not trial.k <= hard.k < hard.n or (hard.k > 1 and not hard.gaps.nearest.all()):
            return
        if scored.data is not hard.data:
            hard = Partition(scored.data, scored.labelling(trial))
        if self.gap:
            row["gap"], row["gap_error"] = self.gap.score(trial.k, hard.within / hard.n)
        if trial.k > 1:
            row |= self._indices(trial, hard)

    def table(self) -> dict[str, np.ndarray]:
        """Return the columns, by ascending k."""
        ks = sorted(self.records)
        return {"k": np.array(ks)} | {
            name: np.array([self.records[k][name] for k in ks]) for name in self.columns
        }

    def promises_more(self, scores: search.Scores, decider: str) -> bool:
        """Return whether a k above those in the table `scores` may be better."""
        k, improving = int(scores["k"][-1]), search.is_improving(scores, decider)
        if self.agreement is None:
            # Most single indices improve without end on one cloud, as its clusters shrink to lone rows.
            self.has_groups = self.has_groups or (improving and self.rows.has_groups(k))
            return improving and self.has_groups
        if np.nanmax(scores["silhouette"], initial=0) >= search.CLEAR_SILHOUETTE:
            return search.is_improving(scores, decider, or_rising=False)
        # No score improves on a grid of many clusters until k comes near their number.
        return improving or k <= self.agreement.count_islands()

    def _indices(self, trial: Trial, hard: Partition) -> dict[str, float]:
        rows = self.rows
        sampled = cache(lambda: rows.paired.labelling(trial))

        def pairs() -> Pairs:
            if self.exact_pairs:
                return Pairs(hard.data, hard.labelling, self.needs)
            return Pairs(rows.paired.data, sampled(), self.needs)

        parts: dict[str, Callable[[], Any]] = {
            "hard": lambda: hard,
            "pairs": cache(pairs),
            "fuzzy": cache(lambda: self._memberships(trial)),
            "leads": lambda: hardened(hard.data.to_host(parts["fuzzy"]().values))[1],
        }
        found = {}
        for name in self.indices:
            index = INDICES[name]
            if "pairs" in index.reads and parts["pairs"]().k < 2:
                found[name] = 0.0  # all but one of the clusters are too small to be in the sample
            else:
                found[name] = index.formula(*(parts[part]() for part in index.reads))
        if self.agreement:
            found["neighbor_agreement"] = self.agreement.score(sampled(), hard.code_sizes)
        return found

    def _memberships(self, trial: Trial) -> Memberships:
        assert trial.centers is not None and trial.m is not None
        data = self.rows.scored.data
        fuzzy = Memberships(data, data.run(fuzzy_memberships, trial.centers, trial.m))
        return fuzzy.about(data.space.centers_to_user(trial.centers), trial.m)
