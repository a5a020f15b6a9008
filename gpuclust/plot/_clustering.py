"""What a plot needs to know of rows and a model, whatever holds the rows and whoever made the model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted, validate_data

from gpuclust._center_estimator import CenterClusterer
from gpuclust._estimator import Clusterer
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection.completion import completed
from gpuclust.backends.arrays import is_from, place_of, to_host
from gpuclust.backends.source import SMALL_VALUES
from gpuclust.backends.space import ROW_METRICS, Space
from gpuclust.flame import FLAME
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.tables import read_table
from gpuclust.plot._columns import OwnColumns, is_frame, names_after, take, undoing, without_prefixes
from gpuclust.plot._groups import UNLABELLED, Groups, fair_sample
from gpuclust.plot._style import counted

_MOST_ROWS = 50_000
_MOST_VALUES = 1 << 23
_DASK_ROWS = 5_000_000
"""Of a longer Dask array, not even the labels are gathered: a uniform sample of this size stands for it."""
_ROUNDING = 1e-5
"""By how much a transformer's `transform` may differ from its `fit_transform`."""
_NORMALISED = {"cosine": "unit rows", "correlation": "standardised rows"}


def is_model(value: Any) -> bool:
    """Return whether `value` is an estimator. The type decides, as a Series has its index as attributes."""
    return hasattr(value if isinstance(value, type) else type(value), "fit")


def last_step(model: Any) -> tuple[Any, list[Any]]:
    """Return the estimator that ends a pipeline, and the transformers before it."""
    before: list[Any] = []
    while is_from(model, "sklearn.pipeline", "Pipeline"):
        before += [step for _, step in model.steps[:-1] if step not in (None, "passthrough")]
        model = model.steps[-1][1]
    return model, before


