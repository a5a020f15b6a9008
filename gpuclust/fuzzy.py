"""The fuzzy c-means estimator."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gpuclust._center_estimator import CenterClusterer
from gpuclust._estimator import members_above
from gpuclust._progress import Tick, silent
from gpuclust.algorithms.fuzzy.batches import learn_fuzzy
from gpuclust.algorithms.fuzzy.solve import TESTABLE_ROWS_A_CLUSTER, FuzzyPlan, FuzzySolution, solve_cmeans
from gpuclust.algorithms.kmeans.batches import Summary, first_effort, learn
from gpuclust.algorithms.kmeans.solve import KMeansPlan, solve_kmeans
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import FuzzySums
from gpuclust.backends.source import Source
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.fuzzy import fuzzy_memberships, fuzzy_sums, memberships_output
from gpuclust.backends.steps.runs import Stopping
from gpuclust.backends.weighted_means import WeightedMeans
from gpuclust.inputs.limits import MAX_STARTS
from gpuclust.inputs.opening import deliver, warn_of_void_rows
from gpuclust.inputs.parameters import check_flag, check_integer, check_option, check_real, is_auto


class FuzzyCMeans(CenterClusterer):
    """Fuzzy c-means clustering: every row belongs to every cluster to some degree.

    Parameters
    ----------
    n_clusters : int, default=3
        The number of clusters.
    m : float or "auto", default="auto"
        The fuzzifier, above 1. Near 1 the result is that of k-means. "auto" is 2 unless that draws centres
        onto one another, as it does with many features; then ``m - 1`` shrinks by 0.6 until they stay apart.
        Unless the rows fall into separate groups, it stops at the m at which noise still collapses, so data
        with no clusters gets flat memberships and a warning. A given value is obeyed, with a warning if the
        centres collapse.
    init : {"k-means", "k-means++", "random"}, array of centres or callable, default="k-means"
        The centres of a default `KMeans` (of a sample, if the data is large), k-means++ rows, random rows,
        given centres, or those of ``init(X, n_clusters, random_state=rng)``. The last two keep their
        numbering. Otherwise numbers follow ascending centres.
    n_init : int, default=1
        The number of starts. The one with the lowest objective is kept. Given centres run once.
    max_iter : int, default=300
        The most iterations in one run.
    tol : float, default=1e-4
        A run ends when the centres move by at most `tol` times the rows' RMS distance from their mean.
        0 runs `max_iter` iterations.
    keep_memberships : bool, default=True
        Whether to store `memberships_`. The fit itself never needs an n_samples × n_clusters array.
    metric : {"euclidean", "cosine", "correlation"}, default="euclidean"
        "cosine" scales rows and centres to length 1. "correlation" standardises each row, as Mfuzz does.
        Centres and the objective then refer to those normalised rows.
    nan_policy : {"raise", "omit"}, default="raise"
        "omit" leaves missing cells (NaN, ``pd.NA``, nulls and masks) out of distances and means. A row with o
        of its d cells observed is d / o times as far, in squared distance, as those cells make it.
    max_samples : int, optional
        Train on a seeded sample of this many rows, then label all rows.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        With an integer, every fit on one back end and machine gives identical bits.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres, in the dtype computed in. float32 data that lies very far from zero gets float64.
    memberships_ : array of shape (n_samples, n_clusters) or None
        Each row's memberships, which sum to 1. NumPy, CuPy or Dask, as `X` was. None if not kept.
    labels_ : array of shape (n_samples,)
        Each row's cluster of largest membership; equal to ``predict(X)``. A sparse or gapped row with nothing
        to compare has −1, and equal memberships.
    m_ : float
        The fuzzifier used.
    objective_ : float
        J, the sum over rows and clusters of weight × membership ** m × squared distance.
    objective_history_ : ndarray of shape (n_iter_,)
        J of the training rows after each iteration.
    center_history_ : ndarray of shape (n_iter_ + 1, n_clusters, n_features)
        The starting centres, then those after each iteration. Above 4,096 values a step, only the first and
        last are kept.
    n_iter_ : int
        The iterations of the run that was kept.
    backend_ : str
        The back end that did the fit.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        The column names seen in `fit`, if there were any.

    Examples
    --------
    >>> from gpuclust import FuzzyCMeans
    >>> model = FuzzyCMeans(2, random_state=0).fit([[0, 0], [0, 1], [9, 0], [9, 1]])
    >>> model.predict_proba([[4.5, 0.5]]).round(2)
    array([[0.5, 0.5]])
    """

    _title = "fuzzy c-means"
    m_: float
    _pulls: WeightedMeans | None
    """After `partial_fit`: the centres' means, with the sums of w u^m as their weights."""

    def __init__(
        self,
        n_clusters: int = 3,
        *,
        m: float | str = "auto",
        init: Any = "k-means",
        n_init: int = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        keep_memberships: bool = True,
        metric: str = "euclidean",
        nan_policy: str = "raise",
        max_samples: int | None = None,
        random_state: Any = None,
        backend: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.keep_memberships = keep_memberships
        self.metric = metric
        self.nan_policy = nan_policy
        self.max_samples = max_samples
        self.random_state = random_state
        self.backend = backend
        self.verbose = verbose

    def predict_proba(self, X: Any) -> Any:
        """Return each row's memberships.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.

        Returns
        -------
        array of shape (n_samples, n_clusters)
            Rows that sum to 1, where `X` lives. A row on one or more centres is shared equally among them.
        """
        data, centers = self._open_fitted(X)
        warn_of_void_rows(data, stacklevel=2)
        return deliver(data, data.run(fuzzy_memberships, centers, self.m_))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated objective J of `X`, so that greater is better.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.
        y : ignored
            Present for pipelines.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts.

        Returns
        -------
        float
            Minus J at the fitted centres. Values at different `m_` cannot be compared.
        """
        return -self._objective(*self._open_fitted(X, sample_weight))

    def members(self, threshold: float = 0.5, names: Any = None) -> list[np.ndarray]:
        """List the rows that belong to each cluster by more than a threshold.

        Parameters
        ----------
        threshold : float, default=0.5
            Below 0.5, a row can be in several lists.
        names : array-like of shape (n_samples,), optional
            Names to return in place of row positions, such as a frame's index.

        Returns
        -------
        list of ndarray
            For each cluster, its rows, strongest first.
        """
        check_is_fitted(self)
        if self.memberships_ is None:
            raise ValueError("members needs a fit with keep_memberships=True. Or use predict_proba.")
        return members_above(self.memberships_, threshold, names)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not is_auto(self.m):
            check_real("m", self.m, 1, above=True)
        if isinstance(self.init, str):
            check_option(
                "init", self.init, ("k-means", "k-means++", "random"), "an array of centres or a function"
            )
        check_integer("n_init", self.n_init, 1, MAX_STARTS)
        check_flag("keep_memberships", self.keep_memberships)

    def _working_dtype(self) -> Any:
        # Memberships near 1 / k, raised to a large m, would underflow in float32.
        return np.float64 if not is_auto(self.m) and float(self.m) * math.log2(self.n_clusters) > 80 else None

    def _objective(self, data: Source, centers: np.ndarray) -> float:
        return float(data.space.cost(data.run(fuzzy_sums, centers[None], self.m_).objective[0]))

    def _plan_for(self, data: Source) -> FuzzyPlan:
        m = None if is_auto(self.m) else float(self.m)
        return FuzzyPlan(self._working_init(data), m, int(self.n_init), int(self.max_iter), float(self.tol))

    def _require_room(self, data: Source) -> None:
        if self.keep_memberships:
            data.require_room(memberships_output(data, int(self.n_clusters)))

    def _solve(
        self, data: Source, k: int, plan: FuzzyPlan, streams: RandomStreams, tick: Tick
    ) -> FuzzySolution:
        return solve_cmeans(data, k, plan, streams, tick)

    def _store(self, data: Source, trained: Source, solution: FuzzySolution) -> None:
        centers, _ = self._store_centers(data, trained, solution)
        self.m_, self._pulls = solution.m, None
        sums = self._store_memberships(data, centers, solution.run.objectives[solution.start])
        if trained is not data:
            self.objective_history_[-1] = self._objective(trained, centers)
        pulls = (
            np.linalg.norm(sums.completed(centers[None]).total, axis=2)
            if data.space.unit_centers
            else sums.weight
        )
        self._center_weights = pulls[0] * data.space.weight_unit
        if not self._warn_of_collapse(solution, stacklevel=4):
            self._warn_of_missing_clusters(len({center.tobytes() for center in centers}))

    def _store_memberships(self, data: Source, centers: np.ndarray, objectives: list[float]) -> FuzzySums:
        sums = data.run(fuzzy_sums, centers[None], self.m_)
        self.objective_history_ = data.space.cost(np.append(objectives[1:], sums.objective))
        self.objective_ = float(self.objective_history_[-1])
        self.memberships_ = (
            deliver(data, data.run(fuzzy_memberships, centers, self.m_)) if self.keep_memberships else None
        )
        return sums

    def _first_centers(self, data: Source, plan: FuzzyPlan, streams: RandomStreams) -> np.ndarray:
        # The summary is that of k-means. `_learn` goes on from its centres, as a fit does.
        init = "k-means++" if isinstance(plan.init, str) and plan.init == "k-means" else plan.init
        k = int(self.n_clusters)
        return solve_kmeans(data, k, KMeansPlan(init, effort=first_effort(data.n_rows, k)), streams).centers

    def _learn(self, data: Source, summary: Summary, streams: Callable[[], RandomStreams]) -> Summary:
        self._require_room(data)
        space, k, before = data.space, int(self.n_clusters), getattr(self, "cluster_centers_", None)

        def error_of(clusters: WeightedMeans) -> float:
            return float(data.run(cluster_costs, space.centers_from_means(clusters.means)[None]).cost.sum())

        hard = learn(data, summary, k, streams, error_of)
        old = (
            WeightedMeans.at(hard.clusters.means)
            if before is None
            else (self._pulls or self._fitted_means()).to_working(space)
        )
        m = getattr(self, "m_", 2.0) if is_auto(self.m) else float(self.m)
        if (
            data.n_rows >= TESTABLE_ROWS_A_CLUSTER * k
            and hard.clusters.weights.sum() > 3 * summary.parts.weights.sum() / space.weight_unit
        ):
            # Most of all rows so far are in this batch, so it can say which m keeps the centres apart.
            plan = replace(self._plan_for(data), init=space.centers_from_means(hard.clusters.means))
            solution = self._solve(data, k, plan, streams(), silent)
            m = solution.m
            # One batch without clusters says nothing of those to come.
            self._warn_of_collapse(replace(solution, no_clusters=False), stacklevel=3)
        threshold = (self.tol * hard.summary.schedule.error * space.scale) ** 2 if self.tol else -1.0
        pulls, self.m_, run = learn_fuzzy(
            data, old, hard, m, is_auto(self.m), Stopping(self.max_iter, threshold)
        )
        self._store_batch(data, pulls, before)
        self._store_memberships(data, space.centers_to_working(self.cluster_centers_), run.objectives[0])
        self._pulls, self.n_iter_ = pulls.to_user(space), int(run.n_iter[0])
        return hard.summary

    def _store_empty_batch(self, data: Source) -> Self:
        self._store_memberships(data, data.space.centers_to_working(self.cluster_centers_), [])
        return super()._store_empty_batch(data)

    def _warn_of_collapse(self, solution: FuzzySolution, stacklevel: int) -> bool:
        if solution.no_clusters:
            warnings.warn(
                f"X has no clusters that keep {self.n_clusters} centres apart: at m={solution.m:g} they "
                "collapsed onto one another, as they do on noise, so the memberships say little. "
                "A lower m would give even noise confident members.",
                ConvergenceWarning,
                stacklevel=stacklevel + 1,
            )
        elif solution.safe_m:
            warnings.warn(
                f"With m={solution.m:g}, centres collapsed onto one another, so the memberships say little. "
                f'Use m="auto", or try m={solution.safe_m:.5g}.',
                ConvergenceWarning,
                stacklevel=stacklevel + 1,
            )
        return solution.no_clusters or bool(solution.safe_m)
