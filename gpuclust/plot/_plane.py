"""From rows of any width to points on two axes."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.extmath import randomized_svd

from gpuclust.host.sparse_axes import SparseAxes
from gpuclust.plot._clustering import Clustering
from gpuclust.plot._style import PLAIN, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plane:
    """Two columns, two principal components, or one column with the rows spread over the height."""

    def __init__(self, clustering: Clustering, rows: Any, features: Any) -> None:
        """Find the plane that suits these rows."""
        d, names, remarks = clustering.n_features, clustering.columns, clustering.remarks
        self._components: np.ndarray | None = None
        self._axes: SparseAxes | None = None
        self.caption = ""
        if features is None and d > 2:
            shares = self._project(rows)
            source = ", ".join(
                [f"{d:,} {'distances' if clustering.metric == 'precomputed' else 'features'}", *remarks]
            )
            self.titles = [
                f"PC {number + 1} ({share:.0%} of variance)" for number, share in enumerate(shares)
            ]
            self.caption = f"PCA projection of {source}"
        else:
            self._columns = list(range(d)) if features is None else _positions(features, names, d)
            remark = f" ({', '.join(remarks)})" if remarks else ""
            self.titles = [
                (f"feature {column}" if names is None else shortened(names[column])) + remark
                for column in self._columns
            ]
        self.is_line = len(self.titles) == 1

    def place(self, rows: Any, spread: bool = True) -> np.ndarray:
        """Return points. On a line, heights are random in [0, 1], or the middle without `spread`."""
        if self._axes is not None:
            return self._axes.apply(rows)
        if self._components is not None:
            rows = rows.toarray() if issparse(rows) else rows
            return (rows - self._middle) @ self._components
        points = rows[..., self._columns]
        points = points.toarray() if issparse(points) else points
        if not self.is_line:
            return points
        heights = np.random.default_rng(0).random(points.shape) if spread else np.full(points.shape, 0.5)
        return np.concatenate([points, heights], axis=-1)

    def label(self, ax: Axes, height: str | None = None) -> None:
        """Name the axes. On a line, `height` says what the height shows, if anything."""
        ax.set_xlabel("\n".join(filter(None, (self.titles[0], self.caption))), **PLAIN)
        ax.set_ylabel(self.y_title(height), **PLAIN)
        if self.is_line and height is None:
            ax.set_yticks([])

    def y_title(self, height: str | None) -> str:
        """Return the name of the upright axis."""
        return (height or "rows, spread at random") if self.is_line else self.titles[1]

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


def _positions(features: Any, names: list[Any] | None, d: int) -> list[int]:
    chosen = list(features) if np.iterable(features) and not isinstance(features, str) else [features]
    if len(chosen) not in (1, 2):
        raise ValueError(f"features must name one or two columns; got features={features!r}.")
    positions = []
    for feature in chosen:
        if names is not None and feature in names:
            positions.append(names.index(feature))
        elif isinstance(feature, Integral) and -d <= int(feature) < d:
            positions.append(int(feature) % d)
        else:
            raise ValueError(
                f"features names {feature!r}, which is neither a column of X nor from 0 to {d - 1}."
            )
    return positions
