"""The search for the number of clusters."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import check_is_fitted

from gpuclust._center_estimator import CenterClusterer
from gpuclust._estimator import Clusterer
from gpuclust._progress import progress, silent
from gpuclust._selection_report import Report
from gpuclust._selection_trials import CenterTrials, Trials
from gpuclust.algorithms.indices.formulas import INDICES
from gpuclust.algorithms.indices.partitions import Need
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection import search
from gpuclust.algorithms.selection.rows import SearchRows, enough_rows
from gpuclust.algorithms.selection.scoring import Scoreboard, compares_pairs
from gpuclust.backends.arrays import to_host
from gpuclust.backends.source import Source
from gpuclust.fuzzy import FuzzyCMeans
from gpuclust.inputs.limits import MAX_CLUSTERS
from gpuclust.inputs.opening import check_cluster_count, open_data, require_observations, warn_of_void_rows
from gpuclust.inputs.parameters import check_flag, check_integer, check_option, check_seed, is_auto
from gpuclust.inputs.tables import Table
from gpuclust.kmeans import KMeans
from gpuclust.metrics.pair_indices import SYNONYMS
from gpuclust.metrics.pairwise import METRICS

WARD_ROWS, MOST_WARD_ROWS = 1_000, 4_000
"""The sample for Ward's pick and the columns' variances. Ward's method holds all its pairs."""


def _estimator_has(method: str) -> Callable[["BestK"], bool]:
    return lambda self: hasattr(KMeans if self.estimator is None else self.estimator, method)


