"""The FLAME estimator."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse, vstack
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpuclust._estimator import Clusterer, members_above
from gpuclust._progress import progress
from gpuclust.algorithms.flame.basins import MERGING_NEIGHBORS
from gpuclust.algorithms.flame.links import Links
from gpuclust.algorithms.flame.memberships import largest_membership, place
from gpuclust.algorithms.flame.neighborhoods import Graph, build_graph
from gpuclust.algorithms.flame.outliers import OutlierLimits
from gpuclust.algorithms.flame.partition import Merger, prepare_mergers
from gpuclust.algorithms.flame.solve import FlamePlan, FlameSolution, solve_flame
from gpuclust.algorithms.neighbors.search import SEARCHES
from gpuclust.backends.arrays import finished, place_of, to_host, uploaded_if
from gpuclust.backends.steps.array_ops import beside, picked, table_on_host
from gpuclust.backends.steps.memberships import MembershipSolver, membership_solver
from gpuclust.backends.switch import choose_backend, executor_of
from gpuclust.inputs.geometry import GivenGeometry, RowGeometry, read_distances
from gpuclust.inputs.opening import (
    check_cluster_count,
    open_data,
    open_pair,
    refuse_partitioned,
    require_observations,
    warn_of_void_rows,
)
from gpuclust.inputs.parameters import check_flag, check_integer, check_option, check_real, is_auto
from gpuclust.inputs.tables import Table
from gpuclust.metrics.neighbors import search_for, usable_neighbors

METRICS = ("euclidean", "cosine", "correlation", "manhattan", "precomputed")
_LEAST_TOL = 1e-12


class FLAME(Clusterer):
    """FLAME: fuzzy clustering by local approximation of memberships, for clusters of any shape.

    Rows that are denser than all their neighbours support clusters. Every other row takes the weighted mean
    of its neighbours' memberships. Clusters that no valley in the density separates are merged.

    Parameters
    ----------
    n_clusters : int, "auto" or None, default="auto"
        An integer merges down to that many clusters, which crumbs do not use up, and "auto" chooses the
        number. None is the published algorithm, with one cluster for each supporting object.
    n_neighbors : int, default=10
        The neighbours that give a row its density and its memberships.
    outlier_threshold : "auto", float or None, default="auto"
        With "auto", rows far sparser than the cluster that they would join are outliers. A number is the
        published rule: a row less dense than all its neighbours, and than the mean density plus this many
        standard deviations. With ``n_clusters=None``, "auto" is −2. None marks no outliers.
    metric : {"euclidean", "cosine", "correlation", "manhattan", "precomputed"}, default="euclidean"
        With "precomputed", `X` is a square matrix of distances, or a sparse graph that stores at least
        `n_neighbors` of them in each row.
    weights : {"rank", "distance"}, default="rank"
        Neighbours count as K, K − 1, ..., 1, or as 1 / distance.
    search : {"auto", "exact", "approximate"}, default="auto"
        How to find neighbours. "approximate" finds at least about 95% of them, the same on every run. "auto"
        chooses it for 20,000 or more wide rows, where the exact search is many times slower.
    tol : float, default=1e-3
        Each membership ends within this of the exact solution. From 1e-12 to 0.5.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    labels_ : array of shape (n_samples,)
        Each row's cluster of largest membership, or −1 for the outlier group. CuPy if `X` was on a GPU.
        Under "cosine", an empty sparse row is an outlier.
    memberships_ : scipy.sparse.csr_array of shape (n_samples, n_clusters_ + 1)
        Rows sum to 1. The last column is the outlier group.
    n_clusters_ : int
        The number of clusters, which are numbered in the order of their first supporting objects.
    support_indices_ : ndarray
        The positions of the supporting objects, ascending. Of identical rows, the first stands for all.
    outlier_indices_ : ndarray
        The positions of the outliers and their copies. Rows near them can join the outlier group too.
    density_ : array of shape (n_samples,)
        A row's number of copies over its mean distance to its neighbours. CuPy if `X` was on a GPU.
    n_neighbors_ : int
        The neighbours used: fewer than asked if there are too few rows, or if a cluster would have no
        supporting object or lose its rows to others.
    search_ : str
        The search that the fit used: "exact" or "approximate".
    backend_ : str
        The back end that did the fit.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        The column names seen in `fit`, if there were any.

    References
    ----------
    L. Fu and E. Medico, "FLAME, a novel fuzzy clustering method for the analysis of DNA microarray data",
    BMC Bioinformatics, 2007.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from gpuclust import FLAME
    >>> X, _ = make_moons(2000, noise=0.06, random_state=0)
    >>> FLAME().fit(X).n_clusters_
    2
    """

    labels_: Any
    density_: Any
    memberships_: csr_array
    n_clusters_: int
    support_indices_: np.ndarray
    outlier_indices_: np.ndarray

    def __init__(
        self,
        n_clusters: int | str | None = "auto",
        *,
        n_neighbors: int = 10,
        outlier_threshold: float | str | None = "auto",
        metric: str = "euclidean",
        weights: str = "rank",
        search: str = "auto",
        tol: float = 1e-3,
        backend: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_neighbors = n_neighbors
        self.outlier_threshold = outlier_threshold
        self.metric = metric
        self.weights = weights
        self.search = search
        self.tol = tol
        self.backend = backend
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            An array, sparse matrix, frame or device array; or distances, for ``metric="precomputed"``.
        y : ignored
            Present for pipelines.

        Returns
        -------
        FLAME
            This estimator, fitted. It keeps a copy of the rows, for `predict`.
        """
        n_clusters, threshold = self._check_parameters()
        with self._fitting(X) as table, _working_beside(table.values):
            check_cluster_count(table, n_clusters if isinstance(n_clusters, int) else 1)
            self._metric: str = self.metric
            self._rows: Any = None if self.metric == "precomputed" else table.values.copy()
            kept, on_device = self._comparable_rows(), table.place == "device"
            if kept is not None:
                whole = open_data(table, backend="numpy", metric=self.metric)
                require_observations(whole, table)
                warn_of_void_rows(whole, stacklevel=2)
                table = replace(table, values=table.values[kept])
            count = usable_neighbors(int(self.n_neighbors), table, own=True, stacklevel=3)
            geometry = self._open(table, count)
            searched = count if not geometry.knows_all_pairs else max(count, MERGING_NEIGHBORS)
            graph = build_graph(geometry, searched, geometry.first_copies())
            plan = FlamePlan(
                max(count, 1),
                threshold,
                self.weights == "distance",
                float(self.tol),
                geometry.power,
                self.n_features_in_,
            )
            mergers = prepare_mergers(graph, geometry, plan.power, plan.n_features)
            solver_class = membership_solver[executor_of(self.backend_).name]
            solution = self._solve(mergers, n_clusters, plan, solver_class)
            self._store(mergers, plan, solution, geometry.unit, on_device)
            if kept is not None:
                self._add_empty_rows(kept, on_device)
        return self

    def predict(self, X: Any) -> Any:
        """Return each row's cluster of largest membership.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`; or their distances to the fitted rows.

        Returns
        -------
        array of shape (n_samples,)
            Labels, with −1 for the outlier group, where `X` lives. The fitted rows get `labels_`.
        """
        table = self._read(X, reset=False)
        with _working_beside(table.values):
            return uploaded_if(table.place == "device", largest_membership(self._place(table)))

    def predict_proba(self, X: Any) -> csr_array:
        """Return each row's memberships: the weighted mean of those of its nearest fitted rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`; or their distances to the fitted rows.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_samples, n_clusters_ + 1)
            Laid out like `memberships_`. A copy of a fitted row gets that row's memberships, and a row
            that `fit` would have set aside belongs to the outlier group.
        """
        return self._place(self._read(X, reset=False))

    def cut(self, n_clusters: int | str | None) -> Any:
        """Return the labels for another number of clusters, without a new neighbour search.

        Parameters
        ----------
        n_clusters : int, "auto" or None
            As in the constructor.

        Returns
        -------
        array of shape (n_samples,)
            The `labels_` that a fit with this `n_clusters` would give. The estimator does not change.
        """
        check_is_fitted(self)
        wanted, graph, plan = _check_n_clusters(n_clusters), self._graph, self._plan
        if isinstance(wanted, int):
            check_integer("n_clusters", wanted, 1, len(graph.distinct))
        on_device = place_of(self.labels_) == "device"
        backend = choose_backend(self.backend, len(graph.distinct), 0, on_device, self.backend_)
        move = partial(uploaded_if, True) if backend == "cuda" else to_host
        solver_class = membership_solver[executor_of(backend).name]
        with _working_beside(self.labels_):
            graph = graph.moved(move)
            mergers = [Merger(graph, graph, plan.power, plan.n_features).linked(self._links)]
            if self._coarse_graph is not None and self._coarse_links is not None:
                coarse = Merger(graph, self._coarse_graph.moved(move), plan.power, plan.n_features)
                mergers.append(coarse.linked(self._coarse_links))
            labels = self._solve(mergers, wanted, plan, solver_class).labels[graph.distinct]
            return _delivered(on_device, self._for_all_rows(labels, -1))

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
            For each of the `n_clusters_` clusters, its rows, strongest first. The outlier group has no list.
        """
        check_is_fitted(self)
        return members_above(self.memberships_, threshold, names)[:-1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        given = self.metric == "precomputed"
        tags.input_tags.pairwise = tags.input_tags.positive_only = given
        return tags

    def _check_parameters(self) -> tuple[int | str | None, float | str | None]:
        check_integer("n_neighbors", self.n_neighbors, 1)
        check_option("metric", self.metric, METRICS)
        check_option("weights", self.weights, ("rank", "distance"))
        check_option("search", self.search, SEARCHES)
        check_real("tol", self.tol, _LEAST_TOL, 0.5)
        check_flag("verbose", self.verbose)
        return _check_n_clusters(self.n_clusters), _check_threshold(self.outlier_threshold)

    def _read(self, X: Any, reset: bool) -> Table:
        refuse_partitioned(X, "FLAME")
        if not reset:
            check_is_fitted(self)
        if (self.metric if reset else self._metric) != "precomputed":
            return super()._read(X, reset)
        table = read_distances(X)
        if not reset and table.values.shape[1] != self.n_features_in_:
            GivenGeometry(table)  # as in scikit-learn, bad values are reported before a wrong width
        if not issparse(X):
            return super()._read(X, reset)
        validate_data(self, table.values, reset=reset, skip_check_array=True)
        if reset:
            self._columns = None
        return table

    def _open(self, table: Table, count: int) -> RowGeometry | GivenGeometry:
        """Choose the back end and the search."""
        if self.metric != "precomputed":
            data = open_data(table, backend=self.backend, metric=self.metric, all_pairs="FLAME")
            self.backend_: str = data.backend
            self.search_: str = search_for(self.search, data, data.n_rows)
            return RowGeometry(data, self.search_)
        if self.search == "approximate":
            raise ValueError('search="approximate" needs rows, but metric="precomputed" gives distances.')
        self.search_ = "exact"
        given = GivenGeometry(table)
        given.require_own_distances()
        given.require_neighbors(count, own=True)
        self.backend_ = choose_backend(self.backend, given.n_rows, 0, table.place == "device")
        given.on_device = executor_of(self.backend_).name == "cuda"
        return given

    def _comparable_rows(self) -> np.ndarray | None:
        """Return the positions of the fitted rows that are in the graph, or None if all are."""
        if (
            self._metric != "cosine"
            or not issparse(self._rows)
            or (sizes := np.diff(self._rows.indptr)).all()
        ):
            return None
        return np.flatnonzero(sizes)

    def _for_all_rows(self, per_row: Any, empty: int) -> Any:
        """Return the values of the graph's rows, with another for the empty rows between them."""
        if (kept := self._comparable_rows()) is None:
            return per_row
        spread = np.full(self._rows.shape[0], empty, per_row.dtype)
        spread[kept] = to_host(per_row)
        return spread

    def _add_empty_rows(self, kept: np.ndarray, on_device: bool) -> None:
        """Put the rows that have no direction in the outlier group."""
        sources, k = self._for_all_rows(np.arange(len(kept)), len(kept)), self.n_clusters_
        outlier = csr_array(([1], ([0], [k])), (1, k + 1), self.memberships_.dtype)
        self.memberships_ = vstack([self.memberships_, outlier], format="csr")[sources]
        self.support_indices_ = kept[self.support_indices_]
        self.outlier_indices_ = np.union1d(kept[self.outlier_indices_], np.flatnonzero(sources == len(kept)))
        self.labels_ = _delivered(on_device, self._for_all_rows(self.labels_, -1))
        self.density_ = _delivered(on_device, self._for_all_rows(self.density_, 0))

    def _place(self, table: Table) -> csr_array:
        graph, limits, count = self._graph, self._outlier_limits, self.n_neighbors_
        searched = count if limits is None else max(count, limits.count)
        kept, is_outlier = self._comparable_rows(), np.zeros(table.values.shape[0], bool)
        if self._metric == "precomputed":
            given = GivenGeometry(table)
            given.require_neighbors(count, own=False)
            distances, neighbors = given.search_for(to_host(graph.rows), to_host(graph.distinct), searched)
            resolution, unit = given.resolution, given.unit
        else:
            fitted = Table(self._rows if kept is None else self._rows[kept], place_of(self._rows))
            data, queries = open_pair(
                fitted, table, backend=self.backend, metric=self._metric, fitted=self.backend_
            )
            # The cells are made anew, which only many queries repay.
            mode = "exact" if self.search_ == "exact" else "auto"
            geometry = RowGeometry(data, search_for(mode, data, queries.n_rows))
            warn_of_void_rows(queries, stacklevel=3)
            is_outlier[queries.void] = True
            distances, neighbors = geometry.search_for(queries, graph.rows, searched)
            resolution, unit = geometry.resolution, geometry.unit
        if limits is not None:
            is_outlier |= limits.exceeded(distances * np.float64(unit), neighbors)
        rows = picked(graph.rows, neighbors[:, :count])
        nearest = distances[:, :count], rows if kept is None else kept[rows]
        return place(*nearest, is_outlier, self.memberships_, self._plan.by_distance, resolution)

    def _solve(
        self,
        mergers: list[Merger],
        n_clusters: int | str | None,
        plan: FlamePlan,
        solver_class: type[MembershipSolver],
    ) -> FlameSolution:
        graph = mergers[0].graph
        with progress(self.verbose, "FLAME", unit=" clusters") as tick:
            solution = solve_flame(mergers, n_clusters, plan, solver_class, tick)
        found = solution.memberships.shape[1] - 1
        if isinstance(n_clusters, int) and found < n_clusters:
            warnings.warn(
                f"FLAME found only {found} of n_clusters={n_clusters}: at any n_neighbors, the "
                f"{len(graph.rows):,} distinct rows hold no more supporting objects.",
                ConvergenceWarning,
                stacklevel=3,
            )
        elif len(graph.rows) == 1 < len(graph.distinct):
            warnings.warn("All rows are equal, so they form one cluster.", ConvergenceWarning, stacklevel=3)
        return solution

    def _store(
        self, mergers: list[Merger], plan: FlamePlan, solution: FlameSolution, unit: float, on_device: bool
    ) -> None:
        (plain, *coarse), fixed, memberships = mergers, solution.fixed, solution.memberships
        graph, peaks, limits = plain.graph, fixed.peaks, fixed.limits
        # A model of host rows holds no GPU memory.
        kept = (lambda array: array) if on_device else to_host
        self._graph: Graph = graph.moved(kept)
        self._links: Links = plain.links
        self._coarse_graph: Graph | None = coarse[0].view.moved(kept) if coarse else None
        self._coarse_links: Links | None = coarse[0].links if coarse else None
        self._outlier_limits: OutlierLimits | None = limits and OutlierLimits(
            limits.count, kept(limits.distance * unit)
        )
        self._plan: FlamePlan = plan
        if len(graph.rows) < len(graph.distinct):
            memberships = memberships[beside(memberships.data, graph.distinct)]
        self.memberships_ = table_on_host(memberships)
        self.n_clusters_ = memberships.shape[1] - 1
        self.n_neighbors_: int = peaks.count
        self.support_indices_ = to_host(graph.rows[fixed.supports])
        self.outlier_indices_ = to_host(np.flatnonzero(fixed.is_outlier[graph.distinct]))
        self.labels_ = _delivered(on_device, solution.labels[graph.distinct])
        self.density_ = _delivered(on_device, (peaks.density / unit)[graph.distinct])


def _check_n_clusters(value: Any) -> int | str | None:
    if value is None or is_auto(value):
        return value
    if isinstance(value, str):
        check_option("n_clusters", value, ("auto",), "None or an integer")
    return check_integer("n_clusters", value, 1)


def _check_threshold(value: Any) -> float | str | None:
    if value is None or is_auto(value):
        return value
    if isinstance(value, str):
        check_option("outlier_threshold", value, ("auto",), "None or a number")
    return check_real("outlier_threshold", value)


def _delivered(on_device: bool, per_row: Any) -> Any:
    """Return a result where the user's rows live, ready for any stream to read."""
    return finished(uploaded_if(True, per_row)) if on_device else to_host(per_row)


@contextmanager
def _working_beside(array: Any) -> Iterator[None]:
    """Make the GPU that holds an array the current one, and say what to do if CuPy finds a GPU full."""
    try:
        with array.device if place_of(array) == "device" else nullcontext():
            yield
    except MemoryError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        raise MemoryError(
            f'FLAME needs more than the GPU has free ({error}) Free some GPU memory, or pass backend="cpu".'
        ) from None
