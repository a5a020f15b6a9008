"""From rows of any width to points on two axes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.extmath import randomized_svd

from gpuclust.host.sparse_axes import SparseAxes
from gpuclust.plot._clustering import Clustering, is_model
from gpuclust.plot._columns import OwnColumns, listed, position_of
from gpuclust.plot._style import PLAIN, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_JITTER = 0.6
"""Of the distance between two categories."""
_SCATTERING = np.array([0.7548776662466927, 0.5698402909980532])
"""Multiples of these fill a square evenly, so a row's number gives it a place that needs no storing."""


class Plane(ABC):
    """Two axes, or one with the rows spread over the height."""

    titles: list[str]
    caption = ""
    places_centers = True
    categories: Sequence[list[Any] | None] = ()
    """The names along each axis that has no numbers."""

    @property
    def is_line(self) -> bool:
        """Whether the height is free."""
        return len(self.titles) == 1

    @abstractmethod
    def locate(self, positions: np.ndarray) -> np.ndarray:
        """Return the points of rows. On a line, heights are random in [0, 1]."""

    @abstractmethod
    def place(self, centers: np.ndarray) -> np.ndarray:
        """Return the points of centres, if `places_centers`. On a line, they are at half height."""

    def label(self, ax: Axes, height: str | None = None) -> None:
        """Name the axes. On a line, `height` says what the height shows, if anything."""
        ax.set_xlabel("\n".join(filter(None, (self.titles[0], self.caption))), **PLAIN)
        ax.set_ylabel(self.y_title(height), **PLAIN)
        self.name_categories(ax)
        if self.is_line and height is None:
            ax.set_yticks([])

    def name_categories(self, ax: Axes) -> None:
        """Put the categories' names in place of numbers."""
        for axis, names in zip((ax.xaxis, ax.yaxis), self.categories, strict=False):
            if names is not None:
                texts = [shortened(name, 24) for name in names]
                upright = axis is ax.xaxis and sum(len(text) + 2 for text in texts) > 40
                axis.set_ticks(range(len(texts)), texts, rotation=90 * upright, **PLAIN)

    def y_title(self, height: str | None) -> str:
        """Return the name of the upright axis."""
        return (height or "rows, spread at random") if self.is_line else self.titles[1]

    def _with_heights(self, points: np.ndarray, spread: bool) -> np.ndarray:
        if not self.is_line:
            return points
        heights = np.random.default_rng(0).random(points.shape) if spread else np.full(points.shape, 0.5)
        return np.concatenate([points, heights], axis=-1)


class GivenPlane(Plane):
    """Columns that the clusterer never saw as they are: the user's own, or an embedding's."""

    def __init__(
        self, clustering: Clustering, table: OwnColumns, columns: list[int], noun: str, positions: np.ndarray
    ) -> None:
        self._clustering, self._table, self._columns = clustering, table, columns
        self.titles = [f"{noun} {j}" if table.names is None else shortened(table.names[j]) for j in columns]
        self.categories = [table.categories(column) for column in columns]
        undoings = (clustering.to_own_units(column, positions) for column in columns)
        self._undoings = list(filter(None, undoings)) if table is clustering.own else []
        self.places_centers = len(self._undoings) == len(columns)

    def locate(self, positions: np.ndarray) -> np.ndarray:
        rows = self._clustering.in_X(positions)
        points = np.column_stack([self._table.values(rows, column) for column in self._columns])
        for axis, names in enumerate(self.categories):
            if names is not None:
                points[:, axis] += _JITTER * (rows * _SCATTERING[axis] % 1 - 0.5)
        return self._with_heights(points, spread=True)

    def place(self, centers: np.ndarray) -> np.ndarray:
        return self._with_heights(np.stack([undo(centers) for undo in self._undoings], axis=-1), spread=False)


class ModelPlane(Plane):
    """Columns of the rows that the clusterer saw, or their first two principal components."""

    def __init__(self, clustering: Clustering, rows: Any, columns: list[int] | None) -> None:
        d, names, remarks = clustering.n_features, clustering.columns, clustering.remarks
        self._clustering = clustering
        self._components: np.ndarray | None = None
        self._axes: SparseAxes | None = None
        if columns is None and d > 2:
            source = ", ".join(
                [f"{d:,} {'distances' if clustering.metric == 'precomputed' else 'features'}", *remarks]
            )
            self.titles = [
                f"PC {number + 1} ({share:.{int(share < 0.02)}%} of variance)"
                for number, share in enumerate(self._project(rows))
            ]
            self.caption = f"PCA projection of {source}"
        else:
            self._columns = columns or list(range(d))
            remark = f" ({', '.join(remarks)})" if remarks else ""
            self.titles = [
                (f"feature {column}" if names is None else shortened(names[column])) + remark
                for column in self._columns
            ]

    def locate(self, positions: np.ndarray) -> np.ndarray:
        return self.place(self._clustering.rows(positions), spread=True)

    def place(self, centers: Any, spread: bool = False) -> np.ndarray:
        if self._axes is not None:
            return self._axes.apply(centers)
        if self._components is not None:
            return ((centers.toarray() if issparse(centers) else centers) - self._middle) @ self._components
        points = centers[..., self._columns]
        return self._with_heights(points.toarray() if issparse(points) else points, spread)

    def _project(self, rows: Any) -> np.ndarray:
        """Fit the components, and return their shares of the variance."""
        if issparse(rows):
            self._axes = SparseAxes(rows, 2, np.random.default_rng(0))
            return self._axes.shares
        self._middle = rows.mean(axis=0)
        centred = rows - self._middle
        centred /= max(centred.max(), -centred.min()) or 1  # squares of any units then fit
        if len(rows) < 2:
            centred = np.zeros((2, rows.shape[1]))
        _, lengths, components = randomized_svd(centred, 2, n_iter=4, flip_sign=False, random_state=0)
        leading = components[[0, 1], np.abs(components).argmax(axis=1)]
        self._components = components.T * np.sign(leading)
        return lengths**2 / (np.vdot(centred, centred) or 1)