class BestK(Clusterer):
    """Find the number of clusters by fitting a clusterer at many k and comparing validity indices.

    A fitted search prints as a table of its scores.

    Parameters
    ----------
    estimator : clusterer, optional
        `KMeans` (the default), `FuzzyCMeans`, or any scikit-learn clusterer with ``n_clusters``. It is not
        modified. The search follows its ``metric`` and its ``nan_policy``. A fuzzy search uses one m for
        every k; for ``m="auto"`` it is the m that suits the k of a k-means search.
    k_range : iterable of int, optional
        The values to try, all of them. By default a block search covers 2 to ``max(15, sqrt(n / 2))``, and
        goes on while the scores improve, to at most n / 5.
    index : str, default="vote"
        What decides: a name in `gpuclust.metrics.INDICES`, "gap" for the gap statistic, which can choose 1,
        or "vote". The vote is the silhouette times the agreement of each row's neighbours with its cluster;
        where clusters are compact, Davies-Bouldin, the silhouette and Calinski-Harabasz add to it.
        "davies_bouldin" uses the RMS scatter. Above 5,000 rows the vote's silhouette is of a fixed sample,
        unless you name an index that compares all pairs of rows.
    indices : list of str, optional
        More indices to record, or "gap".
    max_samples : int, "auto" or None, default="auto"
        Search on a seeded sample of this many rows, then fit the best k on all rows. None uses all rows.
        "auto" uses all rows for a `k_range`, and 20,000 (40 a cluster, if that is more) for a block search.
        It also lets a default search of large, wide data run on the 96 leading principal axes.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Seeds the samples, and the estimator unless it has a seed of its own.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute. "auto" leaves the choice to the estimator's ``backend``, if it is one of ours.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    best_k_ : int
        The chosen number of clusters. It is 1 if the gap statistic says so, or, with a warning, if no k gave
        k distinct clusters.
    best_estimator_ : clusterer
        The estimator with `best_k_` clusters, fitted on all rows.
    labels_ : array of shape (n_samples,)
        Its labels.
    scores_ : dict of ndarray
        Columns of one length, ready for ``pandas.DataFrame``: "k", ascending; "objective", the estimator's
        own or else the SSE; each recorded index; "gap_error", the standard error, beside "gap"; and
        "neighbor_agreement" and "vote", if that decides. Where a k in `k_range` gives one cluster, n, or
        fewer than k, its indices are NaN and it is never chosen, but one cluster has a gap.
    suggestions_ : dict of int
        The k picked by each recorded index, and by "elbow" (of the objective), "ward" (the largest gap
        between merge heights in a sample) and "rule_of_thumb" (``sqrt(n / 2)``).
    has_structure_ : bool
        True if the rows fall into groups with thinner regions between them. False for one continuous cloud,
        even if it is skewed, rounded or curved.
    rounded_columns_ : ndarray of int
        The columns whose values lie on a grid. The indices see each such value spread over its cell.
    variance_shares_ : ndarray of shape (n_features,)
        Each column's share of the variance, in a sample.
    index_ : str
        The column of `scores_` that decided.
    n_samples_searched_ : int
        The number of rows that `scores_` describes.
    n_features_searched_ : int
        The number of features, or else of principal axes, that `scores_` describes.
    backend_ : str
        The back end that did the search.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        The column names seen in `fit`, if there were any.

    Examples
    --------
    >>> from gpuclust import BestK, datasets
    >>> X, _ = datasets.make_squares(random_state=0)
    >>> BestK(random_state=0).fit(X).best_k_
    5
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        k_range: Iterable[int] | None = None,
        index: str = "vote",
        indices: Iterable[str] | None = None,
        max_samples: int | str | None = "auto",
        random_state: Any = None,
        backend: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.k_range = k_range
        self.index = index
        self.indices = indices
        self.max_samples = max_samples
        self.random_state = random_state
        self.backend = backend
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Search for k, and fit the estimator with the best.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            An array, sparse matrix, memmap, list, frame, device array or Dask array. It is never modified.
        y : ignored
            Present for pipelines.

        Returns
        -------
        self
            The fitted search.
        """
        check_flag("verbose", self.verbose)
        estimator, streams = self._seeded_estimator()
        asked = self._asked_indices(estimator)
        with self._fitting(X) as table:
            ks, size = self._candidates(table, table.values.shape[0])
            ours = isinstance(estimator, CenterClusterer)
            if table.place == "dask" and not ours:
                raise TypeError("Only KMeans and FuzzyCMeans can search a Dask array. Pass X.compute().")
            data = self._open(table, estimator, ks[-1])
            if ours:
                require_observations(data, table)
                warn_of_void_rows(data, stacklevel=2)
            if len(data.void):
                ks, size = self._candidates(table, data.n_rows - len(data.void))
            if (table.place == "device" or table.columns is None) and not isinstance(estimator, Clusterer):
                X = to_host(table.values)
            if table.place == "dask" and compares_pairs(asked):
                # All pairs need the rows in one process.
                size = min(size if size < data.n_rows else enough_rows(ks[-1]), data.most_gathered)
            trials = self._trials(estimator, data, X, ks, size, asked, streams)
            scores = self._search(trials, ks, self.index, asked)
            self._store_picks(scores, trials.rows, data.n_rows, streams)
            self.best_estimator_ = trials.fit_winner(self.best_k_, data, X)
            if ours:
                self.best_estimator_._columns = self._columns
            if ours and hasattr(self, "feature_names_in_"):
                self.best_estimator_.feature_names_in_ = self.feature_names_in_
            self.labels_, self.backend_ = self.best_estimator_.labels_, data.backend
            self.has_structure_ = trials.rows.has_groups(self.best_k_)
            self._warn_of_limits(scores, trials.data.n_rows)
        return self

    @available_if(_estimator_has("predict"))
    def predict(self, X: Any) -> Any:
        """Label rows with `best_estimator_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.

        Returns
        -------
        array of shape (n_samples,)
            The labels, where `X` lives.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Return rows' memberships under `best_estimator_`, if that is fuzzy.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features seen in `fit`.

        Returns
        -------
        array of shape (n_samples, best_k_)
            The memberships, where `X` lives.
        """
        check_is_fitted(self)
        return self.best_estimator_.predict_proba(X)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return Report.of(self).text() if hasattr(self, "has_structure_") else super().__repr__(N_CHAR_MAX)

    def _repr_html_inner(self) -> str:
        return Report.of(self).html() if hasattr(self, "has_structure_") else super()._repr_html_inner()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        return bundle | {"text/html": self._repr_html_inner()} if "text/html" in bundle else bundle

    def _nan_policy(self) -> str | None:
        estimator = KMeans() if self.estimator is None else self.estimator
        return estimator.nan_policy if isinstance(estimator, CenterClusterer) else None

    def _seeded_estimator(self) -> tuple[Any, RandomStreams]:
        """Return a copy of the estimator that fits alike every time, and the search's own streams."""
        given = KMeans() if self.estimator is None else self.estimator
        if isinstance(given, type) or "n_clusters" not in getattr(given, "get_params", dict)():
            raise ValueError(
                f"estimator must be a clusterer with n_clusters, such as KMeans(); got {given!r}."
            )
        estimator, parameters = clone(given), given.get_params()
        if not isinstance(parameters.get("init", ""), str) and not callable(parameters["init"]):
            raise ValueError("The estimator's init must name a method, as given centres suit one k only.")
        if isinstance(estimator, CenterClusterer):
            estimator._refuse_size_limits("BestK", "they suit few values of k. Search without them, then fit")
        own = parameters.get("random_state")
        streams = check_seed(own if self.random_state is None else self.random_state)
        if "random_state" in parameters and not isinstance(own, Integral):
            estimator.set_params(random_state=int(streams.rng("estimator").integers(2**31)))
        if isinstance(estimator, Clusterer) and not is_auto(self.backend):
            estimator.set_params(backend=self.backend)
        return estimator, streams

    def _asked_indices(self, estimator: Any) -> list[str]:
        """Return the indices that the user named, the deciding one first."""
        check_option("index", self.index, ("vote", "gap", *INDICES))
        more = [] if self.indices is None else self.indices
        more = list(more) if isinstance(more, Iterable) and not isinstance(more, str) else [more]
        asked = [self.index] * (self.index != "vote") + [
            check_option("indices", name, ("gap", *INDICES)) for name in more
        ]
        for name in asked:
            fuzzy = name in INDICES and Need.MEMBERSHIPS in INDICES[name].needs
            if fuzzy and not isinstance(estimator, FuzzyCMeans):
                raise ValueError(f"The index {name!r} needs memberships: pass estimator=FuzzyCMeans().")
        return asked

    def _candidates(self, table: Table, n: int) -> tuple[np.ndarray, int]:
        """Return the values of k to cover, ascending, and the most of the `n` usable rows to search on."""
        if n < 3:
            check_cluster_count(table, min(n, 2))
            raise ValueError(f"BestK needs at least 3 rows to compare clusterings; got n_samples={n}.")
        if self.k_range is None:
            ks = np.arange(2, search.first_limit(n) + 1)
        elif isinstance(self.k_range, Iterable):
            most = min(n, MAX_CLUSTERS)
            ks = np.unique([check_integer("each k in k_range", k, 1, most) for k in self.k_range])
        if not isinstance(self.k_range, Iterable | None) or not ((ks > 1) & (ks < n)).any():
            raise ValueError(
                f"k_range must list the values to try, such as range(2, 16), with at least one from 2 to "
                f"n_samples - 1 = {n - 1}; got k_range={self.k_range!r}."
            )
        check_cluster_count(table, int(ks[-1]))
        if is_auto(self.max_samples):
            size = enough_rows(ks[-1]) if self.k_range is None else n
        else:
            size = n if self.max_samples is None else check_integer("max_samples", self.max_samples, 3)
            if size < n and self.k_range is None:
                ks = ks[ks <= search.first_limit(size)]
            elif size < n:
                check_integer("max_samples", size, int(ks[-1]) + 1)
        return ks, size

    def _open(self, table: Table, estimator: Any, most_clusters: int) -> Source:
        backend = estimator.backend if isinstance(estimator, Clusterer) else self.backend
        metric, dtype = getattr(estimator, "metric", None) or "euclidean", None
        if isinstance(estimator, CenterClusterer):
            largest = clone(estimator).set_params(n_clusters=int(most_clusters))
            largest._check_parameters()
            dtype = largest._working_dtype()
        metric = check_option("the estimator's metric", SYNONYMS.get(str(metric), metric), METRICS)
        return open_data(
            table, backend=backend, metric=metric, n_clusters=most_clusters, dtype=dtype, to_fit=True
        )

    def _trials(
        self,
        estimator: Any,
        data: Source,
        X: Any,
        ks: np.ndarray,
        size: int,
        asked: list[str],
        streams: RandomStreams,
    ) -> Trials:
        """Return the estimator's way to fit each k, on at most `size` of the rows."""
        sweep, auto = self.k_range is not None, is_auto(self.max_samples)
        plain = isinstance(estimator, KMeans) and estimator._plan_for(data).allows_warm_starts
        may_project = plain and auto and not sweep and set(asked) <= {"gap"}
        rows = SearchRows(data, size, int(ks[-1]), streams, auto, may_project)
        if isinstance(estimator, FuzzyCMeans) and is_auto(estimator.m):
            pilot = self._pilot_fit(estimator, data, ks, size, streams)
            # The winner then warns that there are no clusters, and not of an m that the user never chose.
            winner = estimator if pilot.no_clusters else None
            return CenterTrials(clone(estimator).set_params(m=pilot.m), rows, sweep, winner)
        if isinstance(estimator, CenterClusterer):
            return CenterTrials(estimator, rows, sweep)
        return Trials(estimator, rows, X if rows.chosen is None else to_host(data.values)[rows.chosen])

    def _search(
        self, trials: Trials, ks: np.ndarray, decider: str, asked: list[str]
    ) -> dict[str, np.ndarray]:
        names = list(dict.fromkeys([*(search.VOTERS if decider == "vote" else ()), *asked]))
        board = Scoreboard(trials.rows, names, asked, int(ks[-1]))
        sweep = self.k_range is not None
        goes_on = partial(board.promises_more, decider=decider)
        blocks = search.block_search(int(ks[-1]), trials.data.n_rows, decider, board.table, goes_on)
        with progress(self.verbose, "best k", len(ks) if sweep else None, "k") as tick:
            for k in ks.tolist() if sweep else blocks:
                board.record(trials.fit(k), trials.objective)
                tick(1)
        return board.table()

    def _pilot_fit(
        self, estimator: FuzzyCMeans, data: Source, ks: np.ndarray, size: int, streams: RandomStreams
    ) -> Any:
        """Fit m="auto" at the k that k-means prefers. Past the true k, no useful m keeps centres apart."""
        size, own = min(size, enough_rows(ks[-1])), streams.child("pilot")
        rows = SearchRows(data, size, int(ks[-1]), own, is_auto(self.max_samples), may_project=True)
        pilot = CenterTrials(KMeans(random_state=estimator.random_state), rows, sweep=False)
        k = search.pick(self._search(pilot, ks, "vote", []), "vote")
        plan = estimator._plan_for(data)
        return estimator._solve(rows.original, max(k, 2), plan, check_seed(estimator.random_state), silent)

    def _store_picks(
        self, scores: dict[str, np.ndarray], rows: SearchRows, n: int, streams: RandomStreams
    ) -> None:
        allowed = scores["k"] if self.k_range is not None else np.arange(2, scores["k"][-1] + 1)
        if self.index == "vote":
            scores = scores | {"vote": search.vote(scores)}
        if self.k_range is None:
            scores = {name: column[~np.isnan(scores[self.index])] for name, column in scores.items()}
        self.scores_, self.index_, self.best_k_ = scores, self.index, search.pick(scores, self.index)
        self.n_samples_searched_, self.n_features_searched_ = (
            rows.scored.data.n_rows,
            rows.scored.data.n_features,
        )
        self.rounded_columns_ = rows.rounded_columns
        size = min(max(WARD_ROWS, 3 * int(allowed[-1])), MOST_WARD_ROWS)
        sample, whole = (
            part.small_sample(size, streams.rng("glance")) for part in (rows.clustered, rows.original)
        )
        self.suggestions_ = {
            name: search.pick(scores, name) for name in scores if name not in ("k", "objective", "gap_error")
        } | {
            "elbow": search.pick(scores, "objective"),
            "ward": search.ward_pick(sample.astype(np.float64), allowed),
            "rule_of_thumb": search.rule_of_thumb(n),
        }
        whole = whole.astype(np.float64)
        variances = mean_variance_axis(whole, 0)[1] if issparse(whole) else whole.var(axis=0)
        self.variance_shares_ = variances / (variances.sum() or 1)

    def _warn_of_limits(self, scores: dict[str, np.ndarray], n: int) -> None:
        ks, undefined = scores["k"], np.isnan(search.merit(scores, self.index))
        possible = (ks > 1) & (ks < n)
        # Past the true k, fuzzy centres often coincide although there are rows to spare. Only an objective of
        # zero shows that the distinct rows have run out.
        errors = scores["objective"][possible]
        if undefined.all() or (undefined[possible][-1] and errors[-1] <= 1e-12 * errors.max()):
            least = ks[possible & (ks > ks[~undefined].max(initial=0))][0]
            message = (
                f"From k={least} on, fewer than k distinct clusters were found, so no such k was chosen. "
                "X may have too few distinct rows."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif self.best_k_ == ks[-1] and len(ks) > 1:
            message = (
                f"The best k is {self.best_k_}, the upper limit of the search; a greater k may be better. "
                f"Pass a wider k_range, such as range(2, {min(2 * self.best_k_, n - 1) + 1})."
            )
            warnings.warn(message, UserWarning, stacklevel=3)
