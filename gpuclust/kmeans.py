"""The k-means estimator."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from gpuclust._center_estimator import CenterClusterer
from gpuclust._progress import Tick, silent
from gpuclust.algorithms.kmeans.batches import Summary, first_effort, learn
from gpuclust.algorithms.kmeans.clusters import LocalRun
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.algorithms.kmeans.size_limits import solve_within_limits
from gpuclust.algorithms.kmeans.solve import OBJECTIVES, KMeansPlan, Solution, solve_kmeans
from gpuclust.algorithms.kmeans.transport import SizeLimits
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Source
from gpuclust.backends.space import Space
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.backends.steps.distances import center_distances
from gpuclust.backends.weighted_means import WeightedMeans
from gpuclust.inputs.limits import MAX_STARTS
from gpuclust.inputs.opening import deliver
from gpuclust.inputs.parameters import check_flag, check_integer, check_option, check_real, is_auto
from gpuclust.inputs.tables import Table


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, CenterClusterer):
    """k-means clustering with exact distances, and centre swaps that escape local optima.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"k-means++", "random", "ward"}, array of centres or callable, default="k-means++"
        Greedy k-means++, random rows, the means of Ward's clusters of a sample, or given centres. A refined
        fit of large data draws at most 64 centres by k-means++, and adds the rest by splitting clusters.
        A callable is called as ``init(X, n_clusters, random_state=rng)`` for each start. Its centres, like
        given ones, keep their numbering. Otherwise clusters are numbered by ascending centre.
    n_init : int or "auto", default="auto"
        The number of starts. With refinement, "auto" is 1 to 8, as the shape of the data makes cheap.
        Without, it is 10 for "random" or a callable, and 1 otherwise. Given centres run once.
    max_iter : int, default=300
        The most Lloyd iterations in one run.
    tol : float, default=1e-4
        A run ends when no label changes, or when the centres' summed squared movement is at most `tol`
        times the mean variance of the features, as in scikit-learn. In a refined fit `effort` also decides:
        the last run goes on longer where steps are cheap, and ends sooner with many clusters.
    refine : bool or "auto", default="auto"
        Whether to improve the best start by splitting some clusters and merging others, keeping each round
        that lowers the SSE. "auto" is on if `init` names a method. False is plain Lloyd.
    effort : float, default=1.0
        Scales the work of seeding and refinement, from 0.01 to 1,000. More buys a lower SSE. With many
        clusters, 0.1 takes little longer than labelling the rows once.
    objective : {"sse", "variance", "weighted_inertia"}, default="sse"
        What ranks the starts: the sum of the clusters' squared errors, each taken as it is, divided by the
        cluster's size, or multiplied by the cluster's share of the rows.
    metric : {"euclidean", "cosine", "correlation"}, default="euclidean"
        "cosine" scales rows and centres to length 1. "correlation" standardises each row. Centres,
        distances and errors then refer to those normalised rows.
    nan_policy : {"raise", "omit"}, default="raise"
        "omit" leaves missing cells (NaN, ``pd.NA``, nulls and masks) out of distances and means. A row with o
        of its d cells observed is d / o times as far, in squared distance, as those cells make it.
    max_samples : int, optional
        Train on a seeded sample of this many rows, then label all rows.
    size_min, size_max : int, optional
        The least and the most rows in each cluster of `labels_`, whatever their weights. For the final
        centres, no labels within these limits have an SSE lower by a share `tol`. `predict` ignores them.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        With an integer, every fit on one back end and machine gives identical bits.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute.
    verbose : bool, default=False
        Whether to show a progress bar.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Accepted for scikit-learn's programs. It changes no result: bounds are used wherever they pay.
    copy_x : bool, default=True
        Accepted for scikit-learn's programs. `X` is never modified.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres, in the dtype computed in. float32 data that lies very far from zero gets float64.
    labels_ : array of shape (n_samples,)
        Each row's cluster; equal to ``predict(X)`` unless size limits bind. NumPy, CuPy or Dask, as `X` was.
        −1 for a sparse or gapped row with nothing to compare: all missing, zero under "cosine", constant
        under "correlation".
    inertia_ : float
        The weighted sum of squared distances from rows to their centres (SSE).
    objective_ : float
        The value of `objective`.
    n_iter_ : int
        The iterations of the last run.
    center_history_ : ndarray of shape (n_iter_ + 1, n_clusters, n_features)
        The centres during that run. Above 4,096 values a step, only the first and last are kept.
    backend_ : str
        The back end that did the fit.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        The column names seen in `fit`, if there were any.

    Examples
    --------
    >>> from gpuclust import KMeans
    >>> KMeans(2, random_state=0).fit_predict([[0, 0], [0, 1], [9, 0], [9, 1]])
    array([0, 0, 1, 1], dtype=int32)
    """

    _title = "k-means"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        refine: bool | str = "auto",
        effort: float = 1.0,
        objective: str = "sse",
        metric: str = "euclidean",
        nan_policy: str = "raise",
        max_samples: int | None = None,
        size_min: int | None = None,
        size_max: int | None = None,
        random_state: Any = None,
        backend: str = "auto",
        verbose: bool = False,
        algorithm: str = "lloyd",
        copy_x: bool = True,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.refine = refine
        self.effort = effort
        self.objective = objective
        self.metric = metric
        self.nan_policy = nan_policy
        self.max_samples = max_samples
        self.size_min = size_min
        self.size_max = size_max
        self.random_state = random_state
        self.backend = backend
        self.verbose = verbose
        self.algorithm = algorithm
        self.copy_x = copy_x

    def transform(self, X: Any) -> Any:
        """Return each row's Euclidean distance to every centre, after the metric's normalisation.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.

        Returns
        -------
        array of shape (n_samples, n_clusters)
            The distances, where `X` lives, or as the frame that `set_output` asks for. NaN for a row in
            which `nan_policy` leaves nothing to compare.
        """
        data, centers = self._open_fitted(X)
        return deliver(data, data.run(center_distances, centers))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated SSE of `X`, so that greater is better.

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
            Minus the weighted sum of squared distances to the nearest centres.
        """
        data, centers = self._open_fitted(X, sample_weight)
        return -float(data.space.cost(data.run(cluster_costs, centers[None]).cost.sum()))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(self.init, str):
            check_option(
                "init", self.init, ("k-means++", "random", "ward"), "an array of centres or a function"
            )
        if not is_auto(self.n_init):
            check_integer("n_init", self.n_init, 1, MAX_STARTS)
        if not is_auto(self.refine):
            check_flag("refine", self.refine)
        check_real("effort", self.effort, 0.01, 1000)
        check_option("objective", self.objective, OBJECTIVES)
        check_option("algorithm", self.algorithm, ("lloyd", "elkan"))
        check_flag("copy_x", self.copy_x)
        least = 0 if self.size_min is None else check_integer("size_min", self.size_min, 0)
        if self.size_max is not None and check_integer("size_max", self.size_max, 1) < least:
            raise ValueError(f"size_min={self.size_min} is greater than size_max={self.size_max}.")

    @property
    def _is_limited(self) -> bool:
        return self.size_min is not None or self.size_max is not None

    def _refuse_size_limits(self, user: str, why: str) -> None:
        if self._is_limited:
            raise ValueError(f"{user} cannot be combined with size_min or size_max: {why}.")

    def _limits_for(self, n_rows: int, void_rows: int = 0) -> SizeLimits | None:
        """Return the size limits, if there are any. No cluster may be empty."""
        if not self._is_limited:
            return None
        k, n = int(self.n_clusters), n_rows - void_rows
        least, most = int(self.size_min or 1), min(int(self.size_max or n), n)
        rows = f"{n:,} rows" + (" with something to compare" if void_rows else "")
        if k * least > n:
            raise ValueError(
                f"n_clusters={k} times size_min={least} is {k * least:,}, but X has only {rows}. "
                f"size_min can be at most {n // k}."
            )
        if k * most < n:
            raise ValueError(
                f"n_clusters={k} times size_max={most} is only {k * most:,}, but X has {rows}. "
                f"size_max must be at least {-(-n // k)}."
            )
        return SizeLimits(least, most, n)

    def _check_shape(self, table: Table) -> None:
        super()._check_shape(table)
        if self.nan_policy == "raise" and not issparse(table.values):  # else some rows may not count
            self._limits_for(table.values.shape[0])

    def _warn_of_idle_parameters(self) -> None:
        # In scikit-learn's words, which programs filter by.
        if not (isinstance(self.init, str) or callable(self.init) or self.n_init in ("auto", 1)):
            message = "Explicit initial center position passed: performing only one init in KMeans instead of"
            warnings.warn(f"{message} n_init={self.n_init}.", RuntimeWarning, stacklevel=3)
        if self.algorithm == "elkan" and self.n_clusters == 1:
            message = "algorithm='elkan' doesn't make sense for a single cluster. Using 'lloyd' instead."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _plan_for(self, data: Source) -> KMeansPlan:
        limits = self._limits_for(data.n_rows, len(data.void))
        return replace(self._plan_with(self._working_init(data)), limits=limits)

    def _plan_with(self, init: Any) -> KMeansPlan:
        named = isinstance(init, str)
        refine = named if is_auto(self.refine) else bool(self.refine)
        unrefined_starts = 10 if callable(init) or (named and init == "random") else 1
        n_init = (None if refine else unrefined_starts) if is_auto(self.n_init) else int(self.n_init)
        return KMeansPlan(
            init, n_init, int(self.max_iter), float(self.tol), refine, self.objective, float(self.effort)
        )

    def _solve(self, data: Source, k: int, plan: KMeansPlan, streams: RandomStreams, tick: Tick) -> Solution:
        return (solve_within_limits if plan.limits else solve_kmeans)(data, k, plan, streams, tick)

    def _store(self, data: Source, trained: Source, solution: Solution) -> None:
        _, costs = self._store_centers(data, trained, solution)
        if isinstance(solution.run, LocalRun) and not (self._is_limited or costs.weight.all()):
            # The exact labels have emptied a cluster, which Lloyd's algorithm refills.
            refilled = lloyd(trained, solution.centers[None], replace(solution.run.stopping, max_iter=2))
            _, costs = self._store_centers(data, trained, Solution(refilled, 0))
        self._store_costs(data.space, costs)
        if not self._is_limited:
            self._warn_of_missing_clusters(int(np.count_nonzero(costs.weight)))

    def _first_centers(self, data: Source, plan: KMeansPlan, streams: RandomStreams) -> np.ndarray:
        plan = replace(plan, effort=plan.effort * first_effort(data.n_rows, int(self.n_clusters)))
        return self._solve(data, int(self.n_clusters), plan, streams, silent).centers

    def _learn(self, data: Source, summary: Summary, streams: Callable[[], RandomStreams]) -> Summary:
        before = getattr(self, "cluster_centers_", None)

        def store(clusters: WeightedMeans) -> float:
            return self._store_costs(data.space, self._store_batch(data, clusters, before))

        return learn(data, summary, int(self.n_clusters), streams, store).summary

    def _store_empty_batch(self, data: Source) -> Self:
        self.inertia_ = 0.0
        return super()._store_empty_batch(data)

    def _store_costs(self, space: Space, costs: ClusterCosts) -> float:
        """Set the objectives, and return the working SSE."""
        self.inertia_ = self.objective_ = float(space.cost(error := float(costs.cost.sum())))
        if self.objective != "sse":
            self.objective_ = float(space.cost(OBJECTIVES[self.objective](costs.cost, costs.weight)))
        if self.objective == "variance":
            self.objective_ /= space.weight_unit
        return error

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
