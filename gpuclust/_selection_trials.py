"""How `BestK` fits each kind of estimator at one k after another, on rows that were opened once."""

from typing import Any

import numpy as np
from sklearn.base import clone

from gpuclust._progress import silent
from gpuclust.algorithms.indices.partitions import Labelling
from gpuclust.algorithms.kmeans.warm_starts import warm_start
from gpuclust.algorithms.selection.scoring import Trial
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import label_rows
from gpuclust.inputs.labels import read_labels
from gpuclust.inputs.parameters import check_seed


class Trials:
    """Fits any clusterer with ``n_clusters``, through its own `fit`. Any seed it has is an integer."""

    objective = "sse"
    """What the elbow is sought in."""

    def __init__(self, estimator: Any, data: Source, rows: Any) -> None:
        """`rows` are those of `data`, as the user holds them."""
        self.estimator, self.data, self.rows = estimator, data, rows

    def at(self, k: int) -> Any:
        """Return the unfitted estimator for `k` clusters."""
        return clone(self.estimator).set_params(n_clusters=k)

    def fit(self, k: int) -> Trial:
        """Cluster the search's rows."""
        # By scikit-learn's convention −1 is noise, and so not one of the k clusters.
        return Trial(k, read_labels(self.at(k).fit_predict(self.rows), self.data, ignore_label=-1))

    def fit_winner(self, k: int, data: Source, X: Any) -> Any:
        """Return the estimator fitted on all rows. If all were searched, its labels are those scored."""
        return self.at(k).fit(X)


class CenterTrials(Trials):
    """Fits a `CenterClusterer` to opened rows, which saves checks and keeps no per-row result."""

    def __init__(self, estimator: Any, data: Source, warm: bool) -> None:
        """With `warm`, each k may start from the nearest k that is already solved."""
        super().__init__(estimator, data, None)
        self.streams = check_seed(estimator.random_state)
        self.training = estimator._training_rows(data, self.streams)
        self.plan = estimator._plan_for(data)
        self.objective, self.warm = self.plan.objective, warm and self.plan.allows_warm_starts
        self.starts: dict[int, np.ndarray] = {}
        self.solved: dict[int, np.ndarray] = {}

    def fit(self, k: int) -> Trial:
        start = None
        if self.warm and self.solved:
            start = warm_start(self.training, k, self.solved, self.streams.rng("warm start", k))
        found = self.estimator._solve(self.training, k, self.plan.for_trial(start), self.streams, silent)
        found.run.release()
        self.starts[k], self.solved[k] = found.run.paths[found.start][0], found.centers
        return Trial(k, Labelling(self.data.run(label_rows, found.centers), k), found.centers, found.m)

    def fit_winner(self, k: int, data: Source, X: Any) -> Any:
        plan = self.plan
        if k in self.solved:
            plan = plan.for_winner(self.starts[k], self.solved[k], same_rows=data is self.data)
        return self.at(k)._fit_opened(data, plan)