def choose_plane(
    clustering: Clustering, positions: np.ndarray, features: Any, embedding: Any, needs_centers: bool
) -> tuple[Plane, np.ndarray]:
    """Return the plane that the user asks for, and the points of the rows at `positions`."""
    if embedding is not None:
        plane = GivenPlane(clustering, _embedded(clustering, embedding), [0, 1], "embedding", positions)
        return plane, plane.locate(positions)
    columns = None
    if features is not None:
        chosen = listed(features)
        if len(chosen) not in (1, 2):
            raise ValueError(f"features must name one or two columns; got features={features!r}.")
        own = _own_columns(clustering, chosen)
        if own is not None and clustering.own is not None:
            plane = GivenPlane(clustering, clustering.own, own, "feature", positions)
            if plane.places_centers or not needs_centers:
                return plane, plane.locate(positions)
            if not set(own) <= set(clustering.descendants):
                raise ValueError(
                    f"The centres have no value for {' and '.join(plane.titles)}, as the pipeline mixes, "
                    "encodes or drops such columns. Leave out features, or name the transformers' outputs."
                )
        columns = [clustering.descendants[j] for j in own] if own else _model_columns(clustering, chosen)
    rows = clustering.rows(positions)
    seen = ModelPlane(clustering, rows, columns)
    return seen, seen.place(rows, spread=True)


def seen_column(clustering: Clustering, feature: Any) -> int:
    """Return the position of a feature among the columns that the clusterer saw."""
    own = _own_columns(clustering, [feature])
    if own and own[0] not in clustering.descendants:
        raise ValueError(
            f"features names {feature!r}, which the pipeline mixes, encodes or drops. "
            "Name the transformers' outputs instead."
        )
    return clustering.descendants[own[0]] if own else _model_columns(clustering, [feature])[0]


def _embedded(clustering: Clustering, embedding: Any) -> OwnColumns:
    if is_model(embedding):
        raise TypeError(
            f"embedding is a {type(embedding).__name__}. Pass its coordinates, such as its fit_transform(X)."
        )
    embedding = embedding if hasattr(embedding, "shape") else np.asarray(embedding)
    if tuple(embedding.shape) != (clustering.n_rows, 2):
        raise ValueError(
            f"embedding has shape {tuple(embedding.shape)}, but needs two coordinates for each row of X: "
            f"({clustering.n_rows}, 2)."
        )
    return OwnColumns(embedding, "embedding")


def _own_columns(clustering: Clustering, chosen: list[Any]) -> list[int] | None:
    """Return the positions of `chosen` in the user's table, or None if they mean transformed ones."""
    if clustering.own is None:
        return None
    # After a transformer that mixes all columns, such as PCA, a position counts its outputs.
    counted = clustering.own.n_columns if clustering.descendants or not clustering.has_features else 0
    found = [position_of(feature, counted, clustering.own.names) for feature in chosen]
    return None if None in found else cast(list[int], found)


def _model_columns(clustering: Clustering, chosen: list[Any]) -> list[int]:
    d, own = clustering.n_features * clustering.has_features, clustering.own
    found = [position_of(feature, d, clustering.columns, clustering.full_names) for feature in chosen]
    if None not in found:
        return cast(list[int], found)
    lost = [feature for feature, at in zip(chosen, found, strict=True) if at is None]
    unknown = [feature for feature in lost if _own_columns(clustering, [feature]) is None]
    if not unknown:
        raise ValueError(f"features={chosen!r} mixes a column of X with an output of the transformers.")
    last = (own.n_columns if own and _own_columns(clustering, [0]) else d) - 1
    names = [*(own.names or () if own else ()), *(clustering.columns or ())]
    close = get_close_matches(str(unknown[0]), list(map(str, names)), 1)
    raise ValueError(
        f"features names {unknown[0]!r}, which is neither a column of X nor from 0 to {last}."
        + "".join(f" Did you mean {name!r}?" for name in close)
    )
