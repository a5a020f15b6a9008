"""What `KMeans` and `FuzzyCMeans` share."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cmp_to_key, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from gpuclust._estimator import Clusterer
from gpuclust._progress import Tick, progress
from gpuclust.algorithms.kmeans.batches import Summary
from gpuclust.algorithms.kmeans.few_rows import clear_labels
from gpuclust.algorithms.kmeans.seeding import Method
from gpuclust.algorithms.kmeans.solve import Solution
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.arrays import to_host
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Executor, Source
from gpuclust.backends.space import Space, working_dtype
from gpuclust.backends.steps.centers import assign, label_rows, predict
from gpuclust.backends.switch import COMPILED_ROWS, requested_backend
from gpuclust.backends.weighted_means import WeightedMeans
from gpuclust.host.blas import serial_blas
from gpuclust.host.threads import split_rows
from gpuclust.inputs.limits import MAX_CLUSTERS
from gpuclust.inputs.opening import (
    check_center_values,
    check_cluster_count,
    checked_space,
    deliver,
    open_data,
    place_rows,
    require_observations,
    warn_of_void_rows,
)
from gpuclust.inputs.parameters import check_flag, check_integer, check_option, check_real, check_seed
from gpuclust.inputs.tables import Table, read_dense

METRICS = ("euclidean", "cosine", "correlation")
NAN_POLICIES = ("raise", "omit")
_EXPECTED_BATCHES = 10
"""Whoever passes one batch has at least about this many."""


class CenterClusterer(Clusterer):
    """Base of the estimators that describe each cluster by a centre.

    A fit is `_plan_for`, `_solve` and `_store`. `BestK` uses the same three on rows that it has opened once.
    """

    _title: str
    _executor: Executor | None = None
    """Set by `fit_many` during a fit, to run the steps in place of the back end's own."""

    n_clusters: int
    init: Any
    max_iter: int
    tol: float
    metric: str
    nan_policy: str
    max_samples: int | None
    backend: str
    verbose: bool
    cluster_centers_: np.ndarray
    _center_weights: np.ndarray
    """After `fit`: each centre's pull in the user's weights. Under "cosine", times the length of its mean."""
    _summary: Summary | None
    """After `partial_fit`: what is kept of all rows so far."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            An array, sparse matrix, memmap, list, frame, device array or Dask array. It is never modified.
        y : ignored
            Present for pipelines.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts. A row of weight zero is labelled but moves nothing.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        with self._fitting(X) as table:
            self._check_shape(table)
            given = self._given_centers(table)
            data = open_data(table, sample_weight=sample_weight, centers=given, **self._opening(None))
            data.executor = self._executor or data.executor
            require_observations(data, table)
            self._warn_of_idle_parameters()
            warn_of_void_rows(data, stacklevel=2)
            return self._fit_opened(data, self._plan_for(data))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of rows, before or after `fit`.

        Each centre is the weighted mean of all the rows that it has been given, and keeps its number. A new
        cluster takes the number of the least useful centre once that lowers the SSE of all rows so far. Until
        `n_clusters` distinct rows have come, spare centres repeat others. `labels_` and the other per-row or
        summed attributes describe this batch.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Any number of rows, held in any way that `fit` takes. They are not kept.
        y : ignored
            Present for pipelines.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts, on the scale of the earlier weights.

        Returns
        -------
        self
            The updated estimator.
        """
        self._check_parameters()
        self._refuse_size_limits("partial_fit", "the sizes depend on rows that are yet to come. Call fit")
        first, k = not hasattr(self, "cluster_centers_"), int(self.n_clusters)
        if not first and k != len(self.cluster_centers_):
            raise ValueError(f"n_clusters={k}, but the model has {len(self.cluster_centers_)}. Call fit.")
        with self._fitting(X, reset=first) as table:
            check_center_values(k, table.values.shape[1])
            summary = None if first else self._summary or Summary.of(self._fitted_means())
            known = self._given_centers(table) if summary is None else summary.parts.means
            opening = self._opening(self._batch_backend(table, summary))
            data = open_data(table, sample_weight=sample_weight, centers=known, **opening)
            if first:
                require_observations(data, table, every_column=False)
            warn_of_void_rows(data, stacklevel=2)
            if data.weights is not None and not data.weights.any():
                return self._store_empty_batch(data)
            summary = summary or self._first_summary(data)
            streams = partial(self._batch_streams, summary.schedule.batches)
            self._summary = self._learn(data, summary, streams)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Find the clusters, and return `labels_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, as for `fit`.
        y : ignored
            Present for pipelines.
        sample_weight : array-like of shape (n_samples,), optional
            How much each row counts.

        Returns
        -------
        array of shape (n_samples,)
            int32 labels, where `X` lives.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def predict(self, X: Any) -> Any:
        """Label each row with its nearest centre, the lowest number on a tie.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.

        Returns
        -------
        array of shape (n_samples,)
            int32 labels, where `X` lives: NumPy, CuPy or Dask. A row with nothing to compare gets −1.
        """
        table, centers = self._read(X, reset=False), self.cluster_centers_
        sparse = issparse(table.values)
        anywhere = table.place == "host" and not sparse and requested_backend(self.backend) in ("auto", "cpu")
        if anywhere and (labels := clear_labels(table.values, centers, self.metric)) is not None:
            return labels
        if sparse or self.nan_policy == "omit":
            data = open_data(table, centers=centers, **self._opening(self.backend_))
            warn_of_void_rows(data, stacklevel=2)
            return deliver(data, data.run(label_rows, data.space.centers_to_working(centers)))
        data = place_rows(table, self.backend, len(centers), self.backend_)

        def check() -> Source:
            return data.prepare(checked_space([(data, table)], self.metric, centers, self._working_dtype()))

        return deliver(data, data.run(predict, centers, self.metric, check))

    @abstractmethod
    def _plan_for(self, data: Source) -> Any:
        """Return the checked parameters, with any given centres as working values."""

    @abstractmethod
    def _solve(self, data: Source, k: int, plan: Any, streams: RandomStreams, tick: Tick) -> Solution:
        """Find `k` centres, and change no attribute."""

    @abstractmethod
    def _store(self, data: Source, trained: Source, solution: Any) -> None:
        """Set the fitted attributes for all rows, from the solution on the `trained` ones."""

    @abstractmethod
    def _first_centers(self, data: Source, plan: Any, streams: RandomStreams) -> np.ndarray:
        """Return working k-means centres of the first batch."""

    @abstractmethod
    def _learn(self, data: Source, summary: Summary, streams: Callable[[], RandomStreams]) -> Summary:
        """Learn from a batch, set the fitted attributes, and return the new summary."""

    def _store_empty_batch(self, data: Source) -> Self:
        """Describe a batch in which no row has anything to compare, and learn nothing."""
        self.labels_ = deliver(
            data, data.run(label_rows, data.space.centers_to_working(self.cluster_centers_))
        )
        self.objective_ = 0.0
        return self

    def _fitted_means(self) -> WeightedMeans:
        return WeightedMeans(self.cluster_centers_.astype(np.float64), self._center_weights)

    def _batch_streams(self, number: int) -> RandomStreams:
        return check_seed(self.random_state).child("batch", number)

    def _batch_backend(self, table: Table, summary: Summary | None) -> str | None:
        """Return the back end to stay on. Many small batches are as worth compiling for as one large one."""
        rows, (seen, last) = (
            table.values.shape[0],
            (summary.schedule.rows, self.backend_) if summary else (0, None),
        )
        if rows >= COMPILED_ROWS:
            return None
        return (
            "numba" if last in (None, "numpy") and seen + _EXPECTED_BATCHES * rows >= COMPILED_ROWS else last
        )

    def _first_summary(self, data: Source) -> Summary:
        """Return the centres to start from, without weight: given ones, or those of the first batch alone."""
        k, plan, streams = int(self.n_clusters), self._plan_for(data), check_seed(self.random_state)
        rows = data.choose_rows(k, streams.rng("first batch"))
        if isinstance(plan.init, np.ndarray):
            centers = plan.init
        elif len(rows) < k:
            centers = data.take(np.resize(rows, k))
        else:
            with serial_blas():
                centers = self._first_centers(self._training_rows(data, streams), plan, streams)
            centers = centers[ascending(centers)] if isinstance(self.init, str) else centers
        return Summary.of(WeightedMeans.at(centers).to_user(data.space))

    def _store_batch(self, data: Source, clusters: WeightedMeans, before: Any = None) -> ClusterCosts:
        """Set a batch's attributes from working means, and return its costs. `before` are old centres."""
        space = data.space
        if before is not None and before.itemsize > space.dtype.itemsize:  # float32 rows round no centre
            space = replace(space, dtype=before.dtype)
        self.cluster_centers_ = space.centers_to_user(space.centers_from_means(clusters.means))
        labels, costs = data.run(assign, data.space.centers_to_working(self.cluster_centers_))
        self.labels_, self.backend_, self.n_iter_ = deliver(data, labels), data.backend, 1
        ends = self.cluster_centers_ if before is None else before, self.cluster_centers_
        self.center_history_ = np.array(ends, self.cluster_centers_.dtype)
        self._center_weights = clusters.weights * space.weight_unit
        return costs

    def _warn_of_idle_parameters(self) -> None:
        """Warn of parameters that a fit cannot obey."""

    def _refuse_size_limits(self, user: str, why: str) -> None:
        """Raise if the clusters' sizes are limited, which `user` cannot obey."""

    def _check_shape(self, table: Table) -> None:
        """Raise, before a row is read, if the parameters do not suit a table of this shape."""
        check_cluster_count(table, self.n_clusters)

    def _require_room(self, data: Source) -> None:
        """Raise now if a fitted attribute would not fit in memory."""

    def _fit_opened(self, data: Source, plan: Any) -> Self:
        """Fit rows that are already checked and opened under this metric."""
        self._require_room(data)
        streams = check_seed(self.random_state)
        trained = self._training_rows(data, streams)
        with progress(self.verbose, self._title) as tick, serial_blas():  # once, not at every product
            solution = self._solve(trained, int(self.n_clusters), plan, streams, tick)
            tick.phase("labelling", 1)
            self._store(data, trained, solution)
            tick(1)
        return self

    def _check_parameters(self) -> None:
        check_integer("n_clusters", self.n_clusters, 1, MAX_CLUSTERS)
        check_integer("max_iter", self.max_iter, 1)
        check_real("tol", self.tol, 0)
        check_option("metric", self.metric, METRICS)
        check_option("nan_policy", self.nan_policy, NAN_POLICIES)
        check_flag("verbose", self.verbose)
        if self.max_samples is not None:
            check_integer("max_samples", self.max_samples, self.n_clusters)

    def _nan_policy(self) -> str:
        return self.nan_policy

    def _working_dtype(self) -> Any:
        """Return the dtype to compute in, if the input's own will not do."""
        return None

    def _opening(self, fitted: str | None) -> dict[str, Any]:
        """Return the options with which this estimator opens rows."""
        return {
            "backend": self.backend,
            "metric": self.metric,
            "n_clusters": int(self.n_clusters),
            "fitted": fitted,
            "to_fit": fitted is None,
            "dtype": self._working_dtype(),
        }

    def _open_fitted(self, X: Any, sample_weight: Any = None) -> tuple[Source, np.ndarray]:
        """Return new rows, and the fitted centres as their working values."""
        table, centers = self._read(X, reset=False), self.cluster_centers_
        data = open_data(table, sample_weight=sample_weight, centers=centers, **self._opening(self.backend_))
        return data, data.space.centers_to_working(centers)

    def _given_centers(self, table: Table) -> np.ndarray | None:
        """Return `init` as checked float64 centres, or None if it names a method."""
        if isinstance(self.init, str) or callable(self.init):
            return None
        return self._checked_centers(self.init, (int(self.n_clusters), table.values.shape[1]), table.columns)

    def _checked_centers(self, centers: Any, shape: tuple[int, int], columns: Any = None) -> np.ndarray:
        if (given := np.shape(centers)) != shape:
            what = "features of the data" if given[:1] == shape[:1] else "clusters"
            raise ValueError(
                f"The shape of the initial centers {given} does not match the number of {what}: "
                f"init must name a method, or be or return centres of shape {shape}."
            )
        init = read_dense(centers, "init")
        init.check_column_order(columns, "X")
        values = to_host(init.values).astype(np.float64)
        if self.metric != "euclidean" or not np.isfinite(values).all():
            open_data(init, backend="numpy", metric=self.metric)  # raises for the first fault
        return values

    def _working_init(self, data: Source) -> Method | np.ndarray:
        """Return `init`, which `fit` has checked, as a method or as working centres."""
        if isinstance(self.init, str):
            return self.init
        if not callable(self.init):
            return data.space.rows_to_working(to_host(read_dense(self.init, "init").values))
        seed, space = self.random_state, data.space
        rng = check_random_state(seed.integers(2**32) if isinstance(seed, np.random.Generator) else seed)
        rows = data.values
        if rows.dtype.kind != "f":
            rows = rows.astype(working_dtype(rows.dtype))
        if data.is_working:  # a sample in a search
            space = replace(space, scale=1.0, origin=None)

        def draw(k: int) -> np.ndarray:
            centers = self._checked_centers(self.init(rows, k, random_state=rng), (k, data.n_features))
            with np.errstate(over="ignore"):
                working = space.rows_to_working(centers)
                if np.isinf(np.square(working).sum(axis=1)).any():
                    raise ValueError(
                        "init returned centres that lie too far outside X. Pass them as an array."
                    )
            return working

        return draw

    def _training_rows(self, data: Source, streams: RandomStreams) -> Source:
        return data.sample(int(self.max_samples), streams.rng("max_samples")) if self.max_samples else data

    def _store_centers(
        self, data: Source, trained: Source, solution: Solution
    ) -> tuple[np.ndarray, ClusterCosts]:
        """Number the clusters, label all rows, and return the working centres with their costs."""
        run, start, space, centers = solution.run, solution.start, data.space, solution.centers
        order = ascending(centers) if isinstance(self.init, str) else np.arange(len(centers))
        self.cluster_centers_ = space.centers_to_user(centers[order])
        # Labels come from the stored centres, rounding and numbering included, so that `predict` agrees.
        centers = space.centers_to_working(self.cluster_centers_)
        labels, costs = solution.assignment(data, centers, order)
        run.release()
        self.labels_ = deliver(data, labels)
        path = run.paths[start] if run.stopping.keep_path else [run.paths[start][0], run.centers[start]]
        self.center_history_ = np.empty((len(path), *centers.shape), self.cluster_centers_.dtype)
        for part in split_rows(len(path), (1 << 16) // centers.size):  # small temporaries
            self.center_history_[part] = space.centers_to_user(np.array(path[part])[:, order])
        self.n_iter_ = int(run.n_iter[start])
        self._center_weights, self._summary = center_masses(costs, space), None
        self.backend_ = data.backend
        self.n_features_in_ = data.n_features
        return centers, costs

    def _warn_of_missing_clusters(self, found: int) -> None:
        if found < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters ({self.n_clusters}). "
                "Possibly due to duplicate points in X, which may have too few distinct rows.",
                ConvergenceWarning,
                stacklevel=5,
            )


def center_masses(costs: ClusterCosts, space: Space) -> np.ndarray:
    """Return the value of `_center_weights`."""
    return np.maximum(costs.weight - space.unit_centers * costs.cost / 2, 0) * space.weight_unit


def ascending(centers: np.ndarray) -> np.ndarray:
    """Return the order of centres by first feature, then by the next on a tie. Repeats come last."""
    order = np.argsort(centers[:, 0], kind="stable")
    if np.diff(centers[order, 0]).all():
        return order

    def compare(one: int, other: int) -> float:  # numpy.lexsort takes kilobytes for each feature
        first = (centers[one] != centers[other]).argmax()
        return float(centers[one, first]) - float(centers[other, first])

    ranked = sorted(order.tolist(), key=cmp_to_key(compare))  # type: ignore[arg-type]
    repeats = [False, *(not compare(*pair) for pair in pairwise(ranked))]
    return np.array(ranked)[np.argsort(repeats, kind="stable")]