class Clustering:
    """Rows as the clusterer saw them, after any pipeline's transformers, with a fitted model or labels."""

    has_features = True
    """False where blank rows stand in for X."""

    def __init__(self, X: Any, model: Any, metric: str | None = None) -> None:
        if is_model(X):
            raise TypeError(f"X is a {type(X).__name__}. Pass the rows first, and then the model.")
        self.model: Any = model if is_model(model) else None
        self._labels = model
        self.own: OwnColumns | None = None
        """The user's columns, where the rows that the clusterer saw are not those."""
        self.full_names: list[str] | None = None
        """The names that the last transformer gives its outputs."""
        self._names_out: list[Any] | None = None
        self.remarks: list[str] = []
        """What was done to the user's values."""
        X = self._unwrap(X)
        self.metric = metric or getattr(self.model, "metric", None) or "euclidean"
        if self.metric == "precomputed" and issparse(X):
            raise TypeError("A neighbour graph has no coordinates to draw. Pass the rows' features as X.")
        self.table = read_table(
            X, nan_policy=self.model._nan_policy() if isinstance(self.model, Clusterer) else None
        )
        if self.model is not None and self.metric != "precomputed":
            self._check_features(X)
        self.n_rows, self.n_features = self.table.values.shape
        self.remarks += [_NORMALISED[self.metric]] if self.metric in ROW_METRICS else []
        # This checks every value. A foreign model has not loaded Numba, and a picture is not worth the wait.
        try:
            self._data = open_data(
                self.table,
                backend="cpu" if self.table.place == "host" else "auto",
                metric=self.metric if self.metric in ROW_METRICS else "euclidean",
                fitted=getattr(self.model, "backend_", "numpy") if self.table.place == "host" else None,
            )
        except ValueError as error:
            if self.model is None and "contains NaN" in str(error):
                raise ValueError(
                    f'{error} Or pass a model with nan_policy="omit" in place of labels.'
                ) from None
            raise
        self._space = Space(np.dtype(float), self.n_features, self.metric, gapped=self._data.space.gapped)
        self.is_gapped, self.row_values = self._space.gapped, self._data.row_values
        self._pool: np.ndarray | None = None
        if self.table.place == "dask" and self.n_rows > _DASK_ROWS:
            self._pool = self._data.choose_rows(_DASK_ROWS, np.random.default_rng(0))
        self.most_rows = int(np.clip(_MOST_VALUES // self.row_values, 500, _MOST_ROWS))
        """How many rows are worth fetching."""

    @classmethod
    def of_labels(cls, labels: Any) -> "Clustering":
        """Return a clustering without rows: of labels, or of a model's `labels_`."""
        model = None
        while is_model(labels):
            model = last_step(labels)[0]
            check_is_fitted(model)
            labels = getattr(model, "best_estimator_", getattr(model, "labels_", None))
            if labels is None:
                raise TypeError(f"{type(model).__name__} has no labels_. Pass its predict(X).")
        clustering = cls(_no_features(len(labels)), labels)
        clustering.groups.rest = _rest_title(model)
        return clustering

    @classmethod
    def of_points(cls, X: Any, model: Any, features: Any, embedding: Any) -> "Clustering":
        """Return the clustering of a scatter plot. X need not be all numbers if no one computes with it."""
        if features is not None and embedding is not None:
            raise ValueError("features and embedding both say where to draw the rows. Pass only one.")
        given = embedding is not None or (features is not None and is_frame(X))
        if given and not is_model(X) and not is_model(model) and place_of(X) != "dask":
            clustering = cls(_no_features(X.shape[0] if hasattr(X, "shape") else len(X)), model)
            clustering.own = OwnColumns(X) if embedding is None else None
            clustering.has_features = False
            return clustering
        if embedding is not None and issparse(X) and getattr(model, "metric", None) == "precomputed":
            X = _no_features(X.shape[0])
        return cls(X, model)

    @property
    def name(self) -> str:
        """The model's class."""
        return "an array of labels" if self.model is None else type(self.model).__name__

    @property
    def columns(self) -> list[Any] | None:
        """The features' names, if they have any."""
        fitted = None if self.metric == "precomputed" else getattr(self.model, "feature_names_in_", None)
        return self._names_out or self.table.columns or (None if fitted is None else list(fitted))

    @cached_property
    def centers(self) -> np.ndarray | None:
        """The model's centres, among the rows of `rows`."""
        centers = getattr(self.model, "cluster_centers_", getattr(self.model, "means_", None))
        return None if centers is None else to_host(centers).astype(float)

    @cached_property
    def groups(self) -> Groups:
        """Each row's cluster."""
        if self.model is None:
            return self.grouped(self._labels, "labels")
        if self.is_training:
            labels = self._stored_labels
        elif hasattr(self.model, "predict") and self.metric != "precomputed":
            with _unnamed_features():
                labels = self._pooled(self.model.predict(self.table.values))
        else:
            raise ValueError(
                f"This {self.name} cannot label new rows, and X, with {counted(self.n_rows, 'row')}, is not "
                "what it was fitted on. Pass the rows given to fit."
            )
        known = getattr(self.model, "n_clusters_", 0) if self.centers is None else len(self.centers)
        groups = Groups.numbered(labels, max(known, int(labels.max()) + 1))
        groups.rest = _rest_title(self.model)
        return groups

    @cached_property
    def is_training(self) -> bool:
        """Whether the model's `labels_` describe X: as many rows, and a sample of each cluster agrees."""
        if len(getattr(self.model, "labels_", ())) != self.n_rows:
            return False
        if not hasattr(self.model, "predict") or self.metric == "precomputed":
            return True
        probe = fair_sample(self._stored_labels + 1, self.most_rows)
        if isinstance(self.model, FLAME):  # it keeps its rows, which is a surer test and needs no search
            given, kept = (take(rows, probe).astype(float) for rows in (self.table.values, self.model._rows))
            if issparse(given) or issparse(kept):
                return abs(csr_array(given) - csr_array(kept)).max() <= _ROUNDING * abs(kept).max()
            return np.allclose(given, kept, rtol=_ROUNDING, atol=_ROUNDING * np.ptp(kept, axis=0))
        labels = self._stored_labels[probe]
        if getattr(self.model, "size_min", None) or getattr(self.model, "size_max", None):
            few = fair_sample(labels + 1, _MOST_VALUES // self.model.n_clusters)
            few = few[labels[few] >= 0]
            return _few_swaps_pay(to_host(self._ask("transform", probe[few])), labels[few])
        return np.array_equal(self._ask("predict", probe), labels)

    def grouped(self, labels: Any, what: str) -> Groups:
        """Return a user's labels, one for each row of X, as groups."""
        if self._pool is None or len(labels) != self.n_rows:
            return Groups.named(labels, self._data, what)
        pooled = self._pooled(labels if place_of(labels) == "dask" else to_host(labels))
        return Groups.named(pooled, open_data(np.empty((len(pooled), 1), bool), backend="numpy"), what)

    def in_X(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows of X at positions of `groups`."""
        return positions if self._pool is None else self._pool[positions]

    def raw_rows(self, positions: np.ndarray) -> Any:
        """Return the rows at positions of `groups`, in the dtype of X."""
        return take(self.table.values, self.in_X(positions))

    @cached_property
    def descendants(self) -> dict[int, int]:
        """For each of the user's columns that reaches the clusterer under its name, its position there."""
        if self.own is None or self._names_out is None:
            return {}
        position = {name: at for at, name in enumerate(self._names_out)}
        return {own: position[name] for own, name in enumerate(self.own.text_names) if name in position}

    def to_own_units(self, column: int, positions: np.ndarray) -> Callable[[Any], np.ndarray] | None:
        """Return the function from centres to their values in one of the user's columns, if there is one."""
        if self.own is None or column not in self.descendants or self.own.categories(column) is not None:
            return None
        at = self.descendants[column]
        transformed = self.rows(positions, with_gaps=True)[:, [at]]
        transformed = transformed.toarray() if issparse(transformed) else transformed
        undo = undoing(transformed.ravel(), self.own.values(self.in_X(positions), column))
        return None if undo is None else lambda centers: undo(centers[..., at])

    def rows(self, positions: np.ndarray, with_gaps: bool = False) -> Any:
        """Return the rows at positions of `groups` as float64, normalised as the metric asks.

        Many sparse rows stay sparse. Unless `with_gaps`, a missing cell takes the value of its row's centre.
        """
        rows = self.raw_rows(positions)
        if issparse(rows):
            rows = self._data.stored_rows(positions) if self.metric == "cosine" else rows
            return (rows if len(positions) * self.n_features > SMALL_VALUES else rows.toarray()).astype(float)
        rows = self._space.rows_to_working(rows)
        if with_gaps or not self.is_gapped or self.centers is None:
            return rows
        centers = np.vstack([self.centers, self.centers.mean(axis=0)])
        return np.where(np.isnan(rows), centers[self.groups.codes[positions]], rows)

    def comparable_rows(self, positions: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return those of the positions whose rows have something to compare, and the rows without gaps."""
        among_all = self.in_X(positions)
        kept = ~np.isin(among_all, self._data.void)
        if not self.is_gapped:
            return positions[kept], self.raw_rows(positions[kept])
        rows = self._data.subset(among_all[kept]).gathered(always=True)
        return positions[kept], completed(rows, RandomStreams(0))

    def memberships(self, positions: np.ndarray) -> Any:
        """Return those rows' memberships: dense or sparse, with a column for each of `groups` at least."""
        stored = getattr(self.model, "memberships_", None)
        if issparse(stored) and self.is_training:
            return stored[positions]  # type: ignore[index]
        shares = self._ask("predict_proba", positions)
        if shares.shape[1] < len(self.groups.names):  # the rows with nothing to compare
            return np.column_stack([shares, self.groups.codes[positions] == shares.shape[1]])
        return shares

    def sampling_note(self, drawn: int) -> str:
        """Return what a reader should know of how many rows are shown."""
        note = "" if drawn >= self.n_rows else f"{drawn:,} of {self.n_rows:,} rows drawn"
        return note if self._pool is None else f"{note}; counts are of {len(self._pool):,}"

    def require(self, attribute: str, plot: str, what: str, suitable: str) -> None:
        """Raise unless the model has what a plot shows."""
        if not hasattr(self.model, attribute):
            raise TypeError(f"plot.{plot} draws {what}, but {self.name} has none. Pass a fitted {suitable}.")

    @cached_property
    def _stored_labels(self) -> np.ndarray:
        return self._pooled(self.model.labels_)

    def _pooled(self, per_row: Any) -> np.ndarray:
        return to_host(per_row) if self._pool is None else take(per_row, self._pool)

    def _ask(self, method: str, positions: np.ndarray) -> Any:
        with _unnamed_features():
            return getattr(self.model, method)(self.raw_rows(positions))

    def _unwrap(self, X: Any) -> Any:
        """Replace pipelines and searches by the clusterer inside, and return the rows that reach it."""
        steps: list[Any] = []
        while self.model is not None:
            self.model, transformers = last_step(self.model)
            check_is_fitted(self.model)
            for step in transformers:
                if not steps:
                    self.own = OwnColumns.of(X)
                    self.full_names = self.own.text_names if self.own else None
                X, self.full_names = step.transform(X), names_after(step, self.full_names)
                steps.append(step)
                self.remarks = [f"after {type(step).__name__}"]
            if not hasattr(self.model, "best_estimator_"):
                labelling = hasattr(self.model, "labels_") or hasattr(self.model, "predict")
                if not labelling or is_classifier(self.model) or is_regressor(self.model):
                    raise TypeError(f"{self.name} is not a clusterer. Pass one, or an array of labels.")
                break
            self.model = self.model.best_estimator_
        if self.full_names is not None:
            self._names_out = without_prefixes(
                self.full_names, steps, self.own.text_names if self.own else []
            )
        return X

    def _check_features(self, X: Any) -> None:
        fitted = getattr(self.model, "n_features_in_", None)
        if fitted not in (None, self.table.values.shape[1]):
            raise ValueError(
                f"X has {counted(self.table.values.shape[1], 'feature')}, but {self.name} was fitted on "
                f"{fitted}. To choose columns, pass all of X and features=. To draw an embedding, pass "
                "all of X and embedding=."
            )
        if self.table.columns is not None and hasattr(self.model, "feature_names_in_"):
            if isinstance(self.model, Clusterer):
                self.model._read(X, reset=False)
            else:
                validate_data(self.model, X, reset=False, skip_check_array=True)


def _few_swaps_pay(distances: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether labels within size limits, which need not name the nearest centres, are of these rows.

    Two rows that swap clusters keep every size, so after a fit few pairs gain by it, and without weights
    none. Half of the pairs of unrelated rows do. The test lies midway.
    """
    squares, rows = distances.astype(float) ** 2, np.arange(len(labels))
    others = np.random.default_rng(0).integers(len(rows), size=(16, len(rows)))
    kept = squares[rows, labels] + squares[others, labels[others]]
    swapped = squares[rows, labels[others]] + squares[others, labels]
    return np.sum(swapped < kept) <= 0.25 * np.sum(labels != labels[others])


def _no_features(n_rows: int) -> np.ndarray:
    return np.zeros((n_rows, 1), bool)


def _rest_title(model: Any) -> str:
    """A model with centres sets no outliers aside: its −1 is a row with nothing to compare."""
    return UNLABELLED if isinstance(model, CenterClusterer) else "outliers"


@contextmanager
def _unnamed_features() -> Iterator[None]:
    """Pass bare arrays to a model that was fitted on a frame. The names have been compared already."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        warnings.filterwarnings("ignore", ".* cannot be compared")  # the picture shows those rows
        yield
