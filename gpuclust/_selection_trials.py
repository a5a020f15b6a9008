"""How `BestK` fits each kind of estimator at one k after another, on rows that were opened once."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from gpuclust.algorithms.cmeans import solve_cmeans
from gpuclust.algorithms.kmeans import solve_kmeans
from gpuclust.algorithms.partitions import Labelling
from gpuclust.algorithms.scoring import Trial
from gpuclust.algorithms.warm_starts import warm_start
from gpuclust.backends.protocol import Data
from gpuclust.inputs.labels import read_labels
from gpuclust.inputs.parameters import check_seed


class Trials:
    """Fits any clusterer with ``n_clusters``, through its own `fit`. Any seed it has is an integer."""

    objective = "sse"
    """What the elbow is sought in."""

    def __init__(self, estimator: Any, data: Data, rows: Any) -> None:
        """`rows` are those of `data`, as the user holds them."""
        self.estimator, self.data, self.rows = estimator, data, rows

    def at(self, k: int) -> Any:
        """Return the unfitted estimator for `k` clusters."""
        return clone(self.estimator).set_params(n_clusters=k)

    def fit(self, k: int) -> Trial:
        """Cluster the search's rows."""
        # By scikit-learn's convention −1 is noise, and so not one of the k clusters.
        return Trial(k, read_labels(self.at(k).fit_predict(self.rows), self.data, ignore_label=-1))

    def fit_winner(self, k: int, data: Data, X: Any) -> Any:
        """Return the estimator fitted on all rows. If all were searched, its labels are those scored."""
        return self.at(k).fit(X)


class CenterTrials(Trials):
    """Fits one of our centre methods below its estimator, which saves checks and keeps no per-row result."""

    def __init__(self, estimator: Any, data: Data) -> None:
        super().__init__(estimator, data, None)
        self.seeds = check_seed(estimator.random_state)
        self.training = estimator._training_rows(data, self.seeds)

    def trial(self, centers: np.ndarray, m: float | None = None) -> Trial:
        """Return the trial of some working centres."""
        return Trial(len(centers), Labelling(self.data.labels(centers), len(centers)), centers, m)


class KMeansTrials(CenterTrials):
    """Fits `KMeans`: afresh at each k, or, if `warm`, from the nearest k that is already solved."""

    def __init__(self, estimator: Any, data: Data, warm: bool) -> None:
        super().__init__(estimator, data)
        self.objective, self.plan = estimator.objective, estimator._plan(data)
        # Whoever asks for restarts, plain Lloyd or another objective gets just that.
        self.warm = warm and self.plan.refine and not self.plan.n_init and self.objective == "sse"
        self.starts: dict[int, np.ndarray] = {}
        self.solved: dict[int, np.ndarray] = {}

    def fit(self, k: int) -> Trial:
        plan = self.plan
        if self.warm and self.solved:
            centers = warm_start(self.training, k, self.solved, self.seeds.rng("warm start", k))
            plan = replace(plan, init=centers, refine=False)
        run, start = solve_kmeans(self.training, k, plan, self.seeds)
        self.starts[k], self.solved[k] = run.paths[start][0], run.centers[start]
        run.release()
        return self.trial(self.solved[k])

    def fit_winner(self, k: int, data: Data, X: Any) -> Any:
        plan = self.plan
        if k in self.solved and data is self.data:
            plan = replace(plan, init=self.starts[k], refine=False)  # repeats only the run that won
        elif k in self.solved:
            plan = replace(plan, init=self.solved[k])
        return self.at(k)._fit_data(data, plan)


class FuzzyTrials(CenterTrials):
    """Fits `FuzzyCMeans`, whose m is a number by now."""

    objective = "fuzzy"

    def fit(self, k: int) -> Trial:
        plan = replace(self.estimator._plan(self.data), advise=False)
        solution = solve_cmeans(self.training, k, plan, self.seeds)
        return self.trial(solution.run.centers[solution.start], solution.m)

    def fit_winner(self, k: int, data: Data, X: Any) -> Any:
        return self.at(k)._fit_data(data)
