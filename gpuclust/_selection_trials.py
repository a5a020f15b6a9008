"""How `BestK` fits each kind of estimator at one k after another, on rows that were opened once."""

from typing import Any

import numpy as np
from sklearn.base import clone

from gpuclust._progress import silent
from gpuclust.algorithms.indices.partitions import Labelling
from gpuclust.algorithms.kmeans.warm_starts import warm_start
from gpuclust.algorithms.selection.rows import SearchRows, Trial
from gpuclust.algorithms.selection.search import ALWAYS_TRIED, WIDENING
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import label_rows
from gpuclust.host.sparse_axes import SparseAxes
from gpuclust.inputs.labels import read_labels
from gpuclust.inputs.parameters import check_seed


class Trials:
    """Fits any clusterer with ``n_clusters``, through its own `fit`. Any seed it has is an integer."""

    objective = "sse"
    """What the elbow is sought in."""

    def __init__(self, estimator: Any, rows: SearchRows, X: Any) -> None:
        """`X` is the same rows, as the user holds them."""
        self.estimator, self.rows, self.data, self.X = estimator, rows, rows.clustered, X

    def at(self, k: int) -> Any:
        """Return the unfitted estimator for `k` clusters."""
        return clone(self.estimator).set_params(n_clusters=k)

    def fit(self, k: int) -> Trial:
        """Cluster the search's rows."""
        # By scikit-learn's convention −1 is noise, and so not one of the k clusters.
        return Trial(k, read_labels(self.at(k).fit_predict(self.X), self.data, ignore_label=-1))

    def fit_winner(self, k: int, data: Source, X: Any) -> Any:
        """Return the estimator fitted on all rows. If all were searched, its labels are those scored."""
        return self.at(k).fit(X)


class CenterTrials(Trials):
    """Fits a `CenterClusterer` to opened rows, which saves checks and keeps no per-row result."""

    def __init__(self, estimator: Any, rows: SearchRows, sweep: bool, winner: Any = None) -> None:
        """If the plan allows, each k starts from the nearest solved one. A `sweep` does so only past 15.

        A `winner` is an estimator for the last fit, if that is to be set up otherwise than the trials.
        """
        super().__init__(estimator, rows, None)
        self.streams = check_seed(estimator.random_state)
        self.training = estimator._training_rows(self.data, self.streams)
        self.plan = estimator._plan_for(self.data)
        self.objective, self.sweep, self.winner = self.plan.objective, sweep, winner
        self.starts: dict[int, np.ndarray] = {}
        self.solved: dict[int, np.ndarray] = {}

    def fit(self, k: int) -> Trial:
        start = None
        close = not self.sweep or ALWAYS_TRIED < k <= WIDENING * max(self.solved, default=0)
        if self.plan.allows_warm_starts and self.solved and close:
            start = warm_start(self.training, k, self.solved, self.streams.rng("warm start", k))
        found = self.estimator._solve(self.training, k, self.plan.for_trial(start), self.streams, silent)
        found.run.release()
        self.starts[k], self.solved[k] = found.run.paths[found.start][0], found.centers
        return Trial(k, Labelling(self.data.run(label_rows, found.centers), k), found.centers, found.m)

    def fit_winner(self, k: int, data: Source, X: Any) -> Any:
        if self.winner is not None:
            return clone(self.winner).set_params(n_clusters=k)._fit_opened(data, self.winner._plan_for(data))
        plan = self.plan
        if isinstance(projection := self.rows.projection, SparseAxes):
            pass  # they leave out most of each centre, so the winner is a fresh fit
        elif k in self.solved and projection:
            plan = plan.for_trial(data.space.centers_from_means(projection.invert(self.solved[k])))
        elif k in self.solved:
            plan = plan.for_winner(self.starts[k], self.solved[k], same_rows=data is self.data)
        return self.at(k)._fit_opened(data, plan)
